"""Participation across sites: who is drawn, who is waited for, and what counts as trained."""

import functools
import logging
import time
from datetime import timedelta

import numpy as np
import pytest
import torch

import hsgd
from hsgd import Level, SharedBatches, SyncError
from tests.sites.bowls import Site, beside, in_step, records, until
from tests.sites.quadratics import Quadratic, descend, error_of
from tests.sites.site_jobs import Job, at_once

pytestmark = pytest.mark.usefixtures("equal_turns")


#: Of sites a and b, it draws b, then a four times, and then b.
SEED = 109


@pytest.fixture(autouse=True)
def all_records_stay(monkeypatch):
    monkeypatch.setattr("hsgd.sites.exchange.write_share", lambda *_: None)


def drawn(names, count, step, seed=0):
    """As docs/options.md says of one job."""
    chosen = np.random.default_rng([seed, 0, 0, step]).choice(len(names), count, replace=False)
    return sorted(names[at] for at in chosen)


def contributors(store):
    return [[part["site"] for part in record["parts"]] for record in records(store)]


def sites_in(store, names, share, **options):
    return {name: Site(store, name, [Level(1, participation=share)], **options) for name in names}


def test_only_the_drawn_sites_upload_and_all_take_their_mean(tmp_path, caplog):
    level, amounts = [Level(2, participation=0.5)], dict(zip("abcd", (1, 2, 4, 8), strict=True))
    # The founder's seed binds all.
    sites = [Site(tmp_path, e, level, quorum=4, seed=7 + at) for at, e in enumerate("abcd")]
    with caplog.at_level(logging.WARNING):
        got = in_step(sites, 12, *amounts.values())
    wanted = [drawn("abcd", 2, step, seed=7) for step in range(2, 13, 2)]
    assert contributors(tmp_path) == wanted
    assert got == [sum(amounts[name] for names in wanted for name in names)] * 4
    for folder, names in zip(sorted(tmp_path.glob("data/*")), wanted, strict=True):
        assert sorted({file.name[0] for file in folder.iterdir()}) == names
    assert [site.steps for site in sites] == [12] * 4 and not caplog.text
    assert not any(record["absent"] or record["refused"] for record in records(tmp_path))
    assert {site.missed for site in hsgd.Run(tmp_path).status().sites.values()} == {0}


def test_a_round_does_not_wait_for_a_site_that_is_not_drawn(tmp_path, caplog):
    sites = sites_in(tmp_path, "abc", 0.3, quorum=1)
    for step in range(1, 7):
        (name,) = drawn("abc", 1, step)
        began = time.monotonic()
        value = sites[name].push(1, step)
        assert time.monotonic() - began < 15 and len(records(tmp_path)) == step
        # The others come when the round is over, and take its result in place of their own step.
        assert [site.push(1, 100) for e, site in sites.items() if e != name] == [value] * 2
    assert value == 21 and not caplog.text
    assert all(list(record["candidates"]) == [*"abc"] for record in records(tmp_path))


def test_a_site_that_is_not_drawn_is_not_late_for_its_first_overlapped_round(tmp_path):
    level = [Level(2, participation=0.5, overlap_steps=1)]
    sites = {name: Site(tmp_path, name, level) for name in "ab"}
    first = sites.pop(*drawn("ab", 1, 2))
    (other,) = sites.values()
    assert (first.push(3), other.push(3, 100)) == (3, 102)


@pytest.mark.slow
def test_sites_that_are_not_drawn_count_for_the_quorum_while_they_live(tmp_path):
    sites = sites_in(tmp_path, "ab", 0.5, quorum=2, grace=1, timeout=timedelta(seconds=2))
    (first,), (second,) = drawn("ab", 1, 1), drawn("ab", 1, 2)
    assert sites[first].push(1) == 1
    assert [site.push(1) for name, site in sites.items() if name != first] == [1]
    sites["a" if second == "b" else "b"].optimizer.close()
    with pytest.raises(SyncError, match="has no quorum"):
        sites[second].push(1)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("ending", ["leaves", "dies"])
@pytest.mark.parametrize("share", [0.6, 0.3])
def test_a_drawn_site_that_has_gone_does_not_stall_the_run(tmp_path, share, ending):
    sites = sites_in(tmp_path, "abc", share, quorum=2, grace=1)
    in_step([*sites.values()], 1)
    gone = sites.pop(name := drawn("abc", 1 + (share > 0.5), 2)[0])
    gone.die() if ending == "dies" else gone.optimizer.close()
    # If it was the only one drawn, the others keep their step, so none is lost either way.
    assert in_step([*sites.values()], 5) == [6, 6] and {e.steps for e in sites.values()} == {6}
    assert list(records(tmp_path)[-1]["candidates"]) == [*sites]
    assert [name in each for each in contributors(tmp_path)[1:]] == [False] * 5


@pytest.mark.slow
def test_a_drawn_site_that_has_fallen_behind_is_waited_for(tmp_path):
    quick, slow = sites_in(tmp_path, "ab", 0.5, grace=1, seed=SEED).values()
    wanted = [drawn("ab", 1, step, SEED) for step in range(1, 7)]
    assert wanted == [["b"], *[["a"]] * 4, ["b"]]
    assert at_once(lambda: quick.push(6), lambda: slow.push(6, seconds=0.5)) == [6, 6]
    assert contributors(tmp_path) == wanted


@pytest.mark.slow
def test_a_site_that_was_given_up_on_catches_up_and_is_drawn_again(tmp_path):
    steady, stuck = sites = [*sites_in(tmp_path, "ab", 0.5, grace=0.5, seed=SEED).values()]
    in_step(sites, 1)
    steady.push(20)
    assert list(records(tmp_path)[-1]["candidates"]) == ["a"]
    while stuck.steps < steady.steps:
        stuck.push(1, 0)
    assert in_step(sites, 8) == [steady.value] * 2 and ["b"] in contributors(tmp_path)[-7:]


def test_a_site_that_joins_is_drawn_from_then_on(tmp_path):
    sites = sites_in(tmp_path, "bc", 0.5)
    in_step([*sites.values()], 2)
    sites |= sites_in(tmp_path, "a", 0.5)
    assert in_step([*sites.values()], 6) == [8] * 3
    wanted = [drawn("bc", 1, step) for step in (1, 2, 3)]
    assert contributors(tmp_path) == wanted + [drawn("abc", 2, step) for step in range(4, 9)]


@pytest.mark.filterwarnings("ignore:.*non-finite")
def test_the_healthy_sites_stand_in_for_a_drawn_one_that_is_not_finite(tmp_path):
    sites = sites_in(tmp_path, "ab", 0.5, quorum=2, on_nonfinite="heal")
    sites[drawn("ab", 1, 1)[0]].x.data.fill_(torch.nan)
    ends = at_once(*(functools.partial(site.finish, 4) for site in sites.values()))
    assert ends[0] == ends[1] and 3 <= ends[0] <= 4.5


@pytest.mark.slow
def test_a_pause_and_unequal_ends_keep_all_sites_together(tmp_path):
    sites, run = [*sites_in(tmp_path, "abc", 0.3, quorum=3).values()], hsgd.Run(tmp_path)
    in_step(sites, 2)
    pausing = beside(run.pause)
    until(lambda: list(tmp_path.glob("orders/*.json")))
    ends = [beside(site.finish, 2 + 3 * at) for at, site in enumerate(sites)]
    pausing.result(60)
    until(lambda: run.status().state == "paused")
    run.resume()
    assert len({end.result(60) for end in ends}) == 1 and run.status().state == "finished"


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{"compress": "int8"}, {"overlap_steps": 2}, {}],
    ids=["int8", "overlapped", "exact"],
)
def test_with_drift_correction_the_optimum_is_that_of_all_sites_there(tmp_path, options):
    level = Level(4, participation=0.6, correct_drift=True, **options)
    *staying, going = sites = [Quadratic(tmp_path, name, level, grace=30) for name in "abcde"]
    descend(sites, 24)
    going.optimizer.close()
    descend(staying, 200)
    assert error_of(staying) < 1e-5


@pytest.mark.sampled(6)
@pytest.mark.parametrize("loading", [{"num_workers": 1}, {}], ids=["prefetched", "as needed"])
@pytest.mark.parametrize("overlap", [2, 0])
def test_each_sample_is_committed_once(tmp_path, overlap, loading):
    """Entry i of the model rises with each committed step on sample i, by its site's share."""
    level, size = [Level(3, participation=0.3, overlap_steps=overlap)], 151
    sites = [Site(tmp_path, name, level, quorum=3, size=size) for name in "abc"]
    samplers = [SharedBatches(site.optimizer, range(size), 4) for site in sites]
    pairs = zip(sites, samplers, strict=True)
    models = at_once(*(functools.partial(site.mark, own, **loading) for site, own in pairs))
    totals = records(tmp_path)[-1]["totals"]
    assert totals["samples"] == size and [*totals["trained"].values()] == [[[0, size]]]
    assert all(torch.equal(each, models[0]) for each in models) and (models[0] > 0).all()
    # The samples of steps that were dropped have been trained on again.
    assert sum(len(site.drawn) for site in sites) > size


def test_shared_batches_refuse_fragments_that_are_drawn_apart(tmp_path):
    job = Job(tmp_path, "a", [Level(2, participation=0.5, fragments=2)], quorum=1)
    with pytest.raises(ValueError, match=r"committed only in part.*fragments=1"):
        SharedBatches(job.optimizer, range(10), 2)
