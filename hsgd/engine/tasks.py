"""What happens to one chunk: read, subtract the anchor, encode, exchange, sum, outer step, write.

Each rule below takes a chunk from the members to its keepers' result. They are generators, which
all members run alike whatever their part.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hsgd.comm.base import ChunkAssignment, ChunkTask, Communicator, Form, Path, ShardPlan
from hsgd.engine.fragment import Fragment
from hsgd.replica.chunks import Rows, Writer
from hsgd.replica.payload import Kind, Payload
from hsgd.rules.codecs import Coder, cleared
from hsgd.rules.mean import MEAN, MEAN_WITH_INFINITIES
from hsgd.rules.residual import Residual
from hsgd.schedule.hierarchy import Group


class ChunkContext(NamedTuple):
    """One chunk on its way."""

    at: int
    assignment: ChunkAssignment
    path: Path
    form: Form
    empty: Callable[[int, Form], Tensor]

    @property
    def part(self) -> slice:
        return slice(self.assignment.start, self.assignment.stop)


class Contributors(NamedTuple):
    """The children that take part in a mean."""

    shares: Sequence[float]
    #: Their positions among the local children.
    local: Rows
    #: The members of the other children.
    left_out: Collection[int]


#: By chunk, stretches of it.
Parts = Mapping[int, Sequence[slice]]
Read = Callable[[ChunkContext], Tensor]
Write = Callable[[ChunkContext, Tensor], object]
Rule = Callable[[ChunkContext], ChunkTask[Any]]
#: Takes an outer step that has waited, the first time that it is called.
Settle = Callable[[], None]
#: Puts the children's combined change in a tensor, or adds it onto that.
Combine = Callable[[Tensor, bool], Tensor]
_Means = Sequence[tuple[slice, Tensor]]


def tasks(
    comm: Communicator,
    plan: ShardPlan,
    paths: Sequence[Path],
    form: Form,
    rule: Rule,
    write: Write,
    share: bool = True,
    skipped: Collection[int] = (),
) -> list[ChunkTask[None]]:
    """Unless they ``share`` it, only keepers write the result."""

    def task(at: int, assignment: ChunkAssignment) -> ChunkTask[None]:
        ctx = ChunkContext(
            at,
            assignment,
            paths[at],
            form._replace(size=assignment.stop - assignment.start),
            comm.empty,
        )
        result = yield from rule(ctx)
        if share:
            result = yield from ctx.path.inner_broadcast(result, ctx.form)
        if share or assignment.holds:
            write(ctx, result)

    return [
        task(at, assignment) for at, assignment in enumerate(plan.assignments) if at not in skipped
    ]


def plain(
    comm: Communicator,
    groups: Sequence[Group],
    payload: Payload,
    rows: Rows,
    left_out: Collection[int] = (),
    writes: bool = True,
) -> list[ChunkTask[None]]:
    """With no rule switched on: the weighted mean of the workers, or the first one's values."""

    def of_kind(number: int, kind: Kind) -> list[ChunkTask[None]]:
        copied, mean = kind.rule == "first", MEAN if kind.rule == "mean" else MEAN_WITH_INFINITIES
        itemsize = max(kind.form.dtype.itemsize, 1 if copied else 4)
        plan = comm.plan(groups[0], kind.form.size, itemsize, copied)
        chunks = payload.chunks(number, kind.tensors, plan.assignments, 1)
        writer = Writer(rows, len(chunks) if payload.overlaps else 0)

        def rule(ctx: ChunkContext) -> ChunkTask[Any]:
            if copied:
                own = (
                    chunks[ctx.at].read(rows, ctx.form, ctx.empty)
                    if ctx.assignment.is_root
                    else None
                )
                result = ctx.path.first(own)
            else:
                own = chunks[ctx.at].read(rows, ctx.form, ctx.empty)
                own = yield from ctx.path.inner_reduce(own, ctx.form, mean)
                result = yield from ctx.path.mean(own, ctx.form, mean)
            return (yield from ctx.path.broadcast(result, ctx.form))

        def write(ctx: ChunkContext, result: Tensor) -> None:
            if writes:
                writer.write(chunks[ctx.at], result)

        silent = set() if copied else set(left_out)
        for group in groups if kind.rule == "one" else ():
            silent.update(sorted(set(group.workers) - silent)[1:])
        paths = comm.paths(groups, plan, itemsize, silent)
        return tasks(comm, plan, paths, kind.form, rule, write)

    return [each for number, kind in enumerate(payload.kinds) for each in of_kind(number, kind)]


def exact(
    fragment: Fragment, read: Read, plainly: bool, frozen: Parts, settle: Settle, ctx: ChunkContext
) -> ChunkTask[Any]:
    """The children's mean, or an outer step towards it. ``plainly``, it becomes the anchor."""
    result = yield from ctx.path.mean(read(ctx) if ctx.assignment.holds else None, ctx.form, MEAN)
    if fragment.outer is not None and not plainly:
        means = [
            (part, result[:, part].clone())
            for part in frozen.get(ctx.at, ())
            if ctx.assignment.is_root
        ]
        if ctx.assignment.is_root:
            room = ctx.empty(1, _wide(fragment, ctx))
            _hand_in(fragment, ctx, torch.sub(fragment.anchor_at(ctx.at), result, out=room), means)
            del room
        del result  # while it waits
        result = yield from _stepped(fragment, ctx, means, settle)
    result = yield from ctx.path.broadcast(result, ctx.form)
    if plainly and ctx.at in fragment.held:
        fragment.anchor_at(ctx.at).copy_(result.to(ctx.form.dtype))
    return result


def coded(
    fragment: Fragment,
    read: Read,
    contributors: Contributors,
    frozen: Parts,
    settle: Settle,
    ctx: ChunkContext,
) -> ChunkTask[Any]:
    """Each child sends its pseudo-gradient plus its residual, and moves its own anchor."""
    coding, still = fragment.coding, frozen.get(ctx.at, ())
    assert coding is not None
    wire, left = encoded(fragment, read, contributors.local, still, ctx)
    setting = contributors.shares, fragment.mean_residual, coding.combined, still
    exchange = _exchange(fragment, ctx, wire, *setting)
    del wire
    result = yield from applied(fragment, (yield from exchange), still, settle, ctx)
    return result if left is None else left.add_(result)


def applied(
    fragment: Fragment, combine: Combine, still: Sequence[slice], settle: Settle, ctx: ChunkContext
) -> ChunkTask[Any]:
    """At the keepers, the anchor after the children's combined change."""
    result, means = fragment.anchor_at(ctx.at) if ctx.assignment.holds else None, []
    if result is not None and fragment.outer is None:
        combine(result, True)
    elif result is not None:
        change = combine(ctx.empty(1, _wide(fragment, ctx)), False)
        means = [(part, result[:, part] + change[:, part]) for part in still]
        _hand_in(fragment, ctx, change.neg_(), means)
        del change, combine  # while it waits
    if fragment.outer is not None:
        result = yield from _stepped(fragment, ctx, means, settle)
    return result


def drift_gains(
    fragment: Fragment,
    read: Read,
    inner: Sequence[Path],
    active: Contributors,
    total_share: float,
    children: int,
    ctx: ChunkContext,
) -> ChunkTask[Any]:
    """For each local child that is ``active``, the group's mean gradient less its own.

    The gains must add up to zero, or the terms would move the optimum. So a child subtracts what
    the others heard of it, and the mean's residual is carried in the whole group's weight.
    """
    rows, sends = active.local, ctx.assignment.holds and len(active.local)
    own = yield from inner[ctx.at].inner_reduce(read(ctx), ctx.form, MEAN)
    if fragment.coding is None:
        mean = yield from ctx.path.mean(own, ctx.form, MEAN)
        mean = yield from ctx.path.broadcast(mean, ctx.form)
        own = rows.of(own) if sends else None
    else:
        coder, wire = fragment.coding.coders[ctx.at], None
        if sends:
            wire = coder.encode(rows.of(own).clone(), ctx.empty(len(rows), _coded(coder, ctx)))
            own = coder.decode(wire, ctx.form.dtype)
        weighted = [total_share * each for each in active.shares]
        setting = weighted, fragment.drift_residual, lambda _, *given: coder.total(*given)
        combine = yield from _exchange(fragment, ctx, wire, *setting)
        mean = sends and combine(ctx.empty(1, ctx.form), False).div_(total_share)
    gains = ctx.empty(children, ctx.form).zero_() if ctx.assignment.holds else None
    if gains is not None and sends:
        rows.put(gains, mean - own)
    return gains


def filling(
    comm: Communicator, group: Group, fragment: Fragment, rule: Rule, whole: Tensor
) -> list[ChunkTask[None]]:
    """Put what ``rule`` gives each keeper into ``whole``, on all members of its child."""
    paths = comm.paths([group], fragment.plan, fragment.span.dtype.itemsize)

    def write(ctx: ChunkContext, values: Tensor) -> None:
        whole[:, ctx.part] = values

    return tasks(comm, fragment.plan, paths, fragment.form, rule, write)


def encoded(
    fragment: Fragment, read: Read, rows: Rows, frozen: Sequence[slice], ctx: ChunkContext
) -> tuple[Tensor | None, Tensor | None]:
    """What these local children send; and the residual of all, if it stays in the model."""
    if not ctx.assignment.holds or not len(rows):
        return None, None
    assert fragment.coding is not None
    coder, residual, wide = fragment.coding.coders[ctx.at], fragment.residual, _wide(fragment, ctx)
    if residual is None:
        every = ctx.empty(fragment.rows, wide).zero_()
    else:
        room = ctx.empty(1, wide) if residual.narrow else None
        every = cleared(residual.read(fragment.held[ctx.at], room), frozen)
    own, values = rows.of(every), rows.of(read(ctx._replace(form=wide)))
    wire = ctx.empty(len(rows), _coded(coder, ctx))
    coder.encode(own, wire, values, fragment.anchor_at(ctx.at))
    rows.put(every, own)
    cleared(every, frozen)
    if residual is not None:
        residual.write(fragment.held[ctx.at], every)
    return wire, every if fragment.level.residual_in_model else None


def _exchange(
    fragment: Fragment,
    ctx: ChunkContext,
    wire: Tensor | None,
    shares: Sequence[float],
    residual: Residual | None,
    combined: Callable[..., Tensor],
    frozen: Sequence[slice] = (),
) -> ChunkTask[Combine]:
    """At the keepers, what gives the ``combined`` changes.

    Two children swap their messages. With more, that traffic would grow with their number, so the
    owner combines them and compresses that again, with a residual of its own.
    """
    assert fragment.coding is not None
    coder, wide = fragment.coding.coders[ctx.at], _wide(fragment, ctx)
    wires = yield from ctx.path.gather(wire, form := _coded(coder, ctx))
    if ctx.assignment.root is None:
        return functools.partial(combined, ctx.at, wires, shares)
    if ctx.assignment.is_root:
        change = combined(ctx.at, wires, shares, ctx.empty(1, wide))
        owed = residual.read(fragment.owned[ctx.at]) if residual else ctx.empty(1, wide).zero_()
        wire = coder.encode(cleared(owed, frozen), ctx.empty(1, form), change)
    return functools.partial(coder.total, [(yield from ctx.path.broadcast(wire, form))], [1.0])


def _hand_in(fragment: Fragment, ctx: ChunkContext, gradient: Tensor, means: _Means) -> None:
    assert fragment.outer is not None
    cleared(gradient, [part for part, _ in means])
    fragment.outer.step(fragment.held[ctx.at].start, gradient[0])


def _stepped(
    fragment: Fragment, ctx: ChunkContext, means: _Means, settle: Settle
) -> ChunkTask[Any]:
    """The new anchor, at its holders. Frozen parts take their ``means`` instead."""
    assert fragment.outer is not None
    if fragment.outer.waits:  # for the last chunk
        yield len(fragment.plan.assignments)
        settle()
    for part, mean in means:
        fragment.anchor_at(ctx.at)[:, part] = mean
    return fragment.anchor_at(ctx.at) if ctx.at in fragment.held else None


def _wide(fragment: Fragment, ctx: ChunkContext) -> Form:
    return ctx.form._replace(dtype=fragment.span.dtype)


def _coded(coder: Coder, ctx: ChunkContext) -> Form:
    return Form(coder.bytes_for(ctx.form.size), torch.uint8, ctx.form.device)
