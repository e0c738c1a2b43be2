"""The store keeps a history of logarithmic size, and all sites follow a rewind into it."""

import itertools
import math

import pytest
import torch
from torch.optim import lr_scheduler
from torch.testing import assert_close

import hsgd
from hsgd import Level, NoCheckpoint
from hsgd.comm.store import orders
from hsgd.comm.store.history import History
from hsgd.comm.store.keeping import thinned
from hsgd.sites.reading import open_run
from tests.helpers import nesterov
from tests.sites.bowls import Site, beside, in_step, records, until
from tests.sites.site_jobs import Job, all_train, close, jobs


def test_the_ages_of_the_snapshots_about_double_at_any_length_of_the_run():
    older = [0]
    for newest in range(2, 20_000):
        older = thinned(sorted({newest - 2, *older}, reverse=True), newest - 1, newest)
        ages = [1, *(newest - each for each in older)]
        assert older[-1] == 0 and len(older) <= 1.3 * math.log2(newest) + 1
        assert all(old <= 3 * young for young, old in itertools.pairwise(ages))


@pytest.mark.slow
def test_old_rounds_and_pins_stay_loadable_and_the_rest_goes(tmp_path):
    a, run = Site(tmp_path, "a", [Level(1, compress="bf16")], size=256), hsgd.Run(tmp_path)
    pins = [a.push(steps) and run.keep() for steps in (5, 1, 7)]
    a.push(137)
    run.release(pins.pop())
    a.push(30)
    a.optimizer.close()
    kept = run.kept()
    assert pins == [5, 6] and {0, 5, 6} < set(kept) and len(kept) < 16
    assert any(20 < each < 160 for each in kept)
    assert [run.model(each)["weight"][0, 0].item() for each in kept] == kept
    assert len(list(tmp_path.glob("data/*/*"))) < 45
    missing = min(set(range(180)) - set(kept))
    for call in run.model, run.rewind, run.keep:
        with pytest.raises(NoCheckpoint, match=f"round {missing} is not kept.* 5, 6"):
            call(missing)


def pinned_with_a_round_to_replay(store):
    sites = hsgd.Sites(store, "a", quorum=1, snapshot_after=100)
    a, run = Site(store, "a", sites=sites), hsgd.Run(store)
    return a, run, a.push(10) and run.keep()


@pytest.mark.parametrize("lost", ["rounds/000000001/record.json", "data/000000001/*"])
def test_a_pin_that_lacks_a_round_is_not_offered_and_not_rewound_to(tmp_path, lost):
    """An owner who dies while pinning a round that is being removed leaves such a pin."""
    a, run, kept = pinned_with_a_round_to_replay(tmp_path)
    a.push(10)
    run.status()
    next(tmp_path.glob(lost)).unlink()
    assert kept not in run.kept()
    with pytest.raises(NoCheckpoint):
        run.rewind(kept)
    assert a.push(5) == 25


def test_a_rewind_whose_pin_is_gone_is_passed_over(tmp_path, caplog):
    a, run, kept = pinned_with_a_round_to_replay(tmp_path)
    a.push(5)
    run.release(kept)
    (tmp_path / "orders").mkdir()
    (tmp_path / "orders" / "000000000.json").write_text('{"verb": "rewind", "time": 0, "to": 2}')
    assert a.push(10) == 25 and "a rewind is not obeyed" in caplog.text
    assert run.status().pending == []


def test_a_site_that_wakes_in_a_removed_round_is_not_misled_by_a_later_rewind(tmp_path):
    a, run = Site(tmp_path, "a"), hsgd.Run(tmp_path)
    history = History(*open_run(hsgd.Sites(tmp_path, "frozen", quorum=1)))
    stale = a.push(5) and history.newest()
    a.push(200)
    until(lambda: not history.records([1]))
    run.rewind(kept := run.keep())
    orders.commit(history, stale, orders.pending_after(history.store, stale), "frozen")
    assert history.newest(stale).restores == kept


class Own(torch.optim.SGD):
    """A store cannot rebuild this, so only sites can replay its rounds."""

    def __init__(self, parameters):
        super().__init__(parameters, 0.7, 0.5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "level",
    [
        Level(4, outer_optimizer=nesterov(0.7, 0.5), fragments=2),
        pytest.param(Level(2, outer_optimizer=Own, compress="int8"), marks=pytest.mark.slow),
    ],
)
def test_live_and_dead_sites_go_on_as_if_the_spike_had_never_been(tmp_path, level):
    """The reference is a run that ends at the kept round, and is taken up by new jobs."""
    options = {"sites": {"snapshot_after": 2}}
    with jobs(tmp_path / "reference", 3, [level], **options) as running:
        all_train(running, 10)
    with jobs(tmp_path / "reference", 3, [level]) as running:
        expected = all_train(running, 8)
    with jobs(store := tmp_path / "store", 3, [level], **options) as running:
        all_train(running, 10)
        kept = (run := hsgd.Run(store)).keep()
        for each in running:
            each.model[0].weight.data.mul_(50)
        all_train(running, 24)
        running[2].optimizer.close()
        run.rewind(kept)
        assert run.status().steps == 10
        running[2] = Job(store, "c", [level], 2, weight=3, quorum=3)
        for each in running[:2]:
            each.train(2)
            assert each.optimizer.steps == 10 and not each.optimizer.optimizer.state
        for own, wanted in zip(all_train(running, 8), expected, strict=True):
            close(own, wanted)


SCHEDULERS = {
    "lambda": lambda inner: lr_scheduler.LambdaLR(inner, lambda step: 1 / (1 + step)),
    "cosine": lambda inner: lr_scheduler.CosineAnnealingLR(inner, 60),
    "restarts": lambda inner: lr_scheduler.CosineAnnealingWarmRestarts(inner, 4, 2),
    "sequential": lambda inner: lr_scheduler.SequentialLR(
        inner, [lr_scheduler.LinearLR(inner, 0.1, 1, 7), lr_scheduler.StepLR(inner, 2, 0.9)], [7]
    ),
    "chained": lambda inner: lr_scheduler.ChainedScheduler(
        [lr_scheduler.LinearLR(inner, 0.1, 1, 7), lr_scheduler.ExponentialLR(inner, 0.9)]
    ),
}


def rates_of(site, scheduler, until_step):
    rates = {}
    site.inner.register_step_pre_hook(
        lambda inner, *_: rates.update({site.steps: inner.param_groups[0]["lr"]})
    )
    while site.steps < until_step:
        site.push(1)
        scheduler.step()
    return rates


@pytest.mark.sampled(6)
@pytest.mark.parametrize("kind", SCHEDULERS)
def test_a_schedule_goes_back_too_even_from_a_checkpoint_after_the_spike(tmp_path, kind):
    a, run = Site(tmp_path / "store", "a", momentum=0.5), hsgd.Run(tmp_path / "store")
    scheduler = SCHEDULERS[kind](a.optimizer)
    rates, kept, good = rates_of(a, scheduler, 5), run.keep(), a.value
    rates |= rates_of(a, scheduler, 22)
    hsgd.save(tmp_path / "saved", a.model, a.optimizer, extra=scheduler.state_dict())
    a.optimizer.close()
    run.rewind(kept)
    a = Site(tmp_path / "store", "a", momentum=0.5)
    scheduler = SCHEDULERS[kind](a.optimizer)
    scheduler.load_state_dict(hsgd.load(tmp_path / "saved", a.model, a.optimizer))
    assert (a.steps, a.value) == (5, good) and not a.inner.state
    again = rates_of(a, scheduler, 22)
    assert again == pytest.approx({step: rates[step] for step in range(5, 22)})
    run.rewind(kept)
    live = rates_of(a, scheduler, 27)
    assert {step: live[step] for step in again} == pytest.approx(again)


@pytest.mark.slow
@pytest.mark.parametrize("loading", [{}, pytest.param({"num_workers": 1}, marks=pytest.mark.slow)])
def test_the_data_goes_back_so_that_each_sample_is_in_the_model_once(tmp_path, loading):
    sites = [Site(tmp_path, name, 3, quorum=2, size=240, grace=2) for name in "ab"]
    run, batches = (
        hsgd.Run(tmp_path),
        [hsgd.SharedBatches(e.optimizer, range(240), 2) for e in sites],
    )
    futures = [
        beside(e.mark, own, seconds=0.02, **loading) for e, own in zip(sites, batches, strict=True)
    ]
    until(lambda: run.status().round >= 2)
    kept = run.keep()
    until(lambda: run.status().round >= kept + 3)
    run.pause()
    until(lambda: run.status().state == "paused")
    run.rewind(kept)
    until(lambda: batches[0].progress == batches[1].progress == run.status().progress)
    run.resume()
    assert [(each.result(100) > 0).all() for each in futures] == [True, True]
    assert sum(len(site.drawn) for site in sites) > 240 == run.status().samples
    assert_close(sites[0].x.sum().item(), 120.0, rtol=0.1, atol=0)
    assert run.status().state == "finished"


def test_a_site_that_is_paused_by_its_hours_follows_on_its_return(tmp_path):
    a, b, run = Site(tmp_path, "a"), Site(tmp_path, "b"), hsgd.Run(tmp_path)
    kept = in_step([a, b], 10) and run.keep()
    in_step([a, b], 7, 5, 5)
    with b.optimizer.run.away():
        run.rewind(kept)
        assert a.push(3) == 10 and a.push(60) == 70
    assert (b.steps, b.value) == (70, 70)


def test_a_finished_run_is_rewound_and_so_is_a_rewound_one(tmp_path):
    a, run = Site(tmp_path, "a"), hsgd.Run(tmp_path)
    first = a.push(10) and run.keep()
    a.finish(12)
    a.optimizer.close()
    run.rewind(first)
    with pytest.raises(ValueError, match="may still need"):
        run.release(first)
    b = Site(tmp_path, "b", [Level(5)])
    second = b.push(5, 2) and run.keep()
    b.push(100)
    run.rewind(second)
    assert run.model()["weight"].item() == 20 == b.push(5) and b.steps == 15
    assert records(tmp_path)[-1]["restores"] == second


def test_a_step_that_has_waited_through_a_rewind_does_not_use_its_gradient(tmp_path):
    a, run = Site(tmp_path, "a"), hsgd.Run(tmp_path)
    a.push(5)
    a.optimizer.close()
    run.pause()
    a = Site(tmp_path, "a", grace=0.4)
    step = beside(a.push, 1, 1e6)
    run.rewind(0)
    run.resume()
    assert (step.result(60), a.steps) == (0, 0)
