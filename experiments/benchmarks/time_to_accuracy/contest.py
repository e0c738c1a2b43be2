"""The runs behind the headline benchmark's figures: hsgd's, its yardstick's and its peers'."""

from __future__ import annotations

import functools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from experiments.benchmarks.time_to_accuracy import clock, tuning
from experiments.benchmarks.time_to_accuracy.through_store import Conditions, real_run
from experiments.benchmarks.time_to_accuracy.tuning import TARGET
from experiments.common.long_tasks import BATCH, NARROW, workload
from experiments.common.losses import simulated_losses
from experiments.common.reporting import kept
from experiments.common.tasks import LANGUAGE
from experiments.search.runs import Results, evaluated_at
from experiments.search.trials import Setting, Trial
from experiments.search.workers import inner_optimizers, vectorisable
from hsgd import Level
from hsgd.schedule.hierarchy import levels_from_json

RHOS = 6, 60, 600


class Layout(NamedTuple):
    sites: int
    per_site: int = 1
    combiner: bool = False

    def __str__(self) -> str:
        workers = f" of {self.per_site} workers" * (self.per_site > 1)
        return f"{self.sites} sites{workers}" + " and the combiner" * self.combiner


@dataclass
class Entry:
    """One trial on one link: its curves by seed, and the time in plain steps after each step."""

    trial: Trial
    curves: list[list[float]]
    times: Sequence[float] = ()

    @property
    def finals(self) -> list[float]:
        return [curve[-1] for curve in self.curves]

    @property
    def mean_curve(self) -> list[float]:
        return [statistics.fmean(each) for each in zip(*self.curves, strict=True)]

    def time_to(self, target: float) -> float:
        return clock.time_to(target, self.mean_curve, self.times)

    def over(self, other: Entry) -> list[float]:
        """By seed, how many percent its final loss is higher."""
        return [100 * (a / b - 1) for a, b in zip(self.finals, other.finals, strict=True)]


@dataclass(frozen=True)
class Contest:
    """Runs what is asked for, unless ``folder`` has kept it.

    Attributes:
        conditions: those of the real runs, but for each one's link and combiner.
        device: where DDP and the peers are computed.
    """

    folder: Path
    steps: int
    seeds: int
    conditions: Conditions
    device: str = "cpu"
    compiled: bool = False

    def setting(self, task: str, layout: Layout, **changes: Any) -> Setting:
        return replace(Setting(task, layout.sites, layout.per_site, self.steps), **changes)

    def ddp(self, setting: Setting) -> Entry:
        """The yardstick. Its rate is the one with the least final loss, and hsgd is given that."""
        return self._over_seeds(tuning.tuned_ddp(self._results(setting), setting)[0])

    def ours(self, setting: Setting, layout: Layout, rho: int = RHOS[-1]) -> Entry:
        """In hsgd's simulator, with the levels and the speed that a real run has got."""
        real, lr = self.timing(layout, rho), self.ddp(setting).trial.lr
        levels = _for_all_sites(real["plans"][0][1], layout)
        runs = [(Trial(setting, lr, seed=seed), levels) for seed in range(self.seeds)]
        curves = [
            kept(self.folder / "simulated", (t.key, own), functools.partial(_simulated, t, own))
            for t, own in runs
        ]
        pace = real["time"] / real["steps"]
        return Entry(runs[0][0], curves, [pace * (step + 1) for step in range(setting.steps)])

    def timing(self, layout: Layout, rho: int) -> dict[str, Any]:
        """The language model's real run. With their ballast, all models are of one size."""
        setting = self.setting(LANGUAGE, layout)
        if layout.sites > BATCH:  # Two cores can bear so many only briefly, and with less work.
            setting = self.setting(NARROW, layout, batch=layout.sites)
            return self.real(setting, layout, rho, max(self.steps // 8, 8))
        # On a quicker link, the levels settle sooner.
        return self.real(setting, layout, rho, None if rho == RHOS[-1] else max(self.steps // 8, 8))

    def real(
        self, setting: Setting, layout: Layout, rho: int = RHOS[-1], steps: int | None = None
    ) -> dict[str, Any]:
        trial = Trial(replace(setting, steps=steps or setting.steps), self.ddp(setting).trial.lr)
        # More sites need longer steps, so that two cores keep up.
        step_seconds = self.conditions.step_seconds * (
            1 + (layout.sites > 4) + 3 * (layout.sites > 16)
        )
        link = replace(
            self.conditions, rho=rho, combiner=layout.combiner, step_seconds=step_seconds
        )
        return kept(self.folder / "real", (trial.key, link), lambda: real_run(trial, link))

    def peers(self, setting: Setting) -> dict[tuple[str, int], Entry]:
        """By peer and link, the first trial to meet the target, or else the best at its end."""
        results, model = self._results(setting), workload(setting.task, 0, setting.batch).model
        shapes = [tuple(each.shape) for each in model.parameters() if each.requires_grad]
        finals, found = self.ddp(setting).finals, {}
        target, mean_target = TARGET * finals[0], TARGET * statistics.fmean(finals)

        def times(trial: Trial, rho: int) -> list[float]:
            spread_out = replace(trial, setting=replace(trial.setting, sites=setting.sites))
            return clock.times_of(spread_out, shapes, rho)

        def merit(rho: int, trial: Trial) -> tuple[float, float]:
            curve = results.curves[trial.key]
            return clock.time_to(target, curve, times(trial, rho)), curve[-1]

        for name in tuning.PEERS:
            trials = tuning.trials_of(name, results, setting)
            for rho in RHOS:
                # One that has met the target only on the first seed gives way to the next.
                for trial in sorted(trials, key=functools.partial(merit, rho)):
                    entry = replace(self._over_seeds(trial), times=times(trial, rho))
                    found[name, rho] = entry
                    if entry.time_to(mean_target) < math.inf or merit(rho, trial)[0] == math.inf:
                        break
        return found

    def _over_seeds(self, trial: Trial) -> Entry:
        results = self._results(trial.setting)
        results.run(trials := [replace(trial, seed=seed) for seed in range(self.seeds)])
        return Entry(trial, [results.curves[each.key] for each in trials])

    def _results(self, setting: Setting) -> Results:
        # torch's compiler cannot take BatchNorm under vmap.
        compiled = self.compiled and setting.task != "images"
        return Results(self.folder / f"{setting.task}.jsonl", self.device, compiled)


def _for_all_sites(stored: list[dict[str, Any]], layout: Layout) -> list[Level]:
    """Turn one site's levels into those of a simulator that holds all sites."""
    *inner, last = levels_from_json(stored)
    periods = [level["periods"][0] for level in stored]
    last = Level(periods[-1], **last.options)
    if layout.per_site == 1:
        return [last]
    return [Level(periods[-2], group_size=layout.per_site, **inner[-1].options), last]


def _simulated(trial: Trial, levels: list[Level]) -> list[float]:
    setting = trial.setting
    work = workload(setting.task, trial.seed, setting.batch)
    make, evaluated = inner_optimizers(trial, work.model), evaluated_at(setting.steps)
    with vectorisable():
        return simulated_losses(work, make, levels, setting.workers, evaluated, trial.seed)
