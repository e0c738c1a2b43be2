"""The counts of rounds and bytes that ``HSGD.traffic()`` returns."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class LevelTraffic:
    """What one worker has done at one level since construction.

    Attributes:
        rounds: the rounds in which this level was the outermost one due. ``synchronize`` counts for
            the last level.
        bytes_sent: the bytes sent, in any round, to workers that first share a group with this one
            at this level.
        measuring_bytes_sent: the same count for ``averaged()``, measuring and planning.
        algorithm: "tiered" or "flat", or ``None`` for a lone worker.
    """

    rounds: int
    bytes_sent: int
    measuring_bytes_sent: int
    algorithm: str | None
