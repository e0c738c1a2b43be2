"""Where the sites' time has gone, and what therefore limits a run across sites."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import accumulate
from typing import NamedTuple

from hsgd.telemetry.curve import Point
from hsgd.telemetry.rounds import Row

#: Sites count as slow if so few of them have caused this share of all waiting.
_MOST_SLOW_SITES, _SHARE_OF_WAITING = 3, 2 / 3


class Spent(NamedTuple):
    """Seconds, or shares of them. Pauses are left out.

    Attributes:
        inside: in rounds among a site's own workers, with their waiting for each other.
        waiting: held up by a round across sites until the last site had come.
        link: held up by the rest of such a round.
    """

    compute: float = 0.0
    data: float = 0.0
    inside: float = 0.0
    waiting: float = 0.0
    link: float = 0.0

    def shares(self) -> Spent:
        """Scale them to a sum of 1, unless all are 0."""
        return Spent(*(seconds / (sum(self) or 1) for seconds in self))


def link_seconds(point: Point) -> float:
    """Estimate how long one of these rounds would have taken if no site had come late.

    The last site to come waits for nobody, so its round is the shortest. If that site's row may be
    missing, the others' lead over it is taken off their rounds.
    """
    waits = ("absent",) if point.is_complete else ("absent", "ahead")
    timed = (row for row in point.sites.values() if "round" in row.seconds)
    own = (_a_round(row, "round") - max(_a_round(row, name) for name in waits) for row in timed)
    return max(min(own, default=0.0), 0.0)


def spent_in(point: Point) -> dict[str, Spent]:
    """Split each site's time in these rounds."""
    link, found = link_seconds(point), {}
    for site, row in point.sites.items():
        seconds = defaultdict(float, row.seconds)
        waiting = min(seconds["across"], max(seconds["round"] - link * row.rounds, 0.0))
        found[site] = Spent(
            compute=seconds["compute"],
            data=seconds["data"],
            inside=seconds["peers"] + seconds["inside"],
            waiting=waiting,
            link=seconds["across"] - waiting,
        )
    return found


def spent_by_site(points: Iterable[Point]) -> dict[str, Spent]:
    """Add up each site's time."""
    parts = defaultdict(list)
    for point in points:
        for site, spent in spent_in(point).items():
            parts[site].append(spent)
    return {site: total(parts[site]) for site in sorted(parts)}


def total(parts: Iterable[Spent]) -> Spent:
    """Add up several sites' or rounds' time."""
    return Spent(*map(sum, zip(*parts, strict=True)))


def waited_for(points: Iterable[Point]) -> Counter[str]:
    """Count, for each site, the seconds that all others together have waited for it."""
    found = Counter[str]()
    for point in (point for point in points if point.sites):
        rows = point.sites
        last: str | None = min(rows, key=lambda site: _a_round(rows[site], "round"))
        if not point.is_complete or any("absent" in row.seconds for row in rows.values()):
            last = max(rows.values(), key=lambda row: row.round).slowest
        if last is not None:
            others = (spent for site, spent in spent_in(point).items() if site != last)
            found[last] += sum(spent.waiting for spent in others)  # type: ignore[assignment]
    return +found


def slow_sites(points: Iterable[Point], sites: int) -> list[str]:
    """Name the few of so many ``sites`` that most waiting was for. There may be none."""
    waits = waited_for(points)
    ranked = waits.most_common(min(max(sites // 2, 1), _MOST_SLOW_SITES))
    for count, seconds in enumerate(accumulate(seconds for _, seconds in ranked), 1):
        if seconds >= _SHARE_OF_WAITING * waits.total():
            return [site for site, _ in ranked[:count]]
    return []


def _a_round(row: Row, name: str) -> float:
    return row.seconds.get(name, 0.0) / row.rounds
