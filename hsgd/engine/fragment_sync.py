"""One fragment's part in a round: where its chunks are read from and written to.

A blocking round works on the model itself. An overlapped one works on a copy made as it opens, so
that its outcome cannot depend on timing, and leaves in that copy the move to its result.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from hsgd.comm.base import ChunkTask, Communicator
from hsgd.engine import eager, tasks
from hsgd.engine.fragment import Fragment
from hsgd.engine.group import GroupState
from hsgd.engine.summary import ParameterSummary
from hsgd.engine.tasks import ChunkContext, Contributors
from hsgd.replica.chunks import Chunk, Rows, Writer
from hsgd.schedule.numbers import BLOCK


class FragmentSync:
    def __init__(
        self, state: GroupState, fragment: Fragment, overlapped: bool, first: bool, step: int
    ) -> None:
        self.fragment, self._state, self._chunks = fragment, state, fragment.chunks()
        self._comm: Communicator = state.background if overlapped else state.context.comm
        self._shares = not overlapped or self._comm.shares_in_background
        self._drift = state.drift if state.level.correct_drift else None
        self._copy = self._gradients = None
        self._has_gains = self._unsettled = False
        self._step = step
        #: Where an eager round has moved each local child meanwhile.
        self._guess: Tensor | None = None
        if overlapped:
            self._copy = self._copied(
                self._chunks, state.representatives, state.room_for_copy(fragment, first)
            )
        if self._copy is not None and self._drift is not None:
            room = self._copy.new_empty(len(state.members), fragment.span.size)
            self._gradients = self._copied(self._mean_gradients(), state.members, room)
            self._clear_sums()

    def tasks(
        self,
        contributors: Contributors,
        finished_after: dict[int, int],
        plainly: bool,
        seen: ParameterSummary,
    ) -> list[ChunkTask[None]]:
        """``plainly``, the members take their exact mean, which becomes the anchor."""
        fragment, state, span = self.fragment, self._state, self.fragment.span
        form = fragment.form._replace(dtype=span.exact_dtype(state.context.parameters))
        frozen = span.parts_of(set(seen.frozen), fragment.plan.assignments)
        self._skip(set() if plainly else set(seen.frozen) - set(seen.moving))
        self._unsettled = not plainly and fragment.outer is not None and fragment.outer.waits
        if plainly or fragment.coding is None:
            rule = functools.partial(
                tasks.exact, fragment, self._read, plainly, frozen, self.settle
            )
            bytes_each: float = form.dtype.itemsize
        else:
            rule = functools.partial(
                tasks.coded, fragment, self._read, contributors, frozen, self.settle
            )
            form, bytes_each = form if self._copy is None else fragment.form, self._bytes_each()
        paths = self._comm.paths([state.group], fragment.plan, bytes_each, contributors.left_out)
        way = self._write, self._shares, self._skipped
        own = tasks.tasks(self._comm, fragment.plan, paths, form, rule, *way)
        idle = {w for w, steps in finished_after.items() if steps <= fragment.last_step}
        return own if plainly else own + self._drift_journeys(contributors, idle)

    def move_eagerly(self) -> None:
        assert self._copy is not None
        self._guess = eager.move(self._state, self.fragment, self._copy, self._step)

    def close(self) -> tuple[Tensor, Tensor | None] | None:
        """After the journeys. If overlapped, each local child's move and gain in drift terms."""
        self.settle()  # a shard with no values has had no journey
        self.fragment.anchor_checksum, self.fragment.last_step = 0, self._step
        if self._copy is not None:
            gains = self._gradients[: len(self._copy)] if self._has_gains else None  # type: ignore[index]
            return _in_blocks(self._copy), None if gains is None else _in_blocks(gains)
        if self._drift is not None:
            self._drift.note_gains(self.fragment.span.tensors, self._state.members)
            self._clear_sums()
        return None

    def settle(self) -> None:
        if self._unsettled and self.fragment.outer is not None:
            self._unsettled = False
            self.fragment.outer.settle(self.fragment.preparer(self._copy is not None, self._step))

    def _skip(self, resting: set[int]) -> None:
        """Chunks that hold nothing else do not travel, unless the outer step needs them all."""
        fragment, state, assignments = self.fragment, self._state, self.fragment.plan.assignments
        coupled = fragment.outer is not None and fragment.outer.waits
        parts = fragment.span.parts_of(() if coupled else resting, assignments).items()
        self._skipped = {
            a for a, e in parts if e[0] == slice(0, assignments[a].stop - assignments[a].start)
        }
        travelling = len(assignments) - len(self._skipped)
        self._writer = Writer(state.members, travelling * state.context.payload.overlaps)
        for copy in (each for each in (self._copy, self._gradients) if each is not None):
            for at in self._skipped:
                copy[:, assignments[at].start : assignments[at].stop] = 0

    def _read(self, ctx: ChunkContext) -> Tensor:
        if self._copy is None:
            return self._chunks[ctx.at].read(self._state.representatives, ctx.form, ctx.empty)
        return self._copy[:, ctx.part].to(ctx.form.dtype)

    def _write(self, ctx: ChunkContext, result: Tensor) -> None:
        if self._copy is None:
            self._writer.write(self._chunks[ctx.at], self._state.by_member(result))
        else:
            own = self._copy[:, ctx.part]
            since = own if self._guess is None else self._guess[:, ctx.part]
            torch.sub(result.to(ctx.form.dtype), since, out=own)

    def _drift_journeys(self, contributors: Contributors, idle: set[int]) -> list[ChunkTask[None]]:
        """Workers that are out of data have no gradient, which is not a gradient of zero."""
        state, fragment, comm, copy = self._state, self.fragment, self._comm, self._gradients
        silent = idle.union(contributors.left_out)
        active = [at for at, child in enumerate(state.children) if not silent.issuperset(child)]
        if len(active) < 2 or self._drift is None:
            return []
        self._has_gains, children = True, len(state.representatives)
        means = self._mean_gradients() if copy is None else []
        terms = (
            fragment.span.chunks(self._drift.terms, fragment.plan.assignments)
            if copy is None
            else []
        )

        def read(ctx: ChunkContext) -> Tensor:
            return (
                means[ctx.at].read(state.members, ctx.form, ctx.empty)
                if copy is None
                else copy[:, ctx.part]
            )

        def write(ctx: ChunkContext, gains: Tensor) -> None:
            if copy is None:
                terms[ctx.at].write(state.members, state.by_member(gains), add=True)
            else:
                copy[:children, ctx.part] = gains

        senders, share = (
            state.contributors(active),
            sum(state.weights[at] for at in active) / sum(state.weights),
        )
        inner = comm.paths([state.group], fragment.plan, 0, idle)
        paths = comm.paths([state.group], fragment.plan, self._bytes_each(), senders.left_out)
        rule = functools.partial(tasks.drift_gains, fragment, read, inner, senders, share, children)
        return tasks.tasks(
            comm, fragment.plan, paths, fragment.form, rule, write, self._shares, self._skipped
        )

    def _mean_gradients(self) -> list[Chunk]:
        assert self._drift is not None
        level, span = self._state.group.level, self.fragment.span
        self._drift.turn_to_means(level, span.tensors, self._state.members)
        return span.chunks(self._drift.sums[level], self.fragment.plan.assignments)

    def _clear_sums(self) -> None:
        assert self._drift is not None
        state = self._state
        self._drift.clear_sums(state.group.level, self.fragment.span.tensors, state.members)

    def _copied(self, chunks: Sequence[Chunk], rows: Rows, room: Tensor) -> Tensor:
        for chunk, assignment in zip(chunks, self.fragment.plan.assignments, strict=True):
            chunk.read_into(rows, room[:, assignment.start : assignment.stop])
        return room

    def _bytes_each(self) -> float:
        coding = self.fragment.coding
        return self.fragment.span.dtype.itemsize if coding is None else coding.bytes_each


def _in_blocks(rows: Tensor) -> Tensor:
    return rows.unflatten(1, (-1, BLOCK))
