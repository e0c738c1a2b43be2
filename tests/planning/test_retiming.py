"""Across sites, the automatic mode follows the rounds that it has timed, and then settles."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

import hsgd
from hsgd import Level, Network, Workload
from hsgd.comm.exchange import Report
from hsgd.planning import across
from hsgd.planning.auto import Autopilot
from hsgd.planning.retiming import Retiming
from hsgd.sites import joining
from tests.sites.site_jobs import network, train

WORKLOAD = Workload(step_seconds=0.07, parameters=2_500_000, tensors=(100_000,) * 25)


def timings(seconds, sites=2, fragments=2, workload=WORKLOAD, **more):
    """List the last level after each round, which is heard one turn after it has begun."""
    last = Level(
        128, compress="int2", outer_optimizer="flat", overlap_steps=30, fragments=fragments
    )
    retiming, levels, found = Retiming(), [Level(32), last], []
    predicted = across.through_store(Network.regular([1], [1e9]), sites, 240_000, 0.02)
    for round_, own in enumerate(seconds):
        interval = levels[-1].period // fragments
        network = retiming.as_timed(predicted, workload, levels[-1])
        levels = retiming.levels(network, workload, levels, 512) or levels
        retiming.hear(Report(round_, {}, {}, own, 0.07, interval, **more))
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


def turn_and_overlap(**figures):
    last = timings([2.1] * 30, fragments=4, upload_seconds=1.0, **figures)[-1]
    return 0.07 * last.period / 4, 0.07 * last.overlap_steps


@pytest.mark.parametrize("case", [{}, {"sites": 8, "has_combiner": True}])
def test_two_sites_or_a_combiners_send_a_fragment_while_the_last_comes_down(case):
    turn, overlap = turn_and_overlap(**case)
    assert 1.3 < turn < 1.6 and 2.1 < overlap < 2.8


def test_turns_grow_where_rounds_pile_up():
    assert 1.8 < turn_and_overlap(backlog_seconds=1.8)[0] < 2.1


@pytest.mark.parametrize(
    "case", [{"sites": 8}, {"workload": replace(WORKLOAD, parameters=250_000)}]
)
def test_among_more_sites_or_with_small_parts_a_round_lands_before_the_next(case):
    turn, overlap = turn_and_overlap(**case)
    assert 2.1 < overlap < turn < 3.2


def levels_with_inner_rounds_of(group, store, seconds):
    """A site of two workers, whose probe has found them close, is told these times instead."""
    survey, on_round, times = joining.survey, Autopilot.on_round, iter(seconds)
    with (
        mock.patch.object(joining, "survey", lambda site: (2, 300.0, 0.01, survey(site)[3])),
        mock.patch.object(
            Autopilot, "on_round", lambda self, at, *_: on_round(self, at, next(times), 0.0)
        ),
    ):
        model, sites = network(), hsgd.Sites(store, "a", quorum=1)
        inner, auto = torch.optim.AdamW(model.parameters()), hsgd.Auto(longest=32, step_seconds=10)
        optimizer = hsgd.HSGD(inner, auto, model=model, sites=sites, process_group=group)
        train(model, optimizer, group.rank(), 100)
        optimizer.finish()
        optimizer.close()
    return optimizer.hierarchy.levels


@pytest.mark.slow
def test_inside_a_site_the_period_follows_slow_rounds_but_not_a_single_one(ranks, tmp_path):
    cases = {"quick": [1e-3] * 200, "once": [60.0] + [1e-3] * 200, "slow": [3.0] * 200}
    quick, once, slow = (
        ranks(2, levels_with_inner_rounds_of, tmp_path / name, seconds)[0]
        for name, seconds in cases.items()
    )
    assert once == quick and quick[0].period == 1 and slow[0].period >= 4
    assert slow[-1] == quick[-1]  # Other sites count on that.
