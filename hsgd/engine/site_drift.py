"""Drift correction's part in a round of an elastic level, whose other children are other jobs."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hsgd.comm.base import ChunkAssignment, ChunkTask, Communicator, at_once
from hsgd.comm.exchange import ChunkContext, Gains, Gradient
from hsgd.engine import tasks
from hsgd.engine.drift_sync import DriftSync
from hsgd.engine.fragment import Fragment
from hsgd.engine.group import GroupState
from hsgd.replica.chunks import Rows
from hsgd.rules.feedback import ErrorFeedback
from hsgd.rules.mean import MEAN


class SiteDriftSync(DriftSync):
    """Hands the job's mean gradient to the exchange, and adds the gain that comes back.

    If the run does not count this job's term, the round *renews* it: the gradient goes without the
    term, and the gain takes the term's place.
    """

    def __init__(self, state: GroupState, fragment: Fragment, step: int, overlapped: bool) -> None:
        super().__init__(state, fragment, step, overlapped)
        assert fragment.site_term is not None
        self._term, self._means = fragment.site_term, [] if overlapped else self._mean_gradients()
        self._gradient: Gradient | None = None
        self._renews = False

    def gradient(self, comm: Communicator, index: int, idle: Collection[int]) -> Gradient:
        """Take the mean over the job's workers that are not ``idle``, once. Follows a handshake.

        ``index`` is the fragment's position.
        """
        if self._gradient is None:
            exchange, term_round = self._state.context.elastic, self._term.round
            assert exchange is not None
            is_idle = set(idle).issuperset(self._state.group.workers)
            if not is_idle and len(self._state.group.workers) > 1:
                comm.stream(self._pooling(comm, idle))
            self._renews = term_round is not None and not exchange.counts_term(index, term_round)
            self._gradient = Gradient(self._coded(), None if self._renews else term_round, is_idle)
        return self._gradient

    def gaining(
        self, comm: Communicator, gains: Gains | None, broadcast: bool
    ) -> list[ChunkTask[None]]:
        """Make the tasks that pass each chunk's gain from its holder to the job's workers."""
        if gains is None:
            return []
        state, fragment, copy, plan = self._state, self._fragment, self._copy, self._fragment.plan
        self._has_gains = True
        terms = fragment.span.chunks(self._drift.terms, plan.assignments) if copy is None else []
        paths = comm.paths([state.group], plan, fragment.span.dtype.itemsize)

        def reduce(chunk: ChunkContext) -> ChunkTask[Any]:
            if not chunk.assignment.holds:
                return at_once(None)
            gain = gains.of_chunk(chunk.assignment).to(chunk.form.device)
            term = self._term.values[:, fragment.held[chunk.at]]
            gain = gain.sub_(term) if self._renews else gain
            if copy is None:
                term += gain
            return at_once(gain)

        def write(chunk: ChunkContext, gain: Tensor) -> None:
            if copy is None:
                terms[chunk.at].write(state.members, gain, add=True)
            else:
                copy[:, chunk.part] = gain

        if copy is None:
            self._term.round = gains.round
        chunks = tasks.contexts(comm, plan, paths, fragment.form)
        return tasks.for_chunks(chunks, reduce, write, broadcast)

    def _pooling(self, comm: Communicator, idle: Collection[int]) -> list[ChunkTask[None]]:
        """Each chunk's holder keeps the job's mean in place of its own, which takes no room."""
        state, fragment = self._state, self._fragment
        paths = comm.paths([state.group], fragment.plan, 0, idle)

        def reduce(chunk: ChunkContext) -> ChunkTask[Any]:
            own = self._read(chunk.at, chunk.empty(1, chunk.form))
            return chunk.path.inner_reduce(own, chunk.form, MEAN)

        def write(chunk: ChunkContext, mean: Tensor) -> None:
            if self._copy is None:
                self._means[chunk.at].write(state.members, mean)
            else:
                self._copy[:, chunk.part] = mean

        chunks = tasks.contexts(comm, fragment.plan, paths, fragment.form)
        return tasks.for_chunks(chunks, reduce, write, broadcast=False)

    def _coded(self) -> Iterator[tuple[ChunkAssignment, Tensor]]:
        fragment, (_, dtype, device) = self._fragment, self._fragment.form
        for at, place in fragment.held.items():
            chunk, coding = fragment.plan.assignments[at], fragment.codings[at]
            own = self._read(at, torch.empty(1, coding.size, dtype=dtype, device=device))
            if self._renews:
                own -= self._term.values[:, place]
            coding = self._fragment.coding(at, self._state.draws(self._step, "gradient", Rows([0])))
            yield chunk, ErrorFeedback().update(replace(coding, transforms=()), own, place)[0]

    def _read(self, at: int, out: Tensor) -> Tensor:
        if self._copy is None:
            return self._means[at].read_into(self._state.members, out)
        chunk = self._fragment.plan.assignments[at]
        return out.copy_(self._copy[:, chunk.start : chunk.stop])
