"""A slip loses no work, and input past a limit is refused with a short message."""

import contextlib
import errno
import os
import stat
import subprocess
import sys
import time
import types
from unittest import mock

import netCDF4
import numpy as np
import pytest
import torch

import hsgd
from hsgd import CheckpointError, Hierarchy, Level
from hsgd.checkpoint import folder as checkpoints
from hsgd.claims import Claimed
from hsgd.cli.main import main
from hsgd.telemetry import energy
from hsgd.telemetry.run import read_run
from tests.helpers import outcome, parameter, push, wrap

TINY = "train --data synthetic --workers 1 --dim 8 --depth 1 --heads 1 -I 1 -G 2 --batch-size 64"


def train(*flags):
    command = [sys.executable, "-m", "hsgd", *TINY.split(), *flags]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def job(steps=0, size=1, group=None):
    model = torch.nn.ParameterList([parameter(*[0.0] * size)])
    optimizer = wrap(group, model.parameters(), [Level(2)], model=model)
    for _ in range(steps):
        push(optimizer, model[0], 1)
    return model, optimizer


def steps_in(folder, size=1):
    model, optimizer = job(size=size)
    hsgd.load(folder, model, optimizer)
    return optimizer.steps


def test_saving_to_the_path_of_the_loaded_checkpoint(tmp_path):
    own = hsgd.save(tmp_path, *job(2)).wait()
    hsgd.load(own, *(resumed := job()))
    push(resumed[1], resumed[0][0], 1)
    hsgd.save(own, *resumed)
    assert steps_in(own) == steps_in(tmp_path) == 3


def test_only_a_runs_own_checkpoints_are_deleted(tmp_path, caplog):
    precious, other = hsgd.save(tmp_path, *job(1000)).wait(), job(1, size=2)
    for _ in range(4):
        hsgd.save(tmp_path, *other)
    assert steps_in(precious) == 1000 and len(list(tmp_path.iterdir())) == 3
    assert caplog.text.count("did not load") == 1
    hsgd.load(tmp_path, *(resumed := job(size=2)))
    newest = hsgd.save(tmp_path, *resumed, keep=1).wait()
    assert sorted(tmp_path.iterdir()) == [precious, newest]


def writes_there(group, folder):
    model, optimizer = job(group=group)
    saving = outcome(lambda: hsgd.save(folder, model, optimizer))
    return saving, outcome(lambda: hsgd.Monitor(optimizer, folder).close())


def test_a_live_jobs_checkpoints_and_log_are_its_own(ranks, tmp_path):
    model, optimizer = job()
    monitor = hsgd.Monitor(optimizer, tmp_path)
    push(optimizer, model[0], 1)
    monitor.flush()
    hsgd.save(tmp_path, model, optimizer)
    ((saving, logging),) = ranks(1, writes_there, tmp_path)
    assert isinstance(saving, CheckpointError) and "still running" in str(saving)
    assert isinstance(logging, Claimed) and steps_in(tmp_path) == 1
    optimizer.close()
    assert ranks(1, writes_there, tmp_path) == [(None, None)]


def test_files_follow_the_umask_and_a_directory_need_not_be_flushed(tmp_path, monkeypatch):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", fsync)
    monkeypatch.setenv("HOME", str(tmp_path))
    before = os.umask(0o027)
    try:
        hsgd.save("~/saved", *job(1))
    finally:
        os.umask(before)
    assert {stat.S_IMODE(each.stat().st_mode) for each in tmp_path.rglob("*")} == {0o750, 0o640}


@pytest.mark.slow
def test_resuming_takes_a_new_rate_and_refuses_other_data(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))

    def rate_after(flags):
        assert main([*TINY.split(), "--out=~/run", *flags.split()]) == 0
        saved = hsgd.checkpoint.folder.newest(tmp_path / "run" / "checkpoints")
        manifest = hsgd.checkpoint.folder.read_manifest(saved)
        state = hsgd.checkpoint.folder.read_state(saved, "worker-0.safetensors", manifest)
        return state["extra"]["scheduler"]["base_lrs"][0]

    assert rate_after("--steps 2 --lr 0.01") == rate_after("--steps 4 --resume") == 0.01
    assert rate_after("--steps 6 --resume --lr 1e-6") == 1e-6
    scene = hsgd.data.scenes.synthetic()
    cube, labels = scene.joined.parts[0].variable.array, scene.labels.image
    for other, truth in ((cube + 1, labels), (cube, labels[::-1])):
        np.savez(tmp_path / "other.npz", cube=other, truth=truth)
        result = train("--out=~/run", "--resume", "--data=~/other.npz", "--seed=1")
        assert result.returncode == 1 and "trained on other data" in result.stderr
        assert "--seed was 0, and is now 1" in result.stderr


@pytest.mark.slow
def test_a_run_that_could_not_save_does_not_exit_with_zero(tmp_path):
    (tmp_path / "checkpoints").write_text("a file in the way")
    result = train("--steps=2", f"--out={tmp_path}")
    assert result.returncode == 1 and "Held-out accuracy" in result.stdout
    assert "was not saved" in result.stderr


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("plan --tree 1000 1000 1000 --megabits 1 1 1", "at most 1,048,576"),
        (f"plan --tree {'2 ' * 14} --megabits {'1 ' * 14}", "tiers must be at most 8"),
        ("plan --tree 2 --megabits 1e-320", "bandwidth"),
        ("plan --tree 2 --megabits 1 --parameters 1e300", "parameters must be at most"),
        ("plan --tree 2 --megabits 1 --step-ms 1e-320", "step_seconds"),
        ("train --workers 1000000000", "at most 1,024 processes"),
    ],
)
def test_a_command_past_a_limit_names_it(flags, cause, capsys):
    command, *rest = flags.split()
    usual = ["--step-ms", "1", "--parameters", "1e6"] * (command == "plan")
    assert main([command, *usual, *rest]) == 2
    assert cause in capsys.readouterr().err[:300]


def test_huge_headers_and_hierarchies_are_refused_briefly(tmp_path, capsys):
    with netCDF4.Dataset(tmp_path / "huge.nc", "w") as file:
        for name in ("time", "lat", "lon"):
            file.createDimension(name, 10**4)
        file.createVariable("t", "f4", ("time", "lat", "lon"), chunksizes=(1, 100, 100))
    assert main(["train", "--data", str(tmp_path / "huge.nc")]) == 2
    assert "1e+12 values" in capsys.readouterr().err
    assert "at most" in str(outcome(lambda: Hierarchy([Level(1)], 10**9)))
    wrong = Level(1, groups=[[each] for each in range(1, 20_001)])
    message = str(outcome(lambda: Hierarchy([wrong, Level(1)], 20_000)))
    assert "missing: [0]" in message and len(message) < 400


def rapl_in(folder):
    (zone := folder / "intel-rapl:0").mkdir(parents=True, exist_ok=True)
    for name, text in (("name", "package-0"), ("energy_uj", 0), ("max_energy_range_uj", 10**7)):
        (zone / name).write_text(str(text))
    return zone / "energy_uj"


def joules_with_no_launcher(group, folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("LOCAL_WORLD_SIZE")
        patch.setattr(energy, "POWERCAP", folder / str(group.rank()))
        counter, (model, optimizer) = rapl_in(energy.POWERCAP), job(group=group)
        monitor = hsgd.Monitor(optimizer, divergence_every=None)
        push(optimizer, model[0], 1)
        counter.write_text("6000000")
        with contextlib.closing(optimizer):
            return monitor.metrics()["joules"]


def test_ranks_share_their_machines_energy_under_any_launcher(ranks, tmp_path):
    assert ranks(3, joules_with_no_launcher, tmp_path) == [2, 2, 2]


def test_a_long_pause_loses_no_energy(tmp_path, monkeypatch):
    monkeypatch.setattr(energy, "POWERCAP", tmp_path)
    monkeypatch.setattr(energy, "_SECONDS_BETWEEN_READINGS", 0.005)
    counter, meter = rapl_in(tmp_path), energy.find_meter(torch.device("cpu"), None)
    for turn in range(1, 9):
        counter.write_text(str(turn * 3 * 10**6 % 10**7))
        time.sleep(0.1)
    assert meter.read() == 24


def test_a_failing_gpu_counter_does_not_end_the_run(monkeypatch):
    readings = iter([5000, 7000, None, 1000])
    nvml = types.SimpleNamespace(
        nvmlInit=int,
        nvmlDeviceGetHandleByUUID=str,
        nvmlDeviceGetTotalEnergyConsumption=lambda _: next(readings),
    )
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda _: types.SimpleNamespace(uuid=1)
    )
    meter = energy.find_meter(torch.device("cuda"), None)
    assert [meter.read() for _ in range(3)] == [7, 7, 8]


def logs_to(group, folder):
    model, optimizer = job(group=group)
    hsgd.Monitor(optimizer, folder)
    push(optimizer, model[0], 1)
    optimizer.close()


def test_logs_of_different_runs_are_not_merged(ranks, tmp_path):
    for name in "ab":
        ranks(2, logs_to, tmp_path / name)
    assert len(read_run(tmp_path / "a").ranks) == 2
    (tmp_path / "b" / "log-1.jsonl").replace(tmp_path / "a" / "log-1.jsonl")
    with pytest.raises(ValueError, match="different runs"):
        read_run(tmp_path / "a")


def saves_its_number(group, folder, size):
    model, optimizer = job(size=size, group=group)
    model[0].data += torch.arange(size) + group.rank()
    hsgd.save(folder, model, optimizer)
    optimizer.close()


def loads_and_measures(group, folder, size):
    model, optimizer = job(size=size, group=group)
    with (
        mock.patch.object(checkpoints, "verify", wraps=checkpoints.verify) as verify,
        torch.profiler.profile(profile_memory=True) as profile,
        pytest.warns(UserWarning, match="3 workers"),
    ):
        hsgd.load(folder, model, optimizer)
    optimizer.close()
    changes = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    held = np.cumsum([each.nbytes() for each in sorted(changes, key=lambda e: e.start_ns())])
    error = (model[0] - torch.arange(size) - 1).abs().max().item()
    return verify.call_count, held.max() / model[0].nbytes, error


@pytest.mark.slow
def test_other_workers_load_one_copy_and_only_the_first_reads(ranks, tmp_path):
    ranks(3, saves_its_number, tmp_path, 2**21 + 3)
    files, copies, errors = zip(*ranks(4, loads_and_measures, tmp_path, 2**21 + 3), strict=True)
    assert files == (3, 0, 0, 0) and max(errors) < 1e-6
    assert copies[0] < 2.5 and 1 <= min(copies) <= max(copies[1:]) < 1.2  # a mapped file counts
