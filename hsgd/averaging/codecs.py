"""Blocks of numbers to bytes and back."""

from __future__ import annotations

from typing import Protocol

import torch
from torch import Tensor

from hsgd.averaging.blocks import BLOCK

_BFLOAT16 = torch.finfo(torch.bfloat16)
#: The error of a parameter that stands still shrinks until it is below this, and never to a
#: subnormal number, on which processors are slow.
_SMALLEST_SCALE = 2.0**-110


class Codec(Protocol):
    #: Bytes for one block.
    width: int

    def encode(self, values: Tensor, wire: Tensor) -> None:
        """Write (..., BLOCK) values to (..., width) bytes, and leave the error in ``values``."""

    def decode(self, wire: Tensor, factors: Tensor) -> Tensor:
        """The values times ``factors``, in their dtype."""


class BFloat16:
    width = 2 * BLOCK

    def encode(self, values: Tensor, wire: Tensor) -> None:
        # The largest float32 values would round to infinity.
        values -= wire.view(torch.bfloat16).copy_(values.clamp(_BFLOAT16.min, _BFLOAT16.max))

    def decode(self, wire: Tensor, factors: Tensor) -> Tensor:
        return wire.view(torch.bfloat16).to(factors.dtype).mul_(factors)


class Integers:
    """Signed integers of 8 or 4 bits, and a bfloat16 scale, which has float32's range."""

    def __init__(self, bits: int) -> None:
        self._packed = bits == 4
        self._top = 2 ** (bits - 1) - 1
        self._largest_scale = 0.99 * _BFLOAT16.max / self._top
        self.width = BLOCK * bits // 8 + 2

    def encode(self, values: Tensor, wire: Tensor) -> None:
        digits, scale = self._fields(wire)
        work = values.abs()
        largest = work.amax(-1, keepdim=True)
        scale.copy_(largest.div_(self._top).clamp_(_SMALLEST_SCALE, self._largest_scale))
        step = largest.copy_(scale)
        torch.div(values, step, out=work).round_().clamp_(-self._top, self._top)
        values.addcmul_(work, step, value=-1)
        if self._packed:  # halves rather than neighbours, so that all access is in runs
            low, high = work.chunk(2, dim=-1)
            work = torch.add(low, high, alpha=16)
        digits.copy_(work)

    def decode(self, wire: Tensor, factors: Tensor) -> Tensor:
        digits, scale = self._fields(wire)
        values = wire.new_empty((*wire.shape[:-1], BLOCK), dtype=factors.dtype)
        if self._packed:
            low, high = values.chunk(2, dim=-1)
            torch.mul(low.copy_(digits), 1 / 16, out=high).round_()  # |low| < 8 rounds away
            low.sub_(high, alpha=16)
        else:
            values.copy_(digits)
        return values.mul_(scale * factors)

    def _fields(self, wire: Tensor) -> tuple[Tensor, Tensor]:
        return wire[..., :-2].view(torch.int8), wire[..., -2:].view(torch.bfloat16)


CODECS: dict[str, Codec] = {"bf16": BFloat16(), "int8": Integers(8), "int4": Integers(4)}
