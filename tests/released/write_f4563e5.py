"""Writes the folder f4563e5. Copy tests/released into a checkout of that release, and there run
``python -m tests.released.write_f4563e5``.
"""

import contextlib
import pickle
import shutil
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import torch
import xarray as xr

import hsgd
from hsgd.cli.main import main as command
from tests.conftest import Ranks
from tests.released import runs_f4563e5 as runs
from tests.released.runs_f4563e5 import FOLDER, JOBS, LAST, LATER, PROLONGED, SAVED_AT, SITES


def saved_job(group, name, folder):
    with runs.job(group, name) as (model, optimizer, worker):
        runs.train(model, optimizer, worker, SAVED_AT, JOBS[name].then)
        hsgd.save(folder / "checkpoint", model, optimizer, {"of": worker})
        torch.save((model.state_dict(), optimizer.state_dict()), folder / f"state-{worker}.pt")
        (options,) = optimizer.state_dict()["param_groups"][0]["hsgd_options"]
        assert options["version"] == 2
        return any(each["in_flight"] for each in options["groups"])


def write_job(ranks, name, folder):
    workers = JOBS[name].workers
    assert all(ranks(workers, saved_job, name, folder)), "no round is in flight"
    if name == "in_flight":
        runs.simulate(sim := runs.new_simulator(name), name, SAVED_AT)
        torch.save(sim.state_dict(), folder / "simulator.pt")
    return {
        "start": ranks(workers, runs.job_from_the_start, name),
        "mean": runs.values_of(hsgd.load_mean(folder / "checkpoint")),
    }


def stopped_site(seat, folder):
    with seat.joined(folder / "mid_run", seed=0) as (model, optimizer, worker):
        for step in range(1, SAVED_AT + 1):
            runs.train(model, optimizer, worker, step)
            time.sleep(0.1)  # Snapshots are written in the background, and should keep up.
        hsgd.save(folder / f"checkpoint-{seat.site}", model, optimizer, {"of": worker})


def require_snapshot_and_replay(store):
    snapshots = sorted(int(each.stem) for each in store.glob("snapshots/*.json"))
    last = max(int(each.parent.name) for each in store.glob("rounds/*/record.json"))
    assert 0 < snapshots[-1] < last, (store, snapshots, last)


def write_sites(ranks, name, folder):
    def on_sites(*args):
        return np.array(runs.on_sites(ranks, name, *args))

    def copy():
        return shutil.copytree(folder, Path(tempfile.mkdtemp(dir=folder.parent), "copy"))

    runs.on_sites(ranks, name, stopped_site, folder)
    require_snapshot_and_replay(folder / "mid_run")
    found = {
        "start": on_sites(runs.sites_from_the_start, folder / "finished"),
        "mid_run/afresh": on_sites(runs.sites_afresh, copy() / "mid_run", LAST),
        "finished/afresh": on_sites(runs.sites_afresh, copy() / "finished", PROLONGED),
    }
    for each in ("mid_run", "finished", "checkpoint-a"):
        found[f"{each}/mean"] = runs.values_of(hsgd.load_mean(folder / each))
    # Among three sites the mean is compressed again, and this release does not save its residual.
    resumed = on_sites(runs.sites_resumed, copy())
    assert np.array_equal(resumed, found["start"][:, LATER]) == (name != "three")
    return found | ({"resumed": resumed} if name == "three" else {})


def watched_site(seat, folder):
    with seat.joined(folder / "store", seed=0) as (model, optimizer, worker):
        monitor = hsgd.Monitor(optimizer, folder / "logs" / seat.site, watts=50)
        for step in range(1, SAVED_AT + 1):
            runs.train(model, optimizer, worker, step)
            monitor.log(loss=1 / step)
        if seat.site == "a":
            assert any(e._forward_pre_hooks for e in model.modules())
            assert model._load_state_dict_post_hooks
            torch.save(model, FOLDER / "watched_model.pt")
        return optimizer.hierarchy


def write_log_and_pickles(folder):
    with mock.patch("socket.gethostname", return_value="a-host"):
        across = runs.on_sites(None, "plain", watched_site, folder)[0]
    shutil.make_archive(FOLDER / "log", "zip", folder / "logs" / "a")
    held = runs.settings() | {"hierarchy": runs.hierarchy(), "hierarchy of a site": across}
    (FOLDER / "settings.pickle").write_bytes(pickle.dumps(held, protocol=4))
    runs.timetable().save(FOLDER / "timetable.json")


def write_model(task, folder):
    values, data = runs.scene(task), folder / "data.npy"
    flags = ["--workers=1", "--steps=60", "--lr=0.02", "--dim=8", "--heads=2", "--depth=1"]
    flags += ["--window=3", "--patch=1"] if task == "classify" else ["--window=4", "--patch=2"]
    flags += [f"--task={task}", f"--out={folder}/out", f"--cache={folder}/cache"]
    if task == "forecast":
        axes = {
            "time": pd.date_range("2000-01-01", periods=values.shape[1], freq="MS"),
            "lat": ("lat", np.linspace(-70, 70, 8), {"units": "degrees_north"}),
            "lon": ("lon", np.arange(0.0, 360, 45), {"units": "degrees_east"}),
        }
        fields = {k: (list(axes), v, {"units": "K"}) for k, v in zip("tu", values, strict=True)}
        xr.Dataset(fields, axes).to_netcdf(data := data.with_suffix(".nc"))
    else:
        np.save(data, values)
        flags += ["--layout=bands-first"]
    if task == "classify":
        np.save(folder / "labels.npy", np.where(values[0] > 280, 7, 3))
        flags += [f"--labels={folder}/labels.npy"]
    assert command(["train", f"--data={data}", *flags]) == 0
    path = shutil.copy(folder / "out" / "model.safetensors", FOLDER / f"{task}.safetensors")
    predicted = runs.predictions(path, task)
    assert len(np.unique(predicted)) > 1
    return predicted


def main():
    FOLDER.mkdir()
    recorded = {}
    with tempfile.TemporaryDirectory() as scratch, contextlib.closing(Ranks()) as ranks:
        for kind, cases, write in (("job", JOBS, write_job), ("sites", SITES, write_sites)):
            for name in cases:
                (folder := Path(scratch, f"{kind}-{name}")).mkdir()
                found = write(ranks, name, folder)
                recorded |= {f"{folder.name}/{key}": each for key, each in found.items()}
                shutil.make_archive(FOLDER / folder.name, "zip", folder)
        write_log_and_pickles(Path(scratch))
        for task in ("classify", "mae", "forecast"):
            (folder := Path(scratch, task)).mkdir()
            recorded[task] = write_model(task, folder)
    np.savez_compressed(FOLDER / "values.npz", **recorded)


if __name__ == "__main__":
    main()
