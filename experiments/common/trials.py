"""The contenders of the headline benchmark, and what one trial of each is made of."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import nn, optim

from hsgd import Level
from hsgd.replica.matrices import hidden_matrices

DDP, POWER_SGD, MUON = "DDP", "DDP with PowerSGD", "DDP with Muon"
AVERAGER, DILOCO, STREAMING = "PyTorch's averager", "torchft's DiLoCo", "Streaming DiLoCo"
OURS, OURS_WITH_MUON = "hsgd", "hsgd with Muon"
PEERS = DDP, POWER_SGD, MUON, AVERAGER, DILOCO, STREAMING
SYNCHRONOUS = PEERS[:3]
#: Streaming DiLoCo's. It lands as late as it can, since on these links its rounds are the limit.
FRAGMENTS = 3
#: 100 ms, beside the half-second step of a model of a billion parameters.
ROUND_TRIP_STEPS = 0.2


@dataclass(frozen=True)
class Trial:
    task: str
    contender: str
    lr: float
    seed: int = 0
    period: int = 1
    #: The outer rate and Nesterov momentum.
    outer: tuple[float, float] | None = None
    #: PowerSGD's.
    rank: int = 0
    overlap: int = 0
    #: Only hsgd's losses depend on these, since it plans from them. The peers run DDP inside sites.
    rho: int = 0
    sites: int = 2
    per_site: int = 1
    steps: int | None = None

    def __str__(self) -> str:
        named = {"period": self.period > 1 and self.period, "outer": self.outer}
        named |= {"rank": self.rank, "overlap": self.overlap}
        return ", ".join([f"lr {self.lr:g}", *(f"{k} {v}" for k, v in named.items() if v)])

    @property
    def workers(self) -> int:
        return self.sites * self.per_site

    def outer_optimizer(self, parameters: Iterable[nn.Parameter]) -> optim.Optimizer:
        lr, momentum = self.outer or (1.0, 0.0)
        return optim.SGD(parameters, lr, momentum, nesterov=momentum > 0)

    def levels(self) -> list[Level]:
        """What a peer with local steps computes."""
        outer = self.outer and self.outer_optimizer
        if self.contender != STREAMING:
            return [Level(self.period, outer_optimizer=outer or None)]
        streaming = {"fragments": FRAGMENTS, "overlap_steps": self.overlap}
        return [Level(self.period, outer_optimizer=outer or None, compress="int4", **streaming)]  # type: ignore[arg-type]


def round_trip_steps(rho: int) -> float:
    return ROUND_TRIP_STEPS if rho >= 60 else 0.0


def inner_optimizers(trial: Trial, model: nn.Module) -> functools.partial[list[optim.Optimizer]]:
    """A function of the parameters of ``model``, or of a copy of it."""
    hidden = hidden_matrices(model, []) if trial.contender in (MUON, OURS_WITH_MUON) else []
    chosen = {id(each) for each in hidden if each.dim() == 2}  # all that torch's Muon takes
    kinds = [id(each) in chosen if each.requires_grad else None for each in model.parameters()]
    return functools.partial(_built, trial.lr, kinds)


def _built(
    lr: float, kinds: Sequence[bool | None], parameters: Iterable[nn.Parameter]
) -> list[optim.Optimizer]:
    pairs = list(zip(parameters, kinds, strict=True))
    rest, matrices = ([each for each, kind in pairs if kind is wanted] for wanted in (False, True))
    found: list[optim.Optimizer] = []
    if matrices:
        found.append(torch.optim.Muon(matrices, lr, 0.01, adjust_lr_fn="match_rms_adamw"))
    return [*found, optim.AdamW(rest, lr, (0.9, 0.98), fused=True)] if rest else found
