"""What a run leaves in the store: its founding, records and snapshots, and their removal."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import msgspec

from hsgd.comm.store import documents
from hsgd.comm.store.bucket import Damaged
from hsgd.comm.store.documents import Record, RunSpec, Snapshot, next_round
from hsgd.comm.store.presence import PeerTable
from hsgd.comm.store.store import Store
from hsgd.errors import SyncError

#: A site that has been gone for so many rounds is forgotten.
_FORGOTTEN_AFTER = 1000
_RECORDS_AT_ONCE = 16


class SnapshotIndex(NamedTuple):
    """Rounds before ``watermark`` are removed. A record found there was written by a site that had
    slept through that, and counts for nothing.
    """

    watermark: int
    #: The rounds before which they were taken, newest first.
    snapshots: list[int]


def read_run(store: Store) -> RunSpec | None:
    if (found := store.read(documents.RUN, dict[str, Any])) is None:
        return None
    if (version := found.get("version")) != documents.VERSION:
        raise SyncError(
            f"the store has format {str(version)[:20]}, but this hsgd reads {documents.VERSION}: "
            "upgrade hsgd"
        )
    try:
        return msgspec.convert(found, RunSpec)
    except msgspec.ValidationError as error:
        raise Damaged(f"{documents.RUN} is damaged: {error}") from None


def read_record(store: Store, round_: int) -> Record | None:
    record = store.read(key := documents.record_key(round_), Record)
    if record is not None and record.round != round_:
        raise Damaged(f"{key} is damaged: it is of round {record.round}")
    return record


def require_conditional_puts(store: Store, token: str) -> None:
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
    """The run: ``own``, unless another site was quicker."""
    began = store.clock.now()
    while (run := store.write_once(documents.RUN, own)) is None:
        if store.clock.now() - began > store.timeout:
            raise SyncError(f"the store neither takes {documents.RUN} nor shows one")
        store.pause(store.clock.now() - began, 1.0)
    if run.id != own.id:
        store.delete(list(store.keys(f"start/{own.id}")))
    return run


class History:
    def __init__(self, store: Store, run: RunSpec) -> None:
        self._store, self._run, self._peers = store, run, PeerTable(store)

    def snapshot_index(self) -> SnapshotIndex:
        keys = self._store.keys(documents.SNAPSHOTS)
        rounds = [(at, key) for key in keys if (at := documents.round_of(key)) is not None]
        watermark = max((at for at, key in rounds if key.endswith(".floor")), default=0)
        taken = {0, *(at for at, key in rounds if key.endswith(".json"))}
        return SnapshotIndex(
            watermark, sorted((at for at in taken if at >= watermark), reverse=True)
        )

    def snapshot(self, round_: int) -> Snapshot:
        key = documents.snapshot_key(round_)
        snapshot = self._store.read(key, Snapshot) if round_ else self._run.start
        if snapshot is None or next_round(snapshot.last) != round_:
            raise Damaged(f"{key} is missing, or of another round")
        return snapshot

    def follow(
        self,
        last: Record | None,
        has_state: bool,
        load: Callable[[Snapshot], object],
        replay: Callable[[list[Record]], object],
    ) -> Record | None:
        """From the state after ``last``, if it ``has_state``, to the run's newest record."""
        began, faults, tried = self._store.clock.now(), list[str](), set[int]()
        while True:
            snapshot_index, at = self.snapshot_index(), next_round(last)
            older = sum(each > at for each in snapshot_index.snapshots)
            try:
                if not has_state or at < snapshot_index.watermark or (older > 1 and not tried):
                    if (
                        at := next((e for e in snapshot_index.snapshots if e not in tried), -1)
                    ) < 0:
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
        """Remove what is older than the last two snapshots, unless a joining site may need it."""
        store, peers, snapshot_index = self._store, self._peers, self.snapshot_index()
        peers.look()
        heartbeats = peers.heartbeats(peers.authors)
        if any(e.state == "joining" and not peers.is_gone(n, grace) for n, e in heartbeats.items()):
            return
        newest, *older = snapshot_index.snapshots
        watermark = next((each for each in older if each <= newest - kept_rounds), 0)
        if watermark <= snapshot_index.watermark:
            return
        store.put(documents.snapshot_key(watermark, "floor"), b"{}")
        keys = [key for each in ("rounds", "data", documents.SNAPSHOTS) for key in store.keys(each)]
        old = [
            key for key in keys if (at := documents.round_of(key)) is not None and at < watermark
        ]
        if not snapshot_index.watermark:  # the first state, and what founders that died have left
            old += set(store.keys("start")) - {each.key for each in self._run.base}
        for site, heartbeat in heartbeats.items():
            if heartbeat.round < watermark - _FORGOTTEN_AFTER and peers.is_gone(site, grace):
                old.append(documents.heartbeat_key(peers.authors[site]))
        store.delete([key for key in old if not key.endswith("/trial")])

    def _records_from(self, first: int) -> Iterator[list[Record]]:
        """Several at a time. Nobody waits for a joining site, so it does not chase the newest."""
        for start in itertools.count(first, _RECORDS_AT_ONCE):
            rounds = range(start, start + _RECORDS_AT_ONCE)
            asked = [functools.partial(read_record, self._store, each) for each in rounds]
            if found := list(itertools.takewhile(bool, self._store.clock.together(asked))):
                yield found
            if len(found) < len(rounds):
                return
