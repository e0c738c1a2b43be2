"""The flat layout of a range of parameters, such as one fragment's, in a level's state."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Collection, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from hsgd.comm.base import ChunkAssignment
from hsgd.replica.chunks import Chunk, cut, starts_of
from hsgd.schedule.numbers import BLOCK, PIECE, sum_dtype


class Span:
    """The parameters of ``model`` whose slots are in ``tensors``, laid end to end.

    Each is padded with zeros to whole blocks, so that no block's scale mixes two tensors.

    Attributes:
        starts: where each parameter begins in the span.
        size: the span's length, with the padding.
        offset: where the span begins in the whole model.
        dtype: the dtype in which its sums and state are kept.
    """

    def __init__(self, model: Sequence[Tensor], tensors: range) -> None:
        self.tensors = tensors
        self.shapes = [tensor.shape[1:] for tensor in self.of(model)]
        *self.starts, self.size = starts_of([shape.numel() for shape in self.shapes], BLOCK)
        self.offset = starts_of([t.shape[1:].numel() for t in model[: tensors.start]], BLOCK)[-1]
        self.dtype = sum_dtype(max((t.dtype for t in self.of(model)), key=lambda t: t.itemsize))

    def exact_dtype(self, model: Sequence[Tensor]) -> torch.dtype:
        """Return the narrowest dtype that holds every parameter exactly.

        It is worked out at each call, since users may change their parameters' dtypes.
        """
        first, *others = {tensor.dtype for tensor in self.of(model)}
        return self.dtype if others or first.itemsize > self.dtype.itemsize else first

    def parts_of(
        self, slots: Collection[int], assignments: Sequence[ChunkAssignment]
    ) -> dict[int, list[slice]]:
        """Return, by the number of each chunk, where in it the parameters in ``slots`` lie.

        Adjacent parameters share one slice.
        """
        runs: list[list[int]] = []
        extents = pairwise([*self.starts, self.size])
        for slot, (start, stop) in enumerate(extents, self.tensors.start):
            if slot in slots and runs and runs[-1][1] == start:
                runs[-1][1] = stop
            elif slot in slots:
                runs.append([start, stop])
        found: dict[int, list[slice]] = {}
        for start, stop in runs:
            first_chunk = bisect_right(assignments, start, key=lambda assignment: assignment.stop)
            for at in range(first_chunk, len(assignments)):
                if (first := assignments[at].start) >= stop:
                    break
                part = slice(max(start - first, 0), min(stop, assignments[at].stop) - first)
                found.setdefault(at, []).append(part)
        return found

    def piece_starts(self) -> list[int]:
        """Return where each piece begins. A piece is up to ``PIECE`` values of one tensor, which a
        user's codec or mean is given at once.
        """
        return [piece.start for piece in self.pieces_in(0, self.size)]

    def pieces_in(self, start: int, stop: int) -> list[slice]:
        """Return where the pieces lie in the chunk ``start:stop``, which must hold whole ones."""
        return [
            slice(at - start, min(at + PIECE, last) - start)
            for first, last in self._extents(start, stop)
            for at in range(max(first, start), min(last, stop), PIECE)
        ]

    def gaps_in(self, start: int, stop: int) -> list[slice]:
        """Return where the padding lies in the chunk ``start:stop``."""
        ends = (last - start for _, last in self._extents(start, stop) if last < stop)
        return [slice(end, end + -end % BLOCK) for end in ends if end % BLOCK]

    def _extents(self, start: int, stop: int) -> list[tuple[int, int]]:
        """Return the start and unpadded end of each tensor that reaches into ``start:stop``."""
        tensors = range(bisect_right(self.starts, start) - 1, bisect_left(self.starts, stop))
        return [(self.starts[at], self.starts[at] + self.shapes[at].numel()) for at in tensors]

    def of(self, model: Sequence[Tensor]) -> list[Tensor]:
        """Select this span's tensors from a list that has one for each slot."""
        return list(model[self.tensors.start : self.tensors.stop])

    def chunks(
        self, model: Sequence[Tensor], assignments: Sequence[ChunkAssignment]
    ) -> list[Chunk]:
        """Cut this span of the model into chunks. Any tensors shaped like the model will do."""
        return cut(self.of(model), assignments, BLOCK)
