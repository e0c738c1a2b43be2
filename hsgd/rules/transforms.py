"""The transforms that a round's receiver runs, and which of them a level's options switch on.

They come in two stages. The *combining* ones turn the children's changes into one change, wherever
those are gathered. The *outer* ones then run on every holder of the anchor: they see the negated
change, which is DiLoCo's pseudo-gradient, just before the outer optimizer does.
"""

from __future__ import annotations

import abc
import enum
from typing import NamedTuple

import torch
from torch import Tensor

from hsgd.rules.aggregate import MAJORITY_FROM, aggregate_of, aggregated_piece, median
from hsgd.rules.spectrum import flatten_
from hsgd.schedule.level import Level
from hsgd.schedule.recipes import Aggregate, FlatSpectrum


class Needs(enum.IntEnum):
    """How much a transform must see at once. The less that is, the sooner a chunk is done with.

    Attributes:
        BLOCK: any flat run of whole blocks. It may cross tensors, and hold the zeros between them.
        PIECE: up to 65,536 consecutive values of one tensor. Combining transforms see just that.
        TENSOR: one whole tensor, flat. Of a sharded one it is this rank's shard, so sites that
            shard their model refuse it.
        MATRIX: one hidden matrix in its own shape, with its shards joined. Other tensors pass
            unchanged. Such a transform is given no state and no inputs.
        FRAGMENT: all tensors of the fragment, in one process. Only an outer optimizer may need it.
    """

    BLOCK = 0
    PIECE = 1
    TENSOR = 2
    MATRIX = 3
    FRAGMENT = 4


class Inputs(NamedTuple):
    """What a transform may read beside its values, for the same stretch.

    Attributes:
        anchor: for an outer transform, the anchor before this round's step.
        changes: for a combining one, each contributor's change as a row.
        shares: for a combining one, the contributors' weights, which add up to 1.
    """

    anchor: Tensor | None = None
    changes: Tensor | None = None
    shares: Tensor | None = None


class Transform(abc.ABC):
    """One step of a round's arithmetic, which chains with others as in optax.

    It never communicates, and holds no tensors itself. The ``Chain`` keeps its state, saves it in
    checkpoints and snapshots, and lends it a copy for an eager guess. Each vector of that state
    has a value for every parameter. A frozen parameter's pseudo-gradient arrives as zeros, and
    what is made of those is discarded.

    >>> class Smooth(Transform):
    ...     def init(self):
    ...         return {"average": 0.0}
    ...     def update(self, values, state, inputs):
    ...         return state["average"].lerp_(values, 0.5)
    """

    needs = Needs.BLOCK

    def init(self) -> dict[str, float]:
        """Name each vector of an outer transform's state, and give the value that fills it."""
        return {}

    @abc.abstractmethod
    def update(self, values: Tensor, state: dict[str, Tensor], inputs: Inputs) -> Tensor:
        """Return the new values. ``state`` has views of the same stretch, to change in place."""


class Aggregation(Transform):
    """Makes one change of the contributors' rows, with a function such as a user's."""

    needs = Needs.PIECE

    def __init__(self, aggregate: Aggregate) -> None:
        self._aggregate = aggregate

    def update(self, values: Tensor, state: dict[str, Tensor], inputs: Inputs) -> Tensor:
        assert inputs.shares is not None
        return aggregated_piece(self._aggregate, values, inputs.shares)


class AdaptiveRate(Transform):
    """Lengthens the combined change until it is as long as one child's.

    The factor is the root of AdaScale's gain (Johnson et al., 2020). That gain is 1 where the
    children agree, and their number where they are independent. If it is ``robust``, a child's
    length is the median one, since one bad child would hold the mean's gain at its most.
    """

    needs = Needs.PIECE

    def __init__(self, robust: bool) -> None:
        self._robust = robust

    def update(self, values: Tensor, state: dict[str, Tensor], inputs: Inputs) -> Tensor:
        assert inputs.changes is not None and inputs.shares is not None
        lengths = inputs.changes.square().sum(1)
        by_median = self._robust and len(lengths) >= MAJORITY_FROM
        typical = median(lengths) if by_median else (lengths * inputs.shares).sum()
        gain = (typical / values.square().sum()).nan_to_num(1.0).clamp(min=1)
        return values * torch.minimum(gain, 1 / inputs.shares.square().sum()).sqrt()


class FlattenSpectrum(Transform):
    """Gives all singular values of a hidden matrix's pseudo-gradient one size."""

    needs = Needs.MATRIX

    def __init__(self, keep_norm: bool) -> None:
        self._keep_norm = keep_norm

    def update(self, values: Tensor, state: dict[str, Tensor], inputs: Inputs) -> Tensor:
        flatten_(values, self._keep_norm)
        return values


def combining_transforms(level: Level) -> list[Transform]:
    """List a level's first stage. With none, the codec takes the weighted mean as it decodes."""
    if level.aggregate is None and not level.adaptive_rate:
        return []
    aggregate = aggregate_of(level)
    transforms: list[Transform] = [Aggregation(aggregate or _weighted_mean)]
    if level.adaptive_rate:
        transforms.append(AdaptiveRate(robust=aggregate is not None))
    return transforms


def outer_transforms(level: Level, flat_spectrum: FlatSpectrum | None) -> list[Transform]:
    """List a level's second stage, which comes before its outer optimizer, if it has one."""
    transforms: list[Transform] = []
    if flat_spectrum:
        transforms.append(FlattenSpectrum(flat_spectrum.keep_norm))
    return transforms


def _weighted_mean(changes: Tensor, shares: Tensor) -> Tensor:
    return (changes * shares.unsqueeze(1)).sum(0)
