"""A store's options, from the caller and the environment, in the form that obstore takes."""

from __future__ import annotations

import os
import shlex
from collections.abc import Mapping
from typing import Any

VARIABLE = "HSGD_STORE_OPTIONS"
#: obstore takes these apart from the others, as ``client_options``.
_OF_THE_CLIENT = (
    "allow_http",
    "allow_invalid_certificates",
    "connect_timeout",
    "default_content_type",
    "http1_only",
    "http2_keep_alive_interval",
    "http2_keep_alive_timeout",
    "http2_keep_alive_while_idle",
    "http2_only",
    "pool_idle_timeout",
    "pool_max_idle_per_host",
    "proxy_ca_certificate",
    "proxy_excludes",
    "proxy_url",
    "randomize_addresses",
    "read_timeout",
    "root_certificate",
    "timeout",
    "user_agent",
)
#: By obstore's name for a provider, how its variables begin, and its options may.
_PREFIXES = {"s3": "aws_", "gcs": "google_", "azure": "azure_"}


def provider_of(url: str) -> str | None:
    """Return "s3", "gcs" or "azure" for a provider's URL, as obstore tells them apart."""
    scheme, _, rest = url.lower().partition("://")
    host = rest.partition("/")[0] if scheme == "https" else ""
    if scheme in ("s3", "s3a") or host.endswith(("amazonaws.com", "r2.cloudflarestorage.com")):
        return "s3"
    if scheme in ("az", "adl", "azure", "abfs", "abfss"):
        return "azure"
    if host.endswith(("core.windows.net", "fabric.microsoft.com")):
        return "azure"
    return "gcs" if scheme == "gs" else None


def settings_for(url: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments of ``from_url``. What is ``given`` comes first, then hsgd's variable."""
    prefix = _PREFIXES.get(provider_of(url) or "", "")
    settings: dict[str, Any] = client_variables(prefix)
    for options in _from_variable(), given:
        settings |= _flattened(options, prefix)
    client = {name: settings.pop(name) for name in _OF_THE_CLIENT if name in settings}
    return settings | {"client_options": settings.get("client_options", {}) | client}


def client_variables(prefix: str) -> dict[str, Any]:
    """Read the client's options from a provider's variables, such as ``AWS_ALLOW_HTTP``.

    obstore reads the other variables itself, but drops these once it gets any ``client_options``.
    """
    found = {name: os.environ.get(f"{prefix}{name}".upper()) for name in _OF_THE_CLIENT if prefix}
    return {name: value for name, value in found.items() if value}


def _flattened(options: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """Spell each option one way, so that a later source replaces an earlier one's."""
    nested = dict(options)
    client = dict(nested.pop("client_options", None) or {})
    known = {name: client.pop(name) for name in _OF_THE_CLIENT if name in client}
    named = {**(nested.pop("config", None) or {}), **nested, **known}
    flat = {_spelled(name, prefix): value for name, value in named.items()}
    return flat | {"client_options": client}


def _spelled(name: str, prefix: str) -> str:
    short = name.lower().removeprefix(prefix)
    if prefix == "aws_":
        return "endpoint" if short == "endpoint_url" else short
    return short if short in _OF_THE_CLIENT else name.lower()


def _from_variable() -> dict[str, str]:
    """The text may hold secrets, so errors do not repeat it."""
    try:
        pairs = [word.partition("=") for word in shlex.split(os.environ.get(VARIABLE, ""))]
    except ValueError as error:
        raise ValueError(f"{VARIABLE} cannot be read: {error}") from None
    if not all(name and has_value for name, has_value, _ in pairs):
        raise ValueError(f"{VARIABLE} must be words of the form NAME=VALUE, with spaces between")
    return {name: value for name, _, value in pairs}
