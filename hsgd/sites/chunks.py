"""Between the engine's chunks and the store's boxes. Each chunk lies within one tensor."""

from __future__ import annotations

import bisect
import functools
from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor

from hsgd.comm.base import ChunkTask, at_once
from hsgd.comm.exchange import Change, ChunkContext, Sender
from hsgd.sites.state import SharedState, write_change
from hsgd.sites.tensor_io import Item, ShardBox


def coded_changes(shared: SharedState, sender: Sender) -> list[Item]:
    """Code the chunks that this rank holds, and join them into whole boxes."""
    wires = defaultdict(list)
    for chunk in sender.chunks:
        if (wire := sender.encode(chunk)) is not None:
            wires[_box_of(shared, sender, chunk)[0]].append(wire)
    return [Item("change", box, torch.cat(own, dim=1)[0].cpu()) for box, own in wires.items()]


def by_chunk(
    shared: SharedState, whole: Callable[[ShardBox], Tensor]
) -> Callable[[Sender, ChunkContext], ChunkTask[Change]]:
    """Serve the engine's chunks from whole boxes, each of which is made when it is first needed."""
    latest = functools.lru_cache(1)(lambda box, device: whole(box).reshape(1, -1).to(device))

    def change(sender: Sender, chunk: ChunkContext) -> ChunkTask[Change]:
        def write(out: Tensor, onto: bool) -> Tensor:
            box, start = _box_of(shared, sender, chunk)
            return write_change(
                latest(box, out.device)[:, start : start + chunk.form.size], out, onto
            )

        return at_once(write)

    return change


def _box_of(shared: SharedState, sender: Sender, chunk: ChunkContext) -> tuple[ShardBox, int]:
    """Find the tensor that a chunk lies in, and where in it the chunk begins."""
    starts = shared.chains[sender.index].span.starts
    position = bisect.bisect_right(starts, chunk.assignment.start) - 1
    return shared.boxes[sender.index][position], chunk.assignment.start - starts[position]
