"""The contenders of the headline benchmark, on real ranks."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.model_averaging.hierarchical_model_averager import (
    HierarchicalModelAverager,
)

from experiments.common.losses import with_hook
from experiments.common.trials import AVERAGER, DILOCO, STREAMING, SYNCHRONOUS, Trial
from hsgd import HSGD, Level


class Loop(NamedTuple):
    model: Callable[..., Any]
    step: Callable[[], object]
    optimizer: HSGD | None = None


@contextlib.contextmanager
def training_loop(
    trial: Trial,
    model: nn.Module,
    inner: Sequence[torch.optim.Optimizer],
    levels: list[Level] | None = None,
) -> Iterator[Loop]:
    """hsgd is on ``"auto"``, unless it is given ``levels``."""
    if trial.contender in SYNCHRONOUS:
        yield Loop(with_hook(trial, model), lambda: [each.step() for each in inner])
    elif trial.contender == AVERAGER:
        yield _with_averager(trial, model, *inner)
    elif trial.contender == DILOCO:
        with _diloco(trial, model, *inner):
            yield Loop(model, inner[0].step)
    else:
        chosen: Any = trial.levels() if trial.contender == STREAMING else levels or "auto"
        with contextlib.closing(HSGD(inner, chosen, model=model)) as optimizer:
            yield Loop(model, optimizer.step, optimizer)


def _with_averager(trial: Trial, model: nn.Module, inner: torch.optim.Optimizer) -> Loop:
    averager = HierarchicalModelAverager({trial.period: trial.workers})
    averager.step = 1  # so that its rounds follow the same steps as ours

    def step() -> None:
        inner.step()
        averager.average_parameters(model.parameters())

    return Loop(model, step)


@contextlib.contextmanager
def _diloco(trial: Trial, model: nn.Module, inner: torch.optim.Optimizer) -> Iterator[None]:
    """Each worker is a replica group, which sends the least. Its servers bind every interface, so
    this runs only inside the test bed's namespaces. Its quantisation needs a GPU.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from torchft import Manager, ProcessGroupGloo
        from torchft._torchft import LighthouseServer
        from torchft.local_sgd import DiLoCo

    rank, limit = dist.get_rank(), timedelta(seconds=120)
    address = f"192.0.2.{1 + rank * 2 // trial.workers}"
    with contextlib.ExitStack() as stack:
        lighthouse: list[str | None] = [None]
        if rank == 0:
            server = LighthouseServer(bind=f"{address}:0", min_replicas=trial.workers)
            stack.callback(server.shutdown)
            lighthouse = [f"http://{address}:{server.address().rpartition(':')[2]}"]
        dist.broadcast_object_list(lighthouse)
        store = dist.TCPStore(address, 0, is_master=True, wait_for_workers=False)
        manager = Manager(
            ProcessGroupGloo(limit),
            load_state_dict=None,
            state_dict=None,
            min_replica_size=trial.workers,
            use_async_quorum=False,
            timeout=limit,
            rank=0,
            world_size=1,
            store_addr=address,
            store_port=store.port,
            lighthouse_addr=lighthouse[0],
            replica_id=f"worker{rank}",
            hostname=address,
            heartbeat_interval=timedelta(seconds=1),
            init_sync=False,  # all start from the same seed
        )
        stack.callback(manager.shutdown)
        manager.start_quorum()  # connects, before the clock starts
        outer = trial.outer_optimizer(each for each in model.parameters() if each.requires_grad)
        with DiLoCo(manager, [model], inner, outer, trial.period, use_bucketization=True):
            yield
        if manager.errored():
            raise RuntimeError(f"torchft failed: {manager.errored()}")
        dist.barrier()  # before the lighthouse goes
