"""Keeping a DataLoader's workers alive through the signals that their rank catches.

torchrun signals a rank's whole process group, and Slurm may signal every process of a job. A worker
would die of that, and torch would then raise in the rank, before the rank has saved.

A running process cannot be made to ignore a signal, and loaders often start before ``StopSignal``
is entered. So from hsgd's import on, every worker gets a handler. It asks, through shared memory,
whether the rank catches that signal, and otherwise does what the worker would have done without it.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import multiprocessing
import signal
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from multiprocessing import context, forkserver
from multiprocessing.process import BaseProcess
from types import FrameType
from typing import Any

from torch.utils.data import DataLoader

from hsgd._torch import around_starting_workers
from hsgd.launch import exit_with_parent

#: What schedulers send. Any other signal is handled only by workers that start once it is caught.
_USUAL = signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2
_REAPING_SECONDS = 5.0
#: Workers exit when their fork server dies, so it keeps the signals blocked. All its children
#: inherit that, which is why loaders do not share the program's own server.
_server = forkserver.ForkServer()


def prepare_all_loaders() -> None:
    """Give the workers of every DataLoader that starts from now on their handlers."""
    around_starting_workers(_prepared)


def outlive(signals: Iterable[int]) -> None:
    """Make this process's loader workers ignore these signals, for as long as they live.

    It is never undone, since a second signal may come while a trainer saves.
    """
    for number in signals:
        _caught()[number] = True


@functools.cache
def _caught() -> Any:
    """Return a flag for each signal's number, in memory that the workers share."""
    return multiprocessing.RawArray("b", signal.NSIG)


def _handled() -> set[int]:
    return {*_USUAL, *(number for number, is_caught in enumerate(_caught()) if is_caught)}


@dataclass(frozen=True)
class _WorkerInit:
    """A ``worker_init_fn``. That runs after torch has set its own handler for SIGTERM."""

    signals: set[int]
    caught: Any
    users_init: Callable[[int], None] | None

    def __call__(self, worker: int) -> None:
        for number in self.signals:
            signal.signal(number, functools.partial(self._handle, self._usual_handler(number)))
            signal.siginterrupt(number, False)  # A read in C code then goes on, with no EINTR.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, self.signals)
        # torch's own watchdog looks at the parent process, which may be a fork server.
        exit_with_parent()
        if self.users_init is not None:
            self.users_init(worker)

    @staticmethod
    def _usual_handler(number: int) -> Any:
        return signal.SIG_DFL if number == signal.SIGTERM else signal.getsignal(number)

    def _handle(self, usual: Any, number: int, frame: FrameType | None) -> None:
        if self.caught[number] or usual == signal.SIG_IGN:
            return
        if callable(usual):
            usual(number, frame)
        else:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)


class _Worker(BaseProcess):
    def start(self) -> None:
        """Start with the signals blocked, as a spawned worker takes seconds to set its handlers."""
        before = signal.pthread_sigmask(signal.SIG_BLOCK, _handled())
        try:
            super().start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
        # At exit, multiprocessing terminates a worker through this handle, and then waits for it.
        handle = vars(self)["_popen"]
        handle.terminate = functools.partial(_kill, weakref.proxy(handle))


def _kill(handle: Any) -> None:
    """End a worker that is stuck, or is left over at exit. It may ignore SIGTERM."""
    # torch's handler for SIGCHLD raises if it sees the death before the worker is reaped.
    with contextlib.suppress(RuntimeError):
        handle.kill()
        handle.wait(_REAPING_SECONDS)


class _ForkedWorker(_Worker, context.ForkProcess):
    pass


class _SpawnedWorker(_Worker, context.SpawnProcess):
    pass


class _ServedWorker(_Worker, context.ForkServerProcess):
    def start(self) -> None:
        programs_server: Any = forkserver._forkserver
        _server.set_forkserver_preload(programs_server._preload_modules)
        with _replaced(forkserver, "connect_to_new_process", _server.connect_to_new_process):
            super().start()


_WORKERS: dict[type, type[_Worker]] = {
    context.ForkContext: _ForkedWorker,
    context.SpawnContext: _SpawnedWorker,
    context.ForkServerContext: _ServedWorker,
}


@contextlib.contextmanager
def _prepared(loader: DataLoader[Any]) -> Iterator[None]:
    """Change the two settings that a loader starts its workers by, and then restore them."""
    given: Any = loader.multiprocessing_context or multiprocessing.get_context()
    if type(given) not in _WORKERS:  # Another library's processes are left as they are.
        yield
        return
    ours = copy.copy(given)
    ours.Process = _WORKERS[type(given)]
    init = _WorkerInit(_handled(), _caught(), loader.worker_init_fn)
    with (
        _replaced(loader, "multiprocessing_context", ours),
        _replaced(loader, "worker_init_fn", init),
    ):
        yield


@contextlib.contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)
