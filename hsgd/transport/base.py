"""The interface over which every averaging rule is written, once."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn, Protocol

from torch import Tensor

from hsgd.errors import SyncError
from hsgd.hierarchy import Group, Hierarchy
from hsgd.transport.payload import Payload


class Operation(enum.IntEnum):
    """Why workers meet."""

    CONSTRUCTION = 0
    ROUND = 1
    SYNCHRONIZE = 2
    AVERAGED = 3
    DIVERGENCE = 4
    WEIGHT_DRIFT = 5

    def __str__(self) -> str:
        return self.name.lower().replace("_", " ")


@dataclass(frozen=True)
class Header:
    """What the local workers announce before any data moves."""

    operation: Operation
    step: int
    #: A checksum of the shapes and dtypes that are about to travel.
    layout: int = 0
    #: How many steps were taken before running out of data; ``None`` while training.
    finished_after: int | None = None
    nonfinite: tuple[int, ...] = ()


@dataclass(frozen=True)
class Roll:
    """What the members announced."""

    finished_after: dict[int, int]
    nonfinite: tuple[int, ...]


class Transport(Protocol):
    """Moves tensors between workers. A rank has one local worker, a simulation has them all.

    ``groups`` are disjoint and each holds a local worker, so a rank passes exactly one.
    """

    hierarchy: Hierarchy
    weights: tuple[float, ...]
    local_workers: range

    def due(self, step: int) -> tuple[Group, ...]:
        """The outermost groups with a local worker that hold a round after ``step``."""

    def groups_at(self, level: int) -> tuple[Group, ...]:
        """The groups of ``level`` with a local worker."""

    def meet(self, groups: Sequence[Group], header: Header) -> Roll:
        """Exchange headers. Raises ``SyncError`` unless the members came for the same thing."""

    def combine(self, groups: Sequence[Group], payload: Payload) -> None:
        """Give each group's members its weighted mean, bit for bit the same. Follows ``meet``."""

    def gather(self, rows: Tensor) -> Tensor:
        """From one small CPU row per local worker, one per worker. Follows ``meet``."""

    def fail(self, error: SyncError) -> NoReturn:
        """Raise an error that all who met last have seen, and let the other workers know."""

    def close(self) -> None:
        """Release connections and buffers."""


def describe_meeting(header: Header, level: int) -> str:
    return f"{header.operation} at step {header.step}, level {level}"
