"""Between the engine's chunks and the store's boxes. Each chunk lies within one tensor."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterable, Iterator, Sequence

from torch import Tensor

from hsgd.comm.base import ChunkAssignment, ChunkTask, at_once
from hsgd.comm.exchange import Change, ChunkContext, Sender
from hsgd.rules.feedback import ErrorFeedback
from hsgd.sites.format import Stretch, gradient_of, padded, stretches_of
from hsgd.sites.own_part import OwnPart
from hsgd.sites.state import SharedState, write_change


def coded_by(sender: Sender) -> Iterator[tuple[ChunkAssignment, Tensor]]:
    """Code the chunks that this rank holds, one at a time."""
    for chunk in sender.chunks:
        if (wire := sender.encode(chunk)) is not None:
            yield chunk.assignment, wire


def write_coded(
    shared: SharedState,
    fragment: int,
    coded: Iterable[tuple[ChunkAssignment, Tensor]],
    part: OwnPart,
    is_gradient: bool = False,
) -> None:
    """Write the coded chunks of a fragment's change, or of its mean gradient, into a part."""
    for chunk, wire in coded:
        box = stretch_of(shared, fragment, chunk).box
        part.write(gradient_of(box) if is_gradient else box, wire)


def write_model(shared: SharedState, model: Sequence[Tensor], part: OwnPart) -> None:
    """Write the parameters that this rank holds into its part for the run's end."""
    form = shared.formats.of(None)
    for chain, position, box in shared.held.values():
        values, anchor = chain.span.of(model)[position][0].reshape(-1), chain.anchor_of(position)
        for stretch in stretches_of(box):
            own = values[stretch.part].to(anchor.device, box.dtype)
            if form.is_coded:
                coding = form.coding(stretch.size, box.dtype, anchor.device)
                change = padded(own - anchor.view(-1)[stretch.part], coding.size)
                own, _ = ErrorFeedback().update(coding, change, slice(None))
            part.write(box, own)


def by_chunk(
    shared: SharedState, values: Callable[[Stretch], Tensor]
) -> Callable[[Sender, ChunkContext], ChunkTask[Change]]:
    """Serve the engine's chunks, each of which is decoded only when it is needed."""

    def change(sender: Sender, chunk: ChunkContext) -> ChunkTask[Change]:
        def write(out: Tensor, onto: bool) -> Tensor:
            own = values(stretch_of(shared, sender.index, chunk.assignment))
            return write_change(own.view(1, -1).to(out.device), out, onto)

        return at_once(write)

    return change


def stretch_of(shared: SharedState, fragment: int, chunk: ChunkAssignment) -> Stretch:
    """Find the values that a chunk holds. The rest of it is padding."""
    starts = shared.chains[fragment].span.starts
    position = bisect.bisect_right(starts, chunk.start) - 1
    box, first = shared.boxes[fragment][position], starts[position]
    return Stretch(box, chunk.start - first, min(chunk.stop - first, box.size))
