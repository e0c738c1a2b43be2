"""How far a run across sites has come, in terms of the steps and epochs that a trainer planned."""

from __future__ import annotations

import math
from typing import Any

from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from hsgd import HSGD
from hsgd.engine.observers import Observer
from hsgd.integrations.run_loader import RunLoader
from hsgd.optimizer.schedulers import Position, Schedulers

_ROUNDING = 1e-9


class Course(Observer):
    """A trainer plans its steps as if its site were alone. This says where in that plan the run is.

    That is the run's count of steps. But if the plan is in epochs, and all sites share the data,
    they get through it in fewer steps. Then it is the share of the data that has been trained on.

    Construction is collective, and must follow the loading of any checkpoint.

    Args:
        loader: the batches, which this opens; ``None`` if the user chooses the samples.
        max_steps: the run ends at this count, or after ``epochs``, whichever comes first.
        steps_per_epoch: if this site were alone; ``None`` for data with no length.
        counted: the steps that the trainer has counted so far.
    """

    def __init__(
        self,
        optimizer: HSGD,
        loader: RunLoader | None,
        *,
        max_steps: int | None,
        epochs: float | None,
        steps_per_epoch: int | None,
        counted: int = 0,
    ) -> None:
        self._optimizer, self.loader, self._counted = optimizer, loader, counted
        self._epochs, self._steps_per_epoch = epochs, steps_per_epoch or math.inf
        self._max_steps = math.inf if max_steps is None else max_steps
        by_epochs = math.inf
        if epochs is not None and steps_per_epoch:
            by_epochs = math.ceil(epochs * steps_per_epoch)
        self.planned_steps = min(self._max_steps, by_epochs)
        optimizer.run.replace_outdated()
        if max_steps is not None:
            optimizer.run.expect_steps(max_steps)
        if loader is not None:
            loader.open(optimizer, epochs)
        # A run that has taken steps, and none of them on this data, has other data too.
        self._may_go_by_data = (
            loader is not None
            and by_epochs <= self._max_steps
            and epochs is not None
            and (loader.epochs_trained > 0 or not optimizer.steps)
        )
        optimizer.run.observers.append(self)

    @property
    def position(self) -> float:
        """The step of the plan at which the run stands. Local."""
        steps = self._optimizer.steps
        if self.loader is None or self._epochs is None:
            return steps
        by_data = self.loader.epochs_trained / self._epochs * self.planned_steps
        return by_data if self._goes_by_data else max(steps, by_data)

    @property
    def epoch(self) -> float:
        """The same, in epochs."""
        return min(self.position, self.planned_steps) / self._steps_per_epoch

    @property
    def current_epoch(self) -> int:
        """The number of the epoch under way. The last lasts until the course is over."""
        return int(
            min(self.position + _ROUNDING, max(self.planned_steps - 1, 0)) / self._steps_per_epoch
        )

    @property
    def expected_steps(self) -> float:
        """The count at which the run will end, if it keeps its pace."""
        if self._goes_by_data and self.position:
            return math.ceil(self._optimizer.steps * self.planned_steps / self.position)
        return self.planned_steps

    def is_over(self) -> bool:
        """Whether this site has no step left. Ask between steps; the count may jump. Collective."""
        if self._is_at_end() or (self.loader is not None and not self.loader.has_more()):
            return True
        return self._is_at_end()

    def take_jump(self) -> int:
        """Return what a trainer must add to its count, which gains one with each ``step()``."""
        jump, self._counted = self._optimizer.steps - self._counted, self._optimizer.steps
        return jump

    def note_counted(self, steps: int) -> None:
        """Note the trainer's count, where it is one for one with the run's."""
        self._counted = steps

    def pin(self, scheduler: Any, position: Position) -> None:
        """Have a torch scheduler at ``position`` for each update. Others go by a metric."""
        if isinstance(scheduler, LRScheduler) and not isinstance(scheduler, ReduceLROnPlateau):
            for observer in self._optimizer.run.observers:
                if isinstance(observer, Schedulers):
                    observer.pin(scheduler, position)

    @property
    def scheduled_step(self) -> int:
        """The step of the plan whose learning rate the next update takes."""
        # The last samples may come after the others' pace has suggested that none were left.
        return int(min(round(self.position), max(self.planned_steps - 1, 0)))

    def close(self) -> None:
        """Stop following the run."""
        if self in self._optimizer.run.observers:
            self._optimizer.run.observers.remove(self)
        if self.loader is not None:
            self.loader.close()

    def on_update(self) -> None:
        self._counted += 1

    @property
    def _goes_by_data(self) -> bool:
        return self._may_go_by_data and self.loader is not None and self.loader.batches.is_sole

    def _is_at_end(self) -> bool:
        steps = self._optimizer.steps
        if self._optimizer.run.has_ended or steps >= self._max_steps:
            return True
        if not self._goes_by_data:
            return steps >= self.planned_steps
        # Whole epochs end with the data. Only a part of one has to end by the estimate.
        return bool((self._epochs or 0) % 1) and self.position + _ROUNDING >= self.planned_steps


def passes_a_multiple(before: int, after: int, interval: float | None) -> bool:
    """Whether a count that has gone from ``before`` to ``after`` has reached or skipped a multiple.

    >>> passes_a_multiple(8, 12, 10), passes_a_multiple(10, 12, 10)
    (True, False)
    """
    return interval is not None and interval >= 1 and after // interval > before // interval
