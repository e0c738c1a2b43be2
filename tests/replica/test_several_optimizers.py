"""A list of inner optimizers, their parts, and separate wrappers."""

import copy
import gc
import pickle

import pytest
import torch
from torch import nn, optim

import hsgd
from hsgd import HSGD, Level, Simulator
from tests.helpers import flat, nesterov, parameter, push, warnings_said, wrap

OPTIONS = [Level(3, outer_optimizer=nesterov(), correct_drift=True, average_state_every=1)]


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)).double()


def recipe(parameters):
    matrices, rest = ([p for p in parameters if (p.dim() == 2) == wanted] for wanted in (1, 0))
    return [optim.Muon(matrices, lr=0.05), optim.AdamW(rest, lr=0.02)]


def batch(worker, step):
    return worker + torch.randn(5, 3, generator=torch.Generator().manual_seed(step)).double()


def loss_of(outputs, _=None):
    return (outputs - 1).square().mean()


def by_hand(steps):
    models = [network(), network()]
    pairs = [recipe(list(each.parameters())) for each in models]
    for step in range(steps):
        for worker, (model, pair) in enumerate(zip(models, pairs, strict=True)):
            model.zero_grad()
            loss_of(model(batch(worker, step))).backward()
            for each in pair:
                each.step()
                each.param_groups[0]["lr"] *= 0.9
        for first, second in zip(*(m.parameters() for m in models), strict=True):
            if step % 3 == 2:
                first.data = second.data.lerp_(first.data, 0.5).clone()
    return [flat(each.parameters()) for each in models]


def trained(group, levels, style, directory=None):
    def build():
        model = network()
        inner = recipe(list(model.parameters()))
        optimizer = wrap(group, inner, levels, model=model)
        scheduled = inner if style == "inner schedulers" else [optimizer]
        return model, optimizer, [optim.lr_scheduler.ExponentialLR(e, 0.9) for e in scheduled]

    model, optimizer, schedulers = build()
    monitor = hsgd.Monitor(optimizer)
    with warnings_said() as said:
        for step in range(8):
            optimizer.zero_grad()
            loss_of(model(batch(group.rank(), step))).backward()
            for each in (*(optimizer.parts if style == "parts" else [optimizer]), *schedulers):
                each.step()
            if directory and step == 3:
                hsgd.save(directory, model, optimizer)
                model, optimizer, schedulers = build()
                hsgd.load(directory, model, optimizer)
    assert optimizer.steps == 8 and not said, said
    assert directory or monitor.metrics()
    return flat(model.parameters())


@pytest.mark.parametrize("style", ["whole", "inner schedulers", "parts"])
def test_muon_with_adamw_matches_two_models_averaged_by_hand(ranks, style):
    torch.testing.assert_close(ranks(2, trained, [Level(3)], style), by_hand(8), atol=1e-9, rtol=0)


def test_with_options_it_resumes_and_matches_its_parts_and_the_simulator(ranks, tmp_path):
    whole = ranks(2, trained, OPTIONS, "whole")
    for other in (
        ranks(2, trained, OPTIONS, "whole", tmp_path),
        ranks(2, trained, OPTIONS, "parts"),
    ):
        torch.testing.assert_close(other, whole, atol=0, rtol=0)
    sim = Simulator(network(), loss_of, recipe, OPTIONS, 2)
    sim.attach_scheduler(lambda each: optim.lr_scheduler.ExponentialLR(each, 0.9))
    for step in range(8):
        sim.step(torch.stack([batch(worker, step) for worker in range(2)]))
        sim.load_state_dict(copy.deepcopy(sim.state_dict()))
    simulated = [flat(sim.worker_model(worker).parameters()) for worker in range(2)]
    torch.testing.assert_close(simulated, whole, atol=1e-6, rtol=0)


def test_groups_come_in_order_and_a_shared_parameter_is_refused():
    a, b = parameter(0.0), parameter(0.0)
    first, second = optim.SGD([a], 0.1, momentum=0.5), optim.Adam([b], 0.2)
    optimizer = HSGD([first, second], [Level(2)])
    assert [group["lr"] for group in optimizer.param_groups] == [0.1, 0.2]
    push(optimizer, b, 1)
    assert optimizer.state[b] is second.state[b] and len(optimizer.state) == 1
    twin = pickle.loads(pickle.dumps(optimizer))
    assert twin.parts[1].whole is twin and twin.steps == 1
    with pytest.raises(ValueError, match="in optimizers 0 and 1"):
        optimizer.add_param_group({"params": [a]})
    with pytest.raises(ValueError, match="in optimizers 0 and 1"):
        HSGD([first, optim.Adam([b, a])], [Level(2)])
    with pytest.raises(ValueError, match="LBFGS"):
        HSGD([first, optim.LBFGS([b])], [Level(2)])


def critic_steps_twice(group):
    critic, generator = parameter(0.0), parameter(0.0)
    inner = [optim.SGD([each], 1.0) for each in (critic, generator)]
    optimizer = wrap(group, inner, [Level(2, outer_optimizer=nesterov(0.5, 0.5))])
    for own, part in [(critic, 0), (critic, 0), (generator, 1)]:
        for each in (critic, generator):  # as Lightning's toggle_optimizer does
            each.requires_grad_(each is own).grad = None
        push(optimizer.parts[part], own, 2 * group.rank())
    return optimizer.steps, critic.item(), generator.item()


def test_a_part_that_steps_again_ends_the_step(ranks):
    assert ranks(2, critic_steps_twice) == [(2, 1.5, 0.75)] * 2


def two_wrappers(group, periods, reverse):
    model = nn.ParameterList([parameter(0.0), parameter(0.0)])
    (earlier := wrap(group, [parameter(0.0)], [Level(1)])).finish()
    earlier.close()
    if group.rank():  # one worker has collected an earlier wrapper, and the other has not
        del earlier
        gc.collect()
    wrappers = [
        wrap(group, [x], [Level(p)], model=model) for x, p in zip(model, periods, strict=True)
    ]
    with warnings_said() as said:
        for _ in range(2 + 2 * group.rank()):
            for optimizer, x in zip(wrappers, model, strict=True):
                push(optimizer, x, 1 + group.rank())
        for each in wrappers[:: -1 if reverse and group.rank() else 1]:
            each.finish()
    return flat(model).tolist(), [each.steps for each in wrappers], said


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("periods", "reverse"), [((1, 1), False), ((50, 3), False), ((9, 9), True)]
)
def test_two_wrappers_finish_with_2_and_4_batches(ranks, periods, reverse):
    assert ranks(2, two_wrappers, periods, reverse) == [([5, 5], [4, 4], [])] * 2
