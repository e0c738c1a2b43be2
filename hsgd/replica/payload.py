"""The tensors that a round combines, each with its rule."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from hsgd.comm.base import ChunkAssignment, Form
from hsgd.replica.chunks import Chunk, cut

_SMALL_TENSOR = 4096
_SMALL_TENSORS_AT_ONCE = 512


RULES = "mean", "mean_with_infinities", "one", "first"


class Kind(NamedTuple):
    """Tensors that travel together, as one flat run."""

    rule: str
    form: Form
    tensors: list[Tensor]


@dataclass(eq=False)
class Payload:
    """Tensors to combine in place. Each has a leading axis of local workers."""

    mean: list[Tensor] = field(default_factory=list)
    #: Also averaged, but infinite on purpose in places, as an attention mask is.
    mean_with_infinities: list[Tensor] = field(default_factory=list)
    #: Set to the value of the group's first worker that is not left out of the means.
    one: list[Tensor] = field(default_factory=list)
    #: Set to the value of the group's first worker. Of any dtype.
    first: list[Tensor] = field(default_factory=list)
    #: Of a model's: its parameters by slot, also those that rest, and its buffers by rule and name.
    parameters: list[Tensor] = field(default_factory=list)
    buffers: dict[str, Tensor] = field(default_factory=dict)
    #: A checksum of its tensors' shapes and dtypes.
    layout: int = 0
    _cuts: dict[object, list[Chunk]] = field(default_factory=dict, init=False, repr=False)

    @property
    def tensors(self) -> list[Tensor]:
        return [*self.mean, *self.mean_with_infinities, *self.one, *self.first]

    @cached_property
    def kinds(self) -> list[Kind]:
        found: dict[tuple[str, torch.dtype, torch.device], list[Tensor]] = {}
        for rule in RULES:
            for tensor in getattr(self, rule):
                found.setdefault((rule, tensor.dtype, tensor.device), []).append(tensor)
        return [
            Kind(rule, Form(sum(each.shape[1:].numel() for each in alike), dtype, device), alike)
            for (rule, dtype, device), alike in found.items()
        ]

    @cached_property
    def overlaps(self) -> bool:
        """Whether two of its tensors may share memory."""
        extents = sorted(_extent(each) for each in self.tensors if each.numel())
        return any(start < stop for (_, stop), (start, _) in pairwise(extents))

    def chunks(
        self, name: object, tensors: list[Tensor], assignments: Sequence[ChunkAssignment], unit: int
    ) -> list[Chunk]:
        """Of those of its ``tensors`` that go by this name. Making thousands of views takes longer
        than averaging them, so they are kept.
        """
        key = name, unit, tuple(assignment.stop for assignment in assignments)
        if key not in self._cuts:
            self._cuts[key] = cut(tensors, assignments, unit)
        return self._cuts[key]

    def nonfinite_rows(self) -> list[int]:
        """The local workers, by position, with NaN or infinity in ``mean``."""
        if all(
            torch.stack(
                [(each[0] if len(each) == 1 else torch.cat(each)).sum() for each in batches]
            )
            .isfinite()
            .all()
            for batches in self._batches.values()
        ):
            return []
        # A sum is the fastest look, but large finite values overflow it too.
        rows: set[int] = set()
        for tensor in (tensor.unsqueeze(1) for tensor in self.mean if tensor.numel()):
            rest = tuple(range(1, tensor.dim()))
            finite = tensor.amax(rest).isfinite() & tensor.amin(rest).isfinite()
            rows.update((~finite).nonzero().flatten().tolist())
        return sorted(rows)

    @cached_property
    def _batches(self) -> dict[torch.device, list[list[Tensor]]]:
        """``mean`` by device: large tensors alone, small ones in lists to be summed as one."""
        batches: dict[torch.device, list[list[Tensor]]] = {}
        small: dict[torch.device, list[Tensor]] = {}
        for tensor in self.mean:
            if tensor.numel() <= _SMALL_TENSOR and tensor.is_contiguous():
                small.setdefault(tensor.device, []).append(tensor.view(-1))
            else:
                batches.setdefault(tensor.device, []).append([tensor])
        for device, views in small.items():
            for start in range(0, len(views), _SMALL_TENSORS_AT_ONCE):
                batches.setdefault(device, []).append(views[start : start + _SMALL_TENSORS_AT_ONCE])
        return batches


def _extent(tensor: Tensor) -> tuple[int, int]:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize


def layout_checksum(*lists: Sequence[Tensor]) -> int:
    return zlib.crc32(repr([[(t.dtype, *t.shape) for t in each] for each in lists]).encode())
