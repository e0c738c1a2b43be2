"""Worker processes on this machine, which never outlive their parent."""

from __future__ import annotations

import contextlib
import gc
import multiprocessing
import os
import pickle
import signal
import socket
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from datetime import timedelta
from multiprocessing import forkserver
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from hsgd._torch import SLOW_IMPORT
from hsgd.errors import require_int

T = TypeVar("T")


class WorkerFailed(RuntimeError):
    """A worker raised, died or took too long. ``details`` holds its traceback, if any."""

    def __init__(self, worker: int, summary: str, details: str = "") -> None:
        super().__init__(f"worker {worker} {summary}\n{details}".strip())
        self.summary = f"worker {worker} {summary}"
        self.details = details


class LocalWorkers:
    """Processes that form torch.distributed's default group, over loopback, and run functions.

    Args:
        workers: how many processes.
        backend: for ``init_process_group``.
        prepare: called with its rank in each process, before that joins the group.
        import_once: fork from a server that has imported torch, and that stays until this process
            ends. It saves seconds a worker, for programs that start many.
    """

    def __init__(
        self,
        workers: int,
        *,
        backend: str = "gloo",
        prepare: Callable[[int], None] | None = None,
        import_once: bool = False,
    ) -> None:
        require_int("workers", workers, 1)
        self._folder = tempfile.TemporaryDirectory(prefix="hsgd-")
        self._pipes: list[Any] = []
        self.processes: list[Any] = []
        context = forking_context() if import_once else multiprocessing.get_context("spawn")
        rendezvous = Path(self._folder.name, "rendezvous").as_uri()
        try:
            for rank in range(workers):
                ours, theirs = context.Pipe()
                arguments = (theirs, rank, workers, rendezvous, backend, prepare)
                process = context.Process(target=_serve, args=arguments, daemon=True)
                if import_once:
                    process.start()
                else:
                    _deaf_to_interrupts(process.start)
                theirs.close()
                self._pipes.append(ours)
                self.processes.append(process)
        except BaseException:
            self.close()
            raise

    def run(
        self,
        function: Callable[..., T],
        *args: Any,
        timeout: float | None = None,
        wait_for: Sequence[int] | None = None,
    ) -> list[T]:
        """Call ``function(*args)`` in every process and return the results, by rank.

        The first failure ends all processes. ``wait_for`` names the ranks whose results count.
        """
        ranks = range(len(self._pipes)) if wait_for is None else wait_for
        deadline = None if timeout is None else time.monotonic() + timeout
        results: dict[int, T] = {}
        try:
            for pipe in self._pipes:
                with contextlib.suppress(OSError):  # a dead worker is reported below
                    pipe.send_bytes(pickle.dumps((function, args)))
            while waiting := {self._pipes[rank]: rank for rank in ranks if rank not in results}:
                left = None if deadline is None else max(deadline - time.monotonic(), 0)
                ready = [waiting[pipe] for pipe in wait(list(waiting), left)]
                if not ready:
                    raise WorkerFailed(min(waiting.values()), f"gave no result in {timeout:g} s")
                # A death explains the errors of the others, so it goes first.
                for rank in sorted(ready, key=lambda rank: self.processes[rank].is_alive()):
                    results[rank] = self._receive(rank)
        except BaseException:
            self.close()
            raise
        return [results[rank] for rank in ranks]

    @property
    def closed(self) -> bool:
        return not self._pipes

    def close(self) -> None:
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join()
        for pipe in self._pipes:
            pipe.close()
        self._pipes.clear()
        self._folder.cleanup()

    def __enter__(self) -> LocalWorkers:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _receive(self, rank: int) -> Any:
        try:
            failure, result = pickle.loads(self._pipes[rank].recv_bytes())
        except (EOFError, OSError):
            self.processes[rank].join(5)
            raise WorkerFailed(rank, f"died with code {self.processes[rank].exitcode}") from None
        if failure is not None:
            raise WorkerFailed(rank, *failure)
        return result


def forking_context(*modules: str) -> Any:
    """Its processes fork from a server that has imported torch, and these."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, SLOW_IMPORT, *modules])
    _deaf_to_interrupts(forkserver.ensure_running)
    return context


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _deaf_to_interrupts(start: Callable[[], None]) -> None:
    """Ctrl-C reaches the whole process group. The parent alone should answer it."""
    if threading.current_thread() is not threading.main_thread():
        start()
        return
    previous = signal.signal(signal.SIGINT, signal.SIG_IGN)  # the child inherits this
    try:
        start()
    finally:
        signal.signal(signal.SIGINT, previous)


def _serve(
    pipe: Any,
    rank: int,
    workers: int,
    rendezvous: str,
    backend: str,
    prepare: Callable[[int], None] | None,
) -> None:
    exit_with_parent()
    gc.freeze()  # or every collection walks through all of torch, and unshares its pages
    loopback = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
    os.environ.update(
        GLOO_SOCKET_IFNAME=loopback,
        NCCL_SOCKET_IFNAME=loopback,
        LOCAL_RANK=str(rank),
        LOCAL_WORLD_SIZE=str(workers),
    )
    torch.set_num_threads(max(available_cores() // workers, 1))
    if prepare is not None:
        prepare(rank)
    timeout = timedelta(minutes=10)
    dist.init_process_group(backend, rendezvous, timeout=timeout, world_size=workers, rank=rank)
    with contextlib.suppress(EOFError, ConnectionError):  # the parent has gone
        while True:
            request = pipe.recv_bytes()
            try:
                function, args = pickle.loads(request)
                reply = pickle.dumps((None, function(*args)))
            except BaseException as error:
                summary = f"failed: {type(error).__name__}: {error}"
                reply = pickle.dumps(((summary, traceback.format_exc()), None))
            pipe.send_bytes(reply)


def exit_with_parent() -> None:
    threading.Thread(target=_await_parent, daemon=True).start()


def _await_parent() -> None:
    parent = multiprocessing.parent_process()
    if parent is not None:
        parent.join()
        os._exit(1)
