"""The one normalisation and climatology of a run across sites, with no process started."""

import json
import tempfile

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr

import hsgd
from hsgd.cli import inputs, settings
from hsgd.cli.final_model import export
from hsgd.cli.flags import build_parser
from hsgd.cli.tasks import TASKS
from hsgd.prediction import model_file
from tests.data.fields import from_minus_180, monthly, north_first

SMALL = "--workers=1", "--dim=8", "--heads=2", "--depth=1", "--patch=2", "--window=4"


def weather(frames=36, start="2000-01-01", seed=0, levels=(500, 850)):
    t = monthly(frames, start, seed)
    t += 5 * np.cos(t.time.dt.month / 2).astype("f4") + 3 * seed
    level = xr.DataArray(list(levels), dims="level", attrs={"units": "hPa"})
    both = xr.concat([t, t + 20], level, combine_attrs="override")
    return xr.Dataset({"t": both, "u": monthly(frames, start, seed + 9).assign_attrs(units="m/s")})


def scene(classes, seed=0):
    random = np.random.default_rng(seed)
    labels = random.choice(classes, (24, 24))
    values = (labels + 0.1 * random.normal(size=(3, 24, 24))).astype("f4")
    return xr.Dataset({"cube": (("band", "y", "x"), values), "labels": (("y", "x"), labels)})


@pytest.fixture
def site(tmp_path):
    def task_of(data, *words):
        folder = tempfile.mkdtemp(dir=tmp_path)
        data.to_netcdf(file := f"{folder}/data.nc")
        own = f"--data={file}", f"--out={folder}", f"--cache={folder}/cache"
        own += ("--label-variable=labels",) * ("labels" in data)
        store = f"--store={tmp_path}/store"
        flags = build_parser().parse_args(["train", *SMALL, *own, store, *words])
        settings.resolve_model(flags)
        settings.resolve_task(flags, announce=False)
        run = settings.resolve_run(flags)
        torch.manual_seed(0)
        return TASKS[flags.task](inputs.open_cube(flags), flags, 0, None, run)

    return task_of


def exported(task):
    return export(task.flags, task, task.model.state_dict())


def files_in(store):
    return {path: path.read_bytes() for path in store.rglob("*") if path.is_file()}


def test_sites_with_other_years_write_one_model_file(site):
    first, second = site(weather()), site(weather(20, "2010-04-01", seed=1))
    assert exported(first).read_bytes() == exported(second).read_bytes()
    contents, t = model_file.read(exported(second)), weather().t[:, :29]
    np.testing.assert_allclose(contents.data.means[:2], t.mean(["time", "lat", "lon"]), rtol=1e-5)
    means, deviations = (e[:2, None, None] for e in (contents.data.means, contents.data.deviations))
    march = contents.forecasts.climatology[2, :2].numpy() * deviations + means
    np.testing.assert_allclose(march, t[:, 2::12].mean("time"), rtol=1e-5)


def test_a_later_site_trains_on_departures_from_the_first_ones_climatology(site):
    first, own = site(weather()), weather(20, "2010-04-01", seed=1)
    now, *_ = site(own)._batch([(1, 1, 0, 4)])
    departure = own.t[:, 1].values - weather().t[:, 4:29:12].mean("time").values  # Both are May.
    expected = departure / first.own_cube.deviations[:2, None, None]
    np.testing.assert_allclose(now[0, :2], expected[:, :4, 4:], atol=1e-4)


@pytest.mark.parametrize(
    "stored",
    [
        north_first,
        from_minus_180,
        lambda data: data[["u", "t"]],
        lambda data: data.isel(level=[1, 0]),
        lambda data: data.assign(t=data.t.assign_attrs(units="kelvin")),
    ],
)
def test_the_same_data_stored_otherwise_gives_the_same_batches(site, stored):
    batches = (next(site(data).training_batches()) for data in (weather(), stored(weather())))
    torch.testing.assert_close(*batches, equal_nan=True)


def test_a_part_of_the_grid_is_trained_in_its_place(site):
    whole, part = site(weather()), site(weather().isel(lon=slice(4, 8)))
    torch.testing.assert_close(*(e._batch([(3, 2, 0, 4)]) for e in (whole, part)), equal_nan=True)
    now, *_ = next(part.training_batches())
    assert now.isfinite().flatten(1).any(1).all()


def test_a_site_that_lacks_a_class_numbers_the_others_as_the_run_does(site):
    first, second = site(scene([1, 2, 3])), site(scene([1, 3], seed=1))
    images, labels = next(second.training_batches())
    values = images[:, 0, 2, 2] * first.cube.deviations[0] + first.cube.means[0]
    assert values.round().tolist() == (labels + 1).tolist() and set(labels.tolist()) == {0, 2}
    assert exported(first).read_bytes() == exported(second).read_bytes()


def test_a_smaller_scene_has_the_runs_window(site):
    words = "--task=mae", "--window=24"
    first, second = site(scene([1, 2, 3]), *words), site(scene([4, 5]).isel(x=slice(10)), *words)
    assert exported(first).read_bytes() == exported(second).read_bytes()
    assert second.loss(next(second.training_batches())).isfinite()


def daily(data):
    return data.assign_coords(time=pd.date_range("2000-01-01", periods=data.sizes["time"]))


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("change", "words", "shown"),
    [
        (lambda _: weather(levels=(500, 875)), "", "t at the levels 500, 850 hPa.* 500, 875 hPa"),
        (lambda d: d.isel(level=[0]), "", "t at the levels 500, 850 hPa.* 500 hPa"),
        (lambda d: d.assign(t=d.t.assign_attrs(units="degC")), "", "t in K.* in degC"),
        (lambda d: d.assign(v=d.u), "", r"variables \['t', 'u'\].*'v'\]"),
        (lambda d: d.assign_coords(lat=d.lat + 10), "", "not on one grid"),
        (lambda d: d.assign(t=d.t.copy(data=100 * d.t)), "", "far outside.*--extrapolate"),
        (daily, "", "time steps of 730.* hours.* 24 hours"),
        (lambda d: d.convert_calendar("noleap"), "", "standard calendar.*365-day calendar"),
        (None, "--lead=2", "--lead 3, and this site has 2"),
        (None, "--season=4", "--season 12, and this site has 4"),
        (None, "--heads=4", "--heads 2, and this site has 4"),
        (None, "--aggregation=exact", "--aggregation attention, and this site has exact"),
        (None, "--window=2", "--window of height 4, and this site has 2"),
        (None, "--task=mae", "--task forecast, and this site has mae"),
    ],
)
def test_a_site_that_means_something_else_is_refused(site, tmp_path, change, words, shown):
    site(weather())
    before = files_in(tmp_path / "store")
    with pytest.raises(hsgd.MismatchError, match=shown):
        site(change(weather()) if change else weather(), *words.split())
    assert files_in(tmp_path / "store") == before


def test_a_level_that_is_no_axis_is_compared_too(site):
    site(weather().sel(level=500))
    site(weather(), "--select", "level=0")
    for data, words in ((weather().sel(level=850), ()), (weather(), ("--select", "level=1"))):
        with pytest.raises(hsgd.MismatchError, match="t at the level 500, and this site has 850"):
            site(data, *words)


def test_a_class_that_the_run_lacks_is_refused(site):
    site(scene([1, 2, 3]))
    with pytest.raises(hsgd.MismatchError, match=r"classes \[1, 2, 3\].*\[1, 2, 4\]"):
        site(scene([1, 2, 4]))


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        ({"version": 2}, "version 2.*upgrade hsgd"),
        ({"token": "../start"}, "damaged.*token"),
        ({"shape": [3, 36, 6, 9]}, "damaged.*coordinate"),
        ({"forecasts": None}, "damaged.*climatology"),
        ({"data": {"names": 5}}, "damaged"),
        ("arrays.0", "arrays.0 is damaged"),
        ("climatology.0", "climatology.0 is damaged"),
    ],
)
def test_what_the_store_holds_is_checked(site, tmp_path, change, shown):
    site(weather())
    if isinstance(change, str):
        (file,) = (tmp_path / "store" / "train").rglob(change)
        file.write_bytes(file.read_bytes()[:-4] + b"oops")
    else:
        file = tmp_path / "store" / "train" / "data.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(hsgd.SyncError, match=shown):
        site(weather())


def test_the_loser_of_a_race_takes_the_winners_description(site, tmp_path, monkeypatch):
    from hsgd.run import stored_data as stored

    first, before, read = site(weather()), files_in(tmp_path / "store"), stored.read
    answers = [None]
    monkeypatch.setattr(stored, "read", lambda store: answers.pop() if answers else read(store))
    assert exported(site(weather(seed=1))).read_bytes() == exported(first).read_bytes()
    assert files_in(tmp_path / "store") == before
