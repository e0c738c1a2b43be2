"""Saving and loading: exact, all or nothing, and portable between numbers of workers."""

import collections
import json
import pickle
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import hsgd
from hsgd import CheckpointError, Level, TransportOptions
from hsgd.launch import LocalWorkers
from tests.helpers import PAIRS, every_option, flat, outcome, parameter, wrap

STEPS = 13


class Job:
    def __init__(self, group, levels, shard=False, seed=0, width=5, **options):
        torch.manual_seed(seed)
        self.model = nn.Sequential(nn.Linear(3, width), nn.BatchNorm1d(width), nn.Linear(width, 1))
        if shard:
            mesh = init_device_mesh("cpu", (4, 2), mesh_dim_names=("replica", "shard"))
            fully_shard(self.model, mesh=mesh["shard"])
            group = mesh.get_group("replica")
        inner, self.worker = torch.optim.AdamW(self.model.parameters(), 0.05), group.rank()
        self.optimizer = wrap(
            group, inner, levels, model=self.model, weight=self.worker + 1, **options
        )

    def train(self, until):
        for step in range(self.optimizer.steps, until):
            random = torch.Generator().manual_seed(100 * self.worker + step)
            self.optimizer.zero_grad()
            self.model(self.worker + torch.randn(4, 3, generator=random)).sin().sum().backward()
            self.optimizer.step()
        return self

    def save(self, directory, *args, **options):
        return hsgd.save(directory, self.model, self.optimizer, *args, **options)

    def load(self, directory):
        return hsgd.load(directory, self.model, self.optimizer)

    def values(self):
        return flat(self.model.state_dict().values())


def save_at_every_step(group, directory, levels, shard, offsets):
    job = Job(
        group or dist.group.WORLD, levels, shard, transport=TransportOptions(algorithm="flat")
    )
    for step in offsets:
        job.train(step).save(
            directory, (step, dist.get_rank()), keep=None, background=step % 2 == 1
        )
    job.train(STEPS).optimizer.close()
    return job.values()


def resume_from_each(group, directory, levels, shard):
    results = []
    for checkpoint in sorted(directory.iterdir()):
        job = Job(group or dist.group.WORLD, levels, shard, seed=1)
        assert job.load(checkpoint) == (job.optimizer.steps, dist.get_rank())
        assert job.optimizer.traffic()[1].algorithm == "flat"
        results.append(job.train(STEPS).values())
        job.optimizer.close()
    return results


@pytest.mark.slow
@pytest.mark.parametrize("levels", [PAIRS, every_option()], ids=["plain", "options"])
def test_new_processes_resume_bit_for_bit_at_every_offset(ranks, tmp_path, levels):
    offsets = range(levels[-1].period + 2)
    with LocalWorkers(4, import_once=True) as pool:
        expected = pool.run(save_at_every_step, None, tmp_path, levels, False, offsets, timeout=120)
    for own, results in zip(
        expected, ranks(4, resume_from_each, tmp_path, levels, False), strict=True
    ):
        assert len(results) == len(offsets) and all(torch.equal(each, own) for each in results)


@pytest.mark.slow
def test_sharded_models_resume_bit_for_bit_and_export_whole(ranks, tmp_path):
    levels = every_option()
    expected = ranks(8, save_at_every_step, tmp_path, levels, True, [9, STEPS])
    for own, results in zip(
        expected, ranks(8, resume_from_each, tmp_path, levels, True), strict=True
    ):
        assert all(torch.equal(each, own) for each in results)
    mean = sum(weight * each for weight, each in enumerate(expected[::2], 1)) / 10
    # BatchNorm's variances gain the spread of the workers' means.
    means, variances = slice(30, 35), slice(35, 40)
    for weight, each in enumerate(expected[::2], 1):
        mean[variances] += weight / 10 * (each - mean)[means] ** 2
    torch.testing.assert_close(flat(hsgd.load_mean(tmp_path).values()), mean)


def saved_in_mid_period(group, directory):
    job = Job(group, every_option()).train(9)
    with job.optimizer.averaged():
        job.save(directory, {"worker": job.worker})  # which must hold the workers' own weights
        mean = job.values()
    moments = flat(each["exp_avg"] for each in job.optimizer.state.values())
    return job.values(), mean, moments


def loaded_elsewhere(group, directory, levels, shard=False):
    job = Job(group, levels, shard, seed=1)
    with pytest.warns(UserWarning, match="weighted mean.*Reset: .*outer optimizers") as caught:
        assert job.load(directory) == {"worker": 0} and job.optimizer.steps == 9
    moments = flat(each["exp_avg"] for each in job.optimizer.state.values())
    loaded = job.values(), moments, str(caught[0].message)
    job.train(STEPS).optimizer.finish()
    return loaded


@pytest.fixture(scope="module")
def checkpoint(ranks, tmp_path_factory):
    directory = tmp_path_factory.mktemp("saved")
    own, (mean, *_), moments = zip(*ranks(4, saved_in_mid_period, directory), strict=True)
    assert not torch.equal(own[0], own[3])
    return directory, mean, sum(weight * each for weight, each in enumerate(moments, 1)) / 10


@pytest.mark.parametrize(
    ("ranks_used", "levels", "shard", "said"),
    [
        (3, every_option(), False, "4 workers, not 3"),
        (6, PAIRS, False, "4 workers, not 6"),
        (4, PAIRS, False, "other levels"),
        (8, every_option(), True, "other shards"),
    ],
)
def test_another_set_up_starts_from_the_mean(ranks, checkpoint, ranks_used, levels, shard, said):
    directory, mean, mean_moments = checkpoint
    for values, moments, warning in ranks(ranks_used, loaded_elsewhere, directory, levels, shard):
        torch.testing.assert_close((values, moments), (mean, mean_moments))
        assert said in warning


def test_the_mean_is_exported_with_no_process_group(checkpoint):
    directory, mean, _ = checkpoint
    model = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Linear(5, 1))
    model.load_state_dict(hsgd.load_mean(directory))
    torch.testing.assert_close(flat(model.state_dict().values()), mean)
    assert "model/0.weight" in load_file(directory / "checkpoint-000001" / "worker-2.safetensors")


def refused(group, directory, width=5):
    job = Job(group, every_option(), width=width).train(2)
    before = job.values(), pickle.dumps(job.optimizer.state_dict()["state"][0]["exp_avg"].tolist())
    error = outcome(lambda: job.load(directory))
    after = job.values(), pickle.dumps(job.optimizer.state_dict()["state"][0]["exp_avg"].tolist())
    assert torch.equal(before[0], after[0]) and before[1] == after[1] and job.optimizer.steps == 2
    job.train(4)
    return error


def flip(path):
    content = bytearray(path.read_bytes())
    content[len(content) * 3 // 4] ^= 1
    path.write_bytes(content)


def truncate(path):
    path.write_bytes(path.read_bytes()[:-9])


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("worker-2.safetensors", flip),
        ("worker-0.safetensors", truncate),
        ("worker-3.safetensors", Path.unlink),
        ("manifest.json", flip),
        ("manifest.json", truncate),
    ],
)
def test_damage_is_named_on_all_and_changes_nothing(ranks, checkpoint, tmp_path, name, damage):
    copy = Path(shutil.copytree(checkpoint[0], tmp_path / "copy"))
    damage(copy / "checkpoint-000001" / name)
    for error in [*ranks(4, refused, copy), outcome(lambda: hsgd.load_mean(copy))]:
        assert type(error) is CheckpointError and name in str(error)


def test_another_model_or_no_checkpoint_changes_nothing(ranks, checkpoint, tmp_path):
    assert all("(5, 3)" in str(error) for error in ranks(4, refused, checkpoint[0], 6))
    assert all(isinstance(error, FileNotFoundError) for error in ranks(4, refused, tmp_path))


def test_a_later_version_asks_for_an_upgrade(checkpoint, tmp_path):
    manifest = json.loads((checkpoint[0] / "checkpoint-000001" / "manifest.json").read_text())
    (tmp_path / "manifest.json").write_text(json.dumps(manifest | {"version": 3}))
    with pytest.raises(CheckpointError, match="upgrade"):
        hsgd.load_mean(tmp_path)


def mistake_on_one(group, directory, mistake):
    job = Job(group, [Level(9)])
    job.save(directory, "good")
    odd, extra = group.rank() == 1, None
    if odd and mistake == "step":
        job.train(1)
    elif odd and mistake == "non-finite":
        job.model[0].bias.data[0] = torch.nan
    elif odd:
        extra = {"reader": object()}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        error = outcome(job.save(directory, extra, keep=1, background=True).wait)
    return str(error), job.load(directory)


@pytest.mark.parametrize("mistake", ["step", "non-finite", "extra/reader"])
def test_a_failed_save_fails_on_all_and_keeps_the_last(ranks, tmp_path, mistake):
    results = ranks(2, mistake_on_one, tmp_path, mistake)
    assert all(mistake in error and extra == "good" for error, extra in results)


def on_own_disks(group, root):
    job, directory = Job(group, PAIRS), root / f"host{group.rank() // 2}"
    for step in range(1, 5):
        job.train(step).save(directory, step)
    dist.barrier(group)
    if group.rank() == 3:  # as if that host had died before it could write its manifest
        (directory / "checkpoint-000004" / "manifest.json").unlink()
    dist.barrier(group)
    return job.load(directory)


def test_hosts_with_no_shared_file_system(ranks, tmp_path):
    assert ranks(4, on_own_disks, tmp_path) == [4] * 4
    kept = sorted(each.name[-1] for each in tmp_path.glob("host*/*"))
    assert kept == ["3", "3", "4", "4"]
    shutil.copytree(tmp_path / "host1", tmp_path / "host0", dirs_exist_ok=True)
    assert hsgd.load_mean(tmp_path / "host0")["1.num_batches_tracked"] == 4


def test_values_come_back_as_they_were_and_never_through_pickle(tmp_path, monkeypatch):
    model, temperature = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), parameter(3.0)
    model[1].weight = model[0].weight
    optimizer = wrap(None, [*model.parameters(), temperature])
    plain = {
        (1, "a"): [None, 2**70, -np.inf, b"\0", {4}],
        "c": collections.Counter([3, 3]),
        "tensor": "x",
    }
    arrays = [
        np.arange(3, dtype=np.uint32),
        np.float32(2),
        torch.tensor(1j),
        torch.ones(2, 0).bool(),
    ]
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "checkpoint-000007").mkdir()  # a save that was cut short
    hsgd.save(tmp_path, torch.compile(model, backend="eager"), optimizer, (plain, arrays))
    temperature.data.zero_()
    monkeypatch.delattr(pickle, "Unpickler")
    monkeypatch.delattr(pickle, "loads")
    got_plain, got_arrays = hsgd.load(tmp_path, model, optimizer)
    assert (repr(got_plain), repr(got_arrays), temperature.item()) == (repr(plain), repr(arrays), 3)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["checkpoint-000008", "notes.txt"]


def with_torchs_checkpoints(group, directory, shard):
    """The recipe of docs/checkpoints.md."""
    own, everyone = f"rank{dist.get_rank()}", None if shard else group

    def state_of(job):
        model_state, optimizer_state = get_state_dict(job.model, job.optimizer)
        tensors = {"model": model_state, "state": optimizer_state["state"]}
        return {f"worker{job.worker}": tensors, own: optimizer_state["param_groups"]}

    first = Job(group, every_option(), shard).train(9)
    dcp.save(state_of(first), checkpoint_id=directory, process_group=everyone)
    second = Job(group, every_option(), shard, seed=1)
    dcp.load(state := state_of(second), checkpoint_id=directory, process_group=everyone)
    tensors = state[f"worker{second.worker}"]
    optimizer_state = {"state": tensors["state"], "param_groups": state[own]}
    set_state_dict(
        second.model,
        second.optimizer,
        model_state_dict=tensors["model"],
        optim_state_dict=optimizer_state,
    )
    assert second.optimizer.steps == 9
    return torch.equal(*(job.train(STEPS).values() for job in (first, second)))


@pytest.mark.sampled(2)
@pytest.mark.parametrize("shard", [False, True])
def test_the_recipe_for_torchs_own_checkpoints_keeps_every_worker(ranks, tmp_path, shard):
    assert all(ranks(8 if shard else 4, with_torchs_checkpoints, tmp_path, shard))


def test_healing_does_not_save_when_no_worker_is_healthy(tmp_path):
    model = nn.Linear(1, 1)
    optimizer = wrap(None, model.parameters(), on_nonfinite="heal")
    hsgd.save(tmp_path, model, optimizer, keep=1)
    model.bias.data.fill_(torch.nan)
    with pytest.raises(CheckpointError, match="non-finite"):
        hsgd.save(tmp_path, model, optimizer, keep=1)
    assert hsgd.load_mean(tmp_path)["bias"].isfinite()
