"""Opening scientists' files with their fields' own libraries, and without reading them whole."""

from __future__ import annotations

import importlib
import logging.handlers
import tempfile
import warnings
import zipfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hsgd.data.errors import DataError

_ENVI_SUFFIXES = ("", ".img", ".dat", ".raw", ".bsq", ".bil", ".bip")


@dataclass
class Variable:
    """An array in a file. ``array`` can be sliced like NumPy's, and may return masked arrays."""

    name: str
    array: Any
    #: A letter for each axis: time, channel, height, width. ``None`` where the file does not say.
    axes: str | None = None
    fill_value: float | None = None
    latitudes: NDArray[np.float64] | None = field(default=None, repr=False)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.array.shape)


def open_variables(path: Path, scratch: Path, resources: ExitStack) -> list[Variable]:
    """The numeric arrays in a file. They can be read until ``resources`` closes."""
    opener = _OPENERS.get(path.suffix.lower())
    if opener is None and len(files_of(path)) > 1:
        opener = _envi
    if opener is None:
        raise DataError(
            f"{path}: --data reads {', '.join(_OPENERS)}, or raw data with an ENVI .hdr beside it"
        )
    try:
        return [each for each in opener(path, scratch, resources) if _is_numeric(each.array)]
    except DataError:
        raise
    except Exception as error:  # each library has exceptions of its own for a bad file
        raise unreadable(path, error) from error


def files_of(path: Path) -> list[Path]:
    """An ENVI image is a header and a data file, in that order. Anything else is one file."""
    if path.suffix.lower() == ".hdr":
        names = (
            path.with_suffix("").name + s for end in _ENVI_SUFFIXES for s in (end, end.upper())
        )
        return [path, *[path.with_name(n) for n in names if path.with_name(n).is_file()][:1]]
    if path.suffix.lower() in _OPENERS:
        return [path]
    headers = (
        path.with_name(stem + end) for stem in (path.name, path.stem) for end in (".hdr", ".HDR")
    )
    return [*[header for header in headers if header.is_file()][:1], path]


def unreadable(path: Path | str, error: object) -> DataError:
    return DataError(f"{path} is truncated or damaged ({error}): give --data a whole copy")


def _npy(path: Path, scratch: Path, resources: ExitStack) -> list[Variable]:
    try:
        return [Variable(path.stem, np.load(path, mmap_mode="r", allow_pickle=False))]
    except ValueError as error:
        if "Python objects" in str(error) or "pickled" in str(error):
            raise DataError(
                f"{path} holds pickled objects, which are never loaded: save numbers"
            ) from None
        raise


def _npz(path: Path, scratch: Path, resources: ExitStack) -> list[Variable]:
    variables, folder = [], resources.enter_context(tempfile.TemporaryDirectory(dir=scratch))
    with zipfile.ZipFile(path) as archive:
        for member in (name for name in archive.namelist() if name.endswith(".npy")):
            with suppress(DataError):  # pickled notes beside the data are no reason to stop
                variables += _npy(Path(archive.extract(member, folder)), scratch, resources)
    return variables


def _matlab(path: Path, scratch: Path, resources: ExitStack) -> list[Variable]:
    h5py = _library("h5py")
    if not h5py.is_hdf5(path):
        contents = _library("scipy.io").loadmat(path)
        return [
            Variable(name, each) for name, each in contents.items() if isinstance(each, np.ndarray)
        ]
    file = resources.enter_context(h5py.File(path, "r"))
    return [
        Variable(name, _Reversed(each))  # MATLAB is column-major, so HDF5 shows its axes reversed
        for name, each in file.items()
        if isinstance(each, h5py.Dataset) and each.attrs.get("MATLAB_class") != b"char"
    ]


def _envi(path: Path, scratch: Path, resources: ExitStack) -> list[Variable]:
    files = files_of(path)
    if len(files) < 2:
        raise DataError(f"found no data file beside {path}: give --data that file's name")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about the case of the header's keys
        image = _library("spectral.io.envi").open(*map(str, files))
    resources.callback(image.fid.close)
    expected = image.offset + image.sample_size * int(np.prod(image.shape))
    if files[1].stat().st_size < expected:
        raise unreadable(files[1], f"{files[1].stat().st_size} bytes of {expected}")
    fill = image.metadata.get("data ignore value")
    return [Variable(path.stem, image.open_memmap(interleave="bip"), "hwc", _number(fill))]


def _tiff(path: Path, scratch: Path, resources: ExitStack) -> list[Variable]:
    tifffile = _library("tifffile")
    # It logs, rather than raises, a broken chain of pages, and would return fewer bands.
    complaints = logging.handlers.BufferingHandler(1000)
    complaints.setLevel(logging.ERROR)
    tifffile.logger().addHandler(complaints)
    resources.callback(tifffile.logger().removeHandler, complaints)
    with tifffile.TiffFile(path) as file:
        pages, series = list(file.pages), file.series[0]
        ends = (
            at + n for p in pages for at, n in zip(p.dataoffsets, p.databytecounts, strict=True)
        )
        if complaints.buffer or max(ends) > path.stat().st_size:
            raise unreadable(path, "it ends before its last band does")
        fill = _number(series.keyframe.tags.valueof("GDAL_NODATA"))
        parts = [each for each in file.series if each.shape == series.shape]  # bands written singly
        arrays = [each.asarray(out=f"memmap:{scratch}") for each in parts]
    letters = "".join({"Y": "h", "X": "w", "T": "t"}.get(letter, "c") for letter in series.axes)
    # "Q" is an array that was saved as it came, whose last two axes need not be the image's.
    axes = None if "Q" in series.axes or letters.count("c") > 1 else letters
    return [Variable(path.stem, array, axes, fill) for array in arrays]


def _netcdf(path: Path, scratch: Path, resources: ExitStack) -> list[Variable]:
    file = resources.enter_context(_library("netCDF4").Dataset(path.resolve()))
    if file.data_model.startswith("NETCDF3"):  # the library reads zeros past such a file's end
        expected = sum(each.size * each.dtype.itemsize for each in file.variables.values())
        if path.stat().st_size < expected:
            raise unreadable(path, f"{path.stat().st_size} bytes of over {expected}")
        if file.data_model != "NETCDF3_64BIT_DATA":
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                _library("scipy.io").netcdf_file(path, mmap=True).close()
    pointing = ("bounds", "coordinates", "climatology")
    auxiliary = {
        n for v in file.variables.values() for a in pointing for n in getattr(v, a, "").split()
    }
    variables = []
    for name, each in file.variables.items():
        axes = "".join(_netcdf_axis(file, dimension) for dimension in each.dimensions)
        if each.ndim < 2 or name in auxiliary:
            continue
        known = "h" in axes and "w" in axes and len(set(axes)) == len(axes)
        rows = file.variables.get(each.dimensions[axes.index("h")]) if known else None
        in_degrees = rows is not None and (
            rows.name.lower().startswith("lat") or "degree" in getattr(rows, "units", "")
        )
        latitudes = np.asarray(rows[:], float) if rows is not None and in_degrees else None
        variables.append(Variable(name, each, axes if known else None, latitudes=latitudes))
    return variables


def _netcdf_axis(file: Any, dimension: str) -> str:
    """By the CF conventions, or by the usual names."""
    name, coordinate = dimension.lower(), file.variables.get(dimension)
    axis, units = (str(getattr(coordinate, key, "")).lower() for key in ("axis", "units"))
    if axis == "t" or " since " in units or "time" in name:
        return "t"
    if (
        axis == "y"
        or units.endswith(("north", "_n"))
        or name.startswith("lat")
        or name in ("y", "row")
    ):
        return "h"
    if (
        axis == "x"
        or units.endswith(("east", "_e"))
        or name.startswith("lon")
        or name in ("x", "column")
    ):
        return "w"
    return "c"


class _Reversed:
    def __init__(self, array: Any) -> None:
        self._array, self.shape, self.dtype = array, array.shape[::-1], array.dtype

    def __getitem__(self, index: tuple[slice, ...]) -> Any:
        return self._array[index[::-1]].T


def _is_numeric(array: Any) -> bool:
    return np.dtype(array.dtype).kind in "biuf"


def _number(text: str | None) -> float | None:
    return None if text is None else float(text)


def _library(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError:
        package = name.partition(".")[0]
        raise DataError(f"this format needs the data extra: pip install {package}") from None


_OPENERS: dict[str, Callable[[Path, Path, ExitStack], list[Variable]]] = {
    ".npy": _npy,
    ".npz": _npz,
    ".mat": _matlab,
    ".hdr": _envi,
    **dict.fromkeys([".tif", ".tiff"], _tiff),
    **dict.fromkeys([".nc", ".nc4", ".cdf"], _netcdf),
}
