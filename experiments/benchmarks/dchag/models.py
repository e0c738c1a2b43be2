"""The contenders of the D-CHAG benchmark, as masked autoencoders over all ranks."""

from __future__ import annotations

from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from hsgd import dchag
from hsgd.dchag import collectives
from hsgd.dchag.attention import Weights, attend_plainly, tokenize
from hsgd.dchag.layout import ChannelLayout

BASELINE, PAPER, OURS = "tensor-parallel baseline", "D-CHAG as in the paper", "ours"


@dataclass(frozen=True)
class Size:
    batch: int
    channels: int
    side: int = 32
    patch: int = 4
    dim: int = 256
    heads: int = 8

    def __str__(self) -> str:
        return (
            f"batch {self.batch}, {self.channels} channels, {self.side}x{self.side}, "
            f"patch {self.patch}, width {self.dim}"
        )

    def images(self, channels: int | None = None) -> Tensor:
        return torch.randn(self.batch, channels or self.channels, self.side, self.side)


class TensorParallelBaseline(nn.Module):
    """Every rank reads and tokenizes every channel, and attends with its share of the heads.

    It is given every advantage: the batched tokenizer, which is faster than a grouped convolution,
    and an all-reduce of the tokenizer's gradient in place of the far larger one of the tokens'.
    """

    def __init__(self, size: Size, mesh: DeviceMesh) -> None:
        super().__init__()
        self.layout = ChannelLayout(size.channels, mesh.size(), mesh)  # splits the output head
        self.patch_size, self.all_channels = size.patch, size.images()
        heads, head_dim = size.heads // mesh.size(), size.dim // size.heads
        self.tokenizer = _weights(size.channels, size.patch**2 + 1, size.dim)
        self.query = _weights(heads, head_dim)
        self.key, self.value = (_weights(heads, head_dim, size.dim) for _ in range(2))
        self.output = _weights(size.dim, heads * head_dim)

    def forward(self, own_channels: Tensor) -> Tensor:
        group = self.layout.group
        tokens = tokenize(self.all_channels, collectives.shared(self.tokenizer, group))
        values = attend_plainly(tokens, Weights(self.query, self.key, self.value)).values
        merged = collectives.sum_over_ranks(F.linear(values.flatten(1), self.output), group)
        return merged.unflatten(0, (len(own_channels), -1))


def autoencoder(contender: str, size: Size) -> tuple[nn.Module, Tensor]:
    """This rank's part of the model, and of a batch."""
    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    aggregator: nn.Module
    if contender == BASELINE:
        aggregator = TensorParallelBaseline(size, mesh)
    else:
        shape = size.channels, size.patch, size.dim, size.heads
        aggregator = dchag.ChannelAggregator(
            *shape,
            partitions=mesh.size(),
            process_group=mesh,
            form="auto" if contender == OURS else "plain",
        )
    encoder, decoder = (
        dchag.Transformer(size.dim, 4, size.heads),
        dchag.Transformer(size.dim // 2, 1, 4),
    )
    model = dchag.MaskedAutoencoder(
        aggregator, encoder, decoder, (size.side // size.patch, size.side // size.patch)
    )
    dchag.tensor_parallel(model, mesh)
    return model, size.images(size.channels // mesh.size())


def _weights(*shape: int) -> nn.Parameter:
    return nn.Parameter(0.05 * torch.randn(shape))
