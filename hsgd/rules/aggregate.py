"""A level's ``aggregate`` on values that are sent whole: models, buffers and moments.

Ranks, the simulator, a leader across sites and a checkpoint's reader all use this arithmetic.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from hsgd.rules.pieces import checked_piece
from hsgd.schedule.level import Level
from hsgd.schedule.numbers import PIECE, sum_dtype
from hsgd.schedule.recipes import Aggregate

#: Below this many children, the others cannot outvote one.
MAJORITY_FROM = 3
#: A copied buffer is out of line if it is this many times larger or smaller than the median.
_OUT_OF_LINE = 10.0


def median(changes: Tensor, shares: Tensor | None = None) -> Tensor:
    """Every child counts once, so that a heavy one cannot outvote the rest."""
    ordered, count = changes.sort(dim=0).values, len(changes)
    return ordered[(count - 1) // 2] / 2 + ordered[count // 2] / 2


def aggregate_of(level: Level) -> Aggregate | None:
    """Return the function that takes the place of this level's mean, if there is one."""
    return median if isinstance(level.aggregate, str) else level.aggregate


def aggregated(
    aggregate: Aggregate,
    children: Sequence[Tensor],
    shares: Sequence[float],
    anchor: Tensor | None = None,
    pieces: Sequence[slice] | None = None,
) -> Tensor:
    """Combine the children's values into one row of the same dtype.

    With an ``anchor``, that moves by the aggregate of their changes. With none, the aggregate sees
    their deviations from their median, and the result stays within their range, so that a variance
    remains positive.

    Args:
        aggregate: the level's.
        children: tensors of (rows, size), which together have a row for each share.
        shares: the children's weights, which add up to 1.
        anchor: what all children have started from, as (1, size).
        pieces: where the pieces of tensors lie. By default, the values are those of one tensor.
    """
    result, wide = torch.zeros_like(children[0][:1]), sum_dtype(children[0].dtype)
    weights = result.new_tensor(shares, dtype=wide)
    if pieces is None:
        pieces = [slice(start, start + PIECE) for start in range(0, result.shape[1], PIECE)]
    for piece in pieces:
        values = torch.cat([rows[:, piece] for rows in children]).to(wide)
        if aggregate is median:  # It is the same from any anchor, and exact from none.
            result[0, piece] = median(values)
        elif anchor is None:
            result[0, piece] = _around_median(aggregate, values, weights)
        else:
            start = anchor[0, piece]
            result[0, piece] = start + aggregated_piece(aggregate, values - start, weights)
    return result


def aggregated_piece(aggregate: Aggregate, changes: Tensor, shares: Tensor) -> Tensor:
    """Call an aggregate on the changes of one piece, and check what it returns."""
    return checked_piece(aggregate(changes, shares), changes.shape[1], "aggregate")


def magnitudes(buffers: Sequence[Tensor]) -> list[float]:
    """Measure one child's copied buffers, for ``first_in_line``."""
    sums = [buffer.float().abs().sum().to(buffers[0].device) for buffer in buffers]
    return torch.stack(sums).nan_to_num(torch.finfo(torch.float32).max).log1p().tolist()


def first_in_line(by_child: Sequence[Sequence[float]]) -> int:
    """Choose, by their ``magnitudes``, the child that gives the buffers which have no mean.

    One child gives them all, since they may belong together, as a queue and its pointer do. It is
    the first with none that is out of line, or else the one that is least so.
    """
    if len(by_child) < MAJORITY_FROM:
        return 0
    table = torch.tensor(by_child, dtype=torch.float64, device="cpu")
    distances = (table - median(table)).abs().amax(1)
    return int(distances.clamp(min=math.log(_OUT_OF_LINE)).argmin())


def _around_median(aggregate: Aggregate, values: Tensor, shares: Tensor) -> Tensor:
    middle = median(values)
    # A mask may be infinite on purpose, and the aggregate must not see that.
    values = torch.where(values.isfinite(), values, middle)
    deviations = (values - middle).nan_to_num(0.0, 0.0, 0.0)
    result = middle + aggregated_piece(aggregate, deviations, shares)
    return result.clamp(values.amin(0), values.amax(0))
