"""Orders, rewinds, pins and sick sites keep their promises, whoever dies when."""

import math
import os
import re

import pytest

from hsgd.comm.store import naming
from hsgd.comm.store.documents import Control, Totals
from hsgd.run import watching
from tests.comm.store.virtual_owner import NAMES, POISON, Owner, SteeredWorld
from tests.comm.store.virtual_sites import FAULTS, GRACE

SAMPLES = 200


@pytest.fixture(autouse=True)
def clocks_differ(monkeypatch):
    monkeypatch.setattr(watching, "_looks_fresh", lambda _: False)


def require_orders_to_act_once(world):
    """The reference goes through the orders as they were written, with plain variables."""
    paused = stopped = False
    evicted, before, taken_in = set(), Control(), []
    for record in world.written:
        assert not (record.parts and (paused or stopped))
        control, rewinds = record.control, [None]
        for order in world.orders[before.orders : control.orders]:
            paused = {"pause": True, "resume": False, "stop": False}.get(order.verb, paused)
            stopped = {"stop": True, "reopen": False}.get(order.verb, stopped)
            evicted = evicted | {order.site} if order.verb == "evict" else evicted
            evicted = evicted - {order.site} if order.verb == "admit" else evicted
            rewinds += [order.to] * (order.verb == "rewind")
            taken_in.append(record.round)
        assert (control.paused, control.stopped, {*control.evicted}) == (paused, stopped, evicted)
        assert record.restores == rewinds[-1] and control.rounds == taken_in[-100:]
        assert not evicted & {part.site for part in record.parts}
        before = control
    assert len(taken_in) == len(world.orders)


def require_models_and_totals(world):
    totals = [Totals(), *(record.totals for record in world.written)]
    for at, outcomes in world.outcomes.items():
        assert outcomes == {world.models[at + 1]} and world.records[at] == world.written[at]
    for record, before, model in zip(world.written, totals, world.models[1:], strict=False):
        trained = record.totals.trained.get("data", ())
        assert POISON not in model
        assert sorted(model) == [each for start, stop in trained for each in range(start, stop)]
        if record.restores is not None:
            assert record.totals == totals[record.restores]
        else:
            longest = max((part.turn_steps for part in record.parts), default=0)
            assert record.totals.steps == before.steps + longest
    assert sorted(world.models[-1]) == [*range(SAMPLES)]


def require_no_false_alarm(world):
    for record in world.written:
        for site in (site for site, fault in record.refused.items() if "out of line" in fault):
            # A part outlives the records that only take orders.
            first = max((e.round + 1 for e in world.written[: record.round] if e.parts), default=0)
            assert any((site, at) in world.sick_parts for at in range(first, record.round + 1))


def require_a_small_store(world):
    folders = {naming.round_of(key) for key in world.objects if key.startswith("data")}
    pins = sum(key.endswith(".pin") for key in world.objects)
    snapshots = sum(bool(re.fullmatch(r"snapshots/\d+\.json", key)) for key in world.objects)
    assert snapshots <= 1.3 * math.log2(len(world.written)) + 5
    # Each pin needs the rounds since a snapshot, and so does the present.
    assert len(folders) <= snapshots + 12 + 6 * pins


def steered(seed):
    # A site that is alone is the whole run, so only a quorum of 2 keeps every sick part out.
    quorum, sickly = [(2, NAMES[seed // 3 % 3]), (1, None), (2, None)][seed % 3]
    world = SteeredWorld(seed, 0.008, quorum=quorum, samples=SAMPLES, sickly=sickly)

    def script():
        for at, name in enumerate(NAMES):
            world.keep_running(name, 1.0 + at)
        world.keep_running("owner")
        world.sleep(500)
        world.rate, world.is_steered = 0, False
        world.sleep(16 * GRACE)  # That is the longest freeze.
        run = (owner := Owner(world, "owner", 0)).open()
        owner.let_all_train()
        calm = len(world.written)
        while len(world.models[-1]) < SAMPLES or len(world.written) < calm + 12:
            assert world.now < 3000
            world.sleep(10)
        require_a_small_store(world)
        run.pause()
        world.sleep(2 * GRACE)
        assert run.status().state == "paused" and world.pins <= {*run.kept()}
        assert all(owner.model(each) == world.models[each] for each in run.kept())

    world.run(script)
    return world


@pytest.mark.sampled(12)
@pytest.mark.parametrize("seed", range(int(os.environ.get("HSGD_FAULT_SEEDS", "24"))))
def test_an_owner_steers_and_sites_turn_sick_under_faults(seed):
    world = steered(seed)
    require_orders_to_act_once(world)
    require_models_and_totals(world)
    require_no_false_alarm(world)
    assert sum(world.faults[each] for each in FAULTS) > 5 and len(world.orders) > 6
