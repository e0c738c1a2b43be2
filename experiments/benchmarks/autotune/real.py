"""Timed runs of the autotune experiment, on real processes at two sites."""

from __future__ import annotations

import math
import time
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from experiments.benchmarks.autotune.tasks import EVALUATE_EVERY, SITES, Problem, Workload
from hsgd import HSGD, Auto, Level
from hsgd.launch import LocalWorkers

_NEVER = 2**20


class Costs(NamedTuple):
    """Seconds on one link, measured on runs with fixed periods."""

    start: float
    step: float
    inner_round: float
    global_round: float

    def seconds(self, inner: int, outer: int, steps: float) -> float:
        """With the global round that a run must end on."""
        rounds = self.inner_round * (steps // inner - steps // outer)
        return (
            self.start + steps * self.step + rounds + self.global_round * math.ceil(steps / outer)
        )


def measure_costs(pool: LocalWorkers, problem: Problem, scale: int) -> Costs:
    def start_and_pace(inner: int, outer: int, steps: int) -> Any:
        runs = (
            _clock(pool.run(_train, problem, _fixed(inner, outer), steps, timeout=300))
            for _ in range(3)
        )
        return np.median([(each[0], (each[-1] - each[0]) / steps) for each in runs], axis=0)

    start, step = start_and_pace(_NEVER, _NEVER, 8 * scale)
    inner = 4 * (start_and_pace(4, _NEVER, 4 * scale)[1] - step)
    outer = 4 * (start_and_pace(4, 4, scale)[1] - step)
    return Costs(float(start), float(step), max(float(inner), 0.0), float(outer))


def time_fixed(
    pool: LocalWorkers, problem: Problem, inner: int, outer: int, steps: int, costs: Costs
) -> float:
    """``steps`` is where the simulation of this very run met the target."""
    clock = _clock(pool.run(_train, problem, _fixed(inner, outer), steps, timeout=600))
    return float(clock[-1]) + costs.global_round * (steps % outer > 0)


def time_auto(
    pool: LocalWorkers, problem: Problem, auto: Auto, target: float, costs: Costs, budget: float
) -> dict[str, Any]:
    """Runs for ``budget`` seconds and is evaluated afterwards. If it fell short, for longer."""
    work = Workload(problem)
    for seconds in (budget, 2 * budget, 4 * budget):
        results = pool.run(_train, problem, auto, _NEVER, seconds, timeout=600)
        clock, first = _clock(results), results[0]
        for at in range(1, len(clock)):
            if work.loss_of_mean(torch.stack([each["weights"][at] for each in results])) <= target:
                steps, closing = at * EVALUATE_EVERY, costs.global_round * (not first["alike"][at])
                levels = [each for step, each in first["decisions"] if step < steps]
                return {"seconds": float(clock[at]) + closing, "steps": steps, "levels": levels}
    return {"seconds": math.inf, "steps": None, "levels": []}


def _fixed(inner: int, outer: int) -> list[Level]:
    return [Level(inner, groups=SITES), Level(outer)]


def _clock(results: list[dict[str, Any]]) -> Any:
    """When the last worker passed each mark, from before the optimizer was constructed."""
    marks = min(len(each["clock"]) for each in results)
    started = min(each["started"] for each in results)
    return np.max([each["clock"][:marks] for each in results], axis=0) - started


def _train(problem: Problem, levels: Any, steps: int, seconds: float = math.inf) -> dict[str, Any]:
    work, rank = Workload(problem), dist.get_rank()
    model, inner = work.model, work.optimizer(work.model.parameters())
    result: dict[str, Any] = {"clock": [], "weights": [], "alike": []}

    def mark() -> None:
        result["weights"].append(nn.utils.parameters_to_vector(model.parameters()).detach())
        result["alike"].append(optimizer.run.at_common_point)
        result["clock"].append(time.monotonic())

    dist.barrier()
    result["started"] = time.monotonic()
    optimizer = HSGD(inner, levels, model=model, weight=work.weights[rank])
    mark()
    for _, (inputs, labels) in zip(range(steps), work.batches(rank), strict=False):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
        if optimizer.steps % EVALUATE_EVERY == 0:
            mark()
            if result["clock"][-1] > result["started"] + seconds:
                break
    if optimizer.autopilot is None:
        result["weights"] = None
        dist.barrier()
    else:
        optimizer.finish()
        result["decisions"] = [(e.step, str(e.levels)) for e in optimizer.autopilot.decisions]
    optimizer.close()
    return result
