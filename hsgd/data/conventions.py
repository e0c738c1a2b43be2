"""What a group's axes and attributes mean, by the CF conventions or by the usual names."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from hsgd.data import placing, times
from hsgd.data.errors import library
from hsgd.data.packing import Packing
from hsgd.data.variable import Coordinate, Coordinates, Variable

_USUAL_NAMES = {
    "t": r".*time.*|t|dates?|days?|months?|years?",
    "h": r"[nrx]?lat.*|nav_lat|y|rows?|lines?",
    "w": r"[nrx]?lon.*|nav_lon|x|col(umn)?s?|samples?",
    "c": r"p?lev.*|.*level|depth|z|bands?|channels?|wavelengths?",
}
_DEGREES = {"latitude": r"x?lat(itude)?s?|nav_lat", "longitude": r"x?lon(g|gitude)?s?|nav_lon"}
_POINTERS = "bounds", "coordinates", "climatology"
_KEPT = "units", "long_name", "standard_name", "axis", "positive", "calendar"


class Conventions:
    def __init__(self, dataset: Any) -> None:
        library("cf_xarray")
        dataset = dataset.assign_coords(dict(_spelt_dates(dataset)))
        self.dataset, self._variables = dataset, dataset.variables
        everything = dataset.set_coords(list(dataset.data_vars)).cf
        self._declared: dict[str, list[str]] = everything.axes | everything.coordinates

    def images(self, own: Iterable[str]) -> list[str]:
        """Of the variables ``own``, those that are neither coordinates nor their bounds."""
        attributes = [each.attrs for each in self._variables.values()]
        helpers = {n for a in attributes for key in _POINTERS for n in str(a.get(key, "")).split()}
        helpers |= {*self._in_degrees("latitude"), *self._in_degrees("longitude")}
        return [name for name in own if self._variables[name].ndim >= 2 and name not in helpers]

    def roles_of(self, axes: Sequence[str]) -> dict[str, str]:
        roles = {axis: self._role(axis) for axis in axes}
        for axis in (each for each in axes if roles[each] == "?"):
            # A coordinate need not have its axis's name.
            others = {self._role(name) for name in self._along(axis)} - {"?"}
            if len(others) == 1 and not others & set(roles.values()):
                roles[axis] = others.pop()
        for name in self._in_degrees("latitude"):
            grid = [axis for axis in axes if axis in self._variables[name].dims[-2:]]
            if [roles[axis] for axis in grid] == ["?", "?"]:  # curvilinear
                roles.update(zip(grid, "hw", strict=True))
        return roles

    def coordinates_of(self, name: str, roles: Mapping[str, str]) -> Coordinates:
        attributes, found = self._variables[name].attrs, {}
        for axis, role in roles.items():
            candidates = [each for each in self._along(axis) if self._role(each) == role != "?"]
            candidates.sort(key=lambda each: (not self._is_dated(each), each != axis))
            if own := candidates or [each for each in self._along(axis) if each == axis]:
                found[axis if role == "?" else role] = self._coordinate(own[0])
        if "t" not in roles.values():  # a file for each moment
            for each in str(attributes.get("coordinates", "")).split() + self._along():
                if each in self._along() and self._is_dated(each):
                    found.setdefault("t", self._coordinate(each))
        grid = tuple(axis for role in "hw" for axis in roles if roles[axis] == role)
        for kind in _DEGREES:
            for each in self._in_degrees(kind):
                if set(axes := self._variables[each].dims) <= set(grid) and axes:
                    found.setdefault(kind, self._coordinate(each, grid))
        if (mapping := _mapping_name(attributes, found)) in self._variables:
            keys = self._variables[mapping].attrs
            public = [key for key in keys if not key.startswith("_")]
            found["crs"] = Coordinate(mapping, (), np.zeros(()), described(keys, public))
        if "t" in found:
            found["t"] = times.in_seconds(found["t"])
        return {key: each for key, each in found.items() if not np.isnan(each.values).all()}

    def single_level(self, name: str, stored_axes: Sequence[str]) -> str | None:
        """The level of a variable that has no axis of levels, or has lost it to a selection."""
        named = str(self._variables[name].attrs.get("coordinates", "")).split()
        for each in (*stored_axes, *named):
            array = self._variables.get(each)
            is_number = array is not None and array.size == 1 and array.dtype.kind in "iuf"
            if is_number and self._role(each) == "c":
                return f"{self._coordinate(each).values[0]:g}"
        return None

    def _coordinate(self, name: str, order: Sequence[str] = ()) -> Coordinate:
        array = self._variables[name]
        array = array.transpose(*(axis for axis in order if axis in array.dims), ...)
        # No guessed fill value and no valid range: -9999 m is a place, and ranges go stale.
        packing = packing_of(array.attrs, array.dtype, netcdf=True)
        packing = Packing((math.inf, *packing.named), scale=packing.scale, offset=packing.offset)
        values = Variable(name, np.atleast_1d(array.values), packing=packing).read()
        return Coordinate(name, array.dims or (name,), values, described(array.attrs, _KEPT))

    def _along(self, *axes: str) -> list[str]:
        variables = self._variables.items()
        return [name for name, each in variables if each.dims == axes and each.dtype.kind in "iuf"]

    def _units(self, name: str) -> str:
        attributes = self._variables[name].attrs if name in self._variables else {}
        return str(attributes.get("units", "")).lower()

    def _is_dated(self, name: str) -> bool:
        return " since " in self._units(name)

    def _role(self, name: str) -> str:
        keys = {"t": "T time", "h": "Y latitude", "w": "X longitude", "c": "Z vertical"}
        for role, both in keys.items():
            if any(name in self._declared.get(key, ()) for key in both.split()):
                return role
        for role, pattern in {"t": ".* since .*", "h": ".*(north|_n)", "w": ".*(east|_e)"}.items():
            if re.fullmatch(pattern, self._units(name)):
                return role
        return next((r for r, p in _USUAL_NAMES.items() if re.fullmatch(p, name.lower())), "?")

    def _in_degrees(self, kind: str) -> list[str]:
        """The variables that hold latitudes, or longitudes. Those of one axis come first."""

        def fits(name: str) -> bool:
            units, axes = self._units(name), self._variables[name].dims
            named = re.fullmatch(_DEGREES[kind], name.lower()) or name.lower().startswith(kind)
            own = axes == (name,) and self._role(name) == "hw"[kind == "longitude"]
            usual = named or (own and (name.lower().startswith(kind[:3]) or "deg" in units))
            is_angle = units[:3] in "deg" or bool(named and units.startswith("rad"))
            return name in self._declared.get(kind, ()) or bool(usual and is_angle)

        numeric = [n for n, e in self._variables.items() if e.dtype.kind in "iuf" and e.ndim <= 2]
        true = self._declared.get(kind, ())
        return sorted(filter(fits, numeric), key=lambda n: (n not in true, self._variables[n].ndim))


def _mapping_name(attributes: Mapping[str, Any], found: Coordinates) -> str:
    """Of CF's longer form, "osgb: x y wgs84: lat lon", the mapping of the grid's own axes."""
    said = str(attributes.get("grid_mapping", placing.MAPPING)).strip()
    names, axes = (parts := re.split(r"(\S+?)\s*:", said))[1::2], parts[2::2]
    own = {found[key].name for key in "hw" if key in found}
    fitting = [name for name, each in zip(names, axes, strict=True) if own & set(each.split())]
    return [*fitting, *names, said][0]


def _spelt_dates(dataset: Any) -> Iterator[tuple[str, Any]]:
    """Times that are ISO strings, or CDO's 20000131.5, as CF has them."""
    for name, each in dataset.variables.items():
        digits = str(each.attrs.get("units")).startswith("day as %Y%m%d")
        if each.ndim == 1 and (digits or each.dtype.kind in "OSU"):
            with suppress(ValueError):
                texts = each.values.astype(int if digits else str).astype(str)
                iso = [re.sub(r"^(\d{4})(\d\d)(\d\d)$", r"\1-\2-\3", text) for text in texts]
                if all(re.match(r"\d{4}-\d\d", text) for text in iso):
                    seconds = np.array(iso, "datetime64[s]").astype(float)
                    seconds += each.values % 1 * 86400 if digits else 0
                    yield name, (each.dims, seconds, {"units": times.SECONDS})


def packing_of(attributes: Mapping[str, Any], dtype: np.dtype[Any], netcdf: bool) -> Packing:
    def numbers(key: str, default: Sequence[float] = ()) -> list[float]:
        with suppress(KeyError, ValueError):
            return np.ravel(attributes[key]).astype(float).tolist()
        return list(default)

    packing = Packing(
        lasting_fill_values=(*numbers("_FillValue"), *numbers("missing_value")),
        scale=numbers("scale_factor", [1.0])[0],
        offset=numbers("add_offset", [0.0])[0],
        unsigned=str(attributes.get("_Unsigned")).lower() == "true",
    )
    if netcdf and "_FillValue" not in attributes and dtype.kind in "iu" and dtype.itemsize > 1:
        default = library("netCDF4").default_fillvals[dtype.str[1:]]
        packing = replace(packing, unwritten=() if packing.unsigned else (default,))
    limits = numbers("valid_range")
    if len(limits) != 2:
        limits = [*numbers("valid_min", [-math.inf])[:1], *numbers("valid_max", [math.inf])[:1]]
    stated = [attributes[k] for k in ("valid_range", "valid_min", "valid_max") if k in attributes]
    # Limits of floats on packed integers are in physical units, as in NCEP's reanalysis.
    if dtype.kind != "f" and stated and np.asarray(stated[0]).dtype.kind == "f":
        return replace(packing, valid_unpacked=(limits[0], limits[1]))
    if packing.unsigned:
        modulus = 2 ** (8 * dtype.itemsize)
        limits = [limit % modulus if math.isfinite(limit) else limit for limit in limits]
    elif dtype.kind == "f":
        with np.errstate(over="ignore"):
            limits = np.array(limits).astype(dtype).tolist()
    return replace(packing, valid_stored=(limits[0], limits[1]))


def described(attributes: Mapping[str, Any], keys: Iterable[str]) -> dict[str, Any]:
    """As plain values, for JSON."""
    plain = {key: np.asarray(attributes[key]) for key in keys if key in attributes}
    return {key: each.tolist() for key, each in plain.items() if each.dtype.kind in "iufU"}
