"""The stand-in's operators: CUDA's rules about devices, around the CPU's kernels.

A tensor on the stand-in is a plain ``torch.Tensor`` whose storage points at host memory. So each
operator can be handed CPU tensors over the same bytes, and views and writes in place just work.
"""

import functools

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from tests.accelerator import runtime
from tests.accelerator.runtime import KIND

aten = torch.ops.aten
#: These touch no values, so the CPU's kernel takes the stand-in's tensors as they are.
VIEWS = [
    aten._reshape_alias.default,
    aten.as_strided.default,
    aten.is_set_to.default,
    aten.set_.source_Storage,
    aten.set_.source_Storage_storage_offset,
    aten.set_.source_Tensor,
    aten.unfold.default,
    aten.view.default,
    aten.view_as_complex.default,
    aten.view_as_real.default,
]
#: On CUDA these stop the host until the stream has caught up.
BLOCKING = {"_linalg_eigh", "_local_scalar_dense", "_unique2", "equal", "masked_select", "nonzero"}
INDEXING = {"_index_put_impl_", "index", "index_put_"}
PRODUCTS = {"addmm", "bmm", "mm"}
#: Kernels stay registered only for as long as their library lives.
_libraries = []


def register():
    every, named = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    every.fallback(run_on_host, "PrivateUse1")
    every.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for view in VIEWS:
        named.impl(view, functools.partial(_cpu_kernel, view), "PrivateUse1")
    named.impl("_copy_from", _copy, "PrivateUse1")
    named.impl("resize_", _resize, "PrivateUse1")
    _libraries.extend([every, named])
    # copy.deepcopy clones storages, which would ask the back end for an allocator.
    clone = torch.UntypedStorage.clone
    torch.UntypedStorage.clone = lambda storage: (
        _storage_over(clone(storage.on_host)) if storage.device.type == KIND else clone(storage)
    )


def is_on_device(value):
    return isinstance(value, torch.Tensor) and value.device.type == KIND


def host_view(tensor):
    """A CPU tensor over the same bytes. One that is on the CPU already is returned as it is."""
    if not is_on_device(tensor):
        return tensor
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    view = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return view.set_(tensor.untyped_storage().on_host, *_layout(tensor))


def run_on_host(operator, *args, **kwargs):
    """The kernel of every operator that has no other."""
    name, parameters = operator._schema.name.partition("::")[2], operator._schema.arguments
    given = dict(zip((each.name for each in parameters), args, strict=False)) | kwargs
    _refuse_mixed_devices(name, parameters, given)
    if name in BLOCKING:
        runtime.wait_for_stream()

    #: By the id of its host view, each tensor that came in, with that view.
    originals = {}

    def to_host(value):
        if not is_on_device(value):
            return torch.device("cpu") if isinstance(value, torch.device) else value
        view = host_view(value)
        originals[id(view)] = value, view
        return view

    def to_device(result):
        return originals[id(result)][0] if id(result) in originals else _on_device(result)

    args, kwargs = tree_map(to_host, (_with_tensors_restored(name, parameters, args), kwargs))
    if name in PRODUCTS and torch.backends.cuda.matmul.fp32_precision == "tf32":
        args = tree_map_only(torch.Tensor, _as_tf32, args)
    results = operator(*args, **kwargs)
    for tensor, view in originals.values():
        # The kernel may have resized an ``out`` argument.
        if tensor.shape != view.shape or (view.numel() and tensor.data_ptr() != view.data_ptr()):
            _point_at(tensor, view)
    return tree_map_only(torch.Tensor, to_device, results)


def _refuse_mixed_devices(name, parameters, given):
    """CUDA takes from the CPU only single numbers that it reads, and indices."""
    if name in INDEXING and not is_on_device(given["self"]):
        raise RuntimeError(f"{name}: a CPU tensor cannot take indices from {KIND}")
    if given.get("generator") is not None:
        raise RuntimeError(f"{name}: a CPU generator cannot draw on {KIND}")
    for parameter in parameters:
        if name in INDEXING and parameter.name == "indices":
            continue
        written = parameter.alias_info is not None and parameter.alias_info.is_write
        for value in tree_leaves(given.get(parameter.name)):
            if isinstance(value, torch.Tensor) and value.is_cpu and (value.dim() or written):
                raise RuntimeError(
                    f"Expected all tensors to be on the same device, but {name} has "
                    f"{parameter.name} on the CPU"
                )


def _with_tensors_restored(name, parameters, args):
    """A Python kernel is given numbers that torch had wrapped as tensors, without the wrapping."""
    if torch._C._should_allow_numbers_as_tensors(name):
        return args
    return [
        torch.tensor(value, device="cpu")
        if str(parameter.type) == "Tensor" and isinstance(value, int | float)
        else value
        for parameter, value in zip(parameters, args, strict=False)
    ]


def _as_tf32(factor):
    """Rounded to the ten bits of mantissa that tensor cores read."""
    if factor.dtype != torch.float32:
        return factor
    return ((factor.view(torch.int32) + 2**12) & -(2**13)).view(torch.float32)


def _copy(source, target, non_blocking=False):
    if is_on_device(source) != is_on_device(target) and not non_blocking:
        runtime.wait_for_stream()
    host_view(target).detach().copy_(host_view(source))
    return target


def _resize(tensor, size, memory_format=None):
    if tensor.shape == tuple(size):
        return tensor
    return _point_at(tensor, host_view(tensor).resize_(size))


def _on_device(values):
    if values.dtype == torch.float64 and not runtime.state.has_float64:
        raise TypeError(f"{KIND} has no float64")  # MPS raises this type too.
    return _point_at(torch._C._acc.create_empty_tensor((0,), values.dtype), values)


def _point_at(tensor, values):
    """Make the stand-in's ``tensor`` a view of the CPU's ``values``."""
    storage = _storage_over(values.untyped_storage())
    return _cpu_kernel(aten.set_.source_Storage_storage_offset, tensor, storage, *_layout(values))


def _storage_over(on_host):
    if not on_host.nbytes():
        on_host = torch.UntypedStorage(8)  # An empty storage has no address.
    storage = torch._C._construct_storage_from_data_pointer(
        on_host.data_ptr(), torch.device(KIND, 0), on_host.nbytes()
    )
    storage.on_host = on_host  # This also keeps the bytes alive.
    return storage


def _layout(tensor):
    return tensor.storage_offset(), tensor.shape, tensor.stride()


def _cpu_kernel(operator, *args, **kwargs):
    return operator._op_dk(torch._C.DispatchKey.CPU, *args, **kwargs)
