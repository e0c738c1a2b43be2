"""A chunk's path between ranks: hops of point-to-point messages, or of collectives."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from hsgd.comm.base import ChunkAssignment, ChunkTask, Form, Mean
from hsgd.comm.collectives import CollectiveHop, Collectives
from hsgd.comm.link import Link
from hsgd.comm.tree import Node
from hsgd.schedule.numbers import sum_dtype

#: For how many ticks a message inside a child may be under way.
_NEAR_LAG = 2


@dataclass(frozen=True)
class RouteConfig:
    """What the paths of one deal have in common."""

    link: Link
    collectives: Collectives | None
    me: int
    tree: Node
    way: str
    #: Of every worker; 0 if it is left out.
    weights: Sequence[float]
    #: Whether collectives may also join the tree's children.
    one_domain: bool
    lag: int
    #: Whether to round alike on any machine, since more than one worker may take the same mean.
    alike: bool

    def weight(self, node: Node) -> float:
        return sum(self.weights[worker] for worker in node.workers)

    def is_mixed(self, node: Node) -> bool:
        """Whether its value is a mean of several, and so travels in a wider dtype."""
        return sum(self.weights[worker] > 0 for worker in node.workers) > 1


class MessageHop:
    """Up, the ``sources`` send to the ``collectors``; down, the one collector answers them all.

    One worker computes each mean and the rest copy it, so members agree to the bit. Partial means
    stay in our own buffers.
    """

    def __init__(
        self,
        route: RouteConfig,
        sources: dict[int, Node],
        collectors: tuple[int, ...],
        lag: int,
        shape: Node | None = None,
        may_be_mixed: bool = True,
    ) -> None:
        """``shape`` orders the arithmetic, if that is not the sources' own order."""
        self._link, self._lag, me = route.link, lag, route.me
        self._me, self._collects = me, me in collectors
        self._weights = {w: weight for w, n in sources.items() if (weight := route.weight(n))}
        self._mixed = {w for w, node in sources.items() if may_be_mixed and route.is_mixed(node)}
        self._targets = [w for w in collectors if w != me and me in self._weights]
        self._senders = [w for w in self._weights if w != me and self._collects]
        self._followers = [w for w in sources if w != me and self._collects]
        self._leader = [w for w in collectors if not self._collects and me in sources]
        self._swaps, self._alike = len(collectors) > 1, route.alike
        self._shape = shape or Node((), tuple(Node((worker,)) for worker in sources))

    def gather(self, values: Any, form: Form) -> ChunkTask[dict[int, Tensor]]:
        wide = form._replace(dtype=sum_dtype(form.dtype))
        expected = [(w, wide if w in self._mixed else form) for w in self._senders]
        ticket = self._link.post(values, self._targets, expected)
        yield self._lag
        heard = dict(zip(self._senders, self._link.wait(ticket, borrow=True), strict=True))
        return {w: heard.get(w, values) for w in self._weights if self._collects}

    def up(self, values: Any, form: Form, mean: Mean) -> ChunkTask[Any]:
        parts = yield from self.gather(values, form)
        if len(parts) > 1:
            return self._merged(self._shape, parts, form, mean)[0]
        lone = next(iter(parts.values()), None)
        return lone if lone is None or lone is values else lone.clone()  # it is only borrowed

    def down(self, values: Any, form: Form) -> ChunkTask[Any]:
        if self._collects and values.dtype != form.dtype and self._followers:
            values = self._link.scratch.empty(1, form).copy_(values)
        if self._swaps:
            return values
        ticket = self._link.post(values, self._followers, [(w, form) for w in self._leader])
        yield self._lag
        return next(iter(self._link.wait(ticket)), values)

    def _merged(
        self, node: Node, parts: dict[int, Tensor], form: Form, mean: Mean
    ) -> tuple[Any, float]:
        """The mean of a node, and its weight."""
        if not node.children:
            return parts.get(node.workers[0]), self._weights.get(node.workers[0], 0.0)
        result, total, out = None, 0.0, None
        for part, weight in (self._merged(child, parts, form, mean) for child in node.children):
            total += weight
            if weight and result is None:
                result = part
            elif weight and result is not None:
                if out is None:
                    out = self._link.scratch.empty(1, form._replace(dtype=sum_dtype(form.dtype)))
                result = mean.blend(result, part, weight / total, out, self._alike)
        return result, total


class RankPath:
    """``Path`` for one rank."""

    def __init__(self, route: RouteConfig, assignment: ChunkAssignment) -> None:
        tree, collectives, flat = route.tree, route.collectives, route.way == "flat"
        children = [Node((worker,)) for worker in tree.workers] if flat else tree.children
        sources = dict(zip(assignment.holders, children, strict=True))
        collectors = assignment.holders if assignment.root is None else (assignment.root,)
        # The flat algorithm adds in the tiered one's order, so that both round alike.
        setting = route.lag, tree if flat else None, route.way != "children"
        self._across = MessageHop(route, sources, collectors, *setting)
        self._top: MessageHop | CollectiveHop = self._across
        if collectives is not None and route.one_domain:
            weights = {holder: route.weight(child) for holder, child in sources.items()}
            self._top = CollectiveHop(
                collectives, tuple(sorted(tree.workers)), weights, assignment.root
            )
        holder, child = next(each for each in sources.items() if route.me in each[1].workers)
        #: From the child inward.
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
        hops.append(MessageHop(route, sources, (holder,), _NEAR_LAG))
        holder, node = next(each for each in sources.items() if route.me in each[1].workers)
    return hops
