"""Point-to-point messages on connections of our own, where every wait has a limit."""

from __future__ import annotations

import itertools
import queue
import threading
import time
from collections import Counter
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

Messages = Sequence[tuple[int, Tensor]]


class PeerLost(Exception):
    """A message to or from ``peer`` failed or did not arrive in time."""

    def __init__(self, peer: int, timed_out: bool) -> None:
        super().__init__(peer, timed_out)
        self.peer = peer
        self.timed_out = timed_out


class Link:
    """A private gloo connection between all workers.

    Groups from ``new_group`` would need every rank of the world to take part, and the user's own
    group may have collectives in flight. A backend built on the group's store has neither problem.

    Only this object refers to the backend and its unfinished work. Dropping those references is
    the one thing that makes gloo close its sockets and so release the peers that wait for us.
    """

    device = torch.device("cpu")
    #: Whether a receive may be posted long before its message is sent.
    receives_early = True
    #: TCP streams that share a slow link throttle one another, and the slowest sets the pace.
    workers_per_stream = 4

    def __init__(self, store: dist.Store, worker: int, workers: int, patience: float) -> None:
        self.patience = patience
        self.bytes_sent: Counter[int] = Counter()
        self._pending: dict[int, list[tuple[int, Any]]] = {}
        self._tickets = itertools.count()
        self._backend = self._connect(store, worker, workers)

    def post(self, sends: Messages = (), receives: Messages = (), tag: int = 0) -> int:
        """Start messages and return a ticket. Two peers must post theirs in the same order."""
        ticket = next(self._tickets)
        self._pending[ticket] = self._start(sends, receives, tag)
        for peer, tensor in sends:
            self.bytes_sent[peer] += tensor.nbytes
        return ticket

    def wait(self, ticket: int) -> None:
        deadline = time.monotonic() + self.patience
        for position in range(len(self._pending[ticket])):
            # A limit of zero would mean no limit.
            limit = timedelta(seconds=max(deadline - time.monotonic(), 0.002))
            try:
                self._pending[ticket][position][1].wait(limit)
            except RuntimeError as error:
                timed_out = time.monotonic() > deadline - 0.01
                raise PeerLost(self._pending[ticket][position][0], timed_out) from error
        del self._pending[ticket]

    def close(self) -> None:
        self._pending.clear()
        self._backend = None

    def _connect(self, store: dist.Store, worker: int, workers: int) -> Any:
        # Left to itself, gloo waits five times its timeout for a peer that stops while connecting.
        outcome: queue.SimpleQueue[Any] = queue.SimpleQueue()
        limit = timedelta(seconds=self.patience)

        def attempt() -> None:
            try:
                outcome.put(dist.ProcessGroupGloo(store, worker, workers, limit))
            except Exception as error:
                outcome.put(error)

        threading.Thread(target=attempt, name="hsgd connect", daemon=True).start()
        try:
            result = outcome.get(timeout=self.patience)
        except queue.Empty:
            raise RuntimeError("a worker went silent while connecting") from None
        if isinstance(result, Exception):
            raise result
        return result

    def _start(self, sends: Messages, receives: Messages, tag: int) -> list[tuple[int, Any]]:
        started = []
        try:
            for peer, tensor in receives:
                started.append((peer, self._backend.recv([tensor], peer, tag)))
            for peer, tensor in sends:
                started.append((peer, self._backend.send([tensor], peer, tag)))
        except RuntimeError as error:
            started.clear()  # the traceback would keep this list, and so the sockets, alive
            raise PeerLost(peer, timed_out=False) from error
        return started


class NcclLink(Link):
    """The same over NCCL, for tensors on one CUDA device."""

    receives_early = False  # it would hold up the stream
    workers_per_stream = 1

    def __init__(
        self, store: dist.Store, worker: int, workers: int, patience: float, device: torch.device
    ) -> None:
        self.device = device
        super().__init__(store, worker, workers, patience)

    def close(self) -> None:
        if self._backend is not None:
            self._backend.abort()
        super().close()

    def _connect(self, store: dist.Store, worker: int, workers: int) -> Any:
        options = dist.ProcessGroupNCCL.Options()
        # NCCL's watchdog ends the process. Our own wait must give up first, with an exception.
        options._timeout = timedelta(seconds=2 * self.patience)
        kind = dist.ProcessGroup.BackendType.NCCL
        group = dist.ProcessGroup(store, worker, workers)
        group._set_default_backend(kind)
        backend = dist.ProcessGroupNCCL(store, worker, workers, options)
        group._register_backend(self.device, kind, backend)
        # The first call builds the communicator and needs all workers; later ones need only pairs.
        first = group.allreduce([torch.zeros(1, device=self.device)])
        first.wait(timedelta(seconds=self.patience))
        return group

    def _start(self, sends: Messages, receives: Messages, tag: int) -> list[tuple[int, Any]]:
        # One batch: apart, a send would block the stream ahead of the receive its peer waits for.
        self._backend._start_coalescing(self.device)
        super()._start(sends, receives, tag)
        return [((receives or sends)[0][0], self._backend._end_coalescing(self.device))]
