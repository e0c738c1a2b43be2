"""What release c94b6d5 stored opens and carries on, and its runs give what they gave."""

import json
import pickle

import numpy as np
import pytest
import torch

import hsgd
from hsgd.cli.main import main
from hsgd.telemetry.findings import totals_of
from hsgd.telemetry.run import read_run
from tests.helpers import TIMEOUT
from tests.released import runs
from tests.released.runs import CASES, FOLDER, RECORDED, SAVED_AT

LATER = RECORDED.index(SAVED_AT) + 1


def assert_as_released(name, got, first=0):
    wanted = np.load(FOLDER / "trajectories.npz")[name][first:]
    limit = 1e-10 if CASES[name].dtype == torch.float64 else 1e-5
    # The release left the spread of the workers' means out of BatchNorm's variance.
    (model := runs.new_model())[1].running_var.fill_(torch.nan)
    others = ~np.isnan(runs.values_of(model))
    np.testing.assert_allclose(np.array(got)[..., others], wanted[..., others], atol=limit, rtol=0)


def from_the_start(group, name, transport):
    model, optimizer = runs.start(group, CASES[name], timeout=TIMEOUT, transport=transport)
    return runs.train(model, optimizer, CASES[name], RECORDED[-1])


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled(3)
def test_trajectories_on_ranks_and_in_the_simulator(ranks, name):
    case = CASES[name]
    for transport in (None, hsgd.TransportOptions(collectives=True, bucket_bytes=600)):
        assert_as_released(name, np.stack(ranks(case.workers, from_the_start, name, transport), 1))
    assert_as_released(name, runs.simulate(runs.new_simulator(case), case, RECORDED[-1]))


def carried_on(group, name, directory):
    """From the released files, and on the way through a checkpoint of today's."""
    case = CASES[name]
    model, optimizer = runs.start(group, case, timeout=TIMEOUT)
    if case.saved == "checkpoint":
        assert hsgd.load(FOLDER / name, model, optimizer) == {"epoch": 3}
    else:
        weights, state = torch.load(FOLDER / f"{name}-{group.rank()}.pt", weights_only=True)
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
    history = runs.train(model, optimizer, case, SAVED_AT + 4)
    hsgd.save(directory, model, optimizer)
    model, optimizer = runs.start(group, case, timeout=TIMEOUT)
    hsgd.load(directory, model, optimizer)
    return history + runs.train(model, optimizer, case, RECORDED[-1])


@pytest.mark.parametrize("name", [n for n in CASES if CASES[n].saved not in (None, "simulator")])
def test_checkpoints_and_state_dicts_carry_on(ranks, name, tmp_path):
    got = ranks(CASES[name].workers, carried_on, name, tmp_path)
    assert_as_released(name, np.stack(got, axis=1), LATER)


def test_a_simulators_state_carries_on():
    sim = runs.new_simulator(CASES["simulated"])
    sim.load_state_dict(torch.load(FOLDER / "simulated.pt", weights_only=True))
    assert_as_released("simulated", runs.simulate(sim, CASES["simulated"], RECORDED[-1]), LATER)


def test_a_checkpoints_mean_is_exported():
    model = runs.new_model()
    model.load_state_dict(hsgd.load_mean(FOLDER / "plain"))
    saved = np.load(FOLDER / "trajectories.npz")["plain"][LATER - 1]
    np.testing.assert_allclose(runs.values_of(model), np.average(saved, 0, [1, 2, 3, 4, 5]))


def test_pickled_models_and_levels_open():
    saved = np.load(FOLDER / "trajectories.npz")["in_flight"][LATER - 1, 0]
    whole, watched = (
        torch.load(FOLDER / f"{n}_model.pt", weights_only=False) for n in ("whole", "watched")
    )
    assert np.array_equal(runs.values_of(whole), saved)
    watched.load_state_dict(whole.state_dict())  # both of these call hooks
    inputs, _ = runs.batch(0, 1, torch.float64)
    assert torch.equal(watched(inputs), whole(inputs))
    assert pickle.loads(b"chsgd.averaging.loads\n_Watcher\n)R.")(whole) is None
    levels = torch.load(FOLDER / "levels.pt", weights_only=False)
    assert (
        hsgd.Hierarchy(levels, 4).as_json()
        == hsgd.Hierarchy(CASES["in_flight"].levels, 4).as_json()
    )


def test_a_run_log_is_read_and_reported(tmp_path):
    totals, then = (
        totals_of(read_run(FOLDER / "log")),
        json.loads((FOLDER / "metrics.json").read_text()),
    )
    assert (totals.steps, totals.rounds) == (then["steps"], [then["rounds/level_0"]]) == (12, [6])
    assert main(["report", str(FOLDER / "log"), "--out", str(tmp_path / "page.html")]) == 0
    assert "in 6 rounds" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize(
    "path",
    ["hierarchy.Hierarchy", "traffic.LevelTraffic", "transport.options.TransportOptions"],
)
def test_a_pickle_finds_a_plain_value_in_its_old_module(path):
    module, _, name = path.rpartition(".")
    assert pickle.loads(f"chsgd.{module}\n{name}\n.".encode()) is getattr(hsgd, name)
