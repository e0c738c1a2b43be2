"""Predictions lie where their input does, as GDAL reads them, and meet the CF that they claim."""

import netCDF4
import numpy as np
import pyproj
import pytest
import rasterio
import rioxarray  # noqa: F401
import tifffile
import xarray as xr
from compliance_checker.suite import CheckSuite
from rasterio.control import GroundControlPoint
from rasterio.rpc import RPC

import hsgd
from hsgd.data import cache
from hsgd.data.errors import DataError
from hsgd.data.request import Request
from tests.data.fields import UTM, monthly, raster
from tests.prediction.models import untrained

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
SCENE = np.random.default_rng(0).normal(size=(2, 6, 8)).astype("f4")
X, Y = 500010 + 20.0 * np.arange(8), 4479990 - 20.0 * np.arange(6)
ZONE = pyproj.CRS(UTM["crs"]).to_cf()
PARAMETERS = {key: each for key, each in ZONE.items() if key != "crs_wkt"}
HEIGHT = 35786023.0
GOES = {
    "grid_mapping_name": "geostationary",
    "perspective_point_height": HEIGHT,
    "semi_major_axis": 6378137.0,
    "semi_minor_axis": 6356752.31414,
    "latitude_of_projection_origin": 0.0,
    "longitude_of_projection_origin": -75.0,
    "sweep_angle_axis": "x",
}
ROTATED = {
    "grid_mapping_name": "rotated_latitude_longitude",
    "grid_north_pole_latitude": 39.25,
    "grid_north_pole_longitude": -162.0,
}
POINTS = [
    GroundControlPoint(row, column, 10 + column / 9, 50 - row / 7, 0)
    for row, column in ((0, 0), (0, 8), (6, 0), (5, 7))
]


def projected(mapping, x=X, y=Y, units="m", pointer="crs"):
    axes = {name: (name, each, {"units": units}) for name, each in {"x": x, "y": y}.items()}
    field = ("band", "y", "x"), SCENE, {"grid_mapping": pointer} if pointer else {}
    return xr.Dataset({"a": field, "crs": ((), 0, mapping)}, axes)


def with_degrees(data):
    x, y = np.meshgrid(X, Y)
    east, north = pyproj.Transformer.from_crs(UTM["crs"], 4326, always_xy=True).transform(x, y)
    data = data.assign(wgs=((), 0, pyproj.CRS(4326).to_cf()))
    return data.assign_coords(lat=(("y", "x"), north), lon=(("y", "x"), east))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    np.save(path := (folder := tmp_path_factory.mktemp("mae")) / "a.npy", SCENE)
    return hsgd.load_model(untrained(folder, f"--data={path}", "--layout=chw", "--task=mae")[1])


def place_of(name, row=1, column=2):
    """A pixel's longitude and latitude. GDAL turns a NetCDF's rows north up, as ours are."""
    with rasterio.open(name) as image:
        to_degrees = pyproj.Transformer.from_crs(image.crs.to_wkt(), 4326, always_xy=True)
        return to_degrees.transform(*image.xy(row, column))


def faults_of(path):
    """What the IOOS checker counts as errors or warnings, for the version that the file claims."""
    CheckSuite.load_all_available_checkers()
    with netCDF4.Dataset(path) as file:
        version = file.Conventions.replace("CF-", "cf:")
        results, crashes = CheckSuite().run_all(file, [version], skip_checks=[])[version]
    assert not crashes
    failed = (e for e in results if e.value is False or np.ptp(np.array(e.value, int)))
    # CF would rather have bands before time, but readers of our files have them after it.
    return [
        text for e in failed if e.weight > 1 for text in e.msgs if "recommended order" not in text
    ]


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    "data",
    [
        projected(ZONE),
        projected(ZONE, X / 1000, Y / 1000, "km"),
        projected({"crs_wkt": ZONE["crs_wkt"]}, X / 1000, Y / 1000, "kilometers"),
        projected(PARAMETERS),
        projected(PARAMETERS | {"false_easting": 500.0}, X / 1000, Y / 1000, "km"),
        projected(ZONE | {"GeoTransform": "0 5 0 0 0 -5"}),
        projected(ZONE, pointer="crs: x y"),
        with_degrees(projected(ZONE, pointer="wgs: lat lon crs: x y")),
        projected(ZONE, pointer=None).rename(crs="spatial_ref"),
    ],
)
def test_a_projected_netcdf_keeps_its_place(model, tmp_path, data):
    model.predict(data, tif := tmp_path / "out.tif")
    model.predict(data, nc := tmp_path / "out.nc")
    wanted = pyproj.Proj(UTM["crs"])(X[2], Y[1], inverse=True)
    assert place_of(tif) == pytest.approx(wanted, abs=1e-7)
    assert faults_of(nc) == []
    written = xr.load_dataset(nc, decode_coords="all")
    np.testing.assert_allclose(written.x, X)
    by_rioxarray = pyproj.Proj(written.rio.crs)(written.x[2], written.y[1], inverse=True)
    assert by_rioxarray == pytest.approx(wanted, abs=1e-7)
    assert place_of(f"netcdf:{nc}:a") == pytest.approx(wanted, abs=1e-7)


@pytest.mark.sampled(2)
@pytest.mark.parametrize(("units", "factor"), [("rad", 1), ("microradian", 1e6)])
def test_a_geostationary_images_angles_become_metres(model, tmp_path, units, factor):
    # The worked example of the GOES-R Product User's Guide.
    x, y = -0.024052 + 56e-6 * np.arange(-2, 6), 0.095340 - 56e-6 * np.arange(-1, 5)
    data = projected(GOES, factor * x, factor * y, units)
    model.predict(data, tif := tmp_path / "out.tif")
    assert place_of(tif) == pytest.approx((-84.690932, 33.846162), abs=1e-4)
    model.predict(data, nc := tmp_path / "out.nc")
    assert place_of(f"netcdf:{nc}:a") == pytest.approx((-84.690932, 33.846162), abs=1e-4)
    assert faults_of(nc) == []


def test_latitudes_and_longitudes_in_radians_become_degrees(model, tmp_path):
    x, y = np.radians(np.arange(10.0, 18)), np.radians(np.arange(50.0, 44, -1))
    data = projected({}, x, y, "radians", None).rename(x="lon", y="lat")
    for out in tmp_path / "out.tif", tmp_path / "out.nc":
        model.predict(data, out)
    assert place_of(tmp_path / "out.tif") == pytest.approx((12, 49))
    assert faults_of(out) == [] and xr.load_dataset(out).lon[2] == pytest.approx(12)


@pytest.mark.parametrize(
    ("crs", "is_cf"), [("EPSG:32616", True), ("EPSG:2263", True), ("EPSG:3857", False)]
)
def test_a_rasters_place_survives_netcdf(model, tmp_path, crs, is_cf):
    wanted = place_of(scene := raster(tmp_path / "a.tif", SCENE, crs=crs))
    model.predict(scene, nc := tmp_path / "out.nc")
    model.predict(nc, tif := tmp_path / "out.tif")
    assert place_of(tif) == pytest.approx(wanted, abs=1e-7)
    assert place_of(f"netcdf:{nc}:a") == pytest.approx(wanted, abs=1e-7)
    assert faults_of(nc) == [] if is_cf else "Conventions" not in xr.load_dataset(nc).attrs


def test_control_points_and_a_sensors_model_are_kept(model, tmp_path):
    terms = [1.0] + [0.5] * 19
    sensor = RPC(0, 9, 50, 1, terms, terms, 3, 3, 10, 1, terms, terms, 4, 4, 0.5, 0.5)
    place = {"crs": "EPSG:4326", "transform": None, "gcps": POINTS, "rpcs": sensor}
    model.predict(scene := raster(tmp_path / "a.tif", SCENE, **place), tmp_path / "out.tif")
    model.predict(scene, nc := tmp_path / "out.nc")
    model.predict(nc, tmp_path / "again.tif")
    for name in "out.tif", "again.tif":
        with rasterio.open(tmp_path / name) as image:
            points, crs = image.gcps
            assert crs == "EPSG:4326" and image.rpcs == sensor
        assert [(e.row, e.col, e.x, e.y) for e in points] == [
            (e.row, e.col, e.x, e.y) for e in POINTS
        ]
    assert len(xr.load_dataset(nc, decode_coords="all").rio.get_gcps()) == 4


def test_a_turned_raster_stays_turned(model, tmp_path):
    turned = UTM["transform"] * rasterio.Affine.rotation(30)
    model.predict(raster(tmp_path / "a.tif", SCENE, transform=turned), out := tmp_path / "out.tif")
    with rasterio.open(out) as image:
        assert image.transform == turned


@pytest.mark.parametrize("pages", [False, True])
def test_a_tiff_behind_a_thumbnail_keeps_its_place(model, tmp_path, pages):
    wanted = place_of(plain := raster(tmp_path / "plain.tif", SCENE))
    with tifffile.TiffFile(plain) as file:
        tags = [each.astuple() for each in file.pages[0].tags if 33550 <= each.code <= 34737]
    with tifffile.TiffWriter(scene := tmp_path / "a.tif") as file:
        file.write(SCENE[0, :3, :4], metadata=None)
        planes = None if pages else "separate"
        file.write(SCENE, photometric="minisblack", planarconfig=planes, extratags=tags)
    model.predict(scene, out := tmp_path / "out.tif")
    assert place_of(out) == pytest.approx(wanted, abs=1e-7)


@pytest.mark.parametrize(
    ("data", "shown"),
    [
        (projected(ROTATED, X / 1e5, Y / 1e5, "degrees"), "rotated_latitude_longitude"),
        (with_degrees(projected(ZONE, pointer="wgs: lat lon")), "curved grid"),
        (projected(ZONE, X + np.arange(8) ** 2), "uneven in x"),
    ],
)
def test_what_geotiff_would_misplace_goes_to_netcdf(model, tmp_path, data, shown):
    with pytest.raises(DataError, match=rf"{shown}.*\.nc"):
        model.predict(data, tmp_path / "out.tif")
    assert list(tmp_path.iterdir()) == []
    model.predict(data, nc := tmp_path / "out.nc")
    assert faults_of(nc) == []


def test_projections_are_compared_by_what_they_mean(tmp_path):
    def stacked(mapping, *axes):
        projected(mapping, *axes).to_netcdf(other := tmp_path / "b.nc")
        request = Request((raster(tmp_path / "a.tif", SCENE), other))
        return cache.load_files(request, tmp_path / "cache")

    assert len(stacked(PARAMETERS).names) == 4
    assert len(stacked(ZONE, X / 1000, Y / 1000, "km").names) == 4
    with pytest.raises(DataError, match="another projection"):
        stacked(PARAMETERS | {"longitude_of_central_meridian": -81.0})


@pytest.mark.parametrize("dated", [True, False])
def test_a_forecast_from_a_careless_file_meets_cf(tmp_path, dated):
    levels = xr.DataArray([500, 850], dims="level", attrs={"units": "hPa"})
    bands = xr.DataArray([660, 670, 665], dims="wavelength", attrs={"units": "nm"})
    field = monthly(12)
    fields = {"2m-t": field, "u": field.assign_attrs(units="M/S")}
    fields |= {"t": xr.concat([field] * 2, levels), "light": xr.concat([field] * 3, bands)}
    data = xr.Dataset(fields).assign_coords(lat=field.lat.values)
    (data if dated else data.drop_vars("time")).to_netcdf(path := tmp_path / "a.nc")
    model = hsgd.load_model(untrained(tmp_path, f"--data={path}", "--patch=2")[1])
    model.predict(path, out := tmp_path / "out.nc")
    assert faults_of(out) == []
    assert xr.load_dataset(out).u.original_units == "M/S"


def test_times_that_are_no_dates_claim_no_cf(model, tmp_path):
    model.predict(projected(ZONE).expand_dims(time=[1, 2]), out := tmp_path / "out.nc")
    assert "Conventions" not in xr.load_dataset(out).attrs


def test_a_class_map_meets_cf(tmp_path):
    scene, truth = raster(tmp_path / "a.tif", SCENE), (SCENE[:1] > 0).astype("u1")
    labels = raster(tmp_path / "gt.tif", truth)
    model = hsgd.load_model(untrained(tmp_path, f"--data={scene}", f"--labels={labels}")[1])
    model.predict(scene, out := tmp_path / "out.nc")
    assert faults_of(out) == []
