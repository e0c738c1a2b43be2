"""A round's mean in slices: which values each file holds, and making one from the parts."""

from __future__ import annotations

import bisect
import functools
import itertools
import logging
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hsgd.comm.store import drafts, drift, frames, naming
from hsgd.comm.store.bucket import Damaged
from hsgd.comm.store.documents import Contribution, Entry, Record, Stream
from hsgd.comm.store.fetcher import Fetcher
from hsgd.comm.store.tables import Tables
from hsgd.rules.aggregate import MAJORITY_FROM, first_in_line, magnitudes
from hsgd.rules.feedback import ErrorFeedback
from hsgd.rules.spectrum import flatten_
from hsgd.schedule.numbers import BLOCK
from hsgd.sites.format import (
    CPU,
    RoundFormat,
    Stretch,
    Weighing,
    bytes_of,
    edited_in,
    frozen_in,
    has_zeros_in,
    padded,
    stretches_of,
)
from hsgd.sites.source import Layout, Source, all_stretches
from hsgd.sites.tensor_io import ShardBox, name_of

_log = logging.getLogger("hsgd")
#: Holders flatten whole matrices only if that leaves none of them over so many times its share.
_MOST_OF_A_SHARE = 1.2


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
        is_flat: whether the holders flatten the spectrum, and so spare all sites that work.
        is_drafted: as in the record.
    """

    def __init__(self, form: RoundFormat, tables: Tables, record: Record) -> None:
        self._form, self._tables, self._record = form, tables, record
        self.is_drafted, self._has_zeros = record.is_drafted, has_zeros_in(record.parts)
        self._tensors = _in_order(Layout.of_part(form, tables, record.parts[0]), record, form)
        self._boxes = [box for boxes in self._tensors.values() for box in boxes]
        self._mean = mean = form.of_mean
        self._starts = [0, *itertools.accumulate(mean.bytes_before(e, e.size) for e in self._boxes)]
        self.layout = Layout(mean, map(self._entry, range(len(self._boxes))))
        self.files: list[SliceFile] = []
        # The last matrix that was flattened, since it may reach into the next file.
        self._flattened: dict[ShardBox, Tensor] = {}
        total, most = self._starts[-1], frames.MOST_FILE_BYTES
        if record.is_drafted:
            most = min(total // max(drafts.files_in(record.parts[0]), 1) + 1, most)
        weights = [0, *itertools.accumulate(each.weight for each in record.slices)]
        even = [total * weight // weights[-1] for weight in weights]
        whole = [*map(self._between_matrices, even)]
        sizes = zip(itertools.pairwise(whole), itertools.pairwise(even), strict=True)
        is_fair = all(b - a <= _MOST_OF_A_SHARE * (d - c) for (a, b), (c, d) in sizes)
        self.is_flat = bool(form.matrices) and is_fair and all(e.flattens for e in record.slices)
        bounds, begin = itertools.pairwise(whole if self.is_flat else even), (0, 0)
        gradients_at = sum(box.name not in form.gradients for box in self._boxes), 0
        for own, (low, high) in zip(record.slices, bounds, strict=True):
            count = -((low - high) // most)
            for number in range(1, count + 1):
                end = self._cut_near(low + (high - low) * number // count)
                if begin < gradients_at < end:  # Readers of the model then need none of those.
                    self._add_file(own.holder, begin, gradients_at)
                    begin = gradients_at
                self._add_file(own.holder, begin, end)
                begin = end

    def needed(self, number: int) -> list[Stretch]:
        """List the stretches of each part that it takes to make this file."""
        form, stretches = self._form, self.files[number].stretches
        whole = [box for name in self._to_flatten(stretches) for box in self._tensors[name]]
        rest = [stretch for stretch in stretches if stretch.box not in whole]
        if stretches[0].box in self._flattened:
            whole = [box for box in whole if box not in self._flattened]
        if any(form.is_copied(stretch.box) for stretch in stretches):
            whole += filter(form.is_copied, self._boxes)
        return [*rest, *all_stretches(whole)]

    def make(
        self, number: int, fetcher: Fetcher, device: torch.device, feedback: ErrorFeedback | None
    ) -> bytes:
        """Fetch the parts' stretches for one file, combine them, and return the file.

        ``feedback`` is the holder's, of ``feedback_size`` values. Whoever takes over has none.
        """
        form, file = self._form, self.files[number]
        frozen = frozen_in(self._record.parts) | edited_in(self._record.parts)
        weighing, sources = self._sound_parts(self.needed(number), fetcher, device)
        earlier = (own for own in self.files[:number] if own.holder == file.holder)
        data, place, matrices = bytearray(), _padded_size(earlier), self._to_flatten(file.stretches)
        giver = functools.cache(lambda: giver_among(form, sources, weighing, self._boxes))

        def combined(stretch: Stretch) -> Tensor:
            return form.combined(stretch, (e.values(stretch, device) for e in sources), weighing)

        if file.stretches[0].box.name in form.gradients:
            return self._make_gradients(file, combined, len(weighing.parts), feedback, place)
        for stretch in file.stretches:
            if form.is_copied(box := stretch.box):
                values = sources[giver()].values(stretch)
            elif box.name in matrices:
                if box not in self._flattened:
                    self._flattened = _flattened(
                        self._tensors[box.name], combined, device, self._flatten_
                    )
                values = self._flattened[box][stretch.part]
            else:
                values = combined(stretch).cpu()
            size = frames.rounded_up(stretch.size, BLOCK)
            if form.role(box) == "change":
                coder = feedback if feedback and form.level.has_mean_residual else ErrorFeedback()
                values, _ = coder.update(
                    form.coding(stretch.size, box.dtype, CPU).drawn(
                        (self._record.round, "change"), has_zeros=self._has_zeros
                    ),
                    padded(values, size),
                    slice(place, place + size),
                    frozen=[slice(None)] * (box.name in frozen),
                    keeps_zeros=form.level.mean_residual,
                )
            data += bytes_of(values)
            place += size
        return frames.packed(file.stream, 0, memoryview(data))

    def note_lost_feedback(self) -> None:
        """Note that a holder has dropped its error feedback, which the drift terms may lack."""
        if self._form.recodes_gradients and not drift.all_renew(self._record.parts):
            self._form.inexact_at = self._record.round

    def files_of(self, holder: str) -> list[int]:
        """Number a holder's files."""
        return [number for number, file in enumerate(self.files) if file.holder == holder]

    def as_made(self) -> list[SliceFile]:
        """List the files as holders that work side by side finish them."""
        slices = [self.files_of(each.holder) for each in self._record.slices]
        due = {number: (at + 1) / len(own) for own in slices for at, number in enumerate(own)}
        return [self.files[number] for number in sorted(due, key=due.__getitem__)]

    def feedback_size(self, holder: str) -> int:
        """Count the values of a holder's error feedback."""
        return _padded_size(file for file in self.files if file.holder == holder)

    def _make_gradients(
        self,
        file: SliceFile,
        combined: Callable[[Stretch], Tensor],
        sound_parts: int,
        feedback: ErrorFeedback | None,
        place: int,
    ) -> bytes:
        """Make a file of the mean gradient, whose error feedback begins at ``place``."""
        form, parts, data = self._form, self._record.parts, bytearray()
        is_taken_over = form.recodes_gradients and feedback is None
        if is_taken_over or sound_parts < len(form.weigh(parts).parts):
            form.inexact_at = self._record.round
        scale, has_gains = drift.weight_of_senders(parts), len(drift.senders(parts)) > 1
        residual = feedback.residual if feedback else None
        starts_afresh = bool(scale) and drift.all_renew(parts)
        for stretch in file.stretches:
            values, size = combined(stretch).cpu(), frames.rounded_up(stretch.size, BLOCK)
            own, place = slice(place, place + size), place + size
            if form.recodes_gradients:
                if residual is not None and starts_afresh:
                    residual.write(own, residual.read(own).zero_())
                coder = feedback if feedback and has_gains else ErrorFeedback()
                coding = form.coding(stretch.size, stretch.box.dtype, CPU)
                coding = coding.drawn((self._record.round, "gradient"), has_zeros=self._has_zeros)
                values, _ = coder.update(coding, padded(values * scale, size), own)
            data += bytes_of(values)
        return frames.packed(file.stream, 0, memoryview(data))

    def _sound_parts(
        self, stretches: list[Stretch], fetcher: Fetcher, device: torch.device
    ) -> tuple[Weighing, list[Source]]:
        """The record is written, so a part that is damaged here is left out of this file alone."""
        form, parts = self._form, self._form.weigh(self._record.parts).parts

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

    def _flatten_(self, matrix: Tensor) -> None:
        still = (matrix == 0) & self._has_zeros
        flatten_(matrix, self._form.keeps_norm)
        matrix.masked_fill_(still, 0)

    def _to_flatten(self, stretches: Sequence[Stretch]) -> list[str]:
        """A frozen matrix takes the plain mean."""
        names = dict.fromkeys(stretch.box.name for stretch in stretches if self.is_flat)
        moving = self._form.matrices - frozen_in(self._record.parts)
        return [name for name in names if name in moving]

    def _between_matrices(self, position: int) -> int:
        """Move a cut that would divide a hidden matrix to the nearer of that one's ends."""
        at = bisect.bisect(self._starts, position) - 1
        if at == len(self._boxes) or self._boxes[at].name not in self._form.matrices:
            return position
        boxes = self._tensors[self._boxes[at].name]
        first = at - boxes.index(self._boxes[at])
        ends = self._starts[first], self._starts[first + len(boxes)]
        return min(ends, key=lambda end: abs(end - position))

    def _entry(self, at: int) -> Entry:
        box, role = self._boxes[at], self._mean.role(self._boxes[at])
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
            size += self._mean.bytes_before(box, stop) - self._mean.bytes_before(box, start)
        if stretches:
            name = "draft" if self.is_drafted else "mean"
            key = f"{naming.folder('data', self._record.round)}/{name}.{len(self.files)}"
            frame = frames.frame_for(16 * size)
            stream = Stream(key, size, frame, frames.rounded_up(size, frame))
            self.files.append(SliceFile(holder, stream, stretches))


def giver_among(
    form: RoundFormat, sources: Sequence[Source], weighing: Weighing, boxes: Sequence[ShardBox]
) -> int:
    """Choose the part that gives the buffers which have no mean."""
    copied = [Stretch(box, 0, box.size) for box in boxes if form.is_copied(box) and box.size]
    if not (weighing.aggregates and copied) or len(sources) < MAJORITY_FROM:
        return 0
    return first_in_line([magnitudes([e.values(each) for each in copied]) for e in sources])


def _in_order(first: Layout, record: Record, form: RoundFormat) -> dict[str, list[ShardBox]]:
    """List each tensor's boxes, gradients last. A draft takes them in the order of arrival."""
    streams = [0, *itertools.accumulate(stream.size for stream in record.parts[0].streams)]

    def arrival(name: str) -> float:
        """A site's ranks upload their streams side by side."""
        at = bisect.bisect(streams, position := min(first.boxes[name].values())) - 1
        return (position - streams[at]) / (streams[at + 1] - streams[at])

    names = sorted(first.boxes, key=arrival) if record.is_drafted else first.boxes
    return {name: [*first.boxes[name]] for name in sorted(names, key=form.gradients.__contains__)}


def _flattened(
    boxes: Sequence[ShardBox],
    combined: Callable[[Stretch], Tensor],
    device: torch.device,
    flatten: Callable[[Tensor], None],
) -> dict[ShardBox, Tensor]:
    """Flatten the spectrum of one matrix's mean, and return each of its boxes as a flat tensor."""
    matrix = torch.empty(boxes[0].whole, dtype=boxes[0].dtype, device=device)
    views = {
        box: matrix[tuple(slice(at, at + n) for at, n in zip(box.corner, box.shape, strict=True))]
        for box in boxes
    }
    for box, view in views.items():
        view.copy_(torch.cat([*map(combined, stretches_of(box))]).view(box.shape))
    flatten(matrix)
    return {box: view.reshape(-1).cpu() for box, view in views.items()}


def _padded_size(files: Iterable[SliceFile]) -> int:
    return sum(frames.rounded_up(each.size, BLOCK) for file in files for each in file.stretches)
