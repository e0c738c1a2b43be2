"""An array in a file, with what the file says about it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hsgd.data.errors import unreadable
from hsgd.data.packing import Packing

_MOST_LISTED = 12


@dataclass(frozen=True)
class Coordinate:
    name: str
    dimensions: tuple[str, ...]
    values: NDArray[np.float64]
    attributes: dict[str, Any] = field(default_factory=dict)


#: By "t", "c", "h" and "w", an axis's own; "latitude" and "longitude", of one or two axes; and
#: "crs", whose attributes are a CF grid mapping.
Coordinates = dict[str, Coordinate]


@dataclass(eq=False)
class Variable:
    """``array`` can be sliced like NumPy's, gives stored values, and may return masked arrays.

    Attributes:
        axes: a letter for each axis: time, channel, height, width, or "?" where the file does not
            say.
        chunks: the shape of the pieces that the file can read on their own.
        dimensions: the axes' names, in formats that name arrays and axes.
        attributes: its units and description.
        bands: a raster's names for its channels, if each has one of its own.
    """

    name: str
    array: Any
    axes: str = ""
    packing: Packing = field(default_factory=Packing)
    coordinates: Coordinates = field(default_factory=dict, repr=False)
    chunks: Sequence[int] | None = None
    dimensions: tuple[str, ...] = ()
    attributes: dict[str, Any] = field(default_factory=dict)
    file: str = ""
    bands: Sequence[str] = ()

    def __post_init__(self) -> None:
        self.axes = self.axes or "?" * len(self.shape)

    def __str__(self) -> str:
        if not self.dimensions:
            return f"{self.name} {self.shape}"
        sizes = (f"{name} {size}" for name, size in zip(self.dimensions, self.shape, strict=True))
        return f"{self.name} ({', '.join(sizes)})"

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.array.shape)

    @property
    def has_grid(self) -> bool:
        return self.axes.count("h") == self.axes.count("w") == 1

    def size(self, axis: str) -> int:
        return self.shape[self.axes.index(axis)] if axis in self.axes else 1

    def is_called(self, name: str) -> bool:
        """In full, or without its group or struct."""
        return self.name == name or self.name.endswith((f"/{name}", f".{name}"))

    def read(self, index: tuple[slice, ...] | None = None) -> NDArray[np.float64]:
        """In physical units, with NaN where missing."""
        index = index or (slice(None),) * len(self.shape)
        try:
            stored = np.asanyarray(self.array[index])
        except Exception as error:  # each library and codec has exceptions of its own
            raise unreadable(self.file or self.name, error) from error
        return self.packing.decode(stored, self.shape, index)

    def blocks(self, most_values: int) -> Iterator[tuple[slice, ...]]:
        """Of whole chunks, so that each chunk is decompressed once."""
        sizes = [min(a, b) for a, b in zip(self.chunks or itertools.repeat(1), self.shape)]  # noqa: B905
        order = range(len(sizes))
        column_major = isinstance(self.array, np.ndarray) and np.isfortran(self.array)
        for axis in order if column_major else reversed(order):
            grown = sizes[axis] * max(most_values // math.prod(sizes), 1)
            sizes[axis] = min(grown, self.shape[axis])
        slices_by_axis = (
            [slice(start, min(start + size, extent)) for start in range(0, extent, size)]
            for size, extent in zip(sizes, self.shape, strict=True)
        )
        return itertools.product(*slices_by_axis)


def listed(things: Sequence[object]) -> str:
    more = len(things) - _MOST_LISTED
    return ", ".join(map(str, things[:_MOST_LISTED])) + (f" and {more} more" if more > 0 else "")
