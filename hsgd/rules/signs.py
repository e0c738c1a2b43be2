"""The codec "sign": a bit for each value, and a byte for the size that a block's values share.

That byte is a float32's bits from the 21st on, less an offset: four steps to each power of two,
from 2**-44 to 2**19. Smaller sizes count as zero, and wait in the residual.

One bit cannot say zero, and a value that nobody has changed must not move. So a block with zeros
sends only its larger half, as 32 digits of -1, 0 or 1, and leaves the rest to the residual. Its
last byte is then ``_HAS_ZEROS``, and the others are one integer: (digits, half, size), lowest last.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from hsgd.rules.codecs import BlockCoder, Draw, cleared
from hsgd.schedule.numbers import BLOCK

_SHIFT, _OFFSET, _HAS_ZEROS, _HALF = 21, 4 * (127 - 44), 254, BLOCK // 2


class Signs(BlockCoder):
    """Codes a chunk that has these ``gaps`` of padding between its tensors."""

    width = BLOCK // 8 + 1

    def __init__(self, gaps: Sequence[slice] = (), keeps_zeros: bool = False) -> None:
        self._gaps, self._keeps_zeros = gaps, keeps_zeros

    def drawn(self, draws: Sequence[Draw], has_zeros: bool) -> Signs:
        return Signs(self._gaps, has_zeros)

    def pack(self, values: Tensor, wire: Tensor) -> None:
        blocks, fields = values.unflatten(1, (-1, BLOCK)), wire.unflatten(1, (-1, self.width))
        if not self._keeps_zeros:
            self.encode_blocks(blocks, fields)
            cleared(values, self._gaps)
            return
        has_zeros = cleared(values == 0, self._gaps).view_as(blocks).any(-1) & blocks.any(-1)
        sparse = blocks[has_zeros]
        self.encode_blocks(blocks, fields)
        if len(sparse):
            fields[has_zeros] = coded = _with_zeros(sparse)
            blocks[has_zeros] = sparse - _from_digits(coded).to(sparse.dtype)
        cleared(values, self._gaps)

    def encode_blocks(self, values: Tensor, wire: Tensor) -> None:
        code = _code_of(values.abs().sum(-1) / torch.count_nonzero(values, -1).clamp_(min=1))
        wire[..., -1] = code.where(code != _HAS_ZEROS, code - 1)
        # Eight bools are one integer, and this product gathers their bits in its highest byte.
        wire[..., :-1] = ((values > 0).contiguous().view(torch.int64) * 0x0102040810204080) >> 56
        values -= _from_signs(wire, values.new_ones(1))

    def decode_blocks(self, wire: Tensor, factors: Tensor) -> Tensor:
        values, has_zeros = _from_signs(wire, factors), wire[..., -1] == _HAS_ZEROS
        if len(coded := wire[has_zeros]):
            own = factors.expand(*wire.shape[:-1], 1)[has_zeros]
            values[has_zeros] = _from_digits(coded) * own
        cleared(values.flatten(1), self._gaps)
        return values


def _code_of(sizes: Tensor) -> Tensor:
    nearest = (sizes.float().view(torch.int32) + (1 << _SHIFT - 1)) >> _SHIFT
    return nearest.sub_(_OFFSET).clamp_(0, 255)


def _size_of(code: Tensor) -> Tensor:
    return ((code.int() + _OFFSET) << _SHIFT).view(torch.float32) * (code > 0)


def _from_signs(wire: Tensor, factors: Tensor) -> Tensor:
    table = _signs_of_bytes(factors.dtype, wire.device)
    signs = torch.nn.functional.embedding(wire[..., :-1].int(), table).flatten(-2)
    return signs.mul_(_size_of(wire[..., -1:]) * factors)


def _with_zeros(blocks: Tensor) -> Tensor:
    """Code blocks that have zeros, a row each."""
    low, high = blocks.chunk(2, -1)
    is_high = high.abs().sum(-1, keepdim=True) > low.abs().sum(-1, keepdim=True)
    half = high.where(is_high, low)
    sizes = half.abs()
    is_sent = sizes > sizes.sum(-1, keepdim=True) / (2 * (sizes > 0).sum(-1, keepdim=True))
    code = _code_of((sizes * is_sent).sum(-1) / is_sent.sum(-1).clamp(min=1))
    digits = ((half.sign() * is_sent + 1).long() * _powers_of_three(blocks.device)).sum(-1)
    number = (2 * digits + is_high[:, 0]) * 256 + code
    return torch.nn.functional.pad(number.unsqueeze(1).view(torch.uint8), (0, 1), value=_HAS_ZEROS)


def _from_digits(wire: Tensor) -> Tensor:
    number = wire[:, :-1].flatten().clone().view(torch.int64).unsqueeze(1)
    half = ((number >> 9) // _powers_of_three(wire.device) % 3 - 1) * _size_of(number & 255)
    is_high = number >> 8 & 1
    return torch.cat([half * (1 - is_high), half * is_high], 1)


@functools.cache
def _powers_of_three(device: torch.device) -> Tensor:
    return torch.tensor([3**power for power in range(_HALF)], device=device)


@functools.cache
def _signs_of_bytes(dtype: torch.dtype, device: torch.device) -> Tensor:
    rows = [[1 if byte >> bit & 1 else -1 for bit in range(8)] for byte in range(256)]
    return torch.tensor(rows, dtype=dtype, device=device)
