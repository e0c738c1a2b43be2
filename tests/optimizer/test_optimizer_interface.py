"""HSGD is a torch optimizer in full."""

import copy
import subprocess
import sys
from datetime import timedelta

import pytest
import torch
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.optim.lr_scheduler import OneCycleLR, StepLR

from hsgd import HSGD, Level
from tests.helpers import communication, flat, parameter, push, wrap

LEVELS = [Level(2, groups="host"), Level(4)]
OPTIMIZERS = {
    "sgd": lambda p: torch.optim.SGD(p, lr=0.1, momentum=0.9),
    "adamw": lambda p: torch.optim.AdamW(p, lr=0.1),
    "fused": lambda p: torch.optim.Adam(p, lr=0.1, fused=True),
    "lbfgs": lambda p: torch.optim.LBFGS(p, max_iter=3),
}


def alone(name, wrapped):
    torch.manual_seed(0)
    model = torch.nn.Linear(3, 2)
    optimizer = OPTIMIZERS[name](model.parameters())
    return model, HSGD(optimizer, LEVELS, model=model) if wrapped else optimizer


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_one_worker_is_the_inner_optimizer_with_closures_and_schedulers(name):
    def run(wrapped):
        model, optimizer = alone(name, wrapped)
        scheduler = OneCycleLR(optimizer, 0.1, total_steps=9, cycle_momentum=name != "lbfgs")

        def closure():
            optimizer.zero_grad()
            loss = model(torch.randn(5, 3)).square().mean()
            loss.backward()
            return loss

        losses = []
        for _ in range(8):
            losses.append(optimizer.step(closure).item())
            scheduler.step()
        return losses, flat(model.parameters()).tolist()

    assert run(True) == run(False)


@pytest.mark.parametrize("name", ["sgd", "fused"])
@pytest.mark.parametrize("unscale_first", [False, True])
def test_grad_scaler_gives_the_inner_optimizers_result(name, unscale_first):
    def run(wrapped):
        model, optimizer = alone(name, wrapped)
        scaler = torch.amp.GradScaler("cpu", init_scale=1000.0)
        for step in range(5):
            optimizer.zero_grad()
            overflow = float("inf") if step == 2 else 1.0
            scaler.scale(overflow * model(torch.randn(5, 3)).square().mean()).backward()
            if unscale_first:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
        return scaler.get_scale(), flat(model.parameters()).tolist()

    assert run(True) == run(False)


def overflow_on_worker_one(group):
    x = parameter(0.0, dtype=torch.float32)
    optimizer, scaler = wrap(group, [x], [Level(1)]), torch.amp.GradScaler("cpu")
    scaler.scale(x.sum() * (float("inf") if group.rank() else -6.0)).backward()
    scaler.step(optimizer)
    return optimizer.steps, x.item()


def test_an_overflow_skips_the_update_but_not_the_round(ranks):
    assert ranks(2, overflow_on_worker_one) == [(1, 3.0)] * 2


def test_hooks_run_once_and_in_torchs_order():
    def run(wrapped):
        _, optimizer = alone("sgd", wrapped)
        calls = []
        for name in ("step", "state_dict", "load_state_dict"):
            for when in ("pre", "post"):
                register = getattr(optimizer, f"register_{name}_{when}_hook")
                register(lambda *args, tag=(name, when): calls.append((tag, args[0] is optimizer)))
        optimizer.register_step_pre_hook(lambda _, args, kwargs: (args, {"closure": lambda: 7}))
        optimizer.register_state_dict_post_hook(lambda _, state: state | {"note": 1})
        result, state = optimizer.step(), optimizer.state_dict()
        optimizer.load_state_dict(state)
        return calls, result, state["note"]

    assert run(True) == run(False)


def changes_after_loading(group):
    x, y = parameter(0.0), parameter(10.0 * group.rank())
    optimizer = wrap(group, [x], [Level(1)])
    scheduler = StepLR(optimizer, 1, gamma=0.5)
    push(optimizer, x, 0.0)
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    scheduler.step()
    optimizer.add_param_group({"params": [y]})
    push(optimizer, x, 1.0)
    return x.item(), y.item()


def test_scheduler_and_new_groups_take_effect_after_loading(ranks):
    assert ranks(2, changes_after_loading) == [(0.5, 5.0)] * 2


def through_get_state_dict(group, name, flatten):
    def build():
        model = torch.nn.Linear(2, 2)
        inner = getattr(torch.optim, name)(model.parameters(), lr=0.1)
        return model, wrap(group, inner, [Level(1)], model=model)

    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    model, optimizer = build()
    StepLR(optimizer, 1)
    calls = communication(lambda: get_optimizer_state_dict(model, optimizer, options=options))
    untouched = optimizer.steps
    for _ in range(3):
        push(optimizer, model.weight, 1.0)
    optimizer.zero_grad()
    state = get_optimizer_state_dict(model, optimizer, options=options)
    model, resumed = build()
    calls += communication(lambda: set_optimizer_state_dict(model, resumed, state, options=options))
    return calls, untouched, optimizer.steps, resumed.steps


@pytest.mark.parametrize(("name", "flatten"), [("SGD", False), ("Adam", False), ("Adam", True)])
def test_get_state_dict_neither_advances_nor_loses_the_schedule(ranks, name, flatten):
    assert ranks(2, through_get_state_dict, name, flatten) == [([], 0, 3, 3)] * 2


def test_a_real_step_at_zero_lr_counts():
    x = parameter(1.0)
    optimizer = wrap(None, [x], lr=0.0)
    push(optimizer, x, 0.0)
    assert optimizer.steps == 1


def resumed_in_mid_period(group, interrupt_at, folder):
    x = parameter(0.0)
    optimizer = wrap(group, torch.optim.Adam([x], lr=0.1))
    for step in range(9):
        if step == interrupt_at:
            path = folder / str(group.rank())
            torch.save((x.detach(), optimizer.state_dict()), path)
            x = parameter(0.0)
            optimizer = wrap(group, torch.optim.Adam([x], lr=0.1))
            x.data, state = torch.load(path, weights_only=True)
            optimizer.load_state_dict(state)
        push(optimizer, x, group.rank() - step)
    return x.item()


def test_state_dict_resumes_bit_for_bit(ranks, tmp_path):
    uninterrupted = ranks(4, resumed_in_mid_period, None, tmp_path)
    assert ranks(4, resumed_in_mid_period, 3, tmp_path) == uninterrupted


@pytest.mark.parametrize(("stored", "shown"), [('{"version": 9}', "version 9"), ("{", "damaged")])
def test_an_unreadable_schedule_loads_nothing(stored, shown):
    _, optimizer = alone("sgd", True)
    state = optimizer.state_dict()
    state["param_groups"][0].update(hsgd=stored, lr=5.0)
    with pytest.raises(ValueError, match=shown):
        optimizer.load_state_dict(state)
    assert optimizer.param_groups[0]["lr"] == 0.1


def test_a_plain_optimizers_state_loads_and_a_lone_worker_can_be_copied():
    _, optimizer = alone("sgd", True)
    optimizer.step()
    optimizer.load_state_dict(torch.optim.SGD(torch.nn.Linear(3, 2).parameters(), 7).state_dict())
    twin = copy.deepcopy(optimizer)
    twin.step()
    assert (optimizer.steps, twin.steps, twin.param_groups[0]["lr"]) == (1, 2, 7)


def test_the_inner_optimizers_own_methods_pass_through():
    class WithModes(torch.optim.SGD):
        def eval(self):
            return "evaluating"

    assert wrap(None, WithModes([parameter(0.0)])).eval() == "evaluating"


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"weight": 0}, ValueError),
        ({"weight": float("nan")}, ValueError),
        ({"warmup_steps": -1}, ValueError),
        ({"timeout": 5}, TypeError),
        ({"timeout": timedelta(0)}, ValueError),
        ({"on_nonfinite": "ignore"}, ValueError),
        ({"model": "net"}, TypeError),
        ({"transport": "flat"}, TypeError),
    ],
)
def test_bad_arguments_are_named(options, error):
    with pytest.raises(error, match=next(iter(options))):
        wrap(None, [parameter(0.0)], **options)


def test_importing_hsgd_loads_no_optional_package():
    code = "import sys, hsgd; print(*{'matplotlib', 'scipy', 'tensorly'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], timeout=60).strip() == b""
