"""Levels change during a run, and nothing is lost."""

import functools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hsgd
from hsgd import Level, MismatchError, Simulator
from tests.helpers import (
    PAIRS,
    communication,
    every_option,
    moves,
    nesterov,
    outcome,
    parameter,
    push,
    wrap,
)
from tests.strategies import examples

CROSSED = [[0, 2], [1, 3]]
OUTER = nesterov(0.7, 0.5)
OUTER_ADAM = functools.partial(torch.optim.Adam, lr=0.1)


class Pushed(torch.nn.Module):
    """Under SGD at lr 1, a step adds its input."""

    def __init__(self):
        super().__init__()
        zeros = (torch.zeros(size, dtype=torch.float64) for size in (130, 70))
        self.parts = torch.nn.ParameterList(zeros)

    def forward(self, move):
        return -torch.cat(list(self.parts)) @ move

    @property
    def values(self):
        return torch.cat(list(self.parts)).detach()


def follow(optimizer, model, steps, changes=None):
    for step in range(optimizer.steps, steps):
        if step in (changes or {}):
            optimizer.set_levels(changes[step])
        optimizer.zero_grad()
        model(moves(optimizer.worker, step)).backward()
        optimizer.step()


def on_ranks(group, levels, changes, steps):
    model = Pushed()
    optimizer = wrap(group, model.parameters(), levels, model=model, weight=group.rank() + 1)
    follow(optimizer, model, steps, changes)
    own = model.values
    optimizer.close()
    return own


def simulated(levels, changes, steps):
    sgd = functools.partial(torch.optim.SGD, lr=1.0)
    sim = Simulator(Pushed(), lambda out, _: out, sgd, levels, 4, weights=[1, 2, 3, 4])
    for step in range(steps):
        if step in changes:
            sim.set_levels(changes[step])
        sim.step(torch.stack([moves(worker, step) for worker in range(4)]))
    return sim


def mean_move(steps):
    return sum((worker + 1) / 10 * moves(worker, step) for worker in range(4) for step in steps)


def test_new_periods_count_from_the_change_and_send_no_model(ranks):
    retimed = [Level(3, group_size=2), Level(6)]
    got = ranks(4, on_ranks, PAIRS, {5: retimed}, 10)
    expected, weights = np.zeros((4, 200)), np.arange(1.0, 5)
    rounds = {2: [[0, 1], [2, 3]], 4: [[0, 1, 2, 3]], 8: [[0, 1], [2, 3]]}
    for step in range(10):
        expected += np.stack([moves(worker, step) for worker in range(4)])
        for members in rounds.get(step + 1, ()):
            expected[members] = np.average(expected[members], 0, weights[members])
    np.testing.assert_allclose(torch.stack(got), expected, atol=1e-12)


MENU = [
    PAIRS,
    [Level(3, compress="int4")],
    [Level(1, groups=CROSSED, compress="int8"), Level(4, compress="int4", overlap_steps=3)],
    [Level(1, groups=CROSSED, compress="int4"), Level(2, compress="bf16", overlap_steps=1)],
    [Level(1, group_size=1), Level(2, group_size=3), Level(4, compress="int4", fragments=2)],
]
SCHEDULES = st.dictionaries(st.integers(0, 15), st.sampled_from(MENU), min_size=1, max_size=4)


@examples(40)
@given(st.sampled_from(MENU), SCHEDULES)
def test_no_change_loses_any_part_of_any_update(levels, changes):
    sim = simulated(levels, changes | {16: [Level(1)]}, 17)
    torch.testing.assert_close(sim.worker_model(3).values, mean_move(range(17)), atol=1e-12, rtol=0)


RICH = [
    *MENU,
    every_option(),
    [Level(1, groups=CROSSED), Level(2, outer_optimizer=OUTER, compress="int8")],
    [Level(2, outer_optimizer=OUTER, correct_drift=True, compress="int4")],
]


@examples(12)
@given(
    st.sampled_from(RICH), st.dictionaries(st.integers(1, 18), st.sampled_from(RICH), min_size=3)
)
def test_ranks_and_the_simulator_change_alike(ranks, levels, changes):
    sim = simulated(levels, changes, 20)
    for worker, got in enumerate(ranks(4, on_ranks, levels, changes, 20)):
        torch.testing.assert_close(got, sim.worker_model(worker).values, atol=1e-9, rtol=0)


@pytest.mark.parametrize("factory", [OUTER, OUTER_ADAM])
def test_outer_momentum_moves_to_other_groups_and_fragments(ranks, factory):
    def levels(**grouping):
        return [Level(1, **grouping), Level(2, outer_optimizer=factory)]

    streamed = [Level(1, group_size=3), Level(2, outer_optimizer=factory, fragments=2)]
    changes = {4: streamed, 5: levels(groups=CROSSED)}
    got = ranks(4, on_ranks, levels(group_size=2), {4: levels(groups=CROSSED)}, 8)
    weights = torch.zeros(200, dtype=torch.float64, requires_grad=True)
    outer = factory([weights])
    for start in range(0, 8, 2):
        weights.grad = -mean_move(range(start, start + 2))
        outer.step()
    torch.testing.assert_close(got[2], weights.detach(), atol=1e-7, rtol=0)

    there_and_back = simulated(levels(group_size=2), {}, 4)
    before = there_and_back.state_dict()["options"]["groups"][0]["fragments"][0]["outer_optimizer"]
    for each in changes.values():
        there_and_back.set_levels(each)
    after = there_and_back.state_dict()["options"]["groups"][0]["fragments"][0]["outer_optimizer"]
    torch.testing.assert_close(after["state"], before["state"])


def test_drift_terms_survive_regrouping():
    def levels(groups):
        return [Level(2, groups=groups, correct_drift=True), Level(4, correct_drift=True)]

    sim = simulated(levels([[0, 1], [2, 3]]), {}, 4)
    before = [each.clone() for each in sim.state_dict()["options"]["drift"]["terms"]]
    sim.set_levels(levels(CROSSED))
    assert before[0].any()
    torch.testing.assert_close(sim.state_dict()["options"]["drift"]["terms"], before)


def resumed(group, directory, cut):
    def start():
        model = Pushed()
        levels = [Level(2, group_size=2), Level(4, outer_optimizer=OUTER)]
        return wrap(group, model.parameters(), levels, model=model), model

    changes = {3: [Level(1, groups=CROSSED), Level(5, outer_optimizer=OUTER, overlap_steps=2)]}
    optimizer, model = start()
    follow(optimizer, model, cut, changes)
    hsgd.save(directory, model, optimizer)
    follow(optimizer, model, 16, changes)
    other, again = start()
    hsgd.load(directory, again, other)
    follow(other, again, 16, changes)
    hsgd.load(directory, model, optimizer)  # and back, in an optimizer that has moved on
    follow(optimizer, model, 16, changes)
    for each in (optimizer, other):
        each.close()
    return torch.equal(model.values, again.values), again.values


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
def test_changed_levels_come_back_with_a_checkpoint(ranks, tmp_path):
    results = [ranks(4, resumed, tmp_path / str(cut), cut) for cut in (2, 9, 16)]
    for each in results:
        assert all(same for same, _ in each)
        assert torch.equal(each[1][1], results[-1][1][1])


def refused(group):
    x = parameter(0.0)
    optimizer, rank = wrap(group, [x]), group.rank()
    errors = [
        outcome(lambda each=each: optimizer.set_levels(each))
        for each in (
            [Level(2 + (rank == 2))],
            [Level(3, group_size=2), Level(4 if rank == 1 else 6)],
            [Level(2, fragments=2)],
        )
    ]
    quiet = communication(lambda: push(optimizer, x, rank))
    for _ in range(3):
        push(optimizer, x, rank)
    return errors, quiet, x.item()


def test_bad_levels_are_refused_on_all_and_the_run_goes_on(ranks):
    results = ranks(4, refused)
    for rank, ((differ, bad_on_one, bad_on_all), quiet, value) in enumerate(results):
        assert isinstance(differ, MismatchError) and differ.worker == 2
        assert ("must divide" if rank == 1 else "worker 1's new ones") in str(bad_on_one)
        assert "needs as many tensors" in str(bad_on_all)
        assert (quiet, value) == ([], 6)


def by_the_rule(group):
    x = parameter(0.0)
    optimizer = wrap(group, [x], [Level(2, group_size=2), Level(4)])
    rates = [0.1, 0.2, 0.3, 0.4] + [0.4] * 8 + [0.19] * 8 + [0.05] * 40
    optimizer.param_groups[0]["lr"] = rates[0]
    hsgd.QuadraticRule(optimizer, alpha=0.6, longest=21)
    met = []
    for rate in rates[: 50 if group.rank() else None]:
        optimizer.param_groups[0]["lr"] = rate
        push(optimizer, x, 1)
        met += [optimizer.steps] * optimizer.run.at_common_point
    optimizer.finish()
    return met, optimizer.steps


def test_the_quadratic_rule_follows_the_rate(ranks):
    # (0.6 / 0.19)² = 9.97, down to a multiple of 2; then the limit, likewise.
    assert ranks(4, by_the_rule) == [([4, 8, 12, 16, 24, 44], 60)] * 4


def test_the_rule_sits_out_a_later_schedulers_warm_up_and_takes_a_new_base():
    x = parameter(0.0)
    optimizer = wrap(None, [x], [Level(2)], lr=0.5)
    hsgd.QuadraticRule(optimizer, alpha=1.0)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 0.001, total_iters=7)

    def period_after(steps):
        for _ in range(steps):
            push(optimizer, x, 1)
            scheduler.step()
        return optimizer.hierarchy.everyone.period

    assert [period_after(2) for _ in range(5)] == [2, 2, 2, 2, 4]
    optimizer.set_levels([Level(7)])
    assert period_after(15) == 7
    with pytest.raises(ValueError, match="already"):
        hsgd.QuadraticRule(optimizer, alpha=1.0)


def test_the_simulators_automatic_mode_refuses_levels_by_hand():
    auto = hsgd.Auto(network=hsgd.Network.regular([2], [1e9]), step_seconds=1.0)
    sim = Simulator(torch.nn.Linear(1, 1), torch.nn.MSELoss(), torch.optim.SGD, auto, 2)
    with pytest.raises(ValueError, match="sets the levels itself"):
        sim.set_levels([Level(3)])


def added_after_a_new_codec(group):
    """Signs would send both values of the late parameter with one size, where bf16 is exact."""
    first, late = parameter(0.0), parameter(0.0, 0.0)
    optimizer = wrap(group, [first], [Level(1, compress="sign")])
    push(optimizer, first, 1.0)
    optimizer.set_levels([Level(1, compress="bf16")])
    optimizer.add_param_group({"params": [late]})
    late.grad = -torch.tensor([1.0, 3.0], dtype=torch.float64)
    optimizer.step()
    return late.tolist()


def test_a_parameter_that_is_added_later_gets_the_present_codec(ranks):
    assert ranks(2, added_after_a_new_codec) == [[1.0, 3.0]] * 2
