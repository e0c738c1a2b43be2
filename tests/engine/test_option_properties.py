"""Random combinations of options and levels, on ranks and in the simulator, against NumPy."""

import copy
import functools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hsgd import Simulator
from tests.engine.option_runs import (
    STEPS,
    PointWithBuffer,
    assert_follows,
    expected,
    make_inner,
    on_ranks,
    rate,
    target,
    through_a_file,
)
from tests.helpers import every_option
from tests.strategies import examples, levels_with, trees_with_options

with_buffer = functools.partial(on_ranks, buffer=True)


@examples(20)
@given(trees_with_options(), st.sampled_from([0, 0, 3]), st.integers(1, STEPS))
def test_ranks_follow_numpy_through_a_restart(ranks, case, warmup, restart_at):
    tree, weights, options = case
    levels = levels_with(tree, options)
    results = ranks(len(weights), with_buffer, levels, weights, warmup, restart_at)
    got = np.stack([history for history, _ in results], axis=1)
    assert_follows(got, expected(tree, weights, options, warmup, buffer=True))
    last = levels[-1]
    if not (last.overlap_steps or last.residual_in_model) and last.fragments == 1:
        blocking = got[tree[-1][0][1] - 1 : STEPS : tree[-1][0][1]]
        assert (blocking == blocking[:, :1]).all()


TWO_PAIRS = [[([0, 1], 2), ([2, 3], 2)], [([0, 1, 2, 3], 4)]]
OUTER, DRIFT = {"outer": (0.7, 0.5)}, {"correct_drift": True, "average_state_every": 1}


def in_pairs(ranks, options, warmup=0, restart_at=None, **setting):
    weights, levels = [1, 2, 3, 4], levels_with(TWO_PAIRS, options)
    results = ranks(4, functools.partial(on_ranks, **setting), levels, weights, warmup, restart_at)
    got = np.stack([history for history, _ in results], axis=1)
    return got, expected(TWO_PAIRS, weights, options, warmup)


@pytest.mark.parametrize("restart_at", [2, 5])
def test_a_run_resumes_during_and_at_the_end_of_warm_up(ranks, restart_at):
    options = [OUTER, OUTER | DRIFT | {"compress": "int8", "overlap_steps": 1}]
    np.testing.assert_allclose(*in_pairs(ranks, options, 5, restart_at), atol=1e-9)


FAR = OUTER | {"compress": "sign", "flat": True, "overlap_steps": 1, "fragments": 2, "eager": True}


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    "options",
    [
        [{}, FAR | {"residual_in_model": True}],
        [OUTER, FAR | {"overlap_steps": 3, "correct_drift": True}],
        [OUTER | {"flat": True}, FAR | {"compress": 0.3, "adaptive_rate": True}],
        [{}, FAR | {"compress": None, "correct_drift": True}],
        [{"aggregate": "median"}, FAR | {"aggregate": "clipped", "average_state_every": 1}],
        [{}, {"compress": "sign", "residual_in_model": True, "participation": 0.5}],
    ],
)
def test_rules_for_few_bits_follow_numpy_through_a_restart(ranks, options):
    np.testing.assert_allclose(*in_pairs(ranks, options, 0, 6), atol=1e-9, equal_nan=False)


ONE_OF_FOUR = [[([0, 1, 2, 3], 4)]]
THREE_GROUPS = [[([0, 1], 2), ([2], 2), ([3, 4], 2)], [([0, 1, 2, 3, 4], 4)]]
TWO_BITS = OUTER | {"compress": "int2", "flat": True, "adaptive_rate": True}


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("tree", "last"),
    [
        (TWO_PAIRS, TWO_BITS | {"overlap_steps": 1, "eager": True}),
        (ONE_OF_FOUR, TWO_BITS | {"correct_drift": True}),
        (THREE_GROUPS, TWO_BITS | {"overlap_steps": 3, "fragments": 2, "mean_residual": True}),
    ],
)
def test_two_bits_follow_numpy_and_are_flattened_before_their_second_coding(ranks, tree, last):
    weights = [(2 + worker) ** 0.5 for worker in tree[-1][0][0]]
    options = [{}, last][-len(tree) :]
    results = ranks(len(weights), on_ranks, levels_with(tree, options), weights, 0, 6)
    got = np.stack([history for history, _ in results], axis=1)
    np.testing.assert_allclose(got, expected(tree, weights, options), atol=1e-9, equal_nan=False)


def test_state_in_host_memory_follows_numpy_through_a_restart(ranks):
    options = [DRIFT, OUTER | {"compress": "int4", "overlap_steps": 1, "fragments": 2}]
    np.testing.assert_allclose(*in_pairs(ranks, options, 0, 6, storage="host"), atol=1e-9)


@pytest.mark.sampled(4)
@pytest.mark.parametrize(("dtype", "rounding"), [(torch.float32, 2e-6), (torch.bfloat16, 0.04)])
@pytest.mark.parametrize(
    "last",
    [OUTER | DRIFT, OUTER | {"overlap_steps": 1, "fragments": 2}, OUTER | {"compress": "int8"}],
    ids=["drift", "overlap", "int8"],
)
def test_narrow_dtypes_follow_numpy_to_their_rounding(ranks, last, dtype, rounding):
    got, wanted = in_pairs(ranks, [{}, last], 0, 9, dtype=dtype)
    errors = abs(got - wanted)[~np.isnan(wanted)]
    # In a codec, rounding flips a few values to their next digit.
    assert np.quantile(errors, 0.95) < rounding and errors.max() < 5 * rounding + 0.03 * (
        "compress" in last
    )
    assert (got[-1] == got[-1, 0]).all()


@examples(15)
@given(trees_with_options(max_workers=4), st.data())
def test_finish_follows_the_schedule_with_empty_steps(ranks, case, data):
    tree, weights, options = case
    # What a finished group has left of its compression errors is not defined to the last digit.
    exact = {"compress": None, "residual_in_model": False, "mean_residual": False}
    options = [each | exact for each in options]
    counts = [data.draw(st.integers(1, STEPS)) for _ in weights]
    results = ranks(len(weights), with_buffer, levels_with(tree, options), weights, 0, None, counts)
    wanted = expected(tree, weights, options, counts=counts, buffer=True)
    for worker, (history, steps) in enumerate(results):
        assert steps == max(counts)
        np.testing.assert_allclose(history[:-1], wanted[: counts[worker], worker], atol=1e-9)
        np.testing.assert_allclose(history[-1], wanted[-1, worker], atol=1e-9)


class OwnSGD(torch.optim.SGD):
    """Unknown to the simulator, which so gives each worker an optimizer of its own."""


@examples(30)
@given(trees_with_options(), st.sampled_from([0, 0, 3]), st.integers(1, STEPS), st.booleans())
def test_the_simulator_follows_numpy_through_a_restart(case, warmup, restart_at, stacked):
    tree, weights, options = case
    make = make_inner if stacked else functools.partial(OwnSGD, **make_inner.keywords)
    levels, workers = levels_with(tree, options), range(len(weights))

    def build():
        setting = levels, len(weights), weights
        return Simulator(
            PointWithBuffer(), lambda loss, _: loss, make, *setting, warmup_steps=warmup
        )

    def models():
        return torch.cat([each.flatten(1) for each in sim.state_dict()["tensors"].values()], 1)

    sim, history = build(), []
    for step in range(1, STEPS + 1):
        sim.optimizer.param_groups[0]["lr"] = rate(step)
        sim.step(torch.from_numpy(np.stack([target(j, step) for j in workers])))
        history.append(models())
        if step == restart_at:
            saved, sim = through_a_file(sim.state_dict()), build()
            sim.load_state_dict(copy.deepcopy(saved))
    sim.synchronize()
    got = np.stack([*history, models()])
    assert_follows(got, expected(tree, weights, options, warmup, buffer=True))


def test_results_do_not_depend_on_timing(ranks):
    delays = np.random.default_rng(0).choice([0, 0, 0, 0.05], (4, STEPS + 1)).tolist()
    prompt, delayed = (
        ranks(4, on_ranks, every_option(), [1, 2, 3, 4], 0, None, None, each)
        for each in (None, delays)
    )
    np.testing.assert_equal(delayed, prompt)
