"""Chunk tasks: the generators that take one chunk of a model from the members and back to them.

All members run the same tasks, whatever their part in each. ``Communicator.stream`` interleaves
them, so that one chunk is read and coded while the messages of others are under way.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from torch import Tensor

from hsgd.comm.base import ChunkTask, Communicator, Path, ShardPlan
from hsgd.comm.exchange import ChunkContext
from hsgd.replica.chunks import Rows, Writer
from hsgd.replica.payload import Kind, Payload
from hsgd.rules.mean import MEAN, MEAN_WITH_INFINITIES
from hsgd.schedule.hierarchy import Group
from hsgd.schedule.numbers import Form

#: The steps that take a chunk to its result, which only the chunk's holders need have.
Reduce = Callable[[ChunkContext], ChunkTask[Any]]
Write = Callable[[ChunkContext, Tensor], object]


def contexts(
    comm: Communicator, plan: ShardPlan, paths: Sequence[Path], form: Form
) -> list[ChunkContext]:
    """Describe each chunk of a plan. ``form`` gives the dtype and device that it travels in."""
    return [
        ChunkContext(at, own, path, Form(own.stop - own.start, form.dtype, form.device), comm.empty)
        for at, (own, path) in enumerate(zip(plan.assignments, paths, strict=True))
    ]


def for_chunks(
    chunks: Iterable[ChunkContext], reduce: Reduce, write: Write, broadcast: bool = True
) -> list[ChunkTask[None]]:
    """Make a task for each chunk: reduce it, pass the result on inside each child, and write it.

    With no ``broadcast``, only the holders write.
    """

    def task(chunk: ChunkContext) -> ChunkTask[None]:
        result = yield from reduce(chunk)
        if broadcast:
            result = yield from chunk.path.inner_broadcast(result, chunk.form)
        if broadcast or chunk.assignment.holds:
            write(chunk, result)

    return [task(chunk) for chunk in chunks]


def plain(
    comm: Communicator,
    groups: Sequence[Group],
    payload: Payload,
    rows: Rows,
    left_out: Collection[int] = (),
    writes: bool = True,
) -> list[ChunkTask[None]]:
    """Make the tasks of a round with no options, for the local workers in ``rows``.

    Each tensor takes the weighted mean of the workers that are not ``left_out``, or one worker's
    values, as its place in the payload says. A member that ``writes`` nothing only contributes.
    """

    def of_kind(number: int, kind: Kind) -> list[ChunkTask[None]]:
        copied, mean = kind.rule == "first", MEAN if kind.rule == "mean" else MEAN_WITH_INFINITIES
        itemsize = max(kind.form.dtype.itemsize, 1 if copied else 4)
        plan = comm.plan(groups[0], kind.form.size, itemsize, copied)
        views = payload.chunks(number, kind.tensors, plan.assignments, 1)
        writer = Writer(rows, len(views) if payload.overlaps else 0)

        def reduce(chunk: ChunkContext) -> ChunkTask[Any]:
            path, form = chunk.path, chunk.form
            if not copied:
                own = views[chunk.at].read(rows, form, chunk.empty)
                own = yield from path.inner_reduce(own, form, mean)
                result = yield from path.mean(own, form, mean)
            elif chunk.assignment.is_root:
                result = path.first(views[chunk.at].read(rows, form, chunk.empty))
            else:
                result = None
            return (yield from path.broadcast(result, form))

        def write(chunk: ChunkContext, result: Tensor) -> None:
            if writes:
                writer.write(views[chunk.at], result)

        silent = set() if copied else set(left_out)
        for group in groups if kind.rule == "one" else ():
            silent.update(sorted(set(group.workers) - silent)[1:])
        paths = comm.paths(groups, plan, itemsize, silent)
        return for_chunks(contexts(comm, plan, paths, kind.form), reduce, write)

    return [task for number, kind in enumerate(payload.kinds) for task in of_kind(number, kind)]
