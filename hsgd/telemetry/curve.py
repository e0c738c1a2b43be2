"""One curve for a run, from the rows of all its sites."""

from __future__ import annotations

import bisect
import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from hsgd.telemetry.rounds import Row, Values, mean_of, merged, stretch_of


class Rewind(NamedTuple):
    """From ``round`` on, the run went on from the model of the round that it went back ``to``."""

    round: int
    to: int


@dataclass(eq=False)
class Point:
    """The run in one round, or in a stretch of merged ones that ends with ``round``.

    Attributes:
        steps: the run's total after it, as is ``samples``.
        time: in seconds since 1970, or ``None`` if no site has told.
        mean: of what the sites have logged, by their shares. Refused sites have none.
        sites: each site's row.
        evaluated: what evaluators have logged.
        is_abandoned: whether a later rewind went back to before it.
    """

    round: int
    first_round: int
    steps: int
    samples: int
    time: float | None
    mean: Values = field(default_factory=dict)
    sites: dict[str, Row] = field(default_factory=dict)
    evaluated: Values = field(default_factory=dict)
    is_abandoned: bool = False

    @property
    def is_complete(self) -> bool:
        """Whether all the sites in its mean have published their rows."""
        rounds = max((row.rounds for row in self.sites.values()), default=1)
        return sum(row.share for row in self.sites.values()) >= 0.999 * rounds


def curve_of(
    sites: Mapping[str, Sequence[Row]],
    evaluations: Mapping[str, Sequence[tuple[int, float | None]]] | None = None,
    rewinds: Iterable[Rewind] = (),
) -> list[Point]:
    """Put all sites' rows into the same stretches of rounds, oldest first.

    To the ``rewinds`` that are known from the run's history, it adds any that only the rows show.
    """
    rows = sorted(((row, site) for site in sites for row in sites[site]), key=lambda e: e[0].round)
    newest = rows[-1][0].round if rows else 0
    cuts = _with_those_shown(rewinds, [row for row, _ in rows])

    def place(round_: int) -> tuple[tuple[int, int], int]:
        return stretch_of(round_, newest), bisect.bisect(cuts, round_, key=lambda cut: cut.round)

    grouped: defaultdict[object, defaultdict[str, list[Row]]]
    grouped = defaultdict(lambda: defaultdict(list))
    for row, site in rows:
        grouped[place(row.round)][site].append(row)
    points = {at: _point(by_site) for at, by_site in grouped.items()}
    known = list(points.values())
    for name, pairs in (evaluations or {}).items():
        for round_, value in pairs:
            if place(round_) not in points:
                points[place(round_)] = _point_without_rows(round_, known, cuts)
            points[place(round_)].evaluated[name] = value
    for point in points.values():
        point.is_abandoned = _is_abandoned(point.round, cuts)
    return sorted(points.values(), key=lambda point: point.round)


def values_of(row: Row) -> Values:
    """Return what a site has logged, without the weights."""
    return {name: mean for name, (mean, _) in row.values.items()}


def divergence_in(point: Point) -> dict[str, Any] | None:
    """Return the ``step``, ``upward`` and ``downward`` of a point's last measurement, if any."""
    found = [(row.divergence, row.share) for row in point.sites.values() if row.divergence]
    if not found:
        return None
    step = max(measured.step for measured, _ in found)
    means = mean_of(
        {
            "upward": (e.levels[-1], share),
            "downward": (sum(filter(None, e.levels[:-1]), 0.0), share),
        }
        for e, share in found
        if e.step == step
    )
    return {"step": step} | {name: mean for name, (mean, _) in means.items()}


def _with_those_shown(known: Iterable[Rewind], rows: Sequence[Row]) -> list[Rewind]:
    """A row that starts from fewer steps than the round before it ended with follows a rewind."""
    targets = dict(known)
    for row in rows:
        count = bisect.bisect_left(rows, row.first_round, key=lambda other: other.round)
        if count and row.start_steps < rows[count - 1].run_steps:
            since = rows[count - 1].round
            if not any(since < round_ <= row.first_round for round_ in targets):
                earlier = (each.round for each in rows[:count] if each.run_steps <= row.start_steps)
                targets[since + 1] = max(earlier, default=0)
    return [Rewind(*pair) for pair in sorted(targets.items())]


def _is_abandoned(round_: int, cuts: Sequence[Rewind]) -> bool:
    """Follow the newest model's descent backwards. A rewind may also undo an earlier one."""
    last_kept = math.inf
    for cut in reversed(cuts):
        if cut.round <= last_kept:
            if cut.round <= round_:
                break
            last_kept = cut.to
    return round_ > last_kept


def _point(by_site: Mapping[str, Sequence[Row]]) -> Point:
    rows = [row for own in by_site.values() for row in own]
    last = max(rows, key=lambda row: (row.round, -row.time))
    means = mean_of((row.values for row in rows if row.share), most_names=math.inf)
    return Point(
        last.round,
        min(row.first_round for row in rows),
        last.run_steps,
        last.run_samples,
        last.time,
        {name: mean for name, (mean, _) in means.items()},
        {site: _one_row(by_site[site]) for site in sorted(by_site)},
    )


def _one_row(rows: Sequence[Row]) -> Row:
    """A site's own mean is over its rounds, whatever its share in each."""

    def by_rounds(row: Row) -> Row:
        return replace(row, values={n: (mean, row.rounds) for n, (mean, _) in row.values.items()})

    left_out = next((row.left_out for row in rows if row.left_out is not None), None)
    if len(rows) == 1:
        return rows[0]
    return replace(functools.reduce(merged, map(by_rounds, rows)), left_out=left_out)


def _point_without_rows(round_: int, known: Sequence[Point], cuts: Sequence[Rewind]) -> Point:
    """Round 0 has no rows, and neither has the round of an order. Neither adds to the totals."""
    before = [point for point in known if point.round < round_]
    since = before[-1].round if before else 0
    if targets := [cut.to for cut in cuts if since < cut.round <= round_]:
        before = [point for point in before if point.round <= targets[-1]]
    totals = (before[-1].steps, before[-1].samples) if before else (0, 0)
    return Point(round_, round_, *totals, time=None)
