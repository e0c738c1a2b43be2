"""Small gridded data, written by the field's own libraries."""

import numpy as np
import pandas as pd
import rasterio
import xarray as xr

LATITUDES, LONGITUDES = np.linspace(-75, 75, 6), np.arange(0.0, 360, 45)
UTM = {"crs": "EPSG:32616", "transform": rasterio.Affine(20, 0, 500000, 0, -20, 4480000)}


def monthly(frames=24, start="2000-01-01", seed=0, name="t"):
    values = 280 + np.random.default_rng(seed).normal(size=(frames, 6, 8)).astype("f4")
    coordinates = {
        "time": pd.date_range(start, periods=frames, freq="MS"),
        "lat": ("lat", LATITUDES, {"units": "degrees_north"}),
        "lon": ("lon", LONGITUDES, {"units": "degrees_east"}),
    }
    return xr.DataArray(values, coordinates, ("time", "lat", "lon"), name, {"units": "K"})


def north_first(field):
    return field.isel(lat=slice(None, None, -1))


def from_minus_180(field):
    return field.assign_coords(lon=field.lon.copy(data=(field.lon + 180) % 360 - 180)).sortby("lon")


def raster(path, values, mask=None, driver="GTiff", **profile):
    sizes = dict(zip(("count", "height", "width"), values.shape, strict=True))
    with (
        rasterio.Env(GDAL_TIFF_INTERNAL_MASK=True),
        rasterio.open(path, "w", driver, dtype=values.dtype, **sizes, **UTM | profile) as image,
    ):
        image.write(values)
        if mask is not None:
            image.write_mask(mask)
    return path


def in_own_units(cube):
    return cube.values * cube.deviations[:, None, None, None] + cube.means[:, None, None, None]
