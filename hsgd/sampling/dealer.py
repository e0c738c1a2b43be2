"""Following each step's samples from the batch sampler to the update that trains on them."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import Any

from hsgd.engine.observers import Observer
from hsgd.sampling.supply import Supply
from hsgd.schedule import ranges
from hsgd.schedule.ranges import Ranges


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

    def steps(self) -> Iterator[Ranges]:
        """Yield the places of each step. What an earlier pass has left untrained comes again."""
        self.waiting.clear()
        self._dealt, self.is_through = [], False
        while available := self.supply.available(self._dealt):
            # The last step needs a sample for each of its batches, so the one before leaves some.
            spare = ranges.size(available) - self._least
            count = spare if self._least <= spare < self._unit < spare + self._least else self._unit
            self.waiting.append(places := ranges.first(available, count))
            self._dealt = ranges.union(self._dealt, places)
            yield places
        self.is_through = True

    def voids_update(self) -> bool:
        if is_void := bool(self.waiting) and not self.supply.is_own(self.waiting[0]):
            self._next()
        return is_void

    def on_update(self) -> None:
        if self.waiting:
            self.supply.note_trained(self._next())

    def on_out_of_data(self) -> None:
        self.supply.release()

    def state(self) -> dict[str, Any]:
        return self.supply.state()

    def load_state(self, state: dict[str, Any]) -> None:
        self.supply.load_state(state)

    def _next(self) -> Ranges:
        places = self.waiting.popleft()
        self._dealt = ranges.without(self._dealt, places)
        return places
