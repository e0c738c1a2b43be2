"""What a key does to objects: their form, and what becomes of those that others have touched."""

import hmac
import json
import random
import shutil

import pytest
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from hsgd import MismatchError, SyncError
from hsgd.comm.store.bucket import Damaged, ObjectBucket
from hsgd.sites.settings import Address
from tests.helpers import outcome

KEY, OTHER, SEGMENT = "1f" * 32, "2e" * 32, 2**14
DATA = random.Random(0).randbytes(3 * SEGMENT + 1000)


def opened(folder, key=KEY):
    return Address(folder, {}, key).open(5)


def file_of(folder, key):
    (path,) = folder.glob(f"{key}.*")
    return path


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("size", [0, 1, SEGMENT - 1, SEGMENT, SEGMENT + 1, len(DATA)])
def test_objects_and_their_ranges_come_back(tmp_path, size):
    store, data, chance = opened(tmp_path), DATA[:size], random.Random(size)
    store.put("a/b", data)
    assert store.get("a/b", size) == data and store.size("a/b") == size
    assert list(store.keys("a")) == ["a/b"]
    edges = [0, size, *(min(SEGMENT * at + by, size) for at in (1, 2, 3) for by in (-1, 0, 1))]
    for count in (1, 1, 2, 2, 3, 8):
        spans = [tuple(sorted(chance.sample(edges, 2))) for _ in range(count)]
        assert store.ranges("a/b", spans) == [data[start:stop] for start, stop in spans]
    assert isinstance(outcome(lambda: store.get("a/b", size - 1)), Damaged) or not size
    store.delete(["a/b"])
    assert [path.name for path in files_in(tmp_path)] == ["key.json"]


def test_a_range_past_the_end_is_cut_short_and_raises_no_alarm(tmp_path, caplog):
    """Sites fetch ahead by the last round's lengths, which a change in the link's speed alters."""
    (store := opened(tmp_path)).put("a/b", DATA)
    assert store.ranges("a/b", [(SEGMENT, 9 * SEGMENT)]) == [DATA[SEGMENT:]]
    for start in (4 * SEGMENT, 400 * SEGMENT):
        with pytest.raises(Damaged):
            store.ranges("a/b", [(start, start + 5)])
    assert not caplog.messages


def test_a_range_fetches_only_its_segments(tmp_path, monkeypatch):
    (store := opened(tmp_path)).put("a/b", DATA)
    asked, real = [], ObjectBucket.ranges
    monkeypatch.setattr(ObjectBucket, "ranges", lambda *a: asked.extend(a[2]) or real(*a))
    store.ranges("a/b", [(SEGMENT + at, SEGMENT + at + 5) for at in (0, 50, 900)])
    assert sum(stop - start for start, stop in asked) == 48 + SEGMENT + 16


def test_the_format_is_that_of_the_docs(tmp_path):
    """With HKDF written out from RFC 5869."""

    def expand(key, info, length):
        blocks = [b""]
        for at in range(1, 4):
            blocks.append(hmac.digest(key, blocks[-1] + info + bytes([at]), "sha256"))
        return b"".join(blocks)[:length]

    opened(tmp_path).put("a/b", DATA)
    described = json.loads((tmp_path / "key.json").read_text())
    extracted = hmac.digest(bytes.fromhex(described["salt"]), bytes.fromhex(KEY), "sha256")
    derived = expand(extracted, b"hsgd store 1", 80)
    assert (described["version"], described["check"]) == (1, derived[64:].hex())
    tag = hmac.digest(derived[32:64], b"a/b", "sha256")[:12].hex()
    stored = (tmp_path / f"a/b.{tag}").read_bytes()
    assert stored[:8] == b"hsgd\0\0\0\1" and stored[24:32] == len(DATA).to_bytes(8, "little")
    aead, starts = (
        AESGCM(expand(derived[:32], stored[:48] + b"a/b", 32)),
        range(48, len(stored), SEGMENT + 16),
    )
    segments = (
        aead.decrypt(number.to_bytes(12, "big"), stored[at : at + SEGMENT + 16], None)
        for number, at in enumerate(starts)
    )
    assert b"".join(segments) == DATA


def flipped(at):
    return lambda old, _: old[:at] + bytes([old[at] ^ 1]) + old[at + 1 :]


def written_as(key, place=None):
    def replacement(_, folder):
        other = folder if place is None else folder.with_name(place)
        opened(other).put(key, DATA)
        return file_of(other, key).read_bytes()

    return replacement


STRIDE = SEGMENT + 16
CHANGES = {
    **{f"byte {at}": flipped(at) for at in (0, 8, 16, 24, 32, 48, 48 + STRIDE, len(DATA) + 111)},
    "empty": lambda *_: b"",
    "plain": lambda *_: DATA,
    "a segment less": lambda old, _: old[: 48 + 3 * STRIDE],
    "a byte less": lambda old, _: old[:-1],
    "a byte more": lambda old, _: old + b"\0",
    "segments swapped": lambda old, _: (
        old[:48] + old[48 + STRIDE :][:STRIDE] + old[48:][:STRIDE] + old[48 + 2 * STRIDE :]
    ),
    "another round's": written_as("data/2/a"),
    "another site's": written_as("data/1/b"),
    "another run's": written_as("data/1/a", "other run"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_or_swapped_object_is_damaged_and_named(tmp_path, caplog, change):
    (store := opened(folder := tmp_path / "run")).put("data/1/a", DATA)
    path = file_of(folder, "data/1/a")
    path.write_bytes(CHANGES[change](path.read_bytes(), folder))
    for read in (
        lambda key: store.get(key, 2**22),
        lambda key: store.ranges(key, [(0, len(DATA))]),
    ):
        with pytest.raises(Damaged, match="data/1/a"):
            read("data/1/a")
    assert "data/1/a" in caplog.text


def test_an_older_version_is_refused_by_whoever_has_read_a_newer(tmp_path):
    writer, reader = opened(tmp_path), opened(tmp_path)
    writer.put("sites/a", b"first")
    old = (path := file_of(tmp_path, "sites/a")).read_bytes()
    writer.put("sites/a", b"second")
    assert reader.get("sites/a", 9) == reader.get("sites/a", 9) == b"second"
    path.write_bytes(old)
    with pytest.raises(Damaged, match="sites/a was replayed"):
        reader.get("sites/a", 9)
    opened(tmp_path).put("sites/a", b"another's")
    assert reader.get("sites/a", 9) == b"another's"


def test_a_read_that_another_overtakes_is_no_replay(tmp_path, monkeypatch):
    (store := opened(tmp_path)).put("sites/a", b"first")

    def overtaken(*arguments):
        monkeypatch.undo()
        found = ObjectBucket.get(*arguments)
        store.put("sites/a", b"second")
        assert store.get("sites/a", 9) == b"second"
        return found

    monkeypatch.setattr(ObjectBucket, "get", overtaken)
    assert store.get("sites/a", 9) == b"first"


def test_names_that_no_site_has_made_are_not_listed(tmp_path, caplog):
    for run in "ab":
        opened(tmp_path / run).put(f"snapshots/{run}.floor", b"{}")
    own = file_of(tmp_path / "a", "snapshots/a.floor")
    shutil.copy(file_of(tmp_path / "b", "snapshots/b.floor"), own.parent)
    for name in (own.name.replace("a.floor", "c.floor"), "d.floor", "é.é"):
        shutil.copy(own, own.with_name(name))
    store = opened(tmp_path / "a")
    assert list(store.keys("snapshots")) == list(store.keys("snapshots")) == ["snapshots/a.floor"]
    assert [caplog.text.count(f"snapshots/{each}.floor") for each in "abcd"] == [0, 1, 1, 1]


MISFITS = [
    (KEY, OTHER, "the key is wrong"),
    (KEY, None, "no key was given"),
    (None, KEY, "has none"),
]


@pytest.mark.parametrize(("first", "second", "said"), [*MISFITS, (KEY, KEY, ""), (None, None, "")])
def test_of_two_founders_the_first_to_write_decides(tmp_path, monkeypatch, first, second, said):
    winner, loser = opened(tmp_path, first), opened(tmp_path, second)
    assert (
        loser.read("run.json", int) is None and not loser.keys("start") and not files_in(tmp_path)
    )
    before = {}

    def a_moment_late(*arguments):
        monkeypatch.undo()
        winner.claim("run.json", 1)
        before.update(files_in(tmp_path))
        return ObjectBucket.create(*arguments)

    monkeypatch.setattr(ObjectBucket, "create", a_moment_late)
    if said:
        with pytest.raises(MismatchError, match=said):
            loser.claim("run.json", 2)
    else:
        assert loser.claim("run.json", 2) == 1
    assert files_in(tmp_path) == before


@pytest.mark.parametrize(("first", "second", "said"), MISFITS)
def test_a_reader_that_came_before_the_founder_is_told(tmp_path, first, second, said):
    early = opened(tmp_path, second)
    opened(tmp_path, first).write("run.json", 1)
    with pytest.raises(MismatchError, match=said):
        early.read("run.json", int)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (None, "has none"),
        ('{"version":1}', "has none"),
        ('{"version":2}', "upgrade"),
        ("", "damaged"),
    ],
)
def test_no_change_to_the_key_file_turns_encryption_off(tmp_path, text, said):
    opened(tmp_path).write("run.json", 1)
    (path := tmp_path / "key.json").unlink()
    if text is not None:
        path.write_text(text)
    with pytest.raises(SyncError, match=said):
        opened(tmp_path)
