"""A few of each injected fault, healing, stopping on a signal, and leaks."""

import os
import signal
import time
import warnings
from dataclasses import replace

import numpy as np
import pytest
import torch

import hsgd
from experiments.benchmarks.faults import benchmark as faults
from experiments.benchmarks.faults import soak
from experiments.common.testbed import TestBedUnavailable
from hsgd import Level, SyncError
from hsgd.launch import LocalWorkers
from tests.helpers import PAIRS, every_option, flat, nesterov, outcome, parameter, push, wrap


@pytest.fixture(scope="module")
def expected():
    return faults.references()


@pytest.mark.parametrize("kind", faults.KINDS)
@pytest.mark.sampled(12)
def test_a_fault_costs_no_more_than_the_steps_since_the_last_checkpoint(expected, kind):
    # Seeds alternate between plain levels and options, and so do the kinds.
    fault = faults.draw(kind, list(faults.KINDS).index(kind), expected)
    try:
        result = faults.inject(replace(fault, timeout=5), expected[fault.levels])  # CI may be busy
    except TestBedUnavailable as error:
        pytest.skip(str(error))
    assert {name: result[name] for name in faults.FAILURES if result[name]} == {}


@pytest.mark.slow
def test_the_experiment_would_notice_a_spoiled_tensor(expected):
    fault = faults.Fault("kill", "plain", 0, 8, "step", 0, timeout=20)
    result = faults.inject(fault, expected["options"])
    assert result["corrupt tensors"] and result["unloadable checkpoints"]


@pytest.mark.slow
def test_threads_and_descriptors_stay_flat(tmp_path):
    with LocalWorkers(4, import_once=True) as pool:
        for job, count in ((soak.long_run, 200), (soak.many_optimizers, 10)):
            for readings in pool.run(job, count, tmp_path / job.__name__, timeout=120):
                early, late = np.max(readings[1:4], axis=0), np.min(readings[-3:], axis=0)
                assert (late <= early + np.array([10, 0, 0])).all(), readings


def poisoned(group, levels, victims, steps):
    x, y = parameter(0.0), parameter(0.0)
    inner = torch.optim.SGD([x, y], lr=1, momentum=1e-30)
    optimizer = wrap(group, inner, levels, weight=group.rank() + 1, on_nonfinite="heal")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in range(1, steps + 1):
            y.grad = torch.zeros_like(y)
            spoiled = step == 1 and group.rank() in victims
            y.grad += torch.inf if spoiled else 0
            push(optimizer, x, torch.nan if spoiled else group.rank())
    return flat([x, y]), bool(inner.state), [str(each.message) for each in caught]


def test_a_healed_worker_is_left_out_takes_the_result_and_starts_afresh(ranks):
    for rank, (values, has_state, said) in enumerate(ranks(4, poisoned, [Level(1)], [1], 1)):
        assert values.tolist() == [pytest.approx((2 * 3 + 3 * 4) / 8), 0]
        assert has_state == (rank != 1) and "worker 1" in said[0]


@pytest.mark.sampled(3)
@pytest.mark.parametrize("victims", [[0], [2, 3]], ids=["worker", "site"])
@pytest.mark.parametrize(
    "levels",
    [PAIRS, every_option(), [PAIRS[0], Level(4, outer_optimizer=nesterov(), fragments=2)]],
    ids=["plain", "overlapping", "streaming"],
)
def test_healing_works_under_every_kind_of_round(ranks, levels, victims):
    for rank, (values, _, said) in enumerate(ranks(4, poisoned, levels, victims, 24)):
        assert values.isfinite().all()
        assert rank not in victims or 1 <= len(said) <= 2


def healed_under(group, level):
    x, history = parameter(0.0), []
    optimizer = wrap(group, [x], [level], on_nonfinite="heal")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for step in range(1, 7):
            push(optimizer, x, torch.nan if (group.rank(), step) == (2, 3) else 4 * group.rank())
            history.append(x.item())
    return history


@pytest.mark.parametrize(
    ("level", "expected"),
    [
        # The mean moves by 8, by 4 without worker 2, and by 8.
        (Level(2, compress="bf16"), [8, 12, 20]),
        # The buffer is 8, 8 and 12; the step is (move + buffer / 2) / 2.
        (Level(2, outer_optimizer=nesterov(0.5, 0.5)), [6, 10, 17]),
    ],
    ids=["compressed", "outer"],
)
def test_healing_gives_the_result_worked_out_on_paper(ranks, level, expected):
    for history in ranks(3, healed_under, level):
        assert history[1::2] == pytest.approx(expected, abs=0.02 if level.compress else 1e-12)


def all_poisoned(group):
    return outcome(lambda: poisoned(group, [Level(1)], [0, 1], 1))


def test_with_no_healthy_worker_healing_raises(ranks):
    assert all(isinstance(error, SyncError) for error in ranks(2, all_poisoned))


def nan_in_flight(group):
    x = parameter(0.0)
    optimizer = wrap(group, [x], [Level(3, overlap_steps=2)])
    amount = torch.nan if group.rank() else 1
    return (
        outcome(lambda: [push(optimizer, x, amount) for _ in range(9)]),
        optimizer.steps,
        x.item(),
    )


def test_a_nan_in_an_overlapping_round_is_raised_when_it_lands(ranks):
    (error, steps, value), _ = ranks(2, nan_in_flight)
    assert (error.worker, error.step, steps, value) == (1, 3, 5, 5)


def until_stopped(group):
    optimizer = wrap(group, [parameter(0.0)], [Level(7, group_size=2), Level(7 * 10**6)])
    with hsgd.StopSignal(optimizer, process_group=group) as stop:
        while optimizer.steps < 10**4:
            time.sleep(0.002 * (1 + group.rank()))  # the groups drift far apart
            optimizer.step()
            if (group.rank(), optimizer.steps) == (3, 10):
                os.kill(os.getpid(), signal.SIGTERM)
            if stop.agreed():
                break
    optimizer.synchronize()
    return optimizer.steps, signal.getsignal(signal.SIGTERM)


def test_one_workers_sigterm_stops_all_at_one_step(ranks):
    ((steps, handler),) = set(ranks(4, until_stopped))
    assert 10 < steps < 10**4 and handler == signal.SIG_DFL
