"""Spreading a model over ranks with torch's tensor parallelism and FSDP2, and collecting it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from hsgd.dchag.layout import local
from hsgd.dchag.vit import Block

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


def tensor_parallel(model: nn.Module, mesh: DeviceMesh) -> None:
    """Split each transformer block's heads and hidden units over the channel ranks, in place."""
    from torch.distributed.tensor import Replicate, parallel

    blocks = _blocks(model) if mesh.size() > 1 else []
    if uneven := [block.heads for block in blocks if block.heads % mesh.size()]:
        raise ValueError(f"{mesh.size()} ranks cannot share {uneven[0]} attention heads evenly")
    for block in blocks:
        plan: dict[str, Any] = {
            # One DTensor for query, key and value, so that their gradients share an all-reduce.
            "attention_norm": parallel.PrepareModuleOutput(
                output_layouts=Replicate(),
                desired_output_layouts=Replicate(),
                use_local_output=False,
            ),
            **{name: parallel.ColwiseParallel() for name in ("query", "key", "value", "up")},
            **{name: parallel.RowwiseParallel() for name in ("mix", "down")},
        }
        parallel.parallelize_module(block, mesh, plan)


def fully_sharded(model: nn.Module, mesh: DeviceMesh) -> None:
    """Apply FSDP2 over ``mesh``, in place. With channel ranks, both meshes need the same parent."""
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Shard

    def placement(parameter: nn.Parameter) -> Shard | None:
        # FSDP2's default axis is here the partitions, of which a rank may hold just one.
        last_divides = parameter.dim() > 2 and parameter.shape[-1] % mesh.size() == 0
        return Shard(parameter.dim() - 1) if last_divides else None

    for module in (*_blocks(model), model):
        fully_shard(module, mesh=mesh, shard_placement_fn=placement)


def parameter_groups(model: nn.Module) -> list[dict[str, Any]]:
    """For an optimizer, whose foreach and fused steps cannot mix meshes or kinds of tensor."""
    by_mesh: dict[object, list[nn.Parameter]] = {}
    for parameter in model.parameters():
        by_mesh.setdefault(getattr(parameter, "device_mesh", None), []).append(parameter)
    return [{"params": parameters} for parameters in by_mesh.values()]


def clip_grad_norm_(model: nn.Module, max_norm: float) -> Tensor:
    """As torch's, for a model with parameters on several meshes. Collective over them."""
    groups = [group["params"] for group in parameter_groups(model)]
    gradients = ([p.grad for p in group if p.grad is not None] for group in groups)
    norms = [_whole(nn.utils.get_total_norm(each)) for each in gradients if each]
    total = torch.stack(norms).norm() if norms else torch.tensor(0.0)
    scale = (max_norm / (total + 1e-6)).clamp(max=1)
    for parameter in model.parameters():
        if parameter.grad is not None:
            local(parameter.grad.detach()).mul_(scale)
    return total


def full_state_dict(model: nn.Module) -> dict[str, Tensor]:
    """Plain CPU tensors, the same as on one rank. Collective over the model's ranks."""
    return {name: _whole(each).to("cpu", copy=True) for name, each in model.state_dict().items()}


def load_full_state_dict(model: nn.Module, state: Mapping[str, Tensor]) -> None:
    """Take this rank's part of ``full_state_dict``'s result, from any number of ranks. Local."""
    from torch.distributed.tensor import DTensor, distribute_tensor

    own = model.state_dict()
    for name in sorted(own.keys() | state.keys()):
        shapes = [tuple(each[name].shape) if name in each else None for each in (state, own)]
        if shapes[0] != shapes[1]:
            raise ValueError(
                f"{name} has shape {shapes[0]} in the saved weights but {shapes[1]} in the model; "
                "the architecture, `partitions` included, must be the same. Nothing was loaded"
            )
    parts = {name: state[name] for name in own}
    for name, tensor in own.items():
        if isinstance(tensor, DTensor):
            mesh, placements = tensor.device_mesh, tensor.placements
            parts[name] = distribute_tensor(state[name], mesh, placements, src_data_rank=None)
    model.load_state_dict(parts)


def _blocks(model: nn.Module) -> list[Block]:
    return [module for module in model.modules() if isinstance(module, Block)]


def _whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
