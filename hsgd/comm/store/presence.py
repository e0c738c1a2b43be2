"""Who is there: a site's own heartbeat, and what it sees of the others'."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Iterable
from typing import Any

import msgspec

from hsgd.comm.store import documents, naming
from hsgd.comm.store.bucket import Damaged
from hsgd.comm.store.documents import Author, Heartbeat, Record, next_round
from hsgd.comm.store.store import Store
from hsgd.errors import MismatchError, SyncError

#: The least that a site is watched before another takes its name.
_LEAST_WATCH = 1.5
#: A beat and an announcement may still be on their way when their site dies.
_POSTHUMOUS_WRITES = 2
#: One beat may be lost, and the next be late.
SILENT_AFTER_BEATS = 2.4
#: A silent leader or holder is passed over after this share of a grace. The rest is for its work.
TAKE_OVER = 0.6


def beat_for(grace: float) -> float:
    """Choose the seconds between a site's heartbeats, so that a grace spans several."""
    return min(max(grace / 4, 0.02), 5.0)


def works_after(last: Record | None, heartbeats: Iterable[Heartbeat]) -> bool:
    """Whether any of these sites has taken steps for the round after this record."""
    return any(beat.has_work and beat.round == next_round(last) for beat in heartbeats)


class PeerTable:
    """What one site knows of the others: the newest job of each name, and when it last beat.

    A listing shows whose heartbeat has changed. The heartbeats themselves are read on demand.

    Attributes:
        jobs: the newest under each name, and ``authors`` the same without the combiner.
    """

    def __init__(self, store: Store, run: str) -> None:
        self._store, self._run = store, run
        # By job: its heartbeat's ticks, since when they have stood, and whether they have moved.
        self._ticks: dict[Author, tuple[int, float, bool]] = {}
        self.jobs: dict[str, Author] = {}
        self.authors: dict[str, Author] = {}
        self.looked_at = float("-inf")
        self._tags: dict[Author, tuple[str, float]] = {}
        self._beating = set[Author]()
        self._heartbeats: dict[Author, tuple[str, Heartbeat | None]] = {}

    def look(self) -> None:
        """List the heartbeats again."""
        began, listed = self._store.clock.now(), self._store.keys(naming.HEARTBEATS)
        named = ((naming.author_of(key), tag) for key, tag in listed.items())
        tags, now = {found[0]: tag for found, tag in named if found}, self._store.clock.now()
        self.jobs, self.looked_at = {each.site: each for each in sorted(tags)}, began
        self.authors = {site: job for site, job in self.jobs.items() if site != documents.COMBINER}
        changed = {each for each, tag in tags.items() if self._tags.get(each, (tag,))[0] != tag}
        self._beating = (self._beating | changed) & tags.keys()
        self._tags = {
            each: self._tags[each] if self._tags.get(each, ("",))[0] == tag else (tag, now)
            for each, tag in tags.items()
        }
        self._ticks = {each: known for each, known in self._ticks.items() if each in tags}
        self._heartbeats = {each: known for each, known in self._heartbeats.items() if each in tags}

    def heartbeats(self, sites: Iterable[str]) -> dict[str, Heartbeat]:
        """Return the heartbeats of those of these sites that have one which can be read."""
        authors = [self.jobs[site] for site in sites if site in self.jobs]
        stale = [e for e in authors if self._heartbeats.get(e, ("",))[0] != self._tags[e][0]]
        self._store.clock.together([functools.partial(self._read, author) for author in stale])
        return {author.site: beat for author in authors if (beat := self._heartbeats[author][1])}

    def silence(self, site: str) -> float:
        """Say for how long a site has been seen not to beat. An outage of ours does not count."""
        return self.looked_at - max(self._tags[self.jobs[site]][1], self._store.failed_at)

    def has_beaten(self, site: str) -> bool:
        """Whether a site's heartbeat has been seen to change, and so is not one left behind."""
        return self.jobs.get(site) in self._beating

    def is_gone(self, site: str, grace: float) -> bool:
        """Whether a site has left, or has been silent for a grace and for over two beats."""
        heartbeat = self.heartbeats([site]).get(site)
        if heartbeat is None or heartbeat.state == "left":
            return True
        return self.silence(site) >= max(grace, SILENT_AFTER_BEATS * heartbeat.beat_seconds)

    def is_stepping(self, site: str, patience: float, surely: bool = False) -> bool:
        """Whether a site has shown progress within ``patience`` seconds, or three of its steps.

        Unless we must know ``surely``, one that we have not watched for so long counts as well.
        """
        if (beat := self.heartbeats([site]).get(site)) is None:
            return False
        _, since, has_moved = self._ticks[self.jobs[site]]
        stood = self.looked_at - max(since, self._store.failed_at)
        limit = max(
            patience,
            3 * beat.step_seconds + beat.beat_seconds,
            SILENT_AFTER_BEATS * beat.beat_seconds,
        )
        return stood < limit and (has_moved or not surely)

    def _read(self, author: Author) -> None:
        self._heartbeats[author] = self._tags[author][0], None
        with contextlib.suppress(Damaged):
            found = self._store.read(naming.heartbeat_key(author), Heartbeat)
            # A job of a run that was deleted here may beat on for a while.
            if found is not None and found.run in ("", self._run):
                self._heartbeats[author] = self._tags[author][0], found
                if (known := self._ticks.get(author)) is None or known[0] != found.ticks:
                    self._ticks[author] = found.ticks, self._store.clock.now(), known is not None


class Presence:
    """This site's heartbeat. Constructing it takes the name, and starts the beating."""

    def __init__(self, store: Store, site: str, heartbeat: Heartbeat) -> None:
        self._store, self.heartbeat, peers = store, heartbeat, PeerTable(store, heartbeat.run)
        self._moved_at = store.clock.now()
        peers.look()
        before, began = peers.jobs.get(site), store.clock.now()
        taken = MismatchError(f"a live site in this run is named {site!r} already")
        last, changes = peers.heartbeats([site]).get(site), 0
        # The watch is as long as it must be, however short the timeout.
        watch = (_POSTHUMOUS_WRITES + 1) * max(_LEAST_WATCH, 3 * last.beat_seconds) if last else 0
        # A live one goes on beating while we watch. A dead one's heartbeat comes to rest.
        while last and not peers.is_gone(site, _LEAST_WATCH):
            if (waited := store.clock.now() - began) > store.timeout + watch:
                raise SyncError(
                    f"after {waited:.0f} s, the store still does not show whether the job that "
                    f"has the name {site!r} is alive. Try again, or give this site another name"
                )
            store.pause(waited, last.beat_seconds)
            peers.look()
            if (now := peers.heartbeats([site]).get(site)) and now != last and now.state != "left":
                last, changes = now, changes + 1
                if changes > _POSTHUMOUS_WRITES or peers.jobs[site] != before:
                    raise taken
        self.author = Author(site, 0 if before is None else before.job + 1)
        self._key = naming.heartbeat_key(self.author)
        if store.claim(self._key, heartbeat).token != heartbeat.token:
            raise taken
        store.delete([naming.heartbeat_key(before)] if before else [])
        store.clock.spawn(self._keep_beating)

    def note(self, **changes: Any) -> None:
        """Change fields of the heartbeat, for the next beat to carry."""
        self._moved_at = self._store.clock.now()
        for name, value in changes.items():
            if self.heartbeat.state != "left":
                setattr(self.heartbeat, name, value)

    def announce(self, **changes: Any) -> None:
        """Change them, and write at once; again, if a beat that was under way overtakes this."""
        self.note(**changes)
        self._write()

    def leave(self) -> None:
        """Say, in one attempt, that this site has left."""
        self._store.closed = True  # No request is tried again from now on.
        with contextlib.suppress(SyncError):
            self.announce(state="left")

    def _write(self) -> None:
        while True:
            self.heartbeat.beats += 1
            stood = self._store.clock.now() - self._moved_at
            is_stuck = self.heartbeat.state == "training" and stood > self._store.timeout
            written = msgspec.structs.replace(self.heartbeat, time=time.time(), is_stuck=is_stuck)
            self._store.write(self._key, written)
            if written.beats == self.heartbeat.beats or written.state == self.heartbeat.state:
                return

    def _keep_beating(self) -> None:
        clock, due = self._store.clock, self._store.clock.now()
        while True:
            due = max(due + self.heartbeat.beat_seconds, clock.now())
            clock.sleep(max(due - clock.now(), 0))
            if self._store.closed:
                return
            with contextlib.suppress(SyncError):  # A round will report it.
                self._write()
