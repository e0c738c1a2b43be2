"""What sites log reaches the store, at a bounded cost, and is read back as one curve."""

import functools
import json
import math
import threading
from datetime import timedelta

import pytest
import torch

import hsgd
from hsgd import Level
from hsgd.comm.store.bucket import ObjectBucket, Refused
from hsgd.run import metrics
from hsgd.sites.reading import open_run
from hsgd.telemetry import uploader
from hsgd.telemetry.curve import curve_of
from hsgd.telemetry.rounds import thinned
from tests.sites.bowls import Site, beside, until
from tests.sites.site_jobs import at_once
from tests.telemetry.logging_sites import LoggingSite, entries, row


def column(found, *path):
    return [functools.reduce(dict.get, path, entry) for entry in found]


def on_metrics_puts(monkeypatch, action):
    put = ObjectBucket.put

    def watched(bucket, key, data):
        if key.startswith("metrics/"):
            action()
        put(bucket, key, data)

    monkeypatch.setattr(ObjectBucket, "put", watched)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("overlap", [0, 2])
def test_each_round_has_its_own_steps_means_by_weight(tmp_path, overlap):
    level = [Level(4, overlap_steps=overlap)]
    a = LoggingSite(tmp_path, "a", level=level, quorum=2, weight=1)
    b = LoggingSite(tmp_path, "b", level=level, quorum=2, weight=3)
    at_once(lambda: a.end(10, float, only_a=7), lambda: b.end(10, lambda step: 100.0 + step))
    a.monitor.log(after_the_end=1)
    a.optimizer.close()
    found = json.loads(json.dumps(entries(tmp_path), allow_nan=False))
    assert column(found, "round") == [1, 2, 3] and column(found, "steps") == [4, 8, 10]
    assert column(found, "sites", "a", "loss") == pytest.approx([2.5, 6.5, 9.5])
    assert column(found, "mean", "loss") == pytest.approx([77.5, 81.5, 84.5])
    assert column(found, "mean", "only_a") == [7, 7, 7] and found[2]["mean"]["after_the_end"]
    assert column(found, "work", "b", "steps") == [4, 4, 2]
    newest = metrics.latest(*open_run(tmp_path))["mean"]["loss"]
    assert newest == {"round": 3, "value": pytest.approx(84.5)}


def test_shared_batches_weigh_by_samples(tmp_path):
    sites = [LoggingSite(tmp_path, name, level=2, quorum=2, size=64) for name in "ab"]

    def train(site, batch_size, loss):
        for _ in hsgd.SharedBatches(site.optimizer, range(64), batch_size):
            site.train(1, lambda _: loss)
        site.end()

    at_once(lambda: train(sites[0], 1, 0.0), lambda: train(sites[1], 3, 1.0))
    found = entries(tmp_path)
    assert (found[0]["mean"]["loss"], found[0]["samples"], found[-1]["samples"]) == (0.75, 8, 64)
    assert sum(work["samples"] for entry in found for work in entry["work"].values()) == 64


def logs_its_rank(group, store):
    site = LoggingSite(store, "a", level=3, process_group=group, weight=1 + 2 * group.rank())
    site.end(6 - group.rank(), lambda step: 100.0 * group.rank() + step)
    site.optimizer.close()


@pytest.mark.slow
def test_a_sites_figure_is_the_mean_over_its_workers(ranks, tmp_path):
    ranks(2, logs_its_rank, tmp_path)
    second = (4 + 5 + 6 + 3 * (104 + 105)) / (3 + 3 * 2)
    assert column(entries(tmp_path), "mean", "loss")[:2] == pytest.approx([77, second])


def test_a_site_with_no_monitor_publishes_its_work_and_it_stays(tmp_path):
    site = Site(tmp_path, "a", level=2)
    site.push(2)
    until(lambda: entries(tmp_path))
    site.die()
    (entry,) = entries(tmp_path)
    assert (entry["mean"], entry["steps"], entry["work"]["a"]["steps"]) == ({}, 2, 2)
    assert {"compute", "across", "round"} <= entry["work"]["a"]["seconds"].keys()


def test_odd_figures_and_too_many_names_do_no_harm(tmp_path, caplog):
    site = LoggingSite(tmp_path, "a", level=2)
    odd = {"<b>\n\ud800": 1.7e308, "never": math.nan, "x" * 101: 1, "": torch.tensor(2)}
    many = {f"name {at}": at for at in range(100)}
    site.end(2, lambda step: math.inf if step == 1 else 5.0, **odd, **many)
    mean = entries(tmp_path)[0]["mean"]
    assert [mean[n] for n in ("loss", "<b>\n\\ud800", "never", "")] == [5, 1.7e308, None, 2]
    assert len(mean) == 32 and "x" * 101 not in mean
    assert sum("does not go to the store" in each for each in caplog.messages) == 1


def test_restarts_keep_one_document_with_all_rounds(tmp_path):
    for job in range(3):
        site = LoggingSite(tmp_path, "a", level=2)
        site.train(4, lambda _, job=job: job)
        site.monitor.log(last=job)
        site.optimizer.close()
    assert column(entries(tmp_path), "mean", "loss") == [0, 0, 1, 1, 2, 2]
    assert column(entries(tmp_path), "mean", "last") == [None, 0, None, 1, None, 2]
    assert [path.name for path in tmp_path.glob("metrics/**/*.json")] == ["2.json"]


def test_quick_rounds_share_a_put_and_never_wait_for_one(tmp_path, monkeypatch):
    puts, released = [], threading.Event()
    on_metrics_puts(monkeypatch, lambda: puts.append(released.wait(30)))
    monkeypatch.setattr(uploader, "_SECONDS_APART", 1000)
    site = LoggingSite(tmp_path, "a", level=1)
    site.train(10, float)
    assert not puts
    released.set()
    site.train(10, float)
    site.end()
    assert puts == [True, True]
    assert column(entries(tmp_path), "mean", "loss")[:20] == list(range(1, 21))


def test_a_store_that_refuses_metrics_costs_one_warning(tmp_path, monkeypatch, caplog):
    def refuse():
        raise Refused("no permission")

    on_metrics_puts(monkeypatch, refuse)
    LoggingSite(tmp_path, "a", level=1, timeout=timedelta(seconds=2)).end(3)
    assert sum("could not publish" in each for each in caplog.messages) == 1


def test_old_rounds_are_merged_and_keep_their_means():
    def grown(rounds, share, loss):
        rows = []
        for start in range(1, rounds, 1000):
            new = range(start, min(start + 1000, rounds + 1))
            rows = thinned(rows + [row(at, loss(at), share(at)) for at in new])
        return rows

    def share(at):
        return (0.1, 0.6)[at % 2]

    a = grown(8000, share, float)
    b = grown(3000, lambda at: 1 - share(at), lambda _: 0.0)
    assert len(a) - len(grown(2000, share, float)) <= 2 * 64 and len(a) < 520
    points = curve_of({"a": a, "b": b})
    assert [p.round for p in points[:60] + points[-60:]] == [*range(1, 61), *range(7941, 8001)]
    assert sum(p.sites["a"].steps for p in points) == 80_000
    for point in (p for p in points if p.round <= 3000):
        rounds = range(point.first_round, point.round + 1)
        assert point.mean["loss"] == pytest.approx(
            sum(share(at) * at for at in rounds) / len(rounds)
        )


def test_refused_and_abandoned_rounds_stay_apart_when_old():
    def steps(at):
        return 10 * (at if at <= 1001 else at - 5)

    sound = [row(at, 50.0 if 996 < at <= 1001 else 1.0, 0.5, steps(at)) for at in range(1, 3000)]
    sick = [row(500, 1e6, 0.0, left_out="far out of line"), row(501, 1.0, 0.5)]
    points = curve_of({"a": thinned(sound), "b": thinned(sick)})
    assert [p.round for p in points if p.is_abandoned] == [1001]
    assert {p.mean["loss"] for p in points if not p.is_abandoned} == {1.0}
    (both,) = (p.sites["b"] for p in points if "b" in p.sites)
    assert both.left_out and both.values["loss"][0] == pytest.approx(500_000.5)


def test_evaluators_log_side_by_side(tmp_path):
    LoggingSite(tmp_path, "a", level=2).end(6)

    def evaluate(name):
        for at in range(3):
            metrics.log(*open_run(tmp_path), at, **{name: torch.tensor(at / 2)})

    at_once(*(functools.partial(evaluate, name) for name in ("loss", "run", "store")))
    metrics.log(*open_run(tmp_path), 2, loss=math.nan)
    found = entries(tmp_path)[:3]
    assert column(found, "steps") == [0, 2, 4] and found[1]["mean"] == {"loss": 1.5}
    assert column(found, "evaluated", "store") == column(found, "evaluated", "run") == [0, 0.5, 1]
    assert column(found, "evaluated", "loss") == [0, 0.5, None]
    assert metrics.latest(*open_run(tmp_path))["evaluated"]["run"] == {"round": 2, "value": 1}
    assert len([*tmp_path.glob("metrics/*/evaluations/*")]) == 1
    for round_, values, error, text in (
        (50, {"x": 1}, ValueError, "has not reached round 50"),
        (-1, {"x": 1}, ValueError, "round"),
        (1, {"x": "high"}, TypeError, "one number"),
        (1, {"x" * 101: 1}, ValueError, "100 characters"),
        (1, dict.fromkeys(map(str, range(30)), 1), ValueError, "32 names"),
    ):
        with pytest.raises(error, match=text):
            metrics.log(*open_run(tmp_path), round_, **values)


def test_a_damaged_document_is_left_out_and_a_later_version_refused(tmp_path, caplog):
    sites = [LoggingSite(tmp_path, name, level=2, quorum=2) for name in "ab"]
    at_once(*(functools.partial(site.end, 2) for site in sites))
    (path,) = tmp_path.glob("metrics/*/sites/b/*")
    path.write_text(path.read_text().replace('"first_round":1', '"first_round":9'))
    assert list(entries(tmp_path)[0]["sites"]) == ["a"] and "b/0.json is damaged" in caplog.text
    path.write_text('{"version": 2}')
    with pytest.raises(hsgd.SyncError, match="upgrade hsgd"):
        entries(tmp_path)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("overlap", [0, 1])
def test_a_sick_sites_loss_enters_no_mean(tmp_path, overlap):
    level = [Level(3, overlap_steps=overlap)]
    a, b = (LoggingSite(tmp_path, name, level=level, quorum=2) for name in "ab")

    def sick_for_a_turn():
        b.train(9, lambda _: 3.0)
        for _ in range(3 + overlap):  # With overlap, it learns of the refusal a step later.
            b.push(1, amount=1000.0)
            b.monitor.log(loss=1e6)
        b.end(24 - b.steps, lambda _: 3.0)

    at_once(lambda: a.end(24, lambda _: 1.0), sick_for_a_turn)
    found = entries(tmp_path)
    assert (found[3]["mean"]["loss"], found[3]["sites"]["b"]["loss"]) == (1, 1e6)
    assert "far out of line" in found[3]["work"]["b"]["left_out"]
    assert column(found[:3] + found[4:8], "mean", "loss") == [2] * 7


def test_a_rewind_abandons_rounds_and_a_second_can_bring_them_back(tmp_path):
    def kept():
        site.optimizer.close()
        return [(e["steps"], e["mean"]["loss"]) for e in entries(tmp_path) if not e["abandoned"]]

    site, run = LoggingSite(tmp_path, "a", level=2), hsgd.Run(tmp_path)
    site.train(2, lambda _: 1.0)
    first = run.keep()
    site.train(4, lambda _: 2.0)
    second = run.keep()
    run.rewind(first)
    site.train(2, lambda _: 1e6)  # The site learns of the rewind at this turn's end.
    site.train(2, lambda _: 3.0)
    assert kept() == [(2, 1), (4, 3)]
    run.rewind(second)
    assert kept() == [(2, 1), (4, 2), (6, 2)]
    assert metrics.latest(*open_run(tmp_path))["mean"]["loss"] == {"round": 3, "value": 2}


def test_the_last_round_before_a_pause_is_published_during_it(tmp_path, monkeypatch):
    monkeypatch.setattr(uploader, "_SECONDS_APART", 0)
    site, run = LoggingSite(tmp_path, "a", level=2), hsgd.Run(tmp_path)
    site.train(3, float)
    run.pause()
    training = beside(site.end, 3)
    until(lambda: column(entries(tmp_path), "steps") == [2, 4])
    run.resume()
    training.result(60)
    assert column(entries(tmp_path), "mean", "loss")[:3] == [1.5, 3.5, 5.5]
