"""A round in slices has one outcome, whichever holder or combiner dies when."""

import json
from collections import Counter
from itertools import pairwise

import pytest

from hsgd import SyncError
from hsgd.comm.store import history, naming, slicing
from hsgd.comm.store.bucket import Damaged
from hsgd.comm.store.documents import COMBINER, Heartbeat, next_round
from hsgd.comm.store.presence import Presence, beat_for
from tests.comm.store.virtual_sites import FAULTS, GRACE, Job, World


class Mean:
    """A slice has some of the parts' numbers. Each maker shuffles them, so two outcomes differ."""

    def __init__(self, job, record):
        self.job, self.record, self.found = job, record, {}

    def holders(self):
        return {at: each.holder for at, each in enumerate(self.record.slices)}

    def make(self, number):
        parts = self.job._read([file for part in self.record.parts for file in part.files])
        own = [each for each in parts if each % len(self.record.slices) == number]
        self.job.world.random.shuffle(own)
        if self.job.store.create(self._key(number), json.dumps(own).encode()):
            self.job.world.made["own" if self.holders()[number] == self.job.name else "taken"] += 1
            self.job.world.made["combined"] += self.job.name == COMBINER

    def missing(self):
        for number in self.holders().keys() - self.found.keys():
            try:
                self.found[number] = json.loads(self.job.store.get(self._key(number), 10**9))
            except FileNotFoundError:
                break
        return sorted(self.holders().keys() - self.found.keys())

    def _key(self, number):
        return f"{naming.folder('data', self.record.round)}/mean.{number}"


class SlicingJob(Job):
    def combine(self, parts):
        return None

    def fetch(self, record):
        if not record.slices:
            return super().fetch(record)
        mean = Mean(self, record)
        if any(part.token == self.token for part in record.parts):
            for number in (at for at, holder in mean.holders().items() if holder == self.name):
                mean.make(number)
        self.member.complete(mean, record)
        self.mean = record.round, [e for _, own in sorted(mean.found.items()) for e in own]

    def _apply(self, record):
        if not record.slices:
            return super()._apply(record)
        if getattr(self, "mean", [None])[0] != record.round:
            self.fetch(record)
        self.applied, self.last, self.mean = self.applied + self.mean[1], record, [None]


class CombiningJob(Job):
    def live(self):
        try:
            self.sleep(self.world.random.uniform(0, 60))
            while (run := history.read_run(self.store)) is None:
                self.sleep(1)
            past = history.History(self.store, run)
            beat = Heartbeat(token=self.token, state="training", beat_seconds=beat_for(GRACE))
            beat.round = next_round(last := past.newest())
            presence = Presence(self.store, COMBINER, beat)
            while True:
                self.sleep(0.2)
                if (newest := past.newest(last)) != last:
                    presence.note(round=(last := newest).round)
                    if [each.holder for each in last.slices] == [COMBINER]:
                        Mean(self, last).make(0)
                    presence.note(round=next_round(last))
        except (SyncError, Damaged):
            self.die()


class SlicingWorld(World):
    def new_job(self, name, period):
        return (CombiningJob if name == COMBINER else SlicingJob)(self, name, period)


@pytest.mark.sampled(32)
@pytest.mark.parametrize("seed", range(32))
def test_faults_at_any_operation_leave_one_outcome(seed, monkeypatch):
    monkeypatch.setattr(slicing, "_LEAST_FETCHED", 1)
    world, count = SlicingWorld(seed, 0.008, quorum=3), 3 + seed % 3
    world.made, has_combiner = Counter(), seed % 2

    def script():
        for name in [f"s{at}" for at in range(count)] + [COMBINER] * has_combiner:
            world.keep_running(name)
        world.sleep(700)
        world.rate = 0
        world.sleep(250)
        calm, taken = max(world.outcomes), world.made["taken"]
        world.sleep(40)
        assert max(world.outcomes) >= calm + 4 and world.made["taken"] == taken
        assert len(world.records[max(world.outcomes)].parts) == count

    world.run(script)
    assert all(len(each) == 1 for each in world.outcomes.values())
    states = [next(iter(each)) for _, each in sorted(world.outcomes.items())]
    assert all(a == b[: len(a)] and len(b) >= len(a) + 3 for a, b in pairwise(states))
    assert len(set(states[-1])) == len(states[-1])
    assert sum(world.faults[each] for each in FAULTS) > 20
    assert world.made["combined" if has_combiner else "own"] > 4
