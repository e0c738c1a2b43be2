"""What a codec does to values, and the flat spectrum, for many runs at once. No bytes are made."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from scipy.linalg import hadamard
from torch import Tensor, nn

#: Lloyd and Max's positive levels for a standard normal value, by the number of bits.
_LEVELS = {1: (0.798,), 2: (0.453, 1.510), 3: (0.245, 0.756, 1.344, 2.152)}


def _blocks(values: Tensor, size: int) -> Tensor:
    return nn.functional.pad(values, (0, -values.shape[-1] % size)).unflatten(-1, (-1, size))


@functools.cache
def _constants(bits: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    levels = torch.tensor(_LEVELS[bits], device=device)
    rotation = torch.tensor(hadamard(256) / 16, dtype=torch.float32, device=device)
    return rotation, levels, (levels[1:] + levels[:-1]) / 2


def rotated(bits: int, values: Tensor) -> Tensor:
    """EDEN's unbiased code (Vargaftik et al., 2022). Each site draws its own signs."""
    blocks, (rotation, levels, edges) = _blocks(values, 256), _constants(bits, values.device)
    signs = torch.randn_like(blocks[:1]).sign()
    mixed = (blocks * signs) @ rotation
    power = mixed.square().mean(-1, keepdim=True).clamp(min=1e-36)
    digits = levels[torch.bucketize(mixed.abs() * power.rsqrt(), edges)].copysign(mixed)
    scale = power / (digits * mixed).mean(-1, keepdim=True).clamp(min=1e-18)
    return ((digits * scale) @ rotation * signs).flatten(-2)[..., : values.shape[-1]]


def signs(values: Tensor) -> Tensor:
    blocks = _blocks(values, 64)
    return (blocks.sign() * blocks.abs().mean(-1, keepdim=True)).flatten(-2)[
        ..., : values.shape[-1]
    ]


def int4(values: Tensor) -> Tensor:
    blocks = _blocks(values, 64)
    step = (blocks.abs().amax(-1, keepdim=True) / 7).clamp(min=1e-30)
    return ((blocks / step).round() * step).flatten(-2)[..., : values.shape[-1]]


def largest(values: Tensor, count: int) -> Tensor:
    """SparseLoCo's code: the ``count`` largest of each 4,096 values, at four levels."""
    blocks = _blocks(values, 4096)
    sizes, places = blocks.abs().topk(count, sorted=False)
    is_high = (sizes > sizes.mean(-1, keepdim=True)).float()
    low, high = (
        (sizes * kind).sum(-1, keepdim=True) / kind.sum(-1, keepdim=True).clamp(min=1)
        for kind in (1 - is_high, is_high)
    )
    sent = low.lerp(high, is_high) * blocks.gather(-1, places).sign()
    return torch.zeros_like(blocks).scatter(-1, places, sent).flatten(-2)[..., : values.shape[-1]]


#: A name that ends in "+" has error feedback.
CODES: dict[str, Callable[[Tensor], Tensor]] = {
    "exact": Tensor.clone,
    "sign": signs,
    "int4": int4,
    **{f"rotated {bits}": functools.partial(rotated, bits) for bits in _LEVELS},
}


def orthogonalised(matrices: Tensor, steep: int, gentle: int = 0) -> Tensor:
    """Nearly UVᵀ of each UΣVᵀ, by Newton and Schulz's iteration, which needs only products.

    The ``steep`` iterations are Muon's, and the ``gentle`` ones converge.
    """
    is_tall = matrices.shape[-2] > matrices.shape[-1]
    wide = (matrices.mT if is_tall else matrices).flatten(0, -3)
    wide = wide / wide.norm(dim=(1, 2), keepdim=True).clamp(min=1e-20)
    for a, b, c in [(3.4445, -4.775, 2.0315)] * steep + [(1.875, -1.25, 0.375)] * gentle:
        gram = wide @ wide.mT
        wide = torch.baddbmm(wide, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), wide, beta=a)
    return (wide.mT if is_tall else wide).reshape(matrices.shape)


def flattened(matrices: Tensor, keep_norm: Tensor) -> Tensor:
    """As hsgd's. ``keep_norm`` may lie anywhere from 0 to 1."""
    flat = orthogonalised(matrices, steep=4, gentle=2)
    flat = nn.functional.normalize(flat.flatten(-2), dim=-1).reshape_as(flat)
    fit, norm = (flat * matrices).sum((-2, -1), True), matrices.norm(dim=(-2, -1), keepdim=True)
    return flat * fit.lerp(norm, keep_norm.unsqueeze(-1))


def whitened(means: Tensor, parts: Tensor) -> Tensor:
    """Shampoo's step (Gupta et al., 2018), with the parts as its gradients, at the means' norm."""

    def factor(halves: Tensor) -> Tensor:
        values, vectors = torch.linalg.eigh((halves @ halves.mT).sum(1, keepdim=True).double())
        shares = values.clamp(min=0) / values[..., -1:].clamp(min=1e-60) + 1e-5
        return ((vectors * shares.pow(-0.25).unsqueeze(-2)) @ vectors.mT).float()

    white = factor(parts) @ means @ factor(parts.mT)
    white /= white.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-12)
    return white * means.norm(dim=(-2, -1), keepdim=True)
