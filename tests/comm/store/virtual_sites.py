"""The protocol on virtual time, over a store in memory that fails at any operation.

A site's "model" is the list of all contributions that it has applied, so any loss or repeat shows.
"""

import contextlib
import heapq
import itertools
import json
import random
import threading
from collections import Counter

from hsgd import MismatchError, SyncError
from hsgd.comm.store import history, naming
from hsgd.comm.store.bucket import Damaged, Unreachable
from hsgd.comm.store.closing import Terms
from hsgd.comm.store.documents import Contribution, File, Heartbeat, RunSpec, Snapshot, next_round
from hsgd.comm.store.leases import Leasing, Request
from hsgd.comm.store.member import Member
from hsgd.comm.store.presence import beat_for
from hsgd.comm.store.store import Store
from hsgd.comm.store.totals import totals_after
from hsgd.schedule import ranges

GRACE, TIMEOUT = 8.0, 400.0
FAULTS = "dies before", "dies after", "lost reply", "duplicate", "delay", "freeze", "outage"


class Died(BaseException):
    pass


class World:
    """One thread runs at a time, in the order of their virtual waking."""

    def __init__(self, seed, rate=0.0, quorum=2, samples=None):
        self.samples, self.records = samples, {}
        self.random, self.rate, self.quorum = random.Random(seed), rate, quorum
        self.now = self.away_until = 0.0
        self.objects, self.faults, self.errors, self.jobs = {}, Counter(), [], []
        #: By round, each outcome that any site has applied; and when it was first applied.
        self.outcomes, self.closed_at = {}, {}
        self.numbers, self._waking, self._over = itertools.count(), [], threading.Event()

    def spawn(self, job, delay=0.0):
        def run():
            turn.acquire()
            try:
                job()
            except Died:
                pass
            except BaseException as error:
                self.errors.append(error)
            self._next()

        turn = self._queue(delay)
        threading.Thread(target=run, daemon=True).start()

    def sleep(self, seconds):
        turn = self._queue(seconds)
        self._next()
        turn.acquire()

    def run(self, script):
        def whole():
            try:
                script()
            finally:
                for each in self.jobs:
                    each.dead = True

        self.spawn(whole)
        self._next()
        assert self._over.wait(200)
        assert not self.errors, self.errors

    def keep_running(self, name, period=2.0):
        """Restarts it whenever it ends."""
        job = self.new_job(name, period)
        self.spawn(job.live, self.random.uniform(0, 2 * GRACE) * bool(self.now))
        return job

    def new_job(self, name, period):
        return (Job if self.samples is None else SamplingJob)(self, name, period)

    def on_created(self, key, data):
        pass

    def _queue(self, delay):
        (turn := threading.Lock()).acquire()
        heapq.heappush(self._waking, (self.now + delay, next(self.numbers), turn))
        return turn

    def _next(self):
        if not self._waking:
            return self._over.set()
        self.now, _, turn = heapq.heappop(self._waking)
        turn.release()


class Job:
    """Its own clock, which is hours off; its bucket; and a round's payload."""

    def __init__(self, world, name, period):
        self.world, self.name, self.period = world, name, period
        self.token, self.offset = f"t{next(world.numbers)}", world.random.uniform(-1e4, 1e4)
        self.dead, self.frozen_until, self.upload_seconds = False, 0.0, 0.0
        self.applied, self.pending, self.last, self.dies_at = [], [], None, None
        self.store, self.restarts, self.haste = Store(self, TIMEOUT, self), True, {}
        #: As a real site does, it combines the parts that it has checked, and reads none again.
        self.fetched = {}
        world.jobs.append(self)

    def now(self):
        return self.world.now + self.offset

    def sleep(self, seconds):
        self.world.sleep(seconds)
        while not self.dead and self.world.now < self.frozen_until:
            self.world.sleep(self.frozen_until - self.world.now)
        if self.dead:
            raise Died

    def spawn(self, job):
        self.world.spawn(job)

    def together(self, jobs):
        """One after another, but as quickly as if side by side."""
        self.haste[threading.get_ident()] = len(jobs)
        results = [each() for each in jobs]
        self.haste[threading.get_ident()] = 1
        return results

    def die(self):
        self.dead = True
        if self.restarts:
            self.world.keep_running(self.name, self.period)
        raise Died

    def _request(self, key, action):
        world = self.world
        way = world.random.uniform(0.02, 0.1) / self.haste.get(threading.get_ident(), 1)
        self.sleep(way)
        fault = world.random.choice(FAULTS) if world.random.random() < world.rate else None
        fault = self.dies_at[1] if self.dies_at and self.dies_at[0] in key else fault
        world.faults[fault] += 1
        if fault == "dies before":
            self.die()
        if fault in ("delay", "freeze"):
            seconds = world.random.choice(
                [1, GRACE, 15 * GRACE if fault == "freeze" else 2 * GRACE]
            )
            self.frozen_until = world.now + seconds * (fault == "freeze")
            self.sleep(seconds)
        if fault == "outage":
            world.away_until = world.now + world.random.choice([1, 60])
        if world.now < world.away_until:
            raise Unreachable("away")
        result = action()
        self.sleep(way)
        if fault == "dies after":
            self.die()
        if fault == "lost reply":
            raise Unreachable("no reply")
        return action() if fault == "duplicate" else result

    def put(self, key, data):
        entry = data, str(next(self.world.numbers))
        self._request(f"put {key}", lambda: self.world.objects.__setitem__(key, entry))

    def create(self, key, data):
        def action():
            entry = data, str(next(self.world.numbers))
            if is_new := self.world.objects.setdefault(key, entry) is entry:
                self.world.on_created(key, data)
            return is_new

        return self._request(f"create {key}", action)

    def get(self, key, most):
        if (found := self._request(f"get {key}", lambda: self.world.objects.get(key))) is None:
            raise FileNotFoundError(key)
        return found[0]

    def size(self, key):
        self.get(key, 0)
        return 1

    def keys(self, folder):
        stored = self.world.objects.items()
        return self._request("", lambda: {k: e[1] for k, e in stored if k.startswith(f"{folder}/")})

    def delete(self, keys):
        for key in keys[:: max(len(keys) // 2, 1)]:  # it may die halfway
            self._request("", lambda key=key: self.world.objects.pop(key, None))
        self._request("", lambda: [self.world.objects.pop(key, None) for key in keys])

    def upload(self):
        self.sleep(self.upload_seconds)
        return {"files": self._written(next_round(self.last), "part", self.pending)}

    def check(self, contributions, among):
        return [self._fault(each) for each in contributions]

    def _fault(self, contribution):
        try:
            self.fetched[contribution.token] = self._read(contribution.files)
        except Damaged as error:
            return str(error)

    def fetch(self, record):
        self._read(record.mean or [file for part in record.parts for file in part.files])

    def combine(self, parts):
        if len(parts) > 2:
            mean = [each for part in parts for each in self.fetched[part.token]]
            return self._written(next_round(self.last), "mean", mean)

    def _written(self, round_, what, numbers):
        key = f"{naming.folder('data', round_)}/{self.token}.{what}"
        self.store.put(key, json.dumps(numbers).encode())
        return [File(key, 1, [])]

    def _read(self, files):
        try:
            return [e for file in files for e in json.loads(self.store.get(file.key, 10**9))]
        except FileNotFoundError as error:
            raise Damaged(str(error)) from None

    def _load(self, snapshot):
        self.applied, self.last = self._read(snapshot.files), snapshot.last

    def _apply(self, record):
        files = record.mean or [file for part in record.parts for file in part.files]
        self.applied, self.last = self.applied + self._read(files), record

    def _replay(self, records):
        for each in records:
            self._apply(each)

    def _settled(self):
        if self.last is not None:
            self.world.outcomes.setdefault(self.last.round, set()).add(tuple(self.applied))
            self.world.records[self.last.round] = self.last
            self.world.closed_at.setdefault(self.last.round, self.world.now)

    def join(self):
        own = RunSpec(id=self.token, rule={}, tensors=[], base=[], start=Snapshot([]))
        run = history.read_run(self.store) or history.found(self.store, own)
        heartbeat = Heartbeat(token=self.token, beat_seconds=beat_for(GRACE))
        self.member = Member(
            self.store, run, self.name, heartbeat, Terms(self.world.quorum, GRACE, 4)
        )
        self._catch_up(has_state=False)
        self._settled()

    def _catch_up(self, has_state=True):
        self.last = self.member.catch_up(self.last, has_state, self._load, self._replay)

    def live(self):
        try:
            self.sleep(0)
            self.join()
            while True:
                self.sleep(self.period)
                self._train()
                self._round()
                self._settled()
        except (SyncError, MismatchError) as error:
            self.world.faults[f"error: {str(error)[:24]}"] += 1
            self.die()

    def _train(self):
        self.pending = [*self.pending, next(self.world.numbers)]

    def _contribution(self, **more):
        return Contribution(site=self.name, token=self.token, kind="change", weight=1.0, **more)

    def _round(self):
        record = self.member.exchange(self.last, self._contribution(), self)
        if record is None or record.part_of(self.name):
            self.pending = []
        if record is not None and any(each.token == self.token for each in record.parts):
            with contextlib.suppress(Damaged):
                self._apply(record)
                if self.name in record.writers:
                    state = record.round + 1, "state", self.applied
                    self.member.publish(record, lambda: self._written(*state), 2)
                return
        self._catch_up()


class SamplingJob(Job):
    """Its "model" is the list of the samples that it has leased and trained on, one in a step."""

    def join(self):
        super().join()
        run = self.member.history.run.id
        self.leasing = Leasing(self.store, run, self.member.presence, GRACE, "shared")

    def _train(self):
        if set(self.pending) & set(self.applied):  # The others have taken its samples over.
            self.pending = []
        held = self.leasing.ask(self._lease_request()).held
        free = {e for start, stop in held for e in range(start, stop)} - {*self.pending}
        self.turn = sorted(free)[: int(self.period)]
        self.pending = self.pending + self.turn

    def _lease_request(self):
        committed = totals_after(self.last).trained.get("data", [])
        return Request("data", self.world.samples, committed, int(self.period), 1)

    def _contribution(self, **more):
        trained = {"data": ranges.union([(each, each + 1) for each in self.pending])}
        counts = {"turn_steps": len(self.turn), "new_steps": len(self.pending)}
        return super()._contribution(trained=trained, **counts, **more)
