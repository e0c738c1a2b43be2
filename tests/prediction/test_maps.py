"""The maps of a forecast say where, when and in what units."""

import numpy as np
import xarray as xr

from hsgd.cli.tasks.maps import draw_maps
from hsgd.data import cache
from hsgd.data.request import Request
from tests.data.fields import monthly, north_first


def drawn(data, folder, corner=(0, 0)):
    data.to_netcdf(path := folder / "a.nc")
    cube = cache.load_files(Request((path,)), folder / "cache")
    window = cube.values[:, 5, corner[0] :, corner[1] :]
    figure = draw_maps(cube, {"truth": window}, (4, 5), corner)
    return figure.get_suptitle(), *figure.axes


def test_each_value_is_drawn_at_its_place_with_north_up(tmp_path):
    data = north_first(monthly(6))
    title, axes, bar = drawn(data, tmp_path, (2, 4))
    assert "for 2000-06-01" in title and "from 2000-05-01" in title
    assert (axes.get_xlabel(), bar.get_ylabel()) == ("longitude (°E)", "t (K)")
    corners = (mesh := axes.collections[0]).get_coordinates()
    east, north = ((corners[:-1, :-1] + corners[1:, 1:]) / 2).transpose(2, 0, 1)
    wanted = data[5].sel(lon=xr.DataArray(east), lat=xr.DataArray(north))
    np.testing.assert_allclose(mesh.get_array(), wanted, rtol=1e-6)
    assert not axes.yaxis_inverted()


def test_a_curved_grid_and_none(tmp_path):
    bare = xr.Dataset({"t": (("time", "y", "x"), monthly(6).values)})
    title, axes, _ = drawn(bare, tmp_path)
    assert "for frame 5" in title and axes.get_ylabel() == "row" and axes.yaxis_inverted()
    rows, columns = np.indices((6, 8))
    across_the_date_line = (176.0 + columns + rows / 4 + 180) % 360 - 180
    grid = {"lat": (("y", "x"), rows + columns / 4), "lon": (("y", "x"), across_the_date_line)}
    _, axes, _ = drawn(bare.assign_coords(grid), tmp_path)
    assert 175 < axes.get_xlim()[0] < axes.get_xlim()[1] < 186
