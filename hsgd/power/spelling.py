"""Times and numbers, as grid operators and spreadsheets spell them. Each is indexed by its line."""

from __future__ import annotations

import math
import re
import unicodedata

import pandas as pd

_NUMERIC_DATE = r"(\d{1,2})[-/.](\d{1,2})[-/.](\d{4}|\d\d)\b"
_NAMED = "(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec|mon|tue|wed|thu|fri|sat|sun)[A-Za-z]*"
_DATE = rf"\d{{4}}[-/.]\d\d?[-/.]\d\d?|{_NUMERIC_DATE}|(?:\d\d?[- ])?{_NAMED}[- \d,]+\d\d"
CLOCK = r"\d\d?:\d\d(?::\d\d(?:\.\d+)?)?(?: ?[AaPp][Mm])?"
OFFSET = r"Z|UTC|GMT|[+-]\d\d(?::?\d\d)?"
_ZONE = rf" ?\(?(?:(?P<offset>{OFFSET})|(?P<name>[A-Z]{{2,3}}[TZ]))\)?"
_SECONDS = r"1\d{9}"
#: This stands between the two times of a span.
UNTIL = " [-\N{EN DASH}] "
_MOMENT = rf"(?:{_DATE})(?:[T ,]+{CLOCK}(?:{_ZONE})?)?|{_SECONDS}"
_TIME = re.compile(rf"(?:{_MOMENT})(?:{UNTIL}[\w/.: +()-]+)?")
_NUMBER = re.compile(r"[-+\N{MINUS SIGN}]?[\d.,' \N{NO-BREAK SPACE}]*\d([eE][-+]?\d+)?")


def words(title: str) -> str:
    """In small letters. GMTIntervalEnd and gmt_interval_end have three words each."""
    title = unicodedata.normalize("NFKC", title)
    return re.sub("(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])|_", " ", title).lower()


def is_time(cell: str) -> bool:
    """A moment, a span, or seconds since 1970."""
    return len(cell) < 80 and bool(_TIME.fullmatch(cell))


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell)) and not is_time(cell)


def order_of(cells: pd.Series) -> str:
    """Whether dates such as 01/02/2020 have the "day-first" or the "month-first"."""
    if not re.match(r"\d\d?[-/]\d", cells.iloc[0]):
        return "day-first"
    readings = {order: _parsed(cells, order).wall for order in ("day-first", "month-first")}
    # Days follow each other, and so the right order of day and month has the shorter gaps.
    faults = {
        order: (times.isna().sum(), times.sort_values().diff().fillna(pd.Timedelta(0)).max())
        for order, times in readings.items()
    }
    day_first, month_first = readings.values()
    if len(set(faults.values())) == 1 and day_first.notna().all() and any(day_first != month_first):
        raise ValueError(
            f"{cells.iloc[0]!r} may have the day or the month first: give dates=day-first or "
            "dates=month-first"
        )
    return min(faults, key=faults.__getitem__)


def moments(cells: pd.Series, order: str) -> pd.DataFrame:
    """The time on the clock as ``wall``, and any ``offset`` or zone's ``name`` that follows it."""
    found = _parsed(cells, order)
    if (bad := found.wall.isna()).any():
        line = bad.idxmax()
        raise ValueError(f"line {line} has {cells[line][:40]!r}, which is no date and time")
    return found


def _parsed(cells: pd.Series, order: str) -> pd.DataFrame:
    def iso(date: re.Match[str]) -> str:
        day, month = (date[1], date[2]) if order == "day-first" else (date[2], date[1])
        return f"{'20' * (len(date[3]) == 2)}{date[3]}-{month:0>2}-{day:0>2}"

    if cells.str.fullmatch(_SECONDS).all():
        wall = pd.to_datetime(cells.astype("int64"), unit="s")
        return pd.DataFrame({"wall": wall, "offset": pd.Timedelta(0), "name": ""})
    valid = cells.where(cells.map(is_time), "")
    found = valid.str.extract(rf"^(?P<wall>.*?{CLOCK}|.*)(?:{_ZONE})?$").fillna("")
    text = found.wall.str.replace(f"^{_NUMERIC_DATE}", iso, regex=True)
    # The parser would take 2020-13-06 for the 13th of June.
    text = text.mask(text.str.match(r"\d{4}[-/.](?:1[3-9]|[2-9]\d)"), "")
    same_day = text.str.replace(r"(?<=[T ])24(?=:00)", "00", regex=True)
    wall = pd.to_datetime(same_day, format="mixed", errors="coerce")
    wall += pd.to_timedelta((same_day != text).astype(int), unit="D")
    offsets = {offset: _seconds_ahead(offset) for offset in found.offset.unique()}
    return found.assign(wall=wall, offset=pd.to_timedelta(found.offset.map(offsets), unit="s"))


def _seconds_ahead(offset: str) -> float:
    ahead = pd.Timestamp(f"2000-01-01 00:00 {offset}").utcoffset()
    return math.nan if ahead is None else float(ahead.total_seconds())


def numbers_of(cells: pd.Series) -> pd.Series:
    """NaN where a cell has no digit, as "", "-" and "n/a" do."""
    given = cells[cells.str.contains(r"\d")]
    text = given.str.replace(r"[' \xa0]", "", regex=True).str.replace("\N{MINUS SIGN}", "-")
    commas = text[text.str.contains(",")]
    grouped = commas.str.fullmatch(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?").all()
    if len(commas) and grouped and not text.str.contains(".", regex=False).any():
        line = commas.index[0]
        raise ValueError(f"line {line} has {given[line]!r}: is that a decimal comma? Use a point")
    if len(commas) and not grouped:
        text = text.str.replace(r"\.(?=\d{3}(\D|$))", "", regex=True).str.replace(",", ".")
    found = pd.to_numeric(text.str.replace(",", ""), errors="coerce").astype(float)
    if (bad := ~(found.abs() < 1e12)).any():
        line = bad.idxmax()
        raise ValueError(f"line {line} has {given[line][:40]!r}, which is no number")
    return found.reindex(cells.index)
