"""The combiner: a process beside the bucket that holds all slices, so that no site has to."""

from __future__ import annotations

import functools
import logging
import secrets
from collections import defaultdict

from hsgd.comm.store import frames
from hsgd.comm.store.bucket import Damaged
from hsgd.comm.store.documents import (
    COMBINER,
    Heartbeat,
    Record,
    RunSpec,
    control_after,
    next_round,
)
from hsgd.comm.store.fetcher import Fetcher
from hsgd.comm.store.history import History, read_run
from hsgd.comm.store.presence import PeerTable, Presence
from hsgd.comm.store.store import Store
from hsgd.comm.store.tables import Tables
from hsgd.errors import MismatchError, SyncError
from hsgd.rules.description import level_of
from hsgd.rules.feedback import ErrorFeedback
from hsgd.sites.format import CPU, RoundFormats
from hsgd.sites.run_tensors import buffers_of, fragments_of, parameter_boxes
from hsgd.sites.slices import SliceFeedback, Slices

_log = logging.getLogger("hsgd")
_LONGEST_BEAT, _LONGEST_POLL, _SECONDS_BETWEEN_CHECKS = 1.0, 0.25, 5.0


class Combiner:
    """Publishes the mean of each round that the sites assign to it. It holds no model.

    The leader of a round gives it all slices while its heartbeat goes on, and the sites take them
    over if that stops. All that it loses by dying is one round's error feedback.
    """

    def __init__(self, store: Store, run: RunSpec) -> None:
        try:
            level = level_of(run.rule)
        except (TypeError, ValueError):
            raise MismatchError(
                "this run has a codec or an aggregate of its own, whose code the combiner lacks"
            ) from None
        self._store, self._history, self._tables = store, History(store, run), Tables(store)
        fragments = [parameter_boxes(tensors) for tensors in fragments_of(run)]
        self._formats = RoundFormats(level, fragments, buffers_of(run))
        self._formats.end_codec, self._dtypes = run.end_codec, [e[0].dtype for e in fragments]
        self._feedback = defaultdict[int, tuple[SliceFeedback, ErrorFeedback]](
            lambda: (SliceFeedback(), ErrorFeedback())
        )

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
        )
        # Sites take over the slices of earlier rounds, which a combiner before this one has left.
        own.round = next_round(last := history.newest())
        presence = Presence(store, COMBINER, own)
        try:
            while not (control_after(last).stopped or control_after(last).finished):
                last = self._next_after(last)
                presence.note(round=last.round)
                if any(each.holder == COMBINER for each in last.slices):
                    self._combine(last)
                    count += 1
                presence.note(round=next_round(last))
        finally:
            presence.leave()
        return count

    def _next_after(self, last: Record | None) -> Record:
        history, clock = self._history, self._store.clock
        began = checked_at = clock.now()
        while not (found := history.records([next_round(last)])):
            if clock.now() - checked_at > _SECONDS_BETWEEN_CHECKS:
                checked_at, run = clock.now(), read_run(self._store)
                if run is None or run.id != history.run.id:
                    raise SyncError("the store no longer holds the run that was being combined")
                newest = history.newest(last)  # It may have slept while rounds were removed.
                if newest is not None and newest.round >= next_round(last):
                    return newest
            self._store.pause((clock.now() - began) / 4, _LONGEST_POLL)
        return found[0]

    def _combine(self, record: Record) -> None:
        form, feedback = self._formats.of(fragment := self._formats.fragment_of(record)), None
        try:
            slices = Slices(form, self._tables, record)
            if fragment is not None and form.level.compress:
                fitting, feedback = self._feedback[fragment]
                fitting.fit(feedback, slices, COMBINER, self._dtypes[fragment])
            publish = functools.partial(self._publish, slices, len(record.parts), feedback)
            jobs = [functools.partial(publish, number) for number in range(len(slices.files))]
            for at in range(0, len(jobs), 2):  # One is fetched while the other is summed.
                self._store.clock.together(jobs[at : at + 2])
        except Damaged as error:
            _log.warning("round %d is left to the sites: %s", record.round, error)

    def _publish(
        self, slices: Slices, parts: int, feedback: ErrorFeedback | None, number: int
    ) -> None:
        stream = slices.files[number].stream
        data = slices.make(number, Fetcher(self._store, parts * stream.size), CPU, feedback)
        self._store.create(frames.file_key(stream, 0), data)


def await_run(store: Store) -> RunSpec:
    """Wait for a site to found a run in this store, for as long as it takes."""
    began = store.clock.now()
    while (run := read_run(store)) is None:
        store.pause(store.clock.now() - began, 2.0)
    return run
