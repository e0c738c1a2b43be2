"""A seeded order of a data set, any stretch of which can be computed without the rest."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

_ROUNDS = 6


def samples_at(places: NDArray[np.int64], size: int, seed: int | None) -> list[int]:
    """Find the samples at these places, which are numbered through all epochs.

    Each epoch is another permutation of ``range(size)``; with no ``seed``, the identity.

    >>> sorted(samples_at(np.arange(5, 10), 5, seed=0))
    [0, 1, 2, 3, 4]
    """
    epochs, samples = np.divmod(places, size)
    for epoch in np.unique(epochs).tolist() if seed is not None else ():
        keys = np.random.SeedSequence([seed or 0, epoch]).generate_state(_ROUNDS).astype(np.uint64)
        samples[epochs == epoch] = _permuted(samples[epochs == epoch].astype(np.uint64), size, keys)
    return list(map(int, samples))


def _permuted(
    values: NDArray[np.uint64], size: int, keys: NDArray[np.uint64]
) -> NDArray[np.uint64]:
    """Apply a Feistel network, again wherever it leaves the range (Black and Rogaway, 2002)."""
    half = np.uint64(max(((size - 1).bit_length() + 1) // 2, 1))
    mask, todo = np.uint64((1 << int(half)) - 1), np.arange(len(values))
    while len(todo):
        left, right = values[todo] >> half, values[todo] & mask
        for key in keys:
            mixed = (right + key) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
            left, right = right, left ^ ((mixed >> np.uint64(32)) & mask)
        values[todo] = (left << half) | right
        todo = todo[values[todo] >= size]
    return values
