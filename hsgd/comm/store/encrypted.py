"""A bucket that encrypts and authenticates all that passes through it."""

from __future__ import annotations

import contextlib
import itertools
import logging
import secrets
import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from weakref import WeakValueDictionary

from hsgd.comm.store.bucket import Bucket, Damaged
from hsgd.comm.store.cipher import (
    HEADER_SPAN,
    Cipher,
    Version,
    plain_size,
    sealed_size,
    segments_of,
    stored_span,
)
from hsgd.comm.store.naming import RUN
from hsgd.comm.store.pieces import Bytes, Contents, Pieces

_log = logging.getLogger("hsgd")
_MOST_VERSIONS, _MOST_WARNINGS = 2**14, 100


class EncryptedBucket:
    """The ``Bucket`` of plain objects that lies, encrypted, in ``stored``.

    An object that fails authentication raises ``Damaged``, and one whose name fails it is not
    listed. Both are named in the log, since the protocol passes over some objects in silence.
    """

    def __init__(self, stored: Bucket, cipher: Cipher) -> None:
        self._stored, self._cipher = stored, cipher
        self._writer, self._numbers = secrets.token_bytes(8), itertools.count()
        self._lock = threading.Lock()
        self._writing: WeakValueDictionary[str, threading.Lock] = WeakValueDictionary()
        # By key and writer: the number of the newest write that has been read, and when it was.
        self._newest: OrderedDict[tuple[str, bytes], tuple[int, int]] = OrderedDict()
        self._warned: set[str] = set()

    def put(self, key: str, data: Contents) -> None:
        # A beat and an announcement must land in the order of their numbers, or the one that
        # landed last would look like a replay.
        with self._lock:
            in_order = self._writing.setdefault(key, threading.Lock())
        with in_order:
            self._stored.put(self._name(key), self._sealed(key, data))

    def create(self, key: str, data: Contents) -> bool:
        return self._stored.create(self._name(key), self._sealed(key, data))

    def get(self, key: str, most: int) -> Bytes:
        with self._naming_faults():
            began = next(self._numbers)
            sealed = self._stored.get(self._name(key), sealed_size(most))
            data, version = self._cipher.open(key, sealed)
            self._require_newest(key, version, began)
        return data

    def ranges(self, key: str, spans: Sequence[tuple[int, int]]) -> Sequence[Bytes]:
        if not (numbers := segments_of(spans)):
            return [b"" for _ in spans]
        began, wanted = next(self._numbers), [HEADER_SPAN, *map(stored_span, numbers)]
        header, *bodies = self._stored.ranges(self._name(key), wanted)
        if not bodies[0]:  # Sites guess at files' lengths, so this is no sign of a forgery.
            raise Damaged(f"{key} ends before the bytes that were asked for")
        with self._naming_faults():
            segments = dict(zip(numbers, bodies, strict=True))
            found, version = self._cipher.open_spans(key, header, segments, spans)
            self._require_newest(key, version, began)
        return found

    def size(self, key: str) -> int:
        with self._naming_faults():
            return plain_size(key, self._stored.size(self._name(key)))

    def keys(self, folder: str) -> dict[str, str]:
        listed = {}
        for name, tag in self._stored.keys(folder).items():
            if key := RUN if name == RUN else self._cipher.verified(name):
                listed[key] = tag
            elif folder:  # The top also holds key.json, which is not this bucket's.
                self._warn(f"{name[:200]!r} fails authentication: no site of this run has named it")
        return listed

    def delete(self, keys: Sequence[str]) -> None:
        self._stored.delete([self._name(key) for key in keys])

    def _name(self, key: str) -> str:
        """``run.json`` keeps its name, by which any release knows that the place is taken."""
        return key if key == RUN else self._cipher.signed(key)

    def _sealed(self, key: str, data: Contents) -> Pieces:
        plain = bytes(data) if isinstance(data, Pieces) else data
        return self._cipher.seal(key, plain, Version(self._writer, next(self._numbers)))

    def _require_newest(self, key: str, version: Version, began: int) -> None:
        """Refuse a write if a later one by the same writer had been read before this read began.

        Reads that overlap may return in any order, so those prove nothing about each other.
        """
        with self._lock:
            number, seen_at = self._newest.get(entry := (key, version.writer), (-1, -1))
            if version.number < number and seen_at < began:
                raise Damaged(f"{key} was replayed: a newer version has been read before")
            if version.number > number:
                self._newest[entry] = version.number, next(self._numbers)
            self._newest.move_to_end(entry)
            if len(self._newest) > _MOST_VERSIONS:
                self._newest.popitem(last=False)

    @contextlib.contextmanager
    def _naming_faults(self) -> Iterator[None]:
        try:
            yield
        except Damaged as error:
            self._warn(str(error))
            raise

    def _warn(self, fault: str) -> None:
        """Log each fault once, and only so many that a flood of forgeries cannot fill the log."""
        if fault not in self._warned and len(self._warned) < _MOST_WARNINGS:
            self._warned.add(fault)
            _log.warning("%s; it is left out", fault)
