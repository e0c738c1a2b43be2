"""``scale_inner``: the settings that the inner step sees, and those that the user reads."""

import functools

import numpy as np
import pytest
import torch
from torch import nn

from hsgd import HSGD, Level, Simulator, Sites
from tests.helpers import PAIRS, TIMEOUT, moves, parameter, wrap
from tests.sites.site_jobs import at_once

SETTINGS = {"lr": 0.1, "betas": (0.9, 0.95), "weight_decay": 0.5}
adamw = functools.partial(torch.optim.AdamW, **SETTINGS)
STEPS, PERIOD = 8, 4


def numpys(workers, sites):
    """AdamW as the docs say that it is scaled, with plain means of all workers."""
    lr, decay, beta_2 = 0.1 / sites**0.5, 0.5 / sites**0.5, 0.95 ** (1 / workers)
    x, mean, square = np.ones((workers, 200)), 0, 0
    for step in range(1, STEPS + 1):
        gradients = np.stack([moves(worker, step) for worker in range(workers)])
        mean, square = 0.8 * mean + 0.2 * gradients, beta_2 * square + (1 - beta_2) * gradients**2
        direction = mean / (1 - 0.8**step) / (np.sqrt(square / (1 - beta_2**step)) + 1e-8)
        x = x * (1 - lr * decay) - lr * direction
        if not step % PERIOD:
            x[:] = x.mean(0)
    return x[0]


def read(optimizer):
    return {key: optimizer.param_groups[0][key] for key in SETTINGS}


def trained(group, levels):
    x = nn.Parameter(torch.ones(200, dtype=torch.float64))
    optimizer, seen = wrap(group, [adamw([x])], levels), []

    def closure(step):
        seen.append(read(optimizer))
        x.grad = moves(group.rank(), step)

    optimizer.register_step_post_hook(lambda *_: seen.append(read(optimizer)))
    for step in range(1, STEPS + 1):
        optimizer.step(functools.partial(closure, step))
    return x.detach().numpy(), [*seen, read(optimizer)]


@pytest.mark.parametrize(("inner", "sites"), [([], 4), ([Level(PERIOD, group_size=2)], 2)])
def test_the_step_is_scaled_and_the_user_reads_what_they_set(ranks, inner, sites):
    for got, seen in ranks(4, trained, [*inner, Level(PERIOD, scale_inner=True)]):
        np.testing.assert_allclose(got, numpys(4, sites), atol=1e-12)
        assert seen == [SETTINGS] * (2 * STEPS + 1)


class Linear(nn.Module):
    def __init__(self):
        super().__init__()
        self.x = nn.Parameter(torch.ones(200, dtype=torch.float64))

    def forward(self, gradient):
        return self.x @ gradient


class OwnAdamW(torch.optim.AdamW):
    """Unknown to the simulator, which so gives each worker an optimizer of its own."""


@pytest.mark.parametrize("make", [adamw, functools.partial(OwnAdamW, **SETTINGS)])
def test_the_simulator_scales_alike(make):
    sim = Simulator(Linear(), lambda loss, _: loss, make, [Level(PERIOD, scale_inner=True)], 3)
    for step in range(1, STEPS + 1):
        sim.step(torch.stack([moves(worker, step) for worker in range(3)]))
    np.testing.assert_allclose(sim.worker_model(1).x.detach(), numpys(3, 3), atol=1e-12)
    assert read(sim.optimizer) == SETTINGS


@pytest.mark.slow
def test_the_rate_follows_the_sites_that_take_part(tmp_path):
    def joined(name, weight):
        inner = adamw([parameter(0.0)])
        inner.register_step_pre_hook(lambda own, *_: rates[name].append(read(own)["lr"]))
        options = {"sites": Sites(tmp_path, name, quorum=1), "weight": weight, "timeout": TIMEOUT}
        return HSGD(inner, [Level(1, scale_inner=True)], **options)

    def all_step(*sites):
        at_once(*(site.step for site in sites))
        return rates["a"][-1]

    rates = {name: [] for name in "abc"}
    first = joined("a", 1)
    assert all_step(first) == 0.1
    others = joined("b", 1), joined("c", 2)
    # The shares are 1/4, 1/4 and 1/2, whose squares add up to 3/8.
    assert [all_step(first, *others) for _ in range(3)][-1] == pytest.approx(0.1 * (3 / 8) ** 0.5)
    for site in others:
        site.close()
    assert [all_step(first) for _ in range(2)][-1] == 0.1
    first.close()


def test_tensors_stay_tensors_and_a_long_memory_stays_as_it_is():
    seen, betas = [], (torch.tensor(0.9), torch.tensor(0.9999))
    make = functools.partial(OwnAdamW, lr=torch.tensor(0.1), betas=betas)
    sim = Simulator(Linear(), lambda loss, _: loss, make, [Level(2, scale_inner=True)], 4)
    own = sim._optimizers.by_worker[0]
    own.register_step_pre_hook(lambda *_: seen.append(read(own)))
    sim.step(torch.ones(4, 200, dtype=torch.float64))
    torch.testing.assert_close(
        [seen[0]["lr"], *seen[0]["betas"]], [*torch.tensor([0.05, 0.8, 0.9999])]
    )


def test_an_inner_level_is_refused():
    levels = [Level(2, group_size=1, scale_inner=True), PAIRS[-1]]
    with pytest.raises(ValueError, match="only the last level can have scale_inner"):
        HSGD(adamw([parameter(0.0)]), levels)
