"""SharedBatches with no sites: the order, the deal to a job's ranks, and resuming."""

import copy
import logging
from itertools import chain

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.utils.data import DataLoader

import hsgd
from hsgd import Level, SharedBatches
from hsgd.sampling.order import samples_at
from hsgd.schedule import ranges
from tests.helpers import outcome, parameter, subgroup, wrap

pairs = st.lists(st.tuples(st.integers(0, 30), st.integers(0, 30)), max_size=5)


def members(numbers):
    return {each for start, stop in numbers for each in range(start, stop)}


@given(pairs, pairs, st.integers(0, 30))
def test_ranges_are_sets(one, other, count):
    assert members(ranges.union(one, other)) == members(one) | members(other)
    assert members(left := ranges.without(one, other)) == members(one) - members(other)
    assert ranges.overlap(one, other) == bool(members(one) & members(other))
    assert sorted(members(ranges.first(left, count))) == sorted(members(left))[:count]
    assert ranges.size(left) == len(members(left))


@pytest.mark.parametrize("size", [1, 2, 3, 17, 256, 1000])
def test_each_epoch_is_a_permutation(size):
    epochs = np.reshape(samples_at(np.arange(3 * size), size, 7), (3, size))
    assert (np.sort(epochs) == np.arange(size)).all()
    if size == 1000:
        others = [epochs[1], np.arange(size), samples_at(np.arange(size), size, 8)]
        assert all(abs(np.corrcoef(epochs[0], each)[0, 1]) < 0.12 for each in others)
        assert abs(np.corrcoef(epochs[0, 1:], epochs[0, :-1])[0, 1]) < 0.12


def drawn(optimizer, batches, accumulate=1, stop=None, **loading):
    steps, step = [], []
    for batch in DataLoader(range(10**6), batch_sampler=batches, **loading):
        step.append(batch.tolist())
        if len(step) == accumulate:
            optimizer.step()
            steps, step = [*steps, step], []
            if len(steps) == stop:
                break
    assert not step
    return steps


def samples_in(steps):
    return [each for step in steps for batch in step for each in batch]


def on_workers(group, size, epochs, accumulate):
    optimizer = wrap(group, [parameter(0.0)], [Level(3)])
    batches = SharedBatches(optimizer, range(size), 4, epochs=epochs, accumulate=accumulate)
    length, steps = len(batches), drawn(optimizer, batches, accumulate)
    optimizer.finish()
    assert length == accumulate * len(steps) and batches.progress == 1
    return steps


@pytest.mark.parametrize(("size", "epochs", "accumulate"), [(96, 1, 1), (49, 1, 1), (37, 2, 2)])
def test_workers_take_equally_many_steps_and_each_sample_once(ranks, size, epochs, accumulate):
    by_worker = ranks(3, on_workers, size, epochs, accumulate)
    assert len({len(steps) for steps in by_worker}) == 1
    assert sorted(samples_in(chain(*by_worker))) == sorted([*range(size)] * epochs)
    assert all(1 <= len(batch) <= 4 for step in chain(*by_worker) for batch in step)


def on_shards(_, kind):
    workers = [subgroup(0, 2), subgroup(1, 3)][dist.get_rank() % 2]
    shards = [subgroup(0, 1), subgroup(2, 3)][dist.get_rank() // 2 % 2]
    if dist.get_rank() >= 4:
        return None
    model, mesh = nn.Linear(4, 4), DeviceMesh.from_group(shards, "cpu")
    if kind == "fsdp":
        fully_shard(model, mesh=mesh)
    else:
        parallelize_module(model, mesh, ColwiseParallel())
    optimizer = wrap(workers, list(model.parameters()), [Level(2)], model=model)
    return samples_in(drawn(optimizer, SharedBatches(optimizer, range(40), 2)))


def test_fsdp_ranks_split_the_samples_and_tensor_parallel_ranks_share_them(ranks):
    assert sorted(chain(*ranks(8, on_shards, "fsdp")[:4])) == [*range(40)]
    a, b, c, d = ranks(8, on_shards, "tensors")[:4]
    assert (a, c) == (b, d) and sorted(a + c) == [*range(40)]


@pytest.mark.parametrize("loads_first", [False, True])
def test_a_resumed_job_goes_on_at_the_first_untrained_batch(loads_first):
    def start():
        return wrap(None, [parameter(0.0)], [Level(3)])

    first, second, whole = start(), start(), start()
    early = drawn(first, SharedBatches(first, range(50), 4, epochs=2), stop=7, num_workers=1)
    state = copy.deepcopy(first.state_dict())
    if loads_first:
        second.load_state_dict(state)
    batches = SharedBatches(second, range(50), 4, epochs=2)
    if not loads_first:
        second.load_state_dict(state)
    assert batches.progress == 0.28
    wanted = drawn(whole, SharedBatches(whole, range(50), 4, epochs=2))
    assert early + drawn(second, batches) == wanted


def test_a_second_pass_is_empty_and_says_why(caplog):
    optimizer = wrap(None, [parameter(0.0)], [Level(3)])
    batches = SharedBatches(optimizer, range(6), 4, shuffle=False)
    assert drawn(optimizer, batches) == [[[0, 1, 2, 3]], [[4, 5]]]
    with caplog.at_level(logging.WARNING):
        assert list(batches) == [] and "give it epochs=" in caplog.text


def with_own_seeds(group):
    optimizer = wrap(group, [parameter(0.0)], [Level(3)])
    return outcome(lambda: SharedBatches(optimizer, range(9), 2, seed=group.rank()))


def test_bad_arguments_are_refused(ranks):
    optimizer = wrap(None, [parameter(0.0)], [Level(3)])
    with pytest.raises(TypeError, match="must be an HSGD"):
        SharedBatches(torch.optim.SGD([parameter(0.0)]), range(9), 2)
    with pytest.raises(ValueError, match="the data's length"):
        SharedBatches(optimizer, [], 2)
    for name in "epochs", "accumulate":
        with pytest.raises(ValueError, match=name):
            hsgd.SharedBatches(optimizer, range(9), 2, **{name: 0})
    assert all("other arguments than worker 0" in str(e) for e in ranks(2, with_own_seeds))


def test_accumulation_that_it_was_not_told_of_is_refused():
    optimizer = wrap(None, [parameter(0.0)], [Level(3)])
    with pytest.raises(ValueError, match="give it accumulate="):
        drawn(optimizer, SharedBatches(optimizer, range(400), 2), accumulate=4)
