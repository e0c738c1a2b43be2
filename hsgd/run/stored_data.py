"""What `hsgd train` stores about its data: a checked document, and files of plain numbers."""

from __future__ import annotations

import math
import secrets
import zlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, TypedDict

import msgspec
import numpy as np
import safetensors.numpy
import torch
from filelock import FileLock
from msgspec import Meta, Struct
from safetensors import SafetensorError

from hsgd.comm.store.bucket import Damaged
from hsgd.comm.store.store import Store
from hsgd.data.cube import Description
from hsgd.data.errors import MOST_VALUES
from hsgd.data.times import Season
from hsgd.errors import SyncError
from hsgd.prediction.architecture import Architecture
from hsgd.prediction.model_file import Contents, Forecasts, whole_or_not_at_all

VERSION = 1
FOLDER = "train"
KEY = f"{FOLDER}/data.json"
_PIECE_BYTES = 2**26
_Size = Annotated[int, Meta(ge=1, le=MOST_VALUES)]


class _Coordinate(TypedDict):
    name: str
    dimensions: list[str]
    values: str
    attributes: dict[str, Any]


class _Field(TypedDict):
    name: str
    count: _Size
    named: bool
    attributes: dict[str, Any]
    levels: _Coordinate | None
    axes: str
    bands: list[str]


class _Description(TypedDict):
    names: list[str]
    fields: list[_Field]
    coordinates: dict[str, _Coordinate]
    classes: list[int]


class _Reading(TypedDict):
    suffix: str
    variables: list[str]
    layout: str | None
    fill_value: float | None
    select: list[tuple[str, int]]


class _Piece(Struct, frozen=True, array_like=True):
    size: Annotated[int, Meta(ge=1, le=_PIECE_BYTES)]
    crc: int


class _Forecasts(Struct, frozen=True):
    """``climatology`` is little-endian float32, of (phases, channels, height, width)."""

    lead: _Size
    season: Season
    climatology: list[_Piece]


class Document(Struct, frozen=True, kw_only=True):
    """What the first site has fixed for all: a model file's contents, but for the weights.

    Attributes:
        token: names the folder of its files.
        arrays: a safetensors file of the means, deviations and coordinates that ``data`` names.
        reading: how the first site read its files, for predictions from files like those.
    """

    version: int = VERSION
    token: Annotated[str, Meta(pattern=r"\A[0-9a-f]{16}\Z")]
    architecture: Architecture
    data: _Description
    shape: tuple[_Size, _Size, _Size, _Size]
    arrays: list[_Piece]
    forecasts: _Forecasts | None = None
    reading: _Reading | None = None


def read(store: Store) -> Document | None:
    if (found := store.read(KEY, dict[str, Any])) is None:
        return None
    if found.get("version") != VERSION:
        raise SyncError(
            f"{KEY} in the store has version {str(found.get('version'))[:20]}, but this hsgd "
            f"reads {VERSION}: upgrade hsgd"
        )
    try:
        return msgspec.convert(found, Document)
    except msgspec.ValidationError as error:
        raise Damaged(f"{KEY} is damaged: {error}") from None


def claim(store: Store, own: Contents) -> Document:
    """Make these contents the run's, unless another site was quicker. Return the run's."""
    token, (described, arrays) = secrets.token_hex(8), own.data.stored()

    def upload(name: str, values: Any) -> list[_Piece]:
        pieces, whole = list[_Piece](), memoryview(values).cast("B")
        for at, start in enumerate(range(0, len(whole), _PIECE_BYTES)):
            piece = bytes(whole[start : start + _PIECE_BYTES])
            store.put(_key(token, name, at), piece)
            pieces.append(_Piece(len(piece), zlib.crc32(piece)))
        return pieces

    forecasts = None
    if own.forecasts is not None:
        values = own.forecasts.climatology.numpy().astype("<f4", copy=False)
        pieces = upload("climatology", values)
        forecasts = _Forecasts(own.forecasts.lead, own.forecasts.season, pieces)
    file = safetensors.numpy.save({name: each.copy() for name, each in arrays.items()})
    document = Document(
        token=token,
        architecture=own.architecture,
        data=msgspec.convert(described, _Description),
        shape=msgspec.convert(own.shape, tuple[int, int, int, int]),
        arrays=upload("arrays", file),
        forecasts=forecasts,
        reading=msgspec.convert(own.reading, _Reading) if own.reading else None,
    )
    # The files come first, so that whoever sees the document finds them.
    winner = store.claim(KEY, msgspec.json.decode(msgspec.json.encode(document)))
    if winner.get("token") != token:
        store.delete(list(store.keys(f"{FOLDER}/{token}")))
    if (found := read(store)) is None:
        raise SyncError(f"{KEY} has vanished from the store")
    return found


def described(store: Store, document: Document) -> Contents:
    """The run's contents with an empty climatology, which is enough to check a site by."""
    file = b"".join(_fetch(store, document.token, "arrays", document.arrays))
    try:
        data = Description.restored(document.data, safetensors.numpy.load(file))
        _require_consistent(document, data)
    except (SafetensorError, KeyError, ValueError, TypeError) as error:
        raise Damaged(f"{KEY} is damaged: {error!r}") from None
    forecasts = None
    if (given := document.forecasts) is not None:
        forecasts = Forecasts(given.lead, given.season, torch.empty(0))
    reading = dict(document.reading or {})
    return Contents(document.architecture, {}, data, document.shape, reading, forecasts)


def in_memory(store: Store, document: Document) -> Contents:
    """Fetch the run's contents with their climatology, and keep nothing on disk."""
    contents = described(store, document)
    if contents.forecasts is None or document.forecasts is None:
        return contents
    fetched = bytearray()
    for piece in _fetch(store, document.token, "climatology", document.forecasts.climatology):
        fetched += piece
    values = np.frombuffer(fetched, "<f4").reshape(_climatology_shape(document, document.forecasts))
    forecasts = replace(contents.forecasts, climatology=torch.from_numpy(values))
    return replace(contents, forecasts=forecasts)


def climatology(store: Store, document: Document, cache: Path) -> torch.Tensor:
    """It is fetched once for all of a machine's ranks, which then map the same file."""
    assert document.forecasts is not None
    pieces, path = document.forecasts.climatology, cache / f"climatology-{document.token}"
    with FileLock(path.with_suffix(".lock"), timeout=store.timeout):
        if not _holds(path, pieces):
            with whole_or_not_at_all(path) as partial, partial.open("wb") as file:
                file.writelines(_fetch(store, document.token, "climatology", pieces))
    values = np.memmap(path, "<f4", "c", shape=_climatology_shape(document, document.forecasts))
    return torch.from_numpy(values)


def _key(token: str, name: str, piece: int) -> str:
    return f"{FOLDER}/{token}/{name}.{piece}"


def _fetch(store: Store, token: str, name: str, pieces: list[_Piece]) -> Iterator[bytes]:
    for at, piece in enumerate(pieces):
        try:
            data = store.get(key := _key(token, name, at), piece.size)
        except FileNotFoundError:
            raise Damaged(f"{key} is missing") from None
        if (len(data), zlib.crc32(data)) != (piece.size, piece.crc):
            raise Damaged(f"{key} is damaged: its checksum differs")
        yield data


def _holds(path: Path, pieces: list[_Piece]) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return all(zlib.crc32(file.read(piece.size)) == piece.crc for piece in pieces)


def _climatology_shape(document: Document, forecasts: _Forecasts) -> tuple[int, ...]:
    return forecasts.season.count, document.shape[0], *document.shape[2:]


def _require_consistent(document: Document, data: Description) -> None:
    channels, frames, height, width = document.shape
    counts = {len(data.names), sum(e.count for e in data.fields), document.architecture.channels}
    if counts != {channels} or {data.means.shape, data.deviations.shape} != {(channels,)}:
        raise ValueError("it disagrees with itself about the number of channels")
    if not (np.isfinite([data.means, data.deviations]).all() and (data.deviations > 0).all()):
        raise ValueError("its normalisation is not finite")
    axes = [(each.levels, each.count) for each in data.fields]
    axes += zip(map(data.coordinates.get, "thw"), (frames, height, width), strict=True)
    if any(axis is not None and axis.values.shape != (size,) for axis, size in axes):
        raise ValueError("a coordinate does not fit its axis")
    if len(data.classes) != document.architecture.classes:
        raise ValueError("it disagrees with itself about the number of classes")
    if (document.architecture.task == "forecast") != (document.forecasts is not None):
        raise ValueError("forecasts, and only they, have a climatology")
    if (forecasts := document.forecasts) is not None:
        size = 4 * math.prod(_climatology_shape(document, forecasts))
        is_sound = all(each.count > 0 and each.length > 0 for each in forecasts.season.cycles)
        if not is_sound or size != sum(piece.size for piece in forecasts.climatology):
            raise ValueError("its climatology does not fit its season and grid")
