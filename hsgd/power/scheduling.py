"""From forecasts to the timetable that costs least. pandas and SciPy load only when it is used."""

from __future__ import annotations

import importlib.util
import math
import os
import time
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from datetime import datetime, timedelta, timezone
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from hsgd.errors import require_int, require_positive
from hsgd.power.timetable import Timetable

if TYPE_CHECKING:
    from hsgd.power.forecasts import Forecast

#: Sites times slots.
MOST_CHOICES = 20_000
_SOLVER_SECONDS = 60.0


@dataclass(frozen=True)
class SiteForecast:
    """One site, for ``plan_hours``.

    Args:
        forecast: carbon intensity or price: a CSV file, or a pandas Series with an index of times.
        speed: work a second, such as samples.
        kilowatts: what it draws beyond its idle power.
        column: the title or number of the file's values, where several columns hold numbers.
        zone: of times that state none, such as ``"Europe/Berlin"`` or ``"UTC"``.
        time: the title or number of the file's times, where it has several such columns.
        unit: of values whose title, or whose Series' name, states none, such as ``"g/kWh"``,
            ``"lbs/MWh"`` or ``"EUR/MWh"``.
        stamps: whether a time is the ``"start"`` or the ``"end"`` of its period. It is the start,
            unless the file says otherwise.
        dates: ``"day-first"`` or ``"month-first"``, where the file's dates could be either.
    """

    forecast: Any
    _: KW_ONLY
    speed: float
    kilowatts: float
    column: str | None = None
    zone: str | None = None
    time: str | None = None
    unit: str | None = None
    stamps: str | None = None
    dates: str | None = None

    def __post_init__(self) -> None:
        require_positive("speed", self.speed)
        require_positive("kilowatts", self.kilowatts)
        if self.stamps not in (None, "start", "end"):
            raise ValueError(f"stamps must be start or end, got {self.stamps!r}")
        if self.dates not in (None, "day-first", "month-first"):
            raise ValueError(f"dates must be day-first or month-first, got {self.dates!r}")


@dataclass(frozen=True)
class PlannedHours(Timetable):
    """A timetable, and what it is expected to cost. Both costs are of whole slots.

    Attributes:
        cost: in ``unit``.
        cost_at_once: of starting everywhere at once, and running until the work is done.
        gap: 0 if the solver has proved it the cheapest; else the share by which it might not be.
        edges: of the slots, in seconds since 1970.
        rates: (sites, slots): the forecasts, for a kilowatt-hour.
        runs: (sites, slots): the hours.
        notes: by site, what was taken for what in its file.
    """

    cost: float
    cost_at_once: float
    unit: str
    gap: float
    edges: NDArray[np.float64] = field(repr=False, compare=False)
    rates: NDArray[np.float64] = field(repr=False, compare=False)
    runs: NDArray[np.bool_] = field(repr=False, compare=False)
    notes: Mapping[str, str] = field(repr=False, compare=False)

    @property
    def saving(self) -> float:
        """The share of ``cost_at_once``."""
        return (self.cost_at_once - self.cost) / (abs(self.cost_at_once) or 1)

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Each site's forecast, with its hours shaded."""
        from hsgd.power.plot import draw

        draw(list(self.hours), self.edges, self.rates, self.runs, self.unit).savefig(path, dpi=110)


def plan_hours(
    sites: Mapping[str, SiteForecast],
    work: float,
    deadline: datetime | timedelta,
    *,
    quorum: int = 1,
    shortest: timedelta = timedelta(hours=1),
    start: datetime | None = None,
    slot: timedelta | None = None,
    fill_gaps: timedelta = timedelta(0),
) -> PlannedHours:
    """The hours in which ``sites`` do ``work`` by ``deadline`` at the least carbon or price.

    Args:
        work: in the unit of the sites' speeds.
        deadline: a time with its zone, or the time allowed from ``start``.
        quorum: the fewest sites that may train at a time.
        shortest: stretch of training, since each pause has a cost.
        start: a time with its zone. By default now or, if the forecasts do not cover that, their
            first shared time.
        slot: by default the longest of the forecasts' steps.
        fill_gaps: the longest gap in a forecast that is filled in, rather than refused.
    """
    if not all(map(importlib.util.find_spec, ("pandas", "scipy"))):
        raise ImportError('planning hours needs the schedule extra: pip install "hsgd[schedule]"')
    from hsgd.power import reading, solver

    require_positive("work", work)
    if require_int("quorum", quorum, 1) > len(sites):
        raise ValueError(f"a quorum of {quorum} needs as many sites, and there are {len(sites)}")
    found = {name: _about(name, site, reading.forecast_of, site) for name, site in sites.items()}
    unit = _shared_unit(found)
    length = max(e.step for e in found.values()) if slot is None else slot.total_seconds()
    edges = _edges(found, start, deadline, require_positive("slot, in seconds,", length))
    limit = fill_gaps.total_seconds()
    rates = np.stack([_about(n, sites[n], each.means, edges, limit) for n, each in found.items()])
    speeds = length * np.array([each.speed for each in sites.values()], float)
    if work > speeds.sum() * (len(edges) - 1) * (1 + 1e-12):
        raise ValueError(
            f"all sites together need {work / speeds.sum() * length / 3600:.4g} hours, and the "
            f"deadline leaves {(edges[-1] - edges[0]) / 3600:.4g} in whole slots"
        )
    costs = rates * length / 3600 * np.array([[each.kilowatts] for each in sites.values()])
    least = max(math.ceil(shortest.total_seconds() / length - 1e-9), 1)
    runs, gap = solver.cheapest(costs, speeds, work, quorum, least, _SOLVER_SECONDS)
    hours = {name: _stretches(row, edges) for name, row in zip(sites, runs, strict=True)}
    at_once = float(costs[:, : solver.slots_at_once(speeds, work)].sum())
    notes = {name: _note(forecast) for name, forecast in found.items()}
    cost = float(costs[runs].sum())
    return PlannedHours(hours, cost, at_once, unit, gap, edges, rates, runs, notes)


def _shared_unit(found: Mapping[str, Forecast]) -> str:
    from hsgd.power.units import VAGUE

    units = {forecast.unit for forecast in found.values()}
    listed = ", ".join(f"{name}'s is in {forecast.unit}" for name, forecast in found.items())
    if len(found) > 1 and units & VAGUE.keys():
        raise ValueError(
            f"the forecasts may be in different currencies ({listed}): say which, as in "
            "unit=USD/MWh or unit='EUR cents/kWh'"
        )
    if len(units) > 1:
        raise ValueError(
            f"the forecasts cannot be compared ({listed}): give carbon for all sites, or prices "
            "that you have converted to one currency"
        )
    return units.pop()


def _note(forecast: Forecast) -> str:
    mean = np.average(forecast.values, weights=forecast.ends - forecast.starts)
    return "; ".join(filter(None, [forecast.note, f"{mean:.4g} {forecast.unit} a kWh on average"]))


def _about(name: str, site: SiteForecast, job: Any, *arguments: Any) -> Any:
    try:
        return job(*arguments)
    except ValueError as error:
        file = f", {site.forecast}" if isinstance(site.forecast, str | os.PathLike) else ""
        raise ValueError(f"{name}'s forecast{file}: {error}") from None


def _edges(
    found: dict[str, Forecast], start: datetime | None, deadline: datetime | timedelta, slot: float
) -> NDArray[np.float64]:
    from hsgd.power.forecasts import shown

    def seconds(moment: datetime) -> float:
        if moment.tzinfo is None:
            written = f"{moment:%Y-%m-%dT%H:%M}"
            raise ValueError(f"{written} needs its time zone, as in {written}+02:00 or {written}Z")
        return moment.timestamp()

    first = max(each.start for each in found.values())
    if start is not None:
        first = seconds(start)
    elif first < time.time() < min(each.end for each in found.values()):
        first = time.time() // 60 * 60
    allowed = (
        deadline.total_seconds() if isinstance(deadline, timedelta) else seconds(deadline) - first
    )
    if (slots := math.floor(allowed / slot + 1e-9)) < 1:
        raise ValueError(f"the deadline leaves no whole slot after the start, {shown(first)}")
    for name, each in found.items():
        if first < each.start or first + slots * slot > each.end:
            raise ValueError(
                f"{name}'s forecast is from {shown(each.start)} to {shown(each.end)}, and must "
                f"cover the {allowed / 3600:.4g} hours from {shown(first)}"
            )
    if slots * len(found) > MOST_CHOICES:
        raise ValueError(
            f"{len(found)} sites in {slots:,} slots are over the limit of {MOST_CHOICES:,} "
            "choices: give a longer --slot"
        )
    return first + slot * np.arange(slots + 1)


def _stretches(runs: Any, edges: NDArray[np.float64]) -> list[tuple[datetime, datetime]]:
    changes = edges[np.flatnonzero(np.diff(runs, prepend=False, append=False))]
    moments = [datetime.fromtimestamp(each, timezone.utc) for each in changes]
    return list(zip(moments[::2], moments[1::2], strict=True))
