"""A run's tensors as its description gives them, for a process that has no model."""

from __future__ import annotations

from collections.abc import Sequence

from hsgd.comm.store.documents import RunSpec, TensorFacts
from hsgd.schedule.numbers import sum_dtype
from hsgd.sites.tensor_io import ShardBox, dtype_named


def box_of(tensor: TensorFacts) -> ShardBox:
    """Describe a whole tensor as real numbers."""
    dtype = dtype_named(tensor.dtype)
    if dtype.is_complex:
        return ShardBox.all_of(tensor.name, (*tensor.shape, 2), dtype.to_real())
    return ShardBox.all_of(tensor.name, tensor.shape, dtype)


def fragments_of(run: RunSpec) -> list[list[TensorFacts]]:
    """List the trained tensors, by fragment."""
    fragments: dict[int, list[TensorFacts]] = {}
    for tensor in run.tensors:
        if tensor.place:
            fragments.setdefault(tensor.place[0], []).append(tensor)
    return [*fragments.values()]


def parameter_boxes(fragment: Sequence[TensorFacts]) -> list[ShardBox]:
    """Describe a fragment's tensors in the dtype of its anchor."""
    boxes = [box_of(tensor) for tensor in fragment]
    widest = sum_dtype(max((box.dtype for box in boxes), key=lambda dtype: dtype.itemsize))
    return [box._replace(dtype=widest) for box in boxes]


def buffers_of(run: RunSpec) -> dict[ShardBox, str]:
    """Describe the buffers that travel, each with its rule."""
    return {box_of(e): e.role for e in run.tensors if e.role not in ("base", "parameter")}
