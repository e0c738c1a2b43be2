"""From pixels to one token per position, by the form that is cheapest for the sizes at hand."""

from __future__ import annotations

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from hsgd.dchag.attention import (
    Partial,
    Weights,
    attend_plainly,
    attend_then_project,
    merge,
    patch_size,
    tokenize,
)
from hsgd.dchag.folded import attend_folded
from hsgd.dchag.head import to_patches

Form = Literal["auto", "plain", "folded", "chunked"]

_CHUNK_CHANNELS = 16
_FEW_ELEMENTS = 2**19
#: The cost of writing or reading one element, in a matrix product's multiply-adds.
_ELEMENT_COST = 12


def attend(images: Tensor, tokenizer: Tensor, weights: Weights, form: Form) -> Partial:
    if form == "auto":
        form = cheaper_form(images, tokenizer, len(weights.query))
    if form == "plain":
        return attend_plainly(tokenize(images, tokenizer), weights)
    if form == "folded":
        return attend_folded(images, tokenizer, weights.probe(), weights.value)
    return _attend_in_chunks(images, tokenizer, weights.probe(), weights.value)


def cheaper_form(images: Tensor, tokenizer: Tensor, heads: int) -> Form:
    """Folding pays dim² for each tokenizer row whatever the batch, and scales a patch per head."""
    channels, rows, dim = tokenizer.shape
    positions = images[:, 0].numel() // (rows - 1)
    if channels * positions * dim**2 <= 2 * _FEW_ELEMENTS:
        return "plain"  # so little arithmetic that the number of operations decides
    folded = rows * (4 * dim**2 + positions * (3 * dim + 4 * _ELEMENT_COST * heads))
    passes = 3 if _needs_chunks(images, tokenizer) else 2
    chunked = positions * dim * (passes * rows + 8 * heads + 6 * _ELEMENT_COST)
    projecting = positions * dim * (3 * dim + 4 * _ELEMENT_COST * heads)
    chunked += projecting // min(channels, _CHUNK_CHANNELS)
    return "folded" if folded <= chunked else "chunked"


def mix_linearly(images: Tensor, tokenizer: Tensor, shares: Tensor, form: Form) -> Tensor:
    """(positions, dim): the tokens' sum, weighted by channel, is one ordinary patch embedding."""
    if form == "plain":
        return (shares[:, None, None] * tokenize(images, tokenizer)).sum(0)
    size, dim = patch_size(tokenizer), tokenizer.shape[2]
    weight, bias = (shares[:, None, None] * tokenizer).split([size * size, 1], dim=1)
    pixels = to_patches(images, size).flatten(2).flatten(0, 1)
    return F.linear(pixels, weight.reshape(-1, dim).T, bias.sum((0, 1)))


def _needs_chunks(images: Tensor, tokenizer: Tensor) -> bool:
    """Few tokens, or tokens far smaller than their patches, are not worth making twice."""
    channels, rows, dim = tokenizer.shape
    tokens = images.numel() // (rows - 1) * dim
    return channels > _CHUNK_CHANNELS and tokens > _FEW_ELEMENTS and 2 * dim >= rows


def _attend_in_chunks(images: Tensor, tokenizer: Tensor, probe: Tensor, value: Tensor) -> Partial:
    """Make the tokens of a few channels at a time, and again for the backward pass."""

    def part(pixels: Tensor, rows: Tensor, probe: Tensor, value: Tensor) -> Partial:
        return attend_then_project(tokenize(pixels, rows), probe, value)

    if not _needs_chunks(images, tokenizer):
        return part(images, tokenizer, probe, value)
    chunks = zip(images.split(_CHUNK_CHANNELS, 1), tokenizer.split(_CHUNK_CHANNELS), strict=True)
    parts = [
        checkpoint(part, *chunk, probe, value, use_reentrant=False, preserve_rng_state=False)
        for chunk in chunks
    ]
    return merge(*(torch.stack(field) for field in zip(*parts, strict=True)))
