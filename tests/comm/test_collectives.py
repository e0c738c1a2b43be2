"""The accelerators' path, which is torch's stock collectives, run unchanged over gloo."""

import os
import signal
import time
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from hsgd import Level, SyncError, TransportOptions, _torch
from hsgd.comm import collectives
from hsgd.comm.connection import Connection
from hsgd.launch import LocalWorkers
from tests.engine.option_runs import STEPS, assert_follows, expected, on_ranks
from tests.helpers import communication, outcome, parameter, push, wrap
from tests.strategies import examples, levels_with, trees_with_options

STOCK = TransportOptions(collectives=True)


@examples(12)
@given(trees_with_options(), st.integers(1, STEPS), st.booleans())
def test_every_option_follows_numpy_through_a_restart(ranks, case, restart_at, one_host):
    tree, weights, options = case
    hosts = [str(0 if one_host else worker % 2) for worker in range(len(weights))]
    transports = [TransportOptions(collectives=True, host=host) for host in hosts]
    setting = levels_with(tree, options), weights, 0, restart_at, None, None, transports
    got = np.stack([history for history, _ in ranks(len(weights), on_ranks, *setting)], axis=1)
    assert_follows(got, expected(tree, weights, options))


def two_sites_of_two(group):
    x = nn.Parameter(torch.zeros(3_000_000))
    transport = TransportOptions(collectives=True, host=str(group.rank() // 2), algorithm="tiered")
    levels = [Level(1, groups="host"), Level(3, compress="int8")]
    optimizer = wrap(group, [x], levels, transport=transport)
    calls = [communication(lambda: push(optimizer, x, group.rank())) for _ in range(3)]
    inside = [name for name in calls[1] if name not in ("gloo:send", "gloo:recv", "neighbour")]
    return x.detach().unique().tolist(), inside, optimizer.routes(), optimizer.traffic()


def test_a_site_takes_few_large_collectives_and_only_coded_bytes_leave_it(ranks):
    results = ranks(4, two_sites_of_two)
    for values, inside, routes, _ in results:
        assert values == [pytest.approx(4.5, rel=0.01)]
        assert inside == ["gloo:broadcast", "gloo:all_reduce"]
        assert routes[0] == "gloo collectives" and "collectives inside sites" in routes[1]
    crossed = sum(traffic[1].bytes_sent for *_, traffic in results)
    assert crossed == pytest.approx(2 * 3e6 * 66 / 64, rel=0.01)


def identical(group, dtype):
    values = torch.randn(999, generator=torch.Generator().manual_seed(0)).to(dtype)
    x = nn.Parameter(values.clone())
    wrap(group, [x], [Level(1)], weight=0.1 + group.rank(), transport=STOCK).step()
    return torch.equal(x, values)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_equal_values_stay(ranks, dtype):
    assert all(ranks(3, identical, dtype))


def lose_worker_two(signal_number):
    x = parameter(0.0)
    optimizer = wrap(None, [x], [Level(1)], timeout=timedelta(seconds=4), transport=STOCK)
    if dist.get_rank() == 2:
        collectives.Collectives.post = lambda *_: os.kill(os.getpid(), signal_number)
    started = time.monotonic()
    error = outcome(lambda: push(optimizer, x, dist.get_rank()))
    return error, time.monotonic() - started, x.item()


@pytest.mark.sampled(2)
@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_lost_worker_is_an_error_in_time_and_leaves_no_partial_sum(signal_number):
    with LocalWorkers(3, import_once=True) as pool:
        results = pool.run(lose_worker_two, signal_number, timeout=60, wait_for=[0, 1])
    for rank, (error, waited, value) in enumerate(results):
        assert isinstance(error, SyncError) and waited < 8 and value == rank


def chosen_for(group, config, kind):
    connection = Connection(group, timedelta(seconds=60))
    with mock.patch.object(dist, "get_backend_config", lambda _: config):
        connection.choose_paths(torch.device(kind), TransportOptions())
    connection.close()
    return connection.collectives and connection.collectives.name


@pytest.mark.parametrize(
    ("config", "kind", "name"),
    [
        ("cpu:gloo,cuda:nccl", "cuda", "nccl"),
        ("xpu:xccl", "xpu", "xccl"),
        ("cpu:gloo,cuda:gloo", "cuda", None),
        ("cpu:gloo,cuda:nccl", "cpu", None),
    ],
)
def test_the_back_end_follows_the_models_device(ranks, config, kind, name):
    assert ranks(2, chosen_for, config, kind) == [name] * 2


def test_nccl_is_built_so_that_its_errors_can_be_raised_and_within_a_limit(monkeypatch):
    seen = {}

    class StandIn:
        Options = staticmethod(lambda: SimpleNamespace(config=SimpleNamespace(blocking="unset")))

        def __init__(self, store, rank, size, options):
            watchdog = os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"]
            seen.update(place=(rank, size), blocking=options.config.blocking, watchdog=watchdog)

        def allreduce(self, _):
            time.sleep(30)

        def abort(self):
            seen["aborted"] = True

    monkeypatch.setattr(_torch.dist, "ProcessGroupNCCL", StandIn, raising=False)
    monkeypatch.setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "3")
    stock = collectives.Collectives("nccl", dist.HashStore(), 5, torch.device("cpu"), 1.0, {})
    assert "no answer within 1 s" in str(
        outcome(lambda: stock.post((4, 5), torch.ones(1))).__cause__
    )
    stock.close()
    # Only while ``blocking`` is unset does torch heed TORCH_NCCL_USE_COMM_NONBLOCKING.
    assert seen == {"place": (1, 2), "blocking": "unset", "watchdog": "0", "aborted": True}
    assert os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == "3"
