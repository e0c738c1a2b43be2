"""Other data as the model saw its own: the same channels, direction and normalisation."""

from __future__ import annotations

import itertools
import re
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hsgd.data import grids
from hsgd.data.cube import Cube, Description
from hsgd.data.errors import DataError
from hsgd.data.grids import ESCAPE, Indices
from hsgd.data.joining import Field
from hsgd.data.variable import listed
from hsgd.prediction.model_file import Contents


class View:
    """``rows`` and ``columns`` give the data's index for each of the view's, or -1."""

    def __init__(self, model: Contents, cube: Cube, by_position: bool) -> None:
        self.cube, self.by_position, trained = cube, by_position, model.data
        self._channels = channels = _channels(trained, cube, by_position)
        self._scale = (cube.deviations[channels] / trained.deviations)[:, None, None]
        self._shift = ((cube.means[channels] - trained.means) / trained.deviations)[:, None, None]
        place = _turned if model.forecasts is None else _on_trained_grid
        self.rows, self.columns = place(model, cube, {} if by_position else trained.coordinates)

    def corners(self, height: int, width: int) -> list[tuple[int, int]]:
        """Of the tiles that hold any of the data."""
        starts = (
            [at for at in range(0, len(axis), size) if (axis[at : at + size] >= 0).any()]
            for axis, size in ((self.rows, height), (self.columns, width))
        )
        return list(itertools.product(*starts))  # type: ignore[arg-type]

    def read(
        self, frame: int, top: int, left: int, height: int, width: int, *, part: slice = slice(None)
    ) -> NDArray[np.float32]:
        """(channels, height, width), of this ``part`` of the channels, with NaN beyond the data."""
        (y, rows), (x, columns) = _span(self.rows, top, height), _span(self.columns, left, width)
        window = np.full((len(channels := self._channels[part]), height, width), np.nan, np.float32)
        stored = self.cube.values[:, frame][np.ix_(channels, rows, columns)]
        window[:, y[:, None], x] = stored * self._scale[part] + self._shift[part]
        return window

    def sample(self, frame: int, side: int) -> NDArray[np.float64]:
        """(channels, pixels), from at most ``side`` rows and columns across the data."""
        rows, columns = (np.arange(0, n, -(-n // side)) for n in self.cube.values.shape[2:])
        stored = self.cube.values[:, frame][np.ix_(self._channels, rows, columns)]
        return (stored * self._scale + self._shift).reshape(len(stored), -1)

    def write(self, target: NDArray[Any], top: int, left: int, tile: NDArray[Any]) -> None:
        """``target`` lies as the data does. The last two axes of both are the image's."""
        height, width = tile.shape[-2:]
        (y, rows), (x, columns) = _span(self.rows, top, height), _span(self.columns, left, width)
        target[..., rows[:, None], columns] = tile[..., y[:, None], x]


def _span(axis: Indices, start: int, length: int) -> tuple[Indices, Indices]:
    """The places in a window that have data, and the data's indices there."""
    inside = np.arange(max(start, 0), min(start + length, len(axis)))
    inside = inside[axis[inside] >= 0]
    return inside - start, axis[inside]


def _turned(model: Contents, cube: Cube, grid: Any) -> list[Indices]:
    found = []
    for axis, size in zip("hw", cube.values.shape[2:], strict=True):
        both = [each[axis].values for each in (grid, cube.coordinates) if axis in each]
        directions = [np.median(np.diff(each)) for each in both if len(each) > 1]
        opposed = len(directions) == 2 and np.prod(directions) < 0
        found.append(np.arange(size)[:: -1 if opposed else 1])
    return found


def _on_trained_grid(model: Contents, cube: Cube, grid: Any) -> list[Indices]:
    """A forecast needs the climatology of each place."""
    own, trained = cube.values.shape[2:], model.shape[2:]
    if own != trained and not all(axis in grid and axis in cube.coordinates for axis in "hw"):
        raise DataError(
            f"the model has the climatology of {trained[0]} x {trained[1]} pixels, and the data "
            f"has {own[0]} x {own[1]}: give it that grid, or a part of it with coordinates"
        )
    places = grids.on_grid("the data", cube.coordinates, own, "the model's climatology", grid)
    found = [np.full(size, -1) for size in trained]
    for axis, at in zip(found, places, strict=True):
        axis[at] = np.arange(len(at))
    return found


def _channels(trained: Description, cube: Cube, by_position: bool) -> Indices:
    starts = itertools.accumulate((each.count for each in cube.fields), initial=0)
    own = {each.name: (start, each) for start, each in zip(starts, cube.fields, strict=False)}
    wanted = [each.name for each in trained.fields]
    if set(wanted) <= set(own):
        pairs = [own[name] for name in wanted]
    elif not by_position and all(each.named for each in (*trained.fields, *cube.fields)):
        raise DataError(
            f"the model needs {listed(wanted)}, and the data has {listed(list(own))}: {ESCAPE}"
        )
    elif len(cube.names) != len(trained.names):
        raise DataError(
            f"the model needs {len(trained.names)} channels, and the data has {len(cube.names)}: "
            "check --variable and --layout"
        )
    elif [e.count for e in cube.fields] != [e.count for e in trained.fields]:
        return np.arange(len(cube.names))
    else:
        pairs = list(own.values())
    fields = zip(trained.fields, pairs, strict=True)
    parts = [start + _levels(theirs, ours, by_position) for theirs, (start, ours) in fields]
    return np.concatenate(parts)


def _spelt_alike(units: object) -> str:
    plain = re.sub(r"(?i)kelvins?|deg(rees?)?[ _]?k\b", "K", str(units))
    return re.sub(r"[\s*^.]", "", re.sub(r"/s$", "s-1", plain))


def single_level(field: Field) -> str | None:
    if field.levels is not None and field.count == 1:
        return f"{field.levels.values[0]:g}"
    return field.attributes.get("level")


def _levels(trained: Field, own: Field, by_position: bool) -> Indices:
    units = [each.attributes.get("units") for each in (trained, own)]
    if all(units) and _spelt_alike(units[0]) != _spelt_alike(units[1]):
        raise DataError(
            f"the model learnt {trained.name} in {units[0]}, and the data has it in {units[1]}: "
            f"convert it or, if these are the same, set its units attribute to {units[0]}"
        )
    level, own_level = single_level(trained), single_level(own)
    if not by_position and level and own_level and level != own_level:
        raise DataError(
            f"the model learnt {trained.name} at the level {level}, and the data has it at "
            f"{own_level}: {ESCAPE}"
        )
    if not by_position and level and trained.levels is None and own.levels is not None:
        trained = replace(trained, levels=replace(own.levels, values=np.array([float(level)])))
    has_levels = trained.levels is not None and own.levels is not None
    if not by_position and not has_levels and set(trained.bands) & set(own.bands):
        if not set(trained.bands) <= set(own.bands):
            raise DataError(
                f"the model needs the bands {listed(trained.bands)}, and the data has "
                f"{listed(own.bands)}: {ESCAPE}"
            )
        return np.array([own.bands.index(each) for each in trained.bands])
    if not by_position and trained.levels is not None and own.levels is not None:
        if (found := grids.positions(trained.levels, own.levels)) is None:
            raise DataError(
                f"the model needs {trained.count} channels of {trained.name}, at "
                f"{grids.span(trained.levels)}, and the data has {own.count}, at "
                f"{grids.span(own.levels)}: {ESCAPE}"
            )
        return found
    if own.count != trained.count:
        raise DataError(
            f"the model needs {trained.count} channels of {trained.name}, and the data has "
            f"{own.count}: check --variable and --layout"
        )
    return np.arange(own.count)
