"""One round's way through the store: this site's part goes up, and the result comes down."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

import msgspec

from hsgd.comm.background import started
from hsgd.comm.store import documents, drafts, frames, naming
from hsgd.comm.store.bucket import Damaged
from hsgd.comm.store.documents import Contribution, File, Record, Stream
from hsgd.comm.store.fetcher import Fetcher, Wanted
from hsgd.sites.holder import Holder, SliceFeedback
from hsgd.sites.own_part import OwnPart
from hsgd.sites.payload import RankPayload
from hsgd.sites.site import Site, all_files
from hsgd.sites.state import SharedState
from hsgd.sites.tensor_io import Item

#: However many sites there are, the leader fetches and checks parts that add up to no more.
_CHEAP_BYTES = 2**15
#: If a rank takes longer than this to code its share of a part, that is announced only in its turn.
_SECONDS_FOR_RANKS = 2.0


class Precedent:
    """What one fragment's next round can use of its last.

    Attributes:
        fetched: the bytes of other sites' parts that this rank has needed.
        slice: says which values this site's error feedback for the mean is of.
    """

    def __init__(self) -> None:
        self.fetched: list[Wanted] = []
        self.slice: object = None


class SlicesOnRanks:
    """The protocol's ``SlicedMean``. The first rank makes slices, and all fetch what they hold.

    Args:
        missing: asks all ranks, as ``RankPayload.missing`` does one.
    """

    def __init__(
        self, site: Site, payload: RankPayload, missing: Callable[[], Sequence[list[int]]]
    ) -> None:
        self._site, self._payload, self._missing = site, payload, missing

    def holders(self) -> Mapping[int, str]:
        return self._payload.holders()

    def make(self, number: int) -> None:
        with self._site.uplink.busy():
            self._payload.make_slice(number, publishes=True)
        self._site.dispatch.keep_awake()

    def missing(self) -> list[int]:
        return sorted({number for own in self._missing() for number in own})


class Transfer:
    """The protocol's ``RoundPayload``. Each call on the first rank has all ranks do their part.

    Args:
        site: this one.
        shared: this rank's state.
        round_: its number.
        name: goes into the part's keys.
        fragment: the round's, or ``None`` at the end.
        precedent: what the last round of that kind has left.
        sample: a stretch of this rank's shared state, which goes along with its part.
        with_gradients: whether the part has the site's mean gradient too.

    Attributes:
        part: this rank's share of the site's part, to be written before ``run``.
        payload: gives the result afterwards.
    """

    def __init__(
        self,
        site: Site,
        shared: SharedState,
        round_: int,
        name: str,
        fragment: int | None,
        precedent: Precedent,
        sample: Sequence[Item] = (),
        with_gradients: bool = False,
    ) -> None:
        self._site, self._precedent = site, precedent
        self._last: Record | None = None
        self._abstains = self._is_uploaded = False
        self._folder = naming.folder("data", round_)
        fetcher = Fetcher(site.store, 3 * (1 + with_gradients) * shared.bytes_in(fragment))
        self.payload = payload = shared.payload(fetcher, site.tables, fragment, with_gradients)
        key = f"{site.prefix(self._folder, name)}.{site.rank}"
        self.part = OwnPart(payload.form, fetcher, key, payload.boxes, sample)
        self._stream: Stream | None = None
        self._feedback: SliceFeedback | None = None
        if fragment is not None and payload.form.has_feedback:
            chain = shared.chains[fragment]
            self._feedback = SliceFeedback(chain.mean_feedback, chain.span.dtype, precedent.slice)
        self._holder = Holder(
            payload.form, site.tables, site.settings.name, self._feedback, payload.device, fetcher
        )
        # The holders of the draft that this site's part is expected in, if there is one.
        self._drafted_by: list[str] = []
        self._drafting: Future[None] | None = None
        self._has_record = threading.Event()
        self._round = round_
        # What this site has announced while it sent its part ahead, if anything.
        self._announced: Contribution | None = None

    def send_ahead(self, last: Record | None, contribution: Contribution) -> None:
        """Upload this rank's part while an earlier round is at work, whose ``last`` record it has.

        The combiner can begin its draft meanwhile, if the part is announced. Local.
        """
        if not self._is_expected(last) or not drafts.is_combiners(last):
            self.upload_here()
            return
        self._drafted_by = [documents.COMBINER]
        own = functools.partial(self._announce_ahead, contribution, self._stream_here())
        self._site.store.clock.together([self.upload_here, own])

    def run(self, step: int, last: Record | None, contribution: Contribution) -> Record | None:
        """Take part in the round after ``last``, as ``Member.exchange`` does. Collective."""
        payload, self._last, self._abstains = self.payload, last, contribution.abstains
        if last is not None and contribution.kind == "change" and self._is_expected(last):
            self._drafted_by = [each.holder for each in last.slices]
        payload.hold(self._site.token, self.part.source)
        own = msgspec.structs.replace(contribution, aggregates=payload.form.aggregate is not None)
        self._own = own
        here = self._stream_here, self.upload_here, self._check_here, self._combine_here
        try:
            return self._site.run(
                step,
                lambda member: member.exchange(self._last, own, self),
                Record | None,
                shared=[*here, payload.open, payload.missing, payload.close_slices],
            )
        finally:
            self._has_record.set()
            payload.fetcher.stop_expecting()
            self._note_fetched()

    def upload(self) -> dict[str, Any]:
        on_all, is_announced = self._site.dispatch.on_all, False
        if self._announced is not None:
            by_rank = on_all(self.upload_here)
            is_announced = drafts.is_as_announced(self._own, self._announced)
        elif self._drafted_by and not self._abstains:
            announce = functools.partial(self._announce, on_all(self._stream_here))
            jobs: list[Callable[[], Any]] = [lambda: on_all(self.upload_here), announce]
            by_rank, is_announced = self._site.store.clock.together(jobs)
        else:
            by_rank = on_all(self.upload_here)
        streams = [stream for stream, _ in by_rank if stream is not None]
        speed = round(sum(speed for _, speed in by_rank))
        return {"streams": streams, "upload_speed": speed, "is_announced": is_announced}

    def check(self, contributions: Sequence[Contribution], among: int) -> list[str | None]:
        largest = max(part.size for part in contributions)
        if among > 2 and among * largest > _CHEAP_BYTES and not self._has_own_aggregate:
            return self.payload.check(contributions, fetches=False)
        by_rank = self._site.dispatch.on_all(self._check_here, contributions)
        return [next(filter(None, faults), None) for faults in zip(*by_rank, strict=True)]

    def combine(self, parts: Sequence[Contribution]) -> list[File] | None:
        if not self._has_own_aggregate:
            return None
        return all_files(self._site.dispatch.on_all(self._combine_here, parts))

    def fetch(self, record: Record) -> None:
        site, payload = self._site, self.payload
        self._has_record.set()
        site.dispatch.on_all(payload.open, record)
        if payload.slices is None:
            return
        if self._drafting is not None:
            self._drafting.result()
        with site.uplink.busy():
            self._holder.finish(record, after_each=site.dispatch.keep_awake)
        self._precedent.slice = self._feedback.slice if self._feedback else None
        assert site.member is not None
        mean = SlicesOnRanks(site, payload, lambda: site.dispatch.on_all(payload.missing))
        site.member.complete(mean, record)
        site.dispatch.on_all(payload.close_slices)

    @property
    def _has_own_aggregate(self) -> bool:
        """At the end, a user's aggregate needs the anchor, which only a site's ranks hold."""
        return not self.payload.form.is_coded and callable(self.payload.form.level.aggregate)

    def _is_expected(self, last: Record | None) -> bool:
        """Whether the round after this record has a draft that counts on this site."""
        parts = last.parts if last is not None and drafts.is_due_after(last) else ()
        return any(part.token == self._site.token for part in parts)

    def _announce_ahead(self, contribution: Contribution, stream: Stream | None) -> None:
        """The earlier round is using the ranks' connections, so their streams go by the store."""
        site, store, began = self._site, self._site.store, self._site.store.clock.now()
        key, streams = self.part.key.rpartition(".")[0] + ".{}.json", [stream] if stream else []
        if site.rank:
            store.write(key.format(site.rank), streams)
            return
        for rank in range(1, site.ranks):
            while (theirs := store.read(key.format(rank), list[Stream])) is None:
                if (waited := store.clock.now() - began) > _SECONDS_FOR_RANKS:
                    return
                store.pause(waited, 0.2)
            streams += theirs
        aggregates = self.payload.form.aggregate is not None
        own = msgspec.structs.replace(contribution, streams=streams, aggregates=aggregates)
        self._announced = own if drafts.announce(store, self._round, own) else None

    def _announce(self, streams: Sequence[Stream | None]) -> bool:
        own = msgspec.structs.replace(self._own, streams=[*filter(None, streams)])
        is_announced = drafts.announce(self._site.store, self._round, own)
        if is_announced and self._site.settings.name in self._drafted_by:
            self._drafting = started(self._draft, "hsgd draft", daemon=True)[1]
        return is_announced

    def _draft(self) -> None:
        """Make this site's files of the mean as the parts arrive, until the record is there."""
        assert self._last is not None
        clock = self._site.store.clock
        began = clock.now()
        while not self._has_record.wait(min(max((clock.now() - began) / 4, 0.05), 1.0)):
            if self._holder.draft(self._last, lambda: not self._has_record.is_set()):
                began = clock.now()

    def _stream_here(self) -> Stream | None:
        site = self._site
        if self._stream is None and not self._abstains:
            self._stream = self.part.stream(site.tables, site.uplink.files_for(self.part.size))
            if self._stream is not None:
                site.tables.write(self._stream)
        return self._stream

    def upload_here(self) -> tuple[Stream | None, float]:
        """Upload this rank's stream unless that is done, and return it with the link's speed."""
        site, fetcher = self._site, self.payload.fetcher
        if (stream := self._stream_here()) is None:
            return None, 0.0
        if self._is_uploaded:
            return stream, site.uplink.speed
        self._is_uploaded = True
        holders = len(self._drafted_by)
        expect = functools.partial(fetcher.expect, self._precedent.fetched, self._folder, holders)
        # With few at a time, the files arrive one by one, and others can fetch the first early.
        at_once = 2 if stream.file_bytes < frames.MOST_FILE_BYTES else 4
        with site.uplink.sending_part(stream.total):
            fetcher.upload(stream, at_once, holders, after_first=expect)
        return stream, site.uplink.speed

    def _check_here(self, parts: list[Contribution]) -> list[str | None]:
        faults = self.payload.check(parts, fetches=True)
        # A slow link has no room for reading back.
        if self._stream is not None and not self._site.uplink.speed:
            for at in (at for at, part in enumerate(parts) if part.token == self._site.token):
                try:
                    self.payload.fetcher.verify(self._stream, self._stream.total <= _CHEAP_BYTES)
                except Damaged as error:
                    faults[at] = str(error)
        return faults

    def _combine_here(self, parts: list[Contribution]) -> list[File]:
        self.payload.take_parts(parts)
        return self._site.upload(self._folder, "model-mean", self.payload.whole_means())

    def _note_fetched(self) -> None:
        """Fetching ahead pays for a draft, a part of several files, or two sites' swap."""
        if self._site.participation.share < 1:  # The next round has other sites' parts.
            return
        spans: dict[str, tuple[Stream, list[frames.Span]]] = {}
        slices = self.payload.slices
        for stream, own in self.payload.fetcher.fetched:
            spans.setdefault(stream.key, (stream, []))[1].extend(own)
        self._precedent.fetched = [
            (stream, own)
            for stream, own in spans.values()
            if stream.table and (slices is None or stream.file_bytes < stream.size)
            if f".{self._site.token}." not in stream.key
        ]
        if slices is not None and slices.is_drafted:
            keys = (file.stream.key for file in slices.as_made())
            self._precedent.fetched += [spans[key] for key in keys if key in spans]
