"""Random trees, periods, weights, shapes and dtypes on real ranks, against independent results."""

import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.algorithms.model_averaging.hierarchical_model_averager import (
    HierarchicalModelAverager,
)

from hsgd import Hierarchy, Level, TransportOptions
from hsgd.transport.buckets import cut
from hsgd.transport.payload import Payload
from hsgd.transport.routes import MAX_FAN_IN, Routes, build_tree
from tests import reference
from tests.helpers import flat, wrap
from tests.strategies import levels_of, shapes, weighted_trees

STEPS, LR = 7, 0.25
TOLERANCE = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 1e-2, torch.bfloat16: 8e-2}
transports = st.builds(
    TransportOptions,
    algorithm=st.sampled_from(["auto", "tiered", "flat"]),
    bucket_bytes=st.sampled_from([None, 24, 100]),
    shared_memory=st.booleans(),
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
    optimizer = wrap(group, parameters, levels, LR, weight=weight, **options or {})
    return descend(parameters, optimizer, group.rank())


@settings(max_examples=60)
@given(weighted_trees(), shapes, transports, st.integers(0, 2), st.data())
def test_trajectory_matches_numpy_and_members_agree(ranks, case, shapes, transport, warmup, data):
    tree, weights = case
    layout = [(shape, data.draw(st.sampled_from(list(TOLERANCE)))) for shape in shapes]
    options = {"transport": transport, "warmup_steps": warmup}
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


@settings(max_examples=20)
@given(weighted_trees(), transports)
def test_a_round_keeps_the_weighted_mean(ranks, case, transport):
    tree, weights = case
    after = ranks(len(weights), rounds_only, levels_of(tree), weights, transport)
    before = [[target(j, step, 37) for step in range(STEPS)] for j in range(len(weights))]
    means = (np.average(each, axis=0, weights=weights) for each in (before, after))
    np.testing.assert_allclose(*means, atol=1e-12)


@settings(max_examples=10)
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


@settings(max_examples=5)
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


@settings(max_examples=4)
@given(st.sampled_from([(8,), (2, 8), (4, 8), (2, 4, 8)]), st.integers(1, 2))
def test_equal_groups_match_pytorchs_averager(ranks, sizes, first_period):
    by_period = {first_period * 2**level: size for level, size in enumerate(sizes)}
    levels = [Level(period, group_size=size) for period, size in by_period.items()]
    theirs = ranks(8, pytorch_averager, by_period)
    np.testing.assert_allclose(ranks(8, train, levels), theirs, atol=1e-12)


@given(shapes, st.integers(1, 300), st.booleans())
def test_buckets_hold_each_element_once(shapes, bucket_bytes, strided):
    tensors = [torch.zeros(1, *shape, 2) for shape in shapes]
    tensors = [t[..., 0].transpose(0, -1) if strided else t for t in tensors]
    for bucket in cut(Payload(mean=tensors), bucket_bytes):
        assert 0 < 4 * bucket.numel <= max(bucket_bytes, 4)
        bucket.write_from(bucket.read_into(torch.empty(bucket.numel)) + 1)
    assert all((tensor == 1).all() for tensor in tensors)


def contributions(group, bucket_bytes, algorithm):
    parameters = [torch.nn.Parameter(torch.zeros(size)) for size in (1, 50, 3, 17)]
    transport = TransportOptions(algorithm=algorithm, bucket_bytes=bucket_bytes)
    optimizer = wrap(group, parameters, [Level(1, group_size=3), Level(1)], transport=transport)
    for p in parameters:
        p.data.copy_((1 + torch.arange(len(p))) * 8.0 ** group.rank())
    optimizer.step()
    return flat(p / (1 + torch.arange(len(p))) for p in parameters)


@settings(max_examples=10)
@given(st.integers(1, 400), st.sampled_from(["tiered", "flat"]))
def test_each_element_is_reduced_once_for_any_bucket_size(ranks, bucket_bytes, algorithm):
    for result in ranks(4, contributions, bucket_bytes, algorithm):
        assert result.tolist() == pytest.approx([(1 + 8 + 64 + 512) / 4] * 71)


@settings(max_examples=30)
@given(weighted_trees(max_workers=70), st.integers(0, 50), st.booleans())
def test_routes_of_large_groups_give_the_weighted_mean(case, turn, is_flat):
    tree, weights = case
    hierarchy = Hierarchy(levels_of(tree), len(weights))
    root = build_tree(hierarchy, weights, hierarchy.everyone)
    assert root.fan_in <= MAX_FAN_IN
    routes = [Routes(root, worker, is_flat, 1).hops(turn) for worker in range(len(weights))]
    held = dict(enumerate(np.eye(len(weights))))
    for hops in zip(*routes, strict=True):
        for worker, hop in enumerate(hops):
            if hop.sources:
                assert all(hops[s].parent == worker for s in hop.sources if s != worker)
                values = {source: held.pop(source) for source in hop.sources}
                for into, other, share in hop.merges:
                    values[into] = (1 - share) * values[into] + share * values[other]
                held[worker] = values[hop.sources[0]]
    (shares,) = held.values()
    np.testing.assert_allclose(shares, np.array(weights) / sum(weights))
