"""The weighted mean over a group's children, exact or compressed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hsgd.averaging.blocks import BLOCK, chunks
from hsgd.averaging.codecs import Codec
from hsgd.averaging.storage import Storage
from hsgd.transport.circle import Shards


class Senders(NamedTuple):
    """The children that contribute to a mean."""

    children: Sequence[int]
    shares: Sequence[float]
    #: Their positions among the local children.
    local: list[int]

    def select(self, rows: Tensor) -> Tensor:
        """Their rows, from one for each local child. No copy if all send."""
        return rows if len(self.local) == len(rows) else rows[self.local]


def exact_mean(shards: Shards, kept: Tensor, senders: Senders, dtype: torch.dtype) -> Tensor:
    """From (local children, kept, BLOCK) to (1, owned, BLOCK)."""
    rows = shards.collect(senders.select(kept), senders.children)
    mean = rows.new_empty((1, *rows.shape[1:]), dtype=dtype)
    shares = mean.new_tensor(senders.shares).view(-1, 1, 1)
    for part in chunks(rows):
        # Averaging the differences from one child returns equal values unchanged.
        first = rows[:1, part].to(dtype)
        differences = (rows[:, part] - first).mul_(shares)
        torch.add(first, differences.sum(0, keepdim=True), out=mean[:, part])
    return mean


class CompressedMean:
    """Two children swap their messages. With more, that traffic would grow with their number, so
    owners take the mean and compress it again, keeping that error for next time too.
    """

    def __init__(
        self, codec: Codec, shards: Shards, children: int, storage: Storage, dtype: torch.dtype
    ) -> None:
        self.codec, self._shards, self._dtype = codec, shards, dtype
        owned = shards.owned.stop - shards.owned.start
        self.error = storage.zeros((1, owned, BLOCK), dtype) if children > 2 else None

    def encode(self, values: Tensor, errors: Tensor, base: Tensor | None = None) -> Tensor:
        """The bytes for values - base + errors. What they miss becomes the new ``errors``."""
        wire = values.new_empty((*values.shape[:2], self.codec.width), dtype=torch.uint8)
        for part in chunks(values) if len(values) else ():
            change = values[:, part] if base is None else values[:, part] - base[:, part]
            self.codec.encode(errors[:, part].add_(change), wire[:, part])
        return wire

    def __call__(self, wire: Tensor, senders: Senders, onto: Tensor | None = None) -> Tensor:
        """From (local senders, kept, bytes) to (1, kept, BLOCK), added ``onto`` if given."""
        if self.error is None:
            return self._sum(self._shards.swap(wire, senders.children), senders.shares, onto)
        mean = self._sum(self._shards.collect(wire, senders.children), senders.shares, None)
        return self._sum(self._shards.spread(self.encode(mean, self.error)), [1.0], onto)

    def _sum(self, wire: Tensor, shares: Sequence[float], onto: Tensor | None) -> Tensor:
        shape = 1, wire.shape[1], BLOCK
        total = wire.new_empty(shape, dtype=self._dtype) if onto is None else onto
        factors = total.new_tensor(shares).view(-1, 1, 1)
        for part in chunks(wire):
            # Plain products and sums round alike on any machine, so the children stay identical.
            terms = self.codec.decode(wire[:, part], factors)
            if len(terms) > 1:
                terms = terms[0].add_(terms[1]) if len(terms) == 2 else terms.sum(0)
            (Tensor.copy_ if onto is None else Tensor.add_)(total[:, part], terms)
        return total
