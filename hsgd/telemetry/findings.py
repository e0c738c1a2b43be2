"""What a run's logs add up to: totals, timelines and stragglers."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import groupby, zip_longest
from typing import NamedTuple

import numpy as np

from hsgd.telemetry import energy
from hsgd.telemetry.log import Record
from hsgd.telemetry.run import RunLog, Table

#: A straggler is this much slower than the others throughout, or for a tenth of the run on end.
_SLOW_THROUGHOUT, _SLOW_FOR_A_WHILE = 1.2, 2.0


@dataclass(frozen=True)
class Totals:
    """Over all ranks. Figures that were not measured are 0.

    Attributes:
        phases: the seconds of each phase.
        rounds, sent: the first worker's rounds, and the bytes sent, by level with the innermost
            first.
        evaluation: the bytes beside those, for ``averaged()`` and measurements. Logs of earlier
            releases do not tell.
        paused: the seconds spent in pauses.
    """

    steps: int
    seconds: float
    phases: list[float]
    rounds: list[int]
    sent: list[int]
    evaluation: int
    paused: float
    flops: float
    joules: float
    energy_sources: list[str]
    co2_grams: float
    density: float | None


def totals_of(run: RunLog) -> Totals:
    timed = [each.steps for each in run.workers.values()]
    tables = [*timed, *run.ranks[0].curves.values()]
    steps, seconds = (max((t[:, at].max(initial=0) for t in tables), default=0) for at in (0, 1))
    sent = _by_level([training_bytes(each) for each in run.usage()])
    evaluation = sum(sum(each.get("measuring_bytes", ())) for each in run.usage())
    for summary in run.events("summary")[-1:] if not sent else ():
        sent = [int(level["bytes"]) for level in summary["levels"]]
    flops = joules = co2 = 0.0
    for rank in run.ranks:
        usage = rank.events["usage"]
        per_step = next(filter(None, (each["flops_per_step"] for each in reversed(usage))), 0)
        own = sum(each["joules"] or 0 for each in usage)
        flops, joules = flops + per_step * len(rank.steps), joules + own
        co2 += energy.grams_of_co2(own, rank.about.get("carbon_intensity") or 0)
    return Totals(
        int(steps),
        float(seconds),
        np.sum([each[:, 2:].sum(0) for each in timed], axis=0).tolist() if timed else [],
        _by_level([each["rounds"] for each in run.events("usage")]),
        sent,
        int(evaluation),
        sum(each.seconds for each in pauses(run)),
        flops,
        joules,
        sorted({str(each.about["energy"]) for each in run.ranks if each.about.get("energy")}),
        co2,
        energy.density(flops, sum(sent) + evaluation, joules, sum(map(len, timed))),
    )


def training_bytes(usage: Record) -> list[int]:
    pairs = zip_longest(usage["bytes"], usage.get("measuring_bytes", ()), fillvalue=0)
    return [sent - measuring for sent, measuring in pairs]


class Pause(NamedTuple):
    step: int
    reason: str
    seconds: float


def pauses(run: RunLog) -> list[Pause]:
    """One that has not ended has 0 seconds."""
    found, events = [], run.events("pause")
    for begun, following in zip_longest(events, events[1:]):
        if begun["reason"] is not None:
            ended = following is not None and following["reason"] is None
            seconds = following["seconds"] - begun["seconds"] if ended else 0.0
            found.append(Pause(begun["step"], begun["reason"], seconds))
    return found


def binned(rows: Table, last_step: float, bins: int) -> Table:
    """The mean row in each of ``bins`` stretches of steps; NaN where there is none."""
    rows = rows[np.isfinite(rows).all(1) & (rows[:, 0] >= 0)]
    index = np.clip((rows[:, 0] - 1) * bins // max(last_step, 1), 0, bins - 1).astype(int)
    sums = np.stack([np.bincount(index, column, bins) for column in rows.T], axis=1)
    counts = np.bincount(index, minlength=bins)[:, None]
    return np.divide(sums, counts, out=np.full(sums.shape, np.nan), where=counts > 0)


class Straggler(NamedTuple):
    worker: int
    times_slower: float
    cause: str
    #: The steps between which, if not throughout.
    stretch: tuple[int, int] | None


def stragglers(run: RunLog) -> list[Straggler]:
    """By the time in computing and waiting for data, against the other workers' median."""
    workers = run.workers
    if len(workers) < 2:
        return []
    last = max(each.steps[:, 0].max() for each in workers.values())
    bins = int(np.clip(last // 10, 1, 50))
    # The first steps are slow by chance.
    own = (each.steps[min(3, len(each.steps) - 1) :] for each in workers.values())
    tables = np.stack([binned(each, last, bins) for each in own])
    found = []
    for at, worker in enumerate(workers):
        others = np.ma.masked_invalid(np.delete(tables[..., 2:4], at, axis=0))
        usual, mine = np.ma.median(others, axis=0).filled(np.nan), tables[at, :, 2:4]
        shared = np.flatnonzero(np.isfinite(usual + mine).all(1) & (usual.sum(1) > 0))
        ratios = mine[shared].sum(1) / usual[shared].sum(1)
        runs = groupby(zip(shared, ratios, strict=True), lambda e: e[1] >= _SLOW_FOR_A_WHILE)
        longest = max(([b for b, _ in e] for slow, e in runs if slow), key=len, default=[])
        throughout = len(shared) and np.median(ratios) >= _SLOW_THROUGHOUT
        if throughout or len(longest) >= max(bins / 10, 2):
            part = shared if throughout else longest
            excess = (mine[part] - usual[part]).sum(0)
            ends = int(part[0] * last / bins) + 1, int((part[-1] + 1) * last / bins)
            cause = "computing" if excess[0] >= excess[1] else "waiting for data"
            times = float(mine[part].sum() / usual[part].sum())
            found.append(Straggler(worker, times, cause, None if throughout else ends))
    return sorted(found, key=lambda each: -each.times_slower)


def _by_level(rows: list[list[int]]) -> list[int]:
    """Levels are matched from the outermost."""
    return [int(sum(each)) for each in zip_longest(*map(reversed, rows), fillvalue=0)][::-1]
