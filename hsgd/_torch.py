"""Every private name of torch's that hsgd leans on. Each has a test in tests/test_torch.py."""

from __future__ import annotations

import contextlib
import functools
import operator
import sys
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn, optim
from torch.nn.utils import parametrize, prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _get_current_dispatch_mode
from torch.utils._pytree import tree_flatten as tree_flatten
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map as tree_map
from torch.utils._pytree import tree_map_only as tree_map_only
from torch.utils._pytree import tree_unflatten as tree_unflatten

current_dispatch_mode = _get_current_dispatch_mode
is_profiling = torch.autograd._profiler_enabled
Convolution = nn.modules.conv._ConvNd
#: An optimizer that has this attribute set is always stepped by a GradScaler, and unscales itself.
UNSCALES_ITSELF = "_step_supports_amp_scaling"
#: Every optimizer imports this at its first use, which takes seconds.
SLOW_IMPORT = "torch._dynamo"


def copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(list(targets), list(sources))


@contextlib.contextmanager
def unprofiled() -> Iterator[None]:
    """For work that may outlive the profiler, whose record of it would then be a crash."""
    torch.autograd._enable_record_function(False)
    try:
        yield
    finally:
        torch.autograd._enable_record_function(True)


def around_starting_workers(
    wrap: Callable[[Any], contextlib.AbstractContextManager[None]],
) -> None:
    """From now on, let every DataLoader start its worker processes inside ``wrap(loader)``."""
    kind: Any = torch.utils.data.dataloader._MultiProcessingDataLoaderIter
    start = kind.__init__

    @functools.wraps(start)
    def wrapped(iterator: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
        with wrap(loader):
            start(iterator, loader, *args, **kwargs)

    kind.__init__ = wrapped


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def local_tensor(tensor: Tensor) -> Tensor:
    """A DTensor's own shard, or the one tensor that a wrapper holds, at no cost."""
    if type(tensor) is nn.Parameter or type(tensor) is Tensor:
        return tensor
    if hasattr(tensor, "_local_tensor"):
        return local_tensor(tensor._local_tensor)
    alike = [e for e in inner_tensors(tensor) if (e.shape, e.dtype) == (tensor.shape, tensor.dtype)]
    return alike[0] if len(alike) == 1 else tensor


def corner_of(dtensor: Any) -> tuple[int, ...]:
    """Where its shard begins in the whole."""
    (chunk,) = dtensor.__create_chunk_list__()
    return tuple(chunk.offsets)


def inner_tensors(tensor: Any) -> list[Tensor]:
    """What a subclass, such as a quantised tensor, is made of."""
    names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else ()
    return [each for name in names if isinstance(each := getattr(tensor, name), Tensor)]


def version_of(tensor: Tensor) -> int:
    """Rises with each write in place."""
    return 0 if tensor.is_inference() else tensor._version


def buffers_of(model: nn.Module) -> Iterator[tuple[str, nn.Module, str, bool]]:
    """Each one's name in the plain model, its module, its name there, and whether it is saved."""
    for prefix, module in model.named_modules():
        for own, buffer in module._buffers.items():
            if buffer is not None:
                name = f"{prefix}.{own}".lstrip(".").replace("_orig_mod.", "")
                yield name, module, own, own not in module._non_persistent_buffers_set


def vectors_without_a_mean(module: nn.Module) -> Collection[str]:
    """The buffers of torch's own modules of which a mean makes no sense."""
    kinds = {each.__name__ for each in type(module).__mro__ if each.__module__.startswith("torch")}
    if kinds & {"_SpectralNorm", "_Orthogonal", "FakeSparsity", "ObserverBase", "FakeQuantizeBase"}:
        return list(module._buffers)
    hooks: Any = module._forward_pre_hooks.values()
    masks = [f"{e._tensor_name}_mask" for e in hooks if isinstance(e, prune.BasePruningMethod)]
    return masks + [f"{e.name}_{end}" for e in hooks if isinstance(e, SpectralNorm) for end in "uv"]


def spectral_norms(model: nn.Module) -> dict[tuple[str, ...], tuple[Tensor, Tensor, Tensor, int]]:
    """By their names, each one's weight and its two vectors; and the dimension of its outputs."""
    found: dict[tuple[str, ...], Any] = {}
    for prefix, module in model.named_modules():
        hooks = (each for each in module._forward_pre_hooks.values())
        norms = [
            ([f"{each.name}_{end}" for end in ("orig", "u", "v")], each.dim)
            for each in hooks
            if isinstance(each, SpectralNorm)
        ]
        first: Any = module[0] if isinstance(module, parametrize.ParametrizationList) else None
        if hasattr(first, "_u") and hasattr(module, "original"):
            norms.append((["original", "0._u", "0._v"], first.dim))
        for names, dim in norms:
            tensors = operator.attrgetter(*names)(module)
            found[tuple(f"{prefix}.{each}".lstrip(".") for each in names)] = (*tensors, dim)
    return found


def is_compiled_wrapper(model: nn.Module) -> bool:
    return "_orig_mod" in model._modules


def hooks_of(optimizer: optim.Optimizer, call: str, when: str) -> dict[int, Any]:
    """The ``"pre"`` or ``"post"`` hooks of a method, in the table that registering adds to."""
    name, own = f"_optimizer_{call}_{when}_hooks", vars(optimizer)
    return own[name] if name in own else own.setdefault(name, OrderedDict())


def one_norms(tensors: list[Tensor]) -> list[Tensor]:
    """Each tensor's sum of magnitudes, in float32 or wider. One call launches few kernels."""
    wide = any(tensor.dtype == torch.float64 for tensor in tensors)
    return [*torch._foreach_norm(tensors, 1, torch.float64 if wide else torch.float32)]


def take_initial_step(scheduler: optim.lr_scheduler.LRScheduler) -> None:
    """Step a scheduler as its constructor does, which sets the first rate and scales nothing."""
    scheduler._initial_step()


def note_stepped(optimizer: optim.Optimizer) -> None:
    """For one that is stepped by proxy, whose scheduler would warn that no step was taken."""
    vars(optimizer)["_opt_called"] = True


def consolidated(optimizer: optim.Optimizer) -> list[Any]:
    """All ranks' state, if it is a ZeroRedundancyOptimizer that has gathered that here."""
    return vars(optimizer).get("_all_state_dicts", [])


def cpu_attention_twins() -> dict[Any, Any]:
    """For each of the CPU's attention kernels, the GPU's that does the same work."""
    name, aten = "_scaled_dot_product_flash_attention", torch.ops.aten
    ends = "", "_backward"
    return {getattr(aten, f"{name}_for_cpu{end}"): getattr(aten, name + end) for end in ends}


def packet_of(overload: Any) -> Any:
    """``aten.mm`` for ``aten.mm.default``; ``None`` for what is no such operator."""
    return getattr(overload, "_overloadpacket", None)


def backends_of(group: dist.ProcessGroup) -> dict[str, str]:
    """By type of device. ``get_backend`` says "undefined" where the user named none."""
    return dict(each.split(":") for each in dist.get_backend_config(group).split(","))


def new_backend(name: str, store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
    """A c10d back end among its members alone. ``new_group`` needs every rank of the world."""
    if plugin := dist.Backend._plugins.get(name.upper()):
        if not plugin.extended_api:
            return plugin.creator_fn(store, rank, size, timeout)
        setting = torch._C._distributed_c10d._DistributedBackendOptions()
        setting.store, setting.group_rank, setting.group_size = store, rank, size
        setting.timeout = timeout
        return plugin.creator_fn(setting, None)
    kind = getattr(dist, "ProcessGroupGloo" if name == "gloo" else f"ProcessGroup{name.upper()}")
    if name == "gloo":
        return kind(store, rank, size, timeout)
    # NCCL's non-blocking mode has hung at random. While the options say nothing about it,
    # torch leaves it off unless TORCH_NCCL_USE_COMM_NONBLOCKING is 1.
    options = kind.Options()
    options._timeout = timeout
    return kind(store, rank, size, options)


def fsdp_groups(model: torch.nn.Module | None) -> list[Any]:
    """List the process groups over which FSDP2 spreads a batch, outermost first."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    for module in model.modules() if fsdp is not None and model is not None else ():
        if fsdp and isinstance(module, fsdp.FSDPModule):
            state = module._get_fsdp_state()
            # Older releases of torch have one group of parameters in a module, or None.
            found = (
                state._fsdp_param_groups
                if hasattr(state, "_fsdp_param_groups")
                else [state._fsdp_param_group]
            )
            for each in filter(None, found):
                return [group for group in each.mesh_info.mesh.get_all_groups() if group.size() > 1]
    return []


def writes_to(tensor: Tensor) -> int:
    """Count the writes to a tensor that autograd has seen."""
    return tensor._version
