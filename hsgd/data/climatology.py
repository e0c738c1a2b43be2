"""The mean of the training frames at each point of the season."""

from __future__ import annotations

from collections.abc import Iterable
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from hsgd.data.cache import on_disk
from hsgd.data.cube import Cube
from hsgd.data.feeding import Pixels
from hsgd.data.times import Season


def climatology(cube: Cube, season: Season, scratch: IO[bytes]) -> Pixels:
    """(phases, channels, height, width), in ``scratch``. NaN where training sees no value."""
    channels, _, *image = cube.values.shape
    phases = season.phase(cube.timeline.times)[: cube.holdout.first_test_frame]
    found = on_disk(scratch, (season.count, channels, *image), np.float32)
    for phase, means in enumerate(found):
        frames = frames_at(phase, phases)
        for mean, values in zip(means, cube.values, strict=True):
            mean[:] = mean_of(values[at] for at in frames)
    return found


def frames_at(phase: int, training_phases: NDArray[Any]) -> list[int]:
    """All training frames, for a phase that gaps have left without any."""
    return np.flatnonzero(training_phases == phase).tolist() or list(range(len(training_phases)))


def mean_of(frames: Iterable[Pixels]) -> Pixels:
    """NaN where none has a value."""
    total: Any = 0
    count: Any = 0
    for pixels in frames:
        total, count = total + np.nan_to_num(pixels), count + np.isfinite(pixels)
    return np.where(count, total / np.maximum(count, 1), np.nan).astype(np.float32)
