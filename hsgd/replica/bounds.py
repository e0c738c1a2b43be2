"""Keeping rounds within the bounds to which an inner optimizer clamps its parameters.

An outer step, a codec's noise and a late landing can each take a value past where any worker was.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from hsgd._torch import hooks_of, local_tensor
from hsgd.replica.base import Replicas
from hsgd.replica.edits import with_gradients
from hsgd.replica.learners import is_stock
from hsgd.replica.several import members_of
from hsgd.replica.weak_hook import WeakHook

#: Zero is taken for a bound on trust, until it has held rounds back so often with no other sign.
_TRUSTED_ROUNDS = 2
#: One end of a tensor's range: its slot, and 1 for the lower end or -1 for the upper one.
End = tuple[int, int]


class Bounds:
    """Watches the steps after which a round moves the model. Torch's own optimizers never clamp.

    An end of a tensor's range is a bound if a gradient pushes a value there outwards, and the step
    leaves that end where it was, or at zero. An upper end is kept with its sign turned.
    """

    def __init__(self, replicas: Replicas) -> None:
        self._replicas = replicas
        self._before: dict[End, float] = {}
        self._seen: dict[End, float] = {}
        self._in_force: dict[End, float] = {}
        self._held_back: Counter[End] = Counter()

    def slots(self) -> set[int]:
        """Return the slots that are known to have a bound."""
        return {slot for slot, _ in self._seen}

    def before_step(self) -> None:
        """Note the ranges before such a step."""
        members = members_of(self._replicas.learners()[0].optimizer)
        hooks = (hook for own in members for hook in hooks_of(own, "step", "post").values())
        may_clamp = not all([*map(is_stock, members), *(isinstance(e, WeakHook) for e in hooks)])
        stepped = with_gradients(self._replicas.synced.enrolled) if may_clamp else set()
        self._before = self._ends(stepped and stepped | self.slots())

    @torch.no_grad()
    def after_step(self) -> None:
        """Find the bounds, before the round."""
        before, self._before, self._in_force = self._before, {}, {}
        enrolled = self._replicas.synced.enrolled
        for end, now in self._ends({slot for slot, _ in before}).items():
            if now < self._seen.get(end, -math.inf):
                del self._seen[end]
            if end not in self._seen and now in (0, before.get(end)):
                self._seen |= {end: now} if _is_pushed(enrolled[end[0]], end[1], now) else {}
            if end in self._seen or (now >= 0 and self._held_back[end] < _TRUSTED_ROUNDS):
                self._in_force[end] = self._seen.get(end, 0.0)

    @torch.no_grad()
    def after_round(self, writing: Callable[[], AbstractContextManager[None]]) -> None:
        """Take back what the round has moved past them, inside ``with writing()``."""
        in_force, self._in_force = self._in_force, {}
        enrolled = self._replicas.synced.enrolled
        ends = self._ends({slot for slot, _ in in_force})
        if broken := [end for end, bound in in_force.items() if ends.get(end, bound) < bound]:
            self._held_back.update(broken)
            with writing():
                for slot, side in broken:
                    values, bound = local_tensor(enrolled[slot]), side * in_force[slot, side]
                    values.clamp_(min=bound) if side > 0 else values.clamp_(max=bound)

    @torch.no_grad()
    def _ends(self, slots: Collection[int]) -> dict[End, float]:
        if not slots:
            return {}
        enrolled, device = self._replicas.synced.enrolled, self._replicas.device
        tensors = {slot: local_tensor(enrolled[slot]) for slot in slots if slot < len(enrolled)}
        ranges = {
            slot: torch.stack(values.aminmax()).to(device)
            for slot, values in tensors.items()
            if values.numel() and not values.is_complex()
        }
        rows = torch.stack([*ranges.values()]).tolist() if ranges else []
        return {
            (slot, side): side * value
            for slot, row in zip(ranges, rows, strict=True)
            for side, value in zip((1, -1), row, strict=True)
        }


def _is_pushed(parameter: Tensor, side: int, end: float) -> bool:
    if parameter.grad is None or parameter.grad.is_sparse:
        return False
    values, gradient = local_tensor(parameter), local_tensor(parameter.grad)
    return gradient.shape == values.shape and bool(
        (side * gradient[values == side * end] > 0).any()
    )
