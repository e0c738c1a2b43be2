"""Seeded ways to deal labelled samples to workers so that their data differ.

Each function returns one array of sample indices per worker. No index is dealt twice.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hsgd.errors import require_int, require_positive

Indices = NDArray[np.int64]


def dirichlet(labels: ArrayLike, workers: int, alpha: float, *, seed: int = 0) -> list[Indices]:
    """Each class is shared out in Dirichlet(alpha) proportions (Hsu, Qi, Brown, 2019).

    A small ``alpha`` gives a strong skew. Every worker gets at least one sample.
    """
    require_positive("alpha", alpha)
    random = np.random.default_rng(seed)
    classes = _shuffled_classes(labels, workers, random)
    shares = _deal(classes, random.dirichlet(np.full(workers, alpha), len(classes)))
    for empty in [worker for worker, share in enumerate(shares) if not len(share)]:
        richest = int(np.argmax([len(share) for share in shares]))
        shares[empty], shares[richest] = shares[richest][:1], shares[richest][1:]
    return shares


def _shuffled_classes(
    labels: ArrayLike, workers: int, random: np.random.Generator
) -> list[Indices]:
    values = np.asarray(labels)
    if values.ndim != 1:
        raise ValueError(f"labels must have one dimension, got shape {values.shape}")
    if len(values) < require_int("workers", workers, 1):
        raise ValueError(f"cannot deal {len(values)} samples to {workers} workers")
    return [random.permutation(np.flatnonzero(values == each)) for each in np.unique(values)]


def _deal(classes: Sequence[Indices], claims: NDArray[np.float64]) -> list[Indices]:
    """Share out each class in proportion to ``claims[class, worker]``."""
    parts = [
        np.split(samples, np.round(np.cumsum(claim)[:-1] / claim.sum() * len(samples)).astype(int))
        for samples, claim in zip(classes, claims, strict=True)
        if claim.any()
    ]
    return [np.concatenate(share) for share in zip(*parts, strict=True)]
