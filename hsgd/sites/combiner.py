"""The combiner: a process beside the bucket that holds all slices, so that no site has to."""

from __future__ import annotations

import logging
import math
import secrets
import time
from collections.abc import Sequence

import torch

from hsgd.comm.store import drafts
from hsgd.comm.store.bucket import Damaged
from hsgd.comm.store.documents import (
    COMBINER,
    Heartbeat,
    Record,
    RunSpec,
    control_after,
    next_round,
)
from hsgd.comm.store.history import History, read_run
from hsgd.comm.store.presence import PeerTable, Presence
from hsgd.comm.store.store import Store
from hsgd.comm.store.tables import Tables
from hsgd.errors import MismatchError, SyncError
from hsgd.rules import kernels
from hsgd.rules.description import level_of
from hsgd.rules.feedback import ErrorFeedback
from hsgd.rules.spectrum import flatten_
from hsgd.sites.format import CPU, RoundFormat, RoundFormats
from hsgd.sites.holder import Holder, SliceFeedback
from hsgd.sites.run_tensors import buffers_of, fragments_of, parameter_boxes

_log = logging.getLogger("hsgd")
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
        self._feedback = [SliceFeedback(ErrorFeedback(), boxes[0].dtype) for boxes in fragments]
        self._forms = [*map(self._formats.of, range(len(fragments)))]
        size = sum(box.size for boxes in fragments for box in boxes)
        if level.compress and size >= kernels.WORTH_BUILDING_FOR_MANY:
            kernels.build()
        self._flattening_seconds = _seconds_to_flatten(self._forms, device)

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
                last, holder = self._next_after(last)
                presence.note(round=last.round)
                try:
                    if _is_holder_in(last):
                        (holder or self._holder_for(last)).finish(last)
                        count += 1
                except Damaged as error:
                    _log.warning("round %d is left to the sites: %s", last.round, error)
                presence.note(round=next_round(last), flattens=self._flattens_after(last))
                presence.note(inexact_at=max(form.inexact_at for form in self._forms))
        finally:
            presence.leave()
        return count

    def _flattens_after(self, last: Record | None) -> bool:
        """The sites may have accelerators, and then do that sooner each for itself."""
        turns = [part.interval * part.step_seconds for part in last.parts] if last else []
        return self._flattening_seconds <= max(
            [_SECONDS_UNNOTICED, *(_OF_A_TURN * e for e in turns)]
        )

    def _next_after(self, last: Record | None) -> tuple[Record, Holder | None]:
        """Wait for the next record, and meanwhile work on a draft of its mean if that is due."""
        history, clock, holder = self._history, self._store.clock, None
        if last is not None and drafts.is_due_after(last) and _is_holder_in(last):
            holder = self._holder_for(drafts.expected_after(last, last.parts))
        began = checked_at = clock.now()
        while not (found := history.records([next_round(last)])):
            if clock.now() - checked_at > _SECONDS_BETWEEN_CHECKS:
                checked_at, run = clock.now(), read_run(self._store)
                if run is None or run.id != history.run.id:
                    raise SyncError("the store no longer holds the run that was being combined")
                newest = history.newest(last)  # It may have slept while rounds were removed.
                if newest is not None and newest.round > next_round(last):
                    return newest, None
            if last is not None and holder is not None and holder.draft(last):
                began = clock.now()
            self._store.pause((clock.now() - began) / 4, _LONGEST_POLL)
        return found[0], holder if found[0].is_drafted else None

    def _holder_for(self, record: Record) -> Holder:
        form = self._formats.of(fragment := self._formats.fragment_of(record))
        feedback = self._feedback[fragment] if fragment is not None and form.has_feedback else None
        return Holder(form, self._tables, COMBINER, feedback, self._device)


def _is_holder_in(record: Record) -> bool:
    return any(each.holder == COMBINER for each in record.slices)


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
