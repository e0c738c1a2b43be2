"""Point-to-point messages between ranks, on connections of our own. Every wait has a limit."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from hsgd._torch import unprofiled
from hsgd.comm.failures import PeerLost
from hsgd.comm.scratch import Scratch, size_class
from hsgd.comm.shared_memory import SharedMemory
from hsgd.schedule.numbers import Form

#: The timeout holds for each part, so that a large chunk on a slow link does not pass for silence.
_PART_BYTES = 4 * 2**20
_LARGEST_STOCKED, _MOST_STOCKED = 2**18, 8
_CPU = torch.device("cpu")


@dataclass
class _Transfer:
    """The messages that one call of ``post`` has started."""

    #: Each entry has a peer, gloo's unfinished work, and whether that is a part of full size.
    work: list[tuple[int, Any, bool]] = field(default_factory=list)
    #: Each expected message has its peer, its form, and its buffer or number in shared memory.
    inbox: list[tuple[int, Form, Tensor | int]] = field(default_factory=list)
    #: The slot of shared memory that holds the values sent, if any peer reads them there.
    slot: int | None = None


class Link:
    """Sends and receives one rank's messages. A peer that fails or is late raises ``PeerLost``.

    Messages go over a private gloo back end, or through shared memory to the ``neighbours`` on this
    machine. An accelerator's tensors pass through host memory either way.

    gloo sends only once the receiver has asked, which costs half a round trip. So receives for
    small messages are kept in stock, posted a round ahead; a message may be shorter than its room.

    Only this object refers to the back end and its unfinished work. Dropping those references is
    the one thing that makes gloo close its sockets and so release the peers that wait for us.
    """

    def __init__(self, backend: Any, patience: float) -> None:
        self.patience, self.scratch = patience, Scratch()
        self.neighbours: SharedMemory | None = None
        self.bytes_sent: Counter[int] = Counter()
        self._backend, self._tickets = backend, itertools.count()
        self._open: dict[int, _Transfer] = {}
        self._stock: defaultdict[tuple[int, int], deque[tuple[Any, Tensor]]] = defaultdict(deque)
        self._used: Counter[tuple[int, int]] = Counter()

    def post(
        self,
        values: Tensor | None = None,
        targets: Sequence[int] = (),
        expected: Sequence[tuple[int, Form]] = (),
        through_memory: bool = True,
    ) -> int:
        """Start sending ``values`` to ``targets``, and receiving the ``expected`` messages.

        Returns a ticket for ``wait``. Two peers must post their messages in the same order.
        """
        ticket = next(self._tickets)
        self._open[ticket] = _Transfer()
        near = self.neighbours if through_memory else None
        for peer, form in expected:
            size = form.size * form.dtype.itemsize
            shared = near is not None and near.reaches(peer, size)
            place = near.expect(peer) if near and shared else self._expect(ticket, peer, form)
            self._open[ticket].inbox.append((peer, form, place))
        if values is not None and targets:
            size = values.nbytes
            readers = [peer for peer in targets if near and near.reaches(peer, size)]
            if len(readers) < len(targets):
                self._send(ticket, values, [peer for peer in targets if peer not in readers])
            if near and readers:
                self._open[ticket].slot = near.send(values, readers)
            for peer in targets:
                self.bytes_sent[peer] += size
        return ticket

    def wait(self, ticket: int, borrow: bool = False) -> list[Tensor]:
        """Finish a ticket's transfers and return its expected messages, each of shape (1, size).

        With ``borrow``, a message may be a view of shared memory, which lasts until ``release``.
        """
        self._complete(ticket)
        transfer, messages = self._open.pop(ticket), []
        for peer, form, place in transfer.inbox:
            shared = self.neighbours if isinstance(place, int) else None
            if isinstance(place, Tensor):
                values = place[: form.size * form.dtype.itemsize].view(form.dtype).unsqueeze(0)
            elif shared is not None:
                values = shared.receive(peer, place, form.size, form.dtype)
            if form.device.type != "cpu":
                values = values.to(form.device, non_blocking=shared is None)
            elif shared and not borrow:
                values = self.scratch.empty(1, form).copy_(values)
            messages.append(values)
        if self.neighbours is not None and transfer.slot is not None:
            self.neighbours.await_receipts(transfer.slot)
        return messages

    def swap(self, message: bytes, peers: Sequence[int]) -> dict[int, bytes]:
        """Exchange short messages of one length with these peers, as a handshake does.

        A neighbour's goes over its socket, where gloo would take longer than a small model's mean.
        """
        near, heard = self.neighbours, {}
        close = [peer for peer in peers if near and near.reaches(peer, len(message))]
        if distant := [peer for peer in peers if peer not in close]:
            row = torch.frombuffer(bytearray(message), dtype=torch.uint8)
            form = Form(len(message), torch.uint8, _CPU)
            ticket = self.post(row, distant, [(peer, form) for peer in distant])
        if near is not None:
            for peer in close:
                near.send_short(peer, message)
                self.bytes_sent[peer] += len(message)
            heard = {peer: near.receive_short(peer) for peer in close}
        if distant:
            heard |= zip(distant, (row.numpy().tobytes() for row in self.wait(ticket)), strict=True)
        return heard

    def release(self) -> None:
        """Give back the borrowed messages, so that their senders can use that memory again."""
        if self.neighbours is not None:
            self.neighbours.release()

    def end_operation(self) -> None:
        """Collect the neighbours' receipts, and post receives ahead for the next operation.

        Those cannot be posted sooner. A peer that has sent its last message may have gone, and the
        error from asking it for more would take its unread messages along.
        """
        if self.neighbours is not None:
            self.neighbours.drain()
        for (peer, room), count in self._used.items():
            stock = self._stock[peer, room]
            # An error shows again when that peer is next needed.
            with contextlib.suppress(RuntimeError), unprofiled():
                while len(stock) < min(count, _MOST_STOCKED):
                    buffer = self.scratch.on_host(room, _CPU)
                    stock.append((self._backend.recv([buffer], peer, room.bit_length()), buffer))
        self._used.clear()

    def close(self) -> None:
        """Hang up on all peers, and free the buffers."""
        self._open.clear()
        self._stock.clear()
        self._backend = None
        self.scratch.clear()
        if self.neighbours is not None:
            self.neighbours.close()

    def _expect(self, ticket: int, peer: int, form: Form) -> Tensor:
        size = form.size * form.dtype.itemsize
        if (room := size_class(size)) <= _LARGEST_STOCKED:
            self._used[peer, room] += 1
            if self._stock[peer, room]:
                self._open[ticket].work.append((peer, self._stock[peer, room][0][0], False))
                return self._stock[peer, room].popleft()[1]
        buffer = self.scratch.on_host(size, form.device)
        self._start(ticket, "recv", buffer, peer)
        return buffer

    def _send(self, ticket: int, values: Tensor, peers: Sequence[int]) -> None:
        raw = values.reshape(-1).contiguous().view(torch.uint8)
        if not raw.is_cpu:
            raw = self.scratch.on_host(raw.nbytes, raw.device).copy_(raw)
        for peer in peers:
            self._start(ticket, "send", raw, peer)

    def _start(self, ticket: int, verb: str, raw: Tensor, peer: int) -> None:
        tag, work = size_class(raw.nbytes).bit_length(), self._open[ticket].work
        try:
            for part in raw.split(_PART_BYTES) if raw.nbytes > _PART_BYTES else (raw,):
                whole = part.nbytes == _PART_BYTES
                work.append((peer, getattr(self._backend, verb)([part], peer, tag), whole))
        except RuntimeError as error:
            del work  # The traceback must not keep the work alive; see _complete.
            raise PeerLost(peer, timed_out=False) from error

    def _complete(self, ticket: int) -> None:
        # The work gets no local name, or a traceback would keep it and its sockets alive.
        deadline = time.monotonic() + self.patience
        for at in range(len(self._open[ticket].work)):
            limit = timedelta(seconds=max(deadline - time.monotonic(), 0.002))  # 0 means no limit.
            try:
                self._open[ticket].work[at][1].wait(limit)
            except RuntimeError as error:
                timed_out = time.monotonic() > deadline - 0.01
                raise PeerLost(self._open[ticket].work[at][0], timed_out) from error
            if self._open[ticket].work[at][2]:
                deadline = time.monotonic() + self.patience
