"""What compression saves on a slow link, and how much of a round overlap hides."""

from __future__ import annotations

import statistics
import sys
import time
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist

from experiments.common import rounds
from experiments.common.reporting import Target, parser_for, table, target_table
from experiments.common.rounds import NoUpdate, make_parameters
from experiments.common.testbed import TestBedUnavailable, two_sites
from hsgd import HSGD, Level

PERIOD, OVERLAP = 20, 15
PAIRS = [[0, 1], [2, 3]]
CODECS: dict[Any, float | None] = {"bf16": None, "int8": 5.5, "int4": 10}
ALONE = "no communication"
LOOPS = {
    "blocking, exact": Level(PERIOD),
    "blocking, int8": Level(PERIOD, compress="int8"),
    "overlapped, int8": Level(PERIOD, compress="int8", overlap_steps=OVERLAP),
}
#: In each worker: for each contender, a function that takes one step.
_loops: dict[str, Callable[[], object]] = {}


def compression(quick: bool) -> tuple[str, list[Target]]:
    names = {"pytorch": "PyTorch's averager", "hsgd": "hsgd, exact"} | {c: c for c in CODECS}
    shape = 16, 2**14 if quick else 2**18
    with two_sites(200) as sites, sites.workers([0, 0, 1, 1]) as pool:
        pool.run(rounds.enter_pytorch, shape, {1: 4}, timeout=300)
        for codec in (None, *CODECS):
            levels = [Level(1, groups=PAIRS), Level(1, compress=codec)]
            pool.run(rounds.enter_hsgd, codec or "hsgd", shape, levels, timeout=300)
        found = rounds.race(pool, names, 1 if quick else 5, sites.bytes_sent)
    megabytes = {name: sum(each.counted) / 1e6 for name, each in found.items()}
    fewer = {name: megabytes["pytorch"] / each for name, each in megabytes.items()}
    rows = [
        (
            label,
            f"{megabytes[n]:.2f}",
            f"{fewer[n]:.1f}",
            f"{found[n].milliseconds:.0f}",
        )
        for n, label in names.items()
    ]
    targets = [
        Target(f"{c}: times fewer bytes", fewer[c], goal) for c, goal in CODECS.items() if goal
    ]
    return table(["global round", "MB, both ways", "times fewer", "ms"], rows), targets


def set_up_loops(elements: int, side: int) -> None:
    matrix = torch.randn(side, side)
    for name, level in {ALONE: None, **LOOPS}.items():
        parameters = make_parameters(8, elements // 8)
        optimizer = NoUpdate(parameters) if level is None else HSGD(NoUpdate(parameters), [level])

        def step(optimizer: Any = optimizer) -> None:
            matrix @ matrix
            optimizer.step()

        # Timing starts just before a round begins, so that whole rounds lie inside every turn.
        for _ in range(PERIOD - 1):
            step()
        _loops[name] = step


def timed_steps(name: str, steps: int) -> float:
    dist.barrier()
    started = time.perf_counter()
    for _ in range(steps):
        _loops[name]()
    return time.perf_counter() - started


def overlap(quick: bool) -> tuple[str, list[Target]]:
    rows, steps = [], 2 * PERIOD
    with two_sites(100) as sites, sites.workers([0, 1]) as pool:
        pool.run(set_up_loops, *((8000, 64) if quick else (2_000_000, 1024)), timeout=300)

        def seconds(name: str) -> float:
            return max(pool.run(timed_steps, name, steps, timeout=300))

        for name, level in LOOPS.items():
            # Each turn is set against the turns without communication on either side of it,
            # because the machine's speed wanders.
            alone, times = [seconds(ALONE)], []
            for _ in range(1 if quick else 20 if level.overlap_steps else 3):
                times.append(seconds(name))
                alone.append(seconds(ALONE))
            pairs = zip(times, pairwise(alone), strict=True)
            speed = statistics.median(50 * sum(around) / each for each, around in pairs)
            milliseconds = (f"{1e3 * statistics.median(e) / steps:.1f}" for e in (alone, times))
            rows.append((name, *milliseconds, f"{speed:.1f}"))
    header = ["rounds", "ms a step without", "with", "speed, %"]
    return table(header, rows), [Target("overlap: % of the speed with no rounds", speed, 95)]


def main(argv: Sequence[str] | None = None) -> None:
    quick = parser_for(__doc__).parse_args(argv).quick
    try:
        parts = compression(quick), overlap(quick)
    except TestBedUnavailable as error:
        sys.exit(str(error))
    goals = target_table(goal for _, some in parts for goal in some)
    print(*(report for report, _ in parts), goals, sep="\n")
