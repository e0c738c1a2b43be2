"""How one level codes and combines the changes of each chunk of a span."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from hsgd.replica.span import Span
from hsgd.rules import pieces
from hsgd.rules.codecs import CODECS, Coder, Exact, Padded, stacked
from hsgd.schedule.level import Level
from hsgd.schedule.recipes import Codec


class Coding:
    def __init__(
        self, level: Level, span: Span, cuts: Sequence[tuple[int, int]], device: torch.device
    ) -> None:
        codec, self._rule = level.compress, pieces.rule_for(level.aggregate, level.adaptive_rate)
        self._pieces = [span.pieces_in(*cut) for cut in cuts] if level.by_pieces else []
        self.has_rule = self._rule is not None
        #: By chunk.
        self.coders: list[Coder]
        if isinstance(codec, Codec):
            formats, sizes = (
                pieces.PieceFormats(codec, span.dtype, device),
                [b - a for a, b in cuts],
            )
            self.coders = [
                pieces.PieceCoder(formats, *each) for each in zip(self._pieces, sizes, strict=True)
            ]
        elif codec == "sign":
            self.coders = [Padded(CODECS[codec], span.gaps_in(*cut)) for cut in cuts]
        else:
            self.coders = [CODECS[codec] if codec else Exact(span.dtype)] * len(cuts)
        pairs = zip(self.coders, cuts, strict=True)
        self.bytes_each = sum(each.bytes_for(b - a) for each, (a, b) in pairs) / max(span.size, 1)

    def combined(
        self,
        at: int,
        wires: Sequence[Tensor],
        shares: Sequence[float],
        out: Tensor,
        onto: bool = False,
    ) -> Tensor:
        """The children's changes as one, in ``out`` or added ``onto`` it."""
        if self._rule is None:
            return self.coders[at].total(wires, shares, out, onto)
        result = self.by_rule(at, self.coders[at].decode(stacked(wires), out.dtype), shares)
        return out.add_(result) if onto else out.copy_(result)

    def by_rule(self, at: int, changes: Tensor, shares: Sequence[float]) -> Tensor:
        assert self._rule is not None
        room = torch.empty_like(changes[:1])
        return pieces.aggregated(self._rule, changes, shares, self._pieces[at], room)
