"""When a forecast is for, and where those times lie in the model's season."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from hsgd.data import times
from hsgd.data.errors import DataError
from hsgd.data.grids import ESCAPE, Indices
from hsgd.data.times import Timeline
from hsgd.data.variable import Coordinate
from hsgd.prediction.model_file import Contents, Forecasts
from hsgd.prediction.view import View

#: Months differ in length by this much.
STEP_TOLERANCE = 0.12


def moments(
    model: Contents, forecasts: Forecasts, view: View, frame: int, date: str | None
) -> tuple[Coordinate, Indices]:
    """The times of the forecasts, and the phases of the start and of each of them."""
    trained, own = Timeline(model.data.coordinates.get("t"), model.shape[1]), view.cube.timeline
    season, ahead = forecasts.season, np.arange(forecasts.lead) + 1
    time = view.cube.coordinates.get("t") if date is None else _dated(date, trained)
    same_scale = trained.coordinate is not None and times.scale_of(time) == trained.scale
    comparable = (same_scale and own.scale == trained.scale) or (own.year and trained.year)
    is_timed = comparable and len(own.times) > 1
    if is_timed and not math.isclose(own.step, trained.step, rel_tol=STEP_TOLERANCE):
        raise DataError(
            f"the data's frames are {own.step / trained.step:.3g} times as far apart as those "
            f"that the model learnt from: {ESCAPE}"
        )
    if time is not None and same_scale:
        start = float(time.values[frame if date is None else 0])
        require_in_step(trained, forecasts, start)
        later = trained.after(start, forecasts.lead)
        return replace(time, values=later), season.phase(np.array([start, *later]))
    if season.cycles and trained.year is not None:
        raise DataError(
            f"the model's season goes by {trained.scale}, and the data has {times.scale_of(time)}: "
            "give the date of the frame that the forecast starts from, as in --date 1993-01-16"
        )
    if season.cycles and trained.coordinate is not None and not view.by_position:
        raise DataError(
            f"the model's season goes by {trained.scale}, and the data has {times.scale_of(time)}. "
            "If its first frame is at the same point of the season as training's, give "
            "--ignore-coordinates"
        )
    phases = season.phase(trained.times[0] + trained.step * (frame + np.array([0, *ahead])))
    if own.coordinate is not None and len(own.times) > 1:
        return replace(own.coordinate, values=own.after(own.times[frame], len(ahead))), phases
    about = {"long_name": "frames after the one that the forecast starts from"}
    return Coordinate("lead", ("lead",), ahead.astype(float), about), phases


def _dated(date: str, trained: Timeline) -> Coordinate:
    about = trained.coordinate.attributes if trained.coordinate else {}
    time = Coordinate("time", ("time",), np.zeros(1), about | {"units": f"days since {date}"})
    if (time := times.in_seconds(time)).attributes["units"] != times.SECONDS:
        raise DataError(f"--date must be as in 1993-01-16, got {date[:40]!r}")
    return time


def require_in_step(trained: Timeline, forecasts: Forecasts, start: float) -> None:
    """A month stamped in its middle lies between two that are stamped on their first days."""
    for cycle in forecasts.season.cycles:
        places = cycle.place(np.append(trained.times, start))
        offsets = abs(places - places.round())
        if (offsets[:-1].max() < 0.25 and offsets[-1] > 0.35) or trained.is_off_day(start):
            raise DataError(
                "the data's times lie between those that the model learnt from, so its place in "
                "the season is ambiguous: stamp its frames as the training data's are, or give "
                "such a --date"
            )
