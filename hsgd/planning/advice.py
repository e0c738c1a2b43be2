"""The change that should help a logged run most."""

from __future__ import annotations

import contextlib
import math
import re
from dataclasses import replace

import numpy as np

from hsgd.planning import from_log
from hsgd.planning.planner import plan
from hsgd.planning.workload import Workload
from hsgd.schedule.level import Level
from hsgd.telemetry import verdict
from hsgd.telemetry.findings import stragglers, totals_of
from hsgd.telemetry.run import RunLog
from hsgd.telemetry.verdict import Advice

#: The planner's own error is about this.
_LEAST_GAIN = 1.05
_LOADER = "loader = DataLoader(data, ..., num_workers=8, pin_memory=True, persistent_workers=True)"
_BALANCED = """batches = hsgd.BalancedBatches(optimizer, data, total=batch_size * world_size)
loader = DataLoader(data, batch_sampler=batches)"""


def advice_for(run: RunLog) -> Advice:
    if (cause := verdict.cause(run, totals_of(run))) is None:
        return Advice()
    found = Advice("For the planner's advice, give `hsgd plan` this run and the links' speeds.")
    with contextlib.suppress(ValueError):  # the log does not show them
        found = _across_sites(run, cause) if run.events("sites") else _planned(run)
    slow = stragglers(run)[0] if cause == verdict.STRAGGLER else None
    if cause == verdict.DATA or (slow and slow.cause != "computing"):
        text = "Load batches ahead, in more processes or from a faster disk:"
        return replace(found, text=text, code=_LOADER)
    if slow:
        text = "No other levels can make up for a slow worker. Give it smaller batches:"
        return replace(found, text=text, code=_BALANCED)
    return found


def _planned(run: RunLog) -> Advice:
    if run.about.get("workers") == 1:
        return Advice()
    network = from_log.network_of(run, None)
    workload = Workload(**from_log.workload_figures(run))
    best, own = (plan(network, workload, levels=e) for e in (None, from_log.levels_of(run)))
    exact = network.round_seconds(workload.model, [Level(1)] * len(network.tiers))
    all_reduce = len(run.ranks[0].steps) * (workload.step_seconds + exact)
    if own.cost < _LEAST_GAIN * best.cost:
        return Advice("The planner expects no other levels to do clearly better.", "", all_reduce)
    text = (
        f"With these levels, the planner expects the same loss {own.cost / best.cost:.3g} times as "
        f"soon, with workers computing {best.utilisation:.0%} of the time. "
        "Use this in place of your HSGD line:"
    )
    levels = re.sub(r"\b(?=[A-Z]\w+\()", "hsgd.", repr(best.levels))  # only hsgd is imported
    return Advice(text, f"optimizer = hsgd.HSGD(optimizer, {levels}, model=model)", all_reduce)


def _across_sites(run: RunLog, cause: str) -> Advice:
    """The rule is the run's, but each site may retime its own rounds."""
    if cause != verdict.LINK:
        return Advice("The rounds across sites cost little: leave the levels as they are.")
    *inner, last = from_log.hierarchy_of(run).levels
    rounds = [e["round_seconds"][-1] for e in run.events("usage") if e["round_seconds"][-1]]
    if not rounds:
        raise ValueError("no round has been timed")
    step = from_log.workload_figures(run)["step_seconds"]
    overlap = math.ceil(1.2 * float(np.median(rounds)) / step)
    unit = math.lcm(1, *(int(p) for each in inner for p in np.ravel(each.period)))
    period = max(int(np.max(last.period)), (overlap // unit + 1) * unit * last.fragments)
    text = (
        f"A round across sites takes about {overlap} steps. Hide it, with these in the last level:"
    )
    return Advice(text, f"hsgd.Level({period}, overlap_steps={overlap}, ...)")
