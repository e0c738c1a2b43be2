"""Where a job's samples come from, and the plain case of a job that is the whole run."""

from __future__ import annotations

from typing import Any, Protocol

from hsgd.schedule import ranges
from hsgd.schedule.ranges import Ranges


class Supply(Protocol):
    """Knows which places of the order a job is to train on. All its ranks get the same answers."""

    @property
    def trained(self) -> float:
        """How many the run has trained on, as far as this job can tell."""

    @property
    def is_sole(self) -> bool:
        """Whether the run is known to have trained on no other data."""

    def available(self, dealt: Ranges) -> Ranges:
        """Give places for two more steps, or what is left, beside those ``dealt``. Collective."""

    def is_own(self, places: Ranges) -> bool:
        """Whether places that were dealt earlier are still to be trained on here. Collective."""

    def note_trained(self, places: Ranges) -> None:
        """Note that a step has trained on these."""

    def release(self) -> None:
        """Give back what has not been trained on."""

    def state(self) -> dict[str, Any]:
        """Return its entries in the optimizer's state dict."""

    def load_state(self, entries: dict[str, Any]) -> None:
        """Take those up again."""


class JobSupply:
    """The ``Supply`` of a job with no sites. What it has trained on is saved with the optimizer."""

    def __init__(self, key: str, total: int) -> None:
        self._entry, self._total = f"batches {key}", total
        self._done: Ranges = []

    @property
    def trained(self) -> float:
        return ranges.size(self._done)

    @property
    def is_sole(self) -> bool:
        return True

    def available(self, dealt: Ranges) -> Ranges:
        return ranges.without([(0, self._total)], self._done, dealt)

    def is_own(self, places: Ranges) -> bool:
        return not ranges.overlap(places, self._done)

    def note_trained(self, places: Ranges) -> None:
        self._done = ranges.union(self._done, places)

    def release(self) -> None:
        pass

    def state(self) -> dict[str, Any]:
        return {self._entry: self._done}

    def load_state(self, entries: dict[str, Any]) -> None:
        self._done = [(int(start), int(stop)) for start, stop in entries.get(self._entry, ())]
