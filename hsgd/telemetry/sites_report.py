"""The report's sections for a run across sites: one curve, and the sites beneath it."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime, timezone
from typing import Any

import numpy as np

from hsgd.schedule.numbers import SITE_NAME, duration
from hsgd.telemetry import charts
from hsgd.telemetry.curve import Point, divergence_in, values_of
from hsgd.telemetry.markup import NONE, image, legend, note, panel, swatch, table, tag
from hsgd.telemetry.site_time import spent_by_site, spent_in, total, waited_for
from hsgd.telemetry.sites_run import SitesRun, began_at, evaluated
from hsgd.telemetry.verdict import amount

_SPENT = "computing", "waiting for data", "rounds inside a site", "waiting for sites", "the link"
_MOST_CURVES, _MOST_SITES, _MOST_ORDERS, _COLUMNS = 12, 64, 40, 300


def facts(run: SitesRun) -> dict[str, str]:
    """Fill the run's column in the table at the top."""
    found, curve = {"sites": f"{len(run.sites):,}"}, run.curve()
    if not (timed := [point for point in run.points if point.time is not None]):
        return found
    last = max(curve or timed, key=lambda point: point.round)
    found |= {"rounds": f"{timed[-1].round:,}", "steps": f"{last.steps:,}"}
    found |= {"samples": f"{last.samples:,}"} if last.samples else {}
    found["began"] = _date(run.began)
    found["time"] = duration(max(point.time or 0 for point in timed) - run.began)
    means = {name: value for point in curve for name, value in point.mean.items()}
    found |= {f"last {name}": _figure(means[name]) for name in _first(means)}
    newest = evaluated(curve)
    found |= {f"last {name}, evaluated": _figure(newest[name]) for name in _first(newest)}
    shares = total(spent_by_site(run.points).values()).shares()
    found |= {name: f"{s:.1%}" for name, s in zip(_SPENT, shares, strict=True) if s > 5e-4}
    sent = sum(row.sent for point in timed for row in point.sites.values())
    return found | {"uploaded by the sites' first ranks": amount(sent, "B")}


def curves(runs: Sequence[SitesRun]) -> Iterator[str]:
    """Draw each run's mean loss against steps, samples and time, and its other figures."""
    kept, panels = [run.curve() for run in runs], list[str]()
    dropped = [point for run in runs for point in run.points if point.is_abandoned]
    names = _first(dict.fromkeys(name for curve in kept for point in curve for name in point.mean))
    unit, seconds = _time_unit(runs)
    has_samples = any(point.samples for curve in kept for point in curve)

    def draw(title: str, kind: str, name: str, axis: str) -> None:
        lines, grey = [], []
        for at, run in enumerate(runs):
            began = run.began
            lines.append((at, *_line(kept[at], kind, name, axis, began, seconds)))
            grey += [_line(each, kind, name, axis, began, seconds) for each in _abandoned(run)]
        label = unit if axis == "time" else axis
        panels.append(panel(title, charts.lines(lines, label, logarithmic=True, grey=grey)))

    for name in names:
        axes = ["steps", *["samples"] * has_samples, "time"] if name == "loss" else ["steps"]
        for axis in axes:
            draw(f"{name}, by {axis}" if name == "loss" else name, "mean", name, axis)
    for name in _first(evaluated([point for curve in kept for point in curve])):
        draw(f"{name}, evaluated", "evaluated", name, "steps")
    measured = [[*filter(None, map(divergence_in, curve))] for curve in kept]
    for side, where in (("upward", "between sites"), ("downward", "inside sites")):
        rows = [np.array([(e["step"], e[side]) for e in each], float) for each in measured]
        lines = [(at, each[:, 0], each[:, 1]) for at, each in enumerate(rows) if len(each)]
        if any(np.nan_to_num(values).any() for _, _, values in lines):
            title = f"{side} divergence ({where})"
            panels.append(panel(title, charts.lines(lines, "steps", logarithmic=True)))
    yield f'<div class="charts">{"".join(panels)}</div>'
    remarks = {
        "A curve is the sites' mean in each round, weighted as their changes are.": bool(names),
        "No loss was logged: call monitor.log(loss=loss) in each step.": "loss" not in names,
        "Samples are counted only with SharedBatches.": "loss" in names and not has_samples,
        "Rounds that a rewind has abandoned are grey, and cut off at the top.": bool(dropped),
        "Divergence includes minibatch noise.": any(measured),
    }
    yield note(" ".join(remark for remark, applies in remarks.items() if applies))


def sites(run: SitesRun) -> Iterator[str]:
    """Show each site's loss and time on the run's one time axis, and list the sites."""
    if not run.sites:
        yield note("No site has published a round yet. Sites of earlier releases publish none.")
        return
    waits, (unit, seconds), began = waited_for(run.points), _time_unit([run]), run.began
    rows = {site: run.rows(site) for site in run.sites}
    ranked = sorted(rows, key=lambda site: (-waits[site], -sum(row.steps for row in rows[site])))
    shown = sorted(ranked[:_MOST_SITES], key=_in_natural_order)
    is_coloured = len(shown) <= len(charts.RUN_COLOURS)
    losses = []
    for site in shown:
        own = [(row.time - began, values_of(row).get("loss")) for row in rows[site]]
        times, values = np.array(own, float).T
        starts = [began_at(row) - began for row in rows[site]]
        # A line breaks where its site was away for longer than it then worked.
        gaps = np.flatnonzero(starts[1:] - times[:-1] > (times - starts)[1:]) + 1
        losses.append((np.insert(times, gaps, np.nan) / seconds, np.insert(values, gaps, np.nan)))
    end = max(max(row.time for own in rows.values() for row in own) - began, 1e-3)
    if any(np.isfinite(values).any() for _, values in losses):
        yield tag("h3", "Each site's loss")
        if is_coloured:
            yield legend(swatch(*each) for each in zip(charts.RUN_COLOURS, shown, strict=False))
        yield image("each site's loss", charts.site_lines(losses, end / seconds, unit, is_coloured))
    yield tag("h3", "Each site's time")
    yield legend(swatch(*each) for each in zip(charts.SPENT_COLOURS, _SPENT, strict=True))
    labels = [site[:24] if re.fullmatch(SITE_NAME, site) else "?" for site in shown]
    refused = [
        ((row.time - began) / seconds, at)
        for at, site in enumerate(shown)
        for row in rows[site]
        if row.left_out is not None
    ]
    shares = _time_shares(run, shown, np.linspace(began, began + end, _COLUMNS + 1))
    yield image(
        "each site's time", charts.site_timeline(labels, shares, end / seconds, unit, refused)
    )
    crosses = " A cross marks a round that left the site's part out." * bool(refused)
    yield note(f"Where its row is blank, a site was away or paused.{crosses}")
    yield _table(run, shown, waits)
    for site in shown:
        for row in [row for row in rows[site] if row.left_out is not None][-1:]:
            yield tag("p", f"Site {site} was last left out in round {row.round:,}: {row.left_out}.")
    if len(shown) < len(rows):
        yield note(f"{len(shown)} of {len(rows):,} sites are shown, those most waited for first.")


def history(run: SitesRun) -> Iterator[str]:
    """List the orders that the run was given."""
    if run.orders:
        latest = f": the last {_MOST_ORDERS}" * (len(run.orders) > _MOST_ORDERS)
        yield tag("h2", f"History{latest}")
        rows = []
        for order in run.orders[-_MOST_ORDERS:]:
            to = "to round" if order.verb == "rewind" else "of"
            target = order.site or ("" if order.to is None else f"{to} {order.to:,}")
            round_ = "pending" if order.round is None else f"{order.round or NONE}"
            rows.append([_date(order.time.timestamp()), round_, f"{order.verb} {target}".strip()])
        yield table(["when", "from round", "order"], rows)


def _table(run: SitesRun, shown: Sequence[str], waits: Counter[str]) -> str:
    spent, lines = spent_by_site(run.points), []
    for site in shown:
        rows, shares = run.rows(site), spent[site].shares()
        steps, busy = sum(row.steps for row in rows), spent[site].compute + spent[site].data
        losses = [values_of(row)["loss"] for row in rows if "loss" in row.values]
        lines.append(
            [
                site,
                run.about.get(site, {}).get("workers", NONE),
                f"{rows[0].first_round:,} to {rows[-1].round:,}",
                f"{steps:,}",
                duration(busy / steps) if steps else NONE,
                _figure(losses[-1]) if losses else NONE,
                *(f"{share:.0%}" for share in (shares.compute, shares.waiting, shares.link)),
                duration(waits[site]) if waits[site] else NONE,
            ]
        )
    header = ["site", "workers", "rounds", "steps", "a step", "last loss", "computing", "waiting"]
    return table([*header, "link", "cost the others"], lines)


def _time_shares(run: SitesRun, shown: Sequence[str], edges: Any) -> Any:
    """By site, column and kind, the share of the column's time."""
    knots = {site: [(edges[0], np.zeros(len(_SPENT)))] for site in shown}
    for point in run.points:
        for site, spent in spent_in(point).items():
            if site in knots:
                (since, so_far), row = knots[site][-1], point.sites[site]
                # A pause follows a round, and so comes first in the next one's row.
                start = max(since, row.time - sum(spent))
                # A record's time is its writer's, so a short gap says nothing.
                start = since if start - since < sum(spent) and len(knots[site]) > 1 else start
                knots[site] += [(start, so_far), (max(start, row.time), so_far + spent)]
    found = []
    for own in knots.values():
        times, totals = [time for time, _ in own], np.array([so_far for _, so_far in own])
        found.append(np.diff([np.interp(edges, times, column) for column in totals.T]).T)
    seconds = np.array(found)
    return seconds / np.maximum(seconds.sum(2, keepdims=True), edges[1] - edges[0])


def _line(
    points: Sequence[Point], kind: str, name: str, axis: str, began: float, seconds: float
) -> tuple[Any, Any]:
    known = [point for point in points if name in getattr(point, kind)]
    x = np.array([getattr(point, axis) for point in known], float)
    # Sites' clocks may differ, but the curve must not run backwards.
    x = np.fmax.accumulate(x - began) / seconds if axis == "time" else x
    return x, np.array([getattr(point, kind)[name] for point in known], float)


def _abandoned(run: SitesRun) -> list[list[Point]]:
    """Split the abandoned rounds into unbroken stretches."""
    stretches: list[list[Point]] = [[]]
    for point in run.points:
        if stretches[-1] and (not point.is_abandoned or point.steps < stretches[-1][-1].steps):
            stretches.append([])
        if point.is_abandoned:
            stretches[-1].append(point)
    return [stretch for stretch in stretches if stretch]


def _time_unit(runs: Sequence[SitesRun]) -> tuple[str, float]:
    spans = (max((p.time or 0 for p in run.points), default=0) - run.began for run in runs)
    longest, units = max(spans), [("days", 86_400.0), ("hours", 3600.0), ("minutes", 60.0)]
    return next((unit for unit in units if longest >= 5 * unit[1]), ("seconds", 1.0))


def _first(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: name != "loss")[:_MOST_CURVES]


def _in_natural_order(name: str) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def _figure(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.4g}"


def _date(seconds: float) -> str:
    return (
        f"{datetime.fromtimestamp(min(max(seconds, 0), 2**35), timezone.utc):%Y-%m-%d %H:%M:%S} UTC"
    )
