"""The tensors that a transport is asked to combine."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

_SMALL_TENSOR = 4096
_SMALL_TENSORS_AT_ONCE = 512


@dataclass(eq=False)
class Payload:
    """Tensors to combine in place. Each has a leading axis of local workers."""

    mean: list[Tensor] = field(default_factory=list)
    #: Also averaged, but infinite on purpose in places, as an attention mask is.
    mean_with_infinities: list[Tensor] = field(default_factory=list)
    #: Set to the value of the group's first worker.
    first: list[Tensor] = field(default_factory=list)

    @property
    def tensors(self) -> list[Tensor]:
        return [*self.mean, *self.mean_with_infinities, *self.first]

    @cached_property
    def checksum(self) -> int:
        return layout_checksum(self.mean, self.mean_with_infinities, self.first)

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


def layout_checksum(*lists: Sequence[Tensor]) -> int:
    return zlib.crc32(repr([[(t.dtype, *t.shape) for t in each] for each in lists]).encode())


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32
