"""Each round has one outcome, whoever dies when, and a death costs one grace."""

from itertools import pairwise

import pytest

from tests.comm.store.virtual_sites import FAULTS, GRACE, World


def require_one_history(world):
    outcomes = [each for _, each in sorted(world.outcomes.items())]
    assert all(len(each) == 1 for each in outcomes)
    states = [next(iter(each)) for each in outcomes]
    assert all(a == b[: len(a)] and len(b) >= len(a) + world.quorum for a, b in pairwise(states))
    assert len(set(states[-1])) == len(states[-1])


@pytest.mark.sampled(16)
@pytest.mark.parametrize("seed", range(48))
def test_faults_at_any_operation_leave_one_history(seed):
    world, count = World(seed, 0.012, quorum=1 + seed % 3 // 2 + seed % 2), 3 + seed % 5 // 3

    def script():
        for at in range(count):
            world.keep_running(f"s{at}", 1.0 + at)
        world.sleep(900)
        world.rate = 0
        world.sleep(250)
        calm = max(world.outcomes)
        world.sleep(40)
        living = [each for each in world.jobs if not each.dead]
        assert max(world.outcomes) >= calm + 4
        assert len(living) == len(living[0].last.parts) == count
        # Two snapshots of four rounds each, and the rounds that pass while a third is written.
        stored = sum(key.startswith(("rounds", "data")) for key in world.objects)
        assert stored <= 11 * (2 * count + 2)

    world.run(script)
    require_one_history(world)
    assert sum(world.faults[each] for each in FAULTS) > 20


@pytest.mark.sampled(6)
@pytest.mark.parametrize("seed", range(24))
def test_faults_leave_each_sample_in_one_step_and_one_clock(seed):
    world = World(seed, 0.01, quorum=1 + seed % 2, samples=150)

    def script():
        for at in range(3):
            world.keep_running(f"s{at}", 1.0 + at)
        world.sleep(500)
        world.rate = 0
        while max(record.totals.samples for record in world.records.values()) < 150:
            assert world.now < 3000
            world.sleep(20)

    world.run(script)
    assert all(len(each) == 1 for each in world.outcomes.values())
    for at, record in world.records.items():
        (model,), totals = world.outcomes[at], record.totals
        named = [e for start, stop in totals.trained["data"] for e in range(start, stop)]
        assert sorted(model) == named and totals.samples == len(model)
        assert sum(site.steps for site in totals.sites.values()) == len(model)
        if before := world.records.get(at - 1):
            assert totals.steps - before.totals.steps == max(e.turn_steps for e in record.parts)
    assert sorted(*world.outcomes[max(world.outcomes)]) == [*range(150)]
    assert sum(world.faults[each] for each in FAULTS) > 5


def waits_with(disturb, rounds_for=60):
    """How much longer than usual each round takes, with three sites."""
    world = World(0)

    def script():
        sites = [world.keep_running(name) for name in "abc"]
        world.sleep(20)
        disturb(*sites)
        world.sleep(rounds_for)

    world.run(script)
    require_one_history(world)
    lengths = [b - a for a, b in pairwise(world.closed_at.values())]
    return [each - max(lengths[:3]) for each in lengths], world.jobs[1].last


@pytest.mark.parametrize("victim", [0, 2], ids=["the closer", "another"])
@pytest.mark.parametrize("when", ["dies before", "dies after"])
@pytest.mark.parametrize("request_", ["put data", "put rounds", "get data", "create rounds"])
def test_a_death_costs_one_grace_once(victim, when, request_):
    def disturb(*sites):
        wanted = request_ if victim == 0 or request_ != "create rounds" else "get rounds"
        sites[victim].restarts, sites[victim].dies_at = False, (wanted, when)

    waits, last = waits_with(disturb)
    assert len(last.parts) == 2
    assert sum(each > 1.5 for each in waits) == 1 and max(waits) < 1.25 * GRACE


def test_a_slow_upload_is_not_taken_for_a_death():
    waits, last = waits_with(lambda a, b, c: setattr(c, "upload_seconds", 4 * GRACE), 150)
    assert len(last.parts) == 3 and sum(each > 3 * GRACE for each in waits) >= 3


def test_an_outage_drops_nobody():
    def disturb(a, b, c):
        a.world.away_until = a.world.now + 60

    _, last = waits_with(disturb, 100)
    assert len(last.parts) == 3 and not last.absent
