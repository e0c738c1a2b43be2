"""One group at a level that keeps state: its fragments, its children, and who contributes."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hsgd.comm.draw import draw
from hsgd.comm.exchange import Exchange
from hsgd.comm.job_exchange import IN_JOB
from hsgd.engine.context import Context
from hsgd.engine.fragment import Fragment
from hsgd.replica.chunks import Rows
from hsgd.replica.span import Span
from hsgd.rules.codecs import Draw
from hsgd.rules.drift import Drift
from hsgd.schedule.hierarchy import Group, Hierarchy
from hsgd.schedule.recipes import Aggregate

PARAMETERS_ARE_FIXED = (
    "across sites, the trained parameters are fixed when the run is founded, but these have been "
    "added to, thawed or reshaped since. Make the change before constructing the optimizer"
)


class Contributors(NamedTuple):
    """The children that take part in a mean.

    Attributes:
        shares: their weights, which add up to 1.
        local: their positions among the local children.
        left_out: the members of the other children.
    """

    shares: Sequence[float]
    local: Rows
    left_out: Collection[int]


class GroupState:
    """What lasts from one of a group's rounds to the next, in this process.

    Attributes:
        exchange: carries its rounds.
        background: the communicator of its overlapped rounds.
        children: the workers of each of its children in this job, and ``weights`` their sums.
        members: the rows of its local workers.
        representatives: the row of one member of each local child, who holds what the others do.
        buffers: at an elastic level, the model's buffers as of the run's last round, on the CPU.
        seconds: what its last round took, from the commit point on.
    """

    def __init__(
        self, context: Context, hierarchy: Hierarchy, group: Group, drift: Drift | None
    ) -> None:
        comm, here = context.comm, context.comm.local_workers
        self.context, self.drift, self._hierarchy = context, drift, hierarchy
        self.group, self.level = group, hierarchy.levels[group.level]
        self.is_elastic = context.is_elastic(hierarchy, group.level)
        self.exchange: Exchange = context.elastic if context.elastic and self.is_elastic else IN_JOB
        self.background = comm
        if self.level.overlap_steps:
            self.background = comm.background(hierarchy.overlapping.index(group.level))
        self.fragments: list[Fragment] = []
        self.children = hierarchy.children(group)
        self.weights = [sum(comm.weights[worker] for worker in child) for child in self.children]
        rows = ([w - here.start for w in child if w in here] for child in self.children)
        self._local = {child: own for child, own in enumerate(rows) if own}
        self.members = context.rows_of([group])
        self.representatives = Rows([own[0] for own in self._local.values()])
        child_of = {row: at for at, own in enumerate(self._local.values()) for row in own}
        self._child_of = [child_of[row] for row in self.members.rows]
        self.buffers: dict[str, Tensor] = {}
        self.seconds = 0.0
        self._spare: Tensor | None = None

    def add_fragment(self, span: Span, turn: int) -> None:
        """Keep state for these parameters too, and sync them in this turn of each period."""
        if self._is_shared:
            raise ValueError(PARAMETERS_ARE_FIXED)
        rows = len(self.representatives)
        self.fragments.append(Fragment(self.context, self._hierarchy, self.group, rows, span, turn))

    def retimed(self, hierarchy: Hierarchy) -> GroupState:
        """Return a copy that shares the state, since a round in flight goes on reading this one."""
        other, at = copy.copy(self), self.group.level
        other._hierarchy, other.level = hierarchy, hierarchy.levels[at]
        other.group = hierarchy.groups[at][self.group.index]
        return other

    def aggregates(self, inner_too: bool) -> dict[int, Aggregate]:
        """Find, by level, the aggregate of this group's children, and those inside them too.

        At an elastic level there are none to take, as its exchange brings values that are combined.
        """
        levels = range(0 if inner_too else self.group.level, self.group.level + 1)
        found = {} if self.is_elastic else self.context.aggregates(self._hierarchy)
        return {level: aggregate for level, aggregate in found.items() if level in levels}

    def turn_at(self, step: int) -> int:
        """Say which of a period's turns the round after ``step`` is."""
        return self.exchange.turns(self.group, self.context.phase(step)) % self.group.fragments

    def draw(self, step: int) -> Sequence[int]:
        """Pick the children that ``participation`` lets contribute. All members draw alike."""
        if self.is_elastic and self.context.elastic is not None:
            return [0] if self.context.elastic.is_drawn(step) else []
        key = [self.context.seed, self.group.level, self.group.index, step]
        return draw(self.level.participation, len(self.children), key)

    def contributors(self, children: Sequence[int]) -> Contributors:
        """Describe a mean of these children."""
        total, chosen = sum(self.weights[at] for at in children), set(children)
        return Contributors(
            [self.weights[at] / total for at in children],
            Rows([position for position, child in enumerate(self._local) if child in chosen]),
            {w for at, child in enumerate(self.children) if at not in chosen for w in child},
        )

    def draws(self, step: int, what: str, rows: Rows | None = None) -> list[Draw]:
        """Name the messages of these local children in a round, or else the group's own."""
        senders: list[int | str] = ["group"]
        if rows is not None and self.is_elastic and self.context.elastic is not None:
            senders = [self.context.elastic.name]
        elif rows is not None:
            senders = [list(self._local)[row] for row in rows.rows]
        return [
            (self.context.seed, self.group.level, self.group.index, step, what, sender)
            for sender in senders
        ]

    def by_member(self, by_child: Tensor) -> Tensor:
        """Turn a row for each local child into one for each local member, or one for all."""
        alike = len(by_child) in (1, len(self._child_of))
        return by_child if alike else by_child[self._child_of]

    def of_member(self, by_child: Tensor, row: int) -> Tensor:
        """Pick the row of the child that this local worker is in."""
        return by_child[self._child_of[self.members.rows.index(row)]].unsqueeze(0)

    def room_for_copy(self, fragment: Fragment, keep: bool) -> Tensor:
        """Give an overlapped round room for its copy of a fragment.

        It holds a copy most of the time anyway, and fresh pages are slow. So it may ``keep`` one
        such room from round to round.
        """
        rows, (size, dtype, device) = len(self.representatives), fragment.form
        spare = self._spare if keep else None
        if spare is None or spare.dtype != dtype or len(spare) < rows * size:
            spare = torch.empty(rows * size, dtype=dtype, device=device)
        self._spare = spare if keep else self._spare
        return spare[: rows * size].view(rows, size)

    def release_room(self) -> None:
        """Free the room that was kept, before an operation that needs memory of its own."""
        self._spare = None

    def take_model_as_anchor(self, first_fragment: int = 0) -> None:
        """Make the first local member's model the anchor."""
        for fragment in self.fragments[first_fragment:]:
            fragment.take_as_anchor(Rows(self.members.rows[:1]))

    def start_from_model(self, checksum: int, step: int, first_fragment: int = 0) -> None:
        """Begin a period at the model. If the members' models differ, so must their checksums."""
        if self._is_shared:
            return
        self.take_model_as_anchor(first_fragment)
        for fragment in self.fragments[first_fragment:]:
            # An elastic level's first anchor comes from the run, so there is nothing to compare.
            compared = (fragment.has_anchor or self.level.correct_drift) and not self.is_elastic
            fragment.anchor_checksum = checksum if compared else 0
            # One that is added later follows the first: members may add it at different steps.
            fragment.last_step = self.fragments[0].last_step if first_fragment else step

    def forget(self) -> None:
        """Drop all state, since the user has replaced the weights that it belongs to."""
        if self._is_shared and self.context.intent is not None:
            return  # The next round takes them for an edit.
        if self._is_shared:
            warnings.warn(
                "weights were loaded after this site had begun to train, so their difference from "
                "the run's model counts as this site's training. To start a run from them, load "
                "them before the first step",
                RuntimeWarning,
                stacklevel=2,
            )
            return
        for fragment in self.fragments:
            fragment.forget()

    @property
    def shares_drift(self) -> bool:
        """Whether other jobs' drift terms cancel this job's, so that new weights must keep them."""
        return self.context.has_joined and self._hierarchy.levels[-1].correct_drift

    @property
    def _is_shared(self) -> bool:
        """Other jobs hold the same anchor, so nothing that this one does alone may change it."""
        return self.is_elastic and self.context.has_joined
