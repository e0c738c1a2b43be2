"""Access to a bucket that waits out its outages, and checks the JSON documents that it reads."""

from __future__ import annotations

import logging
import math
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TypeVar

import msgspec

from hsgd.comm.store.bucket import MOST_DOCUMENT_BYTES, Bucket, Damaged, Refused, Unreachable
from hsgd.comm.store.clock import Clock
from hsgd.errors import SyncError

T = TypeVar("T")
_log = logging.getLogger("hsgd")
#: For so many seconds after opening, a refusal is taken for a slip in the settings.
_START_UP = 60.0


class Store:
    """A ``Bucket``'s methods with retries, and methods that read and write documents.

    Every call raises ``SyncError`` once the store has been out of reach for ``timeout`` seconds. A
    refusal counts as such an outage, but at start-up it raises at once, unless a request of the
    same kind has been served.

    Attributes:
        failed_at: when a request last failed. Another site's silence counts only from then on,
            since it may have been cut off by the same outage.
        closed: set it when the site leaves the run, to end all waits and retries.
        round_trip: the seconds of the quickest request so far.
        tally: the number of requests of each kind, and the bytes "sent" and "received".
    """

    def __init__(self, bucket: Bucket, timeout: float, clock: Clock | None = None) -> None:
        self.bucket, self.timeout, self.clock = bucket, timeout, clock or Clock()
        self.failed_at = float("-inf")
        self.closed = False
        self.round_trip = math.inf
        self.tally: Counter[str] = Counter()
        self._served: set[str] = set()
        self._opened_at = self.clock.now()

    def start(self, first_request: Callable[[], object]) -> None:
        """Make the request that shows whether the store can be used at all."""
        self._with_retries("get", first_request)

    def put(self, key: str, data: bytes) -> None:
        self._with_retries("put", lambda: self.bucket.put(key, data))
        self.tally["sent"] += len(data)

    def get(self, key: str, most: int) -> bytes:
        data = bytes(self._with_retries("get", lambda: self.bucket.get(key, most)))
        self.tally["received"] += len(data)
        return data

    def ranges(self, key: str, spans: Sequence[tuple[int, int]]) -> list[bytes]:
        found = [*map(bytes, self._with_retries("get", lambda: self.bucket.ranges(key, spans)))]
        self.tally["received"] += sum(map(len, found))
        return found

    def size(self, key: str) -> int:
        return self._with_retries("get", lambda: self.bucket.size(key))

    def keys(self, folder: str) -> dict[str, str]:
        return self._with_retries("list", lambda: self.bucket.keys(folder))

    def delete(self, keys: Sequence[str]) -> None:
        if keys:
            self._with_retries("delete", lambda: self.bucket.delete(keys))

    def write(self, key: str, document: object) -> None:
        """Write a document as JSON, replacing any that has this key."""
        self.put(key, msgspec.json.encode(document))

    def read(self, key: str, kind: type[T]) -> T | None:
        """Read a document, or return ``None`` if it is missing. A bad one raises ``Damaged``."""
        try:
            return msgspec.json.decode(self.get(key, MOST_DOCUMENT_BYTES), type=kind)
        except FileNotFoundError:
            return None
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise Damaged(f"{key} is damaged: {error}") from None

    def create(self, key: str, data: bytes) -> bool:
        won = self._with_retries("put", lambda: self.bucket.create(key, data))
        self.tally["sent"] += len(data)
        return won

    def write_once(self, key: str, document: T) -> T | None:
        """Write a document unless the key is taken, and return what the key holds afterwards.

        A refusal proves little: the reply to this very put may have been lost, and S3 also refuses
        a put that collides with one which then fails. So the key is read back, and may be empty.
        """
        won = self.create(key, msgspec.json.encode(document))
        return document if won else self.read(key, type(document))

    def claim(self, key: str, document: T) -> T:
        """Write a key once, and keep trying until it holds this document or another's."""
        began = self.clock.now()
        while (holder := self.write_once(key, document)) is None:
            if (waited := self.clock.now() - began) > self.timeout:
                raise SyncError(f"the store neither takes {key} nor shows one")
            self.pause(waited, 1.0)
        return holder

    def pause(self, waited: float, longest: float, sites: int = 2) -> None:
        """Sleep between two polls, for a tenth of the time ``waited`` so far, up to ``longest``.

        Polls thus get rarer as a wait gets longer, and add a twentieth to it on average. They are
        also rarer among more ``sites``, which together ask at most 200 times a second.
        """
        self.require_open()
        self.clock.sleep(min(max(waited / 10, max(sites, 2) / 200), longest))

    def require_open(self) -> None:
        """Raise ``SyncError`` if the site has left the run or the main thread has ended."""
        if self.closed or not threading.main_thread().is_alive():
            raise SyncError("this site has left the run")

    def _with_retries(self, kind: str, request: Callable[[], T]) -> T:
        began, has_failed, warned = self.clock.now(), False, False
        while True:
            self.tally[kind] += 1
            try:
                asked_at, found = self.clock.now(), request()
                self.round_trip = min(self.round_trip, self.clock.now() - asked_at)
                self._served.add(kind)
                return found
            except (Refused, Unreachable) as error:
                is_refusal = isinstance(error, Refused)
                is_new = kind not in self._served and began - self._opened_at < _START_UP
                if is_refusal and is_new:
                    raise SyncError(f"the store refused: {error}") from None
                self.failed_at = self.clock.now()
                if not has_failed:  # A transfer may have gone well for long before it broke.
                    began, has_failed = max(began, self.failed_at - self.timeout / 2), True
                if (waited := self.failed_at - began) > self.timeout:
                    state = "refused" if is_refusal else "been out of reach"
                    message = f"the store has {state} for {self.timeout:g} s: {error}"
                    raise SyncError(message) from None
                if waited > min(5, self.timeout / 4) and not warned:
                    warned, state = True, "refuses" if is_refusal else "is out of reach"
                    _log.warning("the store %s, and this site waits: %s", state, error)
                self.pause(4 * waited, 2.0)
