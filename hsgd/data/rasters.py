"""GeoTIFF and ENVI through rasterio, and TIFFs of several pages through tifffile."""

from __future__ import annotations

import logging.handlers
import math
import warnings
from contextlib import suppress
from operator import add
from pathlib import Path
from typing import Any

import numpy as np

from hsgd.data.errors import DataError, library, require_size, require_within_limit, unreadable
from hsgd.data.packing import Packing
from hsgd.data.request import Opening
from hsgd.data.variable import Coordinate, Coordinates, Variable

_ENVI_SUFFIXES = ("", ".img", ".dat", ".raw", ".bsq", ".bil", ".bip")
_GDAL_CACHE_BYTES = 2**27


def envi_files(path: Path) -> list[Path]:
    """The header and the data file, in that order, as far as they exist."""
    if path.suffix.lower() == ".hdr":
        ends = (end + packed for packed in ("", ".gz") for end in _ENVI_SUFFIXES)
        names = (path.stem + each for end in ends for each in (end, end.upper()))
        return [path, *[path.with_name(n) for n in names if path.with_name(n).is_file()][:1]]
    stems = path.name, path.stem
    headers = (path.with_name(stem + end) for stem in stems for end in (".hdr", ".HDR"))
    return [*[header for header in headers if header.is_file()][:1], path]


def sidecars(path: Path) -> list[Path]:
    """Where GDAL also looks for a TIFF's mask, fill value and place."""
    names = f"{path.name}.aux.xml", f"{path.name}.msk", f"{path.stem}.tfw"
    return [path.with_name(name) for name in names if path.with_name(name).is_file()]


def open_envi(path: Path, opening: Opening) -> list[Variable]:
    if len(files := envi_files(path)) < 2:
        raise DataError(f"found no data file beside {path}: give --data that file's name")
    header, data = files
    try:
        image = _open(data, "ENVI", opening)
    except OSError as error:
        raise unreadable(data, f"or {header.name} is no plain ENVI header of it: {error}") from None
    keys = {key.lower(): value.strip() for key, value in image.tags(ns="ENVI").items()}
    # GDAL would guess these, and scramble the image.
    allowed = {"interleave": ["bsq", "bil", "bip"], "byte_order": ["0", "1"]}
    for key, choices in allowed.items():
        if keys.get(key, "").lower() not in choices:
            raise DataError(f"{header} must give {key.replace('_', ' ')} as {' or '.join(choices)}")
    bands = _Bands(image)
    stated = int(keys.get("header_offset", 0)) + bands.dtype.itemsize * math.prod(bands.shape)
    if keys.get("file_compression", "0") == "0":
        require_size(data, data.stat().st_size, stated)
    else:  # gzip ends with the size of its contents, in 32 bits
        size = np.fromfile(data, "<u4", offset=data.stat().st_size - 4)
        require_size(data, int(size[0]), stated % 2**32)
    variable = _described(path.stem, image)
    with suppress(KeyError, ValueError):
        centres = np.array(keys["wavelength"].strip("{} ,").split(","), float)
        if len(centres) == image.count:
            units = {"units": keys["wavelength_units"]} if "wavelength_units" in keys else {}
            variable.coordinates["c"] = Coordinate("wavelength", ("band",), centres, units)
    return [variable]


def open_tiff(path: Path, opening: Opening) -> list[Variable]:
    tifffile = library("tifffile")
    # It logs, rather than raises, a broken chain of pages, and would return fewer bands.
    complaints = logging.handlers.BufferingHandler(1000)
    complaints.setLevel(logging.ERROR)
    tifffile.logger().addHandler(complaints)
    opening.resources.callback(tifffile.logger().removeHandler, complaints)
    with tifffile.TiffFile(path) as file:
        pages, series = list(file.pages), file.series[0]
        ends = (end for page in pages for end in map(add, page.dataoffsets, page.databytecounts))
        if complaints.buffer or max(ends) > path.stat().st_size:
            raise unreadable(path, "it ends before its last band does")
        images = [page for page in pages if not page.is_mask and not page.is_reduced]
        if len(images) == 1 and series.size == images[0].size:
            return [_described(path.stem, _open(path, "GTiff", opening))]
        if any(page.is_mask for page in pages):
            raise DataError(f"{path} has several pages, and masks: save its bands as one image")
        require_within_limit(path, series.size)
        fill = series.keyframe.tags.valueof("GDAL_NODATA")
        parts = [each for each in file.series if each.shape == series.shape]  # bands written singly
        if others := len(file.series) - len(parts):
            opening.note(f"Left out {others} images of another size in {path.name}")
        arrays = [each.asarray(out=f"memmap:{opening.scratch}") for each in parts]
    letters = "".join({"Y": "h", "X": "w", "T": "t"}.get(letter, "c") for letter in series.axes)
    # "Q" is an array that was saved as it came, whose last two axes need not be the image's.
    axes = "" if "Q" in series.axes or letters.count("c") > 1 else letters
    packing = Packing(() if fill is None else (float(fill),))
    return [Variable(path.stem, array, axes, packing) for array in arrays]


def _open(path: Path, driver: str, opening: Opening) -> Any:
    """With one driver, since others can be made to fetch what a file names."""
    rasterio = library("rasterio")
    opening.resources.enter_context(rasterio.Env(GDAL_CACHEMAX=_GDAL_CACHE_BYTES))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
        image = rasterio.open(path.absolute(), driver=driver)
    opening.resources.callback(image.close)
    require_within_limit(path, image.count * image.height * image.width)
    return image


def _described(name: str, image: Any) -> Variable:
    bands = _Bands(image)
    count = bands.shape[0]
    scale, offset = (np.reshape(e[:count], (-1, 1, 1)) for e in (image.scales, image.offsets))
    packing = Packing(() if image.nodata is None else (image.nodata,), scale=scale, offset=offset)
    planar = image.interleaving is not None and image.interleaving.name == "band"
    chunks, names = (1 if planar else count, *image.block_shapes[0]), image.descriptions[:count]
    names = names if all(names) and len(set(names)) == count else ()
    return Variable(name, bands, "chw", packing, _coordinates(image), chunks, bands=names)


def _coordinates(image: Any) -> Coordinates:
    transform, crs = image.transform, image.crs
    if transform.is_identity:
        return {}
    mapping = {"GeoTransform": " ".join(map(repr, transform.to_gdal()))}
    if crs:
        mapping |= {"crs_wkt": crs.to_wkt(), "epsg_code": str(crs.to_epsg() or "")}
    found = {"crs": Coordinate("spatial_ref", (), np.zeros(()), mapping)}
    if transform.b or transform.d:  # rotated: no axis has coordinates of its own
        return found
    for axis, name, start, step, size, geographic, towards in (
        ("h", "y", transform.f, transform.e, image.height, "latitude", "north"),
        ("w", "x", transform.c, transform.a, image.width, "longitude", "east"),
    ):
        centres = start + step * (np.arange(size) + 0.5)
        attributes = {"axis": name.upper(), "standard_name": f"projection_{name}_coordinate"}
        found[axis] = Coordinate(name, (name,), centres, attributes)
        if crs and crs.is_geographic:
            attributes |= {"standard_name": geographic, "units": f"degrees_{towards}"}
            found[geographic] = found[axis]
    return found


class _Bands:
    """(bands, rows, columns), masked where the image has a mask of its own."""

    def __init__(self, image: Any) -> None:
        self._image, self.dtype = image, np.dtype(image.dtypes[0])
        flags = [flag.name for flag in image.mask_flag_enums[0]]
        has_alpha = "alpha" in flags and self._last_is_all_or_nothing()
        self.shape = image.count - has_alpha, image.height, image.width
        self._masked = has_alpha or flags == ["per_dataset"]

    def _last_is_all_or_nothing(self) -> bool:
        """A fourth band is often marked as alpha by default, though it is infrared."""
        sample_shape = tuple(min(size, 512) for size in self._image.shape)
        sample = self._image.read(self._image.count, out_shape=sample_shape)
        return bool(sample.any() and np.isin(sample, [0, 255, np.iinfo(self.dtype).max]).all())

    def __getitem__(self, index: tuple[slice, ...]) -> Any:
        bands, *window = (part.indices(n)[:2] for part, n in zip(index, self.shape, strict=True))
        numbers = [band + 1 for band in range(*bands)]
        return self._image.read(numbers, window=tuple(window), masked=self._masked)
