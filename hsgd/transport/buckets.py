"""Cutting tensors into messages of bounded size, and the buffers that carry them."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from hsgd.transport.payload import Payload, sum_dtype

#: A tensor up to this size is written only once all of its mean has arrived. Holding back more
#: would break the bound on extra memory, so larger tensors are written in parts of this size.
WHOLE_WRITE_BYTES = 64 * 2**20


class Rule(enum.Enum):
    """The fields of ``Payload``."""

    MEAN = "mean"
    MEAN_WITH_INFINITIES = "mean_with_infinities"
    FIRST = "first"


@dataclass
class Bucket:
    """Views of the user's tensors that travel as one message."""

    pieces: list[Tensor]
    rule: Rule
    #: Whether the buckets up to this one may now be written to their tensors.
    ends_write: bool = True

    def __post_init__(self) -> None:
        self.dtype, self.device = self.pieces[0].dtype, self.pieces[0].device
        self.sizes = [piece.numel() for piece in self.pieces]
        self.numel = sum(self.sizes)
        self._flat = all(piece.dim() == 1 for piece in self.pieces)

    def as_one_view(self, device: torch.device) -> Tensor | None:
        """The bucket's values without a copy, where they lie in one run of memory."""
        usable = len(self.pieces) == 1 and self._flat and self.device == device
        return self.pieces[0] if usable and self.pieces[0].is_contiguous() else None

    def read_into(self, buffer: Tensor) -> Tensor:
        if self._flat and self.device == buffer.device:
            return torch.cat(self.pieces, out=buffer)
        torch._foreach_copy_(self._slots(buffer), self.pieces)
        return buffer

    def write_from(self, buffer: Tensor) -> None:
        if self._flat and self.device == buffer.device and len(self.pieces) > 1:
            torch.split_with_sizes_copy(buffer, self.sizes, out=self.pieces)
        else:
            torch._foreach_copy_(self.pieces, self._slots(buffer))

    def _slots(self, buffer: Tensor) -> list[Tensor]:
        return [
            slot if piece.dim() == 1 else slot.view(piece.shape)
            for slot, piece in zip(buffer.split_with_sizes(self.sizes), self.pieces, strict=True)
        ]


def working_bytes(payload: Payload) -> int:
    return sum(t.numel() * _item_bytes(t.dtype, rule) for rule, t in _tensors(payload))


def cut(payload: Payload, bucket_bytes: int) -> list[Bucket]:
    """Buckets that cover each element once. Large tensors are sliced; small ones are packed."""
    buckets: list[Bucket] = []
    packs: dict[tuple[Rule, torch.dtype, str], tuple[list[Tensor], int]] = {}
    for rule, tensor in _tensors(payload):
        size = tensor.numel()
        capacity = max(bucket_bytes // _item_bytes(tensor.dtype, rule), 1)
        if 2 * size > capacity:
            buckets += _slices(tensor, rule, capacity)
        elif size:
            kind = rule, tensor.dtype, tensor.device.type
            pieces, filled = packs.get(kind, ([], 0))
            if filled + size > capacity:
                buckets.append(Bucket(pieces, rule))
                pieces, filled = [], 0
            pieces.append(tensor.view(-1) if tensor.is_contiguous() else _writable(tensor))
            packs[kind] = pieces, filled + size
    return buckets + [Bucket(pieces, rule) for (rule, *_), (pieces, _) in packs.items()]


def views_of_range(tensor: Tensor, start: int, stop: int) -> list[Tensor]:
    """Views of elements ``start:stop`` in row-major order, whatever the tensor's strides."""
    if tensor.is_contiguous():
        return [tensor.view(-1)[start:stop]]
    row = tensor.numel() // len(tensor)
    first, last = -(-start // row), stop // row
    if first > last:
        return views_of_range(tensor[last], start - last * row, stop - last * row)
    head = views_of_range(tensor[first - 1], start % row, row) if start % row else []
    whole_rows = [tensor[first:last]] if first < last else []
    tail = views_of_range(tensor[last], 0, stop % row) if stop % row else []
    return head + whole_rows + tail


def _slices(tensor: Tensor, rule: Rule, capacity: int) -> Iterator[Bucket]:
    total = tensor.numel()
    size = math.ceil(total / math.ceil(total / capacity))
    per_write = math.ceil(WHOLE_WRITE_BYTES / (size * _item_bytes(tensor.dtype, rule)))
    for number, start in enumerate(range(0, total, size), 1):
        stop = min(start + size, total)
        pieces = [_writable(view) for view in views_of_range(tensor, start, stop)]
        yield Bucket(pieces, rule, ends_write=stop == total or number % per_write == 0)


def _writable(view: Tensor) -> Tensor:
    if 0 in view.stride() and not view.is_contiguous():
        raise ValueError(
            f"cannot write to an expanded tensor (shape {tuple(view.shape)}): its elements share "
            "memory. Call .contiguous() on it."
        )
    return view


def _tensors(payload: Payload) -> Iterator[tuple[Rule, Tensor]]:
    return ((rule, tensor) for rule in Rule for tensor in getattr(payload, rule.value))


def _item_bytes(dtype: torch.dtype, rule: Rule) -> int:
    return dtype.itemsize if rule is Rule.FIRST else sum_dtype(dtype).itemsize


class BufferPool:
    """Equal buffers, reused from round to round: fresh pages cost more than the copy into them."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._bytes = 0
        self._free: list[Tensor] = []
        self._lent: dict[int, Tensor] = {}

    def reserve(self, buffer_bytes: int) -> None:
        size = 16 * math.ceil(buffer_bytes / 16)
        if size > self._bytes:
            self.clear()
            self._bytes = size

    def take(self, numel: int, dtype: torch.dtype) -> Tensor:
        if not self._free:
            # A buffer made inside the user's inference_mode could not be written outside it.
            with torch.inference_mode(False):
                self._free.append(torch.empty(self._bytes, dtype=torch.uint8, device=self.device))
        buffer = self._free.pop()
        self._lent[buffer.data_ptr()] = buffer
        return buffer.view(dtype)[:numel]

    def lent(self, tensor: Tensor) -> bool:
        return tensor.data_ptr() in self._lent

    def give_back(self, tensor: Tensor) -> None:
        """Does nothing to a view of the user's tensor."""
        if self.lent(tensor):
            self._free.append(self._lent.pop(tensor.data_ptr()))

    def clear(self) -> None:
        self._free.clear()
        self._lent.clear()
