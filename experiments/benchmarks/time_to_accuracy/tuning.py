"""Tuning the peers on one seed. Every trial is kept, so a search carries on."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from experiments.common.long_tasks import LONG_TASKS
from experiments.search.runs import Results
from experiments.search.trials import Rule, Setting, Trial

DDP, POWER_SGD, MUON = "DDP", "DDP with PowerSGD", "DDP with Muon"
AVERAGER, DILOCO, STREAMING = "PyTorch's averager", "torchft's DiLoCo", "Streaming DiLoCo"
SPARSE = "SparseLoCo"
#: The loss to reach, over DDP's final one.
TARGET = 1.02
#: Outer rates and momenta: DiLoCo's own, and two for runs of fewer rounds.
_OUTER = (0.7, 0.9), (0.8, 0.7), (1.0, 0.4)
_SPARSE_RATES = 0.6, 1.0, 1.6, 2.5, 4.0, 6.4
_MOST_DOUBLINGS = 3


def ranked(results: Results, trials: Iterable[Trial]) -> list[Trial]:
    """Run them, and put the one with the least final loss first."""
    results.run(listed := list(dict.fromkeys(trials)))
    return sorted(listed, key=results.final)


def walked(results: Results, ladder: Sequence[Trial], start: int) -> list[Trial]:
    """Go along a setting's values from the one at ``start``, until both neighbours are worse."""
    tried, best = set[Trial](), start
    while not tried >= set(near := ladder[max(best - 1, 0) : best + 2]):
        tried.update(near)
        found = ranked(results, [each for each in ladder if each in tried])
        best = ladder.index(found[0])
    return found


def by_rate(results: Results, trial: Trial) -> list[Trial]:
    """Double or halve the rate until both neighbours are worse."""
    powers = range(-_MOST_DOUBLINGS, _MOST_DOUBLINGS + 1)
    return walked(results, [replace(trial, lr=trial.lr * 2**n) for n in powers], _MOST_DOUBLINGS)


def tuned_ddp(results: Results, setting: Setting) -> list[Trial]:
    """Only BatchNorm makes DDP's loss depend on the number of workers, which is else taken as 2."""
    sites = setting.workers if setting.task == "images" else 2
    own = replace(setting, sites=sites, per_site=1, synchronous=True)
    return by_rate(results, Trial(own, LONG_TASKS[setting.task].lr))


def trials_of(peer: str, results: Results, setting: Setting) -> list[Trial]:
    """All that were tried of one of ``PEERS``, with the best first."""
    tried = ranked(results, PEERS[peer](results, setting))
    target = TARGET * results.final(tuned_ddp(results, setting)[0])
    # A peer that misses the target may still meet it with more rounds.
    best, rule = tried[0], tried[0].rule
    period = rule.period // 2
    while not best.setting.synchronous and period >= rule.fragments:
        if results.final(tried[0]) <= target:
            break
        overlap = min(rule.overlap, period // rule.fragments - 1)
        tried = ranked(results, [*tried, _with(best, period=period, overlap=overlap)])
        period //= 2
    return tried


def _power_sgd(results: Results, setting: Setting) -> list[Trial]:
    tried = by_rate(results, _with(tuned_ddp(results, setting)[0], rank=4))
    return tried + [_with(tried[0], rank=rank) for rank in (1, 16)]


def _muon(results: Results, setting: Setting) -> list[Trial]:
    return tuned_ddp(results, replace(setting, muon=True))


def _averager(results: Results, setting: Setting) -> list[Trial]:
    tried = _tuned(results, setting, Rule(period=60))
    return tried + [_with(tried[0], period=period) for period in (12, 240)]


def _diloco(results: Results, setting: Setting) -> list[Trial]:
    outer = [{"outer_rate": lr, "momentum": momentum} for lr, momentum in _OUTER]
    tried = _tuned(results, setting, Rule(period=60, outer_rate=0.8, momentum=0.7), outer)
    return tried + [_with(tried[0], period=period) for period in (12, 240)]


def _streaming(results: Results, setting: Setting) -> list[Trial]:
    """It lands as late as it can, since on these links its rounds are the limit."""
    coded = {"up": "int4+", "down": "int4+" if setting.sites > 2 else "exact", "fragments": 3}
    best = _diloco(results, setting)[0]
    return [_with(best, period=n, overlap=n // 3 - 1, **coded) for n in (12, 24, 48, 96)]


def _sparse(results: Results, setting: Setting) -> list[Trial]:
    """The fewer values the sites send, the fewer coincide, and the higher the best outer rate."""

    def by_outer_rate(trial: Trial) -> list[Trial]:
        ladder = [_with(trial, outer_rate=rate) for rate in _SPARSE_RATES]
        return walked(results, ladder, ladder.index(trial))

    rates = [{"outer_rate": rate} for rate in _SPARSE_RATES]
    decays = [{"error_decay": decay} for decay in (0.9, 0.99)]
    tried = _tuned(results, setting, Rule("SparseLoCo", period=30, top=128), rates, decays)
    others = [_with(tried[0], period=15, top=top) for top in (32, 128, 512)]
    tried += [each for other in others for each in by_outer_rate(other)]
    return [*tried, _with(tried[0], period=60)]


def _tuned(
    results: Results, setting: Setting, first: Rule, *stages: Iterable[dict[str, Any]]
) -> list[Trial]:
    """Each stage varies the best so far. Then come the betas that hsgd uses, and the rate."""
    tried = [Trial(setting, tuned_ddp(results, setting)[0].lr, first)]
    betas = {"forgetting_1": 2.0, "forgetting_2": 1 / setting.workers}
    for stage in *stages, [betas]:
        tried = ranked(results, [*tried, *(_with(tried[0], **own) for own in stage)])
    return ranked(results, [*tried, *by_rate(results, tried[0])])


def _with(trial: Trial, **changes: Any) -> Trial:
    return replace(trial, rule=replace(trial.rule, **changes))


PEERS = {
    DDP: tuned_ddp,
    POWER_SGD: _power_sgd,
    MUON: _muon,
    AVERAGER: _averager,
    DILOCO: _diloco,
    STREAMING: _streaming,
    SPARSE: _sparse,
}
