"""The weights of the units that reduce several tokens to one."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hsgd.dchag import forms
from hsgd.dchag.attention import Partial, Weights, attend_plainly, attend_then_project
from hsgd.dchag.layout import ChannelLayout, Draws, local


class AttentionUnit(NamedTuple):
    weights: Weights
    output: Tensor
    bias: Tensor

    def from_pixels(self, images: Tensor, tokenizer: Tensor, form: forms.Form) -> Tensor:
        return self.project(forms.attend(images, tokenizer, self.weights, form))

    def from_tokens(self, tokens: Tensor, form: forms.Form) -> Tensor:
        if form == "plain":
            return self.project(attend_plainly(tokens, self.weights))
        return self.project(attend_then_project(tokens, self.weights.probe(), self.weights.value))

    def project(self, partial: Partial) -> Tensor:
        return F.linear(partial.values.flatten(1), self.output, self.bias)


class LinearUnit(NamedTuple):
    shares: Tensor

    def from_pixels(self, images: Tensor, tokenizer: Tensor, form: forms.Form) -> Tensor:
        return forms.mix_linearly(images, tokenizer, self.shares[: len(tokenizer)], form)

    def from_tokens(self, tokens: Tensor, form: forms.Form) -> Tensor:
        return torch.tensordot(self.shares[: len(tokens)].to(tokens.dtype), tokens, 1)


class AttentionTier(nn.Module):
    """``nodes`` attention units in each partition, or, with no layout, one that all ranks hold.

    Of ``nn.MultiheadAttention``'s weights it lacks those that add nothing here: the learned query
    is stored already projected, softmax cancels the key's bias, and the value's joins the output's.

    Fresh attention is nearly uniform, and a mean of ``inputs`` tokens has 1/inputs of their
    variance. The initial weights make up for it, or position embeddings would drown the image.
    """

    query: nn.Parameter
    key: nn.Parameter
    value: nn.Parameter
    output: nn.Parameter
    bias: nn.Parameter

    def __init__(
        self,
        layout: ChannelLayout | None,
        nodes: int,
        dim: int,
        heads: int,
        draws: Draws,
        tier: int,
        inputs: int,
    ) -> None:
        super().__init__()
        projection, gain = (heads, dim // heads, dim), (6 * inputs) ** 0.25
        for name, (bound, shape) in {
            "query": (0.03, (heads, dim // heads)),
            "key": (math.sqrt(1.5 / dim), projection),
            "value": (gain * math.sqrt(1.5 / dim), projection),
            "output": (gain / math.sqrt(dim), (dim, dim)),
            "bias": (0.0, (dim,)),
        }.items():
            stacked = (nodes, *shape)

            def draw(partition: int, spec: tuple = (bound, stacked, name)) -> Tensor:
                return draws.uniform(*spec, tier, partition)

            if layout is None:
                parameter = nn.Parameter(draw(0).unsqueeze(0).to(torch.get_default_device()))
            else:
                parameter = layout.by_partition(stacked, draw)
            setattr(self, name, parameter)

    def units(self) -> list[AttentionUnit]:
        """This rank's, by partition and then by node."""
        fields = self.query, self.key, self.value, self.output, self.bias
        rows = zip(*(_rows(field) for field in fields), strict=True)
        return [AttentionUnit(Weights(*row[:3]), *row[3:]) for row in rows]


class LinearTier(nn.Module):
    """``nodes`` units in each partition, with one learned weight for each of ``inputs`` tokens."""

    def __init__(self, layout: ChannelLayout, nodes: int, inputs: int) -> None:
        super().__init__()
        shares = torch.full((nodes, inputs), 1 / math.sqrt(inputs))  # keeps the tokens' variance
        self.shares = layout.by_partition(shares.shape, lambda _: shares)

    def units(self) -> list[LinearUnit]:
        return [LinearUnit(row) for row in _rows(self.shares)]


def _rows(parameter: Tensor) -> tuple[Tensor, ...]:
    rows = local(parameter).flatten(0, 1)
    return (rows.squeeze(0),) if len(rows) == 1 else rows.unbind()  # unbind's backward copies
