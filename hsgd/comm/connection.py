"""One worker's connection to the others: how it joins, gathers small values, and fails."""

from __future__ import annotations

import contextlib
import json
import time
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hsgd._torch import backends_of, new_backend
from hsgd.comm.background import Overdue, within
from hsgd.comm.collectives import Collectives
from hsgd.comm.failures import FailureBoard, Note, PeerLost
from hsgd.comm.keepalive import keeping_alive
from hsgd.comm.link import Link
from hsgd.comm.neighbours import find_neighbours
from hsgd.comm.options import TransportOptions
from hsgd.comm.shared_memory import SharedMemory
from hsgd.errors import SyncError
from hsgd.schedule.numbers import Form

CONSTRUCTION = "construction at step 0"
#: JSON up to this length takes one message, and longer JSON two.
_SHORT_JSON = 120
_BLOCK_VALUES = 2**22


class Connection:
    """Private sockets between the ranks of ``group``, on which every wait has a time limit.

    All ranks of the group must construct it together, but nothing is sent on the group itself.
    Groups from ``new_group`` would need every rank of the world to take part, and the user's own
    group may have collectives in flight. A back end built on the group's store has neither problem.
    """

    def __init__(
        self,
        group: dist.ProcessGroup,
        timeout: timedelta,
        board: FailureBoard | None = None,
        purpose: str = CONSTRUCTION,
    ) -> None:
        self._group, self._purpose = group, purpose
        self._others: list[Connection] = []
        self.worker, self.workers = group.rank(), group.size()
        self.timeout = timeout.total_seconds()
        self.collectives: Collectives | None = None
        #: Worker 0 draws this id, to tell this job's logs from another's.
        self.job: str | None = None
        self._closed_because: str | None = None
        # Part of the timeout is kept back for finding out who failed.
        self._grace = min(0.1 * self.timeout, 1.0)
        self._patience = self.timeout - 1.2 * self._grace
        with keeping_alive(group.get_group_store()):
            self.store = self._arrive()
            self._board = board or FailureBoard(self.store, self.worker, self._grace)
            self.link = Link(self._connect(), self._patience)
            with self.guard(purpose, 0, None):
                self.gather(None)  # gloo may connect a pair only at its first message

    @property
    def closed(self) -> bool:
        """Whether it was closed, on purpose or after a failure."""
        return self._closed_because is not None

    def another(self, purpose: str = CONSTRUCTION) -> Connection:
        """Open a second connection, as for another thread, which closes with this one.

        All workers must call this together.
        """
        timeout = timedelta(seconds=self.timeout)
        self._others.append(Connection(self._group, timeout, self._board, purpose))
        return self._others[-1]

    def choose_paths(self, device: torch.device, options: TransportOptions) -> None:
        """Set up collectives, and shared memory with the workers on this machine, as ``options``
        allow. All workers must call this together.
        """
        backend = backends_of(self._group).get(device.type)
        has_device_backend = device.type != "cpu" and backend not in (None, "gloo")
        if has_device_backend if options.collectives is None else options.collectives:
            store = dist.PrefixStore("collectives", self.store)
            self.collectives = Collectives(
                backend or "gloo", store, self.worker, device, self._patience, self.link.bytes_sent
            )
        if options.shared_memory:
            with self.guard(self._purpose, 0, None):
                try:
                    found = find_neighbours(self.worker, self.gather, self._patience)
                except (OSError, ValueError) as error:
                    raise self._failure(f"a worker on this machine left ({error})") from error
            self.link.neighbours = None if found is None else SharedMemory(found)

    def gather_rows(self, members: Sequence[int], row: Tensor) -> list[Tensor]:
        """All-gather a flat tensor among ``members``.

        Each pair talks directly, so it takes one hop, and a member that stays silent can be named.
        """
        peers = [member for member in members if member != self.worker]
        form = Form(len(row), row.dtype, row.device)
        ticket = self.link.post(row, peers, [(peer, form) for peer in peers], through_memory=False)
        heard = (message[0] for message in self.link.wait(ticket))
        return [row if member == self.worker else next(heard) for member in members]

    def gather(self, value: Any, members: Sequence[int] | None = None) -> list[Any]:
        """All-gather a JSON value among ``members``, or by default among all workers."""

        def texts(own: bytes, length: int) -> list[bytes]:
            row = torch.frombuffer(bytearray(own.ljust(length)), dtype=torch.uint8)
            rows = self.gather_rows(members or range(self.workers), row)
            return [received.numpy().tobytes() for received in rows]

        encoded = json.dumps(value).encode()
        heard = texts(b"%8d%s" % (len(encoded), encoded[:_SHORT_JSON]), 8 + _SHORT_JSON)
        longest = max(int(text[:8]) for text in heard)
        whole = texts(encoded, longest) if longest > _SHORT_JSON else [text[8:] for text in heard]
        return [json.loads(text) for text in whole]

    def pass_down(self, values: Tensor) -> None:
        """Broadcast worker 0's flat CPU tensor in place.

        Each worker forwards it to the next, a block at a time, so no link carries it twice.
        """
        before, after = self.worker - 1, [self.worker + 1] * (self.worker + 1 < self.workers)
        for block in values.split(_BLOCK_VALUES) if len(values) else ():
            if before >= 0:
                wanted = [(before, Form(len(block), block.dtype, block.device))]
                ticket = self.link.post(block, [], wanted, through_memory=False)
                block.copy_(next(iter(self.link.wait(ticket)))[0])
            list(self.link.wait(self.link.post(block, after, [], through_memory=False)))

    def round_trip(self, members: Sequence[int]) -> float:
        """Measure the seconds of a round trip between the farthest of ``members``.

        They must all call this together, and all get the same answer.
        """
        times, row = [], torch.zeros(1, dtype=torch.uint8, device="cpu")
        for _ in range(3):  # with no receives in stock, each takes a whole round trip
            started = time.perf_counter()
            self.gather_rows(members, row)
            times.append(time.perf_counter() - started)
        return max(self.gather(min(times), members))

    @contextlib.contextmanager
    def guard(self, what: str, step: int, level: int | None) -> Iterator[None]:
        """Wrap communication, so that a lost peer raises a ``SyncError`` that names the cause.

        Any other failure inside also closes the connection, so that no peer waits for this worker.
        ``what`` names the operation in the error's message.
        """
        if self._closed_because is not None:
            raise SyncError(
                f"{what} failed: this optimizer's connections are closed ({self._closed_because})",
                step=step,
                level=level,
            )
        try:
            yield
        except PeerLost as lost:
            fate = f"did not answer within {self.timeout:g} s" if lost.timed_out else "hung up"
            note = Note(f"worker {lost.peer} {fate}", lost.peer, True, lost.timed_out)
            if lost.peer is None:
                note = Note(f"a collective failed on worker {self.worker}: {lost.__cause__}", None)
            cause = self.hang_up(note)
            raise SyncError(
                f"{what} failed: {cause.reason}", step=step, level=level, worker=cause.worker
            ) from lost.__cause__
        except SyncError as error:
            self.hang_up(Note(str(error), error.worker))
            raise
        except BaseException as error:
            if self.closed:  # by another thread, under this one's feet
                message = f"{what} failed: the connections were closed ({self._closed_because})"
                raise SyncError(message, step=step, level=level) from None
            self.hang_up(Note(f"worker {self.worker} raised {error!r}", self.worker))
            raise

    def hang_up(self, note: Note) -> Note:
        """Close the connection, tell the others why, and return the first cause to be found."""
        self.close(note.reason)
        return self._board.report(note)

    def close(self, reason: str = "close() was called") -> None:
        """Close this connection and those from ``another``. Later uses fail with ``reason``."""
        self._closed_because = self._closed_because or reason
        self.link.close()
        if self.collectives is not None:
            self.collectives.close()
        for other in self._others:
            other.close(reason)

    def _arrive(self) -> dist.Store:
        """Wait for all workers, and return this connection's part of the store."""
        shared, keys = self._group.get_group_store(), [f"arrived/{w}" for w in range(self.workers)]

        def arrive() -> tuple[dist.Store, list[int]]:
            # Every worker's n-th connection on this group takes the same number.
            number = shared.add(f"hsgd/joined/{self.worker}", 1)
            store = dist.PrefixStore(f"hsgd/{number}", shared)
            store.set(keys[self.worker], "")
            deadline, pause = time.monotonic() + self._patience, 0.001
            while not store.check(keys):  # its wait() would shut other threads out meanwhile
                if time.monotonic() > deadline:
                    return store, [w for w, key in enumerate(keys) if not store.check([key])]
                time.sleep(pause := min(1.2 * pause, self._grace / 4))
            return store, []

        try:
            store, absent = within(self._patience + self._grace, arrive)
        except RuntimeError as error:
            raise self._failure(f"the rendezvous store failed: {error}") from error
        if absent:
            names = ", ".join(map(str, absent))
            raise self._failure(f"worker {names} did not join within {self.timeout:g} s", absent[0])
        return store

    def _connect(self) -> Any:
        """Build the private gloo back end."""
        store, limit = dist.PrefixStore("gloo", self.store), timedelta(seconds=self._patience)
        try:
            # Left to itself, gloo waits five times its timeout for a peer that stops meanwhile.
            return within(
                self._patience, lambda: new_backend("gloo", store, self.worker, self.workers, limit)
            )
        except RuntimeError as error:
            cause = "a worker went silent while connecting" if isinstance(error, Overdue) else error
            reason = f"the workers could not connect (is GLOO_SOCKET_IFNAME right?): {cause}"
            raise self._failure(reason) from error

    def _failure(self, reason: str, worker: int | None = None) -> SyncError:
        return SyncError(f"{self._purpose} failed: {reason}", step=0, worker=worker)


def resolve_group(process_group: object) -> dist.ProcessGroup | None:
    """Check the user's ``process_group``, for which ``None`` means all ranks.

    Returns ``None`` if none is given and torch.distributed is not initialised.
    """
    if process_group is None:
        return dist.group.WORLD if dist.is_available() and dist.is_initialized() else None
    if isinstance(process_group, dist.ProcessGroup):
        return process_group
    if process_group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError("this rank is not a member of process_group")
    raise TypeError(
        f"process_group must be a ProcessGroup (from a DeviceMesh: mesh.get_group(name)), "
        f"got {process_group!r}"
    )
