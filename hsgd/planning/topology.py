"""Timing every pair of workers, many pairs at once, and finding the tree in those speeds."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from hsgd.comm.link import Link
from hsgd.schedule.numbers import Form

Partition = list[list[int]]

_SMALLEST, _LARGEST = 2**14, 2**21
#: Links belong to different tiers where one is this many times as fast as the next.
_GAP = 3.0
#: On a fast link a busy processor sets the pace, so it gets more tries.
_FAST_REPEATS = 4
_CPU = torch.device("cpu")


class Reading(NamedTuple):
    seconds_a_byte: float
    latency: float


def partners(worker: int, workers: int) -> Iterator[int | None]:
    """A round-robin tournament: all pairs meet within ``workers`` turns. ``None`` is a rest."""
    turns = workers - 1 + workers % 2
    for turn in range(turns):
        if worker == turns:
            partner = turn
        else:
            partner = turns if worker == turn else (2 * turn - worker) % turns
        yield partner if partner < workers else None


def time_pairs(link: Link, worker: int, members: Sequence[int], seconds: float) -> list[Reading]:
    """A reading for each later member, and zeros for the rest. Collective over ``members``."""
    readings = [Reading(0.0, 0.0)] * len(members)
    if worker not in members or len(members) == 1:
        return readings
    own = members.index(worker)
    buffer = torch.ones(_LARGEST, dtype=torch.uint8, device="cpu")
    for partner in partners(own, len(members)):
        if partner is not None and own < partner:
            readings[partner] = _send(link, members[partner], buffer, seconds)
        elif partner is not None:
            _receive(link, members[partner])
    return readings


def infer_tree(costs: NDArray[np.float64]) -> list[Partition]:
    """Nested partitions, innermost first, by single linkage. The last is one group of all.

    >>> costs = np.array([[0, 90, 1, 80], [0, 0, 70, 2], [0, 0, 0, 99], [0, 0, 0, 0]])
    >>> infer_tree(costs)
    [[[0, 2], [1, 3]], [[0, 1, 2, 3]]]
    """
    edges = sorted(_spanning_tree(np.maximum(costs, costs.T)))
    labels, tiers = np.arange(len(costs)), []
    for at, (cost, one, other) in enumerate(edges):
        low, high = sorted(labels[[one, other]])
        labels[labels == high] = low
        if at + 1 == len(edges) or edges[at + 1][0] > _GAP * cost:
            tiers.append([np.flatnonzero(labels == each).tolist() for each in np.unique(labels)])
    return tiers or [[[0]]]


def _spanning_tree(costs: NDArray[np.float64]) -> Iterator[tuple[float, int, int]]:
    """Prim's algorithm. One slow reading does no harm while a worker has another fast link."""
    outside = np.arange(len(costs)) > 0
    nearest, distance = np.zeros(len(costs), int), costs[0].astype(float)
    while outside.any():
        worker = int(np.argmin(np.where(outside, distance, np.inf)))
        yield float(distance[worker]), int(nearest[worker]), worker
        outside[worker], closer = False, costs[worker] < distance
        nearest[closer], distance[closer] = worker, costs[worker][closer]


def _send(link: Link, peer: int, buffer: torch.Tensor, seconds: float) -> Reading:
    """Messages grow until two in a row are slow: one may be a pause. That also outlasts bursts."""
    size, times, there_and_back = _SMALLEST, list[float](), math.inf
    while len(times) < (2 if size < _LARGEST else _FAST_REPEATS):
        asked = time.perf_counter()
        _tell(link, peer, size)
        _hear(link, peer)
        started = time.perf_counter()
        link.wait(link.post(buffer[:size], [peer]))
        _hear(link, peer)
        times.append(time.perf_counter() - started)
        there_and_back = min(there_and_back, started - asked)
        long_enough = max(seconds, 3 * there_and_back)
        if times[-1] < long_enough and size < _LARGEST:
            size, times = min(size * (4 if times[-1] < long_enough / 4 else 2), _LARGEST), []
    _tell(link, peer, 0)
    return Reading(min(times) / size, there_and_back / 2)


def _receive(link: Link, peer: int) -> None:
    while size := _hear(link, peer):
        ticket = link.post(expected=[(peer, Form(size, torch.uint8, _CPU))])
        _tell(link, peer, size)
        link.wait(ticket)
        _tell(link, peer, size)


def _tell(link: Link, peer: int, number: int) -> None:
    link.wait(link.post(torch.tensor([number], device=_CPU), [peer]))


def _hear(link: Link, peer: int) -> int:
    return int(link.wait(link.post(expected=[(peer, Form(1, torch.int64, _CPU))]))[0])
