"""A round's last act: adding an overlapped one's moves, and writing buffers and moments back."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from torch import Tensor

from hsgd.comm.base import ChunkAssignment, ChunkTask, at_once
from hsgd.comm.handshake import Header, Operation
from hsgd.engine import tasks
from hsgd.engine.group import GroupState
from hsgd.engine.round import Outcome
from hsgd.replica import extras
from hsgd.replica.chunks import Chunk, Writer
from hsgd.rules.landing import landed


def land(state: GroupState, outcome: Outcome) -> None:
    """Do what ``outcome`` has yet to. Local. Follows ``share`` and ``Context.look``."""
    context, drift, members = state.context, state.drift, state.members
    for position, fragment in enumerate(state.fragments[at] for at in outcome.fragments):
        span, assignments = fragment.span, fragment.plan.assignments
        if outcome.moves:
            add(
                state,
                fragment.chunks(),
                assignments,
                outcome.moves[position],
                context.payload.overlaps,
            )
        if drift is not None and outcome.started_afresh:
            drift.forget(span.tensors, members)
        if drift is not None and outcome.gains and (gain := outcome.gains[position]) is not None:
            add(state, span.chunks(drift.terms, assignments), assignments, gain, False)
            drift.note_gains(span.tensors, members)
    if outcome.after:
        current = context.payload.buffers | extras.moments(context.replicas, members)
        for name in outcome.after.keys() & current.keys():
            now = extras.read(current[name], members)
            result = outcome.after[name].to(now.device)
            if now.shape != result.shape:  # it was made anew meanwhile
                continue
            if outcome.overlapped:
                result = landed(name, now, outcome.before[name].to(now.device), result)
            extras.write(current[name], members, result)


def add(
    state: GroupState,
    chunks: Sequence[Chunk],
    assignments: Sequence[ChunkAssignment],
    by_child: Tensor,
    overlaps: bool,
) -> None:
    writer = Writer(state.members, len(chunks))
    for chunk, assignment in zip(chunks, assignments, strict=True):
        change = state.by_member(by_child.flatten(1)[:, assignment.start : assignment.stop])
        if overlaps:  # memory that two tensors share must move once
            now = chunk.read_into(
                state.members, change.new_empty(len(state.members), change.shape[1])
            )
            writer.write(chunk, now.add_(change))
        else:
            chunk.write(state.members, change, add=True)


def share(state: GroupState, outcome: Outcome) -> None:
    """The keepers pass their chunks on, inside this worker's child, unless they have."""
    if outcome.shared or not outcome.moves or not state.group.level:
        return
    comm, all_journeys = state.context.comm, []
    child = comm.hierarchy.group_of(comm.local_workers[0], state.group.level - 1)
    comm.handshake([child], Header(Operation.LANDING, outcome.step))
    for at, *results in zip(outcome.fragments, outcome.moves, outcome.gains, strict=True):
        for rows in (each.flatten(1) for each in results if each is not None):
            kept = functools.partial(_kept, rows)
            all_journeys += tasks.filling(comm, state.group, state.fragments[at], kept, rows)
    comm.stream(all_journeys)
    outcome.shared = True


def _kept(rows: Tensor, ctx: tasks.ChunkContext) -> ChunkTask[Tensor]:
    return at_once(rows[:, ctx.part])
