"""The communicator between real processes, where each rank is one worker."""

from __future__ import annotations

import contextlib
import struct
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch
from torch import Tensor

from hsgd.comm import shard_plans
from hsgd.comm.background import in_background
from hsgd.comm.base import ChunkTask, Constraints, Path, ShardPlan, interleave
from hsgd.comm.connection import Connection
from hsgd.comm.failures import Note
from hsgd.comm.handshake import Header, Operation, Participants, describe_handshake
from hsgd.comm.options import TransportOptions
from hsgd.comm.pacing import LONG_LINK_SECONDS, SLOW_SWAPS, SMALLEST_WINDOW, Pacing, lag_for
from hsgd.comm.paths import RankPath, RouteConfig
from hsgd.comm.stopwatch import Stopwatch
from hsgd.comm.topology import Topology
from hsgd.comm.traffic import LevelTraffic
from hsgd.errors import SyncError
from hsgd.schedule.hierarchy import Group, Hierarchy
from hsgd.schedule.numbers import Form

T = TypeVar("T")

_WHOLE_MODEL = Operation.ROUND, Operation.SYNCHRONIZE, Operation.AVERAGED
_TRAINING = Operation.ROUND, Operation.SYNCHRONIZE, Operation.LANDING, Operation.GUESSING


class _WireHeader(NamedTuple):
    """A handshake's header as a row of integers, with the sender's ``Pacing`` at its end."""

    operation: int
    step: int
    level: int
    layout: int
    finished_after: int
    nonfinite: int
    anchor_checksum: int
    synced: int
    flat: int
    settled: int
    window: int
    slow_swaps: int

    def __str__(self) -> str:
        finishing = " (it is in finish())" if self.finished_after >= 0 else ""
        return (
            describe_handshake(Header(Operation(self.operation), self.step), self.level) + finishing
        )


_PACKING = struct.Struct(f"<{len(_WireHeader._fields)}q")


class RankCommunicator:
    """The ``Communicator`` of one rank in a process group.

    Each level whose rounds overlap with training gets another one, with its own connection, and
    with this one as its ``parent``.
    """

    def __init__(
        self,
        connection: Connection,
        hierarchy: Hierarchy,
        weights: Sequence[float],
        options: TransportOptions,
        device: torch.device,
        parent: RankCommunicator | None = None,
    ) -> None:
        self.connection, self.weights, self.worker = connection, tuple(weights), connection.worker
        self.local_workers, self.stopwatch = range(self.worker, self.worker + 1), Stopwatch()
        self._options, self._device, self._main = options, device, (parent or self).connection
        # A second thread's collectives could deadlock with the user's own.
        self.shares_in_background = self._main.collectives is None
        self._side_stream = torch.Stream(device) if parent and device.type != "cpu" else None
        self._header, self._group = Header(Operation.CONSTRUCTION, 0), hierarchy.everyone
        #: Bytes are counted by operation and level. Levels may change, so they count back from -1.
        self._bytes_sent: Counter[tuple[Operation, int]] = Counter()
        self._background: list[RankCommunicator] = []
        self._known: dict[object, list[Topology]] = {}
        #: The next stream sends these bytes, and is comparable if either algorithm could run it.
        self._load, self._comparable, self._swaps_little = 0.0, True, False
        #: The last handshake agreed to have this many bytes in flight.
        self._window = SMALLEST_WINDOW
        #: While a handshake waits for members, this is its header and the time at which it began.
        self.waiting: tuple[Header, float] | None = None
        self.follow(hierarchy)

    def follow(self, hierarchy: Hierarchy) -> None:
        for background in self._background:
            background.follow(hierarchy)
        groups = [hierarchy.group_of(self.worker, at) for at in range(len(hierarchy.levels))]
        fresh = [Topology(hierarchy, group, self.connection, self._options) for group in groups]
        self._levels = self._known.setdefault(tuple(level.trees for level in fresh), fresh)
        self.hierarchy = hierarchy

    def due(self, step: int) -> tuple[Group, ...]:
        return self.hierarchy.due(step, self.worker)

    def handshake(self, groups: Sequence[Group], header: Header) -> Participants:
        (group,) = groups
        self._header, self._group, pacing = header, group, self._levels[group.level].pacing
        finished_after = -1 if header.finished_after is None else header.finished_after
        mine = _WireHeader(
            operation=header.operation,
            step=header.step,
            level=group.level,
            layout=header.layout,
            finished_after=finished_after,
            nonfinite=bool(header.nonfinite),
            anchor_checksum=header.anchor_checksum,
            synced=header.synced,
            flat=pacing.flat,
            settled=pacing.settled,
            window=pacing.window,
            slow_swaps=pacing.slow_swaps,
        )
        with self.guarded(), self.stopwatch.waiting_for_peers():
            peers = [worker for worker in group.workers if worker != self.worker]
            self.waiting = header, time.monotonic()
            try:
                packed = self.connection.link.swap(_PACKING.pack(*mine), peers)
            finally:
                self.waiting = None
            heard = {
                worker: _WireHeader(*_PACKING.unpack(packed[worker])) if worker in packed else mine
                for worker in group.workers
            }
            for worker, theirs in heard.items():
                self._check_agreement(mine, worker, theirs)
        first = heard[group.workers[0]]
        pacing.flat, pacing.settled = bool(first.flat), bool(first.settled)
        pacing.window = self._window = first.window
        pacing.slow_swaps = first.slow_swaps
        return Participants(
            {w: peer.finished_after for w, peer in heard.items() if peer.finished_after >= 0},
            tuple(worker for worker, peer in heard.items() if peer.nonfinite),
            all(peer.anchor_checksum == mine.anchor_checksum for peer in heard.values()),
            all(peer.synced == mine.synced for peer in heard.values()),
        )

    def gather(self, group: Group, value: Any) -> list[Any]:
        with self.guarded():
            return self.connection.gather(value, group.workers)

    def plan(self, group: Group, size: int, itemsize: int, to_first: bool = False) -> ShardPlan:
        may_be_flat = self._header.operation in _WHOLE_MODEL and group == self._group
        return self._levels[group.level].plan(size, itemsize, to_first, may_be_flat)

    def plan_state(
        self,
        hierarchy: Hierarchy,
        group: Group,
        form: Form,
        constraints: Constraints,
        count: int | None,
    ) -> ShardPlan:
        large = form.device.type != "cpu" or self.connection.collectives is not None
        usual = shard_plans.LARGE_CHUNK_BYTES if large else shard_plans.CPU_CHUNK_BYTES
        most = self._options.bucket_bytes or usual
        return shard_plans.plan_state(hierarchy, group, self.worker, form, constraints, count, most)

    def paths(
        self,
        groups: Sequence[Group],
        plan: ShardPlan,
        bytes_each: float,
        left_out: Collection[int] = (),
    ) -> Sequence[Path]:
        (group,), assignments, connection = groups, plan.assignments, self.connection
        if not assignments:
            return []
        level, window = self._levels[group.level], SMALLEST_WINDOW
        load = bytes_each * assignments[-1].stop
        if group == self._group:
            window = self._window_for(level.pacing, level.is_remote, load)
            self._load += load
            self._comparable &= plan.way != "children"
            is_small_swap = assignments[0].root is None and load <= shard_plans.SWAPPED_BYTES
            if is_small_swap and level.is_remote and self._header.operation is Operation.ROUND:
                self._swaps_little = True
                self._prime(level.pacing, plan, load)
        # Making paths takes as long as sending a small model, so the latest are kept.
        key = plan, bytes_each, window, set(left_out)
        for known, paths in level.recent_paths:
            if known[0] is plan and known[1:] == key[1:]:
                return paths
        largest = bytes_each * max(assignment.stop - assignment.start for assignment in assignments)
        route = RouteConfig(
            connection.link,
            connection.collectives,
            self.worker,
            level.trees[plan.way == "children"],
            plan.way,
            weights=[0.0 if w in left_out else weight for w, weight in enumerate(self.weights)],
            one_domain=level.one_domain or plan.way == "flat",
            lag=lag_for(window, largest, len(assignments[0].holders)),
            # Also if two holders could have exchanged values, so both algorithms give equal bits.
            alike=assignments[0].root is None or load <= shard_plans.SWAPPED_BYTES,
        )
        distinct = {(chunk.holders, chunk.root): chunk for chunk in assignments}
        made = {members: RankPath(route, chunk) for members, chunk in distinct.items()}
        level.recent_paths.append((key, [made[chunk.holders, chunk.root] for chunk in assignments]))
        return level.recent_paths[-1][1]

    def stream(self, tasks: Iterable[ChunkTask[None]]) -> None:
        link, started = self.connection.link, time.perf_counter()
        with self.guarded():
            interleave(tasks, link.release)
            link.end_operation()
        seconds, pacing = time.perf_counter() - started, self._pacing
        rate = self._load / seconds
        if self._swaps_little:
            pacing.slow_swaps = pacing.slow_swaps + 1 if seconds > LONG_LINK_SECONDS else 0
        if self._load > SMALLEST_WINDOW:
            pacing.follow_rate(rate)
        whole = self._load and self._comparable and self._header.operation in _WHOLE_MODEL
        if whole and self.worker == self._group.workers[0]:
            pacing.compare(rate)
        self._load, self._comparable, self._swaps_little = 0.0, True, False
        if self._header.operation is not Operation.ROUND:  # rounds may need far less
            link.scratch.clear()

    def empty(self, rows: int, form: Form) -> Tensor:
        return self.connection.link.scratch.empty(rows, form)

    def open_background(self, count: int) -> None:
        while len(self._background) < count:
            connection = self.connection.another()
            connection.choose_paths(self._device, replace(self._options, collectives=False))
            background = RankCommunicator(
                connection, self.hierarchy, self.weights, self._options, self._device, parent=self
            )
            self._background.append(background)

    def background(self, index: int) -> RankCommunicator:
        if index >= len(self._background):
            raise ValueError(
                "these levels overlap, which needs connections that only a collective call can "
                "open: use hsgd.load, or call set_levels with them first"
            )
        return self._background[index]

    def start(self, job: Callable[[], T]) -> Callable[[], T]:
        result = in_background(job, "hsgd round", self._side_stream)

        def wait() -> T:
            try:
                return result()
            except BaseException as error:
                blamed = error.worker if isinstance(error, SyncError) else self.worker
                self._abandon(str(error), blamed)
                raise

        return wait

    def fail(self, error: SyncError) -> NoReturn:
        if len(self.hierarchy.groups[error.level or 0]) > 1:
            self._abandon(str(error), error.worker)
        raise error

    def traffic(self, rounds: Sequence[int]) -> tuple[LevelTraffic, ...]:
        sent = [[0, 0] for _ in rounds]
        for comm in (self, *self._background):
            for (operation, level), count in comm._bytes_sent.copy().items():
                if operation is not Operation.CONSTRUCTION and -level <= len(sent):
                    sent[level][operation not in _TRAINING] += count
        rows = zip(rounds, sent, self._levels, strict=True)
        return tuple(
            LevelTraffic(held, training, measuring, level.pacing.name)
            for held, (training, measuring), level in rows
        )

    def close(self) -> None:
        self.connection.close()

    def route(self, level: int) -> str | None:
        levels, undecided = self.hierarchy.levels, not self._levels[level].pacing.settled
        if len(self._levels[level].trees[0].workers) == 1 or (
            undecided and not levels[level].options
        ):
            return None
        if levels[level].overlap_steps and self._background:
            own = self._background[self.hierarchy.overlapping.index(level)]
            shared = "" if self.shares_in_background else "; collectives inside sites as it lands"
            return f"{own.route(level)}, in the background{shared}"
        return self._levels[level].describe(levels[level], self._device)

    def waits(self) -> list[tuple[Header, float]]:
        """Return the header and start time of each handshake that is waiting for members, here or
        in the background. Any thread may ask.
        """
        return [wait for comm in (self, *self._background) if (wait := comm.waiting)]

    def machine(self) -> list[int]:
        """Return this worker, and those that it reaches without a network."""
        neighbours, hosts = self.connection.link.neighbours, self.hierarchy.hosts
        if self.connection.collectives is not None and hosts is not None:
            return [worker for worker, host in enumerate(hosts) if host == hosts[self.worker]]
        return [self.worker, *(neighbours.peers if neighbours else ())]

    def settled_algorithms(self) -> dict[str, str]:
        """Return the algorithm of each level that has made its choice, for a state dict."""
        pacings = enumerate(topology.pacing for topology in self._levels)
        return {str(level): pacing.name for level, pacing in pacings if pacing.settled}

    def restore_algorithms(self, names: Mapping[str, str]) -> None:
        """Take over what ``settled_algorithms`` returned, on the levels that have a choice."""
        for at, level in enumerate(self._levels):
            if str(at) in names and level.has_choice:
                level.pacing.flat, level.pacing.settled = names[str(at)] == "flat", True

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """Wrap communication that follows the last handshake, to report its failures under that
        handshake's name and to count its bytes.
        """
        header, level, sent = self._header, self._group.level, self.connection.link.bytes_sent
        with self.connection.guard(describe_handshake(header, level), header.step, level):
            yield
        for peer, count in sent.items():
            depth = self.hierarchy.meeting_level(self.worker, peer) - len(self.hierarchy.levels)
            self._bytes_sent[header.operation, depth] += count
        sent.clear()

    @property
    def _pacing(self) -> Pacing:
        return self._levels[self._group.level].pacing

    def _abandon(self, reason: str, blamed: int | None) -> None:
        """Close all of this worker's connections, so that the others fail instead of waiting."""
        if not self._main.closed:
            self._main.hang_up(Note(reason, blamed))

    def _window_for(self, pacing: Pacing, is_remote: bool, load: float) -> int:
        """Return the bytes to have in flight. The first large round over a network measures the
        round trip for that, which all members do together.
        """
        if pacing.round_trip is None and is_remote and load > SMALLEST_WINDOW:
            with self.guarded():
                pacing.round_trip = self.connection.round_trip(self._group.workers)
            pacing.follow_rate()
            self._window = pacing.window
        return self._window

    def _prime(self, pacing: Pacing, plan: ShardPlan, load: float) -> None:
        """On a long link, once, send one burst that is larger than the rounds' messages.

        TCP paces by the most that it has seen a round trip carry. If that is a round's own message,
        each is spread over a third of a round trip. All members do this together.
        """
        if pacing.primed or pacing.slow_swaps < SLOW_SWAPS:
            return
        pacing.primed, header = True, self._header
        self._header = header._replace(operation=Operation.PROBE)  # It counts as measuring.
        with self.guarded():
            if self.connection.round_trip(self._group.workers) > LONG_LINK_SECONDS:
                held = (chunk.holders for chunk in plan.assignments if chunk.holds)
                peers = sorted({peer for holders in held for peer in holders} - {self.worker})
                burst = torch.zeros(int(4 * load) + 1, dtype=torch.uint8, device="cpu")
                self.connection.gather_rows([self.worker, *peers], burst)
        self._header = header

    def _check_agreement(self, mine: _WireHeader, worker: int, theirs: _WireHeader) -> None:
        if theirs[:3] != mine[:3]:
            problem = f"is at {theirs}; all workers must make the same calls in the same order"
            if Operation.DIVERGENCE in (mine.operation, theirs.operation):
                problem += " (is a Monitor on some workers only?)"
        elif (theirs.layout - mine.layout) % (2**64 if theirs.synced == mine.synced else 2**32):
            problem = "holds other tensors (did all workers call add_param_group alike?)"
        else:
            return
        raise SyncError(
            f"worker {self.worker} is at {mine}, but worker {worker} {problem}",
            step=mine.step,
            level=mine.level,
            worker=worker,
        )
