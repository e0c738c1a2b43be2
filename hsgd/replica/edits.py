"""Noticing what a script writes to the parameters between steps, such as pruning or ``nn.init``.

A codec would blur such an *edit*, and an outer step would overshoot it. torch does not count writes
through ``.data``, so we compare each tensor's 1-norm after one step with that before the next.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator

import torch
from torch import Tensor

from hsgd._torch import local_tensor, version_of
from hsgd.replica.base import Replicas
from hsgd.replica.tensors import as_real

#: A script that perturbs a tensor and takes that back may change its norm by this share.
_ROUNDING = 5e-7
#: Each edit counts 1, and fades by this factor a step. From that count on, they are a constraint.
_FADING, _CONSTANT_FROM = 0.95, 3.0


class Edits:
    """Follows the local workers' parameters, by slot.

    A *constraint* is an edit that follows most steps, as a clamp or a mask does. The script renews
    it after each round, so it needs no care until the run's end.
    """

    def __init__(
        self, replicas: Replicas, one_norms: Callable[[list[Tensor]], list[Tensor]]
    ) -> None:
        self._replicas, self._one_norms = replicas, one_norms
        # These stay on the device, so that a step never waits for that.
        self._norms: list[Tensor] = []
        self._recent = self._is_new = torch.zeros(0, device="cpu")
        self._stepped, self._just_noted, self._versions = set[int](), set[int](), list[int]()
        self._is_paused = False

    def before_step(self) -> None:
        """Look at the parameters that the step will change. The others can wait for a round."""
        tensors = self._replicas.synced.enrolled
        self._stepped, self._versions = with_gradients(tensors), [*map(version_of, tensors)]
        self._look(self._stepped, _FADING)
        self._is_paused = True

    def after_step(self) -> None:
        """Note what the inner optimizer has left."""
        tensors, self._is_paused = self._replicas.synced.enrolled, False
        versions = enumerate(zip(map(version_of, tensors), self._versions, strict=False))
        written = {slot for slot, (now, before) in versions if now != before}
        self._just_noted = self._stepped | with_gradients(tensors) | written
        self._note(self._just_noted)

    def after_rounds(self) -> None:
        """Note that the script has its turn, and may edit any parameter."""
        self._just_noted = set()

    @contextlib.contextmanager
    def ignoring(self) -> Iterator[None]:
        """Wrap hsgd's own writes. It may be nested."""
        if self._is_paused or not (slots := {*range(len(self._norms))}):
            yield
            return
        self._look(slots - self._just_noted, 1.0)
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused, self._just_noted = False, self._just_noted and slots
            self._note(slots)

    def take(self) -> list[int]:
        """Return the slots that were edited since the last call. It waits for the device."""
        found, self._is_new = self._is_new.tolist(), torch.zeros_like(self._is_new)
        return [slot for slot, is_new in enumerate(found) if is_new]

    def constrained(self) -> list[int]:
        """Return the slots that are under a constraint."""
        counts = enumerate(self._recent.tolist())
        return [slot for slot, count in counts if count >= _CONSTANT_FROM - 1]

    def _look(self, slots: Collection[int], fading: float) -> None:
        if self._is_paused or not slots or len(self._norms) != len(self._replicas.synced.positions):
            return
        before = torch.stack(self._norms)
        self._note(slots)
        is_edited = (torch.stack(self._norms) - before).abs() > _ROUNDING * before
        self._recent = fading * self._recent + is_edited
        self._is_new = self._is_new | is_edited & (self._recent < _CONSTANT_FROM)

    @torch.no_grad()
    def _note(self, slots: Collection[int]) -> None:
        tensors = self._replicas.synced.enrolled
        if is_first := len(tensors) != len(self._norms):
            slots, self._norms = range(len(tensors)), [*tensors]
        device = tensors[0].device
        norms = self._one_norms([as_real(local_tensor(tensors[slot])) for slot in slots])
        for slot, norm in zip(slots, norms, strict=True):
            self._norms[slot] = norm if norm.device == device else norm.to(device)
        if is_first:
            self._recent = torch.zeros(len(tensors), device=device)
            self._is_new = self._recent > 0


def with_gradients(tensors: list[Tensor]) -> set[int]:
    """If none shows a gradient, as before a closure has run, any may get one."""
    found = {slot for slot, tensor in enumerate(tensors) if tensor.grad is not None}
    return found or set(range(len(tensors)))
