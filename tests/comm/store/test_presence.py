"""Whether a name is free, on a clock that passes only in sleeps."""

import pytest
from obstore.store import MemoryStore

from hsgd import MismatchError
from hsgd.comm.store.bucket import ObjectBucket
from hsgd.comm.store.clock import Clock
from hsgd.comm.store.documents import Author, Heartbeat, heartbeat_key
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
