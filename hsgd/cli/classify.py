"""Classifying each pixel of a scene from the window around it."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from hsgd.data.scenes import Scene, held_out_area
from hsgd.data.splits import dirichlet
from hsgd.dchag import ChannelAggregator, Classifier, Transformer

_WINDOW, _PATCH, _DIM, _HEADS, _DEPTH = 9, 3, 48, 4, 2


class Classification:
    metric = "accuracy"

    def __init__(self, scene: Scene, flags: Namespace, worker: int) -> None:
        self._flags, self._worker, self._labels = flags, worker, scene.labels
        held_out = held_out_area(*scene.labels.shape)
        seen = scene.values[:, ~held_out, None]
        values = (scene.values - seen.mean(1, keepdims=True)) / seen.std(1, keepdims=True)
        # A window shows only pixels of its own area, so the two areas share none.
        margin = ((0, 0), (_WINDOW // 2,) * 2, (_WINDOW // 2,) * 2)
        self._areas = {test: np.pad(values * (held_out == test), margin) for test in (False, True)}
        training = np.argwhere((scene.labels > 0) & ~held_out)
        shares = dirichlet(
            scene.labels[tuple(training.T)], flags.workers, flags.skew, seed=flags.seed
        )
        self._own = training[shares[worker]]
        self._test = np.argwhere((scene.labels > 0) & held_out)[worker :: flags.workers]
        self.samples = len(self._own)
        self.model = Classifier(
            ChannelAggregator(len(values), _PATCH, _DIM, _HEADS),
            Transformer(_DIM, _DEPTH, _HEADS),
            (_WINDOW // _PATCH) ** 2,
            int(scene.labels.max()),
        )

    def training_batches(self) -> Iterator[tuple[Tensor, ...]]:
        random = np.random.default_rng([self._flags.seed, self._worker])
        while True:
            yield self.batch(random.choice(self._own, self._flags.batch_size), test=False)

    def test_batches(self) -> Iterator[tuple[Tensor, ...]]:
        for start in range(0, len(self._test), 32):
            yield self.batch(self._test[start : start + 32], test=True)

    def batch(self, pixels: NDArray[np.int64], test: bool) -> tuple[Tensor, ...]:
        windows = [self._areas[test][:, y : y + _WINDOW, x : x + _WINDOW] for y, x in pixels]
        return torch.from_numpy(np.stack(windows)), torch.from_numpy(
            self._labels[tuple(pixels.T)] - 1
        )

    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.model(images), labels)

    def score(self, images: Tensor, labels: Tensor) -> tuple[float, float]:
        """The metric's sum, and what to divide it by."""
        return float((self.model(images).argmax(1) == labels).sum()), len(labels)
