"""One group at a level that has options: its fragments, its children, and who contributes."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hsgd.engine.context import Context
from hsgd.engine.fragment import Fragment
from hsgd.engine.tasks import Contributors
from hsgd.replica.chunks import Rows
from hsgd.replica.span import Span
from hsgd.rules.drift import Drift
from hsgd.schedule.hierarchy import Group, Hierarchy


class GroupState:
    #: What holds its rounds, if not ``Round``.
    round_class: Any = None

    def __init__(
        self, context: Context, hierarchy: Hierarchy, group: Group, drift: Drift | None
    ) -> None:
        comm, here = context.comm, context.comm.local_workers
        self.context, self.drift, self._hierarchy = context, drift, hierarchy
        self.group, self.level = group, hierarchy.levels[group.level]
        self.fragments: list[Fragment] = []
        self.children = hierarchy.children(group)
        self.weights = [sum(comm.weights[worker] for worker in child) for child in self.children]
        #: What carries its overlapped rounds.
        self.background = comm
        if self.level.overlap_steps:
            self.background = comm.background(hierarchy.overlapping.index(group.level))
        rows = ([w - here.start for w in child if w in here] for child in self.children)
        self._local = {child: own for child, own in enumerate(rows) if own}
        self.members = context.rows_of([group])
        #: One local member of each local child. They hold what the others hold.
        self.representatives = Rows([own[0] for own in self._local.values()])
        child_of = {row: at for at, own in enumerate(self._local.values()) for row in own}
        self._child_of = [child_of[row] for row in self.members.rows]
        self._spare: Tensor | None = None
        #: What its last round took, from the commit point on.
        self.seconds = 0.0

    def add_fragment(self, span: Span, turn: int) -> None:
        place = self.context, self._hierarchy, self.group
        self.fragments.append(Fragment(*place, len(self.representatives), span, turn))

    def retimed(self, hierarchy: Hierarchy) -> GroupState:
        """A copy that shares the state, since a round in flight goes on reading this one."""
        other, at = copy.copy(self), self.group.level
        other.group, other.level = hierarchy.groups[at][self.group.index], hierarchy.levels[at]
        return other

    def due(self, step: int, outermost: bool) -> list[int]:
        """Positions in ``fragments``. Under a level that is due too, all take part."""
        turn = (self.context.phase(step) // self.group.interval - 1) % self.group.fragments
        return [at for at, each in enumerate(self.fragments) if each.turn == turn or not outermost]

    def draw(self, step: int) -> Sequence[int]:
        """The children that ``participation`` picks."""
        children, group = len(self.children), self.group
        count = max(math.ceil(round(self.level.participation * children, 9)), 1)  # 0.1 × 30 is 3
        if count == children:
            return range(children)
        random = np.random.default_rng([self.context.seed, group.level, group.index, step])
        return random.choice(children, count, replace=False).tolist()

    def contributors(self, children: Sequence[int]) -> Contributors:
        total, chosen = sum(self.weights[at] for at in children), set(children)
        return Contributors(
            [self.weights[at] / total for at in children],
            Rows([position for position, child in enumerate(self._local) if child in chosen]),
            {w for at, child in enumerate(self.children) if at not in chosen for w in child},
        )

    def by_member(self, by_child: Tensor) -> Tensor:
        alike = len(by_child) in (1, len(self._child_of))
        return by_child if alike else by_child[self._child_of]

    def of_member(self, by_child: Tensor, row: int) -> Tensor:
        return by_child[self._child_of[self.members.rows.index(row)]].unsqueeze(0)

    def room_for_copy(self, fragment: Fragment, first: bool) -> Tensor:
        """For an overlapped round. That holds its copy most of the time anyway, and fresh pages are
        slow, so the room for its ``first`` fragment is kept.
        """
        rows, (size, dtype, device) = len(self.representatives), fragment.form
        spare = self._spare if first else None
        if spare is None or spare.dtype != dtype or len(spare) < rows * size:
            spare = torch.empty(rows * size, dtype=dtype, device=device)
        self._spare = spare if first else self._spare
        return spare[: rows * size].view(rows, size)

    def take_model_as_anchor(self, first_fragment: int = 0) -> None:
        for fragment in self.fragments[first_fragment:]:
            fragment.take_as_anchor(Rows(self.members.rows[:1]))

    def start_from_model(self, anchor_checksum: int, step: int, first_fragment: int = 0) -> None:
        """If the members' models differ, so must their ``anchor_checksum``."""
        self.take_model_as_anchor(first_fragment)
        for fragment in self.fragments[first_fragment:]:
            fragment.anchor_checksum = (
                anchor_checksum if fragment.has_anchor or self.level.correct_drift else 0
            )
            # One that is added later follows the first: members may add it at different steps.
            fragment.last_step = self.fragments[0].last_step if first_fragment else step

    def forget(self) -> None:
        for fragment in self.fragments:
            fragment.forget()

    def release_room(self) -> None:
        self._spare = None
