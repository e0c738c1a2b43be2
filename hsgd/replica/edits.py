"""Noticing what a script writes to the parameters between steps, such as pruning or ``nn.init``.

A codec would blur such an *edit*, and an outer step would overshoot it. torch does not count writes
through ``.data``, so we compare each tensor's sum after one step with that before the next.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from hsgd._torch import local_tensor, version_of
from hsgd.replica.base import Replicas
from hsgd.replica.tensors import as_real
from hsgd.schedule.numbers import sum_dtype

#: A script that perturbs a tensor and takes that back may change its sum by this much of its norm.
_ROUNDING = 1e-6
#: Each edit counts 1, and fades by this factor a step. From that count on, they are a constraint.
_FADING, _CONSTANT_FROM = 0.95, 3.0


class _Figures(NamedTuple):
    """Each has a value for every slot, on the device, so that a step never waits for that."""

    tolerance: Tensor
    recent: Tensor
    is_new: Tensor


class Edits:
    """Follows the local workers' parameters, by slot.

    A *constraint* is an edit that follows most steps, as a clamp or a mask does. The script renews
    it after each round, so it needs no care until the run's end.
    """

    def __init__(self, replicas: Replicas) -> None:
        self._replicas = replicas
        self._sums: list[Tensor] = []
        self._figures: _Figures | None = None
        self._stepped: set[int] = set()
        self._versions: set[tuple[int, int]] = set()
        self._is_paused = False

    def before_step(self) -> None:
        """Look at the parameters that the step will change. The others can wait for a round."""
        self._stepped, self._versions = self._with_gradients(), self._written()
        self._look(self._stepped, _FADING)
        self._is_paused = True

    def after_step(self) -> None:
        """Note what the inner optimizer has left."""
        self._is_paused = False
        written = {slot for slot, _ in self._written() - self._versions}
        self._note(self._stepped | self._with_gradients() | written)

    @contextlib.contextmanager
    def ignoring(self) -> Iterator[None]:
        """Wrap hsgd's own writes. It may be nested."""
        if self._is_paused or not self._sums:
            yield
            return
        self._look(range(len(self._sums)), 1.0)
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False
            self._note(range(len(self._sums)))

    def take(self) -> list[int]:
        """Return the slots that were edited since the last call. It waits for the device."""
        if self._figures is None:
            return []
        found = self._figures.is_new.tolist()
        self._figures = self._figures._replace(is_new=torch.zeros_like(self._figures.is_new))
        return [slot for slot, is_new in enumerate(found) if is_new]

    def constrained(self) -> list[int]:
        """Return the slots that are under a constraint."""
        counts = [] if self._figures is None else self._figures.recent.tolist()
        return [slot for slot, count in enumerate(counts) if count >= _CONSTANT_FROM - 1]

    def _with_gradients(self) -> set[int]:
        """If none shows a gradient, as before a closure has run, any may get one."""
        tensors = self._replicas.synced.enrolled
        found = {slot for slot, tensor in enumerate(tensors) if tensor.grad is not None}
        return found or set(range(len(tensors)))

    def _written(self) -> set[tuple[int, int]]:
        return set(enumerate(map(version_of, self._replicas.synced.enrolled)))

    @torch.no_grad()
    def _look(self, slots: Collection[int], fading: float) -> None:
        fits = len(self._sums) == len(self._replicas.synced.positions)
        if self._is_paused or self._figures is None or not fits:
            return
        before, (tolerance, count, is_new) = torch.stack(self._sums), self._figures
        self._note(slots)
        is_edited = (torch.stack(self._sums) - before).abs() > tolerance
        count = fading * count + is_edited
        self._figures = _Figures(tolerance, count, is_new | is_edited & (count < _CONSTANT_FROM))

    @torch.no_grad()
    def _note(self, slots: Collection[int]) -> None:
        tensors = self._replicas.synced.enrolled
        device = tensors[0].device

        def total(slot: int) -> Tensor:
            values = as_real(local_tensor(tensors[slot]))
            return values.sum(dtype=sum_dtype(values.dtype)).to(device)

        if len(tensors) == len(self._sums):
            for slot in slots:
                self._sums[slot] = total(slot)
            return
        self._sums = [*map(total, range(len(tensors)))]
        lengths = [local_tensor(each).norm().float().to(device) for each in tensors]
        tolerance = _ROUNDING * torch.stack(lengths)
        self._figures = _Figures(tolerance, torch.zeros_like(tolerance), tolerance < 0)
