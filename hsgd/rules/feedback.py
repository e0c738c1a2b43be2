"""The sender's half of a chain: error feedback, and then the codec."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from hsgd.replica.chunks import Rows
from hsgd.rules.codecs import cleared
from hsgd.rules.coding import Coding
from hsgd.rules.residual import Residual
from hsgd.rules.storage import Storage
from hsgd.schedule.numbers import Form


def _fresh(rows: int, form: Form) -> Tensor:
    return torch.empty(rows, form.size, dtype=form.dtype, device=form.device)


class ErrorFeedback:
    """Codes values together with what the codec missed last time, for each of ``rows`` senders.

    Each child has one for its change. Whoever compresses the children's mean again has another.
    Until ``init`` it keeps no residual, which suits a codec that misses nothing or is unbiased.
    """

    def __init__(self, rows: int = 1) -> None:
        self._rows = rows
        self.residual: Residual | None = None

    def init(self, size: int, dtype: torch.dtype, storage: Storage, narrow: bool = False) -> None:
        """Keep a residual of ``size`` values for each sender from now on."""
        self.residual = Residual(self._rows, size, dtype, storage, narrow)

    def update(
        self,
        coding: Coding,
        values: Tensor,
        place: slice,
        *,
        anchor: Tensor | None = None,
        senders: Rows | None = None,
        frozen: Sequence[slice] = (),
        keeps_zeros: bool = False,
        empty: Callable[[int, Form], Tensor] = _fresh,
    ) -> tuple[Tensor, Tensor | None]:
        """Code ``values - anchor``. Return the senders' bytes, and any new residuals of the rows.

        Args:
            coding: that of this stretch.
            values: a row for each possible sender.
            place: where the stretch lies in the residual.
            anchor: what the change is measured from, unless ``values`` is a change already.
            senders: the rows that send; by default, all. The others keep their residuals.
            frozen: parts of the stretch that must come to rest, and so keep no residual.
            keeps_zeros: whether the same holds for each zero among ``values``.
            empty: gives working space.
        """
        form = Form(coding.size, coding.dtype, values.device)
        senders = Rows(range(self._rows)) if senders is None else senders
        wire = empty(len(senders), Form(coding.wire_bytes, torch.uint8, values.device))
        if self.residual is None and coding.coder.encode_change(senders.of(values), anchor, wire):
            return wire, None
        if self.residual is None:
            residuals = empty(self._rows, form).zero_()
        else:
            room = empty(1, form) if self.residual.narrow else None
            residuals = cleared(self.residual.read(place, room), frozen)
        if keeps_zeros:
            residuals.masked_fill_(values == 0, 0)
        own = senders.of(residuals)
        coding.coder.encode(own, wire, senders.of(values), anchor)
        senders.put(residuals, own)
        cleared(residuals, frozen)
        if self.residual is not None:
            self.residual.write(place, residuals)
        return wire, residuals
