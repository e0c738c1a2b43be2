"""Measuring divergence over any transport."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from hsgd.averaging.replica import Shard
from hsgd.averaging.rounds import Rounds
from hsgd.divergence.split import Divergence, noise_shares, summarise
from hsgd.divergence.vectors import blocks, sketch
from hsgd.errors import SyncError, require_int, require_positive
from hsgd.transport.header import Header, Operation
from hsgd.transport.payload import Payload, layout_checksum

#: Prime, so that the columns of a matrix do not fall on one another in the sketch.
_SKETCH_SIZE = 4093


class Workers(Protocol):
    """An ``HSGD`` or a ``Simulator``."""

    rounds: Rounds
    seed: int


@dataclass(frozen=True)
class GradientSnapshot:
    """A copy of one minibatch's gradients, from ``DivergenceTracker.snapshot``."""

    shards: list[Shard]


class DivergenceTracker:
    """Upward and downward divergence, as in Wang et al. (AAAI 2022). Never changes training.

    Args:
        optimizer: an ``HSGD`` or a ``Simulator``.
        automatic: append to ``history`` at the first step after each global round, where all
            workers stand at one point. Those steps then communicate. Set it on every worker.
        sketch: send this many numbers (``True``: 4,093) in place of the whole gradient.
        noise_variance: the expected squared error of one minibatch gradient, if known. What it
            adds to each figure is subtracted. ``measure(paired_with=...)`` estimates it.

    >>> from hsgd import HSGD, Level
    >>> model = torch.nn.Linear(4, 1)
    >>> tracker = DivergenceTracker(HSGD(torch.optim.SGD(model.parameters()), [Level(5)]))
    >>> model(torch.ones(4)).backward()
    >>> tracker.measure().total  # one worker
    0.0
    """

    def __init__(
        self,
        optimizer: Workers,
        *,
        automatic: bool = False,
        sketch: bool | int = False,
        noise_variance: float | None = None,
    ) -> None:
        if not isinstance(getattr(optimizer, "rounds", None), Rounds):
            raise TypeError(f"expected an HSGD or a Simulator, got {type(optimizer).__name__}")
        if noise_variance is not None and noise_variance != 0:
            require_positive("noise_variance", noise_variance)
        if isinstance(sketch, bool):
            self._sketch_size = _SKETCH_SIZE if sketch else 0
        else:
            self._sketch_size = require_int("sketch", sketch, 1)
        self.noise_variance = noise_variance
        self.history: list[Divergence] = []
        self._rounds, self._seed = optimizer.rounds, optimizer.seed
        self._timeout = getattr(optimizer, "timeout", timedelta(minutes=10))
        if automatic:
            self._rounds.observers.append(self._record)

    def measure(self, paired_with: GradientSnapshot | None = None) -> Divergence:
        """The divergence of the current gradients. Collective.

        With a snapshot from another minibatch at the same weights, squares become products of the
        two. That removes minibatch noise without bias, so a small figure may come out negative.
        """
        samples = [self._rounds.replicas.gradients()]
        if paired_with is not None:
            samples.append(paired_with.shards)
        self._meet(Operation.DIVERGENCE, samples)
        return self._split(samples, self.noise_variance)

    def snapshot(self) -> GradientSnapshot:
        """Copy the current gradients, for ``measure(paired_with=...)``."""
        shards = self._rounds.replicas.gradients()
        return GradientSnapshot([shard._replace(values=shard.values.clone()) for shard in shards])

    def measure_weights(self) -> Divergence:
        """The same split for how far the parameters have drifted apart. Collective."""
        samples = [self._rounds.replicas.weights()]
        self._meet(Operation.WEIGHT_DRIFT, samples)
        return self._split(samples, None)

    def close(self) -> None:
        """End automatic recording. Call it on every worker at the same step."""
        if self._record in self._rounds.observers:
            self._rounds.observers.remove(self._record)

    def _record(self, *, finished: bool, grad_scale: Tensor | None) -> None:
        samples = [self._rounds.replicas.gradients()]
        if self._meet(Operation.DIVERGENCE, samples, finished):
            return  # a worker that is out of data has no gradient to compare
        scale = 1.0 if grad_scale is None else float(grad_scale)
        divergence = self._split(samples, self.noise_variance, scale)
        if math.isfinite(divergence.total):  # else a GradScaler is about to skip this step
            self.history.append(divergence)

    def _meet(
        self, operation: Operation, samples: Sequence[list[Shard]], finished: bool = False
    ) -> bool:
        """Check that all workers came to measure alike. Returns whether any has finished."""
        transport, step = self._rounds.transport, self._rounds.steps
        layout = layout_checksum(*([shard.values for shard in sample] for sample in samples))
        header = Header(operation, step, layout + self._sketch_size, step if finished else None)
        return bool(transport.meet([transport.hierarchy.everyone], header).finished_after)

    def _split(
        self, samples: Sequence[list[Shard]], noise_variance: float | None, scale: float = 1.0
    ) -> Divergence:
        transport = self._rounds.transport
        rows = self._empty_rows()
        for spread_over in dict.fromkeys(shard.spread_over for shard in samples[0]):
            tensors = [[s.values for s in each if s.spread_over == spread_over] for each in samples]
            part = self._distances(self._vector(tensors, scale))
            rows += self._sum_shards(part, spread_over, tensors[0][0].device)
        table = transport.gather(rows).numpy()
        distances, weights = table[:, :-1], transport.weights
        if len(samples) == 2:
            noise_variance = float(table[:, -1] @ weights / sum(weights))
        elif noise_variance:
            distances = distances - noise_variance * noise_shares(transport.hierarchy, weights)
        step = self._rounds.steps
        return summarise(distances, transport.hierarchy, weights, step, noise_variance)

    def _vector(self, tensors: Sequence[list[Tensor]], scale: float) -> Iterable[Tensor]:
        """Blocks of shape (local workers, samples, columns), to be changed in place."""
        together = zip(*map(blocks, tensors), strict=True)
        vector = (torch.stack(samples, dim=1).div_(scale) for samples in together)
        if 0 < self._sketch_size < sum(tensor[0].numel() for tensor in tensors[0]):
            return [sketch(vector, self._sketch_size, (self._seed, self._rounds.steps))]
        return vector

    def _distances(self, vector: Iterable[Tensor]) -> Tensor:
        """For each local worker, its distance at each level and, last, its noise variance."""
        transport = self._rounds.transport
        rows = self._empty_rows()
        for mean in vector:
            rows[:, -1] += (mean[:, 0] - mean[:, -1]).square().sum(1).cpu() / 2
            for level in range(len(transport.hierarchy.levels)):
                gap = mean.clone()
                transport.combine(transport.groups_at(level), Payload(mean=[mean]))
                gap -= mean
                rows[:, level] += (gap[:, 0].double() * gap[:, -1]).sum(1).cpu()
        return rows

    def _sum_shards(
        self, part: Tensor, spread_over: Sequence[dist.ProcessGroup], device: torch.device
    ) -> Tensor:
        for group in spread_over:
            part = part.to(device)
            try:
                group.allreduce([part]).wait(self._timeout)
            except RuntimeError as error:
                step = self._rounds.steps
                message = f"divergence at step {step} failed while summing over shards: {error}"
                raise SyncError(message, step=step) from error
        return part.cpu()

    def _empty_rows(self) -> Tensor:
        transport = self._rounds.transport
        shape = len(transport.local_workers), len(transport.hierarchy.levels) + 1
        return torch.zeros(shape, dtype=torch.float64, device="cpu")
