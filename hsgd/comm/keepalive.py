"""Keeping idle connections known to NATs and firewalls, which forget them after a few minutes.

Neither gloo nor the store sets TCP's keepalive or shows its sockets, so we look for them among
this process's descriptors. The kernel then sends the probes, whatever Python is busy with.
"""

from __future__ import annotations

import contextlib
import os
import socket
import stat
from collections.abc import Iterator

import torch.distributed as dist

IDLE_SECONDS = 60
#: The kernel gives up after this many unanswered probes. hsgd's own timeout should come first.
_PROBES = 120


@contextlib.contextmanager
def keeping_alive(store: dist.Store) -> Iterator[None]:
    """Turn on TCP keepalive for connections opened inside ``with``, and those to ``store``."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    port = store.port if isinstance(store, dist.TCPStore) else None
    earlier = set(_sockets().values())
    yield
    for descriptor, inode in _sockets().items():
        # The socket may not be TCP, may not be connected, or may be closed by now.
        with contextlib.suppress(OSError), _borrowed(descriptor) as connection:
            is_tcp = connection.family in (socket.AF_INET, socket.AF_INET6)
            if is_tcp and (inode not in earlier or connection.getpeername()[1] == port):
                _probe_when_idle(connection)


def _probe_when_idle(connection: socket.socket) -> None:
    idle = getattr(socket, "TCP_KEEPIDLE", None) or vars(socket)["TCP_KEEPALIVE"]  # macOS's name
    connection.setsockopt(socket.IPPROTO_TCP, idle, IDLE_SECONDS)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, IDLE_SECONDS)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, _PROBES)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)


def _sockets() -> dict[int, int]:
    """Return the inode of each of this process's sockets, by descriptor."""
    found = {}
    for name in os.listdir("/dev/fd") if os.path.isdir("/dev/fd") else ():
        with contextlib.suppress(OSError):
            if stat.S_ISSOCK((about := os.fstat(int(name))).st_mode):
                found[int(name)] = about.st_ino
    return found


def _borrowed(descriptor: int) -> socket.socket:
    """Return a duplicate of a socket that can be closed without disturbing the original."""
    blocking = os.get_blocking(descriptor)
    connection = socket.socket(fileno=os.dup(descriptor))
    os.set_blocking(connection.fileno(), blocking)  # a default timeout would change the original
    return connection
