"""GeoTIFF and ENVI through rasterio, and TIFFs of several pages through tifffile."""

from __future__ import annotations

import logging.handlers
import math
import tempfile
import warnings
from collections import Counter
from contextlib import suppress
from operator import add
from pathlib import Path
from typing import Any

import numpy as np

from hsgd.data import placing
from hsgd.data.errors import DataError, library, require_size, require_within_limit, unreadable
from hsgd.data.packing import Packing
from hsgd.data.request import Opening
from hsgd.data.variable import Coordinate, Variable, listed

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
    """Where GDAL also looks for an image's mask, fill value and place."""
    names = f"{path.name}.aux.xml", f"{path.name}.msk", f"{path.stem}.tfw"
    return [path.with_name(name) for name in names if path.with_name(name).is_file()]


def open_envi(path: Path, opening: Opening) -> list[Variable]:
    if len(files := envi_files(path)) < 2:
        raise DataError(f"found no data file beside {path}: give --data that file's name")
    header, data = files
    link = _with_plain_header(header, data, opening)
    try:
        image = _open(link, "ENVI", opening)
    except OSError as error:
        cause = str(error).replace(str(link), str(data))
        raise unreadable(data, f"or {header.name} is no plain ENVI header of it: {cause}") from None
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


def _with_plain_header(header: Path, data: Path, opening: Opening) -> Path:
    """A link to the data, beside a header that GDAL reads: with no byte-order mark or indents."""
    lines = header.read_text("utf-8-sig", "replace").strip().splitlines()
    folder = opening.resources.enter_context(tempfile.TemporaryDirectory(dir=opening.scratch))
    for each in data, *sidecars(data):
        Path(folder, each.name).symlink_to(each.resolve())
    plain = "".join(f"{line.strip()}\n" for line in lines)
    Path(folder, f"{data.name}.hdr").write_text(plain, "utf-8")
    return Path(folder, data.name).absolute()


def open_tiff(path: Path, opening: Opening) -> list[Variable]:
    tifffile = library("tifffile")
    # It logs, rather than raises, a broken chain of pages, and would return fewer bands.
    complaints = logging.handlers.BufferingHandler(1000)
    complaints.setLevel(logging.ERROR)
    tifffile.logger().addHandler(complaints)
    opening.resources.callback(tifffile.logger().removeHandler, complaints)
    with tifffile.TiffFile(path) as file:
        pages = list(file.pages)
        ends = (end for page in pages for end in map(add, page.dataoffsets, page.databytecounts))
        if complaints.buffer or max(ends) > path.stat().st_size:
            raise unreadable(path, "it ends before its last band does")
        parts = _largest_images(path, file, opening)
        series, page = parts[0], parts[0].keyframe
        offset = None if page.offset == pages[0].offset else page.offset
        if len(parts) == 1 and series.size == page.size:
            return [_described(path.stem, _open(path, "GTiff", opening, offset))]
        if any(each.is_mask for each in pages):
            raise DataError(f"{path} has several pages, and masks: save its bands as one image")
        require_within_limit(path, series.size)
        fill = page.tags.valueof("GDAL_NODATA")
        is_placed = page.is_geotiff or "ModelTiepointTag" in page.tags or sidecars(path)
        grid = placing.of_raster(_open(path, "GTiff", opening, offset)) if is_placed else {}
        arrays = [each.asarray(out=f"memmap:{opening.scratch}") for each in parts]
    letters = "".join({"Y": "h", "X": "w", "T": "t"}.get(letter, "c") for letter in series.axes)
    # "Q" is an array that was saved as it came, whose last two axes need not be the image's.
    axes = "" if ("Q" in series.axes and not grid) or letters.count("c") > 1 else letters
    packing = Packing(() if fill is None else (float(fill),))
    return [Variable(path.stem, array, axes, packing, grid if axes else {}) for array in arrays]


def _largest_images(path: Path, file: Any, opening: Opening) -> list[Any]:
    """tifffile's series of the data: one, or one for each band. A thumbnail may come first."""
    images = [level for each in file.series for level in each.levels if not level.keyframe.is_mask]
    counts = Counter(each.shape for each in images)

    def extent(series: Any) -> tuple[bool, int, int]:
        page, values = series.keyframe, series.size * counts[series.shape]
        return not page.is_reduced, page.imagelength * page.imagewidth, values

    shape = max(images, key=extent).shape
    if others := [e.shape for e in images if e.shape != shape and not e.keyframe.is_reduced]:
        opening.note(f"Left out images of another size in {path.name}: {listed(others)}")
    return [each for each in images if each.shape == shape]


def _open(path: Path, driver: str, opening: Opening, page_offset: int | None = None) -> Any:
    """With one driver, since others can be made to fetch what a file names."""
    rasterio = library("rasterio")
    opening.resources.enter_context(rasterio.Env(GDAL_CACHEMAX=_GDAL_CACHE_BYTES))
    name = path.absolute()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
        page = name if page_offset is None else f"GTIFF_DIR:off:{page_offset}:{name}"
        image = rasterio.open(page, driver=driver)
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
    return Variable(name, bands, "chw", packing, placing.of_raster(image), chunks, bands=names)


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
