"""Predictions as GeoTIFF, placed where the input is."""

from __future__ import annotations

import json
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from hsgd.data import placing, times
from hsgd.data.errors import DataError, library
from hsgd.data.variable import Coordinate, Coordinates
from hsgd.prediction.result import Prediction

_REMEDY = "give an --out that ends in .nc"


def write(path: Path, prediction: Prediction, place: dict[str, Any]) -> None:
    """A band for each channel of each frame. ``place`` comes from ``georeferencing``."""
    rasterio, values = library("rasterio"), prediction.values
    channels, frames, height, width = values.shape
    profile = {"count": channels * frames, "height": height, "width": width, "interleave": "band"}
    profile |= {"dtype": values.dtype, "nodata": prediction.missing, "bigtiff": "if_safer"}
    units = [e.attributes.get("units", "") for e in prediction.fields for _ in range(e.count)]
    with warnings.catch_warnings(), rasterio.Env(GDAL_CACHEMAX=2**27):
        warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
        with rasterio.open(path.absolute(), "w", "GTiff", **profile, **place) as image:
            moments = _moments(prediction.coordinates.get("t"), frames)
            image.descriptions = [name + when for when in moments for name in prediction.names]
            image.units = list(map(str, units)) * frames
            for frame in range(frames):
                bands = list(range(frame * channels + 1, (frame + 1) * channels + 1))
                for rows in prediction.strips(channels):
                    window = (rows.start, rows.stop), (0, width)
                    image.write(values[:, frame, rows], bands, window=window)


def _moments(time: Coordinate | None, frames: int) -> list[str]:
    if time is None:
        return [f", frame {at}" * (frames > 1) for at in range(frames)]
    return [f", {times.spelt(time, at)}" for at in range(frames)]


def georeferencing(grid: Coordinates) -> dict[str, Any]:
    """rasterio's arguments that place this grid. Refuses one that GeoTIFF would misplace."""
    rasterio, mapping, crs = library("rasterio"), placing.mapping_of(grid), _crs(grid)
    place: dict[str, Any] = {"crs": crs and rasterio.CRS.from_wkt(crs.to_wkt())}
    if "rpcs" in mapping:
        place["rpcs"] = library("rasterio.rpc").RPC(**json.loads(mapping["rpcs"]))
    if "gcps" in mapping:
        points = placing.template(mapping, {}).get_gcps()
        return place | {"gcps": points, "crs": place["crs"] or rasterio.CRS()}
    place["transform"] = _transform(grid, crs)
    if crs is not None and place["transform"] is not None and not _is_kept(grid, crs, place):
        kind = mapping.get("grid_mapping_name", crs.name)
        raise DataError(f"GeoTIFF cannot hold this grid's projection, {kind}: {_REMEDY}")
    return place


def _crs(grid: Coordinates) -> Any:
    if (crs := placing.crs_of(grid)) is not None:
        return crs
    if not {"grid_mapping_name", "crs_wkt"}.isdisjoint(placing.mapping_of(grid)):
        raise DataError(
            f"{grid['crs'].name} does not define a projection that pyproj can read: complete it, "
            f"as with a crs_wkt attribute, or {_REMEDY}"
        )
    if not {"latitude", "longitude"} <= grid.keys():
        return None
    if grid["latitude"].attributes.get("standard_name") == "grid_latitude":
        raise DataError(f"GeoTIFF cannot hold a grid with a rotated pole: {_REMEDY}")
    return library("pyproj").CRS("EPSG:4326")


def _transform(grid: Coordinates, crs: Any) -> Any:
    mapping, axes = placing.mapping_of(grid), placing.centres(grid, crs)
    stated = placing.template(mapping, {}).transform() if "GeoTransform" in mapping else None
    if not axes:
        if stated is None and any(each.values.ndim == 2 for each in grid.values()):
            raise DataError(f"GeoTIFF cannot hold a curved grid: {_REMEDY}")
        return stated
    for name, centres in axes.items():
        if len(centres) == 1 and stated is None:
            raise DataError(f"one {name} does not give a pixel's size, as GeoTIFF needs: {_REMEDY}")
        even, step = np.linspace(centres[0], centres[-1], max(len(centres), 2), retstep=True)
        if (abs(centres - even) > 0.1 * abs(step)).any():
            raise DataError(f"GeoTIFF cannot hold pixels that are uneven in {name}: {_REMEDY}")
    own = placing.template(mapping, axes).transform(recalc=True)
    # The stated one is exact, but stale in a file that was cropped.
    return stated if stated and stated.almost_equals(own, 1e-6 * abs(own.a)) else own


def _is_kept(grid: Coordinates, crs: Any, place: dict[str, Any]) -> bool:
    """GDAL drops a projection that has no GeoTIFF keys, or moves it to a second file."""
    rasterio = library("rasterio")
    with rasterio.Env(GDAL_PAM_ENABLED=False), rasterio.MemoryFile() as file:
        file.open(driver="GTiff", count=1, height=1, width=1, dtype="uint8", **place).close()
        with file.open() as image:
            kept = image.crs and library("pyproj").CRS(image.crs.to_wkt())
    return bool(kept) and placing.mean_the_same(grid, crs, kept)
