"""Drift correction's part in a round: each child learns how the group's gradient differs."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from torch import Tensor

from hsgd.comm.base import ChunkTask, Communicator
from hsgd.comm.exchange import ChunkContext
from hsgd.comm.job_exchange import reduce_chunk
from hsgd.engine import tasks
from hsgd.engine.fragment import Fragment
from hsgd.engine.group import GroupState
from hsgd.replica.chunks import Chunk
from hsgd.rules.feedback import ErrorFeedback
from hsgd.rules.mean import MEAN


class DriftSync:
    """Adds to each child's drift terms its *gain*: the group's mean gradient less its own.

    It lives for one round of one fragment. An overlapped one copies the gradients as it opens, and
    leaves the gains in that copy.
    """

    def __init__(self, state: GroupState, fragment: Fragment, step: int, overlapped: bool) -> None:
        assert state.drift is not None
        self._state, self._fragment, self._drift = state, fragment, state.drift
        self._copy: Tensor | None = None
        self._has_gains, self._step = False, step
        if overlapped:
            size, dtype, _ = fragment.form
            self._copy = fragment.chain.anchor.new_empty(len(state.members), size, dtype=dtype)
            for view, chunk in zip(self._mean_gradients(), fragment.plan.assignments, strict=True):
                view.read_into(state.members, self._copy[:, chunk.start : chunk.stop])
            self._clear_sums()

    def tasks(
        self,
        comm: Communicator,
        left_out: Collection[int],
        idle: set[int],
        skipped: Collection[int],
        broadcast: bool,
    ) -> list[ChunkTask[None]]:
        """Make a task for each chunk that is not ``skipped``.

        Workers that are ``idle``, being out of data, have no gradient, which is not a gradient of
        zero. So they are left out of their child's mean as well.
        """
        state, fragment, copy, plan = self._state, self._fragment, self._copy, self._fragment.plan
        silent = idle.union(left_out)
        active = [at for at, child in enumerate(state.children) if not silent.issuperset(child)]
        if len(active) < 2:
            return []
        self._has_gains, children = True, len(state.representatives)
        self._senders = state.contributors(active)
        self._share = sum(state.weights[at] for at in active) / sum(state.weights)
        means = self._mean_gradients() if copy is None else []
        terms = fragment.span.chunks(self._drift.terms, plan.assignments) if copy is None else []
        inner_paths = comm.paths([state.group], plan, 0, idle)
        paths = comm.paths([state.group], plan, fragment.bytes_each, self._senders.left_out)
        chunks = tasks.contexts(comm, plan, paths, fragment.form)
        if copy is not None:
            for at in skipped:
                copy[:, chunks[at].part] = 0

        def reduce(chunk: ChunkContext) -> ChunkTask[Any]:
            if copy is None:
                own = means[chunk.at].read(state.members, chunk.form, chunk.empty)
            else:
                own = copy[:, chunk.part]
            own = yield from inner_paths[chunk.at].inner_reduce(own, chunk.form, MEAN)
            return (yield from self._gains(chunk, own))

        def write(chunk: ChunkContext, gains: Tensor) -> None:
            if copy is None:
                terms[chunk.at].write(state.members, state.by_member(gains), add=True)
            else:
                copy[:children, chunk.part] = gains

        travelling = (chunk for chunk in chunks if chunk.at not in skipped)
        return tasks.for_chunks(travelling, reduce, write, broadcast)

    def close(self) -> Tensor | None:
        """End the sync. If it overlapped, return each local child's gain, if there is any."""
        if self._copy is not None:
            return self._copy[: len(self._state.representatives)] if self._has_gains else None
        self._drift.note_gains(self._fragment.span.tensors, self._state.members)
        self._clear_sums()
        return None

    def _gains(self, chunk: ChunkContext, own: Any) -> ChunkTask[Any]:
        """Turn each local child's mean gradient into its gain, at the chunk's holders.

        The gains must add up to zero, or the terms would move the optimum. So a child subtracts
        what the others heard of it, and the mean's residual is carried in the whole group's weight.
        """
        fragment, rows = self._fragment, self._senders.local
        sends = chunk.assignment.holds and len(rows)
        if not fragment.sends_changes:
            mean = yield from chunk.path.mean(own, chunk.form, MEAN)
            mean = yield from chunk.path.broadcast(mean, chunk.form)
            own = rows.of(own) if sends else None
        else:
            coding, wire = replace(fragment.codings[chunk.at], transforms=()), None
            if sends:
                forgetful = ErrorFeedback(len(rows))
                drawn = fragment.coding(chunk.at, self._state.draws(self._step, "gradient", rows))
                wire, _ = forgetful.update(drawn, rows.of(own), chunk.part, empty=chunk.empty)
                own = coding.coder.decode(wire, chunk.form.dtype)
            shares = [self._share * share for share in self._senders.shares]
            change = yield from reduce_chunk(chunk, wire, shares, coding, self._encode_mean)
            mean = sends and change(chunk.empty(1, chunk.form), False).div_(self._share)
        if not chunk.assignment.holds:
            return None
        gains = chunk.empty(len(self._state.representatives), chunk.form).zero_()
        if sends:
            rows.put(gains, mean - own)
        return gains

    def _encode_mean(self, chunk: ChunkContext, mean: Tensor) -> Tensor:
        fragment = self._fragment
        coding = fragment.coding(chunk.at, self._state.draws(self._step, "gradient"))
        place = fragment.rooted[chunk.at]
        return fragment.drift_feedback.update(coding, mean, place, empty=chunk.empty)[0]

    def _mean_gradients(self) -> list[Chunk]:
        level, span = self._state.group.level, self._fragment.span
        self._drift.turn_to_means(level, span.tensors, self._state.members)
        return span.chunks(self._drift.sums[level], self._fragment.plan.assignments)

    def _clear_sums(self) -> None:
        state = self._state
        self._drift.clear_sums(state.group.level, self._fragment.span.tensors, state.members)
