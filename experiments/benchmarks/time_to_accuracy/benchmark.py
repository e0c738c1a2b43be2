"""Loss against time and bits, on links that carry the model in 6, 60 and 600 steps."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import statistics
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from experiments.benchmarks.time_to_accuracy import race, tuning
from experiments.benchmarks.time_to_accuracy.contest import IN_PAIRS, RHOS, Contest, Entry
from experiments.benchmarks.time_to_accuracy.report import choices_of, plot, table_of, targets_of
from experiments.benchmarks.time_to_accuracy.tuning import Runner, side_by_side
from experiments.common.intervals import spread
from experiments.common.reporting import Target, kept, parser_for, path_for, table, target_table
from experiments.common.tasks import DCHAG, FINE_TUNING, IMAGES, LANGUAGE, TASKS
from experiments.common.testbed import TestBedUnavailable
from experiments.common.trials import MUON, OURS, OURS_WITH_MUON

MAIN_TASKS = LANGUAGE, DCHAG, IMAGES, FINE_TUNING
#: In plain steps, about how long a peer's real run is.
_CHECKED_TIME = 500


def variants(run: Runner, contest: Contest, steps: int | None) -> dict[str, tuple[Entry, Entry]]:
    """On the slowest link, each with what it is set against."""
    seeds, ours = len(contest.ddp.results), contest.entries[OURS, RHOS[-1]].trial
    muon = contest.tried[MUON][0]
    pairs = {
        "Muon inside, over DDP with Muon": (
            replace(ours, contender=OURS_WITH_MUON, lr=muon.lr),
            muon,
        ),
        "8 sites": (replace(ours, sites=8), contest.ddp.trial),
    }
    sizes = [f"{LANGUAGE}, narrow", LANGUAGE, f"{LANGUAGE}, wide"]
    for ddp, *_ in side_by_side(lambda task: tuning.tuned_ddp(run, task, steps), sizes):
        size = sum(map(math.prod, run(ddp)["shapes"]))
        pairs[f"{size / 1e6:.2f} million parameters"] = replace(ours, task=ddp.task, lr=ddp.lr), ddp
    trials = [trial for pair in pairs.values() for trial in pair]
    entries = side_by_side(lambda trial: Entry.of(run, trial, RHOS[-1], seeds), trials)
    return dict(zip(pairs, zip(entries[::2], entries[1::2], strict=True), strict=True))


def measure_costs(entries: Sequence[Entry], folder: Path) -> None:
    for per_site in (1, 2):
        own = [
            (e, (replace(e.trial, rho=0), e.levels))
            for e in entries
            if e.trial.per_site == per_site
        ]
        known = all(path_for(folder, key).exists() for _, key in own)
        with contextlib.nullcontext((None, None)) if known else race.pool_on(per_site) as (_, pool):
            for entry, key in own:
                found = kept(folder, key, functools.partial(race.costs, pool, *key))  # type: ignore[arg-type]
                entry.compute, entry.step_seconds = found["compute"], found["step_seconds"]
    for task, per_site in {(each.trial.task, each.trial.per_site) for each in entries}:
        alike = [e for e in entries if (e.trial.task, e.trial.per_site) == (task, per_site)]
        usual = statistics.median(each.step_seconds for each in alike)
        for each in alike:
            each.step_seconds = usual


def checked(name: str, entry: Entry, folder: Path) -> tuple[str, ...]:
    """One real run. hsgd's is whole, and on "auto" with nothing stated."""
    trial, time, result = entry.trial, entry.course.time, entry.results[0]
    steps = len(time)
    if trial.contender != OURS:
        steps = min(max(sum(each < _CHECKED_TIME for each in time), 2 * trial.period), steps)
    setting = trial, entry.rho, entry.step_seconds, 4 * sum(map(math.prod, result["shapes"])), steps
    real = kept(folder, (trial, entry.rho), functools.partial(race.on_the_link, *setting))
    row = f"{trial.task}: {name}", str(entry.rho), str(steps)
    times = f"{time[steps - 1] * entry.step_seconds:.1f} / {real['time'] * entry.step_seconds:.1f}"
    if trial.contender != OURS:
        return *row, times, "", ""
    return (
        *row,
        times,
        f"{100 * real['computing']:.1f}",
        f"{result['losses'][-1]:.3f} / {real['loss']:.3f}",
    )


def report(contests: list[Contest], extra: dict[str, tuple[Entry, Entry]], out: Path) -> list[str]:
    entries = [each for contest in contests for each in contest.entries.values()]
    largest = [ours for ours, _ in extra.values()][-1:]
    measure_costs(entries + largest, out / "costs")
    first = contests[0]
    real = [(name, first.entries[name, RHOS[1]]) for name in first.tried]
    real += [(OURS, each.entries[OURS, RHOS[-1]]) for each in contests]
    real.append((IN_PAIRS, first.entries[IN_PAIRS, RHOS[-1]]))
    rows = [checked(*each, out / "checks") for each in real]
    header = [
        "real run",
        "ρ",
        "steps",
        "seconds, computed / real",
        "computing, %",
        "loss, simulated / real",
    ]
    goals = [goal for each in contests for goal in targets_of(each)]
    for (name, (ours, theirs)), most in zip(extra.items(), (2, 3), strict=False):
        goals.append(Target(f"{name}: loss, %", statistics.fmean(ours.over(theirs)), at_most=most))
    for each in [*(contest.entries[OURS, RHOS[-1]] for contest in contests), *largest]:
        share = 100 * (1 - 1 / each.compute)
        goals.append(
            Target(f"{each.trial.task}: time in rounds on a fast link, %", share, at_most=5)
        )
    others = [(n, spread(a.over(b)), f"{a.course.bits:.3f}") for n, (a, b) in extra.items()]
    plot(contests, out)
    return [
        "Final loss over DDP's, in %; computed time to within 2% of it, in runs with no link\n",
        *map(table_of, contests),
        *map(choices_of, contests),
        table([f"hsgd at ρ = {RHOS[-1]}", "final loss over DDP's, %", "bits"], others),
        table(header, rows),
        target_table(goals),
    ]


def main(argv: Sequence[str] | None = None) -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=MAIN_TASKS)
    parser.add_argument("--losses-only", action="store_true", help="time nothing: needs no root")
    flags = parser.parse_args(argv)
    seeds, steps = (2, 12) if flags.quick else (3, None)
    try:
        with contextlib.closing(Runner(flags.out / "races", os.cpu_count() or 1)) as run:
            contests = side_by_side(lambda task: Contest(run, task, seeds, steps), flags.tasks)
            extra = variants(run, contests[0], steps) if flags.tasks[0] == LANGUAGE else {}
        if flags.losses_only:
            print("Times leave out each contender's own costs.\n")
            print(*map(table_of, contests), sep="\n")
        else:
            print(*report(contests, extra, flags.out), sep="\n")
    except TestBedUnavailable as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit("Interrupted. Finished runs are kept: the same command carries on.")
