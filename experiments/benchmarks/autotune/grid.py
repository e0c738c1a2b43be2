"""How many steps each fixed (I, G) takes to the target loss. That does not depend on the link."""

from __future__ import annotations

import torch
from torch import nn

from experiments.benchmarks.autotune.tasks import EVALUATE_EVERY, WORKERS, Problem, Workload
from hsgd import Level, Simulator

_NEVER = 2**30


def validation_curves(
    problem: Problem, inner: list[int], outer: int, target: float, most_steps: int
) -> list[list[float]]:
    """For each inner period, the mean model's losses, until all have met the target.

    The runs are teams of one simulation that never meet, which is twice as fast as one by one.
    """
    work, teams = Workload(problem), len(inner)
    levels = [
        Level([period for period in inner for _ in range(2)], group_size=WORKERS // 2),
        Level(outer, group_size=WORKERS),
        Level(_NEVER),
    ]
    loss = nn.functional.cross_entropy
    sim = Simulator(work.model, loss, work.optimizer, levels, teams * WORKERS, work.weights * teams)
    curves: list[list[float]] = [[] for _ in inner]
    for step, batch in zip(range(1, most_steps + 1), work.batches(), strict=False):
        sim.step(*(torch.cat([each] * teams) for each in batch))
        if step % EVALUATE_EVERY == 0:
            for curve, team in zip(curves, weights_of(sim).split(WORKERS), strict=True):
                if not curve or curve[-1] > target:
                    curve.append(work.loss_of_mean(team))
            if all(curve[-1] <= target for curve in curves):
                break
    return curves


def weights_of(sim: Simulator) -> torch.Tensor:
    """A row for each worker."""
    return torch.cat([each.values.flatten(1) for each in sim.run.replicas.weights()], dim=1)
