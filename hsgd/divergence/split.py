"""From each worker's squared distances to the figures for groups and levels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from hsgd.schedule.hierarchy import Hierarchy


@dataclass(frozen=True)
class Divergence:
    """Squared distances between workers, split by level. The same on every worker.

    ``levels[l]`` is the weighted mean, over workers, of the squared distance between the mean of
    a worker's group one level further in (at level 0, its own value) and that of its level-l
    group. ``groups[l][i]`` is the same mean over the workers of that level's group i alone.

    Attributes:
        step: how many steps had been taken.
        noise_variance: the variance of one minibatch gradient, where it was measured or stated, and
            subtracted.
    """

    step: int
    levels: tuple[float, ...]
    groups: tuple[tuple[float, ...], ...]
    noise_variance: float | None = None

    @property
    def upward(self) -> float:
        """Between the outermost level's children. Between sites, it is NaN where not measured."""
        return self.levels[-1]

    @property
    def downward(self) -> float:
        """Inside them."""
        return float(sum(self.levels[:-1]))

    @property
    def total(self) -> float:
        """Between each worker and the global mean."""
        return self.upward + self.downward

    def with_upward(self, upward: float) -> Divergence:
        """Replace the last level's figure, which a site cannot measure by itself."""
        levels, groups = (*self.levels[:-1], upward), (*self.groups[:-1], (upward,))
        return replace(self, levels=levels, groups=groups)


def summarise(
    distances: NDArray[np.float64],
    hierarchy: Hierarchy,
    weights: Sequence[float],
    step: int,
    noise_variance: float | None,
) -> Divergence:
    """``distances`` has a row for each worker and a column for each level."""
    weight = np.asarray(weights)
    levels, groups = [], []
    for level in range(len(hierarchy.levels)):
        index, weighted = _group_index(hierarchy, level), weight * distances[:, level]
        levels.append(float(weighted.sum() / weight.sum()))
        groups.append(tuple((np.bincount(index, weighted) / np.bincount(index, weight)).tolist()))
    return Divergence(step, tuple(levels), tuple(groups), noise_variance)


def noise_shares(hierarchy: Hierarchy, weights: Sequence[float]) -> NDArray[np.float64]:
    """What independent noise of variance 1 adds, by worker and level, to a group's mean distance.

    A mean has variance Σ(w/W)². A group's children lie around it by their variance less its own.
    """
    weight = np.asarray(weights)
    variances = [np.ones(hierarchy.workers)]
    for level in range(len(hierarchy.levels)):
        index = _group_index(hierarchy, level)
        total, squares = np.bincount(index, weight)[index], np.bincount(index, weight**2)[index]
        variances.append(squares / total**2)
    return -np.diff(np.stack(variances, axis=1), axis=1)


def _group_index(hierarchy: Hierarchy, level: int) -> NDArray[np.int64]:
    return np.array([hierarchy.group_of(w, level).index for w in range(hierarchy.workers)])
