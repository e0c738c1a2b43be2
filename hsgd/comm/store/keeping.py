"""Which of a run's history stays in the store: the latest rounds, older snapshots, and pins.

Removing and pinning may happen at the same time, on different machines. So whoever removes first
announces that, and then looks for pins. Whoever pins first writes the pin, and then looks for such
an announcement. One of the two always sees the other.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence

from hsgd.comm.store import frames, naming
from hsgd.comm.store.bucket import Damaged
from hsgd.comm.store.documents import Record, Snapshot
from hsgd.comm.store.history import History, SnapshotIndex
from hsgd.comm.store.presence import PeerTable

#: The heartbeat of a site that has been gone for this many rounds is removed.
_FORGOTTEN_AFTER = 1000
#: A snapshot goes if the ages of its two neighbours are within this factor. They then about double.
_CLOSE_IN_AGE = 3


def thinned(older: Sequence[int], watermark: int, newest: int) -> list[int]:
    """Choose which of the ``older`` snapshots stay. They come newest first, and end with round 0.

    >>> thinned(range(98, -1, -1), watermark=99, newest=100)
    [97, 91, 73, 19, 0]
    """
    kept = [watermark]
    for at, following in zip(older, [*older[1:], None], strict=True):
        if following is None or newest - following > _CLOSE_IN_AGE * (newest - kept[-1]):
            kept.append(at)
    return kept[1:]


def tidy(history: History, peers: PeerTable, kept_rounds: int, grace: float) -> None:
    """Remove the rounds before the last two snapshots, and thin the older snapshots out.

    At least ``kept_rounds`` rounds before the newest snapshot stay, and all if a joining site may
    need them. The watermark is written first, so that a site which reads meanwhile can tell a
    removed round from one that is yet to come.
    """
    store, index = history.store, history.snapshot_index()
    peers.look()
    heartbeats = peers.heartbeats(peers.authors)
    joining = (site for site, heartbeat in heartbeats.items() if heartbeat.state == "joining")
    if any(not peers.is_gone(site, grace) for site in joining):
        return
    newest, *earlier = index.snapshots
    watermark = next((taken for taken in earlier if taken <= newest - kept_rounds), 0)
    if watermark <= index.watermark:
        return
    store.put(naming.snapshot_key(watermark, "floor"), b"{}")
    older = [taken for taken in (*earlier, *index.older) if taken < watermark]
    store.delete(
        [naming.snapshot_key(at) for at in {*older} - {*thinned(older, watermark, newest)}]
    )
    files, rounds = _needed(history, watermark)
    keys = [key for kind in ("rounds", "data") for key in store.keys(kind)]
    keys += [key for key in store.keys(naming.SNAPSHOTS) if key.endswith(".floor")]
    old = [
        key
        for key in keys
        if (at := naming.round_of(key)) is not None and at < watermark
        if at not in rounds or key.endswith(".floor")
    ]
    if not index.watermark:  # Founders that have died may have left files.
        old += [key for key in store.keys("start") if not key.endswith("/trial")]
    for site, heartbeat in heartbeats.items():
        if heartbeat.round < watermark - _FORGOTTEN_AFTER and peers.is_gone(site, grace):
            old.append(naming.heartbeat_key(peers.authors[site]))
    store.delete([key for key in old if key not in files])


def kept(history: History) -> list[int]:
    """List the rounds that have a snapshot or a pin, oldest first."""
    index = history.snapshot_index()
    # Whoever has written a snapshot or a pin too late takes it back, but may die before that. And
    # earlier releases have removed the first state.
    older = [at for at in index.older if is_whole(history, history.snapshot, at)]
    return sorted({*index.snapshots, *older, *(e for e in index.pins if has_whole_pin(history, e))})


def has_whole_pin(history: History, round_: int) -> bool:
    """Whether this round is pinned, and the store has all that the pin names."""
    return is_whole(history, history.pin, round_)


def pin(history: History, round_: int) -> bool:
    """Keep the state before this round for good. False if the store no longer leads to it.

    No tensor moves: the pin names a snapshot, and the rounds to replay on it.
    """
    store, index = history.store, history.snapshot_index()
    key = naming.snapshot_key(round_, "pin")
    if round_ in index.pins:
        if has_whole_pin(history, round_):
            return True
        store.delete([key])
    if (start := _start_for(index, round_)) is None:
        return False
    try:
        own = history.snapshot(start)
        for record in (records := history.records(range(start, round_))):
            if record.restores is None:
                own = Snapshot(own.files, record, [*own.replay, record.round])
            else:
                restored = history.pin(record.restores)
                own = Snapshot(restored.files, record, restored.replay)
    except Damaged:
        return False
    if len(records) < round_ - start:
        return False
    store.write(key, own)
    index = history.snapshot_index()
    is_safe = start in index.snapshots or (start == round_ and start in index.older)
    if not (is_pinned := is_safe and has_whole_pin(history, round_)):
        store.delete([key])
    return is_pinned


def _start_for(index: SnapshotIndex, round_: int) -> int | None:
    """Find the newest snapshot from which the records lead to this round."""
    if round_ in index.older:
        return round_
    return next((taken for taken in index.snapshots if taken <= round_), None)


def _needed(history: History, watermark: int) -> tuple[set[str], set[int]]:
    """List the files and the rounds that the base, the older snapshots and the pins consist of."""
    index, files, rounds = history.snapshot_index(), [*history.run.base], set[int]()
    taken = [at for at in (*index.snapshots, *index.older) if at < watermark]
    for read, numbers in ((history.snapshot, taken), (history.pin, index.pins)):
        for number in numbers:
            with contextlib.suppress(Damaged):  # It has just been removed, or is of no use.
                snapshot = read(number)
                files += snapshot.files
                rounds.update(snapshot.replay)
    return {file.key for file in files}, rounds


def is_whole(history: History, read: Callable[[int], Snapshot], round_: int) -> bool:
    """Whether the store has all that this round's snapshot or pin names, with the right sizes."""
    store = history.store
    try:
        snapshot = read(round_)
        records, files = history.records(snapshot.replay), snapshot.files
        sizes = store.clock.together([functools.partial(store.size, file.key) for file in files])
    except (FileNotFoundError, Damaged):
        return False
    needed = {key for record in records for key in keys_of(record)}
    folders = sorted({key.rpartition("/")[0] for key in needed})
    listed = store.clock.together([functools.partial(store.keys, folder) for folder in folders])
    has_rounds = len(records) == len(snapshot.replay) and not needed.difference(*listed)
    return has_rounds and sizes == [file.size for file in files]


def keys_of(record: Record) -> list[str]:
    """List the files from which a round can be replayed. Its slices can be made from these."""
    edits = [file.key for part in record.parts for file in part.edits]
    if record.mean is not None:
        return edits + [file.key for file in record.mean]
    streams = [stream for part in record.parts for stream in part.streams]
    keys = [frames.file_key(e, at) for e in streams for at in range(len(frames.file_spans(e)))]
    return edits + keys + [file.key for part in record.parts for file in part.files]
