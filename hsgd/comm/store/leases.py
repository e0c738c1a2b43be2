"""Which site is to train on which samples of a shared data set.

The table of leases is a series of documents, each written by a conditional put under the next
number. It only keeps sites from doing the same work. That no sample counts twice is up to the
records, which refuse a part that repeats one.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Collection
from typing import NamedTuple

from hsgd.comm.store import naming
from hsgd.comm.store.bucket import Damaged
from hsgd.comm.store.documents import Lease, Leases
from hsgd.comm.store.presence import PeerTable, Presence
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
        rewound_at: the round of the run's last rewind. Each rewind begins a new table.
        unheard: the sites that are evicted, or whose parts are being left out.
    """

    data: str
    total: int
    trained: Ranges
    wanted: int
    unit: int
    keeps: Ranges | None = None
    is_idle: bool = False
    rewound_at: int = -1
    unheard: Collection[str] = ()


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
    """One job's dealings with a data set's table. A lease ends with its site's heartbeat.

    Sites that give the same ``name`` mean to share their data.
    """

    def __init__(self, store: Store, run: str, presence: Presence, grace: float, name: str) -> None:
        self._store, self._presence, self._me = store, presence, presence.author
        self._grace, self._name, self._peers = grace, name, PeerTable(store, run)
        self._has_asked = False

    def ask(self, request: Request) -> Grant:
        """Update this site's lease, and try again whenever another site was quicker."""
        store, began = self._store, self._store.clock.now()
        table_name = hashlib.sha256(f"{request.data} {request.rewound_at}".encode()).hexdigest()[
            :16
        ]
        if not self._has_asked:
            self._introduce(request, table_name)
        while True:
            numbered, _ = store.clock.together([lambda: self._states(table_name), self._peers.look])
            newest = max(numbered, default=-1)
            table = self._read(numbered[newest]) if numbered else Leases()
            if table is not None:
                new, grant = self._updated(table, request)
                if new == table:
                    return grant
                if self._is_written(table_name, newest + 1, new):
                    # The one before stays, for a site that is just reading it.
                    store.delete([key for at, key in numbered.items() if at < newest])
                    return grant
            if (waited := store.clock.now() - began) > store.timeout:
                raise SyncError(f"this site has got no samples from the store in {waited:.0f} s")
            store.pause(waited, 1.0)

    def _read(self, key: str) -> Leases | None:
        """A damaged table counts as empty. At worst, records then refuse some repeated work."""
        try:
            return self._store.read(key, Leases)
        except Damaged:
            return Leases()

    def _states(self, table_name: str) -> dict[int, str]:
        keys = self._store.keys(f"{naming.LEASES}/{table_name}")
        return {at: key for key in keys if (at := naming.lease_of(key)) is not None}

    def _is_written(self, table_name: str, number: int, table: Leases) -> bool:
        """A put also succeeds if its number was used and removed, which takes two later states."""
        if self._store.write_once(naming.lease_key(table_name, number), table) != table:
            return False
        return max(self._states(table_name), default=number) < number + 2

    def _introduce(self, request: Request, table_name: str) -> None:
        """Say what this job draws, and refuse to begin with other data than the live sites have.

        Later on, sites may pass from one data set to the next at different times.
        """
        draws, own = self._presence.heartbeat.draws, (request.data, request.total)
        self._presence.announce(draws=draws | {self._name: own})
        self._has_asked = True
        if self._name in draws:
            return
        self._peers.look()
        for site, beat in self._peers.heartbeats(self._peers.authors).items():
            data, total = beat.draws.get(self._name, own)
            if (data, total) == own or self._peers.is_gone(site, self._grace):
                continue
            if data == request.data or not self._states(table_name):
                raise MismatchError(
                    f"site {site} draws {total:,} samples of {data}, and site {self._me.site} "
                    f"{request.total:,} of {request.data}. Give SharedBatches the same data, "
                    "epochs, shuffle and seed on all sites, or a name of its own to each data set"
                )

    def _updated(self, table: Leases, request: Request) -> tuple[Leases, Grant]:
        me, everything = self._me, [(0, request.total)]
        leases = {site: e for site, e in table.leases.items() if not self._has_ended(site, e)}
        # Samples stay in the table as done, since a site that asks may not know of the last round.
        done = ranges.union(request.trained, table.done)
        own = leases.pop(me.site, Lease(me.job)).held
        if request.keeps is not None:
            own = ranges.without(own, ranges.without(own, request.keeps))

        def unclaimed() -> Ranges:
            return ranges.without(everything, done, own, *(e.held for e in leases.values()))

        # A site that has only fallen silent may yet return, so its samples are the last to go.
        # So are those of a site whose parts are left out, which would otherwise hold them for ever.
        if request.wanted and not unclaimed():
            leases = {
                s: e
                for s, e in leases.items()
                if s not in request.unheard
                and not self._is_away(s, request.is_idle and not e.is_last)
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
        return Leases(done, leases), grant

    def _has_ended(self, site: str, lease: Lease) -> bool:
        if site == self._me.site:
            return lease.job != self._me.job
        peers = self._peers
        return peers.authors.get(site) != (site, lease.job) or peers.is_gone(
            site, self._store.timeout
        )

    def _is_away(self, site: str, should_step: bool) -> bool:
        """One that takes no steps is stuck, unless it waits for a round or for the end."""
        peers = self._peers
        if peers.is_gone(site, self._grace) or peers.heartbeats([site])[site].state == "paused":
            return True
        return should_step and not peers.is_stepping(site, self._grace)
