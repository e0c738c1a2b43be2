"""The all-reduce: buckets follow their routes, many at a time, so that no link stands idle."""

from __future__ import annotations

from collections.abc import Generator, Iterator

import torch
from torch import Tensor

from hsgd.transport.base import Payload, sum_dtype
from hsgd.transport.buckets import Bucket, BufferPool, Rule, cut, working_bytes
from hsgd.transport.links import Link, Messages
from hsgd.transport.routes import Hop, Routes

_KIB = 1024
_IN_FLIGHT_BYTES = 32 * _KIB**2
_LARGEST_BUCKET = 1024 * _KIB
_SMALL_BUCKET = 128 * _KIB
_SMALLEST_BUCKET = 8 * _KIB
#: The slow link idles for about one bucket at the start and the end, so a round needs many.
_BUCKETS_PER_ROUND = 64
_MIN_LAG = 8


class Pipeline:
    """Each mean is computed by one worker and copied to the rest, so members agree to the bit.

    Partial means stay in our own buffers. A failure leaves the user's tensors old or finished.
    """

    def __init__(self, link: Link, bucket_bytes: int | None) -> None:
        self._link = link
        self._bucket_bytes = bucket_bytes
        self._pool = BufferPool(link.device)
        self._arrived: list[tuple[Bucket, Tensor]] = []

    def run(self, routes: Routes, payload: Payload) -> int:
        """Combine ``payload`` in place and return its size in bytes."""
        stages = 2 * routes.tiers
        lag = max(routes.fan_in, _MIN_LAG)
        total = working_bytes(payload)
        bucket_bytes = self._bucket_bytes or _bucket_size(total, stages * lag)
        self._pool.reserve(bucket_bytes)
        journeys = [
            self._journey(bucket, routes, turn)
            for turn, bucket in enumerate(cut(payload, bucket_bytes))
        ]
        # A bucket moves one stage every `lag` ticks. All workers walk the same ticks in the same
        # order, so the two ends of each message post it before either waits: no deadlock.
        for tick in range(len(journeys) + stages * lag):
            for stage in reversed(range(stages + 1)):
                if 0 <= tick - stage * lag < len(journeys):
                    next(journeys[tick - stage * lag], None)
        return total

    def close(self) -> None:
        self._pool.clear()
        self._arrived.clear()

    def _journey(self, bucket: Bucket, routes: Routes, turn: int) -> Iterator[None]:
        """One bucket's way up and down. Pauses exactly once in each stage."""
        pool, me = self._pool, routes.worker
        value = bucket.as_one_view(pool.device)
        if value is None:
            value = bucket.read_into(pool.take(bucket.numel, bucket.dtype))

        hops = routes.hops(0 if bucket.rule is Rule.FIRST else turn)
        for tier, hop in enumerate(hops, 1):
            if bucket.rule is Rule.FIRST:
                yield
            elif hop.sources:
                value = yield from self._collect(bucket, hop, me, value, tier)
            else:
                yield from self._stage(tier, sends=[] if hop.parent is None else [(hop.parent, value)])
            if hop.parent is not None:
                pool.give_back(value)
        if hops[-1].sources:
            value = self._cast(value, bucket.dtype)

        for tier, hop in enumerate(reversed(hops), len(hops) + 1):
            if hop.parent is not None:
                value = pool.take(bucket.numel, bucket.dtype)
                yield from self._stage(tier, receives=[(hop.parent, value)])
            else:
                yield from self._stage(tier, sends=[(to, value) for to in hop.sources if to != me])
        self._deliver(bucket, value)

    def _stage(self, tag: int, sends: Messages = (), receives: Messages = ()) -> Iterator[None]:
        ticket = self._link.post(sends, receives, tag) if sends or receives else None
        yield
        if ticket is not None:
            self._link.wait(ticket)

    def _collect(
        self, bucket: Bucket, hop: Hop, me: int, own: Tensor, tag: int
    ) -> Generator[None, None, Tensor]:
        pool, wide = self._pool, sum_dtype(bucket.dtype)
        values = {
            source: pool.take(bucket.numel, bucket.dtype if source in hop.unmixed else wide)
            for source in hop.sources
            if source != me
        }
        yield from self._stage(tag, receives=list(values.items()))
        values[me] = own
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
        return values[hop.sources[0]]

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
                if self._pool.lent(values):  # otherwise it is the first worker's own tensor
                    finished.write_from(values)
                    self._pool.give_back(values)
            self._arrived.clear()


def _bucket_size(total: int, in_flight: int) -> int:
    # Even a small model makes two buckets, so that it crosses the link both ways at once.
    floor = min(max(total // 2 + 16, _SMALLEST_BUCKET), _SMALL_BUCKET)
    wanted = max(total // _BUCKETS_PER_ROUND, floor)
    return min(wanted, _LARGEST_BUCKET, max(_IN_FLIGHT_BYTES // in_flight, _SMALLEST_BUCKET))
