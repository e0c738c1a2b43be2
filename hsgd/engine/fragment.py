"""One group's state for one fragment of the parameters: anchor, residuals and outer optimizer."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Iterable
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from hsgd.comm.base import Constraints, Form
from hsgd.engine.context import Context
from hsgd.engine.flattening import Flattening
from hsgd.replica.chunks import Chunk, Rows
from hsgd.replica.span import Span
from hsgd.rules import kernels
from hsgd.rules.coding import Coding
from hsgd.rules.outer import OuterStep, Prepare
from hsgd.rules.residual import Residual
from hsgd.schedule.hierarchy import Group, Hierarchy
from hsgd.schedule.level import Level
from hsgd.schedule.numbers import BLOCK

#: Below this many values, a whole residual is smaller than a round's working space.
NARROW_RESIDUAL_FROM = 2**22


class Fragment:
    """The *anchor* is the result of the level's last round. Its chunks lie with their owners; or
    with their keepers, where each child sends the pseudo-gradient that it measures from it.
    """

    def __init__(
        self, context: Context, hierarchy: Hierarchy, group: Group, rows: int, span: Span, turn: int
    ) -> None:
        """``rows`` counts the local children."""
        self.span, self.turn, self._context, self.rows = span, turn, context, rows
        self._place, level = (hierarchy, group), hierarchy.levels[group.level]
        self.form = Form(span.size, span.dtype, context.storage.device)
        #: See ``Header.origin``.
        self.anchor_checksum = 0
        #: The step of its last round.
        self.last_step = 0
        factory = level.outer_optimizer
        setting = span.shapes, span.dtype, context.storage
        self.outer = OuterStep(factory, *setting) if callable(factory) else None
        self.has_anchor = bool(level.sends_changes or self.outer)
        recipe = self.outer and self.outer.recipe
        self._flattening = Flattening(context, span, recipe) if recipe else None
        #: The positions of those that are flattened.
        self.matrices = list(self._flattening.costs) if self._flattening else []
        self.level = level
        self._allocate(None)

    def retune(self, level: Level) -> None:
        """Residuals are kept as plain values, so they suit any codec."""
        self.level, self.coding = level, None
        if level.sends_changes:
            cuts = [(assignment.start, assignment.stop) for assignment in self.plan.assignments]
            self.coding = Coding(level, self.span, cuts, self.form.device)
        on_cpu = self.form[1:] == (torch.float32, torch.device("cpu"))
        large = self.rows == 1 and self.span.size >= kernels.WORTH_BUILDING
        if level.compress and on_cpu and large:
            kernels.build()

    def preparer(self, background: bool, step: int) -> Prepare:
        """What is done to a whole gradient before the outer step."""
        if self._flattening is None:
            return lambda _: None
        hierarchy, group = self._place
        lane = 1 + hierarchy.overlapping.index(group.level) if background else 0
        return functools.partial(self._flattening.apply, lane=lane, step=step)

    def chunks(self) -> list[Chunk]:
        """Of the parameters."""
        span, context = self.span, self._context
        if [each.shape[1:] for each in span.of(context.parameters)] != span.shapes:
            raise ValueError(
                "a parameter's shape has changed, but the level options' state has not"
            )
        return context.payload.chunks(
            span.tensors, span.of(context.parameters), self.plan.assignments, BLOCK
        )

    def anchor_at(self, at: int) -> Tensor:
        return self._anchor[:, self.held[at]]

    def held_anchor(self) -> Tensor:
        return self._anchor

    def anchor_of(self, position: int) -> Tensor:
        """Of a parameter that is held whole."""
        return self._anchor[0, self._where[position]].view(self.span.shapes[position])

    def take_as_anchor(self, row: Rows) -> None:
        """One local worker's model."""
        for at, chunk in enumerate(self.chunks() if self.has_anchor else ()):
            if at in self.held:
                chunk.read_into(row, self.anchor_at(at))

    def move_anchor(self, change: Tensor, offset: int) -> None:
        """Add (1, size), which begins at ``offset`` in the whole model."""
        for at in self.held:
            first, last = (self.span.offset + each for each in self.plan.assignments[at][:2])
            start, stop = max(first, offset), min(last, offset + change.shape[1])
            if start < stop:
                own = self.anchor_at(at)[:, start - first : stop - first]
                own += change[:, start - offset : stop - offset]

    def forget(self) -> None:
        for tensor in self._tensors().values():
            tensor.zero_()
        if self.outer is not None:
            self.outer.reset()

    def state_dict(self) -> dict[str, Any]:
        outer = None if self.outer is None else self.outer.optimizer.state_dict()
        numbers = {
            "origin": self.anchor_checksum,
            "last_step": self.last_step,
            "chunks": self.chunk_count,
        }
        return numbers | {"tensors": self._tensors(), "outer_optimizer": outer}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.anchor_checksum, self.last_step = state["origin"], state["last_step"]
        if state["chunks"] not in (None, self.chunk_count):
            self._allocate(state["chunks"])
        if self.has_anchor:
            self._anchor.copy_(state["tensors"]["last"].flatten(1))
        for name, residual in self._residuals().items():
            residual.load(state["tensors"][name])
        if self.outer is not None:
            self.outer.load_state_dict(state["outer_optimizer"])

    def _allocate(self, count: int | None) -> None:
        (hierarchy, group), storage, dtype = self._place, self._context.storage, self.span.dtype
        level, constraints = self.level, self._constraints()
        self.plan = self._context.comm.plan_state(hierarchy, group, self.form, constraints, count)
        assignments = self.plan.assignments
        # Where a chunk may end at any block, the number of seats gives the same deal again.
        self.chunk_count = (
            self.plan.chunk_count
            if constraints.cuts or constraints.unsplittable or count == 0
            else len(assignments)
        )
        self.retune(level)
        if self._flattening is not None:
            self._flattening.hold(self._held_matrices())
        #: By chunk, where it lies in the anchor and in the owner's own residuals.
        self.held, size = self._packed(
            (s.holds if self.coding else s.is_root) and self.has_anchor for s in assignments
        )
        self.owned, owned_size = self._packed(assignment.is_root for assignment in assignments)
        self._anchor = storage.zeros((1, size), dtype)
        self.residual = self.mean_residual = self.drift_residual = None
        if level.compress and not level.residual_in_model:
            large = dtype == torch.float32 and self.span.size >= NARROW_RESIDUAL_FROM
            self.residual = Residual(
                self.rows, size, dtype, storage, large and level.overlap_steps > 0
            )
        if level.compress and len(hierarchy.children(group)) > 2:
            self.mean_residual = Residual(1, owned_size, dtype, storage)
            if level.correct_drift:
                self.drift_residual = Residual(1, owned_size, dtype, storage)
        self._where = self._places()
        if self.outer is not None:
            self.outer.bind(self._anchor[0], self._where)

    def _held_matrices(self) -> list[int]:
        return [
            at for at, is_held in zip(self.matrices, self.plan.held_ranges, strict=True) if is_held
        ]

    def _constraints(self) -> Constraints:
        """A tensor that is no hidden matrix goes with the one before it."""
        costs = self._flattening.costs if self._flattening else {}
        unsplittable = [(self.span.starts[at] * bool(n), costs[at]) for n, at in enumerate(costs)]
        cuts = self.span.piece_starts() if self.level.by_pieces else None
        return Constraints(not self.outer or self.outer.is_elementwise, cuts, unsplittable)

    def _packed(self, chosen: Iterable[bool]) -> tuple[dict[int, slice], int]:
        pairs = enumerate(zip(self.plan.assignments, chosen, strict=True))
        sizes = {
            at: assignment.stop - assignment.start
            for at, (assignment, is_chosen) in pairs
            if is_chosen
        }
        stops = dict(zip(sizes, accumulate(sizes.values()), strict=True))
        return {at: slice(stop - sizes[at], stop) for at, stop in stops.items()}, sum(
            sizes.values()
        )

    def _places(self) -> list[slice]:
        """Where each parameter's held values lie in the anchor."""
        held = [(self.plan.assignments[at].start, place) for at, place in self.held.items()]
        starts = [start for start, _ in held]

        def held_before(position: int) -> int:
            if not (count := bisect.bisect_right(starts, position)):
                return 0
            start, place = held[count - 1]
            return min(place.start + position - start, place.stop)

        pairs = zip(self.span.starts, self.span.shapes, strict=True)
        return [slice(held_before(at), held_before(at + shape.numel())) for at, shape in pairs]

    def _residuals(self) -> dict[str, Residual]:
        """By their stored names."""
        named = {
            "errors": self.residual,
            "mean_error": self.mean_residual,
            "drift_error": self.drift_residual,
        }
        return {name: each for name, each in named.items() if each is not None}

    def _tensors(self) -> dict[str, Tensor]:
        anchor = {"last": self._anchor.unflatten(1, (-1, BLOCK))} if self.has_anchor else {}
        return anchor | {name: each.stored for name, each in self._residuals().items()}
