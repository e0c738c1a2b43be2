"""What a group learns from timing its own rounds: which all-reduce algorithm is faster, and how
many bytes to have in flight.

Only the timings of the group's first worker count. The others read its choices from each round's
header, so that all members use the same ones.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from hsgd.comm.shard_plans import CPU_CHUNK_BYTES

#: Below this many bytes a second the link is the limit, and the flat algorithm only sends more.
_FAST_LINK = 150e6
#: The one flat round touches fresh memory, so it need reach only this share of the best speed.
_COLD = 0.8
#: A link with no latency needs this many bytes in flight.
SMALLEST_WINDOW = 2**20
#: The window is this many bandwidth-delay products: queues add delay, and a window caps the rate.
_HEADROOM = 4
_MOST_CHUNKS_IN_FLIGHT, _MOST_BYTES_IN_FLIGHT = 64, 64 * 2**20
#: So many small swaps in a row that take so long show a long link, where priming may pay.
SLOW_SWAPS, LONG_LINK_SECONDS = 2, 0.025


@dataclass
class Pacing:
    """One group's choice of algorithm and of window.

    Two tiered rounds measure the link. If it is fast, the third round tries the flat algorithm, and
    the faster of the two stays.

    Attributes:
        slow_swaps: how many rounds in a row have swapped a small model, and been slow.
        primed: whether the connections have been primed for such rounds, or found not to need it.
        settled: whether the choice of algorithm is final.
        round_trip: its length in seconds, which is measured once a round is large enough to need
            it.
        window: the bytes to have in flight between the group's children.
    """

    flat: bool = False
    settled: bool = False
    round_trip: float | None = None
    window: int = SMALLEST_WINDOW
    slow_swaps: int = 0
    primed: bool = False
    _speeds: list[float] = field(default_factory=list)

    @property
    def name(self) -> str:
        """The name of the algorithm in use."""
        return "flat" if self.flat else "tiered"

    def follow_rate(self, bytes_per_second: float = _FAST_LINK / _HEADROOM) -> None:
        """Size the window for a measured rate. The default is a guess, for before the first one."""
        product = bytes_per_second * (self.round_trip or 0.0)
        self.window = int(min(max(_HEADROOM * product, SMALLEST_WINDOW), _MOST_BYTES_IN_FLIGHT))

    def compare(self, bytes_per_second: float) -> None:
        """Take one round's speed into account, and choose the next round's algorithm."""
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
    """Return for how many ticks a chunk task pauses after it posts a message between children.

    One task starts at each tick, so this is also the number of chunks in flight.
    """
    least = 2 if message_bytes > CPU_CHUNK_BYTES else max(fan_in, 4)
    return min(max(math.ceil(window / max(message_bytes, 1)), least), _MOST_CHUNKS_IN_FLIGHT)
