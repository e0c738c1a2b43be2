"""The few operations that sites need of an object store, and their implementation with obstore."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any, Protocol

import obstore
from obstore import exceptions
from obstore.store import LocalStore, from_url

from hsgd.comm.store.options import settings_for

#: One request carries at most this much, and so many are under way at once. S3 wants parts of 5 MiB
#: or more, and at most 10,000 of them.
REQUEST_BYTES, _AT_ONCE = 8 * 2**20, 4
_LONGEST_REQUEST = 120.0
Bytes = bytes | memoryview


class Unreachable(OSError):
    """A request failed, and the store may or may not have carried it out. A retry may help."""


class Refused(OSError):
    """A request failed in a way that no retry will mend, such as a missing permission."""


class Damaged(ValueError):
    """An object is missing, or is not what it should be."""


class Bucket(Protocol):
    """An object store. Its methods raise ``Unreachable`` or ``Refused``, and ``Store`` retries."""

    def put(self, key: str, data: Bytes) -> None:
        """Write an object, replacing any that has this key."""

    def create(self, key: str, data: Bytes) -> bool:
        """Write an object only if its key is free, and return whether it was."""

    def get(self, key: str, most: int) -> Bytes:
        """Read a whole object.

        Raises ``FileNotFoundError`` if it is missing, and ``Damaged`` if it has over ``most``
        bytes.
        """

    def ranges(self, key: str, spans: Sequence[tuple[int, int]]) -> list[bytes]:
        """Read the bytes ``start:stop`` of an object, for each of ``spans``.

        A span that reaches past the end is cut short.
        """

    def size(self, key: str) -> int:
        """Return an object's length in bytes."""

    def keys(self, folder: str) -> dict[str, str]:
        """Return all keys under ``folder``, each with a tag that changes with its contents."""

    def delete(self, keys: Sequence[str]) -> None:
        """Remove these objects. It is no error if one is gone already."""


class ObjectBucket:
    """The ``Bucket`` at ``store``, which is a URL, a folder or one of obstore's stores.

    ``options`` go to obstore with a URL, and the secrets among them are kept out of error messages.
    With ``create``, a missing folder is made.
    """

    def __init__(
        self, store: Any, options: Mapping[str, Any], timeout: float, create: bool = True
    ) -> None:
        self._secrets = [secret for secret in _secrets_in(options) if len(secret) >= 8]
        with self._errors():
            if not isinstance(store, str):
                self._store = store
            elif "://" in store and not store.startswith("file://"):
                limit = timedelta(seconds=min(timeout, _LONGEST_REQUEST))
                settings = {"retry_config": {"max_retries": 2}, **settings_for(store, options)}
                settings["client_options"] = {"timeout": limit, **settings["client_options"]}
                self._secrets += [secret for secret in _secrets_in(settings) if len(secret) >= 8]
                self._store = from_url(store, **settings)
            else:
                path = Path(store.removeprefix("file://")).expanduser()
                self._store = LocalStore(path, automatic_cleanup=True, mkdir=create)

    def put(self, key: str, data: Bytes) -> None:
        sizes = {"chunk_size": max(REQUEST_BYTES, len(data) // 9000), "max_concurrency": _AT_ONCE}
        with self._errors():
            obstore.put(self._store, key, data, **sizes)  # type: ignore[arg-type]

    def create(self, key: str, data: Bytes) -> bool:
        with self._errors():
            try:
                obstore.put(self._store, key, data, mode="create", use_multipart=False)
            except (exceptions.AlreadyExistsError, exceptions.PreconditionError):
                return False
        return True

    def get(self, key: str, most: int) -> Bytes:
        with self._errors():
            found = obstore.get(self._store, key)
            if (size := found.meta["size"]) > most:
                raise Damaged(f"{key} has {size:,} bytes, where {most:,} is the most")
            return memoryview(found.bytes())

    def ranges(self, key: str, spans: Sequence[tuple[int, int]]) -> list[bytes]:
        """Read the spans a few requests at a time, so that a slow link can finish each in time."""
        cuts = [
            (number, at, min(at + REQUEST_BYTES, stop))
            for number, (start, stop) in enumerate(spans)
            for at in range(start, stop, REQUEST_BYTES)
        ]
        pieces: list[list[Any]] = [[] for _ in spans]
        while cuts:
            count = sum(stop - cuts[0][1] <= _AT_ONCE * REQUEST_BYTES for *_, stop in cuts)
            (numbers, starts, stops), cuts = zip(*cuts[:count], strict=True), cuts[count:]
            with self._errors(key):
                got = obstore.get_ranges(self._store, key, starts=starts, ends=stops, coalesce=4096)
            for number, piece in zip(numbers, got, strict=True):
                pieces[number].append(piece)
        return [b"".join(of_span) for of_span in pieces]

    def size(self, key: str) -> int:
        with self._errors():
            return obstore.head(self._store, key)["size"]

    def keys(self, folder: str) -> dict[str, str]:
        with self._errors():
            try:
                found = obstore.list(self._store, folder).collect()
            except FileNotFoundError as error:  # it is the bucket that is missing
                raise Refused(self._scrubbed(error)) from None
        return {meta["path"]: f"{meta['e_tag']} {meta['last_modified']}" for meta in found}

    def delete(self, keys: Sequence[str]) -> None:
        with self._errors(), contextlib.suppress(FileNotFoundError):  # another site was quicker
            obstore.delete(self._store, list(keys))

    @contextlib.contextmanager
    def _errors(self, key: str = "") -> Iterator[None]:
        """Turn obstore's errors into ``Refused`` or ``Unreachable``."""
        final = (
            exceptions.PermissionDeniedError,
            exceptions.UnauthenticatedError,
            exceptions.NotSupportedError,
            exceptions.UnknownConfigurationKeyError,
            exceptions.InvalidPathError,
            NotImplementedError,
        )
        try:
            yield
        except final as error:
            raise Refused(self._scrubbed(error)) from None
        except exceptions.BaseError as error:
            if re.search("range was invalid|416 Range", str(error)):
                raise Damaged(f"{key} is cut short") from None
            raise Unreachable(self._scrubbed(error)) from None

    def _scrubbed(self, error: Exception) -> str:
        """Return an error's message without secrets.

        A request's query may hold a signature, and a server's reply may repeat a key.
        """
        text = re.sub(r"\?\S+|<.*", "", str(error).split("\n")[0])
        for secret in self._secrets:
            text = text.replace(secret, "...")
        return text


def _secrets_in(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secrets_in(value)
        elif isinstance(value, str) and re.search("key|secret|token|sas", name, re.IGNORECASE):
            yield value
