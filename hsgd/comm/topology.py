"""How a rank reaches the members of one of its groups, and which shard plan suits that."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import Any

import torch

from hsgd.comm import shard_plans
from hsgd.comm.base import Path, ShardPlan
from hsgd.comm.connection import Connection
from hsgd.comm.options import TransportOptions
from hsgd.comm.pacing import Pacing
from hsgd.comm.tree import MAX_FAN_IN, build_tree
from hsgd.schedule.hierarchy import Group, Hierarchy
from hsgd.schedule.level import Level

_MOST_KEPT = 8


class Topology:
    """What this rank knows of the links inside one of its groups.

    Where collectives are available, they run inside a *collective domain*, and messages connect the
    domains. By default, a domain is a host, or a group of any level but the outermost.

    Attributes:
        trees: the group's tree for plain rounds, and its tree for rounds in which each child sends
            as one.
        is_remote: whether some member cannot be reached through shared memory.
        one_domain: whether the whole group is a single collective domain.
        has_choice: whether ``pacing`` may choose between the tiered and the flat algorithm.
    """

    def __init__(
        self, hierarchy: Hierarchy, group: Group, connection: Connection, options: TransportOptions
    ) -> None:
        self._me, self._options = connection.worker, options
        self._backend = connection.collectives and connection.collectives.name
        fan_in = len(group.workers) if self._backend else MAX_FAN_IN
        self.trees = tuple(
            build_tree(hierarchy, group, by_children, fan_in) for by_children in (False, True)
        )
        near = connection.link.neighbours.peers if connection.link.neighbours else []
        self._near = set(near).intersection(group.workers)
        self.is_remote = len(self._near) < len(group.workers) - 1
        one_host = len({hierarchy.hosts[w] for w in group.workers} if hierarchy.hosts else ()) <= 1
        asked, inner = options.algorithm, group != hierarchy.everyone
        self.one_domain = bool(self._backend) and (
            one_host or asked == "flat" or (inner and asked == "auto")
        )
        one_hop = self.trees[0].height == 1 and not self._backend  # the two are then the same
        self.has_choice = asked == "auto" and not self.one_domain and not one_hop
        flat = self.one_domain or asked == "flat" or (one_hop and asked == "auto")
        too_many = len(group.workers) > 2 * MAX_FAN_IN and not self._backend
        self.pacing = Pacing(flat, settled=not self.has_choice or too_many)
        self._plans: dict[tuple[int, int, bool, bool], ShardPlan] = {}
        self.recent_paths: deque[tuple[Any, Sequence[Path]]] = deque(maxlen=_MOST_KEPT)

    def plan(self, size: int, itemsize: int, to_first: bool, may_be_flat: bool) -> ShardPlan:
        """Shard ``size`` values that have no state, for the algorithm that is now in use."""
        key = size, itemsize, to_first, self.one_domain or (self.pacing.flat and may_be_flat)
        if key not in self._plans:
            if len(self._plans) >= _MOST_KEPT:
                self._plans.clear()
            self._plans[key] = self._new_plan(*key)
        return self._plans[key]

    def _new_plan(self, size: int, itemsize: int, to_first: bool, flat: bool) -> ShardPlan:
        tree = self.trees[0]
        usual = shard_plans.chunk_bytes(size * itemsize, tree, flat, large=bool(self._backend))
        cuts = shard_plans.cut_plain(size, (self._options.bucket_bytes or usual) // itemsize)
        if flat and self._backend:
            return shard_plans.to_all(tree, self._me, cuts, to_first)
        if to_first:
            return shard_plans.to_first(tree, self._me, cuts)
        return shard_plans.in_turns(tree, self._me, cuts, size * itemsize, flat)

    def describe(self, level: Level, device: torch.device) -> str:
        """Say in words how this level's rounds travel, for ``HSGD.routes()``."""
        media = ["shared memory"] * bool(self._near) + ["TCP"] * self.is_remote
        staged = f", through host memory from {device.type}" if device.type != "cpu" else ""
        messages = f"messages over {' and '.join(media)}{staged}"
        if self.one_domain and not level.sends_changes:
            return f"{self._backend} collectives"
        kind = level.compress or ("direct" if level.options else self.pacing.name)
        if self.pacing.flat and self._backend and not level.options:
            return f"{self._backend} collectives"
        if self._backend and self.trees[bool(level.options)].height > 1:
            return f"{kind} {messages}, and {self._backend} collectives inside sites"
        return f"{kind} {messages}"
