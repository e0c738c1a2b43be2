"""Data on another scale than the training data's is refused, and ordinary new scenes pass."""

import numpy as np
import pytest
import xarray as xr
from tensorly.datasets import load_indian_pines

import hsgd
from hsgd.cli.main import main
from tests.data.fields import monthly
from tests.prediction.models import untrained

COUNTS = load_indian_pines().tensor.transpose(2, 0, 1)[::10].astype("f4")
REFLECTANCES = COUNTS / 10000
NEW = REFLECTANCES[:, 120:132, 100:112]
ROWS = np.arange(12)[:, None]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    folder = tmp_path_factory.mktemp("range")
    np.save(data := folder / "a.npy", REFLECTANCES[:, :70])
    return untrained(folder, f"--data={data}", "--layout=chw", "--task=mae")[1]


@pytest.mark.parametrize(
    "scene",
    [
        NEW,
        1.3 * NEW,
        0.5 * NEW,
        NEW[:, :1, :1],
        np.where(ROWS < 2, 1.8 * NEW, NEW),
        np.where(ROWS < 11, np.nan, NEW),
        np.nan * NEW,
    ],
    ids=["elsewhere", "brighter", "in shade", "a pixel", "a cloud", "mostly missing", "empty"],
)
def test_ordinary_new_scenes_pass(path, scene):
    assert hsgd.load_model(path).predict(scene).shape == scene.shape


@pytest.mark.parametrize(
    ("scene", "shown"),
    [
        (10000 * NEW, "convert it"),
        (100 * NEW, "convert it"),
        (NEW / 10000, "convert it"),
        (NEW * np.where(np.arange(20) == 7, 255, 1)[:, None, None], "a 7 runs from"),
        (np.where(ROWS < 1, -32768, NEW), "--fill-value=-32768"),
    ],
)
def test_another_scale_is_refused(path, scene, shown):
    model = hsgd.load_model(path)
    with pytest.raises(ValueError, match=f"far outside the training data's range.*{shown}"):
        model.predict(scene)
    assert model.predict(scene, extrapolate=True).shape == scene.shape


def test_the_command_writes_nothing_unless_told_to_extrapolate(path, tmp_path, capsys):
    np.save(data := tmp_path / "counts.npy", 10000 * NEW)
    command = ["predict", str(path), str(data), f"--out={(out := tmp_path / 'out.tif')}"]
    assert main(command) == 2 and not out.exists()
    assert "--extrapolate" in capsys.readouterr().err
    assert main([*command, "--extrapolate"]) == 0 and out.exists()


def test_a_forecast_is_judged_by_the_frame_that_it_starts_from(tmp_path):
    kelvin = (15 * (monthly(12) - 280) + 280).drop_attrs(deep=False)
    rain = (monthly(12, seed=1) - 281).clip(min=0).drop_attrs(deep=False)
    (data := xr.Dataset({"t": kelvin, "rain": rain})).to_netcdf(file := tmp_path / "a.nc")
    model = hsgd.load_model(untrained(tmp_path, f"--data={file}", "--patch=2")[1])
    for weather in data.assign(rain=0 * rain), data.assign(rain=8 * rain, t=kelvin + 20):
        model.predict(weather)
    data.t[-1] -= 273.15
    model.predict(data, frame=-2)
    with pytest.raises(ValueError, match=r"t runs from .* in frame 11"):
        model.predict(data)
