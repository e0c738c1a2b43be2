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
from hsgd.telemetry.run import RunLog, reading
from hsgd.telemetry.site_time import link_seconds, spent_by_site, waited_for
from hsgd.telemetry.sites_run import SitesRun
from hsgd.telemetry.verdict import Advice

#: The planner's own error is about this.
_LEAST_GAIN = 1.05
#: Rounds vary, so an overlap should be this many times the usual one.
_MARGIN = 1.2
_LOAD_AHEAD = "Load batches ahead, in more processes or from a faster disk:"
_LOADER = "loader = DataLoader(data, ..., num_workers=8, pin_memory=True, persistent_workers=True)"
_BALANCED = """batches = hsgd.BalancedBatches(optimizer, data, total=batch_size * world_size)
loader = DataLoader(data, batch_sampler=batches)"""


def advice_for(run: RunLog | SitesRun) -> Advice:
    found = Advice("For the planner's advice, give `hsgd plan` this run and the links' speeds.")
    if (whole := verdict.seen_across_sites(run)) is not None:
        with contextlib.suppress(ValueError), reading(run.name):  # the log does not show them
            found = _across_sites(whole)
        return found
    assert isinstance(run, RunLog)
    if (cause := verdict.cause(run, totals_of(run))) is None:
        return Advice()
    with contextlib.suppress(ValueError):
        found = Advice() if run.about.get("site") else _planned(run)
    slow = stragglers(run)[0] if cause == verdict.STRAGGLER else None
    if cause == verdict.DATA or (slow and slow.cause != "computing"):
        return replace(found, text=_LOAD_AHEAD, code=_LOADER)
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


def _across_sites(run: SitesRun) -> Advice:
    """The rule is the run's, but each site may retime its own rounds."""
    if (cause := verdict.cause_across(run)) is None:
        return Advice()
    if cause == verdict.LINK:
        return _against_the_link(run)
    if cause == verdict.DATA:
        return Advice(_LOAD_AHEAD, _LOADER)
    if cause == verdict.INSIDE:
        return Advice("Give `hsgd report` that site's logs for stragglers, and `hsgd plan` too.")
    if cause == verdict.COMPUTE:
        return Advice("The rounds across sites cost little: leave the levels as they are.")
    if not (slow := verdict.slowest(run)):
        return Advice("Turns vary in length. A longer period or overlap evens that out.")
    rows = (row for point in run.points for row in point.sites.values() if row.slowest in slow)
    lost = sum(row.seconds.get("absent", 0.0) for row in rows)
    if lost > waited_for(run.points).total() / 2:
        return Advice(
            "A site that falls silent costs the others one grace. Have it call close() before it "
            "ends, or give the sites a shorter grace."
        )
    return Advice(
        "A faster link would not help. Give a slow site a shorter period or smaller batches, so "
        "that its turns take as long as the others'."
    )


def _against_the_link(run: SitesRun) -> Advice:
    """For the site that loses most to the link."""
    by_site = spent_by_site(run.points)
    site = max(by_site, key=lambda name: by_site[name].shares().link)
    *inner, last = run.about[site]["levels"]
    overlap, fragments = (last["options"].get(*e) for e in (("overlap_steps", 0), ("fragments", 1)))
    spent, steps = by_site[site], sum(row.steps for row in run.rows(site))
    rounds = [link_seconds(point) for point in run.points if site in point.sites]
    if not (steps and spent.compute and any(rounds)):
        raise ValueError("no round has been timed")
    usual = float(np.median(rounds)) * steps / (spent.compute + spent.data + spent.inside)
    needed, period = math.ceil(_MARGIN * usual), max(last["periods"])
    takes = f"A round across sites takes about {max(round(usual), 1):,} of site {site}'s steps"
    if needed <= overlap:
        text = (
            f"{takes}, which its overlap of {overlap} covers. The time goes to starting and "
            "landing rounds, and to the slowest of them. Hold fewer, with this last level:"
        )
        return Advice(text, f"hsgd.Level({2 * period}, overlap_steps={overlap}, ...)")
    unit = math.lcm(1, *(each for level in inner for each in level["periods"]))
    period = max(period, (needed // unit + 1) * unit * fragments)
    hidden = f", and its overlap is {overlap}" if overlap else ""
    text = f"{takes}{hidden}. Hide it, with these in the last level:"
    return Advice(text, f"hsgd.Level({period}, overlap_steps={needed}, ...)")
