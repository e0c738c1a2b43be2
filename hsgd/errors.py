"""The exceptions that hsgd raises, and the argument checks that its modules share."""

from __future__ import annotations

import math
import reprlib
from numbers import Integral, Real

_BRIEF = reprlib.Repr()
_BRIEF.maxlist = _BRIEF.maxtuple = 12
_BRIEF.maxlevel, _BRIEF.maxstring, _BRIEF.maxother = 2, 80, 200


class SyncError(RuntimeError):
    """Workers could not average: one failed, fell out of step, or holds non-finite values.

    ``step``, ``level`` and ``worker`` (the one at fault) are ``None`` where unknown.
    """

    def __init__(
        self,
        message: str,
        *,
        step: int | None = None,
        level: int | None = None,
        worker: int | None = None,
    ) -> None:
        super().__init__(message)
        self.step = step
        self.level = level
        self.worker = worker


class MismatchError(SyncError, ValueError):
    """Workers were constructed with different levels, settings or tensors."""


class RunEnded(SyncError):
    """The run across sites is over, so this job may take no step. It holds the final model."""


class CheckpointError(RuntimeError):
    """A checkpoint could not be saved or loaded. Earlier checkpoints and the model are intact."""


class NoCheckpoint(CheckpointError, FileNotFoundError):
    """There is no finished checkpoint to load."""


def require_int(name: str, value: object, minimum: int, maximum: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an int, got {value!r}")
    if int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}")
    if int(value) > maximum:
        raise ValueError(f"{name} must be at most {maximum:,}, got {int(value):,}")
    return int(value)


def require_within(name: str, value: object, low: float, high: float) -> float:
    number = require_positive(name, value) if low else require_not_negative(name, value)
    if not low <= number <= high:
        raise ValueError(f"{name} must be from {low:g} to {high:g}, got {value}")
    return number


def brief(value: object) -> str:
    """For a message: lists are cut short."""
    return _BRIEF.repr(value)


def require_not_negative(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be finite and at least 0, got {value}")
    return float(value)


def require_positive(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be positive and finite, got {value}")
    return float(value)
