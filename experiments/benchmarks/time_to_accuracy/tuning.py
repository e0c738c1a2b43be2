"""Tuning the peers, on one seed. Every trial is kept on disk, so a search carries on."""

from __future__ import annotations

import math
import multiprocessing
import sys
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from experiments.benchmarks.time_to_accuracy import clock
from experiments.common.losses import losses_of
from experiments.common.reporting import kept, path_for
from experiments.common.tasks import TASKS
from experiments.common.trials import (
    AVERAGER,
    DDP,
    DILOCO,
    FRAGMENTS,
    MUON,
    POWER_SGD,
    STREAMING,
    Trial,
)

T = TypeVar("T")
U = TypeVar("U")
#: DiLoCo's own, and two for runs of fewer rounds.
_OUTER = (0.7, 0.9), (1.0, 0.4), (0.8, 0.6)
_MOST_DOUBLINGS = 3


class Runner:
    """Any thread may ask for a trial's result."""

    def __init__(self, folder: Path, processes: int) -> None:
        context = multiprocessing.get_context("forkserver")
        self._folder, self._pool = folder, ProcessPoolExecutor(processes, context)
        self._asked: dict[Trial, Future[Any]] = {}
        self._lock = threading.Lock()

    def __call__(self, trial: Trial) -> dict[str, Any]:
        if path_for(self._folder, trial).exists():
            return kept(self._folder, trial, dict)
        with self._lock:
            if trial not in self._asked:
                self._asked[trial] = self._pool.submit(_run, self._folder, trial)
        return self._asked[trial].result()

    def final(self, trial: Trial) -> float:
        loss = self(trial)["losses"][-1]
        return loss if math.isfinite(loss) else math.inf

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


def _run(folder: Path, trial: Trial) -> Any:
    result = kept(folder, trial, lambda: losses_of(trial))
    where = f"ρ={trial.rho}, {trial.sites} x {trial.per_site}, " * bool(trial.rho)
    said = f"{trial.task}: {trial.contender}, {where}{trial}, seed {trial.seed}"
    print(f"{said}: {result['losses'][-1]:.4f}", file=sys.stderr)
    return result


def side_by_side(function: Callable[[T], U], items: Iterable[T]) -> list[U]:
    with ThreadPoolExecutor(64) as threads:
        return list(threads.map(function, items))


def best_rate(run: Runner, trial: Trial) -> list[Trial]:
    """Doubles or halves the rate until both neighbours are worse. The best comes first."""
    powers = {0, 1, -1}
    while True:
        tried = {power: replace(trial, lr=trial.lr * 2**power) for power in powers}
        finals = dict(zip(tried, side_by_side(run.final, tried.values()), strict=True))
        best = min(finals, key=finals.__getitem__)
        if {best - 1, best + 1} <= powers or abs(best) == _MOST_DOUBLINGS:
            return sorted(tried.values(), key=run.final)
        powers |= {best - 1, best + 1}


def tuned_ddp(run: Runner, task: str, steps: int | None) -> list[Trial]:
    return best_rate(run, Trial(task, DDP, TASKS[task].lr, steps=steps))


def trials_of_peers(run: Runner, task: str, steps: int | None) -> dict[str, list[Trial]]:
    """All that were tried, by contender."""
    ddp = tuned_ddp(run, task, steps)
    short, middle, long = (3, 6, 12) if steps else (12, 60, 180)

    def muon() -> dict[str, list[Trial]]:
        return {MUON: best_rate(run, replace(ddp[0], contender=MUON, lr=2 * ddp[0].lr))}

    def power() -> dict[str, list[Trial]]:
        rates = best_rate(run, replace(ddp[0], contender=POWER_SGD, rank=4))
        return {POWER_SGD: rates + [replace(rates[0], rank=rank) for rank in (1, 16)]}

    def local() -> dict[str, list[Trial]]:
        plain = best_rate(run, replace(ddp[0], contender=AVERAGER, period=middle))
        outer = [replace(plain[0], contender=DILOCO, outer=each) for each in _OUTER]
        side_by_side(run, outer)
        best = min(outer, key=run.final)
        streams = [
            replace(best, contender=STREAMING, period=period, overlap=period // FRAGMENTS - 1)
            for period in (short, middle, long)
        ]
        return {
            AVERAGER: plain + [replace(plain[0], period=each) for each in (short, long)],
            DILOCO: outer + [replace(best, period=each) for each in (short, long)],
            STREAMING: [*streams, replace(streams[0], overlap=0 if steps else 1)],
        }

    found = {DDP: ddp}
    for each in side_by_side(lambda search: search(), (power, muon, local)):
        found |= each
    side_by_side(run, [trial for trials in found.values() for trial in trials])
    return found


def choice_for(run: Runner, trials: Iterable[Trial], rho: int, target: float) -> Trial:
    """The first to meet the target on this link or, if none does, the one with the least loss."""

    def merit(trial: Trial) -> tuple[float, float]:
        course = clock.course_of(trial, run(trial), rho)
        return clock.time_to(target, run(trial), course.time), run.final(trial)

    return min(trials, key=merit)
