"""From `hsgd train` to a file of predictions, against the same network applied by hand."""

import json
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import rasterio
import torch
import xarray as xr
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import hsgd
from experiments.common.one_worker import task_from_flags
from hsgd.cli.final_model import export
from hsgd.cli.main import main
from hsgd.data.scenes import WEATHER
from hsgd.telemetry.log import read_log
from tests.data.fields import UTM, from_minus_180, monthly, north_first, raster
from tests.prediction.models import SMALL, untrained

SERIES = monthly(60)
SERIES += 5 * np.cos(SERIES.time.dt.month / 2).astype("f4")
SERIES[:, 2, 3] = np.nan
SCENE = (np.random.default_rng(0).normal(size=(4, 27, 31)) * 50 + 900).astype("f4")
SCENE[:, 0, :5] = np.nan
TRUTH = np.where(SCENE[0] > 900, 7, 0).astype("u1")


def predicted(model, data, *flags, ending=".nc"):
    out = Path(tempfile.mkdtemp(dir=model.parent), "out" + ending)
    if isinstance(data, (xr.DataArray, xr.Dataset)):
        data.to_netcdf(data := out.with_name("in.nc"))
    assert main(["predict", str(model), str(data), f"--out={out}", *flags]) == 0
    return xr.load_dataset(out) if ending == ".nc" else rasterio.open(out)


@pytest.fixture(scope="module")
def forecaster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("forecast")
    xr.merge([SERIES, (2 * SERIES).rename("u")]).to_netcdf(folder / "a.nc")
    flags = "--workers=1", "--model-parallel=2", "--steps=4", "--patch=2", "--window=4"
    assert main(["train", f"--data={folder}/a.nc", f"--out={folder}", *SMALL, *flags]) == 0
    return folder / "model.safetensors", xr.load_dataset(folder / "a.nc")


@pytest.mark.slow
def test_forecasts_score_what_training_printed(forecaster):
    path, data = forecaster
    model, errors = hsgd.load_model(path.parent), []
    truth, weights = data.to_array().values, np.cos(np.deg2rad(data.lat.values))[:, None]
    for start in range(45, 59):
        forecasts = model.predict(path.with_name("a.nc"), frame=start)
        for lead in (each for each in (1, 2, 3) if 48 <= start + each < 60):
            gap = forecasts[:, lead - 1] - truth[:, start + lead]
            errors.append((gap / model.deviations[:, None, None]) ** 2)
    mean = np.nansum(errors * weights) / (np.isfinite(errors) * weights).sum()
    scores = read_log(path.with_name("log.jsonl"))[-1]["scores"]
    assert mean == pytest.approx(scores["model"], rel=1e-4)
    by_month = data.isel(time=slice(48)).groupby("time.month").mean()
    departures = (data.isel(time=slice(48, None)).groupby("time.month") - by_month).to_array()
    squares = (departures / xr.DataArray(model.deviations, dims="variable")) ** 2
    expected = squares.weighted(np.cos(np.deg2rad(data.lat))).mean()
    assert scores["climatology"] == pytest.approx(float(expected), rel=1e-4)


def test_forecasts_have_the_inputs_coordinates_however_it_lies(forecaster):
    path, data = forecaster
    plain = predicted(path, data)
    assert (plain.time == pd.date_range("2005-01-01", periods=3, freq="MS")).all()
    assert plain.t.units == "K" and (plain.t.isnull() == SERIES[0].isnull().values).all()
    turned = from_minus_180(north_first(data))[["u", "t"]].assign(other=data.t).isel(time=[-1, -2])
    xr.testing.assert_allclose(predicted(path, turned), from_minus_180(north_first(plain)))
    part = {"lat": slice(4), "lon": slice(4, None)}
    xr.testing.assert_allclose(predicted(path, data.isel(part)), plain.isel(part))
    array = hsgd.load_model(path).predict(data.to_array().values[:, -1], date="2004-12-01")
    np.testing.assert_allclose(array, plain.to_array(), rtol=1e-6)
    with predicted(path, data, ending=".tif") as image:
        assert image.descriptions[3] == "u, 2005-02-01T00:00:00" and image.crs == "EPSG:4326"
        (pixel,) = image.sample([(90, 45)])
        assert pixel[3] == plain.u.sel(lon=90, lat=45)[1]


def test_other_ways_to_give_the_same_data(forecaster):
    path, data = forecaster
    model, plain = hsgd.load_model(path), predicted(path, data).to_array()
    masked = np.ma.array(data.to_array().fillna(-9999)[:, -1], mask=data.to_array().isnull()[:, -1])
    for given, flags in [
        (data.assign(t=data.t.assign_attrs(units="kelvin")), {}),
        (masked, {"date": "2004-12-01"}),
        (data.drop_vars("time"), {"date": "2004-12-01"}),
        (data[["u", "t"]], {"date": "2004-12-01", "ignore_coordinates": True}),
    ]:
        np.testing.assert_allclose(model.predict(given, **flags), plain, rtol=1e-6)


def test_bands_are_matched_by_name(tmp_path):
    def named(name, order):
        with rasterio.open(path := raster(tmp_path / name, SCENE[order]), "r+") as image:
            image.descriptions = [["blue", "green", "red", "nir"][at] for at in order]
        return path

    model = hsgd.load_model(untrained(tmp_path, f"--data={named('a.tif', [0, 1, 2, 3])}")[1])
    turned = model.predict(named("b.tif", [3, 1, 0, 2]))
    np.testing.assert_allclose(turned, model.predict(SCENE), rtol=1e-5)


def test_a_level_that_is_no_axis_is_matched_too(tmp_path):
    both = xr.concat([SERIES + 2, SERIES], xr.DataArray([850, 500], dims="level"))
    both.sel(level=500).to_netcdf(path := tmp_path / "a.nc")
    model = hsgd.load_model(untrained(tmp_path, f"--data={path}", "--patch=2")[1])
    np.testing.assert_allclose(model.predict(both), model.predict(path), rtol=1e-6)
    with pytest.raises(ValueError, match="at the level 500, and the data has it at 850"):
        model.predict(both.sel(level=850))


def test_a_projection_is_not_lost(forecaster, tmp_path):
    path, data = forecaster
    crs = xr.DataArray(0, attrs={"grid_mapping_name": "lambert_conformal_conic"})
    data = data.assign(crs=crs, t=data.t.assign_attrs(grid_mapping="crs"))
    with pytest.raises(ValueError, match="crs_wkt"):
        hsgd.load_model(path).predict(data, tmp_path / "out.tif")


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        (lambda data: data[["t"]], "needs t, u"),
        (lambda data: data.assign(t=data.t.assign_attrs(units="degC")), "in K"),
        (lambda data: data.assign_coords(lat=data.lat + 9), "not on one grid"),
        (lambda data: data.isel(time=slice(0, None, 3)), "3 times as far apart"),
        (lambda data: data.assign_coords(time=data.time + pd.Timedelta("15D")), "ambiguous"),
        (lambda data: data.assign_coords(time=data.time - pd.Timedelta("1D")), "ambiguous"),
        (lambda data: data.convert_calendar("noleap").thin(time=3), "3 times as far apart"),
        (lambda data: data.drop_vars("time"), "season goes by dates"),
    ],
)
def test_data_that_is_not_the_models_is_refused(forecaster, tmp_path, change, shown):
    path, data = forecaster
    change(data).to_netcdf(tmp_path / "b.nc")
    with pytest.raises(ValueError, match=shown):
        hsgd.load_model(path).predict(tmp_path / "b.nc", tmp_path / "out.nc")
    assert [each.name for each in tmp_path.iterdir()] == ["b.nc"]


def test_slips_get_one_line_and_lose_nothing(forecaster, tmp_path, capsys):
    path, data = forecaster[0], forecaster[0].with_name("a.nc")
    (cut := tmp_path / "cut").write_bytes(path.read_bytes()[:-9])
    with safe_open(path, "pt") as file:
        about = json.loads(file.metadata()["hsgd_model"])
    huge = about | {"architecture": about["architecture"] | {"depth": 10**9}}
    for name, changed in {"later": about | {"version": 2}, "huge": huge}.items():
        save_file(load_file(path), tmp_path / name, {"hsgd_model": json.dumps(changed)})
    out, before = tmp_path / "out.nc", data.read_bytes()
    for model, target, shown in [
        (path, data, "would replace an input"),
        (path, tmp_path / "out.png", "must end in"),
        (path, "/dev/null/out.nc", "cannot write"),
        (cut, out, "damaged"),
        (tmp_path, out, "does not exist"),
        (tmp_path / "later", out, "upgrade hsgd"),
        (tmp_path / "huge", out, "fewer weights"),
    ]:
        assert main(["predict", str(model), str(data), f"--out={target}"]) == 2
        (line,) = capsys.readouterr().err.splitlines()
        assert shown in line
    assert data.read_bytes() == before


def test_a_class_map_is_the_network_on_each_pixels_window(tmp_path, monkeypatch):
    monkeypatch.setattr("hsgd.prediction.tiles._BATCH_VALUES", 2**15)
    scene, truth = raster(tmp_path / "a.tif", SCENE), raster(tmp_path / "gt.tif", TRUTH[None])
    task, path = untrained(tmp_path, f"--data={scene}", f"--labels={truth}")
    larger = np.tile(SCENE, (1, 1, 2)) + 10
    means, deviations = np.reshape([task.cube.means, task.cube.deviations], (2, 4, 1, 1))
    padded = np.pad((larger - means) / deviations, [(0, 0), (4, 4), (4, 4)])
    windows = [padded[:, y : y + 9, x : x + 9] for y, x in np.ndindex(27, 62)]
    with torch.no_grad():
        task.model.head.bias -= task.model(windows := torch.tensor(np.stack(windows)).float()).mean(
            0
        )
        best = task.model(windows).argmax(1).view(27, 62).numpy()
    export(task.flags, task, task.model.state_dict())
    expected = np.where(np.isnan(larger[0]), -1, 7 * best)
    assert 0.2 < best.mean() < 0.8
    with predicted(path, raster(tmp_path / "b.tif", larger), ending=".tif") as image:
        assert (image.read(1) == expected).all() and image.nodata == -1
        assert (image.crs, image.transform) == (UTM["crs"], UTM["transform"])
    south_up = rasterio.Affine(20, 0, 0, 0, 20, 0)
    classes = predicted(path, raster(tmp_path / "c.tif", larger[:, ::-1], transform=south_up))
    assert (classes["class"].fillna(-1) == expected[::-1]).all() and classes.y[0] == 10


def test_reconstructions_are_in_physical_units_and_read_as_training_was(tmp_path):
    np.save(data := tmp_path / "a.npy", np.nan_to_num(SCENE, nan=3).transpose(1, 2, 0))
    task, path = untrained(tmp_path, f"--data={data}", "--layout=hwc", "--fill-value=3")
    with torch.no_grad():
        task.model.head.weight.zero_()
        task.model.head.bias.fill_(2)
    export(task.flags, task, task.model.state_dict())
    expected = (task.cube.means + 2 * task.cube.deviations)[:, None, None] + 0 * SCENE
    np.testing.assert_allclose(predicted(path, data).a, expected, rtol=1e-6)
    np.testing.assert_allclose(hsgd.load_model(path).predict(SCENE), expected, rtol=1e-6)


def test_the_winds_as_a_file_get_their_monthly_climatology():
    if not (path := WEATHER["winds"][1][0]).exists():
        pytest.skip("needs Debian's ferret-datasets")
    task = task_from_flags(f"--data={path}", *SMALL)
    with torch.no_grad():
        total, weight = np.sum([task.scores(b)["climatology"] for b in task.test_batches()], 0)
    assert total / weight == pytest.approx(0.302, abs=1e-3)
