"""Means by torch's stock broadcast and all-reduce, among workers that fast links join.

Those are the workers of one host or inner group. On GPUs, this is the path that uses NCCL.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import threading
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hsgd._torch import new_backend
from hsgd.comm.background import within
from hsgd.comm.base import ChunkTask, Mean
from hsgd.comm.failures import PeerLost
from hsgd.comm.keepalive import keeping_alive
from hsgd.schedule.numbers import Form, sum_dtype

#: Unless this is 0 when a communicator is built, NCCL's watchdog ends the process on an error.
_WATCHDOG = "TORCH_NCCL_ASYNC_ERROR_HANDLING"


class Collectives:
    """Runs one worker's collectives, and turns their failures into ``PeerLost``.

    Each set of members gets a back end of its own, which is built when they first need it. The
    user's process groups are not used, so a failure here can be raised without ending the process.
    No wait lasts longer than ``patience`` seconds.
    """

    def __init__(
        self,
        name: str,
        store: dist.Store,
        worker: int,
        device: torch.device,
        patience: float,
        bytes_sent: Counter[int],
    ) -> None:
        self.name, self.worker, self.device = name, worker, device
        self._store, self._patience, self._bytes_sent = store, patience, bytes_sent
        self._backends: dict[tuple[int, ...], Any] = {}
        self._open: dict[int, Any] = {}
        self._tickets = itertools.count()

    def post(self, members: tuple[int, ...], values: Tensor, root: int | None = None) -> int:
        """Start a collective on ``values``, in place, and return a ticket for ``wait``.

        It is a broadcast from the worker ``root`` if there is one, and otherwise a sum.
        """
        ticket = next(self._tickets)
        with self._failing():
            if members not in self._backends:
                self._connect(members)
            if root is None:
                self._open[ticket] = self._backends[members].allreduce([values])
            else:
                options = dist.BroadcastOptions()
                options.rootRank = members.index(root)
                raw = values.view(torch.uint8)  # Not every back end knows every dtype.
                self._open[ticket] = self._backends[members].broadcast([raw], options)
        # The back end does not say what it sends, so we count what a ring would.
        successor = members[(members.index(self.worker) + 1) % len(members)]
        laps = 2 if root is None else 1
        self._bytes_sent[successor] += laps * values.nbytes * (len(members) - 1) // len(members)
        return ticket

    def wait(self, ticket: int) -> None:
        """Stop the host until the collective has ended. Raises ``PeerLost`` if it fails."""
        # With no timeout, NCCL would only make the stream wait. The next copy to the host would
        # then stand behind a frozen peer, and a copy has no limit.
        with self._failing():
            self._open[ticket].wait(timedelta(seconds=self._patience))
        del self._open[ticket]

    def close(self) -> None:
        """Abort all back ends, without waiting for a peer that has failed."""

        def drop(backends: list[Any]) -> None:
            while backends:
                with contextlib.suppress(RuntimeError):
                    backends.pop().abort()

        # Dropping a gloo back end waits for its unfinished collectives, so a thread does it.
        held, unfinished = list(self._backends.values()), bool(self._open)
        self._backends.clear()
        self._open.clear()
        thread = threading.Thread(target=drop, args=[held], name="hsgd abort", daemon=True)
        thread.start()
        thread.join(0 if unfinished else self._patience)

    def _connect(self, members: tuple[int, ...]) -> None:
        store = dist.PrefixStore(f"{members[0]}/{zlib.crc32(repr(members).encode())}", self._store)
        # The back end's own limit runs from the posting, and ours must come first.
        setting = members.index(self.worker), len(members), timedelta(seconds=2 * self._patience)

        def connect() -> None:
            self._backends[members] = new_backend(self.name, store, *setting)
            with torch.accelerator.device_index(self.device.index):
                first = self._backends[members].allreduce([torch.zeros(1, device=self.device)])
                first.wait(timedelta(seconds=self._patience))

        # NCCL builds a communicator at its first use, and that call has no limit of its own.
        with keeping_alive(store), _environment({_WATCHDOG: "0"}):
            within(self._patience, connect)

    @contextlib.contextmanager
    def _failing(self) -> Iterator[None]:
        try:
            with torch.accelerator.device_index(self.device.index):  # Another may be current.
                yield
        except RuntimeError as error:
            raise PeerLost(None, timed_out=False) from error.with_traceback(None)


class CollectiveHop:
    """One hop of a chunk's path, taken by collectives among ``members``.

    ``weights`` names the members that contribute to the mean. ``root`` is the member that has the
    result on the way back, or ``None`` if all members work it out themselves.
    """

    def __init__(
        self,
        collectives: Collectives,
        members: tuple[int, ...],
        weights: Mapping[int, float],
        root: int | None,
    ) -> None:
        self._collectives, self._members, self._root = collectives, members, root
        self._heard = [worker for worker, weight in weights.items() if weight]
        own = weights.get(collectives.worker, 0.0)
        self._share = own and own / sum(weights.values())

    def up(self, values: Any, form: Form, mean: Mean) -> ChunkTask[Any]:
        """Give every member the contributors' weighted mean.

        A plain weighted sum would round values that are equal on all members. So the first
        contributor broadcasts its values, and the members sum their differences from those.
        """
        collectives, wide = self._collectives, sum_dtype(form.dtype)
        if len(self._members) == 1 or not self._heard:
            yield from (1, 1)  # Pause for as many ticks as the other groups do.
            return values
        reference = self._buffer(values, form, self._heard[0])
        ticket = collectives.post(self._members, reference, self._heard[0])
        yield 1
        collectives.wait(ticket)
        if self._share:
            deviation = mean.deviation(values.to(reference.device), reference, self._share)
        else:
            deviation = torch.zeros_like(reference, dtype=wide)
        ticket = collectives.post(self._members, deviation)
        yield 1
        collectives.wait(ticket)
        result = reference if len(self._heard) == 1 else mean.total(reference, deviation)
        return result.to(form.device)

    def down(self, values: Any, form: Form) -> ChunkTask[Any]:
        """Give every member the root's values."""
        if self._root is None:
            return values
        if len(self._members) == 1:
            yield 1
            return values
        buffer = self._buffer(values, form, self._root)
        ticket = self._collectives.post(self._members, buffer, self._root)
        yield 1
        self._collectives.wait(ticket)
        return buffer.to(form.device)

    def _buffer(self, values: Any, form: Form, root: int) -> Tensor:
        """Make room for a broadcast. The root copies too, since a failure may spoil the buffer."""
        buffer = torch.empty(1, form.size, dtype=form.dtype, device=self._collectives.device)
        return buffer.copy_(values) if root == self._collectives.worker else buffer


@contextlib.contextmanager
def _environment(settings: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in settings.keys() & os.environ.keys()}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            del os.environ[name]
        os.environ.update(before)
