"""The ways in which a request can fail, and how obstore's errors are told apart and worded."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

#: obstore's errors that no reply of a server's is behind.
_FINAL = (
    "UnauthenticatedError",
    "NotSupportedError",
    "UnknownConfigurationKeyError",
    "InvalidPathError",
    "NotImplementedError",
)
_ASKS_THE_MACHINE = "latest/api/token|latest/meta-data|computeMetadata|metadata/identity"
_SECRET_NAMES = re.compile("key|secret|token|sas|password", re.IGNORECASE)
_SHORTEST_SECRET, _LONGEST_MESSAGE = 8, 600


class Unreachable(OSError):
    """A request failed, and the store may or may not have carried it out. A retry may help."""


class Refused(OSError):
    """The store has answered no, as it does to a missing permission or to expired credentials."""


class Damaged(ValueError):
    """An object is missing, or is not what it should be."""


def translated(error: Exception, secrets: Sequence[str], reading: str | None = None) -> Exception:
    """Turn an error of obstore's into ours. ``reading`` names the object that was asked for.

    obstore gives most refusals one generic type, so the reply's status and code decide.
    """
    text = str(error).partition("\n\nDebug source")[0]
    found = re.search(r"status code: (\d{3})", text)
    status, code = int(found[1]) if found else 0, _code_in(text)
    said = scrubbed(text, secrets) + (f" ({code})" if code else "")
    if isinstance(error, FileNotFoundError) and reading is not None:
        lacks_bucket = code in ("NoSuchBucket", "ContainerNotFound")
        return Refused(said) if lacks_bucket else FileNotFoundError(f"{reading} is missing")
    if reading is not None and (status == 416 or "range was invalid" in text):
        return Damaged(f"{reading} is cut short")
    if re.search(_ASKS_THE_MACHINE, text):
        return Refused(
            "no credentials were found. Set the provider's variables or, for a profile or a login, "
            f"install hsgd[aws], hsgd[gcp] or hsgd[azure]. This machine has none either: {said}"
        )
    if "redirect without LOCATION" in text:
        return Refused(f"the bucket is in another region (301 PermanentRedirect): {said}")
    if "builder error" in text:
        return Refused(f"the endpoint is no URL, or is http:// and needs allow_http=true: {said}")
    is_passing = status in (408, 409, 429) or code in (
        "RequestTimeout",
        "SlowDown",
        "InternalError",
    )
    is_final = type(error).__name__ in _FINAL or isinstance(error, FileNotFoundError)
    is_denied = re.search("DeleteObjects request failed|Permission denied|Not a directory", text)
    if not is_passing and (300 <= status < 500 or is_final or is_denied):
        return Refused(said)
    return Unreachable(said)


def scrubbed(text: str, secrets: Sequence[str]) -> str:
    """Return a message's first line without secrets.

    An endpoint may hold a password, a query a signature, and a server's reply may repeat a key.
    """
    for secret in secrets:
        text = text.replace(secret, "...")
    text = re.sub(r"://\S*@", "://", text.partition("\n")[0])
    return re.sub(r"\?\S+|[<{].*", "", text).rstrip(": \ufeff")[:_LONGEST_MESSAGE]


def secrets_in(options: Mapping[str, Any]) -> list[str]:
    """List what must stay out of messages, of these options and of the providers' variables."""
    prefixes = "AWS_", "GOOGLE_", "AZURE_"
    variables = {name: value for name, value in os.environ.items() if name.startswith(prefixes)}
    found = {*_secrets_in(options), *_secrets_in(variables)}
    return sorted(found, key=len, reverse=True)


def _secrets_in(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secrets_in(value)
        elif isinstance(value, str):
            if _SECRET_NAMES.search(name) and len(value) >= _SHORTEST_SECRET:
                yield value
            yield from re.findall(r"([^/:]*:[^/].*)@", value)  # A URL's user and password.


def _code_in(text: str) -> str:
    """Find the provider's own name for an error, in a reply or in a failed bulk delete."""
    found = re.search(r"<Code>(\w{1,64})</Code>|\(code: (\w{1,64})\)", text)
    return found[1] or found[2] if found else ""
