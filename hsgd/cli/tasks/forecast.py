"""Forecasting fields a few frames ahead, as departures from their climatology."""

from __future__ import annotations

import itertools
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from hsgd.cli.tasks.base import Scores, Task, stacked
from hsgd.data.cache import Cube
from hsgd.data.errors import DataError
from hsgd.data.feeding import Batch, Pixels
from hsgd.dchag import Forecaster, latitude_weights
from hsgd.dchag.head import squared_error

#: The frame to start from, how many frames ahead, and the window's top and left.
Case = tuple[int, int, int, int]


class Forecasting(Task):
    metric = "latitude-weighted mean squared error"
    defaults: ClassVar = {"steps": 300, "window": 144, "patch": 6, "batch_size": 4}

    def __init__(self, cube: Cube, flags: Namespace, *place: Any) -> None:
        super().__init__(cube, flags, *place)
        holdout = cube.holdout
        # Each worker has a stretch of time. No training target reaches into the test frames.
        starts = np.arange(holdout.first_test_frame - flags.lead)
        self._starts = np.array_split(starts, flags.workers)[self.worker]
        self.samples = len(self._starts)
        tops, lefts = range(0, holdout.height, self.height), range(0, holdout.width, self.width)
        self._corners = list(itertools.product(tops, lefts))
        degrees = np.zeros(holdout.height) if cube.latitudes is None else cube.latitudes
        self._weights = latitude_weights(torch.tensor(np.pad(degrees, (0, self.height)))).float()
        self.model = Forecaster(self.aggregator, self.transformer(flags.depth), self.grid)

    @staticmethod
    def check(cube: Cube, flags: Namespace) -> None:
        training = cube.holdout.first_test_frame
        if training < max(flags.workers + flags.lead, 2 * flags.season):
            raise DataError(
                f"{training} training frames are too few for --workers {flags.workers}, "
                f"--lead {flags.lead} and --season {flags.season}; to forecast, mark time "
                "with t in --layout"
            )

    def training_batches(self) -> Iterator[Batch]:
        size = self.flags.batch_size
        while True:
            starts, leads = (
                self.random.choice(self._starts, size),
                self.random.choice(self.flags.lead, size) + 1,
            )
            cases = np.column_stack([starts, leads, self.random.choice(self._corners, size)])
            yield self._batch(cases.tolist())

    def test_batches(self) -> Iterator[Batch]:
        holdout = self.cube.holdout
        cases = [
            (target - lead, lead, *corner)
            for target in reversed(range(holdout.first_test_frame, holdout.frames))
            for lead in range(1, self.flags.lead + 1)
            for corner in self._corners
        ]
        return map(self._batch, self.shares_of_test(cases))

    def loss(self, batch: Batch) -> Tensor:
        now, lead, later, weights, _ = batch
        return self.model.loss(self.model(now, lead), later, weights)

    def scores(self, batch: Batch) -> Scores:
        later, weights = batch[2:4]
        return {
            name: tuple(squared_error(guess, later, weights).tolist())
            for name, guess in self._guesses(batch).items()
        }

    def draw(self, batch: Batch, folder: Path | None) -> Path | None:
        _, lead, later, _, climates = batch
        fields = {"truth": later, **self._guesses(batch)}
        maps = {name: self.all_channels(each + climates[:, 1])[0] for name, each in fields.items()}
        if folder is None:
            return None
        from hsgd.cli.tasks.pictures import draw_maps

        return draw_maps(
            self.cube, maps, round(float(lead[0]) * self.flags.lead), folder / "maps.png"
        )

    def _guesses(self, batch: Batch) -> dict[str, Tensor]:
        now, lead, _, _, climates = batch
        # Persistence repeats the field itself. Where that is missing, it falls back on climatology.
        persistence = (now + climates[:, 0] - climates[:, 1]).nan_to_num()
        return {
            "model": self.model(now, lead),
            "persistence": persistence,
            "climatology": torch.zeros_like(now),
        }

    def _batch(self, cases: list[Case]) -> Batch:
        fields, climates = [], []
        for start, lead, top, left in cases:
            frames = start, start + lead
            fields.append(
                [self.reader.read(at, top, left, self.height, self.width) for at in frames]
            )
            climates.append([self._climate(at % self.flags.season, top, left) for at in frames])
        climate = stacked(climates)
        now, later = (stacked(fields) - climate).unbind(1)
        leads = torch.tensor([case[1] / self.flags.lead for case in cases])
        weights = torch.stack(
            [self._weights[None, top : top + self.height] for _, _, top, _ in cases]
        )
        return now, leads, later, weights, climate

    def _climate(self, phase: int, top: int, left: int) -> Pixels:
        """The mean of the training frames at this point of the season."""

        def mean() -> Pixels:
            total: Any = 0
            count: Any = 0
            for frame in range(phase, self.cube.holdout.first_test_frame, self.flags.season):
                pixels = self.reader.read(frame, top, left, self.height, self.width)
                total, count = total + np.nan_to_num(pixels), count + np.isfinite(pixels)
            return (total / np.maximum(count, 1)).astype(np.float32)

        return self.reader.remembered(("climate", phase, top, left), mean)
