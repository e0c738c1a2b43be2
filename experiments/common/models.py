"""The models of the benchmarks' tasks. Each takes a tuple of tensors, and returns its loss."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

CONTEXT, SYMBOLS = 64, 128
GPT = "distilbert/distilgpt2"
Batch = tuple[Tensor, ...]


class CharacterModel(nn.Module):
    """A causal transformer that knows positions by ALiBi (Press et al., 2022)."""

    bias: Tensor

    def __init__(
        self, dim: int = 96, depth: int = 2, heads: int = 4, context: int = CONTEXT
    ) -> None:
        super().__init__()
        self.symbols = nn.Embedding(SYMBOLS, dim)
        self.blocks = nn.ModuleList(_Block(dim) for _ in range(depth))
        self.head = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, SYMBOLS))
        distances = torch.arange(context).unsqueeze(1) - torch.arange(context)
        bias = -(0.4 ** torch.arange(heads)).view(1, -1, 1, 1) * distances
        self.register_buffer("bias", bias.masked_fill(distances < 0, -1e9), persistent=False)

    def forward(self, batch: Batch) -> Tensor:
        (text,) = batch
        tokens = self.symbols(text[:, :-1])
        for block in self.blocks:
            tokens = block(tokens, self.bias)
        return nn.functional.cross_entropy(self.head(tokens).flatten(0, 1), text[:, 1:].flatten())


class _Block(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, 3 * dim))
        self.mix = nn.Linear(dim, dim)
        self.mlp = nn.Sequential(
            nn.LayerNorm(dim), nn.Linear(dim, 4 * dim), nn.ReLU(), nn.Linear(4 * dim, dim)
        )

    def forward(self, tokens: Tensor, bias: Tensor) -> Tensor:
        query, key, value = (
            self.project(tokens).unflatten(-1, (3, bias.shape[1], -1)).permute(2, 0, 3, 1, 4)
        )
        attended = nn.functional.scaled_dot_product_attention(query, key, value, bias)
        tokens = tokens + self.mix(attended.transpose(1, 2).flatten(2))
        return tokens + self.mlp(tokens)


class ReconstructionLoss(nn.Module):
    def __init__(self, autoencoder: nn.Module) -> None:
        super().__init__()
        self.autoencoder = autoencoder

    def forward(self, batch: Batch) -> Tensor:
        return self.autoencoder(*batch).loss


class ConvolutionalNetwork(nn.Sequential):
    def __init__(self, side: int) -> None:
        super().__init__()
        for inputs, outputs in ((1, 16), (16, 32), (32, 64)):
            convolution = nn.Conv2d(inputs, outputs, 3, stride=2, padding=1, bias=False)
            self.extend([convolution, nn.BatchNorm2d(outputs), nn.ReLU()])
        width = 64 * (-(-side // 8)) ** 2
        self.extend([nn.Flatten(), nn.Linear(width, 96), nn.ReLU(), nn.Linear(96, 10)])

    def forward(self, batch: Any) -> Tensor:
        return nn.functional.cross_entropy(super().forward(batch[0]), batch[1])


class Denoiser(nn.Module):
    """An MLP-Mixer (Tolstikhin et al., 2021) that tells the noise in 4 x 4 patches of an image."""

    def __init__(self, patch: int, dim: int = 64, depth: int = 3) -> None:
        super().__init__()
        self.embed = nn.Linear(patch + 1, dim)
        self.norms = nn.ModuleList(nn.LayerNorm(dim) for _ in range(2 * depth))
        self.mixers = nn.ModuleList(
            nn.Sequential(nn.Linear(size, 3 * size), nn.SiLU(), nn.Linear(3 * size, size))
            for size in (16, dim) * depth
        )
        self.head = nn.Linear(dim, patch)

    def forward(self, batch: Batch) -> Tensor:
        patches, noise, angle = batch
        noisy = angle.cos() * patches + angle.sin() * noise
        tokens = self.embed(torch.cat([noisy, angle.expand(-1, 16, 1)], -1))
        for at, (norm, mixer) in enumerate(zip(self.norms, self.mixers, strict=True)):
            tokens = tokens + (mixer(norm(tokens)) if at % 2 else mixer(norm(tokens).mT).mT)
        # The target is the velocity of Salimans and Ho (2022).
        return (self.head(tokens) - (angle.cos() * noise - angle.sin() * patches)).square().mean()


class GatedRegressor(nn.Module):
    """Residual blocks of gated linear units (Dauphin et al., 2017), under an absolute error."""

    def __init__(self, size: int, dim: int = 48, depth: int = 3) -> None:
        super().__init__()
        self.embed = nn.Linear(size, dim)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(dim), nn.Linear(dim, 4 * dim), nn.GLU(), nn.Linear(2 * dim, dim)
            )
            for _ in range(depth)
        )
        self.head = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, size))

    def forward(self, batch: Batch) -> Tensor:
        hidden = self.embed(batch[0])
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return (self.head(hidden) - batch[1]).abs().mean()


class LastBlock(nn.Module):
    """A GPT-2's, with adapters, and its output layer cut down to the ``kept`` tokens."""

    def __init__(self, gpt: Any, kept: Tensor) -> None:
        super().__init__()
        block = gpt.requires_grad_(False).transformer.h[-1]
        self.norms = nn.ModuleList([block.ln_1, block.ln_2, gpt.transformer.ln_f])
        layers = block.attn.c_attn, block.attn.c_proj, block.mlp.c_fc, block.mlp.c_proj
        self.layers = nn.ModuleList(Adapted(each.weight, each.bias) for each in layers)
        self.head = nn.Linear(768, len(kept), bias=False)
        self.head.weight = nn.Parameter(gpt.lm_head.weight[kept], requires_grad=False)

    def forward(self, batch: Batch) -> Tensor:
        (tokens, targets), (project, mix, widen, narrow) = batch, self.layers
        heads = project(self.norms[0](tokens)).unflatten(-1, (3, 12, -1)).permute(2, 0, 3, 1, 4)
        query, key, value = heads
        attended = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        tokens = tokens + mix(attended.transpose(1, 2).flatten(2))
        hidden = nn.functional.gelu(widen(self.norms[1](tokens)), approximate="tanh")
        logits = self.head(self.norms[2](tokens + narrow(hidden)))
        return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


class Adapted(nn.Module):
    """LoRA (Hu et al., 2021). ``weight`` has a row for each input."""

    def __init__(self, weight: nn.Parameter, bias: nn.Parameter, rank: int = 16) -> None:
        super().__init__()
        self.weight, self.bias = weight, bias
        self.down = nn.Linear(weight.shape[0], rank, bias=False)
        self.up = nn.Linear(rank, weight.shape[1], bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, tokens: Tensor) -> Tensor:
        return tokens @ self.weight + self.bias + self.up(self.down(tokens))


def distilgpt2() -> Any:
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(GPT).eval()
