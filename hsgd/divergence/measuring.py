"""The collective part of a measurement."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from hsgd.comm.handshake import Header, Operation
from hsgd.divergence.split import Divergence, noise_shares, summarise
from hsgd.divergence.vectors import blocks
from hsgd.engine.measurement import Measurement
from hsgd.engine.observers import ObservedRun
from hsgd.replica.base import Shard
from hsgd.schedule.numbers import as_float64


def measure(
    run: ObservedRun,
    operation: Operation,
    samples: Sequence[list[Shard]] | None,
    noise_variance: float | None = None,
    *,
    layout: int,
) -> Divergence | None:
    """``None`` if any worker has no samples. Of one, ``noise_variance`` is subtracted. Two give
    the noise and the divergence without it. Of three, the last two give the noise alone.
    """
    step, hierarchy, weights = run.steps, run.hierarchy, run.weights
    header = Header(operation, run.clock, layout, run.clock if samples is None else None)
    with run.measuring(header) as workers:
        if workers.anyone_finished or not samples:
            return None
        rows = _empty_rows(run)
        for spread_over in dict.fromkeys(shard.spread_over for shard in samples[0]):
            tensors = [[s.values for s in each if s.spread_over == spread_over] for each in samples]
            vector = (torch.stack(each, dim=1) for each in zip(*map(blocks, tensors), strict=True))
            rows += workers.over_shards(_distances(workers, vector, _empty_rows(run)), spread_over)
        table = workers.gather(rows).numpy()
    distances = table[:, :-1]
    if len(samples) > 1:
        noise_variance = float(table[:, -1] @ weights / sum(weights))
    elif noise_variance:
        distances = distances - noise_variance * noise_shares(hierarchy, weights)
    return summarise(distances, hierarchy, weights, step, noise_variance)


def _distances(workers: Measurement, vector: Iterable[Tensor], rows: Tensor) -> Tensor:
    """From blocks of (local workers, samples, columns), add to ``rows`` each worker's distance at
    each level and, last, its noise variance.
    """
    for block in vector:
        pair = block[:, -2:]
        rows[:, -1] += (pair[:, 0] - pair[:, -1]).square().sum(1).cpu() / 2
        mean = block[:, :1].clone() if block.shape[1] == 3 else block
        for level in range(rows.shape[1] - 1):
            gap = mean.clone()
            workers.average(level, mean)
            gap -= mean
            wide = as_float64(gap[:, 0])
            rows[:, level] += (wide * gap[:, -1].to(wide.device)).sum(1).cpu()
    return rows


def _empty_rows(run: ObservedRun) -> Tensor:
    shape = len(run.local_workers), len(run.hierarchy.levels) + 1
    return torch.zeros(shape, dtype=torch.float64, device="cpu")
