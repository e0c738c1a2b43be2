"""A cube's time axis: its dates, its step and gaps, and each frame's place in the season."""

from __future__ import annotations

import math
import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hsgd.data.errors import library
from hsgd.data.variable import Coordinate

#: The units of every dated axis, whatever the file's were.
SECONDS = "seconds since 1970-01-01"
_DAY = 86400.0
_DAYS_A_YEAR = {"noleap": 365, "365_day": 365, "all_leap": 366, "366_day": 366, "360_day": 360}
_USUAL_CALENDARS = "standard", "gregorian", "proleptic_gregorian"
#: With more frames than this in a year, each would have too few like it to average.
_MOST_IN_A_YEAR = 53


def in_seconds(time: Coordinate) -> Coordinate:
    """Dates that cannot be read stay plain numbers, which still order the frames."""
    unit, since, origin = str(time.attributes.get("units", "")).partition(" since ")
    if not since or not np.isfinite(time.values).all():
        return time
    cftime, calendar = library("cftime"), str(time.attributes.get("calendar", "standard")).lower()
    months = {"month": 1, "year": 12}.get(unit.lower().strip().rstrip("s"))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about year zero
            if months:
                start = cftime.num2date(0, f"days since {origin}", calendar)
                seconds = np.array([_months_after(start, months * each) for each in time.values])
            else:
                dates = cftime.num2date(time.values, time.attributes["units"], calendar)
                seconds = np.asarray(cftime.date2num(dates, SECONDS, calendar), float)
    except (ValueError, OverflowError, TypeError):
        return time
    attributes = time.attributes | {"units": SECONDS, "calendar": calendar}
    return replace(time, values=seconds.round(3), attributes=attributes)


def scale_of(time: Coordinate | None) -> str:
    """Times can be compared where this is equal."""
    if time is None:
        return "no times"
    if (units := time.attributes.get("units", "")) != SECONDS:
        return f"times in {units or 'no units'}"
    calendar = time.attributes["calendar"]
    days = _DAYS_A_YEAR.get(calendar)
    name = "standard" if calendar in _USUAL_CALENDARS else f"{days}-day" if days else calendar
    return f"dates of the {name} calendar"


def spelt(time: Coordinate, frame: int) -> str:
    """As an ISO date and time or, where the axis has no dates, as its name and value."""
    value, units = time.values[frame], time.attributes.get("units", "")
    if units != SECONDS:
        return f"{time.name} {value:g} {units}".strip()
    return str(library("cftime").num2date(value, SECONDS, time.attributes["calendar"]).isoformat())


def _months_after(date: Any, months: float, keep_the_end: bool = False) -> float:
    year, month = divmod(12 * date.year + date.month - 1 + math.floor(months), 12)
    first = date.replace(year=year, month=month + 1, day=1)
    at_end = keep_the_end and date.day == date.daysinmonth
    day = first.daysinmonth if at_end else min(date.day, first.daysinmonth)
    seconds = library("cftime").date2num(first.replace(day=day), SECONDS, date.calendar)
    return float(seconds + months % 1 * first.daysinmonth * _DAY)


@dataclass(frozen=True)
class Cycle:
    """``count`` equal parts of ``length``, of which the first has ``origin`` at its centre."""

    origin: float
    length: float
    count: int

    def place(self, time: Any) -> Any:
        return (time - self.origin) / self.length * self.count


@dataclass(frozen=True)
class Season:
    """Frames of one phase share a climatology."""

    cycles: tuple[Cycle, ...] = ()

    @property
    def count(self) -> int:
        return math.prod(each.count for each in self.cycles)

    def phase(self, time: Any) -> Any:
        found = np.zeros(np.shape(time), int)
        for each in self.cycles:
            part = np.floor(each.place(time) + 0.5).astype(int) % each.count
            found = found * each.count + part
        return found


class Timeline:
    """Frames with no coordinate, or at very uneven times, are counted instead.

    Attributes:
        stretches: a number for each frame, which is equal for frames with no gap between them.
    """

    def __init__(self, time: Coordinate | None, frames: int) -> None:
        steps = np.diff(time.values) if time is not None else np.zeros(0)
        usual = np.sort(steps)[(len(steps) - 1) // 2] if len(steps) else 1.0
        even = abs(steps - usual) <= 0.25 * usual
        self.uneven = bool((~even).sum() > max(0.2 * len(steps), 1))
        self.coordinate = None if self.uneven else time
        counted = self.coordinate is None
        self.times = np.arange(float(frames)) if self.coordinate is None else self.coordinate.values
        self.step = 1.0 if counted or not len(steps) else float(steps[even].mean())
        self.stretches = np.zeros(frames, int) if counted else np.cumsum([0, *~even])
        self.scale = scale_of(self.coordinate)
        self._varies = not counted and len(steps) > 0 and np.ptp(steps[even]) > 0.9 * _DAY

    @property
    def year(self) -> float | None:
        if self.coordinate is None or not self.scale.startswith("dates"):
            return None
        return _DAY * _DAYS_A_YEAR.get(self.coordinate.attributes["calendar"], 365.2425)

    def season(self, training_frames: int, frames_in_one: int | None = None) -> Season:
        """The year and the day, where the training frames cover each at least twice."""
        start, year = float(self.times[0]), self.year
        if frames_in_one is not None:
            length = frames_in_one * self.step
            if year and self._varies and math.isclose(length, year, rel_tol=0.03):
                length = year
            return Season((Cycle(start, length, frames_in_one),) * (frames_in_one > 1))
        if year is None:
            return Season()
        covered, cycles = 1.02 * training_frames * self.step, []
        if covered >= 2 * year and (count := round(year / self.step)) > 1:
            months = Cycle(year / 24, year, 12)
            cycles.append(Cycle(start, year, count) if count <= _MOST_IN_A_YEAR else months)
        if covered >= 2 * _DAY and (count := round(_DAY / self.step)) > 1:
            cycles.append(Cycle(start, _DAY, min(count, 24)))
        return Season(tuple(cycles))

    def is_off_day(self, time: float) -> bool:
        """Of monthly frames: the 31st is next to the 1st, but may stand for either month."""
        if self.coordinate is None or not (self.year and self._varies):
            return False
        calendar = self.coordinate.attributes["calendar"]
        date, *known = library("cftime").num2date([time, *self.times[:12]], SECONDS, calendar)
        return self.step > 27 * _DAY and min(abs(date.day - each.day) for each in known) > 20

    def after(self, time: float, count: int) -> NDArray[np.float64]:
        """The times of the ``count`` frames that would follow. Months go by the calendar."""
        ahead, months = np.arange(1, count + 1), 12 * self.step / (self.year or math.inf)
        monthly = self._varies and abs(months - max(round(months), 1)) < 0.06
        if self.coordinate is None or not monthly:
            return time + self.step * ahead
        calendar = self.coordinate.attributes["calendar"]
        date, *known = library("cftime").num2date([time, *self.times[:12]], SECONDS, calendar)
        at_ends = all(each.day == each.daysinmonth for each in known)
        return np.array([_months_after(date, round(months) * int(each), at_ends) for each in ahead])
