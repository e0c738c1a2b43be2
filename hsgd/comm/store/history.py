"""What a run leaves in the store: its description, a record of each round, and snapshots.

A site reads these to catch up with the others. ``keeping.py`` says which of them stay.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import msgspec

from hsgd.comm.store import documents, naming
from hsgd.comm.store.bucket import Damaged
from hsgd.comm.store.documents import Beginning, Record, RunSpec, Snapshot, next_round
from hsgd.comm.store.store import Store
from hsgd.errors import SyncError

_RECORDS_AT_ONCE = 16
_EMPTIED = (
    "the store's place was emptied or reused while a site was training there. Stop all sites, and "
    "give each run a place of its own"
)

Load = Callable[[Snapshot], object]
Replay = Callable[[list[Record]], object]


class BrokenHistory(SyncError):
    """Every way from a snapshot to the newest round passes through something damaged."""


class SnapshotIndex(NamedTuple):
    """Which part of a run's history the store still has.

    Attributes:
        watermark: the rounds before this one have been removed. A record found there was written by
            a site that slept through the removal, and counts for nothing.
        snapshots: for each snapshot, the round before which it was taken, newest first. Those
            below the watermark are ``older``: they can be loaded, but lead nowhere.
        pins: the rounds that the owner has pinned.
    """

    watermark: int
    snapshots: list[int]
    older: list[int]
    pins: list[int]


def read_run(store: Store) -> RunSpec | None:
    """Read the run's description, or return ``None`` if no site has started a run in this store."""
    if (found := store.read(naming.RUN, dict[str, Any])) is None:
        return None
    if (version := found.get("version")) not in (1, documents.VERSION):
        raise SyncError(
            f"the store has format {str(version)[:20]}, but this hsgd reads up to "
            f"{documents.VERSION}: upgrade hsgd"
        )
    try:
        run = msgspec.convert(found, RunSpec)
    except msgspec.ValidationError as error:
        raise Damaged(f"{naming.RUN} is damaged: {error}") from None
    beginning = store.read(naming.BEGINNING, Beginning)
    return beginning.run if beginning and beginning.run and beginning.run.id == run.id else run


def read_record(store: Store, round_: int, run: str) -> Record | None:
    """Read a round's record, or return ``None`` if it is not committed yet or has been removed."""
    record = store.read(key := naming.record_key(round_), Record)
    if record is not None and record.round != round_:
        raise Damaged(f"{key} is damaged: it is of round {record.round}")
    if record is not None and record.restores is not None and record.restores > round_:
        raise Damaged(f"{key} is damaged: it restores a later round")
    if record is not None and record.run not in ("", run):
        raise SyncError(f"{key} is of another run: {_EMPTIED}")
    return record


def require_conditional_puts(store: Store, token: str) -> None:
    """Create one key twice, and raise ``SyncError`` if the store accepts both.

    The protocol relies on only one site being able to write a round's record.
    """
    key = f"start/{token}{naming.TRIAL}"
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
    run = store.claim(naming.RUN, own)
    if run.id != own.id:
        store.delete(list(store.keys(f"start/{own.id}")))
    return run


class History:
    """Reads a run's snapshots and records."""

    def __init__(self, store: Store, run: RunSpec) -> None:
        self.store, self.run = store, run
        self._is_marked = False

    def mark(self) -> None:
        """Put the run's id beside its snapshots, and from now on expect it in every listing."""
        self.store.put(naming.run_marker_key(self.run.id), b"{}")
        self._is_marked = True

    def require_marked(self) -> None:
        """Raise ``SyncError`` if the store has lost the run since ``mark``."""
        try:
            self.store.size(naming.run_marker_key(self.run.id))
        except FileNotFoundError:
            self.snapshot_index()

    def snapshot_index(self) -> SnapshotIndex:
        """List the snapshots that can be loaded. The run's first state counts as round 0's."""
        keys = self.store.keys(naming.SNAPSHOTS)
        if self._is_marked and naming.run_marker_key(self.run.id) not in keys:
            raise SyncError(f"the store no longer holds this site's run: {_EMPTIED}")
        rounds = [(at, key) for key in keys if (at := naming.round_of(key)) is not None]
        watermark = max((at for at, key in rounds if key.endswith(".floor")), default=0)
        taken = sorted({0, *(at for at, key in rounds if key.endswith(".json"))}, reverse=True)
        return SnapshotIndex(
            watermark,
            snapshots=[at for at in taken if at >= watermark],
            older=[at for at in taken if at < watermark],
            pins=sorted(at for at, key in rounds if key.endswith(".pin")),
        )

    def snapshot(self, round_: int) -> Snapshot:
        """Read the document of the snapshot taken before this round, or raise ``Damaged``."""
        return self._read(round_, naming.snapshot_key(round_)) if round_ else self.run.start

    def pin(self, round_: int) -> Snapshot:
        """Read the document that pins the state before this round, or raise ``Damaged``."""
        return self._read(round_, naming.snapshot_key(round_, "pin"))

    def restore(self, snapshot: Snapshot, load: Load, replay: Replay) -> None:
        """Bring the caller to the state of a snapshot or a pin, or raise ``Damaged``."""
        load(snapshot)
        for at in range(0, len(snapshot.replay), _RECORDS_AT_ONCE):
            rounds = snapshot.replay[at : at + _RECORDS_AT_ONCE]
            if len(records := self.records(rounds)) < len(rounds):
                raise Damaged(f"the record of round {rounds[len(records)]} is missing")
            self._replay(records, load, replay)

    def records(self, rounds: Iterable[int]) -> list[Record]:
        """Read these rounds' records side by side, up to the first that is missing."""
        asked = [functools.partial(read_record, self.store, at, self.run.id) for at in rounds]
        return list(itertools.takewhile(bool, self.store.clock.together(asked)))

    def newest(self, known: Record | None = None) -> Record | None:
        """Read the newest record, and no tensors. It is quicker if an earlier one is ``known``."""
        if known is not None and not self.has_passed(known):
            return known
        return self.follow(known, known is not None, lambda _: None, lambda _: None)

    def end(self) -> int:
        """Number the round after the newest record, by a listing alone."""
        keys = (key for key in self.store.keys("rounds") if key.endswith(naming.RECORD))
        return max((at + 1 for at in map(naming.round_of, keys) if at is not None), default=0)

    def has_passed(self, last: Record | None) -> bool:
        """Whether the round after this record is over."""
        round_ = next_round(last)
        return bool(self.records([round_])) or self.snapshot_index().watermark > round_

    def has_gone_on(self, last: Record | None) -> bool:
        """Whether a site has trained for the round after this record, or that round is over."""
        round_ = next_round(last)
        keys = self.store.keys(naming.folder("rounds", round_))
        kinds = {found[1] for found in map(naming.author_of, keys) if found}
        is_begun = bool(kinds & {"change", "pass"}) or naming.record_key(round_) in keys
        return is_begun or self.snapshot_index().watermark > round_

    def follow(
        self, last: Record | None, has_state: bool, load: Load, replay: Replay
    ) -> Record | None:
        """Bring the caller up to date with the run, and return the newest record.

        If the caller ``has_state``, that is the state after ``last``, and the later records with
        parts go to ``replay``. First it must ``load`` a snapshot if it has no state, if its next
        record has been removed, or if it is two snapshots or more behind. Whenever something turns
        out to be damaged, it starts over from the newest snapshot that it has not tried, and at
        last from the newest rewind, which needs no state.
        """
        rewinds, behind = self._last_rewind(), math.inf
        began, faults, tried = self.store.clock.now(), list[str](), set[int]()
        while True:
            index, at = self.snapshot_index(), next_round(last)
            newer = sum(taken > at for taken in index.snapshots)
            try:
                if not has_state or at < index.watermark or (newer > 1 and not tried):
                    at = next((taken for taken in index.snapshots if taken not in tried), -1)
                    if at >= 0:
                        tried.add(at)
                        load(snapshot := self.snapshot(at))
                        last, began = snapshot.last, self.store.clock.now()
                    elif (at := next(rewinds, -1)) < 0:
                        said = "; ".join(faults)
                        raise BrokenHistory(f"no snapshot leads to the present: {said}")
                for records in self._records_from(at):
                    self._replay(records, load, replay)
                    last = records[-1]
                    if self.store.clock.now() - began > self.store.timeout:
                        behind, began = self._gained(last, behind), self.store.clock.now()
                if has_state := self.snapshot_index().watermark <= at:
                    return last
            except Damaged as error:
                has_state, faults = False, [*faults[-2:], str(error)]

    def _gained(self, last: Record, behind: float) -> int:
        """Count the rounds still to fetch. A slow link may take its time while they get fewer."""
        if (left := self.end() - next_round(last)) >= max(behind, _RECORDS_AT_ONCE):
            raise SyncError(
                f"this site has not caught up, and has gained nothing in {self.store.timeout:g} s: "
                "its link is too slow to fetch rounds as fast as the others hold them"
            )
        return left

    def _last_rewind(self) -> Iterator[int]:
        """Yield the round of the newest record that rewinds, if any. It looks only when asked."""
        for round_ in reversed(range(self.snapshot_index().watermark, self.end())):
            with contextlib.suppress(Damaged):
                if any(record.restores is not None for record in self.records([round_])):
                    yield round_
                    return

    def _replay(self, records: list[Record], load: Load, replay: Replay) -> None:
        """A rewind replaces the state, so the records before it need not be replayed."""
        for at, record in reversed([*enumerate(records)]):
            if record.restores is not None:
                self.restore(self.pin(record.restores), load, replay)
                records = records[at:]
                break
        if with_parts := [record for record in records if record.parts]:
            replay(with_parts)

    def _read(self, round_: int, key: str) -> Snapshot:
        snapshot = self.store.read(key, Snapshot)
        if snapshot is None or next_round(snapshot.last) != round_:
            raise Damaged(f"{key} is missing, or of another round")
        if snapshot.last is not None and snapshot.last.run not in ("", self.run.id):
            raise Damaged(f"{key} is of another run")
        if any(at >= round_ for at in snapshot.replay):  # Restoring it might never end.
            raise Damaged(f"{key} is damaged: it names later rounds")
        return snapshot

    def _records_from(self, first: int) -> Iterator[list[Record]]:
        """Yield the records from round ``first`` on, in batches that are fetched side by side.

        It stops at the first incomplete batch. Nobody waits for a joining site, so that site does
        not chase the newest record.
        """
        for start in itertools.count(first, _RECORDS_AT_ONCE):
            rounds = range(start, start + _RECORDS_AT_ONCE)
            if found := self.records(rounds):
                yield found
            if len(found) < len(rounds):
                return
