"""Batch sizes that follow each worker's speed."""

from __future__ import annotations

from collections.abc import Iterator, Sequence, Sized
from typing import TYPE_CHECKING, Any

import numpy as np

from hsgd.comm.handshake import Operation
from hsgd.engine.front import front_end_of
from hsgd.engine.observers import Observer
from hsgd.errors import require_int
from hsgd.planning.pace import Pace

if TYPE_CHECKING:
    from hsgd.optimizer import HSGD

_STEPS_BETWEEN, _MOST_STEPS_BETWEEN, _STEPS_TO_JUDGE = 8, 1024, 4
#: Shares stay while the slowest worker would gain less than this.
_WORTH_SHIFTING = 1.05
#: No worker counts as slower than this part of the mean speed, so that no batch dwindles away.
_SLOWEST = 1 / 8


class BalancedBatches(Observer):
    """A ``batch_sampler`` over this worker's own data, whose batches are larger on faster workers.

    The workers' batches add up to ``total``. Their weights in the mean do not change, so with a
    loss that is a mean over the batch, neither does the objective. Construction is collective, and
    the shares shift at global rounds. A second sampler takes over from the first.

    Args:
        optimizer: an ``HSGD``.
        data: this worker's data set, or its length.
        total: the samples in a step, over all workers.
        shuffle: draw a new order for each pass over the data; it needs no ``set_epoch``.

    Attributes:
        sizes: every worker's batch size.

    >>> import torch, hsgd
    >>> optimizer = hsgd.HSGD(torch.optim.SGD(torch.nn.Linear(4, 1).parameters()), [hsgd.Level(5)])
    >>> list(BalancedBatches(optimizer, 6, total=3, shuffle=False))
    [[0, 1, 2], [3, 4, 5]]
    """

    def __init__(
        self, optimizer: HSGD, data: Sized | int, total: int, *, shuffle: bool = True
    ) -> None:
        optimizer = front_end_of(optimizer)
        if not hasattr(optimizer, "worker"):
            raise TypeError("a Simulator's workers have no speeds of their own: give an HSGD")
        self._run, self._worker, self._shuffle = optimizer.run, optimizer.worker, shuffle
        self._length = require_int("data", len(data) if isinstance(data, Sized) else data, 1)
        self._total = require_int("total", total, optimizer.hierarchy.workers)
        table = self._run.poll(Operation.BALANCING, [self._length, total])
        if len(totals := {int(each) for _, each in table}) > 1:
            raise ValueError(f"total must be the same on all workers, got {sorted(totals)}")
        if total > (held := int(sum(length for length, _ in table))):
            raise ValueError(f"total is {total}, but the workers hold only {held} samples")
        self._batches = held // total
        self.sizes = apportion(total, [1.0] * len(table))
        self._drawn, self._order = 0, (-1, np.zeros(0, int))
        self._pace, self._compared_at = Pace(self._run), self._run.steps
        #: Batches drawn since the last step, and the most that a loader has drawn ahead.
        self._pending = self._ahead = 0
        #: The sizes before the last shift, and the seconds that a step must now beat.
        self._on_trial: tuple[list[int], float] | None = None
        self._gap, observers = _STEPS_BETWEEN, self._run.observers
        for earlier in [each for each in observers if isinstance(each, BalancedBatches)]:
            self.load_state(earlier.state())
            observers.remove(earlier)
        observers.append(self)

    def __len__(self) -> int:
        """An epoch: as many batches on all workers, which together draw as much as they hold."""
        return self._batches

    def __iter__(self) -> Iterator[list[int]]:
        for _ in range(self._batches):
            self._pending += 1
            yield [self._next_index() for _ in range(self.sizes[self._worker])]

    def on_step(self) -> None:
        self._ahead, self._pending = max(self._ahead, self._pending), 0
        self._pace.on_step()

    def on_global_round(self, *, finished: bool) -> None:
        if self._run.steps < self._compared_at + self._gap:
            return
        ready = not finished and self._pace.steps >= _STEPS_TO_JUDGE
        table = self._run.poll(Operation.BALANCING, [not ready, self._pace.seconds()])
        self._compared_at = self._run.steps
        if any(unready or not each for unready, each in table):
            return
        before, self.sizes = self.sizes, self._judge([each for _, each in table])
        # Batches of the old size are still on their way.
        self._pace.restart(ignoring=1 if self.sizes == before else 1 + self._ahead)

    def _judge(self, seconds: list[float]) -> list[int]:
        """The next sizes. A shift that did not help is undone, and the next one waits longer."""
        trial, self._on_trial = self._on_trial, None
        if trial is not None and max(seconds) > trial[1]:
            self._gap = min(2 * self._gap, _MOST_STEPS_BETWEEN)
            return trial[0]
        if trial is not None:
            self._gap = _STEPS_BETWEEN
        speeds = np.divide(self.sizes, seconds)
        sizes = apportion(self._total, np.maximum(speeds, _SLOWEST * speeds.mean()).tolist())
        promised = float(np.max(sizes / speeds))
        if _WORTH_SHIFTING * promised >= max(seconds):
            return self.sizes
        self._on_trial = self.sizes, (3 * max(seconds) + promised) / 4
        return sizes

    def on_jump(self) -> None:
        self._compared_at = self._run.steps
        self._pace.restart()

    def state(self) -> dict[str, Any]:
        return {"batches": {"sizes": self.sizes, "drawn": self._drawn}}

    def load_state(self, state: dict[str, Any]) -> None:
        saved = state.get("batches")
        if saved and (len(saved["sizes"]), sum(saved["sizes"])) == (len(self.sizes), self._total):
            self.sizes, self._drawn = saved["sizes"], saved["drawn"]

    def _next_index(self) -> int:
        """A pass goes on from one epoch to the next, so that all samples count alike."""
        (passes, place), self._drawn = divmod(self._drawn, self._length), self._drawn + 1
        if not self._shuffle:
            return place
        if self._order[0] != passes:
            random = np.random.default_rng([self._run.seed, self._worker, passes])
            self._order = passes, random.permutation(self._length)
        return int(self._order[1][place])


def apportion(total: int, speeds: Sequence[float]) -> list[int]:
    """Whole shares of at least 1, so that the slowest worker ends as early as it can.

    >>> apportion(32, [3.0, 1.0])
    [24, 8]
    """
    spare, overall = total - len(speeds), sum(speeds)
    sizes = [max(int(spare * speed / overall), 1) for speed in speeds]
    for _ in range(total - sum(sizes)):
        sizes[min(range(len(sizes)), key=lambda at: (sizes[at] + 1) / speeds[at])] += 1
    return sizes
