"""Keeps the bytes in flight within a bound, by how reads are cut and by when they may start."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Sequence

from hsgd.comm.store.faults import Unreachable

#: An upload goes in requests of this much, of which so many are under way at once. S3 wants parts
#: of 5 MiB or more, and at most 10,000 of them.
REQUEST_BYTES, AT_ONCE = 8 * 2**20, 4
WINDOW_BYTES = AT_ONCE * REQUEST_BYTES
#: A transfer of at most this much waits for no other, so that a heartbeat never waits for a part.
SMALL_BYTES = 2**16
#: Spans that lie so close together are read by one request.
_GAP = 4096
Span = tuple[int, int]


class Window:
    """Admits transfers in one direction while they add up to ``most`` bytes or less.

    Many at once would share a slow link so thinly that some fall silent. A larger one goes alone.
    """

    def __init__(self, most: int = WINDOW_BYTES) -> None:
        self._most, self._in_flight, self._changed = most, 0, threading.Condition()
        self._failures, self._failure = 0, ""

    @contextlib.contextmanager
    def holding(self, size: int) -> Iterator[None]:
        """Wait for room. That ends, as each transfer has a limit and its failure fails the queue.

        Otherwise, with the store away, each in the queue would wait out the same silence in turn.
        """
        if size <= SMALL_BYTES:
            yield
            return
        size = min(size, self._most)
        with self._changed:
            failures = self._failures
            while self._in_flight + size > self._most:
                self._changed.wait()
                if self._failures > failures:
                    raise Unreachable(self._failure)
            self._in_flight += size
        try:
            yield
        except Unreachable as error:
            with self._changed:
                self._failures, self._failure = self._failures + 1, str(error)
            raise
        finally:
            with self._changed:
                self._in_flight -= size
                self._changed.notify_all()


def batches_for(spans: Sequence[Span]) -> list[list[Span]]:
    """Plan the requests that cover these spans, in order, in batches that fit the window.

    A span that fits one request is not cut, so that it need not be put together again.
    """
    requests: list[Span] = []
    for start, stop in sorted(span for span in spans if span[0] < span[1]):
        first, end = requests[-1] if requests else (0, -_GAP - 1)
        if start <= end + _GAP and stop - first <= WINDOW_BYTES:
            requests[-1] = first, max(end, stop)
        else:
            cuts = range(max(start, end), stop, WINDOW_BYTES)
            requests += [(at, min(at + WINDOW_BYTES, stop)) for at in cuts]
    batches: list[list[Span]] = []
    room = 0
    for start, stop in requests:
        if stop - start > room:
            batches.append([])
            room = WINDOW_BYTES
        batches[-1].append((start, stop))
        room -= stop - start
    return batches
