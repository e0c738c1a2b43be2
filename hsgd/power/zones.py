"""The time zone that a title states, and local times as seconds since 1970."""

from __future__ import annotations

import re
from datetime import datetime, timedelta, timezone, tzinfo
from zoneinfo import ZoneInfo

import pandas as pd

from hsgd.power.spelling import words

#: Markets write CET for the clocks that go on to CEST in summer.
_CENTRAL_EUROPE = "Europe/Brussels"
_CONTINENTS = "Africa|America|Asia|Atlantic|Australia|Europe|Pacific|US"
_EPOCH = pd.Timestamp("1970-01-01", tz="UTC")


def stated_in(title: str) -> str | None:
    """Abbreviations such as CST stand for several zones, and GMT/BST and UTC+1 are not UTC."""
    found = set(re.findall(rf"\b(?:{_CONTINENTS})(?:/[\w-]+)+", title))
    plain = words(title)
    if re.search(r"\b(ces?t|mes?z)\b", plain):
        found = found or {_CENTRAL_EUROPE}
    if re.search(r"\b(utc|gmt)\b", plain):
        if re.search(r"(utc|gmt) ?([-+−/\d]|plus|minus)|/ ?(utc|gmt)|local|offset", plain):
            return None
        found.add("UTC")
    return found.pop() if len(found) == 1 else None


def named(zone: str) -> tzinfo:
    offset = re.fullmatch(r"(?i)(?:UTC|GMT)? ?([+-])(\d\d?):?([0-5]\d)?", zone)
    try:
        if offset is None:
            return timezone.utc if zone.upper() == "UTC" else ZoneInfo(zone)
        ahead = timedelta(hours=int(offset[2]), minutes=int(offset[3] or 0))
        return timezone(ahead if offset[1] == "+" else -ahead)
    except (KeyError, ValueError, OSError):
        raise ValueError(
            f"{zone!r} is no time zone: give one such as zone=Europe/Berlin or zone=UTC+2"
        ) from None


def agreed(stated: str, given: str) -> str:
    """The given zone, unless it contradicts the file's."""

    def hours(zone: str) -> list[timedelta | None]:
        return [datetime(2025, month, 15, tzinfo=named(zone)).utcoffset() for month in (1, 7)]

    is_winter_time = stated == _CENTRAL_EUROPE and hours(given) == hours("UTC+1")
    if hours(stated) != hours(given) and not is_winter_time:
        raise ValueError(f"it says that its times are in {stated}, and not in zone={given}")
    return given


def seconds(moments: pd.DataFrame, zone: str) -> pd.Series:
    """NaN where the clocks skipped a time. ``zone`` is for the moments that have no offset."""
    local = moments[moments.offset.isna()]
    first, second = _both_readings(local.wall, zone)
    names = local.name.replace({"MEZ": "CET", "MESZ": "CEST"})
    is_second = names == _names(second, names)
    is_named = is_second | (names == _names(first, names))
    # A zone such as UTC-5 has no name to compare, but cannot be both EST and EDT.
    can_compare = _names(first, names).str.isalpha() | (names[names != ""].nunique() > 1)
    if (bad := names.str.fullmatch("[A-Z]+[SDE]T") & can_compare & ~is_named & first.notna()).any():
        line = bad.idxmax()
        raise ValueError(
            f"line {line} says {names[line]}, which {zone} does not keep at {local.wall[line]}: "
            "give another zone=, such as UTC-5 for EST all year"
        )
    repeated = local.wall[(first < second) & ~is_named]
    if len(repeated):
        if local.wall.iloc[0] > local.wall.iloc[-1]:
            repeated = repeated[::-1]
        rows = repeated.groupby(repeated)
        if (bad := rows.transform("size") % 2 == 1).any():
            raise ValueError(
                f"line {bad.idxmax()} has {repeated[bad.idxmax()]}, which came twice in {zone}, "
                "and does not say which it is. Is that its zone=?"
            )
        is_second[repeated.index] = rows.cumcount() % 2 == 1
    return own_seconds(moments).fillna(_since_1970(second.where(is_second, first)))


def own_seconds(moments: pd.DataFrame) -> pd.Series:
    """NaN where a moment has no offset."""
    return _since_1970((moments.wall - moments.offset).dt.tz_localize("UTC"))


def each_reading(walls: pd.Series, zone: str) -> list[pd.Series]:
    """In seconds. The two differ in the hour that comes twice."""
    return [_since_1970(times) for times in _both_readings(walls, zone)]


def _both_readings(walls: pd.Series, zone: str) -> list[pd.Series]:
    localised = walls.dt.tz_localize
    return [localised(named(zone), ambiguous=dst, nonexistent="NaT") for dst in (True, False)]


def _names(times: pd.Series, stated: pd.Series) -> pd.Series:
    """Only where the file states a name, since they are slow to find."""
    return times[stated != ""].dt.strftime("%Z").reindex(times.index).astype(object).fillna("-")


def _since_1970(times: pd.Series) -> pd.Series:
    return (times - _EPOCH).dt.total_seconds()
