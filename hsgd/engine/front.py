"""What ``HSGD`` and ``Simulator`` have in common."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from hsgd.engine.engine import Engine
from hsgd.engine.observers import CheckpointedRun
from hsgd.schedule.hierarchy import Hierarchy
from hsgd.schedule.level import Level


class FrontEnd:
    """Counts steps and hands its tensors to the engine. On real ranks, the calls are collective."""

    _engine: Engine
    #: In the automatic mode, what makes the ``decisions``.
    autopilot: Any

    @property
    def run(self) -> CheckpointedRun:
        """The engine, as observers and checkpoints see it."""
        return self._engine

    @property
    def steps(self) -> int:
        """How many steps have been taken."""
        return self._engine.steps

    @property
    def hierarchy(self) -> Hierarchy:
        """The levels in force, resolved for these workers."""
        return self._engine.hierarchy

    def synchronize(self) -> None:
        """Give every worker the exact global mean. The schedule does not move."""
        self._engine.synchronize()

    def averaged(self) -> AbstractContextManager[None]:
        """Hold the global mean inside ``with``, then restore each worker's own model."""
        return self._engine.averaged()

    def set_levels(self, levels: Sequence[Level]) -> None:
        """Go on under other levels, whose periods count from this step.

        New periods cost one small message. Other changes first take the global mean.
        """
        self._engine.set_levels(levels)


def find_front_end(optimizer: Any) -> Any:
    """Find the ``HSGD`` or ``Simulator`` inside a trainer's wrappers, or return ``None``."""
    while optimizer is not None and not isinstance(optimizer, FrontEnd):
        optimizer = getattr(optimizer, "whole", None) or getattr(optimizer, "optimizer", None)
    return optimizer


def front_end_of(optimizer: Any) -> Any:
    """Do as ``find_front_end``, but raise ``TypeError`` if there is none."""
    if (found := find_front_end(optimizer)) is None:
        raise TypeError(f"expected an HSGD or a Simulator, got {type(optimizer).__name__}")
    return found
