"""The one interface between a level's round and whatever carries it.

A round asks whose turn it is, and then calls ``begin``, ``reduce`` and ``commit``. Where all
children are in this job, ``JobExchange`` answers, over the memory's or the ranks' paths. Where
children are separate jobs that come and go, an ``ElasticExchange`` does, such as the store's. Only
there can a round be missed, and so only that kind can also ``catch_up``.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from hsgd.comm.base import ChunkAssignment, ChunkTask, Communicator, Path
from hsgd.comm.handshake import Header, Participants
from hsgd.comm.traffic import LevelTraffic
from hsgd.schedule.hierarchy import Group
from hsgd.schedule.numbers import Form

#: Writes a chunk's combined change into a tensor or, given ``True``, adds it onto that tensor.
Change = Callable[[Tensor, bool], Tensor]


class ChunkContext(NamedTuple):
    """What a chunk task knows of its chunk: its number, its holders, its path and its form."""

    at: int
    assignment: ChunkAssignment
    path: Path
    form: Form
    #: Gives working space with so many rows.
    empty: Callable[[int, Form], Tensor]

    @property
    def part(self) -> slice:
        """Where the chunk lies in the flat fragment."""
        return slice(self.assignment.start, self.assignment.stop)


class Reducer(Protocol):
    """The arithmetic of one chunk's coded changes. A back end knows only where the operands are."""

    @property
    def dtype(self) -> torch.dtype:
        """That of the decoded values."""

    @property
    def wire_bytes(self) -> int:
        """The size of one sender's coded change."""

    def decode(self, wire: Tensor, out: Tensor, onto: bool = False) -> Tensor:
        """Write one coded change into ``out``, or add it ``onto`` that."""

    def combine(
        self, wires: Sequence[Tensor], shares: Sequence[float], out: Tensor, onto: bool = False
    ) -> Tensor:
        """Write the senders' changes as one into ``out``, or add that ``onto`` it."""


class Sender(Protocol):
    """One fragment's side of a round. It codes a chunk only when the back end asks for it."""

    #: The fragment's position among those of its group, and its chunks.
    index: int
    chunks: Sequence[ChunkContext]

    def encode(self, chunk: ChunkContext) -> Tensor | None:
        """Code the change of each local contributor, if this process holds the chunk. Once only."""

    def values_of(self, slot: int) -> Tensor:
        """Copy one parameter as the round found it, with a flat row for each local member."""

    def reducer(self, chunk: ChunkContext) -> Reducer:
        """The level's arithmetic for this chunk."""

    def transform_mean(self, chunk: ChunkContext, mean: Any) -> ChunkTask[Any]:
        """Do what must come before ``encode_mean``. All call it, and only the root has a mean."""

    def encode_mean(self, chunk: ChunkContext, mean: Tensor) -> Tensor:
        """Compress the combined change again, at the chunk's reduce root."""


class Gradient(NamedTuple):
    """A job's mean gradient, for the drift correction of an elastic level.

    Attributes:
        coded: codes each chunk that this process holds, as it is asked for. Once only.
        term_round: the round of the last gain in the job's term, if the job is to keep that term.
        is_idle: all of its workers are out of data, so that the values mean nothing.
    """

    coded: Iterable[tuple[ChunkAssignment, Tensor]]
    term_round: int | None
    is_idle: bool


class Gains(NamedTuple):
    """The mean gradient less the job's own in this ``round``, for each chunk that it holds."""

    round: int
    of_chunk: Callable[[ChunkAssignment], Tensor]


class Outgoing(NamedTuple):
    """What this job brings to a round.

    Attributes:
        step: the step after which the round began.
        senders: the fragments that send changes.
        shares: the weights of this job's contributing children. With none, the job only receives.
        left_out: this job's workers that do not contribute.
        frozen: the slots of the parameters that all of this job's workers have frozen.
        buffers: the buffers and moments that are due, by name, with a row for each local worker.
        gradient: at an elastic level that corrects drift, if the job contributes.
        edited: the slots of the parameters that must not be left to the codec or the outer step.
        has_zeros: whether the job may have left some values as they are.
    """

    step: int
    senders: Sequence[Sender]
    shares: Sequence[float]
    left_out: Collection[int]
    frozen: Collection[int]
    buffers: Mapping[str, Tensor]
    gradient: Gradient | None = None
    edited: Collection[int] = ()
    has_zeros: bool = False


class Reduction(NamedTuple):
    """What comes back from ``Exchange.reduce``.

    Attributes:
        change: the step of a chunk task that gives the chunk's holders the combined change.
        frozen: the slots of the parameters that all contributors have frozen.
        left_out: the workers whose buffers do not count when this job now takes their mean. A back
            end that has the mean already puts it on one worker, and names all the others.
        missed: the round closed without this job. ``change`` is then the job's own, which its
            models keep for the next round, and the anchor must not move.
        is_flat: the back end has flattened the change's spectrum, so the chain must not again.
        gains: if the job's ``Gradient`` has counted.
        edits: if the back end has taken them, the edited parameters' flat means, by slot.
        has_zeros: whether any contributor may have left some values as they are.
    """

    change: Callable[[Sender, ChunkContext], ChunkTask[Change]]
    frozen: Collection[int]
    left_out: Collection[int]
    missed: bool = False
    is_flat: bool = False
    gains: Gains | None = None
    edits: Mapping[int, Tensor] = MappingProxyType({})
    has_zeros: bool = False


class Exchange(Protocol):
    """Carries one level's rounds. All members of a group make each call, in the same order."""

    def turns(self, group: Group, phase: int) -> int:
        """Count the rounds before the one that is due ``phase`` steps into the schedule."""

    def begin(self, comm: Communicator, groups: Sequence[Group], header: Header) -> Participants:
        """Learn who takes part, and whether all are out of data. Nothing changes yet."""

    def reduce(self, outgoing: Outgoing) -> Reduction:
        """Combine the contributors' changes: now, or chunk by chunk as their tasks run."""

    def commit(self) -> None:
        """End the round. The anchor has taken its result, unless the round was missed."""


class Position(NamedTuple):
    """Where a job stands in a run that outlives it.

    Attributes:
        run: the run's id; empty until the job has joined.
        round: the number of the first round that its anchor has not taken.
        behind: "late" if a round closed without it, and "lost" if it cannot tell what became of its
            contribution. Either way, it must catch up before its next round.
    """

    run: str
    round: int
    behind: Literal["late", "lost"] | None


#: What a job does after catching up: "keep" what its models have learnt, "drop" that and take the
#: anchor, or "restart" from the anchor with no optimizer state either, since that is spoilt.
CaughtUp = Literal["keep", "drop", "restart"]


class Report(NamedTuple):
    """Who was in one round, and at what pace. All jobs get the same.

    Attributes:
        lateness: each contributor's seconds after the first, and ``refused`` why any was left out.
        round_seconds: the longest that a contributor's last round took, without waiting for others.
        step_seconds: the quickest contributor's step, and ``interval`` the steps of its turns.
        upload_seconds: the longest that a part took to go up, or 0 if all were too quick to tell.
        backlog_seconds: if rounds have piled up, the time from the end of one to that of the next.
    """

    round: int
    lateness: dict[str, float]
    refused: dict[str, str]
    round_seconds: float = 0.0
    step_seconds: float = 0.0
    interval: int = 0
    upload_seconds: float = 0.0
    backlog_seconds: float = 0.0
    has_combiner: bool = False


class ElasticExchange(Exchange, Protocol):
    """An exchange whose children are separate jobs, which may join, lag and leave.

    This job is one child. The anchor belongs to the run, and only the exchange's rounds move it.
    """

    #: This job's name in the run, and what ``routes()`` says of the level.
    name: str
    route: str

    @property
    def has_ended(self) -> bool:
        """Whether the run is finished or stopped, so that this job must leave the model alone."""

    @property
    def position(self) -> Position:
        """Where this job stands. Local."""

    @property
    def steps(self) -> int:
        """The run's count after the last round that was heard, plus the turns still in flight."""

    @property
    def team(self) -> Sequence[tuple[float, int]]:
        """The weight and the workers of each site that has trained in that round. Local."""

    @property
    def is_paused(self) -> bool:
        """Whether the run's owner has paused it, as of that round. Local."""

    @property
    def must_leave(self) -> bool:
        """Whether that round has stopped the run or evicted this job, so it must catch up."""

    def wait_while_paused(self, step: int, is_interrupted: Callable[[], bool]) -> bool:
        """Wait for the run's next round. False if any of the job's ranks is interrupted first."""

    def note_outdated(self, round_: int) -> None:
        """Note that the optimizer's state was loaded from before this round. Local."""

    def expect_steps(self, steps: int) -> None:
        """Say at which count this job will end, so that the run's progress can be shown. Local."""

    def turn_length(self, interval: int) -> int:
        """Choose the steps until the next round, where the levels say ``interval``. Local."""

    def end_turn(self, interval: int, step: int, length: int) -> bool:
        """Set a turn of this ``length`` aside for the round that opens after ``step``. Local.

        False if the others have done that work meanwhile, so that the job must take the anchor.
        """

    def is_drawn(self, step: int) -> bool:
        """Whether ``participation`` lets this job contribute to the round that has begun."""

    def is_drawn_ahead(self, step: int) -> bool:
        """Whether that is known to be so while an earlier round is still at work. Local."""

    def counts_term(self, fragment: int, term_round: int) -> bool:
        """Whether the other jobs' drift terms cancel this job's, last gained then. Local."""

    def send_ahead(
        self,
        step: int,
        coded: Iterable[tuple[ChunkAssignment, Tensor]],
        buffers: Mapping[str, Tensor],
        gradient: Gradient | None,
        frozen: Collection[int],
        has_zeros: bool,
    ) -> None:
        """Send a round's chunks while an earlier round is still at work. Local."""

    def hear(self, in_flight: int) -> bool:
        """Take in the rounds that have landed, which are all but so many of the newest. Local.

        False if those cannot count: the job has missed a round, or the owner has halted it.
        """

    def forget_work(self, reason: str | None) -> None:
        """Note that the job has taken the anchor, and why, if that may have cost it work. Local."""

    def is_overtaken(self, step: int) -> bool:
        """Ask whether this job's next round has closed already, and has missed it."""

    def catch_up(self, group: Group, step: int, keep_learning: bool) -> CaughtUp:
        """Bring the anchor and the outer state to the run's newest round."""

    def finish(
        self,
        step: int,
        model: Sequence[Tensor],
        buffers: Mapping[str, Tensor],
        edited: Collection[int],
    ) -> bool:
        """Make the mean of all jobs' models the anchor. False if this job missed that.

        The ``edited`` slots take no codec, also in a compact run.
        """

    def average(self, step: int, tensors: Mapping[str, Tensor], averaged: Collection[str]) -> None:
        """Give the first worker's ``tensors`` the mean of the jobs that call this too.

        Those that are not ``averaged`` take one job's values.
        """

    def saved_work(self) -> dict[str, Any]:
        """Describe, for a state dict, the job's work that no round has taken up. Local."""

    def load_work(self, saved: dict[str, Any] | None, steps: int) -> None:
        """Take that up again; or, from a state that lacks it, just the ``steps`` of this turn."""

    def pause(self, step: int) -> None:
        """Tell the others not to wait for this job until it has caught up."""

    def reports(self) -> Iterator[Report]:
        """Give, once, a report of each round that has been heard or caught up on. Local."""

    def traffic(self, inside: LevelTraffic) -> LevelTraffic:
        """Add what this rank has sent to other jobs to the level's traffic in the job. Local."""

    def leave(self) -> None:
        """Tell the others not to wait for this job again. A round in flight fails. Local."""

    def close(self) -> None:
        """Release its connections, once it has left and no round is in flight. Local."""
