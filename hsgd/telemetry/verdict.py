"""What limits a run, and what it has saved, in words."""

from __future__ import annotations

from dataclasses import dataclass

from hsgd.schedule.numbers import duration
from hsgd.telemetry.findings import Totals, stragglers, totals_of
from hsgd.telemetry.run import RunLog
from hsgd.telemetry.site_time import Spent, slow_sites, spent_by_site, total
from hsgd.telemetry.sites_run import SitesRun, from_logs, has_rounds

#: Below this share of the time, nothing but computing counts as the limit.
_WORTH_NAMING = 0.1
LINK, STRAGGLER, DATA, COMPUTE = "the link", "a straggler", "its data loading", "computing"
SITES, INSIDE = "waiting for other sites", "the rounds inside its sites"


@dataclass(frozen=True)
class Advice:
    text: str = ""
    code: str = ""
    #: What the run's steps would have taken with an all-reduce in each, by the planner.
    all_reduce_seconds: float | None = None


def seen_across_sites(run: RunLog | SitesRun) -> SitesRun | None:
    """Return the run across sites to judge by, unless a log's own workers are the better guide."""
    if isinstance(run, SitesRun):
        return run
    if not has_rounds(run):
        return None
    whole = from_logs(run.name, [run])
    has_straggler = stragglers(run) and cause(run, totals_of(run)) == STRAGGLER
    return None if has_straggler else whole


def cause_across(run: SitesRun) -> str | None:
    """Name what limits a run across sites, by the time of all sites together."""
    if not sum(spent := _shares(run)):
        return None
    shares = {DATA: spent.data, INSIDE: spent.inside, SITES: spent.waiting, LINK: spent.link}
    worst = max(shares, key=shares.__getitem__)
    return worst if shares[worst] >= _WORTH_NAMING else COMPUTE


def limit_across(run: SitesRun) -> tuple[str, str]:
    """A heading, and the evidence."""
    if (found := cause_across(run)) is None:
        return "No round has been timed yet.", ""
    spent, by_site = _shares(run), spent_by_site(run.points)
    who = "Its sites spend" if len(by_site) > 1 else f"Site {run.sites[0]} spends"
    evidence = (
        f"{who} {spent.compute:.0%} of the time computing, {spent.waiting:.0%} waiting for other "
        f"sites, and {spent.link:.0%} on the link"
    )
    if found in (DATA, INSIDE):
        kind = "data" if found == DATA else "inside"
        worst = max(by_site, key=lambda site: getattr(by_site[site].shares(), kind))
        evidence += f". {getattr(spent, kind):.0%} goes to {found}, most of all at site {worst}"
    elif found == SITES and (slow := slowest(run)):
        found = "a slow site" if len(slow) == 1 else "slow sites"
        evidence += f". Most of the waiting is for {' and '.join(f'site {name}' for name in slow)}"
    elif found == SITES:
        evidence += ". No site is the last one throughout"
    return f"This run is limited by {found}.", f"{evidence}."


def slowest(run: SitesRun) -> list[str]:
    """Name the few sites that the others have mostly waited for, if there are such."""
    sites = max((row.sites for point in run.points for row in point.sites.values()), default=1)
    return slow_sites(run.points, sites)


def _shares(run: SitesRun) -> Spent:
    return total(spent_by_site(run.points).values()).shares()


def cause(run: RunLog, totals: Totals) -> str | None:
    if not sum(totals.phases):
        return None
    _, data, peers, link = (each / sum(totals.phases) for each in totals.phases)
    shares = {DATA: data, STRAGGLER: peers, LINK: link}
    if slow := stragglers(run):
        if slow[0].cause != "computing":  # its wait for data is what the others wait for
            shares |= {STRAGGLER: peers + data, DATA: 0}
    else:  # with equal workers, the last to arrive is held up by its earlier rounds, or by chance
        shares |= {STRAGGLER: 0, LINK: link + min(peers, link)}
    worst = max(shares, key=shares.__getitem__)
    return worst if shares[worst] >= _WORTH_NAMING else COMPUTE


def limit(run: RunLog, totals: Totals) -> tuple[str, str]:
    """A heading, and the evidence."""
    if (found := cause(run, totals)) is None:
        return "This log has no timed steps.", "Attach a Monitor to see what limits the run."
    compute, data, peers, link = (each / sum(totals.phases) for each in totals.phases)
    evidence = f"Workers compute {compute:.0%} of the time"
    if found == STRAGGLER:
        slow = stragglers(run)[0]
        evidence += f", and wait {peers:.0%} for each other. Worker {slow.worker} is the slowest"
    elif found == DATA:
        evidence += f", and wait {data:.0%} for batches"
    elif found == LINK:
        evidence += f", and spend {link + peers:.0%} in rounds"
    elif peers >= _WORTH_NAMING:
        evidence += f", and wait {peers:.0%} for each other, with none slower than the rest"
    return f"This run is limited by {found}.", f"{evidence}."


def saving(run: RunLog, totals: Totals, advice: Advice) -> str:
    """In a ring, each of the outermost level's children sends 2(n-1)/n gradients a step."""
    if not (run.events("levels") and run.workers and totals.sent and totals.sent[-1]):
        return ""
    levels, workers = run.events("levels")[-1]["levels"], run.about["workers"]
    steps, sizes = len(run.ranks[0].steps), [each.about["model_bytes"] for each in run.ranks]
    children = len(levels[-2]["groups"]) if len(levels) > 1 else workers
    if run.events("sites"):
        workers *= max(len(each["lateness"]) for each in run.events("sites"))
    # Over the ranks whose logs were found, as the bytes that were sent are.
    theirs = steps * sum(sizes) / run.about["workers"] * children * 2 * (workers - 1) / workers
    if not theirs:
        return ""
    times = theirs / totals.sent[-1]
    words = (
        f"Training sent {amount(totals.sent[-1], 'B')} at the outermost level. An all-reduce at "
        f"every step would have sent {amount(theirs, 'B')}, "
        f"{times:,.{int(times < 10)}f} times as much."
    )
    if advice.all_reduce_seconds:
        took = duration(sum(totals.phases) / len(run.workers))
        words += (
            f" These steps took {took}, and with that all-reduce, not overlapped, would take an "
            f"estimated {duration(advice.all_reduce_seconds)}."
        )
    return words


def amount(value: float, unit: str) -> str:
    from matplotlib.ticker import EngFormatter  # slow to load

    return EngFormatter(unit, places=1)(value)
