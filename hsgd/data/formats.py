"""Opening scientists' files with their fields' own libraries, and without reading them whole."""

from __future__ import annotations

import tempfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from hsgd.data import folding, gridded, rasters
from hsgd.data.errors import DataError, library, require_size, unreadable
from hsgd.data.request import Opening
from hsgd.data.variable import Variable, listed


def open_variables(path: Path, opening: Opening) -> list[Variable]:
    """The numeric arrays in a file."""
    opener = gridded.open_zarr if path.is_dir() else _OPENERS.get(path.suffix.lower())
    if opener is None and len(rasters.envi_files(path)) > 1:
        opener = rasters.open_envi
    if opener is None:
        raise DataError(
            f"{path}: --data reads {', '.join(_OPENERS)}, a Zarr folder, or raw data with an ENVI "
            ".hdr beside it"
        )
    try:
        arrays = opener(path, opening)
    except DataError:
        raise
    except Exception as error:  # each library has exceptions of its own for a bad file
        raise unreadable(path, error) from error
    found = [each for each in arrays if each.array.dtype.kind in "biuf"]
    if complex_ := [each for each in arrays if each.array.dtype.kind == "c"]:
        advice = "complex numbers: save their magnitudes, or their two parts as channels"
        if all(len(each.shape) < 2 for each in found):
            raise DataError(f"{listed(complex_)} in {path} has {advice}")
        opening.note(f"Left out {listed(complex_)}, which has {advice}")
    for each in found:
        each.file = str(path)
    return found


def files_of(path: Path) -> list[Path]:
    """All that reading ``path`` depends on."""
    if path.is_dir():
        gridded.require_zarr(path)
        return sorted(each for each in path.rglob("*") if each.is_file())
    opener = _OPENERS.get(path.suffix.lower(), rasters.open_envi)
    if opener is rasters.open_tiff:
        return [path, *rasters.sidecars(path)]
    if opener is rasters.open_envi:
        return [*(files := rasters.envi_files(path)), *rasters.sidecars(files[-1])]
    return [path]


def _npy(path: Path, _: Opening) -> list[Variable]:
    try:
        array = np.load(path, mmap_mode="r", allow_pickle=False)
    except ValueError as error:
        if "Python objects" in str(error) or "pickled" in str(error):
            raise _Pickled(
                f"{path} holds pickled objects, which are never loaded: save numbers"
            ) from None
        raise
    require_size(path, path.stat().st_size, array.offset + array.nbytes)
    return [Variable(path.stem, array)]


class _Pickled(DataError):
    pass


def _npz(path: Path, opening: Opening) -> list[Variable]:
    folder = opening.resources.enter_context(tempfile.TemporaryDirectory(dir=opening.scratch))
    variables = []
    with zipfile.ZipFile(path) as archive:
        for member in (name for name in archive.namelist() if name.endswith(".npy")):
            with suppress(_Pickled):  # notes beside the data are no reason to stop
                variables += _npy(Path(archive.extract(member, folder)), opening)
    return variables


def _matlab(path: Path, opening: Opening) -> list[Variable]:
    h5py = library("h5py")
    if not h5py.is_hdf5(path):
        contents = library("scipy.io").loadmat(path)
        named = (each for each in contents.items() if not each[0].startswith("__"))
        return folding.folded([each for name, value in named for each in _members(name, value)])
    variables = []

    def visit(name: str, each: Any) -> None:
        hidden = name.startswith("#") or each.attrs.get("MATLAB_class") == b"char"
        if isinstance(each, h5py.Dataset) and not hidden:
            chunks = (each.chunks or (1, *each.shape[1:]))[::-1]
            variables.append(Variable(name.replace("/", "."), _Reversed(each), chunks=chunks))

    opening.resources.enter_context(h5py.File(path, "r")).visititems(visit)
    return folding.folded(variables)


def _members(name: str, value: Any) -> Iterator[Variable]:
    """The arrays in a MATLAB variable, which may be a struct or a cell array."""
    if not isinstance(value, np.ndarray):
        return
    if value.dtype.names:
        for member in value.dtype.names:
            yield from _members(f"{name}.{member}", value[member])
    elif value.dtype.hasobject:
        for at, each in enumerate(value.flatten("F"), 1):
            yield from _members(f"{name}({at})" if value.size > 1 else name, each)
    else:
        yield Variable(name, value)


class _Reversed:
    """MATLAB is column-major, so HDF5 shows its axes reversed."""

    def __init__(self, array: Any) -> None:
        self._array, self.shape, self.dtype = array, array.shape[::-1], array.dtype

    def __getitem__(self, index: tuple[slice, ...]) -> Any:
        return self._array[index[::-1]].T


_OPENERS: dict[str, Callable[[Path, Opening], list[Variable]]] = {
    ".npy": _npy,
    ".npz": _npz,
    ".mat": _matlab,
    ".hdr": rasters.open_envi,
    **dict.fromkeys([".tif", ".tiff"], rasters.open_tiff),
    **dict.fromkeys([".nc", ".nc4", ".cdf"], gridded.open_netcdf),
}
