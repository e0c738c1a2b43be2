"""Messages between workers of one Linux machine skip the TCP stack.

The sender copies the data into its outbox, which its neighbours have mapped and read in place. A
Unix socket carries only the slot's number and the receipt, and closes when a worker dies.
"""

from __future__ import annotations

import contextlib
import math
import socket
import struct
from collections import Counter, deque
from collections.abc import Sequence

import torch
from torch import Tensor

from hsgd.comm.failures import PeerLost
from hsgd.comm.neighbours import SLOT_BYTES, SLOTS, Neighbourhood

#: A notice on the socket says whether it is a receipt, and which slot it is about.
_NOTICE = struct.Struct("?h")
#: A longer packet is a short message, which needs no slot and no receipt.
_LONGEST_PACKET = 256
#: Waiting for each receipt at once would chain every sender to its receiver's pace.
_RECEIPTS_OWED = 2
_MOST_VIEWS = 1024


class SharedMemory:
    """Sends and receives ``Link``'s messages through the outboxes of a ``Neighbourhood``.

    An outbox is divided into slots. A message takes one, which is reused only once all its readers
    have sent a receipt.
    """

    def __init__(self, neighbourhood: Neighbourhood) -> None:
        self._neighbourhood, self.peers = neighbourhood, list(neighbourhood.sockets)
        self._free = list(reversed(range(SLOTS)))
        #: For each slot in use, these peers have yet to read it.
        self._readers: dict[int, set[int]] = {}
        self._awaited: deque[int] = deque()
        #: A peer's messages are numbered in the order in which they are expected, and announced.
        self._expected: Counter[int] = Counter()
        self._announced: Counter[int] = Counter()
        self._arrived: dict[tuple[int, int], int] = {}
        self._borrowed: list[tuple[int, int]] = []
        self._views: dict[object, Tensor] = {}
        self._short: dict[int, deque[bytes]] = {peer: deque() for peer in self.peers}

    def reaches(self, peer: int, size: int) -> bool:
        """Return whether a message of ``size`` bytes to or from ``peer`` can go through memory."""
        return size <= SLOT_BYTES and peer in self._neighbourhood.sockets

    def send_short(self, peer: int, message: bytes) -> None:
        """Send a notice, or a message that is a little longer, on the socket itself."""
        try:
            self._neighbourhood.sockets[peer].send(message)
        except OSError as error:
            raise PeerLost(peer, isinstance(error, TimeoutError)) from error

    def receive_short(self, peer: int) -> bytes:
        """Wait for the peer's next short message."""
        while not self._short[peer]:
            self._listen(peer)
        return self._short[peer].popleft()

    def send(self, values: Tensor, readers: Sequence[int]) -> int:
        """Copy ``values`` to a free slot, notify the ``readers``, and return the slot's number."""
        while len(self._awaited) > _RECEIPTS_OWED:
            self._reclaim()
        slot = self._free.pop()
        self._view(None, slot, values.shape, values.dtype).copy_(values)
        self._readers[slot] = set(readers)
        for peer in readers:
            self.send_short(peer, _NOTICE.pack(False, slot))
        return slot

    def await_receipts(self, slot: int) -> None:
        """Allow later calls to wait for this slot's receipts, and then to reuse it.

        Call it only when the readers are due to have read the slot. Otherwise two workers could
        each wait for a receipt that the other would send only later.
        """
        self._awaited.append(slot)

    def expect(self, peer: int) -> int:
        """Return the number under which ``receive`` will find the peer's next message."""
        self._expected[peer] += 1
        return self._expected[peer]

    def receive(self, peer: int, number: int, size: int, dtype: torch.dtype) -> Tensor:
        """Wait for a message, and return a view of the peer's slot that lasts until ``release``."""
        while (peer, number) not in self._arrived:
            self._listen(peer)
        slot = self._arrived.pop((peer, number))
        self._borrowed.append((peer, slot))
        return self._view(peer, slot, (1, size), dtype)

    def release(self) -> None:
        """Send receipts for all messages received so far, whose slots may then be overwritten."""
        while self._borrowed:
            peer, slot = self._borrowed.pop()
            # A peer that has sent its last may have gone. If it is needed again, that shows then.
            with contextlib.suppress(PeerLost):
                self.send_short(peer, _NOTICE.pack(True, slot))

    def drain(self) -> None:
        """Send all receipts and collect all but one, so that a worker may exit after its round."""
        self.release()
        while len(self._awaited) > 1:
            try:
                self._reclaim()
            except PeerLost as lost:
                if lost.timed_out:
                    raise
        self._free.sort(reverse=True)

    def close(self) -> None:
        """Unmap the outboxes and close the sockets."""
        self._views.clear()
        self._neighbourhood.close()

    def _view(
        self, peer: int | None, slot: int, shape: tuple[int, ...], dtype: torch.dtype
    ) -> Tensor:
        """Return a view of a slot in the peer's outbox, or in our own if ``peer`` is ``None``.

        Views are cached, since making one takes a tenth as long as filling it.
        """
        if (key := (peer, slot, shape, dtype)) not in self._views:
            if len(self._views) > _MOST_VIEWS:
                self._views.clear()
            near, size = self._neighbourhood, math.prod(shape) * dtype.itemsize
            outbox = near.outbox if peer is None else near.outboxes[peer]
            self._views[key] = outbox.narrow(0, slot * SLOT_BYTES, size).view(dtype).view(shape)
        return self._views[key]

    def _reclaim(self) -> None:
        """Wait for all receipts of the oldest awaited slot, and free it."""
        slot = self._awaited.popleft()
        while self._readers[slot]:
            self._listen(min(self._readers[slot]))
        self._free.append(slot)

    def _listen(self, peer: int) -> None:
        try:
            packet = _next_packet(self._neighbourhood.sockets[peer])
            if len(packet) > _NOTICE.size:
                self._short[peer].append(packet)
                return
            is_receipt, slot = _NOTICE.unpack(packet)
        except (OSError, struct.error) as error:  # a closed socket reads as zero bytes
            raise PeerLost(peer, isinstance(error, TimeoutError)) from error
        if is_receipt:
            self._readers[slot].remove(peer)
        else:
            self._announced[peer] += 1
            self._arrived[peer, self._announced[peer]] = slot


def _next_packet(connection: socket.socket) -> bytes:
    """A peer that exits with a receipt unread resets the socket, but what it has sent is kept."""
    try:
        return connection.recv(_LONGEST_PACKET)
    except ConnectionResetError:
        return connection.recv(_LONGEST_PACKET)
