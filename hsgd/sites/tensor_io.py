"""Boxes of tensors, to files in the store and back. So sites may shard a model differently."""

from __future__ import annotations

import functools
import json
import math
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from hsgd.comm.store.bucket import Damaged
from hsgd.comm.store.documents import Entry, File
from hsgd.comm.store.fetcher import require_size
from hsgd.comm.store.store import Store
from hsgd.sites.regions import Region, cut

#: A file is closed once it has this much; and one of at most that much is fetched whole.
_FILE_BYTES, _WHOLE_BYTES = 2**24, 2**20
#: Or one that is nearly all wanted, if a slow link can bring it in one request.
_MOST_AT_ONCE = 2**25 + 2**21
_MOST_COPIES = 12
#: The role of the one vector that a snapshot may hold in bfloat16.
MOMENTUM = "outer/momentum_buffer"
#: Boxes of one tensor as they came from the store.
Boxes = list[tuple[Entry, Tensor]]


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

    def part(self, region: Region) -> ShardBox:
        """Describe a region of this box."""
        corner, shape = [*self.corner], [*self.shape]
        for axis, own in enumerate(region):
            corner[axis], shape[axis] = corner[axis] + own.start, own.stop - own.start
        return self._replace(corner=tuple(corner), shape=tuple(shape))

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


def is_finite(values: Tensor) -> bool:
    """Whether no value is a NaN or an infinity."""
    # A sum is by far the quickest test, but large finite values overflow it too.
    return bool(values.sum().isfinite() or values.isfinite().all())


def upload(
    store: Store, prefix: str, items: Iterable[Item], room: Callable[[], float] = lambda: math.inf
) -> list[File]:
    """Write the items that this rank sends into files whose keys begin with ``prefix``.

    Before each file, ``room`` may wait, and says how many bytes it may have.
    """
    files, batch, left = list[File](), list[Item](), 0.0
    for item in (each for each in items if each.box.sends and each.box.size):
        left = (left if batch else min(room(), _FILE_BYTES)) - item.values.nbytes
        batch.append(item)
        if left <= 0:
            files.append(_put(store, f"{prefix}.{len(files)}.safetensors", batch))
            batch = []
    return files + ([_put(store, f"{prefix}.{len(files)}.safetensors", batch)] if batch else [])


def download(
    store: Store, files: Sequence[File], size_of: Callable[[Entry], int | None], most: int
) -> Iterator[tuple[Entry, bytes]]:
    """Fetch the entries for which ``size_of`` gives the bytes to expect, and check them.

    They come a few files at a time, so that a caller need not hold them all. Raises ``Damaged``,
    also if they add up to more than ``most`` bytes.
    """
    batches, room = list[list[tuple[File, list[Entry]]]](), 0
    for file in files:
        wanted = [(entry, size) for entry in file.entries if (size := size_of(entry))]
        for entry, size in wanted:
            require_bytes(entry, size, file.size)
            if (most := most - size) < 0:
                raise Damaged("it is too large: it holds its tensors many times over")
        if wanted:
            batches += [[]] if room <= 0 else []
            batches[-1].append((file, [entry for entry, _ in wanted]))
            room = (room if room > 0 else 2 * _FILE_BYTES) - sum(size for _, size in wanted)
    for batch in batches:
        fetched = store.clock.together(
            [functools.partial(_fetched, store, *each) for each in batch]
        )
        for file, entries in batch:
            for entry, data in zip(entries, fetched.pop(0), strict=True):
                if zlib.crc32(data) != entry.crc:
                    raise Damaged(f"{entry.tensor} in {file.key} fails its checksum")
                yield entry, data


def download_boxes(
    store: Store, files: Sequence[File], boxes: Mapping[str, ShardBox]
) -> Iterator[tuple[Entry, Tensor]]:
    """Fetch the uncoded values, in any role, that reach into these boxes."""

    def size_of(entry: Entry) -> int | None:
        if (box := boxes.get(entry.tensor)) is None:
            return None
        if entry.role.startswith(("other/", "number/")):  # These have shapes of their own.
            return raw_bytes(entry, dtype_named(entry.dtype))
        is_narrow = (entry.role, entry.dtype) == (MOMENTUM, name_of(torch.bfloat16))
        dtype = torch.bfloat16 if is_narrow else box.dtype
        return None if box.overlap(entry) is None else raw_bytes(entry, dtype)

    for entry, data in download(store, files, size_of, most_bytes(boxes.values())):
        values = torch.frombuffer(bytearray(data), dtype=torch.uint8)
        yield entry, values.view(dtype_named(entry.dtype)).view(entry.shape)


class Filling:
    """Copies entries into the tensors of this rank's boxes, and notices if any stays incomplete."""

    def __init__(self) -> None:
        self._filled: defaultdict[tuple[str, ShardBox], set[tuple[object, ...]]] = defaultdict(set)
        self._counts: Counter[tuple[str, ShardBox]] = Counter()

    def copy(self, entry: Entry, values: Tensor, box: ShardBox, into: Tensor) -> None:
        """Write what an entry shares with the box."""
        if regions := box.overlap(entry):
            into[regions[1]] = (shared := values[regions[0]]).to(into.device)
            if (entry.corner, entry.shape) not in (seen := self._filled[entry.role, box]):
                seen.add((entry.corner, entry.shape))
                self._counts[entry.role, box] += shared.numel()

    def require_whole(self, wanted: Iterable[tuple[str, ShardBox]]) -> None:
        """Raise ``Damaged`` unless these roles of these boxes, and any begun, are full."""
        for role, box in (*wanted, *self._counts):
            if self._counts.get((role, box), 0) != box.size:
                raise Damaged(f"some or all of {box.name} is missing")


def fill(store: Store, files: Sequence[File], role: str, into: Mapping[ShardBox, Tensor]) -> None:
    """Overwrite these boxes' tensors with the files' values in this role. Raises ``Damaged``."""
    boxes, filling = {box.name: box for box in into}, Filling()
    for entry, values in download_boxes(store, files, boxes):
        if entry.role == role:
            filling.copy(entry, values, boxes[entry.tensor], into[boxes[entry.tensor]])
    filling.require_whole((role, box) for box in into)


def in_pieces(
    role: str,
    box: ShardBox,
    values: Tensor,
    most: int = _FILE_BYTES // 2,
    rows: range | None = None,
) -> Iterator[Item]:
    """Copy a box, or these ``rows`` of the whole in it, to the host as boxes of ``most`` bytes."""
    if not box.shape or not box.size:
        if rows is None or 0 in rows:
            yield Item(role, box, on_cpu(values))
        return
    first, rows = box.corner[0], range(box.whole[0]) if rows is None else rows
    own = range(max(rows.start - first, 0), min(rows.stop - first, box.shape[0]))
    for region in cut(box.shape, own, max(most // box.dtype.itemsize, 1)):
        yield Item(role, box.part(region), on_cpu(values[region]))


def most_bytes(boxes: Iterable[ShardBox]) -> int:
    """Bound what a sound sender can have of these tensors: their values, and an optimizer's."""
    return _MOST_COPIES * sum(math.prod(box.whole) * box.dtype.itemsize + 512 for box in boxes)


def raw_bytes(entry: Entry, dtype: torch.dtype) -> int:
    """Count the bytes of an entry that is not coded, which must be of this dtype."""
    if entry.dtype != name_of(dtype):
        raise Damaged(f"{entry.tensor} is of {name_of(dtype)}, but came as {entry.dtype[:40]}")
    return math.prod(entry.shape) * dtype.itemsize


def require_bytes(entry: Entry, size: int, end: float = math.inf) -> None:
    """Raise ``Damaged`` unless an entry has this size, and lies before the ``end``."""
    if entry.stop - entry.start != size or entry.stop > end:
        found = f"{entry.stop - entry.start:,} bytes, not {size:,}"
        raise Damaged(f"{entry.tensor} has the wrong shape or form: {found}")


def _put(store: Store, key: str, items: Sequence[Item]) -> File:
    named = {f"{each.role}/{each.box.name}/{at}": each for at, each in enumerate(items)}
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
        if file.size > min(max(_WHOLE_BYTES, 1.1 * wanted), _MOST_AT_ONCE):
            require_size(file.key, store.size(file.key), file.size)
            spans = sorted((each.start, each.stop) for each in entries)
            found = dict(zip(spans, store.ranges(file.key, spans), strict=True))
            return [found[each.start, each.stop] for each in entries]
        require_size(file.key, len(data := store.get(file.key, file.size)), file.size)
    except FileNotFoundError:
        raise Damaged(f"{file.key} is missing") from None
    return [data[each.start : each.stop] for each in entries]
