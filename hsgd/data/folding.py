"""Matrices of bands by pixels, as spectral unmixing's MATLAB files have them."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hsgd.data.errors import DataError
from hsgd.data.variable import Variable

_ROWS = r"(n|num)?_?(rows?|lines?)"
_COLUMNS = r"(n|num)?_?(col(umn)?s?|samples?)"


def folded(variables: list[Variable]) -> list[Variable]:
    """With an image in place of each matrix that has an axis of ``nRow`` times ``nCol`` pixels."""
    sizes = _sizes(variables)
    rows, columns = (
        {size for name, size in sizes.items() if re.fullmatch(rf"(.*\.)?{pattern}", name.lower())}
        for pattern in (_ROWS, _COLUMNS)
    )
    if len(rows) != 1 or len(columns) != 1:
        return variables
    return [_image(each, min(rows), min(columns)) for each in variables]


def require_image(variable: Variable, beside: Sequence[Variable]) -> None:
    """Where other numbers multiply to a matrix's length, the order of its pixels is unknown."""
    if len(variable.shape) != 2 or variable.has_grid:
        return
    for (first, one), (second, other) in itertools.combinations(_sizes(beside).items(), 2):
        if one * other == max(variable.shape) and min(variable.shape) < one * other:
            raise DataError(
                f"{variable} seems to list the spectra of {first} x {second} = {one} x {other} "
                "pixels, in an order that the file does not give: save it with three axes or, if "
                "it is one band, give --layout hw"
            )


def _sizes(variables: Sequence[Variable]) -> dict[str, int]:
    single = (e for e in variables if math.prod(e.shape) == 1 and e.array.dtype.kind in "iuf")
    numbers = {e.name: float(e.array[(slice(None),) * len(e.shape)].item()) for e in single}
    return {name: int(each) for name, each in numbers.items() if each > 1 and each.is_integer()}


def _image(matrix: Variable, rows: int, columns: int) -> Variable:
    if len(matrix.shape) != 2 or rows * columns not in matrix.shape:
        return matrix
    cube = _Folded(matrix.array, rows, columns)
    if math.prod(matrix.shape) == rows * columns:  # It may be the labels.
        return Variable(matrix.name, cube[:, :, :][0])
    return Variable(matrix.name, cube, "chw", chunks=(cube.shape[0], rows, 1))


class _Folded:
    """(bands, rows, columns). MATLAB counts pixels down each column."""

    def __init__(self, matrix: Any, rows: int, columns: int) -> None:
        self._matrix, self.dtype = matrix, matrix.dtype
        self._bands_first = matrix.shape[1] == rows * columns
        self.shape = matrix.shape[0 if self._bands_first else 1], rows, columns

    def __getitem__(self, index: tuple[slice, ...]) -> NDArray[Any]:
        (bands, rows, columns), height = index, self.shape[1]
        left, right, _ = columns.indices(self.shape[2])
        pixels = slice(left * height, right * height)
        part = self._matrix[bands, pixels] if self._bands_first else self._matrix[pixels, bands].T
        return np.reshape(part, (len(part), height, -1), order="F")[:, rows]
