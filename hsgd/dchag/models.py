"""Whole models: an aggregator, a transformer and a head."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from hsgd.dchag.vit import Transformer


class Classifier(nn.Module):
    """Maps images of ``patches`` patches to (batch, classes) logits."""

    def __init__(
        self, aggregator: nn.Module, encoder: Transformer, patches: int, classes: int
    ) -> None:
        super().__init__()
        self.aggregator, self.encoder = aggregator, encoder
        self.positions = _embedding(patches, encoder.dim)
        self.head = nn.Linear(encoder.dim, classes)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.encoder(self.aggregator(images) + self.positions).mean(1))


def _embedding(*shape: int) -> nn.Parameter:
    return nn.Parameter(0.02 * torch.randn(shape))
