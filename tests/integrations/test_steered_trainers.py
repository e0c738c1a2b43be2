"""Under its owner's orders, a trainer ends where the run does, and keeps to the run's schedule."""

import functools
import math
import operator
from dataclasses import replace

import pytest

import hsgd
from tests.conftest import whole_world
from tests.helpers import outcome
from tests.integrations.site_jobs import (
    RATE,
    Job,
    plain_site,
    with_accelerate,
    with_lightning,
    with_trainer,
)
from tests.sites.bowls import beside, until

each_trainer = pytest.mark.parametrize("trainer", [with_lightning, with_accelerate, with_trainer])
each_sampler = pytest.mark.parametrize("order", [None, [*range(20)]], ids=["shared", "own sampler"])
order_to = operator.methodcaller
FOUR_EPOCHS = {"data": range(20), "epochs": 4}


@pytest.fixture(scope="module")
def single():
    yield from whole_world(1)


def assert_trained(job, steps):
    assert [step for step, _ in job.updates] == list(steps)
    expected = [RATE * (1 + math.cos(math.pi * step / 40)) / 2 for step in steps]
    assert [rate for _, rate in job.updates] == pytest.approx(expected)


def once_paused(store, verb):
    until((store / "run.json").exists)
    until(lambda: hsgd.Run(store).status().state == "paused")
    getattr(hsgd.Run(store), verb)()


@each_trainer
@each_sampler
@pytest.mark.sampled(7)
def test_after_a_rewind_over_two_epochs_it_trains_to_the_end(single, tmp_path, trainer, order):
    orders = {6: order_to("keep"), 32: order_to("rewind", 1)}
    (job,) = single(Job(tmp_path, order=order, orders=orders, **FOUR_EPOCHS).run, trainer)
    assert_trained(job, [*range(35), *range(5, 40)])
    assert job.count == 40
    if order is None:
        assert sorted(job.samples[:10] + job.samples[70:]) == sorted([*job.data] * 4)


@each_trainer
@each_sampler
@pytest.mark.slow
def test_so_it_does_from_a_checkpoint_that_was_saved_after_the_spike(
    single, tmp_path, trainer, order
):
    job = Job(tmp_path, order=order, save_every=7, **FOUR_EPOCHS)
    single(replace(job, dies_at=37).run, trainer)
    hsgd.Run(tmp_path / "store").rewind(0)
    (job,) = single(replace(job, resume=35).run, trainer)
    assert_trained(job, range(40))
    assert job.count == 40


@pytest.mark.slow
def test_lightning_can_go_through_its_first_epoch_again(single, tmp_path):
    job = Job(tmp_path, orders={32: order_to("rewind", 0)}, **FOUR_EPOCHS)
    assert_trained(*single(job.run, with_lightning), [*range(35), *range(40)])


@pytest.mark.slow
def test_an_accelerate_script_that_gives_no_length_makes_up_for_a_rewind(single, tmp_path):
    orders = {6: order_to("keep"), 32: order_to("rewind", 1)}
    trainer = functools.partial(with_accelerate, has_scheduler=False, gives_length=False)
    (job,) = single(Job(tmp_path, orders=orders, **FOUR_EPOCHS).run, trainer)
    assert sorted(job.samples[:10] + job.samples[70:]) == sorted([*job.data] * 4)


@each_trainer
@each_sampler
@pytest.mark.slow
@pytest.mark.parametrize(("verb", "end"), [("resume", 40), ("stop", 15)])
def test_a_pause_holds_it_and_a_stop_ends_it(single, tmp_path, trainer, order, verb, end):
    job = Job(tmp_path, order=order, orders={12: order_to("pause")}, **FOUR_EPOCHS)
    steering = beside(once_paused, tmp_path / "store", verb)
    (job,) = single(job.run, trainer)
    steering.result(60)
    assert_trained(job, range(end))
    assert (job.count, job.weight) == (end, hsgd.load_mean(job.folder / "store").popitem()[1])


@each_trainer
@pytest.mark.sampled(3)
def test_a_stop_ends_one_that_has_started_in_a_pause(single, tmp_path, trainer):
    job = Job(tmp_path, order=[*range(20)], orders={10: order_to("stop")}, **FOUR_EPOCHS)
    final = plain_site(job, 10)
    hsgd.Run(tmp_path / "store").pause()
    (job,) = single(job.run, trainer)
    assert (job.count, job.weight) == (10, final)


def error_of(job, trainer):
    return outcome(lambda: job.run(trainer))


@each_trainer
@pytest.mark.slow
def test_an_evicted_one_says_so(single, tmp_path, trainer):
    job = Job(tmp_path, orders={12: order_to("evict", "trainer")}, **FOUR_EPOCHS)
    (error,) = single(error_of, job, trainer)
    assert isinstance(error, hsgd.SyncError) and "evicted" in str(error)
