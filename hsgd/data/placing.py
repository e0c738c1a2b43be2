"""Where on Earth a grid lies. pyproj reads its projection, and rioxarray places its pixels."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hsgd.data.errors import DataError, library
from hsgd.data.variable import Coordinate, Coordinates

#: Where rioxarray keeps a grid mapping, and looks for one that no attribute names.
MAPPING = "spatial_ref"
_FALSE_ORIGIN = "false_easting", "false_northing"


def mapping_of(grid: Coordinates) -> dict[str, Any]:
    return grid["crs"].attributes if "crs" in grid else {}


def crs_of(grid: Coordinates) -> Any:
    """pyproj's ``CRS`` of the grid mapping, or None where there is none that it can read."""
    if not (mapping := dict(mapping_of(grid))):
        return None
    pyproj = library("pyproj")
    with suppress(pyproj.exceptions.CRSError, KeyError, ValueError, TypeError):
        if "w" in grid and {"crs_wkt", "spatial_ref"}.isdisjoint(mapping):
            # CF gives these in the units of the axes, and pyproj takes them for metres.
            for key in filter(mapping.get, _FALSE_ORIGIN):
                mapping[key] = float(mapping[key]) * _metres_in_a_unit(grid["w"], mapping)
        return pyproj.CRS.from_cf(mapping)
    with suppress(pyproj.exceptions.CRSError, KeyError):
        return pyproj.CRS(mapping["epsg_code"])
    return None


def is_plain_degrees(crs: Any) -> bool:
    """A rotated pole's degrees are no latitudes and longitudes."""
    return bool(crs.is_geographic and not crs.is_derived)


def degrees(angles: Coordinate) -> NDArray[np.float64]:
    is_in_radians = str(angles.attributes.get("units")).lower().startswith("rad")
    return np.degrees(angles.values) if is_in_radians else angles.values


def _metres_in_a_unit(axis: Coordinate, mapping: Mapping[str, Any]) -> float:
    """A geostationary image's axes are the angles that its scanner has turned."""
    units = axis.attributes.get("units") or "m"
    with suppress(ValueError):
        unit = library("cf_units").Unit(units)
        if mapping.get("grid_mapping_name") == "geostationary" and unit.is_convertible("rad"):
            return float(unit.convert(1.0, "rad")) * float(mapping["perspective_point_height"])
        return float(unit.convert(1.0, "m"))
    raise DataError(
        f"{axis.name} is in {units}, but its projection needs a length: correct its units attribute"
    )


def centres(grid: Coordinates, crs: Any) -> dict[str, NDArray[np.float64]]:
    """By "x" and "y", the pixels' centres in the units of ``crs``. Empty if no axes give them."""
    keys = "w", "h"
    if crs is not None and is_plain_degrees(crs) and {"longitude", "latitude"} <= grid.keys():
        keys = "longitude", "latitude"
    if not all(key in grid and grid[key].values.ndim == 1 for key in keys):
        return {}
    return {name: in_units_of(crs, grid[key]) for name, key in zip("xy", keys, strict=True)}


def in_units_of(crs: Any, axis: Coordinate) -> NDArray[np.float64]:
    if crs is None or crs.is_geographic:
        return degrees(axis)
    if not axis.attributes.get("units"):
        return axis.values
    return axis.values * (
        _metres_in_a_unit(axis, crs.to_cf()) / crs.axis_info[0].unit_conversion_factor
    )


def mean_the_same(grid: Coordinates, crs: Any, other: Any) -> bool:
    """Whether the grid's numbers are the same places in both, to a tenth of a pixel.

    Programs spell one projection in many ways, so the definitions themselves would often differ.
    """
    if crs.equals(other, ignore_axis_order=True):
        return True
    if not (axes := centres(grid, crs)):
        return crs.to_epsg() == other.to_epsg()
    pyproj = library("pyproj")
    x, y = (np.quantile(axes[name], [0.3, 0.5, 0.7]) for name in "xy")
    try:
        moved = pyproj.Transformer.from_crs(crs, other, always_xy=True).transform(x, y)
    except pyproj.exceptions.ProjError:
        return False
    across, down = moved[0] - x, moved[1] - y
    if crs.is_geographic:
        across = (across + 180) % 360 - 180
    pixel = max(np.ptp(each) / max(len(each) - 1, 1) for each in axes.values())
    return bool((np.hypot(across, down) <= 0.1 * pixel).all())


def name_of(crs: Any) -> str:
    return ":".join(crs.to_authority() or [crs.name])


def template(mapping: Mapping[str, Any], axes: Mapping[str, NDArray[np.float64]]) -> Any:
    """rioxarray's view of a grid with no values."""
    library("rioxarray")
    return library("xarray").Dataset(coords={MAPPING: ((), 0, dict(mapping)), **axes}).rio


def of_raster(image: Any) -> Coordinates:
    """The coordinates of an image that rasterio has opened."""
    transform, crs, (points, points_crs) = image.transform, image.crs, image.gcps
    mapping = {"rpcs": json.dumps(image.rpcs.to_dict())} if image.rpcs else {}
    if not transform.is_identity:
        mapping["GeoTransform"] = " ".join(map(repr, transform.to_gdal()))
    elif points:
        crs = points_crs
        mapping["gcps"] = template({}, {}).write_gcps(points, None)[MAPPING].attrs["gcps"]
    if not mapping:
        return {}
    mapping |= {"crs_wkt": crs.to_wkt()} if crs else {}
    found = {"crs": Coordinate(MAPPING, (), np.zeros(()), mapping)}
    if transform.is_identity or transform.b or transform.d:  # No axis has coordinates of its own.
        return found
    for axis, name, start, step, size, geographic, towards in (
        ("h", "y", transform.f, transform.e, image.height, "latitude", "north"),
        ("w", "x", transform.c, transform.a, image.width, "longitude", "east"),
    ):
        attributes = {"axis": name.upper(), "standard_name": f"projection_{name}_coordinate"}
        found[axis] = Coordinate(name, (name,), start + step * (np.arange(size) + 0.5), attributes)
        if crs and crs.is_geographic:
            attributes |= {"standard_name": geographic, "units": f"degrees_{towards}"}
            found[geographic] = found[axis]
        elif crs and crs.is_projected:
            metres = crs.linear_units_factor[1]
            attributes["units"] = "m" if metres == 1 else f"{metres!r} m"
    return found
