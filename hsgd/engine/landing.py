"""A round's last act: adding an overlapped one's moves, and writing buffers and moments back."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from torch import Tensor

from hsgd.comm.base import ChunkAssignment, ChunkTask, at_once
from hsgd.comm.exchange import ChunkContext
from hsgd.comm.handshake import Header, Operation
from hsgd.engine.group import GroupState
from hsgd.engine.round import Outcome
from hsgd.replica import extras
from hsgd.replica.chunks import Chunk, Writer
from hsgd.rules.landing import landed


def land(state: GroupState, outcome: Outcome) -> None:
    """Write what the round has left to write. Local. Follows ``share`` and ``Context.refresh``."""
    context, drift, members = state.context, state.drift, state.members
    edited: list[tuple[Tensor, Tensor]] = []
    if context.intent is not None:
        context.intent.land(state.group, outcome.edited)
        # These moves are from before the edit, and a later round will take its mean.
        pending = context.intent.pending(state.group) if outcome.moves else ()
        edited = [(own := context.parameters[slot], own.clone()) for slot in pending]
    for position, fragment in enumerate(state.fragments[at] for at in outcome.fragments):
        span, chunks = fragment.span, fragment.plan.assignments
        if outcome.moves:
            add(state, fragment.views(), chunks, outcome.moves[position], context.payload.overlaps)
        if drift is not None and outcome.started_afresh and not state.shares_drift:
            drift.forget(span.tensors, members)
        if drift is not None and outcome.gains and (gain := outcome.gains[position]) is not None:
            add(state, span.chunks(drift.terms, chunks), chunks, gain, overlaps=False)
            drift.note_gains(span.tensors, members)
            if (term := fragment.site_term) is not None:
                term.round = outcome.gained_at
                for at, place in fragment.held.items():
                    term.values[:, place] += gain.flatten(1)[:, chunks[at].start : chunks[at].stop]
    for parameter, values in edited:
        parameter.copy_(values)
    if outcome.after:
        current = context.payload.buffers | extras.moments(context.replicas, members)
        for name in outcome.after.keys() & current.keys():
            now = extras.read(current[name], members)
            result = outcome.after[name].to(now.device)
            if now.shape != result.shape:  # The user has made it anew meanwhile.
                continue
            if outcome.overlapped:
                result = landed(name, now, outcome.before[name].to(now.device), result)
            extras.write(current[name], members, result)


def add(
    state: GroupState,
    views: Sequence[Chunk],
    chunks: Sequence[ChunkAssignment],
    by_child: Tensor,
    overlaps: bool,
) -> None:
    """Add each local child's row to its members' tensors, of which these are ``views``.

    If any of those tensors ``overlaps`` another in memory, the shared values move only once.
    """
    members, writer = state.members, Writer(state.members, len(views))
    for view, chunk in zip(views, chunks, strict=True):
        change = state.by_member(by_child.flatten(1)[:, chunk.start : chunk.stop])
        if overlaps:
            now = view.read_into(members, change.new_empty(len(members), change.shape[1]))
            writer.write(view, now.add_(change))
        else:
            view.write(members, change, add=True)


def share(state: GroupState, outcome: Outcome) -> None:
    """Pass the holders' chunks on inside this worker's child, unless the round has done so."""
    if outcome.shared or not outcome.moves or not state.group.level:
        return
    comm, all_tasks = state.context.comm, []
    child = comm.hierarchy.group_of(comm.local_workers[0], state.group.level - 1)
    comm.handshake([child], Header(Operation.LANDING, outcome.step))
    for at, move, gain in zip(outcome.fragments, outcome.moves, outcome.gains, strict=True):
        for rows in (result.flatten(1) for result in (move, gain) if result is not None):
            all_tasks += state.fragments[at].filling(comm, functools.partial(_held, rows), rows)
    comm.stream(all_tasks)
    outcome.shared = True


def _held(rows: Tensor, chunk: ChunkContext) -> ChunkTask[Tensor]:
    return at_once(rows[:, chunk.part])
