"""A round's mean in slices: which values each file holds, and making one from the parts."""

from __future__ import annotations

import bisect
import functools
import itertools
import logging
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch

from hsgd.comm.store import documents, frames
from hsgd.comm.store.bucket import Damaged
from hsgd.comm.store.documents import Contribution, Entry, Record, Stream
from hsgd.comm.store.fetcher import Fetcher
from hsgd.comm.store.tables import Tables
from hsgd.rules.aggregate import MAJORITY_FROM, first_in_line, magnitudes
from hsgd.rules.feedback import ErrorFeedback
from hsgd.rules.storage import HOST
from hsgd.schedule.numbers import BLOCK
from hsgd.sites.format import (
    CPU,
    RoundFormat,
    Stretch,
    Weighing,
    bytes_of,
    frozen_in,
    padded,
    stretches_of,
)
from hsgd.sites.source import Layout, Source, all_stretches
from hsgd.sites.tensor_io import ShardBox, name_of

_log = logging.getLogger("hsgd")


class SliceFile(NamedTuple):
    """One file of a slice: who makes it, and the stretches whose bytes it holds in a row."""

    holder: str
    stream: Stream
    stretches: list[Stretch]


class Slices:
    """Cuts the mean as the round's first part is laid out. All who read a record cut alike.

    Attributes:
        files: those of all slices, in order.
        layout: that of their bytes in a row.
    """

    def __init__(self, form: RoundFormat, tables: Tables, record: Record) -> None:
        self._form, self._tables, self._record = form, tables, record
        first = Layout.of_part(form, tables, record.parts[0])
        self._boxes = [box for boxes in first.boxes.values() for box in boxes]
        self._starts = [0, *itertools.accumulate(form.bytes_before(e, e.size) for e in self._boxes)]
        self.layout = Layout(form, map(self._entry, range(len(self._boxes))))
        self.files: list[SliceFile] = []
        total, weights = self._starts[-1], sum(each.weight for each in record.slices)
        begin, low, taken = (0, 0), 0, 0
        for holder, weight in ((each.holder, each.weight) for each in record.slices):
            high = total * (taken := taken + weight) // weights
            count = -((low - high) // frames.MOST_FILE_BYTES)
            for number in range(1, count + 1):
                end = self._cut_near(low + (high - low) * number // count)
                self._add_file(holder, begin, end)
                begin = end
            low = high

    def make(
        self, number: int, fetcher: Fetcher, device: torch.device, feedback: ErrorFeedback | None
    ) -> bytes:
        """Fetch the parts' stretches for one file, combine them, and return the file.

        ``feedback`` is the holder's, from ``feedback_size``. Whoever takes over has none.
        """
        form, file, frozen = self._form, self.files[number], frozen_in(self._record.parts)
        weighing, sources = self._sound_parts(file.stretches, fetcher, device)
        earlier = (own for own in self.files[:number] if own.holder == file.holder)
        data, place = bytearray(), _padded_size(earlier)
        giver = functools.cache(lambda: giver_among(form, sources, weighing, self._boxes))
        for stretch in file.stretches:
            if form.is_copied(stretch.box):
                values = sources[giver()].values(stretch)
            else:
                own = (source.values(stretch, device) for source in sources)
                values = form.combined(stretch, own, weighing).cpu()
            size = frames.rounded_up(stretch.size, BLOCK)
            if form.role(stretch.box) == "change":
                values, _ = (feedback or ErrorFeedback()).update(
                    form.coding(stretch.size, stretch.box.dtype, CPU),
                    padded(values, size),
                    slice(place, place + size),
                    frozen=[slice(None)] * (stretch.box.name in frozen),
                )
            data += bytes_of(values)
            place += size
        return frames.packed(file.stream, 0, memoryview(data))

    def feedback_size(self, holder: str) -> int:
        """Count the values of a holder's error feedback."""
        return _padded_size(file for file in self.files if file.holder == holder)

    def _sound_parts(
        self, stretches: list[Stretch], fetcher: Fetcher, device: torch.device
    ) -> tuple[Weighing, list[Source]]:
        """The record is written, so a part that is damaged here is left out of this file alone."""
        form, parts = self._form, self._form.weigh(self._record.parts).parts
        if any(form.is_copied(stretch.box) for stretch in stretches):
            stretches = [*stretches, *all_stretches(filter(form.is_copied, self._boxes))]

        def opened(part: Contribution) -> Source:
            source = Source.of_part(form, fetcher, self._tables, part)
            fetcher.fetch(source.wanted(stretches))
            return source

        def sound(part: Contribution, get: Callable[[], Source | None]) -> Source | None:
            try:
                return get()
            except Damaged as error:
                where = f"a slice of round {self._record.round}"
                _log.warning("%s left out site %s: %s", where, part.site, error)
                return None

        def verified(source: Source | None) -> Source | None:
            if source is not None:
                source.verify(stretches, device)
            return source

        jobs = [functools.partial(sound, part, functools.partial(opened, part)) for part in parts]
        fetched = zip(parts, fetcher.store.clock.together(jobs), strict=True)
        sources = {p.token: sound(p, functools.partial(verified, each)) for p, each in fetched}
        if not (parts := [part for part in parts if sources[part.token]]):
            raise Damaged(f"no part of round {self._record.round} can be read")
        weighing = form.weigh(parts)
        return weighing, [source for part in weighing.parts if (source := sources[part.token])]

    def _entry(self, at: int) -> Entry:
        box, role = self._boxes[at], self._form.role(self._boxes[at])
        dtype = name_of(torch.uint8 if role == "change" else box.dtype)
        start, stop = self._starts[at : at + 2]
        return Entry(role, box.name, box.corner, box.shape, dtype, start, stop, 0)

    def _cut_near(self, position: int) -> tuple[int, int]:
        """Find the box, and the value in it, at which to cut near this byte."""
        if (at := bisect.bisect(self._starts, position) - 1) == len(self._boxes):
            return at, 0
        box, unit = self._boxes[at], self._form.unit()
        share = (position - self._starts[at]) / (self._starts[at + 1] - self._starts[at])
        if box.size <= unit or (value := round(share * box.size / unit) * unit) >= box.size:
            return at + (share >= 0.5), 0
        return at, value

    def _add_file(self, holder: str, begin: tuple[int, int], end: tuple[int, int]) -> None:
        stretches, size = list[Stretch](), 0
        for at in range(begin[0], end[0] + bool(end[1])):
            box = self._boxes[at]
            start, stop = begin[1] if at == begin[0] else 0, end[1] if at == end[0] else box.size
            stretches += stretches_of(box, start, stop)
            size += self._form.bytes_before(box, stop) - self._form.bytes_before(box, start)
        if stretches:
            key = f"{documents.folder('data', self._record.round)}/mean.{len(self.files)}"
            frame = frames.frame_for(16 * size)
            stream = Stream(key, size, frame, frames.rounded_up(size, frame))
            self.files.append(SliceFile(holder, stream, stretches))


class SliceFeedback:
    """A holder's error feedback for one fragment, which it starts afresh when its slice moves."""

    def __init__(self) -> None:
        self._stretches: list[list[Stretch]] | None = None

    def fit(self, feedback: ErrorFeedback, slices: Slices, holder: str, dtype: torch.dtype) -> None:
        """Keep ``feedback`` as it is if it is of these stretches, and otherwise empty it.

        One from a checkpoint is taken to be of them if it has their size.
        """
        own, size = (
            [e.stretches for e in slices.files if e.holder == holder],
            slices.feedback_size(holder),
        )
        has_room = feedback.residual is not None and feedback.residual.stored.numel() == size
        if not has_room or self._stretches not in (None, own):
            feedback.init(size, dtype, HOST)
        self._stretches = own


def giver_among(
    form: RoundFormat, sources: Sequence[Source], weighing: Weighing, boxes: Sequence[ShardBox]
) -> int:
    """Choose the part that gives the buffers which have no mean."""
    copied = [Stretch(box, 0, box.size) for box in boxes if form.is_copied(box) and box.size]
    if not (weighing.aggregates and copied) or len(sources) < MAJORITY_FROM:
        return 0
    return first_in_line([magnitudes([e.values(each) for each in copied]) for e in sources])


def _padded_size(files: Iterable[SliceFile]) -> int:
    return sum(frames.rounded_up(each.size, BLOCK) for file in files for each in file.stretches)
