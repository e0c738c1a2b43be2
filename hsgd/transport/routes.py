"""The path of one bucket: up a tree to the worker that owns it, and back down.

Each group is represented by one member, which may change from bucket to bucket to share the work.
Whatever the groups' sizes, a bucket crosses each link once in each direction.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from hsgd.hierarchy import Group, Hierarchy

#: Larger groups are reduced in several hops, so that no worker holds many buckets at once.
MAX_FAN_IN = 16


@dataclass(frozen=True)
class Node:
    """A worker (no children) or a set of workers. All leaves are equally deep."""

    workers: tuple[int, ...]
    weight: float
    children: tuple[Node, ...] = ()

    @cached_property
    def height(self) -> int:
        return 1 + self.children[0].height if self.children else 0

    @cached_property
    def fan_in(self) -> int:
        return max([len(self.children), *(child.fan_in for child in self.children)])

    @cached_property
    def contributors(self) -> int:
        """How many of its workers have any weight."""
        return sum(c.contributors for c in self.children) if self.children else int(self.weight > 0)

    def representative(self, turn: int) -> int:
        if not self.children:
            return self.workers[0]
        inner_turn, position = divmod(turn, len(self.children))
        return self.children[position].representative(inner_turn)


@dataclass(frozen=True)
class Hop:
    """One worker's part in one tier of a route. It sends up, or collects, or does neither."""

    parent: int | None = None
    #: Whose values are collected, this worker's among them.
    sources: tuple[int, ...] = ()
    #: The sources that stand for one worker only, and so send its tensor in its own dtype.
    unmixed: frozenset[int] = frozenset()
    #: (into, other, other's share of the two): the steps that leave the mean in ``sources[0]``.
    merges: tuple[tuple[int, int, float], ...] = ()
    #: Those with no weight. They send nothing up, and the mean is left in the first other source.
    silent: frozenset[int] = frozenset()


def build_tree(hierarchy: Hierarchy, weights: Sequence[float], group: Group) -> Node:
    """The group's tree: its inner levels and, inside the innermost, its hosts."""
    nodes = [Node((worker,), weights[worker]) for worker in group.workers]
    if hierarchy.hosts is not None:
        hosts = hierarchy.hosts
        nodes = _merge(nodes, [(hierarchy.group_of(w, 0).index, hosts[w]) for w in group.workers])
    for level in range(group.level + 1):
        nodes = _merge(nodes, [hierarchy.group_of(node.workers[0], level).index for node in nodes])
    return nodes[0]


def _merge(nodes: list[Node], keys: Sequence[Hashable]) -> list[Node]:
    """Join the nodes that share a key. A tier that would join nothing is left out."""
    siblings: dict[Hashable, list[Node]] = {}
    for node, key in zip(nodes, keys, strict=True):
        siblings.setdefault(key, []).append(node)
    if len(siblings) == len(nodes):
        return nodes
    parents, parent_keys = [], []
    for key, family in siblings.items():
        size = math.ceil(len(family) / math.ceil(len(family) / MAX_FAN_IN))
        for start in range(0, len(family), size):
            children = tuple(family[start : start + size])
            workers = tuple(worker for child in children for worker in child.workers)
            parents.append(Node(workers, sum(child.weight for child in children), children))
            parent_keys.append(key)
    return _merge(parents, parent_keys)


class Routes:
    """One worker's hops, upward, for every bucket. Turn 0 is owned by the group's first worker."""

    def __init__(self, tree: Node, worker: int, flat: bool, workers_per_stream: int) -> None:
        """One worker in ``workers_per_stream`` takes turns at representing its site."""
        self.worker = worker
        self.tiers = 1 if flat else tree.height
        self.fan_in = len(tree.workers) if flat else tree.fan_in
        largest = max((len(child.workers) for child in tree.children), default=1)
        streams = math.ceil(largest / (1 if flat else workers_per_stream))
        self._cycle = max(len(tree.children), 1) * streams
        self._tree = tree
        self._plan = self._flat if flat else self._tiered
        self._known: dict[int, tuple[Hop, ...]] = {}

    def hops(self, turn: int) -> tuple[Hop, ...]:
        turn %= self._cycle
        if turn not in self._known:
            self._known[turn] = self._plan(turn)
        return self._known[turn]

    def _tiered(self, turn: int) -> tuple[Hop, ...]:
        hops, node = [], self._tree
        while node.children:
            collector = node.representative(turn)
            turn //= len(node.children)
            sources = tuple(child.representative(turn) for child in node.children)
            pairs = list(zip(sources, node.children, strict=True))
            silent = frozenset(source for source, child in pairs if not child.contributors)
            if collector == self.worker:
                unmixed = frozenset(source for source, child in pairs if child.contributors == 1)
                hops.append(Hop(None, sources, unmixed, tuple(_merges(node, sources)), silent))
            else:
                hops.append(Hop(collector if self.worker in sources else None, silent=silent))
            node = next(child for child in node.children if self.worker in child.workers)
        return tuple(reversed(hops))

    def _flat(self, turn: int) -> tuple[Hop, ...]:
        workers = self._tree.workers
        owner = self._tree.representative(turn)
        if owner != self.worker:
            return (Hop(parent=owner),)
        return (Hop(None, workers, frozenset(workers), tuple(_all_merges(self._tree))),)


def _merges(node: Node, holders: Sequence[int]) -> list[tuple[int, int, float]]:
    heard = [(h, c.weight) for h, c in zip(holders, node.children, strict=True) if c.contributors]
    totals = list(accumulate(weight for _, weight in heard))
    return [(heard[0][0], h, weight / totals[at]) for at, (h, weight) in enumerate(heard) if at]


def _all_merges(node: Node) -> list[tuple[int, int, float]]:
    """The whole tree's arithmetic in the tiered order, so that both algorithms round alike."""
    if not node.children:
        return []
    inner = [merge for child in node.children for merge in _all_merges(child)]
    return inner + _merges(node, [child.workers[0] for child in node.children])
