"""One task of the headline benchmark: each contender's chosen trial on each link, over seeds."""

from __future__ import annotations

import math
import statistics
from dataclasses import dataclass, replace
from typing import Any

from experiments.benchmarks.time_to_accuracy import clock, tuning
from experiments.benchmarks.time_to_accuracy.tuning import Runner, side_by_side
from experiments.common.trials import DDP, OURS, Trial

RHOS = 6, 60, 600
#: The loss to reach, over DDP's final one.
TARGET = 1.02
IN_PAIRS = f"{OURS}, 2 x 2"


@dataclass
class Entry:
    """One trial, on one link."""

    trial: Trial
    rho: int
    #: By seed.
    results: list[dict[str, Any]]
    #: Its step on a fast link, over a plain step; and that in seconds.
    compute: float = 1.0
    step_seconds: float = 1.0

    @classmethod
    def of(cls, run: Runner, trial: Trial, rho: int, seeds: int) -> Entry:
        return cls(trial, rho, side_by_side(run, [replace(trial, seed=s) for s in range(seeds)]))

    @property
    def finals(self) -> list[float]:
        return [each["losses"][-1] for each in self.results]

    @property
    def mean_curve(self) -> dict[str, Any]:
        rows = zip(*(each["losses"] for each in self.results), strict=True)
        return self.results[0] | {"losses": [statistics.fmean(each) for each in rows]}

    @property
    def course(self) -> clock.Course:
        return clock.course_of(self.trial, self.results[0], self.rho, self.compute)

    @property
    def utilisation(self) -> float:
        return len(self.course.time) / self.course.time[-1]

    @property
    def levels(self) -> Any:
        """For hsgd: those that it kept for longest."""
        if not (plans := self.results[0].get("plans")):
            return None
        stops = [*(step for step, _ in plans[1:]), self.results[0]["steps"][-1]]
        return max(zip(plans, stops, strict=True), key=lambda each: each[1] - each[0][0])[0][1]

    def time_to(self, target: float) -> float:
        """In plain steps, for the mean over the seeds."""
        return clock.time_to(target, self.mean_curve, self.course.time)

    def over(self, other: Entry) -> list[float]:
        """By seed, how many percent its final loss is higher."""
        return [100 * (a / b - 1) for a, b in zip(self.finals, other.finals, strict=True)]


class Contest:
    def __init__(self, run: Runner, task: str, seeds: int, steps: int | None) -> None:
        self.task, self.tried = task, tuning.trials_of_peers(run, task, steps)
        self.ddp = Entry.of(run, self.tried[DDP][0], RHOS[-1], seeds)
        self.target, first = TARGET * statistics.fmean(self.ddp.finals), TARGET * self.ddp.finals[0]
        chosen = {
            (name, rho): tuning.choice_for(run, trials, rho, first)
            for name, trials in self.tried.items()
            for rho in RHOS
        }
        # The yardstick is the rate with the least final loss, and hsgd is given just that.
        for name, per_site in ((OURS, 1), (IN_PAIRS, 2)):
            ours = replace(self.ddp.trial, contender=OURS, per_site=per_site)
            chosen |= {(name, rho): replace(ours, rho=rho) for rho in RHOS}
        found = side_by_side(lambda key: Entry.of(run, chosen[key], key[1], seeds), chosen)
        self.entries = dict(zip(chosen, found, strict=True))
        self.names = list(dict.fromkeys(name for name, _ in chosen))

    def lead(self, name: str, rho: int) -> tuple[float, str]:
        """Over the fastest peer, and which that is."""
        theirs, peer = min((self.entries[n, rho].time_to(self.target), n) for n in self.tried)
        ours = self.entries[name, rho].time_to(self.target)
        return 0.0 if ours == math.inf else theirs / ours, peer
