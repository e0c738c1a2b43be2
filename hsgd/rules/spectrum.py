"""Flattening a matrix's spectrum."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import Tensor

#: Singular values below this share of the largest are not lifted all the way: a matrix of low rank
#: would otherwise be filled up with its rounding errors.
FLOOR = 0.003


def flatten_(tensor: Tensor, keep_norm: bool = False) -> None:
    """UΣVᵀ becomes mean(Σ)·UVᵀ or, to ``keep_norm``, the multiple of UVᵀ that is as long.

    A convolution's weight has a row for each output channel. The Gram matrix's eigenvectors cost a
    third of Newton and Schulz's iteration, and are exact.
    """
    matrix = tensor.flatten(1)
    wide = matrix.T if len(matrix) > matrix.shape[1] else matrix
    tiny = torch.finfo(wide.dtype).tiny
    scale = wide.abs().amax().clamp(min=tiny)
    unit = (wide / scale).nan_to_num_(0.0)  # an eager guess comes before the look for NaN
    with torch.autocast(tensor.device.type, enabled=False):
        flat = _lifted_precisely(unit)
    # The multiple that is nearest to the matrix is mean(Σ), over the values above the floor.
    factor = (unit if keep_norm else flat).mul(unit).sum() / flat.square().sum().clamp(min=tiny)
    flat *= scale * (factor.sqrt() if keep_norm else factor)
    tensor.copy_((flat if wide is matrix else flat.T).reshape(tensor.shape))


def _lifted_precisely(unit: Tensor) -> Tensor:
    """``_lifted`` in the first of these that works: its own dtype, float64, float64 on the host."""
    # The setting that allows TF32 is shared with the training thread, so it must not be changed
    # here. Products in float64 are not subject to it.
    dtypes = [] if _may_round_products(unit.device) else [unit.dtype]
    for dtype in dict.fromkeys([*dtypes, torch.float64]):
        # A solver may fail to converge, and a device may lack the solver, the dtype or the room.
        with contextlib.suppress(RuntimeError, TypeError):
            return _lifted(unit.to(dtype)).to(unit.dtype)
    return _lifted(unit.cpu().double()).to(unit.dtype).to(unit.device)


def _lifted(unit: Tensor) -> Tensor:
    """UVᵀ of a wide matrix UΣVᵀ, apart from the singular values near or below the floor."""
    squares, vectors = torch.linalg.eigh(unit @ unit.T)
    if not (squares.isfinite().all() & vectors.isfinite().all()):
        raise RuntimeError("the flat spectrum's eigendecomposition is not finite")
    floored = squares.clamp(min=0) + FLOOR**2 * squares[-1]
    lifts = floored.clamp(min=torch.finfo(unit.dtype).tiny).rsqrt()
    return (vectors * lifts) @ vectors.T @ unit


def _may_round_products(device: torch.device) -> bool:
    """Whether the user lets float32 matrices be multiplied in TF32 or bfloat16 there."""
    cpu, cuda = torch.backends.mkldnn, torch.backends.cuda
    heeded: list[Any] = [cpu] if device.type == "cpu" else [cpu, cuda]  # Intel's GPUs use mkldnn.
    return any(backend.matmul.fp32_precision not in ("none", "ieee") for backend in heeded)
