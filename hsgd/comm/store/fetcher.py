"""The bytes of a round's streams that one process holds, and moving them to and from the store."""

from __future__ import annotations

import bisect
import contextlib
import functools
import threading
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import msgspec

from hsgd.comm.store import frames
from hsgd.comm.store.bucket import Damaged
from hsgd.comm.store.documents import Stream
from hsgd.comm.store.frames import Span
from hsgd.comm.store.spool import Spool
from hsgd.comm.store.store import Store
from hsgd.errors import SyncError
from hsgd.schedule import ranges

T = TypeVar("T")
#: Some bytes of one stream.
Wanted = tuple[Stream, Sequence[Span]]
_BYTES_IN_FLIGHT, _MOST_REQUESTS, _FETCHED_AHEAD = 2**25, 16, 3
#: A draft's file is there when so many more of each slice's files have gone up.
_DRAFTS_LAG = 1.5
#: A file of which this share is wanted is fetched whole, which also shows its size.
_NEARLY_ALL = 0.85


class Missing(Damaged):
    """A stream's file is not in the store, or not yet."""


class Fetcher:
    """Fetches each byte once, and keeps it in a ``Spool``. Any thread may use it.

    Attributes:
        fetched: what it has been asked for and did not make itself, in order.
    """

    def __init__(self, store: Store, expected: int) -> None:
        self.store, self._spool = store, Spool(expected)
        self.fetched: list[Wanted] = []
        # By stream, sorted: each run of bytes that is held, and where it lies in the spool.
        self._runs: defaultdict[str, list[tuple[int, int, int]]] = defaultdict(list)
        self._lock, self._file_locks = threading.Lock(), dict[str, threading.Lock]()
        self._own, self._is_expecting = set[str](), False

    def hold(self, key: str, start: int, data: bytes | memoryview) -> None:
        """Keep bytes of a stream that this process has made itself."""
        self._own.add(key)
        self._keep(key, start, data)

    def hold_file(self, stream: Stream, data: bytes) -> None:
        """Keep a whole stream of one file, which this process has packed."""
        first = frames.stored_span(stream, (0, 0))[0]
        self.hold(
            stream.key, 0, frames.unpacked(stream, (0, stream.size), memoryview(data)[first:])
        )

    def read(self, key: str, start: int, stop: int) -> bytearray:
        """Copy bytes that are held. Padding that was never written reads as zeros."""
        out = bytearray(stop - start)
        with self._lock:
            runs = self._runs[key]
            first = max(bisect.bisect(runs, (start,)) - 1, 0)
            runs = runs[first : bisect.bisect(runs, (stop,))]
        for begin, end, place in runs:
            if (low := max(begin, start)) < (high := min(end, stop)):
                self._spool.read_into(
                    place + low - begin, memoryview(out)[low - start : high - start]
                )
        return out

    def file_of(self, stream: Stream, span: Span) -> bytes:
        """Make the file for one of ``file_spans``, from bytes that are held."""
        return frames.packed(stream, span[0], memoryview(self.read(stream.key, *span)))

    def upload(
        self, stream: Stream, at_once: int, holders: int, after_first: Callable[[], object]
    ) -> None:
        """Put all of a stream's files, in the order that so many ``holders`` of a draft expect."""
        spans, numbers = frames.file_spans(stream), _upload_order(stream, holders)

        def put(number: int) -> None:
            self.store.put(frames.file_key(stream, number), self.file_of(stream, spans[number]))
            if number == numbers[0]:
                after_first()

        self._in_turn([functools.partial(put, number) for number in numbers], at_once)

    def fetch(self, wanted: Iterable[Wanted]) -> None:
        """Fetch what is not held yet. Raises ``Damaged``."""
        jobs, largest = list[Callable[[], None]](), 1
        for stream, spans in (each for each in wanted if each[0].key not in self._own):
            self.fetched.append((stream, spans))
            for number, own in frames.by_file(stream, spans).items():
                jobs.append(functools.partial(self._fetch_file, stream, number, own))
                largest = max(largest, ranges.size(own))
        self._in_turn(jobs, min(_BYTES_IN_FLIGHT // largest + 1, _MOST_REQUESTS))

    def verify(self, stream: Stream, reads_back: bool) -> None:
        """Make sure that a stream of this process has arrived whole. Raises ``Damaged``."""

        def check(number: int, span: Span) -> None:
            if reads_back:
                self._got(stream, number, [span])
            else:
                size = self.store.size(key := frames.file_key(stream, number))
                require_size(key, size, frames.stored_span(stream, span)[1])

        jobs = [functools.partial(check, *each) for each in enumerate(frames.file_spans(stream))]
        with _naming_the_missing():
            self._in_turn(jobs, _MOST_REQUESTS)

    def expect(self, earlier: Sequence[Wanted], folder: str, holders: int) -> None:
        """In the background, fetch from this folder what an ``earlier`` round did from its own.

        A site's files are thus fetched while its later ones are still going up, so that the link is
        busy in both directions. A wrong guess costs only a few requests. The files of a draft by so
        many ``holders`` must be listed as they are made.
        """
        files: list[tuple[float, Stream, int, ranges.Ranges]] = []
        drafted = [stream.key for stream, _ in earlier if not stream.table]
        for stream, spans in earlier:
            key = f"{folder}/{stream.key.rpartition('/')[2]}"
            # The sample differs from round to round, so its bytes are left for later.
            guess = msgspec.structs.replace(stream, key=key, sample=[])
            own = [(start, min(stop, stream.size)) for start, stop in spans]
            order = _upload_order(guess, holders)
            for number, in_file in frames.by_file(guess, own).items():
                # This is the share of the upload's time after which the file should be there.
                due = order.index(number) / len(order) if number in order else 1.0
                if not stream.table:
                    due = (drafted.index(stream.key) + _DRAFTS_LAG * holders) / len(drafted)
                files.append((due, guess, number, in_file))
        if files:
            self._is_expecting = True
            in_order = [file[1:] for file in sorted(files, key=lambda file: file[0])]
            self.store.clock.spawn(functools.partial(self._fetch_as_they_come, in_order))

    def stop_expecting(self) -> None:
        """End ``expect``, since the record has said what is needed."""
        self._is_expecting = False

    def _fetch_as_they_come(self, files: list[tuple[Stream, int, ranges.Ranges]]) -> None:
        clock = self.store.clock

        def has_come(file: tuple[Stream, int, ranges.Ranges]) -> bool:
            try:
                self._fetch_file(*file, is_guess=True)
            except Damaged as error:  # The real fetch will say what is wrong with a damaged one.
                return not isinstance(error, Missing)
            return True

        def exists(key: str) -> bool:
            try:
                self.store.size(key)
            except FileNotFoundError:
                return False
            except Damaged:  # It is there, and the real fetch will say what is wrong with it.
                pass
            return True

        def await_(file: tuple[Stream, int, ranges.Ranges]) -> None:
            if not self._is_expecting or has_come(file):
                return
            with polling:  # Files come one after another, so it is enough to keep asking for one.
                began = clock.now()
                while self._is_expecting and not exists(frames.file_key(*file[:2])):
                    self.store.pause(2 * (clock.now() - began + 0.1), 1.0)
            if self._is_expecting:
                has_come(file)

        polling = threading.Lock()
        with contextlib.suppress(SyncError):
            self._in_turn([functools.partial(await_, file) for file in files], _FETCHED_AHEAD)

    def _fetch_file(
        self, stream: Stream, number: int, spans: ranges.Ranges, is_guess: bool = False
    ) -> None:
        with self._file_locks.setdefault(frames.file_key(stream, number), threading.Lock()):
            with self._lock:
                held = [run[:2] for run in self._runs[stream.key]]
            if spans := ranges.without(spans, held):
                with _naming_the_missing():
                    for (start, _), data in self._got(stream, number, spans, is_guess):
                        self._keep(stream.key, start, data)

    def _got(
        self, stream: Stream, number: int, spans: ranges.Ranges, is_guess: bool = False
    ) -> list[tuple[Span, bytes]]:
        key, first = frames.file_key(stream, number), number * stream.file_bytes
        whole = first, min(first + stream.file_bytes, stream.total)
        stored = [frames.stored_span(stream, span) for span in spans]
        if is_guess or ranges.size(spans) < _NEARLY_ALL * (whole[1] - first):
            pieces = [memoryview(piece) for piece in self.store.ranges(key, stored)]
        else:
            data = memoryview(self.store.get(key, size := frames.stored_span(stream, whole)[1]))
            require_size(key, len(data), size)
            pieces = [data[start:stop] for start, stop in stored]
        pairs = zip(spans, pieces, strict=True)
        return [(span, frames.unpacked(stream, span, piece)) for span, piece in pairs]

    def _keep(self, key: str, start: int, data: bytes | memoryview) -> None:
        run = start, start + len(data), self._spool.append(data)
        with self._lock:
            bisect.insort(self._runs[key], run)

    def _in_turn(self, jobs: Sequence[Callable[[], object]], at_once: int) -> None:
        """Run the jobs in order, beginning the next whenever one has ended."""
        waiting = list(jobs)
        in_order = iter(waiting)  # All threads draw from this one iterator.

        def work() -> None:
            try:
                for job in in_order:
                    job()
            except BaseException:
                waiting.clear()
                raise

        self.store.clock.together([work] * min(at_once, len(jobs)))


def lacking(
    store: Store, awaited: Sequence[T], has_come: Callable[[T], bool], asks_all: bool = False
) -> list[T]:
    """Return what has not come yet. Unless it ``asks_all``, it stops if the first has not."""
    if awaited and not asks_all and not has_come(awaited[0]):
        return [*awaited]
    rest = awaited if asks_all else awaited[1:]
    found = store.clock.together([functools.partial(has_come, each) for each in rest])
    return [each for each, came in zip(rest, found, strict=True) if not came]


def require_size(key: str, size: int, expected: int) -> None:
    """Raise ``Damaged`` unless a file has the size that its document gives."""
    if size != expected:
        fault = "cut short" if size < expected else "too large"
        raise Damaged(f"{key} is {fault}: {size:,} bytes, not {expected:,}")


def _upload_order(stream: Stream, holders: int) -> list[int]:
    """Each site begins with another file, so that every slice's holder has work from the start.

    For a draft, the first files of all holders' slices come before the second ones, and so on.
    """
    count = -(-stream.size // stream.file_bytes)
    first = zlib.crc32(stream.key.rpartition("/")[2].encode())

    def turn(number: int) -> tuple[int, int]:
        # A file counts for the slice in which it ends, since that one's holder needs it first.
        in_slice = ((number + 1) * holders - 1) % count // max(holders, 1)
        return in_slice, (number - first) % count

    return [*sorted(range(count), key=turn), *range(count, len(frames.file_spans(stream)))]


@contextlib.contextmanager
def _naming_the_missing() -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise Missing(f"a file is missing: {str(error)[:200]}") from None
