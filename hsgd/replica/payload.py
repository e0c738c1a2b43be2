"""The tensors that a round combines, each with its rule."""

from __future__ import annotations

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from hsgd.comm.base import ChunkAssignment
from hsgd.replica.chunks import Chunk, cut
from hsgd.schedule.numbers import Form

_SMALL_TENSOR = 4096
_SMALL_TENSORS_AT_ONCE = 512


RULES = "mean", "mean_with_infinities", "one", "first"


class Kind(NamedTuple):
    """Tensors with the same rule, dtype and device, which travel together as one flat run."""

    rule: str
    form: Form
    tensors: list[Tensor]


@dataclass(eq=False)
class Payload:
    """The tensors that a round combines in place. Each has a leading axis of local workers.

    Attributes:
        mean: these are averaged.
        mean_with_infinities: these are averaged too, but may be infinite on purpose in places, as
            an attention mask is.
        one: these get the values of the group's first worker that is not left out of the means.
        first: these get the values of the group's first worker, and may have any dtype.
        parameters: in a model's payload, its parameters by slot, including those that rest.
        buffers: in a model's payload, its buffers under names of the form "<rule>/<name>".
        layout: a checksum of the shapes and dtypes, which members compare in the handshake.
    """

    mean: list[Tensor] = field(default_factory=list)
    mean_with_infinities: list[Tensor] = field(default_factory=list)
    one: list[Tensor] = field(default_factory=list)
    first: list[Tensor] = field(default_factory=list)
    parameters: list[Tensor] = field(default_factory=list)
    buffers: dict[str, Tensor] = field(default_factory=dict)
    layout: int = 0
    _cuts: dict[object, list[Chunk]] = field(default_factory=dict, init=False, repr=False)

    @property
    def tensors(self) -> list[Tensor]:
        """All tensors that are combined, whatever their rule."""
        return [*self.mean, *self.mean_with_infinities, *self.one, *self.first]

    @cached_property
    def kinds(self) -> list[Kind]:
        """The tensors, grouped by rule, dtype and device."""
        found: dict[tuple[str, torch.dtype, torch.device], list[Tensor]] = {}
        for rule in RULES:
            for tensor in getattr(self, rule):
                found.setdefault((rule, tensor.dtype, tensor.device), []).append(tensor)
        return [
            Kind(rule, Form(sum(t.shape[1:].numel() for t in alike), dtype, device), alike)
            for (rule, dtype, device), alike in found.items()
        ]

    @cached_property
    def overlaps(self) -> bool:
        """Whether two of its tensors may share memory."""
        extents = sorted(_extent(tensor) for tensor in self.tensors if tensor.numel())
        return any(start < stop for (_, stop), (start, _) in pairwise(extents))

    def chunks(
        self, name: object, tensors: list[Tensor], assignments: Sequence[ChunkAssignment], unit: int
    ) -> list[Chunk]:
        """Cut some of this payload's ``tensors`` into chunks, and cache those under ``name``.

        Making thousands of views takes longer than averaging them. A name must always stand for the
        same tensors.
        """
        key = name, unit, tuple(assignment.stop for assignment in assignments)
        if key not in self._cuts:
            self._cuts[key] = cut(tensors, assignments, unit)
        return self._cuts[key]

    def nonfinite_rows(self) -> list[int]:
        """Return the rows of the local workers that have a NaN or an infinity in ``mean``."""
        sums_by_device = (
            [(batch[0] if len(batch) == 1 else torch.cat(batch)).sum() for batch in batches]
            for batches in self._batches.values()
        )
        if all(math.isfinite(_total(sums)) for sums in sums_by_device):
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
        """The tensors of ``mean`` by device, in lists that are each summed at once.

        A large tensor is alone in its list, and small ones share one.
        """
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


def _total(sums: list[Tensor]) -> float:
    """Add numbers up. An accelerator is asked only once, since each answer makes the host wait."""
    return sum(map(float, sums)) if sums[0].is_cpu else float(torch.stack(sums).sum())


def _extent(tensor: Tensor) -> tuple[int, int]:
    """Return the range of addresses in which a tensor's values lie."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize


def layout_checksum(*lists: Sequence[Tensor]) -> int:
    """Return a checksum of these tensors' shapes and dtypes, for a handshake's header."""
    return zlib.crc32(repr([[(t.dtype, *t.shape) for t in tensors] for tensors in lists]).encode())
