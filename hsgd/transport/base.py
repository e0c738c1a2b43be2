"""The interface over which every averaging rule is written, once."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NoReturn, Protocol

import torch
from torch import Tensor

from hsgd.errors import SyncError
from hsgd.hierarchy import Group, Hierarchy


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


@dataclass
class Payload:
    """Tensors to combine in place. Each has a leading axis of local workers."""

    mean: list[Tensor] = field(default_factory=list)
    #: Also averaged, but infinite on purpose in places, as an attention mask is.
    mean_with_infinities: list[Tensor] = field(default_factory=list)
    #: Set to the value of the group's first worker.
    first: list[Tensor] = field(default_factory=list)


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


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def describe_meeting(header: Header, level: int) -> str:
    return f"{header.operation} at step {header.step}, level {level}"
