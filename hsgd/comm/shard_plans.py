"""Cutting a flat model into chunks, and choosing the ranks that keep and own each."""

from __future__ import annotations

import bisect
import heapq
import math
from collections.abc import Sequence
from itertools import pairwise

from hsgd.comm.base import ChunkAssignment, Constraints, Form, ShardPlan, even_cuts
from hsgd.comm.neighbours import SLOT_BYTES
from hsgd.comm.tree import Node
from hsgd.schedule.hierarchy import Group, Hierarchy
from hsgd.schedule.numbers import BLOCK

Cuts = Sequence[tuple[int, int]]

_KIB = 1024
#: A CPU works on a chunk while it is in the cache. Kernels and collectives need large ones.
CPU_CHUNK_BYTES, LARGE_CHUNK_BYTES = SLOT_BYTES, 32 * _KIB**2
_SMALL_CHUNK_BYTES, _SMALLEST_CHUNK_BYTES = 128 * _KIB, 8 * _KIB
#: What an owner may be sent for one chunk, by all children together.
_INBOX_BYTES = 8 * _KIB**2
#: Up to this, two children swap their values: that saves a hop, and doubles only the arithmetic.
SWAPPED_BYTES = 256 * _KIB
#: TCP streams that share a slow link throttle one another, and the slowest sets the pace.
_WORKERS_PER_STREAM = 4


def chunk_bytes(total: int, tree: Node, flat: bool, large: bool) -> int:
    """In one hop the cost of a message counts. With tiers, the slow link idles for a few chunks
    at the start and the end of a round, so there should be many.
    """
    if large:
        return LARGE_CHUNK_BYTES if flat else LARGE_CHUNK_BYTES // math.ceil(len(tree.children) / 8)
    if flat or tree.height == 1:  # a chunk for each worker is enough to share the work
        wanted = max(total // 8, total // len(tree.workers) + 8 * BLOCK, _SMALL_CHUNK_BYTES)
    elif total <= SWAPPED_BYTES:  # TCP paces a quiet connection, so two deliver sooner than one
        wanted = max(total // 2 + 8 * BLOCK, _SMALLEST_CHUNK_BYTES)
    else:
        wanted = max(total // 128, _SMALL_CHUNK_BYTES)
    fan_in = len(tree.workers) if flat else tree.fan_in
    return min(wanted, CPU_CHUNK_BYTES, _INBOX_BYTES // (2 * fan_in))


def cut_plain(size: int, most: int) -> Cuts:
    unit = BLOCK if most >= 16 * BLOCK else 1
    return even_cuts(size, math.ceil(math.ceil(size / unit) / max(most // unit, 1)), unit)


def in_turns(tree: Node, me: int, cuts: Cuts, total_bytes: int, flat: bool) -> ShardPlan:
    if flat and tree.height > 1:
        return ShardPlan("flat", _in_turns(cuts, [(worker,) for worker in tree.workers], me, False))
    swap = len(tree.children) == 2 and total_bytes <= SWAPPED_BYTES
    representatives = [
        child.workers[:: 1 if swap else _WORKERS_PER_STREAM] for child in tree.children
    ]
    return ShardPlan("tiered", _in_turns(cuts, representatives, me, swap))


def to_first(tree: Node, me: int, cuts: Cuts) -> ShardPlan:
    return ShardPlan(
        "tiered", _in_turns(cuts, [child.workers for child in tree.children], me, False, 1)
    )


def to_all(tree: Node, me: int, cuts: Cuts, first_is_root: bool) -> ShardPlan:
    """For one collective over the whole group."""
    root = tree.workers[0] if first_is_root else None
    return ShardPlan(
        "flat", [_assignment(start, stop, me, tree.workers, root) for start, stop in cuts]
    )


def plan_state(
    hierarchy: Hierarchy,
    group: Group,
    me: int,
    form: Form,
    constraints: Constraints,
    count: int | None,
    most_bytes: int,
) -> ShardPlan:
    """Stored state depends on this, so for a given ``count`` it must never change. 0 stands for
    the stretches of format 1.
    """
    children, total = hierarchy.children(group), form.size * form.dtype.itemsize
    at_holders, pooled = hierarchy.levels[group.level].sends_changes, constraints.pooled
    swap = at_holders and len(children) <= 2
    if most_bytes == CPU_CHUNK_BYTES:
        inbox = max(_INBOX_BYTES // len(children), _SMALLEST_CHUNK_BYTES)
        most_bytes = min(max(total // 8, _SMALL_CHUNK_BYTES), most_bytes, inbox)
    most = max(most_bytes // (BLOCK * form.dtype.itemsize), 1)
    if count == 0 and pooled:
        return ShardPlan(
            "children", _in_stretches(hierarchy, group, me, form.size // BLOCK, most, swap)
        )
    if not count:
        cycle = max(map(len, children)) * (1 if swap else len(children)) if pooled else 1
        count = cycle * math.ceil(form.size / (BLOCK * most * cycle))
    cuts = constraints.cut(form.size, count)
    if not constraints.unsplittable:
        return ShardPlan(
            "children", _in_turns(cuts, children, me, swap, None if pooled else 1), count
        )
    # A bundle's holder is its keeper in each child, or else its owner.
    ways = 1 if at_holders else len(children)
    candidates = ways * max(map(len, children)) if pooled else 1
    turns = _balanced([cost for _, cost in constraints.unsplittable], candidates)
    starts, assignments = [start for start, _ in constraints.unsplittable], []
    holders = [tuple(each[turn // ways % len(each)] for each in children) for turn in turns]
    for at, (start, stop) in enumerate(cuts):
        in_range = bisect.bisect_right(starts, start) - 1
        root = holders[in_range][(at if at_holders else turns[in_range]) % len(children)]
        assignments.append(_assignment(start, stop, me, holders[in_range], None if swap else root))
    pairs = zip(holders, turns, strict=True)
    held = [me in each if at_holders else me == each[turn % ways] for each, turn in pairs]
    return ShardPlan("children", assignments, count, held)


def _balanced(costs: Sequence[int], candidates: int) -> list[int]:
    """The dearest goes first, to whoever has least so far."""
    loads, turns = [(0, holder) for holder in range(candidates)], [0] * len(costs)
    for at in sorted(range(len(costs)), key=lambda at: -costs[at]):
        load, turns[at] = loads[0]
        heapq.heapreplace(loads, (load + costs[at], turns[at]))
    return turns


def _in_turns(
    cuts: Cuts,
    children: Sequence[Sequence[int]],
    me: int,
    swap: bool,
    cycle: int | None = None,
) -> list[ChunkAssignment]:
    """The owner's child changes with each chunk, so that all links carry the same at all times."""
    assignments, holders = [], dict[int, tuple[int, ...]]()
    for turn, (start, stop) in enumerate(cuts):
        lap, child = divmod(turn % cycle if cycle else turn, 1 if swap else len(children))
        if lap not in holders:
            holders[lap] = tuple(each[lap % len(each)] for each in children)
        assignments.append(
            _assignment(start, stop, me, holders[lap], None if swap else holders[lap][child])
        )
    return assignments


def _in_stretches(
    hierarchy: Hierarchy, group: Group, me: int, blocks: int, most: int, swap: bool
) -> list[ChunkAssignment]:
    """Each holder has one run of the blocks: an equal part for each child, and so on inward."""

    def stretches(workers: tuple[int, ...], level: int, run: range) -> dict[int, range]:
        if level < 0:
            return {workers[0]: run}
        children, found = hierarchy.children(hierarchy.group_of(workers[0], level)), {}
        for at, child in enumerate(children):
            part = run[len(run) * at // len(children) : len(run) * (at + 1) // len(children)]
            found.update(stretches(child, level - 1, part))
        return found

    layouts = [stretches(group.workers, group.level, range(blocks))]
    layouts += [stretches(c, group.level - 1, range(blocks)) for c in hierarchy.children(group)]
    starts = {run.start for each in layouts for run in each.values()}
    assignments = []
    for start, stop in pairwise(sorted({*starts, *range(0, blocks, most), blocks})):
        root, *holders = (next(w for w, run in each.items() if start in run) for each in layouts)
        assignments.append(
            _assignment(start * BLOCK, stop * BLOCK, me, tuple(holders), None if swap else root)
        )
    return assignments


def _assignment(
    start: int, stop: int, me: int, holders: tuple[int, ...], root: int | None
) -> ChunkAssignment:
    holds = me in holders
    return ChunkAssignment(start, stop, holds, holds if root is None else me == root, holders, root)
