"""What a group learns from its own rounds: which all-reduce is faster, and how much to have in
flight. Only its first worker measures; the others read the outcome from each round's header.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from hsgd.comm.shard_plans import CPU_CHUNK_BYTES

#: Below this many bytes a second the link is the limit, and the flat algorithm only sends more.
_FAST_LINK = 150e6
#: The one flat round touches fresh memory, so it need reach only this share of the best speed.
_COLD = 0.8
#: The bytes in flight that a link with no latency needs.
SMALLEST_WINDOW = 2**20
#: In bandwidth-delay products. Queues lengthen the round trip, and a rate may be a window's doing.
_HEADROOM = 4
_MOST_CHUNKS_IN_FLIGHT, _MOST_BYTES_IN_FLIGHT = 64, 64 * 2**20


@dataclass
class Pacing:
    """Two tiered rounds measure the link. If it is fast, the third tries flat; the faster stays."""

    flat: bool = False
    settled: bool = False
    #: Seconds, once a round has been large enough to need it.
    round_trip: float | None = None
    #: Bytes to have in flight between the group's children.
    window: int = SMALLEST_WINDOW
    _speeds: list[float] = field(default_factory=list)

    @property
    def name(self) -> str:
        return "flat" if self.flat else "tiered"

    def follow_rate(self, bytes_per_second: float = _FAST_LINK / _HEADROOM) -> None:
        product = bytes_per_second * (self.round_trip or 0.0)
        self.window = int(min(max(_HEADROOM * product, SMALLEST_WINDOW), _MOST_BYTES_IN_FLIGHT))

    def compare(self, bytes_per_second: float) -> None:
        if self.settled:
            return
        if self.flat:
            self.flat, self.settled = bytes_per_second > _COLD * max(self._speeds), True
            return
        self._speeds.append(bytes_per_second)
        if len(self._speeds) == 2:
            self.flat = max(self._speeds) > _FAST_LINK
            self.settled = not self.flat


def lag_for(window: int, message_bytes: float, fan_in: int) -> int:
    """For how many ticks a message between children may be under way."""
    least = 2 if message_bytes > CPU_CHUNK_BYTES else max(fan_in, 4)
    return min(max(math.ceil(window / max(message_bytes, 1)), least), _MOST_CHUNKS_IN_FLIGHT)
