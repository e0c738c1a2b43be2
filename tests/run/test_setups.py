"""A rewind and a sick site leave no trace, whatever state a site keeps of its own."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import hsgd
from hsgd import Level
from tests.helpers import nesterov, subgroup
from tests.sites.site_jobs import close, network, train, values

OUTER = nesterov(0.7, 0.5)
SETUPS = {
    "inner options": [Level(2, compress="int8", outer_optimizer=OUTER), Level(4)],
    "overlap": [Level(2), Level(4, compress="int8", outer_optimizer=OUTER, overlap_steps=2)],
    "eager": [Level(2), Level(4, overlap_steps=3, eager=True, outer_optimizer=OUTER)],
    "inner overlap": [Level(2, overlap_steps=1), Level(4, overlap_steps=1)],
    "drift": [Level(2, correct_drift=True), Level(4)],
    "residual in the model": [Level(2), Level(4, compress="int8", residual_in_model=True)],
}


def site_of(store, name, setup, workers, quorum):
    model = network()
    inner = torch.optim.Adam(model.parameters(), 0.01)
    sites = hsgd.Sites(store, name, quorum=quorum, grace=timedelta(seconds=10))
    given = {"sites": sites, "process_group": workers, "timeout": timedelta(seconds=25)}
    return model, hsgd.HSGD(inner, SETUPS.get(setup, setup), model=model, **given)


def rewound(folder, setup, spike):
    worker = (group := dist.group.WORLD).rank()
    model, optimizer = site_of(folder, "a", setup, group, 1)
    train(model, optimizer, worker, 7)
    if group.rank() == 0:
        hsgd.Run(folder).keep(1)
    model[0].weight.data.mul_(spike)
    train(model, optimizer, worker, 8)
    if group.rank() == 0:
        hsgd.Run(folder).rewind(1)
    while optimizer.steps >= 15:
        train(model, optimizer, worker, 1)
    steps = optimizer.steps
    while optimizer.steps < 16 - 3 * worker:  # The workers' data is uneven.
        train(model, optimizer, worker, 1)
    optimizer.finish()
    optimizer.close()
    return steps, optimizer.steps, values(model)


@pytest.mark.sampled(6)
@pytest.mark.parametrize("setup", SETUPS)
def test_after_a_rewind_a_site_goes_on_as_if_there_had_been_no_spike(pair, tmp_path, setup):
    (*_, calm), _ = pair(rewound, tmp_path / "calm", setup, 1)
    for *steps, spiked in pair(rewound, tmp_path / "spiked", setup, 1e3):
        assert steps == [4, 16]
        close(spiked, calm)


def with_a_sick_worker(folder, setup):
    site, worker = divmod(dist.get_rank(), 2)
    group = [subgroup(0, 1), subgroup(2, 3)][site]
    model, optimizer = site_of(folder, "ab"[site], setup, group, 2)
    train(model, optimizer, worker, 13)
    if site == 1 and worker == 0:
        model[0].weight.data.mul_(1e4)
    while optimizer.steps < 32 - 3 * worker:
        train(model, optimizer, worker, 1)
    optimizer.finish()
    optimizer.close()
    return values(model)


@pytest.mark.slow
@pytest.mark.parametrize("setup", SETUPS)
def test_a_sick_worker_spoils_nothing_and_its_site_recovers(four, tmp_path, setup):
    first, *others = four(with_a_sick_worker, tmp_path, setup)
    assert first.abs().max() < 100 and all(torch.equal(first, each) for each in others)
    assert hsgd.Run(tmp_path).status().sites["b"].steps > 16


def automatic(folder):
    model, optimizer = site_of(folder, "a", "auto", group := dist.group.WORLD, 1)
    train(model, optimizer, group.rank(), 40)
    model[0].weight.data.mul_(1e3)
    train(model, optimizer, group.rank(), 40)
    if group.rank() == 0:
        hsgd.Run(folder).rewind(0)
    while optimizer.steps >= 80:
        train(model, optimizer, group.rank(), 1)
    steps = optimizer.steps
    train(model, optimizer, group.rank(), 60)
    optimizer.finish()
    optimizer.close()
    return (steps, optimizer.steps), values(model)


@pytest.mark.slow
def test_the_automatic_mode_follows_a_rewind(pair, tmp_path):
    (counts, first), (others, second) = pair(automatic, tmp_path)
    assert counts == others == (0, 60)
    assert torch.equal(first, second) and first.abs().max() < 100
