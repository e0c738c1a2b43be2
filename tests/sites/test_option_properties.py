"""Random combinations of options through a store, against NumPy: with a restart, and healing."""

import dataclasses
import functools
import tempfile
import warnings
from datetime import timedelta
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

import hsgd
from hsgd import Level, SyncError
from tests import reference_options
from tests.engine.option_runs import (
    BETA,
    SIZES,
    STEPS,
    Point,
    PointWithBuffer,
    assert_follows,
    expected,
    make_inner,
    rate,
    take_step,
    target,
    through_a_file,
    values_of,
)
from tests.helpers import TIMEOUT, flat, nesterov, outcome, subgroup, warnings_said, wrap
from tests.reference import mean_of
from tests.sites.site_jobs import at_once
from tests.strategies import examples, levels_with, trees_with_options


def without(options, *names):
    return {name: value for name, value in options.items() if name not in names}


def for_sites(options, sites):
    """Leave out what sites refuse, or do otherwise than one job."""
    *inner, last = options
    # An inner group's draw goes by its number, which each site counts from 0.
    inner = [without(each, "participation") for each in inner]
    inner = [
        without(e, "compress", "mean_residual") if e.get("compress") == "int2" else e for e in inner
    ]
    last = without(last, "average_state_every")
    if last.get("compress") == "int2" and sites > 2:  # One matrix cannot be shared out fairly.
        last = without(last, "flat")
    if "participation" in last and sites > 2:  # One job would code even the mean of two again.
        last = without(last, "compress", "residual_in_model", "mean_residual")
    return [*inner, last]


def sites_of(tree):
    """The children of the last level."""
    if len(tree) == 1:
        return [[worker] for worker in sorted(tree[0][0][0])]
    return sorted(sorted(members) for members, _ in tree[-2])


def own_levels(levels, site):
    """Those of one job for all workers, as the job of this site states them."""
    own = []
    for level in levels[:-1]:
        inside = [at for at, group in enumerate(level.groups) if group[0] in site]
        groups = [[site.index(worker) for worker in level.groups[at]] for at in inside]
        periods = [level.period[at] for at in inside]
        own.append(dataclasses.replace(level, groups=groups, period=periods))
    return [*own, dataclasses.replace(levels[-1], groups=None)]


def joined(group, store, sites, levels, weights, worker, make=Point, **options):
    site = next(each for each in sites if worker in each)
    model, grace = make(), timedelta(seconds=30)
    options["sites"] = hsgd.Sites(store, f"site{site[0]}", quorum=len(sites), grace=grace)
    inner, levels = make_inner(model.parameters()), own_levels(levels, site)
    return model, wrap(group, inner, levels, model=model, weight=weights[worker], **options)


def group_among(sites):
    groups = [subgroup(*site) for site in sites]  # Every rank of the pool asks for all of them.
    return next((g for g, site in zip(groups, sites, strict=True) if dist.get_rank() in site), None)


#: A sample of the usual size would overwrite all of this model's state, and so hide a wrong step.
short_samples = mock.patch("hsgd.sites.state._LEAST_SAMPLE", 1)


@short_samples
def as_sites(_, store, sites, levels, weights, restart_at):
    everyone = subgroup(*range(len(weights)))
    if (group := group_among(sites)) is None:
        return None
    worker, history = dist.get_rank(), []
    setting = group, store, sites, levels, weights, worker, PointWithBuffer
    model, optimizer = joined(*setting)
    for step in range(1, STEPS + 1):
        history.append(take_step(model, optimizer, worker, step))
        if step == restart_at:
            saved = through_a_file([model.state_dict(), optimizer.state_dict()])
            optimizer.close()
            dist.barrier(everyone)  # Or the run could go on without a site that is not drawn.
            model, optimizer = joined(*setting)
            model.load_state_dict(saved[0])
            optimizer.load_state_dict(saved[1])
    optimizer.finish()
    optimizer.close()
    return np.stack([*history, values_of(model)])


@examples(40)
@given(trees_with_options(), st.integers(1, STEPS))
def test_sites_follow_numpy_through_a_restart(ranks, case, restart_at):
    tree, weights, options = case
    options = for_sites(options, len(sites_of(tree)))
    assert_follows(*ours_and_numpys(ranks, tree, weights, options, restart_at))


DRIFT, HALF = {"correct_drift": True}, {"participation": 0.5}
PIPELINED = {"fragments": 2, "overlap_steps": 3}
FEDERATED = {
    "drift on both levels": (2, DRIFT, DRIFT | {"compress": "int8"}),
    "drift, sliced and pipelined": (3, {}, DRIFT | PIPELINED | {"compress": "int4"}),
    "drift, eager": (3, DRIFT, DRIFT | {"outer": (0.7, 0.9), "overlap_steps": 1, "eager": True}),
    "one of two, coded": (2, {}, HALF | {"compress": "int4", "overlap_steps": 2}),
    "drift, sliced, two bits": (3, {}, DRIFT | {"compress": "int2"}),
    "two bits, the mean's residual": (3, {}, {"compress": "int2", "mean_residual": True}),
    "two bits, flat": (2, {}, PIPELINED | {"compress": "int2", "outer": (0.7, 0.5), "flat": True}),
    "drawn, pipelined": (3, {}, HALF | PIPELINED),
    "drawn, with drift": (4, DRIFT, DRIFT | {"participation": 0.6}),
    "drawn, with drift, pipelined": (4, {}, DRIFT | HALF | PIPELINED),
}


@pytest.mark.sampled(14)
@pytest.mark.parametrize("case", FEDERATED)
def test_drift_and_draws_follow_numpy_on_sites_of_several_workers(ranks, case):
    count, *options = FEDERATED[case]
    sites = [[0, 1, 2], [3, 4], [5], [6]][:count]
    workers = [worker for site in sites for worker in site]
    tree = [[(site, 2) for site in sites], [(workers, 4)]]
    weights = [(2 + worker) ** 0.5 for worker in workers]
    got, wanted = ours_and_numpys(ranks, tree, weights, options, restart_at=13)
    decided = ~np.isnan(wanted)  # The reference gives NaN for what follows from a tie in rounding.
    np.testing.assert_allclose(got[decided], wanted[decided], atol=1e-9)
    assert decided.mean() > 0.8


def until_each_ends(_, store, sites, levels, weights, counts):
    if (group := group_among(sites)) is None:
        return None
    worker = dist.get_rank()
    model, optimizer = joined(group, store, sites, levels, weights, worker)
    for step in range(1, counts[worker] + 1):
        take_step(model, optimizer, worker, step)
    optimizer.finish()
    optimizer.close()
    return values_of(model)


@pytest.mark.sampled(4)
@pytest.mark.parametrize("last", [HALF, {"overlap_steps": 1}, {"compress": "int8"}], ids=str)
def test_workers_and_sites_that_are_out_of_data_gain_nothing(ranks, tmp_path, last):
    sites, counts, options = [[0, 1], [2], [3]], [8, 20, 12, 20], [{}, DRIFT | last]
    tree, weights = [[(site, 2) for site in sites], [([0, 1, 2, 3], 4)]], [1, 2**0.5, 3**0.5, 2]
    setting = tmp_path, sites, levels_with(tree, options), weights, counts
    got = np.stack(ranks(ranks.size, until_each_ends, *setting)[:4])
    np.testing.assert_allclose(got, expected(tree, weights, options, counts=counts)[-1], atol=1e-9)


def ours_and_numpys(ranks, tree, weights, options, restart_at):
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as store:
        setting = store, sites_of(tree), levels_with(tree, options), weights, restart_at
        got = np.stack(ranks(ranks.size, as_sites, *setting)[: len(weights)], axis=1)
        final = flat(hsgd.load_mean(store).values()).numpy()
    assert (got[-1] == final).all()
    numpys = functools.partial(expected, buffer=True, kind=reference_options.RunOfSites)
    steps = numpys(tree, weights, options)[:STEPS]
    end = numpys(tree, weights, options, counts=[STEPS] * len(weights))[-1:]
    return got, np.concatenate([steps, end])


class Healing(reference_options.Run):
    """The ``sick`` worker is left out of one round, and takes the anchor as that lands."""

    def __init__(self, sick, sick_at, *arguments):
        super().__init__(*arguments)
        (self.group,) = self.groups.values()
        self.group.children.sort(key=lambda child: child == [sick])
        self.sick, self.left_out_at = sick, sick_at + -sick_at % self.interval(self.group)
        self.healed_at = self.left_out_at + self.option(self.group, "overlap_steps", 0)

    def round(self, group, step, guessing):
        children = group.children
        group.children = children[: len(children) - (step == self.left_out_at)]
        found = super().round(group, step, guessing)
        group.children = children
        return found

    def scaled(self, changes, weights, step):
        """FedNova: fewer steps lie behind the sick site's first change after its healing."""
        steps = dict.fromkeys(changes, min(step, self.group.period))
        if step > self.healed_at:
            steps[len(steps) - 1] = min(steps[0], step - self.healed_at)
        mean = mean_of(steps, weights, changes)
        return {site: change * (mean / steps[site]) for site, change in changes.items()}

    def step(self, step, *arguments):
        super().step(step, *arguments)
        if step == self.healed_at:
            self.x[self.sick], self.velocity[self.sick] = self.group.last, 0 * self.group.last


def healed_by_numpy(tree, weights, options, sick, sick_at):
    parts = []
    for tensor, part in enumerate((slice(SIZES[0]), slice(SIZES[0], None))):
        turns, shape = [tensor % options[0].get("fragments", 1)], None if tensor else (10, 15)
        run = Healing(
            sick, sick_at, np.ones(SIZES[tensor]), tree, options, weights, turns, 0, shape
        )
        history = []
        for step in range(1, STEPS + 1):
            run.step(step, lambda j, at, x, part=part: x - target(j, at)[part], rate(step), BETA)
            history.append(np.stack(run.x))
        parts.append(np.stack(history))
    wanted = np.concatenate(parts, axis=-1)
    wanted[sick_at - 1 : run.healed_at - 1, sick] = np.nan  # Until then, it may hold anything.
    return wanted


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*non-finite")
@examples(30)
@given(trees_with_options(max_workers=4), st.integers(0, 3), st.integers(1, 3))
def test_a_site_that_is_not_finite_is_left_out_and_takes_the_result(case, sick, sick_at):
    (*_, last), weights, options = case
    # The others renew their drift terms without it, and it might be the only one drawn.
    options = [without(options[-1], "participation", "correct_drift", "average_state_every")]
    tree, sick = [last], sick % len(weights)
    # The reference heals with one round in flight.
    interval = last[0][1] // options[0].get("fragments", 1)
    options[0]["overlap_steps"] = min(options[0].get("overlap_steps", 0), interval - 1)
    options[0]["eager"] = options[0].get("eager", False) and interval > 1
    sites, levels = sites_of(tree), levels_with(tree, options)

    def run(worker):
        model, optimizer = joined(None, store, sites, levels, weights, worker, on_nonfinite="heal")
        history = []
        for step in range(1, STEPS + 1):
            if (worker, step) == (sick, sick_at):
                model.b.data[3] = torch.nan
            history.append(take_step(model, optimizer, worker, step))
        optimizer.finish()
        optimizer.close()
        return np.stack(history)

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as store, short_samples:
        got = np.stack(at_once(*(functools.partial(run, w) for w in range(len(weights)))), axis=1)
    assert_follows(got, healed_by_numpy(tree, weights, options, sick, sick_at))


def poisoned(_, store, last, victims, at):
    sites = [[0, 1], [2, 3]]
    if (group := group_among(sites)) is None:
        return None
    worker, levels = dist.get_rank(), [Level([2, 2], groups=sites), last]
    model, optimizer = joined(group, store, sites, levels, [1] * 4, worker, on_nonfinite="heal")
    with warnings_said() as said:
        for step in range(1, 12):
            if worker in victims and step == at:
                model.b.data[0] = torch.inf
            take_step(model, optimizer, worker, step)
        optimizer.finish()
    optimizer.close()
    return flat(model.parameters()), said


@pytest.mark.sampled(6)
@pytest.mark.parametrize("at", [3, 11], ids=["in training", "at the end"])
@pytest.mark.parametrize("victims", [[1], [0, 1], [2, 3]], ids=["worker", "leader", "site"])
@pytest.mark.parametrize(
    "last",
    [Level(4), Level(4, compress="int8", outer_optimizer=nesterov(), fragments=2, overlap_steps=1)],
    ids=["plain", "streaming"],
)
def test_sites_of_several_workers_heal(ranks, tmp_path, last, victims, at):
    results = ranks(ranks.size, poisoned, tmp_path, last, victims, at)[:4]
    for worker, (values, said) in enumerate(results):
        assert values.isfinite().all() and torch.equal(values, results[0][0])
        assert worker not in victims or any("non-finite" in each for each in said)


@pytest.mark.parametrize("steps", [1, 2], ids=["at the end", "in a round"])
@pytest.mark.parametrize(("how", "sick"), [("raise", [0]), ("heal", [0, 1])])
def test_what_cannot_be_healed_is_refused_or_undone(tmp_path, how, sick, steps):
    def run(worker):
        model = Point()
        sites = hsgd.Sites(tmp_path, f"s{worker}", quorum=len(sick))
        setting = {"sites": sites, "on_nonfinite": how, "timeout": TIMEOUT}
        optimizer = hsgd.HSGD(make_inner(model.parameters()), [Level(2)], **setting)
        model.b.data[0] = torch.nan
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            error = outcome(lambda: ([optimizer.step() for _ in range(steps)], optimizer.finish()))
        optimizer.close()
        return error

    errors = at_once(*(functools.partial(run, worker) for worker in sick))
    if (how, steps) == (
        "heal",
        1,
    ):  # No round is left to fail in, and each goes back to the anchor.
        assert errors == [None, None]
    else:
        assert all(isinstance(error, SyncError) and "finite" in str(error) for error in errors)
    assert (flat(hsgd.load_mean(tmp_path).values()) == 1).all()
