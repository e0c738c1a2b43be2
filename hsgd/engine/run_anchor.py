"""Moving a job's workers to the anchor of a run across sites, which only some of them hold."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from hsgd.comm.base import ChunkTask, at_once
from hsgd.comm.exchange import ChunkContext
from hsgd.comm.handshake import Header, Operation
from hsgd.engine import tasks
from hsgd.engine.fragment import Fragment
from hsgd.engine.round import Outcome
from hsgd.engine.state import RuleState
from hsgd.replica.chunks import Rows, Writer
from hsgd.replica.payload import Payload
from hsgd.replica.several import forget_state


def take_anchor(state: RuleState) -> None:
    """Give every worker an elastic last level's anchor, and the run's buffers. Collective."""
    context, last = state.context, state.last
    context.refresh()
    for fragment in last.fragments:
        _write_anchor(state, fragment)
    for name, values in last.buffers.items():
        context.payload.buffers[name][0] = values
    copy_from_first_worker(state, [*context.payload.buffers.values()])
    state.follow_model(last.group.level, last.group.workers)
    context.replicas.renew()


def forget_own(state: RuleState, step: int) -> None:
    """Drop all state that the job does not share with others: a spike in training spoils it."""
    forget_state(state.context.inner)
    for inner in state.inside(state.last.group.level, state.last.group.workers):
        inner.forget()
        inner.start_from_model(0, step)
    for fragment in state.last.fragments:
        if fragment.chain.mean_feedback.residual is not None:
            fragment.chain.mean_feedback.residual.stored.zero_()
        if fragment.site_term is not None:
            fragment.site_term.forget()
    state.forget_drift()


def follow_anchor(state: RuleState, before: Sequence[Tensor]) -> None:
    """Move every worker as that anchor has moved, so that it keeps what it has learnt."""
    for at, fragment in enumerate(state.last.fragments):
        move = _from_holders(state, fragment, fragment.chain.anchor - before[at])
        state.apply(
            state.last.group, Outcome(step=0, overlapped=True, fragments=[at], moves=[move])
        )
    state.context.replicas.renew()


def copy_from_first_worker(state: RuleState, tensors: list[Tensor]) -> None:
    """Give all of the job's workers the first one's values. Each has a leading axis of one."""
    comm, everyone = state.context.comm, [state.hierarchy.everyone]
    _handshake_to_catch_up(state)
    comm.stream(tasks.plain(comm, everyone, Payload(first=tensors), Rows([0])))


def _write_anchor(state: RuleState, fragment: Fragment) -> None:
    """A chunk at a time, so that a site which joins needs no room for another model."""
    comm, writer, views = state.context.comm, Writer(state.last.members), fragment.views()

    def write(chunk: ChunkContext, values: Tensor) -> None:
        writer.write(views[chunk.at], values)

    _handshake_to_catch_up(state)
    comm.stream(fragment.spreading(comm, _held(fragment, fragment.chain.anchor), write))


def _from_holders(state: RuleState, fragment: Fragment, held: Tensor) -> Tensor:
    """Put the holders' stretches, laid out like the anchor, together on every worker."""
    _handshake_to_catch_up(state)
    return fragment.whole(_held(fragment, held))


def _handshake_to_catch_up(state: RuleState) -> None:
    """It names the run's round, since a worker that is out of data may be at another step."""
    assert state.context.elastic is not None
    header = Header(Operation.CATCHING_UP, state.context.elastic.position.round)
    state.context.comm.handshake([state.hierarchy.everyone], header)


def _held(fragment: Fragment, values: Tensor) -> tasks.Reduce:
    """Give each holder its chunk of values that are laid out like the anchor."""

    def own(chunk: ChunkContext) -> ChunkTask[Any]:
        return at_once(values[:, fragment.held[chunk.at]] if chunk.assignment.holds else None)

    return own
