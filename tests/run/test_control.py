"""Orders act on all sites at one round, survive restarts, and are listed."""

import itertools
import json
import time
from datetime import datetime, timedelta, timezone

import pytest
import torch

import hsgd
from hsgd import Level, RunEnded, SyncError
from hsgd.cli.main import main
from tests.helpers import parameter, push, wrap
from tests.sites.bowls import Site, beside, in_step, until


def until_it_ends(site):
    with pytest.raises(RunEnded):
        site.push(10**6, seconds=0.002)
    return site.steps, site.value


@pytest.mark.sampled(2)
@pytest.mark.parametrize("overlap", [0, 3])
def test_sites_pause_resume_and_stop_at_one_round(tmp_path, overlap):
    levels = [Level(5, overlap_steps=overlap)]
    sites, run = [Site(tmp_path, name, levels, quorum=2) for name in "abc"], hsgd.Run(tmp_path)
    training = [beside(until_it_ends, site) for site in sites]
    until(lambda: run.status().round >= 2)
    run.pause()
    until(lambda: run.status().state == "paused")
    paused = run.status()
    time.sleep(0.3)
    assert [site.steps for site in sites] == [paused.steps + overlap] * 3
    assert run.status().round == paused.round and not run.status().stalled
    run.resume()
    until(lambda: run.status().steps >= paused.steps + 15)
    run.stop()
    ends, status = [each.result(60) for each in training], run.status()
    assert status.state == "stopped" and ends == [(status.steps, status.steps)] * 3
    assert run.model()["weight"].item() == status.steps
    assert [site.steps for site in status.sites.values()] == [status.steps] * 3
    history, now = run.history(), datetime.now(timezone.utc)
    acted = [("pause", paused.round), ("resume", paused.round + 1), ("stop", status.round)]
    assert [(order.verb, order.round) for order in history] == acted
    assert now - timedelta(minutes=5) < history[0].time < history[1].time < history[2].time < now


def test_a_stop_binds_new_jobs_until_the_run_is_reopened(tmp_path):
    a, run = Site(tmp_path, "a"), hsgd.Run(tmp_path)
    a.push(7)
    run.stop()
    assert run.status().pending == ["stop"] and until_it_ends(a) == (10, 10)
    b = Site(tmp_path, "b")
    assert until_it_ends(b) == (10, 10) and b.finish() == 10
    assert list(hsgd.SharedBatches(b.optimizer, range(9), 1)) == []
    b.optimizer.close()
    run.reopen()
    assert a.push(5) == 15 and run.status().state == "training"


def test_an_order_that_no_site_has_lived_to_take_binds_the_next(tmp_path):
    a, run = Site(tmp_path, "a", grace=0.4), hsgd.Run(tmp_path)
    a.push(5)
    run.pause()
    a.die()
    until(lambda: run.status().state == "paused")
    b = Site(tmp_path, "b", grace=0.4)
    training = beside(b.push, 5)
    time.sleep(0.3)
    assert (b.value, run.status().state) == (5, "paused")
    run.resume()
    assert training.result(60) == 10


def test_a_paused_run_can_be_stopped_and_outlasts_the_timeout(tmp_path):
    a, run = Site(tmp_path, "a", grace=0.4, timeout=timedelta(seconds=0.5)), hsgd.Run(tmp_path)
    run.pause()
    training = beside(until_it_ends, a)
    until(lambda: run.status().state == "paused")
    time.sleep(1)
    assert run.status().state == "paused"
    run.stop()
    assert training.result(60) == (5, 5)


def test_a_signal_ends_a_sites_wait_but_not_the_pause(tmp_path):
    a, run = Site(tmp_path, "a", grace=0.4), hsgd.Run(tmp_path)
    run.pause()
    with hsgd.StopSignal(a.optimizer) as stop:
        beside(lambda: until(lambda: run.status().state == "paused") and stop.request())
        a.push(12)
        assert stop.agreed()
    assert (run.status().steps, run.model()["weight"].item()) == (5, 5)


@pytest.mark.parametrize("evicted", [0, 1])
def test_an_evicted_site_is_left_out_and_refused_until_it_is_admitted(tmp_path, evicted):
    sites, run = [Site(tmp_path, name) for name in "ab"], hsgd.Run(tmp_path)
    in_step(sites, 5)
    with pytest.raises(ValueError, match=r"no site 'c', but \['a', 'b'\]"):
        run.evict("c")
    run.evict(name := "ab"[evicted])
    leaving, other = beside(sites[evicted].push, 5, 3), sites[1 - evicted]
    assert other.push(10) == 15 and "evicted" in str(leaving.exception(60))
    with pytest.raises(SyncError, match="admit"):
        Site(tmp_path, name)
    assert run.status().sites[name].state == "evicted"
    run.admit(name)
    assert in_step([other, Site(tmp_path, name)], 5, 1, 3) == [25, 25]


def test_a_site_that_waits_for_a_quorum_obeys(tmp_path):
    a, run = Site(tmp_path, "a", quorum=2, grace=0.2), hsgd.Run(tmp_path)
    training = beside(a.push, 10)
    assert run.status().stalled == "a round needs 2 sites, and the run has 1"
    run.set_quorum(1)
    assert training.result(60) == 10 and a.steps == run.status().steps == 10
    run.set_quorum(2)
    training = beside(until_it_ends, a)
    run.stop()
    assert training.result(60) == (10, 10)


def test_an_order_leaves_a_finished_run_finished(tmp_path):
    a, run = Site(tmp_path, "a"), hsgd.Run(tmp_path)
    a.finish(7)
    a.optimizer.close()
    run.evict("a")
    assert run.status().state == "finished" and until_it_ends(Site(tmp_path, "b")) == (7, 7)


def test_a_damaged_order_is_passed_over(tmp_path, caplog):
    a, run = Site(tmp_path, "a"), hsgd.Run(tmp_path)
    (tmp_path / "orders").mkdir()
    (tmp_path / "orders" / "000000000.json").write_text('{"verb": "format"}')
    assert a.push(5) == 5 and "not obeyed" in caplog.text
    run.stop()
    assert until_it_ends(a) == (10, 10) and [order.verb for order in run.history()] == ["stop"]


def steered_on_ranks(group, store):
    sites = hsgd.Sites(store, "a", quorum=1, grace=timedelta(seconds=1))
    x = parameter(0.0)
    optimizer = wrap(group, [x], [Level(2), Level(4, overlap_steps=1)], sites=sites)
    seen = []
    with pytest.raises(RunEnded):
        while True:
            push(optimizer, x, 1.0 + 2 * group.rank())
            seen.append(optimizer.steps)
    optimizer.finish()
    optimizer.close()
    return seen, optimizer.steps, x.item()


def test_all_of_a_sites_ranks_obey(ranks, tmp_path):
    def steer():
        until((tmp_path / "run.json").exists)
        run = hsgd.Run(tmp_path)
        until(lambda: run.status().round > 1)
        kept = run.keep()
        until(lambda: run.status().round > kept + 2)
        run.pause()
        until(lambda: run.status().state == "paused")
        run.rewind(kept)
        run.resume()
        until(lambda: run.status().steps > 4 * kept)
        run.stop()
        return 4 * kept

    steering = beside(steer)
    (seen, steps, value), other = ranks(2, steered_on_ranks, tmp_path)
    assert other == (seen, steps, value) and value == 2 * steps
    assert [b for a, b in itertools.pairwise(seen[:-1]) if b < a] == [steering.result(60)]


def test_status_shows_progress_and_exits_with_3_once_the_run_has_stalled(tmp_path, capsys):
    a = Site(tmp_path, "a", size=100, grace=0.4)
    a.mark(hsgd.SharedBatches(a.optimizer, range(100), 2), stop=20, seconds=0.01)
    hsgd.Run(tmp_path).log(4, loss=0.25)
    assert main(["status", str(tmp_path)]) == 0
    said = capsys.readouterr().out
    assert "It is training; 40.0% done; about 0:00:0" in said and "left; loss 0.25." in said
    assert main(["status", str(tmp_path), "--json"]) == 0
    shown = json.loads(capsys.readouterr().out)
    assert [shown[key] for key in ("round", "steps", "samples", "progress")] == [4, 20, 40, 0.4]
    assert shown["seconds_left"] >= 0.3 and shown["sites"]["a"]["steps"] == 20
    a.die()
    assert main(["status", str(tmp_path), "--follow"]) == 3
    assert "It has stalled: no site is alive" in capsys.readouterr().out


def test_a_site_that_lives_but_takes_no_step_has_stalled_the_run(tmp_path):
    a = Site(tmp_path, "a", grace=0.2, timeout=timedelta(seconds=0.5))
    a.push(5)
    assert "no step" in until(lambda: hsgd.Run(tmp_path).status().stalled)


def test_the_commands_steer_and_follow(tmp_path, capsys):
    a, store = Site(tmp_path, "a", grace=0.4), str(tmp_path)
    a.push(10)
    assert main(["run", store, "keep"]) == 0 and capsys.readouterr().out == "2\n"
    a.push(5)
    assert main(["run", store, "rewind", "2"]) == 0 and main(["run", store, "stop"]) == 0
    training = beside(until_it_ends, a)
    assert main(["status", store, "--follow", "--json", "--every=0.05"]) == 0
    last = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert (last["state"], last["steps"]) == ("stopped", 15) == ("stopped", training.result(60)[0])
    assert main(["run", store, "history"]) == 0
    said = [line.partition(" UTC  ")[2] for line in capsys.readouterr().out.splitlines()]
    assert said == ["rewind 2, in round 4", "stop, in round 5"]
    for wrong in ["rewind"], ["rewind", "x"], ["pause", "now"], ["evict", "z"], ["quorum", "0"]:
        assert main(["run", store, *wrong]) == 2
    assert main(["run", store, "rewind", "77"]) == 1 and "not kept" in capsys.readouterr().err
    assert torch.equal(hsgd.load_mean(store)["weight"], a.x)
