"""`hsgd train` and `hsgd status` on a run across sites."""

import json
import shutil
from argparse import Namespace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import hsgd
from hsgd.cli.main import main
from hsgd.cli.progress import Progress
from hsgd.telemetry.log import read_log
from tests.commands import HSGD, output_of, started
from tests.sites.bowls import beside, until
from tests.telemetry.logging_sites import entries

FLAGS = "--workers=1 --dim=16 --heads=2 --depth=1 --window=1 --patch=1 -I2 -G4 --lr=0.02 --keep=20"


def scene(path, shares, seed):
    """Classes differ in brightness alone, so another normalisation takes one for another."""
    random = np.random.default_rng(seed)
    labels = random.choice([1, 2, 3], (24, 24), p=shares)
    cube = labels + 0.05 * random.normal(size=(4, 24, 24))
    np.savez(path, cube=cube.astype("f4"), labels=labels)
    return cube, labels


def command(folder, name, *more, data="a", out=None):
    places = (
        f"--data={folder}/{data}.npz",
        f"--store={folder}/store",
        f"--out={folder}/{out or name}",
    )
    return ["train", *FLAGS.split(), *places, f"--site={name}", "--quorum=1", *more]


def events(folder, kind):
    return [each for each in read_log(folder / "log.jsonl") if each["event"] == kind]


def history_in(store):
    files = (each for kind in ("rounds", "data", "train") for each in (store / kind).rglob("*"))
    return {path: path.read_bytes() for path in files if path.is_file()}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    scene(folder / "a.npz", [0.7, 0.2, 0.1], 0)
    scene(folder / "b.npz", [0.1, 0.2, 0.7], 1)
    assert main(command(folder, "a", "--steps=100")) == 0
    return folder


@pytest.fixture
def finished(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "copy")


@pytest.mark.slow
def test_sites_with_other_shares_of_the_classes_train_one_model(tmp_path):
    scenes = [scene(tmp_path / "a.npz", [0.7, 0.2, 0.1], 0)]
    scenes += [scene(tmp_path / "b.npz", [0.1, 0.2, 0.7], 1)]
    more = "--steps=200", "--quorum=2", "--partitions=2"
    with started(*HSGD, *command(tmp_path, "a", *more)) as first:
        output_of(*HSGD, *command(tmp_path, "b", *more, "--workers=2", data="b"))
        assert first.wait(60) == 0
    a, b = (tmp_path / name / "model.safetensors" for name in "ab")
    assert a.read_bytes() == b.read_bytes()
    assert [(hsgd.load_model(a).predict(cube) == truth).mean() for cube, truth in scenes] == [1, 1]
    assert [events(tmp_path / name, "summary")[-1]["value"] for name in "ab"] == [1, 1]


def test_a_new_job_on_a_finished_run_gets_its_model_file_and_leaves_it_alone(finished):
    before = history_in(finished / "store")
    assert main(command(finished, "b", "--steps=200", "--quorum=2", data="b")) == 0
    a, b = (finished / name / "model.safetensors" for name in "ab")
    assert a.read_bytes() == b.read_bytes() and history_in(finished / "store") == before
    assert events(finished / "b", "summary")[-1]["value"] == 1


@pytest.mark.slow
def test_the_very_same_command_can_be_requeued(trained):
    model, history = trained / "a" / "model.safetensors", history_in(trained / "store")
    before = model.read_bytes()
    model.unlink()
    assert main(command(trained, "a", "--steps=100")) == 0
    assert model.read_bytes() == before and history_in(trained / "store") == history
    assert main(command(trained, "b", "--steps=100", out="a")) == 2


def test_a_job_that_resumes_after_the_end_takes_the_final_model_over_its_checkpoint(finished):
    model, checkpoints = finished / "a" / "model.safetensors", finished / "a" / "checkpoints"
    final, history = model.read_bytes(), history_in(finished / "store")
    for later in sorted(each for each in checkpoints.iterdir() if each.is_dir())[1:]:
        shutil.rmtree(later)
    older, weights = hsgd.load_mean(checkpoints), hsgd.load_model(model).network.state_dict()
    assert not all(older[name].equal(weights[name]) for name in weights)
    assert main(command(finished, "a", "--steps=100", "--resume")) == 0
    assert model.read_bytes() == final and history_in(finished / "store") == history


@pytest.mark.slow
def test_a_late_site_takes_the_steps_that_are_left_and_status_counts_them(finished, capsys):
    hsgd.Run(finished / "store").reopen()
    assert main(command(finished, "b", "--steps=112", data="b")) == 0
    assert [each["step"] for each in events(finished / "b", "step")] == list(range(101, 113))
    assert [each["step"] for each in events(finished / "b", "training")] == [104, 108, 112]
    capsys.readouterr()
    assert main(["status", str(finished / "store")]) == 0
    head, _, _, *rows = capsys.readouterr().out.splitlines()
    assert head.endswith("The run has taken 112 steps.")
    assert [row.split()[-1] for row in rows[:2]] == ["100", "12"] and "reopen" in rows[2]


def test_a_refused_site_gets_one_line_and_writes_nothing(finished, capsys):
    before = sorted((finished / "store").rglob("*"))
    assert main(command(finished, "a", "--heads=4", out="other")) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "--heads 2" in line and sorted((finished / "store").rglob("*")) == before


def test_a_store_with_no_normalisation_takes_that_of_the_first_site_that_fits(finished, capsys):
    shutil.rmtree(finished / "store" / "train")
    released = {"variables": [4], "levels": [], "bands": [], "classes": [1, 2, 4]}
    (finished / "store" / "train.json").write_text(json.dumps(released))
    assert main(command(finished, "c")) == 1 and "[1, 2, 4]" in capsys.readouterr().err
    (finished / "store" / "train.json").write_text(json.dumps(released | {"classes": [1, 2, 3]}))
    assert main(command(finished, "c", "--dim=8")) == 1 and "size" in capsys.readouterr().err
    assert not (finished / "store" / "train").exists()
    assert main(command(finished, "c", "--steps=100")) == 0
    a, c = (finished / name / "model.safetensors" for name in "ac")
    assert a.read_bytes() == c.read_bytes()


def test_status_shows_the_samples_of_shared_batches(tmp_path, capsys):
    model = torch.nn.Linear(1, 1)
    sites = hsgd.Sites(tmp_path, "a", quorum=1)
    inner = torch.optim.SGD(model.parameters())
    optimizer = hsgd.HSGD(inner, [hsgd.Level(5)], model=model, sites=sites)
    for batch in hsgd.SharedBatches(optimizer, range(1200), 100):
        model(torch.ones(len(batch), 1)).sum().backward()
        optimizer.step()
    optimizer.finish()
    optimizer.close()
    assert main(["status", str(tmp_path)]) == 0
    assert "The run has taken 12 steps, on 1,200 samples." in capsys.readouterr().out


class Draws:
    """A task whose batches are its generator's draws."""

    def __init__(self):
        self.random, self.site = np.random.default_rng(0), [7]

    def training_batches(self):
        while True:
            yield (torch.tensor(self.random.random()),)


def progress_at(steps):
    flags = Namespace(steps=40, checkpoint_every=10, timeout=20, seed=0, resume=False)
    optimizer = SimpleNamespace(steps=steps, worker=0)
    progress = Progress(flags, Draws(), optimizer, None, torch.device("cpu"))
    progress.begin()
    return progress, optimizer


def test_batches_and_saves_follow_a_count_that_jumps():
    (progress, optimizer), saved = progress_at(0), []
    counts = [1, 12, 13, *range(8, 38), *range(28, 38), 43]
    for count, _ in zip(counts, progress.batches(), strict=True):
        before, optimizer.steps = optimizer.steps, count
        saved += [count] * progress.save_is_due(since=before)
    assert saved == [12, 10, 20, 30, 30]


def test_a_site_that_returns_with_no_disk_does_not_start_its_draws_over():
    def draws(steps):
        batches = progress_at(steps)[0].batches()
        return {float(next(batches)[0]) for _ in range(40)}

    assert len(draws(0) | draws(0) | draws(20)) == 80


def test_its_loss_and_score_reach_the_store(trained):
    found = {entry["steps"]: entry["mean"] for entry in entries(trained / "store")}
    logged = {each["step"]: each["loss"] for each in events(trained / "a", "training")}
    assert [found[step]["loss"] for step in (4, 8, 96)] == pytest.approx(
        [logged[step] for step in (4, 8, 96)], rel=1e-4
    )
    assert found[100]["held-out accuracy"] == events(trained / "a", "summary")[-1]["value"]


@pytest.mark.slow
def test_it_obeys_a_pause_a_rewind_and_a_stop_and_resumes_from_after_the_spike(finished):
    run = hsgd.Run(finished / "store")
    first = max(each for each in run.kept() if 0 < each < 20)

    def once_paused(*orders):
        until(lambda: run.status().sites["a"].state == "paused")
        for order in orders:
            order()

    run.reopen()
    run.pause()
    steering = beside(once_paused, lambda: run.rewind(first), run.resume)
    assert main(command(finished, "a", "--steps=120", "--resume")) == 0
    steering.result(60)
    reported = [each["step"] for each in events(finished / "a", "training")]
    assert reported[-(30 - first) :] == [*range(4 * first + 4, 121, 4)]
    assert (run.status().state, run.status().steps) == ("finished", 120)
    run.rewind(0)
    run.pause()
    steering = beside(once_paused, run.stop)
    assert main(command(finished, "a", "--steps=120", "--resume")) == 0
    assert (run.status().state, run.status().steps) == ("stopped", 0)
