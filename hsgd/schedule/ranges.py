"""Sets of whole numbers as sorted, disjoint ``(start, stop)`` pairs, however many they hold."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain

Ranges = list[tuple[int, int]]


def union(*sets: Sequence[tuple[int, int]]) -> Ranges:
    """Join sets, whose pairs may come in any order.

    >>> union([(0, 2), (5, 6)], [(2, 3)])
    [(0, 3), (5, 6)]
    """
    joined: Ranges = []
    for start, stop in sorted(chain(*sets)):
        if joined and start <= joined[-1][1]:
            joined[-1] = joined[-1][0], max(stop, joined[-1][1])
        elif start < stop:
            joined.append((start, stop))
    return joined


def without(kept: Sequence[tuple[int, int]], *removed: Sequence[tuple[int, int]]) -> Ranges:
    """Take sets out of a set.

    >>> without([(0, 9)], [(2, 4)], [(8, 12)])
    [(0, 2), (4, 8)]
    """
    holes, left, at = union(*removed), [], 0
    for start, stop in union(kept):
        while at < len(holes) and holes[at][0] < stop:
            left.append((start, holes[at][0]))
            start = max(start, holes[at][1])
            if start > stop:  # This hole may reach into the next pair too.
                break
            at += 1
        left.append((start, stop))
    return [(start, stop) for start, stop in left if start < stop]


def size(numbers: Sequence[tuple[int, int]]) -> int:
    """Count a set's numbers."""
    return sum(stop - start for start, stop in numbers)


def overlap(one: Sequence[tuple[int, int]], other: Sequence[tuple[int, int]]) -> bool:
    """Whether two sets share a number."""
    return without(one, other) != union(one)


def first(numbers: Sequence[tuple[int, int]], count: int) -> Ranges:
    """Take a set's ``count`` smallest numbers, or all if it has fewer."""
    taken = []
    for start, stop in numbers:
        if count > 0:
            taken.append((start, min(stop, start + count)))
        count -= stop - start
    return taken
