"""The table in a CSV file, without the titles above it and the notes below."""

from __future__ import annotations

import csv
import io
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from hsgd.power.spelling import is_time

_MOST_BYTES, _MOST_COLUMNS, _LONGEST_TITLE = 2**25, 200, 200
_SAMPLED_ROWS, _SHOWN_COLUMNS = 200, 20


@dataclass(frozen=True)
class Table:
    """Rows of text that each hold a time.

    Attributes:
        titles: a column that has none goes by its number, from 1.
        rows: by line of the file. They are not padded, so one wide row costs the others nothing.
    """

    titles: list[str]
    rows: dict[int, list[str]]

    def cells(self, column: int) -> Iterator[str]:
        return (row[column] if column < len(row) else "" for row in self.rows.values())

    def first(self, column: int) -> str:
        return next(self.cells(column))

    def series(self, column: int) -> pd.Series:
        """Indexed by line."""
        return pd.Series(list(self.cells(column)), list(self.rows), dtype=object)

    def called(self, name: str) -> list[int]:
        """The columns of that title, in any case, or else of that number."""
        name, columns = name.strip().lower(), range(len(self.titles))
        titled = [column for column in columns if self.titles[column].lower() == name]
        return titled or [column for column in columns if str(column + 1) == name]

    def shown(self, columns: Iterable[int]) -> str:
        """Each by a name that ``called`` tells from the others, and with its first cell."""
        found = []
        for column in columns:
            title = self.titles[column]
            name = repr(title) if len(self.called(title)) == 1 else f"{column + 1} for {title!r}"
            found.append(f"{name} ({self.first(column)[:50]})")
        return ", ".join(found[:_SHOWN_COLUMNS]) + ", and more" * (len(found) > _SHOWN_COLUMNS)


def read(path: Path) -> Table:
    if path.stat().st_size > _MOST_BYTES:
        raise ValueError(f"it is larger than the limit of {_MOST_BYTES >> 20} MiB")
    text = path.read_text("utf-8-sig", errors="replace")
    if "\0" in text:
        raise ValueError("it is not UTF-8 text: save it as CSV in UTF-8")
    separator, timed = _separator_and_times(text)
    header: list[str] = []
    rows: dict[int, list[str]] = {}
    stray = None
    for line, row in _rows(text, separator):
        cell = row[timed] if timed < len(row) else ""
        if len(row) > 1 and is_time(cell):
            if stray:
                raise ValueError(stray)
            rows[line] = row
        elif not rows:
            header = _header(header, row, timed)
        elif row != header and not stray:
            # Files that were joined repeat the header. Any other line is a note, if no row follows.
            stray = f"line {line} has {(cell or row[0])[:40]!r}, which is no date and time"
    if separator == "," and any(header):
        width = max(column for column, title in enumerate(header) if title) + 1
        if any(cell.isdigit() for row in rows.values() for cell in row[width:]):
            raise ValueError(
                "it has more cells than its header: does it mix two uses of the comma?"
            )
    header += [""] * (max(map(len, rows.values())) - len(header))
    return Table([title[:_LONGEST_TITLE] or str(at + 1) for at, title in enumerate(header)], rows)


def _header(above: list[str], row: list[str], timed: int) -> list[str]:
    """The last row before the table holds the titles, or the units of the titles above it."""
    if len(row) == len(above) > timed and all(above) and row[timed] in ("", "-"):
        return [f"{title} {unit}".strip(" -") for title, unit in zip(above, row, strict=True)]
    return row if len(row) > 1 else above


def _separator_and_times(text: str) -> tuple[str, int]:
    """The separator and the column that give the most times near the top."""
    counts = Counter(
        (separator, column)
        for separator in ",;\t|"
        for _, row in itertools.islice(_rows(text, separator), _SAMPLED_ROWS)
        for column, cell in enumerate(row)
        if is_time(cell) and sum(map(bool, row)) > 1
    )
    if not counts:
        raise ValueError("it has no rows with both a time, such as 2020-06-01 00:30, and a value")
    return counts.most_common(1)[0][0]


def _rows(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Those that are not blank, each with its line."""
    reader = csv.reader(io.StringIO(text), delimiter=separator)
    try:
        for row in filter(any, reader):
            if len(row) > _MOST_COLUMNS:
                raise ValueError(f"it has more than the limit of {_MOST_COLUMNS} columns")
            if any(cell.strip(",;\t| ") for cell in row):
                yield reader.line_num, [cell.strip() for cell in row]
    except csv.Error as error:
        raise ValueError(f"it is no CSV file (line {reader.line_num}: {error})") from None
