import numpy as np
import pytest
import torch
from hypothesis import given

from hsgd import DivergenceTracker, Level
from tests import reference
from tests.helpers import flat, parameter, wrap
from tests.strategies import examples, levels_of, weighted_trees

PAIRS_TREE = [[([0, 1], 2), ([2, 3], 2)], [([0, 1, 2, 3], 4)]]


def vector(worker, size=9):
    return np.random.default_rng(worker).normal(size=size)


def measured(group, levels, weights):
    rank = group.rank()
    a, b = parameter(*[0.0] * 6), parameter(*[0.0] * 3)
    tracker = DivergenceTracker(wrap(group, [a, b], levels, weight=weights[rank]))
    a.data, b.data = torch.from_numpy(vector(rank)).split([6, 3])
    a.grad, b.grad = 2 * a.detach(), None if rank % 2 else 2 * b.detach()
    return tracker.measure(), tracker.measure_weights()


@examples(20)
@given(weighted_trees())
def test_figures_match_numpy_and_add_up(ranks, case):
    tree, weights = case
    results = ranks(len(weights), measured, levels_of(tree), weights)
    assert all(result == results[0] for result in results)
    points = np.stack([vector(j) for j in range(len(weights))])
    gradients = 2 * points
    gradients[1::2, 6:] = 0
    for got, vectors in zip(results[0], (gradients, points), strict=True):
        levels, groups = reference.divergence(vectors, tree, weights)
        np.testing.assert_allclose(got.levels, levels, atol=1e-12)
        np.testing.assert_allclose(np.concatenate(got.groups), np.concatenate(groups), atol=1e-12)
        spread = ((vectors - np.average(vectors, 0, weights)) ** 2).sum(1)
        assert got.upward == got.levels[-1]
        assert (
            got.upward + got.downward == got.total == pytest.approx(np.average(spread, 0, weights))
        )


def trained(group, track, counts, use_closure=False):
    torch.manual_seed(group.rank())
    model = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(50, 4))
    optimizer = wrap(group, model.parameters(), lr=0.01)
    automatic = DivergenceTracker(optimizer, automatic=track)
    manual, by_hand = DivergenceTracker(optimizer), []

    def closure():
        optimizer.zero_grad()
        model(torch.randn(3, 50)).square().mean().backward()
        if track and optimizer.steps % 4 == 0 and optimizer.steps < min(counts):
            by_hand.append(manual.measure())
            DivergenceTracker(optimizer, sketch=16).measure()

    for _ in range(counts[group.rank()]):
        optimizer.step(closure if use_closure else closure())
    optimizer.finish()
    return flat(model.parameters()).tolist(), automatic.history, by_hand


@pytest.mark.parametrize("use_closure", [False, True])
def test_automatic_mode_records_after_global_rounds_and_changes_nothing(ranks, use_closure):
    counts = [14, 8, 9, 14]
    weights, history, by_hand = ranks(4, trained, True, counts, use_closure)[0]
    assert [each.step for each in history] == [0, 4]
    assert history == by_hand
    assert weights == ranks(4, trained, False, counts)[0][0]


def under_a_scaler(group):
    x = parameter(0.0, dtype=torch.float32)
    optimizer, scaler = wrap(group, [x], [Level(1)]), torch.amp.GradScaler("cpu")
    tracker = DivergenceTracker(optimizer, automatic=True)
    scaler.scale(6 * group.rank() * x.sum()).backward()
    scaler.step(optimizer)
    return tracker.history[0].total


def test_automatic_mode_sees_unscaled_gradients(ranks):
    assert ranks(2, under_a_scaler) == [9.0, 9.0]


def noisy(group, weights, size):
    x = torch.nn.Parameter(torch.zeros(size, dtype=torch.float64))
    optimizer = wrap(group, [x], weight=weights[group.rank()])
    tracker, random = DivergenceTracker(optimizer), np.random.default_rng(100 + group.rank())
    x.grad = torch.from_numpy(vector(group.rank(), size) + 2 * random.normal(size=size))
    first = tracker.snapshot()
    x.grad = torch.from_numpy(vector(group.rank(), size) + 2 * random.normal(size=size))
    stated = DivergenceTracker(optimizer, noise_variance=4.0 * size)
    return tracker.measure(), tracker.measure(paired_with=first), stated.measure()


def test_noise_corrections_recover_the_true_divergence(ranks):
    weights, size = [1, 3, 2, 2], 200_000
    raw, paired, stated = ranks(4, noisy, weights, size)[0]
    levels, groups = reference.divergence([vector(j, size) for j in range(4)], PAIRS_TREE, weights)
    np.testing.assert_allclose(raw.levels, 5 * np.array(levels), rtol=0.05)
    for corrected in (paired, stated):
        np.testing.assert_allclose(corrected.levels, levels, rtol=0.05)
        np.testing.assert_allclose(corrected.groups[0], groups[0], rtol=0.05)
    assert paired.noise_variance == pytest.approx(4 * size, rel=0.02)


def sketched(group, kind):
    torch.manual_seed(group.rank())
    x = torch.nn.Parameter(torch.zeros(2048, 1100))
    optimizer = wrap(group, [x])
    x.grad = {
        "constant": lambda: torch.full_like(x, group.rank()),
        "low rank": lambda: torch.randn(2048, 1) ** 3 * torch.randn(1100) ** 3,
    }[kind]()
    estimate = DivergenceTracker(optimizer, sketch=True).measure()
    share = sum(level.measuring_bytes_sent for level in optimizer.traffic()) / x.nbytes
    return estimate, DivergenceTracker(optimizer).measure(), share


@pytest.mark.parametrize("kind", ["constant", "low rank"])
def test_a_sketch_is_within_a_tenth_for_a_hundredth_of_the_bytes(ranks, kind):
    for estimate, exact, share in ranks(4, sketched, kind):
        np.testing.assert_allclose(estimate.levels, exact.levels, rtol=0.1)
        assert 0 < share < 0.01
