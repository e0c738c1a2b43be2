"""Disagreement, bad values and lost workers end in a clear error, soon, with no tensor spoiled."""

import os
import signal
import threading
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from hsgd import Level, MismatchError, SyncError, TransportOptions
from hsgd.comm.link import Link
from hsgd.launch import LocalWorkers
from tests.helpers import PAIRS, outcome, parameter, push, wrap

SHORT = timedelta(seconds=4)


def one_differs(group, change):
    options = {"levels": PAIRS, "shape": (2, 3), "dtype": torch.float32, "count": 1}
    options |= change if group.rank() == 2 else {}
    shape, dtype, count = options.pop("shape"), options.pop("dtype"), options.pop("count")
    parameters = [torch.nn.Parameter(torch.zeros(shape, dtype=dtype)) for _ in range(count)]
    return outcome(lambda: wrap(group, parameters, **options))


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        ({"levels": [Level(2, group_size=2), Level(8)]}, "Level(8)"),
        ({"shape": (3, 2)}, "(3, 2)"),
        ({"dtype": torch.float64}, "float64"),
        ({"count": 2}, "parameter 1"),
        ({"warmup_steps": 3}, "warmup_steps = 3"),
        ({"weight": -1}, "weight must be positive"),
    ],
)
def test_disagreement_is_one_error_on_all_at_construction(ranks, change, shown):
    errors = ranks(4, one_differs, change)
    assert all(isinstance(error, ValueError) and shown in str(error) for error in errors)
    assert isinstance(errors[0], MismatchError)
    assert errors[0].worker == 2


def out_of_step(group, mistake):
    x = parameter(0.0)
    optimizer = wrap(group, [x], [Level(1)])
    x.data.fill_(group.rank())
    if group.rank() and mistake == "tensors":
        optimizer.add_param_group({"params": [parameter(1.0)]})
    odd_call = group.rank() and mistake == "call"
    return outcome(optimizer.synchronize if odd_call else optimizer.step), x.item()


@pytest.mark.parametrize(("mistake", "shown"), [("call", "synchronize"), ("tensors", "tensors")])
def test_workers_out_of_step_get_an_error_not_numbers(ranks, mistake, shown):
    for rank, (error, value) in enumerate(ranks(2, out_of_step, mistake)):
        assert isinstance(error, SyncError) and shown in str(error)
        assert value == rank


def poisoned(group, value, in_buffer):
    model = torch.nn.BatchNorm1d(2)
    optimizer = wrap(group, model.parameters(), model=model)
    if group.rank() == 3:
        (model.running_var if in_buffer else model.weight.data)[1] = value
    error = outcome(lambda: [optimizer.step() for _ in range(4)])
    return error, all(tensor.isfinite().all() for tensor in model.state_dict().values())


@pytest.mark.parametrize(("value", "in_buffer"), [(torch.nan, False), (-torch.inf, True)])
def test_nonfinite_values_never_spread(ranks, value, in_buffer):
    for rank, (error, finite) in enumerate(ranks(4, poisoned, value, in_buffer)):
        assert isinstance(error, SyncError) and error.worker == 3
        assert "non-finite" in str(error) and "worker 3" in str(error)
        assert finite == (rank != 3)


def repaired_after_nan(group):
    x = parameter(0.0)
    optimizer = wrap(group, [x], [Level(1)])
    assert isinstance(
        outcome(lambda: push(optimizer, x, torch.nan if group.rank() else 0)), SyncError
    )
    x.data.fill_(group.rank())
    push(optimizer, x, 0)
    return x.item()


def test_training_can_go_on_after_all_have_seen_a_nan(ranks):
    assert ranks(2, repaired_after_nan) == [0.5, 0.5]


def own_collective_in_flight(group):
    x, own = parameter(0.0), torch.ones(1000)
    optimizer = wrap(group, [x], [Level(1)])
    # The two workers start it on opposite sides of the round.
    work = None if group.rank() else dist.all_reduce(own, group=group, async_op=True)
    push(optimizer, x, group.rank())
    (work or dist.all_reduce(own, group=group, async_op=True)).wait()
    return x.item(), own.mean().item()


def test_the_users_collectives_do_not_race_with_rounds(ranks):
    assert ranks(2, own_collective_in_flight) == [(0.5, 2.0)] * 2


def lose_worker_three(signal_number, after_messages, shared_memory):
    rank = dist.get_rank()
    tensors = [torch.nn.Parameter(torch.zeros(20_000)) for _ in range(8)]
    dist.barrier()
    transport = TransportOptions(bucket_bytes=4096, shared_memory=shared_memory)
    optimizer = wrap(None, tensors, timeout=SHORT, transport=transport)
    if rank == 3:
        post, posted = Link.post, iter(range(10**6))

        def post_then_fail(*args, **kwargs):
            if next(posted) == after_messages:
                os.kill(os.getpid(), signal_number)
            return post(*args, **kwargs)

        Link.post = post_then_fail
    for tensor in tensors:
        tensor.data.fill_(rank)
    started = time.monotonic()
    error = outcome(lambda: [optimizer.step() for _ in range(4)])
    waited = time.monotonic() - started
    return error, waited, [t.unique().tolist() for t in tensors], outcome(optimizer.synchronize)


@pytest.mark.parametrize(
    ("signal_number", "after_messages", "shared_memory"),
    [
        (signal.SIGSTOP, 0, False),
        (signal.SIGSTOP, 290, True),
        (signal.SIGKILL, 290, False),
        (signal.SIGKILL, 290, True),
    ],
)
@pytest.mark.sampled(4)
def test_a_lost_worker_is_named_in_time_and_spoils_no_tensor(
    signal_number, after_messages, shared_memory
):
    with LocalWorkers(4, import_once=True) as pool:
        arguments = signal_number, after_messages, shared_memory
        results = pool.run(lose_worker_three, *arguments, timeout=90, wait_for=[0, 1, 2])
    for rank, (error, waited, values, later) in enumerate(results):
        assert isinstance(error, SyncError) and isinstance(later, SyncError)
        assert (error.worker, error.step, error.level) == ((3, 2, 0) if rank == 2 else (3, 4, 1))
        assert f"step {error.step}, level {error.level}" in str(error) and "worker 3" in str(error)
        assert waited < 2 * SHORT.total_seconds()  # the limit, with room for a busy machine
        assert all(value in ([rank], [2.5 if rank == 2 else 0.5]) for value in values)
    if after_messages:  # it was lost in mid-round
        assert {value[0] for value in results[2][2]} == {2.0, 2.5}


def one_never_constructs(_):
    group = dist.new_group([0, 1])  # its own, as the absent worker's count stays behind
    if dist.get_rank() == 0:
        return outcome(lambda: wrap(group, [parameter(0.0)], timeout=timedelta(seconds=1)))


def test_construction_names_a_worker_that_never_comes(ranks):
    error = ranks(8, one_never_constructs)[0]
    assert isinstance(error, SyncError) and error.worker == 1


def gloo_never_connects(group):
    released = threading.Event()
    with mock.patch.object(dist, "ProcessGroupGloo", lambda *_: released.wait(100)):
        error = outcome(lambda: wrap(group, [parameter(0.0)], timeout=timedelta(seconds=2)))
    released.set()
    return error


def test_connecting_has_a_limit_of_our_own(ranks):
    assert all("silent while connecting" in str(each) for each in ranks(2, gloo_never_connects))
