"""Channel aggregation as ClimaX does it (Nguyen et al., 2023), from stock layers."""

from __future__ import annotations

import torch
from torch import Tensor, nn


class BaselineAggregator(nn.Module):
    """One token per channel and patch; at each patch, a learned query attends over the channels.

    Maps (batch, channels, height, width) to (batch, patches, dim).
    """

    def __init__(self, channels: int, patch_size: int, dim: int, heads: int) -> None:
        super().__init__()
        self.channels, self.patch_size, self.dim = channels, patch_size, dim
        outputs = channels * dim
        self.tokenizer = nn.Conv2d(channels, outputs, patch_size, patch_size, groups=channels)
        self.channel_vectors = nn.Parameter(0.02 * torch.randn(channels, dim))
        self.query = nn.Parameter(0.02 * torch.randn(dim))
        self.attention = nn.MultiheadAttention(dim, heads, batch_first=True)

    def forward(self, images: Tensor) -> Tensor:
        tokens = self.tokenizer(images).flatten(2).transpose(1, 2)
        tokens = tokens.reshape(-1, self.channels, self.dim) + self.channel_vectors
        query = self.query.expand(len(tokens), 1, -1)
        merged, _ = self.attention(query, tokens, tokens, need_weights=False)
        return merged.reshape(len(images), -1, self.dim)
