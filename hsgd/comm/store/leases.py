"""Which site is to train on which samples of a shared data set.

The table of leases is a series of documents, each written by a conditional put under the next
number. It only keeps sites from doing the same work. That no sample counts twice is up to the
records, which refuse a part that repeats one.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from hsgd.comm.store import documents
from hsgd.comm.store.documents import Author, Lease, Leases
from hsgd.comm.store.presence import PeerTable
from hsgd.comm.store.store import Store
from hsgd.errors import MismatchError, SyncError
from hsgd.schedule import ranges
from hsgd.schedule.ranges import Ranges


class Request(NamedTuple):
    """What a site asks of the table. Samples are numbered through all epochs.

    Attributes:
        data: names the data set and its order, and ``total`` counts its samples.
        trained: the samples that records have committed, as far as this site knows.
        wanted: how many more it would like, and ``unit`` how many it takes in a step.
        keeps: if given, all that it still wants of what it holds.
        is_idle: it has nothing to train on but what it ``keeps``, and no round is waiting for it.
    """

    data: str
    total: int
    trained: Ranges
    wanted: int
    unit: int
    keeps: Ranges | None = None
    is_idle: bool = False


class Grant(NamedTuple):
    """What the table says afterwards.

    Attributes:
        held: all that the site holds.
        sites: how many sites hold anything.
        is_last: all that is left lies with idle sites, which will train on it as their loops end.
    """

    held: Ranges
    sites: int
    is_last: bool


class Leasing:
    """One job's dealings with the table. A lease ends with its site's heartbeat."""

    def __init__(self, store: Store, run: str, me: Author, grace: float, table: str) -> None:
        self._store, self._me, self._grace, self._table = store, me, grace, table
        self._peers = PeerTable(store, run)

    def ask(self, request: Request) -> Grant:
        """Update this site's lease, and try again whenever another site was quicker."""
        store, began = self._store, self._store.clock.now()
        folder = f"{documents.LEASES}/{self._table}"
        while True:
            keys, _ = store.clock.together([lambda: store.keys(folder), self._peers.look])
            numbered = {at: key for key in keys if (at := documents.lease_of(key)) is not None}
            newest = max(numbered, default=-1)
            table = store.read(numbered[newest], Leases) if numbered else Leases()
            if table is not None:
                new, grant = self._updated(table, request)
                if (
                    new == table
                    or store.write_once(documents.lease_key(self._table, newest + 1), new) == new
                ):
                    # The one before stays, for a site that is just reading it.
                    store.delete([key for at, key in numbered.items() if at < newest])
                    return grant
            if (waited := store.clock.now() - began) > store.timeout:
                raise SyncError(f"this site has got no samples from the store in {waited:.0f} s")
            store.pause(waited, 1.0)

    def _updated(self, table: Leases, request: Request) -> tuple[Leases, Grant]:
        me, everything = self._me, [(0, request.total)]
        leases = {site: e for site, e in table.leases.items() if not self._has_ended(site, e)}
        if (table.data, table.total) != (request.data, request.total):
            _require_unused(table, request, [site for site in leases if site != me.site], self._me)
            leases = {}
        # Samples stay in the table as done, since a site that asks may not know of the last round.
        done = ranges.union(request.trained, table.done if table.data == request.data else ())
        own = leases.pop(me.site, Lease(me.job)).held
        if request.keeps is not None:
            own = ranges.without(own, ranges.without(own, request.keeps))

        def unclaimed() -> Ranges:
            return ranges.without(everything, done, own, *(e.held for e in leases.values()))

        # A site that has only fallen silent may yet return, so its samples are the last to go.
        if request.wanted and not unclaimed():
            leases = {
                s: e
                for s, e in leases.items()
                if not self._is_away(s, request.is_idle and not e.is_last)
            }
        free = unclaimed()
        count, left = 0, ranges.size(free)
        if request.wanted:
            # Leases shrink towards the end, so that all sites run out at about the same time.
            fair = math.ceil(left / (2 * (len(leases) + 1) * request.unit)) * request.unit
            count = min(request.wanted, fair)
            count = left if left - count < request.unit else count
        own = ranges.without(ranges.union(own, ranges.first(free, count)), done)
        leases[me.site] = Lease(me.job, own, request.is_idle and not count)
        leases = {
            site: Lease(e.job, held, e.is_last)
            for site, e in leases.items()
            if (held := ranges.without(e.held, done))
        }
        last = (lease.held for lease in leases.values() if lease.is_last)
        is_last = not ranges.without(everything, done, *last)
        grant = Grant(own, len({*leases, me.site}), is_last)
        return Leases(request.data, request.total, done, leases), grant

    def _has_ended(self, site: str, lease: Lease) -> bool:
        if site == self._me.site:
            return lease.job != self._me.job
        peers = self._peers
        return peers.authors.get(site) != (site, lease.job) or peers.is_gone(
            site, self._store.timeout
        )

    def _is_away(self, site: str, should_step: bool) -> bool:
        """A site need not step while a round is open, or once its lease is the last."""
        peers = self._peers
        if peers.is_gone(site, self._grace) or peers.heartbeats([site])[site].state == "paused":
            return True
        return should_step and not peers.is_stepping(site, self._grace)


def _require_unused(table: Leases, request: Request, holders: list[str], me: Author) -> None:
    """Another data set may follow one that is done, and any site may change the epochs alone."""
    is_done = ranges.size(table.done) >= table.total or not holders
    if not is_done:
        raise MismatchError(
            f"site {holders[0]} draws {table.total:,} samples of {table.data}, and site {me.site} "
            f"{request.total:,} of {request.data}. Give SharedBatches the same data, epochs, "
            "shuffle and seed on all sites, or a name of its own to each data set"
        )
