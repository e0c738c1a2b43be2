"""Random trees, periods, weights, shapes and dtypes on real ranks, against independent results."""

import warnings
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.algorithms.model_averaging.hierarchical_model_averager import (
    HierarchicalModelAverager,
)

from hsgd import Hierarchy, Level, TransportOptions
from hsgd.comm import shard_plans
from hsgd.comm.base import ChunkAssignment
from hsgd.comm.tree import MAX_FAN_IN, build_tree
from hsgd.replica.chunks import Rows, cut
from tests import reference
from tests.helpers import flat, wrap
from tests.strategies import examples, levels_of, shapes, weighted_trees

STEPS, LR = 7, 0.25
TOLERANCE = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 1e-2, torch.bfloat16: 8e-2}
transports = st.builds(
    TransportOptions,
    algorithm=st.sampled_from(["auto", "tiered", "flat"]),
    bucket_bytes=st.sampled_from([None, 24, 100]),
    shared_memory=st.booleans(),
    collectives=st.booleans(),
)


def target(worker, step, size):
    return np.random.default_rng([worker, step]).normal(size=size)


def descend(parameters, optimizer, worker, after_step=lambda: None):
    """SGD on |x - target|² / 2. Returns the model after every step."""
    sizes, history = [p.numel() for p in parameters], []
    for step in range(1, STEPS + 1):
        goals = torch.from_numpy(target(worker, step, sum(sizes))).split(sizes)
        for p, goal in zip(parameters, goals, strict=True):
            p.grad = p.detach() - goal.view(p.shape).to(p.dtype)
        optimizer.step()
        after_step()
        history.append(flat(p.double() for p in parameters).numpy())
    return np.stack(history)


def train(group, levels, weights=None, layout=(((3, 2), torch.float64),), options=None):
    # Reversed strides, so that buckets are cut from tensors that are not contiguous.
    tensors = [torch.ones(shape[::-1], dtype=dtype) for shape, dtype in layout]
    parameters = [torch.nn.Parameter(t.permute(tuple(reversed(range(t.dim()))))) for t in tensors]
    weight = weights[group.rank()] if weights else 1.0
    options = dict(options or {})
    if hosts := options.pop("hosts", None):
        options["transport"] = replace(options["transport"], host=hosts[group.rank()])
    optimizer = wrap(group, parameters, levels, LR, weight=weight, **options)
    return descend(parameters, optimizer, group.rank())


@examples(60)
@given(weighted_trees(), shapes, transports, st.integers(0, 2), st.data())
def test_trajectory_matches_numpy_and_members_agree(ranks, case, shapes, transport, warmup, data):
    tree, weights = case
    layout = [(shape, data.draw(st.sampled_from(list(TOLERANCE)))) for shape in shapes]
    hosts = data.draw(st.lists(st.sampled_from("ab"), min_size=6, max_size=6))
    options = {"transport": transport, "warmup_steps": warmup, "hosts": hosts}
    got = np.stack(ranks(len(weights), train, levels_of(tree), weights, layout, options), axis=1)
    tolerance = np.concatenate([np.full(int(np.prod(s)), TOLERANCE[d]) for s, d in layout])
    size = len(tolerance)
    expected = reference.trajectory(
        np.ones(size), lambda j, t, x: x - target(j, t, size), LR, tree, weights, STEPS, warmup
    )
    assert (np.abs(got - expected) <= tolerance).all()
    for step in range(1, STEPS + 1):
        for members, period in (group for level in tree for group in level):
            if step % period == 0:
                assert (got[step - 1, members] == got[step - 1, members[0]]).all()


def rounds_only(group, levels, weights, transport):
    x = torch.nn.Parameter(torch.zeros(37, dtype=torch.float64))
    optimizer = wrap(group, [x], levels, weight=weights[group.rank()], transport=transport)
    history = []
    for step in range(STEPS):
        x.data.copy_(torch.from_numpy(target(group.rank(), step, 37)))
        optimizer.step()
        history.append(x.detach().numpy().copy())
    return np.stack(history)


@examples(20)
@given(weighted_trees(), transports)
def test_a_round_keeps_the_weighted_mean(ranks, case, transport):
    tree, weights = case
    after = ranks(len(weights), rounds_only, levels_of(tree), weights, transport)
    before = [[target(j, step, 37) for step in range(STEPS)] for j in range(len(weights))]
    means = (np.average(each, axis=0, weights=weights) for each in (before, after))
    np.testing.assert_allclose(*means, atol=1e-12)


@examples(10)
@given(st.integers(2, 6), st.integers(1, 3), st.integers(1, 3))
def test_equal_periods_and_one_group_are_local_sgd(ranks, workers, size, period):
    local = ranks(workers, train, [Level(period)])
    equal_periods = ranks(workers, train, [Level(period, group_size=size), Level(period)])
    one_group = ranks(workers, train, [Level(period, group_size=workers), Level(2 * period)])
    np.testing.assert_allclose(equal_periods, local, atol=1e-12)
    np.testing.assert_allclose(one_group, local, atol=1e-12)


def beside_ddp(group, size, momentum):
    results = []
    for use_ddp in (False, True):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Tanh()).double()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=momentum)
        if use_ddp:
            model = torch.nn.parallel.DistributedDataParallel(model, process_group=group)
        else:
            optimizer = wrap(group, optimizer, [Level(1, group_size=size), Level(1)])
        for step in range(STEPS):
            optimizer.zero_grad()
            model(torch.from_numpy(target(group.rank(), step, (5, 3)))).square().mean().backward()
            optimizer.step()
        results.append(flat(model.parameters()))
    return results


@examples(5)
@given(st.integers(2, 5), st.integers(1, 3), st.sampled_from([0.0, 0.9]))
def test_period_one_with_sgd_is_ddp(ranks, workers, size, momentum):
    for ours, ddp in ranks(workers, beside_ddp, size, momentum):
        torch.testing.assert_close(ours, ddp, atol=1e-12, rtol=0)


def pytorch_averager(_, sizes):
    parameters = [torch.nn.Parameter(torch.ones(3, 2, dtype=torch.float64))]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        averager = HierarchicalModelAverager(sizes)
    averager.step = 1
    optimizer = torch.optim.SGD(parameters, lr=LR)
    return descend(
        parameters, optimizer, dist.get_rank(), lambda: averager.average_parameters(parameters)
    )


@examples(4)
@given(st.sampled_from([(8,), (2, 8), (4, 8), (2, 4, 8)]), st.integers(1, 2))
def test_equal_groups_match_pytorchs_averager(ranks, sizes, first_period):
    by_period = {first_period * 2**level: size for level, size in enumerate(sizes)}
    levels = [Level(period, group_size=size) for period, size in by_period.items()]
    theirs = ranks(8, pytorch_averager, by_period)
    np.testing.assert_allclose(ranks(8, train, levels), theirs, atol=1e-12)


@given(shapes, st.integers(1, 80), st.booleans(), st.sampled_from([1, 4]))
def test_chunks_hold_each_value_once_and_in_order(shapes, most, strided, unit):
    tensors = [torch.randn(3, *shape[::-1], 2) for shape in shapes]
    tensors = [t[..., 0].permute(0, *range(t.dim() - 2, 0, -1)) if strided else t for t in tensors]
    before, rows = [each.clone() for each in tensors], Rows([2, 0])
    padded = [
        torch.nn.functional.pad(e[[2, 0]].reshape(2, e[0].numel()), (0, -e[0].numel() % unit))
        for e in before
    ]
    wanted = torch.cat(padded, dim=1)
    cuts = shard_plans.cut_plain(wanted.shape[1] // unit, most)
    assignments = [
        ChunkAssignment(start * unit, stop * unit, True, True, (), None) for start, stop in cuts
    ]
    for seat, chunk in zip(assignments, cut(tensors, assignments, unit), strict=True):
        assert 0 < seat.stop - seat.start <= most * unit
        values = chunk.read_into(rows, torch.full((2, seat.stop - seat.start), torch.nan))
        assert torch.equal(values, wanted[:, seat.start : seat.stop])
        chunk.write(rows, values + 1)
    for tensor, old in zip(tensors, before, strict=True):
        assert torch.equal(tensor[[2, 0]], old[[2, 0]] + 1) and torch.equal(tensor[1], old[1])


def contributions(group, bucket_bytes, algorithm):
    parameters = [torch.nn.Parameter(torch.zeros(size)) for size in (1, 50, 3, 17)]
    transport = TransportOptions(algorithm=algorithm, bucket_bytes=bucket_bytes)
    optimizer = wrap(group, parameters, [Level(1, group_size=3), Level(1)], transport=transport)
    for p in parameters:
        p.data.copy_((1 + torch.arange(len(p))) * 8.0 ** group.rank())
    optimizer.step()
    return flat(p / (1 + torch.arange(len(p))) for p in parameters)


@examples(10)
@given(st.integers(1, 400), st.sampled_from(["tiered", "flat"]))
def test_each_element_is_reduced_once_for_any_bucket_size(ranks, bucket_bytes, algorithm):
    for result in ranks(4, contributions, bucket_bytes, algorithm):
        assert result.tolist() == pytest.approx([(1 + 8 + 64 + 512) / 4] * 71)


@examples(30)
@given(weighted_trees(max_workers=70), st.booleans())
def test_trees_of_large_groups_are_even_and_hold_each_worker_once(case, by_children):
    tree, weights = case
    hierarchy = Hierarchy(levels_of(tree), len(weights))
    root = build_tree(hierarchy, hierarchy.everyone, by_children, MAX_FAN_IN)
    if by_children:
        found = [tuple(sorted(child.workers)) for child in root.children]
        assert tuple(found) == hierarchy.children(hierarchy.everyone)
    tier = list(root.children) if by_children else [root]
    assert all(node.fan_in <= MAX_FAN_IN for node in tier)
    while tier[0].children:
        assert all(node.children for node in tier)
        tier = [child for node in tier for child in node.children]
    assert sorted(node.workers for node in tier) == [(worker,) for worker in range(len(weights))]


def through_many_hops(group, weights):
    with mock.patch("hsgd.comm.topology.MAX_FAN_IN", 2):
        return rounds_only(group, [Level(1)], weights, TransportOptions(bucket_bytes=64))


def test_a_group_too_large_for_one_hop_takes_the_weighted_mean(ranks):
    weights = [1, 3, 0.5, 2, 1, 7, 4]
    before = [[target(j, step, 37) for step in range(STEPS)] for j in range(7)]
    for got in ranks(7, through_many_hops, weights):
        np.testing.assert_allclose(got, np.average(before, axis=0, weights=weights), atol=1e-12)
