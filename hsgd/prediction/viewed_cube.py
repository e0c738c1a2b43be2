"""A cube as a model sees it, for training that model further."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, cast

import numpy as np

from hsgd.data.cube import Cube
from hsgd.data.feeding import Pixels
from hsgd.prediction.model_file import Contents
from hsgd.prediction.view import View


def viewed_cube(model: Contents, view: View) -> Cube:
    """The view's cube with the model's channels, normalisation, direction and classes.

    Its values are converted as they are read, since a copy could take a terabyte. They can be read
    only as a ``WindowReader`` does.
    """
    own, trained = view.cube, model.data
    grid = {} if model.forecasts is None else trained.coordinates
    coordinates = {key: each for key, each in grid.items() if key != "t"}
    coordinates |= {key: each for key, each in own.coordinates.items() if key == "t"}
    labels = None
    if own.labels is not None and model.architecture.task == "classify":
        numbers = np.array([0, *(trained.classes.index(each) + 1 for each in own.classes)])
        labels = numbers[own.labels[np.ix_(view.rows, view.columns)]]
    described: dict[str, Any] = vars(trained) | {"coordinates": coordinates}
    values = cast(Pixels, _Values(view, range(len(trained.names))))
    return replace(own, **described, values=values, labels=labels)


class _Values:
    """Answers ``values[channels]`` and ``values[:, frame, rows, columns]``, all with slices."""

    def __init__(self, view: View, channels: range) -> None:
        self._view, self._channels = view, channels
        self.shape = len(channels), view.cube.values.shape[1], len(view.rows), len(view.columns)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: slice | tuple[slice, int, slice, slice]) -> _Values | Pixels:
        if isinstance(index, slice):
            return _Values(self._view, self._channels[index])
        channels, frame = self._channels[index[0]], index[1]
        rows, columns = range(self.shape[2])[index[2]], range(self.shape[3])[index[3]]
        window = rows.start, columns.start, len(rows), len(columns)
        return self._view.read(frame, *window, part=slice(channels.start, channels.stop))
