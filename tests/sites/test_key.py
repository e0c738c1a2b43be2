"""Runs that have a key."""

import copy
import dataclasses
import multiprocessing
import pickle

import pytest
import torch

import hsgd
from hsgd import Level, MismatchError
from hsgd.comm.store.bucket import ObjectBucket
from hsgd.comm.store.key import fingerprint
from tests.helpers import outcome
from tests.sites.site_jobs import (
    Job,
    all_finish,
    all_train,
    close,
    jobs,
    join,
    network,
    one_job,
    values,
)

KEY, OTHER = "1f2e3d4c" * 8, "5b6a7988" * 8
KEYED = {"sites": {"key": KEY}}


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def holds_the_key(data):
    return KEY.encode() in data or bytes.fromhex(KEY) in data or b"\\x1f.=L" in data


def test_sites_with_a_key_equal_one_job_and_store_nothing_plain(tmp_path, monkeypatch, caplog):
    written, levels = {}, [Level(3, compress="int4", overlap_steps=1)]
    for name, real in (("put", ObjectBucket.put), ("create", ObjectBucket.create)):

        def watched(bucket, key, data, real=real):
            result = real(bucket, key, data)
            if (tmp_path / key).exists():  # Other tests may have left sites that still beat.
                written[key] = bytes(data)
            return result

        monkeypatch.setattr(ObjectBucket, name, watched)
    with jobs(tmp_path, 3, levels, **KEYED) as running:
        ends = all_finish(running, 8)
    close(ends[0], values(one_job(levels, [1, 2, 3], 8).mean_model()))
    assert not holds_the_key(written.pop("key.json")) and "left out" not in caplog.text
    assert all(data[:4] == b"hsgd" and b"weight" not in data for data in [*written.values()])
    assert hsgd.Run(tmp_path, key=KEY.upper())
    monkeypatch.setenv("HSGD_KEY", f"{KEY}\n")
    assert torch.equal(hsgd.load_mean(tmp_path)["0.weight"], running[2].model[0].weight)


@pytest.mark.parametrize("kind", ["change.0", "change.json"], ids=["part", "contribution"])
def test_what_is_replayed_from_another_round_is_left_out(tmp_path, monkeypatch, caplog, kind):
    put, first = ObjectBucket.put, []

    def replayed(bucket, key, data):
        if "/c." in key and kind in key:
            first.append(data)
            data = first[0]
        put(bucket, key, data)

    monkeypatch.setattr(ObjectBucket, "put", replayed)
    with jobs(tmp_path, 3, [Level(2)], quorum=2, **KEYED) as running:
        all_train(running, 2)
        assert "left out" not in caplog.text
        all_train(running, 2)
    said = [each for each in caplog.messages if "left out site c" in each]
    assert said and all("000000001/c." in e and "fails authentication" in e for e in said)


def test_signs_forged_without_the_key_change_nothing(tmp_path):
    with jobs(tmp_path, 2, [Level(2)], timeout=5, **KEYED) as running:
        for name in (
            "snapshots/000000099.floor",
            "sites/a.7.sign.json",
            "rounds/000000000/0.0.change.json",
            "rounds/000000000/record.json",
        ):
            for path in (tmp_path / name, tmp_path / f"{name}.{'0' * 24}"):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text("{}")
        close(all_train(running, 4)[0], values(one_job([Level(2)], [1, 2], 4).mean_model()))


@pytest.mark.parametrize(
    ("run", "given", "said"),
    [(KEY, OTHER, "the key is wrong"), (KEY, None, "no key was given"), (None, KEY, "has none")],
)
def test_a_key_that_does_not_fit_is_refused_and_writes_nothing(tmp_path, run, given, said):
    Job(tmp_path, "a", [Level(2)], sites={"key": run}).optimizer.close()
    before = files_in(tmp_path)
    for action in (
        lambda: Job(tmp_path, "b", [Level(2)], sites={"key": given}),
        lambda: hsgd.Run(tmp_path, key=given),
        lambda: hsgd.load_mean(hsgd.Sites(tmp_path, "b", quorum=1, key=given)),
    ):
        assert said in str(error := outcome(action)) and str(given) not in str(error)
    assert files_in(tmp_path) == before


@pytest.mark.parametrize("text", ["", KEY[:-1], KEY + "0", KEY[:-1] + "g"])
def test_a_malformed_key_is_refused_and_not_repeated(tmp_path, monkeypatch, text):
    errors = [outcome(lambda: hsgd.Sites(tmp_path, "a", quorum=1, key=text))]
    monkeypatch.setenv("HSGD_KEY", text)
    errors.append(outcome(lambda: Job(tmp_path, "a", [Level(2)])))
    assert all("64 hexadecimal digits" in str(e) and KEY[:8] not in str(e) for e in errors)
    assert "HSGD_KEY" in str(errors[1]) and not files_in(tmp_path)


def test_the_key_is_neither_shown_nor_saved(tmp_path, monkeypatch):
    sites = hsgd.Sites(tmp_path / "store", "a", quorum=1, key=KEY)
    shown = repr([sites, vars(sites), dataclasses.asdict(sites), vars(sites.address)]).encode()
    assert not holds_the_key(shown + pickle.dumps([sites, sites.address]))
    job = Job(tmp_path / "store", "a", [Level(2)], quorum=1, **KEYED)
    monitor = hsgd.Monitor(job.optimizer, tmp_path / "log")
    job.train(2)
    hsgd.save(tmp_path / "saved", job.model, job.optimizer, {"settings": repr(sites)})
    torch.save(job.optimizer.state_dict(), tmp_path / "state")
    monitor.close()
    job.optimizer.close()
    assert not any(map(holds_the_key, files_in(tmp_path / "saved").values()))
    assert not any(map(holds_the_key, files_in(tmp_path / "log").values()))
    assert not holds_the_key((tmp_path / "state").read_bytes())

    assert hsgd.load_mean(copy.deepcopy(dataclasses.replace(sites, name="b")))
    with pytest.raises(ValueError, match="pickled, which leaves their key out"):
        hsgd.load_mean(restored := pickle.loads(pickle.dumps(sites)))
    monkeypatch.setenv("HSGD_KEY", KEY)
    assert hsgd.load_mean(restored)


def send_fingerprint(sites, queue):
    queue.put(fingerprint(sites.key))


@pytest.mark.slow
def test_a_child_that_multiprocessing_starts_gets_the_key():
    context, sites = (
        multiprocessing.get_context("forkserver"),
        hsgd.Sites("x", "a", quorum=1, key=KEY),
    )
    child = context.Process(target=send_fingerprint, args=(sites, queue := context.Queue()))
    child.start()
    assert queue.get(timeout=100) == fingerprint(KEY) != fingerprint(OTHER)
    child.join(100)


def join_with(group, store, keys):
    given = {"process_group": group, "sites": {"key": keys[group.rank()]}}
    return outcome(lambda: join(store, "a", [Level(2)], network(), quorum=1, **given).close())


@pytest.mark.slow
def test_ranks_whose_keys_differ_write_nothing(ranks, tmp_path):
    for keys in ((None, KEY), (KEY, OTHER)):
        for error in ranks(2, join_with, tmp_path, keys):
            assert isinstance(error, MismatchError) and "different keys" in str(error)
        assert not files_in(tmp_path)
    assert ranks(2, join_with, tmp_path, (KEY, KEY)) == [None, None]
