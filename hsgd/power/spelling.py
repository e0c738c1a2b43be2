"""Times and numbers, as grid operators and spreadsheets spell them. Each is indexed by its line."""

from __future__ import annotations

import re
import warnings
from typing import Any

import pandas as pd

_NUMERIC_DATE = r"(\d{1,2})([-/.])(\d{1,2})[-/.](\d{4}|\d\d)\b"
_DATE = rf"\d{{4}}[-/.]\d\d?[-/.]\d\d?|{_NUMERIC_DATE}|(\d\d?[- ])?[A-Za-z]{{3,9}}[- \d,]+\d\d"
CLOCK = r"\d\d?:\d\d(:\d\d(\.\d+)?)?( ?[AaPp][Mm])?"
_OFFSET = r"(Z|UTC|GMT|[+-]\d\d(:?\d\d)?)"
_ZONE_NAME = r" (?!UTC|GMT)([A-Z]{2,3}[TZ])"
_MOMENT = rf"({_DATE})([T ,]+{CLOCK}( ?{_OFFSET}|{_ZONE_NAME})?)?"
#: A moment, a span from one, or seconds since 1970.
TIME = re.compile(rf"{_MOMENT}( - [\w/.: +()-]+)?|1\d{{9}}")
NUMBER = re.compile(r"[-+\N{MINUS SIGN}]?[\d.,' \N{NO-BREAK SPACE}]*\d([eE][-+]?\d+)?")


def without_zone_names(cells: Any) -> tuple[Any, list[str]]:
    """And those names, such as CEST."""
    names = cells.str.extract(_ZONE_NAME + r"\b")[0].dropna().unique().tolist()
    return cells.str.replace(_ZONE_NAME + r"\b", "", regex=True), names[:4]


def have_offsets(cells: Any) -> Any:
    return cells.str.fullmatch(rf".*{CLOCK} ?{_OFFSET}( - .*)?|\d+")


def times_of(cells: Any, zone: str) -> Any:
    """In UTC. ``zone`` is for those that state none."""
    cells = cells.str.replace(r" - .*", "", regex=True)
    if cells.str.fullmatch(r"\d+").all():
        return pd.to_datetime(cells.astype("int64"), unit="s", utc=True)
    zoned = have_offsets(cells)
    if zoned.any() and not zoned.all():
        raise ValueError(f"line {zoned.idxmin()} states no time zone, though others do")
    readings = [_parsed(each) for each in _in_each_order(cells)]
    if not (whole := [each for each in readings if each.notna().all()]):
        line = min(readings, key=lambda each: each.isna().sum()).isna().idxmax()
        raise ValueError(f"line {line} has {cells[line][:40]!r}, which is no date and time")
    # Days follow each other, and so the right order of day and month has the shorter gaps.
    gaps = [each.sort_values().diff().max() for each in whole]
    if len(whole) > 1 and not whole[0].equals(whole[1]) and not min(gaps) < max(gaps):
        raise ValueError(f"{cells.iloc[0]!r} may have the day or the month first: write 2020-06-01")
    found = whole[gaps.index(min(gaps))] if len(cells) > 1 else whole[0]
    return found if zoned.all() else _localised(found.dt.tz_localize(None), zone)


def _in_each_order(cells: Any) -> list[Any]:
    if not (match := re.match(_NUMERIC_DATE, cells.iloc[0])):
        return [cells]

    def with_day_at(day: int) -> Any:
        def iso(each: re.Match[str]) -> str:
            return f"{'20' * (len(each[4]) == 2)}{each[4]}-{each[4 - day]:0>2}-{each[day]:0>2}"

        return cells.str.replace(f"^{_NUMERIC_DATE}", iso, regex=True)

    return [with_day_at(1)] if match[2] == "." else [with_day_at(1), with_day_at(3)]


def _parsed(cells: Any) -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        same_day = cells.str.replace(r"(?<=[T ])24(?=:00)", "00", regex=True)
        found = pd.to_datetime(same_day, format="mixed", errors="coerce", utc=True)
    found += pd.to_timedelta((same_day != cells).astype(int), unit="D")
    # The parser would take 2020-13-06 for the 13th of June.
    return found.mask(pd.to_numeric(cells.str.extract(r"^\d{4}[-/.](\d+)")[0]) > 12)


def for_pandas(zone: str) -> str:
    """It knows UTC+2 only as +02:00."""
    offset = re.fullmatch(r"(?i)(?:UTC|GMT)? ?([+-])(\d\d?):?(\d\d)?", zone)
    return f"{offset[1]}{offset[2]:0>2}:{offset[3] or '00'}" if offset else zone


def _localised(naive: Any, zone: str) -> Any:
    try:
        order = 1 if naive.iloc[0] <= naive.iloc[-1] else -1
        local = naive[::order].dt.tz_localize(for_pandas(zone), ambiguous="infer")
        return local.dt.tz_convert("UTC")[::order]
    except KeyError:
        raise ValueError(f"{zone!r} is no time zone: give one such as Europe/Berlin") from None
    except Exception as error:  # pandas has changed its types for these
        raise ValueError(f"its times do not fit the clock changes of {zone}: {error}") from None


def numbers_of(cells: Any) -> Any:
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
