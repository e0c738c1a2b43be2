"""The few operations that sites need of an object store, and their implementation with obstore."""

from __future__ import annotations

import bisect
import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent import futures
from typing import Any, Protocol

from hsgd.comm.background import started
from hsgd.comm.store import folder as folders
from hsgd.comm.store.client import Client, connect
from hsgd.comm.store.faults import Damaged, Refused, Unreachable, translated
from hsgd.comm.store.flow import AT_ONCE, REQUEST_BYTES, SMALL_BYTES, Span, Window, batches_for
from hsgd.comm.store.naming import HEARTBEATS, RUN, TRIAL
from hsgd.comm.store.pieces import Bytes, Contents, pieces_of

__all__ = ["Bucket", "Damaged", "ObjectBucket", "Refused", "Unreachable"]

MOST_DOCUMENT_BYTES = 64 * 2**20
#: The seconds for which a server may be silent, at least and at most.
_SILENCE = 20.0, 60.0
#: An upload that is slower than this, in bytes a second, has stalled though the store answers.
_SLOWEST = 8000
#: A shorter download that breaks just starts over.
_RESUMED_FROM = 2**20
_RECONNECT_AFTER, _CONTENDED_AFTER = 1.0, 1.0


class Bucket(Protocol):
    """An object store. Its methods raise ``Unreachable`` or ``Refused``, and ``Store`` retries."""

    def put(self, key: str, data: Contents) -> None:
        """Write an object, replacing any that has this key."""

    def create(self, key: str, data: Contents) -> bool:
        """Write an object only if its key is free, and return whether it was."""

    def get(self, key: str, most: int) -> Bytes:
        """Read a whole object.

        Raises ``FileNotFoundError`` if it is missing, and ``Damaged`` if it has over ``most``
        bytes.
        """

    def ranges(self, key: str, spans: Sequence[Span]) -> Sequence[Bytes]:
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
    With ``create``, a missing folder is made. A request fails once the store has been silent for a
    part of ``timeout``, and may otherwise take as long as the link needs.
    """

    def __init__(
        self, store: Any, options: Mapping[str, Any], timeout: float, create: bool = True
    ) -> None:
        self._silence = min(max(timeout / 4, _SILENCE[0]), _SILENCE[1], timeout)
        self._connect = functools.partial(connect, store, options, self._silence, create)
        self._client, self._connected_at = self._connect(), time.monotonic()
        self._up, self._down = Window(), Window()

    def put(self, key: str, data: Contents) -> None:
        self._write(key, data, replace=True)

    def create(self, key: str, data: Contents) -> bool:
        """A small put that is slow to answer counts as lost once the key is seen to exist.

        Sites that start together all try the same keys. A store may let those puts through one by
        one, seconds apart, while it shows the winner's object at once.
        """
        write = functools.partial(self._write, key, data, replace=False)
        if self._client.folder is not None or len(data) > SMALL_BYTES or TRIAL in key:
            return write()
        (thread, outcome), seconds = started(write, "hsgd upload", daemon=True), _CONTENDED_AFTER
        while True:
            thread.join(seconds)
            if outcome.done():
                return outcome.result()
            with contextlib.suppress(FileNotFoundError):
                self.size(key)
                return False
            seconds *= 2

    def get(self, key: str, most: int) -> Bytes:
        # A file's size is known beforehand. A document's limit says nothing: nearly all are small.
        expected = most if most < MOST_DOCUMENT_BYTES else 0
        with self._down.holding(expected):
            return self._read(key, None, most)

    def ranges(self, key: str, spans: Sequence[Span]) -> Sequence[Bytes]:
        found: dict[int, memoryview] = {}
        for batch in batches_for(spans):
            with self._down.holding(sum(stop - start for start, stop in batch)):
                found |= self._read_side_by_side(key, batch)
        offsets, fetched = sorted(found), [found[start] for start in sorted(found)]

        def bytes_of(start: int, stop: int) -> Bytes:
            first, end = (
                max(bisect.bisect(offsets, start) - 1, 0),
                bisect.bisect_left(offsets, stop),
            )
            parts = [
                fetched[at][max(start - offsets[at], 0) : stop - offsets[at]]
                for at in range(first, end)
            ]
            return parts[0] if len(parts) == 1 else b"".join(parts)

        return [bytes_of(start, stop) for start, stop in spans]

    def size(self, key: str) -> int:
        with self._request(key) as client:
            return client.library.head(client.store, key)["size"]

    def keys(self, folder: str) -> dict[str, str]:
        with self._request() as client:
            found = client.library.list(client.store, folder).collect()
        return {meta["path"]: f"{meta['e_tag']} {meta['last_modified']}" for meta in found}

    def delete(self, keys: Sequence[str]) -> None:
        with self._request() as client:
            try:
                client.library.delete(client.store, list(keys))
            except FileNotFoundError:  # Another site was quicker, and obstore has stopped there.
                for key in keys:
                    with contextlib.suppress(FileNotFoundError):
                        client.library.delete(client.store, key)

    def _read_side_by_side(self, key: str, spans: Sequence[Span]) -> dict[int, memoryview]:
        """Return each span's bytes by its start."""
        long = [span for span in spans if span[1] - span[0] > _RESUMED_FROM]
        jobs = {span[0]: functools.partial(self._read, key, span, span[1]) for span in long}
        reads = {at: started(job, "hsgd download", daemon=True)[1] for at, job in jobs.items()}
        found: dict[int, memoryview] = {}
        try:
            if short := [span for span in spans if span[0] not in reads]:
                starts, ends = zip(*short, strict=True)
                with self._request(key) as client:
                    got = client.library.get_ranges(
                        client.store, key, starts=starts, ends=ends, coalesce=0
                    )
                found = {at: memoryview(data) for at, data in zip(starts, got, strict=True)}
        finally:
            futures.wait(reads.values())  # They count against the window until they have ended.
        return found | {at: read.result() for at, read in reads.items()}

    def _read(self, key: str, span: Span | None, most: int) -> memoryview:
        """A long download that breaks goes on from there, as long as each try brings something.

        A server may cut off a slow reader every time, and then starting over would never end.
        """
        data, filled, tag = memoryview(b""), 0, None
        while not data or filled < len(data):
            before = filled
            try:
                with self._request(key) as client:
                    found = client.library.get(client.store, key, options=span and {"range": span})
                    (start, stop), meta = found.range, found.meta
                    if stop > most:
                        raise Damaged(
                            f"{key} has {meta['size']:,} bytes, where {most:,} is the most"
                        )
                    if not data and (client.folder or stop - start <= _RESUMED_FROM):
                        return memoryview(found.bytes())
                    if not data:
                        data, tag = memoryview(bytearray(stop - start)), meta["e_tag"]
                    if (meta["e_tag"], stop - start) != (tag, len(data) - filled):
                        raise Unreachable(f"{key} was replaced while it was being read")
                    for piece in found.stream(_RESUMED_FROM // 4):
                        data[filled : filled + len(piece)] = piece
                        filled += len(piece)
                    if filled < len(data):
                        raise Unreachable(f"the download of {key} has ended early")
            except Unreachable:
                if filled == before:
                    raise
                span = start + filled - before, stop
        return data

    def _write(self, key: str, data: Contents, replace: bool) -> bool:
        if (root := self._client.folder) is not None:
            # A heartbeat is worth nothing after a power cut, and must not wait for a busy disk.
            flush = not key.startswith(f"{HEARTBEATS}/")
            return folders.write(root, key, pieces_of(data, REQUEST_BYTES), replace, flush)
        given_up = threading.Event()
        send = functools.partial(self._send, key, data, replace, given_up)
        if len(data) <= SMALL_BYTES:
            return send()
        with self._up.holding(len(data)):
            try:
                return self._while_the_store_answers(send, key, len(data))
            finally:
                given_up.set()

    def _send(self, key: str, data: Contents, replace: bool, given_up: threading.Event) -> bool:
        def pieces() -> Iterator[Bytes]:
            for piece in pieces_of(data, REQUEST_BYTES):
                if given_up.is_set():
                    raise Unreachable(f"the upload of {key} was given up")
                yield piece

        with self._request() as client:
            errors = client.library.exceptions
            try:
                client.library.put(
                    client.store if len(data) <= SMALL_BYTES else client.uploader,
                    key,
                    pieces(),
                    mode="overwrite" if replace else "create",
                    use_multipart=replace and len(data) > REQUEST_BYTES,
                    chunk_size=max(REQUEST_BYTES, len(data) // 9000),
                    max_concurrency=AT_ONCE,
                )
            except (errors.AlreadyExistsError, errors.PreconditionError):
                if replace:
                    raise
                return False
        return True

    def _while_the_store_answers(self, send: Callable[[], bool], key: str, size: int) -> bool:
        """obstore shows no progress of an upload. So small requests beside it look for silence."""
        thread, outcome = started(send, "hsgd upload", daemon=True)
        limit = self._silence + size / _SLOWEST
        began = time.monotonic()
        while True:
            thread.join(self._silence / 2)
            if outcome.done():
                return outcome.result()
            if time.monotonic() - began > limit:
                raise Unreachable(f"the upload of {key} has not ended in {limit:.0f} s")
            with contextlib.suppress(FileNotFoundError, Refused):  # Those are answers too.
                self.size(RUN)

    @contextlib.contextmanager
    def _request(self, reading: str | None = None) -> Iterator[Client]:
        """Give a client, and turn obstore's errors into ours."""
        client = self._client
        known = client.library.exceptions.BaseError, FileNotFoundError, NotImplementedError
        try:
            yield client
        except known as error:
            if isinstance(fault := translated(error, client.secrets, reading), Refused):
                self._reconnect()
            raise fault from None

    def _reconnect(self) -> None:
        """Read the credentials again, since a login or a tool may have renewed them on disk."""
        if time.monotonic() - self._connected_at > _RECONNECT_AFTER:
            self._connected_at = time.monotonic()
            with contextlib.suppress(Refused):
                self._client = self._connect()
