"""A user's data as one array, and what its channels and axes stand for."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hsgd.data.holdout import Holdout
from hsgd.data.joining import Field
from hsgd.data.placing import degrees
from hsgd.data.times import Timeline
from hsgd.data.variable import Coordinate, Coordinates


@dataclass(frozen=True)
class Description:
    """What a trained model keeps of its data.

    Attributes:
        classes: what the labels' file calls each class.
    """

    names: list[str]
    means: NDArray[np.float64]
    deviations: NDArray[np.float64]
    fields: list[Field]
    coordinates: Coordinates
    classes: list[int]

    def stored(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """For JSON, and the arrays that this names."""
        arrays = {"means": self.means, "deviations": self.deviations}

        def plain(coordinate: Coordinate | None) -> dict[str, Any] | None:
            if coordinate is None:
                return None
            arrays[key := f"coordinate {len(arrays)}"] = coordinate.values
            return vars(coordinate) | {"values": key}

        return {
            "names": self.names,
            "fields": [vars(each) | {"levels": plain(each.levels)} for each in self.fields],
            "coordinates": {key: plain(each) for key, each in self.coordinates.items()},
            "classes": self.classes,
        }, arrays

    @staticmethod
    def restored(about: Mapping[str, Any], arrays: Mapping[str, Any]) -> Description:
        def whole(each: dict[str, Any]) -> Coordinate:
            values = arrays[each["values"]]
            return Coordinate(each["name"], tuple(each["dimensions"]), values, each["attributes"])

        return Description(
            about["names"],
            arrays["means"],
            arrays["deviations"],
            [Field(**e | {"levels": e["levels"] and whole(e["levels"])}) for e in about["fields"]],
            {key: whole(each) for key, each in about["coordinates"].items()},
            about["classes"],
        )


@dataclass(frozen=True)
class Cube(Description):
    """A description with its values.

    Attributes:
        values: memory-mapped, of shape (channels, frames, height, width), with NaN where missing.
            Each channel has mean 0 and deviation 1 over the training part.
        labels: of shape (height, width), with classes from 1, and 0 where unknown.
        notes: these tell the user what was taken for what.
        doubt: why there are no labels, where the user must decide.
    """

    values: NDArray[np.float32]
    missing_share: float = 0.0
    labels: NDArray[np.int64] | None = None
    notes: list[str] = field(default_factory=list)
    doubt: str | None = None

    @property
    def holdout(self) -> Holdout:
        return Holdout(*self.values.shape[1:])

    @property
    def timeline(self) -> Timeline:
        return Timeline(self.coordinates.get("t"), self.values.shape[1])

    @property
    def latitudes(self) -> NDArray[np.float64] | None:
        """Of each row or, on a curved grid, of each pixel."""
        found, rows = self.coordinates.get("latitude"), self.coordinates.get("h")
        if found is None or (abs(values := degrees(found)) > 90.001).any():
            return None
        along_rows = rows is not None and rows.dimensions == found.dimensions
        return values if values.ndim == 2 or along_rows else None
