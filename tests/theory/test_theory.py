import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hsgd import Hierarchy, Level, Simulator
from tests import reference
from tests.strategies import examples, levels_of, trees, weighted_trees
from theory import bounds
from theory.components import Component, components, random_components, upward_share
from theory.quadratic import Quadratic, expectations

SETTING = bounds.Setting(smoothness=2.0, noise=3.0, gap=5.0, step_size=1e-4, steps=10**5)
figures = st.floats(0, 100)


def hierarchy_of(tree):
    return Hierarchy(levels_of(tree), len(tree[-1][0][0]))


def test_bounds_against_their_formulas_written_out():
    start, scale = 1 + 2e-4 * 3 / 5, 40 / 3 * 4e-8
    noise, divergence = 3 * (12 / 5 + (2 * 2 + 4) / 5), 144 * 7 + 0.6 * 4 * 8 + 0.4 * 16 * 9
    fixed = bounds.fixed_groups(SETTING, [3, 2], [2, 4], 12, 7, [8, 9])
    assert fixed - start == pytest.approx(scale * (2 * noise + 3 * divergence))
    noise, divergence = 3 * (12 / 5 + 4 * 3 / 5), 7 * (144 / 4 + 16 * 3 / 4)
    random = bounds.random_groups(SETTING, 5, 2, 4, 12, 7)
    assert random - start == pytest.approx(scale * (2 * noise + 3 * divergence))
    tree = bounds.tree(SETTING, [Component(12, 4, 7)])
    assert tree - start == pytest.approx(4e-8 * (11 * 0.8 * 3 + 176 * 7) / (1 - 8e-8 * 144))


@given(trees(max_workers=12), st.data())
def test_the_sandwich_holds_and_the_tree_bound_is_tighter(tree, data):
    parts = components(hierarchy_of(tree), [[data.draw(figures) for _ in level] for level in tree])
    low, ours, high = bounds.sandwich(SETTING, parts)
    assert low - 1e-12 <= ours <= high + 1e-12
    base = SETTING.synchronous(len(tree[-1][0][0]))
    assert 0 <= 24 * (bounds.tree(SETTING, parts) - base) <= ours - base


@given(st.integers(2, 30), st.integers(1, 9), st.integers(1, 9), figures)
def test_the_extremes_are_local_sgd(workers, near, factor, divergence):
    def ours(groups, local_period):
        return bounds.random_groups(
            SETTING, workers, groups, local_period, near * factor, divergence
        )

    at_near, at_far = (
        bounds.local_sgd(SETTING, workers, p, divergence) for p in (near, near * factor)
    )
    assert [ours(1, near), ours(workers, near), ours(2, near * factor)] == pytest.approx(
        [at_near, at_far, at_far], rel=1e-12
    )


@examples(15)
@given(trees(max_workers=5))
def test_random_groups_expect_their_share_by_enumeration(tree):
    hierarchy = hierarchy_of(tree)
    vectors, weights = (
        np.random.default_rng(0).normal(size=(hierarchy.workers, 3)),
        [1] * hierarchy.workers,
    )
    splits = [
        reference.divergence(order, tree, weights) for order in itertools.permutations(vectors)
    ]
    total = sum(splits[0][0])
    enumerated = np.mean([[c.divergence for c in components(hierarchy, g)] for _, g in splits], 0)
    expected = [part.divergence for part in random_components(hierarchy, total)]
    np.testing.assert_allclose(enumerated, expected, atol=1e-12)
    children = len(tree[-2]) if len(tree) > 1 else hierarchy.workers
    assert enumerated[-1] / total == pytest.approx(upward_share(hierarchy.workers, children))


@given(st.integers(3, 40), st.integers(2, 3), st.integers(2, 12), st.integers(1, 4), figures)
def test_the_traded_period_is_the_longest_that_is_no_worse(
    workers, groups, near, factor, divergence
):
    longest = bounds.longest_global_period(workers, groups, near, near * factor, 1)

    def bound(setting, local_period, global_period, figure):
        return bounds.random_groups(setting, workers, groups, local_period, global_period, figure)

    before = bound(SETTING, near, near * factor, divergence)
    assert bound(SETTING, 1, longest, divergence) <= before + 1e-12
    quiet = replace(SETTING, noise=0)
    assert bound(quiet, 1, longest + 1, 1) > bound(quiet, near, near * factor, 1)


def test_a_step_size_outside_the_conditions_is_an_error():
    parts = [Component(10, 3, 1.0)]
    with pytest.raises(bounds.StepSizeError, match=r"0\.01021"):
        bounds.multi_level(replace(SETTING, step_size=0.011), parts)
    with pytest.raises(bounds.StepSizeError, match=r"0\.03536"):
        bounds.tree(replace(SETTING, step_size=0.036), parts)
    with pytest.raises(ValueError, match="noise"):
        replace(SETTING, noise=float("nan"))
    best = bounds.best_step_size(SETTING, parts)
    nearby = [bounds.tree(replace(SETTING, step_size=best * by), parts) for by in (0.9, 1, 1.1)]
    assert min(nearby) == nearby[1]


@examples(80)
@given(
    trees(),
    st.floats(0.01, 0.99),
    st.sampled_from([0, 0.1, 30]),
    st.sampled_from([0, 1, 10]),
    st.integers(1, 200),
)
def test_no_bound_is_below_the_exact_value(tree, share, noise, spread, steps):
    hierarchy = hierarchy_of(tree)
    problem = Quadratic.random(hierarchy.workers, 2, noise, spread, seed=steps)
    for bound, limit in (
        (bounds.tree, bounds.tree_step_size_limit),
        (bounds.multi_level, bounds.step_size_limit),
    ):
        exact = expectations(problem, hierarchy, share * limit(1, hierarchy.everyone.period), steps)
        value = bound(exact.setting, components(hierarchy, exact.divergence))
        assert exact.bounded <= value
        # The drift term alone, which the slack in the first term could otherwise hide.
        drift = exact.setting.smoothness**2 * exact.drift[:-1].mean()
        assert drift <= value - exact.setting.synchronous(hierarchy.workers) + 1e-9


class Copies(torch.nn.Module):
    """Many independent repeats of one problem, as the rows of one parameter."""

    def __init__(self, repeats):
        super().__init__()
        self.w = torch.nn.Parameter(torch.zeros(repeats, 2, dtype=torch.float64))

    def forward(self, inputs):
        hessian, optimum, noise = inputs
        return ((self.w - optimum) @ hessian * (self.w - optimum)).sum() / 2 + (
            self.w * noise
        ).sum()


def check_recursion(levels, weights, noise, repeats, tolerance):
    workers = len(weights)
    problem, shares = (
        Quadratic.random(workers, 2, noise, 1.0, seed=0),
        np.array(weights) / sum(weights),
    )
    exact = expectations(problem, Hierarchy(levels, workers), 0.3, 11, weights)
    sim = Simulator(
        Copies(repeats),
        lambda loss, _: loss,
        lambda p: torch.optim.SGD(p, 0.3),
        levels,
        workers,
        weights=weights,
    )
    random = np.random.default_rng(0)
    for _ in range(11):
        draws = random.normal(0, np.sqrt(noise / 2), (workers, repeats, 2))
        sim.step(tuple(map(torch.from_numpy, (problem.hessians, problem.optima, draws))))
    models = np.stack([sim.worker_model(j).w.detach() for j in range(workers)])
    mean = np.tensordot(shares, models, 1)
    gradient = np.einsum("j,jab,jrb->ra", shares, problem.hessians, mean - problem.optima[:, None])
    curvature = np.tensordot(shares, problem.hessians, 1)
    excess = (gradient @ np.linalg.inv(curvature) * gradient).sum(1).mean() / 2
    measured = (gradient**2).sum(1).mean(), excess, shares @ ((models - mean) ** 2).sum(2).mean(1)
    expected = exact.gradient[-1], exact.excess_loss[-1], exact.drift[-1]
    np.testing.assert_allclose(measured, expected, rtol=tolerance, atol=1e-12)


@examples(15)
@given(weighted_trees())
def test_the_recursion_matches_the_simulator_without_noise(case):
    check_recursion(levels_of(case[0]), case[1], noise=0, repeats=1, tolerance=1e-8)


def test_the_recursion_matches_the_simulators_mean_over_noisy_repeats():
    check_recursion([Level([2, 3], group_size=3), Level(6)], [1, 2, 1, 3, 1], 20, 40_000, 0.02)
