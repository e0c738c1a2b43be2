"""One round's tensors on one rank: its own part, the others' that it needs, and their mean."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from hsgd.comm.store import frames
from hsgd.comm.store.bucket import Damaged
from hsgd.comm.store.documents import Contribution, Entry, Record, Stream
from hsgd.comm.store.fetcher import Fetcher, Missing, Wanted
from hsgd.comm.store.tables import Tables
from hsgd.sites import tensor_io, uncoded
from hsgd.sites.format import RoundFormat, Stretch, Weighing
from hsgd.sites.slices import Slices, giver_among
from hsgd.sites.source import Layout, Source, all_stretches, is_sample
from hsgd.sites.tensor_io import Item, ShardBox

_DRAFTS_AT_ONCE = 3


class RankPayload:
    """Fetches what this rank needs of a round, checks it, and gives the result a stretch at a time.

    Nothing is decoded for longer than that takes, so its memory does not grow with the model or
    with the number of sites.

    Args:
        form: the round's.
        fetcher: holds the bytes, and ``tables`` their layouts.
        boxes: those of the parameters that this rank holds, of the buffers, and of any gradients.
        device: where the parameters' changes are decoded and summed.
        anchors: by name, those of the parameters, for an aggregate of whole models.

    Attributes:
        slices: once the record is known, those of its mean, if it has any.
        edits: from then on, the mean of each of this rank's boxes that a site has edited.
    """

    def __init__(
        self,
        form: RoundFormat,
        fetcher: Fetcher,
        tables: Tables,
        boxes: Sequence[ShardBox],
        device: torch.device,
        anchors: Mapping[str, Tensor],
    ) -> None:
        self.form, self.fetcher, self.tables, self.boxes = form, fetcher, tables, boxes
        self.device, self._anchors = device, anchors
        self.slices: Slices | None = None
        self.edits: dict[ShardBox, Tensor] = {}
        # By token, the parts that have been fetched and checked.
        self._parts: dict[str, Source] = {}
        self._sources: Sequence[Source] = ()
        self._weighing: Weighing | None = None
        self._sampled: Sequence[Stream] = ()
        self._absent: list[Wanted] = []
        self._is_drafted = False

    @property
    def is_flat(self) -> bool:
        """Whether the slices' holders have flattened the mean's spectrum."""
        return self.slices is not None and self.slices.is_flat

    def hold(self, token: str, source: Source) -> None:
        """Note this site's own part, which need not be fetched."""
        self._parts[token] = source

    def check(self, parts: Sequence[Contribution], fetches: bool) -> list[str | None]:
        """Say what is wrong with each part: with its tables, and if it ``fetches``, its values."""

        def fault(job: Callable[[], object]) -> str | None:
            try:
                job()
            except Damaged as error:
                return str(error)
            return None

        def fetch(part: Contribution) -> None:
            Layout.of_part(self.form, self.tables, part)
            if fetches and part.token not in self._parts:
                sources[part.token] = self._fetched(part)

        def verify(part: Contribution) -> None:
            if source := sources.get(part.token) or self._parts.get(part.token):
                self._parts[part.token] = self._verified(source)

        sources: dict[str, Source] = {}
        jobs = [functools.partial(fault, functools.partial(fetch, part)) for part in parts]
        found = zip(parts, self.fetcher.store.clock.together(jobs), strict=True)
        return [own or fault(functools.partial(verify, part)) for part, own in found]

    def open(self, record: Record) -> None:
        """Fetch what the record needs, but for its slices. Raises ``Damaged``."""
        self._is_drafted = record.is_drafted
        parameters = (box for box in self.boxes if box.name not in self.form.rules)
        self.edits = uncoded.edits_in(self.fetcher.store, record.parts, parameters)
        if not record.is_drafted:
            self.fetcher.stop_expecting()
        if record.mean is not None:
            source = Source.of_files(self.form, self.fetcher, record.mean, self.boxes)
            self._sources, self._weighing = [self._verified(source)], None
        elif record.slices:
            self.slices = slices = Slices(self.form, self.tables, record)
            streams = [file.stream for file in slices.files]
            source = Source(self.form.of_mean, self.fetcher, streams, slices.layout)
            self._sources, self._weighing = [source], None
            self._absent = source.wanted(all_stretches(self.boxes))
        else:
            self.take_parts(record.parts)
        with_samples = (e.streams for e in record.parts if any(own.sample for own in e.streams))
        self._sampled = next(with_samples, self._sources[0].streams)
        if not record.slices:
            self._fetch_sample()

    def take_parts(self, parts: Sequence[Contribution]) -> None:
        """Fetch these parts, so that ``mean`` combines them. Raises ``Damaged``."""
        self._weighing = self.form.weigh(parts)
        new = [part for part in self._weighing.parts if part.token not in self._parts]
        jobs = [functools.partial(self._fetched, part) for part in new]
        for part, source in zip(new, self.fetcher.store.clock.together(jobs), strict=True):
            self._parts[part.token] = self._verified(source)
        self._sources = [self._parts[part.token] for part in self._weighing.parts]

    def holders(self) -> dict[int, str]:
        """Name the holder of each of the slices' files."""
        return {at: file.holder for at, file in enumerate(self.slices.files if self.slices else ())}

    def missing(self) -> list[int]:
        """Fetch the slices' files that have come, and number those that this rank still lacks."""

        def has_come(wanted: Wanted) -> bool:
            try:
                self.fetcher.fetch([wanted])
            except Missing:
                return False
            return True

        # Slices come at about the same time, so it asks for one until that is there.
        if self.slices is not None and (not self._absent or has_come(self._absent[0])):
            lacking: list[Wanted] = []
            step = _DRAFTS_AT_ONCE if self._is_drafted else self._files_at_once()
            for at in range(1, len(self._absent), step):
                asked = self._absent[at : at + step]
                if lacking and self._is_drafted:  # A draft's files come one after another.
                    lacking += asked
                    continue
                jobs = [functools.partial(has_come, wanted) for wanted in asked]
                found = self.fetcher.store.clock.together(
                    [*jobs, *[self._fetch_sample] * (at == 1)]
                )
                lacking += [wanted for wanted, came in zip(asked, found, strict=False) if not came]
            self._absent = lacking
        return [int(stream.key.rpartition(".")[2]) for stream, _ in self._absent]

    def close_slices(self) -> None:
        """Check the mean, once no slice is missing. Raises ``Damaged``."""
        self._fetch_sample()
        self._verified(self._sources[0])

    def make_slice(self, number: int, publishes: bool) -> None:
        """Make a file that its holder has left. A reader of the store ``publishes`` nothing."""
        assert self.slices is not None
        stream = self.slices.files[number].stream
        data = self.slices.make(number, self.fetcher, self.device, feedback=None)
        # If another was quicker, its file counts, and is fetched like any other.
        if not publishes or self.fetcher.store.create(frames.file_key(stream, 0), data):
            self.fetcher.hold_file(stream, data)

    def mean(self, stretch: Stretch) -> Tensor:
        """Give a stretch of the round's combined change, model or buffer, as a flat tensor."""
        box, sources = stretch.box, self._sources
        device = self._device_of(box)
        if self._weighing is None:
            return sources[0].values(stretch, device)
        if self.form.is_copied(box):
            return sources[giver_among(self.form, sources, self._weighing, self.boxes)].values(
                stretch
            )
        anchor = self._anchors.get(box.name)
        anchor = None if anchor is None else anchor.view(1, -1)[:, stretch.part].to(device)
        values = (source.values(stretch, device) for source in sources)
        return self.form.combined(stretch, values, self._weighing, anchor)

    def whole_means(self) -> Iterator[Item]:
        """Yield the result in each of this rank's boxes, one at a time."""
        for box in (box for box in self.boxes if box.size and box.sends):
            values = torch.cat([self.mean(stretch).cpu() for stretch in all_stretches([box])])
            yield Item(self.form.role(box), box, values.view(box.shape))

    def samples(self) -> Iterator[tuple[Entry, Tensor]]:
        """Yield the stretches of its anchor and outer state that one contributor has sent."""
        for stream, entry, box in self._sample_entries():
            data = self.fetcher.read(stream.key, entry.start, entry.stop)
            yield entry, torch.frombuffer(data, dtype=torch.uint8).view(box.dtype).view(entry.shape)

    def _sample_entries(self) -> Iterator[tuple[Stream, Entry, ShardBox]]:
        boxes = {box.name: box for box in self.boxes}
        for stream in self._sampled:
            for entry in filter(is_sample, stream.sample):
                if (box := boxes.get(entry.tensor)) and box.overlap(entry):
                    tensor_io.require_bytes(entry, tensor_io.raw_bytes(entry, box.dtype))
                    yield stream, entry, box

    def _fetch_sample(self) -> bool:
        """A sample only evens out rounding, so the round does without one that is damaged."""
        spans: dict[str, list[frames.Span]] = {stream.key: [] for stream in self._sampled}
        for stream, entry, _ in self._sample_entries():
            spans[stream.key].append((entry.start, entry.stop))
        try:
            self.fetcher.fetch((stream, spans[stream.key]) for stream in self._sampled)
            if not all(tensor_io.is_finite(values) for _, values in self.samples()):
                raise Damaged("it is not finite")
        except Damaged:
            self._sampled = ()
        return True

    def _fetched(self, part: Contribution) -> Source:
        if not part.streams:
            return Source.of_files(self.form, self.fetcher, part.files, self.boxes)
        source = Source.of_part(self.form, self.fetcher, self.tables, part)
        samples = {stream.key: [(stream.size, stream.total)] for stream in part.streams}
        wanted = source.wanted(all_stretches(self.boxes))
        self.fetcher.fetch((stream, [*spans, *samples[stream.key]]) for stream, spans in wanted)
        return source

    def _verified(self, source: Source) -> Source:
        for box in self.boxes:
            source.verify(all_stretches([box]), self._device_of(box))
        return source

    def _device_of(self, box: ShardBox) -> torch.device:
        return torch.device("cpu") if box.name in self.form.rules else self.device

    def _files_at_once(self) -> int:
        largest = max((stream.size for stream, _ in self._absent), default=1)
        return min(4 * frames.MOST_FILE_BYTES // largest + 1, 64)
