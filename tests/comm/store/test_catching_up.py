"""Catching up may take any time while the site gains on the run."""

import pytest
from obstore.store import MemoryStore

from hsgd import SyncError
from hsgd.comm.store.bucket import ObjectBucket
from hsgd.comm.store.clock import Clock
from hsgd.comm.store.documents import Contribution, Record, RunSpec, Snapshot
from hsgd.comm.store.history import History
from hsgd.comm.store.naming import record_key
from hsgd.comm.store.store import Store

PART = Contribution(site="a", token="t", kind="change", weight=1)


class SlowLink(Clock):
    """Fetching a round takes 100 s, in which the others hold ``rate`` new ones."""

    def __init__(self, rounds, rate):
        self.time, self.rounds, self.rate = 0.0, 0, rate
        self.store = Store(ObjectBucket(MemoryStore(), {}, 600), 600, self)
        self.hold(rounds)

    def now(self):
        return self.time

    def hold(self, count):
        for at in range(self.rounds, self.rounds + count):
            record = Record(round=at, turns=at + 1, kind="change", leader="a", parts=[PART])
            self.store.write(record_key(at), record)
        self.rounds += count

    def replay(self, records):
        self.time += 100 * len(records)
        self.hold(int(self.rate * len(records)))

    def follow(self):
        run = RunSpec(id="r", rule={}, tensors=[], base=[], start=Snapshot([]))
        return History(self.store, run).follow(None, False, lambda _: None, self.replay)


@pytest.mark.parametrize(("rounds", "rate"), [(8, 0), (50, 0.5)])
def test_a_site_that_gains_catches_up(rounds, rate):
    assert (link := SlowLink(rounds, rate)).follow().round >= rounds - 1 and link.time > 600


def test_a_site_that_never_gains_is_told():
    with pytest.raises(SyncError, match="gained nothing"):
        SlowLink(20, 1).follow()
