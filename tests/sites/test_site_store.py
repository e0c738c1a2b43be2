"""What sites keep in their store, and how little of it they trust."""

import contextlib
import json
import os
import time
from pathlib import Path

import msgspec
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.testing import assert_close

import hsgd
from hsgd import Level, SyncError
from hsgd.comm.store.bucket import ObjectBucket
from hsgd.sites.own_part import OwnPart
from tests.helpers import outcome
from tests.sites.site_jobs import (
    Job,
    all_train,
    at_once,
    close,
    jobs,
    join,
    network,
    one_job,
    train,
    values,
)


def contents(store):
    """Sites tidy up in the background, so files may go meanwhile."""
    found = {}
    for folder, _, names in os.walk(store):
        for name in (each for each in names if "#" not in each):
            with contextlib.suppress(FileNotFoundError):
                found[f"{folder}/{name}"] = Path(folder, name).read_bytes()
    return found


def test_credentials_are_not_shown():
    for url in ("s3://id:hunter2@bucket/run", "az://box/run?sig=hunter2"):
        assert "hunter2" not in str(error := outcome(lambda u=url: hsgd.Sites(u, "a", quorum=1)))
        assert isinstance(error, ValueError)
    sites = hsgd.Sites("s3://b/r", "a", quorum=1, store_options={"secret_access_key": "hunter2"})
    assert "hunter2" not in repr(sites)


def test_a_store_that_ignores_conditions_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(ObjectBucket, "create", lambda self, *given: self.put(*given) or True)
    with pytest.raises(SyncError, match="conditional puts"):
        Job(tmp_path, "a", [Level(2)])


def on_bytes(change):
    def spoil(monkeypatch, site):
        put = ObjectBucket.put

        def spoiled(self, key, data):
            put(self, key, change(data) if f"/{site}." in key and "change.0" in key else data)

        monkeypatch.setattr(ObjectBucket, "put", spoiled)

    return spoil


def with_a_short_entry(monkeypatch, site):
    stream = OwnPart.stream

    def spoiled(self, *given):
        if f"/{site}." in self.key:
            first, *others = self._sent
            self._sent = [msgspec.structs.replace(first, stop=first.start + 64), *others]
        return stream(self, *given)

    monkeypatch.setattr(OwnPart, "stream", spoiled)


def with_nan(monkeypatch, site):
    write = OwnPart.write

    def spoiled(self, box, values):
        is_spoilt = f"/{site}." in self.key and box.name == "0.weight"
        write(self, box, torch.full_like(values, 255) if is_spoilt else values)

    monkeypatch.setattr(OwnPart, "write", spoiled)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("site", ["a", "c"], ids=["the closer's", "another's"])
@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (on_bytes(lambda data: data[:-9]), "cut short"),
        (on_bytes(lambda data: data + bytes(9)), "is the most"),
        (on_bytes(lambda data: data[:-9] + b"\1" * 9), "checksum"),
        (with_a_short_entry, "wrong shape"),
        (with_nan, "not finite"),
    ],
)
def test_a_bad_part_is_left_out_and_named(tmp_path, monkeypatch, caplog, spoil, cause, site):
    spoil(monkeypatch, site)
    with jobs(tmp_path, 3, [Level(2)], quorum=2) as running:
        good = all_train(running, 2)[1]
    weights = [1e-300 if name == site else 1 + at for at, name in enumerate("abc")]
    close(good, values(one_job([Level(2)], weights, 2).mean_model()))
    assert any(f"left out site {site}" in each and cause in each for each in caplog.messages)


def test_a_frozen_base_is_stored_once_and_fetched_only_by_who_lacks_it(tmp_path):
    def adapted(seed):
        model = network(seed, width=2000)
        model[:3].requires_grad_(False)
        model[1] = nn.Identity()
        return model

    models, base = [adapted(0), adapted(0), adapted(1)], 8 * 2000 * 17
    optimizers = [join(tmp_path, f"s{at}", [Level(1)], e, 3) for at, e in enumerate(models)]
    received = [each.run.context.elastic.site.store.tally["received"] for each in optimizers]
    assert received[1] < base / 10 < base <= received[2]
    at_once(*(lambda at=at: train(models[at], optimizers[at], at, 8) for at in range(3)))
    assert torch.equal(values(models[0]), values(models[2]))
    assert sum(len(each) > base / 2 for each in contents(tmp_path).values()) == 1
    assert_close(hsgd.load_mean(tmp_path), dict(models[0].state_dict()))


@pytest.mark.slow
def test_the_store_stays_bounded_and_holds_only_json_and_safetensors(tmp_path):
    job, counts = Job(tmp_path, "a", [Level(1)], quorum=1), []
    for _ in range(3):
        job.train(30)
        time.sleep(0.2)
        counts.append(len(files := contents(tmp_path)))
    job.optimizer.close()
    assert max(counts) < 90  # a round leaves five
    for name, data in files.items():
        read = safetensors.torch.load if name.endswith(".safetensors") else json.loads
        assert isinstance(read(data), dict)


def test_a_damaged_snapshot_is_passed_over_and_a_later_format_is_refused(tmp_path):
    job = Job(tmp_path, "a", [Level(1)], quorum=1)
    job.train(6)
    time.sleep(0.2)
    job.optimizer.close()
    newest = max(tmp_path.glob("snapshots/0*.json")).stem
    next(tmp_path.glob(f"data/{newest}/*state*")).write_bytes(b"")
    assert torch.equal(values(Job(tmp_path, "b", [Level(1)]).model), values(job.model))
    (tmp_path / "run.json").write_text('{"version": 3}')
    with pytest.raises(SyncError, match="upgrade hsgd"):
        Job(tmp_path, "c", [Level(1)])
