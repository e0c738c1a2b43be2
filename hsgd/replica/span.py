"""Consecutive parameters as one flat run of blocks."""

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
    """The parameters ``tensors`` of a model, each padded with zeros to whole blocks."""

    def __init__(self, model: Sequence[Tensor], tensors: range) -> None:
        self.tensors = tensors
        self.shapes = [each.shape[1:] for each in self.of(model)]
        *self.starts, self.size = starts_of([shape.numel() for shape in self.shapes], BLOCK)
        #: Where it begins in the whole model.
        self.offset = starts_of([e.shape[1:].numel() for e in model[: tensors.start]], BLOCK)[-1]
        self.dtype = sum_dtype(max((e.dtype for e in self.of(model)), key=lambda e: e.itemsize))

    def exact_dtype(self, model: Sequence[Tensor]) -> torch.dtype:
        """The narrowest that holds every parameter exactly. Users may change theirs."""
        first, *others = {each.dtype for each in self.of(model)}
        return self.dtype if others or first.itemsize > self.dtype.itemsize else first

    def parts_of(
        self, slots: Collection[int], assignments: Sequence[ChunkAssignment]
    ) -> dict[int, list[slice]]:
        """By chunk, where in it these parameters lie. Neighbours are joined."""
        runs: list[list[int]] = []
        for slot, (start, stop) in enumerate(
            pairwise([*self.starts, self.size]), self.tensors.start
        ):
            if slot in slots and runs and runs[-1][1] == start:
                runs[-1][1] = stop
            elif slot in slots:
                runs.append([start, stop])
        found: dict[int, list[slice]] = {}
        for start, stop in runs:
            for at in range(
                bisect_right(assignments, start, key=lambda assignment: assignment.stop),
                len(assignments),
            ):
                if (first := assignments[at].start) >= stop:
                    break
                part = slice(max(start - first, 0), min(stop, assignments[at].stop) - first)
                found.setdefault(at, []).append(part)
        return found

    def piece_starts(self) -> list[int]:
        return [
            at for first, last in self._extents(0, self.size) for at in range(first, last, PIECE)
        ]

    def pieces_in(self, start: int, stop: int) -> list[slice]:
        """Where they lie in a chunk that holds whole ones."""
        return [
            slice(at - start, min(at + PIECE, last) - start)
            for first, last in self._extents(start, stop)
            for at in range(max(first, start), min(last, stop), PIECE)
        ]

    def gaps_in(self, start: int, stop: int) -> list[slice]:
        """Where the padding lies in a chunk."""
        ends = (last - start for _, last in self._extents(start, stop) if last < stop)
        return [slice(end, end + -end % BLOCK) for end in ends if end % BLOCK]

    def _extents(self, start: int, stop: int) -> list[tuple[int, int]]:
        """Of the tensors that reach into this stretch."""
        tensors = range(bisect_right(self.starts, start) - 1, bisect_left(self.starts, stop))
        return [(self.starts[at], self.starts[at] + self.shapes[at].numel()) for at in tensors]

    def of(self, model: Sequence[Tensor]) -> list[Tensor]:
        return list(model[self.tensors.start : self.tensors.stop])

    def chunks(
        self, model: Sequence[Tensor], assignments: Sequence[ChunkAssignment]
    ) -> list[Chunk]:
        """Of the model, or of any tensors that are shaped like it."""
        return cut(self.of(model), assignments, BLOCK)
