"""Connections: idle ones, long ones, and a rendezvous store that stops answering."""

import gc
import logging
import multiprocessing
import os
import signal
import socket
import time
import warnings
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import hsgd
from hsgd import Level, SyncError, TransportOptions
from hsgd.comm import keepalive
from hsgd.comm.connection import Connection
from hsgd.comm.neighbours import Neighbourhood
from hsgd.comm.pacing import Pacing, lag_for
from hsgd.comm.shared_memory import PeerLost, SharedMemory
from hsgd.launch import LocalWorkers
from hsgd.schedule.numbers import Form
from tests.helpers import outcome, parameter, push, wrap
from tests.testbed import sites_or_skip

_kept = []


def connect_and_save(folder):
    keepalive.IDLE_SECONDS, model = 1, torch.nn.Linear(2, 2)
    _kept.append(wrap(None, model.parameters(), [Level(2, overlap_steps=1)], model=model))
    hsgd.save(folder, model, _kept[-1])


def probing_connections():
    """Those of this site that are established, and whether each has a keepalive timer running."""
    with open("/proc/thread-self/net/tcp") as table:
        rows = [line.split() for line in table][1:]
    return [row[5].startswith("02") for row in rows if row[3] == "01"]


@pytest.mark.slow
def test_idle_connections_are_probed(tmp_path):
    with sites_or_skip(2) as sites, sites.workers([0, 1]) as pool:
        pool.run(connect_and_save, tmp_path, timeout=60)
        time.sleep(0.5)
        before = sites.bytes_sent()
        time.sleep(2)
        assert all(after > each for each, after in zip(before, sites.bytes_sent(), strict=True))
        # The rounds', the overlapped rounds' and the checkpoints'; not the user's own group.
        for probing in pool.run(probing_connections, timeout=60):
            assert sorted(probing) == [False, True, True, True]


def over_a_long_link():
    x = torch.nn.Parameter(torch.zeros(2**19))
    optimizer = wrap(None, [x], [Level(1)])
    with mock.patch.object(Pacing, "follow_rate", autospec=True) as follow_rate:
        push(optimizer, x, dist.get_rank())
    return x.detach().unique().tolist(), follow_rate.call_args.args[0].round_trip


@pytest.mark.slow
def test_a_long_links_round_trip_is_measured():
    with sites_or_skip(2, round_trip=0.1) as sites, sites.workers([0, 1]) as pool:
        (values, seconds), other = pool.run(over_a_long_link, timeout=60)
    assert values == [0.5] and seconds > 0.075 and other == (values, seconds)


@pytest.mark.parametrize(("rate", "round_trip"), [(25e6, 0.1), (125e6, 0.03), (1e6, 0.3)])
def test_the_chunks_in_flight_cover_the_bandwidth_delay_product(rate, round_trip):
    pacing, chunk = Pacing(round_trip=round_trip), 2**17
    pacing.follow_rate(rate)
    assert 2 <= lag_for(pacing.window, chunk, 2) * chunk / (rate * round_trip) <= 5


def short_into_stock(group):
    connection, heard = Connection(group, timedelta(seconds=60)), []
    link, peer = connection.link, 1 - group.rank()
    for size in (100, 70, 128):  # all share one room, which is asked for a message ahead
        form = Form(size, torch.uint8, torch.device("cpu"))
        heard += link.wait(link.post(torch.full((size,), size).byte(), [peer], [(peer, form)]))
        link.end_operation()
    return [each.flatten().tolist() for each in heard]


def test_a_message_may_be_shorter_than_the_room_that_awaits_it(ranks):
    assert ranks(2, short_into_stock) == [[[size] * size for size in (100, 70, 128)]] * 2


def serve_a_store(pipe):
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    pipe.send(store.port)
    time.sleep(200)


def construct_over_a_frozen_store(port, server):
    rank, store = dist.get_rank(), dist.TCPStore("127.0.0.1", port)
    group = dist.ProcessGroup(store, rank, 2)
    dist.barrier()
    os.kill(server, signal.SIGSTOP)
    started = time.monotonic()
    error = outcome(lambda: wrap(group, [parameter(0.0)], timeout=timedelta(seconds=2)))
    return error, time.monotonic() - started


def test_a_frozen_store_obeys_the_timeout():
    context = multiprocessing.get_context("forkserver")
    ours, theirs = context.Pipe()
    server = context.Process(target=serve_a_store, args=[theirs], daemon=True)
    server.start()
    try:
        assert ours.poll(60)
        with LocalWorkers(2, import_once=True) as pool:
            results = pool.run(construct_over_a_frozen_store, ours.recv(), server.pid, timeout=60)
    finally:
        server.kill()
    for error, waited in results:
        assert isinstance(error, SyncError) and "store" in str(error) and waited < 6


def logged_routes(group):
    levels = [Level(1, group_size=2), Level(2, compress="int8")]
    optimizer = wrap(
        group, [parameter(0.0)], levels, transport=TransportOptions(shared_memory=False)
    )
    with mock.patch.object(logging.getLogger("hsgd"), "info") as info:
        for _ in range(8):
            optimizer.step()
    return [call.args[0] % call.args[1:] for call in info.call_args_list]


def test_each_levels_path_is_logged_once_by_each_groups_first_worker(ranks):
    inner = "level 0 takes its means by flat messages over TCP"
    outer = "level 1 takes its means by int8 messages over TCP"
    assert ranks(4, logged_routes) == [[inner, outer], [], [inner], []]


def two_wrappers(group):
    x, y = parameter(0.0), parameter(0.0)
    first = wrap(group, [x], [Level(3, overlap_steps=2)])
    second = wrap(group, [y], [Level(2, overlap_steps=1, compress="bf16")])
    for _ in range(5):
        push(first, x, group.rank())
        push(second, y, 16 * group.rank())
    return x.item(), y.item()


def test_two_wrappers_have_rounds_in_flight_at_once(ranks):
    assert ranks(2, two_wrappers) == [(1.5, 32), (3.5, 48)]


def on_a_link_that_seems_long(group, compress):
    x, transport = parameter(*[0.0] * 640), hsgd.TransportOptions(shared_memory=False)
    levels = [hsgd.Level(1, group_size=2), hsgd.Level(1, compress=compress)]
    optimizer, measuring = wrap(group, [x], levels, transport=transport), []
    with mock.patch("hsgd.comm.ranks.LONG_LINK_SECONDS", 0.0):
        for _ in range(6):
            push(optimizer, x, 2.0 * group.rank())
            measuring.append(optimizer.traffic()[-1].measuring_bytes_sent)
    return x.unique().tolist(), measuring


@pytest.mark.parametrize("compress", [None, "bf16"])
def test_a_long_link_is_primed_once_and_the_means_stay_right(ranks, compress):
    results = ranks(4, on_a_link_that_seems_long, compress)
    for values, measuring in results:
        assert values == [18.0]
        assert measuring[1] == 0 < measuring[2] == measuring[-1]
    assert max(measuring[-1] for _, measuring in results) > 4 * 640 * 2


def test_a_neighbours_last_message_outlives_its_exit():
    own, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with own, theirs:
        memory = SharedMemory(mock.Mock(sockets={1: own}))
        memory.send_short(1, b"a message that it never reads")
        theirs.send(message := b"the last that it has sent")
        theirs.close()
        assert memory.receive_short(1) == message
        with pytest.raises(PeerLost):
            memory.receive_short(1)


def test_sockets_that_are_dropped_in_a_cycle_close_without_a_warning():
    own, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    theirs.settimeout(20)
    cycle = [Neighbourhood(torch.empty(0))]
    cycle[0].sockets[1], said_of_it = own, f"fd={own.fileno()},"
    cycle.append(cycle)
    with theirs, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        del own, cycle
        gc.collect()
        assert theirs.recv(1) == b""
    assert not [each for each in caught if said_of_it in str(each.message)]
