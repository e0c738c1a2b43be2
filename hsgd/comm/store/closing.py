"""One round, from one site's side: who has come, whom to wait for, and who writes the record."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import msgspec

from hsgd.comm.store import documents
from hsgd.comm.store.bucket import Damaged
from hsgd.comm.store.documents import Author, Contribution, File, Record, next_round, turns_after
from hsgd.comm.store.history import read_record
from hsgd.comm.store.presence import PeerTable, beat_for
from hsgd.comm.store.store import Store
from hsgd.errors import SyncError

_log = logging.getLogger("hsgd")
#: However small they are, a snapshot follows so many rounds.
_MOST_REPLAYED = 256
#: Of a grace. The rest is for noticing the silence, and for doing the closer's work.
_TAKE_OVER = 0.6


class RoundPayload(Protocol):
    """A round's tensors, on all of a site's ranks."""

    def pack(self) -> list[File]:
        """Upload this site's part."""

    def check(self, contributions: Sequence[Contribution]) -> list[str | None]:
        """Fetch these parts, and say what is wrong with each."""

    def take(self, record: Record) -> None:
        """Fetch what is still needed to apply it. Raises ``Damaged``."""

    def combine(self, parts: Sequence[Contribution]) -> list[File] | None:
        """Upload their mean, unless every site is to work it out itself."""


@dataclass(frozen=True)
class Terms:
    quorum: int
    grace: float
    #: A snapshot is due when a new site would replay this much.
    snapshot_bytes: float


class Closing:
    """The first by name of those that have come is the closer. The others wait for its record, and
    take over if it falls silent. Two that both try are told apart by the conditional put.
    """

    def __init__(
        self, store: Store, peers: PeerTable, terms: Terms, me: Author, last: Record | None
    ) -> None:
        self._store, self._peers, self._terms, self._me, self._last = store, peers, terms, me, last
        self.round, self._clock = next_round(last), store.clock
        #: By kind and site: its key's author, and when it was first seen.
        self._come: dict[str, dict[str, tuple[Author, float]]] = {}
        self._checked: dict[tuple[str, Author], Contribution | str] = {}
        self._absent = dict(last.absent) if last else {}
        self._quorate_since: dict[str, float] = {}
        self._leads = True
        #: The round's record, once it has been seen.
        self.record: Record | None = None

    def looks(self, kind: str, keep_awake: Callable[[], object]) -> Iterator[None]:
        """Yields after each fresh look at the store, until the time is up."""
        store, terms, began = self._store, self._terms, self._clock.now()
        warn_after, excused = min(terms.grace, store.timeout / 4), 0.0
        while True:
            stale = self._clock.now() - self._peers.looked_at > beat_for(terms.grace) / 2
            waited = self._clock.now() - began
            self._clock.together(
                [self._look, self._look_for_record, *[self._peers.look] * (self._leads or stale)]
            )
            if self._peers.authors.get(self._me.site, self._me).job > self._me.job:
                raise SyncError(f"another job has taken the name {self._me.site!r} meanwhile")
            yield
            if self._awaits_the_paused(kind):
                keep_awake()
                excused = waited
            if waited - excused > store.timeout:
                raise SyncError(f"{self._situation(kind)}, after {store.timeout:g} s")
            if waited > warn_after and len(self._sound(kind)) < terms.quorum:
                _log.warning("%s; site %s waits", self._situation(kind), self._me.site)
                warn_after += 60
            store.pause(waited, min(terms.grace / 10, 1.0))

    def has_come(self, kind: str) -> list[str]:
        """But for the offers of jobs whose names others have taken since."""
        newest = self._peers.authors
        come = self._come.get(kind, {}).items()
        return sorted(site for site, (each, _) in come if newest.get(site, each).job <= each.job)

    def progress(self) -> float | None:
        """Once all who are waited for are out of data: the furthest's."""
        if not self._is_ready("done"):
            return None
        contributions = self._contributions("done", None).values()
        return max(
            (each.progress for each in contributions if isinstance(each, Contribution)), default=0.0
        )

    def try_to_close(self, kind: str, payload: RoundPayload) -> Record | None:
        """If it is this site's turn, and the round is ready: the record that was written."""
        me, come, peers = self._me.site, self.has_come(kind), self._peers
        ahead, patience = [site for site in come if site < me], _TAKE_OVER * self._terms.grace
        led, self._leads = self._leads, all(peers.is_gone(e, patience) for e in ahead)
        before = [each.site for each in self._last.parts] if self._last else come
        # Parts are fetched as they come, by whoever is likely to need them.
        if len({*come, *before}) <= 2 or (self._leads and min(before, default=me) >= me):
            self._contributions(kind, payload)
        if not (led and self._leads and self._is_ready(kind)):
            return None
        contributions = self._contributions(kind, payload)
        parts = [each for each in contributions.values() if isinstance(each, Contribution)]
        if not self._is_ready(kind):  # some were refused
            return None
        self._give_up_on(ahead)
        refused = {site: each for site, each in contributions.items() if isinstance(each, str)}
        record = self._record(kind, parts, payload.combine(parts), refused, ahead)
        return self._store.write_once(documents.record_key(self.round), record)

    def _look(self) -> None:
        keys = self._store.keys(documents.folder("rounds", self.round))
        for author, kind in sorted(filter(None, map(documents.author_of, keys))):
            known = self._come.setdefault(kind, {}).get(author.site)
            if known is None or known[0] < author:
                self._come[kind][author.site] = author, self._clock.now()

    def _look_for_record(self) -> None:
        try:
            self.record = read_record(self._store, self.round)
        except Damaged as error:
            raise SyncError(
                f"round {self.round} has no outcome that can be read: {error}"
            ) from None

    def _contributions(
        self, kind: str, payload: RoundPayload | None
    ) -> dict[str, Contribution | str]:
        """Of all that have come, or what is wrong with each."""
        keys = {site: (kind, self._come[kind][site][0]) for site in self.has_come(kind)}
        new = [key for key in keys.values() if key not in self._checked]
        read = self._clock.together([functools.partial(self._read, *key) for key in new])
        self._checked |= zip(new, read, strict=True)
        if payload is not None and (
            sound := [key for key in new if isinstance(self._checked[key], Contribution)]
        ):
            faults = payload.check([each for each in read if isinstance(each, Contribution)])
            self._checked |= {
                k: fault[:300] for k, fault in zip(sound, faults, strict=True) if fault
            }
        return {site: self._checked[key] for site, key in keys.items()}

    def _read(self, kind: str, author: Author) -> Contribution | str:
        try:
            contribution = self._store.read(
                documents.contribution_key(self.round, author, kind), Contribution
            )
        except Damaged as error:
            return str(error)[:300]
        is_own = contribution is not None and (contribution.site, contribution.kind) == (
            author.site,
            kind,
        )
        return (
            contribution
            if contribution is not None and is_own
            else "its offer is missing, or is not its own"
        )

    def _faults(self, kind: str) -> dict[str, str]:
        found = {e: self._checked.get((kind, self._come[kind][e][0])) for e in self.has_come(kind)}
        return {site: each for site, each in found.items() if isinstance(each, str)}

    def _sound(self, kind: str) -> set[str]:
        return set(self.has_come(kind)) - set(self._faults(kind))

    def _awaits_the_paused(self, kind: str) -> bool:
        """A quorum that only paused sites are missing from is waited for while they live."""
        sound, peers = self._sound(kind), self._peers
        if len(sound) >= self._terms.quorum:
            return False
        others = peers.heartbeats(site for site in peers.authors if site not in sound)
        alive = [
            e.state for site, e in others.items() if not peers.is_gone(site, self._terms.grace)
        ]
        return "paused" in alive and len(sound) + len(alive) >= self._terms.quorum

    def _is_ready(self, kind: str) -> bool:
        peers, grace = self._peers, self._terms.grace
        if len(self._sound(kind)) < self._terms.quorum:
            self._quorate_since.pop(kind, None)
            return False
        since = max(self._quorate_since.setdefault(kind, self._clock.now()), self._store.failed_at)
        awaited = {
            site: heartbeat
            for site, heartbeat in peers.heartbeats(
                set(peers.authors) - set(self.has_come(kind))
            ).items()
            if heartbeat.state not in ("joining", "paused", "left")
            and self._absent.get(site) != heartbeat.mark
        }
        # An upload takes as long as it takes; and a site that has finished waits for the rest.
        busy = (
            site
            for site, heartbeat in awaited.items()
            if kind != "change" or (heartbeat.state, heartbeat.round) == ("uploading", self.round)
        )
        waited = peers.looked_at - since
        patient = waited < self._store.timeout / 2 and any(
            not peers.is_gone(e, grace) for e in busy
        )
        if awaited and (waited < grace or patient):
            return False
        self._give_up_on(list(awaited))
        return True

    def _give_up_on(self, sites: Sequence[str]) -> None:
        self._absent |= {
            site: heartbeat.mark for site, heartbeat in self._peers.heartbeats(sites).items()
        }

    def _record(
        self,
        kind: str,
        parts: list[Contribution],
        mean: list[File] | None,
        refused: dict[str, str],
        passed_over: Sequence[str],
    ) -> Record:
        seen = {each.site: self._come[kind][each.site][1] for each in parts}
        size, count = self._last.unsaved if self._last else (0, 0)
        size += sum(each.size for each in mean or (f for part in parts for f in part.files))
        due = size >= self._terms.snapshot_bytes or count + 1 >= _MOST_REPLAYED
        able = [site for site in seen if site not in passed_over] or [self._me.site]
        # By the round's hash, since its number alone could fall to the same site each time.
        writer = able[(self.round * 2654435761 >> 16) % len(able)]
        due = due and not any(each.saving for each in parts)
        return Record(
            round=self.round,
            turns=turns_after(self._last) + (kind == "change"),
            kind="change" if kind == "change" else "model",
            leader=self._me.site,
            parts=parts if mean is None else [msgspec.structs.replace(e, files=[]) for e in parts],
            mean=mean,
            lateness={site: round(at - min(seen.values()), 3) for site, at in seen.items()},
            refused=refused,
            absent={
                site: mark
                for site, mark in self._absent.items()
                if site in self._peers.authors and site not in able
            },
            unsaved=(0, 0) if due else (size, count + 1),
            snapshot_by=writer if due else None,
        )

    def _situation(self, kind: str) -> str:
        sound, quorum = sorted(self._sound(kind)), self._terms.quorum
        faults = "".join(f"; {site} was left out: {e}" for site, e in self._faults(kind).items())
        state = "has no quorum" if len(sound) < quorum else "has not been closed"
        return f"round {self.round} {state}: of {quorum} needed, {', '.join(sound)} came{faults}"
