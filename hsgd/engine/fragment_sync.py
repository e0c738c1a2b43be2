"""One fragment's part in a round: read, encode, reduce, step the anchor, and write.

A blocking round works on the model itself. An overlapped one works on a copy made as it opens, so
that its outcome cannot depend on timing, and leaves in that copy the move to its result.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from hsgd.comm.base import ChunkAssignment, ChunkTask, Communicator, at_once
from hsgd.comm.exchange import ChunkContext, Gradient, Reduction
from hsgd.engine import aggregation, eager, tasks
from hsgd.engine.drift_sync import DriftSync
from hsgd.engine.flat_mean import FlatMean
from hsgd.engine.group import Contributors, GroupState
from hsgd.engine.site_drift import SiteDriftSync
from hsgd.engine.summary import ParameterSummary
from hsgd.replica.chunks import Writer
from hsgd.rules.aggregate import aggregate_of, aggregated
from hsgd.rules.coding import Coding
from hsgd.rules.mean import MEAN
from hsgd.schedule.numbers import BLOCK


class FragmentSync:
    """Lives for one round, and is the ``Sender`` that the level's exchange is given.

    The round calls ``prepare``, hands it to the exchange if it ``sends_changes``, streams its
    ``tasks``, and calls ``close``. Constructing it makes an overlapped round's copy.

    Attributes:
        passes: at an elastic level, whether the job is healthy and was not drawn.
        edited: from ``prepare`` on, the fragment's slots that a member has edited.
    """

    def __init__(
        self, state: GroupState, index: int, step: int, overlapped: bool, keep_room: bool
    ) -> None:
        self._state, self.index, self._step = state, index, step
        self.fragment = fragment = state.fragments[index]
        self._views = fragment.views()
        self._comm = state.background if overlapped else state.context.comm
        self._broadcasts = not overlapped or self._comm.shares_in_background
        self._copy: Tensor | None = None
        if overlapped:
            self._copy = state.room_for_copy(fragment, keep_room)
            for view, chunk in zip(self._views, fragment.plan.assignments, strict=True):
                view.read_into(state.representatives, self._copy[:, chunk.start : chunk.stop])
        kind = SiteDriftSync if state.is_elastic else DriftSync
        self._drift = kind(state, fragment, step, overlapped) if state.level.correct_drift else None
        # Where an eager round has moved each local child meanwhile.
        self._guess: Tensor | None = None
        # By chunk, what the codec has missed, if that stays in the model.
        self._left_in_model: dict[int, Tensor] = {}
        self._flat_mean: FlatMean | None = None
        self._must_flush = self._is_flat = self.passes = False

    def move_eagerly(self) -> None:
        """Move each local child to its guess at the result, as an eager round opens."""
        assert self._copy is not None
        self._guess = eager.move(self._state, self.fragment, self._copy, self._step)

    def prepare(
        self, contributors: Contributors, summary: ParameterSummary, restart: bool, anchored: bool
    ) -> None:
        """Choose the chunks that travel.

        To ``restart``, the exact mean or aggregate of the models becomes the anchor. The members
        are ``anchored`` if they all have the same one so far.
        """
        fragment, state, span = self.fragment, self._state, self.fragment.span
        self._contributors, self._restart, self._anchored = contributors, restart, anchored
        self._aggregate = aggregate_of(state.level) if restart else None
        self._frozen = span.parts_of(set(summary.frozen), fragment.plan.assignments)
        self._note_edits(summary)
        fragment.has_zeros = summary.has_zeros
        self.sends_changes = fragment.sends_changes and not restart
        if fragment.flattens_first and not restart:
            self._flat_mean = FlatMean(fragment, summary.frozen, self._step, self._copy is not None)
        form = fragment.form._replace(dtype=span.exact_dtype(state.context.parameters))
        bytes_each = fragment.bytes_each if self.sends_changes else form.dtype.itemsize
        if self.sends_changes and self._copy is not None:
            form = fragment.form
        plan = fragment.plan
        if self._aggregate is not None:
            plan = aggregation.with_roots(self._comm, plan)
        paths = self._comm.paths([state.group], plan, bytes_each, contributors.left_out)
        chunks = tasks.contexts(self._comm, plan, paths, form)
        # A parameter that rests here may still move in another job, and an outer step that waits
        # needs every chunk.
        sends_all = restart or state.is_elastic or fragment.chain.waits
        resting = set() if sends_all else set(summary.frozen) - set(summary.moving)
        self._skipped = self._chunks_within(resting)
        self.chunks: Sequence[ChunkContext] = [c for c in chunks if c.at not in self._skipped]
        self._writer = Writer(state.members, len(self.chunks) * state.context.payload.overlaps)
        if self._copy is not None:
            for at in self._skipped:
                self._copy[:, chunks[at].part] = 0

    def values_of(self, slot: int) -> Tensor:
        state, span = self._state, self.fragment.span
        at, rows = slot - span.tensors.start, len(state.members)
        size = span.shapes[at].numel()
        if self._copy is None:
            values = state.members.of(state.context.parameters[slot]).reshape(rows, size)
        else:
            values = state.by_member(self._copy.narrow(1, span.starts[at], size))
        return values.expand(rows, size).to(span.dtype, copy=True).contiguous()

    def encode(self, chunk: ChunkContext) -> Tensor | None:
        if not chunk.assignment.holds or not len(self._contributors.local):
            return None
        return self._coded(chunk.at, self._read(chunk, self.fragment.span.dtype), empty=chunk.empty)

    def coded_ahead(self, summary: ParameterSummary) -> Iterator[tuple[ChunkAssignment, Tensor]]:
        """Do as ``encode`` for each chunk, before an overlapped round of one child has begun."""
        fragment, chunks = self.fragment, self.fragment.plan.assignments
        assert self._copy is not None
        self._contributors = self._state.contributors([0])
        self._frozen = fragment.span.parts_of(set(summary.frozen), chunks)
        self._note_edits(summary)
        for at, chunk in enumerate(chunks):
            if chunk.holds:
                yield chunk, self._coded(at, self._copy[:, chunk.start : chunk.stop])

    def gradient(self, comm: Communicator, finished_after: Mapping[int, int]) -> Gradient | None:
        """At an elastic level that corrects drift, pool the job's mean gradient. Collective."""
        if not isinstance(self._drift, SiteDriftSync):
            return None
        return self._drift.gradient(comm, self.index, self._idle(finished_after))

    def reducer(self, chunk: ChunkContext) -> Coding:
        return self.fragment.codings[chunk.at]

    def transform_mean(self, chunk: ChunkContext, mean: Any) -> ChunkTask[Any]:
        return at_once(mean) if self._flat_mean is None else self._flat_mean.of(chunk, mean)

    def encode_mean(self, chunk: ChunkContext, mean: Tensor) -> Tensor:
        fragment, frozen = self.fragment, self._without_residual.get(chunk.at, ())
        coding = fragment.coding(chunk.at, self._state.draws(self._step, "change"))
        return fragment.chain.mean_feedback.update(
            coding,
            mean,
            fragment.rooted[chunk.at],
            frozen=frozen,
            keeps_zeros=self._state.level.mean_residual,
            empty=chunk.empty,
        )[0]

    def tasks(
        self, reduction: Reduction, finished_after: Mapping[int, int]
    ) -> list[ChunkTask[None]]:
        """Make the tasks that take the fragment to the round's result, and then its drift terms."""
        fragment = self.fragment
        self._must_flush = fragment.chain.waits and not (self._restart or reduction.missed)
        self._edits = {k: v for k, v in reduction.edits.items() if k in fragment.span.tensors}
        fragment.has_zeros = reduction.has_zeros
        self._is_flat = reduction.is_flat or self._flat_mean is not None
        frozen = fragment.span.parts_of(set(reduction.frozen), fragment.plan.assignments)
        reduce: tasks.Reduce = self._from_models
        if self.sends_changes:
            reduce = functools.partial(self._from_changes, reduction, frozen)
        own = tasks.for_chunks(self.chunks, reduce, self._write, self._broadcasts)
        if self._drift is None or self._restart:
            return own
        if isinstance(self._drift, SiteDriftSync):
            return own + self._drift.gaining(self._comm, reduction.gains, self._broadcasts)
        idle, left_out = self._idle(finished_after), self._contributors.left_out
        return own + self._drift.tasks(self._comm, left_out, idle, self._skipped, self._broadcasts)

    def close(self) -> tuple[Tensor, Tensor | None] | None:
        """End the sync. If it overlapped, return each local child's move and its drift gain."""
        # A shard with no values has had no task to do these.
        if self._flat_mean is not None:
            self._flat_mean.flatten()
        self._flush()
        self.fragment.anchor_checksum, self.fragment.last_step = 0, self._step
        gains = None if self._drift is None else self._drift.close()
        if self._copy is None:
            return None
        return _in_blocks(self._copy), None if gains is None else _in_blocks(gains)

    def _note_edits(self, summary: ParameterSummary) -> None:
        span, slots = self.fragment.span, {*summary.frozen, *summary.edited}
        self.edited = [slot for slot in summary.edited if slot in span.tensors]
        self._without_residual = span.parts_of(slots, self.fragment.plan.assignments)

    def _idle(self, finished_after: Mapping[int, int]) -> set[int]:
        """Find the workers that have taken no step since the fragment's last round."""
        return {w for w, steps in finished_after.items() if steps <= self.fragment.last_step}

    def _coded(self, at: int, values: Tensor, **room: Any) -> Tensor:
        fragment, senders = self.fragment, self._contributors.local
        wire, residuals = fragment.chain.feedback.update(
            fragment.coding(at, self._state.draws(self._step, "change", senders)),
            values,
            fragment.held[at],
            anchor=fragment.anchor_at(at),
            senders=senders,
            frozen=self._without_residual.get(at, ()),
            **room,
        )
        if self._state.level.residual_in_model and residuals is not None:
            self._left_in_model[at] = residuals
        return wire

    def _from_changes(
        self, reduction: Reduction, frozen: Mapping[int, Sequence[slice]], chunk: ChunkContext
    ) -> ChunkTask[Any]:
        """Each child sends its change, and moves its own copy of the anchor by the combined one."""
        fragment, holds = self.fragment, chunk.assignment.holds
        change = yield from reduction.change(self, chunk)
        is_lossy = self._state.level.compress and not self._state.level.has_residual
        has_no_residual = is_lossy or (self.edited and self._without_residual.get(chunk.at))
        if reduction.missed and (
            self.passes or (has_no_residual and len(self._contributors.local))
        ):
            # No residual holds any of the change, so the models keep it as it is.
            result = self._read(chunk, fragment.span.dtype).clone() if holds else None
        elif reduction.missed:
            result = change(fragment.anchor_at(chunk.at).clone(), True) if holds else None
        else:
            if holds:
                room = functools.partial(self._room, chunk)
                place = fragment.held[chunk.at]
                fragment.chain.add_change(place, change, frozen.get(chunk.at, ()), room)
            del change  # It holds the messages, which are not needed while the task waits.
            result = yield from self._new_anchor(chunk)
        left = self._left_in_model.pop(chunk.at, None)
        return result if left is None or result is None else left.add_(result)

    def _from_models(self, chunk: ChunkContext) -> ChunkTask[Any]:
        """Each child sends its model. The root takes their mean, and any outer step towards it."""
        fragment = self.fragment
        own = self._read(chunk, chunk.form.dtype) if chunk.assignment.holds else None
        if self._aggregate is None:
            result = yield from chunk.path.mean(own, chunk.form, MEAN)
        else:
            own = None if own is None else self._contributors.local.of(own)
            result = yield from aggregation.at_root(chunk, own, self._aggregated)
        del own
        if fragment.chain.has_outer_step and not self._restart:
            if chunk.assignment.is_root:
                place, frozen = fragment.held[chunk.at], self._frozen.get(chunk.at, ())
                fragment.chain.step_towards(place, result, frozen, self._room(chunk))
            del result
            result = yield from self._new_anchor(chunk)
        result = yield from chunk.path.broadcast(result, chunk.form)
        if self._restart and chunk.at in fragment.held:
            fragment.anchor_at(chunk.at).copy_(result.to(chunk.form.dtype))
        return result

    def _aggregated(self, chunk: ChunkContext, models: list[Tensor]) -> Tensor:
        assert self._aggregate is not None
        anchor = self.fragment.anchor_at(chunk.at) if self._anchored else None
        pieces = self.fragment.codings[chunk.at].pieces
        return aggregated(self._aggregate, models, self._contributors.shares, anchor, pieces)

    def _new_anchor(self, chunk: ChunkContext) -> ChunkTask[Any]:
        """Give the chunk's anchor to whoever holds it, once the outer step has been taken."""
        fragment = self.fragment
        if fragment.chain.waits:
            yield len(fragment.plan.assignments)  # By then the last chunk has been handed in.
            self._flush()
        for slot, values in self._edits.items() if chunk.at in fragment.held else ():
            fragment.overwrite(chunk.at, slot, values)
        return fragment.anchor_at(chunk.at) if chunk.at in fragment.held else None

    def _flush(self) -> None:
        if self._must_flush:
            self._must_flush = False
            fragment, background = self.fragment, self._copy is not None
            fragment.chain.flush(self._step, background, self._is_flat, fragment.has_zeros)

    def _chunks_within(self, slots: Collection[int]) -> set[int]:
        """Find the chunks that hold nothing but these parameters."""
        chunks = self.fragment.plan.assignments
        found = self.fragment.span.parts_of(slots, chunks).items()
        return {at for at, (part, *_) in found if part == slice(0, chunks[at][1] - chunks[at][0])}

    def _room(self, chunk: ChunkContext) -> Tensor:
        return chunk.empty(1, chunk.form._replace(dtype=self.fragment.span.dtype))

    def _read(self, chunk: ChunkContext, dtype: torch.dtype) -> Tensor:
        if self._copy is not None:
            return self._copy[:, chunk.part].to(dtype)
        form = chunk.form._replace(dtype=dtype)
        return self._views[chunk.at].read(self._state.representatives, form, chunk.empty)

    def _write(self, chunk: ChunkContext, result: Tensor) -> None:
        if self._copy is None:
            self._writer.write(self._views[chunk.at], self._state.by_member(result))
        else:
            own = self._copy[:, chunk.part]
            since = own if self._guess is None else self._guess[:, chunk.part]
            torch.sub(result.to(chunk.form.dtype), since, out=own)


def _in_blocks(rows: Tensor) -> Tensor:
    """A round in flight is stored in this shape."""
    return rows.unflatten(1, (-1, BLOCK))
