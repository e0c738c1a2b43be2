"""The figures that one rank has logged, sorted by the turn that they belong to."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from hsgd.telemetry.rounds import LONGEST_NAME, MOST_NAMES, Means, add, storable

_log = logging.getLogger("hsgd")


class Logged:
    """A figure belongs to the last step that was taken.

    Scripts log after ``step()``, and so after the round that a turn's last step ends with. What
    comes between a round and the next update is therefore *late*, and belongs to that round.
    """

    def __init__(self) -> None:
        self._current: list[tuple[str, float | Tensor]] = []
        self._late: list[tuple[str, float | Tensor]] = []
        self._is_late = self._is_muted = self._has_own_loss = self._has_warned = False
        self._names = {"loss"}
        self._trainers_loss: Tensor | None = None

    def log(self, values: Mapping[str, float | Tensor]) -> None:
        """Take figures of the last step. A tensor is read only at the next round."""
        self._has_own_loss |= "loss" in values
        if not self._is_muted:
            admitted = (pair for pair in values.items() if self._admits(pair[0]))
            (self._late if self._is_late else self._current).extend(admitted)

    def note_loss(self, loss: Tensor) -> None:
        """Add a trainer's loss to that of the step under way, unless the script logs its own."""
        if not self._has_own_loss and loss.numel() == 1:
            before = self._trainers_loss
            self._trainers_loss = loss.detach().float() + (0 if before is None else before)

    def end_step(self, *, is_void: bool = False) -> None:
        """The inner optimizer has stepped, or has skipped a batch that was not for this site."""
        if self._trainers_loss is not None and not (is_void or self._has_own_loss):
            self._current.append(("loss", self._trainers_loss))
        self._trainers_loss = None
        if not is_void:
            self._is_late = self._is_muted = False

    def drop_turn(self) -> None:
        """Forget the figures of steps whose work is lost, with any that have yet to be logged."""
        self._current, self._is_muted = [], True

    def take_turn(self, weight: float) -> Means:
        """End the turn, and return its means. Each figure has this worker's ``weight``."""
        taken, self._current, self._is_late = self._current, [], True
        return _means(taken, weight)

    def take_late(self, weight: float) -> Means:
        """Return the means that belong to the turn that was taken last."""
        taken, self._late = self._late, []
        return _means(taken, weight)

    def _admits(self, name: str) -> bool:
        if name not in self._names and len(self._names) < MOST_NAMES and len(name) <= LONGEST_NAME:
            self._names.add(name)
        if name not in self._names and not self._has_warned:
            self._has_warned = True
            _log.warning(
                "%r does not go to the store, which takes %d names of up to %d characters",
                *(name[:LONGEST_NAME], MOST_NAMES, LONGEST_NAME),
            )
        return name in self._names


def one_number(name: str, value: Any) -> float | Tensor:
    """Check a figure that a user has logged."""
    if isinstance(value, Tensor) and value.numel() == 1:
        # Reading a GPU's tensor now would stall the step, and it may change in place until later.
        return value.item() if value.is_cpu else value.detach().clone()
    if not isinstance(value, Tensor | str | bytes):
        with contextlib.suppress(TypeError):
            return float(value)
    raise TypeError(f"{name} must be one number, got {value!r}")


def _means(figures: list[tuple[str, float | Tensor]], weight: float) -> Means:
    means: Means = {}
    for name, value in figures:
        add(means, storable(name), float(value), weight)
    return means
