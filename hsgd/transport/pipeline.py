"""The all-reduce: buckets follow their routes, many at a time, so that no link stands idle."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import accumulate
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from hsgd.transport.buckets import Bucket, BufferPool, Rule, cut, working_bytes
from hsgd.transport.links import Link
from hsgd.transport.neighbours import SLOT_BYTES
from hsgd.transport.payload import Payload, sum_dtype
from hsgd.transport.routes import Hop, Routes
from hsgd.transport.shared_memory import SharedMemoryLink

_KIB = 1024
_IN_FLIGHT_BYTES = 8 * _KIB**2
#: In one hop the cost per message counts. With tiers, the slow link idles for a few buckets at
#: the start and the end of a round, so there should be many.
_LARGEST_BUCKET = SLOT_BYTES
_BUCKETS_PER_ROUND = {"one hop": 8, "tiers": 128}
_SMALL_BUCKET = 128 * _KIB
_SMALLEST_BUCKET = 8 * _KIB
#: For how many buckets a message may be under way: in one hop, inside a site, between sites.
_LAG_ONE_HOP, _LAG_NEAR, _LAG_FAR = 4, 2, 6


_Cut = tuple[int, int, list[Bucket]]


class Pipeline:
    """Each mean is computed by one worker and copied to the rest, so members agree to the bit.

    Partial means stay in our own buffers. A failure leaves the user's tensors old or finished.
    """

    def __init__(
        self, link: Link, shortcut: SharedMemoryLink | None, bucket_bytes: int | None
    ) -> None:
        self._link = shortcut or link
        self._shortcut = shortcut
        self._receives_early = link.receives_early
        self._bucket_bytes = bucket_bytes
        self._pool = BufferPool(link.device)
        self._arrived: list[tuple[Bucket, Tensor]] = []
        self._cuts: WeakKeyDictionary[Payload, dict[tuple[int, ...], _Cut]] = WeakKeyDictionary()

    def run(self, routes: Routes, payload: Payload) -> int:
        """Combine ``payload`` in place and return its size in bytes."""
        # A bucket spends this many ticks in each stage, while the buckets behind it start.
        if routes.tiers == 1:
            upward = [max(routes.fan_in, _LAG_ONE_HOP)]
        else:
            upward = [_LAG_NEAR] * (routes.tiers - 1) + [max(routes.fan_in, _LAG_FAR)]
        starts = [0, *accumulate(upward + upward[::-1])]
        total, bucket_bytes, buckets = self._cut(payload, routes, starts[-1])
        self._pool.reserve(bucket_bytes)
        journeys = [self._journey(bucket, routes, turn) for turn, bucket in enumerate(buckets)]
        # All workers walk the same ticks in the same order, so both ends of a message have posted
        # it before either waits for it: no deadlock.
        for tick in range(len(journeys) + starts[-1]):
            for start in reversed(starts):
                if 0 <= tick - start < len(journeys):
                    next(journeys[tick - start], None)
        if self._shortcut is not None:
            self._shortcut.drain()
        return total

    def close(self) -> None:
        self._pool.clear()
        self._arrived.clear()

    def _cut(self, payload: Payload, routes: Routes, in_flight: int) -> _Cut:
        """The payload's bytes, a bucket's bytes and the buckets; kept for the next round."""
        known = self._cuts.setdefault(payload, {})
        key = routes.tiers, routes.fan_in, in_flight
        if key not in known:
            total = working_bytes(payload)
            size = self._bucket_bytes or _bucket_size(total, *key)
            known[key] = total, size, cut(payload, size)
        return known[key]

    def _journey(self, bucket: Bucket, routes: Routes, turn: int) -> Iterator[None]:
        """One bucket's way up and down. Pauses exactly once in each stage."""
        pool, me, averaged = self._pool, routes.worker, bucket.rule is not Rule.FIRST
        hops = routes.hops(turn if averaged else 0)
        stages = list(enumerate(hops + hops[::-1]))
        # gloo sends only once the receiver has asked. On a slow link that request queues behind
        # the data going the other way, so there we ask at the start of the journey.
        inboxes = {
            tag: self._expect(bucket, hop, me, tag, upward=tag < len(hops))
            for tag, hop in stages
            if self._receives_early and routes.tiers > 1 and hop is hops[-1]
        }
        value = bucket.as_one_view(pool.device)
        if value is None:
            value = bucket.read_into(pool.take(bucket.numel, bucket.dtype))

        for tag, hop in stages:
            upward = tag < len(hops)
            if tag == len(hops) and hop.sources:
                value = self._cast(value, bucket.dtype)
            ticket, inbox = inboxes.get(tag) or self._expect(bucket, hop, me, tag, upward)
            receivers = (
                (hop.parent,) * (averaged and me not in hop.silent) if upward else hop.sources
            )
            if sends := [(peer, value) for peer in receivers if peer is not None and peer != me]:
                ticket = self._link.post(sends, tag=tag)
            yield
            if ticket is not None:
                self._link.wait(ticket)
            if upward and inbox:
                value = self._merge(bucket, hop, inbox | {me: value}, me)
            elif upward and hop.parent is not None:
                pool.give_back(value)
            elif inbox:
                (value,) = inbox.values()
        self._deliver(bucket, value)

    def _expect(
        self, bucket: Bucket, hop: Hop, me: int, tag: int, upward: bool
    ) -> tuple[int | None, dict[int, Tensor]]:
        """Post one stage's receives, if it has any. A worker never also sends in such a stage."""
        if not upward:
            dtypes = {} if hop.parent is None else {hop.parent: bucket.dtype}
        elif bucket.rule is Rule.FIRST:
            dtypes = {}
        else:
            wide = sum_dtype(bucket.dtype)
            senders = (s for s in hop.sources if s != me and s not in hop.silent)
            dtypes = {s: bucket.dtype if s in hop.unmixed else wide for s in senders}
        inbox = {peer: self._pool.take(bucket.numel, dtype) for peer, dtype in dtypes.items()}
        return self._link.post(receives=list(inbox.items()), tag=tag) if inbox else None, inbox

    def _merge(self, bucket: Bucket, hop: Hop, values: dict[int, Tensor], me: int) -> Tensor:
        pool, wide = self._pool, sum_dtype(bucket.dtype)
        for into, other, share in hop.merges:
            left, right = self._cast(values[into], wide), self._cast(values[other], wide)
            # At most one of the two is the user's tensor, which must keep its value for now.
            values[into], spare = (left, right) if pool.lent(left) else (right, left)
            if bucket.rule is Rule.MEAN_WITH_INFINITIES:
                mixed = left * (1 - share) + right * share
                torch.where(left == right, left, mixed, out=values[into])
            else:
                # Unlike a sum, this returns equal values unchanged and does not outgrow them.
                torch.lerp(left, right, share, out=values[into])
            pool.give_back(spare)
        if me in hop.silent:
            pool.give_back(values[me])
        return values[next(source for source in hop.sources if source not in hop.silent)]

    def _cast(self, value: Tensor, dtype: torch.dtype) -> Tensor:
        if value.dtype == dtype:
            return value
        converted = self._pool.take(value.numel(), dtype).copy_(value)
        self._pool.give_back(value)
        return converted

    def _deliver(self, bucket: Bucket, result: Tensor) -> None:
        self._arrived.append((bucket, result))
        if bucket.ends_write:
            for finished, values in self._arrived:
                if self._pool.lent(values):  # otherwise it is this worker's own tensor
                    finished.write_from(values)
                    self._pool.give_back(values)
            self._arrived.clear()


def _bucket_size(total: int, tiers: int, fan_in: int, in_flight: int) -> int:
    # Even a small model makes two buckets, so that it crosses the link both ways at once.
    floor = min(max(total // 2 + 16, _SMALLEST_BUCKET), _SMALL_BUCKET)
    if tiers == 1:  # a bucket for each worker is enough to share the work
        floor = max(floor, total // fan_in + 16)
    wanted = max(total // _BUCKETS_PER_ROUND["one hop" if tiers == 1 else "tiers"], floor)
    return min(wanted, _LARGEST_BUCKET, max(_IN_FLIGHT_BYTES // in_flight, _SMALLEST_BUCKET))
