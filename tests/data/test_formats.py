"""Scientists' files, written by their own libraries, must all give the same cube."""

from functools import partial

import h5py
import numpy as np
import pytest
import scipy.io
import tifffile
from spectral.io import envi

from hsgd.data import cache, scenes
from hsgd.data.errors import DataError
from hsgd.data.source import Request
from tests.data.small_scene import CHW, HWC, LABELS, netcdf


def last(values):
    return values.transpose(1, 2, 0)


def matlab_73(path, **arrays):
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, array in arrays.items():
            file.create_dataset(name, data=array.T, compression="gzip")
    with open(path, "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")


def tiff_pages(path, values):
    with tifffile.TiffWriter(path) as file:
        for band in values:
            file.write(band, metadata=None)


def after_a_thumbnail(path, values, *, marked=1, nested=False, **options):
    with tifffile.TiffWriter(path) as file:
        small = last(values[:3, ::4, ::4]).astype("u1")
        file.write(small, subfiletype=marked, subifds=int(nested), metadata=None)
        file.write(values, metadata=None, **GREY, **options)


def envi_from_notepad(path, values):
    envi.save_image(str(path), last(values))
    path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")


def unfolded(values):
    """As MATLAB's reshape(cube, [], bands)' gives it."""
    pixels = [values[:, row, column] for column in range(31) for row in range(26)]
    return {"Y": np.transpose(pixels), "nRow": np.array([[26.0]]), "nCol": np.array([[31]], "u1")}


GREY = {"photometric": "minisblack"}
#: By file name: how it is written from (channels, height, width), and the --layout that it needs.
WRITERS = {
    "first.npy": (lambda p, v: np.save(p, v.astype(">i2")), "bands-first"),
    "last.npy": (lambda p, v: np.save(p, np.asfortranarray(last(v), "f8")), "bands-last"),
    "labelled.npz": (
        lambda p, v: np.savez_compressed(p, x=v.astype("u4"), gt=LABELS, bands=np.arange(5)),
        None,
    ),
    "old.mat": (
        lambda p, v: scipy.io.savemat(
            p, {"x": last(v), "gt": LABELS, "nm": np.arange(5), "by": "me"}
        ),
        None,
    ),
    "new.mat": (lambda p, v: matlab_73(p, x=last(v), gt=LABELS), None),
    "bsq.hdr": (lambda p, v: envi.save_image(str(p), last(v), interleave="bsq", byteorder=1), None),
    "bil.hdr": (lambda p, v: envi.save_image(str(p), last(v), interleave="bil", dtype="f4"), None),
    "planes.tif": (
        lambda p, v: tifffile.imwrite(p, v, planarconfig="separate", byteorder=">", **GREY),
        None,
    ),
    "pixels.TIFF": (
        lambda p, v: tifffile.imwrite(p, last(v), planarconfig="contig", compression="lzw", **GREY),
        None,
    ),
    "pages.tif": (tiff_pages, None),
    "thumbnail.tif": (partial(after_a_thumbnail, planarconfig="separate"), None),
    "unmarked.tif": (partial(after_a_thumbnail, marked=0, planarconfig="separate"), None),
    "nested.tif": (partial(after_a_thumbnail, nested=True, planarconfig="separate"), None),
    "thumbnail_and_pages.tif": (after_a_thumbnail, None),
    "notepad.hdr": (envi_from_notepad, None),
    "pixels.mat": (lambda p, v: scipy.io.savemat(p, unfolded(v) | {"gt": LABELS}), None),
    "new_pixels.mat": (
        lambda p, v: matlab_73(
            p, **unfolded(v) | {"Y": unfolded(v)["Y"].T, "gt": unfolded(LABELS[None])["Y"]}
        ),
        None,
    ),
    "stack.tif": (lambda p, v: tifffile.imwrite(p, v, **GREY), "chw"),
    "four.nc": (lambda p, v: netcdf(p, v.transpose(2, 1, 0), ("x", "y", "band")), None),
    "three.cdf": (lambda p, v: netcdf(p, v, ("level", "lat", "lon"), "NETCDF3_CLASSIC"), None),
}


@pytest.fixture
def load(tmp_path):
    return lambda *paths, **flags: cache.load_files(Request(paths, **flags), tmp_path / "cache")


def in_own_units(cube):
    return cube.values * cube.deviations[:, None, None, None] + cube.means[:, None, None, None]


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_cube(name, load, tmp_path, monkeypatch):
    monkeypatch.setattr("hsgd.data.source._BLOCK_ELEMENTS", 1000)
    write, layout = WRITERS[name]
    write(tmp_path / name, CHW)
    cube = load(tmp_path / name, layout=layout)
    training = CHW[:, ~cube.holdout.mask(0, 0, 0, 26, 31)][..., None]
    expected = (CHW - training.mean(1, keepdims=True)) / training.std(1, keepdims=True)
    np.testing.assert_allclose(cube.values[:, 0], expected, atol=1e-6)
    if name.endswith((".npz", ".mat")):
        assert (cube.labels == LABELS // 10).all()


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("kept", [0.02, 0.6, 0.93])
def test_a_truncated_file_is_named(name, kept, load, tmp_path):
    write, layout = WRITERS[name]
    write(path := tmp_path / name, CHW)
    victim = path.with_suffix(".img") if path.suffix == ".hdr" else path
    victim.write_bytes(victim.read_bytes()[: int(kept * victim.stat().st_size)])
    with pytest.raises(DataError, match=f"{victim.name} is truncated.*--data"):
        load(path, layout=layout)


@pytest.mark.parametrize(
    ("name", "write", "flags"),
    [
        ("nan.npy", lambda p, v: np.save(p, np.where(v == 7, np.nan, v)), {}),
        ("usual.npy", lambda p, v: np.save(p, np.where(v == 7, -9999, v)), {}),
        ("huge.npy", lambda p, v: np.save(p, np.where(v == 7, -3.4e38, v)), {}),
        (
            "stated.npy",
            lambda p, v: np.save(p, np.where(v == 7, -0.1, v).astype("f4")),
            {"fill_value": -0.1},
        ),
        ("a.hdr", lambda p, v: envi.save_image(str(p), v, metadata={"data ignore value": 7}), {}),
        (
            "a.tif",
            lambda p, v: tifffile.imwrite(
                p, v, extratags=[(42113, "s", 0, "7")], planarconfig="contig", **GREY
            ),
            {},
        ),
        ("a.nc", lambda p, v: netcdf(p, 2 * v, ("y", "x", "band"), fill=14, scale_factor=0.5), {}),
    ],
)
def test_missing_values_become_nan(name, write, flags, load, tmp_path):
    values = np.where(HWC < 600, 7, HWC)
    write(tmp_path / name, values)
    cube = load(tmp_path / name, layout="hwc", **flags)
    np.testing.assert_allclose(
        in_own_units(cube)[:, 0], np.where(CHW < 600, np.nan, CHW), rtol=1e-5
    )
    assert cube.missing_share == (CHW < 600).mean()


def test_layouts_from_a_square_image_from_labels_and_from_several_files(load, tmp_path):
    for name, array in {"square": HWC[:, :26], "cube": HWC, "gt": LABELS, "one": CHW[0]}.items():
        np.save(tmp_path / name, array)
    assert load(tmp_path / "square.npy").values.shape == (5, 1, 26, 26)
    assert load(tmp_path / "cube.npy", labels=tmp_path / "gt.npy").values.shape == (5, 1, 26, 31)
    assert load(tmp_path / "cube.npy", layout="hwt").values.shape == (1, 5, 26, 31)
    stacked = load(tmp_path / "one.npy", tmp_path / "one.npy")
    np.testing.assert_allclose(in_own_units(stacked)[:, 0], CHW[[0, 0]], rtol=1e-5)
    envi.save_image(str(tmp_path / "raw.hdr"), HWC)
    assert load(tmp_path / "raw.img").values.shape == (5, 1, 26, 31)


@pytest.mark.parametrize(
    ("arrays", "flags", "shown"),
    [
        ({"x": CHW}, {}, r"\(5, 26, 31\) is ambiguous: give --layout"),
        ({"x": CHW}, {"layout": "tchw"}, "--layout tchw does not fit"),
        ({"x": CHW, "y": CHW}, {}, "choose with --variable"),
        ({"x": CHW}, {"variables": ("z",)}, "--variable z"),
        ({"x": CHW, "gt": LABELS}, {"layout": "hwc"}, "--labels and --layout"),
        ({"Y": CHW.reshape(5, -1), "H": 26, "W": 31}, {}, "H x W = 26 x 31 pixels.*--layout hw"),
        ({"x": np.full((2, 4, 4), np.nan)}, {}, "--fill-value"),
        ({"x": np.array([{}], dtype=object)}, {}, "no numeric array"),
    ],
)
def test_what_cannot_be_decided_names_the_flag(arrays, flags, shown, load, tmp_path):
    np.savez(tmp_path / "data.npz", **arrays)
    with pytest.raises(DataError, match=shown):
        load(tmp_path / "data.npz", **flags)


def test_abundances_beside_the_spectra_are_no_bands(load, tmp_path):
    scipy.io.savemat(path := tmp_path / "a.mat", unfolded(CHW) | {"A": unfolded(CHW[:3])["Y"]})
    with pytest.raises(DataError, match="choose with --variable"):
        load(path)
    np.testing.assert_allclose(in_own_units(load(path, variables=("Y",)))[:, 0], CHW, rtol=1e-5)


@pytest.mark.parametrize(
    ("layout", "cube", "band"),
    [
        ("bands-first", CHW[1:], CHW[0]),
        ("bands-last", HWC[..., 1:], CHW[0]),
        ("cwh", CHW[1:].transpose(0, 2, 1), CHW[0].T),
        ("bands-last", HWC[None, ..., 1:], CHW[:1]),
        (None, HWC[..., 1:], CHW[0]),
    ],
)
def test_a_flat_band_beside_a_cube_is_one_more_channel(layout, cube, band, load, tmp_path):
    np.savez(both := tmp_path / "both.npz", band=band, cube=cube)
    np.save(tmp_path / "band", band)
    np.save(tmp_path / "cube", cube)
    for found in (
        load(both, variables=("band", "cube"), layout=layout),
        load(tmp_path / "band.npy", tmp_path / "cube.npy", layout=layout),
    ):
        np.testing.assert_allclose(in_own_units(found)[:, 0], CHW, rtol=1e-5)


def test_pickles_are_never_loaded(load, tmp_path):
    np.save(tmp_path / "objects.npy", np.array([{}], dtype=object))
    with pytest.raises(DataError, match="never loaded"):
        load(tmp_path / "objects.npy")


def test_the_storm_files_match_another_reader(load):
    paths = scenes.WEATHER["storm"][1]
    if not paths[0].exists():
        pytest.skip("needs Debian's libncarg-data")
    cube = load(*paths)
    with scipy.io.netcdf_file(paths[1], mmap=False) as file:
        raw, latitudes = file.variables["t"][:], file.variables["lat"][:]
    np.testing.assert_allclose(
        in_own_units(cube)[1], np.where(raw == -9999, np.nan, raw), rtol=1e-5
    )
    assert cube.values.shape == (6, 64, 33, 36) and (cube.latitudes == latitudes).all()
