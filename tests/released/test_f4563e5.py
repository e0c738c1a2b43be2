"""What release f4563e5 stored opens and carries on, and its runs give what they gave."""

import pickle
import shutil
from unittest import mock

import numpy as np
import pytest
import torch

import hsgd
from hsgd.cli.main import main
from tests.released import runs_f4563e5 as runs
from tests.released.runs_f4563e5 import FOLDER, JOBS, LAST, LATER, PROLONGED, SAVED_AT, SITES

pytestmark = pytest.mark.timeout(150)


def released(key):
    with np.load(FOLDER / "values.npz") as values:
        return values[key]


def assert_close(got, wanted, limit=1e-9):
    np.testing.assert_allclose(np.array(got), wanted, atol=limit, rtol=0)


def assert_trained_alike(got, wanted):
    """The release left the spread of the workers' means out of BatchNorm's variance."""
    (model := runs.new_model())[1].running_var.fill_(torch.nan)
    others = ~np.isnan(runs.values_of(model.state_dict()))
    assert_close(np.array(got)[..., others], wanted[..., others])


def assert_mean(place, key):
    mean = hsgd.load_mean(place)
    assert mean.keys() == runs.new_model().state_dict().keys()
    assert_close(runs.values_of(mean), released(key))


def unpacked(name, folder):
    shutil.unpack_archive(FOLDER / f"{name}.zip", folder)
    return folder


@pytest.mark.parametrize("name", SITES)
def test_sites_train_as_they_did(ranks, name, tmp_path):
    got = runs.on_sites(ranks, name, runs.sites_from_the_start, tmp_path)
    assert_trained_alike(got, released(f"sites-{name}/start"))


@pytest.mark.parametrize("name", SITES)
def test_stores_and_a_sites_checkpoint_give_their_means(name, tmp_path):
    unpacked(f"sites-{name}", tmp_path)
    for each in ("mid_run", "finished", "checkpoint-a"):
        assert_mean(tmp_path / each, f"sites-{name}/{each}/mean")


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", SITES)
@pytest.mark.parametrize(("state", "until"), [("mid_run", LAST), ("finished", PROLONGED)])
def test_sites_join_a_store_afresh_and_finish(ranks, name, state, until, tmp_path):
    store = unpacked(f"sites-{name}", tmp_path) / state
    wanted = released(f"sites-{name}/{state}/afresh")
    hsgd.Run(store).reopen()
    assert_trained_alike(runs.on_sites(ranks, name, runs.sites_afresh, store, until), wanted)
    assert_trained_alike(runs.values_of(hsgd.load_mean(store)), wanted[0, -1])


@pytest.mark.parametrize("name", SITES)
def test_sites_resume_from_their_checkpoints(ranks, name, tmp_path):
    got = runs.on_sites(ranks, name, runs.sites_resumed, unpacked(f"sites-{name}", tmp_path))
    if name == "three":  # The release did not save the residual of the published mean.
        assert_trained_alike(got, released("sites-three/resumed"))
    else:
        assert_trained_alike(got, released(f"sites-{name}/start")[:, LATER])


def test_a_stores_status_is_shown(tmp_path, capsys):
    unpacked("sites-three", tmp_path)
    for state, said, code in ("mid_run", "8 rounds are done.", 3), ("finished", "have finished", 0):
        assert main(["status", str(tmp_path / state)]) == code
        shown = capsys.readouterr().out
        assert said in shown and shown.count(" left ") == 3


# The planner may come to choose other levels. A state that was saved under "auto" keeps its own.
@pytest.mark.parametrize("name", [each for each in JOBS if each != "auto"])
def test_one_job_trains_as_it_did(ranks, name):
    got = ranks(JOBS[name].workers, runs.job_from_the_start, name)
    assert_trained_alike(got, released(f"job-{name}/start"))


# Today's planner would soon choose other levels than the stored ones, and so another course.
@mock.patch("hsgd.planning.auto.Autopilot._decide", lambda *_: None)
def carried_on(group, name, folder, source):
    with runs.job(group, name, seed=1) as (model, optimizer, worker):
        if source == "checkpoint":
            assert hsgd.load(folder / "checkpoint", model, optimizer) == {"of": worker}
        else:
            if JOBS[name].then:  # Only a collective call can open connections for overlap.
                optimizer.set_levels(JOBS[name].then)
            weights, state = torch.load(folder / f"state-{worker}.pt", weights_only=True)
            model.load_state_dict(weights)
            optimizer.load_state_dict(state)
        assert optimizer.steps == SAVED_AT
        # The old round is still in flight, and must last through a checkpoint of today's too.
        hsgd.save(folder / "today", model, optimizer)
        at_once = runs.finish(model, optimizer, worker)
    with runs.job(group, name, seed=2) as (model, optimizer, worker):
        hsgd.load(folder / "today", model, optimizer)
        return at_once, runs.finish(model, optimizer, worker)


@pytest.mark.parametrize("name", JOBS)
@pytest.mark.parametrize("source", ["checkpoint", "state dict"])
def test_one_job_carries_on(ranks, name, source, tmp_path):
    got = ranks(JOBS[name].workers, carried_on, name, unpacked(f"job-{name}", tmp_path), source)
    for each in zip(*got, strict=True):
        assert_trained_alike(each, released(f"job-{name}/start")[:, LATER])


def planned_anew(group, folder):
    with runs.job(group, "auto", seed=1) as (model, optimizer, worker):
        hsgd.load(folder / "checkpoint", model, optimizer)
        stored = optimizer.hierarchy.levels[-1]
        return stored, runs.finish(model, optimizer, worker), optimizer.hierarchy.levels[-1]


def test_an_automatic_run_goes_over_to_todays_rule(ranks, tmp_path):
    found = ranks(JOBS["auto"].workers, planned_anew, unpacked("job-auto", tmp_path))
    stored, history, last = zip(*found, strict=True)
    assert not stored[0].scale_inner and last[0].scale_inner
    assert np.isfinite(history).all() and np.array_equal(history[0][-1], history[1][-1])


@pytest.mark.parametrize("name", JOBS)
def test_a_checkpoint_gives_its_mean(name, tmp_path):
    assert_mean(unpacked(f"job-{name}", tmp_path) / "checkpoint", f"job-{name}/mean")


def test_a_simulators_state_carries_on(tmp_path):
    sim, folder = runs.new_simulator("in_flight", seed=1), unpacked("job-in_flight", tmp_path)
    sim.load_state_dict(torch.load(folder / "simulator.pt", weights_only=True))
    unfinished = released("job-in_flight/start")[:, :-1]
    assert_trained_alike(runs.simulate(sim, "in_flight", LAST), unfinished[:, LATER])


@pytest.mark.parametrize("task", ["classify", "mae", "forecast"])
def test_a_model_file_predicts_what_it_did(task):
    # These models are float32, and their values lie near 280.
    assert_close(runs.predictions(FOLDER / f"{task}.safetensors", task), released(task), 1e-3)


def test_a_timetable_opens():
    assert hsgd.Timetable.load(FOLDER / "timetable.json") == runs.timetable()


def test_a_sites_log_is_reported(tmp_path):
    page = tmp_path / "page.html"
    assert main(["report", str(unpacked("log", tmp_path / "log")), "--out", str(page)]) == 0
    assert "in 8 rounds" in page.read_text() and "sites by round" in page.read_text()


def test_a_model_that_was_pickled_with_hooks_opens_and_trains():
    model = torch.load(FOLDER / "watched_model.pt", weights_only=False)
    wanted = released("sites-plain/start")[0]
    assert_close(runs.values_of(model.state_dict()), wanted[LATER.start - 1])
    model.load_state_dict(runs.new_model().state_dict())  # This calls hooks, as training does.
    alone = [
        runs.finish(each, runs.wrapped(each, JOBS["one_bit"].levels, 0), 0)
        for each in (model, runs.new_model())
    ]
    assert_close(*alone)


def test_pickled_settings_open():
    held = pickle.loads((FOLDER / "settings.pickle").read_bytes())
    tree, across = held.pop("hierarchy"), held.pop("hierarchy of a site")
    assert held == runs.settings() and repr(held) == repr(runs.settings())
    assert tree == runs.hierarchy() and tree.as_json() == runs.hierarchy().as_json()
    for level, worker in np.ndindex(2, 5):
        assert tree.group_of(worker, level) == runs.hierarchy().group_of(worker, level)
    assert across.as_json() == hsgd.Hierarchy(SITES["plain"].levels, 1).as_json()
