"""Three real sites on a folder: equal and undisturbed, or unequal while they come and go."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from experiments.common.fleet import Fleet
from experiments.common.pretraining import Run, Site, train
from hsgd.comm.store.naming import record_key

LEAVER, VICTIM, LATECOMER = "oslo", "lima", "pune"
EQUAL = dict.fromkeys((LEAVER, VICTIM, LATECOMER), Site(8))
#: Fewer samples a step would make more steps, which lowers this model's loss. So these sizes and
#: times give the run the equal sites' 24 samples a step, on average.
UNEQUAL = {LEAVER: Site(8, leaves_at=0.8), VICTIM: Site(16), LATECOMER: Site(12, slowness=2)}
_JOINS_AT, _KILLED_AT, _RESTARTED_AT = 0.2, 0.45, 0.5
_PATIENCE_SECONDS = 600


class Scenario:
    """Starts and kills a run's sites, and copies each record before the sites remove it.

    Attributes:
        records: those of all rounds so far, as plain JSON.
    """

    def __init__(self, fleet: Fleet, store: Path, run: Run) -> None:
        self.fleet, self.store, self.run = fleet, store, run
        self.records: list[dict[str, Any]] = []

    def undisturbed(self) -> None:
        for name in EQUAL:
            self._start(name, EQUAL, quorum=len(EQUAL))
        self._wait(lambda: len(self.fleet.events("finished")) == len(EQUAL))

    def disturbed(self, announce: Callable[[str], object] = lambda _: None) -> None:
        """One site is late, one is killed and restarted, and one leaves."""
        start = functools.partial(self._start, sites=UNEQUAL, quorum=2)
        start(LEAVER)
        start(VICTIM)
        self._wait(lambda: self.progress >= _JOINS_AT)
        announce(f"{LATECOMER} joins")
        start(LATECOMER)
        self._wait(lambda: self.progress >= _KILLED_AT)
        announce(f"{VICTIM} is killed")
        self.fleet.kill(VICTIM)
        self._wait(lambda: self.progress >= _RESTARTED_AT)
        announce(f"{VICTIM} restarts")
        start(VICTIM)
        self._wait(lambda: self.fleet.events("left"))
        announce(f"{LEAVER} leaves")
        self._wait(lambda: len(self.fleet.events("finished")) == len(UNEQUAL) - 1)

    @property
    def progress(self) -> float:
        """The share of the samples that the records have committed."""
        return self.records[-1]["totals"]["samples"] / self.run.samples if self.records else 0.0

    def _start(self, name: str, sites: Mapping[str, Site], quorum: int) -> None:
        job = functools.partial(train, str(self.store), quorum, self.run, sites[name])
        self.fleet.start(name, job)

    def _wait(self, condition: Callable[[], object]) -> None:
        def holds() -> object:
            # The records are read last, so that those of a run that has ended are all there.
            found = condition()
            while (path := self.store / record_key(len(self.records))).exists():
                self.records.append(json.loads(path.read_bytes()))
            return found

        self.fleet.wait(holds, _PATIENCE_SECONDS)
