"""The two small workloads of the autotune experiment, for 2 sites of 2 workers."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from experiments.common import tasks
from experiments.common.images import load, perceptron
from hsgd.data import splits
from hsgd.data.labelled import DEBIAN_FASHION_MNIST

SITES = [[0, 1], [2, 3]]
WORKERS = 4
#: Validation losses that averaging at every step reaches in 500 to 1,000 steps.
TARGETS = {"perceptron": 0.44, "language model": 2.15}
EVALUATE_EVERY, MOST_STEPS = 32, 6400
_BATCH, _CONTEXT, _VALIDATION = 32, 8, 2000


@dataclass(frozen=True)
class Problem:
    #: "perceptron", under SGD, or "language model", under AdamW.
    model: str
    #: Dirichlet alpha of the workers' classes, or of their topics: less skews more.
    alpha: float
    seed: int = 0


class Workload:
    def __init__(self, problem: Problem) -> None:
        self._problem, self._sees_images = problem, problem.model == "perceptron"
        inputs, labels, _ = _data(problem.model)
        self._validation = inputs[:_VALIDATION], labels[:_VALIDATION]
        self._inputs, self._labels = inputs[_VALIDATION:], labels[_VALIDATION:]
        self._shares = _shares(problem)
        self.weights = [float(len(share)) for share in self._shares]
        torch.manual_seed(problem.seed)
        self.model = perceptron(inputs.shape[1]) if self._sees_images else _characters()

    def optimizer(self, parameters: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
        if self._sees_images:
            return torch.optim.SGD(parameters, 0.05)
        return torch.optim.AdamW(parameters, 6e-3, (0.9, 0.98), fused=True)

    def batches(self, worker: int | slice = slice(None)) -> Iterator[tuple[Tensor, Tensor]]:
        """Endless batches for all workers, or the very same ones of one worker."""
        random = np.random.default_rng(self._problem.seed)
        while True:
            drawn = np.stack([random.choice(each, (64, _BATCH)) for each in self._shares], axis=1)
            for chosen in torch.from_numpy(drawn)[:, worker]:
                yield nn.functional.embedding(chosen, self._inputs), self._labels[chosen]

    @torch.no_grad()
    def loss_of_mean(self, rows: Tensor) -> float:
        """The validation loss, from a row of parameters for each worker."""
        mean = torch.tensor(self.weights) / sum(self.weights) @ rows
        nn.utils.vector_to_parameters(mean, self._judge.parameters())
        inputs, labels = self._validation
        return float(nn.functional.cross_entropy(self._judge(inputs), labels))

    @functools.cached_property
    def _judge(self) -> nn.Module:
        return Workload(self._problem).model


def _characters() -> nn.Module:
    """The next character from the last few (Bengio et al., 2003)."""
    hidden = nn.Linear(16 * _CONTEXT, 192), nn.ReLU(), nn.Linear(192, 128)
    return nn.Sequential(nn.Embedding(128, 16), nn.Flatten(), *hidden)


@functools.cache
def _shares(problem: Problem) -> list[splits.Indices]:
    kinds = _data(problem.model)[2][_VALIDATION:]
    return splits.dirichlet(kinds, WORKERS, problem.alpha, seed=problem.seed)


@functools.cache
def _data(model: str) -> tuple[Tensor, Tensor, Tensor]:
    """Inputs, labels, and the kinds by which they are dealt to the workers."""
    return _images() if model == "perceptron" else _text()


def _images() -> tuple[Tensor, Tensor, Tensor]:
    folder = DEBIAN_FASHION_MNIST
    data = load(str(folder) if folder.is_dir() else "digits")
    copies = -(-2 * _VALIDATION // len(data.train_labels))  # the digits are few
    images = torch.tensor(data.train_images).flatten(1).float().repeat(copies, 1)
    labels = torch.tensor(data.train_labels).repeat(copies)
    return images.sub_(images.mean()).div_(images.std()), labels, labels


def _text() -> tuple[Tensor, Tensor, Tensor]:
    """A topic is a tenth of the text, whose files are in the order of their paths."""
    codes = tasks.read_text()
    starts = np.random.default_rng(0).choice(len(codes) - _CONTEXT, 400_000, replace=False)
    windows = torch.from_numpy(codes[starts[:, None] + np.arange(_CONTEXT + 1)]).long()
    topics = torch.from_numpy(starts * 10 // len(codes))
    return windows[:, :-1].contiguous(), windows[:, -1].contiguous(), topics
