"""The peers' tuning, on made-up losses whose best settings are known."""

import math

import pytest

from experiments.benchmarks.time_to_accuracy import tuning
from experiments.common.long_tasks import LONG_TASKS, NARROW
from experiments.search.runs import Results
from experiments.search.trials import Setting

SETTING, BEST_RATE = Setting(NARROW, 8), 4 * LONG_TASKS[NARROW].lr


@pytest.fixture
def tried(tmp_path, monkeypatch):
    def of(peer, penalty):
        def loss(trial):
            own = 0 if trial.setting.synchronous else penalty(trial.rule)
            return 1 + 0.1 * abs(math.log2(trial.lr / BEST_RATE)) + own

        def curves_of(trials, *_):
            return {trial: [loss(trial)] for trial in trials}

        monkeypatch.setattr("experiments.search.runs.curves_of", curves_of)
        return tuning.trials_of(peer, Results(tmp_path / "trials.jsonl"), SETTING)

    return of


def test_the_rate_is_doubled_until_both_neighbours_are_worse(tried):
    assert [each.lr / BEST_RATE for each in tried(tuning.DDP, None)] == [1, 0.5, 2, 0.25, 0.125]


@pytest.mark.parametrize(("per_step", "period"), [(0.001, 12), (0.003, 6), (0.1, 3)])
def test_a_peer_gets_shorter_periods_until_it_meets_the_target(tried, per_step, period):
    best = tried(tuning.STREAMING, lambda rule: per_step * rule.period)[0].rule
    assert (best.period, best.overlap) == (period, period // 3 - 1)


def test_each_of_sparse_locos_shares_gets_its_own_outer_rate(tried):
    rates = {32: 6.4, 128: 4.0, 512: 1.0}
    found = tried(tuning.SPARSE, lambda rule: abs(math.log(rule.outer_rate / rates[rule.top])))
    assert {each.rule.top: each.rule.outer_rate for each in reversed(found)} == rates
