"""When `adaptive_rate` helps: few or many sites, alike or not, with and without outer momentum."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from experiments.common.intervals import spread
from experiments.common.losses import losses_of
from experiments.common.reporting import kept, parser_for, table
from experiments.common.tasks import IMAGES, LANGUAGE, TASKS
from experiments.common.trials import OURS, Trial
from hsgd import Level

_DATA = {"alike": f"{LANGUAGE}, narrow", "unlike": IMAGES}


def final_loss(trial: Trial, level: Level, folder: Path) -> float:
    return kept(folder, (trial, level), functools.partial(losses_of, trial, [level]))["losses"][-1]


def main(argv: Sequence[str] | None = None) -> None:
    flags = parser_for(__doc__).parse_args(argv)
    seeds, steps, period = (2, 4, 2) if flags.quick else (3, 240, 12)
    levels = {"mean": Level(period), "flat spectrum": Level(period, outer_optimizer="flat")}
    rows, folder = [], flags.out / "outer_rate"
    for (data, task), sites in itertools.product(_DATA.items(), (2, 8)):
        trials = [
            Trial(task, OURS, TASKS[task].lr, s, sites=sites, steps=steps) for s in range(seeds)
        ]
        cells = []
        for level in levels.values():
            both = level, replace(level, adaptive_rate=True)
            pairs = [[final_loss(trial, each, folder) for each in both] for trial in trials]
            cells.append(spread([100 * (on / off - 1) for off, on in pairs]))
        rows.append((f"{sites} sites, {data}", *cells))
    print(table(["change in the final loss, %", *levels], rows))
