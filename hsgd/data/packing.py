"""From stored values to physical ones, and which of them are missing."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

_USUAL_FILL_VALUE = -9999.0
#: Fill values such as NetCDF's 9.97e36 or float32's extremes lie beyond any measurement.
_LARGEST_MEASUREMENT = 1e30
_EVERYTHING = -math.inf, math.inf


@dataclass(frozen=True)
class Packing:
    """How a variable's values are stored.

    Attributes:
        fill_values: those that the file names, and that ``--fill-value`` replaces.
        lasting_fill_values: NetCDF's, which mark unwritten cells too, and so hold beside
            ``--fill-value``.
        unwritten: what the format writes into cells that were given no value.
        scale, offset: numbers, or arrays that broadcast to the variable's shape.
        unsigned: whether signed integers stand for unsigned ones.
        given: the user's fill value, which may be meant as stored or as unpacked.
    """

    fill_values: tuple[float, ...] = ()
    lasting_fill_values: tuple[float, ...] = ()
    unwritten: tuple[float, ...] = ()
    scale: Any = 1.0
    offset: Any = 0.0
    valid_stored: tuple[float, float] = _EVERYTHING
    valid_unpacked: tuple[float, float] = _EVERYTHING
    unsigned: bool = False
    given: float | None = None

    def with_fill_value(self, given: float | None) -> Packing:
        return self if given is None else replace(self, fill_values=(), given=given)

    @property
    def named(self) -> list[float]:
        """NaN, which xarray names in every file of floats, says nothing about other values."""
        fills = *self.fill_values, *self.lasting_fill_values, self.given
        return [each for each in fills if each is not None and not math.isnan(each)]

    def decode(
        self, stored: NDArray[Any], shape: tuple[int, ...], index: tuple[slice, ...]
    ) -> NDArray[np.float64]:
        raw, missing = np.ma.getdata(stored), np.ma.getmaskarray(stored).copy()
        fills = [*(self.named or [_USUAL_FILL_VALUE]), *self.unwritten]
        missing |= _among(raw, fills)
        if self.unsigned and raw.dtype.kind == "i":
            raw = raw.view(raw.dtype.str.replace("i", "u"))
            missing |= _among(raw, fills)
        values = np.array(raw, np.float64)
        if self.valid_stored != _EVERYTHING:
            missing |= (values < self.valid_stored[0]) | (values > self.valid_stored[1])
        if np.any(self.scale != 1) or np.any(self.offset):
            scale, offset = (np.broadcast_to(e, shape)[index] for e in (self.scale, self.offset))
            values = values * scale + offset
            if self.given is not None or not self.named:
                meant = _USUAL_FILL_VALUE if self.given is None else self.given
                missing |= abs(values - meant) <= 1e-7 * abs(meant)
        low, high = np.clip(self.valid_unpacked, -_LARGEST_MEASUREMENT, _LARGEST_MEASUREMENT)
        values[missing | (values < low) | (values > high)] = np.nan
        return values


def _among(raw: NDArray[Any], fills: list[float]) -> NDArray[np.bool_]:
    if raw.dtype.kind == "f":
        # A file may name its fill value in one precision, and store it in another.
        with np.errstate(over="ignore"):
            singles = [np.float32(each) for each in fills]
            spellings = [*fills, *map(float, singles), *(float(str(each)) for each in singles)]
            fills = list(np.unique(np.array(spellings).astype(raw.dtype)))
    found = np.zeros(raw.shape, bool)
    for each in fills:
        found |= raw == each
    return found
