"""Who combines which slice of a round, and who takes over when that one has gone.

The record fixes the parts. Each slice of their mean is then written once, by a conditional put, so
the round has one outcome whoever writes it. Anyone can make a slice from the record and the parts.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from hsgd.comm.store.bucket import Damaged
from hsgd.comm.store.documents import Contribution, Record, Slice
from hsgd.comm.store.history import History
from hsgd.comm.store.presence import TAKE_OVER, PeerTable, beat_for

#: A holder fetches at least this much, since each slice costs every site a request.
_LEAST_FETCHED = 2**14
#: The quickest link's weight. One that is slower by more than this factor holds no slice.
_TOP_WEIGHT = 8
#: An upload of fewer seconds says more about the round trip than about the link's speed.
TOO_QUICK_TO_TIME = 0.5


class SlicedMean(Protocol):
    """What waiting for a round's slices asks of its tensors. A slice may take several files."""

    def holders(self) -> Mapping[int, str]:
        """Name the holder of each file, by the file's number."""

    def make(self, number: int) -> None:
        """Combine the parts for one file, and publish it unless another has."""

    def missing(self) -> list[int]:
        """Fetch the files that are needed and there, and list those that are not there yet."""


def assign(parts: Sequence[Contribution], last: Record | None = None) -> list[Slice]:
    """Share a round's mean out among its sites, by the speed of their links.

    The ``last`` round's slices stay while they about fit. Moving them wastes a draft, and each
    holder's error feedback.
    """
    # A link that was too quick to be timed counts as the best one.
    best = max(part.upload_speed or part.size / TOO_QUICK_TO_TIME for part in parts)
    slower = {part.site: best / (part.upload_speed or best or 1) or 1 for part in parts}
    weights = {site: _TOP_WEIGHT >> int(math.log2(times) + 0.25) for site, times in slower.items()}
    count = max(sum(part.size for part in parts) // _LEAST_FETCHED, 1)
    # The first by name leads the round, and so is the last to be given more work.
    chosen = sorted(weights, key=lambda site: (weights[site], site))[-count:]
    new = {site: weights[site] for site in sorted(chosen) if weights[site]}
    old = {each.holder: each.weight for each in last.slices} if last else {}
    fits = len(old) == len(new) and all(
        own / 2 <= weights.get(site, 0) <= 2 * own for site, own in old.items()
    )
    return [Slice(site, weight) for site, weight in (old if fits else new).items()]


def complete(
    mean: SlicedMean, record: Record, history: History, peers: PeerTable, me: str, grace: float
) -> None:
    """Wait for a round's slices, and take over those that nobody else will make.

    A holder has made its own by now. Raises ``Damaged``.
    """
    store, holders, takers = history.store, mean.holders(), _Takers(record, peers, me, grace)
    began = looked_at = came_at = store.clock.now()
    count = math.inf
    while missing := mean.missing():
        now = store.clock.now()
        if len(missing) < count:
            count, came_at, looked_at = len(missing), now, now
        if now - looked_at > min(beat_for(grace) / 2, max((now - began) / 2, 0.5)):
            looked_at = now
            store.clock.together([peers.look, _requiring_kept(history, record)])
            # A holder that beats on may yet be stuck. Then one site takes over, and at last all.
            patience = (now - began) / store.timeout
            for number in missing:
                if patience > 1 or takers.is_mine(number, holders[number], patience > 0.5):
                    mean.make(number)
        store.pause(max(now - came_at, (now - began) / 4), min(grace / 10, 1.0), len(record.parts))


class _Takers:
    """All who wait work out alike whose turn it is to make a missing file."""

    def __init__(self, record: Record, peers: PeerTable, me: str, grace: float) -> None:
        self._record, self._peers, self._me, self._grace = record, peers, me, grace

    def is_mine(self, number: int, holder: str, is_overdue: bool) -> bool:
        sites = [part.site for part in self._record.parts if part.site != holder]
        first = number % max(len(sites), 1)
        in_turn = [*[holder] * (not is_overdue), *sites[first:], *sites[:first]]
        return next(filter(self._is_at_it, in_turn), self._me) == self._me

    def _is_at_it(self, site: str) -> bool:
        """Whether the job that had a part in this round, or the combiner, is still in the round."""
        if site == self._me:
            return True
        beat, part = self._peers.heartbeats([site]).get(site), self._record.part_of(site)
        if beat is None or self._peers.is_gone(site, TAKE_OVER * self._grace):
            return False
        is_same_job = part is None or beat.token == part.token
        is_at_work = beat.state in ("training", "uploading")
        return is_same_job and is_at_work and beat.round <= self._record.round


def _requiring_kept(history: History, record: Record) -> Callable[[], None]:
    def require() -> None:
        index = history.snapshot_index()
        is_pinned = any(pin > record.round for pin in index.pins)
        if index.watermark > record.round and not is_pinned:
            raise Damaged(f"round {record.round} has been removed")

    return require
