"""A language model in several sizes, and its training step."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn


class Size(NamedTuple):
    width: int
    layers: int
    #: The free memory that it needs on one GPU, for both workers.
    gigabytes: float
    vocabulary: int = 16384
    sequences: int = 4
    length: int = 1024


#: The largest comes first. An overlapped round takes the most memory. For each parameter, each
#: worker then holds 20 bytes of weights and the level's state, and the one that trains 14 more.
#: Activations and the allocator's slack make up the rest.
SIZES = {
    "1b": Size(width=2048, layers=20, gigabytes=72),
    "400m": Size(width=1280, layers=20, gigabytes=35),
    "150m": Size(width=768, layers=18, gigabytes=14),
    "40m": Size(width=512, layers=8, gigabytes=6),
    "tiny": Size(width=64, layers=1, gigabytes=0, vocabulary=128, sequences=2, length=8),
}
_HEAD_WIDTH = 64


class Transformer(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.embedding = nn.Embedding(size.vocabulary, size.width)
        self.blocks = nn.Sequential(*(_Block(size.width) for _ in range(size.layers)))
        self.norm = nn.LayerNorm(size.width)
        self.head = nn.Linear(size.width, size.vocabulary, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.norm(self.blocks(self.embedding(tokens))))


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.to_heads = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.from_heads = nn.Linear(width, width)
        self.perceptron = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        heads = self.to_heads(x).unflatten(-1, (3, -1, _HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        query, key, value = heads.unbind()
        mixed = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.from_heads(mixed.transpose(1, 2).flatten(2))
        return x + self.perceptron(x)


def build(size: Size, device: torch.device) -> Transformer:
    """Drawn on the device, since a CPU takes many seconds for a billion values."""
    with device:
        return Transformer(size)


def adamw(model: nn.Module, device: torch.device) -> torch.optim.Optimizer:
    # Unless it is fused, a GPU's step needs room for one more copy of the model.
    return torch.optim.AdamW(model.parameters(), lr=1e-4, fused=device.type == "cuda")


def training_step(
    model: nn.Module, optimizer: torch.optim.Optimizer, size: Size, device: torch.device
) -> Callable[[], None]:
    """One step on random tokens, with float32 weights, and in half precision on a GPU."""
    tokens = torch.randint(size.vocabulary, (size.sequences, size.length + 1)).to(device)
    emulated = device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False)
    half = torch.float16 if emulated else torch.bfloat16

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast(device.type, half, enabled=device.type != "cpu"):
            logits = model(tokens[:, :-1])
            loss = nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        optimizer.step()

    return step
