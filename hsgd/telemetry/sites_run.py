"""A run across sites as a whole, from its store or from its sites' logs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hsgd.telemetry.curve import Point, curve_of
from hsgd.telemetry.rounds import Measured, Row, Values
from hsgd.telemetry.run import RunLog, reading

#: The parts of ``Row.seconds`` that add up to a site's time.
_SPENT = "compute", "data", "peers", "inside", "across", "paused"


@dataclass
class SitesRun:
    """What a report or a plan knows of a run across sites.

    Attributes:
        about: by site, its workers, model and levels.
        logs: by site, its workers' logs, where those were given.
        orders: the run's history, as ``Run.history`` gives it.
    """

    name: str
    points: list[Point] = field(repr=False)
    about: dict[str, dict[str, Any]] = field(repr=False)
    logs: dict[str, RunLog] = field(default_factory=dict, repr=False)
    orders: Sequence[Any] = ()

    @property
    def sites(self) -> list[str]:
        """The names of those that have any rounds, in order."""
        return sorted({site for point in self.points for site in point.sites})

    @property
    def began(self) -> float:
        """When the first site took its first step, in seconds since 1970."""
        starts = (began_at(row) for point in self.points for row in point.sites.values())
        return min(starts, default=0.0)

    def rows(self, site: str) -> list[Row]:
        """List one site's rows, oldest first."""
        return [point.sites[site] for point in self.points if site in point.sites]

    def curve(self) -> list[Point]:
        """List the points that the run has kept, but for the newest while some sites lack them."""
        kept = [point for point in self.points if not point.is_abandoned]
        last = max((point.round for point in kept if point.is_complete), default=np.inf)
        awaited = [point for point in kept if point.round > last and not point.evaluated]
        # Logs of only some sites are never complete.
        is_live = not self.logs and len(awaited) < len(kept) / 2
        return [point for point in kept if not (is_live and point in awaited)]


def began_at(row: Row) -> float:
    """Reckon when the work in a row began."""
    return row.time - sum(row.seconds.get(name, 0.0) for name in _SPENT)


def evaluated(points: Sequence[Point]) -> Values:
    """Find the newest value that evaluators have logged under each name."""
    return {name: value for point in points for name, value in point.evaluated.items()}


def from_logs(name: str, logs: Sequence[RunLog]) -> SitesRun:
    """Join the logs of one run's sites. A site that was restarted may have several."""
    rows: dict[str, dict[int, Row]] = {}
    newest: dict[str, RunLog] = {}
    with reading(name):
        for log, own in sorted(((log, _rows_of(log)) for log in logs), key=lambda e: max(e[1])):
            site = str(log.about.get("site"))
            rows[site], newest[site] = rows.get(site, {}) | own, log
        about = {s: log.about | (log.events("levels") or [{}])[-1] for s, log in newest.items()}
        return SitesRun(name, curve_of({s: [*rows[s].values()] for s in rows}), about, newest)


def has_rounds(log: RunLog) -> bool:
    """Whether this is the log of a site that has been in a round."""
    with reading(log.name):
        return bool(_rows_of(log))


def _rows_of(log: RunLog) -> dict[int, Row]:
    """By round. A row that late figures have changed is in the log twice."""
    rows = [_row_from(record["row"]) for record in log.events("round")] or _reckoned_rows(log)
    return {row.round: row for row in rows}


def _row_from(fields: Mapping[str, Any]) -> Row:
    known = {name: value for name, value in fields.items() if name in Row.__dataclass_fields__}
    known["divergence"] = known.get("divergence") and Measured(**known["divergence"])
    return Row(**known)


def _reckoned_rows(log: RunLog) -> list[Row]:
    """Logs of earlier releases have no rows, but each step's time and each round's lateness."""
    site, steps, rows = log.about.get("site"), log.ranks[0].steps, list[Row]()
    timed = [each["round_seconds"][-1] for each in log.events("usage") if each["round_seconds"]]
    usual = float(np.median([*filter(None, timed)] or [0.0]))
    for record in (record for record in log.events("sites") if site in record["lateness"]):
        start, lateness = rows[-1].run_steps if rows else 0, record["lateness"]
        own = steps[slice(*np.searchsorted(steps[:, 0], [start, record["step"]], side="right"))]
        seconds = dict(zip(("compute", "data", "peers", "across"), own[:, 2:].sum(0), strict=True))
        ahead = max(lateness.values()) - lateness[site]
        row = Row(
            round=record["round"] + 1,
            first_round=record["round"] + 1,
            start_steps=start,
            run_steps=record["step"],
            time=record["seconds"],
            steps=len(own),
            share=1 / len(lateness),
            sites=len(lateness),
            slowest=max(lateness, key=lateness.get),
            seconds=seconds | {"round": max(usual, seconds["across"]), "ahead": ahead},
        )
        rows.append(row)
    return rows
