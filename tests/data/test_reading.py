"""Files as people save them give the clean file's cube, or a message that names the cause."""

import gzip
import itertools
import json
from pathlib import Path

import h5py
import netCDF4
import numpy as np
import pytest
import rasterio
import scipy.io
import xarray as xr
import zarr
from spectral.io import envi

from hsgd.data import cache
from hsgd.data.errors import DataError
from hsgd.data.request import Request
from hsgd.data.variable import Variable
from tests.data.fields import LATITUDES, from_minus_180, in_own_units, monthly, north_first, raster
from tests.data.small_scene import CHW, HWC, LABELS, netcdf

T = monthly()
pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")


@pytest.fixture
def load(tmp_path):
    """Takes paths, and xarray's objects, which it saves first."""
    numbers = itertools.count()

    def saved(data):
        if isinstance(data, Path):
            return data
        data.to_netcdf(path := tmp_path / f"{next(numbers)}.nc")
        return path

    def load(*data, labelled=True, **flags):
        flags |= {"labels": saved(flags["labels"])} if "labels" in flags else {}
        request = Request(tuple(map(saved, data)), **flags)
        return cache.load_files(request, tmp_path / "cache", labelled)

    return load


def holds(cube, *channels):
    np.testing.assert_allclose(in_own_units(cube), np.stack(channels), rtol=1e-5, atol=1e-4)


def is_scene(cube, bands=CHW):
    holds(cube, *bands[:, None])


def test_files_are_joined_in_time_and_stacked_by_name(load, monkeypatch):
    monkeypatch.setattr("hsgd.data.source._BLOCK_ELEMENTS", 20)
    u = monthly(seed=1, name="u")
    cube = load(T[12:], u[:12], T[:12], from_minus_180(north_first(u[12:]))[::-1])
    holds(cube, T, u)
    np.testing.assert_allclose(cube.means, [T[:20].mean(), u[:20].mean()], rtol=1e-6)
    assert cube.names == ["t", "u"] and "Joined t of 2 files in time" in cube.notes
    holds(load(*(T[at] for at in (2, 0, 1))), T[:3])
    holds(load(T, T + 1), T, T + 1)
    holds(load(T[12:], T[:12], ignore_coordinates=True), T[12:], T[:12])


def test_zarrs_variables_come_in_order_of_name(load, tmp_path):
    xr.Dataset({name: T + at for at, name in enumerate("vpzutq")}).to_zarr(tmp_path / "a.zarr")
    assert load(tmp_path / "a.zarr").names == list("pqtuvz")


def test_dates_that_are_spelt_out_are_dates(load):
    strings = T.time.dt.strftime("%Y-%m-%d").values
    digits = T.time.dt.strftime("%Y%m%d").values.astype(float)
    for time in (strings, ("time", digits, {"units": "day as %Y%m%d.%f"})):
        holds(cube := load(T.assign_coords(time=time)[::-1]), T)
        assert (cube.timeline.times == T.time.values.astype("datetime64[s]").astype(float)).all()


def test_complex_numbers_are_named(load, tmp_path):
    scipy.io.savemat(path := tmp_path / "a.mat", {"cube": 1j * HWC})
    with pytest.raises(DataError, match="complex numbers"):
        load(path)


def test_levels_are_matched_by_value(load):
    levels = xr.concat([T, T + 5], xr.DataArray([500, 850], dims="level"))
    holds(load(levels[:, :12], levels[::-1, 12:]), T, T + 5)
    holds(load(levels[:1, :12], levels[1:, 12:], levels[:1, 12:], levels[1:, :12]), T, T + 5)


@pytest.mark.parametrize(
    ("files", "shown"),
    [
        ((T[:13], T[12:]), "repeats 1 of the times"),
        ((T[:12], T[12:].rename("u")), "not at the same times"),
        ((T, T.assign_coords(lat=T.lat + 10).rename("u")), "rows are at lat -65 to 85"),
        ((T[:12], T[12:].assign_attrs(units="degC")), "has K and .* has degC"),
        ((T[:12], T[12:].convert_calendar("noleap")), "365-day calendar"),
        ((T, T[:, :5].rename("u")), "not on one grid"),
        ((T, T[0].rename("height")), "repeat a static field"),
        ((T.expand_dims(number=2, level=2),), "--select number=0"),
    ],
)
def test_what_does_not_fit_together_is_named(load, files, shown):
    with pytest.raises(DataError, match=shown):
        load(*files)


def test_axes_that_the_file_declares_are_believed(load, tmp_path):
    square = xr.DataArray(T.values[:, :, :6], {"time": T.time}, ("time", "j", "i"), "t")
    holds(load(square), square)
    holds(load(square.rename(time="k")), square)  # by its units alone
    holds(load(T.transpose("lon", "time", "lat")), T)
    holds(load(T.expand_dims(number=1, level=1)), T)
    members = xr.concat([T, T + 1], "number").expand_dims(level=[500, 850])
    holds(load(members, select=(("number", 1),)), T + 1, T + 1)
    with pytest.raises(DataError, match="--select member"):
        load(T, select=(("member", 0),))
    for interleave, layout in itertools.product(("bsq", "bip"), ("bands-first", "bands-last")):
        envi.save_image(str(path := tmp_path / "a.hdr"), HWC, interleave=interleave, force=True)
        is_scene(load(path, layout=layout))
    holds(load(path, layout="thw"), CHW)


def test_latitudes_are_found_under_other_names(load):
    apart = T.rename(lat="latitude").drop_vars("latitude").to_dataset()
    assert (load(apart.assign(lat=("latitude", LATITUDES))).latitudes == LATITUDES).all()
    curved = LATITUDES[:, None] + np.arange(8)
    grid = {"nav": (("j", "i"), curved, {"units": "degrees_north"})}
    assert (load(xr.Dataset({"t": (("time", "j", "i"), T.values)}, grid)).latitudes == curved).all()
    assert load(T.rename(lat="y").assign_coords(y=1000.0 * np.arange(6))).latitudes is None
    if (real := Path("/usr/share/ncarg/data/cdf/sst30e_netcdf.nc")).exists():
        with netCDF4.Dataset(real) as file:
            assert (load(real).latitudes == file["lat"][:]).all()


@pytest.mark.parametrize(
    ("stored", "hole", "attributes", "fill_value", "scale"),
    [
        ("i2", 32766, {"scale_factor": 0.5, "fill": -32767}, 32766, 0.5),
        ("i2", 32766, {"scale_factor": 0.5}, 16383, 0.5),
        ("f4", 1e20, {"missing_value": np.float64(1e20)}, None, 1),
        ("f8", 1e20, {"missing_value": np.float32(1e20)}, None, 1),
        ("f4", -99.9, {"missing_value": "-99.9"}, None, 1),
        ("i2", -32767, {}, None, 1),
        ("i2", 6000, {"valid_range": np.array([0, 5500], "i2")}, None, 1),
        ("i2", 6000, {"valid_range": np.array([0, 55], "f4"), "scale_factor": 0.01}, None, 0.01),
        ("f4", -9999, {"fill": np.nan}, None, 1),
    ],
)
def test_missing_values_of_netcdf(load, tmp_path, stored, hole, attributes, fill_value, scale):
    values = np.where(CHW < 600, hole, CHW.astype(float)).astype(stored)
    netcdf(path := tmp_path / "a.nc", values, ("band", "y", "x"), **attributes)
    is_scene(load(path, fill_value=fill_value), np.where(CHW < 600, np.nan, scale * CHW))


def test_a_true_minus_9999_stays_where_the_file_names_another_fill_value(load, tmp_path):
    deep = np.where(CHW < 600, -9999, CHW).astype("i2")
    netcdf(tmp_path / "a.nc", deep, ("band", "y", "x"), fill=-32768)
    for path in tmp_path / "a.nc", raster(tmp_path / "a.tif", deep, nodata=-32768):
        assert load(path).missing_share == 0


def test_rasters_masks_scales_and_places(load, tmp_path):
    for count in (1, 5):
        cube = load(raster(tmp_path / f"{count}.tif", CHW[:count], mask=LABELS > 0))
        is_scene(cube, np.where(LABELS > 0, CHW[:count], np.nan))
    infrared = (CHW[:4] % 7).astype("u1")
    is_scene(load(raster(tmp_path / "rgbn.tif", infrared)), infrared)
    rgba = np.concatenate([infrared[:3], 255 * (LABELS > 0)[None].astype("u1")])
    is_scene(load(raster(tmp_path / "rgba.tif", rgba)), np.where(LABELS > 0, rgba[:3], np.nan))
    with rasterio.open(scene := raster(tmp_path / "scaled.tif", CHW), "r+") as image:
        image.scales = scales = 0.5, 1, 2, 3, 4
    is_scene(load(scene), CHW * np.reshape(scales, (-1, 1, 1)))
    south_up = rasterio.Affine(20, 0, 500000, 0, 20, 4480000 - 20 * 26)
    truth = raster(tmp_path / "gt.tif", LABELS[None, ::-1].astype("u1"), transform=south_up)
    assert (load(scene, labels=truth).labels == LABELS // 10).all()
    with pytest.raises(DataError, match="EPSG:32617"):
        load(scene, raster(tmp_path / "far.tif", CHW, crs="EPSG:32617"))


def test_envi_as_it_comes(load, tmp_path):
    header, data = tmp_path / "a.hdr", tmp_path / "a.img"
    envi.save_image(str(header), HWC, interleave="bil", metadata={"wavelength": [1, 2, 3, 4, 5]})
    text, stored = header.read_text(), data.read_bytes()
    header.write_text(text.replace("= bil", "= Bil") + "description = {5 µm}\n", "latin-1")
    is_scene(cube := load(header))
    assert cube.fields[0].levels.values.tolist() == [1, 2, 3, 4, 5]
    for wrong, shown in [("bands = 4", "header says"), ("bands = 1000000000", "a.img")]:
        header.write_text(text.replace("bands = 5", wrong))
        with pytest.raises(DataError, match=shown):
            load(header)
    header.write_text(text.replace("= bil", "= bli"))
    with pytest.raises(DataError, match="interleave"):
        load(header)
    header.write_text(text + "file compression = 1\n")
    data.write_bytes(gzip.compress(stored))
    is_scene(load(header))
    data.write_bytes(gzip.compress(stored)[:-100])
    with pytest.raises(DataError, match=r"a\.img"):
        load(header)


def test_groups_and_structs(load, tmp_path):
    tree = {"/": T.to_dataset().drop_vars("t"), "/model/out": T.to_dataset().drop_vars(T.coords)}
    cube = load(xr.DataTree.from_dict(tree))
    holds(cube, T)
    assert cube.names == ["model/out/t"] and (cube.latitudes == LATITUDES).all()
    two = xr.DataTree.from_dict({"a": T.to_dataset(), "b": (T + 1).to_dataset()})
    with pytest.raises(DataError, match=r"a/t .* b/t .*--variable"):
        load(two)
    holds(load(two, variables=("b/t",)), T + 1)
    members = {"cube": HWC, "truth": LABELS}
    scipy.io.savemat(tmp_path / "old.mat", {"scene": members, "nm": np.arange(5.0)})
    with h5py.File(tmp_path / "new.mat", "w") as file:
        file.update({f"scene/{name}": each.T for name, each in members.items()})
        file["nm"] = np.ones((5, 1))
    for name in "old.mat", "new.mat":
        is_scene(cube := load(tmp_path / name))
        assert (cube.labels == LABELS // 10).all() and "scene.truth" in cube.notes[1]
    scipy.io.savemat(tmp_path / "vector.mat", {"nm": np.arange(5.0)})
    with pytest.raises(DataError, match="holds no image: it has nm"):
        load(tmp_path / "vector.mat")


@pytest.mark.parametrize("version", [2, 3])
def test_zarr(load, tmp_path, version):
    holed = T.where(T > 279)
    packed = {"dtype": "i2", "scale_factor": 1e-3, "add_offset": 280, "_FillValue": -32768}
    encoding = {"t": packed | {"chunks": (5, 4, 3)}}
    holed[::-1].to_zarr(tmp_path / "a.zarr", zarr_format=version, encoding=encoding)
    np.testing.assert_allclose(in_own_units(load(tmp_path / "a.zarr"))[0], holed, atol=1e-3)
    floats = {"t": {"_FillValue": 1e20}}
    holed.to_zarr(tmp_path / "a.zarr", zarr_format=version, mode="w", encoding=floats)
    holds(load(tmp_path / "a.zarr"), holed)
    zarr.create_array(tmp_path / "bare.zarr", data=CHW, zarr_format=version)
    is_scene(load(tmp_path / "bare.zarr", layout="chw"))


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("named", [False, True])
def test_zarrs_unwritten_chunks_are_missing_unless_they_are_zeros(load, tmp_path, version, named):
    def half_written(name, fill, **attributes):
        axes = ["band", "y", "x"] if named else None
        array = zarr.open_group(path := tmp_path / name, zarr_format=version).create_array(
            "a",
            shape=CHW.shape,
            chunks=(5, 13, 31),
            dtype="i2",
            fill_value=fill,
            dimension_names=axes if version == 3 else None,
            attributes=attributes | {"_ARRAY_DIMENSIONS": axes} if version == 2 else attributes,
        )
        array[:, :13] = CHW[:, :13]
        return path

    written = np.arange(26)[:, None] < 13
    is_scene(load(half_written("a.zarr", -32768), layout="chw"), np.where(written, CHW, np.nan))
    if version == 3:  # In version 2, xarray takes even a fill value of 0 for missing.
        is_scene(cube := load(half_written("b.zarr", 0), layout="chw"), np.where(written, CHW, 0))
        assert "1 of the 2 chunks" in cube.notes[0]
        with pytest.raises(DataError, match="never written, and would read as 280"):
            load(half_written("c.zarr", 0, add_offset=280), layout="chw")


def test_a_surface_field_beside_levels_under_a_layout(load):
    levels = xr.concat([T, T + 5], xr.DataArray([500, 850], dims="level"))
    data = xr.Dataset({"t": levels.transpose("time", ...), "surface": T + 9})
    for layout in "tchw", "bands-first":
        holds(load(data, layout=layout), T, T + 5, T + 9)


def test_latitudes_in_radians_weigh_as_degrees(load):
    radians = T.assign_coords(lat=("lat", np.radians(LATITUDES), {"units": "radians"}))
    np.testing.assert_allclose(load(radians).latitudes, LATITUDES)


def test_a_zarr_store_cannot_make_us_unpickle(load, tmp_path):
    T.to_zarr(store := tmp_path / "a.zarr", zarr_format=2)
    metadata = json.loads((file := store / "lat" / ".zarray").read_text())
    file.write_text(json.dumps(metadata | {"filters": [{"id": "pickle"}]}))
    with pytest.raises(DataError, match="never loaded"):
        load(store)


THREE = LABELS // 10
HEIGHTS = np.arange(26 * 31).reshape(26, 31)


@pytest.mark.parametrize(
    ("beside", "flags", "classes"),
    [
        ({"gt": THREE}, {}, [1, 2]),
        ({"gt": THREE - 1}, {}, [0, 1]),
        ({"gt": THREE}, {"unlabelled": (-1,)}, [0, 1, 2]),
        ({"gt": THREE % 2}, {"label_variable": "gt"}, [0, 1]),
        ({"gt": THREE, "other": THREE + 1}, {"label_variable": "gt"}, [1, 2]),
        ({"gt": THREE, "dem": HEIGHTS}, {}, [1, 2]),
        ({"gt": HEIGHTS}, {"classes": 805}, list(range(1, 806))),
        ({"gt": np.choose(THREE, [255, 0, 1])}, {"unlabelled": (255,)}, [0, 1]),
        ({"dem": HEIGHTS}, {}, []),
        ({"gt": THREE, "other": THREE}, {"labelled": False}, []),
        ({"gt": THREE, "other": THREE}, {}, "gt .* other .*--label-variable"),
        ({"gt": THREE % 2}, {}, "may be a mask"),
        ({"gt": np.choose(THREE, [255, 0, 1])}, {}, "--unlabelled"),
        ({"gt": np.where(CHW[0] < 600, np.nan, THREE)}, {}, "--unlabelled"),
        ({"gt": 0 * THREE + 1}, {}, "two or more classes"),
        ({"dem": HEIGHTS}, {"label_variable": "dem"}, "806 different values"),
    ],
)
def test_labels(load, tmp_path, beside, flags, classes):
    np.savez(path := tmp_path / "a.npz", x=CHW, **beside)
    if isinstance(classes, str):
        with pytest.raises(DataError, match=classes):
            load(path, **flags)
        return
    cube = load(path, **flags)
    assert cube.classes == classes
    assert any(note.startswith("Left out") for note in cube.notes) == (len(beside) > bool(classes))
    if classes:
        known = np.isin(beside["gt"], classes)
        assert (np.take(classes, cube.labels[known] - 1) == beside["gt"][known]).all()
        assert not cube.labels[~known].any()


def test_labels_are_turned_to_the_grid(load):
    truth = (T[0].drop_vars("time") * 1000).astype(int) % 3 + 1
    cube = load(T[:1], labels=from_minus_180(north_first(truth)).T.rename("gt"))
    assert (cube.labels == truth.values).all()


@pytest.mark.parametrize("kind", ["NETCDF3_CLASSIC", "NETCDF3_64BIT", "NETCDF3_64BIT_DATA"])
@pytest.mark.parametrize("records", [[], ["time"]])
def test_a_classic_file_that_lacks_its_last_bytes_is_refused(load, tmp_path, kind, records):
    T.to_netcdf(path := tmp_path / "a.nc", format=kind, engine="netcdf4", unlimited_dims=records)
    holds(load(path), T)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(DataError, match=r"a\.nc is truncated"):
        load(path)


def test_headers_that_do_not_fit(load, tmp_path):
    np.save(path := tmp_path / "a.npy", CHW)
    path.write_bytes(path.read_bytes() + bytes(100))
    with pytest.raises(DataError, match="where its header says"):
        load(path, layout="chw")
    with netCDF4.Dataset(path := tmp_path / "huge.nc", "w") as file:
        axes = [file.createDimension(name, 10**4) for name in ("time", "lat", "lon")]
        file.createVariable("t", "f4", axes)
    with pytest.raises(DataError, match="the limit is"):
        load(path)


@pytest.mark.parametrize("chunks", [(24, 2, 3), (1, 6, 8), (7, 4, 5)])
def test_each_chunk_is_read_once_a_pass(load, tmp_path, monkeypatch, chunks):
    T.to_netcdf(path := tmp_path / "a.nc", encoding={"t": {"zlib": True, "chunksizes": chunks}})
    touched, read = [], Variable.read

    def counted(variable, index=None):
        spans = zip(index or (), chunks, strict=False)
        if index:
            touched.extend(
                itertools.product(*(range(s.start // n, -(-s.stop // n)) for s, n in spans))
            )
        return read(variable, index)

    monkeypatch.setattr("hsgd.data.source._BLOCK_ELEMENTS", 300)
    monkeypatch.setattr(Variable, "read", counted)
    holds(load(path), T)
    assert len(touched) == 2 * len(set(touched))


@pytest.mark.parametrize(
    ("step", "frames", "calendar", "alike"),
    [
        ("MS", 60, "standard", lambda time: time.dt.month),
        ("ME", 60, "360_day", lambda time: time.dt.month),
        ("6h", 60, "standard", lambda time: time.dt.hour),
        ("D", 1080, "360_day", lambda time: time.dt.month),
        ("MS", 20, "standard", lambda time: 0 * time.dt.month),
    ],
)
def test_the_season_comes_from_the_dates(load, step, frames, calendar, alike):
    dates = xr.date_range("2001-03-01", periods=frames, freq=step, calendar=calendar)
    field = monthly(frames).assign_coords(time=dates).drop_isel(time=[7, 8])
    cube = load(field)
    timeline = cube.timeline
    phases = timeline.season(cube.holdout.first_test_frame).phase(timeline.times)
    expected = alike(field.time).values
    assert ((phases == phases[:, None]) == (expected == expected[:, None])).all()
    assert timeline.stretches.tolist() == [0] * 7 + [1] * (frames - 9)
