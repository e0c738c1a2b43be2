"""One site's membership of a run. It lives on the site's first rank."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable

import msgspec

from hsgd.comm.store import documents
from hsgd.comm.store.bucket import Damaged
from hsgd.comm.store.closing import Closing, RoundPayload, Terms
from hsgd.comm.store.documents import (
    Contribution,
    File,
    Heartbeat,
    Record,
    RunSpec,
    Snapshot,
    next_round,
)
from hsgd.comm.store.history import History
from hsgd.comm.store.presence import PeerTable, Presence
from hsgd.comm.store.store import Store
from hsgd.errors import SyncError

_log = logging.getLogger("hsgd")


class Member:
    """A site's side of the protocol: it contributes to rounds, catches up and publishes snapshots.

    Constructing it takes the site's name. Nobody waits for it until it has caught up.

    Attributes:
        keep_awake: called during a long wait, to tell the site's other ranks that it is no fault.
    """

    def __init__(
        self, store: Store, run: RunSpec, site: str, heartbeat: Heartbeat, terms: Terms
    ) -> None:
        self._store, self._terms, self._peers = store, terms, PeerTable(store, run.id)
        self.history, self.presence = History(store, run), Presence(store, site, heartbeat)
        self.history.mark()
        self._closing: Closing | None = None
        self.keep_awake: Callable[[], object] = lambda: None
        self._saving, self._watermark_seen_at = False, 0.0

    def catch_up(
        self,
        last: Record | None,
        has_state: bool,
        load: Callable[[Snapshot], object],
        replay: Callable[[list[Record]], object],
    ) -> Record | None:
        """Follow the history to its newest record, and return that. The others then wait for us."""
        if self.presence.heartbeat.state != "joining":
            self.presence.announce(state="joining")
        last = self.history.follow(last, has_state, load, replay)
        self._note_end(last)
        returns = self.presence.heartbeat.returns + 1
        self.presence.announce(state="training", round=next_round(last), returns=returns)
        return last

    def await_the_rest(self, last: Record | None, contribution: Contribution) -> float | None:
        """Say that this site is out of data, and wait to learn whether the others are.

        Return the furthest one's progress if so, and ``None`` if any trains on.
        """
        closing = self._contribute(last, contribution)
        for _ in closing.looks("done", self.keep_awake):
            if closing.record or closing.has_come("change") or self._is_removed(closing):
                return None
            if (progress := closing.progress()) is not None:
                return progress
        raise AssertionError

    def exchange(
        self, last: Record | None, contribution: Contribution, payload: RoundPayload
    ) -> Record | None:
        """Contribute to the round after ``last``, and return its record, which may lack this site.

        Return ``None`` if that record is out of reach, or if the contribution was of whole models
        and another site turns out to be training still.
        """
        self.presence.note(state="uploading", round=next_round(last))
        files = payload.upload()
        contribution = msgspec.structs.replace(contribution, files=files, saving=self._saving)
        closing = self._contribute(last, contribution)
        self.presence.note(state="training")
        for _ in closing.looks(contribution.kind, self.keep_awake):
            if not closing.record and contribution.kind == "model" and closing.has_come("change"):
                return None
            if record := closing.record or closing.try_to_close(contribution.kind, payload):
                return self._taken(record, contribution, payload)
            if self._is_removed(closing):
                return None
        raise AssertionError

    def has_ended(self, last: Record | None) -> bool:
        """Whether the run is finished: its last round was an end, and nothing has followed that."""
        if last is None or last.kind != "model":
            return False
        self._peers.look()
        beats, round_ = self._peers.heartbeats(self._peers.authors).values(), next_round(last)
        went_on = any(
            beat.has_work and beat.round == round_
            for beat in beats
            if beat.token != self.presence.heartbeat.token
        )
        return not went_on and not self.is_awaited(last, documents.reopened_key(round_))

    def is_awaited(self, last: Record | None, *signs: str) -> bool:
        """Whether another site has trained for the next round or closed it, or a sign is there."""
        round_ = next_round(last)
        keys = self._store.keys(documents.folder("rounds", round_))
        kinds = {found[1] for found in map(documents.author_of, keys) if found}
        if "change" in kinds or not keys.keys().isdisjoint([documents.record_key(round_), *signs]):
            return True
        return self.history.snapshot_index().watermark > round_

    def publish(self, last: Record, files: Callable[[], list[File]], kept_rounds: int) -> None:
        """In the background, publish a snapshot once its ``files`` are there, and then tidy up."""

        def job() -> None:
            try:
                snapshot = Snapshot(files(), last)
                self.history.snapshot_index()  # This raises if the store has lost the run.
                self._store.write(documents.snapshot_key(next_round(last)), snapshot)
                self.history.tidy(kept_rounds, self._terms.grace)
            except (SyncError, Damaged) as error:
                if not self._store.closed:
                    _log.warning("the snapshot after round %d failed: %s", last.round, error)
            finally:
                self._saving = False

        self._saving = True
        self._store.clock.spawn(job)

    def _contribute(self, last: Record | None, contribution: Contribution) -> Closing:
        author, round_ = self.presence.author, next_round(last)
        key = documents.contribution_key(round_, author, contribution.kind)
        # The listing raises if the store now holds another run, whose sites ignore this part.
        write = functools.partial(self._store.write, key, contribution)
        self._store.clock.together([write, self.history.snapshot_index])
        if self._closing is None or self._closing.round != round_:
            run = self.history.run.id
            self._closing = Closing(self._store, self._peers, self._terms, author, last, run)
            self._watermark_seen_at = self._store.clock.now()
        return self._closing

    def _taken(
        self, record: Record, contribution: Contribution, payload: RoundPayload
    ) -> Record | None:
        """Fetch what the record names, and make sure that it is not one of a removed round."""
        applies = record.applies_to(contribution)

        def fault() -> str | None:
            try:
                if applies:
                    payload.fetch(record)
            except Damaged as error:
                return str(error)
            return None

        # The watermark is raised before anything is removed, so it is asked for after the record.
        unreadable, index = self._store.clock.together([fault, self.history.snapshot_index])
        if index.watermark > record.round:
            return None
        if unreadable:  # Catching up will find a way round it, or say why not.
            _log.warning("round %d cannot be read: %s", record.round, unreadable)
            return None
        self._note_end(record)
        if contribution.abstains and applies:
            self.presence.note(round=record.round + 1)
        elif applies:
            self.presence.note(round=record.round + 1, contributed=record.round)
        else:  # With overlap it catches up only later, and is not to be waited for meanwhile.
            self.presence.announce(state="joining", missed=self.presence.heartbeat.missed + 1)
        return record

    def _note_end(self, record: Record | None) -> None:
        """Work from before the run's end must not look as if this site had gone on after it."""
        if record is not None and record.kind == "model":
            self.presence.note(has_work=False)

    def _is_removed(self, closing: Closing) -> bool:
        """Look now and then, or a site that has slept would wait for a round that is long over."""
        now = self._store.clock.now()
        if now - self._watermark_seen_at < min(self._terms.grace / 2, 5.0):
            return False
        self._watermark_seen_at = now
        return self.history.snapshot_index().watermark > closing.round
