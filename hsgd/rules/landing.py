"""Merging an overlapped round's result into buffers and moments that have changed meanwhile."""

from __future__ import annotations

import torch
from torch import Tensor

#: These entries in the state of torch's optimizers may well change their sign.
_SIGNED = ("/momentum_buffer", "/exp_avg", "/grad_avg", "/ax", "/prev")


def landed(name: str, now: Tensor, before: Tensor, result: Tensor) -> Tensor:
    """Return the new value of a buffer or moment, which was ``before`` when the round began.

    As a rule, the round's move, ``result - before``, is added to the value ``now``. A boolean takes
    the result only if it has not changed, and a buffer with the rule "one" only if none of it has.
    ``name`` is the tensor's name, as ``replica/extras.py`` describes it.
    """
    if now.dtype == torch.bool:
        return torch.where(now == before, result, now)
    if name.startswith("one/"):  # taken whole, or not at all
        untouched = (now == before).reshape(len(now), now[0].numel()).all(1)
        return torch.where(untouched.view(-1, *[1] * (now.dim() - 1)), result, now)
    moved = torch.where(now == before, result, now + (result - before))
    if not now.is_floating_point() or not now.numel() or name.endswith(_SIGNED):
        return moved
    # A variance that has shrunk meanwhile could turn negative. There the result stands alone.
    never_negative = (torch.minimum(now, result) >= 0).reshape(len(now), -1).all(1)
    return torch.where(
        never_negative.view(-1, *[1] * (now.dim() - 1)) & (moved <= 0), result, moved
    )
