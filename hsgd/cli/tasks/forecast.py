"""Forecasting fields a few frames ahead, as departures from their climatology."""

from __future__ import annotations

import itertools
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hsgd.cli.tasks.base import Scores, Task, stacked
from hsgd.data.climatology import climatology, frames_at, mean_of
from hsgd.data.cube import Cube
from hsgd.data.errors import DataError
from hsgd.data.feeding import Batch, Pixels
from hsgd.data.times import Timeline
from hsgd.dchag import latitude_weights
from hsgd.dchag.head import squared_error
from hsgd.prediction.model_file import Contents, Forecasts

#: The frame to start from, how many frames ahead, and the window's top and left.
Case = tuple[int, int, int, int]


class Forecasting(Task):
    defaults: ClassVar = {"steps": 300, "window": 144, "patch": 6, "batch_size": 4}

    def __init__(self, cube: Cube, flags: Namespace, *place: Any) -> None:
        super().__init__(cube, flags, *place)
        holdout, latitudes = self.cube.holdout, self.cube.latitudes
        self._starts = np.array_split(_starts(cube, flags.lead), flags.workers)[self.worker]
        self.samples = len(self._starts)
        tops, lefts = range(0, holdout.height, self.height), range(0, holdout.width, self.width)
        self._corners = list(itertools.product(tops, lefts))
        if self.view is not None:  # This site may have only a part of the run's grid.
            self._corners = self.view.corners(self.height, self.width)
        self.metric = "latitude-weighted " * (latitudes is not None) + "mean squared error"
        degrees = np.zeros((holdout.height + self.height, holdout.width + self.width))
        if latitudes is not None:
            degrees[: holdout.height, : holdout.width] = latitudes.reshape(holdout.height, -1)
        self._weights = latitude_weights(torch.tensor(np.nan_to_num(degrees)))[..., 0].float()
        self.use_season(flags.season)

    def use_season(self, frames: int | None) -> None:
        """By default, that of the time axis. Across sites it is always the run's."""
        timeline = self.cube.timeline
        times, self._season_frames = timeline.times, frames
        if self.run is None or self.run.forecasts is None:
            self.season = timeline.season(self.cube.holdout.first_test_frame, frames)
        else:
            self.season = self.run.forecasts.season
            theirs = Timeline(self.run.data.coordinates.get("t"), self.run.shape[1])
            if theirs.scale != timeline.scale:  # The frames count from the run's first.
                times = theirs.times[0] + theirs.step * np.arange(len(times))
        self._phases = self.season.phase(times)

    @staticmethod
    def check(cube: Cube, flags: Namespace) -> None:
        training = cube.holdout.first_test_frame
        if training < max(flags.workers + flags.lead, 2 * (flags.season or 1)):
            raise DataError(
                f"{training} training frames are too few for --workers {flags.workers}, "
                f"--lead {flags.lead} and --season {flags.season or 1}; to forecast, mark time "
                "with t in --layout"
            )
        if len(_starts(cube, flags.lead)) < flags.workers or not _tested(cube, flags.lead):
            raise DataError(
                "gaps in time leave too few frames that follow each other: lower --lead, or count "
                "frames with --ignore-coordinates"
            )

    @staticmethod
    def notes(cube: Cube, flags: Namespace) -> list[str]:
        timeline = cube.timeline
        season = timeline.season(cube.holdout.first_test_frame, flags.season)
        parts = " x ".join(str(each.count) for each in season.cycles)
        found = [f"Season of {parts} parts" if parts else "No season: the climatology is one mean"]
        if timeline.uneven:
            found.append("The frames are unevenly spaced: --lead counts frames")
        if gaps := timeline.stretches[-1]:
            found.append(f"Gaps in time: {gaps}. No forecast reaches across one")
        return found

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
        moments = _tested(self.cube, self.flags.lead)
        cases = [(*moment, *corner) for moment in moments for corner in self._corners]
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
        """The batch is the first worker's first, so it starts with the first test case."""
        _, _, later, _, climates = batch
        fields = {"truth": later, **self._guesses(batch)}
        maps = {name: self.all_channels(each + climates[:, 1])[0] for name, each in fields.items()}
        if folder is None:
            return None
        from hsgd.cli.tasks.maps import draw_maps

        start, lead = _tested(self.cube, self.flags.lead)[0]
        figure = draw_maps(self.cube, maps, (start, start + lead), self._corners[0])
        figure.savefig(picture := folder / "maps.png", dpi=110)
        return picture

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
            climates.append([self._climate(self._phases[at], top, left) for at in frames])
        climate = stacked(climates)
        now, later = (stacked(fields) - climate).unbind(1)
        leads = torch.tensor([case[1] / self.flags.lead for case in cases])
        weights = torch.stack(
            [self._weights[None, y : y + self.height, x : x + self.width] for *_, y, x in cases]
        )
        return now, leads, later, weights, climate

    def _climate(self, phase: int, top: int, left: int) -> Pixels:
        """The mean of the training frames at this point of the season."""

        def own_mean() -> Pixels:
            frames = frames_at(phase, self._phases[: self.cube.holdout.first_test_frame])
            place = top, left, self.height, self.width
            return mean_of(self.reader.read(at, *place) for at in frames)

        def mean() -> Pixels:
            if self.run is None or self.run.forecasts is None:
                return np.nan_to_num(own_mean())
            whole = self.run.forecasts.climatology[phase, self.aggregator.local_channels].numpy()
            part = whole[:, top : top + self.height, left : left + self.width]
            beyond = (0, 0), (0, self.height - part.shape[1]), (0, self.width - part.shape[2])
            return np.nan_to_num(np.pad(part, beyond))

        return self.reader.remembered(("climate", phase, top, left), mean)

    @classmethod
    def described(cls, cube: Cube, flags: Namespace, scratch: IO[bytes]) -> Contents:
        season = cube.timeline.season(cube.holdout.first_test_frame, flags.season)
        means = torch.from_numpy(climatology(cube, season, scratch))
        forecasts = Forecasts(flags.lead, season, means)
        return replace(super().described(cube, flags, scratch), forecasts=forecasts)

    def contents(self, scratch: IO[bytes]) -> Contents:
        # A checkpoint may have brought another season than the flags'.
        flags = Namespace(**vars(self.flags) | {"season": self._season_frames})
        return self.run or self.described(self.cube, flags, scratch)


def _starts(cube: Cube, lead: int) -> NDArray[np.intp]:
    """No training target reaches into the test frames, or across a gap."""
    stretches = cube.timeline.stretches[: cube.holdout.first_test_frame]
    return np.flatnonzero(stretches[:-lead] == stretches[lead:])


def _tested(cube: Cube, leads: int) -> list[tuple[int, int]]:
    holdout, stretches = cube.holdout, cube.timeline.stretches
    return [
        (target - lead, lead)
        for target in reversed(range(holdout.first_test_frame, holdout.frames))
        for lead in range(1, leads + 1)
        if stretches[target - lead] == stretches[target]
    ]
