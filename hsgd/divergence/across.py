"""Upward divergence between sites, from sketches of their gradients that travel with rounds."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hsgd.comm.exchange import Report
from hsgd.comm.handshake import Header, Operation
from hsgd.comm.store.documents import Contribution, next_round
from hsgd.divergence.sampler import SKETCH_SIZE, DivergenceSampler, Sample
from hsgd.divergence.split import Divergence
from hsgd.divergence.vectors import blocks, count_sketch
from hsgd.engine.observers import ObservedRun, Observer
from hsgd.replica.rank import RankReplica
from hsgd.sites.standing import Standing
from hsgd.sites.tensor_index import TensorIndex

_REMEMBERED = 8


class Spread(NamedTuple):
    """The ``upward`` divergence, and what noise of variance 1 at each site adds to it."""

    upward: float = math.nan
    noise_share: float = 0.0


class SiteComparison(Observer):
    """Compares the sites' gradients about ``every`` so many steps. It must come before its users.

    All sites sketch their first gradient after the same rounds, with the same seed. A site averages
    its workers' sketches at the next round, and the mean goes into its part of the round after
    that. So a figure is two rounds late, and costs no request. It is NaN if fewer than two sites
    have sent a sketch.

    Attributes:
        round: the one that has just been held, if its model is among those that are compared.
    """

    def __init__(self, run: ObservedRun, every: int, standing: Standing) -> None:
        self._run, self._every, self._standing = run, every, standing
        self.round = 0 if standing.heard is None and run.at_common_point else None
        self._heard_then, self._is_next_step = 0, self.round is not None
        self._own: Tensor | None = None
        # Pairs of a step and the round that ended there, and of a round and its result.
        self._rounds = deque([(run.steps, self.round)], maxlen=_REMEMBERED)
        self._spreads = deque[tuple[int | None, Spread]](maxlen=_REMEMBERED)
        self._waiting: list[tuple[int | None, Divergence, Callable[[Divergence], None]]] = []

    def complete(self, inside: Divergence, then: Callable[[Divergence], None]) -> None:
        """Give a measurement inside this site its last level, and pass it on once that is known."""
        self._waiting.append((dict(self._rounds).get(inside.step), inside, then))
        self._release(self._heard - 2)

    @property
    def wants_gradients(self) -> bool:
        return self._is_next_step

    def on_gradients(self, *, finished: bool, grad_scale: Tensor | None) -> None:
        # A site that has caught up meanwhile stands at another model than the others did.
        if not finished and self._heard == self._heard_then:
            self._own = self._sketch(grad_scale)
        self._is_next_step = False

    def on_global_round(self, *, finished: bool) -> None:
        if self.round is not None:
            self._send(self.round)
        # A round that overlaps has only begun, and so has not been heard.
        round_ = self._heard + bool(self._run.hierarchy.levels[-1].overlap_steps)
        round_ += len(self._standing.tally.queued)
        # Gaps are powers of two, so that sites with other periods still share some rounds.
        gap = max(min(self._every // self._run.hierarchy.everyone.interval, round_), 1)
        self.round = None if round_ % 2 ** (gap.bit_length() - 1) else round_
        self._heard_then, self._own, self._is_next_step = self._heard, None, self.round is not None
        self._rounds.append((self._run.steps, self.round))

    def on_contributors(self, report: Report) -> None:
        if (record := self._standing.heard) is not None and record.round == report.round:
            self._spreads.append((record.round - 1, spread_of(record.parts, record.round - 1)))
            self._release(record.round - 1)

    def on_finish(self) -> None:
        self.round, self._is_next_step = None, False
        self._release(math.inf)

    @property
    def _heard(self) -> int:
        return next_round(self._standing.heard)

    def _release(self, newest: float) -> None:
        """Pass on the measurements up to this round, for which no more sketches can come."""
        weights = np.array(self._run.weights) / sum(self._run.weights)
        while self._waiting and (self._waiting[0][0] or 0) <= newest:
            round_, inside, then = self._waiting.pop(0)
            upward, noise_share = dict(self._spreads).get(round_, Spread())
            # The other sites' gradients are taken to be as noisy as this one's.
            noise = (inside.noise_variance or 0.0) * float(weights @ weights)
            then(inside.with_upward(upward - noise_share * noise))

    def _sketch(self, scale: Tensor | None) -> Tensor:
        """Sketch this rank's share of the gradient. The shares' sum is alike under any sharding."""
        replica = self._run.replicas
        assert isinstance(replica, RankReplica)
        index, gradients, parts = TensorIndex(replica), replica.gradients(), list[Tensor]()
        boxes = [index.box(name) for name in index.parameters]
        is_small = sum(math.prod(box.whole) for box in boxes) <= SKETCH_SIZE
        total = torch.zeros(SKETCH_SIZE, dtype=torch.float32, device=replica.device)
        for slot, (box, position) in enumerate(zip(boxes, replica.synced.positions, strict=True)):
            values = own = gradients[position].values[0]
            if box.shape != box.whole or not box.sends:
                values = own.new_zeros(box.whole)
                inside = [slice(at, at + n) for at, n in zip(box.corner, box.shape, strict=True)]
                values[tuple(inside)] = own * box.sends
            if is_small:
                parts.append(values.flatten().to(total))
            elif values.numel():
                seed = self.round or 0, slot
                total += count_sketch(blocks([values[None]]), SKETCH_SIZE, seed)[0].to(total)
        total = torch.cat(parts) if is_small else total
        return total if scale is None else total / scale.to(total)

    def _send(self, round_: int) -> None:
        """Have the site's next part carry the mean of its workers' sketches. Collective."""
        run, own = self._run, self._own
        header = Header(Operation.DIVERGENCE, run.clock, 0, run.clock if own is None else None)
        with run.measuring(header) as workers:
            if own is None or workers.anyone_finished:
                return
            workers.average(len(run.hierarchy.levels) - 1, rows := own[None].clone())
            mean = workers.over_shards(rows[0], run.replicas.shard_groups())
        self._standing.sketch = round_, mean.numpy().astype("<f4").tobytes()


class SiteSampler(DivergenceSampler):
    """A site's sampler: it measures at the rounds of a ``comparison``, which gives the last level.

    ``on_sample`` is told of each sample as soon as it is whole.
    """

    def __init__(
        self, run: ObservedRun, comparison: SiteComparison, on_sample: Callable[[Sample], None]
    ) -> None:
        self._comparison, self._on_sample = comparison, on_sample
        super().__init__(run, every=0)

    def _is_due(self) -> bool:
        return self._comparison.round is not None

    def _take(self, sample: Sample) -> None:
        def take(whole: Divergence) -> None:
            self.fresh.append(Sample(whole, sample.noise))
            self._on_sample(self.fresh[-1])

        self._comparison.complete(sample.divergence, take)


def spread_of(parts: Sequence[Contribution], round_: int) -> Spread:
    """Take the weighted mean squared distance of the parts' sketches of a round from their mean."""
    sent = [(p.sketch[1], p.weight) for p in parts if p.sketch and p.sketch[0] == round_]
    if len({len(data) for data, _ in sent}) != 1 or len(sent[0][0]) % 4:
        return Spread()
    sketches = np.array([np.frombuffer(data, "<f4") for data, _ in sent], float)
    # A GradScaler may have overflowed on one site.
    is_finite, weights = np.isfinite(sketches).all(1), np.array([weight for _, weight in sent])
    if is_finite.sum() < 2:
        return Spread()
    sketches, weights = sketches[is_finite], weights[is_finite] / weights[is_finite].sum()
    upward = weights @ np.square(sketches - weights @ sketches).sum(1)
    return Spread(float(upward), float(1 - weights @ weights))
