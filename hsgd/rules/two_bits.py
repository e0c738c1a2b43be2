"""The codec "int2": two bits a value, with an error whose mean is zero. It keeps no residual.

After EDEN (Vargaftik et al., 2022). A random rotation makes a block's values nearly Gaussian. Each
is rounded to one of four levels, and the block's scale is chosen so that the error is orthogonal
to the values. Whoever decodes rotates back.

A piece's bytes are the rotation's signs, a bit each, and then its blocks. A block has a bit for
each value's sign, a second bit for each value, and a bfloat16 scale. The second bit tells the high
level from the low one. But a rotation would spread noise onto values that are exactly zero, such
as a pruned weight's change. So in a block that has any, the second bit marks the values that are
not zero, and the scale is negative to say so.
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Iterator, Sequence
from itertools import groupby

import torch
from torch import Tensor, nn

from hsgd.rules import kernels
from hsgd.rules.codecs import Coder, Draw

#: The values that are rotated together, and the bytes that hold a bit for each of them.
SIDE, _PLANE = 128, 16
_BLOCK_BYTES = 2 * _PLANE + 2
#: Lloyd and Max's levels for a Gaussian are nearly as 3 to 10. With whole numbers, the rotation
#: back is exact, so all machines decode the same bits, also under TF32.
_LOW, _HIGH, _THRESHOLD = 3, 10, 0.9816
#: A smaller scale counts as zero, and a larger one would let the decoded values overflow.
_SMALLEST_SCALE, _LARGEST_SCALE = 2.0**-120, 2.0**110
#: It stands for digits that cancel by chance, since zero would say that the value has not changed.
_NEARLY_ZERO = 2.0**-40


def signs_for(draw: Draw) -> bytes:
    """Draw the signs of a message's rotation. Other names give independent ones."""
    return hashlib.blake2b(repr(draw).encode(), digest_size=_PLANE).digest()


class TwoBits(Coder):
    """Codes a chunk of ``size`` values that holds these whole ``pieces``.

    To encode, it needs the ``draws`` of the rows' messages.
    """

    def __init__(self, pieces: Sequence[slice], size: int, draws: Sequence[Draw] = ()) -> None:
        self._pieces, self._size = pieces, size
        self._signs = [signs_for(draw) for draw in draws]

    def drawn(self, draws: Sequence[Draw], has_zeros: bool) -> TwoBits:
        return TwoBits(self._pieces, self._size, draws)

    def bytes_for(self, size: int) -> int:
        return sum(_piece_bytes(piece.stop - piece.start) for piece in self._pieces)

    def encode_change(self, values: Tensor, anchor: Tensor | None, wire: Tensor) -> bool:
        for row, bytes_, signs in zip(values, wire, self._signs, strict=True):
            for place, length, own in self._runs():
                change = row[place] if anchor is None else row[place] - anchor[0, place]
                change, room = change.view(-1, length), bytes_[own].view(-1, _piece_bytes(length))
                if not kernels.encode_two_bits(change, signs, room):
                    _encode(change, signs, room)
        return True

    def pack(self, values: Tensor, wire: Tensor) -> None:
        self.encode_change(values, None, wire)
        values -= self.decode(wire, values.dtype)

    def decode(self, wire: Tensor, dtype: torch.dtype) -> Tensor:
        values = wire.new_zeros((len(wire), self._size), dtype=dtype)
        for row, bytes_ in zip(values, wire, strict=True):
            for place, length, own in self._runs():
                coded, room = (
                    bytes_[own].view(-1, _piece_bytes(length)),
                    row[place].view(-1, length),
                )
                if not kernels.decode_two_bits(coded, room):
                    room.copy_(_decode(coded, dtype)[:, :length])
        return values

    def _runs(self) -> Iterator[tuple[slice, int, slice]]:
        """Join pieces of one length that touch. Yield their place, that length and their bytes."""

        def lattice(numbered: tuple[int, slice]) -> tuple[int, int]:
            number, piece = numbered
            length = piece.stop - piece.start
            return length, piece.start - number * length

        stop = 0
        for (length, _), run in groupby(enumerate(self._pieces), lattice):
            pieces = [piece for _, piece in run]
            start, stop = stop, stop + len(pieces) * _piece_bytes(length)
            yield slice(pieces[0].start, pieces[-1].stop), length, slice(start, stop)


def _piece_bytes(length: int) -> int:
    return _PLANE + -(-length // SIDE) * _BLOCK_BYTES


def _encode(pieces: Tensor, signs: bytes, wire: Tensor) -> None:
    """Encode pieces of one length, a row each."""
    padding = 0, -pieces.shape[1] % SIDE
    blocks = nn.functional.pad(pieces, padding).unflatten(1, (-1, SIDE))
    is_set = nn.functional.pad(pieces != 0, padding, value=True).unflatten(1, (-1, SIDE))
    has_zeros = ~is_set.all(-1, keepdim=True)
    wire[:, :_PLANE] = header = torch.tensor(list(signs), dtype=torch.uint8, device=wire.device)
    # Squares of the values themselves could overflow or vanish.
    peak = blocks.abs().amax(-1, keepdim=True).clamp_(min=torch.finfo(blocks.dtype).tiny)
    unit = blocks / peak
    with torch.autocast(wire.device.type, enabled=False):
        rotated = unit @ _rotation(header).to(unit.dtype)
    power, sizes = unit.square().sum(-1, keepdim=True), rotated.abs()
    is_high = sizes > _THRESHOLD * (SIDE * power).sqrt()
    fit = (sizes * _levels(is_high & ~has_zeros)).sum(-1, keepdim=True)
    scale = (power / fit.clamp_(min=1) * peak).clamp_(max=_LARGEST_SCALE)
    scale = scale.masked_fill_(scale < _SMALLEST_SCALE, 0).where(~has_zeros, -scale)
    body = wire[:, _PLANE:].unflatten(1, (-1, _BLOCK_BYTES))
    body[..., :_PLANE] = _packed(rotated < 0)
    body[..., _PLANE:-2] = _packed(torch.where(has_zeros, is_set, is_high))
    body[..., -2:] = scale.bfloat16().view(torch.uint8)


def _decode(wire: Tensor, dtype: torch.dtype) -> Tensor:
    """Decode pieces of one length, a row each, with the padding of their last blocks."""
    body = wire[:, _PLANE:].unflatten(1, (-1, _BLOCK_BYTES))
    scale = body[..., -2:].contiguous().view(torch.bfloat16).to(dtype)
    is_negative, second = _unpacked(body[..., :_PLANE]), _unpacked(body[..., _PLANE:-2])
    has_zeros = scale < 0
    digits = _levels(second & ~has_zeros)
    with torch.autocast(wire.device.type, enabled=False):
        whole = digits.where(~is_negative, -digits) @ _rotation(wire[:, :_PLANE]).mT
    whole.masked_fill_(whole == 0, _NEARLY_ZERO)
    return (whole.masked_fill_(has_zeros & ~second, 0) * scale.abs()).flatten(1)


def _levels(is_high: Tensor) -> Tensor:
    return is_high.float().mul_(_HIGH - _LOW).add_(_LOW)


def _rotation(header: Tensor) -> Tensor:
    """Flip signs and mix by Hadamard's matrix, twice. Once would leave a bias on peaked blocks."""
    half = (1 - 2 * _unpacked(header).float()).unsqueeze(-1) * _hadamard(header.device)
    return half @ half


@functools.cache
def _hadamard(device: torch.device) -> Tensor:
    rows = [[(-1) ** (row & column).bit_count() for column in range(SIDE)] for row in range(SIDE)]
    return torch.tensor(rows, dtype=torch.float32, device=device)


def _packed(bits: Tensor) -> Tensor:
    """Bit k of byte j stands for value 16k + j, so that the kernels read and write in runs."""
    shifted = bits.view(torch.uint8).unflatten(-1, (8, _PLANE)) << _shifts(bits.device)
    return shifted.sum(-2, dtype=torch.uint8)


def _unpacked(plane: Tensor) -> Tensor:
    return (plane.unsqueeze(-2) >> _shifts(plane.device) & 1).flatten(-2).view(torch.bool)


def _shifts(device: torch.device) -> Tensor:
    return torch.arange(8, dtype=torch.uint8, device=device).unsqueeze(1)
