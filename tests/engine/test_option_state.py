"""The level options' state: where it lives, and what loading and adding parameters do to it."""

import functools
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn, optim
from torch.utils._pytree import tree_leaves

from hsgd import Level, Simulator
from tests.helpers import (
    alone,
    every_option,
    flat,
    moves,
    nesterov,
    parameter,
    push,
    wrap,
)


def load_after_wrapping(group, steps_before, who):
    model = nn.Linear(2, 2).double()
    optimizer = wrap(group, model.parameters(), every_option(), lr=0.1, model=model)
    for _ in range(steps_before):
        model(torch.randn(2).double()).sum().backward()
        optimizer.step()
    optimizer.zero_grad()
    if group.rank() in who:
        model.load_state_dict({"weight": torch.full((2, 2), 7.0), "bias": torch.full((2,), 7.0)})
    for _ in range(40):
        optimizer.step()
    pickle.dumps(model)
    return flat(model.parameters())


@pytest.mark.parametrize("steps_before", [0, 9])
def test_weights_loaded_after_wrapping_stand(ranks, steps_before):
    assert all((each == 7).all() for each in ranks(4, load_after_wrapping, steps_before, range(4)))


def test_workers_that_load_different_weights_come_together(ranks):
    first, *others = ranks(4, load_after_wrapping, 0, [0])
    torch.testing.assert_close(others, [first] * 3, atol=1e-9, rtol=0)


def add_group_then_reload(group):
    levels = [Level(2, compress="int8", outer_optimizer=nesterov(), correct_drift=True)]
    a, b = parameter(0.0), parameter(float(group.rank()))
    optimizer = wrap(group, [a], levels)
    for step in range(7):
        if step == 3:
            optimizer.add_param_group({"params": [b]})
        b.grad = torch.ones_like(b) * group.rank()
        push(optimizer, a, group.rank())
    twins = [parameter(0.0), parameter(0.0)]
    twin = wrap(group, [{"params": [each]} for each in twins], levels)
    torch._foreach_copy_([each.data for each in twins], [a.data, b.data])
    twin.load_state_dict(optimizer.state_dict())
    for each, tensors in ((optimizer, (a, b)), (twin, twins)):
        each.zero_grad()
        push(each, tensors[0], 1)
    return flat((a, b)).tolist(), flat(twins).tolist()


def test_parameters_added_later_are_averaged_and_saved(ranks):
    (first, twin), (second, _) = ranks(2, add_group_then_reload)
    assert first == second == twin


class ByNorm(optim.Optimizer):
    """Couples all tensors, so it cannot be cut into stretches."""

    def __init__(self, params):
        super().__init__(params, {})

    def step(self):
        parameters = self.param_groups[0]["params"]
        norm = flat(p.grad for p in parameters).norm()
        for each in parameters:
            each.data = each.data - each.grad / norm * each.dim()


def bowls(group, levels, storage="device"):
    worker = group.rank() if group else 0
    tensors = [
        nn.Parameter(torch.zeros(shape, dtype=torch.float64)) for shape in [(90, 70), (900,)]
    ]
    optimizer = wrap(group, tensors, levels, lr=0.3, outer_storage=storage)
    for step in range(9):
        goals = moves(worker, step, 7200).split([6300, 900])
        for tensor, goal in zip(tensors, goals, strict=True):
            tensor.grad = tensor.detach() - goal.view_as(tensor)
        optimizer.step()
    kept = tree_leaves(optimizer.state_dict()["param_groups"])
    mapped = Path("/proc/self/maps").read_text().count(f"{storage}/hsgd-state")
    return flat(tensors), sum(t.numel() for t in kept if torch.is_tensor(t)) / 7200, mapped


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = (nn.Parameter(torch.zeros(s).double()) for s in [(90, 70), (900,)])

    def forward(self, goal):
        return (torch.cat([self.a.flatten(), self.b]) - goal).square().sum() / 2


@pytest.mark.parametrize("outer", [ByNorm, optim.Adam, optim.Adagrad, optim.Adafactor])
def test_any_outer_optimizer_gives_on_ranks_what_it_gives_in_one_process(ranks, outer):
    levels = [Level(1, group_size=3), Level(3, outer_optimizer=outer)]
    sim = Simulator(Pair(), lambda loss, _: loss, functools.partial(optim.SGD, lr=0.3), levels, 5)
    for step in range(9):
        sim.step(torch.stack([moves(j, step, 7200) for j in range(5)]))
    for got, *_ in ranks(5, bowls, levels):
        torch.testing.assert_close(got, flat(sim.mean_model().parameters()), atol=1e-9, rtol=0)


@pytest.mark.parametrize(("compress", "models_each"), [(None, 2 / 4), ("int8", 3 / 2)])
def test_outer_state_is_pooled_and_can_live_in_files(ranks, tmp_path, compress, models_each):
    levels = [Level(1, group_size=2), Level(3, outer_optimizer=nesterov(), compress=compress)]
    on_device, in_files = (ranks(4, bowls, levels, place) for place in ("device", tmp_path))
    for (values, held, unmapped), (same, _, mapped) in zip(on_device, in_files, strict=True):
        assert held == pytest.approx(models_each, rel=0.05) and torch.equal(values, same)
        assert unmapped == 0 and mapped >= 2
    assert not list(tmp_path.iterdir())


def test_another_set_ups_state_is_refused_whole():
    source, target = alone(optim.SGD, compress="int8"), alone(optim.SGD, correct_drift=True)
    source.step()
    with pytest.raises(ValueError, match=r"is for worker 0 .* compress"):
        target.load_state_dict(source.state_dict())
    assert target.steps == 0
