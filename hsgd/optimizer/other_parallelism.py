"""Detecting uses of DDP and ZeRO beside hsgd that are useless, or that give a wrong model."""

from __future__ import annotations

import warnings
from typing import Any

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from hsgd.engine.observers import Observer
from hsgd.optimizer.live import instances_of
from hsgd.replica.several import is_zero, members_of, parameters_of


def check(optimizer: Optimizer, group: dist.ProcessGroup) -> None:
    """Warn if DDP already averages over all of ``group``, or if ZeRO lacks the DDP that it needs.

    The latter raises ``ValueError`` if ZeRO spans all workers. ``HSGD`` calls this at construction.
    """
    workers, synchronised = _ranks_of(group), [*map(_ranks_of, _ddp_groups(optimizer))]
    if any(workers <= averaged for averaged in synchronised):
        warnings.warn(
            "DistributedDataParallel (DDP) already averages this model's gradients over all "
            "workers at every step, so HSGD saves no traffic. Remove the DDP wrapper, or give "
            "it a process_group that holds one group's workers only.",
            stacklevel=5,
        )
    zero: Any
    for zero in filter(is_zero, members_of(optimizer)):
        ranks = _ranks_of(zero.process_group)
        if len(ranks) == 1 or any(ranks <= averaged for averaged in synchronised):
            continue
        message = (
            f"ZeroRedundancyOptimizer steps each parameter on one of its {len(ranks)} ranks, with "
            "that rank's gradient alone, and no DistributedDataParallel averages those gradients. "
            "Give both the process_group of one group of workers, or use the plain optimizer"
        )
        if workers <= ranks:
            raise ValueError(message)
        warnings.warn(f"{message}; unless you all-reduce them yourself", stacklevel=5)


def twins(optimizer: Optimizer, group: dist.ProcessGroup | None) -> list[dist.ProcessGroup]:
    """Find the DDP groups whose other ranks lie outside ``group``, and so have another ``HSGD``."""
    if group is None or group.size() == dist.get_world_size():
        return []
    found = {tuple(sorted(_ranks_of(each))): each for each in _ddp_groups(optimizer)}
    return [found[ranks] for ranks in sorted(found) if {*ranks} - _ranks_of(group)]


class LateTwins(Observer):
    """Refuses such a DDP if it was made after an ``HSGD`` that has chosen levels by itself."""

    def __init__(self, optimizer: Optimizer, group: dist.ProcessGroup) -> None:
        self._optimizer, self._group = optimizer, group

    def on_begin(self) -> None:
        if twins(self._optimizer, self._group):
            raise ValueError(
                'with "auto", wrap the model in DistributedDataParallel before you construct HSGD, '
                "so that the ranks of each DDP group choose the same levels"
            )


def _ddp_groups(optimizer: Optimizer) -> list[dist.ProcessGroup]:
    """Return the group of each live DDP wrapper that has some of the optimizer's parameters."""
    # Nothing leads from a parameter to the DDP that wraps it, and users often pass the bare
    # model or none, so we look among the live DDP objects.
    ours = set(parameters_of(optimizer))
    return [
        ddp.process_group
        for ddp in instances_of(DistributedDataParallel)
        if hasattr(ddp, "reducer") and not ours.isdisjoint(ddp.parameters())
    ]


def _ranks_of(group: dist.ProcessGroup) -> set[int]:
    return set(dist.get_process_group_ranks(group))
