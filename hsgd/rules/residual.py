"""Error feedback: what compression has held back from each local child, and will send next time."""

from __future__ import annotations

import torch
from torch import Tensor

from hsgd.rules.codecs import Integers
from hsgd.rules.storage import Storage
from hsgd.schedule.numbers import BLOCK

_NARROW = Integers(16)


class Residual:
    """Stores the error feedback of ``rows`` senders, with ``size`` values each.

    A ``narrow`` one keeps 16 bits a value, to make room for an overlapped round's copy of the
    model. That misses 2**-20 of a block's largest change at worst, as float32's own rounding does
    for a change of a sixteenth of the weights.
    """

    def __init__(
        self, rows: int, size: int, dtype: torch.dtype, storage: Storage, narrow: bool = False
    ) -> None:
        self._dtype, self.narrow = dtype, narrow
        self._width = _NARROW.width if narrow else BLOCK
        #: Its shape is (rows, blocks, width), where a block is values or, if narrow, bytes.
        self.stored = storage.zeros(
            (rows, size // BLOCK, self._width), torch.uint8 if narrow else dtype
        )

    def read(self, part: slice, out: Tensor | None = None) -> Tensor:
        """Return a part's values, to be changed in place and then passed to ``write``.

        They are a view or, if the residual is narrow, a decoded copy, which may be put in ``out``.
        """
        stored = self._part(part)
        if not self.narrow:
            return stored
        if out is None or len(stored) > 1:
            return _NARROW.decode(stored, self._dtype)
        return _NARROW.total([stored], [1.0], out)

    def write(self, part: slice, values: Tensor) -> None:
        """Store the values that ``read`` returned. Do not use them again: this may spoil them."""
        if self.narrow:
            _NARROW.encode(values, self._part(part))

    def load(self, saved: Tensor) -> None:
        """Load the ``stored`` tensor of a saved residual, whether that one was narrow or not."""
        if saved.shape == self.stored.shape:
            self.stored.copy_(saved)
        elif self.narrow:
            _NARROW.encode_blocks(saved.to(self.stored.device, copy=True), self.stored)
        else:
            self.stored.copy_(_NARROW.decode_blocks(saved, saved.new_ones(1, dtype=self._dtype)))

    def _part(self, part: slice) -> Tensor:
        return self.stored[:, part.start // BLOCK : part.stop // BLOCK].flatten(1)
