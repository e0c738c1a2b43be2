"""The simulator beside a plain loop over workers, and its growth with the number of workers."""

from __future__ import annotations

import copy
import statistics
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from experiments.common.reporting import Target, parser_for, resident_megabytes, table, target_table
from hsgd import Level, Simulator
from hsgd.launch import LocalWorkers

GROUP, NEAR, FAR, BATCH = 4, 5, 10, 20


def perceptron() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))


def convolutional(width: int) -> nn.Module:
    layers: list[nn.Module] = []
    for before, after in ((3, width), (width, 2 * width)):
        layers += [
            nn.Conv2d(before, after, 3, padding=1),
            nn.BatchNorm2d(after),
            nn.ReLU(),
            nn.MaxPool2d(2),
        ]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(8 * width, 10))


def sgd(parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
    return torch.optim.SGD(parameters, lr=0.01)


class Loop:
    """What one would write by hand: a model and an optimizer for each worker."""

    def __init__(self, model: nn.Module, workers: int) -> None:
        self.models = [copy.deepcopy(model) for _ in range(workers)]
        self.optimizers = [sgd(list(each.parameters())) for each in self.models]
        self.steps = 0

    def step(self, inputs: Tensor, targets: Tensor) -> None:
        for model, optimizer, x, y in zip(
            self.models, self.optimizers, inputs, targets, strict=True
        ):
            optimizer.zero_grad()
            cross_entropy(model(x), y).backward()
            optimizer.step()
        self.steps += 1
        if self.steps % NEAR == 0:
            size = GROUP if self.steps % FAR else len(self.models)
            for start in range(0, len(self.models), size):
                states = (each.state_dict().values() for each in self.models[start : start + size])
                for tensors in zip(*states, strict=True):
                    mean = torch.stack(tensors).float().mean(0)
                    for tensor in tensors:
                        tensor.copy_(mean)


def simulator(model: nn.Module, workers: int) -> Simulator:
    return Simulator(
        model, cross_entropy, sgd, [Level(NEAR, group_size=GROUP), Level(FAR)], workers
    )


def milliseconds(
    steps: Sequence[Callable[..., object]], workers: int, shape: Sequence[int], cycles: int
) -> list[float]:
    """For each contender, a step's share of its median cycle of rounds. They take turns."""
    batch = torch.randn(workers, BATCH, *shape), torch.randint(10, (workers, BATCH))
    times: list[list[float]] = [[] for _ in steps]
    for _ in range(1 + cycles):
        for step, taken in zip(steps, times, strict=True):
            started = time.perf_counter()
            for _ in range(FAR):
                step(*batch)
            taken.append(1e3 * (time.perf_counter() - started) / FAR)
    return [statistics.median(taken[1:]) for taken in times]


def growth(workers: int) -> tuple[float, float]:
    """Milliseconds a step, and megabytes at the peak, in a fresh process."""
    milliseconds([simulator(perceptron(), GROUP).step], GROUP, [64], 1)  # loads torch's code
    before = resident_megabytes("VmRSS")
    (taken,) = milliseconds([simulator(perceptron(), workers).step], workers, [64], 3)
    return taken, resident_megabytes("VmHWM") - before


def main(argv: Sequence[str] | None = None) -> None:
    quick = parser_for(__doc__).parse_args(argv).quick
    cases = [
        ("64-32-10 perceptron", perceptron(), [64], 256, 15),
        ("64-32-10 perceptron", perceptron(), [64], 4, 1),
        ("CNN, 4 and 8 filters, 8x8", convolutional(4), [3, 8, 8], 64, 1),
        ("CNN, 8 and 16 filters, 16x16", convolutional(8), [3, 16, 16], 32, 1),
        ("CNN, 32 and 64 filters, 32x32", convolutional(32), [3, 32, 32], 8, 1),
    ]
    rows, targets = [], []
    for name, model, shape, workers, goal in cases[1:3] if quick else cases:
        workers = GROUP if quick else workers
        contenders = [Loop(model, workers).step, simulator(model, workers).step]
        loop, ours = milliseconds(contenders, workers, shape, 1 if quick else 7)
        rows.append((name, workers, f"{loop:.1f}", f"{ours:.1f}"))
        targets.append(Target(f"{name}, {workers} workers: speed-up", loop / ours, goal))
    print(table(["model", "workers", "loop, ms a step", "simulator"], rows))
    print(target_table(targets))

    sizes = []
    for workers in [100] if quick else [1250, 2500, 5000, 10_000]:
        with LocalWorkers(1, import_once=True) as fresh:
            ((taken, megabytes),) = fresh.run(growth, workers, timeout=600)
        per_worker = f"{1e3 * taken / workers:.1f}", f"{1e3 * megabytes / workers:.0f}"
        sizes.append((workers, f"{taken:.0f}", f"{megabytes:.0f}", *per_worker))
    print(table(["workers", "ms a step", "peak MB", "µs a worker", "kB a worker"], sizes))
