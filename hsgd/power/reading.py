"""A site's forecast, from its CSV file or its Series."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from hsgd.power import columns, periods, spelling, table, units
from hsgd.power.forecasts import Forecast, shown

if TYPE_CHECKING:
    from hsgd.power.scheduling import SiteForecast

_FILL_VALUE = -9999


def forecast_of(site: SiteForecast) -> Forecast:
    if isinstance(source := site.forecast, str | os.PathLike):
        return _from_file(Path(source).expanduser(), site)
    if not isinstance(source, pd.Series) or not isinstance(source.index, pd.DatetimeIndex):
        raise TypeError(
            "a forecast is a CSV file's path, or a pandas Series with an index of times"
        )
    unit = units.unit_of("the Series" if source.name is None else str(source.name), site.unit)
    rows = periods.of_index(source.index, site).assign(value=source.to_numpy(float))
    return _checked(rows, unit, row_name="position", note="")


def _from_file(path: Path, site: SiteForecast) -> Forecast:
    cells = table.read(path)
    offered = columns.all_times(cells)
    # The user hears of the times and of the values at once.
    faults = []
    try:
        rows, times_note = periods.of_table(cells, offered, site)
    except ValueError as error:
        faults.append(str(error))
    try:
        column = columns.chosen_values(cells, offered, site.column)
        values = spelling.numbers_of(cells.series(column))
        unit = units.unit_of(cells.titles[column], site.unit)
    except ValueError as error:
        faults.append(str(error))
    if faults:
        raise ValueError("; and ".join(faults))
    note = f"column {cells.titles[column]!r}; {times_note}"
    return _checked(rows.assign(value=values), unit, row_name="line", note=note)


def _checked(rows: pd.DataFrame, unit: units.Unit, *, row_name: str, note: str) -> Forecast:
    rows = rows[rows.value.notna() & (rows.value != _FILL_VALUE)]
    faults = {
        "has a time that the clocks skipped. Is its zone= right?": rows.start.isna(),
        "has a value that is not finite": ~np.isfinite(rows.value),
        "has a carbon intensity below zero. Leave a missing value empty; for prices, give their "
        "unit=": (rows.value < 0) & (unit.name == units.CARBON),
    }
    for fault, bad in faults.items():
        if bad.any():
            raise ValueError(f"{row_name} {bad.idxmax()} {fault}")
    rows = rows.drop_duplicates().sort_values("start", kind="stable")
    if rows.empty:
        raise ValueError("it has no values")
    starts, ends, values = rows[["start", "end", "value"]].to_numpy(float).T
    # Seconds since 1970 are rounded, so periods that touch may seem to overlap a little.
    for at in np.flatnonzero(starts[1:] < ends[:-1] - 1e-3)[:1]:
        raise ValueError(
            f"it has several values for {shown(starts[at + 1])}, at {row_name}s {rows.index[at]} "
            f"and {rows.index[at + 1]}. If it holds several regions, keep one; if clocks went "
            "back then, give its zone="
        )
    return Forecast(starts, ends, values * unit.factor, unit.name, note)
