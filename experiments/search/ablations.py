"""What each part of the rule for slow links is worth: the loss with one thing changed at a time."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import Any

from experiments.common.long_tasks import DENOISING, LONG_TASKS, NARROW, STEPS
from experiments.common.reporting import parser_for, table
from experiments.common.tasks import LANGUAGE
from experiments.search.runs import Results
from experiments.search.trials import Rule, Setting, Trial


def rule_among(sites: int, per_site: int = 1) -> Rule:
    """What "auto" chooses for AdamW's betas of (0.9, 0.98), but for ``keep_norm``."""
    return Rule(
        period=60,
        overlap=14,
        fragments=4,
        up="rotated 2",
        down="rotated 2+" if sites > 2 else "exact",
        flatten=("mean",),
        inner_rate=sites**-0.5,
        decay=sites**-0.5,
        forgetting_1=2.0,
        forgetting_2=1 / (sites * per_site),
        outer_rate=0.8,
        momentum=0.7,
        adaptive=0.5,
    )


_USERS = {"inner_rate": 1.0, "decay": 1.0, "forgetting_1": 1.0, "forgetting_2": 1.0}
_EAGER = {"flatten": ("mean", "guess"), "stay": 0.0, "own_step": 1.0, "momentum_step": 1.0}
_ONE_BIT = {"up": "sign+", "down": "sign+", "period": 32, "overlap": 7}
#: These are tried on both tasks, and with ``keep_norm``.
_TRIED: dict[str, dict[str, Any]] = {
    "": {},
    ", and each part flattened too": {"flatten": ("part", "mean")},
    ", and the mean whitened by the parts' covariance": {"whitens": True},
    ", and half the outer rate where nothing is flattened": {"other_rate": 0.5},
    ", and an outer rate that rises": {"rising": 0.8},
    ", and a cautious outer step": {"caution": 0.4},
}
_LEADS = {f"`keep_norm`{name}": own | {"keep_norm": 1.0} for name, own in _TRIED.items()}
#: Changes to the rule among eight sites.
RULES: dict[str, dict[str, Any]] = {
    "nothing": {},
    "period 20, overlap 4": {"period": 20, "overlap": 4},
    "period 120": {"period": 120},
    "period 240": {"period": 240},
    "no overlap": {"overlap": 0},
    "overlap 29": {"overlap": 29},
    "overlap 44": {"overlap": 44},
    "overlap 29, eager": _EAGER | {"overlap": 29},
    "overlap 29, going on from 0.6 of the site's own change": {"overlap": 29, "stay": 0.6},
    "overlap 29, the momentum paid out along the steps (FedCM)": {"overlap": 29, "paid_out": 0.5},
    "one fragment, overlap 59": {"fragments": 1, "overlap": 59},
    "LACCO in its place": {"kind": "LACCO", "fragments": 1, "overlap": 0},
    "no codec": {"up": "exact", "down": "exact"},
    "no residual of the mean": {"down": "rotated 2"},
    "int4, at period 120, overlap 29": {
        "up": "int4+",
        "down": "int4+",
        "period": 120,
        "overlap": 29,
    },
    "signs with error feedback, at period 32, overlap 7": _ONE_BIT,
    "flattened after the second coding": {"flatten": ("result",)},
    "embeddings and the last layer flattened too": {"all_matrices": True},
    "no flat spectrum": {"flatten": ()},
    **_LEADS,
    "no adaptive rate": {"adaptive": 0.0},
    "no `scale_inner`": _USERS,
    "the user's inner rate and decay": {"inner_rate": 1.0, "decay": 1.0},
    "the user's β₁": {"forgetting_1": 1.0},
    "the user's β₂": {"forgetting_2": 1.0},
    "IsoLoCo's outer rate 1.8 and momentum 0.8, not adaptive": {
        "outer_rate": 1.8,
        "momentum": 0.8,
        "adaptive": 0.0,
    },
    "quarter periods in the first 300 steps, which the link could not carry": {
        "short_at_first": 300
    },
    "the same in the last 300": {"short_at_last": 300},
}
#: The task on which eight sites lose most, at a period of 96 and an overlap of 23.
ON_DENOISING: dict[str, dict[str, Any]] = {
    "nothing": {},
    "period 40, overlap 9": {"period": 40, "overlap": 9},
    "no overlap": {"overlap": 0},
    **_LEADS,
    "no codec": {"up": "exact", "down": "exact"},
    "no flat spectrum": {"flatten": ()},
    "momentum 0.82": {"momentum": 0.82},
    "outer rate 0.45": {"outer_rate": 0.45},
    "outer rate 1.3": {"outer_rate": 1.3},
    "0.15 of the user's rate": {"inner_rate": 0.15},
    "0.8 of the user's rate": {"inner_rate": 0.8},
}
#: Among 32 sites with batches of two, and among two with Muon. Both have ``keep_norm``.
ON_OTHERS: dict[str, dict[str, Any]] = {
    "nothing": {},
    "period 20, overlap 4": {"period": 20, "overlap": 4},
    "no codec": {"up": "exact", "down": "exact"},
    "outer rate 0.55": {"outer_rate": 0.55},
    "outer rate 1.15": {"outer_rate": 1.15},
}
#: Other numbers of sites, other timings and other lengths, to which the planner is fitted.
SITES = [(2, 20, 4), (2, 60, 14), (2, 60, 29), (2, 240, 14), (4, 60, 14), (16, 60, 14)]
SHORT = [(2, 20, 4), (2, 60, 14), (8, 20, 4), (8, 60, 14)]


def trials_of(steps: int) -> dict[str, Trial]:
    lr, eight = LONG_TASKS[NARROW].lr, Setting(NARROW, 8, steps=steps)
    found = {name: Trial(eight, lr, replace(rule_among(8), **own)) for name, own in RULES.items()}
    for length, cases in (steps, SITES), (steps // 4, SHORT):
        for sites, period, overlap in cases:
            name = f"{sites} sites, period {period}, overlap {overlap}, {length:,} steps"
            rule = replace(rule_among(sites), period=period, overlap=overlap)
            found[name] = Trial(Setting(NARROW, sites, steps=length), lr, rule)
    for name, own in ON_DENOISING.items():
        rule = replace(replace(rule_among(8), period=96, overlap=23), **own)
        setting = Setting(DENOISING, 8, steps=steps)
        found[f"denoising: {name}"] = Trial(setting, LONG_TASKS[DENOISING].lr, rule)
    # Each has the rate that is best for its DDP.
    others = {
        "32 sites": (Setting(NARROW, 32, steps=steps, batch=64), 0.032),
        "Muon": (Setting(LANGUAGE, 2, steps=steps, muon=True), 0.016),
    }
    for (case, (setting, lr)), (name, own) in product(others.items(), ON_OTHERS.items()):
        rule = replace(rule_among(setting.sites), period=68, overlap=20, keep_norm=1.0)
        found[f"{case}: {name}"] = Trial(setting, lr, replace(rule, **own))
    return found


def main(argv: Sequence[str] | None = None) -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--device", default="cpu", help="or an accelerator, such as cuda")
    parser.add_argument("--seeds", type=int, default=2)
    flags = parser.parse_args(argv)
    results = Results(flags.out / "search.jsonl", flags.device, compiled=not flags.quick)
    trials = trials_of(64 if flags.quick else STEPS)
    trials = dict([*trials.items()][:: 9 if flags.quick else 1])

    def ddp_beside(trial: Trial) -> Trial:
        return Trial(replace(trial.setting, sites=2, synchronous=True), trial.lr)

    def loss(trial: Trial) -> float:
        return statistics.fmean(results.final(replace(trial, seed=s)) for s in range(flags.seeds))

    for seed in range(flags.seeds):
        both = [*trials.values(), *map(ddp_beside, trials.values())]
        results.run(replace(trial, seed=seed) for trial in both)
    rows = [
        (name, f"{100 * (loss(t) / loss(ddp_beside(t)) - 1):+.1f}") for name, t in trials.items()
    ]
    print(table(["changed", "final loss over DDP's, %"], rows))
