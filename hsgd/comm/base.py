"""The one interface over which a round is written.

A model travels in chunks. For each chunk, one member of every child *keeps* it on that child's
behalf, and one member of the group *owns* it on the group's behalf. A chunk's *journey* is a
generator that takes it along its path: to the keepers, to the owner, and back. A journey pauses
while its messages are under way, so that the chunks behind it are read and coded meanwhile.
"""

from __future__ import annotations

import bisect
import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Generator, Iterable, Sequence
from typing import Any, Literal, NamedTuple, NoReturn, Protocol, TypeVar

import torch
from torch import Tensor

from hsgd.comm.handshake import Header, Participants
from hsgd.comm.stopwatch import Stopwatch
from hsgd.comm.traffic import LevelTraffic
from hsgd.errors import SyncError
from hsgd.schedule.hierarchy import Group, Hierarchy
from hsgd.schedule.numbers import BLOCK

T = TypeVar("T")
#: It yields the ticks to pause for, which must be the same on all members.
ChunkTask = Generator[int, None, T]


class Form(NamedTuple):
    """One row of a message, and where it is wanted."""

    size: int
    dtype: torch.dtype
    device: torch.device


class ChunkAssignment(NamedTuple):
    """The values ``start:stop`` of a flat model, and who looks after them."""

    start: int
    stop: int
    #: Whether this process does.
    holds: bool
    is_root: bool
    holders: tuple[int, ...]
    #: ``None`` if the keepers swap their values, and each works out the result itself.
    root: int | None


class Constraints(NamedTuple):
    """What a level's rules ask of the chunks and their holders."""

    #: Unless so, first members hold all state.
    pooled: bool = True
    #: The places at which it may be cut, in rising order; by default, at any block.
    cuts: Sequence[int] | None = None
    #: Stretches that one member must hold whole, each up to the next: their starts and costs.
    unsplittable: Sequence[tuple[int, int]] = ()

    def cut(self, size: int, count: int) -> list[tuple[int, int]]:
        """Into about ``count`` chunks."""
        starts = [start for start, _ in even_cuts(size, count, BLOCK)]
        if self.cuts is not None:
            starts = [self.cuts[bisect.bisect_right(self.cuts, each) - 1] for each in starts]
        return list(
            itertools.pairwise(sorted({*starts, *(at for at, _ in self.unsplittable), size}))
        )


class ShardPlan(NamedTuple):
    """A flat model, cut into chunks and dealt to the members of a group."""

    #: "children": the members of each child hold the same values, and only keepers send theirs.
    way: Literal["children", "tiered", "flat"]
    assignments: Sequence[ChunkAssignment]
    #: Of a deal for state: what gives the same deal again.
    chunk_count: int = 0
    #: For each of the grain's bundles, whether this process holds it.
    held_ranges: Sequence[bool] = ()


class Mean(Protocol):
    """The arithmetic of a mean. A back end knows only where the operands are."""

    def blend(self, left: Tensor, right: Tensor, share: float, out: Tensor, alike: bool) -> Tensor:
        """The mean of two, of which ``right`` has ``share``. If ``alike``, on any machine."""

    def deviation(self, values: Tensor, reference: Tensor, share: float | Tensor) -> Tensor:
        """One contributor's term."""

    def total(self, reference: Tensor, deviations: Tensor) -> Tensor:
        """The mean, from the sum of all terms."""


class Path(Protocol):
    """One chunk's way. All members take each step; one that has no part in it passes ``None`` and
    ignores what it gets. Values are (rows, size), with a row for each local sender.
    """

    def inner_reduce(self, values: Tensor, form: Form, mean: Mean) -> ChunkTask[Any]:
        """From the members of each child, their mean to its keeper."""

    def mean(self, values: Any, form: Form, mean: Mean) -> ChunkTask[Any]:
        """From the keepers, their mean to the owner."""

    def gather(self, wire: Any, form: Form) -> ChunkTask[list[Tensor]]:
        """From the contributing keepers, their bytes to the owner. Use them before pausing."""

    def first(self, values: Any) -> Any:
        """In place of a mean: the values of the group's first worker, if that is the owner."""

    def broadcast(self, values: Any, form: Form) -> ChunkTask[Any]:
        """From the owner to the keepers."""

    def inner_broadcast(self, values: Any, form: Form) -> ChunkTask[Tensor]:
        """From each keeper to the members of its child."""


class Communicator(Protocol):
    """Moves chunks between workers. A rank has one local worker, a simulation has them all.

    ``groups`` are disjoint and each holds a local worker, so a rank passes exactly one.
    """

    hierarchy: Hierarchy
    weights: tuple[float, ...]
    local_workers: range
    stopwatch: Stopwatch
    #: If not, the keepers of an overlapped round share its results when it lands.
    shares_in_background: bool

    def follow(self, hierarchy: Hierarchy) -> None:
        """Use these levels from now on. Local."""

    def due(self, step: int) -> tuple[Group, ...]:
        """The outermost groups with a local worker that hold a round after ``step``."""

    def handshake(self, groups: Sequence[Group], header: Header) -> Participants:
        """Exchange headers. Raises ``SyncError`` unless the members came for the same thing."""

    def gather(self, group: Group, value: Any) -> list[Any]:
        """A small JSON value from each process that has a member. Follows ``handshake``."""

    def plan(self, group: Group, size: int, itemsize: int, to_first: bool = False) -> ShardPlan:
        """For values with no state: whatever suits the links just now. Follows ``handshake``."""

    def plan_state(
        self,
        hierarchy: Hierarchy,
        group: Group,
        form: Form,
        constraints: Constraints,
        count: int | None,
    ) -> ShardPlan:
        """For values whose state stays with its holders, so in ``count`` chunks if it was so
        before. Local.
        """

    def paths(
        self,
        groups: Sequence[Group],
        plan: ShardPlan,
        bytes_each: float,
        left_out: Collection[int] = (),
    ) -> Sequence[Path]:
        """One for each seat. The workers ``left_out`` contribute nothing, and get the result."""

    def stream(self, tasks: Iterable[ChunkTask[None]]) -> None:
        """Take all to their ends. Follows ``handshake``."""

    def empty(self, rows: int, form: Form) -> Tensor:
        """Working space for one chunk."""

    def open_background(self, count: int) -> None:
        """Get ready for as many levels whose rounds overlap with training. Collective."""

    def background(self, index: int) -> Communicator:
        """The one for the ``index``-th such level."""

    def start(self, job: Callable[[], T]) -> Callable[[], T]:
        """On a background one: begin ``job``, and return the function that waits for it."""

    def fail(self, error: SyncError) -> NoReturn:
        """Raise an error that all who met last have seen, and let the other workers know."""

    def route(self, level: int) -> str | None:
        """The path of a level's rounds in words, once that is decided."""

    def traffic(self, rounds: Sequence[int]) -> tuple[LevelTraffic, ...]: ...

    def close(self) -> None:
        """Release connections and buffers."""


def interleave(tasks: Iterable[ChunkTask[None]], after_turn: Callable[[], object]) -> None:
    """One journey sets out at each tick. All members walk the same ticks in the same order, so
    both ends of a message have posted it before either waits for it: no deadlock.
    """
    paused: defaultdict[int, list[ChunkTask[None]]] = defaultdict(list)

    def advance(tick: int, *setting_out: ChunkTask[None]) -> None:
        for task in (*paused.pop(tick, ()), *setting_out):
            if pause := next(task, 0):
                paused[tick + pause].append(task)
            after_turn()

    for tick, task in enumerate(tasks):
        advance(tick, task)
    while paused:
        advance(min(paused))


def at_once(value: T) -> ChunkTask[T]:
    """A step that needs no message."""
    yield from ()
    return value


def even_cuts(size: int, count: int, unit: int) -> list[tuple[int, int]]:
    """At most ``count`` stretches of about equal length, which begin at multiples of ``unit``.

    >>> even_cuts(10, 2, 4)
    [(0, 4), (4, 10)]
    """
    units = -(-size // unit)
    count = min(count, units)
    stops = [min(unit * (units * at // count), size) for at in range(1, count + 1)]
    return list(itertools.pairwise([0, *stops]))
