"""What a Monitor adds to a step, and how long a report of a million lines takes."""

from __future__ import annotations

import functools
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import hsgd
from experiments.common.reporting import Target, parser_for, table, target_table
from experiments.common.tasks import language
from hsgd.cli.main import main as command
from hsgd.launch import LocalWorkers
from hsgd.telemetry.log import read_log


def paired_runs(folder: str, steps: int) -> list[float]:
    """Seconds for a plain run, a second one, and a watched one.

    They take turns of 20 steps, since the machine's speed wanders by far more than 1%.
    """
    loops: list[Callable[[], None]] = []
    for watched in (False, False, True):
        work = language(dist.get_rank(), batch=4)
        inner = torch.optim.AdamW(work.model.parameters())
        optimizer = hsgd.HSGD(inner, [hsgd.Level(20)], model=work.model)
        monitor = hsgd.Monitor(optimizer, folder, watts=50) if watched else None
        loops.append(functools.partial(_turn, work, optimizer, monitor))
    seconds = [0.0] * len(loops)
    for turn in range(steps // 20):
        for at in ((turn + each) % len(loops) for each in range(len(loops))):
            started = time.perf_counter()
            loops[at]()
            seconds[at] += time.perf_counter() - started
    optimizer.close()
    return seconds


def _turn(work: Any, optimizer: hsgd.HSGD, monitor: hsgd.Monitor | None) -> None:
    for _ in range(20):
        optimizer.zero_grad()
        loss = work.model(next(work.batches))
        loss.backward()
        optimizer.step()
        if monitor is not None:
            monitor.log(loss=loss)


def report_seconds(folder: Path, lines: int) -> float:
    """For the run's first log, with its lines repeated."""
    log = folder / "log.jsonl"
    first, *others = log.read_text().splitlines(keepends=True)
    log.write_text("".join([first, *others * (lines // len(read_log(log)) + 1)]))
    started = time.perf_counter()
    command(["report", str(log)])
    return time.perf_counter() - started


def main(argv: Sequence[str] | None = None) -> None:
    steps, lines = (20, 1000) if parser_for(__doc__).parse_args(argv).quick else (4000, 10**6)
    with tempfile.TemporaryDirectory() as folder, LocalWorkers(2, import_once=True) as pool:
        plain, again, watched = pool.run(paired_runs, folder, steps, timeout=1200)[0]
        reporting = report_seconds(Path(folder), lines)
    times = {"plain": plain, "plain again": again, "with a monitor": watched}
    print(table(["", "ms a step"], [(n, f"{1e3 * each / steps:.3f}") for n, each in times.items()]))
    added = Target("% added to a step", 100 * (2 * watched / (plain + again) - 1), at_most=1)
    print(
        target_table([added, Target(f"seconds to report {lines:,} lines", reporting, at_most=10)])
    )
