"""The search's batched runs, beside the same runs on torch's optimizers and hsgd's simulator."""

from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

from experiments.benchmarks.time_to_accuracy.contenders import training_loop
from experiments.common import long_tasks
from experiments.common.losses import simulated_losses
from experiments.common.tasks import DCHAG, IMAGES, by_worker
from experiments.search import ablations, codes
from experiments.search.runs import Results, curves_of
from experiments.search.trials import Rule, Setting, Trial
from experiments.search.workers import Workers, inner_optimizers
from hsgd import FlatSpectrum, Level
from hsgd.cli.train import warm_up_then_cosine
from tests.helpers import flat, nesterov, rows_of

NARROW, STEPS = long_tasks.NARROW, 26


@pytest.fixture(autouse=True)
def short_validation(monkeypatch):
    monkeypatch.setattr(long_tasks, "_TESTED", 32)


OURS = replace(ablations.rule_among(4), period=8, overlap=3, up="exact", down="exact")
OUTER = {"outer_optimizer": FlatSpectrum(lr=0.8, momentum=0.7), "adaptive_rate": True}
LEVELS = {
    OURS: Level(8, overlap_steps=3, fragments=4, scale_inner=True, **OUTER),
    Rule(period=4, outer_rate=0.7, momentum=0.9): Level(4, outer_optimizer=nesterov(0.7, 0.9)),
}


def test_runs_in_one_batch_end_where_the_simulator_does():
    trials = [
        Trial(Setting(NARROW, 4, steps=STEPS), 0.01, r, seed) for seed, r in enumerate(LEVELS)
    ]
    for trial, curve in curves_of(trials).items():
        work = long_tasks.workload(NARROW, trial.seed)
        setting = inner_optimizers(trial, work.model), [LEVELS[trial.rule]], 4, [STEPS], trial.seed
        assert curve[-1] == pytest.approx(simulated_losses(work, *setting)[-1], rel=2e-3)
    assert torch.tensor(1e-30) * 1e-10 > 0  # Neither has left denormals switched off.


def test_averaging_after_every_step_does_not_depend_on_how_the_turns_are_cut():
    rules = Rule(period=1), Rule(period=1, short_at_first=2)
    plain, cut = curves_of([Trial(Setting(NARROW, steps=4), 0.01, e) for e in rules]).values()
    assert cut == pytest.approx(plain)


def under_torch(trial):
    work = long_tasks.workload(NARROW, 0)
    inner = inner_optimizers(trial, work.model)(work.model.parameters())
    with training_loop("", trial, work.model, inner) as loop:
        for step in range(STEPS):
            for optimizer in inner:
                optimizer.param_groups[0]["lr"] = trial.lr * warm_up_then_cosine(step, STEPS)
                optimizer.zero_grad()
            loop.model(next(work.batches)).backward()
            loop.step()
    return work.validation_loss(work.model)


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("muon", "rank", "tolerance"), [(False, 0, 1e-4), (False, 4, 0.01), (True, 0, 2e-3)]
)
def test_ddp_and_its_kin_end_where_torchs_do(muon, rank, tolerance):
    """PowerSGD starts from other random factors, and torch's Muon works in bfloat16."""
    trial = Trial(Setting(NARROW, steps=STEPS, muon=muon, synchronous=True), 0.01, Rule(rank=rank))
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        wanted = under_torch(trial)
    finally:
        dist.destroy_process_group()
    assert curves_of([trial])[trial][-1] == pytest.approx(wanted, rel=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("task", [DCHAG, IMAGES, long_tasks.DENOISING])
def test_each_worker_gets_the_models_own_gradient(task):
    got = Workers([Trial(Setting(task), 0.01)], torch.device("cpu"), compiled=False).gradients()
    work = long_tasks.workload(task, 0)
    work.model(tuple(each[1] for each in by_worker(next(work.batches), 2))).backward()
    wanted = flat(each.grad for each in work.model.parameters())
    assert (got[0, 1] - wanted).norm() < 1e-4 * wanted.norm()


def test_sparse_locos_code_sends_the_largest_values_at_four_levels():
    values = torch.zeros(1, 5000)
    values[0, [3, 9, 70, 4000, 17]] = torch.tensor([1.0, -2, 7, -9, 0.5])
    sent = codes.largest(values, 4)
    assert sent[0, [3, 9, 70, 4000]].tolist() == [1.5, -1.5, 8, -8] and sent.count_nonzero() == 4


@pytest.mark.slow
def test_the_ablations_run_and_carry_on(tmp_path, capsys, monkeypatch):
    ablations.main(arguments := ["--quick", "--seeds=1", f"--out={tmp_path}"])
    rows = rows_of(report := capsys.readouterr().out)
    assert len({tuple(row) for row in rows.values()}) > 3
    assert Results(tmp_path / "search.jsonl").curves
    monkeypatch.delattr("experiments.search.runs.curves_of")
    ablations.main(arguments)
    assert capsys.readouterr().out == report
