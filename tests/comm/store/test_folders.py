"""A folder as the store."""

import os
import stat

import pytest

from hsgd import SyncError
from hsgd.sites.settings import Address


def test_bytes_are_flushed_before_they_have_a_name_and_the_name_after(tmp_path, monkeypatch):
    (store := Address(tmp_path).open(20)).put("first", b"")
    flushed = []

    def watched(descriptor):
        found = os.fstat(descriptor)
        what = found.st_size if stat.S_ISREG(found.st_mode) else found.st_ino
        flushed.append((what, path.exists()))

    monkeypatch.setattr(os, "fsync", watched)
    for write, key in ((store.put, "data/1/part"), (store.create, "rounds/1/record")):
        flushed.clear()
        path = tmp_path / key
        write(key, b"12345")
        assert flushed == [(5, False), *((path.parents[at].stat().st_ino, True) for at in range(3))]


def test_one_of_many_creates_a_key_and_none_leaves_a_trace(tmp_path):
    store = Address(tmp_path).open(20)
    won = store.clock.together([lambda at=at: store.create("a/b", bytes([at])) for at in range(16)])
    assert sum(won) == 1 and store.get("a/b", 1) == bytes([won.index(True)])
    assert os.listdir(tmp_path / "a") == ["b"]


def test_an_unfinished_write_is_not_listed(tmp_path, monkeypatch):
    (store := Address(tmp_path).open(20)).put("a/first", b"")
    listed = set()
    monkeypatch.setattr(os, "fsync", lambda _: listed or listed.update(store.keys("a")))
    store.put("a/second", b"")
    assert listed == {"a/first"}


def test_a_delete_goes_on_past_a_missing_key(tmp_path):
    store, keys = Address(tmp_path).open(20), [f"a/{at}" for at in range(60)]
    for key in keys[1::2]:
        store.put(key, b"")
    store.delete(keys)
    assert not store.keys("a")


def test_a_full_disk_is_named_at_once(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(SyncError, match=r"refused: .*No space left"):
        Address(tmp_path).open(20).put("a", b"")
    assert not os.listdir(tmp_path)
