"""Throughput of two workers of which one does three times the work for each sample."""

from __future__ import annotations

import statistics
import time
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, TensorDataset

import hsgd
from experiments.common.reporting import Target, parser_for, table, target_table
from hsgd.launch import LocalWorkers

#: The samples in a step, and the shape of one. A perceptron's pass has a large fixed cost.
WORKLOADS = {"convolutional network": (128, (3, 32, 32)), "perceptron": (512, (1024,))}


def network(name: str) -> nn.Module:
    if name == "perceptron":
        return nn.Sequential(nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 1024))
    first, second = nn.Conv2d(3, 32, 3, stride=2), nn.Conv2d(32, 64, 3)
    return nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), nn.Flatten(), nn.Linear(10816, 10))


def train(name: str, balanced: bool, steps: int) -> tuple[float, int]:
    """Samples a second over the whole run, adapting included; and the last batch's size."""
    model, (total, shape) = network(name), WORKLOADS[name]
    optimizer = hsgd.HSGD(torch.optim.SGD(model.parameters()), [hsgd.Level(8)], model=model)
    data = TensorDataset(torch.randn(total * 4, *shape))
    equal = BatchSampler(RandomSampler(data), total // 2, drop_last=True)
    loader = DataLoader(
        data, batch_sampler=hsgd.BalancedBatches(optimizer, data, total) if balanced else equal
    )
    dist.barrier()
    started = time.perf_counter()
    while optimizer.steps < steps:
        for (inputs,) in loader:
            for _ in range(1 + 2 * dist.get_rank()):
                optimizer.zero_grad()
                model(inputs).square().mean().backward()
            optimizer.step()
    optimizer.finish()
    return total * optimizer.steps / (time.perf_counter() - started), len(inputs)


def main(argv: Sequence[str] | None = None) -> None:
    steps, repeats = (8, 1) if parser_for(__doc__).parse_args(argv).quick else (200, 5)
    rows, targets = [], []
    with LocalWorkers(2, import_once=True) as pool:
        for name in WORKLOADS:
            # In turns, as the machine's speed wanders.
            runs = [
                pool.run(train, name, each, steps, timeout=600) for each in [False, True] * repeats
            ]
            equal, balanced = (statistics.median(run[0][0] for run in runs[at::2]) for at in (0, 1))
            rows.append((name, f"{equal:,.0f}", f"{balanced:,.0f}", [size for _, size in runs[-1]]))
            targets.append(Target(f"{name}: speed-up", balanced / equal, 1.6))
    print(table(["samples a second", "equal batches", "BalancedBatches", "last sizes"], rows))
    print(target_table(targets))
