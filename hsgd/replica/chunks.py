"""Treating a list of tensors as one flat run of values that is cut into chunks, without copying it.

Every tensor here has a leading axis of local workers.
"""

from __future__ import annotations

import bisect
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from hsgd._torch import copy_each
from hsgd.comm.base import ChunkAssignment
from hsgd.schedule.numbers import Form

#: A tensor up to this size is written only once all of its result has arrived. Holding back more
#: would break the bound on extra memory, so larger tensors are written in parts of this size.
WHOLE_WRITE_BYTES = 64 * 2**20


class Rows:
    """Selects some of the local workers, in a given order, along a tensor's leading axis."""

    def __init__(self, rows: Sequence[int]) -> None:
        self.rows = list(rows)
        start = self.rows[0] if self.rows else 0
        self._is_run = self.rows == list(range(start, start + len(rows)))
        run = slice(start, start + len(rows))
        self.index = run if self._is_run else torch.tensor(self.rows, device="cpu")

    def __len__(self) -> int:
        return len(self.rows)

    def are_all_of(self, stacked: Tensor) -> bool:
        """Return whether these are all of the tensor's rows, in their own order."""
        return self._is_run and len(self.rows) == stacked.shape[0]

    def of(self, stacked: Tensor) -> Tensor:
        """Return these rows of a tensor. That is a view only if they are consecutive, so ``put``
        back whatever is changed.
        """
        return stacked if self.are_all_of(stacked) else stacked[self.index]

    def put(self, stacked: Tensor, values: Tensor, add: bool = False) -> None:
        """Write or ``add`` ``values`` to these rows. A single row of values is used for all."""
        if add:
            values = self.of(stacked).add_(values.to(stacked.device))
        if values is not stacked:
            stacked[self.index] = values if self._is_run else values.to(stacked)


class Chunk:
    """Views of the parts of tensors that make up one chunk. An integer part is that much padding.

    Attributes:
        pieces: the views, without the padding.
        finished: how many of the first pieces belong to tensors that end in this chunk.
    """

    def __init__(self, parts: Sequence[Tensor | int], finished: int) -> None:
        self._sizes = [p if isinstance(p, int) else p.numel() // p.shape[0] for p in parts]
        self._parts = parts
        self._all_2d = all(isinstance(part, Tensor) and part.dim() == 2 for part in parts)
        self.pieces = [part for part in parts if isinstance(part, Tensor)]
        self.finished = finished
        kinds = {(piece.dtype, piece.device, piece.dim()) for piece in self.pieces}
        uniform = len(kinds) == 1 and len(parts) == len(self.pieces)
        self._flat_kind = kinds.pop() if uniform else None

    def read(self, rows: Rows, form: Form, empty: Callable[[int, Form], Tensor]) -> Tensor:
        """Return the values as (rows, size), in space from ``empty`` if they must be copied.

        Otherwise the result is a view of the model, so do not write to it.
        """
        if self._flat_kind != (form.dtype, form.device, 2):
            return self.read_into(rows, empty(len(rows), form))
        if len(self.pieces) == 1:
            return rows.of(self.pieces[0])
        return torch.cat(self._rows_of_pieces(rows), dim=1, out=empty(len(rows), form))

    def read_into(self, rows: Rows, out: Tensor) -> Tensor:
        """Copy the chunk's values to ``out``, with zeros for the padding, and return that."""
        if len(self.pieces) < len(self._parts):
            out.zero_()
        copy_each(self.slots(out), self._rows_of_pieces(rows))
        return out

    def slots(self, values: Tensor) -> list[Tensor]:
        """Split ``values``, of shape (rows, size), into views that are shaped like the pieces."""
        slots = values.split_with_sizes(self._sizes, 1) if len(self._sizes) > 1 else [values]
        if self._all_2d:
            return list(slots)
        return [
            slot if part.dim() == 2 else slot.view(-1, *part.shape[1:])
            for slot, part in zip(slots, self._parts, strict=True)
            if isinstance(part, Tensor)
        ]

    def write(self, rows: Rows, values: Tensor, add: bool = False) -> None:
        """Write or ``add`` ``values``, of shape (rows, size), to the tensors."""
        _write(rows, self.pieces, self.slots(values), add)

    def _rows_of_pieces(self, rows: Rows) -> list[Tensor]:
        return self.pieces if rows.are_all_of(self.pieces[0]) else [*map(rows.of, self.pieces)]


class Writer:
    """Writes a round's results to the tensors, each only once all of its result has arrived.

    So a failure between two chunks leaves each tensor either old or finished, unless it is larger
    than ``WHOLE_WRITE_BYTES``. Nothing is written before the ``first_write``-th chunk. Where
    tensors share memory that must be the last chunk, or a later read would see an earlier result.
    """

    def __init__(self, rows: Rows, first_write: int = 0) -> None:
        self._rows, self._waiting = rows, first_write
        self._pieces: list[Tensor] = []
        self._slots: list[Tensor] = []
        self._bytes = 0

    def write(self, chunk: Chunk, values: Tensor) -> None:
        """Take the result for the next chunk. ``values`` may be kept, and so must not change."""
        self._waiting -= 1
        slots, done = chunk.slots(values), chunk.finished * (self._waiting <= 0)
        if done:
            self._flush(chunk.pieces[:done], slots[:done])
        self._pieces += chunk.pieces[done:]
        self._slots += slots[done:]
        self._bytes += sum(slot.numel() for slot in slots[done:]) * max(values.itemsize, 4)
        if self._bytes >= WHOLE_WRITE_BYTES and self._waiting <= 0:
            self._flush([], [])

    def _flush(self, pieces: list[Tensor], slots: list[Tensor]) -> None:
        # The newest first: those are still in the cache.
        _write(self._rows, pieces + self._pieces[::-1], slots + self._slots[::-1], False)
        self._pieces, self._slots, self._bytes = [], [], 0


def _write(rows: Rows, pieces: list[Tensor], slots: list[Tensor], add: bool) -> None:
    if rows.are_all_of(pieces[0]) and not add:
        copy_each(pieces, slots)
    else:
        for piece, slot in zip(pieces, slots, strict=True):
            rows.put(piece, slot, add)


def starts_of(sizes: Sequence[int], unit: int) -> list[int]:
    """Return where each tensor begins, padded to a multiple of ``unit``, and then the total."""
    return [0, *accumulate(-(-size // unit) * unit for size in sizes)]


def cut(
    tensors: Sequence[Tensor], assignments: Sequence[ChunkAssignment], unit: int = 1
) -> list[Chunk]:
    """Return the ``Chunk`` of each assignment, with every tensor padded to a multiple of ``unit``.

    Together the chunks hold each value once.
    """
    sizes = [tensor.numel() // tensor.shape[0] for tensor in tensors]
    starts, chunks = starts_of(sizes, unit), []
    for start, stop, *_ in assignments:
        parts: list[Tensor | int] = []
        finished = count = 0
        for at in range(bisect.bisect_right(starts, start) - 1, bisect.bisect_left(starts, stop)):
            first, last = max(start - starts[at], 0), min(stop - starts[at], sizes[at])
            views = _views_of_range(tensors[at], first, last) if first < last else []
            padding = min(stop, starts[at + 1]) - starts[at] - last
            parts += [*views, padding] if padding else views
            count += len(views)
            finished = count if last == sizes[at] else finished
        chunks.append(Chunk(parts, finished))
    return chunks


def cut_evenly(sizes: Sequence[int], parts: int) -> list[range]:
    """Divide ``sizes`` into ``parts`` consecutive runs with about equal totals, as for fragments.

    No run is empty while there are enough sizes.
    """
    totals, cuts = [0, *accumulate(sizes)], [0]
    for part in range(1, parts):
        first = min(cuts[-1] + 1, len(sizes))
        allowed = range(first, max(len(sizes) - (parts - part), first) + 1)
        goal = totals[cuts[-1]] + (totals[-1] - totals[cuts[-1]]) / (parts - part + 1)
        cuts.append(min((abs(totals[at] - goal), at) for at in allowed)[1])
    return [range(*pair) for pair in pairwise([*cuts, len(sizes)])]


def _views_of_range(stacked: Tensor, start: int, stop: int) -> list[Tensor]:
    """Return views of each worker's values ``start:stop`` in row-major order, for any strides."""
    if stacked[0].is_contiguous():
        return [stacked.view(len(stacked), -1)[:, start:stop]]
    axes = zip(stacked.stride(), stacked.shape, strict=True)
    if any(not step and size > 1 for step, size in axes):
        raise ValueError(
            f"cannot write to an expanded tensor (shape {tuple(stacked.shape[1:])}): its elements "
            "share memory. Call .contiguous() on it."
        )
    row = stacked[0, 0].numel()
    first, last = -(-start // row), stop // row
    if first > last:
        return _views_of_range(stacked[:, last], start - last * row, stop - last * row)
    head = _views_of_range(stacked[:, first - 1], start % row, row) if start % row else []
    whole_rows = [stacked[:, first:last]] if first < last else []
    tail = _views_of_range(stacked[:, last], 0, stop % row) if stop % row else []
    return head + whole_rows + tail
