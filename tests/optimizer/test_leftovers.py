"""What hsgd puts into torch's own state goes again, and never while torch is using it.

The counts run in a worker, since a failure leaves torch unusable. The pool checks that no dispatch
mode stays behind.
"""

import contextlib
import gc

import pytest
import torch
from torch import nn, optim
from torch.utils.flop_counter import FlopCounterMode

from hsgd import Level, Monitor
from hsgd._torch import current_dispatch_mode, hooks_of
from tests.helpers import wrap

#: Of a step: two products of 3 x 4 x 1, the forward pass and the weight's gradient.
FLOPS = 2 * 2 * 3 * 4


def watched(group):
    model = nn.Linear(4, 1)
    optimizer = wrap(group, model.parameters(), [Level(2)], model=model)
    return model, optimizer, Monitor(optimizer)


def passes(model):
    model(torch.ones(3, 4)).sum().backward()


def interrupted_while_counting(group):
    model, optimizer, monitor = watched(group)
    passes(model)
    optimizer.step()
    passes(model)
    assert current_dispatch_mode() is not None
    return monitor


SURROUNDINGS = {
    "nothing": contextlib.nullcontext,
    "inference": torch.inference_mode,
    "another mode": lambda: FlopCounterMode(display=False),
}


def collected_inside(group, name):
    interrupted_while_counting(group)
    with SURROUNDINGS[name]():
        mode = current_dispatch_mode()
        gc.collect()
        undisturbed = current_dispatch_mode() is mode  # it might have struck inside an operator
    optim.SGD(nn.Linear(1, 1).parameters()).step()
    return undisturbed


@pytest.mark.parametrize("name", SURROUNDINGS)
def test_a_collected_monitors_count_ends_at_any_optimizers_next_step(ranks, name):
    assert ranks(1, collected_inside, name) == [True]


def stepped_inside(group, name):
    model, optimizer, monitor = watched(group)
    if name == "backward":
        model.weight.register_post_accumulate_grad_hook(lambda _: optimizer.step())
    for _ in range(5):
        passes(model)
        if name != "backward":
            with SURROUNDINGS[name]():
                optimizer.step()
    return monitor.metrics()["flops"]


@pytest.mark.parametrize("name", [*SURROUNDINGS, "backward"])
def test_a_step_may_be_taken_where_no_mode_can_be_left(ranks, name):
    assert ranks(1, stepped_inside, name) == [5 * FLOPS]


def run_again(group):
    held = interrupted_while_counting(group)  # as a notebook's traceback holds it
    return stepped_inside(group, "nothing"), held.metrics()["steps"]


def test_a_run_after_an_interrupted_one_is_counted(ranks):
    assert ranks(1, run_again) == [(5 * FLOPS, 1)]


def closed(group):
    interrupted_while_counting(group).close()
    return current_dispatch_mode()


def test_closing_ends_the_count_at_once(ranks):
    assert ranks(1, closed) == [None]


def wrapped_again(group):
    model = nn.Linear(4, 1)
    inner, counts = optim.SGD(model.parameters()), []

    def collect(*_):
        gc.collect()

    inner.register_step_post_hook(collect)
    model.register_load_state_dict_pre_hook(collect)
    model.register_load_state_dict_post_hook(collect)
    for use in [inner.step, lambda: model.load_state_dict(model.state_dict())] * 2:
        optimizer = wrap(group, inner, [Level(2, compress="int8")], model=model)
        optimizer.circle = optimizer  # as a scheduler makes one
        optimizer.close()
        del optimizer
        use()
        counts.append(len(hooks_of(inner, "step", "post")) + len(model._load_state_dict_pre_hooks))
    return counts


def test_hooks_of_a_collected_optimizer_neither_break_a_loop_over_them_nor_pile_up(ranks):
    assert all(len(set(counts)) == 1 for counts in ranks(2, wrapped_again))


def test_a_model_with_no_other_hooks_is_left_clean():
    model = nn.Linear(4, 1)
    monitor = Monitor(wrap(None, model.parameters(), [Level(2, compress="int8")], model=model))
    tables = [each for name, each in vars(model).items() if name.endswith("_hooks")]
    assert sum(map(len, tables)) == 3
    del monitor
    gc.collect()
    assert not any(tables)
