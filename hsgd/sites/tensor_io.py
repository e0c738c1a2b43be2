"""Boxes of tensors, to files in the store and back. So sites may shard a model differently."""

from __future__ import annotations

import json
import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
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
_MOST_COPIES = 12
Region = tuple[slice, ...]
#: Boxes of one tensor as they came from the store, and all that came of one tensor, by role.
Boxes = list[tuple[Entry, Tensor]]
ByRole = defaultdict[str, Boxes]


class ShardBox(NamedTuple):
    """The part of one tensor that a rank has: a box of ``shape``, at ``corner`` in the ``whole``.

    Of a worker's ranks that have the same box, only one ``sends`` it.
    """

    name: str
    whole: tuple[int, ...]
    corner: tuple[int, ...]
    shape: tuple[int, ...]
    dtype: torch.dtype
    sends: bool = True

    @classmethod
    def all_of(cls, name: str, shape: Sequence[int], dtype: torch.dtype) -> ShardBox:
        """Describe a tensor that is not sharded."""
        return cls(name, tuple(shape), (0,) * len(shape), tuple(shape), dtype)

    @property
    def size(self) -> int:
        """How many values the box has."""
        return math.prod(self.shape)

    def overlap(self, entry: Entry) -> tuple[Region, Region] | None:
        """Find the values that an entry shares with this box: where they lie in it, and here.

        Raises ``Damaged`` if the entry does not lie in the tensor.
        """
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

    def assembled(self, boxes: Boxes) -> Tensor:
        """Put this box together, on the CPU, from those of a sender that may shard otherwise."""
        if len(boxes) == 1 and (boxes[0][0].corner, boxes[0][0].shape) == self[2:4]:
            return boxes[0][1].view(self.shape)
        values = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        filled = torch.zeros(self.shape, dtype=torch.bool, device="cpu")
        for entry, theirs in boxes:
            if regions := self.overlap(entry):
                values[regions[1]], filled[regions[1]] = theirs.view(entry.shape)[regions[0]], True
        if not filled.all():
            raise Damaged(f"some or all of {self.name} is missing")
        return values


class Item(NamedTuple):
    """One box to upload in some role: its values or their coded bytes, on the CPU."""

    role: str
    box: ShardBox
    values: Tensor

    def entry(self, start: int = 0, stop: int = 0, crc: int = 0) -> Entry:
        """Describe it for a document, with where its bytes lie in a file."""
        box, dtype = self.box, name_of(self.values.dtype)
        return Entry(self.role, box.name, box.corner, box.shape, dtype, start, stop, crc)


def name_of(dtype: torch.dtype) -> str:
    """Name a dtype as documents do."""
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    """Find the dtype that a document names."""
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise Damaged(f"{name[:40]!r} is no dtype")
    return dtype


def on_cpu(values: Tensor) -> Tensor:
    """Make a dense copy on the host, which training cannot change under an upload."""
    return values.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


def upload(store: Store, prefix: str, items: Iterable[Item]) -> list[File]:
    """Write the items that this rank sends into files whose keys begin with ``prefix``."""
    files, batch, size = list[File](), list[Item](), 0
    for item in (each for each in items if each.box.sends and each.box.size):
        batch.append(item)
        if (size := size + item.values.nbytes) >= _FILE_BYTES:
            files.append(_put(store, f"{prefix}.{len(files)}.safetensors", batch))
            batch, size = [], 0
    return files + ([_put(store, f"{prefix}.{len(files)}.safetensors", batch)] if batch else [])


def download(
    store: Store, files: Sequence[File], size_of: Callable[[Entry], int | None], most: int
) -> Iterator[tuple[str, ByRole]]:
    """Fetch the entries for which ``size_of`` gives the bytes to expect, and check them.

    Yield each tensor's name and flat values as soon as its last file has come, so that a caller
    need not hold them all. Raises ``Damaged``, also if they add up to more than ``most`` bytes.
    """
    wanted, last_file = [list[Entry]() for _ in files], dict[str, int]()
    for at, file in enumerate(files):
        for entry, size in ((entry, size) for entry in file.entries if (size := size_of(entry))):
            if entry.stop - entry.start != size or entry.stop > file.size:
                found = f"{entry.stop - entry.start:,} bytes, not {size:,}"
                raise Damaged(f"{entry.tensor} has the wrong shape or form: {found}")
            if (most := most - size) < 0:
                raise Damaged("it is too large: it holds its tensors many times over")
            wanted[at].append(entry)
            last_file[entry.tensor] = at
    arrived: defaultdict[str, ByRole] = defaultdict(lambda: defaultdict(list))
    for at, (file, entries) in enumerate(zip(files, wanted, strict=True)):
        for entry, data in zip(entries, _fetched(store, file, entries), strict=True):
            arrived[entry.tensor][entry.role].append((entry, _checked(file, entry, data)))
        for name in [name for name in arrived if last_file[name] == at]:
            yield name, arrived.pop(name)


def download_boxes(
    store: Store, files: Sequence[File], boxes: Mapping[str, ShardBox]
) -> Iterator[tuple[str, ByRole]]:
    """Fetch the uncoded values, in any role, that reach into these boxes. Each is yielded once."""

    def size_of(entry: Entry) -> int | None:
        if (box := boxes.get(entry.tensor)) is None:
            return None
        if entry.role.startswith(("other/", "number/")):  # These have shapes of their own.
            return raw_bytes(entry, dtype_named(entry.dtype))
        return None if box.overlap(entry) is None else raw_bytes(entry, box.dtype)

    missing = dict.fromkeys(boxes)
    for name, by_role in download(store, files, size_of, most_bytes(boxes.values())):
        del missing[name]
        yield name, by_role
    for name in missing:
        yield name, defaultdict(list)


def most_bytes(boxes: Iterable[ShardBox]) -> int:
    """Bound what a sound sender can have of these tensors: their values, and an optimizer's."""
    return _MOST_COPIES * sum(math.prod(box.whole) * box.dtype.itemsize + 512 for box in boxes)


def raw_bytes(entry: Entry, dtype: torch.dtype) -> int:
    """Count the bytes of an entry that is not coded, which must be of this dtype."""
    if entry.dtype != name_of(dtype):
        raise Damaged(f"{entry.tensor} is of {name_of(dtype)}, but came as {entry.dtype[:40]}")
    return math.prod(entry.shape) * dtype.itemsize


def require_size(file: File, size: int) -> None:
    """Raise ``Damaged`` unless a file has the size that its document gives."""
    if size != file.size:
        fault = "cut short" if size < file.size else "too large"
        raise Damaged(f"{file.key} is {fault}: {size:,} bytes, not {file.size:,}")


def _put(store: Store, key: str, items: Sequence[Item]) -> File:
    named = {f"{each.role}/{each.box.name}": each for each in items}
    data = safetensors.torch.save({name: each.values for name, each in named.items()})
    first = 8 + int.from_bytes(data[:8], "little")
    header, entries = json.loads(data[8:first]), []
    for name, item in named.items():
        start, stop = (first + each for each in header[name]["data_offsets"])
        entries.append(item.entry(start, stop, zlib.crc32(memoryview(data)[start:stop])))
    store.put(key, data)
    return File(key, len(data), entries)


def _fetched(store: Store, file: File, entries: Sequence[Entry]) -> list[bytes]:
    if not entries:
        return []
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
