"""How a stream's bytes lie in its files: in frames that can each be fetched and checked alone.

A file is a safetensors file with one tensor of bytes. In it, each frame is followed by a CRC-32,
which also covers the stream's key and the frame's place.
"""

from __future__ import annotations

import json
import zlib
from collections.abc import Iterator, Sequence

from hsgd.comm.store.bucket import Damaged
from hsgd.comm.store.documents import Stream
from hsgd.schedule import ranges
from hsgd.schedule.ranges import Ranges

Span = tuple[int, int]
#: A file holds at most this much, so that the bytes in flight are few.
MOST_FILE_BYTES = 2**23
_HEADER_BYTES, _CRC_BYTES = 96, 4


def frame_for(size: int) -> int:
    """Choose frames that are small beside the slice of one site among hundreds."""
    return min(max(1 << (size // 2048).bit_length(), 2**9), 2**20)


def rounded_up(size: int, unit: int) -> int:
    """Round a size up to whole units."""
    return size + -size % unit


def file_key(stream: Stream, number: int) -> str:
    """Name one of a stream's files."""
    return f"{stream.key}.{number}.safetensors"


def file_spans(stream: Stream) -> list[Span]:
    """List the bytes of the stream that each of its files holds."""
    starts = range(0, stream.total, stream.file_bytes)
    return [(start, min(start + stream.file_bytes, stream.total)) for start in starts]


def by_file(stream: Stream, spans: Sequence[Span]) -> dict[int, Ranges]:
    """Widen these spans to whole frames, and sort them into the files that hold them."""
    frame, found = stream.frame, dict[int, Ranges]()
    wide = ((a - a % frame, min(rounded_up(b, frame), stream.total)) for a, b in spans if a < b)
    for start, stop in ranges.union(list(wide)):
        for number in range(start // stream.file_bytes, (stop - 1) // stream.file_bytes + 1):
            low, high = number * stream.file_bytes, (number + 1) * stream.file_bytes
            found.setdefault(number, []).append((max(start, low), min(stop, high)))
    return found


def stored_span(stream: Stream, span: Span) -> Span:
    """Find where whole frames of the stream lie in their file."""
    first = span[0] - span[0] % stream.file_bytes
    start, stop = (each - first + _CRC_BYTES * -((first - each) // stream.frame) for each in span)
    return _HEADER_BYTES + start, _HEADER_BYTES + stop


def packed(stream: Stream, start: int, data: memoryview) -> bytes:
    """Make the file that holds these bytes, which lie at ``start`` in the stream."""
    size = stored_span(stream, (start, start + len(data)))[1] - _HEADER_BYTES
    header = json.dumps({"frames": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}})
    pieces: list[bytes | memoryview] = [(_HEADER_BYTES - 8).to_bytes(8, "little")]
    pieces.append(header.encode().ljust(_HEADER_BYTES - 8))
    for at in range(0, len(data), stream.frame):
        frame = data[at : at + stream.frame]
        pieces += [frame, _checksum(stream, start + at, frame)]
    return b"".join(pieces)


def unpacked(stream: Stream, span: Span, stored: memoryview) -> bytes:
    """Check the bytes at a ``stored_span``, and return the stream's. Raises ``Damaged``."""
    return b"".join(_checked_frames(stream, span, stored))


def _checked_frames(stream: Stream, span: Span, stored: memoryview) -> Iterator[memoryview]:
    for count, start in enumerate(range(*span, stream.frame)):
        at = count * (stream.frame + _CRC_BYTES)
        stop = at + min(stream.frame, span[1] - start)
        if stored[stop : stop + _CRC_BYTES] != _checksum(stream, start, stored[at:stop]):
            raise Damaged(f"{file_key(stream, start // stream.file_bytes)} fails its checksum")
        yield stored[at:stop]


def _checksum(stream: Stream, start: int, frame: memoryview) -> bytes:
    place = zlib.crc32(f"{stream.key} {start}".encode())
    return zlib.crc32(frame, place).to_bytes(_CRC_BYTES, "little")
