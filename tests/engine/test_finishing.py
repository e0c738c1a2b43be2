"""The end of a run: the model that averaged() shows, and a warning of what no round has reached."""

import copy
import os
import signal
import time

import pytest
import torch
from torch import nn, optim

import hsgd
from hsgd import Level, TransportOptions
from tests.helpers import every_option, flat, nesterov, parameter, push, warnings_said, wrap


def shown_and_left(group, levels, collectives):
    pairs = []
    for steps in (3, 4, 6, 8, 9):
        x, y = parameter(*[0.0] * 70), parameter(0.0)
        optimizer = wrap(group, [x, y], levels, transport=TransportOptions(collectives=collectives))
        for _ in range(2):  # training may go on
            for step in range(steps):
                y.grad = torch.ones_like(y)
                push(optimizer, x, group.rank() + step / 7)
            with optimizer.averaged():
                shown = flat([x, y])
            optimizer.finish()
            pairs.append((shown, flat([x, y])))
        optimizer.close()
    return pairs


@pytest.mark.parametrize(
    ("levels", "collectives"),
    [
        ([Level(4, outer_optimizer=nesterov())], False),
        (every_option(), False),
        (every_option(), True),
    ],
    ids=["DiLoCo", "every option", "over collectives"],
)
@pytest.mark.sampled(3)
def test_finish_leaves_what_averaged_shows(ranks, levels, collectives):
    for pairs in ranks(4, shown_and_left, levels, collectives):
        torch.testing.assert_close(*zip(*pairs, strict=True), atol=1e-12, rtol=0)


def left_behind(group, kind):
    model = nn.ModuleDict({"student": nn.Linear(1, 1, bias=False)})
    model["other"] = copy.deepcopy(model["student"]).requires_grad_(kind == "optimizer")
    student, other = (each.weight for each in model.values())
    twin = student.detach().clone()
    listed = {"twin": [twin], "listed teacher": [student, other]}.get(kind, [student])
    with warnings_said() as early:
        optimizer, second = wrap(group, listed, [Level(2)], model=model), optim.SGD([other], 1.0)
        for _ in range(5):
            push(optimizer, listed[0], group.rank())
            if kind == "optimizer":
                push(second, other, group.rank())
            elif kind == "twin":
                student.data.copy_(twin)
            elif kind != "nothing":
                other.data.lerp_(student.data, 0.5)
    with warnings_said() as said:
        optimizer.finish()
    own = other.item()
    optimizer.average(model["other"])
    return early, said, own, other.item()


@pytest.mark.parametrize("kind", ["optimizer", "teacher", "listed teacher", "twin", "nothing"])
def test_finish_names_what_still_differs_and_average_mends_it(ranks, kind):
    (early, said, first, mean), (_, also, second, same) = ranks(2, left_behind, kind)
    name = "student.weight" if kind == "twin" else "other.weight"
    assert said == also and [f"reached {name}," in each for each in said] == [True] * (
        kind != "nothing"
    )
    assert [name in each for each in early] == [True] * (kind == "optimizer")
    assert mean == same == pytest.approx((first + second) / 2)
    assert (first == second) == (kind not in ("optimizer", "teacher"))


def teacher_in_the_optimizer(group):
    student, teacher = parameter(0.0), parameter(0.0).requires_grad_(False)
    optimizer = wrap(group, [student, teacher], [Level(6, outer_optimizer=nesterov())])
    for _ in range(6):
        with torch.no_grad():
            teacher += group.rank()
        push(optimizer, student, 1)
    return teacher.item()


def test_a_frozen_parameter_that_is_written_at_every_step_gets_the_plain_mean(ranks):
    assert ranks(2, teacher_in_the_optimizer) == [3, 3]


def stopped_with_one_out_of_data(group, directory, batches):
    model = nn.Linear(1, 1, bias=False)
    levels = [Level(3, group_size=2), Level(3 * 10**6, outer_optimizer=nesterov())]
    optimizer = wrap(group, model.parameters(), levels, model=model)
    with hsgd.StopSignal(optimizer, process_group=group) as stop:
        while optimizer.steps < batches[group.rank()]:
            time.sleep(0.01)
            push(optimizer, model.weight, group.rank())
            if (group.rank(), optimizer.steps) == (3, 10):
                os.kill(os.getpid(), signal.SIGTERM)
            if stop.agreed():
                break
        else:
            optimizer.finish()
        assert stop.agreed() and stop.signal == signal.SIGTERM and stop.cut_short
        hsgd.save(directory, model, optimizer)
    return optimizer.steps, model.weight.item()


def test_a_stop_is_agreed_and_saved_though_a_worker_is_out_of_data(ranks, tmp_path):
    ((steps, value),) = set(ranks(4, stopped_with_one_out_of_data, tmp_path, [2, 999, 999, 999]))
    assert 10 <= steps < 999 and hsgd.load_mean(tmp_path)["weight"].item() == value
