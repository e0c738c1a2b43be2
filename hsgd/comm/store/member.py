"""One site's membership of a run. It lives on the site's first rank."""

from __future__ import annotations

import functools
import logging
from collections import deque
from collections.abc import Callable

import msgspec

from hsgd.comm.store import gaps, keeping, naming, orders, participation, slicing
from hsgd.comm.store.arrivals import RoundPayload
from hsgd.comm.store.bucket import Damaged
from hsgd.comm.store.closing import Closing, Terms
from hsgd.comm.store.documents import (
    Contribution,
    File,
    Heartbeat,
    Record,
    RunSpec,
    Snapshot,
    control_after,
    next_round,
    turns_after,
)
from hsgd.comm.store.history import BrokenHistory, History, Load, Replay
from hsgd.comm.store.presence import PeerTable, Presence, beat_for, works_after
from hsgd.comm.store.soundness import outweighs
from hsgd.comm.store.store import Store
from hsgd.errors import MismatchError, SyncError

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
        self._is_tidying = False
        self._waits = deque[float](maxlen=3)
        self._participation = participation.Participation(terms.share, run.draw_key)
        self._first_candidates: list[str] = []

    def catch_up(
        self, last: Record | None, has_state: bool, load: Load, replay: Replay
    ) -> Record | None:
        """Follow the history to its newest record, and return that. The others then wait for us."""
        beat = self.presence.heartbeat
        if beat.state not in ("joining", "held"):  # After a pause, all sites wait for each other.
            self.presence.announce(state="joining")
        try:
            last = self.history.follow(last, has_state, load, replay)
        except BrokenHistory:
            gaps.mend(self.history, self.presence.author.site, self._terms.grace)
            last = self.history.follow(None, False, load, replay)
        # An order may have been given while no site was alive to take it.
        if not beat.returns and (pending := orders.pending_after(self._store, last)):
            orders.commit(self.history, last, pending, self.presence.author.site)
            last = self.history.follow(last, True, load, replay)
        self._require_admitted(last)
        self._note_end(last)
        state = "held" if control_after(last).paused else "training"
        self.presence.announce(state=state, round=next_round(last), returns=beat.returns + 1)
        return last

    def is_still_held(self, last: Record | None, waited: float) -> bool:
        """Wait a little in a paused run, and say whether it still stands at this record."""
        if self.presence.heartbeat.state != "held":
            self.presence.announce(state="held")
        self._store.pause(waited, beat_for(self._terms.grace))
        if pending := orders.pending_after(self._store, last):  # Their author may have died.
            orders.commit(self.history, last, pending, self.presence.author.site)
        return not self.history.has_passed(last)

    def await_the_rest(self, last: Record | None, contribution: Contribution) -> float | None:
        """Say that this site is out of data, and wait to learn whether the others are.

        Return the furthest one's progress if so, and ``None`` if any trains on.
        """
        closing = self._contribute(last, contribution)
        for _ in closing.looks("done", self.keep_awake):
            if closing.record or _trains_on(closing) or self._is_removed(closing):
                return None
            if (progress := closing.progress()) is not None:
                return progress
        raise AssertionError

    def exchange(
        self, last: Record | None, contribution: Contribution, payload: RoundPayload
    ) -> Record | None:
        """Contribute to the round after ``last``, and return its record, which may lack this site.

        Return ``None`` if that record is out of reach, if the run is paused, or if the contribution
        was of whole models and another site turns out to be training still.
        """
        if self._is_halted(last):
            return None
        self.presence.note(state="uploading", round=next_round(last))
        contribution = msgspec.structs.replace(
            contribution, **payload.upload(), saving=self._saving
        )
        while (record := self._outcome(last, contribution, payload)) is not None:
            # A record that only takes orders leaves the model as it is, so the part still fits.
            # But a site that has passed has none, and may now be asked for one.
            is_asked = contribution.passes and record.candidates == {}
            if record.parts or record.restores is not None or is_asked or self._is_halted(record):
                return self._taken(record, contribution, payload)
            last = record
        return None

    def first_candidates(self) -> list[str]:
        """Name the sites that a round draws from if no record has listed any."""
        terms, me = self._terms, self.presence.author.site
        self._first_candidates = participation.first_candidates(
            self._store, self._peers, me, terms.quorum, terms.grace
        )
        return self._first_candidates

    def has_ended(self, last: Record | None) -> bool:
        """Whether the run is finished: its last round was an end, and nothing has followed that."""
        if not control_after(last).finished:
            return False
        self._peers.look()
        beats = self._peers.heartbeats({*self._peers.authors} - {self.presence.author.site})
        return not (works_after(last, beats.values()) or self.history.has_gone_on(last))

    def turn_left(self, last: Record) -> float:
        """Find the share of their turn that the last round's other sites have yet to train."""
        self._peers.look()
        others = {part.site for part in last.parts} - {self.presence.author.site}
        beats = self._peers.heartbeats(others).values()
        return max((beat.turn_left for beat in beats if beat.state == "training"), default=1.0)

    def complete(self, mean: slicing.SlicedMean, record: Record) -> None:
        """See to it that all of a round's slices are there, as ``slicing.complete`` does."""
        name = self.presence.author.site
        slicing.complete(mean, record, self.history, self._peers, name, self._terms.grace)

    def publish(self, last: Record, files: Callable[[], list[File]], kept_rounds: int) -> None:
        """In the background, add this site's ``files`` to the snapshot after ``last``.

        The last of its writers to do so publishes it, and then tidies up.
        """

        def job() -> None:
            try:
                if (all_files := self._with_the_other_shares(last, files())) is None:
                    return
                self.history.require_marked()
                key = naming.snapshot_key(next_round(last))
                self._store.write(key, Snapshot(all_files, last))
                if self.history.snapshot_index().watermark > next_round(last):
                    self._store.delete([key])  # It took so long that its files may be gone.
                peers = PeerTable(self._store, self.history.run.id)
                self._is_tidying = True
                self._store.require_open()
                keeping.tidy(self.history, peers, kept_rounds, self._terms.grace)
            except (SyncError, Damaged) as error:
                if not self._store.closed:
                    _log.warning("the snapshot after round %d failed: %s", last.round, error)
            finally:
                self._saving = self._is_tidying = False

        self._saving = True
        self._store.clock.spawn(job)

    def leave(self) -> None:
        """Say that this site has left, and finish a removal, so that the store then stays as is."""
        self.presence.leave()
        while self._is_tidying:
            self._store.clock.sleep(0.01)

    def _with_the_other_shares(self, last: Record, own: list[File]) -> list[File] | None:
        me, folder = self.presence.author.site, naming.folder("data", next_round(last))
        if not (others := [site for site in last.writers if site != me]):
            return own
        self._store.write(f"{folder}/{me}.share.json", own)
        for site in others:
            if (theirs := self._store.read(f"{folder}/{site}.share.json", list[File])) is None:
                return None
            own = own + theirs
        return own

    def _outcome(
        self, last: Record | None, contribution: Contribution, payload: RoundPayload
    ) -> Record | None:
        closing = self._contribute(last, contribution)
        self.presence.note(state="training", round=closing.round)
        began = self._store.clock.now()
        for _ in closing.looks(contribution.kind, self.keep_awake, min(self._waits, default=0.0)):
            if not closing.record and contribution.kind == "model" and _trains_on(closing):
                return None
            if record := closing.record or closing.try_to_close(contribution.kind, payload):
                self._waits.append(self._store.clock.now() - began)
                return record
            if self._is_removed(closing):
                return None
        raise AssertionError

    def _is_halted(self, last: Record | None) -> bool:
        control = control_after(last)
        return control.paused or control.stopped or self.presence.author.site in control.evicted

    def _require_admitted(self, last: Record | None) -> None:
        """Refuse a site that is evicted, or whose weight is a slip beside those of the others."""
        name, own = self.presence.author.site, self.presence.heartbeat
        if name in control_after(last).evicted:
            raise SyncError(
                f"site {name} has been evicted from the run. To let it back in, call "
                f"hsgd.Run(store).admit({name!r})"
            )
        parts = {part.site: part for part in (last.parts if last else ())}
        if not self._terms.uses_weights or (name in parts and parts[name].weight == own.weight):
            return
        others: dict[str, Contribution | Heartbeat] = {**parts}
        if own.weight != own.workers:  # It may be too heavy for sites that have yet to contribute.
            self._peers.look()
            beats = self._peers.heartbeats(self._peers.authors).items()
            others |= {site: beat for site, beat in beats if beat.state != "left"}
        for site, other in others.items():
            if site != name and (outweighs(own, other) or outweighs(other, own)):
                raise MismatchError(
                    f"site {name} has a weight of {own.weight:g} and site {site} of "
                    f"{other.weight:g}, so one would take the model over. Give weight= on all "
                    "sites, in the same unit, or on none"
                )

    def _contribute(self, last: Record | None, contribution: Contribution) -> Closing:
        author, round_ = self.presence.author, next_round(last)
        kind = "pass" if contribution.passes else contribution.kind
        key = naming.contribution_key(round_, author, kind)
        # The store may now hold another run, whose record this site must not write.
        write = functools.partial(self._store.write, key, contribution)
        self._store.clock.together([write, self.history.require_marked])
        listed = last.candidates if last else None
        candidates = self._first_candidates if listed is None else listed
        drawn = self._participation.drawn(candidates, turns_after(last))
        if self._closing is None or (self._closing.round, self._closing.drawn) != (round_, drawn):
            self._closing = Closing(self.history, self._peers, self._terms, author, last, drawn)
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
        began = self._store.clock.now()
        unreadable, index = self._store.clock.together([fault, self.history.snapshot_index])
        # The others wait a grace for this site. After that, a slice may have been made anew.
        if record.slices and self._store.clock.now() - began > self._terms.grace / 2:
            index = self.history.snapshot_index()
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
            missed = self.presence.heartbeat.missed + (not contribution.passes)
            self.presence.announce(state="joining", missed=missed)
        return record

    def _note_end(self, record: Record | None) -> None:
        """Work from before the run's end must not look as if this site had gone on after it."""
        if control_after(record).finished:
            self.presence.note(has_work=False)

    def _is_removed(self, closing: Closing) -> bool:
        """Look now and then, or a site that has slept would wait for a round that is long over."""
        now = self._store.clock.now()
        if now - self._watermark_seen_at < min(self._terms.grace / 2, 5.0):
            return False
        self._watermark_seen_at = now
        return self.history.snapshot_index().watermark > closing.round


def _trains_on(closing: Closing) -> bool:
    return bool(closing.arrivals.has_come("change") or closing.arrivals.has_come("pass"))
