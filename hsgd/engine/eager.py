"""Eager landing: a child does not wait for the outer step, but takes it on its own change."""

from __future__ import annotations

import torch
from torch import Tensor

from hsgd.comm.base import at_once
from hsgd.comm.handshake import Header, Operation
from hsgd.engine.fragment import Fragment
from hsgd.engine.group import GroupState
from hsgd.replica.chunks import Writer


def is_due(state: GroupState, header: Header) -> bool:
    """Say whether this worker's child guesses: not if all its members are out of data.

    Collective over that child.
    """
    comm, level = state.context.comm, state.group.level
    if not level:
        return header.finished_after is None
    child = comm.hierarchy.group_of(comm.local_workers[0], level - 1)
    announced = Header(Operation.GUESSING, header.step, header.layout, header.finished_after)
    return len(comm.handshake([child], announced).finished_after) < len(child.workers)


def move(state: GroupState, fragment: Fragment, models: Tensor, step: int) -> Tensor:
    """Write each local child's guess, made from its row of ``models``, and return the guesses."""
    context, chunks, guesses = state.context, fragment.plan.assignments, models.clone()
    parts = [slice(chunk.start, chunk.stop) for chunk in chunks]
    frozen = fragment.span.parts_of(set(context.replicas.synced.frozen()), chunks)
    for model, guess in zip(models, guesses, strict=True):
        values = torch.empty_like(fragment.chain.anchor[0])
        for at, place in fragment.held.items():
            torch.sub(fragment.anchor_at(at)[0], model[parts[at]], out=values[place])
        fragment.chain.rehearse(values, step, fragment.has_zeros)
        for at, place in fragment.held.items():
            guess[parts[at]] = values[place]
            for still in frozen.get(at, ()):
                guess[parts[at]][still] = model[parts[at]][still]
    if state.group.level:
        comm = context.comm
        comm.stream(fragment.filling(comm, lambda chunk: at_once(guesses[:, chunk.part]), guesses))
    writer, views = Writer(state.members), fragment.views()
    for view, part in zip(views, parts, strict=True):
        writer.write(view, state.by_member(guesses[:, part]))
    # The model may hold them in a narrower dtype, and the landing must undo exactly that.
    for view, part in zip(views, parts, strict=True):
        view.read_into(state.representatives, guesses[:, part])
    return guesses
