"""Following each step's samples from the batch sampler to the update that trains on them."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import Any

from hsgd.engine.observers import Observer
from hsgd.sampling.supply import Supply
from hsgd.schedule import ranges
from hsgd.schedule.ranges import Ranges

#: A loader stays equally far ahead, so a queue that grows for so many steps is a mistake.
_MOST_GROWTH = 4


class Dealer(Observer):
    """Deals places of the order, a step's worth at a time, and notes when each is trained on.

    A loader draws batches ahead of the training. So the steps wait in a queue, and each update
    takes the oldest.

    Args:
        unit: the places in a step, and ``least`` the fewest that give each batch of it one.

    Attributes:
        waiting: the steps that have been dealt and not trained on.
        is_through: whether the last pass has reached its end.
    """

    def __init__(self, supply: Supply, unit: int, least: int) -> None:
        self.supply, self._unit, self._least = supply, unit, least
        self.waiting, self.is_through = deque[Ranges](), False
        self._dealt: Ranges = []
        # The steps that were waiting at finish(). A loop that was left early never trains on them.
        self._shelved: list[Ranges] = []
        # The steps that waited after the last update, and the updates for which that has risen.
        self._ahead = self._growth = 0

    def steps(self) -> Iterator[Ranges]:
        """Yield the places of each step. What an earlier pass has left untrained comes again."""
        self._forget_waiting()
        self._shelved, self._growth, self.is_through = [], 0, False
        while available := self.supply.available(self._dealt):
            # The last step needs a sample for each of its batches, so the one before leaves some.
            left_over = ranges.size(available) - self._unit
            must_leave_more = 0 < left_over < self._least <= self._unit - self._least
            count = self._unit + left_over - self._least if must_leave_more else self._unit
            self._wait_for(places := ranges.first(available, count))
            yield places
            while self._shelved:  # The loader has outlived a finish(), and still has these.
                self._wait_for(self._shelved.pop(0))
        self.is_through = True

    def voids_update(self) -> bool:
        return bool(self.waiting) and not self.supply.is_own(self.waiting[0])

    def on_void_update(self) -> None:
        if self.waiting:
            self._next()

    def on_update(self) -> None:
        if self.waiting:
            self.supply.note_trained(self._next())
        self._growth = self._growth + 1 if len(self.waiting) > self._ahead else 0
        self._ahead = len(self.waiting)
        if self._growth >= _MOST_GROWTH:
            raise ValueError(
                "each step trains on more batches than SharedBatches expects, so it cannot tell "
                "which samples are done: give it accumulate=, the batches in a step"
            )

    def on_out_of_data(self) -> None:
        self.supply.release()
        self._shelved += self.waiting
        self._forget_waiting()

    def state(self) -> dict[str, Any]:
        return self.supply.state()

    def load_state(self, state: dict[str, Any]) -> None:
        self.supply.load_state(state)

    def _wait_for(self, places: Ranges) -> None:
        self.waiting.append(places)
        self._dealt = ranges.union(self._dealt, places)

    def _forget_waiting(self) -> None:
        self.waiting.clear()
        self._dealt = []

    def _next(self) -> Ranges:
        places = self.waiting.popleft()
        self._dealt = ranges.without(self._dealt, places)
        return places
