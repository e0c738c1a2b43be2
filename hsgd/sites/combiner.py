"""The combiner: a process beside the bucket that holds all slices, so that no site has to."""

from __future__ import annotations

import copy
import functools
import logging
import math
import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TypeVar

import msgspec
import torch

from hsgd.comm.store import drafts, frames
from hsgd.comm.store.bucket import Damaged
from hsgd.comm.store.documents import (
    COMBINER,
    Contribution,
    Heartbeat,
    Record,
    RunSpec,
    Slice,
    control_after,
    next_round,
)
from hsgd.comm.store.fetcher import Fetcher, Missing
from hsgd.comm.store.history import History, read_run
from hsgd.comm.store.presence import PeerTable, Presence
from hsgd.comm.store.store import Store
from hsgd.comm.store.tables import Tables
from hsgd.errors import MismatchError, SyncError
from hsgd.rules.description import level_of
from hsgd.rules.feedback import ErrorFeedback
from hsgd.rules.spectrum import flatten_
from hsgd.sites.format import CPU, RoundFormat, RoundFormats
from hsgd.sites.run_tensors import buffers_of, fragments_of, parameter_boxes
from hsgd.sites.slices import SliceFeedback, Slices
from hsgd.sites.source import Source

_log = logging.getLogger("hsgd")
T = TypeVar("T")
Feedback = tuple[SliceFeedback, ErrorFeedback]
_LONGEST_BEAT, _LONGEST_POLL, _SECONDS_BETWEEN_CHECKS = 1.0, 0.25, 5.0
#: It flattens if that takes at most this share of a turn, or these seconds, which nobody notices.
_OF_A_TURN, _SECONDS_UNNOTICED = 0.1, 0.1
_LARGEST_TRIAL = 512


class Combiner:
    """Publishes the mean of each round that the sites assign to it. It holds no model.

    The leader of a round gives it all slices while its heartbeat goes on, and the sites take them
    over if that stops. All that it loses by dying is one round's error feedback.
    """

    def __init__(self, store: Store, run: RunSpec, device: torch.device = CPU) -> None:
        try:
            level = level_of(run.rule)
        except (TypeError, ValueError):
            raise MismatchError(
                "this run has a codec or an aggregate of its own, whose code the combiner lacks"
            ) from None
        self._store, self._history, self._tables = store, History(store, run), Tables(store)
        fragments = [parameter_boxes(tensors) for tensors in fragments_of(run)]
        self._formats, self._device = RoundFormats(level, fragments, buffers_of(run)), device
        self._formats.follow(run)
        self._dtypes = [boxes[0].dtype for boxes in fragments]
        self._feedback = defaultdict[int, Feedback](lambda: (SliceFeedback(), ErrorFeedback()))
        forms = map(self._formats.of, range(len(fragments)))
        self._flattening_seconds = _seconds_to_flatten([*forms], device)

    def serve(self) -> int:
        """Combine until the run has finished or is stopped, and return for how many rounds."""
        store, history, count = self._store, self._history, 0
        (peers := PeerTable(store, history.run.id)).look()
        beats = [beat.beat_seconds for beat in peers.heartbeats(peers.authors).values()]
        own = Heartbeat(
            token=secrets.token_hex(8),
            run=history.run.id,
            state="training",
            beat_seconds=min([*beats, _LONGEST_BEAT]),
            # Sites take over the slices of earlier rounds, which a combiner before this has left.
            round=next_round(last := history.newest()),
            flattens=self._flattens_after(last),
        )
        presence = Presence(store, COMBINER, own)
        try:
            while not (control_after(last).stopped or control_after(last).finished):
                last, draft = self._next_after(last)
                presence.note(round=last.round)
                if any(each.holder == COMBINER for each in last.slices):
                    self._combine(last, draft if last.is_drafted else None)
                    count += 1
                presence.note(round=next_round(last), flattens=self._flattens_after(last))
        finally:
            presence.leave()
        return count

    def _flattens_after(self, last: Record | None) -> bool:
        """The sites may have accelerators, and then do that sooner each for itself."""
        turns = [part.interval * part.step_seconds for part in last.parts] if last else []
        return self._flattening_seconds <= max(
            [_SECONDS_UNNOTICED, *(_OF_A_TURN * e for e in turns)]
        )

    def _next_after(self, last: Record | None) -> tuple[Record, _Mean | None]:
        """Wait for the next record, and meanwhile work on a draft of its mean if that is due."""
        history, clock, draft = self._history, self._store.clock, None
        began = checked_at = clock.now()
        awaited = [*last.parts] if last is not None and drafts.is_due_after(last) else []
        announced: dict[str, Contribution] = {}

        def has_announced(earlier: Contribution) -> bool:
            if found := drafts.announced(self._store, next_round(last), earlier):
                announced[earlier.site] = found
            return found is not None

        while not (found := history.records([next_round(last)])):
            if clock.now() - checked_at > _SECONDS_BETWEEN_CHECKS:
                checked_at, run = clock.now(), read_run(self._store)
                if run is None or run.id != history.run.id:
                    raise SyncError("the store no longer holds the run that was being combined")
                newest = history.newest(last)  # It may have slept while rounds were removed.
                if newest is not None and newest.round > next_round(last):
                    return newest, None
            try:
                if (
                    last
                    and awaited
                    and not (awaited := _lacking(self._store, awaited, has_announced))
                ):
                    draft = self._draft(last, [announced[site] for site in sorted(announced)])
                while draft is not None and draft.is_next_file_ready():
                    draft.publish(1)
                    began = clock.now()
            except Damaged as error:
                _log.warning("round %d gets no draft: %s", next_round(last), error)
                awaited, draft = [], None
            self._store.pause((clock.now() - began) / 4, _LONGEST_POLL)
        return found[0], draft

    def _draft(self, last: Record, announced: Sequence[Contribution]) -> _Mean | None:
        parts = [part for part in announced if part.streams]
        if len(parts) <= 2 or {part.kind for part in announced} not in ({"change"}, {"model"}):
            return None
        expected = msgspec.structs.replace(
            last,
            round=next_round(last),
            turns=last.turns + 1,
            kind=parts[0].kind,
            parts=parts,
            slices=[Slice(COMBINER, 1, self._flattens_after(last))],
            is_drafted=True,
        )
        return self._mean_of(expected) if drafts.begin(self._store, expected) else None

    def _mean_of(self, record: Record) -> _Mean:
        form, feedback = self._formats.of(fragment := self._formats.fragment_of(record)), None
        slices = Slices(form, self._tables, record)
        if fragment is not None and form.level.compress:
            # A draft may come to nothing, and must then leave the feedback as it was.
            feedback = self._feedback[fragment]
            feedback = copy.deepcopy(feedback) if record.is_drafted else feedback
            feedback[0].fit(feedback[1], slices, COMBINER, self._dtypes[fragment])
        return _Mean(self._store, self._tables, form, record, slices, feedback, self._device)

    def _combine(self, record: Record, draft: _Mean | None) -> None:
        try:
            mean = draft or self._mean_of(record)
            while mean.made < len(mean.slices.files):
                # One file is fetched while another is summed, unless they may share a matrix.
                mean.publish(1 if mean.slices.is_flat else 2)
        except Damaged as error:
            _log.warning("round %d is left to the sites: %s", record.round, error)
            return
        if mean.feedback and (fragment := self._formats.fragment_of(record)) is not None:
            self._feedback[fragment] = mean.feedback


class _Mean:
    """One round's mean, whose files are ``made`` in order."""

    def __init__(
        self,
        store: Store,
        tables: Tables,
        form: RoundFormat,
        record: Record,
        slices: Slices,
        feedback: Feedback | None,
        device: torch.device,
    ) -> None:
        self._store, self._tables, self._form, self._device = store, tables, form, device
        self.slices, self.feedback, self.made = slices, feedback, 0
        self._parts = self._awaited = [*record.parts]
        self._fetchers: dict[int, Fetcher] = {}

    def is_next_file_ready(self) -> bool:
        """Fetch what has arrived for the next file, and say whether that is all."""
        if self.made == len(self.slices.files):
            return False
        needed, fetcher = self.slices.needed(self.made), self._fetcher(self.made)

        def has_come(part: Contribution) -> bool:
            try:
                fetcher.fetch(
                    Source.of_part(self._form, fetcher, self._tables, part).wanted(needed)
                )
            except Missing:
                return False
            return True

        self._awaited = _lacking(self._store, self._awaited, has_come)
        return not self._awaited

    def publish(self, count: int) -> None:
        """Make so many more files, side by side."""
        feedback = self.feedback[1] if self.feedback else None

        def job(number: int) -> None:
            data = self.slices.make(number, self._fetcher(number), self._device, feedback)
            self._store.create(frames.file_key(self.slices.files[number].stream, 0), data)
            del self._fetchers[number]

        numbers = range(self.made, min(self.made + count, len(self.slices.files)))
        self._store.clock.together([functools.partial(job, number) for number in numbers])
        self.made, self._awaited = numbers.stop, self._parts

    def _fetcher(self, number: int) -> Fetcher:
        if number not in self._fetchers:
            size = sum(self._form.bytes_before(e.box, e.size) for e in self.slices.needed(number))
            self._fetchers[number] = Fetcher(self._store, len(self._parts) * size)
        return self._fetchers[number]


def _lacking(store: Store, awaited: Sequence[T], has_come: Callable[[T], bool]) -> list[T]:
    """Return what has not come yet. Until the first has, it costs one request to ask."""
    if not awaited or not has_come(awaited[0]):
        return [*awaited]
    found = store.clock.together([functools.partial(has_come, each) for each in awaited[1:]])
    return [each for each, came in zip(awaited[1:], found, strict=True) if not came]


def _seconds_to_flatten(forms: Sequence[RoundFormat], device: torch.device) -> float:
    """Time one square matrix, and scale that to the costliest fragment by its multiplications."""
    sides = [
        [
            sorted((box.shape[0], math.prod(box.shape[1:])))
            for box in map(form.tensors.__getitem__, form.matrices)
        ]
        for form in forms
    ]
    if not any(sides):
        return 0.0
    side = min(max(short for own in sides for short, _ in own), _LARGEST_TRIAL)
    trial, seconds = torch.randn(side, side, generator=torch.Generator()).to(device), math.inf
    for _ in range(2):
        began = time.perf_counter()
        flatten_(trial.clone())
        seconds = min(seconds, time.perf_counter() - began)
    most = max(sum(short**2 * (short + long) / 2 for short, long in own) for own in sides)
    return seconds * most / max(side, 1) ** 3


def await_run(store: Store) -> RunSpec:
    """Wait for a site to found a run in this store, for as long as it takes."""
    began = store.clock.now()
    while (run := read_run(store)) is None:
        store.pause(store.clock.now() - began, 2.0)
    return run
