"""Eager landing: a child does not wait for the outer step, but takes it on its own change."""

from __future__ import annotations

import torch
from torch import Tensor

from hsgd.comm.base import at_once
from hsgd.comm.handshake import Header, Operation
from hsgd.engine import tasks
from hsgd.engine.fragment import Fragment
from hsgd.engine.group import GroupState
from hsgd.replica.chunks import Writer


def is_due(state: GroupState, header: Header) -> bool:
    """Not for a child whose members are all out of data. Collective over this worker's child."""
    comm, level = state.context.comm, state.group.level
    if not level:
        return header.finished_after is None
    child = comm.hierarchy.group_of(comm.local_workers[0], level - 1)
    announced = Header(Operation.GUESSING, header.step, header.layout, header.finished_after)
    return len(comm.handshake([child], announced).finished_after) < len(child.workers)


def move(state: GroupState, fragment: Fragment, models: Tensor, step: int) -> Tensor:
    """Write each local child's guess, from its row of ``models``, and return those."""
    assert fragment.outer is not None
    context, assignments, guesses = state.context, fragment.plan.assignments, models.clone()
    held = [(at, place, slice(*assignments[at][:2])) for at, place in fragment.held.items()]
    frozen = fragment.span.parts_of(set(context.replicas.synced.frozen()), assignments)
    for model, guess in zip(models, guesses, strict=True):
        values = model.new_empty(held[-1][1].stop if held else 0)
        for at, place, part in held:
            torch.sub(fragment.anchor_at(at)[0], model[part], out=values[place])
        fragment.outer.rehearse(values, fragment.preparer(False, step))
        for at, place, part in held:
            guess[part] = values[place]
            for still in frozen.get(at, ()):
                guess[part][still] = model[part][still]
    if state.group.level:
        sharing = state.group, fragment, lambda ctx: at_once(guesses[:, ctx.part]), guesses
        context.comm.stream(tasks.filling(context.comm, *sharing))
    writer = Writer(state.members)
    for chunk, assignment in zip(fragment.chunks(), assignments, strict=True):
        writer.write(chunk, state.by_member(guesses[:, assignment.start : assignment.stop]))
    # As the model holds them, which may be narrower.
    for chunk, assignment in zip(fragment.chunks(), assignments, strict=True):
        chunk.read_into(state.representatives, guesses[:, assignment.start : assignment.stop])
    return guesses
