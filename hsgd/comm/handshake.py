"""What workers tell each other before any values are sent or any state is changed."""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")


class Operation(enum.IntEnum):
    """What a handshake is for. All members must have come for the same operation."""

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
    SENDING_AHEAD = 16

    def __str__(self) -> str:
        return self.name.lower().replace("_", " ")


class Header(NamedTuple):
    """What the local workers announce in a handshake.

    Attributes:
        layout: a checksum of the model's shapes and dtypes. The bits above the lowest 32 tell how
            the level's state is cut into chunks.
        finished_after: how many steps were taken before the data ran out, or ``None`` while
            training.
        nonfinite: the local workers whose values have a NaN or an infinity.
        anchor_checksum: a checksum of the weights that stand in for the anchor, or 0 if a round
            made the anchor.
        synced: a checksum of which parameters are synced and which are frozen.
    """

    operation: Operation
    step: int
    layout: int = 0
    finished_after: int | None = None
    nonfinite: tuple[int, ...] = ()
    anchor_checksum: int = 0
    synced: int = 0


class Participants(NamedTuple):
    """What a handshake has found out about the members.

    Attributes:
        finished_after: for each member that is out of data, how many steps it took.
        nonfinite: the members whose values have a NaN or an infinity.
        same_anchor: whether all announced the same ``anchor_checksum``.
        same_parameters: whether all agree on which parameters are synced and which are frozen.
    """

    finished_after: dict[int, int]
    nonfinite: tuple[int, ...]
    same_anchor: bool = True
    same_parameters: bool = True
    all_finished_after: int | None = None


def describe_handshake(header: Header, level: int) -> str:
    """Name a handshake for error messages, such as "round at step 8, level 1"."""
    return f"{header.operation} at step {header.step}, level {level}"


def on_all(
    job: Callable[[], T],
    gather: Callable[[Any], list[Any]],
    failure: Callable[[int, str], Exception],
    describe: Callable[[T], Any] = lambda result: result,
) -> tuple[T, list[Any]]:
    """Run ``job`` on every process. Return its result, and everyone's description of theirs.

    If it fails on one process, it fails on all, so that none is left waiting in a later collective.
    That process raises its own error, and the others raise ``failure(position, message)``.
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
