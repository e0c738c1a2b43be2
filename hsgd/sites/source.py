"""Reading stretches of tensors from a part or a mean, however its sender has sharded them."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec
import torch
from torch import Tensor

from hsgd.comm.store import frames
from hsgd.comm.store.bucket import Damaged
from hsgd.comm.store.documents import Contribution, Entry, File, Stream
from hsgd.comm.store.fetcher import Fetcher, Wanted
from hsgd.comm.store.frames import Span
from hsgd.comm.store.tables import Tables
from hsgd.sites import tensor_io
from hsgd.sites.format import CPU, RoundFormat, Stretch, stretches_of
from hsgd.sites.tensor_io import ShardBox

_MOST_LAYOUTS = 256


class Layout:
    """Where each box lies in a row of streams. Constructing it checks that each fits the format.

    Attributes:
        boxes: by tensor, its boxes and the position of each one's first byte.
    """

    def __init__(self, form: RoundFormat, entries: Iterable[Entry]) -> None:
        self.boxes: dict[str, dict[ShardBox, int]] = {}
        for entry in entries:
            whole = form.tensors.get(entry.tensor)
            if whole is None or entry.role != form.role(whole) or whole.overlap(entry) is None:
                continue
            box = whole._replace(corner=entry.corner, shape=entry.shape)
            tensor_io.raw_bytes(entry, torch.uint8 if entry.role == "change" else box.dtype)
            tensor_io.require_bytes(entry, form.bytes_before(box, box.size))
            self.boxes.setdefault(box.name, {}).setdefault(box, entry.start)
        for name, boxes in self.boxes.items():
            if sum(box.size for box in boxes) > form.tensors[name].size:
                raise Damaged(f"it is too large: it holds {name} more than once")

    @classmethod
    def of_part(cls, form: RoundFormat, tables: Tables, part: Contribution) -> Layout:
        """Read a part's tables, and make sure that they hold all of the round's tensors."""
        key = tuple((stream.table, stream.size) for stream in part.streams)
        if key not in form.layouts:
            layout = cls(form, _in_a_row(part.streams, map(tables.read, part.streams)))
            for name, whole in form.tensors.items():
                if sum(box.size for box in layout.boxes.get(name, ())) < whole.size:
                    raise Damaged(f"some or all of {name} is missing")
            if len(form.layouts) >= _MOST_LAYOUTS:
                form.layouts.clear()
            form.layouts[key] = layout
            return layout
        known: Any = form.layouts[key]
        return known


class Source:
    """One part, or a mean, whose bytes are those of these ``streams`` in a row."""

    def __init__(
        self, form: RoundFormat, fetcher: Fetcher, streams: Sequence[Stream], layout: Layout
    ) -> None:
        self._form, self._fetcher, self.streams, self._layout = form, fetcher, streams, layout
        self._starts = [0, *itertools.accumulate(stream.size for stream in streams)]
        self._assembled: tuple[ShardBox, Tensor] | None = None

    @classmethod
    def of_part(
        cls, form: RoundFormat, fetcher: Fetcher, tables: Tables, part: Contribution
    ) -> Source:
        """Open a site's part. None of its values are fetched yet. Raises ``Damaged``."""
        return cls(form, fetcher, part.streams, Layout.of_part(form, tables, part))

    @classmethod
    def of_files(
        cls, form: RoundFormat, fetcher: Fetcher, files: Sequence[File], boxes: Sequence[ShardBox]
    ) -> Source:
        """Fetch what reaches into these boxes from files that list their own entries."""
        by_name = {box.name: box for box in boxes}

        def size_of(entry: Entry) -> int | None:
            box = by_name.get(entry.tensor)
            if box is None or not (entry.role == form.role(box) or is_sample(entry)):
                return None
            if box.overlap(entry) is None:
                return None
            if is_sample(entry):
                return tensor_io.raw_bytes(entry, box.dtype)
            return form.bytes_before(box, math.prod(entry.shape))

        key, entries, size = files[0].key if files else "data/none/none", list[Entry](), 0
        most = tensor_io.most_bytes(boxes)
        for entry, data in tensor_io.download(fetcher.store, files, size_of, most):
            fetcher.hold(key, size, data)
            entries.append(
                msgspec.structs.replace(entry, start=size, stop=(size := size + len(data)))
            )
        stream = local_stream(key, size, [entry for entry in entries if is_sample(entry)])
        return cls(form, fetcher, [stream], Layout(form, entries))

    def wanted(self, stretches: Iterable[Stretch]) -> list[Wanted]:
        """Say which bytes ``values`` needs for these stretches."""
        spans: dict[int, list[Span]] = {}
        for stretch in stretches:
            for needed in (
                [stretch] if self._place(stretch.box) is not None else self._around(stretch)
            ):
                for at, span in self._in_streams(self._span(needed)):
                    spans.setdefault(at, []).append(span)
        return [(self.streams[at], own) for at, own in sorted(spans.items())]

    def values(self, stretch: Stretch, device: torch.device = CPU) -> Tensor:
        """Decode a stretch whose bytes have been fetched, as a flat tensor."""
        box = stretch.box
        if self._place(box) is not None:
            pieces = [
                self._fetcher.read(self.streams[at].key, *span)
                for at, span in self._in_streams(self._span(stretch))
            ]
            data = pieces[0] if len(pieces) == 1 else bytearray().join(pieces)
            return self._form.decoded(box, data, stretch.size, device)
        if self._assembled is None or self._assembled[0] != box:
            theirs = [(_entry_of(each.box), self.values(each)) for each in self._around(stretch)]
            self._assembled = box, box.assembled(theirs).view(-1)
        return self._assembled[1][stretch.part].to(device)

    def verify(self, stretches: Iterable[Stretch], device: torch.device = CPU) -> None:
        """Raise ``Damaged`` unless these stretches can be decoded, and are finite."""
        for stretch in stretches:
            values = self.values(stretch, device)
            must_be_finite = self._form.rules.get(stretch.box.name, "mean") == "mean"
            if must_be_finite and not tensor_io.is_finite(values):
                raise Damaged(f"{stretch.box.name} is not finite")

    def _place(self, box: ShardBox) -> int | None:
        return self._layout.boxes.get(box.name, {}).get(box._replace(sends=True))

    def _around(self, stretch: Stretch) -> list[Stretch]:
        """List the sender's boxes that reach into one which it has cut otherwise."""
        theirs = self._layout.boxes.get(stretch.box.name, ())
        return [Stretch(e, 0, e.size) for e in theirs if stretch.box.overlap(_entry_of(e))]

    def _span(self, stretch: Stretch) -> Span:
        first = self._place(stretch.box) or 0
        start, stop = (self._form.bytes_before(stretch.box, each) for each in stretch[1:])
        return first + start, first + stop

    def _in_streams(self, span: Span) -> Iterator[tuple[int, Span]]:
        for at in range(bisect.bisect(self._starts, span[0]) - 1, len(self.streams)):
            if (first := self._starts[at]) >= span[1]:
                return
            yield at, (max(span[0] - first, 0), min(span[1], self._starts[at + 1]) - first)


def all_stretches(boxes: Iterable[ShardBox]) -> Iterator[Stretch]:
    """Cut each of these boxes into stretches."""
    return (stretch for box in boxes for stretch in stretches_of(box))


def local_stream(key: str, size: int, sample: list[Entry]) -> Stream:
    """Describe bytes that only this process holds."""
    return Stream(key, size, frames.frame_for(0), frames.MOST_FILE_BYTES, sample=sample)


def is_sample(entry: Entry) -> bool:
    """Whether it is a stretch of its sender's anchor or outer state."""
    return entry.role == "anchor" or entry.role.startswith("outer/")


def _entry_of(box: ShardBox) -> Entry:
    return Entry("", box.name, box.corner, box.shape, "", 0, 0, 0)


def _in_a_row(streams: Sequence[Stream], tables: Iterable[Sequence[Entry]]) -> Iterator[Entry]:
    first = 0
    for stream, table in zip(streams, tables, strict=True):
        for entry in table:
            if not entry.start <= entry.stop <= stream.size:
                raise Damaged(f"{entry.tensor} lies outside its stream")
            yield msgspec.structs.replace(entry, start=first + entry.start, stop=first + entry.stop)
        first += stream.size
