"""The aggregate of values that are sent whole."""

import math

import pytest
import torch

from hsgd.rules.aggregate import aggregated, first_in_line, magnitudes, median
from hsgd.schedule.numbers import PIECE
from tests.bad_child import within_one

THIRDS = [1 / 3] * 3


def test_with_no_anchor_the_result_stays_within_the_childrens_range():
    variances = torch.tensor([[1e-12, 5.0], [1.0, 5.0], [2.0, 5.0]])
    result = aggregated(lambda changes, _: changes.sum(0) - 9, [variances], THIRDS)
    assert torch.equal(result, variances[:1])


@pytest.mark.parametrize("aggregate", [median, lambda changes, _: changes.sum(0) / changes.norm()])
def test_a_mask_keeps_its_infinities_and_outvotes_a_bad_childs(aggregate):
    inf, nan = math.inf, math.nan
    masks = torch.tensor([[nan, inf, nan, 3.0], [-inf, 0.0, 0.0, 1.0], [-inf, 0.0, 0.0, 1.0]])
    result = aggregated(aggregate, [masks], THIRDS)[0]
    assert result[:3].tolist() == [-inf, 0, 0] and 1 <= result[3] <= 2


def test_a_function_sees_pieces_in_float32_and_its_result_is_checked():
    seen, values = [], torch.ones(3, PIECE + 5, dtype=torch.bfloat16)

    def watching(changes, shares):
        seen.append((*changes.shape, changes.dtype, shares.dtype))
        return within_one(changes, shares)

    assert torch.equal(aggregated(watching, [values], THIRDS), values[:1])
    assert seen == [(3, size, torch.float32, torch.float32) for size in (PIECE, 5)]
    with pytest.raises(ValueError, match="aggregate must return"):
        aggregated(lambda changes, _: changes, [values], THIRDS)


@pytest.mark.parametrize(
    ("values", "chosen"),
    [
        ([50, 20, 21], 0),
        ([1e6, 50, 20, 21], 1),
        ([0, 50, 60], 1),
        ([math.nan, math.inf, 5, 6, 7], 2),
        ([1e6, 20], 0),
    ],
)
def test_copied_buffers_come_from_the_first_child_that_is_in_line(values, chosen):
    children = [[torch.tensor([3]), torch.tensor([float(value)])] for value in values]
    assert first_in_line([magnitudes(buffers) for buffers in children]) == chosen
