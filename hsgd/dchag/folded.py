"""Tokenizer and attention in one step, with no token ever made.

The tokenizer is affine. So the logits are affine in a patch, the value projection folds into the
tokenizer, and a head's output is one matrix product over patches scaled by their attention. The
scaled patches are made a few channels at a time, and made again for the backward pass.

Letters: c channels, k patch² + 1, n positions, h heads, e dim / heads, d dim.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from hsgd.dchag.attention import Partial, as_autocast_would, at_least_float32, patch_size

#: Scaled patches at one time: what stays in a CPU's cache, and what keeps a GPU busy.
_CHUNK_ELEMENTS = {"cpu": 2**19}
_ACCELERATOR_CHUNK_ELEMENTS = 2**25


def attend_folded(images: Tensor, tokenizer: Tensor, probe: Tensor, value: Tensor) -> Partial:
    inputs = [as_autocast_would(tensor) for tensor in (images, tokenizer, probe, value)]
    with torch.autocast(images.device.type, enabled=False):
        values, log_sum = _Folded.apply(*inputs)
    if _batch_goes_last(images, patch_size(tokenizer)):
        values, log_sum = (
            each.unflatten(-1, (-1, len(images))).mT.flatten(-2) for each in (values, log_sum)
        )
    return Partial(values.permute(2, 0, 1), log_sum.T)


class _Folded(torch.autograd.Function):
    """Positions run along the last axis throughout, where elementwise work is fastest."""

    @staticmethod
    def forward(
        ctx: Any, images: Tensor, tokenizer: Tensor, probe: Tensor, value: Tensor
    ) -> tuple[Tensor, Tensor]:
        x = _patches_and_ones(images, patch_size(tokenizer))  # c k n
        logits = at_least_float32((tokenizer @ probe.T).transpose(1, 2) @ x)  # c h n
        log_sum = logits.logsumexp(0)
        shares = logits.sub_(log_sum).exp_().to(x.dtype)
        values = log_sum.new_zeros(*value.shape[:2], x.shape[2])  # h e n
        for chunk, scaled in _scaled_patches(x, shares):
            values += _fold(tokenizer[chunk], value) @ scaled.flatten(1, 2)
        values = values.to(x.dtype)
        ctx.save_for_backward(images, tokenizer, probe, value, values, log_sum)
        return values, log_sum

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_values: Tensor, d_log_sum: Tensor) -> tuple[Tensor | None, ...]:
        images, tokenizer, probe, value, values, log_sum = ctx.saved_tensors
        with torch.autocast(images.device.type, enabled=False):
            x = _patches_and_ones(images, patch_size(tokenizer))
            scorer = tokenizer @ probe.T  # c k h
            shares = (scorer.transpose(1, 2) @ x - log_sum).exp_().to(x.dtype)
            d_values, flat_value = d_values.contiguous(), value.flatten(0, 1)
            d_shares, d_tokenizer = torch.empty_like(shares), torch.empty_like(tokenizer)
            d_value = at_least_float32(torch.zeros_like(flat_value))
            d_x = torch.empty_like(x) if ctx.needs_input_grad[0] else None

            for chunk, scaled in _scaled_patches(x, shares):
                rows = tokenizer[chunk].flatten(0, 1)
                d_folded = (d_values @ scaled.flatten(1, 2).transpose(1, 2)).flatten(0, 1)
                torch.mm(d_folded.T, flat_value, out=d_tokenizer[chunk].flatten(0, 1))
                d_value += d_folded @ rows
                folded = _fold(tokenizer[chunk], value).transpose(1, 2)
                d_scaled = torch.bmm(folded, d_values, out=scaled.flatten(1, 2)).view_as(scaled)
                if d_x is not None:
                    d_x[chunk] = (d_scaled * shares[chunk].transpose(0, 1).unsqueeze(2)).sum(0)
                d_shares[chunk] = d_scaled.mul_(x[chunk]).sum(2).transpose(0, 1)

            mean_gain = (at_least_float32(d_values) * values).sum(1) - d_log_sum
            d_logits = d_shares.sub_(mean_gain).mul_(shares)
            d_scorer = (x @ d_logits.transpose(1, 2)).flatten(0, 1)
            d_tokenizer.flatten(0, 1).addmm_(d_scorer, probe)
            d_probe = d_scorer.T @ tokenizer.flatten(0, 1)
            if d_x is not None:
                d_x = _as_images(d_x.baddbmm_(scorer, d_logits), images, patch_size(tokenizer))
        return d_x, d_tokenizer, d_probe, d_value.view_as(value).to(value.dtype)


def _fold(tokenizer: Tensor, value: Tensor) -> Tensor:
    """h e (c k): from a patch straight to each head's value."""
    return (value.flatten(0, 1) @ tokenizer.flatten(0, 1).T).unflatten(0, value.shape[:2])


def _scaled_patches(x: Tensor, shares: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """h c k n for a few channels at a time, all in one buffer."""
    channels, heads, one_channel = len(x), shares.shape[1], x[0].numel()
    budget = _CHUNK_ELEMENTS.get(x.device.type, _ACCELERATOR_CHUNK_ELEMENTS)
    # Under 64 rows the matrix products are slow; over a quarter of the channels, little is saved.
    step = max(min(budget // max(heads * one_channel, 1), channels // 4), -(-64 // x.shape[1]))
    buffer = x.new_empty(heads * min(step, channels) * one_channel)
    for start in range(0, channels, step):
        chunk = slice(start, start + step)
        scaled = buffer[: heads * x[chunk].numel()].view(heads, *x[chunk].shape)
        yield chunk, torch.mul(shares[chunk].transpose(0, 1).unsqueeze(2), x[chunk], out=scaled)


def _patches_and_ones(images: Tensor, size: int) -> Tensor:
    """c k n, with a last row of ones to meet the tokenizer's bias."""
    grid = _grid(images, size)
    x = images.new_empty(len(grid), size * size + 1, grid.shape[3:].numel())
    x[:, -1] = 1
    x[:, :-1].view(grid.shape).copy_(grid)
    return x


def _as_images(x: Tensor, like: Tensor, size: int) -> Tensor:
    images = x.new_empty(like.shape)
    grid = _grid(images, size)
    grid.copy_(x[:, :-1].view(grid.shape))
    return images


def _grid(images: Tensor, size: int) -> Tensor:
    """A view: channels, a patch's two axes, and the three axes of its position."""
    grid = images.unflatten(3, (-1, size)).unflatten(2, (-1, size)).permute(1, 3, 5, 0, 2, 4)
    return grid.movedim(3, 5) if _batch_goes_last(images, size) else grid


def _batch_goes_last(images: Tensor, size: int) -> bool:
    """A strided copy is slow if its last axis is short, as a small window's row of patches is."""
    return len(images) > 2 * (images.shape[3] // size)
