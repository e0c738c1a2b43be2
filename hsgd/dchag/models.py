"""Whole models: an aggregator, a transformer and a head.

Each takes this rank's channels
of images of ``grid`` (rows, columns) patches. NaN marks missing values.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hsgd.dchag import collectives
from hsgd.dchag.head import ChannelHead, to_images, to_patches
from hsgd.dchag.layout import ChannelLayout
from hsgd.dchag.vit import Transformer


class _Backbone(nn.Module):
    position_scale = 0.03

    def __init__(self, aggregator: nn.Module, encoder: Transformer, grid: tuple[int, int]) -> None:
        super().__init__()
        self.aggregator, self.encoder = aggregator, encoder
        self.positions = _positions(grid, encoder.dim, self.position_scale)

    def embed(self, images: Tensor) -> Tensor:
        tokens = self.aggregator(images.nan_to_num(0.0))
        if tokens.shape[1] != len(self.positions):
            raise ValueError(
                f"images of shape {tuple(images.shape)} make {tokens.shape[1]} patches, but the "
                f"model was built for {len(self.positions)}"
            )
        return tokens + self.positions


class Classifier(_Backbone):
    """Maps images to (batch, classes) logits."""

    def __init__(
        self, aggregator: nn.Module, encoder: Transformer, grid: tuple[int, int], classes: int
    ) -> None:
        super().__init__(aggregator, encoder, grid)
        self.head = nn.Linear(encoder.dim, classes)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.encoder(self.embed(images)).mean(1))


class Reconstruction(NamedTuple):
    """What a ``MaskedAutoencoder`` returns.

    Attributes:
        loss: the mean squared error over the hidden patches of all ranks' channels.
        pixels: the prediction, of shape (batch, hidden patches, local channels, patch_size²).
        hidden: which patches those are, of shape (batch, hidden patches).
    """

    loss: Tensor
    pixels: Tensor
    hidden: Tensor


class MaskedAutoencoder(_Backbone):
    """Hides a share of the patches after aggregation, and predicts them (He et al., 2022)."""

    position_scale = 1.0  # where a patch lies is all that a blank knows
    places: Tensor

    def __init__(
        self,
        aggregator: nn.Module,
        encoder: Transformer,
        decoder: Transformer,
        grid: tuple[int, int],
        *,
        hidden_share: float = 0.75,
    ) -> None:
        super().__init__(aggregator, encoder, grid)
        patches = math.prod(grid)
        if patches < 2 or not 0 < hidden_share < 1:
            raise ValueError(f"cannot hide a share of {hidden_share} of {patches} patches")
        self.visible = min(max(round(patches * (1 - hidden_share)), 1), patches - 1)
        self.narrow, self.decoder = nn.Linear(encoder.dim, decoder.dim), decoder
        self.blank = nn.Parameter(0.02 * torch.randn(decoder.dim))
        self.decoder_positions = _positions(grid, decoder.dim, self.position_scale)
        self.head = _head_for(aggregator, decoder.dim)
        self.register_buffer("places", _places(grid), persistent=False)

    def forward(self, images: Tensor, order: Tensor | None = None) -> Reconstruction:
        """``order`` ranks each image's patches, the visible ones first. By default it is drawn from
        the global generator, which must then be in the same state on all channel ranks.
        """
        tokens = self.embed(images)
        if order is None:
            order = torch.rand(tokens.shape[:2], device=tokens.device).argsort(1)
        image = torch.arange(len(tokens), device=tokens.device).unsqueeze(1)
        shown, hidden = order[:, : self.visible], order[:, self.visible :]
        encoded = self.narrow(self.encoder(tokens[image, shown]))
        # A blank starts from the visible patches near it. A small model would otherwise need
        # thousands of steps to find out which those are.
        offsets = self.places[hidden].unsqueeze(2) - self.places[shown].unsqueeze(1)
        distances = offsets.norm(dim=-1)
        blanks = self.blank + (-1.5 * distances).softmax(-1).to(encoded.dtype) @ encoded
        sequence = torch.cat([encoded, blanks], dim=1)  # attention does not care for order
        decoded = self.decoder(sequence + self.decoder_positions[order])
        pixels = self.head(decoded[:, self.visible :])
        target = to_patches(images, self.head.patch_size)[image, hidden]
        return Reconstruction(self.head.mean_squared_error(pixels, target), pixels, hidden)


class Forecaster(_Backbone):
    """Maps fields and a lead time for each sample to the fields that much later."""

    def __init__(self, aggregator: nn.Module, encoder: Transformer, grid: tuple[int, int]) -> None:
        super().__init__(aggregator, encoder, grid)
        self.lead = nn.Linear(1, encoder.dim)
        # The share of the present that persists. Fine detail could not pass through one token.
        self.persistence = nn.Linear(1, 1)
        self.head = _head_for(aggregator, encoder.dim)

    def forward(self, fields: Tensor, lead: Tensor) -> Tensor:
        """``lead`` has one number for each sample, in a unit that keeps it near 1."""
        lead = lead.to(fields.dtype).view(-1, 1, 1)
        change = self.head(self.encoder(self.embed(fields) + self.lead(lead)))
        kept = collectives.shared(self.persistence(lead).sigmoid(), self.head.layout.group)
        return kept.unsqueeze(1) * fields.nan_to_num(0.0) + to_images(change, *fields.shape[2:])

    def loss(self, prediction: Tensor, target: Tensor, weights: Tensor | None = None) -> Tensor:
        """The mean squared error over all ranks' channels, weighted as by ``latitude_weights``."""
        return self.head.mean_squared_error(prediction, target, weights)


def latitude_weights(degrees: Tensor) -> Tensor:
    """(rows, 1): the area of a grid cell at each latitude, relative to the equator."""
    return degrees.deg2rad().cos().clamp(min=0).unsqueeze(-1)


def _head_for(aggregator: Any, dim: int) -> ChannelHead:
    layout = getattr(aggregator, "layout", None) or ChannelLayout(aggregator.channels, 1, None)
    return ChannelHead(layout, aggregator.patch_size, dim)


def _places(grid: tuple[int, int]) -> Tensor:
    return torch.cartesian_prod(*map(torch.arange, grid)).to(torch.get_default_dtype())


def _positions(grid: tuple[int, int], dim: int, scale: float) -> nn.Parameter:
    """Learned, but starting as waves over the grid, so that near patches begin alike."""
    phases = _places(grid) @ (0.7 * torch.randn(2, dim)) + 2 * math.pi * torch.rand(dim)
    return nn.Parameter(phases.sin() * scale)
