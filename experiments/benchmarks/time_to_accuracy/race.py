"""Timed runs on the test bed: each contender's costs, and checks of the computed times."""

from __future__ import annotations

import contextlib
import os
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch.distributed as dist

from experiments.benchmarks.time_to_accuracy.contenders import Loop, training_loop
from experiments.common import trials
from experiments.common.tasks import TASKS, by_worker
from experiments.common.testbed import Sites
from experiments.common.trials import DDP, FRAGMENTS, Trial
from hsgd.cli.train import warm_up_then_cosine
from hsgd.launch import LocalWorkers
from hsgd.schedule.hierarchy import levels_from_json

_FAST = 20_000
#: A link's rate over what it delivers: headers and acknowledgements take the rest.
_GROSS = 1.07
_TURN, _TURNS = 24, 3


@contextlib.contextmanager
def pool_on(per_site: int, round_trip: float = 0.0) -> Iterator[tuple[Sites, LocalWorkers]]:
    os.environ.setdefault("RUST_LOG", "error")
    with (
        contextlib.closing(Sites(2, _FAST, round_trip=round_trip)) as sites,
        sites.workers([0] * per_site + [1] * per_site) as pool,
    ):
        yield sites, pool


def costs(pool: LocalWorkers, trial: Trial, levels: Any) -> dict[str, float]:
    """On a fast link: a plain step's seconds, and the trial's step over that."""
    short = trial
    if trial.period > _TURN:
        short = replace(trial, period=_TURN, overlap=min(trial.overlap, _TURN // FRAGMENTS - 1))
    plain, ratio = pool.run(_in_turns, short, levels, timeout=600)[0]
    return {"step_seconds": plain, "compute": 1 + max(ratio - 1, 0) * short.period / trial.period}


def on_the_link(
    trial: Trial, rho: int, step_seconds: float, size: int, steps: int
) -> dict[str, Any]:
    """The first ``steps`` of a trial: their time in plain steps, and what else they show."""
    round_trip = trials.round_trip_steps(rho) * step_seconds
    with pool_on(trial.per_site, round_trip) as (sites, pool):
        # A bucket that filled up between rounds would let much of one through at once.
        sites.shape(_GROSS * 8e-6 * size / (rho * step_seconds), burst_kilobytes=2, queue_ms=2000)
        results = pool.run(_timed, trial, steps, timeout=3600)
    seconds, cores = max(e["seconds"] for e in results), min(trial.workers, os.cpu_count() or 1)
    computing = sum(each["computing"] for each in results) / (cores * seconds)
    return results[0] | {"time": seconds / step_seconds, "computing": computing}


class _Worker:
    def __init__(self, trial: Trial) -> None:
        self.trial, self.work = trial, TASKS[trial.task].build(trial.seed)
        model = self.work.model
        self.inner = trials.inner_optimizers(trial, model)(model.parameters())
        self.steps, self.computing = 0, 0.0
        for each in self.inner:
            each.register_step_pre_hook(self._count(-1))
            each.register_step_post_hook(self._count(1))

    def train(self, loop: Loop, steps: int) -> float:
        trial, started = self.trial, time.monotonic()
        for _ in range(steps):
            self.computing -= time.thread_time()
            share = warm_up_then_cosine(self.steps, trial.steps or TASKS[trial.task].steps)
            for each in self.inner:
                each.param_groups[0]["lr"] = trial.lr * share
                each.zero_grad()
            batch = by_worker(next(self.work.batches), trial.workers)
            loop.model(tuple(each[dist.get_rank()] for each in batch)).backward()
            self.computing += time.thread_time()
            loop.step()
            self.steps += 1
        return time.monotonic() - started

    def _count(self, sign: int) -> Callable[..., None]:
        def hook(*_: object) -> None:
            self.computing += sign * time.thread_time()

        return hook


def _in_turns(trial: Trial, stored: Any) -> tuple[float, float]:
    """The machine's speed wanders, so the two take turns."""
    plain, own = _Worker(replace(trial, contender=DDP)), _Worker(trial)
    levels, turn = (
        stored and levels_from_json(stored),
        stored[-1]["periods"][0] if stored else _TURN,
    )
    alone = Loop(plain.work.model, plain.inner[0].step)

    def seconds(worker: _Worker, loop: Loop, steps: int) -> float:
        started = time.monotonic()
        worker.train(loop, steps)
        dist.barrier()
        return time.monotonic() - started

    with training_loop(trial, own.work.model, own.inner, levels) as loop:
        pairs = [
            (seconds(plain, alone, steps), seconds(own, loop, steps))
            for steps in (3, *[turn] * (1 if trial.steps else _TURNS))
        ][1:]
    return statistics.median(a for a, _ in pairs) / turn, statistics.median(b / a for a, b in pairs)


def _timed(trial: Trial, steps: int) -> dict[str, Any]:
    spare, worker = _Worker(replace(trial, contender=DDP)), _Worker(trial)
    spare.train(Loop(spare.work.model, spare.inner[0].step), 2)  # torch's first pass is slow
    with training_loop(trial, worker.work.model, worker.inner) as loop:
        dist.barrier()
        result: dict[str, Any] = {
            "seconds": worker.train(loop, steps),
            "computing": worker.computing,
        }
        if loop.optimizer is not None and loop.optimizer.autopilot is not None:
            result["decisions"] = [
                (e.step, str(e.levels)) for e in loop.optimizer.autopilot.decisions
            ]
        dist.barrier()
    for each in worker.work.model.buffers():
        if each.is_floating_point() and each.dim() == 1:  # BatchNorm's
            dist.all_reduce(each.div_(trial.workers))
    return result | {"loss": worker.work.validation_loss(worker.work.model)}
