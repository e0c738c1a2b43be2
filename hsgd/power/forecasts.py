"""A site's carbon intensity or price over time, from a CSV file."""

from __future__ import annotations

import io
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from hsgd.power import spelling, titles
from hsgd.power.titles import CARBON

_MOST_BYTES, _MOST_COLUMNS, _SAMPLED_LINES = 2**25, 200, 200
_FILL_VALUE = -9999


@dataclass(frozen=True)
class Forecast:
    """Each value is for a kilowatt-hour, and holds from its time for one step.

    Attributes:
        times: these are in seconds since 1970.
        note: this tells the user what was taken for what.
    """

    times: NDArray[np.float64]
    values: NDArray[np.float64]
    unit: str = CARBON
    note: str = ""

    @property
    def step(self) -> float:
        return float(np.quantile(np.diff(self.times), 0.5, method="lower"))

    @property
    def end(self) -> float:
        return float(self.times[-1] + self.step)

    def means(self, edges: NDArray[np.float64], longest_gap: float) -> NDArray[np.float64]:
        """Between each two edges. A gap that is short enough takes the mean of its two sides."""
        times, values, step = self.times, self.values, self.step
        missing = np.diff(times) - step
        is_gap = missing > 0.25 * step
        within = (times[1:] > edges[0]) & (times[:-1] + step < edges[-1])
        for at in np.flatnonzero(is_gap & within & (missing > longest_gap))[:1]:
            raise ValueError(
                f"it has no values from {shown(times[at] + step)} to {shown(times[at + 1])}: "
                f"fill them in, or allow that with --fill-gaps {np.ceil(missing[at] / 60):.0f}min"
            )
        gaps = np.flatnonzero(is_gap)
        times = np.append(np.insert(times, gaps + 1, times[gaps] + step), self.end)
        values = np.insert(values, gaps + 1, (values[gaps] + values[gaps + 1]) / 2)
        totals = np.interp(edges, times, np.cumsum([0, *(values * np.diff(times))]))
        return np.diff(totals) / np.diff(edges)


def shown(seconds: float) -> str:
    return f"{pd.Timestamp(seconds, unit='s'):%Y-%m-%d %H:%M} UTC"


def from_series(series: Any, zone: str | None) -> Forecast:
    if not isinstance(getattr(series, "index", None), pd.DatetimeIndex):
        raise TypeError(
            "a forecast is a CSV file's path, or a pandas Series with an index of times"
        )
    zone = spelling.for_pandas(zone or "UTC")
    index = series.index if series.index.tz else series.index.tz_localize(zone)
    return _checked(index, series.to_numpy(float), *titles.unit_in(str(series.name)))


def read(path: Path, column: str | None, zone: str | None, time: str | None = None) -> Forecast:
    if path.stat().st_size > _MOST_BYTES:
        raise ValueError(f"it is larger than the limit of {_MOST_BYTES >> 20} MiB")
    text = path.read_text("utf-8-sig", errors="replace")
    if "\0" in text:
        raise ValueError("it is not UTF-8 text: save it as CSV in UTF-8")
    sample = "\n".join(text.splitlines()[:_SAMPLED_LINES])
    separator = max(",;\t|", key=lambda each: _are_times(_cells(sample, each)).sum().max())
    cells = _cells(text, separator)
    if not (timed := _are_times(cells)).any(axis=None):
        raise ValueError("it has no rows with both a time, such as 2020-06-01 00:30, and a value")
    at = timed.sum().idxmax()
    first, last = timed[at].idxmax(), timed[at][::-1].idxmax()
    filled = cells[(cells != "").any(axis=1)]
    above = filled.loc[: first - 1]
    header = above.iloc[-1] if len(above) else cells.columns.to_series().map(lambda n: f"{n + 1}")
    rows = filled.loc[first:last]
    rows = rows[(rows != header).any(axis=1)]  # files that were joined repeat it
    dated = [each for each in rows if timed[each].sum() == timed[at].sum()]
    at = _time_column(rows[dated], header, time, zone)
    stamps, title, used = _stamps(rows, header, at)
    beyond = rows.loc[:, header[header != ""].index[-1] + 1 :]
    if separator == "," and beyond.map(str.isdigit).any(axis=None):
        raise ValueError("it has more cells than its header: does it mix two uses of the comma?")
    chosen = _value_column(rows.drop(columns=used), header, column)
    stamps, suffixes = spelling.without_zone_names(stamps)
    if zone is None and not spelling.have_offsets(stamps).any():
        zone = titles.zone_in(" ".join([title, *suffixes]))
    values, (unit, factor) = spelling.numbers_of(rows[chosen]), titles.unit_in(header[chosen])
    values = values.mask(values == _FILL_VALUE)
    if unit == CARBON and (values < 0).any():
        raise ValueError(
            f"line {values.lt(0).idxmax()} has a carbon intensity below zero. Leave a missing "
            "value empty; if these are prices, name their column so"
        )
    times = pd.DatetimeIndex(spelling.times_of(stamps, zone or "UTC"))
    found, ends = _checked(times, values.to_numpy(), unit, factor), titles.names_ends(title)
    note = f"column {header[chosen][:40]!r}, {found.values.mean():.4g} {unit} a kWh on average; "
    note += f"times from {header[at][:40]!r}, in {zone or 'their own zone'}"
    note += ", each at its period's end" * ends
    return replace(found, times=found.times - found.step * ends, note=note)


def _time_column(dated: Any, header: Any, wanted: str | None, zone: str | None) -> int:
    def lacks_a_zone(at: int) -> bool:
        in_title = zone is None and titles.names_utc(header[at])
        return not (in_title or spelling.have_offsets(dated[at]).all())

    found = list(dated) if wanted is None else _called(wanted, dated, header)
    found = [at for at in found if not titles.names_issue(header[at])] or found
    found = [at for at in found if not lacks_a_zone(at)] or found
    found = [at for at in found if not titles.names_ends(header[at])] or found
    if not found or any(not dated[at].equals(dated[found[0]]) for at in found):
        raise ValueError(f"choose its times with time=NAME, among {_names(found or dated, header)}")
    return found[0]


def _stamps(rows: Any, header: Any, at: int) -> tuple[Any, str, list[int]]:
    """Dates with their times of day, all that the header says of them, and their columns."""
    stamps, title = rows[at], header[at]
    zones = [each for each in rows if re.fullmatch("(?i)tz|time.?zone", header[each])]
    if "utc" not in title.lower():
        title = " ".join([title, *(name for each in zones for name in rows[each].unique()[:4])])
    if stamps.str.contains(":").any():
        return stamps, title, [at]
    clocks = [each for each in rows if rows[each].str.fullmatch(spelling.CLOCK).all()]
    if clocks:
        clock = min(clocks, key=lambda each: titles.names_ends(header[each]))
        return stamps + " " + rows[clock], f"{title} {header[clock]}", [at, *clocks]
    for each in rows:
        if re.match("(?i)hour|stunde", header[each]) and rows[each].str.fullmatch(r"\d\d?").all():
            from_one = "24" in rows[each].tolist()
            title = f"{title} {header[each]}" + " ending" * from_one
            return stamps + " " + rows[each] + ":00", title, [at, each]
    if stamps.duplicated().any() and header.str.contains("(?i)period|interval").any():
        raise ValueError("it numbers the periods of each day: add a column with their times of day")
    return stamps, title, [at]


def _cells(text: str, separator: str) -> Any:
    """Indexed by line. Titles and notes may have fewer cells than the table."""
    width = max((line.count(separator) for line in text.splitlines()), default=0) + 1
    if width > _MOST_COLUMNS:
        raise ValueError(f"it has more than the limit of {_MOST_COLUMNS} columns")
    options = {"dtype": str, "na_filter": False, "skip_blank_lines": False, "index_col": False}
    try:
        cells = pd.read_csv(io.StringIO(text), sep=separator, names=range(width), **options)
    except pd.errors.ParserError as error:
        raise ValueError(f"it is no CSV file ({error})") from None
    return cells.fillna("").map(str.strip).set_axis(cells.index + 1)


def _are_times(cells: Any) -> Any:
    found = cells.map(lambda each: len(each) < 80 and bool(spelling.TIME.fullmatch(each)))
    return found.astype(bool) & (cells != "").sum(axis=1).gt(1).to_numpy()[:, None]


def _value_column(rows: Any, header: Any, wanted: str | None) -> int:
    def is_number(cell: str) -> bool:
        return bool(spelling.NUMBER.fullmatch(cell)) and not spelling.TIME.fullmatch(cell)

    numeric = [at for at in rows if rows[at].map(is_number).any()]
    if not numeric:
        raise ValueError("it has no column of numbers beside its times")
    named = [at for at in numeric if titles.names_values(header[at])]
    if wanted is not None:
        named = numeric = _called(wanted, rows, header)
    if len(found := named or numeric) != 1:
        choices = _names(found or rows, header)
        raise ValueError(f"choose its values with column=NAME, among {choices}")
    return found[0]


def _called(name: str, columns: Any, header: Any) -> list[int]:
    return [at for at in columns if header[at].lower() == name.strip().lower()]


def _names(columns: Any, header: Any) -> str:
    return ", ".join(repr(header[at][:40]) for at in list(columns)[:12])


def _checked(times: Any, values: Any, unit: str, factor: float) -> Forecast:
    series = pd.Series(values * factor, times).dropna().sort_index()
    spread = series.groupby(level=0).agg(np.ptp)
    if (spread > 0).any():
        raise ValueError(
            f"it has several values for {shown(spread.idxmax().timestamp())}. If clocks went back "
            "then, give its zone=; if it holds several regions, keep one"
        )
    if len(series := series[~series.index.duplicated()]) < 2 or not np.isfinite(series).all():
        raise ValueError("it needs finite values for two or more times")
    return Forecast(np.array([each.timestamp() for each in series.index]), series.to_numpy(), unit)
