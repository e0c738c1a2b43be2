"""What a key adds to a round. Two sites each belong to three runs, whose rounds take turns.

One run has a key. The other two have none, so that their difference shows the noise.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import secrets
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from multiprocessing.synchronize import Barrier
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

import hsgd
from experiments.benchmarks.churn import timing
from experiments.benchmarks.churn.jobs import Log
from experiments.common import s3_server
from experiments.common.fleet import fleet_in
from experiments.common.intervals import plus_minus
from experiments.common.testbed import move_in
from hsgd.comm.store.naming import folder
from hsgd.launch import forking_context

FOLDER, LOOPBACK, LINK = "a folder", "S3 on loopback", f"S3 at {timing.MEGABITS} Mbit/s"
_RUNS, _NAMES, _WARM_UP = ("plain", "keyed", "plain again"), "ab", 2


@dataclass(frozen=True)
class Place:
    """Where the runs' stores are, and the sites' network namespaces if they have any."""

    url: str
    options: dict[str, Any] = field(default_factory=dict)
    namespaces: tuple[str, ...] = ()


@contextlib.contextmanager
def opened(where: str) -> Iterator[Place]:
    if where == FOLDER:
        with tempfile.TemporaryDirectory() as name:
            yield Place(name)
    elif where == LOOPBACK:
        with contextlib.closing(s3_server.S3Server()) as server:
            s3_server.wait_until_up(server.options)
            yield Place(server.url("key"), server.options)
    else:
        with timing.on_the_test_bed(0, 0, 0, 0) as setting:
            yield Place("s3://hsgd/key", setting.store_options, setting.namespaces)


def measure(where: str, values: int, compress: str | None, rounds: int) -> list[str]:
    """Return a plain round's milliseconds, and by what percent the other two runs' are longer."""
    with (
        opened(where) as place,
        tempfile.TemporaryDirectory() as logs,
        fleet_in(Path(logs)) as fleet,
    ):
        # Each round starts on both sites at once, so that none inherits a lag from the one before.
        together, key = forking_context().Barrier(len(_NAMES), timeout=300), secrets.token_hex(32)
        for name in _NAMES:
            fleet.start(
                name, functools.partial(_site, place, values, compress, rounds, together, key)
            )
        fleet.wait(lambda: len(fleet.events("done")) == len(_NAMES), 3000)
        by_site = np.array([event["seconds"] for event in fleet.events("done")])
    plain, *others = by_site.max(0)[:, _WARM_UP:]
    longer = (plus_minus(100 * (other - plain) / plain.mean()) for other in others)
    return [f"{1e3 * plain.mean():.0f}", *longer]


def _site(
    place: Place,
    values: int,
    compress: Any,
    rounds: int,
    together: Barrier,
    key: str,
    name: str,
    log: Log,
) -> None:
    if place.namespaces:
        move_in(place.namespaces, _NAMES.index(name))
    torch.set_num_threads(1)

    def join(run: int) -> Any:
        model = nn.ParameterList(torch.randn(values // 8) for _ in range(8))
        sites = hsgd.Sites(
            f"{place.url}/{run}",
            name,
            quorum=2,
            snapshot_after=1e9,  # A snapshot would be written during another run's round.
            store_options=place.options,
            key=key if _RUNS[run] == "keyed" else None,
        )
        level = hsgd.Level(1, compress=compress)
        return hsgd.HSGD(torch.optim.SGD(model.parameters()), [level], model=model, sites=sites)

    optimizers, seconds = [*map(join, range(len(_RUNS)))], [list[float]() for _ in _RUNS]
    orders = itertools.cycle(itertools.permutations(range(len(_RUNS))))
    for round_, order in zip(range(_WARM_UP + rounds), orders, strict=False):
        for run in order:
            for parameter in optimizers[run].param_groups[0]["params"]:
                parameter.data.mul_(0.99)
            together.wait()
            began = time.perf_counter()
            optimizers[run].step()
            seconds[run].append(time.perf_counter() - began)
        together.wait()
        for optimizer in optimizers if name == _NAMES[0] else ():
            store = optimizer.run.context.elastic.site.store
            store.delete(list(store.keys(folder("data", round_))))
    log("done", seconds=seconds)
