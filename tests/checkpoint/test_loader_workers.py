"""A DataLoader's workers outlive the signals that their rank catches, and nothing else."""

import multiprocessing
import os
import signal
import subprocess
import threading
import time

import pytest
import torch
from torch.utils.data import DataLoader

import hsgd
from tests.checkpoint.processes import descendants, is_running, signal_each
from tests.commands import wait_until

METHODS = [
    "fork",
    pytest.param("spawn", marks=pytest.mark.slow),
    pytest.param("forkserver", marks=pytest.mark.slow),
]


class Asking(torch.utils.data.Dataset):
    """Each sample is what a function returns in the worker."""

    def __init__(self, function):
        self.function = function

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return self.function()


def loader_of(function, method="fork", **options):
    return DataLoader(
        Asking(function), None, num_workers=1, multiprocessing_context=method, **options
    )


def stop_signal(**options):
    inner = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
    return hsgd.StopSignal(hsgd.HSGD(inner, [hsgd.Level(1)]), **options)


def serve(job, pipe, *arguments):
    os.setsid()
    try:
        pipe.send(job(*arguments))
    except RuntimeError as error:
        pipe.send(str(error))


def in_new_process(job, *arguments):
    """Return a job's result and its exit code. Each needs a process that has caught no signal."""
    context = multiprocessing.get_context("forkserver")
    ours, theirs = context.Pipe()
    rank = context.Process(target=serve, args=(job, theirs, *arguments))
    rank.start()
    theirs.close()
    try:
        assert ours.poll(120)
        result = ours.recv()
        rank.join(60)
        return result, rank.exitcode
    finally:
        if rank.is_alive():
            os.killpg(rank.pid, signal.SIGKILL)


def signalled_throughout(method, number):
    loader = loader_of(os.getpid, method, persistent_workers=True)
    early = iter(loader)
    first = next(early)
    with stop_signal(signals=[number]) as stop:
        starting = iter(loader_of(os.getpid, method))  # A spawned one is still importing torch.
        signal_each([*descendants(os.getpid()), os.getpid()], number)
        counts = len([*early]), len([*starting])
    signal_each(descendants(os.getpid()), number)  # Lightning saves once it has left the context.
    return counts, stop.agreed(), set(loader) == {first}


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
@pytest.mark.parametrize("method", METHODS)
def test_workers_outlive_a_signal_to_every_process(method, number):
    assert in_new_process(signalled_throughout, method, number) == (((11, 12), True, True), 0)


def signalled_with_no_stop_signal():
    batches = iter(loader_of(os.getpid))
    signal_each([next(batches)])
    time.sleep(60)


def test_a_worker_dies_of_a_signal_that_its_rank_does_not_catch():
    error, _ = in_new_process(signalled_with_no_stop_signal)
    assert "killed by signal: Terminated" in error


def killed(method, report):
    with stop_signal():
        batches = iter(loader_of(os.getpid, method))
        report.write_text(" ".join(map(str, [next(batches), *descendants(os.getpid())])))
        os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("method", METHODS)
def test_workers_die_with_their_rank(method, tmp_path):
    with pytest.raises(EOFError):
        in_new_process(killed, method, tmp_path / "pids")
    pids = [*map(int, (tmp_path / "pids").read_text().split())]
    wait_until(lambda: not any(map(is_running, pids)), 30)


class StuckAfterOne:
    calls = 0

    def __call__(self):
        self.calls += 1
        if self.calls > 1:
            threading.Event().wait()
        return os.getpid()


left_over = []


def with_a_stuck_worker(method, until_exit):
    torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL = 0.2
    with stop_signal():
        left_over.append(iter(loader_of(StuckAfterOne(), method)))
        worker = next(left_over[0])
        if not until_exit:
            left_over.clear()
        return is_running(worker)


@pytest.mark.parametrize("until_exit", [False, True])
@pytest.mark.parametrize("method", METHODS)
def test_a_stuck_worker_is_still_shut_down(method, until_exit):
    assert in_new_process(with_a_stuck_worker, method, until_exit) == (until_exit, 0)


def end_of_a_command():
    with subprocess.Popen(["sleep", "20"]) as command:
        command.terminate()
    return os.environ["WORKER"], command.returncode


def name_the_worker(worker):
    os.environ["WORKER"] = str(worker)


def with_settings_of_its_own():
    loader = loader_of(end_of_a_command, worker_init_fn=name_the_worker)
    with stop_signal():
        return next(iter(loader)), loader.worker_init_fn, loader.multiprocessing_context.Process


def test_a_loader_keeps_its_settings_and_its_commands_can_be_terminated():
    expected = ["0", -signal.SIGTERM], name_the_worker, multiprocessing.context.ForkProcess
    assert in_new_process(with_settings_of_its_own) == (expected, 0)
