"""Slices and the combiner give one job's result, and keep a site's traffic from growing."""

import functools
import json
import sys
import threading
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import hsgd
from hsgd import Level, MismatchError, SyncError, TopK
from hsgd.cli.main import main
from hsgd.comm.store import frames
from hsgd.comm.store.bucket import ObjectBucket
from hsgd.comm.store.documents import Contribution, Slice, Stream
from hsgd.comm.store.slicing import assign
from hsgd.rules.spectrum import flatten_
from hsgd.sites import uplink
from hsgd.sites.slices import Slices
from tests.commands import started
from tests.helpers import nesterov
from tests.sites.bowls import Site, beside, in_step, records, until
from tests.sites.site_jobs import at_once, close, join, network, one_job, train, values

#: Its largest tensor has several pieces, and ends inside a block.
WIDE = functools.partial(network, width=13_301)
RULES = {
    "plain": Level(2),
    "one bit": Level(4, compress="sign", outer_optimizer="flat", fragments=2, overlap_steps=1),
    "flat": Level(2, outer_optimizer="flat"),
    "median": Level(2, aggregate="median", adaptive_rate=True, compress="bf16"),
    "top-k": Level(2, compress=TopK(0.3)),
    "int4 and Nesterov": Level(2, compress="int4", outer_optimizer=nesterov()),
}


def tally_of(site):
    return site.optimizer.run.context.elastic.site.store.tally


@pytest.mark.sampled(14)
@pytest.mark.parametrize("combiner", [True, False])
@pytest.mark.parametrize("rule", RULES)
def test_the_result_is_one_jobs(tmp_path, monkeypatch, combining, rule, combiner):
    monkeypatch.setattr(frames, "MOST_FILE_BYTES", 2**18)
    monkeypatch.setattr(uplink, "TOO_QUICK_TO_TIME", 60)
    monkeypatch.setattr("hsgd.sites.pacing._SECONDS_OF_WAITING", 600)
    levels, models = [RULES[rule]], [WIDE(seed) for seed in range(3)]
    weights = [1, 2.31, 3.77]  # Whole numbers would make ties, which a codec may round either way.
    sites = [join(tmp_path, f"s{at}", levels, models[at], 3, weight=weights[at]) for at in range(3)]
    serving = combining(tmp_path)[1] if combiner else None

    def run(at):
        train(models[at], sites[at], at, 7)
        sites[at].finish()
        sites[at].close()
        return values(models[at])

    first, *others = at_once(*(functools.partial(run, at) for at in range(3)))
    close(first, values(one_job(levels, weights, 7, WIDE).mean_model()))
    assert all(torch.equal(first, each) for each in others)
    assert_close(hsgd.load_mean(tmp_path), dict(models[0].state_dict()), rtol=0, atol=0)
    holders = {holder for record in records(tmp_path) for holder, *_ in record["slices"]}
    assert holders == ({"hsgd-combiner"} if combiner else {"s0", "s1", "s2"})
    assert serving is None or serving.result(60) == 4


@pytest.mark.sampled(2)
@pytest.mark.parametrize(("combiner", "up", "down"), [(False, 1.3, 2.2), (True, 1.1, 1.1)])
def test_the_busiest_of_eight_sites_moves_few_parts(
    tmp_path, monkeypatch, combining, combiner, up, down
):
    monkeypatch.setattr("hsgd.sites.exchange.write_share", lambda *_: None)
    size, levels = 2**16, [Level(1)]
    sites = [Site(tmp_path, f"s{at}", levels, quorum=8, size=size) for at in range(8)]
    if combiner:
        combining(tmp_path)
    for act in lambda: in_step(sites, 1), lambda: at_once(*(site.finish for site in sites)):
        before = [tally_of(site).copy() for site in sites]
        act()
        moved = [tally_of(site) - own for site, own in zip(sites, before, strict=True)]
        assert max(each["received"] for each in moved) < down * 8 * size
        assert max(each["sent"] for each in moved) < up * 8 * size
    assert [site.value for site in sites] == [size] * 8


def test_a_record_does_not_grow_with_the_tensors(tmp_path):
    models = [nn.ParameterList(torch.zeros(8) for _ in range(600)) for _ in range(2)]
    sites = [join(tmp_path, name, [Level(1)], e) for name, e in zip("ab", models, strict=True)]
    at_once(*(site.step for site in sites))
    assert (tmp_path / "rounds/000000000/record.json").stat().st_size < 3000


def dying(monkeypatch, victim):
    """Have this site's job die when it is about to make its slice."""
    make, store = Slices.make, victim.optimizer.run.context.elastic.site.store

    def make_or_die(slices, number, fetcher, *given, **named):
        if fetcher.store is store:
            store.closed = True
            raise SyncError("it has died")
        return make(slices, number, fetcher, *given, **named)

    monkeypatch.setattr(Slices, "make", make_or_die)


def test_another_site_takes_a_dead_ones_slice_from_the_same_parts(tmp_path, monkeypatch):
    sites = [Site(tmp_path, name, 1, quorum=2, grace=2, size=2**13) for name in "abc"]
    dying(monkeypatch, sites[1])
    dead = beside(sites[1].push, 1, 4)
    assert in_step(sites[::2], 1, 1, 1) == [2 * 2**13] * 2
    assert isinstance(dead.exception(60), SyncError) and len(records(tmp_path)[0]["slices"]) == 3


def test_a_reader_and_a_new_site_finish_a_round_that_all_have_died_in(tmp_path, monkeypatch):
    sites = [Site(tmp_path, name, 1, quorum=3, grace=1, size=2**13) for name in "abc"]
    with monkeypatch.context() as patch:
        for site in sites:
            dying(patch, site)
        for dead in [beside(site.push, 1, 1 + at) for at, site in enumerate(sites)]:
            assert isinstance(dead.exception(60), SyncError)
    assert hsgd.load_mean(tmp_path)["weight"].unique().tolist() == [2]
    assert not list(tmp_path.glob("data/*/mean.*"))
    assert Site(tmp_path, "d", 1, grace=1, size=2**13).x.unique().tolist() == [2]


def test_sites_notice_when_the_combiner_comes_and_goes(tmp_path, combining):
    sites = [Site(tmp_path, name, 1, quorum=3, grace=1, size=2**13) for name in "abc"]

    def holders():
        count = sites[0].steps + 1
        assert in_step(sites, 1) == [count * 2**13] * 3
        return "".join(holder[0] for holder, *_ in records(tmp_path)[-1]["slices"])

    assert holders() == "abc"
    store, serving = combining(tmp_path)
    assert holders() == "h" and list(hsgd.Run(tmp_path).status().sites) == [*"abc"]
    # It falls silent, and cannot say that it has left.
    store.bucket, store.closed = None, True
    assert serving.exception(60) and [holders(), holders()] == ["h", "abc"]


def test_a_damaged_stretch_of_a_part_stays_out_of_the_mean(tmp_path, monkeypatch, caplog):
    put = ObjectBucket.put

    def spoiled(self, key, data):
        is_spoilt = "/b." in key and "change" in key and "data" in key
        put(self, key, data[:200] + bytes(8) + data[208:] if is_spoilt else data)

    monkeypatch.setattr(ObjectBucket, "put", spoiled)
    sites = [Site(tmp_path, name, 1, quorum=3, size=2**13) for name in "abc"]
    in_step(sites, 1, 1, 4, 1)
    assert all(site.x.unique().tolist() == [1, 2] for site in sites)
    assert "left out site b" in caplog.text and "checksum" in caplog.text


def test_slices_go_by_the_links_speeds():
    def shares(*speeds, before=()):
        stream = Stream("data/0/a", 2**20, 512, 2**20)
        common = {"token": "", "kind": "change", "weight": 1.0, "streams": [stream]}
        parts = [
            Contribution(site=f"s{at}", upload_speed=e, **common) for at, e in enumerate(speeds)
        ]
        last = SimpleNamespace(slices=[Slice(f"s{at}", e) for at, e in enumerate(before)])
        return {each.holder: each.weight for each in assign(parts, last)}

    assert shares(1e6, 0.9e6, 0.8e6) == shares(0, 0, 0) == {"s0": 8, "s1": 8, "s2": 8}
    assert shares(1e6, 0.5e6, 0.25e6, 1e4) == {"s0": 8, "s1": 4, "s2": 2}
    assert shares(1e6, 5e5, 1e6, before=(8, 8, 8)) == {"s0": 8, "s1": 8, "s2": 8}
    assert shares(1e6, 2e5, 1e6, before=(8, 8, 8)) == {"s0": 8, "s1": 2, "s2": 8}
    assert shares(0, 5e5, 0) == {"s0": 8, "s1": 2, "s2": 8}


def test_a_part_is_fetched_while_it_is_still_going_up(tmp_path, monkeypatch):
    """No site can send its last file until the other has fetched one, so only that can pass."""
    monkeypatch.setattr(uplink, "TOO_QUICK_TO_TIME", 0)
    monkeypatch.setattr(uplink, "_ROUND_TRIPS_IN_A_FILE", 0)
    sites = [Site(tmp_path, name, 1, quorum=2, size=2**16) for name in "ab"]
    in_step(sites, 2)
    put, ranges, puts = ObjectBucket.put, ObjectBucket.ranges, Counter()
    fetched = {name: threading.Event() for name in "ab"}

    def site_of(key):
        return (
            key.split("/")[-1][0] if key.startswith("data/000000002") and "change" in key else None
        )

    def held_back(self, key, data):
        if site := site_of(key):
            puts[site] += 1
            assert puts[site] < 16 or fetched[site].wait(30)
        put(self, key, data)

    def noted(self, key, spans):
        found = ranges(self, key, spans)
        if site := site_of(key):
            fetched[site].set()
        return found

    monkeypatch.setattr(ObjectBucket, "put", held_back)
    monkeypatch.setattr(ObjectBucket, "ranges", noted)
    assert in_step(sites, 1, 1, 3) == [4 * 2**16] * 2 and puts == {"a": 16, "b": 16}


def test_sites_share_a_snapshot(tmp_path):
    models, levels = [WIDE(seed) for seed in range(3)], [Level(1, outer_optimizer=nesterov())]
    sites = [join(tmp_path, f"s{at}", levels, model, 3) for at, model in enumerate(models)]
    at_once(*(functools.partial(train, models[at], sites[at], at, 2) for at in range(3)))
    snapshot = json.loads(
        until(lambda: list(tmp_path.glob("snapshots/000000002.json")))[0].read_text()
    )
    shares = Counter()
    for file in snapshot["files"]:
        shares[file["key"].split("/")[-1][:2]] += file["size"]
    assert len(shares) == 3 and max(shares.values()) < 0.4 * shares.total()
    late = join(tmp_path, "late", levels, model := WIDE(9), 3)
    assert torch.equal(values(model), values(models[0]))
    own, theirs = (e.run.context.elastic.shared.items() for e in (late, sites[0]))
    assert all(torch.equal(a.values, b.values) for a, b in zip(own, theirs, strict=True))


@pytest.mark.parametrize("count", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_a_compressed_end_leaves_all_sites_equal_near_the_exact_mean(tmp_path, count):
    levels, found = [Level(4, compress="sign", outer_optimizer="flat")], {}
    for end in "exact", "compact":
        models = [network(seed, 400) for seed in range(count)]
        options = {"quorum": count, "sites": {"compact": end == "compact"}}
        sites = [
            join(tmp_path / end, f"s{at}", levels, e, **options) for at, e in enumerate(models)
        ]
        at_once(*(functools.partial(train, models[at], sites[at], at, 4) for at in range(count)))
        anchor = values(models[0])
        at_once(*(functools.partial(train, models[at], sites[at], at, 3) for at in range(count)))
        at_once(*(site.finish for site in sites))
        assert all(torch.equal(values(models[0]), values(model)) for model in models)
        assert_close(hsgd.load_mean(tmp_path / end), dict(models[0].state_dict()), rtol=0, atol=0)
        size = records(tmp_path / end)[-1]["parts"][0]["streams"][0]["size"]
        found[end] = size, values(models[0])
    (whole, exact), (coded, near) = found.values()
    assert coded < whole / 5 and 0 < (near - exact).norm() < 0.15 * (exact - anchor).norm()
    with pytest.raises(MismatchError, match="compact=True"):
        join(tmp_path / end, "late", levels, network(0, 400), sites={"compact": False})


def test_a_site_that_joins_a_compact_run_gets_the_same_state_in_fewer_bytes(tmp_path):
    levels, given = [Level(1, outer_optimizer=nesterov())], {"sites": {"compact": True}}
    first = join(tmp_path, "a", levels, model := WIDE(), 1, **given)
    train(model, first, 0, 2)
    until(lambda: list(tmp_path.glob("snapshots/000000002.json")))
    late = join(tmp_path, "late", levels, WIDE(9), 1)
    own, theirs = (site.run.context.elastic for site in (late, first))
    assert own.site.store.tally["received"] < 1.6 * values(model).nbytes
    states = [[each.shared.chains[0].state_of(at) for at in range(4)] for each in (own, theirs)]
    assert states[0][0]["momentum_buffer"].any()
    assert_close(*states, rtol=0, atol=0)


def stack(seed=0):
    """Its six hidden matrices can be shared evenly among three sites."""
    torch.manual_seed(seed)
    hidden = (nn.Linear(64, 64, bias=False) for _ in range(6))
    return nn.Sequential(nn.Linear(1, 64, bias=False), *hidden, nn.Linear(64, 1, bias=False))


@pytest.mark.sampled(3)
@pytest.mark.parametrize(("count", "combiner"), [(4, False), (4, True), (3, False)])
def test_each_matrix_is_flattened_once_unless_that_would_overload_a_link(
    tmp_path, monkeypatch, combining, count, combiner
):
    calls, models = Counter(), [stack() for _ in range(count)]

    def counted(where, *given):
        calls[where] += 1
        flatten_(*given)

    for where in "sites.slices", "rules.transforms":
        monkeypatch.setattr(f"hsgd.{where}.flatten_", functools.partial(counted, where))
    monkeypatch.setattr("hsgd.sites.combiner._SECONDS_UNNOTICED", 60)
    outer = hsgd.FlatSpectrum(lr=1, momentum=0)
    levels = [Level(1, compress="int8", outer_optimizer=outer)]
    sites = [
        join(tmp_path, f"s{at}", levels, model, count, sites={"compact": True})
        for at, model in enumerate(models)
    ]
    if combiner:
        combining(tmp_path)
    before, changes = models[0][3].weight.detach().clone(), torch.randn(count, 64, 64)
    for site in sites:
        site.run.prepare("step()")
        site.run.begin()
    for model, change in zip(models, changes, strict=True):
        model[3].weight.data += change
    at_once(*(site.step for site in sites))
    is_once = combiner or count == 3
    assert calls == ({"sites.slices": 6} if is_once else {"rules.transforms": 6 * count})
    left, spectrum, right = torch.linalg.svd(changes.mean(0))
    expected = spectrum.mean() * left @ right
    assert (models[0][3].weight - before - expected).norm() < 0.1 * expected.norm()
    assert all(torch.equal(values(models[0]), values(model)) for model in models)
    assert_close(hsgd.load_mean(tmp_path), dict(models[0].state_dict()), rtol=0, atol=0)


def test_what_takes_a_users_code_is_refused(tmp_path, capsys):
    levels = [Level(1, aggregate=lambda changes, shares: changes[0])]
    with pytest.raises(ValueError, match="of your own"):
        join(tmp_path, "a", levels, network(), sites={"compact": True})
    join(tmp_path, "a", levels, network()).close()
    assert main(["combine", str(tmp_path)]) == 1 and "lacks" in capsys.readouterr().err


@pytest.mark.slow
def test_the_command_waits_for_the_run_and_ends_with_it(tmp_path):
    with started(sys.executable, "-m", "hsgd", "combine", tmp_path) as process:
        sites = [Site(tmp_path, name, 1, quorum=3, size=2**13) for name in "abc"]
        until(lambda: list(tmp_path.glob("sites/hsgd-combiner*")))
        assert at_once(*(functools.partial(site.finish, 2) for site in sites)) == [2 * 2**13] * 3
        assert "3 rounds were combined" in process.communicate(timeout=60)[0]
