"""Bringing a site's shared state up to the run's newest round, on all of its ranks."""

from __future__ import annotations

import functools

from hsgd.comm.store.documents import Record, Snapshot, next_round
from hsgd.comm.store.member import Member
from hsgd.sites.payload import RankPayload
from hsgd.sites.site import Site
from hsgd.sites.state import SharedState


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

    def lead(member: Member) -> Record | None:
        load_on_all = functools.partial(dispatch.on_all, load)
        return member.catch_up(last, has_state, load_on_all, replay_on_all)

    passed.append(site.run(step, lead, Record | None, shared=[load, fetch, replay]))
    # A rewind, or an older snapshot, leads through rounds that the site has heard already.
    new = {each.round: each for each in passed if each and each.round >= next_round(last)}
    return [new[round_] for round_ in sorted(new)]
