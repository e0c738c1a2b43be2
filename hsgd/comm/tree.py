"""A group as a tree, whose tiers are its inner levels and, inside the innermost, its hosts.

A chunk goes up such a tree and back down, so whatever the groups' sizes, it crosses each link once
in each direction.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property

from hsgd.schedule.hierarchy import Group, Hierarchy

#: Larger groups are reduced in several hops, so that no worker holds many chunks at once.
MAX_FAN_IN = 16


@dataclass(frozen=True)
class Node:
    """A set of workers, or one worker if it has no children. All leaves are equally deep."""

    workers: tuple[int, ...]
    children: tuple[Node, ...] = ()

    @cached_property
    def height(self) -> int:
        """The number of hops from a leaf up to this node."""
        return 1 + self.children[0].height if self.children else 0

    @cached_property
    def fan_in(self) -> int:
        """The most children that this node, or any below it, has."""
        return max([len(self.children), *(child.fan_in for child in self.children)])


def build_tree(hierarchy: Hierarchy, group: Group, by_children: bool, fan_in: int) -> Node:
    """Build a group's tree, adding tiers where a node would have more than ``fan_in`` children.

    With ``by_children``, the top node's children are exactly the group's, however many or few.
    """
    nodes = [Node((worker,)) for worker in group.workers]
    inner_levels = range(group.level + (not by_children))
    if hierarchy.hosts is not None and inner_levels:
        hosts = hierarchy.hosts
        keys = [(hierarchy.group_of(worker, 0).index, hosts[worker]) for worker in group.workers]
        nodes = _merge(nodes, keys, fan_in)
    for level in inner_levels:
        indices = [hierarchy.group_of(node.workers[0], level).index for node in nodes]
        nodes = _merge(nodes, indices, fan_in)
    return _joined(nodes) if by_children or not nodes[0].children else nodes[0]


def _joined(nodes: Sequence[Node]) -> Node:
    return Node(tuple(worker for node in nodes for worker in node.workers), tuple(nodes))


def _merge(nodes: list[Node], keys: Sequence[Hashable], fan_in: int) -> list[Node]:
    """Join the nodes that share a key. A tier that would join nothing is left out."""
    siblings: dict[Hashable, list[Node]] = {}
    for node, key in zip(nodes, keys, strict=True):
        siblings.setdefault(key, []).append(node)
    if len(siblings) == len(nodes):
        return nodes
    parents, parent_keys = [], []
    for key, family in siblings.items():
        size = math.ceil(len(family) / math.ceil(len(family) / fan_in))
        for start in range(0, len(family), size):
            parents.append(_joined(family[start : start + size]))
            parent_keys.append(key)
    return _merge(parents, parent_keys, fan_in)
