"""The automatic mode's time to a target loss, beside the best of a full grid of (I, G)."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from typing import Any

import torch
from tqdm import tqdm

from experiments.benchmarks.autotune import real
from experiments.benchmarks.autotune.grid import validation_curves
from experiments.benchmarks.autotune.tasks import EVALUATE_EVERY, MOST_STEPS, TARGETS, Problem
from experiments.common.reporting import Target, kept, parser_for, table, target_table
from experiments.common.testbed import Sites, TestBedUnavailable
from hsgd import Auto
from hsgd.launch import LocalWorkers, available_cores, forking_context

#: The grid has neither overlap nor an outer step, which the headline benchmark measures.
CONTENDERS = {
    "auto": Auto(options=("compress", "correct_drift")),
    "auto, periods only": Auto(options=()),
}
#: Model and Dirichlet alpha; Mbit/s; seeds. Only the first half was looked at during development.
HALVES = {
    "development": (
        [("perceptron", 100.0), ("perceptron", 0.1), ("language model", 0.1)],
        (300, 20),
        range(3),
    ),
    "held out": (
        [("perceptron", 0.5), ("perceptron", 0.03), ("language model", 10.0)],
        (100, 8),
        range(3, 6),
    ),
}
#: With the usual 128 kB, most of these small models would cross the link in no time.
_BURST_KILOBYTES = 16

Choice = tuple[int, int]


@dataclass(frozen=True)
class Setting:
    half: str
    megabits: float
    problems: tuple[Problem, ...]
    target: float
    periods: int = 10
    #: How many of the grid's choices are also timed on real processes.
    finalists: int = 3

    def grid_jobs(self) -> list[tuple[Any, ...]]:
        powers = [2**each for each in range(self.periods)]
        return [
            (problem, powers[: at + 1], outer, self.target, MOST_STEPS)
            for problem in self.problems
            for at, outer in enumerate(powers)
        ]


def settings(halves: Sequence[str], quick: bool) -> list[Setting]:
    if quick:
        return [Setting("development", 100, (Problem("language model", 1.0),), 3.1, 2, 1)]
    return [
        Setting(
            half, rate, tuple(Problem(model, alpha, s) for s in HALVES[half][2]), TARGETS[model]
        )
        for half in halves
        for model, alpha in HALVES[half][0]
        for rate in HALVES[half][1]
    ]


def curves(folder: Path, job: tuple[Any, ...]) -> list[list[float]]:
    return kept(folder, ("grid", *job), lambda: validation_curves(*job))


def compare(setting: Setting, pool: LocalWorkers, folder: Path) -> dict[str, Any]:
    """A run that never met the target counts as if it had at its last step."""
    steps: dict[Choice, list[int]] = {}
    unfinished = set()
    for job in setting.grid_jobs():
        for inner, curve in zip(job[1], curves(folder, job), strict=True):
            steps.setdefault((inner, job[2]), []).append(len(curve) * EVALUATE_EVERY)
            unfinished |= {(inner, job[2])} if curve[-1] > setting.target else set()
    costs = real.measure_costs(pool, setting.problems[0], EVALUATE_EVERY)
    computed = {c: mean(costs.seconds(*c, each) for each in steps[c]) for c in steps}
    ranked = sorted(computed.keys() - unfinished, key=computed.__getitem__)
    fixed: dict[Choice, list[float]] = {choice: [] for choice in ranked[: setting.finalists]}
    automatic: dict[str, list[Any]] = {name: [] for name in CONTENDERS}
    for at, problem in enumerate(setting.problems):  # in turns, as the machine's speed wanders
        for choice, times in fixed.items():
            times.append(real.time_fixed(pool, problem, *choice, steps[choice][at], costs))
        budget = 1.5 * min(times[-1] for times in fixed.values())
        for name, auto in CONTENDERS.items():
            automatic[name].append(
                real.time_auto(pool, problem, auto, setting.target, costs, budget)
            )
    best, least = min(fixed, key=lambda choice: mean(fixed[choice])), computed[ranked[0]]
    return {
        "best": best,
        "seconds": mean(fixed[best]),
        "computed": computed[best],
        "costs": costs,
        "fixed": {str(choice): max(each / least, 1) for choice, each in computed.items()},
        "auto": automatic,
    }


def report(results: dict[Setting, dict[str, Any]]) -> str:
    ratios = {
        name: [
            mean(run["seconds"] for run in r["auto"][name]) / r["seconds"] for r in results.values()
        ]
        for name in CONTENDERS
    }
    rows = [
        (
            s.half,
            s.problems[0].model,
            f"{s.problems[0].alpha:g}",
            s.megabits,
            "{}, {}".format(*r["best"]),
            f"{r['seconds']:.2f} ({r['computed']:.2f})",
            *(f"{ratios[name][at]:.2f}" for name in CONTENDERS),
        )
        for at, (s, r) in enumerate(results.items())
    ]
    header = ["", "model", "alpha", "Mbit/s", "best I, G", "seconds (computed)", *CONTENDERS]
    choices = next(iter(results.values()))["fixed"]
    fixed, choice = min((mean(r["fixed"][c] for r in results.values()), c) for c in choices)
    targets = [
        target
        for name, each in ratios.items()
        for target in (
            Target(f"{name}: worst time / the grid's best", max(each), at_most=1.25),
            Target(
                f"{name}: mean, against that of {choice} throughout",
                mean(each),
                at_most=round(fixed, 3),
            ),
        )
    ]
    return "\n".join([table(header, rows), target_table(targets)])


def main(argv: Sequence[str] | None = None) -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--halves", nargs="+", choices=list(HALVES), default=list(HALVES))
    flags = parser.parse_args(argv)
    chosen, folder = settings(flags.halves, flags.quick), flags.out / "autotune"
    try:
        sites = Sites(2, chosen[0].megabits, _BURST_KILOBYTES)
    except TestBedUnavailable as error:
        sys.exit(str(error))
    results = {}
    with contextlib.closing(sites), sites.workers([0, 0, 1, 1]) as pool:
        jobs = list({repr(job): job for each in chosen for job in each.grid_jobs()}.values())
        context = forking_context()
        with ProcessPoolExecutor(available_cores(), context, torch.set_num_threads, (1,)) as grid:
            list(
                tqdm(
                    grid.map(functools.partial(curves, folder), jobs),
                    "grid",
                    len(jobs),
                    disable=None,
                )
            )
        for setting in tqdm(chosen, "real processes", disable=None):
            sites.shape(setting.megabits)
            run = functools.partial(compare, setting, pool, folder)
            results[setting] = kept(folder / "timed", setting, run)
    print(report(results))
