"""The built-in codecs, which turn blocks of numbers into bytes and back.

Values have the shape (rows, size). Their encoded bytes, called ``wire``, have (rows, bytes).
"""

from __future__ import annotations

import abc
from collections.abc import Sequence

import torch
from torch import Tensor

from hsgd.rules import kernels
from hsgd.schedule.numbers import BLOCK

_BFLOAT16 = torch.finfo(torch.bfloat16)
#: The residual of a parameter that stands still shrinks until it is below this, and never to a
#: subnormal number, on which processors are slow.
_SMALLEST_SCALE = 2.0**-110
#: The names of one message, such as its round's and its sender's, from which a random codec draws.
Draw = tuple[int | str, ...]


class Coder(abc.ABC):
    """Encodes and decodes one chunk, with error feedback.

    A subclass needs only the three abstract methods. It may override the other two to be faster.
    """

    def drawn(self, draws: Sequence[Draw], has_zeros: bool) -> Coder:
        """Name the rows' messages, so that a random codec draws afresh for each.

        Unless the round ``has_zeros``, a zero among the values is chance, and need not be kept.
        """
        return self

    def encode_change(self, values: Tensor, anchor: Tensor | None, wire: Tensor) -> bool:
        """Encode ``values - anchor`` and return true, if that is quicker with no residual."""
        return False

    @abc.abstractmethod
    def bytes_for(self, size: int) -> int:
        """Return how many bytes a row of ``size`` values takes."""

    @abc.abstractmethod
    def pack(self, values: Tensor, wire: Tensor) -> None:
        """Encode ``values`` into ``wire``, and leave in ``values`` the error of that encoding."""

    @abc.abstractmethod
    def decode(self, wire: Tensor, dtype: torch.dtype) -> Tensor:
        """Return the values that ``wire`` stands for, in a tensor that the caller may overwrite."""

    def encode(
        self,
        residual: Tensor,
        wire: Tensor,
        values: Tensor | None = None,
        anchor: Tensor | None = None,
    ) -> Tensor:
        """Encode residual + values - anchor into ``wire``, and leave the error in ``residual``."""
        if values is not None:
            residual += values if anchor is None else values - anchor
        self.pack(residual, wire)
        return wire

    def total(
        self, wires: Sequence[Tensor], shares: Sequence[float], out: Tensor, onto: bool = False
    ) -> Tensor:
        """Decode all rows of ``wires``, and write their sum, weighted by ``shares``, to ``out``.

        With ``onto``, the sum is added to what ``out`` holds.
        """
        # Plain products and sums round alike on any machine, so the children stay identical.
        terms = self._scaled(stacked(wires), out.new_tensor(shares).view(-1, 1))
        if len(terms) > 1:
            terms = terms[0].add_(terms[1]) if len(terms) == 2 else terms.sum(0)
        return out.add_(terms) if onto else out.copy_(terms)

    def _scaled(self, wire: Tensor, factors: Tensor) -> Tensor:
        return self.decode(wire, factors.dtype).mul_(factors)


def stacked(wires: Sequence[Tensor]) -> Tensor:
    """Join the rows of several messages. A single message is not copied."""
    return wires[0] if len(wires) == 1 else torch.cat(list(wires))


class BlockCoder(Coder):
    """A coder that encodes each block of ``BLOCK`` values by itself, into ``width`` bytes."""

    width: int

    @abc.abstractmethod
    def encode_blocks(self, values: Tensor, wire: Tensor) -> None:
        """Do what ``pack`` does, for values of shape (..., BLOCK) and bytes of (..., width)."""

    @abc.abstractmethod
    def decode_blocks(self, wire: Tensor, factors: Tensor) -> Tensor:
        """Return the decoded blocks times ``factors``, in the dtype of ``factors``."""

    def bytes_for(self, size: int) -> int:
        return size // BLOCK * self.width

    def pack(self, values: Tensor, wire: Tensor) -> None:
        self.encode_blocks(values.unflatten(1, (-1, BLOCK)), wire.unflatten(1, (-1, self.width)))

    def decode(self, wire: Tensor, dtype: torch.dtype) -> Tensor:
        return self._scaled(wire, wire.new_ones((1, 1), dtype=dtype))

    def _scaled(self, wire: Tensor, factors: Tensor) -> Tensor:
        blocks = wire.unflatten(1, (-1, self.width))
        return self.decode_blocks(blocks, factors.unsqueeze(2)).flatten(1)


class Exact(BlockCoder):
    """Sends values as they are, for a level that sends pseudo-gradients without compression."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype, self.width = dtype, BLOCK * dtype.itemsize

    def encode_blocks(self, values: Tensor, wire: Tensor) -> None:
        values -= wire.view(self._dtype).copy_(values)

    def decode_blocks(self, wire: Tensor, factors: Tensor) -> Tensor:
        return wire.view(self._dtype) * factors


class BFloat16(BlockCoder):
    """Rounds each value to bfloat16."""

    width = 2 * BLOCK

    def encode_blocks(self, values: Tensor, wire: Tensor) -> None:
        # The largest float32 values would round to infinity.
        values -= wire.view(torch.bfloat16).copy_(values.clamp(_BFLOAT16.min, _BFLOAT16.max))

    def decode_blocks(self, wire: Tensor, factors: Tensor) -> Tensor:
        return wire.view(torch.bfloat16).to(factors.dtype).mul_(factors)


class Integers(BlockCoder):
    """Sends signed integers of 4, 8 or 16 bits, and one scale for each block.

    The scale is a bfloat16, which has float32's range.
    """

    def __init__(self, bits: int) -> None:
        self._bits, self._top = bits, 2 ** (bits - 1) - 1
        # A block's largest value maps to this. With 16 bits, the scale's rounding needs room too.
        self._reach = self._top - self._top // 128
        self._scales = _SMALLEST_SCALE, 0.99 * _BFLOAT16.max / self._top
        self.width = BLOCK * bits // 8 + 2

    def encode(
        self,
        residual: Tensor,
        wire: Tensor,
        values: Tensor | None = None,
        anchor: Tensor | None = None,
    ) -> Tensor:
        if kernels.encode(self._bits, self._reach, self._scales, residual, wire, values, anchor):
            return wire
        return super().encode(residual, wire, values, anchor)

    def total(
        self, wires: Sequence[Tensor], shares: Sequence[float], out: Tensor, onto: bool = False
    ) -> Tensor:
        if kernels.total(self._bits, wires, shares, out, onto):
            return out
        return super().total(wires, shares, out, onto)

    def encode_blocks(self, values: Tensor, wire: Tensor) -> None:
        digits, scale = self._fields(wire)
        work = values.abs()
        largest = work.amax(-1, keepdim=True)
        scale.copy_(largest.div_(self._reach).clamp_(*self._scales))
        step = largest.copy_(scale)
        torch.div(values, step, out=work).round_().clamp_(-self._top, self._top)
        values.addcmul_(work, step, value=-1)
        if self._bits == 4:  # halves rather than neighbours, so that all access is in runs
            low, high = work.chunk(2, dim=-1)
            work = torch.add(low, high, alpha=16)
        digits.copy_(work)

    def decode_blocks(self, wire: Tensor, factors: Tensor) -> Tensor:
        digits, scale = self._fields(wire)
        values = wire.new_empty((*wire.shape[:-1], BLOCK), dtype=factors.dtype)
        if self._bits == 4:
            low, high = values.chunk(2, dim=-1)
            torch.mul(low.copy_(digits), 1 / 16, out=high).round_()  # |low| < 8 rounds away
            low.sub_(high, alpha=16)
        else:
            values.copy_(digits)
        return values.mul_(scale * factors)

    def _fields(self, wire: Tensor) -> tuple[Tensor, Tensor]:
        """Return views of the blocks' integers and of their scales."""
        digits = wire[..., :-2].view(torch.int16 if self._bits == 16 else torch.int8)
        return digits, wire[..., -2:].view(torch.bfloat16)


def cleared(values: Tensor, parts: Sequence[slice]) -> Tensor:
    """Set these columns of ``values`` to zero in place, and return ``values``."""
    for part in parts:
        values[:, part] = 0
    return values


CODECS: dict[str, BlockCoder] = {
    "bf16": BFloat16(),
    "int8": Integers(8),
    "int4": Integers(4),
}
