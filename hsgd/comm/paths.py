"""A chunk's path between ranks, as a series of hops over point-to-point messages or collectives."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor

from hsgd.comm.base import ChunkAssignment, ChunkTask, Mean
from hsgd.comm.collectives import CollectiveHop, Collectives
from hsgd.comm.link import Link
from hsgd.comm.tree import Node
from hsgd.schedule.numbers import Form, sum_dtype

#: A chunk task pauses for this many ticks after it posts a message inside a child.
_INNER_LAG = 2


@dataclass(frozen=True)
class RouteConfig:
    """What the paths of all chunks in one shard plan have in common.

    Attributes:
        me: this worker's number.
        weights: every worker's weight, which is 0 if it is left out.
        one_domain: whether collectives may also run between the tree's children, and not only
            inside each.
        lag: for how many ticks a task pauses after it posts a message between children.
        alike: whether means must round the same on any machine, since more than one worker may
            compute the same mean.
    """

    link: Link
    collectives: Collectives | None
    me: int
    tree: Node
    way: Literal["children", "tiered", "flat"]
    weights: Sequence[float]
    one_domain: bool
    lag: int
    alike: bool

    def weight(self, node: Node) -> float:
        """Return the total weight of the workers under ``node``."""
        return sum(self.weights[worker] for worker in node.workers)

    def is_mixed(self, node: Node) -> bool:
        """Return whether the node's value is a mean of several, which travels in a wider dtype."""
        return sum(self.weights[worker] > 0 for worker in node.workers) > 1


class MessageHop:
    """One tier of a reduce and of the broadcast after it, over point-to-point messages.

    On the way up, the ``sources``, each of which stands for a node of the tree, send to the
    ``roots``. On the way down, a single root answers them all. Several roots each have the result
    already. Where one worker computes a mean and the rest copy it, the members agree to the bit.
    Partial means stay in our own buffers, and never touch the model.
    """

    def __init__(
        self,
        route: RouteConfig,
        sources: dict[int, Node],
        roots: tuple[int, ...],
        lag: int,
        order: Node | None = None,
        may_be_mixed: bool = True,
    ) -> None:
        """Values are added in the order of the tree ``order``, or else in that of ``sources``."""
        self._link, self._lag, me = route.link, lag, route.me
        self._me, self._is_root = me, me in roots
        self._weights = {w: weight for w, n in sources.items() if (weight := route.weight(n))}
        self._mixed = {w for w, node in sources.items() if may_be_mixed and route.is_mixed(node)}
        self._targets = [w for w in roots if w != me and me in self._weights]
        self._senders = [w for w in self._weights if w != me and self._is_root]
        self._receivers = [w for w in sources if w != me and self._is_root]
        self._root = [w for w in roots if not self._is_root and me in sources]
        self._swaps, self._alike = len(roots) > 1, route.alike
        self._order = order or Node((), tuple(Node((worker,)) for worker in sources))

    def gather(self, values: Any, form: Form) -> ChunkTask[dict[int, Tensor]]:
        """Send ``values`` to the roots, and return there each contributor's values by worker.

        They may be views of shared memory, which last only until the task next pauses.
        """
        wide = form._replace(dtype=sum_dtype(form.dtype))
        expected = [(w, wide if w in self._mixed else form) for w in self._senders]
        ticket = self._link.post(values, self._targets, expected)
        yield self._lag
        heard = dict(zip(self._senders, self._link.wait(ticket, borrow=True), strict=True))
        return {w: heard.get(w, values) for w in self._weights if self._is_root}

    def up(self, values: Any, form: Form, mean: Mean) -> ChunkTask[Any]:
        """Reduce: return the sources' weighted mean on a root, and ``None`` elsewhere."""
        parts = yield from self.gather(values, form)
        if len(parts) > 1:
            return self._mean_of(self._order, parts, form, mean)[0]
        lone = next(iter(parts.values()), None)
        return lone if lone is None or lone is values else lone.clone()  # it is only borrowed

    def down(self, values: Any, form: Form) -> ChunkTask[Any]:
        """Broadcast: return the root's ``values`` on every source."""
        if self._is_root and values.dtype != form.dtype and self._receivers:
            values = self._link.scratch.empty(1, form).copy_(values)
        if self._swaps:
            return values
        ticket = self._link.post(values, self._receivers, [(w, form) for w in self._root])
        yield self._lag
        return next(iter(self._link.wait(ticket)), values)

    def _mean_of(
        self, node: Node, parts: dict[int, Tensor], form: Form, mean: Mean
    ) -> tuple[Any, float]:
        """Return the mean of the ``parts`` under ``node``, and their total weight."""
        if not node.children:
            return parts.get(node.workers[0]), self._weights.get(node.workers[0], 0.0)
        result, total, out = None, 0.0, None
        for part, weight in (self._mean_of(child, parts, form, mean) for child in node.children):
            total += weight
            if weight and result is None:
                result = part
            elif weight and result is not None:
                if out is None:
                    out = self._link.scratch.empty(1, form._replace(dtype=sum_dtype(form.dtype)))
                result = mean.blend(result, part, weight / total, out, self._alike)
        return result, total


class RankPath:
    """One chunk's ``Path`` on this rank: some hops inside its child, and one between children."""

    def __init__(self, route: RouteConfig, assignment: ChunkAssignment) -> None:
        tree, collectives, flat = route.tree, route.collectives, route.way == "flat"
        children = [Node((worker,)) for worker in tree.workers] if flat else tree.children
        sources = dict(zip(assignment.holders, children, strict=True))
        roots = assignment.holders if assignment.root is None else (assignment.root,)
        # The flat algorithm adds in the tiered one's order, so that both round alike.
        order, may_be_mixed = tree if flat else None, route.way != "children"
        self._across = MessageHop(route, sources, roots, route.lag, order, may_be_mixed)
        self._top: MessageHop | CollectiveHop = self._across
        if collectives is not None and route.one_domain:
            weights = {holder: route.weight(child) for holder, child in sources.items()}
            self._top = CollectiveHop(
                collectives, tuple(sorted(tree.workers)), weights, assignment.root
            )
        holder, child = _own_source(sources, route.me)
        self._inner = _inner_hops(route, child, holder)

    def inner_reduce(self, values: Tensor, form: Form, mean: Mean) -> ChunkTask[Any]:
        for hop in reversed(self._inner):
            values = yield from hop.up(values, form, mean)
        return values

    def mean(self, values: Any, form: Form, mean: Mean) -> ChunkTask[Any]:
        return self._top.up(values, form, mean)

    def gather(self, wire: Any, form: Form) -> ChunkTask[list[Tensor]]:
        return list((yield from self._across.gather(wire, form)).values())

    def first(self, values: Tensor) -> Tensor:
        return values

    def broadcast(self, values: Any, form: Form) -> ChunkTask[Any]:
        return self._top.down(values, form)

    def inner_broadcast(self, values: Any, form: Form) -> ChunkTask[Tensor]:
        for hop in self._inner:
            values = yield from hop.down(values, form)
        return values


def _inner_hops(route: RouteConfig, node: Node, holder: int) -> list[MessageHop | CollectiveHop]:
    """Return the hops between a child's holder and this rank, from the outermost inward."""
    if route.collectives is not None and node.children:
        weights = {worker: route.weights[worker] for worker in node.workers}
        return [CollectiveHop(route.collectives, tuple(sorted(node.workers)), weights, holder)]
    hops: list[MessageHop | CollectiveHop] = []
    turn = node.workers.index(holder)
    while node.children:
        sources = {
            holder if holder in child.workers else child.workers[turn % len(child.workers)]: child
            for child in node.children
        }
        hops.append(MessageHop(route, sources, (holder,), _INNER_LAG))
        holder, node = _own_source(sources, route.me)
    return hops


def _own_source(sources: dict[int, Node], me: int) -> tuple[int, Node]:
    """Return the worker that sends for the node that ``me`` is in, and that node."""
    return next((sender, node) for sender, node in sources.items() if me in node.workers)
