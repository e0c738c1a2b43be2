from itertools import combinations

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hsgd import balanced_groups, deal_shards
from hsgd.planning import grouping
from tests.strategies import examples


def upward(vectors, groups):
    gaps = (vectors[list(group)].mean(0) - vectors.mean(0) for group in groups)
    return sum(len(g) * gap @ gap for g, gap in zip(groups, gaps, strict=True)) / len(vectors)


def partitions(workers, sizes):
    if not sizes:
        yield []
    for first in combinations(workers, sizes[0]) if sizes else ():
        for rest in partitions([each for each in workers if each not in first], sizes[1:]):
            yield [first, *rest]


@examples(25)
@given(
    st.lists(st.integers(1, 3), min_size=1, max_size=3), st.sampled_from([1, 3, 40]), st.randoms()
)
def test_small_cases_get_the_optimum(sizes, dimensions, random):
    vectors = np.random.default_rng(random.getrandbits(32)).normal(size=(sum(sizes), dimensions))
    groups = balanced_groups(vectors, sizes)
    assert [len(each) for each in groups] == sizes
    assert sorted(worker for group in groups for worker in group) == list(range(sum(sizes)))
    best = min(upward(vectors, each) for each in partitions(range(sum(sizes)), sizes))
    assert upward(vectors, groups) == pytest.approx(best)


@pytest.mark.parametrize("sizes", [[8, 8], [3, 4, 5], [3, 3, 3, 3]])
@pytest.mark.sampled(3)
def test_the_search_for_large_cases_is_within_5_percent_on_small_ones(sizes, monkeypatch):
    vectors = np.random.default_rng(len(sizes)).dirichlet([0.3] * 6, sum(sizes))
    best = upward(vectors, balanced_groups(vectors, sizes))
    monkeypatch.setattr(grouping, "_EXACT_WORKERS", 0)
    assert upward(vectors, balanced_groups(vectors, sizes)) <= 1.05 * best


def test_a_thousand_skewed_workers_diverge_a_thousand_times_less():
    vectors = np.random.default_rng(0).dirichlet([0.1] * 10, 1000)
    at_random = 19 / 999 * vectors.var(0).sum()
    assert upward(vectors, balanced_groups(torch.tensor(vectors), [50] * 20)) < at_random / 1000


def test_shards_are_dealt_so_that_fixed_groups_and_their_workers_are_alike():
    labels = np.repeat(np.arange(4), 6)
    dealt = deal_shards(np.eye(4)[labels], groups=[[0, 3, 4, 5], [1, 2]])
    assert sorted(shard for each in dealt for shard in each) == list(range(24))
    assert [sorted(labels[each]) for each in dealt] == [[0, 1, 2, 3]] * 6


@pytest.mark.parametrize(
    ("vectors", "sizes", "message"),
    [
        ([[1.0], [np.nan]], [1, 1], "vector 1 holds NaN"),
        ([[1.0], [1.0, 2.0]], [1, 1], "one length"),
        ([[1.0], [2.0]], [1, 2], "add up to 3, for 2"),
        ([[1.0], [2.0]], [2, 0], "at least 1"),
    ],
)
def test_bad_input_is_named(vectors, sizes, message):
    with pytest.raises(ValueError, match=message):
        balanced_groups(vectors, sizes)
