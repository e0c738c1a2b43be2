"""Separate jobs train one model through a folder, and equal one job whose groups they are."""

import json
import logging
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

import hsgd
from hsgd import Level, MismatchError, SyncError, TopK
from hsgd.cli.main import main
from hsgd.rules.outer import OuterStep
from hsgd.sites import joining
from tests.helpers import flat, nesterov, subgroup
from tests.sites.site_jobs import (
    Job,
    all_finish,
    all_train,
    at_once,
    batch,
    close,
    inner,
    jobs,
    join,
    network,
    one_job,
    train,
    values,
)


def trimmed(changes, shares):
    return (changes * shares.unsqueeze(1)).sum(0).clamp(-0.01, 0.01)


FAR = {"compress": "sign", "outer_optimizer": "flat", "residual_in_model": True, "eager": True}
RULES = {
    "plain": Level(3),
    "int4 and Nesterov": Level(3, compress="int4", outer_optimizer=nesterov()),
    "streaming": Level(4, compress="int8", fragments=2, overlap_steps=1),
    "far": Level(4, overlap_steps=3, **FAR),
    "top-k and Adam": Level(3, compress=TopK(0.3), outer_optimizer=torch.optim.Adam),
    "median": Level(3, aggregate="median", adaptive_rate=True),
    "own mean, Adafactor": Level(3, aggregate=trimmed, outer_optimizer=torch.optim.Adafactor),
}


@pytest.mark.sampled(6)
@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("rule", RULES)
def test_sites_equal_one_job_and_a_late_one_takes_their_state(tmp_path, rule, count):
    levels, weights = [RULES[rule]], range(1, count + 1)
    sim = one_job(levels, weights, 13)
    with jobs(tmp_path, count, levels) as running:
        for worker, own in enumerate(all_train(running, 13)):
            close(own, values(sim.worker_model(worker)))
        running[0].optimizer.state_dict()  # which waits for a round in flight
        late = Job(tmp_path, "z", levels, seed=9)
        assert late.optimizer.steps == 12
        assert torch.equal(shared_state(late), shared_state(running[0]))
        if not rule.startswith("own"):
            assert_close(hsgd.load_mean(tmp_path), dict(late.model.state_dict()))
        late.optimizer.close()
        first, *others = all_finish(running)
        assert [each.optimizer.steps for each in running] == [13] * count
    close(first, values(sim.mean_model()))
    assert all(torch.equal(first, each) for each in others)
    assert_close(hsgd.load_mean(tmp_path), dict(running[0].model.state_dict()), rtol=0, atol=0)


def shared_state(job):
    return flat(each.values.double() for each in job.optimizer.run.context.elastic.shared.items())


def as_sites(group, store, sizes, levels, sharded):
    """``sharded`` gives each site's ranks to a worker."""
    rank, first, mine = dist.get_rank(), 0, None
    for at, (size, shards) in enumerate(zip(sizes, sharded, strict=True)):
        grid = torch.arange(first, first + size * shards).view(size, shards)
        workers, parts = ([subgroup(*e) for e in each.tolist()] for each in (grid.T, grid))
        if rank in grid:
            worker, shard = divmod(rank - first, shards)
            mine = at, workers[shard], parts[worker], sum(sizes[:at]) + worker
        first += size * shards
    at, workers, parts, worker = mine or (None,) * 4
    if at is None:
        return None
    model = network()
    if parts.size() > 1:
        fully_shard(model, mesh=DeviceMesh.from_group(parts, "cpu"))
    options = {"process_group": workers, "weight": 1 + worker, "quorum": len(sizes)}
    optimizer = join(store, f"site{at}", levels, model, **options)
    train(model, optimizer, worker, 11)
    optimizer.finish()
    optimizer.close()
    return values(model), optimizer.traffic()[-1]


@pytest.mark.sampled(3)
@pytest.mark.parametrize("rule", ["plain", "streaming", "far"])
def test_sites_of_unlike_sizes_equal_one_job(ranks, tmp_path, rule):
    results = ranks(
        8, as_sites, tmp_path, [3, 2], [Level(2), RULES[rule]][rule == "plain" :], [1, 1]
    )
    inside = Level(3 if rule == "plain" else 2, groups=[[0, 1, 2], [3, 4]])
    sim = one_job([inside, RULES[rule]], range(1, 6), 11)
    for own, traffic in results[:5]:
        close(own, values(sim.mean_model()))
        assert traffic.bytes_sent > 0 and traffic.algorithm == "store"


@pytest.mark.parametrize(
    ("codec", "options"),
    [
        ("bf16", {"correct_drift": True}),
        (None, {"correct_drift": True, "participation": 0.6}),
        (None, {}),
        ("bf16", {}),
        ("int8", {}),
    ],
)
@pytest.mark.sampled(5)
def test_sites_may_shard_differently(ranks, tmp_path, codec, options):
    outer = nesterov(0.7, 0.5) if codec == "int8" else "flat"
    level = Level(
        3, outer_optimizer=outer, compress=codec, overlap_steps=int(bool(codec)), **options
    )
    # The draw goes by the founder's number of levels, and any site may be the founder.
    levels = [Level(3), level] if "participation" in options else [level]
    results = ranks(8, as_sites, tmp_path, [2, 1, 1], levels, [2, 3, 1])
    expected = one_job([Level(3, groups=[[0, 1], [2], [3]]), level], range(1, 5), 11).mean_model()
    assert all(torch.equal(own, results[0][0]) for own, _ in results)
    # Blocks follow the shards, and so does their rounding.
    assert_close(results[0][0], values(expected), rtol=0, atol=0.003 if codec == "int8" else 1e-9)
    expected.load_state_dict(hsgd.load_mean(tmp_path))
    close(values(expected), results[0][0])


def test_periods_and_lengths_may_differ(tmp_path):
    fast, slow = Job(tmp_path, "a", [Level(4)]), Job(tmp_path, "b", [Level(2)], 1)
    alone = [network(), network()]
    for worker, (model, steps) in enumerate(zip(alone, (4, 2), strict=True)):
        train(model, hsgd.HSGD(inner(model.parameters()), [Level(9)]), worker, steps)
    at_once(lambda: fast.train(4), lambda: slow.train(2))
    start, (far, near) = flat(network().parameters()), (flat(e.parameters()) for e in alone)
    close(flat(slow.model.parameters()), start + 3 * ((far - start) / 4 + (near - start) / 2) / 2)
    ends = at_once(lambda: fast.finish(10), slow.finish)
    assert torch.equal(*ends) and (fast.optimizer.steps, slow.optimizer.steps) == (14, 14)
    assert torch.equal(*at_once(lambda: fast.train(2), lambda: slow.train(1)))


class Scalar:
    """A site whose steps add what they are told to."""

    def __init__(self, store, name, level=None, quorum=1, grace=0.3, **options):
        self.x = nn.Parameter(torch.zeros(1, dtype=torch.float64))
        sites = hsgd.Sites(store, name, quorum=quorum, grace=timedelta(seconds=grace), **options)
        setting = {"sites": sites, "timeout": timedelta(seconds=20)}
        self.optimizer = hsgd.HSGD(torch.optim.SGD([self.x], 1), [level or Level(1)], **setting)

    def push(self, *amounts):
        for amount in amounts:
            self.x.grad = torch.full_like(self.x, -amount)
            self.optimizer.step()
        return self.x.item()


@pytest.mark.sampled(3)
@pytest.mark.parametrize(("missed", "kept"), [(1, 100), (3, 100), (5, 0), (40, 0)])
def test_a_late_sites_learning_goes_into_its_next_round_unless_it_is_stale(tmp_path, missed, kept):
    ahead, late = Scalar(tmp_path, "a"), Scalar(tmp_path, "b")
    assert ahead.push(*[1] * missed) == missed
    assert late.push(100) == missed + kept and late.optimizer.steps == missed
    # Two steps lie behind its change and one behind the other's, so it counts as 1.5 steps.
    assert at_once(lambda: ahead.push(0), lambda: late.push(0)) == [missed + 0.75 * kept / 2] * 2


@pytest.mark.slow
def test_a_new_site_that_overlaps_goes_straight_to_the_open_round(tmp_path):
    level = Level(2, overlap_steps=1)
    ahead, late = Scalar(tmp_path, "a", level, grace=2), Scalar(tmp_path, "b", level, 2, 2)
    assert ahead.push(1, 1, 1, 1, 0) == 4 and late.push(100, 0) == 104
    assert at_once(lambda: ahead.push(0, 0), lambda: late.push(0)) == [4 + 100 / 2] * 2
    assert late.optimizer.steps == ahead.optimizer.steps == 7


def test_with_no_quorum_a_site_says_so_waits_and_raises(tmp_path, caplog):
    job = Job(tmp_path, "a", [Level(1)], timeout=1)
    with caplog.at_level(logging.WARNING), pytest.raises(SyncError, match="no quorum"):
        job.train(1)
    assert "site a waits" in caplog.text and not list(tmp_path.glob("rounds/*/record.json"))
    # Its offer is still there, and with its successor's that makes two, but not two sites.
    with pytest.raises(SyncError, match="no quorum"):
        Job(tmp_path, "a", [Level(1)], timeout=1).train(1)


def test_nobody_waits_for_a_site_that_has_closed_and_averaged_is_local(tmp_path):
    with jobs(tmp_path, 2, [Level(2)], quorum=1, grace=3600) as (staying, leaving):
        before = staying.train(1)
        with staying.optimizer.averaged():
            assert torch.equal(values(staying.model), before)
        leaving.optimizer.close()
        close(staying.finish(4), values(one_job([Level(2)], [1], 5).mean_model()))


@pytest.mark.parametrize(
    ("name", "level", "width", "cause"),
    [
        ("c", Level(2), 13, r"0\.weight of shape \(12, 6\)"),
        ("c", Level(2, compress="int8"), 12, "compress=None"),
        ("c", Level(2, outer_optimizer=nesterov()), 12, "outer_optimizer=None"),
        ("c", Level(2, correct_drift=True), 12, "correct_drift=False"),
        ("c", Level(2, participation=0.5), 12, "participation=1.0"),
        ("a", Level(2), 12, "live site in this run is named 'a'"),
    ],
)
def test_a_site_that_does_not_fit_leaves_the_run_undisturbed(tmp_path, name, level, width, cause):
    with jobs(tmp_path, 2, [Level(2)], grace=1) as running:
        with pytest.raises(MismatchError, match=cause):
            join(tmp_path, name, [level], network(width=width))
        close(all_train(running, 2)[0], values(one_job([Level(2)], [1, 2], 2).mean_model()))


def test_what_cannot_work_is_refused_before_the_store_is_touched(tmp_path):
    with pytest.raises(ValueError, match="average_state_every"):
        join(tmp_path / "run", "a", [Level(2, average_state_every=1)], network())
    for name in ("", "../a", "a/b", "a b", ".a", "a\n", "ø", "a" * 64, "a..b"):
        with pytest.raises(ValueError, match="a site's name"):
            hsgd.Sites(tmp_path, name, quorum=1)
    assert not list(tmp_path.iterdir())
    job = Job(tmp_path, "a", [Level(2)], quorum=1)
    job.optimizer.set_levels([Level(3)])
    with pytest.raises(ValueError, match="only periods"):
        job.optimizer.set_levels([Level(3, compress="int4")])
    job.optimizer.add_param_group({"params": [nn.Parameter(torch.ones(2))]})
    with pytest.raises(ValueError, match="fixed when the run is founded"):
        job.train(1)


def test_a_checkpoint_resumes_exactly_or_catches_up(tmp_path):
    store, levels = tmp_path / "store", [RULES["streaming"]]
    with jobs(store, 2, levels) as running:
        all_train(running, 6)
        for at, each in enumerate(running):
            hsgd.save(tmp_path / str(at), each.model, each.optimizer)
    with jobs(store, 2, levels) as running:
        for at, each in enumerate(running):
            hsgd.load(tmp_path / str(at), each.model, each.optimizer)
        close(all_train(running, 7)[1], values(one_job(levels, [1, 2], 13).worker_model(1)))
        hsgd.load(tmp_path / "0", running[0].model, running[0].optimizer)
        assert running[0].optimizer.steps == 12
        assert_close(dict(running[0].model.state_dict()), hsgd.load_mean(store))
        assert torch.equal(*all_finish(running, 3))
    other = Job(tmp_path / "other", "a", levels)
    with pytest.raises((ValueError, hsgd.CheckpointError), match="not saved in the run"):
        hsgd.load(tmp_path / "0", other.model, other.optimizer)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.complex64], ids=str)
def test_other_dtypes_and_tied_weights(tmp_path, dtype):
    def site(name, amount):
        model = nn.Sequential(*(nn.Linear(2, 2, bias=False, dtype=dtype) for _ in range(2)))
        model[1].weight = nn.init.ones_(model[0].weight)
        optimizer = join(tmp_path, name, [Level(1)], model)
        model[0].weight.data += amount
        optimizer.step()
        optimizer.close()
        return model[1].weight.detach()

    mean = torch.full((2, 2), 3, dtype=dtype)
    assert_close(at_once(lambda: site("a", 1), lambda: site("b", 3)), [mean, mean])
    assert_close(hsgd.load_mean(tmp_path), {"0.weight": mean, "1.weight": mean})


def test_a_weight_frozen_in_mid_run_stays(tmp_path):
    with jobs(tmp_path, 2, [Level(2, outer_optimizer=nesterov())]) as running:
        all_train(running, 4)
        before = running[0].model[0].weight.clone()
        for each in running:
            each.model[0].requires_grad_(False).zero_grad()
        all_train(running, 6)
    close(running[1].model[0].weight, before)


def test_anchors_do_not_drift_apart_on_machines_that_round_differently(tmp_path, monkeypatch):
    step = OuterStep.update

    def biased(self, start, gradient):
        step(self, start, gradient + 1e-9 * (self is odd))

    with jobs(tmp_path, 2, [Level(1, outer_optimizer=nesterov(0.5, 0.5))]) as running:
        odd = running[1].optimizer.run.state.chains()[0].outer
        monkeypatch.setattr(OuterStep, "update", biased)
        gaps = [torch.sub(*all_train(running, 8)).abs().max() for _ in range(3)]
        assert 0 < max(gaps) < 3e-9  # left alone, the bias would add up to 2e-8
        assert torch.equal(*all_finish(running))


@pytest.mark.parametrize("steps", [1, 3])
def test_a_site_that_missed_the_end_takes_the_final_model(tmp_path, steps):
    with jobs(tmp_path, 2, [Level(2)], quorum=1, grace=0.2, timeout=1) as (first, second):
        second.train(1)
        assert torch.equal(first.finish(steps), second.finish())


def test_the_automatic_mode_follows_the_founders_rule(tmp_path, monkeypatch):
    links = iter([(300.0, 0.01), (1e9, 0.01)])

    survey = joining.survey
    monkeypatch.setattr(joining, "survey", lambda site: (2, *next(links), survey(site)[3]))
    models, auto = [network(0), network(1)], hsgd.Auto(longest=32)

    def run(at, optimizer):
        train(models[at], optimizer, at, 70)
        optimizer.finish()
        return optimizer.hierarchy.levels[-1]

    optimizers = [
        hsgd.HSGD(
            torch.optim.AdamW(each.parameters(), 0.01),
            auto,
            model=each,
            sites=hsgd.Sites(tmp_path, f"s{at}", quorum=2),
        )
        for at, each in enumerate(models)
    ]
    slow, fast = at_once(*(lambda at=at: run(at, optimizers[at]) for at in range(2)))
    assert slow.compress and fast.compress == slow.compress and slow.overlap_steps
    assert (
        fast.outer_optimizer
        == slow.outer_optimizer
        == hsgd.FlatSpectrum(momentum=0.7, keep_norm=True)
    )
    assert fast.scale_inner and slow.scale_inner
    assert torch.equal(*map(values, models))
    inputs, targets = map(torch.cat, zip(*(batch(0, step) for step in range(99, 160)), strict=True))
    assert (models[0](inputs) - targets).norm() < 0.7 * (network()(inputs) - targets).norm()


def test_the_monitor_and_status_show_the_sites(tmp_path, capsys):
    with jobs(tmp_path / "store", 3, [Level(2)], quorum=2, grace=0.4) as running:
        monitor = hsgd.Monitor(running[0].optimizer, tmp_path / "log")
        all_train(running, 4)
        running[2].optimizer.close()
        all_train(running[:2], 2)
        monitor.close()
        assert main(["status", str(tmp_path / "store"), "--watch", "5"]) == 0
    head, _, _, *rows = capsys.readouterr().out.splitlines()
    assert head.startswith("3 rounds are done")
    expected = ["a training 2 0 1", "b training 2 0 2", "c left 1 0 3"]
    assert [" ".join(each.split()[:5]) for each in rows] == expected
    events = map(json.loads, next((tmp_path / "log").glob("*.jsonl")).read_text().splitlines())
    assert ["".join(e["lateness"]) for e in events if e["event"] == "sites"] == ["abc", "abc", "ab"]
    assert main(["report", str(tmp_path / "log"), "--out", str(tmp_path / "page.html")]) == 0
    assert main(["status", str(tmp_path / "log")]) == 1 and "no run" in capsys.readouterr().err


def test_the_simulator_drops_and_adds_sites_as_real_ones_leave_and_join(tmp_path):
    levels = [Level(2, outer_optimizer=nesterov())]
    sim = one_job(levels, [1, 2, 3], 4)

    def simulate(steps):
        for _ in range(steps):
            batches = (batch(worker, sim.steps) for worker in range(3))
            sim.step(*map(torch.stack, zip(*batches, strict=True)))

    with jobs(tmp_path, 3, levels, quorum=2) as running:
        all_train(running, 5), simulate(1)
        running[2].optimizer.close(), sim.drop(2)
        all_train(running[:2], 3), simulate(3)
        running[2] = Job(tmp_path, "c", levels, 2, weight=3)
        sim.add(2), simulate(4)
        close(all_train(running, 4)[2], values(sim.worker_model(2)))
    with pytest.raises(ValueError, match="not away"):
        sim.add(2)
