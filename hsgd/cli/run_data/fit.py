"""Whether a site means the same as the run by its channels, classes and leads.

The shapes of the weights show little of that.
"""

from __future__ import annotations

import math
from argparse import Namespace
from dataclasses import asdict
from typing import Any

import numpy as np
import torch

from hsgd.cli.tasks import TASKS
from hsgd.data.cube import Cube
from hsgd.data.errors import DataError
from hsgd.data.grids import ESCAPE
from hsgd.data.joining import Field
from hsgd.data.times import Timeline
from hsgd.data.variable import Coordinate, listed
from hsgd.errors import MismatchError
from hsgd.prediction.model_file import Contents, Forecasts
from hsgd.prediction.moments import STEP_TOLERANCE, require_in_step
from hsgd.prediction.plausibility import require_in_range
from hsgd.prediction.view import View, single_level

#: Levels may have been stored with four digits.
_LEVEL_TOLERANCE = 5e-4
_CHECKED_FRAMES = 8


def require_fit(run: Contents, cube: Cube, flags: Namespace) -> None:
    """Raise ``MismatchError``, which names the difference, unless this site can train the run."""
    try:
        _require_same("--task", run.architecture.task, flags.task)
        _require_channels(run.data.fields, cube.fields, flags.ignore_coordinates)
        view = View(run, cube, flags.ignore_coordinates)  # It checks units, bands and the grid.
        if flags.task == "classify" and not set(cube.classes) <= set(run.data.classes):
            _require_same("the classes", run.data.classes, cube.classes)
        _require_architecture(run, flags)
        if run.forecasts is not None:
            _require_times(run, run.forecasts, cube, flags)
        if not flags.extrapolate:
            _require_range(run, view)
    except DataError as error:
        raise _refusal(str(error)) from None


def require_released_fit(run: dict[str, Any], cube: Cube) -> None:
    """Likewise, for the little that releases before the run's normalisation stored."""
    own = {
        "variables": [each.name if each.named else each.count for each in cube.fields],
        "levels": [
            [float(f"{level:.4g}") for level in each.levels.values[[0, -1]]]
            for each in cube.fields
            if each.levels is not None
        ],
        "bands": [name for each in cube.fields for name in each.bands],
        "classes": cube.classes,
    }
    for kind, mine in own.items():
        if mine and run.get(kind) and mine != run[kind]:
            raise _refusal(_difference(f"the {kind}", run[kind], mine))


def require_size(run_values: int, own: Contents) -> None:
    """Likewise, for a run of which only the number of values in its parameters is known."""
    with torch.device("meta"):
        values = sum(each.numel() for each in own.architecture.build().parameters())
    if values != run_values:
        raise _refusal(_difference("a model of size", run_values, values))


def _refusal(reason: str) -> MismatchError:
    return MismatchError(f"this site does not fit the run in the store: {reason}", step=0)


def _difference(what: str, theirs: object, own: object) -> str:
    return f"the run has {what} {str(theirs)[:200]}, and this site has {str(own)[:200]}"


def _require_same(what: str, theirs: object, own: object) -> None:
    if theirs != own:
        raise DataError(_difference(what, theirs, own))


def _require_channels(run: list[Field], own: list[Field], by_position: bool) -> None:
    """A prediction may leave channels out. A site may not, or it would matter which came first."""
    names = [[each.name for each in fields] for fields in (run, own)]
    if sorted(names[0]) == sorted(names[1]):
        own = sorted(own, key=lambda each: names[0].index(each.name))
    elif all(each.named for each in (*run, *own)):
        _require_same("the variables", *names)
    if len(run) == len(own):
        for theirs, mine in zip(run, own, strict=True):
            _require_levels(theirs, mine, by_position)
    _require_same("a channel count of", *(sum(e.count for e in fields) for fields in (run, own)))


def _require_levels(run: Field, own: Field, by_position: bool) -> None:
    order: Any = list if by_position else sorted
    if run.bands and own.bands:
        _require_same("the bands", order(run.bands), order(own.bands))
    if run.levels is not None and own.levels is not None:
        theirs, mine = order(run.levels.values), order(own.levels.values)
        if len(theirs) != len(mine) or not np.allclose(theirs, mine, _LEVEL_TOLERANCE, atol=0):
            shown = _shown(run.levels, own.levels), _shown(own.levels, run.levels)
            raise DataError(_difference(f"{run.name} at the levels", *shown))
    if None not in (single := [single_level(run), single_level(own)]):
        _require_same(f"{run.name} at the level", *single)


def _shown(levels: Coordinate, others: Coordinate) -> str:
    """A long list is cut, so the levels that the others lack come first."""
    shared = np.isclose(levels.values[:, None], others.values, _LEVEL_TOLERANCE, atol=0).any(1)
    values = levels.values if shared.size < 8 else levels.values[np.argsort(shared, kind="stable")]
    return (
        f"{listed([f'{each:g}' for each in values])} {levels.attributes.get('units', '')}".strip()
    )


def _require_architecture(run: Contents, flags: Namespace) -> None:
    own = TASKS[flags.task].architecture_for(run.shape, run.architecture.classes, flags)
    for name, mine in sorted(asdict(own).items(), key=lambda pair: pair[0] != "patch"):
        what = f"a --window of {name}" if name in ("height", "width") else f"--{name}"
        _require_same(what, getattr(run.architecture, name), mine)


def _require_range(run: Contents, view: View) -> None:
    """The site that gave the run its normalisation fits it, whatever outliers it has."""
    if not np.array_equal(run.data.means, view.cube.means):
        frames = view.cube.values.shape[1]
        require_in_range(run.data, view, range(0, frames, math.ceil(frames / _CHECKED_FRAMES)))


def _require_times(run: Contents, forecasts: Forecasts, cube: Cube, flags: Namespace) -> None:
    """A lead counts frames, and the climatology is looked up by each frame's time."""
    _require_same("--lead", forecasts.lead, flags.lead)
    _require_same("--season", forecasts.season.count, flags.season or forecasts.season.count)
    theirs, own = Timeline(run.data.coordinates.get("t"), run.shape[1]), cube.timeline
    same_scale = theirs.scale == own.scale
    comparable = same_scale or bool(theirs.year and own.year)
    if comparable and not math.isclose(own.step, theirs.step, rel_tol=STEP_TOLERANCE):
        unit, seconds = (" hours", 3600) if own.year else ("", 1)
        steps = (f"{each.step / seconds:.4g}{unit}" for each in (theirs, own))
        raise DataError(_difference("leads in time steps of", *steps))
    if same_scale:
        require_in_step(theirs, forecasts, float(own.times[0]))
    elif forecasts.season.cycles and not flags.ignore_coordinates:
        raise DataError(f"{_difference('a season by', theirs.scale, own.scale)}: {ESCAPE}")
