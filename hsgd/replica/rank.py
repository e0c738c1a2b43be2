"""The tensors that make up one rank's model."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from hsgd.replica.base import Replicas, Shard
from hsgd.replica.buffers import BufferRule, BufferRules
from hsgd.replica.learners import Learner
from hsgd.replica.payload import Payload
from hsgd.replica.several import parameters_of
from hsgd.replica.tensors import as_real, is_dtensor, local_view, placed_like


class RankReplica(Replicas):
    """The ``Replicas`` of a real process, which has one worker's model or a shard of it.

    Its tensors are looked up for each round, since users rebind buffers and add parameter groups.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        model: nn.Module | None,
        buffers: Mapping[str, BufferRule] | None = None,
        owner_of_buffers: nn.Module | None = None,
    ) -> None:
        """The ``owner_of_buffers`` stands in for a ``model`` that the user has not given."""
        self.optimizer = optimizer
        super().__init__(model, BufferRules(owner_of_buffers if model is None else model, buffers))

    def listed(self) -> list[Tensor]:
        return Learner(self.optimizer).listed()

    def learners(self) -> list[Learner]:
        return [Learner(self.optimizer)]

    def stacked(self, values: Tensor) -> Tensor:
        return values.unsqueeze(0)

    def holder_of(self, tensor: Tensor) -> Tensor:
        return tensor

    def everything(self, passing: bool = True) -> dict[str, Tensor]:
        """Return by name all tensors that should be the same on all workers.

        Those are the model's and the optimizer's parameters, and the buffers that are not "local".
        Unless ``passing``, buffers that are not part of the state dict are left out too.
        """
        self.reshard()
        named: list[tuple[str, Tensor]] = []
        if self.model is not None:
            named += self.model.named_parameters()
        left_out = ("local",) if passing else ("local", "passing")
        named += [(name, tensor) for name, tensor, rule in self.buffers if rule not in left_out]
        own = {id(p): (f"parameter {at}", p) for at, p in enumerate(parameters_of(self.optimizer))}
        return dict((own | {id(tensor): (name, tensor) for name, tensor in named}).values())

    def payload(self) -> Payload:
        self.reshard()
        return super().payload()

    def weights(self) -> list[Shard]:
        return [_shard(local_view(p), p) for p in self.listed()]

    def gradients(self) -> list[Shard]:
        return [_shard(_local_gradient(p), p) for p in self.listed()]

    def shard_groups(self) -> list[dist.ProcessGroup]:
        tensors: list[Any] = [*self.everything().values()]
        meshes = dict.fromkeys(tensor.device_mesh for tensor in tensors if is_dtensor(tensor))
        groups = (group for mesh in meshes for group in mesh.get_all_groups() if group.size() > 1)
        distinct = {tuple(dist.get_process_group_ranks(group)): group for group in groups}
        return list(distinct.values())

    def splits_of(self, tensors: Sequence[Tensor]) -> list[list[int | None]]:
        groups = [dist.get_process_group_ranks(group) for group in self.shard_groups()]

        def splits(tensor: Any) -> list[int | None]:
            dims = {
                tuple(dist.get_process_group_ranks(tensor.device_mesh.get_group(at))): split.dim
                for at, split in enumerate(tensor.placements if is_dtensor(tensor) else ())
                if hasattr(split, "dim")
            }
            return [dims.get(tuple(ranks)) for ranks in groups]

        return [splits(tensor) for tensor in tensors]

    @property
    def device(self) -> torch.device:
        return parameters_of(self.optimizer)[0].device

    def reshard(self) -> None:
        """Make FSDP2 drop the gathered weights that it keeps after a forward pass.

        Otherwise it would go on using them, and not see what a round writes to the shards.
        """
        fsdp = sys.modules.get("torch.distributed.fsdp")
        if fsdp is not None and self.model is not None:
            for module in self.model.modules():
                if isinstance(module, fsdp.FSDPModule):
                    module.reshard()


def _shard(values: Tensor, parameter: Any) -> Shard:
    placements = parameter.placements if is_dtensor(parameter) else ()
    split = (dim for dim, placement in enumerate(placements) if not placement.is_replicate())
    groups = tuple(parameter.device_mesh.get_group(dim) for dim in split)
    return Shard(as_real(values.resolve_conj()).unsqueeze(0), groups)


def _local_gradient(parameter: Any) -> Tensor:
    gradient = parameter.grad
    if gradient is None:
        local = local_view(parameter)
        return local.new_zeros(()).expand(local.shape)
    return local_view(placed_like(parameter, gradient))
