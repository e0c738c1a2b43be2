"""Measuring divergence when the user asks, or at every common point."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from hsgd.comm.handshake import Operation
from hsgd.divergence.measuring import measure
from hsgd.divergence.split import Divergence
from hsgd.divergence.vectors import sketched
from hsgd.engine.front import front_end_of
from hsgd.engine.observers import Observer
from hsgd.errors import SyncError, require_int, require_not_negative
from hsgd.replica.base import Shard
from hsgd.replica.payload import layout_checksum

#: Prime, so that the columns of a matrix do not fall on one another in the sketch.
_SKETCH_SIZE = 4093


@dataclass(frozen=True)
class GradientSnapshot:
    """A copy of one minibatch's gradients, from ``DivergenceTracker.snapshot``."""

    shards: list[Shard]


class DivergenceTracker(Observer):
    """Upward and downward divergence, as in Wang et al. (AAAI 2022). Never changes training.

    Across sites, only ``automatic`` can compare the sites, and ``history`` is two rounds late.
    A measurement on demand covers this site's workers: its ``upward`` is NaN, and it warns.

    Args:
        optimizer: an ``HSGD`` or a ``Simulator``.
        automatic: append to ``history`` at the first step after each global round, where all
            workers stand at one point. Those steps then communicate. Set it on every worker.
        sketch: send this many numbers (``True``: 4,093) in place of the whole gradient.
        noise_variance: the expected squared error of one minibatch gradient, if known. What it
            adds to each figure is subtracted. ``measure(paired_with=...)`` estimates it.

    >>> import torch
    >>> from hsgd import HSGD, Level
    >>> model = torch.nn.Linear(4, 1)
    >>> tracker = DivergenceTracker(HSGD(torch.optim.SGD(model.parameters()), [Level(5)]))
    >>> model(torch.ones(4)).backward()
    >>> tracker.measure().total  # one worker
    0.0
    """

    def __init__(
        self,
        optimizer: Any,
        *,
        automatic: bool = False,
        sketch: bool | int = False,
        noise_variance: float | None = None,
    ) -> None:
        self._run = run = front_end_of(optimizer).run
        if noise_variance is not None:
            require_not_negative("noise_variance", noise_variance)
        if isinstance(sketch, bool):
            self._sketch_size = _SKETCH_SIZE if sketch else 0
        else:
            self._sketch_size = require_int("sketch", sketch, 1)
        self.noise_variance = noise_variance
        self.history: list[Divergence] = []
        self._comparison = None
        if automatic and run.site_name is not None:
            from hsgd.divergence.across import SiteComparison  # This needs the sites extra.

            self._comparison = SiteComparison(run, 1, run.context.elastic.standing)
            run.observers.append(self._comparison)
        if automatic:
            run.observers.append(self)

    def measure(self, paired_with: GradientSnapshot | None = None) -> Divergence:
        """The divergence of the current gradients. Collective.

        With a snapshot from another minibatch at the same weights, squares become products of the
        two. That removes minibatch noise without bias, so a small figure may come out negative.
        """
        samples = [self._run.replicas.gradients()]
        if paired_with is not None:
            samples.append(paired_with.shards)
        return self._of_all(self._measure(Operation.DIVERGENCE, samples, self.noise_variance))

    def snapshot(self) -> GradientSnapshot:
        """Copy the current gradients, for ``measure(paired_with=...)``."""
        shards = self._run.replicas.gradients()
        return GradientSnapshot([shard._replace(values=shard.values.clone()) for shard in shards])

    def measure_weights(self) -> Divergence:
        """The same split for how far the parameters have drifted apart. Collective."""
        samples = [self._run.replicas.weights()]
        return self._of_all(self._measure(Operation.WEIGHT_DRIFT, samples, None))

    def close(self) -> None:
        """End automatic recording. Call it on every worker at the same step."""
        observers = self._run.observers
        observers[:] = [other for other in observers if other not in (self, self._comparison)]

    @property
    def wants_gradients(self) -> bool:
        return self._run.at_common_point

    def on_gradients(self, *, finished: bool, grad_scale: Tensor | None) -> None:
        samples, noise = [self._run.replicas.gradients()], self.noise_variance
        found = self._measure(Operation.DIVERGENCE, samples, noise, grad_scale, finished)
        if found is None or not math.isfinite(found.total):  # A GradScaler skips this step.
            return
        if self._comparison is None:
            self.history.append(found)
        else:
            self._comparison.complete(found, self.history.append)

    def _measure(
        self,
        operation: Operation,
        samples: Sequence[list[Shard]],
        noise_variance: float | None,
        scale: Tensor | None = None,
        finished: bool = False,
    ) -> Divergence | None:
        run, size = self._run, self._sketch_size
        layout = size + layout_checksum(*([shard.values for shard in each] for each in samples))
        seed = run.seed, run.steps
        # A worker that is out of data has no gradient to compare.
        own = None if finished else [sketched(each, size, seed, scale) for each in samples]
        return measure(run, operation, own, noise_variance, layout=layout)

    def _of_all(self, found: Divergence | None) -> Divergence:
        if found is None:
            message = "divergence cannot be measured while a worker is in finish()"
            raise SyncError(message, step=self._run.steps)
        if self._run.site_name is None:
            return found
        warnings.warn(
            "this measures only this site's workers, so upward is NaN. Between sites, a Monitor or "
            "DivergenceTracker(automatic=True) on each site measures it",
            RuntimeWarning,
            stacklevel=3,
        )
        return found.with_upward(math.nan)
