"""Sites that come and go: speed beside the peers, the loss, faults, and growth with more."""

from __future__ import annotations

import functools
import random
import statistics
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

import hsgd
from experiments.benchmarks.churn import key_cost, link_use, scale, site_faults, timing
from experiments.benchmarks.churn.jobs import RESTART, SITES, TORCHFT
from experiments.common import tasks
from experiments.common.fleet import fleet_in
from experiments.common.intervals import spread
from experiments.common.reporting import Target, kept, parser_for, table, target_table
from experiments.common.testbed import TestBedUnavailable
from hsgd.cli.train import warm_up_then_cosine

_BETWEEN_DEATHS, _FAULTS_IN_A_RUN = 20, 50


def speed(quick: bool, out: Path) -> list[str]:
    sizes = (2**16, 0.05, 30, 1.0) if quick else (2**22, 0.1, 40, 4.0)
    values, step, period, grace = sizes
    course, found = (8, 1) if quick else (_BETWEEN_DEATHS, 2), {}
    with timing.on_the_test_bed(*sizes) as setting:
        for name in (SITES, TORCHFT, RESTART):
            measure = functools.partial(timing.measure, name, setting, *course)
            found[name] = kept(out, (name, sizes), measure)
    rows = [
        (
            name,
            *(f"{100 * each[key]:.1f}" for key in ("calm", "churn")),
            *(", ".join(f"{e:.1f}" for e in each[key]) for key in ("costs", "returns")),
        )
        for name, each in found.items()
    ]
    ours, transfer = found[SITES], 32e-6 * values / timing.MEGABITS
    targets = [
        Target("speed with no faults, %", 100 * ours["calm"], 90),
        Target("speed with deaths, %", 100 * ours["churn"], 97),
        Target("a death and a return cost, s", max(ours["costs"]), at_most=grace),
        Target("a new site trains after, s", ours["join"], at_most=2 * transfer + period * step),
        Target("speed beside a site half as fast, %", 100 * ours["beside a slow one"], 90),
    ]
    header = ["", "speed, %", "with deaths", "each death costs, s", "the victim is back after, s"]
    return [table(header, rows), target_table(targets)]


def many(quick: bool, out: Path) -> list[str]:
    """The same deaths among 16 sites, with a quarter of the model and of the links' speed."""
    count, course = (4, (8, 1)) if quick else (16, (_BETWEEN_DEATHS, 2))
    values, step, period, grace = (2**16, 0.05, 30, 1.0) if quick else (2**20, 0.1, 40, 4.0)

    def measure() -> dict[str, Any]:
        with timing.shaped(count, timing.MEGABITS / 4, timing.ROUND_TRIP) as (bare, _):
            setting = replace(bare, values=values, step_seconds=step, period=period, grace=grace)
            return timing.measure(SITES, setting, *course)

    found = kept(out, ("many", count), measure)
    calm = Target(f"speed of {count} sites with no faults, %", 100 * found["calm"], 97)
    return [target_table([calm, Target("with deaths, %", 100 * found["churn"], 97)])]


def final_loss(seed: int, steps: int, period: int, churns: bool) -> float:
    """In the simulator. Site 2 dies in mid-period, and is back after the second round from then."""
    work, samples = tasks.language(seed, dim=48, batch=18), 0
    level = hsgd.Level(period, compress="int4", outer_optimizer="flat", overlap_steps=period // 4)
    make = functools.partial(torch.optim.AdamW, lr=12e-3, betas=(0.9, 0.98))
    sim, away = hsgd.Simulator(work.model, lambda loss, _: loss, make, [level], 3), False
    while samples < 3 * steps:
        phase = sim.steps % (_BETWEEN_DEATHS * period) / period
        if churns and away != (10.5 <= phase < 12.5):
            (sim.add if away else sim.drop)(2)
            away = not away
        sim.optimizer.param_groups[0]["lr"] = 12e-3 * warm_up_then_cosine(samples // 3, steps)
        sim.step(tasks.by_worker(next(work.batches), 3))
        samples += 3 - away
    return work.validation_loss(sim.mean_model())


def loss(quick: bool, out: Path) -> list[str]:
    sizes, rises = (30, 2) if quick else (1260, 20), []
    for seed in range(2 if quick else 3):
        runs = [(seed, *sizes, churns) for churns in (False, True)]
        calm, churned = (kept(out, each, functools.partial(final_loss, *each)) for each in runs)
        rises.append(100 * (churned / calm - 1))
    rise = Target(
        f"final loss with deaths, % higher ({spread(rises)})", statistics.fmean(rises), None, 1
    )
    return [target_table([rise])]


def faulty_run(seed: int, count: int) -> dict[str, int]:
    chance, kinds, found = random.Random(seed), site_faults.KINDS, Counter[str]()
    with tempfile.TemporaryDirectory() as name, fleet_in(Path(name, "logs")) as fleet:
        trial = site_faults.Trial(fleet, Path(name), f"{name}/store", has_combiner=seed % 2 == 1)
        try:
            trial.begin()
            for at in range(count):
                trial.strike(kinds[(seed * count + at) % len(kinds)], chance)
                found["faults"] += 1
        except (TimeoutError, RuntimeError) as error:
            print(f"run {seed}, after {found['faults']} faults: {error}", file=sys.stderr)
            found["hangs or errors"] += 1
        found.update(trial.verdict())
    return found


def faults(quick: bool, out: Path) -> list[str]:
    runs, count = (1, 3) if quick else (1000 // _FAULTS_IN_A_RUN, _FAULTS_IN_A_RUN)

    def run(seed: int) -> Counter[str]:
        return Counter(kept(out, ("faults", seed, count), lambda: faulty_run(seed, count)))

    with ThreadPoolExecutor(3) as threads:
        total = sum(threads.map(run, range(runs)), Counter[str]())
    names = ["faults", "rounds", "drafted", "combined", "hangs or errors", "diverging", "lost"]
    names += ["false alarms", "spoilt", "disobeyed"]
    return [table(names, [[total[each] for each in names]])]


def key(quick: bool, out: Path) -> list[str]:
    cases = [
        (key_cost.FOLDER, 2**24, None, 120),
        (key_cost.FOLDER, 2**24, "int4", 120),
        (key_cost.LOOPBACK, 2**22, None, 120),
        (key_cost.LINK, 2**22, "int4", 30),
    ]
    rows = []
    for case in [(key_cost.FOLDER, 2**12, None, 6)] if quick else cases:
        found = kept(out, ("key", case), functools.partial(key_cost.measure, *case))
        rows.append([f"{case[0]}, {case[1]:,} values, {case[2] or 'float32'}", *found])
    return [table(["", "a round, ms", "with a key, % longer", "with none again, % longer"], rows)]


def main(argv: Sequence[str] | None = None) -> None:
    every = (
        speed,
        many,
        loss,
        faults,
        key,
        scale.growth,
        scale.memory,
        link_use.computing,
        link_use.period,
    )
    parser, parts = parser_for(__doc__), {each.__name__: each for each in every}
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    flags = parser.parse_args(argv)
    torch.set_num_threads(1)
    try:
        for name in flags.parts:
            print(*parts[name](flags.quick, flags.out / "churn"), sep="\n", flush=True)
    except TestBedUnavailable as error:
        sys.exit(str(error))
