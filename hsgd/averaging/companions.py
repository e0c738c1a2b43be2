"""What travels beside the parameters and is averaged plainly: buffers and optimizer moments."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from hsgd.averaging.blocks import Stacked
from hsgd.averaging.learners import Learner
from hsgd.transport.payload import Payload

_RULES = ("mean", "mean_with_infinities", "first")
#: State of torch's optimizers that may well change its sign.
_SIGNED = ("/momentum_buffer", "/exp_avg", "/grad_avg", "/ax", "/prev")


def buffers(payload: Payload, parameters: int) -> dict[str, Stacked]:
    """The payload after its first ``parameters`` tensors, by names that begin with their rule."""
    lists = payload.mean[parameters:], payload.mean_with_infinities, payload.first
    pairs = zip(_RULES, lists, strict=True)
    return {f"{rule}/{at}": tensor for rule, each in pairs for at, tensor in enumerate(each)}


def moments(learners: Sequence[Learner], rows: Sequence[int]) -> dict[str, Stacked]:
    """Those that all of these local workers hold."""
    if len(learners) == 1:
        return dict(learners[0].moments())
    held = {row: learners[row].moments() for row in rows}
    names = set.intersection(*map(set, held.values()))
    return {name: {row: held[row][name] for row in rows} for name in names}


def parameter_of(moment: str) -> int:
    return int(moment.split("/")[1])


def as_payload(tensors: Mapping[str, Tensor]) -> Payload:
    payload = Payload()
    for name, tensor in tensors.items():
        rule = name.partition("/")[0]
        getattr(payload, rule if rule in _RULES else "mean").append(tensor)
    return payload


def landed(name: str, now: Tensor, before: Tensor, result: Tensor) -> Tensor:
    """Values that have moved on from ``before`` while the round was in flight, with its result."""
    if now.dtype == torch.bool:
        return torch.where(now == before, result, now)
    moved = torch.where(now == before, result, now + (result - before))
    if not now.is_floating_point() or not now.numel() or name.endswith(_SIGNED):
        return moved
    # A variance that has shrunk meanwhile could turn negative. There the result stands alone.
    never_negative = (torch.minimum(now, result) >= 0).reshape(len(now), -1).all(1)
    return torch.where(
        never_negative.view(-1, *[1] * (now.dim() - 1)) & (moved <= 0), result, moved
    )
