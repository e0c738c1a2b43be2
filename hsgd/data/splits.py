"""Seeded ways to deal labelled samples to workers so that their data differ.

Each function returns one array of sample indices per worker. Every sample is dealt once.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hsgd.errors import require_int, require_positive

Indices = NDArray[np.int64]
Groups = Sequence[Sequence[int]]


def by_label(
    labels: ArrayLike, workers: int, classes_per_worker: int = 1, *, seed: int = 0
) -> list[Indices]:
    """Each worker holds few classes, and shares each evenly with the others that hold it.

    With one class a worker, classes rise with the worker's number. With too few workers for that,
    each takes a run of classes, so that none is left out.

    >>> [share.tolist() for share in by_label([1, 0, 2], workers=3)]
    [[1], [0], [2]]
    """
    classes = _shuffled_classes(labels, workers, np.random.default_rng(seed))
    if require_int("classes_per_worker", classes_per_worker, 1) > len(classes):
        raise ValueError(f"classes_per_worker is {classes_per_worker}, of {len(classes)} classes")
    slots = workers * classes_per_worker
    pairs = np.arange(max(slots, len(classes)))
    claims = np.zeros((len(classes), workers))
    claims[pairs * len(classes) // len(pairs), pairs * slots // len(pairs) % workers] = 1
    shares = _deal(classes, claims)
    if not all(len(share) for share in shares):
        raise ValueError(f"a class has too few samples to share among {workers} workers")
    return shares


def group_iid(
    labels: ArrayLike, groups: Groups, classes_per_worker: int = 1, *, seed: int = 0
) -> list[Indices]:
    """The shares of ``by_label``, dealt to the groups in turn, so that the groups are alike."""
    turns = {w: (at + 0.5) / len(group) for group in groups for at, w in enumerate(group)}
    return _in_order(labels, groups, sorted(turns, key=turns.__getitem__), classes_per_worker, seed)


def group_non_iid(
    labels: ArrayLike, groups: Groups, classes_per_worker: int = 1, *, seed: int = 0
) -> list[Indices]:
    """The same shares as ``group_iid``, but each group takes a run of them: the groups differ."""
    order = [worker for group in groups for worker in group]
    return _in_order(labels, groups, order, classes_per_worker, seed)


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


def _in_order(
    labels: ArrayLike, groups: Groups, order: Sequence[int], classes_per_worker: int, seed: int
) -> list[Indices]:
    listed = sorted(worker for group in groups for worker in group)
    if listed != list(range(len(listed))):
        raise ValueError(f"groups must hold each worker from 0 once, got {groups}")
    shares = by_label(labels, len(order), classes_per_worker, seed=seed)
    return [shares[position] for position in np.argsort(order)]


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
    ]
    return [np.concatenate(share) for share in zip(*parts, strict=True)]
