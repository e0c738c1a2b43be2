"""NetCDF and Zarr through xarray."""

from __future__ import annotations

import json
import math
import re
import warnings
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from hsgd.data import classic
from hsgd.data.conventions import Conventions, described, packing_of
from hsgd.data.errors import MOST_VALUES, DataError, library
from hsgd.data.request import Opening
from hsgd.data.variable import Variable, listed

_ZARR_METADATA = "zarr.json", ".zarray", ".zgroup"
#: `open_groups` does not heed `decode_cf`.
_AS_STORED = dict.fromkeys(
    ("mask_and_scale", "decode_times", "decode_timedelta", "decode_coords"), False
)


def open_netcdf(path: Path, opening: Opening) -> list[Variable]:
    classic.require_whole(path)
    library("netCDF4")
    return _variables(path, opening, engine="netcdf4")


def require_zarr(path: Path) -> None:
    if not any((path / name).is_file() for name in _ZARR_METADATA):
        raise DataError(f"{path} is a folder, and no Zarr store: give --data the files in it")


def open_zarr(path: Path, opening: Opening) -> list[Variable]:
    require_zarr(path)
    for file in (each for name in _ZARR_METADATA for each in path.rglob(name)):
        metadata = json.dumps(json.loads(file.read_bytes()))
        if re.search(r'"(id|name)": "(numcodecs\.)?pickle"', metadata):
            raise DataError(f"{file.parent} holds pickled objects, which are never loaded")
    # The consolidated copy of the metadata has not been checked, and may be stale.
    zarr = library("zarr")
    store = zarr.storage.LocalStore(path.resolve(), read_only=True)
    try:
        group = zarr.open_group(store, mode="r", use_consolidated=False)
        members = dict(group.members(None, use_consolidated_for_children=False))
    except (zarr.errors.ContainsArrayError, zarr.errors.GroupNotFoundError):
        array = zarr.open_array(store, mode="r")
        return [_with_unwritten(_plain(path.stem, array), array, opening)]
    arrays = {name: each for name, each in members.items() if isinstance(each, zarr.Array)}
    if all(_names_of_axes(each) or not each.ndim for each in arrays.values()):
        found = _variables(path, opening, engine="zarr", consolidated=False)
    else:
        found = [_plain(name, each) for name, each in sorted(arrays.items())]
    return [_with_unwritten(each, arrays[each.name], opening) for each in found]


def _with_unwritten(variable: Variable, array: Any, opening: Opening) -> Variable:
    """Zarr reads a chunk that was never written as its fill value, which xarray may not pass on."""
    packing, fill = variable.packing, array.fill_value
    if array.dtype.kind not in "iuf":
        return variable
    if fill:
        return replace(variable, packing=replace(packing, unwritten=(float(fill),)))
    # Zero is Zarr's default, and a chunk of true zeros is left unwritten too.
    wanted = opening.request.variables
    is_wanted = not wanted or any(map(variable.is_called, wanted))
    is_marked = 0 in (*packing.named, opening.request.fill_value)
    if is_wanted and not is_marked and (absent := array.nchunks - array.nchunks_initialized) > 0:
        what = f"{absent} of the {array.nchunks} chunks of {variable.name} were never written"
        if packing.offset and array.ndim > 2:
            raise DataError(
                f"{what}, and would read as {packing.offset:g}: save it again with a fill_value "
                "that marks missing data or, if they are whole, with write_empty_chunks"
            )
        opening.note(f"{what}, and count as 0. If they are missing, give --fill-value 0")
    return variable


def _names_of_axes(array: Any) -> Any:
    return array.attrs.get("_ARRAY_DIMENSIONS") or getattr(array.metadata, "dimension_names", None)


def _plain(name: str, array: Any) -> Variable:
    packing = packing_of(dict(array.attrs), array.dtype, netcdf=False)
    return Variable(name, array, packing=packing, chunks=array.chunks)


def _variables(path: Path, opening: Opening, **options: Any) -> list[Variable]:
    """Values stay as stored: xarray misses some fill values, and cannot take the user's."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about attributes and axes that may not matter to us
        groups = library("xarray").open_groups(path.resolve(), cache=False, **_AS_STORED, **options)
        for each in groups.values():
            opening.resources.callback(each.close)
        found = []
        for where in sorted(groups):
            dataset = _selected(_with_inherited(groups, where), opening)
            conventions, prefix = Conventions(dataset), f"{where}/".lstrip("/")
            netcdf, names = options["engine"] != "zarr", list(groups[where].variables)
            # Zarr lists its arrays in an order that changes from one reading to the next.
            for name in conventions.images(names if netcdf else sorted(names)):
                found.append(variable := _variable(prefix, name, conventions, netcdf))
                level = conventions.single_level(name, groups[where].variables[name].dims)
                if level is not None and "c" not in variable.coordinates:
                    variable.attributes["level"] = level
        return found


def _with_inherited(groups: dict[str, Any], where: str) -> Any:
    """A group's coordinates may lie in any group above it."""
    dataset = groups[where]
    for parent in PurePosixPath(where).parents:
        for name, each in groups[str(parent)].variables.items():
            fits = all(dataset.sizes.get(axis) == size for axis, size in each.sizes.items())
            if name not in dataset.variables and each.ndim <= 2 and fits:
                dataset = dataset.assign_coords({name: each})
    return dataset


def _selected(dataset: Any, opening: Opening) -> Any:
    for axis, index in opening.request.select:
        if (size := dataset.sizes.get(axis)) is not None:
            if not -size <= index < size:
                raise DataError(f"--select {axis}={index}: that axis counts from 0 to {size - 1}")
            dataset = dataset.isel({axis: index})
            opening.selected.add(axis)
    return dataset


def _variable(prefix: str, name: str, conventions: Conventions, netcdf: bool) -> Variable:
    array = conventions.dataset.variables[name]
    chunks = array.encoding.get("preferred_chunks", {})
    roles = conventions.roles_of(array.dims)
    for axis in array.dims:
        # An axis of one entry that competes with another, as a single ensemble member does.
        rivals = [each for each in roles.values() if _kind(each) == _kind(roles[axis])]
        unplaced = roles[axis] in "?c" and "h" not in roles.values()
        if array.sizes[axis] == 1 and len(rivals) > 1 and (not unplaced or len(rivals) > 3):
            with suppress(ValueError):  # an axis that is used twice
                array = array.isel({axis: 0})
                del roles[axis]
    variable = Variable(
        prefix + name,
        array,
        "".join(roles.get(axis, "?") for axis in array.dims),
        packing_of(array.attrs, array.dtype, netcdf),
        chunks=[chunks.get(axis, 1) for axis in array.dims],
        dimensions=tuple(array.dims),
        attributes=described(array.attrs, ("units", "long_name", "standard_name")),
    )
    if math.prod(array.shape) <= MOST_VALUES and np.dtype(array.dtype).kind in "biuf":
        variable.coordinates = conventions.coordinates_of(name, roles)
    return variable


def _kind(role: str) -> str:
    return "c" if role == "?" else role


def require_selected(opening: Opening) -> None:
    if absent := [axis for axis, _ in opening.request.select if axis not in opening.selected]:
        raise DataError(f"--select {listed(absent)}: no file has an axis of that name")
