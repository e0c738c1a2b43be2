"""Which of a table's columns hold the times and the values. Where it leaves a doubt, ask."""

from __future__ import annotations

import re
from dataclasses import dataclass

import pandas as pd

from hsgd.power import spelling, units, zones
from hsgd.power.spelling import CLOCK, OFFSET, UNTIL, words
from hsgd.power.table import Table


@dataclass(frozen=True)
class Times:
    """One column of times, or one of dates with one of times of day."""

    table: Table
    columns: tuple[int, ...]

    @property
    def title(self) -> str:
        return " ".join(self.table.titles[column] for column in self.columns)

    @property
    def zone(self) -> str | None:
        """As its title states it."""
        return zones.stated_in(self.title)

    @property
    def states_a_zone(self) -> bool:
        first = self.table.first(self.columns[-1])
        return bool(self.zone or re.search(rf"{CLOCK} ?(?:{OFFSET})(?:{UNTIL}|$)", first))

    @property
    def stamps(self) -> str | None:
        """Whether its title says that a time is the "start" or the "end" of its period."""
        title = words(self.title)
        if re.search(r"start|begin|\b(von|from)\b", title):
            return "start"
        ends = r"(\b|hour|interval|period)end(e|s|ing|time)?\b|\b(bis|to)\b"
        return "end" if re.search(ends, title) else None

    @property
    def counts_hours(self) -> bool:
        return len(self.columns) > 1 and self.table.first(self.columns[-1]).isdigit()

    def cells(self) -> pd.Series:
        dates, *clocks = map(self.table.series, self.columns)
        return dates + " " + clocks[0] + ":00" * self.counts_hours if clocks else dates


def all_times(table: Table) -> list[Times]:
    columns = range(len(table.titles))
    clocks = [column for column in columns if _holds_clocks(table, column)]
    found = []
    for column in columns:
        if spelling.is_time(first := table.first(column)):
            is_whole = first.isdigit() or any(":" in cell for cell in table.cells(column))
            pairs = [] if is_whole else [Times(table, (column, clock)) for clock in clocks]
            found += pairs or [Times(table, (column,))]
    return found


def chosen_times(table: Table, offered: list[Times], wanted: str | None) -> Times:
    if wanted is None:
        issued = r"\b(issue|creat|publi|updat|modifi|generated|retriev|fetch|run\b|as of)"
        found = [times for times in offered if not re.search(issued, words(times.title))] or offered
        found = [times for times in found if times.states_a_zone] or found
    else:
        called = set(table.called(wanted))
        found = [times for times in offered if called.intersection(times.columns)]
    found = [times for times in found if times.stamps != "end"] or found
    if not found or any(not times.cells().equals(found[0].cells()) for times in found[1:]):
        choices = sorted({column for times in offered for column in times.columns})
        raise ValueError(f"choose its times with time=NAME, among {table.shown(choices)}")
    return found[0]


def ends_beside(starts: Times, offered: list[Times]) -> Times | None:
    """The column that ends these periods, if it is on the same clock or states its own."""
    ends = [times for times in offered if times.stamps == "end" and times is not starts]
    clock = starts.zone, starts.states_a_zone
    found = [times for times in ends if (times.zone, times.states_a_zone) == clock]
    found = found or [times for times in ends if times.states_a_zone]
    return found[0] if len(found) == 1 else None


def chosen_values(table: Table, offered: list[Times], wanted: str | None) -> int:
    timed = {column for times in offered for column in times.columns}
    others = [column for column in range(len(table.titles)) if column not in timed]
    numeric = [column for column in others if any(map(spelling.is_number, table.cells(column)))]
    if not numeric:
        raise ValueError("it has no column of numbers beside its times")
    if wanted is None:
        found = [column for column in numeric if not units.is_no_rate(table.titles[column])]
    else:
        found = [column for column in table.called(wanted) if column in numeric]
    if len(found) != 1:
        raise ValueError(f"choose its values with column=NAME, among {table.shown(numeric)}")
    return found[0]


def zone_names(table: Table) -> pd.Series | None:
    """The column that gives each row's zone, if there is one."""
    for column, title in enumerate(table.titles):
        if re.fullmatch("tz|time ?zone", words(title)):
            return table.series(column)
    return None


def _holds_clocks(table: Table, column: int) -> bool:
    if re.search(r"\b(hour|stunde)", words(table.titles[column])) and all(
        re.fullmatch(r"\d\d?", cell) for cell in table.cells(column)
    ):
        return True
    return bool(re.fullmatch(rf"{CLOCK}(?:{UNTIL}{CLOCK})?", table.first(column)))
