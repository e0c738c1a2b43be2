"""Which sites were in which rounds, from one site's log."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from hsgd.telemetry.run import RunLog

ON_TIME, LATE, AWAY = range(3)
_MOST_SITES, _MOST_COLUMNS, _MOST_EVENTS = 32, 600, 8
#: Of the usual time between rounds; and at least so many seconds.
_LATE_SHARE, _LEAST_LATE = 0.25, 0.5


class Attendance(NamedTuple):
    """Which sites took part in the rounds that one site has seen.

    Attributes:
        rounds: the numbers of the first round and the last.
        states: the worst state, by site and stretch of rounds.
    """

    rounds: tuple[int, int]
    states: Any
    rows: list[list[object]]


def attendance_of(run: RunLog) -> Attendance | None:
    by_round = {record["round"]: record for record in run.events("sites")}
    records = [by_round[number] for number in sorted(by_round)]
    if not records:
        return None
    rounds = np.array([each["round"] + 1 for each in records])  # as users count them
    gaps = np.diff([each["seconds"] for each in records])
    limit = max(_LATE_SHARE * np.median(gaps) if len(gaps) else 0, _LEAST_LATE)
    sites = sorted({site for each in records for site in (*each["lateness"], *each["refused"])})
    span = int(rounds[-1] - rounds[0] + 1)
    columns = (rounds - rounds[0]) * min(span, _MOST_COLUMNS) // span
    states, rows = np.full((min(len(sites), _MOST_SITES), min(span, _MOST_COLUMNS)), -1), []
    for at, site in enumerate(sites[:_MOST_SITES]):
        lateness = np.array([each["lateness"].get(site) for each in records], float)
        present, late = np.isfinite(lateness), lateness > limit
        np.maximum.at(states[at], columns, np.where(present, late * LATE, AWAY))
        changes = np.flatnonzero(np.diff(present)) + 1
        events = [f"{'joined' if present[e] else 'left'} in round {rounds[e]}" for e in changes]
        events += [f"refused: {e['refused'][site]}" for e in records if site in e["refused"]][-1:]
        omitted = ["\N{HORIZONTAL ELLIPSIS}"] * (len(events) > _MOST_EVENTS)
        told = "; ".join(omitted + events[-_MOST_EVENTS:])
        worst = f"{np.nan_to_num(lateness).max():.1f}"
        rows.append([at + 1, site, f"{present.sum():,}", f"{late.sum():,}", worst, told])
    return Attendance((int(rounds[0]), int(rounds[-1])), states, rows)
