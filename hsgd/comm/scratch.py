"""Working space for chunks. On a CPU it is reused: fresh pages cost more than filling them."""

from __future__ import annotations

import mmap
import weakref
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from hsgd.schedule.numbers import Form

#: The allocator reuses smaller buffers by itself.
_SMALLEST_POOLED = 2**15


class Scratch:
    """Lends out buffers for chunks and messages.

    Large ones on a CPU come from a pool, and go back to it when their last view is gone. The rest
    are left to torch's allocators.
    """

    def __init__(self) -> None:
        self._free: defaultdict[int, list[Any]] = defaultdict(list)
        self._lent: dict[int, weakref.ref[Any]] = {}

    def empty(self, rows: int, form: Form) -> Tensor:
        """Return an uninitialised tensor with so many rows of this form."""
        size = rows * form.size * form.dtype.itemsize
        if form.device.type != "cpu" or size < _SMALLEST_POOLED:
            return torch.empty(rows, form.size, dtype=form.dtype, device=form.device)
        return torch.frombuffer(self._lease(size), dtype=form.dtype).view(rows, form.size)

    def on_host(self, size: int, device: torch.device) -> Tensor:
        """Return host memory for bytes on their way to or from ``device``, pinned for a GPU."""
        if device.type == "cpu" and size >= _SMALLEST_POOLED:
            return torch.frombuffer(self._lease(size), dtype=torch.uint8)
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=device.type != "cpu")

    def clear(self) -> None:
        """Give the buffers that are not in use back to the system."""
        for free in self._free.values():
            free.clear()

    def _lease(self, size: int) -> memoryview:
        room = size_class(size)
        free, lent = self._free[room], self._lent
        # Unlike the allocator's, mapped pages go back to the system when they are dropped.
        buffer = free.pop() if free else mmap.mmap(-1, room, access=mmap.ACCESS_COPY)

        def give_back(_: object) -> None:
            del lent[id(buffer)]
            free.append(buffer)

        lease = memoryview(buffer)[:size]
        lent[id(buffer)] = weakref.ref(lease, give_back)
        return lease


def size_class(size: int) -> int:
    """Round ``size`` up to a power of two, so that buffers of similar sizes are interchangeable."""
    return 1 << (size - 1).bit_length()
