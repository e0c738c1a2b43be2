"""What a model has predicted, ready to be written."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from hsgd.data.joining import Field
from hsgd.data.variable import Coordinates

_BLOCK_VALUES = 2**22


@dataclass(frozen=True)
class Prediction:
    #: (channels, frames, height, width).
    values: NDArray[Any]
    fields: list[Field]
    names: list[str]
    coordinates: Coordinates
    missing: float

    def strips(self, channels: int) -> Iterator[slice]:
        height, width = self.values.shape[2:]
        step = max(_BLOCK_VALUES // (channels * width), 1)
        return (slice(top, min(top + step, height)) for top in range(0, height, step))
