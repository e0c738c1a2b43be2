"""Checking a run's records against the updates that its processes have logged."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from experiments.common.fleet import Event
from experiments.common.pretraining import Run, rate_at
from hsgd.sampling.order import samples_at


class Audit(NamedTuple):
    """Rates are compared in units of the schedule's change over one period, at that point.

    Attributes:
        missing: the samples that are in no committed update, and ``repeated`` those in several.
        redone: the samples of updates that no record has committed.
        unfounded: the parts that name other samples than any run of their site's updates has.
        rate_gap: the largest difference between two consecutive updates, whichever sites made them.
        rate_error: an update's largest distance from the schedule, at the run's true progress.
    """

    missing: int
    repeated: int
    redone: int
    unfounded: int
    rate_gap: float
    rate_error: float


def audit(updates: Sequence[Event], records: Sequence[dict[str, Any]], run: Run) -> Audit:
    """The records only say which updates count. Samples and rates come from the updates."""
    parts = [part for record in records for part in record["parts"] if part.get("new_steps")]
    found = [_updates_behind(part, updates, run) for part in parts]
    committed = sorted(itertools.chain(*found), key=lambda update: update["time"])
    counts = Counter(sample for update in committed for sample in update["samples"])
    sizes = np.array([len(update["samples"]) for update in committed])
    progress = (sizes.cumsum() - sizes) / run.samples
    rates = np.array([update["rate"] for update in committed])
    schedule = np.vectorize(rate_at)
    change = _change_within(schedule, progress, run.period / records[-1]["totals"]["steps"])
    lost = {id(update) for update in updates} - {id(update) for update in committed}
    return Audit(
        missing=len(set(range(run.samples)) - set(counts)),
        repeated=sum(count > 1 for count in counts.values()),
        redone=sum(len(update["samples"]) for update in updates if id(update) in lost),
        unfounded=found.count([]),
        rate_gap=float((abs(np.diff(rates)) / change[1:]).max()),
        rate_error=float((abs(rates - schedule(progress)) / change).max()),
    )


def _updates_behind(part: dict[str, Any], updates: Sequence[Event], run: Run) -> list[Event]:
    """Find the consecutive updates of the part's site that have trained on just its samples.

    A restarted site may draw again what it had lost, so the search begins at the end.
    """
    places = [at for spans in part["trained"].values() for span in spans for at in range(*span)]
    named = set(samples_at(np.array(places, np.int64), run.samples, run.seed))
    own, count = [update for update in updates if update["site"] == part["site"]], part["new_steps"]
    for first in reversed(range(len(own) - count + 1)):
        if own[first]["samples"][0] in named:
            turn = own[first : first + count]
            if {sample for update in turn for sample in update["samples"]} == named:
                return turn
    return []


def _change_within(
    schedule: Callable[[np.ndarray], np.ndarray], progress: np.ndarray, period: float
) -> np.ndarray:
    """The larger of the schedule's changes over the periods before and after each point."""
    before, after = (schedule((progress + shift).clip(0, 1)) for shift in (-period, period))
    return np.maximum(abs(before - schedule(progress)), abs(after - schedule(progress)))
