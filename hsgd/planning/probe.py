"""Measuring a network: its tree from pairs of workers, and each tier's speed from real rounds."""

from __future__ import annotations

import contextlib
import socket
import statistics
import time
from dataclasses import replace
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from hsgd.comm.base import Communicator
from hsgd.comm.connection import Connection, resolve_group
from hsgd.comm.handshake import Operation
from hsgd.comm.options import TransportOptions
from hsgd.comm.ranks import RankCommunicator
from hsgd.comm.stopwatch import drain
from hsgd.engine.context import Context
from hsgd.engine.engine import Engine
from hsgd.planning.network import HOPS, UNTIMED, Model, Network, Tier, default_coding
from hsgd.planning.topology import infer_tree, time_pairs
from hsgd.replica.rank import RankReplica
from hsgd.rules.storage import Storage
from hsgd.schedule.hierarchy import Hierarchy
from hsgd.schedule.level import Level

_TINY, _SMALL, _LARGE = 256, 2**15, 2**24
#: A round is long enough to judge by after this.
_ROUND_SECONDS = 0.25
#: The first rounds touch fresh memory, and are slow. Those on fast links also vary more.
_REPEATS, _REPEATS_IF_FAST = 6, 24
#: Bytes a second through shared memory, until a round has been timed.
_MEMORY_BANDWIDTH = 2e9


def probe_network(
    process_group: dist.ProcessGroup | None = None,
    *,
    device: torch.device | str = "cpu",
    shared_memory: bool = True,
    timeout: timedelta = timedelta(minutes=10),
) -> Network:
    """Find the workers' tree from the speed of their links, and time a round at each tier.

    Collective. It takes some seconds, and up to a few tenths more for each machine. Give the
    ``device`` and ``shared_memory`` that training will use.
    """
    group, device = resolve_group(process_group), torch.device(device)
    if group is None or group.size() == 1:
        raise ValueError("probing needs a process group of two or more ranks")
    if device.type != "cpu" and device.index is None:
        # Communicators are built in a new thread, whose current device is always the first.
        device = torch.device(device.type, torch.accelerator.current_device_index())
    options = TransportOptions(algorithm="tiered", shared_memory=shared_memory)
    with contextlib.closing(Connection(group, timeout, purpose="probing")) as connection:
        with connection.guard("probing", 0, None):
            hosts = connection.gather(socket.gethostname())
        connection.choose_paths(device, options)
        hierarchy, weights = Hierarchy([Level(1)], len(hosts), hosts), [1.0] * len(hosts)
        comm = RankCommunicator(connection, hierarchy, weights, options, device)
        engine = _scratch(comm, 4, device)
        return _Calibration(engine, find_tiers(engine, seconds=0.02)).run()


def find_tiers(engine: Engine, seconds: float) -> Network:
    """The tree, with the speeds of single pairs. Collective; all shards get the same figures.

    The workers of one machine are close, and its first worker is timed for them all.
    """
    comm = engine.comm
    if not isinstance(comm, RankCommunicator):
        return Network.regular([1], [UNTIMED])
    labels = [each for (each,) in engine.poll(Operation.PROBE, [min(comm.machine())])]
    _, firsts, machine = np.unique(labels, return_index=True, return_inverse=True)
    with comm.guarded():
        readings = time_pairs(comm.connection.link, comm.worker, firsts.tolist(), seconds)
    table = np.array(engine.poll(Operation.PROBE, [each for pair in readings for each in pair]))
    pairs = table[firsts].reshape(len(firsts), -1, 2)
    costs, latencies = np.maximum(pairs, pairs.swapaxes(0, 1)).transpose(2, 0, 1)
    tiers = []
    for groups in infer_tree(costs[np.ix_(machine, machine)]):
        inside = [np.ix_(*[np.unique(machine[group])] * 2) for group in groups]
        cost, latency = (max(float(each[at].max()) for at in inside) for each in (costs, latencies))
        tiers.append(Tier(groups, 1 / cost if cost else _MEMORY_BANDWIDTH, latency))
    return Network(tiers, default_coding(engine.device.type))


class _Calibration:
    """Real rounds on a scratch model, in all the groups of a tier at once."""

    def __init__(self, engine: Engine, network: Network) -> None:
        self._polls, self._network, self._device = engine, network, engine.device

    def run(self) -> Network:
        network, latency_inside = self._network, 0.0
        for at, tier in enumerate(network.tiers):
            empty = self._time(at, _TINY)
            latency = max(empty / HOPS - latency_inside, 0.0)
            latency_inside += latency
            size = min(max(int(_ROUND_SECONDS * tier.bandwidth), _SMALL), _LARGE)
            while (seconds := self._time(at, size)) < 2 * empty and size < _LARGE:
                size = min(4 * size, _LARGE)
            model, levels = Model(size // 4, size), [Level(1)] * (at + 1)
            network = network.with_tier(at, latency=latency).matching(model, levels, seconds)
        # The cost of a value depends on whether the allocator reuses buffers of that size.
        size = min(8 * size, _LARGE)
        coding = statistics.mean(self._coding(network, each) for each in (size // 2, size))
        return replace(network, coding=coding)

    def _coding(self, network: Network, size: int) -> float:
        model, last = Model(size // 4, size), len(network.tiers) - 1
        levels = [*[Level(1)] * last, Level(1, compress="int4")]
        sending = replace(network, coding=0.0).round_seconds(model, levels)
        return max(self._time(last, size, compress="int4") - sending, 0.0) / model.values

    def _time(self, tier: int, size: int, **options: Any) -> float:
        comm, count = self._polls.comm, len(self._network.tiers)
        chosen = [options if at == tier else {} for at in range(count)]
        levels = self._network.levels([2**at for at in range(count)], chosen)
        comm.follow(Hierarchy(levels, self._network.workers, comm.hierarchy.hosts))
        engine, times = _scratch(comm, size, self._device), []
        engine.prepare("probing")
        fast = size < _ROUND_SECONDS / 2 * self._network.tiers[tier].bandwidth
        for _ in range(_REPEATS_IF_FAST if fast else _REPEATS * (2 if options else 1)):
            engine.clock, started = 2**tier - 1, time.perf_counter()
            engine.after_step()
            drain(self._device)
            times.append(time.perf_counter() - started)
        # Members share one mean, while their medians scatter; but a pause spoils the mean.
        later = times[len(times) // 2 :]
        settled = min(statistics.mean(later), statistics.median(later))
        return max(own for (own,) in self._polls.poll(Operation.PROBE, [settled]))


def _scratch(comm: Communicator, size: int, device: torch.device) -> Engine:
    """For a model of ``size`` bytes."""
    inner = torch.optim.SGD([torch.ones(size // 4, device=device)])
    replica, storage = RankReplica(inner, None), Storage("device", device)
    return Engine(Context(comm, replica, storage))
