"""Stores of two sites of unequal weight, whose buffers and last models took the plain mean.

To write them again, run this file with a checkout of release f4563e5 on ``PYTHONPATH``.
"""

import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from torch import nn

import hsgd

ARCHIVE = Path(__file__).parent / "f4563e5" / "sites-median.zip"


def values_of(state):
    return torch.cat([state[name].double().flatten() for name in sorted(state)]).numpy()


def site(store, at, finishes):
    model = nn.BatchNorm1d(3).double()
    sites = hsgd.Sites(str(store), "ab"[at], quorum=2, snapshot_after=99)
    levels = [hsgd.Level(2, aggregate="median", adaptive_rate=True)]
    inner = torch.optim.SGD(model.parameters(), lr=0.1)
    optimizer = hsgd.HSGD(inner, levels, model=model, weight=1 + 2 * at, sites=sites)
    for step in range(5 if finishes else 4):
        inputs = torch.from_numpy(np.random.default_rng([at, step]).normal(at, size=(8, 3)))
        optimizer.zero_grad()
        (model(inputs) - inputs).square().mean().backward()
        optimizer.step()
    if finishes:
        optimizer.finish()
    optimizer.close()
    return values_of(model.state_dict())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(2) as pool:
        for state in ("mid_run", "finished"):
            store = Path(folder, state)
            ends = [pool.submit(site, store, at, state == "finished") for at in range(2)]
            np.save(store.with_suffix(".npy"), ends[0].result())
        shutil.make_archive(str(ARCHIVE.with_suffix("")), "zip", folder)
