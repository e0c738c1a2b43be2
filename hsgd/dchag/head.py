"""The wide output layer, split by channel as the tokenizer is, and the error of its predictions."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hsgd.dchag import collectives
from hsgd.dchag.attention import at_least_float32
from hsgd.dchag.layout import ChannelLayout, Draws


class ChannelHead(nn.Module):
    """Maps tokens (batch, patches, dim) to pixels (batch, patches, local channels, patch_size²)."""

    def __init__(self, layout: ChannelLayout, patch_size: int, dim: int) -> None:
        super().__init__()
        self.layout, self.patch_size = layout, patch_size
        draws, shape, bound = Draws(), (patch_size**2, dim), 0.1 / math.sqrt(dim)
        self.weight = layout.by_channel(shape, lambda c: draws.uniform(bound, shape, c))
        self.bias = layout.by_channel(shape[:1], lambda _: torch.zeros(shape[0]))

    def forward(self, tokens: Tensor) -> Tensor:
        weight, bias = self.layout.own_channels(self.weight), self.layout.own_channels(self.bias)
        tokens = collectives.shared(tokens, self.layout.group)
        return F.linear(tokens, weight.flatten(0, 1), bias.flatten()).unflatten(-1, bias.shape)

    def mean_squared_error(
        self, prediction: Tensor, target: Tensor, weights: Tensor | None = None
    ) -> Tensor:
        """Over all ranks' channels. NaN in ``target`` marks a missing value."""
        own = squared_error(prediction, target, weights)
        total, weight = collectives.sum_over_ranks(own, self.layout.group)
        return total / weight.detach().clamp(min=1e-12)


def squared_error(prediction: Tensor, target: Tensor, weights: Tensor | None = None) -> Tensor:
    """The weighted sum of squared errors where ``target`` is known, and those weights' sum."""
    missing = target.isnan()
    error = (at_least_float32(prediction) - target).masked_fill_(missing, 0)
    if weights is None:
        known = (missing.numel() - missing.count_nonzero()).to(error.dtype)
        return torch.stack([error.square().sum(), known])
    known = (~missing * weights).sum().to(error.dtype)
    return torch.stack([(error.square() * weights).sum(), known])


def to_patches(images: Tensor, size: int) -> Tensor:
    """From (batch, channels, height, width) to the head's layout."""
    rows, columns = images.shape[2] // size, images.shape[3] // size
    grid = images.unflatten(2, (rows, size)).unflatten(4, (columns, size))
    return grid.permute(0, 2, 4, 1, 3, 5).flatten(4).flatten(1, 2)


def to_images(patches: Tensor, height: int, width: int) -> Tensor:
    size = math.isqrt(patches.shape[3])
    grid = patches.unflatten(3, (size, size)).unflatten(1, (height // size, width // size))
    return grid.permute(0, 3, 1, 4, 2, 5).flatten(4).flatten(2, 3)
