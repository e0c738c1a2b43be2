"""The guard against bad sites: its false alarms in sound runs, and what it saves in sick ones."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from experiments.benchmarks.bad_sites import runs
from experiments.benchmarks.bad_sites.runs import Setting
from experiments.common.reporting import Target, kept, parser_for, table, target_table
from experiments.common.tasks import FINE_TUNING, IMAGES, LANGUAGE, TASKS

Outcome = Callable[[Setting], dict[str, Any]]
#: Any two choices of the optimizer, the rule and the number of sites meet in one of these.
_SOUND: list[dict[str, Any]] = [
    {"sites": 2, "optimizer": "AdamW", "late": True},
    {"sites": 3, "optimizer": "AdamW", "streams": True, "slow": True},
    {"sites": 3, "optimizer": "SGD", "slow": True},
    {"sites": 2, "optimizer": "SGD", "streams": True, "late": True},
]
#: The two quickest tasks also have a sick site under the other choices.
_QUICKEST = f"{LANGUAGE}, narrow", IMAGES


def sick_settings(task: str, steps: int) -> Iterator[Setting]:
    """Two sites are the hardest case, since neither has a majority."""
    faults = [runs.HIGH_RATE, runs.LATE_HIGH_RATE, runs.WEIGHTS]
    faults += [runs.STATISTICS] * runs.has_statistics(task, steps)
    yield from (Setting(task, steps, fault=fault) for fault in faults)
    for fault in faults if task in _QUICKEST else ():
        yield Setting(task, steps, sites=3, optimizer="SGD", streams=True, fault=fault)


def sound_row(task: str, steps: int, outcome: Outcome) -> tuple[str, int, int, str]:
    found = [outcome(Setting(task, steps, **choices)) for choices in _SOUND]
    alarms = sum(sum(each["left out"].values()) for each in found)
    closest = max(each["closest"] for each in found)
    return task, sum(each["parts"] for each in found), alarms, f"{closest:.0%}"


def sick_row(setting: Setting, outcome: Outcome) -> tuple[Any, ...]:
    three = setting, replace(setting, guarded=False), setting.alone()
    losses = (f"{outcome(each)['loss']:.4g}" for each in three)
    left_out, sick = outcome(setting)["left out"], "abc"[setting.sites - 1]
    alarms = sum(count for site, count in left_out.items() if site != sick)
    run = f"{setting.sites} sites, {setting.optimizer}{', one bit' * setting.streams}"
    return setting.task, run, setting.fault, *losses, left_out.get(sick, 0), alarms


def main(argv: Sequence[str] | None = None) -> None:
    flags = parser_for(__doc__).parse_args(argv)

    def outcome(setting: Setting) -> dict[str, Any]:
        return kept(flags.out / "bad_sites", setting, functools.partial(runs.outcome_of, setting))

    tasks, steps = (_QUICKEST[:1], 12) if flags.quick else (sorted(TASKS, key=_cost), 48)
    sound, sick = [], []
    for task in tasks:
        sound.append(sound_row(task, steps, outcome))
        settings = [*sick_settings(task, steps)][: 1 if flags.quick else None]
        sick += [sick_row(setting, outcome) for setting in settings]
    print(table(["task", "parts", "false alarms", "closest to the limit"], sound))
    losses = "loss with the guard", "without", "of the sound sites alone"
    print(table(["task", "run", "one site has", *losses, "its parts left out", "others'"], sick))
    alarms = sum(row[2] for row in sound) + sum(row[-1] for row in sick)
    print(target_table([Target("false alarms", alarms, at_most=0)]))


def _cost(task: str) -> int:
    return (task not in _QUICKEST) + (task == FINE_TUNING)
