"""Virtual sites that obey orders and may turn sick, and an owner who steers them at random."""

import contextlib
from collections import Counter

import msgspec

from hsgd import NoCheckpoint, Run
from hsgd.comm.store import history, naming
from hsgd.comm.store.documents import Order, Record, control_after, next_round
from hsgd.run.watching import Watcher
from tests.comm.store.virtual_sites import GRACE, Died, Job, SamplingJob, World

#: What a sick part adds to a model, beside its samples.
POISON = -1
NAMES = "s0", "s1", "s2"


class SteeredWorld(World):
    """It notes each order and each round's first record as they are written.

    Only the site named ``sickly`` turns sick. ``models[r]`` is what r rounds must amount to.
    """

    def __init__(self, *arguments, sickly=None, **options):
        super().__init__(*arguments, **options)
        self.sickly, self.is_steered, self.done = sickly, True, Counter()
        self.orders, self.written, self.models, self.pins = [], [], [()], set()
        #: The jobs and rounds for which a sick part was uploaded.
        self.sick_parts = set()

    def new_job(self, name, period):
        return (Owner if name == "owner" else SteeredJob)(self, name, period)

    def on_created(self, key, data):
        if key.startswith(naming.ORDERS):
            self.orders.append(msgspec.json.decode(data, type=Order))
        elif key == naming.record_key(len(self.written)):
            self.written.append(record := msgspec.json.decode(data, type=Record))
            files = record.mean or [file for part in record.parts for file in part.files]
            added = (e for file in files for e in msgspec.json.decode(self.objects[file.key][0]))
            before = self.models[-1 if record.restores is None else record.restores]
            self.models.append((*before, *added))


class SteeredJob(SamplingJob):
    """It does with orders and verdicts what ``engine/membership.py`` does."""

    excess = 1

    def _train(self):
        began = self.world.now
        while (control := control_after(self.last)).paused or control.stopped:
            if not self.member.is_still_held(self.last, self.world.now - began):
                self._catch_up()
                self._settled()
        super()._train()
        world = self.world
        if self.name == world.sickly and world.random.random() < (0.3 if self.excess > 1 else 0.1):
            self.excess = 1 if self.excess > 1 else world.random.choice([100, 1e6])
        self.excess = self.excess if world.is_steered else 1
        self.is_sick = self.excess > 1 and bool(self.pending)

    def _catch_up(self, has_state=True):
        since = next_round(self.last)
        super()._catch_up(has_state)
        control = control_after(self.last)
        is_suspect = self.last is not None and self.last.suspects.get(self.name, -1) >= since
        if control.rewound_at >= since or control.stopped or is_suspect:
            self.pending = []

    def _lease_request(self):
        control, suspects = control_after(self.last), self.last.suspects if self.last else ()
        more = {"rewound_at": control.rewound_at, "unheard": {*control.evicted, *suspects}}
        return super()._lease_request()._replace(**more)

    def _contribution(self):
        steps, excess = len(self.pending), self.excess if self.is_sick else 1
        length = excess * steps ** self.world.random.uniform(0.5, 1)
        rate = 100.0 if excess == 100 else 1.0
        return super()._contribution(steps=steps, lengths={"0": length}, rates=(1.0, rate, rate))

    def upload(self):
        if self.is_sick:
            self.world.sick_parts.add((self.name, next_round(self.last)))
        numbers = self.pending + [POISON] * self.is_sick
        return {"files": self._written(next_round(self.last), "part", numbers)}


class Owner(Job):
    """It uses ``hsgd.Run`` itself, on a store that fails as the sites' does."""

    def open(self):
        while (spec := history.read_run(self.store)) is None:
            self.sleep(1)
        self.run = Run.__new__(Run)
        self.run._history = history.History(self.store, spec)
        self.run._watcher = Watcher(self.run._history)
        return self.run

    def live(self):
        self.sleep(0)
        self.open()
        while True:
            self.sleep(self.world.random.uniform(0, 3 * GRACE))
            if not self.world.is_steered:
                raise Died
            with contextlib.suppress(NoCheckpoint):  # The round was removed meanwhile.
                self.act()

    def act(self):
        run, world, choose = self.run, self.world, self.world.random.choice
        control = control_after(run._watcher.newest())
        undoing = ["resume"] * control.paused + ["reopen"] * control.stopped
        undoing += ["admit"] * len(control.evicted)
        verbs = ["pause", "stop", "evict", "keep", "keep", "keep older", "release", "rewind"]
        verb = choose(verbs + ["rewind"] + 12 * undoing)
        if verb == "evict":
            with contextlib.suppress(ValueError):  # The run has not heard of it yet.
                run.evict(world.sickly or choose(NAMES))
        elif verb == "admit":
            run.admit(choose(control.evicted))
        elif verb == "keep":
            world.pins.add(run.keep())
        elif verb == "keep older":
            world.pins.add(run.keep(choose(run.kept())))
        elif verb == "release":
            self._release(choose(sorted(world.pins) or [0]))
        elif verb == "rewind":
            run.rewind(choose(run.kept()[-4:]))
        else:
            getattr(run, verb)()
        world.done[verb] += 1

    def _release(self, round_):
        was_pinned = round_ in self.world.pins
        self.world.pins.discard(round_)
        try:
            self.run.release(round_)
        except ValueError:
            self.world.pins |= {round_} if was_pinned else set()

    def let_all_train(self):
        self.run.resume()
        self.run.reopen()
        for name in NAMES:
            self.run.admit(name)

    def model(self, round_):
        """Load a kept round, as ``Run.model`` does."""
        found = self.run._history
        is_pinned = round_ in found.snapshot_index().pins
        source = found.pin(round_) if is_pinned else found.snapshot(round_)
        found.restore(source, self._load, self._replay)
        return tuple(self.applied)
