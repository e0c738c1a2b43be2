"""Boxes of tensors, to files in the store and back. Sites that shard differently swap these."""

from __future__ import annotations

import json
import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from hsgd.comm.store.bucket import Damaged
from hsgd.comm.store.documents import Entry, File
from hsgd.comm.store.store import Store

#: A file is closed once it has this much; and one of at most that much is fetched whole.
_FILE_BYTES, WHOLE_BYTES = 64 * 2**20, 2**20
#: Or one that is nearly all wanted, if a slow link can bring it in one request.
_MOST_AT_ONCE = 2**25 + 2**21
Region = tuple[slice, ...]
Pieces = list[tuple[Entry, Tensor]]


class ShardBox(NamedTuple):
    """A rank's box of one tensor."""

    name: str
    whole: tuple[int, ...]
    corner: tuple[int, ...]
    shape: tuple[int, ...]
    dtype: torch.dtype
    #: Of the ranks of a worker that have this box, one sends it.
    speaks: bool = True

    @classmethod
    def all_of(cls, name: str, shape: Sequence[int], dtype: torch.dtype) -> ShardBox:
        return cls(name, tuple(shape), (0,) * len(shape), tuple(shape), dtype)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def overlap(self, entry: Entry) -> tuple[Region, Region] | None:
        """Where it lies in the entry, and in this box. Raises if the entry is not in the tensor."""
        sides = list(zip(entry.corner, entry.shape, self.whole, strict=False))
        ranks = {len(entry.corner), len(entry.shape), len(self.whole)}
        if len(ranks) > 1 or any(start + length > whole for start, length, whole in sides):
            raise Damaged(f"{self.name} has shape {self.whole}, but came as {entry.shape[:8]}")
        theirs, own = [], []
        for (start, length, _), first, count in zip(sides, self.corner, self.shape, strict=True):
            low, high = max(start, first), min(start + length, first + count)
            if low >= high:
                return None
            theirs.append(slice(low - start, high - start))
            own.append(slice(low - first, high - first))
        return tuple(theirs), tuple(own)

    def assembled(self, pieces: Pieces) -> Tensor:
        """On the CPU, from pieces in their entries' shapes."""
        if len(pieces) == 1 and (pieces[0][0].corner, pieces[0][0].shape) == self[2:4]:
            return pieces[0][1]
        values = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        filled = torch.zeros(self.shape, dtype=torch.bool, device="cpu")
        for entry, piece in pieces:
            if regions := self.overlap(entry):
                values[regions[1]], filled[regions[1]] = piece[regions[0]], True
        if not filled.all():
            raise Damaged(f"some or all of {self.name} is missing")
        return values


class Item(NamedTuple):
    role: str
    place: ShardBox
    #: On the CPU: the box's values, or their coded bytes.
    values: Tensor

    def entry(self, start: int = 0, stop: int = 0, crc: int = 0) -> Entry:
        box = self.place.corner, self.place.shape
        return Entry(self.role, self.place.name, *box, name_of(self.values.dtype), start, stop, crc)


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise Damaged(f"{name[:40]!r} is no dtype")
    return dtype


def on_cpu(values: Tensor) -> Tensor:
    return values.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


def upload(store: Store, prefix: str, items: Iterable[Item]) -> list[File]:
    files, batch, size = list[File](), list[Item](), 0
    for item in (each for each in items if each.place.speaks and each.place.size):
        batch.append(item)
        if (size := size + item.values.nbytes) >= _FILE_BYTES:
            files.append(_put(store, f"{prefix}.{len(files)}.safetensors", batch))
            batch, size = [], 0
    return files + ([_put(store, f"{prefix}.{len(files)}.safetensors", batch)] if batch else [])


def download(
    store: Store, files: Sequence[File], size_of: Callable[[Entry], int | None], most: int
) -> Iterator[Pieces]:
    """By file, the entries for which ``size_of`` gives the bytes to expect, as flat tensors."""
    for file in files:
        sizes = [(each, size) for each in file.entries if (size := size_of(each))]
        for entry, size in sizes:
            if entry.stop - entry.start != size or entry.stop > file.size:
                found = f"{entry.stop - entry.start:,} bytes, not {size:,}"
                raise Damaged(f"{entry.tensor} has the wrong shape or form: {found}")
            if (most := most - size) < 0:
                raise Damaged("it is too large: it holds its tensors many times over")
        wanted = [entry for entry, _ in sizes]
        if wanted:
            pairs = zip(wanted, _fetched(store, file, wanted), strict=True)
            yield [(entry, _checked(file, entry, data)) for entry, data in pairs]


def raw_bytes(entry: Entry, dtype: torch.dtype) -> int:
    if entry.dtype != name_of(dtype):
        raise Damaged(f"{entry.tensor} is of {name_of(dtype)}, but came as {entry.dtype[:40]}")
    return math.prod(entry.shape) * dtype.itemsize


def require_size(file: File, size: int) -> None:
    if size != file.size:
        fault = "cut short" if size < file.size else "too large"
        raise Damaged(f"{file.key} is {fault}: {size:,} bytes, not {file.size:,}")


def _put(store: Store, key: str, items: Sequence[Item]) -> File:
    named = {f"{each.role}/{each.place.name}": each for each in items}
    data = safetensors.torch.save({name: each.values for name, each in named.items()})
    first = 8 + int.from_bytes(data[:8], "little")
    header, entries = json.loads(data[8:first]), []
    for name, item in named.items():
        start, stop = (first + each for each in header[name]["data_offsets"])
        entries.append(item.entry(start, stop, zlib.crc32(memoryview(data)[start:stop])))
    store.put(key, data)
    return File(key, len(data), entries)


def _fetched(store: Store, file: File, entries: Sequence[Entry]) -> list[bytes]:
    try:
        wanted = sum(each.stop - each.start for each in entries)
        if file.size > min(max(WHOLE_BYTES, 1.1 * wanted), _MOST_AT_ONCE):
            require_size(file, store.size(file.key))
            spans = sorted((each.start, each.stop) for each in entries)
            found = dict(zip(spans, store.ranges(file.key, spans), strict=True))
            return [found[each.start, each.stop] for each in entries]
        require_size(file, len(data := store.get(file.key, file.size)))
    except FileNotFoundError:
        raise Damaged(f"{file.key} is missing") from None
    return [data[each.start : each.stop] for each in entries]


def _checked(file: File, entry: Entry, data: bytes) -> Tensor:
    if zlib.crc32(data) != entry.crc:
        raise Damaged(f"{entry.tensor} in {file.key} fails its checksum")
    return torch.frombuffer(bytearray(data), dtype=torch.uint8).view(dtype_named(entry.dtype))
