"""Across sites, a trainer's count, schedule, data and end are the run's."""

import functools
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from torch.optim.lr_scheduler import StepLR
from torch.utils.data import DataLoader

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
from tests.integrations.trainer_jobs import fit
from tests.telemetry.logging_sites import entries

each_trainer = pytest.mark.parametrize("trainer", [with_lightning, with_accelerate, with_trainer])


@pytest.fixture(scope="module")
def single():
    yield from whole_world(1)


def assert_trained(job, steps, of=40):
    """It took just these steps of a cosine schedule, and its trainer counted them so."""
    assert [step for step, _ in job.updates] == job.counts == list(steps)
    expected = [RATE * (1 + math.cos(math.pi * step / of)) / 2 for step in steps]
    assert [rate for _, rate in job.updates] == pytest.approx(expected)


def together(pair, single, trainer, large, small):
    """A site of two workers and one of one. Returns all three workers' jobs."""
    with ThreadPoolExecutor(1) as thread:
        first = thread.submit(pair, large.run, trainer)
        second = single(small.run, trainer)
        return [*first.result(), *second]


@pytest.mark.sampled(4)
@each_trainer
@pytest.mark.parametrize("length", [{"max_steps": 40}, {"epochs": 4, "data": range(80)}])
def test_a_site_that_joins_at_step_30_of_40_takes_the_last_ten(pair, tmp_path, trainer, length):
    job = Job(tmp_path, accumulate=2, **length)
    plain_site(job, 30)
    for done in pair(job.run, trainer):
        assert_trained(done, range(30, 40))
        assert done.count == 40


@pytest.mark.sampled(3)
@each_trainer
def test_a_resume_from_an_old_checkpoint_goes_on_where_the_run_is(single, tmp_path, trainer):
    job = Job(tmp_path, max_steps=40, save_every=10)
    (first,) = single(replace(job, dies_at=15).run, trainer)
    plain_site(job, 30)
    (second,) = single(replace(job, resume=10).run, trainer)
    assert_trained(second, range(30, 40))
    assert second.count == 40 and not {*first.samples[:30]} & {*second.samples}


@each_trainer
def test_a_return_from_a_pause_goes_on_where_the_run_is(single, tmp_path, trainer):
    (job,) = single(Job(tmp_path, max_steps=40, pause=(10, 30), save_every=12).run, trainer)
    assert_trained(job, [*range(10), *range(30, 40)])
    assert job.count == 40
    if trainer is not with_accelerate:  # It saves for step 12 and 24, which it has jumped over.
        saved = {path.name.split(".")[0] for path in job.own.glob("checkpoint-*")}
        assert saved >= {"checkpoint-30", "checkpoint-36"}


@pytest.mark.sampled(3)
@each_trainer
@pytest.mark.parametrize("resume", [None, 10])
def test_on_a_finished_run_it_ends_with_the_final_model(single, tmp_path, trainer, resume):
    job = Job(tmp_path, max_steps=40, save_every=10)
    if resume:
        single(replace(job, dies_at=15).run, trainer)
    final = plain_site(job, 25, finishes=True)
    (job,) = single(replace(job, resume=resume).run, trainer)
    assert (job.updates, job.count, job.weight) == ([], 25, final)


@pytest.mark.sampled(3)
@each_trainer
def test_sites_share_the_epochs_of_equal_data_under_one_schedule(pair, single, tmp_path, trainer):
    job = Job(tmp_path, data=range(360), epochs=2, period=3, quorum=2, step_seconds=0.01)
    jobs = together(pair, single, trainer, replace(job, accumulate=2), replace(job, name="small"))
    assert sorted(sample for each in jobs for sample in each.samples) == sorted([*job.data] * 2)
    assert len({(each.count, each.weight) for each in jobs}) == 1
    for each in jobs:
        rates = [rate for _, rate in each.updates]
        assert rates[0] == RATE and rates[-1] < 0.02 * RATE and rates == sorted(rates, reverse=True)
        assert each.evaluations == 2
    large, small = dict(jobs[0].updates), dict(jobs[2].updates)
    # One period takes 30 of the 720 samples.
    most = RATE * math.pi / 2 * 30 / 720
    assert max(abs(large[step] - small[step]) for step in large.keys() & small.keys()) < most


@each_trainer
@pytest.mark.sampled(3)
def test_sites_that_go_by_steps_draw_different_samples(pair, single, tmp_path, trainer):
    job = Job(tmp_path, data=range(1000), max_steps=20, quorum=2, loader_workers=1)
    jobs = together(pair, single, trainer, job, replace(job, name="small"))
    samples = [sample for each in jobs for sample in each.samples]
    assert len(set(samples)) == len(samples) > 60
    assert len({(each.count, each.weight) for each in jobs}) == 1 and 20 <= jobs[0].count < 25


@each_trainer
def test_a_site_with_its_own_data_and_no_disk_does_not_start_it_over(single, tmp_path, trainer):
    job = Job(tmp_path, data=range(80), epochs=1)
    (first,) = single(replace(job, dies_at=20).run, trainer)
    (second,) = single(job.run, trainer)
    assert sorted(first.samples[:40] + second.samples) == [*job.data]
    assert_trained(second, range(20, 40))


@each_trainer
@pytest.mark.sampled(3)
def test_different_data_of_one_length_is_each_sites_own(pair, single, tmp_path, trainer):
    job = Job(tmp_path, data=range(80), epochs=1, batch_size=2, quorum=2, step_seconds=0.02)
    small = replace(job, name="small", data=range(100, 180), batch_size=4)
    jobs = together(pair, single, trainer, job, small)
    samples = [sample for each in jobs for sample in each.samples]
    assert len(set(samples)) == len(samples) > 120
    for each in jobs:
        assert_trained(each, each.counts, of=20)


def stepped_by_epoch(optimizer):
    return StepLR(optimizer, 1, 0.5)


def test_lightnings_scheduler_of_epochs_follows_the_runs(single, tmp_path):
    job = Job(tmp_path, data=range(20), epochs=4)
    plain_site(job, 25)
    (job,) = single(job.run, functools.partial(with_lightning, scheduler=stepped_by_epoch))
    assert [rate / RATE for _, rate in job.updates] == pytest.approx([1 / 4] * 5 + [1 / 8] * 10)
    assert job.evaluations == 2


def own_shared_batches(optimizer):
    data = Job(None, data=range(40)).dataset
    return DataLoader(data, batch_sampler=hsgd.SharedBatches(optimizer, data, 2))


def test_lightning_does_not_divide_the_users_shared_batches_again(pair, tmp_path):
    trainer = functools.partial(
        with_lightning, scheduler=stepped_by_epoch, loader=own_shared_batches
    )
    first, second = pair(Job(tmp_path, epochs=1).run, trainer)
    assert sorted(first.samples + second.samples) == [*range(40)]


def accelerate_with_shared_batches(job, model):
    from hsgd.integrations.accelerate import HSGDAccelerator

    accelerator = HSGDAccelerator(cpu=True, **job.arguments())
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), RATE))
    for batch in accelerator.prepare(own_shared_batches(accelerator.hsgd)):
        accelerator.backward(model(**batch)["loss"])
        optimizer.step()
    accelerator.finish()


def test_accelerate_does_not_divide_the_users_shared_batches_again(pair, tmp_path):
    first, second = pair(Job(tmp_path).run, accelerate_with_shared_batches)
    assert sorted(first.samples + second.samples) == [*range(40)]


def test_accelerate_shares_each_pass_of_a_script_that_gives_no_length(pair, single, tmp_path):
    job = Job(tmp_path, data=range(120), epochs=2, quorum=2, step_seconds=0.01)
    trainer = functools.partial(with_accelerate, has_scheduler=False, gives_length=False)
    jobs = together(pair, single, trainer, job, replace(job, name="small"))
    assert sorted(sample for each in jobs for sample in each.samples) == sorted([*job.data] * 2)


def error_of(job, trainer):
    return str(outcome(lambda: job.run(trainer)))


def test_accelerate_asks_what_a_scheduler_was_planned_for(single, tmp_path):
    trainer = functools.partial(with_accelerate, gives_length=False)
    assert "epochs= or max_steps=" in single(error_of, Job(tmp_path, epochs=1), trainer)[0]


def test_loading_the_best_model_is_refused(single, tmp_path):
    settings = {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 5}
    job = Job(tmp_path, max_steps=10, save_every=5, settings=settings)
    assert "state.best_model_checkpoint" in single(error_of, job, with_trainer)[0]


def test_the_trainers_logged_loss_is_of_the_steps_that_it_took(single, tmp_path):
    settings = {"logging_steps": 20, "learning_rate": 0.0}
    job = Job(tmp_path, data=[1001] * 400, max_steps=40, pause=(10, 30), settings=settings)
    (job,) = single(job.run, with_trainer)
    losses = {entry["step"]: entry["loss"] for entry in job.logs if "loss" in entry}
    assert losses == pytest.approx({30: 1001**2 / 2, 40: 1001**2 / 2}, rel=0.01)


@each_trainer
def test_with_a_sampler_of_the_users_own_only_the_samples_are_left_to_it(single, tmp_path, trainer):
    job = Job(tmp_path, data=range(40), epochs=2, order=[*range(39, -1, -1)])
    plain_site(job, 30)
    (job,) = single(job.run, trainer)
    assert_trained(job, range(30, 40))
    assert job.samples == job.order[:20] and job.count == 40


@pytest.mark.parametrize("trainer", [with_lightning, with_trainer])
def test_a_stream_ends_at_the_runs_last_step(single, tmp_path, trainer):
    job = Job(tmp_path, max_steps=40, streams=True, pause=(10, 30))
    (job,) = single(job.run, trainer)
    assert_trained(job, [*range(10), *range(30, 40)])


@each_trainer
@pytest.mark.sampled(3)
def test_the_ranks_of_a_sharded_worker_take_different_samples(pair, tmp_path, trainer):
    first, second = pair(Job(tmp_path, data=range(80), epochs=1, shards=2).run, trainer)
    assert sorted(first.samples + second.samples) == [*range(80)]
    assert_trained(first, range(20), of=20)


def lightning_with_two_optimizers(job, model):
    from hsgd.integrations.lightning import HSGDStrategy

    strategy = HSGDStrategy(**job.arguments())
    limits = {"max_steps": 2 * job.max_steps, "max_epochs": -1}
    return fit(strategy, on_step=job.counts.append, several=True, **limits)[1].global_step


def test_lightning_counts_each_optimizers_steps_of_the_run(single, tmp_path):
    job = Job(tmp_path, max_steps=10)
    single(job.run, lightning_with_two_optimizers)
    hsgd.Run(tmp_path / "store").reopen()
    (job,) = single(replace(job, max_steps=15).run, lightning_with_two_optimizers)
    assert job.counts == [20, 22, 24, 26, 28] and job.count == 30


@pytest.mark.slow
@each_trainer
def test_the_training_loss_reaches_the_store_unasked(pair, tmp_path, trainer):
    """Half of the samples are 0 and half are 4, so the loss is 4 while the weight is 0."""
    job = Job(tmp_path, data=[0, 4] * 40, order=list(range(80)), max_steps=10, accumulate=2)
    weights = [done.weight for done in pair(job.run, trainer)]
    first = entries(tmp_path / "store")[0]
    assert first["steps"] == 5 and 0 < weights[0] < 0.2
    assert 3.8 < first["mean"]["loss"] < 4
