"""What workers tell each other before anything moves or changes."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

T = TypeVar("T")


class Operation(enum.IntEnum):
    """Why workers meet."""

    CONSTRUCTION = 0
    ROUND = 1
    SYNCHRONIZE = 2
    AVERAGED = 3
    DIVERGENCE = 4
    WEIGHT_DRIFT = 5
    CHANGE_OF_LEVELS = 6
    PROBE = 7
    PLANNING = 8
    BALANCING = 9
    LANDING = 10
    COMPARING = 11
    STOPPING = 12
    GUESSING = 13
    CATCHING_UP = 14
    PAUSING = 15

    def __str__(self) -> str:
        return self.name.lower().replace("_", " ")


@dataclass(frozen=True)
class Header:
    """What the local workers announce."""

    operation: Operation
    step: int
    #: A checksum of the shapes and dtypes of the model; above 32 bits, of how its state is cut.
    layout: int = 0
    #: How many steps were taken before running out of data; ``None`` while training.
    finished_after: int | None = None
    nonfinite: tuple[int, ...] = ()
    #: A checksum of the weights that stand in for the anchor; 0 if a round made the anchor.
    anchor_checksum: int = 0
    #: A checksum of which parameters move and which are frozen.
    synced: int = 0


@dataclass(frozen=True)
class Participants:
    """What the members announced."""

    finished_after: dict[int, int]
    nonfinite: tuple[int, ...]
    same_anchor: bool = True
    same_parameters: bool = True


def describe_handshake(header: Header, level: int) -> str:
    return f"{header.operation} at step {header.step}, level {level}"


def on_all(
    job: Callable[[], T],
    gather: Callable[[Any], list[Any]],
    failure: Callable[[int, str], Exception],
    describe: Callable[[T], Any] = lambda result: result,
) -> tuple[T, list[Any]]:
    """``job()``, and every process's description of its result. If it fails on one, it fails on
    all: there with its own error, and elsewhere with ``failure(position, message)``.
    """
    try:
        result = job()
        description = describe(result)
    except Exception as error:
        gather({"error": str(error)})
        raise
    reports = gather({"result": description})
    for position, report in enumerate(reports):
        if "error" in report:
            raise failure(position, report["error"])
    return result, [report["result"] for report in reports]
