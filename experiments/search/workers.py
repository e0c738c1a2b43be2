"""The models and inner optimizers of many runs, as tensors of (runs, workers, values)."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn, optim
from torch.func import functional_call, grad, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel

from experiments.common.long_tasks import workload
from experiments.common.tasks import Batch
from experiments.search.codes import orthogonalised
from experiments.search.trials import Trial
from hsgd.dchag import forms
from hsgd.dchag.attention import Partial, Weights, patch_size
from hsgd.dchag.head import to_patches
from hsgd.replica.matrices import hidden_matrices

_BETAS, _DECAY, _MUON_MOMENTUM = (0.9, 0.98), 0.01, 0.95
#: Where a matrix lies among a model's values, and its rows and columns.
Matrix = tuple[slice, tuple[int, int]]


def column(values: Sequence[float], device: torch.device) -> Tensor:
    """A number for each run, in a shape that applies it to all its workers and values."""
    return torch.tensor(values, dtype=torch.float32, device=device).view(-1, 1, 1)


@contextlib.contextmanager
def vectorisable() -> Iterator[None]:
    """Replace torch's fused attention and that of D-CHAG, which ``vmap`` cannot take."""
    with sdpa_kernel(SDPBackend.MATH), mock.patch.object(forms, "attend", _attend_folded):
        yield


def inner_optimizers(
    trial: Trial, model: nn.Module
) -> Callable[[Iterable[nn.Parameter]], list[optim.Optimizer]]:
    """torch's own, which ``Workers`` follows. They take the parameters of ``model`` or a copy."""
    hidden = {id(p) for p in hidden_matrices(model, []) if p.dim() == 2 and trial.setting.muon}
    kinds = [id(p) in hidden if p.requires_grad else None for p in model.parameters()]

    def built(parameters: Iterable[nn.Parameter]) -> list[optim.Optimizer]:
        pairs = list(zip(parameters, kinds, strict=True))
        rest, matrices = ([p for p, kind in pairs if kind is wanted] for wanted in (False, True))
        adamw = optim.AdamW(rest, trial.lr, _BETAS, weight_decay=_DECAY, fused=True)
        if not matrices:
            return [adamw]
        return [optim.Muon(matrices, trial.lr, _DECAY, adjust_lr_fn="match_rms_adamw"), adamw]

    return built


class Workers:
    """Takes the local steps of trials that share a setting.

    Under DDP one worker stands for all, unless BatchNorm has to see each one's batch.
    """

    def __init__(self, trials: Sequence[Trial], device: torch.device, compiled: bool) -> None:
        self.setting, self._device = trials[0].setting, device
        seeds = sorted({trial.seed for trial in trials})
        self._works = [workload(self.setting.task, seed, self.setting.batch) for seed in seeds]
        self._seed_of = torch.tensor([seeds.index(trial.seed) for trial in trials], device=device)
        models = [work.model.to(device) for work in self._works]
        self._model = model = models[0]
        normalises = any(isinstance(layer, nn.BatchNorm2d) for layer in model.modules())
        self.count = self.setting.workers if normalises or not self.setting.synchronous else 1
        self._trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.sizes = [p.numel() for p in self._trained.values()]
        first = [
            torch.cat([p.detach().flatten() for p in e.parameters() if p.requires_grad])
            for e in models
        ]
        self.values = torch.stack(first)[self._seed_of, None].repeat(1, self.count, 1)
        self._statistics = {
            name: buffer.repeat(len(trials) * self.count, 1)
            for name, buffer in model.named_buffers()
            if "running_" in name
        }
        for layer in model.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.num_batches_tracked = None
        self.matrices = self._placed([p for p in self._trained.values() if p.dim() > 1])
        self.hidden = self._placed(hidden_matrices(model, []))
        self._under_muon = self._placed([p for p in hidden_matrices(model, []) if p.dim() == 2])
        self._moments = torch.zeros_like(self.values), torch.zeros_like(self.values)
        self._lr = column([trial.lr * trial.rule.inner_rate for trial in trials], device)
        self._decay = column([_DECAY * trial.rule.decay for trial in trials], device)
        self._forgetting = (
            column([(1 - _BETAS[0]) * trial.rule.forgetting_1 for trial in trials], device),
            column([(1 - _BETAS[1]) * trial.rule.forgetting_2 for trial in trials], device),
        )
        self._muon_momenta = [
            torch.zeros_like(self.values[..., place]) for place, _ in self._under_muon
        ]
        wrap: Callable[[Any], Any] = torch.compile if compiled else lambda function: function
        self._gradients_of, self._adamw = wrap(vmap(grad(self._loss))), wrap(_adamw)

    def gradients(self) -> Tensor:
        batch = []
        for by_seed in zip(*(next(work.batches) for work in self._works), strict=True):
            stacked = torch.stack(by_seed).to(self._device, non_blocking=True)
            batch.append(stacked[self._seed_of].unflatten(1, (self.count, -1)).flatten(0, 1))
        with vectorisable():
            found = self._gradients_of(self.values.flatten(0, 1), self._statistics, tuple(batch))
        return found.view_as(self.values)

    def step(self, gradients: Tensor, step: int, share: float) -> None:
        """Take ``step``, which counts from 1, at this ``share`` of each run's rate."""
        lr, matrices = self._lr * share, self._under_muon * self.setting.muon
        kept = 1 - lr * self._decay
        results = [
            self.values[..., place] * kept - lr * _muon(gradients[..., place], m, shape)
            for (place, shape), m in zip(matrices, self._muon_momenta, strict=False)
        ]
        corrections = [1 - (1 - rate) ** step for rate in self._forgetting]
        self._adamw(
            self.values, gradients, *self._moments, lr, kept, *self._forgetting, *corrections
        )
        for (place, _), result in zip(matrices, results, strict=True):
            self.values[..., place] = result

    @torch.no_grad()
    def losses(self, of_mean: bool) -> list[float]:
        """Each run's validation loss, of the workers' mean or of the first worker's weights."""
        weights = self.values.mean(1) if of_mean else self.values[:, 0]
        batches = [tuple(t.to(self._device) for t in batch) for batch in self._works[0].validation]
        means = {k: v.unflatten(0, (-1, self.count)).mean(1) for k, v in self._statistics.items()}
        self._model.eval()
        found = [
            sum(self._loss(own, {k: v[run] for k, v in means.items()}, each) for each in batches)
            for run, own in enumerate(weights)
        ]
        self._model.train()
        return [float(total) / len(batches) for total in found]

    def _loss(self, values: Tensor, statistics: dict[str, Tensor], batch: Batch) -> Tensor:
        pairs = zip(self._trained.items(), values.split(self.sizes), strict=True)
        parameters = {name: part.view(like.shape) for (name, like), part in pairs}
        return functional_call(self._model, parameters | statistics, (batch,))

    def _placed(self, chosen: Sequence[Tensor]) -> list[Matrix]:
        wanted, stops = set(map(id, chosen)), accumulate(self.sizes)
        return [
            (slice(stop - p.numel(), stop), (len(p), p.numel() // len(p)))
            for p, stop in zip(self._trained.values(), stops, strict=True)
            if id(p) in wanted
        ]


def _attend_folded(images: Tensor, tokenizer: Tensor, weights: Weights, form: str) -> Partial:
    """What ``hsgd.dchag.folded`` computes, with its letters, but left to autograd."""
    patches = to_patches(images, patch_size(tokenizer)).flatten(0, 1)
    patches = nn.functional.pad(patches.reshape(len(patches), len(tokenizer), -1), (0, 1), value=1)
    scorer = (tokenizer @ weights.probe().T).permute(2, 0, 1)  # h c k
    logits = (scorer.unsqueeze(1) * patches).sum(-1)  # h n c
    scaled = (logits.softmax(-1).unsqueeze(-1) * patches).flatten(2)
    values = scaled @ (weights.value @ tokenizer.flatten(0, 1).T).mT
    return Partial(values.transpose(0, 1), logits.logsumexp(-1).T)


def _adamw(
    values: Tensor,
    gradients: Tensor,
    mean: Tensor,
    square: Tensor,
    lr: Tensor,
    kept: Tensor,
    forgetting_1: Tensor,
    forgetting_2: Tensor,
    correction_1: Tensor,
    correction_2: Tensor,
) -> None:
    mean.lerp_(gradients, forgetting_1)
    square.lerp_(gradients.square(), forgetting_2)
    divisor = (square / correction_2).sqrt_().add_(1e-8).mul_(correction_1 / lr)
    values.mul_(kept).addcdiv_(mean, divisor, value=-1)


def _muon(gradients: Tensor, momentum: Tensor, shape: tuple[int, int]) -> Tensor:
    """The direction of torch's Muon, at the length of AdamW's."""
    ahead = gradients.lerp(momentum.lerp_(gradients, 1 - _MUON_MOMENTUM), _MUON_MOMENTUM)
    return 0.2 * math.sqrt(max(shape)) * orthogonalised(ahead.unflatten(-1, shape), 5).flatten(-2)
