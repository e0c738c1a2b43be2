"""Maps of a forecast, on the data's coordinates and in its units."""

from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from hsgd.data import placing, times
from hsgd.data.cube import Cube
from hsgd.data.feeding import Pixels
from hsgd.data.variable import Coordinate

_FIELDS = 6
#: An axis's label, and where the pixels lie along it.
_Axis = tuple[str, NDArray[Any]]


def draw_maps(
    cube: Cube, maps: dict[str, Pixels], frames: tuple[int, int], corner: tuple[int, int]
) -> Figure:
    """A row for each of the first channels, and a column for the truth and each forecast.

    Args:
        maps: by title, a window of normalised (channels, height, width).
        frames: the one that the forecast starts from, and the one that it is for.
        corner: the window's top and left.
    """
    (top, left), (height, width) = corner, cube.values.shape[2:]
    truth = maps["truth"][:_FIELDS, : height - top, : width - left]
    count, rows, columns = truth.shape
    (y_label, y), (x_label, x) = _axes(cube, slice(top, top + rows), slice(left, left + columns))
    tall = min(max(2.7 * rows / columns, 1.2), 4) + 0.2
    figure = Figure(figsize=(12.5, tall * count + 1.1), layout="constrained")
    grid = figure.subplots(count, len(maps), sharex=True, sharey=True, squeeze=False)
    for field, (row, label) in enumerate(zip(grid, _channel_labels(cube), strict=False)):
        scale, offset = cube.deviations[field], cube.means[field]
        known = np.isfinite(truth[field])
        low, high = (
            np.percentile(truth[field][known] if known.any() else [0], [1, 99]) * scale + offset
        )
        for axes, (name, values) in zip(row, maps.items(), strict=True):
            shown = np.where(known, values[field, :rows, :columns] * scale + offset, np.nan)
            image = axes.pcolormesh(x, y, shown, vmin=low, vmax=high, shading="nearest")
            axes.set_title("" if field else name)
        row[0].set_ylabel(y_label, parse_math=False)
        figure.colorbar(image, ax=row, pad=0.01, aspect=12).set_label(label, parse_math=False)
    for axes in grid[-1]:
        axes.set_xlabel(x_label, parse_math=False)
    if y_label == "row":
        grid[0, 0].invert_yaxis()
    start, target = (_moment(cube, frame) for frame in frames)
    figure.suptitle(f"Forecast for {target} (held out), from {start}", parse_math=False)
    return figure


def _moment(cube: Cube, frame: int) -> str:
    if (time := cube.coordinates.get("t")) is None:
        return f"frame {frame}"
    text = times.spelt(time, frame)
    return text[:16].replace("T", " ") if time.attributes.get("units") == times.SECONDS else text


def _channel_labels(cube: Cube) -> list[str]:
    labels: list[str] = []
    for field in cube.fields:
        units = f" ({field.attributes['units']})" if field.attributes.get("units") else ""
        names = cube.names[len(labels) :][: field.count]
        if (levels := field.levels) is not None:
            kind = levels.attributes.get("units", levels.name)
            names = [f"{field.name}, {each:g} {kind}" for each in levels.values]
        labels += [name + units for name in names]
    return labels


def _axes(cube: Cube, rows: slice, columns: slice) -> tuple[_Axis, _Axis]:
    """The grid's own axes, else a curved grid's latitudes and longitudes, else counts of pixels."""
    found = cube.coordinates
    if "h" in found and "w" in found:
        return _axis(cube, "h", "latitude", rows), _axis(cube, "w", "longitude", columns)
    curved = [found[key] for key in ("latitude", "longitude") if key in found]
    if len(curved) == 2 and all(e.values.ndim == 2 and np.isfinite(e.values).all() for e in curved):
        north, east = (placing.degrees(each)[rows, columns] for each in curved)
        east = np.unwrap(np.unwrap(east, period=360), period=360, axis=0)
        return ("latitude (°N)", north), ("longitude (°E)", east)
    return ("row", np.r_[rows]), ("column", np.r_[columns])


def _axis(cube: Cube, key: str, kind: str, part: slice) -> _Axis:
    axis: Coordinate = cube.coordinates[key]
    is_rotated = str(axis.attributes.get("standard_name")).startswith("grid_")
    if kind in cube.coordinates and cube.coordinates[kind].name == axis.name and not is_rotated:
        if key == "h":
            return "latitude (°N)", placing.degrees(axis)[part]
        return "longitude (°E)", np.unwrap(placing.degrees(axis)[part], period=360)
    units = axis.attributes.get("units")
    return axis.name + f" ({units})" * bool(units), axis.values[part]
