"""Upward divergence between sites, against its exact value."""

import functools
import math
import re

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

import hsgd
from hsgd import Level
from hsgd.cli.main import main
from hsgd.telemetry.run import read_run
from tests import reference
from tests.helpers import subgroup
from tests.sites.bowls import Site
from tests.sites.site_jobs import at_once, join
from tests.telemetry.logging_sites import entries

WEIGHTS = [1, 2, 5]


def gradient(worker, step, size):
    """It grows with the step, so that a sketch of any other step gives another figure."""
    return np.random.default_rng(worker).normal(size=size) * (1 + step)


def exact(step, size, weights=WEIGHTS):
    vectors = np.stack([gradient(at, step, size) for at in range(len(weights))])
    return reference.divergence(vectors, [[(list(range(len(weights))), 4)]], weights)[0][-1]


def train_all(sites, steps):
    def train(at, site):
        for _ in range(steps):
            site.x.grad = torch.from_numpy(gradient(at, site.steps, site.x.shape))
            site.optimizer.step()
        site.optimizer.finish()

    at_once(*(functools.partial(train, *each) for each in enumerate(sites)))


def three_sites(store, size, level=4):
    options = {"level": level, "quorum": 3, "size": size}
    return [Site(store, f"s{at}", weight=w, **options) for at, w in enumerate(WEIGHTS)]


@pytest.mark.parametrize(
    ("size", "overlap", "error"),
    [(9, 0, 1e-5), pytest.param(50_000, 2, 0.15, marks=pytest.mark.slow)],
)
def test_monitors_logs_the_store_and_the_plan_have_it(tmp_path, capsys, size, overlap, error):
    sites = three_sites(tmp_path / "store", size, [Level(4, overlap_steps=overlap)])
    monitors = [
        hsgd.Monitor(site.optimizer, tmp_path / str(at), divergence_every=8, flops=False)
        for at, site in enumerate(sites)
    ]
    train_all(sites, 24)
    expected = pytest.approx({step: exact(step, size) for step in (0, 4, 8, 16)}, rel=error)
    assert {each.metrics()["divergence/upward"] for each in monitors} == {
        monitors[0].sample.divergence.upward
    }
    logged = read_run(tmp_path / "1").events("divergence")
    assert {each["step"]: each["upward"] for each in logged} == expected
    stored = filter(None, (entry["divergence"] for entry in entries(tmp_path / "store")))
    assert {each["step"]: each["upward"] for each in stored} == expected
    for place in ("store", "0"):
        assert main(["plan", str(tmp_path / place)]) == 0
        said = capsys.readouterr().out
        assert "3 sites" in said and float(re.search(r"Divergence is (\S+) times", said)[1]) > 10


def test_the_tracker_compares_sites_after_rounds_and_says_when_it_cannot(tmp_path):
    sites = three_sites(tmp_path, 9)
    trackers = [hsgd.DivergenceTracker(site.optimizer, automatic=True) for site in sites[:2]]
    trackers[1].noise_variance = 0.9
    train_all(sites, 12)
    expected = np.array([exact(0, 9, [1, 2]), exact(4, 9, [1, 2]), exact(8, 9, [1, 2])])
    for tracker, noise in zip(trackers, (0, 0.9 * 4 / 9), strict=True):
        np.testing.assert_allclose([e.upward for e in tracker.history], expected - noise, 1e-5)
    with pytest.warns(RuntimeWarning, match="only this site's workers"):
        assert math.isnan(trackers[0].measure().upward)


def test_a_lone_monitor_gives_no_figure_rather_than_zero(tmp_path):
    sites = three_sites(tmp_path, 9)
    monitor = hsgd.Monitor(sites[0].optimizer, flops=False)
    train_all(sites, 8)
    assert {"divergence/noise", "divergence/upward"} & set(monitor.metrics()) == {
        "divergence/noise"
    }


def in_unlike_sites(_, store, width):
    """Ranks 0 and 1 are one sharded worker, and ranks 2 and 3 are two workers of another site."""
    rank, pairs = dist.get_rank(), [subgroup(0, 1), subgroup(2, 3)]
    alone = [subgroup(at) for at in range(2)]
    if rank > 3:
        return None
    model, worker = nn.Linear(width, 3, bias=False), max(rank - 1, 0)
    if rank < 2:
        fully_shard(model, mesh=DeviceMesh.from_group(pairs[0], "cpu"))
    group = alone[rank] if rank < 2 else pairs[1]
    optimizer = join(store, "aabb"[rank], [Level(4)], model, process_group=group, weight=1 + worker)
    monitor = hsgd.Monitor(optimizer, flops=False)
    for _ in range(8):
        optimizer.zero_grad()
        wanted = 100 + torch.from_numpy(gradient(worker, 0, (3, width))).float()
        (model(torch.eye(width)) * wanted.T).sum().backward()
        optimizer.step()
        monitor.log(loss=rank)
    found = monitor.metrics()
    optimizer.finish()
    optimizer.close()
    return found["divergence/upward"]


@pytest.mark.slow
@pytest.mark.parametrize(("width", "error"), [(5, 1e-3), (1000, 0.15)])
def test_sites_may_differ_in_workers_and_sharding(ranks, tmp_path, width, error):
    """The gradients have a large part in common, which only sketches that are alike cancel."""
    vectors = np.stack([gradient(worker, 0, 3 * width) for worker in range(3)])
    tree = [[([0], 4), ([1, 2], 4)], [([0, 1, 2], 4)]]
    upward = reference.divergence(vectors, tree, [1, 2, 3])[0][-1]
    assert ranks(8, in_unlike_sites, tmp_path, width)[:4] == pytest.approx([upward] * 4, rel=error)
    first = entries(tmp_path)[0]["sites"]
    assert (first["a"]["loss"], first["b"]["loss"]) == pytest.approx((0.5, 2.6))
