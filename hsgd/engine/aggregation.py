"""The mean of whole values where levels have an ``aggregate``: level by level, innermost first.

One mean over all workers would let a bad child in, so each level combines its own children.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from hsgd.comm.base import ChunkTask, Communicator, Constraints, ShardPlan
from hsgd.comm.exchange import ChunkContext
from hsgd.engine import tasks
from hsgd.engine.fragment import Fragment
from hsgd.replica import extras
from hsgd.replica.chunks import Chunk, Rows, Writer
from hsgd.replica.payload import Kind, Payload
from hsgd.replica.span import Span
from hsgd.rules.aggregate import MAJORITY_FROM, aggregated, first_in_line, magnitudes, median
from hsgd.schedule.hierarchy import Group
from hsgd.schedule.numbers import BLOCK, Form
from hsgd.schedule.recipes import Aggregate

if TYPE_CHECKING:
    from hsgd.engine.state import RuleState

#: Makes a chunk's result, at its root, of the rows that the contributors have sent.
Combine = Callable[[ChunkContext, list[Tensor]], Tensor]
#: Gives a group's fragments if this process has their anchors for the present model, or else none.
Anchors = Callable[[Group], Sequence[Fragment]]
_COPIED = "one", "first"


class Values(NamedTuple):
    """What is to be combined, in place.

    Attributes:
        payload: the tensors.
        workers: the local workers, in the order of the tensors' rows.
        left_out: the workers that contribute nothing, but get the result.
        anchors: given if the payload is the model's. Without it, no tensor has an anchor.
    """

    payload: Payload
    workers: Sequence[int]
    left_out: Collection[int] = ()
    anchors: Anchors | None = None


def combine(
    comm: Communicator,
    group: Group,
    aggregates: Mapping[int, Aggregate],
    values: Values,
    first_level: int = 0,
) -> None:
    """Give all members of a group the same values. It follows that group's handshake.

    ``aggregates`` has those of the levels, by number. The other levels take the weighted mean.
    Inside the children of ``first_level``, the values must be equal already.
    """
    row_of = {worker: row for row, worker in enumerate(values.workers)}
    local = [worker for worker in group.workers if worker in row_of]
    for level in range(first_level, group.level + 1):
        inner = dict.fromkeys(comm.hierarchy.group_of(worker, level) for worker in local)
        groups = [group] if level == group.level else list(inner)
        # A group with no contributor gets its values from a level further out.
        groups = [own for own in groups if not set(own.workers).issubset(values.left_out)]
        if level in aggregates:
            for own in groups:
                GroupAggregation(comm, own, aggregates[level], values).run()
        elif groups and (level == group.level or level + 1 in aggregates):
            rows = Rows(sorted(row_of[w] for own in groups for w in own.workers if w in row_of))
            comm.stream(tasks.plain(comm, groups, values.payload, rows, values.left_out))


def anchors_in(state: RuleState | None, level: int) -> Anchors | None:
    """Give access to the anchors, if a mean at this level must take any aggregate."""
    if state is None or all(at > level for at in state.context.aggregates(state.hierarchy)):
        return None

    def fragments(group: Group) -> Sequence[Fragment]:
        state.in_flight.wait(group)  # It may still be writing its anchor.
        # Until the next step, the state has not followed weights that were loaded or reshaped.
        is_current = state.started and state.fits()
        if is_current and state.expected is not None:
            is_current = state.expected == state.checksum()
        return state.groups[group].fragments if is_current else ()

    return fragments


def with_roots(comm: Communicator, plan: ShardPlan) -> ShardPlan:
    """Let one holder compute each chunk where two would, so that all end identical to the bit."""
    chunks = list(plan.assignments)
    for at, chunk in enumerate(chunks):
        if chunk.root is None:
            root = chunk.holders[at % len(chunk.holders)]
            chunks[at] = chunk._replace(root=root, is_root=root in comm.local_workers)
    return plan._replace(assignments=chunks)


def at_root(chunk: ChunkContext, own: Tensor | None, make: Combine) -> ChunkTask[Any]:
    """Send the contributors' values to the chunk's root, and return there what it makes of them."""
    heard = yield from chunk.path.gather(own, chunk.form)
    return make(chunk, heard) if chunk.assignment.is_root else None


class GroupAggregation:
    """One group's aggregate of its children, inside each of which the members are equal already."""

    def __init__(
        self, comm: Communicator, group: Group, aggregate: Aggregate, values: Values
    ) -> None:
        self._comm, self._group, self._aggregate, self._values = comm, group, aggregate, values
        self._row_of = {worker: row for row, worker in enumerate(values.workers)}
        self._members = self._rows(group.workers)
        children = comm.hierarchy.children(group)
        counted = ([w for w in child if w not in values.left_out] for child in children)
        weights = [sum(comm.weights[worker] for worker in child) for child in counted]
        self._children = [child for child, weight in zip(children, weights, strict=True) if weight]
        self._shares = [weight / sum(weights) for weight in weights if weight]

    def run(self) -> None:
        """Combine the values, and write the result to all members."""
        payload, fragments = self._values.payload, self._agreed_fragments()
        rest = extras.as_payload(payload.buffers) if fragments else payload
        giver = self._giver(rest)
        all_tasks = [task for fragment in fragments for task in self._from_anchor(fragment)]
        for number, kind in enumerate(rest.kinds):
            all_tasks += self._without_anchor(rest, number, kind, giver) if kind.form.size else []
        self._comm.stream(all_tasks)

    def _agreed_fragments(self) -> Sequence[Fragment]:
        """Return the group's fragments, if the aggregate needs an anchor and all have the same."""
        if self._values.anchors is None or self._aggregate is median:
            return ()
        fragments = self._values.anchors(self._group)
        own = [fragment.anchor_checksum for fragment in fragments]
        heard = self._comm.gather(self._group, own)
        return fragments if all(theirs == own for theirs in heard) else ()

    def _giver(self, payload: Payload) -> Sequence[int]:
        """Choose the child whose values the copied buffers take."""
        copied = [*payload.one, *payload.first]
        if not copied or len(self._children) < MAJORITY_FROM:
            return self._children[0]
        firsts = [child[0] for child in self._children]
        own = [magnitudes([rows[row] for rows in copied]) for row in self._rows(firsts).rows]
        heard = self._comm.gather(self._group, own)
        return self._children[first_in_line([child for process in heard for child in process])]

    def _from_anchor(self, fragment: Fragment) -> list[ChunkTask[None]]:
        payload, span = self._values.payload, fragment.span
        moving = {id(tensor) for tensor in payload.mean}
        slots = {slot for slot in span.tensors if id(payload.parameters[slot]) not in moving}
        resting = span.parts_of(slots, fragment.plan.assignments)

        def make(chunk: ChunkContext, heard: list[Tensor]) -> Tensor:
            anchor, pieces = fragment.anchor_at(chunk.at), fragment.codings[chunk.at].pieces
            result = aggregated(self._aggregate, heard, self._shares, anchor, pieces)
            for part in resting.get(chunk.at, ()):  # These are the same on all, and must stay.
                result[:, part] = heard[0][:1, part]
            return result

        form = fragment.form._replace(dtype=span.exact_dtype(payload.parameters))
        return self._tasks(fragment.plan, form, fragment.views(), self._children, make)

    def _without_anchor(
        self, payload: Payload, number: int, kind: Kind, giver: Sequence[int]
    ) -> list[ChunkTask[None]]:
        comm, span = self._comm, Span(kind.tensors, range(len(kind.tensors)))
        form, by_pieces = kind.form._replace(size=span.size), Constraints(cuts=span.piece_starts())
        plan = comm.plan_state(comm.hierarchy, self._group, form, by_pieces, None)
        views = payload.chunks(number, kind.tensors, plan.assignments, BLOCK)

        def make(chunk: ChunkContext, heard: list[Tensor]) -> Tensor:
            if kind.rule in _COPIED:
                return heard[0].clone()  # It may be borrowed.
            pieces = span.pieces_in(chunk.assignment.start, chunk.assignment.stop)
            return aggregated(self._aggregate, heard, self._shares, pieces=pieces)

        senders = [giver] if kind.rule in _COPIED else self._children
        return self._tasks(plan, form, views, senders, make)

    def _tasks(
        self,
        plan: ShardPlan,
        form: Form,
        views: Sequence[Chunk],
        children: Sequence[Sequence[int]],
        make: Combine,
    ) -> list[ChunkTask[None]]:
        """Make a task for each chunk, to which these ``children`` contribute."""
        comm, plan = self._comm, with_roots(self._comm, plan)
        silent = set(self._group.workers).difference(*children)
        paths = comm.paths([self._group], plan, form.dtype.itemsize, silent)
        senders = Rows([row for child in children for row in self._rows(child).rows[:1]])
        writer = Writer(self._members, len(views) * self._values.payload.overlaps)

        def reduce(chunk: ChunkContext) -> ChunkTask[Any]:
            sends = chunk.assignment.holds and len(senders)
            own = views[chunk.at].read(senders, chunk.form, chunk.empty) if sends else None
            result = yield from at_root(chunk, own, make)
            del own
            return (yield from chunk.path.broadcast(result, chunk.form))

        def write(chunk: ChunkContext, result: Tensor) -> None:
            writer.write(views[chunk.at], result)

        return tasks.for_chunks(tasks.contexts(comm, plan, paths, form), reduce, write)

    def _rows(self, workers: Sequence[int]) -> Rows:
        return Rows([self._row_of[worker] for worker in workers if worker in self._row_of])
