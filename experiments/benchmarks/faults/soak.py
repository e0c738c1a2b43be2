"""Whether memory, threads and descriptors stay flat over many steps and many optimizers."""

from __future__ import annotations

import functools
import gc
import os
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

import hsgd
from experiments.common.reporting import resident_megabytes


class Usage(NamedTuple):
    megabytes: float
    threads: int
    descriptors: int


def usage() -> Usage:
    gc.collect()
    counts = (len(os.listdir(f"/proc/self/{name}")) for name in ("task", "fd"))
    return Usage(resident_megabytes("VmRSS"), *counts)


def _build() -> tuple[nn.Module, hsgd.HSGD]:
    model = nn.Sequential(nn.Linear(64, 256), nn.BatchNorm1d(256), nn.Linear(256, 8))
    outer = hsgd.Level(
        40,
        compress="int4",
        overlap_steps=5,
        fragments=2,
        correct_drift=True,
        outer_optimizer=functools.partial(torch.optim.SGD, lr=0.7, momentum=0.5),
    )
    inner = torch.optim.SGD(model.parameters(), lr=0.01)
    return model, hsgd.HSGD(inner, [hsgd.Level(10, group_size=2), outer], model=model)


def _train(model: nn.Module, optimizer: hsgd.HSGD, steps: int, directory: Path) -> None:
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(8, 64)).square().mean().backward()
        optimizer.step()
    hsgd.save(directory, model, optimizer, background=True).wait()


def long_run(steps: int, directory: Path) -> list[Usage]:
    """After each tenth of the steps, and a save."""
    (model, optimizer), readings = _build(), []
    for _ in range(10):
        _train(model, optimizer, steps // 10, directory)
        readings.append(usage())
    optimizer.close()
    return readings


def many_optimizers(count: int, directory: Path) -> list[Usage]:
    """After each tenth of them. Each is closed with a round in flight."""
    readings = []
    for tenth in range(10):
        for at in range(count // 10):
            model, optimizer = _build()
            _train(model, optimizer, 21, directory / f"{tenth}-{at}")
            optimizer.close()
        readings.append(usage())
    return readings
