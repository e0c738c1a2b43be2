"""Slow links and silent stores."""

import functools
import itertools
import random

import pytest
import torch
from obstore.store import S3Store

import hsgd
from hsgd import Level, SyncError
from hsgd.comm.store import bucket, flow
from hsgd.comm.store.bucket import Damaged, Unreachable
from hsgd.comm.store.store import Store
from hsgd.sites import reading
from hsgd.sites.settings import Address
from tests.comm.store.s3_stand_in import SILENT
from tests.sites.site_jobs import join

URL, MB = "s3://bucket/run", 2**20


@pytest.mark.slow
@pytest.mark.parametrize("given", ["a URL", "an object"])
def test_a_transfer_may_take_longer_than_the_timeout(server, monkeypatch, given):
    monkeypatch.setenv("AWS_ALLOW_HTTP", "true")
    keys = {name: value for name, value in server.options.items() if name != "allow_http"}
    own = S3Store("bucket", prefix="run", **keys)
    store = (Address(URL, server.options) if given == "a URL" else Address(own)).open(2)
    data, server.rate = random.randbytes(9 * MB), 2 * MB
    store.put("a", data)
    assert server.objects["run/a"] == store.get("a", len(data)) == data
    assert store.ranges("a", [(5, len(data))]) == [data[5:]]


@pytest.mark.slow
def test_load_mean_comes_over_a_link_that_is_slow_for_its_limits(server, monkeypatch):
    model, sites = torch.nn.Linear(700, 700), {"store_options": server.options}
    join(URL, "a", [Level(1)], model, quorum=1, sites=sites).close()
    server.rate = MB / 3
    monkeypatch.setattr(reading, "open_run", functools.partial(reading.open_run, timeout=2))
    found = hsgd.load_mean(hsgd.Sites(URL, "b", quorum=1, **sites))
    assert torch.equal(found["weight"], model.weight)


@pytest.mark.slow
@pytest.mark.parametrize("size", [10, MB, 20 * MB])
def test_a_silent_store_is_given_up(server, size):
    store = Address(URL, server.options).open(1)
    server.answer = lambda request: SILENT
    for request in (lambda: store.put("a", bytes(size)), lambda: store.get("a", size)):
        with pytest.raises(SyncError, match="out of reach for 1 s"):
            request()


@pytest.mark.slow
def test_an_upload_that_alone_gets_no_answer_is_tried_again(server, monkeypatch):
    monkeypatch.setattr(bucket, "_SLOWEST", MB)
    store, puts = Address(URL, server.options).open(2), itertools.count()
    store.put("first", b"")
    server.answer = lambda request: SILENT if request.kind == "PUT" and not next(puts) else None
    store.put("a", bytes(MB))
    assert len(server.objects["run/a"]) == MB


def test_the_bytes_in_flight_are_bounded(server, monkeypatch):
    monkeypatch.setattr(bucket, "Window", functools.partial(flow.Window, MB))
    store, data, server.rate = Address(URL, server.options).open(60), bytes(MB // 2), 100 * MB
    for request in (
        lambda key: store.put(key, data),
        lambda key: store.get(key, len(data)),
        lambda key: store.ranges(key, [(0, len(data))]),
    ):
        store.clock.together([functools.partial(request, str(at)) for at in range(8)])
    assert len(data) <= server.most_in_flight <= MB + 1000


def test_a_heartbeat_passes_a_full_window():
    window = flow.Window(MB)
    with window.holding(10 * MB), window.holding(500):
        assert window._in_flight == MB


def test_ranges_are_right_however_they_are_cut(server, monkeypatch):
    monkeypatch.setattr(flow, "WINDOW_BYTES", 20_000)
    store, chance = Address(URL, server.options).open(60), random.Random(0)
    store.put("a", data := chance.randbytes(100_000))
    for count in (0, 1, 2, 5, 30) * 3:
        starts = (chance.randrange(70_000) for _ in range(count))
        spans = [(at, at + chance.choice([0, 1, 3000, 30_000])) for at in starts]
        assert store.ranges("a", spans) == [data[start:stop] for start, stop in spans]
        assert all(sum(b - a for a, b in each) <= 20_000 for each in flow.batches_for(spans))
    assert store.ranges("a", [(99_990, 100_500)]) == [data[-10:]]
    with pytest.raises(Damaged, match="a is cut short"):
        store.ranges("a", [(99_000, 150_000)])


@pytest.fixture
def cut_off(server):
    """obstore goes on by itself too, but only twice, and in a download's first seconds."""
    never = {"retry_config": {"max_retries": 0}}
    store, server.cuts_off_after = Address(URL, server.options | never).open(1), MB // 2
    store.put("a", random.Random(0).randbytes(4 * MB + 7))
    return store, server.objects["run/a"]


def test_a_download_that_is_cut_off_every_time_comes_whole(cut_off):
    store, data = cut_off
    assert store.get("a", len(data)) == data
    spans = [(2 * MB + 9000, 5 * MB), (3, 2 * MB), (2 * MB + 4500, 2 * MB + 4600)]
    assert store.ranges("a", spans) == [data[start:stop] for start, stop in spans]


def test_a_download_does_not_join_two_versions_of_an_object(server, cut_off):
    (store, data), newer = cut_off, bytes(len(cut_off[1]))

    def replace_it(request):
        if "Range" in request.headers:
            server.objects["run/a"] = newer

    server.answer = replace_it
    assert store.get("a", len(data)) == newer


@pytest.mark.slow
def test_a_download_that_brings_nothing_is_given_up(server, cut_off):
    server.cuts_off_after = 0
    with pytest.raises(SyncError, match="out of reach for 1 s"):
        cut_off[0].get("a", 5 * MB)


class BreaksLate:
    """A clock, and a bucket whose first put fails after an hour."""

    time = 0.0

    def now(self):
        return self.time

    def sleep(self, seconds):
        self.time += seconds

    def put(self, key, data):
        if not self.time:
            self.time = 3600.0
            raise Unreachable("connection reset")


def test_a_long_transfer_that_breaks_is_tried_again():
    store = Store(link := BreaksLate(), 60, link)
    store.put("a", b"")
    assert store.tally["put"] == 2
