"""The collectives between channel ranks, all of which compute the same from what they return."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def gather(own: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    """All ranks' rows. They get the same gradient, so each keeps its slice and sends nothing."""
    return own if group is None else _Gather.apply(own, group)


def sum_over_ranks(part: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    return part if group is None else _Sum.apply(part, group)


def shared(value: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    """A value that is equal on all ranks and that each puts to its own use: gradients add up."""
    return value if group is None else _Shared.apply(value, group)


def _summed(tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.rows = slice(group.rank() * len(own), (group.rank() + 1) * len(own))
        gathered = own.new_empty(group.size(), *own.shape)
        dist.all_gather(list(gathered), own.contiguous(), group=group)
        return gathered.flatten(0, 1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient[ctx.rows], None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, group: dist.ProcessGroup) -> Tensor:
        return _summed(part, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class _Shared(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        return value.view_as(value)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _summed(gradient, ctx.group), None
