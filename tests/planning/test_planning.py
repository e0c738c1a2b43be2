"""The probe, the planner, the automatic mode and balanced batches."""

import functools
import itertools
import math
from collections import Counter, deque
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import hsgd
from hsgd import Auto, Level, Network, Simulator, Workload
from hsgd.cli.main import main
from hsgd.planning import planner, topology
from hsgd.planning.network import Model
from hsgd.planning.pace import Pace
from tests.helpers import TIMEOUT, communication, flat, parameter, push, wrap
from tests.testbed import sites_or_skip
from theory import bounds
from theory.components import Component

SITES = Network.regular([4, 2], [1e10, 1e7])
WORK = Workload(step_seconds=0.05, parameters=10**6)


@pytest.mark.parametrize("workers", [2, 5, 8, 101])
def test_all_pairs_are_probed_in_as_many_turns_as_there_are_workers(workers):
    turns = list(zip(*(topology.partners(w, workers) for w in range(workers)), strict=True))
    assert len(turns) <= workers
    pairs = [(w, other) for turn in turns for w, other in enumerate(turn) if other is not None]
    assert sorted(pairs) == list(itertools.permutations(range(workers), 2))
    assert all(o is None or turn[o] == w for turn in turns for w, o in enumerate(turn))


def test_three_tiers_are_found_in_noisy_readings():
    random = np.random.default_rng(0)
    place = random.permutation(24)
    host, site = place // 4, place // 8
    costs = np.where(host == host[:, None], 1, np.where(site == site[:, None], 10, 100))
    costs = np.triu(costs * random.uniform(1, 2, (24, 24)), 1)
    costs[tuple(np.flatnonzero(host == 0)[:2])] = 500  # a pause
    found = topology.infer_tree(costs)
    for tier, truth in zip(found, (host, site, 0 * site), strict=True):
        assert sorted(tier) == sorted(np.flatnonzero(truth == each).tolist() for each in set(truth))


@pytest.mark.parametrize(
    ("site_of_rank", "memory"), [([1, 0, 0, 1, 0], True), ([2, 0, 1, 0, 2, 1], False)]
)
@pytest.mark.slow
def test_sites_are_found_from_shuffled_ranks_on_one_host(site_of_rank, memory):
    count = max(site_of_rank) + 1
    with sites_or_skip(count, 40) as sites, sites.workers(site_of_rank) as pool:
        network, *others = pool.run(
            functools.partial(hsgd.probe_network, shared_memory=memory), timeout=120
        )
    truth = [tuple(r for r, at in enumerate(site_of_rank) if at == site) for site in range(count)]
    assert sorted(network.tiers[-2].groups) == sorted(truth) and others == [network] * len(others)


def test_round_times_are_those_worked_out_on_paper():
    network = replace(Network.regular([2, 4], [1e9, 1e6], [0.001, 0.01]), coding=1e-8)
    model, plain = Model(64_000, 256_000), Level(1)
    assert network.round_seconds(model, [plain]) == pytest.approx(0.003 + 256e-6)
    assert network.round_seconds(model, [plain, plain]) == pytest.approx(0.033 + 1.5 * 0.256)
    squeezed = [plain, Level(1, compress="int4")]
    expected = 0.033 + 256e-6 + 1.5 * 0.034 + 64e-5
    assert network.round_seconds(model, squeezed) == pytest.approx(expected)
    for levels in (squeezed, [plain, plain]):
        assert network.matching(model, levels, 2).round_seconds(model, levels) == pytest.approx(2)


def test_the_slowdown_is_a_function_of_the_tree_bound():
    work = replace(WORK, noise=3.0, divergence=[0.2, 0.5])
    slowdown = planner.predict(SITES, work, SITES.levels([4, 32])).slowdown
    rate = planner._RATE_TIMES_SMOOTHNESS
    setting = bounds.Setting(smoothness=1, noise=3.0, gap=0, step_size=rate, steps=1)
    floor, parts = setting.synchronous(8), [Component(4, 6, 0.2), Component(32, 1, 0.5)]
    drift = (bounds.tree(setting, parts) - floor) * (1 - 2 * (32 * rate) ** 2)
    assert slowdown == pytest.approx((1 + drift / floor) ** planner._SATURATION)


def test_the_plan_moves_as_the_theory_says():
    def period(network=SITES, **changes):
        return hsgd.plan(network, replace(WORK, **changes), options=()).levels[-1].period

    assert period(SITES.with_tier(1, bandwidth=1e9)) < period() < period(step_seconds=0.005)
    assert period(divergence=[0, 2]) < period() < period(rate_share=0.01)
    skewed = hsgd.plan(SITES, replace(WORK, divergence=[0, 20])).levels
    assert not skewed[0].options and (skewed[1].compress, skewed[1].correct_drift) == ("int4", True)


def test_the_command_prints_levels_that_can_be_pasted(capsys):
    flags = "--tree 8 32 64 --megabits 1e6 1e5 1e3 --step-ms 900 --parameters 1e9"
    assert main(["plan", *flags.split()]) == 0
    output, names = capsys.readouterr().out, {"Level": Level, "FlatSpectrum": hsgd.FlatSpectrum}
    exec(output.splitlines()[1], names)
    assert len(hsgd.Hierarchy(names["levels"], 16384).groups[1]) == 64
    assert "prediction for 16,384 workers" in output and "computing" in output


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tree 2 --megabits 0", "expected a positive speed"),
        ("--tree 2 --megabits 1 --noise 1 --divergence nan", "--divergence: expected a finite"),
        ("--tree 2 --megabits 1 1", "--megabits needs a figure for each tier"),
        ("--tree 2 2", "--megabits needs a figure for each tier"),
        ("--tree 2 --megabits 1 --parameters 5", "--step-ms is needed"),
        ("nowhere", "does not exist"),
    ],
)
def test_the_command_refuses_impossible_figures(flags, message, capsys):
    assert main(["plan", *flags.split()]) == 2
    assert message in capsys.readouterr().err


def test_impossible_figures_are_refused():
    with pytest.raises(ValueError, match=r"bandwidth.* must be positive"):
        Network.regular([2], [0])
    with pytest.raises(ValueError, match="divergence must be finite"):
        replace(WORK, divergence=[math.nan])
    with pytest.raises(ValueError, match="a divergence for each tier, so 2"):
        hsgd.plan(SITES, replace(WORK, divergence=[1]))
    with pytest.raises(ValueError, match="hold only 3 samples"):
        hsgd.BalancedBatches(wrap(None, [parameter(0.0)], [Level(2)]), 3, total=4)
    with pytest.raises(ValueError, match="no clock"):
        Simulator(torch.nn.Linear(1, 1), None, torch.optim.SGD, "auto")


STATED = Auto(network=Network.regular([2, 2], [1e9, 2e4]), step_seconds=0.01)


def batch(worker, step, skew):
    inputs = torch.from_numpy(np.random.default_rng([worker, step]).normal(size=(128, 30)))
    return inputs, inputs[:, :20] + skew * (worker // 2 - 0.5)


def regression():
    torch.manual_seed(0)
    return torch.nn.Linear(30, 20, dtype=torch.float64)


def train(optimizer, model, steps, skew):
    for step in range(optimizer.steps, steps):
        inputs, targets = batch(optimizer.worker, step, skew)
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()


def simulate(skew, steps, decay=1.0):
    def sgd(parameters):
        return torch.optim.SGD(parameters, 0.1)

    sim = Simulator(regression(), torch.nn.functional.mse_loss, sgd, STATED, 4)
    sim.attach_scheduler(lambda each: torch.optim.lr_scheduler.ExponentialLR(each, decay))
    for step in range(steps):
        sim.step(*map(torch.stack, zip(*(batch(w, step, skew) for w in range(4)), strict=True)))
    return sim


@pytest.mark.slow
def test_the_automatic_mode_answers_skew_and_a_falling_rate():
    alike, skewed = (simulate(skew, 40).hierarchy.levels[-1] for skew in (0, 30))
    assert not alike.correct_drift and skewed.correct_drift and skewed.period <= alike.period
    assert simulate(0, 300, decay=0.97).hierarchy.everyone.period > alike.period


def automatically(group, directory):
    def start():
        model = regression()
        return wrap(group, model.parameters(), STATED, lr=0.1, model=model), model

    optimizer, model = start()
    train(optimizer, model, 11, 30)
    hsgd.save(directory, model, optimizer)
    train(optimizer, model, 30, 30)
    other, again = start()
    hsgd.load(directory, again, other)
    train(other, again, 30, 30)
    values, levels = flat(again.parameters()), other.hierarchy.as_json()
    same = torch.equal(values, flat(model.parameters()))
    train(other, again, 60 + 90 * group.rank(), 30)
    other.finish()
    return values, same, levels, other.steps, flat(again.parameters())


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
def test_it_decides_on_ranks_as_in_the_simulator_and_survives_a_checkpoint(ranks, tmp_path):
    sim, results = simulate(30, 30), ranks(4, automatically, tmp_path)
    assert len(sim.autopilot.decisions) > 1
    for worker, (values, same, levels, steps, final) in enumerate(results):
        torch.testing.assert_close(values, flat(sim.worker_model(worker).parameters()))
        assert (same, levels, steps) == (True, sim.hierarchy.as_json(), 330)
        assert torch.equal(final, results[0][-1])


def with_shards(group):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh, model = init_device_mesh("cpu", (4, 2), mesh_dim_names=("replica", "shard")), regression()
    fully_shard(model, mesh=mesh["shard"])
    optimizer = wrap(mesh.get_group("replica"), model.parameters(), "auto", lr=0.1, model=model)
    train(optimizer, model, 20, 30)
    optimizer.finish()
    return optimizer.autopilot.decisions, optimizer.autopilot.network


def test_all_shards_of_a_model_decide_alike(ranks):
    first, *others = ranks(8, with_shards)
    assert others == [first] * 7


_running = {}


def steps_on_the_link(count):
    if not _running:
        x = torch.nn.Parameter(torch.zeros(50_000))
        auto = Auto(options=(), step_seconds=0.01)
        _running.update(x=x, optimizer=hsgd.HSGD(torch.optim.SGD([x]), auto, timeout=TIMEOUT))
    optimizer = _running["optimizer"]
    for _ in range(count):
        push(optimizer, _running["x"], 1.0)
    return optimizer.hierarchy.as_json(), optimizer.autopilot.decisions[-1]


@pytest.mark.slow
def test_it_finds_the_sites_and_plans_again_when_their_link_slows():
    with sites_or_skip(2, 100) as sites, sites.workers([0, 1, 1, 0]) as pool:
        before, _ = pool.run(steps_on_the_link, 200, timeout=100)[0]
        sites.shape(2)
        after, decision = pool.run(steps_on_the_link, 300, timeout=100)[0]
    assert before[-2]["groups"] == [[0, 3], [1, 2]]
    assert after[-1]["periods"] > before[-1]["periods"] and decision.step > 200


def unequal(group):
    rank, x = group.rank(), parameter(0.0)
    data = 10.0 * rank + torch.arange(-20, 21, dtype=torch.float64) / 20
    optimizer = wrap(group, [x], [Level(2)], lr=0.1)
    now, sizes = [0.0], []
    optimizer.run.stopwatch.outside = lambda: now[0]  # worker 1 is three times as slow
    sampler, seen = hsgd.BalancedBatches(optimizer, data, total=16), Counter()
    for _ in range(24):
        for indices in sampler:
            now[0] += len(indices) * (1 + 2 * rank)
            optimizer.zero_grad()
            (x - data[indices]).square().mean().backward()
            optimizer.step()
            seen.update(indices)
            sizes.append(len(indices))
    quiet = communication(optimizer.step)
    optimizer.finish()
    return sizes, max(seen.values()) - min(seen.values()), x.item(), quiet


def share_of_worker_1(group, cost, ahead):
    x, now, sizes = parameter(0.0), [0.0], []
    optimizer = wrap(group, [x], [Level(8)])
    optimizer.run.stopwatch.outside = lambda: now[0]
    batches = iter(hsgd.BalancedBatches(optimizer, 10**5, total=64))
    drawn = deque(itertools.islice(batches, ahead))
    for step in range(200):
        drawn.append(next(batches))
        sizes.append(size := len(drawn.popleft()))
        now[0] += COSTS[cost](size, step) if group.rank() else size
        push(optimizer, x, 1)
    return sizes


COSTS = {
    "twice as slow": lambda size, step: 2 * size,
    "one pause": lambda size, step: size + 5000 * (step == 50),
    "slow whatever the batch": lambda size, step: 60,
}


@pytest.mark.parametrize(
    ("cost", "ahead", "shares"),
    [
        ("twice as slow", 16, {32, 21}),
        ("one pause", 0, {32}),
        ("slow whatever the batch", 0, {32, 22}),
    ],
)
def test_shares_neither_swing_nor_dwindle(ranks, cost, ahead, shares):
    assert set(ranks(2, share_of_worker_1, cost, ahead)[1]) == shares


@pytest.mark.slow
def test_the_peak_rate_outlives_a_restart_on_other_workers(ranks, tmp_path):
    ranks(4, automatically, tmp_path)
    optimizer = wrap(None, (model := regression()).parameters(), "auto", lr=0.1, model=model)
    with pytest.warns(UserWarning, match="4 workers, not 1"):
        hsgd.load(tmp_path, model, optimizer)
    state = optimizer.autopilot.state()["auto"]
    assert (state["peak_rate"], state["gradients"]["count"]) == (0.1, 0)


def test_batches_shift_to_the_faster_worker_and_the_optimum_stays(ranks):
    (fast, uneven, optimum, quiet), (slow, *_) = ranks(2, unequal)
    assert (fast[0], fast[-1]) == (8, 12) and {a + b for a, b in zip(fast, slow, strict=True)} == {
        16
    }
    # Weighted by batch size, it would be 2.5.
    assert optimum == pytest.approx(5, abs=0.2) and uneven <= 1 and quiet == []


def test_an_accelerators_pace_is_timed_over_whole_stretches():
    """Its host queues nine steps in 1 ms each, and waits for all ten at the round."""
    clock = SimpleNamespace(now=0.0, drains=0, device=None)
    clock.outside = lambda: clock.now
    pace = Pace(SimpleNamespace(stopwatch=clock, device=torch.device("cuda")))
    for step in range(1, 51):
        clock.now += 0.001 if step % 10 else 0.191
        clock.drains += step % 10 == 0
        pace.on_step()
    assert pace.seconds() == pytest.approx(0.02)
