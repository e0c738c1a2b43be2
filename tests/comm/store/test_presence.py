"""Whether a name is free, on a clock that passes only in sleeps."""

import pytest
from obstore.store import MemoryStore

from hsgd import MismatchError, SyncError
from hsgd.comm.store.bucket import ObjectBucket
from hsgd.comm.store.clock import Clock
from hsgd.comm.store.documents import Author, Heartbeat
from hsgd.comm.store.naming import heartbeat_key
from hsgd.comm.store.presence import Presence
from hsgd.comm.store.store import Store


class Predecessor(Clock):
    """Its heartbeats land at these times."""

    def __init__(self, beats):
        self.time, self.beats = 0.0, list(beats)
        self.store = Store(ObjectBucket(MemoryStore(), {}, 10), 10, self)
        self.sleep(0)

    def now(self):
        return self.time

    def sleep(self, seconds):
        self.time += seconds
        while self.beats and self.beats[0] <= self.time:
            heartbeat = Heartbeat(token="old", beat_seconds=5, beats=int(10 * self.beats.pop(0)))
            self.store.write(heartbeat_key(Author("a", 0)), heartbeat)

    def spawn(self, job):
        pass


def take_the_name(clock):
    return Presence(clock.store, "a", Heartbeat(token="new", beat_seconds=5))


@pytest.mark.parametrize("late", [[], [0.5], [0.5, 3]])
def test_what_a_dead_site_had_sent_does_not_keep_its_name(late):
    clock = Predecessor([0, *late])
    assert take_the_name(clock).author == Author("a", 1)
    assert 12 <= clock.time - max(late, default=0) < 15


def test_a_live_site_keeps_its_name():
    clock = Predecessor(range(0, 100, 5))
    with pytest.raises(MismatchError, match="a live site"):
        take_the_name(clock)
    assert clock.time < 17


def test_a_name_that_the_store_neither_gives_nor_shows_is_given_up_on():
    clock = Predecessor([])
    clock.store.bucket.create = lambda key, data: False
    with pytest.raises(SyncError, match="neither takes"):
        take_the_name(clock)
    assert 10 < clock.time < 12


def test_a_heartbeat_that_never_comes_to_rest_and_never_changes_is_given_up_on():
    clock = Predecessor([0])
    listed = clock.store.bucket.keys
    clock.store.bucket.keys = lambda folder: dict.fromkeys(listed(folder), str(clock.time))
    with pytest.raises(SyncError, match="whether the job that has the name 'a' is alive"):
        take_the_name(clock)
    assert clock.time < 61
