"""Parameters as one run of equal blocks, and the local workers' rows of them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate, groupby, pairwise

import torch
from torch import Tensor

from hsgd.transport.payload import sum_dtype

#: Every tensor starts a new block, so a block's scale never mixes two tensors.
BLOCK = 64
_CHUNK_ELEMENTS = {"cpu": 2**17}  # what stays in a CPU's cache
_ACCELERATOR_CHUNK_ELEMENTS = 2**25

#: A tensor with a leading axis of local workers, or each one's row by its number.
Stacked = Tensor | Mapping[int, Tensor]


class Rows:
    """Some of the local workers, in a given order."""

    def __init__(self, rows: Sequence[int]) -> None:
        self.rows = list(rows)
        runs = ([row for _, row in run] for _, run in groupby(enumerate(rows), _run_key))
        self._runs = [slice(run[0], run[-1] + 1) for run in runs]

    def views(self, stacked: Stacked) -> list[Tensor]:
        if isinstance(stacked, Tensor):
            return [stacked[run] for run in self._runs]
        return [stacked[row] for row in self.rows]

    def copy(self, stacked: Stacked) -> Tensor:
        return torch.cat(self.views(stacked))

    def pairs(self, stacked: Stacked, values: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Views of these workers, each with its part of ``values``. One row stands for all."""
        views = self.views(stacked)
        if len(values) == 1:
            return ((view, values) for view in views)
        return zip(views, values.split([len(view) for view in views]), strict=True)


class Span:
    """The consecutive parameters ``tensors`` of a model, as blocks."""

    def __init__(self, model: Sequence[Tensor], tensors: range) -> None:
        self.tensors = tensors
        own = model[tensors.start : tensors.stop]
        self.shapes = [each.shape[1:] for each in own]
        self.starts = [0, *accumulate(map(_blocks_of, own))]
        self.blocks = self.starts.pop()
        #: Where it begins among the blocks of the whole model.
        self.offset = sum(map(_blocks_of, model[: tensors.start]))
        dtypes = {each.dtype for each in own}
        self.dtype = sum_dtype(max(dtypes, key=lambda each: each.itemsize))
        #: The narrowest that holds every parameter exactly.
        self.exact_dtype = dtypes.pop() if len(dtypes) == 1 else self.dtype
        ends = [stop for _, stop in pairwise([*self.starts, self.blocks])]
        self._padded = [e - 1 for e, s in zip(ends, self.shapes, strict=True) if s.numel() % BLOCK]

    def read(
        self, model: Sequence[Tensor], rows: Rows, device: torch.device, spare: Tensor | None = None
    ) -> Tensor:
        """A copy, as (rows, blocks, BLOCK), padded with zeros. In ``spare``, if that fits."""
        shape = len(rows.rows), self.blocks, BLOCK
        fits = spare is not None and spare.shape == shape and spare.dtype == self.dtype
        flat = (
            spare
            if spare is not None and fits
            else torch.empty(shape, dtype=self.dtype, device=device)
        )
        flat[:, self._padded] = 0
        for index, values in zip(self.tensors, self._views(flat), strict=True):
            for view, slot in rows.pairs(model[index], values):
                slot.copy_(view)
        return flat

    def write(
        self,
        model: Sequence[Tensor],
        rows: Rows,
        flat: Tensor,
        how: Callable[[Tensor, Tensor], object],
    ) -> None:
        for index, values in zip(self.tensors, self._views(flat), strict=True):
            for view, part in rows.pairs(model[index], values):
                how(view, part.to(view.device))

    def _views(self, flat: Tensor) -> Iterator[Tensor]:
        rows = flat.flatten(1)
        for start, shape in zip(self.starts, self.shapes, strict=True):
            yield rows.narrow(1, start * BLOCK, shape.numel()).view(len(rows), *shape)


def cut_evenly(sizes: Sequence[int], parts: int) -> list[range]:
    """Runs of about equal total size. None is empty while there are enough sizes."""
    totals, cuts = [0, *accumulate(sizes)], [0]
    for part in range(1, parts):
        first = min(cuts[-1] + 1, len(sizes))
        allowed = range(first, max(len(sizes) - (parts - part), first) + 1)
        goal = totals[cuts[-1]] + (totals[-1] - totals[cuts[-1]]) / (parts - part + 1)
        cuts.append(min((abs(totals[at] - goal), at) for at in allowed)[1])
    return [range(*pair) for pair in pairwise([*cuts, len(sizes)])]


def chunks(rows: Tensor) -> Iterator[slice]:
    """Stretches of the blocks of (rows, blocks, width), each small enough to work on at once."""
    elements = _CHUNK_ELEMENTS.get(rows.device.type, _ACCELERATOR_CHUNK_ELEMENTS)
    size = max(elements // (BLOCK * max(len(rows), 1)), 1)
    return (slice(start, start + size) for start in range(0, rows.shape[1], size))


def _blocks_of(stacked: Tensor) -> int:
    return math.ceil(stacked.shape[1:].numel() / BLOCK)


def _run_key(position_and_row: tuple[int, int]) -> int:
    return position_and_row[1] - position_and_row[0]
