"""Going on from the last sound round, where a power cut has left a record or a part empty.

hsgd flushes what it writes, but earlier releases did not, and a disk may only pretend to. A round
keeps its one outcome all the same: nothing is overwritten, and the run is rewound past the gap.
"""

from __future__ import annotations

import logging
import time
from typing import NamedTuple

from msgspec.structs import replace

from hsgd.comm.store import keeping, naming, orders
from hsgd.comm.store.bucket import Damaged
from hsgd.comm.store.documents import Order, Record, Snapshot, next_round
from hsgd.comm.store.history import History, read_record
from hsgd.comm.store.presence import PeerTable
from hsgd.comm.store.store import Store

_log = logging.getLogger("hsgd")


class Gap(NamedTuple):
    """The first object that is empty and still needed.

    Attributes:
        sound: the state before its round, as a pin would describe it.
        end: the first round that has no record.
    """

    key: str
    sound: Snapshot
    end: int

    def __str__(self) -> str:
        return f"{self.key} is empty, as after a power cut"


def find(history: History) -> Gap | None:
    """Look for a gap after the newest snapshot that is whole. This fetches no tensors."""
    store, gap, end = history.store, None, history.end()
    try:
        if (state := _newest_whole(history)) is None:
            return None
        for round_ in range(next_round(state.last), end):
            if _is_empty(store, key := naming.record_key(round_)):
                gap = gap or Gap(key, state, end)
            elif (record := read_record(store, round_, history.run.id)) is None:
                break
            elif record.restores is not None:
                gap, state = None, replace(history.pin(record.restores), last=record)
            elif gap is None:
                empty = (key for key in _needed_keys(store, record) if _is_empty(store, key))
                if first := next(empty, None):
                    gap = Gap(first, state, end)
                state = Snapshot(state.files, record, [*state.replay, round_])
    except (Damaged, FileNotFoundError):  # That is some other damage, which the caller reports.
        return None
    return gap


def mend(history: History, site: str, grace: float) -> None:
    """Rewind the run past a gap, unless another site is alive and so may hold a later state.

    Sites that restart together may all call this. They then give one order, and one record wins.
    """
    store = history.store
    if (gap := find(history)) is None or _has_a_live_site(history, site, grace):
        return
    sound, round_ = gap.sound.last, next_round(gap.sound.last)
    store.write(naming.snapshot_key(round_, "pin"), gap.sound)
    blank = Record(round=0, turns=0, kind="control", leader=site, parts=[])
    last = replace(sound or blank, round=gap.end - 1)  # It stands in for the last of those lost.
    while True:
        pending = orders.pending_after(store, last)
        rewinds = [order.to for order in pending if order and order.verb == "rewind"]
        if rewinds[-1:] == [round_]:
            break
        key = naming.order_key(last.control.orders + len(pending))
        store.claim(key, Order("rewind", time.time(), to=round_))
    _log.warning("%s, so the run goes on from round %d", gap, round_)
    orders.commit(history, last, pending, site)


def _has_a_live_site(history: History, site: str, grace: float) -> bool:
    """Watch the sites that were last at work, until one beats or all have been silent."""
    store, peers = history.store, PeerTable(history.store, history.run.id)
    peers.look()
    beats, began = peers.heartbeats({*peers.authors} - {site}), store.clock.now()
    watched = {name: beat for name, beat in beats.items() if beat.state not in ("joining", "left")}
    while watched := {
        name: beat for name, beat in watched.items() if not peers.is_gone(name, grace)
    }:
        store.pause(waited := store.clock.now() - began, 1.0)
        peers.look()
        for name, beat in peers.heartbeats(watched).items():
            if beat.token != watched[name].token:  # It has been restarted too.
                del watched[name]
            elif beat != watched[name] or waited > store.timeout + grace:
                return True
    return False


def _newest_whole(history: History) -> Snapshot | None:
    for round_ in history.snapshot_index().snapshots:
        if keeping.is_whole(history, history.snapshot, round_):
            return history.snapshot(round_)
    return None


def _needed_keys(store: Store, record: Record) -> list[str]:
    """A slice that is missing can be made anew, but one that is empty cannot be replaced."""
    if not record.slices:
        return keeping.keys_of(record)
    folder = naming.folder("data", record.round)
    return [key for key in store.keys(folder) if key.startswith(f"{folder}/mean.")]


def _is_empty(store: Store, key: str) -> bool:
    try:
        return store.size(key) == 0
    except Damaged:  # Under a key, it is too short to hold anything.
        return True
