"""Across sites, the automatic mode follows the rounds that it has timed, and then settles."""

import pytest

from hsgd import Level, Network, Workload
from hsgd.comm.exchange import Report
from hsgd.planning import across

WORKLOAD = Workload(step_seconds=0.07, parameters=250_000, tensors=(10_000,) * 25)
NETWORK = across.through_store(Network.regular([1], [1e9]), 2, 24_000, 0.02)


def timings(seconds):
    """List the last level after each round, which is heard one turn after it has begun."""
    last = Level(128, compress="sign", outer_optimizer="flat", overlap_steps=50, fragments=2)
    retiming, levels, found = across.Retiming(), [Level(64), last], []
    for round_, own in enumerate(seconds):
        interval = levels[-1].period // 2
        network = retiming.as_timed(NETWORK, WORKLOAD, levels[-1])
        levels = retiming.levels(network, WORKLOAD, levels, 512) or levels
        retiming.hear(Report(round_, {}, {}, own, 0.07, interval))
        found.append(levels[-1])
    return found


@pytest.mark.parametrize("seconds", [0.5, 1.7, 1.8, 1.9, 2.0, 6.0])
def test_it_hides_the_rounds_and_settles(seconds):
    *_, last = found = timings([seconds * (1 + 0.04 * (at % 3)) for at in range(30)])
    assert 1.08 * seconds < 0.07 * last.overlap_steps < 2.2 * seconds
    assert set(found[10:]) == {last}


def test_one_slow_round_changes_nothing_and_a_slower_link_does():
    found = timings([1.0] * 12 + [9.0] + [1.0] * 14 + [3.0] * 6)
    assert len(set(found[10:28])) == 1 and 0.07 * found[-1].overlap_steps > 3
