"""A model's tensors as one long vector per worker, read in blocks of bounded size, or sketched."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from hsgd.replica.base import Shard
from hsgd.schedule.numbers import sum_dtype

_BLOCK_ELEMENTS = 2**21


def blocks(tensors: Sequence[Tensor]) -> Iterator[Tensor]:
    """Copies of shape (local workers, columns) that together hold every element once."""
    workers, device = len(tensors[0]), tensors[0].device
    dtype = max((sum_dtype(tensor.dtype) for tensor in tensors), key=lambda each: each.itemsize)
    width = max(_BLOCK_ELEMENTS // workers, 1)
    pieces: list[Tensor] = []
    filled = 0
    for tensor in (tensor for tensor in tensors if tensor.numel()):
        for piece in tensor.reshape(workers, -1).split(width, dim=1):
            if filled + piece.shape[1] > width:
                yield torch.cat(pieces, dim=1)
                pieces, filled = [], 0
            pieces.append(piece.to(device, dtype))
            filled += piece.shape[1]
    if pieces:
        yield torch.cat(pieces, dim=1)


def sketched(
    shards: list[Shard], size: int, seed: Sequence[int], scale: Tensor | None, copy: bool = False
) -> list[Shard]:
    """At most ``size`` numbers for each way of sharding, divided by ``scale``. Size 0 keeps all."""
    result = []
    for spread_over in dict.fromkeys(shard.spread_over for shard in shards):
        tensors = [shard.values for shard in shards if shard.spread_over == spread_over]
        if 0 < size < sum(tensor[0].numel() for tensor in tensors):
            tensors = [count_sketch(blocks(tensors), size, seed)]
        elif copy:
            tensors = [each.clone() for each in tensors]
        if scale is not None:
            tensors = [each.to(sum_dtype(each.dtype)) / scale.to(each.device) for each in tensors]
        result += [Shard(each, spread_over) for each in tensors]
    return result


def count_sketch(vector: Iterable[Tensor], size: int, seed: Sequence[int]) -> Tensor:
    """A CountSketch (Charikar, Chen, Farach-Colton, 2002) of a vector given in blocks.

    It is linear, so the mean of sketches is the sketch of the mean, and it keeps squared distances
    with a relative standard deviation of about sqrt(2 / size).
    """
    random = np.random.default_rng(list(seed))  # torch's global generator belongs to training
    total = None
    for block in vector:
        columns = block.shape[-1]
        signs = _signs(columns, int(random.integers(2**31)), block.dtype, block.device)
        padded = torch.nn.functional.pad(block * signs, (0, -columns % size))
        folded = padded.unflatten(-1, (-1, size)).sum(-2).roll(int(random.integers(size)), -1)
        total = folded if total is None else total + folded
    assert total is not None, "only a vector longer than the sketch is sketched"
    return total


def _signs(count: int, key: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Drawn on the device, by hashing a counter: its own generator differs between makes."""
    words = torch.arange(key, key + count // 8 + 1, device=device)
    for multiplier in (0x7FEB352D, 0x46CA68B5, 0x2C1B3C6D):  # odd, and too small to overflow
        words = (words ^ (words >> 15)).mul_(multiplier).bitwise_and_(2**32 - 1)
    bits = torch.arange(256, device=device).unsqueeze(1) >> torch.arange(8, device=device) & 1
    return (2 * bits - 1).to(dtype).index_select(0, words >> 24).flatten()[:count]
