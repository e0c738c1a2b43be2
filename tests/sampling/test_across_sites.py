"""SharedBatches across sites. Entry i of the model rises with each step on sample i."""

import functools
import logging
from itertools import chain, islice

import pytest
import torch
import torch.distributed as dist

from hsgd import Level, MismatchError, SharedBatches
from tests.helpers import subgroup
from tests.sites.bowls import Site, records
from tests.sites.site_jobs import Job, at_once

SIZE = 203


def site_with(store, name, /, batch_size=4, level=5, grace=30, quorum=1, **sampling):
    site = Site(store, name, level, quorum, grace, size=SIZE)
    site.batches = SharedBatches(site.optimizer, range(SIZE), batch_size, **sampling)
    return site


def require_each_once(store, model, epochs=1):
    totals = records(store)[-1]["totals"]
    assert totals["samples"] == epochs * SIZE
    assert [*totals["trained"].values()] == [[[0, epochs * SIZE]]]
    assert (model > 0).all()


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("level", "how"),
    [
        (Level(5), {}),
        (Level(4, overlap_steps=2), {"accumulate": 2}),
        (Level(4, overlap_steps=1), {"num_workers": 1}),
    ],
)
def test_unlike_sites_train_on_each_sample_once_an_epoch(tmp_path, level, how):
    sampling = {"epochs": 2, "accumulate": how.get("accumulate", 1)}
    sites = [site_with(tmp_path, f"s{n}", n, [level], quorum=3, **sampling) for n in (2, 3, 7)]
    models = at_once(*(functools.partial(site.mark, site.batches, **how) for site in sites))
    assert sorted(chain(*(site.drawn for site in sites))) == sorted([*range(SIZE)] * 2)
    require_each_once(tmp_path, models[0], 2)
    assert all(torch.equal(each, models[0]) for each in models)
    assert {(site.steps, site.batches.progress) for site in sites} == {(sites[0].steps, 1)}


def test_sites_count_by_their_samples(tmp_path):
    small, large = (site_with(tmp_path, f"s{n}", n, 2, quorum=2) for n in (1, 3))
    at_once(*(functools.partial(site.mark, site.batches, stop=2) for site in (small, large)))
    assert small.x[0, small.drawn].tolist() == [0.25] * 2
    assert small.x[0, large.drawn].tolist() == [0.75] * 6
    assert small.batches.progress == large.batches.progress == 8 / SIZE


@pytest.mark.sampled(3)
@pytest.mark.parametrize("ending", ["dies", "leaves", "finishes"])
def test_what_a_site_has_taken_goes_to_the_others(tmp_path, ending):
    stays, goes = (site_with(tmp_path, name, grace=1) for name in "ab")

    def go():
        goes.mark(goes.batches, stop=13)
        {"dies": goes.die, "leaves": goes.optimizer.close, "finishes": goes.finish}[ending]()

    model, _ = at_once(lambda: stays.mark(stays.batches), go)
    require_each_once(tmp_path, model)
    kept = goes.drawn[: 52 if ending == "finishes" else 40]
    assert sorted(stays.drawn + kept) == [*range(SIZE)]


def test_a_frozen_site_that_wakes_repeats_nothing(tmp_path, caplog):
    ahead, frozen = (site_with(tmp_path, name, grace=0.5) for name in "ab")
    loader = iter(frozen.batches)
    first, *prefetched = (next(loader) for _ in range(4))
    frozen.push(1, 100)
    final = ahead.mark(ahead.batches).clone()
    with caplog.at_level(logging.WARNING):
        for _ in chain(prefetched, loader):
            frozen.push(1, 100)
    assert first and "drops the work" in caplog.text
    frozen.finish()
    assert torch.equal(frozen.x[0], final) and (final == 1).all()


@pytest.mark.parametrize("name", ["", "oslo"], ids=["shared", "its own"])
def test_a_site_with_no_disk_goes_on_where_the_run_stands(tmp_path, name):
    first = site_with(tmp_path, "oslo", name=name)
    first.mark(first.batches, stop=12)
    first.optimizer.close()
    second = site_with(tmp_path, "oslo", name=name)
    assert second.batches.progress == 40 / SIZE
    assert (second.mark(second.batches) == 1).all()


def test_data_under_other_names_is_each_sites_own(tmp_path):
    sites = [Site(tmp_path, name, quorum=2, size=SIZE) for name in "ab"]
    jobs = (
        functools.partial(site.mark, SharedBatches(site.optimizer, range(SIZE), size, name=name))
        for site, size, name in zip(sites, (8, 20), "ab", strict=True)
    )
    at_once(*jobs)
    assert [sorted(site.drawn) for site in sites] == [[*range(SIZE)]] * 2


def test_sites_that_order_the_data_differently_are_refused(tmp_path):
    first, second = site_with(tmp_path, "a"), site_with(tmp_path, "b", seed=1)
    next(iter(first.batches))
    with pytest.raises(MismatchError, match="the same data, epochs, shuffle and seed"):
        next(iter(second.batches))
    with pytest.raises(TypeError, match="progress"):
        len(first.batches)


def test_the_store_stays_small_at_ten_billion_samples(tmp_path):
    def run(name):
        site, drawn = Site(tmp_path, name, 2, 2), []
        for batch in SharedBatches(site.optimizer, range(10**10), 100, epochs=3):
            drawn += batch
            site.push(1)
            if site.steps == 40:
                return drawn

    drawn = [*chain(*at_once(lambda: run("a"), lambda: run("b")))]
    assert len(set(drawn)) == 8000 and max(drawn) > 0.99e10
    assert sum(each.stat().st_size for each in tmp_path.glob("leases/*/*.json")) < 2000
    assert len(str(records(tmp_path)[-1]["totals"])) < 500


def on_ranks(_, store):
    groups = [subgroup(0, 1, 2), subgroup(3, 4)]
    if (rank := dist.get_rank()) >= 5:
        return None
    levels = [Level(2), Level(4, overlap_steps=1)]
    site = Site(store, "ab"[rank > 2], levels, 2, size=SIZE, process_group=groups[rank > 2])
    model = site.mark(SharedBatches(site.optimizer, range(SIZE), 2, epochs=2))
    site.optimizer.close()
    return site.drawn, model, site.steps


def test_sites_of_several_workers(ranks, tmp_path):
    drawn, models, steps = zip(*ranks(8, on_ranks, tmp_path)[:5], strict=True)
    assert sorted(chain(*drawn)) == sorted([*range(SIZE)] * 2) and len(set(steps)) == 1
    require_each_once(tmp_path, models[0], 2)
    assert all(torch.equal(each, models[0]) for each in models)


@pytest.mark.parametrize("same", [False, True])
def test_sites_with_identical_batches_of_their_own_are_told(tmp_path, caplog, same):
    jobs = [Job(tmp_path, name, [Level(2)], 0 if same else at) for at, name in enumerate("ab")]
    with caplog.at_level(logging.WARNING):
        at_once(*(functools.partial(job.train, 2) for job in jobs))
    assert ("identical batches" in caplog.text) == same


def test_a_site_that_starts_its_own_sampler_over_is_told(tmp_path, caplog):
    for _ in range(2):
        assert "over" not in caplog.text
        site = Site(tmp_path, "a", 1)
        site.model(torch.ones(1, 1).double()).backward()
        site.optimizer.step()
        site.optimizer.close()
    assert "has started its data over" in caplog.text and "SharedBatches" in caplog.text


def test_each_epoch_may_have_batches_of_its_own(tmp_path):
    def run(name, size):
        site, drawn = Site(tmp_path, name, 3, 2), []
        for seed in range(3):
            for batch in SharedBatches(site.optimizer, range(50), size, seed=seed):
                drawn += batch
                site.push(1)
        site.finish()
        return drawn

    drawn = at_once(lambda: run("a", 2), lambda: run("b", 5))
    assert sorted(chain(*drawn)) == sorted([*range(50)] * 3)


def test_a_lease_that_is_written_late_takes_nobodys_samples(tmp_path, monkeypatch):
    late, *others = (site_with(tmp_path, name) for name in "abcd")
    store, drawn = late.optimizer.run.context.elastic.site.store, []
    write_once = store.write_once

    def after_the_others(*arguments):
        drawn.extend(() if drawn else [next(iter(site.batches)) for site in others])
        return write_once(*arguments)

    monkeypatch.setattr(store, "write_once", after_the_others)
    assert len({*next(iter(late.batches)), *chain(*drawn)}) == 16


def test_steps_count_again_after_a_loop_was_left_with_batches_drawn_ahead(tmp_path):
    site = site_with(tmp_path, "a")
    assert len(list(islice(site.batches, 6))) == 6
    site.finish(1)
    site.finish(3)
    assert site.steps == 4 and records(tmp_path)[-1]["totals"]["samples"] == 4


def test_a_step_on_samples_that_another_has_taken_does_nothing(tmp_path):
    ahead, frozen = (site_with(tmp_path, name, level=2, grace=0.4) for name in "ab")
    scheduler = torch.optim.lr_scheduler.StepLR(frozen.optimizer, 1000)
    assert len(list(islice(frozen.batches, 4))) == 4
    ahead.mark(ahead.batches, stop=50)
    ahead.optimizer.close()
    seen = []
    frozen.inner.register_step_pre_hook(lambda *_: seen.append(scheduler.last_epoch - frozen.steps))
    for _ in range(5):
        frozen.push(1)
        scheduler.step()
    assert seen == [0, 0, 0]
