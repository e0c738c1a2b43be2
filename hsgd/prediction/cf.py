"""The attributes that the CF conventions ask for, which an input may have lacked."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from hsgd.data import placing, times
from hsgd.data.errors import library
from hsgd.data.variable import Coordinate, Coordinates

VERSION = "CF-1.8"


def legal(name: str) -> str:
    plain = re.sub(r"[^A-Za-z0-9_]+", "_", name).strip("_")
    return plain if plain[:1].isalpha() else f"field_{plain}".rstrip("_")


def is_monotonic(axis: Coordinate) -> bool:
    steps = np.diff(axis.values)
    return bool((steps > 0).all() or (steps < 0).all())


def described(name: str, attributes: Mapping[str, Any]) -> dict[str, Any]:
    """With a long name. Units that UDUNITS does not know, such as M/S, get another attribute."""
    found = {"long_name": name} | {key: each for key, each in attributes.items() if each != ""}
    if "units" in found and not _are_known(found["units"]):
        found["original_units"] = found.pop("units")
    if "units" not in found:  # Each of these promises units of some kind.
        return {k: v for k, v in found.items() if k not in ("standard_name", "axis", "positive")}
    return found


def _are_known(units: object) -> bool:
    cf_units = library("cf_units")
    try:
        with cf_units.suppress_errors():
            return bool(cf_units.Unit(units).is_udunits())
    except ValueError:
        return False


def completed(grid: Coordinates) -> Coordinates:
    """The same places and times, each marked as what it is."""
    crs, found = placing.crs_of(grid), dict(grid)
    if "t" in grid and grid["t"].attributes.get("units") == times.SECONDS:
        found["t"] = _with(grid["t"], standard_name="time", axis="T")
    elif "t" in grid:
        counted = {k: v for k, v in grid["t"].attributes.items() if k in ("units", "long_name")}
        found["t"] = replace(grid["t"], attributes=counted)
    if crs is not None and not placing.is_plain_degrees(crs):
        found |= _projected_axes(grid, crs)
    projected = {found[key].name for key in "hw" if found.get(key) is not grid.get(key)}
    for kind, key, towards in (("latitude", "h", "north"), ("longitude", "w", "east")):
        if kind not in grid:
            continue
        angles = found.pop(kind)
        if angles.name in projected or angles.attributes.get("standard_name") == f"grid_{kind}":
            continue
        angles = replace(angles, values=placing.degrees(angles))
        found[kind] = _with(angles, standard_name=kind, units=f"degrees_{towards}")
        if key in grid and grid[key].name == angles.name:
            found[key] = found[kind] = _with(found[kind], axis="Y" if key == "h" else "X")
    found = {k: replace(v, attributes=described(v.name, v.attributes)) for k, v in found.items()}
    if "crs" in grid:
        found["crs"] = replace(grid["crs"], attributes=_mapping(grid, crs))
    return found


def can_express(grid: Coordinates) -> bool:
    """CF has no control points, no turned images, no time without a date, and few projections."""
    axes = [grid[key] for key in "thw" if key in grid]
    if not all(each.dimensions == (each.name,) and is_monotonic(each) for each in axes):
        return False
    if any(e.name == "time" and e.attributes.get("units") != times.SECONDS for e in axes):
        return False
    placed = {"h", "w"} <= grid.keys() or {"latitude", "longitude"} <= grid.keys()
    return "crs" not in grid or (placed and "grid_mapping_name" in grid["crs"].attributes)


def _with(coordinate: Coordinate, **attributes: Any) -> Coordinate:
    return replace(coordinate, attributes=coordinate.attributes | attributes)


def _projected_axes(grid: Coordinates, crs: Any) -> Coordinates:
    """In the projection's own units, since GDAL and rioxarray misplace axes in others."""
    found = {}
    for usual in crs.cs_to_cf():
        if (key := {"X": "w", "Y": "h"}.get(usual["axis"], "")) in grid:
            axis = replace(grid[key], values=placing.in_units_of(crs, grid[key]))
            found[key] = _with(axis, **usual)
    return found


def _mapping(grid: Coordinates, crs: Any) -> dict[str, Any]:
    own = {key: each for key, each in placing.mapping_of(grid).items() if each != ""}
    if {"h", "w"} <= grid.keys():
        own.pop("GeoTransform", None)  # The axes say it, and it is stale in a cropped file.
    return own if crs is None else own | crs.to_cf()
