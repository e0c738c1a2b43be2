"""One learned query's attention over channels, in forms that compute the same function.

Tokens are (channels, positions, dim). A tokenizer is (channels, patch² + 1, dim): its last row is
the bias. Each form returns a ``Partial``, so that results over parts of the channels can be merged.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor


class Weights(NamedTuple):
    """The learned query, and the projections of the tokens.

    Attributes:
        query: its shape is (heads, dim / heads).
        key, value: the shape of both is (heads, dim / heads, dim).
    """

    query: Tensor
    key: Tensor
    value: Tensor

    def probe(self) -> Tensor:
        """(heads, dim): the query is the same for any input, so it absorbs the key projection."""
        return (self.query.unsqueeze(1) @ self.key).squeeze(1) / math.sqrt(self.query.shape[1])


class Partial(NamedTuple):
    """The attention over some of the channels.

    Attributes:
        values: weighted by the softmax over these channels, of shape (positions, heads, dim /
            heads).
        log_sum: the log of that softmax's denominator, of shape (positions, heads).
    """

    values: Tensor
    log_sum: Tensor


def patches(images: Tensor, size: int) -> Tensor:
    """From (batch, channels, height, width) to (channels, positions, size²)."""
    batch, channels, height, width = images.shape
    grid = images.reshape(batch, channels, height // size, size, width // size, size)
    positions = batch * (height // size) * (width // size)
    return grid.permute(1, 0, 2, 4, 3, 5).reshape(channels, positions, size * size)


def patch_size(tokenizer: Tensor) -> int:
    return math.isqrt(tokenizer.shape[1] - 1)


def tokenize(images: Tensor, tokenizer: Tensor) -> Tensor:
    weight, bias = tokenizer.split([tokenizer.shape[1] - 1, 1], dim=1)
    return torch.baddbmm(bias, patches(images, patch_size(tokenizer)), weight)


def attend_plainly(tokens: Tensor, weights: Weights) -> Partial:
    """As written in the papers: a key and a value for every token."""
    heads, head_dim = weights.query.shape
    keys = (tokens @ weights.key.flatten(0, 1).T).unflatten(-1, (heads, head_dim))
    values = (tokens @ weights.value.flatten(0, 1).T).unflatten(-1, (heads, head_dim))
    shares, log_sum = _softmax((keys * weights.query).sum(-1) / math.sqrt(head_dim))
    return Partial((shares.to(values.dtype).unsqueeze(-1) * values).sum(0), log_sum)


def attend_then_project(tokens: Tensor, probe: Tensor, value: Tensor) -> Partial:
    """Mix the tokens first, and project once for each position instead of once for each token."""
    shares, log_sum = _softmax(tokens @ probe.T)
    mixed = shares.to(tokens.dtype).permute(1, 2, 0).contiguous() @ tokens.transpose(0, 1)
    return Partial((mixed.transpose(0, 1) @ value.transpose(1, 2)).transpose(0, 1), log_sum)


def merge(values: Tensor, log_sums: Tensor) -> Partial:
    """The attention over all channels, from stacked partials over disjoint parts of them."""
    shares, log_sum = _softmax(log_sums)
    return Partial((shares.unsqueeze(-1) * values).sum(0).to(values.dtype), log_sum)


def as_autocast_would(tensor: Tensor) -> Tensor:
    device = tensor.device.type
    lowered = torch.is_autocast_enabled(device) and tensor.dtype != torch.float64
    return tensor.to(torch.get_autocast_dtype(device)) if lowered else tensor


def at_least_float32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _softmax(logits: Tensor) -> tuple[Tensor, Tensor]:
    logits = at_least_float32(logits)
    log_sum = logits.logsumexp(0)
    return (logits - log_sum).exp(), log_sum
