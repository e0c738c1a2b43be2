"""`hsgd export`, `hsgd predict` and `hsgd.load_model` read a run's model from its store."""

import contextlib
import json
from unittest import mock

import numpy as np
import pytest
import torch
import xarray as xr
from safetensors import safe_open
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

import hsgd
from hsgd import Level
from hsgd.cli import inputs, settings
from hsgd.cli.final_model import export
from hsgd.cli.flags import build_parser
from hsgd.cli.main import main
from hsgd.cli.tasks import TASKS
from hsgd.prediction import model_file
from tests.data.fields import monthly


@contextlib.contextmanager
def training(store, model, **options):
    """Yield a function that takes one round, and returns the model that the site then holds."""
    trained = [each for each in model.parameters() if each.requires_grad]
    sites = hsgd.Sites(store, "oslo", quorum=1, snapshot_after=1000 if options else 1)
    levels = [Level(1, **options)]
    optimizer = hsgd.HSGD(torch.optim.SGD(trained, 0.1), levels, model=model, sites=sites)

    def take_round():
        for parameter in trained:
            parameter.grad = torch.randn_like(parameter)
        optimizer.step()
        return {name: tensor.clone() for name, tensor in model.state_dict().items()}

    with contextlib.closing(optimizer):
        yield take_round


def tied():
    model = nn.Sequential(nn.Embedding(7, 4), nn.BatchNorm1d(4), nn.Linear(4, 7))
    model[2].weight = model[0].weight
    model[2].bias.requires_grad_(False)
    return model


def test_it_writes_the_newest_or_a_kept_round_with_tied_weights(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with training(tmp_path / "run-7", tied()) as take_round:
        first, kept = take_round(), hsgd.Run("run-7").keep()
        second = take_round()
        assert main(["export", f"file://{tmp_path}/run-7/"]) == 0
        assert main(["export", "run-7", f"--round={kept}", "-o", "new/first.safetensors"]) == 0
        assert main(["export", "run-7", f"--round={kept}", "-o", "new"]) == 0
    assert_close(load_file("run-7-round-2.safetensors"), second)
    assert_close(load_file("new/first.safetensors"), first)
    assert_close(load_file("new/run-7-round-1.safetensors"), first)
    tied().load_state_dict(load_file("run-7-round-2.safetensors"))
    with safe_open("new/first.safetensors", "pt") as file:
        assert file.metadata() == {"format": "pt", "hsgd_round": "1"}


def test_a_failed_write_leaves_the_old_file(tmp_path, capsys):
    def until_the_disk_is_full(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    with training(tmp_path / "store", tied()) as take_round:
        take_round()
    (file := tmp_path / "model").write_bytes(b"old")
    with mock.patch("hsgd.cli.export.save_file", until_the_disk_is_full):
        assert main(["export", f"{tmp_path}/store", f"--out={file}"]) == 1
    assert "was not written (No space left" in capsys.readouterr().err
    assert file.read_bytes() == b"old" and len([*tmp_path.iterdir()]) == 2


class OwnRule(torch.optim.SGD):
    pass


def test_it_does_not_pass_an_old_snapshot_off_as_the_newest(tmp_path, capsys):
    with training(tmp_path, tied(), outer_optimizer=lambda each: OwnRule(each, 0.5)) as take_round:
        take_round()
        take_round()
    assert main(["export", str(tmp_path), f"--out={tmp_path}/model"]) == 1
    assert "Give --round 0" in capsys.readouterr().err
    assert main(["export", str(tmp_path), f"--out={tmp_path}/model", "--round=0"]) == 0


@pytest.mark.parametrize(
    ("words", "shown"),
    [
        ("export store --round=9", "round 9 is not kept"),
        ("export .", "holds no run"),
        ("export missing", "missing"),
        ("export file://user:secret@/store", "may hold no password"),
        ("predict file://user:secret@/store synthetic -o out.nc", "may hold no password"),
        ("predict store synthetic -o out.nc", "does not describe a model of `hsgd train`"),
        ("predict . synthetic -o out.nc --round=1", "only a store has rounds"),
    ],
)
def test_bad_input_is_named_and_writes_nothing(tmp_path, monkeypatch, capsys, words, shown):
    monkeypatch.chdir(tmp_path)
    with training(tmp_path / "store", tied()) as take_round:
        take_round()
    assert main(words.split()) != 0
    assert shown in (said := capsys.readouterr().err) and "secret" not in said
    assert [each.name for each in tmp_path.iterdir()] == ["store"]


@pytest.fixture
def forecasting(tmp_path, monkeypatch):
    """A site's task, whose file cannot be read without its data flags."""
    monkeypatch.chdir(tmp_path)
    members = xr.concat([monthly(36, "2000-01-01", seed) for seed in range(2)], "member")
    members.to_dataset(name="t").to_netcdf("data.nc")
    words = "--workers=1 --dim=8 --heads=2 --depth=1 --patch=2 --window=4 --task=forecast"
    words += " --data=data.nc --select member=1 --store=store --out=."
    flags = build_parser().parse_args(["train", *words.split()])
    settings.resolve_model(flags)
    settings.resolve_task(flags, announce=False)
    return TASKS["forecast"](inputs.open_cube(flags), flags, 0, None, settings.resolve_run(flags))


def test_in_mid_run_a_store_predicts_as_the_sites_own_file_would(forecasting, tmp_path):
    def by_the_site(weights):
        return hsgd.load_model(export(forecasting.flags, forecasting, weights)).predict("data.nc")

    with training(tmp_path / "store", forecasting.model) as take_round:
        first, kept = by_the_site(take_round()), hsgd.Run("store").keep()
        second = by_the_site(take_round())
        assert main(["export", "store"]) == 0
        assert main(["predict", f"file://{tmp_path}/store", "data.nc", "--out=new.nc"]) == 0
        assert main(["predict", "store", "data.nc", "--out=old.nc", f"--round={kept}"]) == 0
        assert_close(hsgd.load_model(tmp_path / "store").predict("data.nc"), second)
    assert not np.allclose(first, second)
    assert_close(hsgd.load_model("store-round-2.safetensors").predict("data.nc"), second)
    assert_close(xr.load_dataset("new.nc").t.values, second[0])
    assert_close(xr.load_dataset("old.nc").t.values, first[0])


def test_a_description_with_no_data_flags_opens_and_a_damaged_one_is_named(forecasting, tmp_path):
    with training(tmp_path / "store", forecasting.model) as take_round:
        take_round()
    document = json.loads((file := tmp_path / "store/train/data.json").read_text())
    del document["reading"]
    file.write_text(json.dumps(document))
    assert main(["export", "store", "--out=model"]) == 0
    assert model_file.read(tmp_path / "model").reading == {}
    next(tmp_path.glob("store/train/*/climatology.0")).write_bytes(b"short")
    with pytest.raises(hsgd.CheckpointError, match=r"climatology\.0 is damaged"):
        hsgd.load_model("store")


@pytest.fixture
def with_a_key(monkeypatch):
    monkeypatch.setenv("HSGD_KEY", "5a3c" * 16)


@pytest.mark.slow
def test_an_encrypted_store_opens_with_its_key_alone(
    with_a_key, forecasting, tmp_path, monkeypatch
):
    with training(tmp_path / "store", forecasting.model) as take_round:
        weights = take_round()
    monkeypatch.delenv("HSGD_KEY")
    (tmp_path / "run.key").write_text("5a3c" * 16)
    for words in ("export store --out=model", "predict store data.nc --out=out.nc"):
        assert main(words.split()) != 0 and main([*words.split(), "--key-file=run.key"]) == 0
    assert_close(hsgd.load_model("store", key="5a3c" * 16).network.state_dict(), weights)
    monkeypatch.setenv("HSGD_KEY", "not a key")
    assert main(["predict", "model", "data.nc", "--out=out.nc"]) == 0


@pytest.mark.slow
def test_the_export_of_a_sharded_run_is_the_file_that_the_run_wrote(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = "--data=synthetic --task=mae --window=4 --dim=8 --heads=2 --steps=8 -I2 -G4"
    words += f" --workers=1 --model-parallel=2 --site=oslo --quorum=1 --store={tmp_path}/store"
    assert main(["train", *words.split(), f"--out={tmp_path}/out"]) == 0
    assert main(["export", "store", "--out=exported"]) == 0
    assert_close(load_file("exported"), load_file("out/model.safetensors"), rtol=0, atol=0)
