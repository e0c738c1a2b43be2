"""What a run leaves in the store: its description, a record of each round, and snapshots.

A site reads these to catch up with the others, and removes them once they are no longer needed.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import msgspec

from hsgd.comm.store import documents
from hsgd.comm.store.bucket import Damaged
from hsgd.comm.store.documents import Beginning, Record, RunSpec, Snapshot, next_round
from hsgd.comm.store.presence import PeerTable
from hsgd.comm.store.store import Store
from hsgd.errors import SyncError

#: The heartbeat of a site that has been gone for this many rounds is removed.
_FORGOTTEN_AFTER = 1000
_RECORDS_AT_ONCE = 16
_EMPTIED = (
    "the store's place was emptied or reused while a site was training there. Stop all sites, and "
    "give each run a place of its own"
)


class SnapshotIndex(NamedTuple):
    """Which part of a run's history the store still has.

    Attributes:
        watermark: the rounds before this one have been removed. A record found there was written by
            a site that slept through the removal, and counts for nothing.
        snapshots: for each snapshot, the round before which it was taken, newest first.
    """

    watermark: int
    snapshots: list[int]


def read_run(store: Store) -> RunSpec | None:
    """Read the run's description, or return ``None`` if no site has started a run in this store."""
    if (found := store.read(documents.RUN, dict[str, Any])) is None:
        return None
    if (version := found.get("version")) not in (1, documents.VERSION):
        raise SyncError(
            f"the store has format {str(version)[:20]}, but this hsgd reads up to "
            f"{documents.VERSION}: upgrade hsgd"
        )
    try:
        run = msgspec.convert(found, RunSpec)
    except msgspec.ValidationError as error:
        raise Damaged(f"{documents.RUN} is damaged: {error}") from None
    beginning = store.read(documents.BEGINNING, Beginning)
    return beginning.run if beginning and beginning.run and beginning.run.id == run.id else run


def read_record(store: Store, round_: int, run: str) -> Record | None:
    """Read a round's record, or return ``None`` if it is not committed yet or has been removed."""
    record = store.read(key := documents.record_key(round_), Record)
    if record is not None and record.round != round_:
        raise Damaged(f"{key} is damaged: it is of round {record.round}")
    if record is not None and record.run not in ("", run):
        raise SyncError(f"{key} is of another run: {_EMPTIED}")
    return record


def require_conditional_puts(store: Store, token: str) -> None:
    """Create one key twice, and raise ``SyncError`` if the store accepts both.

    The protocol relies on only one site being able to write a round's record.
    """
    key = f"start/{token}/trial"
    store.create(key, b"first")
    honoured = not store.create(key, b"second")
    store.delete([key])
    if not honoured:
        raise SyncError(
            "the store does not honour conditional puts (If-None-Match), so a round could have two "
            "outcomes. Use one that does"
        )


def found(store: Store, own: RunSpec) -> RunSpec:
    """Start a run with the description ``own``, and return the description that the store then has.

    If another site was quicker, that is the other's, and the files uploaded for ``own`` are
    removed.
    """
    run = store.claim(documents.RUN, own)
    if run.id != own.id:
        store.delete(list(store.keys(f"start/{own.id}")))
    return run


class History:
    """Reads a run's snapshots and records, and removes the old ones."""

    def __init__(self, store: Store, run: RunSpec) -> None:
        self._store, self.run, self._peers = store, run, PeerTable(store, run.id)
        self._is_marked = False

    def mark(self) -> None:
        """Put the run's id beside its snapshots, and from now on expect it in every listing."""
        self._store.put(documents.run_marker_key(self.run.id), b"{}")
        self._is_marked = True

    def snapshot_index(self) -> SnapshotIndex:
        """List the snapshots that can be loaded. The run's first state counts as round 0's."""
        keys = self._store.keys(documents.SNAPSHOTS)
        if self._is_marked and documents.run_marker_key(self.run.id) not in keys:
            raise SyncError(f"the store no longer holds this site's run: {_EMPTIED}")
        rounds = [(at, key) for key in keys if (at := documents.round_of(key)) is not None]
        watermark = max((at for at, key in rounds if key.endswith(".floor")), default=0)
        taken = {0, *(at for at, key in rounds if key.endswith(".json"))}
        return SnapshotIndex(
            watermark, sorted((at for at in taken if at >= watermark), reverse=True)
        )

    def snapshot(self, round_: int) -> Snapshot:
        """Read the document of the snapshot taken before this round, or raise ``Damaged``."""
        key = documents.snapshot_key(round_)
        snapshot = self._store.read(key, Snapshot) if round_ else self.run.start
        if snapshot is None or next_round(snapshot.last) != round_:
            raise Damaged(f"{key} is missing, or of another round")
        if snapshot.last is not None and snapshot.last.run not in ("", self.run.id):
            raise Damaged(f"{key} is of another run")
        return snapshot

    def follow(
        self,
        last: Record | None,
        has_state: bool,
        load: Callable[[Snapshot], object],
        replay: Callable[[list[Record]], object],
    ) -> Record | None:
        """Bring the caller up to date with the run, and return the newest record.

        If the caller ``has_state``, that is the state after ``last``, and the later records are
        passed to ``replay``. First it must ``load`` a snapshot if it has no state, if its next
        record has been removed, or if it is two snapshots or more behind. Whenever something turns
        out to be damaged, it starts over from the newest snapshot that it has not tried.
        """
        began, faults, tried = self._store.clock.now(), list[str](), set[int]()
        while True:
            index, at = self.snapshot_index(), next_round(last)
            newer = sum(taken > at for taken in index.snapshots)
            try:
                if not has_state or at < index.watermark or (newer > 1 and not tried):
                    at = next((taken for taken in index.snapshots if taken not in tried), -1)
                    if at < 0:
                        raise SyncError(f"no snapshot leads to the present: {'; '.join(faults)}")
                    tried.add(at)
                    load(snapshot := self.snapshot(at))
                    last, began = snapshot.last, self._store.clock.now()
                for records in self._records_from(at):
                    replay(records)
                    last = records[-1]
                    if self._store.clock.now() - began > self._store.timeout:
                        raise SyncError(
                            f"this site has not caught up in {self._store.timeout:g} s: its link "
                            "may be too slow to fetch rounds as fast as the others hold them"
                        )
                if has_state := self.snapshot_index().watermark <= at:
                    return last
            except Damaged as error:
                has_state, faults = False, [*faults[-2:], str(error)]

    def tidy(self, kept_rounds: int, grace: float) -> None:
        """Remove what is older than the last two snapshots, unless a joining site may need it.

        At least ``kept_rounds`` rounds before the newest snapshot stay. The watermark is written
        first, so that a site which reads meanwhile can tell a removed round from one that is yet to
        come.
        """
        store, peers, index = self._store, self._peers, self.snapshot_index()
        peers.look()
        heartbeats = peers.heartbeats(peers.authors)
        joining = (site for site, heartbeat in heartbeats.items() if heartbeat.state == "joining")
        if any(not peers.is_gone(site, grace) for site in joining):
            return
        newest, *older = index.snapshots
        watermark = next((taken for taken in older if taken <= newest - kept_rounds), 0)
        if watermark <= index.watermark:
            return
        store.put(documents.snapshot_key(watermark, "floor"), b"{}")
        keys = [key for kind in ("rounds", "data", documents.SNAPSHOTS) for key in store.keys(kind)]
        old = [
            key for key in keys if (at := documents.round_of(key)) is not None and at < watermark
        ]
        if not index.watermark:  # the first state, and what founders that died have left
            old += set(store.keys("start")) - {file.key for file in self.run.base}
        for site, heartbeat in heartbeats.items():
            if heartbeat.round < watermark - _FORGOTTEN_AFTER and peers.is_gone(site, grace):
                old.append(documents.heartbeat_key(peers.authors[site]))
        store.delete([key for key in old if not key.endswith("/trial")])

    def _records_from(self, first: int) -> Iterator[list[Record]]:
        """Yield the records from round ``first`` on, in batches that are fetched side by side.

        It stops at the first incomplete batch. Nobody waits for a joining site, so that site does
        not chase the newest record.
        """
        for start in itertools.count(first, _RECORDS_AT_ONCE):
            rounds = range(start, start + _RECORDS_AT_ONCE)
            asked = [functools.partial(read_record, self._store, at, self.run.id) for at in rounds]
            if found := list(itertools.takewhile(bool, self._store.clock.together(asked))):
                yield found
            if len(found) < len(rounds):
                return
