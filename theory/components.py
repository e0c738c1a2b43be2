"""The orthogonal parts of the workers' deviation from their mean: one for each group."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hsgd import Group, Hierarchy


@dataclass(frozen=True)
class Component:
    """How a group's children differ from one another."""

    #: The group's period: each of its rounds makes this part zero.
    period: int
    #: Its number of children less one.
    rank: int
    #: A bound on its part of the gradient divergence, as a mean over all workers.
    divergence: float

    def __post_init__(self) -> None:
        if self.period < 1 or self.rank < 0 or not 0 <= self.divergence < math.inf:
            raise ValueError(f"need period >= 1, rank >= 0 and finite divergence >= 0, got {self}")


def components(hierarchy: Hierarchy, divergence: Sequence[Sequence[float]]) -> list[Component]:
    """``divergence[l][i]`` is the mean inside group i of level l, as in ``Divergence.groups``."""
    expected = [len(level) for level in hierarchy.groups]
    if [len(level) for level in divergence] != expected:
        raise ValueError(f"the levels have {expected} groups, but the divergence is {divergence}")
    return [
        Component(g.period, _rank(hierarchy, g), figure * len(g.workers) / hierarchy.workers)
        for level, figures in zip(hierarchy.groups, divergence, strict=True)
        for g, figure in zip(level, figures, strict=True)
    ]


def random_components(hierarchy: Hierarchy, divergence: float) -> list[Component]:
    """With workers placed at random, each part expects the share rank / (n - 1) of the total."""
    ranks = {g: _rank(hierarchy, g) for level in hierarchy.groups for g in level}
    per_rank = divergence / max(hierarchy.workers - 1, 1)
    return [Component(group.period, rank, rank * per_rank) for group, rank in ranks.items()]


def upward_share(workers: int, groups: int) -> float:
    """The expected share of the divergence that lies between random groups, of any sizes.

    >>> upward_share(workers=5, groups=2)
    0.25
    """
    if not 1 <= groups <= workers:
        raise ValueError(f"cannot make {groups} groups of {workers} workers")
    return (groups - 1) / max(workers - 1, 1)


def averaging_matrix(groups: Sequence[Group], weights: NDArray[np.float64]) -> NDArray[np.float64]:
    """Replaces each member of the disjoint ``groups`` by its group's mean, and keeps the rest."""
    matrix = np.eye(len(weights))
    for group in groups:
        members = list(group.workers)
        matrix[np.ix_(members, members)] = weights[members] / weights[members].sum()
    return matrix


def _rank(hierarchy: Hierarchy, group: Group) -> int:
    if group.level == 0:
        return len(group.workers) - 1
    return len({hierarchy.group_of(worker, group.level - 1) for worker in group.workers}) - 1
