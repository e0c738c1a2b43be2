"""Finding a worker's neighbours, the workers that can share memory with it.

They are those whose abstract Unix socket answers, which means that they are on this machine and in
this network namespace. Neither those sockets nor the memory has a path, so a crash leaves nothing
behind.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import secrets
import socket
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

SLOT_BYTES = 2**20
#: Only the slots that get used take memory, and that is a handful.
SLOTS = 256


@dataclass
class Neighbourhood:
    """The memory that this worker shares with its neighbours, and its sockets to them.

    Attributes:
        outbox: the memory to which this worker writes its messages.
        outboxes: each neighbour's outbox, mapped into this process.
    """

    outbox: Tensor
    outboxes: dict[int, Tensor] = field(default_factory=dict)
    sockets: dict[int, socket.socket] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # This keeps the sockets alive, or the garbage collector might warn of one as unclosed.
        weakref.finalize(self, _close_all, self.sockets)

    def close(self) -> None:
        """Unmap the memory and shut the sockets down, so that waiting neighbours see it at once."""
        for connection in self.sockets.values():
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)  # forked data loaders hold copies of it
            connection.close()
        self.outboxes.clear()
        self.outbox = torch.empty(0)


def _close_all(sockets: dict[int, socket.socket]) -> None:
    for connection in sockets.values():
        connection.close()


def find_neighbours(
    worker: int, gather: Callable[[Any], list[Any]], patience: float
) -> Neighbourhood | None:
    """Exchange outboxes with the workers on this machine, or return ``None`` if there are none.

    All workers must call this together. ``gather`` all-gathers a JSON value among them, and
    ``patience`` limits each wait on a socket, in seconds.
    """
    with contextlib.ExitStack() as during_search:
        contact = None
        with contextlib.suppress(OSError, AttributeError):  # not Linux, or not allowed
            memory = os.memfd_create("hsgd")
            during_search.callback(os.close, memory)
            os.ftruncate(memory, SLOTS * SLOT_BYTES)
            found = Neighbourhood(_mapped(memory))
            address = f"\0hsgd-{secrets.token_hex(16)}"
            listener = during_search.enter_context(_socket(patience))
            listener.bind(address)
            listener.listen(1024)
            # Any local user can see the address. Only workers know the password.
            contact = {"address": address, "password": secrets.token_hex(16)}
        contacts = gather(contact)
        if contact is not None:
            _call_earlier_workers(found, contacts[:worker], worker, memory, patience)
        called = gather(list(found.sockets) if contact else [])
        if contact is None:
            return None
        callers = {
            f"{contact['password']} {peer}": peer
            for peer, callees in enumerate(called)
            if worker in callees
        }
        _answer(found, listener, callers, memory, patience)
        for peer in called[worker]:
            found.outboxes[peer] = _received(found.sockets[peer])[1]
    return found if found.sockets else None


def _call_earlier_workers(
    found: Neighbourhood,
    contacts: list[dict[str, str] | None],
    worker: int,
    memory: int,
    patience: float,
) -> None:
    """Connect to each lower-numbered worker that can be reached, and send it our outbox."""
    for peer, contact in enumerate(contacts):
        connection = _socket(patience)
        if contact is None or connection.connect_ex(contact["address"]):
            connection.close()
        else:
            found.sockets[peer] = connection
            socket.send_fds(connection, [f"{contact['password']} {worker}".encode()], [memory])


def _answer(
    found: Neighbourhood,
    listener: socket.socket,
    callers: dict[str, int],
    memory: int,
    patience: float,
) -> None:
    """Accept the expected ``callers``, known by their greetings, and turn anyone else away."""
    while callers:
        connection, _ = listener.accept()
        connection.setblocking(False)  # a worker has spoken before it gets here
        try:
            greeting, outbox = _received(connection)
            peer = callers.pop(greeting)
        except (OSError, KeyError, ValueError):
            connection.close()
            continue
        connection.settimeout(patience)
        found.sockets[peer], found.outboxes[peer] = connection, outbox
        socket.send_fds(connection, [b"welcome"], [memory])


def _socket(patience: float) -> socket.socket:
    created = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    created.settimeout(patience)
    return created


def _received(connection: socket.socket) -> tuple[str, Tensor]:
    """Receive a greeting and the descriptor of its sender's outbox, and map that."""
    greeting, (memory,), _, _ = socket.recv_fds(connection, 64, 1)
    try:
        return greeting.decode(), _mapped(memory)
    finally:
        os.close(memory)


def _mapped(memory: int) -> Tensor:
    with torch.inference_mode(False):
        return torch.frombuffer(mmap.mmap(memory, 0), dtype=torch.uint8)
