"""Predictions as NetCDF, on the input's coordinates."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from hsgd.data.errors import library
from hsgd.data.joining import Field
from hsgd.data.variable import Coordinate, Coordinates
from hsgd.prediction import cf
from hsgd.prediction.result import Prediction


def write(path: Path, prediction: Prediction) -> None:
    values, found = prediction.values, cf.completed(prediction.coordinates)
    curved = next((e.dimensions for e in found.values() if e.values.ndim == 2), ("y", "x"))
    usual = {"t": "frame", "h": curved[0], "w": curved[1]}
    axes = {key: found[key].dimensions[0] if key in found else usual[key] for key in usual}
    timed = "t" in found or values.shape[1] > 1
    with library("netCDF4").Dataset(path, "w") as file:
        file.setncatts({"title": "A model's predictions", "history": "Written by hsgd predict"})
        if cf.can_express(found):
            file.Conventions = cf.VERSION
        for key, size in zip("thw", values.shape[1:], strict=True):
            if key != "t" or timed:
                file.createDimension(axes[key], size)
        for each in {each.name: each for each in found.values()}.values():
            _put(file, each)
        first = 0
        for field in prediction.fields:
            levels = _levels(file, field)
            between = list(levels.dimensions) if levels else []
            dimensions = [axes["t"]] * timed + between + [axes["h"], axes["w"]]
            name = _unused(cf.legal(field.name), file)
            variable = file.createVariable(
                name, values.dtype, dimensions, fill_value=prediction.missing
            )
            pointers = _pointers(found | ({"c": levels} if levels else {}))
            variable.setncatts(cf.described(field.name, field.attributes) | pointers)
            channels = slice(first, first + field.count) if levels else first
            for frame in range(values.shape[1]):
                for rows in prediction.strips(field.count):
                    index = [frame] * timed + [slice(None)] * len(between) + [rows]
                    variable[tuple(index)] = values[channels, frame, rows]
            first += field.count


def _pointers(found: Coordinates) -> dict[str, str]:
    beside = {e.name for key, e in found.items() if key != "crs" and e.name not in e.dimensions}
    pointers = {"coordinates": " ".join(sorted(beside))} if beside else {}
    return pointers | ({"grid_mapping": found["crs"].name} if "crs" in found else {})


def _put(file: Any, coordinate: Coordinate) -> None:
    variable = file.createVariable(coordinate.name, "f8", coordinate.dimensions)
    variable.setncatts(coordinate.attributes)
    variable[...] = coordinate.values


def _levels(file: Any, field: Field) -> Coordinate | None:
    """The coordinate of the field's axis of channels, if it has one, as it is in the file."""
    if field.levels is None and field.count == 1:
        return None
    levels = field.levels or Coordinate("band", (), np.arange(1.0, field.count + 1))
    if levels.name in file.variables and np.array_equal(file[levels.name][:], levels.values):
        return replace(levels, dimensions=file[levels.name].dimensions)
    name = _unused(cf.legal(levels.name), file)
    # Wavelengths run backwards where two spectrometers overlap, and CF's axes may not.
    axis = name if cf.is_monotonic(levels) else _unused(f"{name}_index", file)
    file.createDimension(axis, field.count)
    levels = Coordinate(name, (axis,), levels.values, cf.described(name, levels.attributes))
    _put(file, levels)
    return levels


def _unused(name: str, file: Any) -> str:
    while name in file.variables or name in file.dimensions:
        name += "_"
    return name
