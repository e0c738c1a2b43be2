"""When each value of a forecast starts and ends, in seconds since 1970."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

import pandas as pd

from hsgd.power import columns, spelling, zones
from hsgd.power.columns import Times
from hsgd.power.spelling import CLOCK, UNTIL
from hsgd.power.table import Table

if TYPE_CHECKING:
    from hsgd.power.scheduling import SiteForecast

_HOUR, _DAY = pd.Timedelta(hours=1), pd.Timedelta(days=1)
_ZONE_EXAMPLES = "zone=UTC or zone=America/New_York"


def of_table(table: Table, offered: list[Times], site: SiteForecast) -> tuple[pd.DataFrame, str]:
    """Each line's ``start`` and ``end``, and a note of what was taken for them."""
    times = columns.chosen_times(table, offered, site.time)
    halves = times.cells().str.split(UNTIL, n=1, regex=True)
    cells = halves.str[0]
    order = site.dates or spelling.order_of(cells)
    moments = spelling.moments(cells, order)
    if times.zone is None and (names := columns.zone_names(table)) is not None:
        moments["name"] = moments.name.mask(moments.name == "", names)
    # Beside a column in UTC, zone= may be meant for a local one.
    is_for_another = times.zone == "UTC" and not all(other.states_a_zone for other in offered)
    zone = _zone(times, moments, None if is_for_another else site.zone)
    note = f"times from {times.title!r}, in {zone if moments.offset.isna().any() else 'their zone'}"
    stamps = site.stamps or _stamps(times, cells)
    spans = None
    if (halves.str.len() > 1).all():
        spans = _spans(moments, zone, _ends(halves.str[1], moments, order), zone)
    elif stamps != "end" and not site.stamps and (ends := columns.ends_beside(times, offered)):
        last = _ends(ends.cells(), moments, order)
        ends_zone = zone if ends.zone in (None, times.zone) else str(ends.zone)
        # A local column beside one in UTC may hold the very same ends.
        if (_roughly(moments, zone) == _roughly(last, ends_zone)).mean() > 0.5:
            stamps = "end"
        else:
            spans = _spans(moments, zone, last, ends_zone)
    if spans is not None:
        return spans, f"{note}, each with its end"
    if not cells.str.contains(r":|^\d+$").any() and cells.duplicated().any():
        raise ValueError("it has several rows for a date: add a column with their times of day")
    return _stepped(moments, zone, stamps), f"{note}, each at its period's {stamps}"


def of_index(index: pd.DatetimeIndex, site: SiteForecast) -> pd.DataFrame:
    """Each position's ``start`` and ``end``."""
    if index.hasnans:
        raise ValueError("its index has a missing time")
    if index.tz is None and site.zone is None:
        raise ValueError(f"its index has no time zone: give it, as in {_ZONE_EXAMPLES}")
    wall = index if index.tz is None else index.tz_convert(None)
    offsets = pd.to_timedelta([None if index.tz is None else 0] * len(index))
    moments = pd.DataFrame({"wall": wall, "offset": offsets, "name": ""})
    return _stepped(moments, site.zone or "UTC", site.stamps or "start")


def _zone(times: Times, moments: pd.DataFrame, given: str | None) -> str:
    if (local := moments[moments.offset.isna()]).empty:
        return "UTC"
    by_row = {zones.stated_in(name) for name in local.name.unique() if name}
    stated = times.zone or (by_row.pop() if len(by_row) == 1 else None)
    if stated and given:
        return zones.agreed(stated, given)
    if (zone := stated or given) is None:
        line = local.index[0]
        raise ValueError(
            f"the times in {times.title!r}, such as {times.cells()[line]!r} on line {line}, "
            f"leave their zone open: give it, as in {_ZONE_EXAMPLES}"
        )
    return zone


def _stamps(times: Times, cells: pd.Series) -> str:
    if times.stamps:
        return times.stamps
    has_24, has_0 = (cells.str.contains(f"[T ]{hour}:00").any() for hour in ("24", "0?0"))
    if times.counts_hours and has_24 == has_0:
        raise ValueError(
            f"the hours in {times.title!r} may count from 0 or from 1: give stamps=start or "
            "stamps=end"
        )
    return "end" if has_24 and not has_0 else "start"


def _ends(cells: pd.Series, starts: pd.DataFrame, order: str) -> pd.DataFrame:
    if re.match(CLOCK, cells.iloc[0]):
        cells = starts.wall.dt.strftime("%Y-%m-%d ").astype(object) + cells
    ends = spelling.moments(cells, order)
    # 23:00 - 00:00 ends on the next day, but 02:45 - 02:00 ends as the clocks go back.
    same_day = ends.wall.dt.normalize() == starts.wall.dt.normalize()
    is_next_day = same_day & (starts.wall - ends.wall > 14 * _HOUR)
    return ends.assign(wall=ends.wall.mask(is_next_day, ends.wall + _DAY))


def _roughly(moments: pd.DataFrame, zone: str) -> pd.Series:
    """In seconds, but for the hours at a change of clock."""
    return zones.own_seconds(moments).fillna(zones.each_reading(moments.wall, zone)[0])


def _spans(starts: pd.DataFrame, zone: str, ends: pd.DataFrame, ends_zone: str) -> pd.DataFrame:
    start = zones.seconds(starts, zone)
    # At a change of clock, some files write an end on the old clock, and some on the new one.
    readings = zones.each_reading(ends.wall, ends_zone) if ends.offset.isna().any() else []
    if ends_zone == zone:
        on_the_old_clock = start + (ends.wall - starts.wall).dt.total_seconds()
        readings = [on_the_old_clock, *(end.where(starts.offset.isna()) for end in readings)]
    stated = zones.own_seconds(ends)
    later = [
        end.where(end > start) for end in [stated, *(e.where(stated.isna()) for e in readings)]
    ]
    end = pd.concat(later, axis=1).min(axis=1)
    if (bad := start.notna() & end.isna()).any():
        raise ValueError(f"line {bad.idxmax()} has a period that does not end after its start")
    return pd.DataFrame({"start": start, "end": end})


def _stepped(moments: pd.DataFrame, zone: str, stamps: str) -> pd.DataFrame:
    """Where only one time is given, a period is the usual step, or reaches to the next time."""
    if stamps == "start":
        start = zones.seconds(moments, zone)
        return pd.DataFrame({"start": start, "end": start + _lengths(start)})
    # A day's last period may end at 00:00 under that day's date.
    wall = moments.wall
    falls = wall < wall.shift()
    if (wall == wall.shift().dt.normalize())[falls].all():
        moments = moments.assign(wall=wall.mask(falls, wall + _DAY))
    try:
        end = zones.seconds(moments, zone)
    except ValueError:
        end = None
    if end is not None and end.notna().all():
        return pd.DataFrame({"start": end - _lengths(-end), "end": end})
    # "Hour ending 02:00" is the hour from 01:00, even if the clocks never show 02:00.
    lengths = _lengths(-(moments.wall - moments.wall.min()).dt.total_seconds())
    starts = moments.assign(wall=moments.wall - pd.to_timedelta(lengths, unit="s"))
    return _stepped(starts, zone, "start")


def _lengths(starts: pd.Series) -> pd.Series:
    distinct = starts.dropna().drop_duplicates().sort_values()
    if len(distinct) < 2:
        raise ValueError("it needs values for two or more times")
    steps = -distinct.diff(-1)
    lengths = steps.ffill().clip(upper=steps.quantile(0.5, interpolation="lower"))
    return starts.map(lengths.set_axis(distinct))
