"""What hsgd asks of a device's runtime: which device, how many streams, and which waits."""

from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import hsgd
from hsgd import Level, TransportOptions
from hsgd.data.feeding import prefetched
from hsgd.planning import probe
from tests.accelerator import cases, runtime
from tests.accelerator.runtime import KIND
from tests.helpers import wrap


def round_in_many_chunks():
    """While one chunk is inside a pair's collective, another is copied to the host."""
    x = torch.nn.Parameter(torch.zeros(2**22, device=KIND))
    host = str(dist.get_rank() // 2)
    transport = TransportOptions(algorithm="tiered", bucket_bytes=2**19, host=host)
    optimizer = wrap(None, [x], [Level(1, groups="host"), Level(1)], transport=transport)
    x.grad = torch.full_like(x, -dist.get_rank())
    optimizer.step()
    optimizer.close()
    return x.detach().cpu().unique().tolist(), optimizer.routes()[1]


def test_the_host_never_waits_without_a_limit_behind_a_collective(on_stand_in):
    """The stand-in raises an error at such a wait."""
    for values, route in on_stand_in(round_in_many_chunks):
        assert values == [1.5] and "messages" in route and "nccl collectives" in route


def probed_devices():
    torch.accelerator.set_device_index(dist.get_rank())
    with mock.patch.multiple(probe, _LARGE=2**15, _REPEATS=1, _REPEATS_IF_FAST=1):
        hsgd.probe_network(device=KIND, timeout=timedelta(seconds=60))
    return set(runtime.state.communicators)


def test_probing_builds_its_communicators_on_each_ranks_own_device(on_stand_in):
    assert on_stand_in(probed_devices) == [{0}, {1}, {2}, {3}]


def streams_so_far(case, folder):
    model, optimizer = cases.wrapped(case, KIND, folder)
    counts = []
    for step in range(1, 8):
        cases.take_step(model, optimizer, step)
        counts.append(runtime.state.streams_made)
    optimizer.finish()
    optimizer.close()
    return counts[2:]


@pytest.mark.sampled(2)
@pytest.mark.parametrize("sites", [0, 4])
def test_overlapped_rounds_keep_to_one_stream(on_stand_in, sites, tmp_path):
    case = cases.Case([Level(2, overlap_steps=1)], sites=sites)
    assert on_stand_in(streams_so_far, case, tmp_path) == [[1] * 5] * 4


def steps_that_wait():
    levels = [Level(4, group_size=2, correct_drift=True), Level(8, compress="int8")]
    x = torch.nn.Parameter(torch.zeros(100, device=KIND))
    optimizer, found = wrap(None, [x], levels), []
    for step in range(1, 25):
        x.grad, before = torch.ones_like(x), runtime.state.waits
        optimizer.step()
        found += [step] * (runtime.state.waits > before)
    optimizer.close()
    return [step for step in found if step > 8]


def test_only_steps_with_a_round_make_the_host_wait(on_stand_in):
    assert on_stand_in(steps_that_wait) == [[12, 16, 20, 24]] * 4


def fed():
    device = torch.device(KIND, dist.get_rank())
    torch.accelerator.set_device_index(device.index)
    batches = prefetched([(torch.full((2,), value),) for value in (1.0, 2.0)], device)
    return [(each.device.type, each.tolist()) for (each,) in batches], runtime.state.contexts


def test_prefetching_touches_no_device_but_the_ranks_own(on_stand_in):
    batches = [(KIND, [1, 1]), (KIND, [2, 2])]
    assert on_stand_in(fed) == [(batches, {rank}) for rank in range(4)]


def unscaled_without_float64():
    runtime.state.has_float64 = False
    x = torch.nn.Parameter(torch.zeros(1, device=KIND))
    optimizer = wrap(None, [x], [Level(2)])
    x.grad = torch.full_like(x, 12.0)
    # A GradScaler sets these two before it calls an optimizer that unscales by itself.
    optimizer.grad_scale, optimizer.found_inf = torch.tensor([4.0, 0.0], device=KIND)
    optimizer.step()
    optimizer.close()
    return x.item()


def test_gradients_are_unscaled_on_a_device_without_float64(on_stand_in):
    assert on_stand_in(unscaled_without_float64) == [-3] * 4
