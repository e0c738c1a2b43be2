"""Bringing a site's shared state up to the run's newest round, on all of its ranks."""

from __future__ import annotations

import functools

from hsgd.comm.store.documents import Record, Snapshot
from hsgd.comm.store.member import Member
from hsgd.sites.payload import RankPayload
from hsgd.sites.site import Site
from hsgd.sites.state import SharedState


def follow_history(
    site: Site, shared: SharedState, last: Record | None, has_state: bool, step: int
) -> list[Record | None]:
    """Load a snapshot if need be, and replay the records after it. Collective.

    Return the records that the state has passed through, in order. A snapshot counts as the record
    that it was taken after, which is ``None`` for the run's first state.
    """
    store, dispatch = site.store, site.dispatch
    passed, fetched = list[Record | None](), list[tuple[Record, RankPayload]]()

    def load(snapshot: Snapshot) -> None:
        shared.load(store, snapshot.files)
        passed.append(snapshot.last)

    def fetch(records: list[Record]) -> None:
        fetched[:] = [(r, shared.payload(store, shared.fragment_of(r))) for r in records]
        store.clock.together([functools.partial(own.fetch, record) for record, own in fetched])

    def replay() -> None:
        while fetched:
            record, payload = fetched.pop(0)
            shared.replay(record, payload)
            passed.append(record)

    def replay_on_all(records: list[Record]) -> None:
        # All ranks fetch before any replays, since shards take a flat spectrum's step together.
        dispatch.on_all(fetch, records)
        dispatch.on_all(replay)

    def lead(member: Member) -> None:
        member.catch_up(last, has_state, functools.partial(dispatch.on_all, load), replay_on_all)

    site.run(step, lead, None, shared=[load, fetch, replay])
    return passed
