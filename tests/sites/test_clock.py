"""One clock and one schedule for all sites, and an objective that their periods do not change."""

import copy
import functools
import logging
from datetime import timedelta

import pytest
import torch
from torch.optim import lr_scheduler as schedulers

from hsgd import Level
from hsgd.sites.pacing import Pacer, Speed
from tests.sites.bowls import Site, records
from tests.sites.site_jobs import at_once


def test_a_restart_finds_the_count_after_changes_of_period(tmp_path):
    site = Site(tmp_path, "a", 2)
    site.push(20)
    site.optimizer.set_levels([Level(20)])
    site.push(200)
    site.optimizer.close()
    assert [Site(tmp_path, f"b{period}", period).steps for period in (2, 7, 20)] == [220] * 3


@pytest.mark.parametrize("overlap", [0, 2])
def test_sites_of_unequal_periods_count_alike_and_end_together(tmp_path, overlap):
    sites = [Site(tmp_path, f"s{e}", [Level(e, overlap_steps=overlap)], 2) for e in (20, 5)]

    def run(site):
        taken = 0
        while site.steps < 100:
            site.push(1)
            taken += 1
        site.finish()
        return taken

    assert at_once(*(functools.partial(run, site) for site in sites)) == [100, 25 + overlap]
    assert [site.steps for site in sites] == [100 + overlap] * 2
    assert all(len(record["parts"]) == 2 for record in records(tmp_path))


def test_unequal_periods_leave_the_optimum_where_it_is(tmp_path):
    def run(name, period, centre):
        site = Site(tmp_path, name, period, 2, lr=0.005)
        while site.steps < 400:
            site.push(1, centre - site.value)
        return site.finish()

    ends = at_once(lambda: run("a", 20, 1.0), lambda: run("b", 5, -1.0))
    assert ends[0] == ends[1] == pytest.approx(0, abs=0.05)  # A plain mean gives over 0.4.


def sequential(optimizer):
    stages = [schedulers.LinearLR(optimizer, 0.1, 1, 10), schedulers.ExponentialLR(optimizer, 0.97)]
    return schedulers.SequentialLR(optimizer, stages, [10])


SCHEDULES = {
    "cosine": lambda optimizer: schedulers.CosineAnnealingLR(optimizer, 100),
    "steps": lambda optimizer: schedulers.StepLR(optimizer, 7, 0.8),
    "lambda": lambda optimizer: schedulers.LambdaLR(optimizer, lambda step: 1 / (1 + step)),
    "one cycle": lambda e: schedulers.OneCycleLR(e, 0.1, 400, cycle_momentum=False),
    "sequential": sequential,
    "chained": lambda e: schedulers.ChainedScheduler(
        [schedulers.ExponentialLR(e, 0.99), schedulers.StepLR(e, 30, 0.5)]
    ),
}


def rates_by_torch(make, steps):
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.1)
    scheduler, rates = make(optimizer), []
    for _ in range(steps):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return rates


def rates_used(site, scheduler, until, calls=1):
    """By the run's step, the rate that each update has really had."""
    used = {}
    hook = site.inner.register_step_pre_hook(
        lambda inner, *_: used.update({site.steps: inner.param_groups[0]["lr"]})
    )
    while site.steps < until:
        site.push(1)
        for _ in range(calls):
            scheduler.step()
    hook.remove()
    return used


def run_to(store, steps):
    site = Site(store, "founder", 10)
    site.push(steps)
    site.optimizer.close()


@pytest.mark.sampled(6)
@pytest.mark.parametrize("on", ["optimizer", "inner"])
@pytest.mark.parametrize("kind", SCHEDULES)
def test_a_late_and_a_slow_site_train_at_the_runs_rate(tmp_path, kind, on):
    run_to(tmp_path, 60)
    sites = [Site(tmp_path, f"s{period}", period, lr=0.1) for period in (10, 3)]
    made = [SCHEDULES[kind](getattr(site, on)) for site in sites]
    jobs = (functools.partial(rates_used, *each, 100) for each in zip(sites, made, strict=True))
    fast, slow = at_once(*jobs)
    assert [*fast] == [*range(60, 100)] and [*slow][:5] == [60, 61, 62, 70, 71]
    wanted = rates_by_torch(SCHEDULES[kind], 100)
    for used in fast, slow:
        assert used == pytest.approx({step: wanted[step] for step in used})


@pytest.mark.parametrize("calls", [0, 3], ids=["by epochs", "several times a step"])
def test_a_scheduler_keeps_its_own_cadence(tmp_path, calls):
    run_to(tmp_path, 30)
    site = Site(tmp_path, "late", lr=0.1)
    used = rates_used(site, SCHEDULES["steps"](site.optimizer), 35, calls)
    wanted = rates_by_torch(SCHEDULES["steps"], 110)
    assert [*used.values()][1:] == pytest.approx([wanted[calls * at] for at in range(31, 35)])


@pytest.mark.parametrize("goes_on", [0, 40], ids=["the newest checkpoint", "an old one"])
def test_a_resumed_scheduler_is_at_the_runs_step(tmp_path, goes_on):
    run_to(tmp_path, 20)
    site = Site(tmp_path, "a", 10, lr=0.1)
    scheduler = SCHEDULES["cosine"](site.optimizer)
    rates_used(site, scheduler, 33)
    saved = copy.deepcopy([e.state_dict() for e in (site.model, site.optimizer, scheduler)])
    rates_used(site, scheduler, goes_on)
    site.optimizer.close()
    site = Site(tmp_path, "a", 10, lr=0.1)
    scheduler = SCHEDULES["cosine"](site.optimizer)
    for each, state in zip((site.model, site.optimizer, scheduler), saved, strict=True):
        each.load_state_dict(state)
    wanted, used = rates_by_torch(SCHEDULES["cosine"], 50), rates_used(site, scheduler, 50)
    assert used == pytest.approx({step: wanted[step] for step in range(goes_on or 33, 50)})
    assert site.value == pytest.approx(20 + sum(wanted[20:]))


def test_a_schedule_by_hand_that_is_out_of_step_is_named(tmp_path, caplog):
    run_to(tmp_path, 60)

    def run(site, first):
        for step in range(first, first + 15):
            site.inner.param_groups[0]["lr"] = 0.1 * (1 - step / 100)
            site.push(1)

    sites = [Site(tmp_path, name, lr=0.1) for name in "ab"]
    with caplog.at_level(logging.WARNING):
        at_once(lambda: run(sites[0], 60), lambda: run(sites[1], 60))
        assert "out of step" not in caplog.text
        at_once(lambda: run(sites[0], 75), lambda: run(sites[1], 0))
    assert "site b trains at a learning rate of 0.091 and site a at 0.016" in caplog.text


@pytest.mark.parametrize(("slower", "turn"), [(1.02, 40), (2, 20), (20, 2)])
def test_a_slow_site_fits_its_turn_to_the_pace(slower, turn):
    fast, slow, pacers = Speed(40, 0.1), Speed(40, 0.1 * slower), [Pacer(), Pacer()]
    pacers[0].observe(fast, [slow])
    pacers[1].observe(slow, [fast])
    assert [each.turn_length(40) for each in pacers] == [40, turn]


def test_a_turn_is_stretched_for_a_site_whose_one_step_is_longer():
    fast, slow, pacers = Speed(5, 0.125), Speed(5, 2.5), [Pacer(), Pacer()]
    pacers[0].observe(fast, [slow])
    pacers[1].observe(slow, [fast])
    assert [each.turn_length(5) for each in pacers] == [20, 1]


@pytest.mark.slow
@pytest.mark.parametrize("overlap", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_all_steps_of_a_site_that_is_slower_by_graces_are_heard(tmp_path, overlap, caplog):
    level = [Level(10, overlap_steps=overlap)]
    fast, slow = (Site(tmp_path, name, level, grace=0.6) for name in ("fast", "slow"))

    def run(site, seconds):
        taken = 0
        while site.steps < 250:
            site.push(1, seconds=seconds)
            taken += 1
        site.finish()
        return taken

    with caplog.at_level(logging.WARNING):
        taken = at_once(lambda: run(fast, 0.01), lambda: run(slow, 0.15))
    heard = records(tmp_path)[-1]["totals"]["sites"]
    assert [heard["fast"][0], heard["slow"][0]] == taken and taken[1] > 10
    assert fast.value == slow.value and "drops" not in caplog.text


@pytest.mark.slow
def test_finish_waits_for_a_live_site_beyond_the_timeout(tmp_path):
    sites = [Site(tmp_path, name, 100, grace=0.4, timeout=timedelta(seconds=1.5)) for name in "ab"]
    ends = at_once(lambda: sites[0].finish(40), lambda: sites[1].finish(40, amount=3, seconds=0.06))
    assert ends == [80, 80]


def test_work_is_dropped_only_with_a_word(tmp_path, caplog):
    ahead, frozen = (Site(tmp_path, name, 4, grace=0.3) for name in "ab")
    frozen.push(3, 100)
    ahead.push(20)
    with caplog.at_level(logging.WARNING):
        assert frozen.push(1, 100) == 20
    assert "site b drops the work of 4 steps, since it stood still" in caplog.text


def test_a_short_turn_does_not_scale_up_the_residual_of_a_long_one(tmp_path):
    move = torch.randn(1, 512, generator=torch.manual_seed(0)).double()

    def run(name, steps):
        site = Site(tmp_path, name, [Level(100, compress="int4")], 2, size=512)
        for step in range(steps):
            site.x.grad = -move * (step < 100) / 100
            site.optimizer.step()
        site.finish()
        return site.x.detach()

    model, _ = at_once(lambda: run("a", 101), lambda: run("b", 205))
    assert (model - move).norm() < 0.06 * move.norm()
