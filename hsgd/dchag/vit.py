"""A plain pre-norm transformer, with its projections kept apart so that they can be sharded."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


class Block(nn.Module):
    def __init__(self, dim: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.head_dim = heads, dim // heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(dim), nn.LayerNorm(dim)
        self.query, self.value, self.mix = (nn.Linear(dim, dim) for _ in range(3))
        self.key = nn.Linear(dim, dim, bias=False)  # softmax would cancel a bias
        self.up, self.down = nn.Linear(dim, 4 * dim), nn.Linear(4 * dim, dim)
        # Only on whole activations, so the masks do not depend on the number of ranks.
        self.dropout = nn.Dropout(dropout)

    def forward(self, tokens: Tensor) -> Tensor:
        normed = self.attention_norm(tokens)
        query, key, value = (
            layer(normed).unflatten(-1, (-1, self.head_dim)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        attended = F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
        tokens = tokens + self.dropout(self.mix(attended))
        return tokens + self.dropout(self.down(F.gelu(self.up(self.mlp_norm(tokens)))))


class Transformer(nn.Module):
    """Maps (batch, tokens, dim) to the same shape.

    With ``recompute``, each block keeps only its input and runs again in the backward pass.
    """

    def __init__(
        self, dim: int, depth: int, heads: int, *, dropout: float = 0.0, recompute: bool = False
    ) -> None:
        super().__init__()
        if dim % heads:
            raise ValueError(f"heads ({heads}) must divide dim ({dim})")
        self.dim, self.recompute = dim, recompute
        self.blocks = nn.ModuleList(Block(dim, heads, dropout) for _ in range(depth))
        self.norm = nn.LayerNorm(dim)

    def forward(self, tokens: Tensor) -> Tensor:
        for block in self.blocks:
            tokens = (
                checkpoint(block, tokens, use_reentrant=False) if self.recompute else block(tokens)
            )
        return self.norm(tokens)
