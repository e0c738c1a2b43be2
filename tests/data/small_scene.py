"""One small labelled scene, and a writer of plain netCDF files."""

import netCDF4
import numpy as np

CHW = np.random.default_rng(0).integers(100, 5000, (5, 26, 31)).astype(np.int16)
HWC = CHW.transpose(1, 2, 0)
LABELS = np.random.default_rng(1).choice([0, 10, 20], CHW.shape[1:])


def netcdf(path, values, dimensions, kind="NETCDF4", **attributes):
    with netCDF4.Dataset(path, "w", format=kind) as file:
        for name, size in zip(dimensions, values.shape, strict=True):
            file.createDimension(name, size)
            file.createVariable(name, "f4", (name,))[:] = np.arange(size)
        variable = file.createVariable(
            "field", values.dtype, dimensions, fill_value=attributes.pop("fill", None)
        )
        variable[:] = values
        variable.setncatts(attributes)
