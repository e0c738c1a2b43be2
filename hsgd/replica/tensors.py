"""Plain real views of the tensors that users hold, which may be DTensors, complex or sparse."""

from __future__ import annotations

import sys
import zlib
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hsgd._torch import inner_tensors, local_tensor

_USUAL = torch.float32, torch.bfloat16, torch.float16, torch.float64


def is_dtensor(tensor: Tensor) -> bool:
    """Return whether it is a DTensor, without importing that class."""
    # Importing DTensor takes a second; whoever holds one has imported it already.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local_view(tensor: Tensor) -> Tensor:
    """Return this rank's values of a tensor, sharing their storage and outside autograd."""
    return local_tensor(tensor).detach()


def is_quantised(tensor: Tensor) -> bool:
    """Return whether it is float8, or a subclass that holds its values in some other form."""
    local = local_tensor(tensor)
    return (local.is_floating_point() and local.itemsize == 1) or bool(inner_tensors(local))


def has_mean(tensor: Tensor) -> bool:
    """Return whether it can be averaged: it is floating-point or complex, and not quantised."""
    if type(tensor) is torch.nn.Parameter and tensor.dtype in _USUAL:
        return True
    return (tensor.is_floating_point() or tensor.is_complex()) and not is_quantised(tensor)


def plain_parts(tensor: Tensor) -> list[Tensor]:
    """Return views of all that holds this rank's values, in dtypes that every operator knows."""
    local = local_tensor(tensor)
    if inner := inner_tensors(local):
        return [part for held in inner for part in plain_parts(held)]
    odd = local.itemsize == 1 and local.dtype != torch.bool
    return [local.detach().view(torch.uint8) if odd else local.detach()]


def checksum_of(tensor: Tensor, total: int = 0) -> int:
    """Return a CRC of this rank's values, continuing from ``total``.

    The values pass through host memory a little at a time.
    """
    for part in (view for view in plain_parts(tensor) if view.numel()):
        dense = as_real(part.to_dense().resolve_conj()).reshape(-1).contiguous()
        for piece in dense.view(torch.uint8).split(2**22):
            # Not by .numpy(), which would forbid resizing the tensor ever after.
            total = zlib.crc32(np.from_dlpack(piece.cpu()).data, total)
    return total


def as_real(tensor: Tensor) -> Tensor:
    """View a complex tensor as pairs of real numbers, and return any other as it is."""
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def placed_like(parameter: Any, gradient: Any) -> Tensor:
    """Return the gradient as a dense tensor that is sharded as its parameter is.

    For a DTensor this may be a collective over its mesh.
    """
    if is_dtensor(gradient):  # it may still be a partial sum over the mesh
        return gradient.redistribute(placements=parameter.placements)
    return gradient.to_dense().resolve_conj()
