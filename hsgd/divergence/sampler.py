"""Measuring divergence with no communication outside the global rounds."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from hsgd.comm.handshake import Operation
from hsgd.divergence.measuring import measure
from hsgd.divergence.split import Divergence
from hsgd.divergence.vectors import sketched
from hsgd.engine.observers import ObservedRun, Observer
from hsgd.replica.base import Shard

SKETCH_SIZE = 1021
#: Counted from a global round: the step at the common point, and the two that show the noise. The
#: second step would not do: its gradient largely undoes the first.
_SAMPLED_STEPS = 1, 3, 4
#: While a run is young, each gap is this many times the steps so far.
_GROWTH = 3


class Sample(NamedTuple):
    """One measurement.

    Attributes:
        divergence: this has minibatch noise in it.
        noise: half the squared difference between a worker's successive gradients, which is a
            little too high.
    """

    divergence: Divergence
    noise: float


class DivergenceSampler(Observer):
    """Sketches a few gradients after a global round, and compares the workers at a later one.

    Attributes:
        fresh: the measurements that the owner has not taken yet.
    """

    def __init__(self, run: ObservedRun, every: int) -> None:
        self._run, self.every = run, every
        self.fresh: list[Sample] = []
        #: The step after which the sketches begin; ``None`` between measurements.
        self._since: int | None = None
        self._sketches: list[list[Shard]] = []
        self._first = self._next = 0
        self._start_over()

    @property
    def wants_gradients(self) -> bool:
        return self._since is not None and self._run.steps + 1 - self._since in _SAMPLED_STEPS

    def on_gradients(self, *, finished: bool, grad_scale: Tensor | None) -> None:
        if not finished and self._since is not None:
            seed = self._run.seed, self._since
            gradients = self._run.replicas.gradients()
            self._sketches.append(sketched(gradients, SKETCH_SIZE, seed, grad_scale, copy=True))

    def on_global_round(self, *, finished: bool) -> None:
        steps = self._run.steps
        if self._since is not None and steps >= self._since + _SAMPLED_STEPS[-1]:
            self._compare(self._since)
            self._next = self._since + min(self.every, _GROWTH * (steps - self._first))
            self._since, self._sketches = None, []
        if self._since is None and self._is_due():
            self._since = steps

    def on_jump(self) -> None:
        # A site with short turns jumps ahead in every round, and would never end a measurement.
        if self._run.site_name is None or self._run.steps <= (self._since or self._first):
            self._start_over()

    def _start_over(self) -> None:
        self._first = self._next = self._run.steps
        self._since = self._first if self._run.at_common_point and self._is_due() else None
        self._sketches = []

    def _is_due(self) -> bool:
        return self._run.steps >= self._next

    def _take(self, sample: Sample) -> None:
        self.fresh.append(sample)

    def _compare(self, step: int) -> None:
        own = self._sketches if len(self._sketches) == len(_SAMPLED_STEPS) else None
        found = measure(self._run, Operation.DIVERGENCE, own, layout=SKETCH_SIZE)
        if found is None or found.noise_variance is None:
            return
        if math.isfinite(found.total + found.noise_variance):  # else a GradScaler overflowed
            raw = replace(found, step=step, noise_variance=None)
            self._take(Sample(raw, found.noise_variance))
