"""Matching arrays by their coordinates."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from hsgd.data import placing
from hsgd.data.errors import DataError
from hsgd.data.variable import Coordinate, Coordinates, Variable

Indices = NDArray[np.intp]
ESCAPE = "to go by position alone, give --ignore-coordinates"
#: Of a cell.
_TOLERANCE = 0.1


def positions(own: Coordinate, among: Coordinate, period: float | None = None) -> Indices | None:
    """Where each of ``own``'s values is in ``among``, if all are."""
    values, reference = own.values, among.values
    if np.array_equal(values, reference, equal_nan=True):
        return np.arange(len(values))
    spacing = np.diff(np.unique(reference))
    tolerance = _TOLERANCE * spacing.min() if len(spacing) else 1e-6 * abs(reference).max()
    if period is not None:
        start = reference.min() - tolerance
        beyond = (values < start) | (values > reference.max() + tolerance)
        values = np.where(beyond, (values - start) % period + start, values)
    order = np.argsort(reference)
    found = order[np.searchsorted(reference[order], values - tolerance).clip(max=len(order) - 1)]
    close = (abs(reference[found] - values) <= tolerance).all()
    return found if close and len(np.unique(found)) == len(found) else None


def on_grid(
    what: object, own: Coordinates, shape: tuple[int, ...], whose: object, grid: Coordinates
) -> tuple[Indices, Indices]:
    """The row and the column of ``grid`` that each of ``own``'s is. By position if one has none."""
    _require_one_projection(what, own, whose, grid)
    found = []
    for axis, size, words in zip("hw", shape, ("rows", "columns"), strict=True):
        if axis not in own or axis not in grid:
            found.append(np.arange(size))
            continue
        round_the_world = axis == "w" and any(map(_has_longitudes, (own, grid)))
        ours, theirs = _in_one_unit(own, grid, axis)
        if (at := positions(ours, theirs, 360 if round_the_world else None)) is None:
            raise DataError(
                f"{what} and {whose} are not on one grid: their {words} are at {span(own[axis])} "
                f"and at {span(grid[axis])}. Regrid one or, {ESCAPE}"
            )
        found.append(at)
    if not _same_places(own, grid, found[0], found[1]):
        raise DataError(
            f"{what} and {whose} are not on one grid: their pixels lie in other places. Regrid one "
            f"or, {ESCAPE}"
        )
    return found[0], found[1]


def _in_one_unit(own: Coordinates, grid: Coordinates, axis: str) -> list[Coordinate]:
    """A grid in km is the same as in metres, which is how a prediction gives it back."""
    if own[axis].attributes.get("units") == grid[axis].attributes.get("units"):
        return [own[axis], grid[axis]]
    return [
        replace(each[axis], values=placing.in_units_of(placing.crs_of(each), each[axis]))
        for each in (own, grid)
    ]


def _require_one_projection(
    what: object, own: Coordinates, whose: object, grid: Coordinates
) -> None:
    if "crs" not in own or "crs" not in grid or own["crs"].attributes == grid["crs"].attributes:
        return
    ours, theirs = placing.crs_of(own), placing.crs_of(grid)
    if ours is not None and theirs is not None and not placing.mean_the_same(own, ours, theirs):
        raise DataError(
            f"{what} is in {placing.name_of(ours)} and {whose} in another projection, "
            f"{placing.name_of(theirs)}: reproject one or, {ESCAPE}"
        )


def _has_longitudes(coordinates: Coordinates) -> bool:
    return "longitude" in coordinates and coordinates["longitude"].values.ndim == 1


def _same_places(own: Coordinates, grid: Coordinates, rows: Indices, columns: Indices) -> bool:
    """For curved and rotated grids, whose axes do not tell."""
    for key in {"latitude", "longitude"} & own.keys() & grid.keys():
        ours, theirs = own[key].values, grid[key].values
        if ours.ndim == theirs.ndim == 2:
            gaps = (ours - theirs[np.ix_(rows, columns)] + 180) % 360 - 180
            if (abs(gaps) > 1e-3).any():
                return False
    if "h" in own and "h" in grid:
        return True
    marked, others = _control_points(own), _control_points(grid)
    if marked and others:
        return len(marked) == len(others) and bool(np.allclose(marked, others, rtol=1e-9))
    said = [each["crs"].attributes.get("GeoTransform") for each in (own, grid) if "crs" in each]
    transforms = [np.array(each.split(), float) for each in said if each]
    return len(transforms) < 2 or bool(np.allclose(transforms[0], transforms[1], rtol=1e-9))


def _control_points(grid: Coordinates) -> list[tuple[float, ...]]:
    if "gcps" not in (mapping := placing.mapping_of(grid)):
        return []
    return sorted((e.row, e.col, e.x, e.y) for e in placing.template(mapping, {}).get_gcps())


def span(coordinate: Coordinate) -> str:
    return f"{coordinate.name} {coordinate.values[0]:.8g} to {coordinate.values[-1]:.8g}"


def aligned(variable: Variable, first: Variable, grid: Coordinates) -> tuple[Indices, Indices]:
    shape = variable.size("h"), variable.size("w")
    if shape != (first.size("h"), first.size("w")):
        raise DataError(f"{first} and {variable} are not on one grid: choose with --variable")
    return on_grid(in_file(variable), variable.coordinates, shape, in_file(first), grid)


def in_file(variable: Variable) -> str:
    return f"{variable.name} in {variable.file}" if variable.file else variable.name
