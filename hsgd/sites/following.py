"""Bringing a site's shared state up to the run's newest round, on all of its ranks."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from hsgd.comm.store.documents import Record, Snapshot, next_round
from hsgd.comm.store.fetcher import Fetcher
from hsgd.comm.store.member import Member
from hsgd.comm.store.store import Store
from hsgd.comm.store.tables import Tables
from hsgd.sites.payload import RankPayload
from hsgd.sites.site import Site
from hsgd.sites.state import SharedState
from hsgd.sites.transfer import SlicesOnRanks

#: Rounds are fetched side by side while they add up to no more than this.
_FETCHED_BYTES = 2**26


def follow_history(
    site: Site, shared: SharedState, last: Record | None, has_state: bool, step: int
) -> list[Record]:
    """Load a snapshot if need be, and replay the records after it. Collective.

    Return the records after ``last`` that the state has passed through, in order. A snapshot counts
    as the record that it was taken after.
    """
    store, dispatch = site.store, site.dispatch
    passed, fetched = list[Record | None](), list[tuple[Record, RankPayload]]()

    def load(snapshot: Snapshot) -> None:
        shared.load(store, snapshot.files)
        passed.append(snapshot.last)

    def fetch(records: list[Record]) -> None:
        fetched[:] = opened(shared, store, site.tables, records)

    def missing(at: int) -> list[int]:
        return fetched[at][1].missing()

    def close_slices() -> None:
        for _, payload in fetched:
            if payload.slices is not None:
                payload.close_slices()

    def replay() -> None:
        while fetched:
            record, payload = fetched.pop(0)
            shared.replay(record, payload)
            passed.append(record)

    def replay_on_all(records: list[Record]) -> None:
        for batch in in_batches(records):
            replay_batch(batch)

    def replay_batch(records: list[Record]) -> None:
        # All ranks fetch before any replays, since shards take a flat spectrum's step together.
        dispatch.on_all(fetch, records)
        for at, (record, payload) in enumerate(fetched):
            if site.member is not None and payload.slices is not None:
                ask = functools.partial(dispatch.on_all, missing, at)
                site.member.complete(SlicesOnRanks(site, payload, ask), record)
        dispatch.on_all(close_slices)
        dispatch.on_all(replay)

    def lead(member: Member) -> Record | None:
        load_on_all = functools.partial(dispatch.on_all, load)
        return member.catch_up(last, has_state, load_on_all, replay_on_all)

    passed.append(
        site.run(step, lead, Record | None, shared=[load, fetch, missing, close_slices, replay])
    )
    # A rewind, or an older snapshot, leads through rounds that the site has heard already.
    new = {each.round: each for each in passed if each and each.round >= next_round(last)}
    return [new[round_] for round_ in sorted(new)]


def in_batches(records: list[Record]) -> list[list[Record]]:
    """Cut records into batches that are small enough to be fetched before any is replayed."""
    largest = max(sum(part.size for part in record.parts[:2]) for record in records)
    count = max(_FETCHED_BYTES // max(largest, 1), 1)
    return [records[at : at + count] for at in range(0, len(records), count)]


def opened(
    shared: SharedState, store: Store, tables: Tables, records: Sequence[Record]
) -> list[tuple[Record, RankPayload]]:
    """Fetch what these records need, side by side, as far as it is there. Raises ``Damaged``."""
    fragments = [shared.fragment_of(record) for record in records]
    fetcher = Fetcher(store, 2 * sum(map(shared.bytes_in, fragments)))
    payloads = [shared.payload(fetcher, tables, fragment) for fragment in fragments]
    pairs = [*zip(records, payloads, strict=True)]

    def fetch(record: Record, payload: RankPayload) -> None:
        payload.open(record)
        payload.missing()

    store.clock.together([functools.partial(fetch, *pair) for pair in pairs])
    return pairs
