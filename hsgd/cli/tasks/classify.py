"""Classifying each pixel of a scene from the window around it."""

from __future__ import annotations

import math
from argparse import Namespace
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from hsgd.cli.tasks.base import Scores, Task, stacked
from hsgd.data.cube import Cube
from hsgd.data.errors import DataError
from hsgd.data.feeding import Batch
from hsgd.data.splits import dirichlet


class Classification(Task):
    metric = "accuracy"
    defaults: ClassVar = {"steps": 2000, "window": 9, "patch": 3, "batch_size": 16}

    def __init__(self, cube: Cube, flags: Namespace, *place: Any) -> None:
        super().__init__(cube, flags, *place)
        training, self._test = _labelled_pixels(self.cube)
        shares = dirichlet(training[:, 2], flags.workers, flags.skew, seed=flags.seed)
        self._own = training[shares[self.worker]]
        self.samples = len(self._own)

    @staticmethod
    def check(cube: Cube, flags: Namespace) -> None:
        if cube.labels is None or cube.values.shape[1] > 1:
            raise DataError("--task classify needs one scene and its --labels; or try --task mae")
        training, test = _labelled_pixels(cube)
        if len(training) < flags.workers or not len(test):
            raise DataError(
                f"--labels marks {len(training)} training and {len(test)} test pixels, too few for "
                f"{flags.workers} workers (0 means unlabelled)"
            )

    @staticmethod
    def window_size(extent: int, flags: Namespace) -> int:
        return flags.patch * math.ceil(flags.window / flags.patch)

    def training_batches(self) -> Iterator[Batch]:
        while True:
            yield self._batch(self.random.choice(self._own, self.flags.batch_size), test=False)

    def test_batches(self) -> Iterator[Batch]:
        return (self._batch(pixels, test=True) for pixels in self.shares_of_test(self._test))

    def loss(self, batch: Batch) -> Tensor:
        return F.cross_entropy(self.model(batch[0]), batch[1])

    def scores(self, batch: Batch) -> Scores:
        images, labels = batch
        return {"model": (float((self.model(images).argmax(1) == labels).sum()), len(labels))}

    def _batch(self, pixels: NDArray[np.int64], test: bool) -> Batch:
        corners = (pixels[:, :2] - self.height // 2).tolist()
        return stacked(self.window(0, y, x, test=test) for y, x in corners), stacked(pixels[:, 2])


def _labelled_pixels(cube: Cube) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Rows of (y, x, class from 0), for training and for testing."""
    assert cube.labels is not None
    known = cube.labels > 0
    pixels = np.column_stack([np.argwhere(known), cube.labels[known] - 1])
    held_out = cube.holdout.mask(0, 0, 0, *known.shape)[known]
    return pixels[~held_out], pixels[held_out]
