"""D-CHAG: many channels to one token per patch, across ranks."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, Literal, get_args

import torch
import torch.distributed as dist
from torch import Tensor, nn

from hsgd.dchag import collectives, forms
from hsgd.dchag.attention import Partial, Weights, as_autocast_would, at_least_float32, merge
from hsgd.dchag.layout import ChannelLayout, Draws, even_sizes, local
from hsgd.dchag.units import AttentionTier, LinearTier
from hsgd.errors import require_int

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


class ChannelAggregator(nn.Module):
    """Maps images (batch, channels, height, width) to tokens (batch, patches, dim).

    Distributed cross-channel hierarchical aggregation (Tsaris et al., arXiv 2506.21411): each
    partition of the channels is reduced to one token per patch, and a final attention merges the
    partitions. The same seed gives the same function on any number of ranks.

    Args:
        channels: of the whole image, over all ranks.
        partitions: part of the architecture, and the most ranks that it can run on. With one,
            ``"attention"`` is the undistributed baseline's function.
        kind: how a partition is reduced: ``"attention"`` (-C) or ``"linear"`` (-L).
        process_group: or a 1-D ``DeviceMesh``. Each rank then passes only ``local_channels``, and
            all get the same tokens. What follows, dropout included, must be the same on all.
        fan_in: reduce each partition by a tree whose units take at most this many inputs.
        exact: compute the baseline's function on any number of ranks, by sharing one attention
            and merging its parts by log-sum-exp.
        form: how it is computed. ``"plain"`` makes every channel's tokens, as the paper does;
            ``"auto"`` takes the cheaper of ``"folded"`` and ``"chunked"``, which do not,
            unless the tokens are very few.

    >>> aggregator = ChannelAggregator(channels=200, patch_size=4, dim=64, heads=4, partitions=2)
    >>> aggregator(torch.randn(2, 200, 8, 8)).shape
    torch.Size([2, 4, 64])
    """

    def __init__(
        self,
        channels: int,
        patch_size: int,
        dim: int,
        heads: int,
        *,
        partitions: int = 1,
        kind: Literal["attention", "linear"] = "attention",
        process_group: dist.ProcessGroup | DeviceMesh | None = None,
        fan_in: int | None = None,
        exact: bool = False,
        form: forms.Form = "auto",
    ) -> None:
        super().__init__()
        _check_options(dim, heads, kind, fan_in, exact, form)
        self.layout = layout = ChannelLayout(channels, partitions, process_group)
        self.channels, self.patch_size = channels, require_int("patch_size", patch_size, 1)
        self.dim, self.exact, self.form = dim, exact, form

        draws, rows = Draws(), (patch_size**2 + 1, dim)
        self.tokenizer = layout.by_channel(rows, lambda c: draws.uniform(1 / patch_size, rows, c))
        self.tiers = nn.ModuleList()
        self._nodes: list[int] = []
        inputs = layout.widest
        while not exact and (inputs > 1 or not self._nodes):
            nodes = math.ceil(inputs / (fan_in or inputs))
            each = math.ceil(inputs / nodes)
            self.tiers.append(
                AttentionTier(layout, nodes, dim, heads, draws, len(self._nodes), each)
                if kind == "attention"
                else LinearTier(layout, nodes, each)
            )
            self._nodes.append(inputs := nodes)
        # The exact mode's attention draws the values that a single partition's would.
        tier, inputs = (0, channels) if exact else (-1, partitions)
        wanted = exact or partitions > 1
        self.final = AttentionTier(None, 1, dim, heads, draws, tier, inputs) if wanted else None

    @property
    def local_channels(self) -> slice:
        """The channels that this rank passes to ``forward``."""
        return self.layout.local_channels

    def forward(self, images: Tensor) -> Tensor:
        self._check_images(images)
        tokenizer = self.layout.own_channels(self.tokenizer)
        patches = (images.shape[2] // self.patch_size) * (images.shape[3] // self.patch_size)
        reduce = self._reduce_exactly if self.exact else self._reduce_by_partition
        return reduce(images, tokenizer, len(images) * patches).view(len(images), patches, self.dim)

    def extra_repr(self) -> str:
        return f"{self.channels} channels in {self.layout.partitions} partitions, dim {self.dim}"

    def _reduce_by_partition(self, images: Tensor, tokenizer: Tensor, positions: int) -> Tensor:
        layout = self.layout
        if layout.local_sizes:
            tokens = self._climb(images, tokenizer)
        else:
            tokens = self._nothing(images, self.parameters(recurse=False), self.tiers.parameters())
            tokens = tokens.expand(0, positions, self.dim)
        if self.final is None:
            return tokens.squeeze(0)
        if len(tokens) < layout.per_rank:  # the gather needs equal shapes
            tokens = nn.functional.pad(tokens, (0, 0, 0, 0, 0, layout.per_rank - len(tokens)))
        gathered = collectives.gather(tokens, layout.group)[: layout.partitions]
        return self.final.units()[0].from_tokens(gathered, self.form)

    def _climb(self, images: Tensor, tokenizer: Tensor) -> Tensor:
        """(local partitions, positions, dim), through each partition's tree."""
        tiers: Any = self.tiers
        sizes = [n for size in self.layout.local_sizes for n in even_sizes(size, self._nodes[0])]
        leaves = zip(
            tiers[0].units(), _split(images, sizes, 1), _split(tokenizer, sizes, 0), strict=True
        )
        tokens = torch.stack([unit.from_pixels(*inputs, self.form) for unit, *inputs in leaves])
        for tier, below, nodes in zip(tiers[1:], self._nodes, self._nodes[1:], strict=False):
            groups = tokens.split(even_sizes(below, nodes) * len(self.layout.local_sizes))
            pairs = zip(tier.units(), groups, strict=True)
            tokens = torch.stack([unit.from_tokens(group, self.form) for unit, group in pairs])
        return tokens

    def _reduce_exactly(self, images: Tensor, tokenizer: Tensor, positions: int) -> Tensor:
        assert self.final is not None
        (unit,), group = self.final.units(), self.layout.group
        if group is None:
            return unit.from_pixels(images, tokenizer, self.form)
        # Each rank finds only its channels' part of these gradients: one all-reduce adds them up.
        joined = torch.cat([weight.flatten() for weight in unit.weights])
        parts = collectives.shared(joined, group).split([w.numel() for w in unit.weights])
        weights = Weights(*(part.view_as(w) for part, w in zip(parts, unit.weights, strict=True)))
        heads, head_dim = weights.query.shape
        if self.layout.local_sizes:
            own = forms.attend(images, tokenizer, weights, self.form)
        else:
            zero = self._nothing(images, [self.tokenizer], weights)
            own = Partial(
                zero.expand(positions, heads, head_dim),
                torch.full((positions, heads), -math.inf, device=images.device),
            )
        packed = torch.cat([at_least_float32(own.values), own.log_sum.unsqueeze(-1)], dim=-1)
        gathered = collectives.gather(packed.unsqueeze(0), group)
        return unit.project(merge(gathered[..., :-1].to(own.values.dtype), gathered[..., -1]))

    def _nothing(self, images: Tensor, *weights: Any) -> Tensor:
        """A zero that depends on all inputs, so that a rank with no channel runs backward too."""
        zero = images.sum() + sum(local(w).flatten()[:0].sum() for each in weights for w in each)
        return as_autocast_would(zero)

    def _check_images(self, images: Tensor) -> None:
        own = self.local_channels
        if images.dim() != 4 or images.shape[1] != own.stop - own.start:
            hint = f" (local_channels: {own.start}:{own.stop})" if self.layout.mesh else ""
            raise ValueError(
                f"expected images of shape (batch, {own.stop - own.start} channels{hint}, height, "
                f"width), got {tuple(images.shape)}"
            )
        if images.shape[2] % self.patch_size or images.shape[3] % self.patch_size:
            raise ValueError(
                f"patch_size {self.patch_size} must divide the height and width "
                f"{tuple(images.shape[2:])}: pad or crop the images"
            )


def _split(tensor: Tensor, sizes: list[int], dim: int) -> tuple[Tensor, ...]:
    return (tensor,) if len(sizes) == 1 else tensor.split(sizes, dim)  # split's backward copies


def _check_options(
    dim: int, heads: int, kind: str, fan_in: int | None, exact: bool, form: str
) -> None:
    if require_int("dim", dim, 1) % require_int("heads", heads, 1):
        raise ValueError(f"heads ({heads}) must divide dim ({dim})")
    if kind not in ("attention", "linear"):
        raise ValueError(f'kind must be "attention" or "linear", got {kind!r}')
    if form not in get_args(forms.Form):
        raise ValueError(f"form must be one of {get_args(forms.Form)}, got {form!r}")
    if fan_in is not None:
        require_int("fan_in", fan_in, 2)
    if exact and (kind != "attention" or fan_in is not None):
        raise ValueError(
            'exact=True is a single attention: it takes no fan_in and no kind="linear"'
        )
