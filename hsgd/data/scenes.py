"""The built-in many-channel scenes, and the area that is held out for testing."""

from __future__ import annotations

import importlib.util
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

_BLOCK = 12


class DataError(ValueError):
    """Data cannot be used. The message names the cause."""


@dataclass(frozen=True)
class Scene:
    #: (channels, height, width).
    values: NDArray[np.float32]
    #: (height, width): classes from 1, and 0 where unknown.
    labels: NDArray[np.int64]


def held_out_area(height: int, width: int) -> NDArray[np.bool_]:
    """A quarter of the scene, in blocks: neighbouring pixels are too alike to split singly."""
    block = max(min(_BLOCK, height // 2, width // 2), 1)
    rows, columns = np.indices((height, width)) // block
    return (columns + 2 * rows) % 4 == 1


def has_indian_pines() -> bool:
    return importlib.util.find_spec("tensorly") is not None


def indian_pines() -> Scene:
    """145 x 145 pixels, 200 bands, 16 classes (Baumgardner, Biehl, Landgrebe 2015; CC BY 3.0)."""
    if not has_indian_pines():
        raise DataError("Indian Pines needs the data extra: pip install tensorly")
    from tensorly.datasets import load_indian_pines

    data = load_indian_pines()
    return Scene(data.tensor.transpose(2, 0, 1).astype(np.float32), data.ticks[0].astype(np.int64))


def synthetic(channels: int = 200, size: int = 96, classes: int = 8) -> Scene:
    """Fields of random shape, each class with a smooth spectrum of its own, under noise."""
    random = np.random.default_rng(0)
    centres = random.uniform(0, size, (6 * classes, 2, 1, 1))
    labels = ((np.indices((size, size)) - centres) ** 2).sum(1).argmin(0) % classes
    spectra = random.normal(size=(channels, classes)).cumsum(0) / np.sqrt(channels)
    values = spectra[:, labels] + 2 * random.normal(size=(channels, size, size))
    return Scene(values.astype(np.float32), labels + 1)
