"""Data normalised once into a channel-major file, of which each rank maps only its channels."""

from __future__ import annotations

import hashlib
import json
import math
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any
from zipfile import BadZipFile

import numpy as np
from filelock import FileLock, Timeout
from numpy.typing import NDArray
from tqdm import tqdm

from hsgd.data.cube import Cube, Description
from hsgd.data.errors import DataError
from hsgd.data.formats import files_of
from hsgd.data.grids import Indices
from hsgd.data.holdout import Holdout
from hsgd.data.request import Opening, Request
from hsgd.data.source import Source, open_source

#: A cache of another version is rebuilt, since the source still has everything.
VERSION = 4
_WAIT_SECONDS = 6 * 3600
_Blocks = Iterator[tuple[list[Indices], NDArray[np.float64]]]


def default_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "hsgd")


def load_files(request: Request, folder: Path, labelled: bool = True) -> Cube:
    """The cube of these files: from the cache, unless one of them has changed.

    Unless it is to be ``labelled``, ambiguous labels are left out.
    """
    named = [*request.paths, *filter(None, [request.labels])]
    if absent := [path for path in named if not (path.is_file() or path.is_dir())]:
        raise DataError(f"{absent[0]} is not a file")
    files = [each.resolve() for path in named for each in files_of(path)]
    stamps = [(f, (s := f.stat()).st_size, s.st_mtime_ns, s.st_ctime_ns) for f in files]
    name = [path.resolve() for path in named], request

    def opened(scratch: Path, resources: ExitStack) -> Source:
        source = open_source(Opening(request, scratch, resources))
        if labelled and source.doubt:
            raise DataError(source.doubt)
        return source

    cube = _load(folder, name, stamps, opened)
    if labelled and cube.doubt:
        raise DataError(cube.doubt)
    return cube


def load_scene(make: Callable[[], Source], folder: Path) -> Cube:
    return _load(folder, make.__name__, None, lambda *_: make())


def _load(
    folder: Path, name: object, state: object, opened: Callable[[Path, ExitStack], Source]
) -> Cube:
    home = folder / _digest(name)
    entry = home / _digest((VERSION, state))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # The lock dies with its holder, and an entry appears only by a rename once it is whole.
        with FileLock(home.with_suffix(".lock"), timeout=_WAIT_SECONDS):
            with suppress(OSError, ValueError, KeyError, EOFError, BadZipFile):
                return _open(entry)
            shutil.rmtree(home, ignore_errors=True)  # outdated, damaged or half-built
            (building := home / "building").mkdir(parents=True)
            try:
                with ExitStack() as resources:
                    _build(opened(building, resources), building)
                building.rename(entry)
            finally:
                shutil.rmtree(building, ignore_errors=True)
            return _open(entry)
    except Timeout:
        raise DataError(f"another process has been building {home} for hours: stop it") from None
    except OSError as error:
        raise DataError(
            f"cannot keep a cache in {folder} ({error}): choose another --cache"
        ) from error


def _open(entry: Path) -> Cube:
    about = json.loads((entry / "about.json").read_text())
    with np.load(entry / "described.npz") as arrays:
        described = Description.restored(about["described"], arrays)
    return Cube(
        **vars(described),
        values=np.memmap(entry / "values", np.float32, "r", shape=tuple(about["shape"])),
        labels=np.load(entry / "labels.npy") if described.classes else None,
        **{key: about[key] for key in ("missing_share", "notes", "doubt")},
    )


def _build(source: Source, entry: Path) -> None:
    count = math.prod(source.shape)
    if 4 * count > (free := shutil.disk_usage(entry).free):
        raise OSError(f"it needs {4 * count / 1e9:.3g} GB, and {free / 1e9:.3g} GB are free")
    bar = tqdm(desc="Reading", total=2 * count, unit_scale=True, delay=1, leave=False, disable=None)

    def blocks() -> _Blocks:
        for places, block in source.blocks():
            yield places, block
            bar.update(block.size)

    with bar:
        means, deviations = _statistics(source, blocks())
        missing = 0
        with (entry / "values").open("w+b") as file:
            values = on_disk(file, source.shape, np.float32)
        for places, block in blocks():
            block -= means[places[0], None, None, None]
            block /= deviations[places[0], None, None, None]
            values[_index(places)] = block
            missing += int(np.count_nonzero(np.isnan(block)))
        values.flush()
    if source.labels is not None:
        np.save(entry / "labels.npy", source.labels.image)
    classes, joined = source.labels.values if source.labels else [], source.joined
    described, arrays = Description(
        source.channel_names, means, deviations, joined.fields, joined.coordinates, classes
    ).stored()
    np.savez(entry / "described.npz", **arrays)
    about = {"version": VERSION, "described": described, "missing_share": missing / count}
    about |= {"shape": source.shape, "notes": source.notes, "doubt": source.doubt}
    (entry / "about.json").write_text(json.dumps(about))


def on_disk(file: IO[bytes], shape: tuple[int, ...], dtype: Any) -> np.memmap[Any, Any]:
    """An array in ``file``. Its space is taken now: else a full disk is a crash in mid-write."""
    values = np.memmap(file, dtype, "w+", shape=shape)
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(file.fileno(), 0, values.nbytes)
    return values


def _index(places: list[Indices]) -> Any:
    """Slices are several times faster, where they will do."""
    if all((np.diff(each) == 1).all() for each in places):
        return tuple(slice(each[0], each[-1] + 1) for each in places)
    return np.ix_(*places)


def _statistics(source: Source, blocks: _Blocks) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Each channel's mean and deviation over the training part, merged block by block (Chan)."""
    holdout = Holdout(*source.shape[1:])
    counts, means, squares = np.zeros((3, source.shape[0]))
    for places, block in blocks:
        channels, seen = places[0], holdout.training_part(places, block)
        unknown = np.isnan(seen)
        count, seen[unknown] = seen.shape[1] - np.count_nonzero(unknown, 1), 0
        mean = seen.sum(1) / np.maximum(count, 1)
        seen -= mean[:, None]
        seen[unknown] = 0
        gap, share = mean - means[channels], count / np.maximum(counts[channels] + count, 1)
        squares[channels] += np.einsum("cv,cv->c", seen, seen) + gap**2 * counts[channels] * share
        means[channels] += gap * share
        counts[channels] += count
    if not counts.any():
        raise DataError("every training value is missing: check --fill-value")
    deviations = np.sqrt(squares / np.maximum(counts, 1))
    return means, np.where(deviations > 1e-12 * abs(means), deviations, 1.0)


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
