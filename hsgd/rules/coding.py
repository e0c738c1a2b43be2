"""How a stretch of changes is decoded and combined, under one level's options."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from hsgd.replica.span import Span
from hsgd.rules.codecs import CODECS, Coder, Draw, Exact, stacked
from hsgd.rules.mean import MEAN
from hsgd.rules.pieces import PieceCoder, PieceFormats
from hsgd.rules.signs import Signs
from hsgd.rules.transforms import Inputs, Transform, combining_transforms
from hsgd.rules.two_bits import TwoBits
from hsgd.schedule.level import Level
from hsgd.schedule.numbers import PIECE
from hsgd.schedule.recipes import Codec


@dataclass(frozen=True)
class Coding:
    """The codec and the combining transforms for one chunk, or for one tensor in a store.

    It is the ``Reducer`` that the back ends are given. Values are (rows, ``size``).
    """

    coder: Coder
    size: int
    dtype: torch.dtype
    transforms: Sequence[Transform] = ()
    #: Where the pieces of tensors lie, if the codec or a transform goes by pieces.
    pieces: Sequence[slice] = ()

    @property
    def wire_bytes(self) -> int:
        return self.coder.bytes_for(self.size)

    def drawn(self, *draws: Draw, has_zeros: bool = False) -> Coding:
        """Get ready for the rows' messages, as ``Coder.drawn`` describes."""
        return replace(self, coder=self.coder.drawn(draws, has_zeros))

    def decode(self, wire: Tensor, out: Tensor, onto: bool = False) -> Tensor:
        return self.coder.total([wire], [1.0], out, onto)

    def combine(
        self, wires: Sequence[Tensor], shares: Sequence[float], out: Tensor, onto: bool = False
    ) -> Tensor:
        if not self.transforms:
            return self.coder.total(wires, shares, out, onto)
        result = self.combine_decoded([self.coder.decode(stacked(wires), out.dtype)], shares)
        return out.add_(result) if onto else out.copy_(result)

    def combine_decoded(self, changes: Iterable[Tensor], shares: Sequence[float]) -> Tensor:
        """Combine changes that had to be decoded first, as their senders cut them differently."""
        if not self.transforms:
            return MEAN.of(changes, shares)
        rows = stacked(list(changes))
        result = torch.zeros_like(rows[:1])
        for piece in self.pieces:
            values = rows[:, piece]
            inputs = Inputs(changes=values, shares=rows.new_tensor(shares))
            for transform in self.transforms:
                values = transform.update(values, {}, inputs)
            result[0, piece] = values
        return result


def bytes_each(codec: str | Codec) -> float:
    """Return what a float32 value of a large tensor takes on the wire."""
    if codec == "int2":
        return TwoBits([slice(0, PIECE)], PIECE).bytes_for(PIECE) / PIECE
    if isinstance(codec, str):
        return (Signs() if codec == "sign" else CODECS[codec]).bytes_for(PIECE) / PIECE
    return PieceFormats(codec, torch.float32, torch.device("cpu")).bytes_for(PIECE) / PIECE


def codings_for(
    level: Level, span: Span, cuts: Sequence[tuple[int, int]], device: torch.device
) -> list[Coding]:
    """Make a ``Coding`` for each of these stretches of a span."""
    codec, transforms, codings = level.compress, combining_transforms(level), []
    formats = PieceFormats(codec, span.dtype, device) if isinstance(codec, Codec) else None
    for start, stop in cuts:
        pieces = span.pieces_in(start, stop) if level.by_pieces else []
        coder: Coder = Exact(span.dtype)
        if formats is not None:
            coder = PieceCoder(formats, pieces, stop - start)
        elif codec == "int2":
            coder = TwoBits(pieces, stop - start)
        elif codec == "sign":
            coder = Signs(span.gaps_in(start, stop))
        elif isinstance(codec, str):
            coder = CODECS[codec]
        codings.append(Coding(coder, stop - start, span.dtype, transforms, pieces))
    return codings
