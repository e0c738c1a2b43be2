"""The exchange for a level whose children are all in this job: in its memory, or on its ranks."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hsgd.comm.base import ChunkTask, Communicator, at_once
from hsgd.comm.exchange import Change, ChunkContext, Outgoing, Reducer, Reduction, Sender
from hsgd.comm.handshake import Header, Participants
from hsgd.schedule.hierarchy import Group
from hsgd.schedule.numbers import Form


class JobExchange:
    """An ``Exchange`` in which every member attends every round, or the job fails.

    Chunks are coded, sent and summed as their tasks run, so only those in flight take memory.
    """

    def turns(self, group: Group, phase: int) -> int:
        return phase // group.interval - 1

    def begin(self, comm: Communicator, groups: Sequence[Group], header: Header) -> Participants:
        participants = comm.handshake(groups, header)
        finished = participants.finished_after
        if len(finished) < sum(len(group.workers) for group in groups):
            return participants
        return participants._replace(all_finished_after=max(finished.values()))

    def reduce(self, outgoing: Outgoing) -> Reduction:
        def change(sender: Sender, chunk: ChunkContext) -> ChunkTask[Change]:
            wire, reducer = sender.encode(chunk), sender.reducer(chunk)
            return reduce_chunk(
                chunk, wire, outgoing.shares, reducer, sender.encode_mean, sender.transform_mean
            )

        return Reduction(change, outgoing.frozen, outgoing.left_out, has_zeros=outgoing.has_zeros)

    def commit(self) -> None:
        """The handshake has shown that all members are there, so nothing is left to decide."""


IN_JOB = JobExchange()


def reduce_chunk(
    chunk: ChunkContext,
    wire: Tensor | None,
    shares: Sequence[float],
    reducer: Reducer,
    encode_mean: Callable[[ChunkContext, Tensor], Tensor],
    transform: Callable[[ChunkContext, Any], ChunkTask[Any]] = lambda _, mean: at_once(mean),
) -> ChunkTask[Change]:
    """Send a coded chunk along its path, and give its holders the combined change.

    Two children swap their messages. With more, that traffic would grow with their number, so the
    reduce root combines them and sends back one message, compressed again.
    """
    form = Form(reducer.wire_bytes, torch.uint8, chunk.form.device)
    wires = yield from chunk.path.gather(wire, form)
    if chunk.assignment.root is None:
        return functools.partial(reducer.combine, wires, shares)
    mean = None
    if chunk.assignment.is_root:
        room = chunk.empty(1, chunk.form._replace(dtype=reducer.dtype))
        mean = reducer.combine(wires, shares, room)
    mean = yield from transform(chunk, mean)
    if chunk.assignment.is_root:
        wire = encode_mean(chunk, mean)
    return functools.partial(reducer.decode, (yield from chunk.path.broadcast(wire, form)))
