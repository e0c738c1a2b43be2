"""A user's ``Codec`` as a ``Coder``. It is given one *piece* of one tensor at a time.

Pieces are counted from each tensor's start, so they are the same however the model is cut into
chunks.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from hsgd.rules.codecs import Coder
from hsgd.schedule.recipes import Codec

#: In bytes, so that a part of any dtype can be viewed where it lies.
_ALIGNMENT = 8
_Forms = list[tuple[torch.Size, torch.dtype]]


class PieceFormats:
    """Lays out, in bytes, the tensors that a ``Codec`` makes of a piece of each size."""

    def __init__(self, codec: Codec, dtype: torch.dtype, device: torch.device) -> None:
        self.codec, self.dtype, self._device = codec, dtype, device
        self._forms: dict[int, _Forms] = {}

    def forms(self, size: int) -> _Forms:
        """The shapes and dtypes of those tensors, which are found by trying the codec once."""
        if size not in self._forms:
            trial = torch.linspace(-1, 2, size, dtype=self.dtype, device=self._device)
            self._forms[size] = _forms_of(parts := self._parts(trial))
            self.decoded(parts, size)
        return self._forms[size]

    def bytes_for(self, size: int) -> int:
        """The bytes that a piece of ``size`` values takes on the wire."""
        return sum(_room(shape, dtype) for shape, dtype in self.forms(size))

    def views(self, wire: Tensor, size: int) -> list[Tensor]:
        """The codec's tensors, as views of a piece's bytes."""
        rooms = wire.split([_room(*form) for form in self.forms(size)])
        pairs = zip(rooms, self.forms(size), strict=True)
        return [room.view(dtype)[: shape.numel()].view(shape) for room, (shape, dtype) in pairs]

    def encode(self, values: Tensor, wire: Tensor) -> None:
        """Code one piece into ``wire``."""
        parts = self._parts(values.clone())
        if _forms_of(parts) != self.forms(len(values)):
            raise ValueError(
                f"{self.codec!r} made {_forms_of(parts)} of {len(values)} values, but "
                f"{self.forms(len(values))} of others: sizes may not depend on the values"
            )
        for view, part in zip(self.views(wire, len(values)), parts, strict=True):
            view.copy_(part)

    def decoded(self, parts: Sequence[Tensor], size: int) -> Tensor:
        """The piece that the codec's tensors stand for."""
        values = self.codec.decode([each.clone() for each in parts], size)
        return checked_piece(values, size, f"{self.codec!r}.decode")

    def _parts(self, values: Tensor) -> Sequence[Tensor]:
        parts = self.codec.encode(values)
        if not isinstance(parts, list | tuple) or not all(isinstance(e, Tensor) for e in parts):
            raise TypeError(f"{self.codec!r}.encode must return a list or tuple of tensors")
        return parts


class PieceCoder(Coder):
    """Codes a chunk that holds these whole ``pieces``, one after another."""

    def __init__(self, formats: PieceFormats, pieces: Sequence[slice], size: int) -> None:
        self._formats, self._size = formats, size
        stops = list(accumulate(formats.bytes_for(each.stop - each.start) for each in pieces))
        self._places = list(zip(pieces, map(slice, [0, *stops], stops), strict=False))

    def bytes_for(self, size: int) -> int:
        return self._places[-1][1].stop

    def pack(self, values: Tensor, wire: Tensor) -> None:
        for row, bytes_ in zip(values, wire.zero_(), strict=True):
            for piece, place in self._places:
                self._formats.encode(row[piece], bytes_[place])
        values -= self.decode(wire, values.dtype)

    def decode(self, wire: Tensor, dtype: torch.dtype) -> Tensor:
        values = wire.new_zeros((len(wire), self._size), dtype=dtype)
        for row, bytes_ in zip(values, wire, strict=True):
            for piece, place in self._places:
                size = piece.stop - piece.start
                row[piece] = self._formats.decoded(self._formats.views(bytes_[place], size), size)
        return values


def checked_piece(values: object, size: int, name: str) -> Tensor:
    """Return what a user's function has made of a piece, if it has the piece's shape."""
    if not isinstance(values, Tensor) or values.shape != (size,):
        found = tuple(values.shape) if isinstance(values, Tensor) else type(values).__name__
        raise ValueError(f"{name} must return a tensor of shape ({size},), got {found}")
    return values


def _forms_of(parts: Sequence[Tensor]) -> _Forms:
    return [(each.shape, each.dtype) for each in parts]


def _room(shape: torch.Size, dtype: torch.dtype) -> int:
    return -(-shape.numel() * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
