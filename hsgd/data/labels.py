"""Finding the image of classes, and which of its values mean "unlabelled"."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from hsgd.data import grids
from hsgd.data.choosing import called
from hsgd.data.errors import DataError
from hsgd.data.request import Opening, Request
from hsgd.data.variable import Coordinates, Variable, listed

#: Beyond the first, an image is a measurement; beyond the second, if neighbours mostly differ.
_MOST_CLASSES, _FEW_CLASSES = 255, 32
_USUAL_MARKS = 255, 65535


class Doubt(DataError):
    """The labels are ambiguous. That stops only a run that might classify."""


@dataclass(frozen=True)
class Labels:
    """The class of each pixel.

    Attributes:
        image: of shape (height, width), with classes from 1, and 0 where unknown.
        values: what the file calls each class.
    """

    image: NDArray[np.int64]
    values: list[int]


def candidates(found: Sequence[Variable], request: Request) -> list[Variable]:
    if (name := request.label_variable) is not None:
        if not (named := called(name, found)):
            raise DataError(f"--label-variable {name} is not among {listed(found)}")
        found = named
    return [each for each in found if len(shape_of(each)) == 2]


def shape_of(variable: Variable) -> tuple[int, ...]:
    sizes = tuple(size for size in variable.shape if size > 1)
    return sizes[::-1] if _is_transposed(variable) else sizes


def _is_transposed(variable: Variable) -> bool:
    return variable.has_grid and variable.axes.index("w") < variable.axes.index("h")


def read(
    images: Sequence[Variable], shape: tuple[int, ...], grid: Coordinates, opening: Opening
) -> tuple[Variable, Labels] | None:
    """The labels among ``images``, on the data's grid."""
    request = opening.request
    asked = request.labels is not None or request.label_variable is not None
    fitting = [each for each in images if shape_of(each) == shape]
    whole = [(each, values) for each in fitting or images if _is_whole(values := _image(each))]
    if asked and not whole:
        flag = f"--labels {request.labels}" if request.labels else "--label-variable"
        raise DataError(f"{flag} must hold one image of whole numbers")
    if whole and not fitting:
        raise DataError(
            f"the labels have shape {whole[0][1].shape} but the image {shape}: "
            "check --labels and --layout"
        )
    likely = [each for each in whole if request.classes or not _is_measurement(each[1])]
    if asked and not likely:
        variable, values = whole[0]
        raise DataError(
            f"{variable} has {len(_distinct(values))} different values, like a measurement such as "
            "elevation and unlike classes. If they are classes, say how many with --classes"
        )
    if len(likely) > 1:
        raise Doubt(
            f"{listed([each for each, _ in likely])} might each be the labels: choose with "
            "--label-variable, or give --task mae"
        )
    if not likely:
        return None
    variable, values = likely[0]
    classes = _classes(variable, values, asked, request)
    image = np.where(np.isin(values, classes), np.searchsorted(classes, values) + 1, 0)
    at = grids.on_grid(grids.in_file(variable), variable.coordinates, shape, "the data", grid)
    placed = np.empty_like(image)
    placed[np.ix_(*at)] = image
    unlabelled = listed([f"{e:g}" for e in np.setdiff1d(_distinct(values), classes)])
    opening.note(
        f"Took {variable} as labels: {len(classes)} classes, from {classes[0]} to {classes[-1]}"
        + f"; {unlabelled} is unlabelled" * bool(unlabelled)
    )
    return variable, Labels(placed, classes)


def _image(variable: Variable) -> NDArray[np.float64]:
    # In a file that names no fill value, -9999 is as much a mark as -1.
    packing = replace(variable.packing, fill_values=(*variable.packing.fill_values, np.inf))
    values = replace(variable, packing=packing).read().squeeze()
    return values.T if _is_transposed(variable) else values


def _distinct(values: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.unique(values[np.isfinite(values)])


def _is_whole(values: NDArray[np.float64]) -> bool:
    return np.array_equal(values, values.round(), equal_nan=True)


def _is_measurement(values: NDArray[np.float64]) -> bool:
    count, rough = len(_distinct(values)), (abs(np.diff(values)) > 0).mean() > 0.5
    return count > _MOST_CLASSES or (count > _FEW_CLASSES and bool(rough))


def _classes(
    variable: Variable, values: NDArray[np.float64], asked: bool, request: Request
) -> list[int]:
    present = [int(each) for each in _distinct(values)]
    marks = request.unlabelled
    if marks is None:
        marks = _marks(variable, present, bool(np.isnan(values).any()), asked)
    classes = [each for each in present if each not in marks]
    if len(classes) < 2:
        raise Doubt(
            f"{variable} has the values {listed(present)}, and so {len(classes)} of the two or "
            "more classes that there must be: check --unlabelled, or give --task mae"
        )
    if request.classes not in (None, len(classes)):
        raise DataError(f"--classes {request.classes}, but {variable} has {len(classes)}")
    return classes


def _marks(variable: Variable, present: list[int], holes: bool, asked: bool) -> tuple[int, ...]:
    """The values that mean "unlabelled", where the user has not said."""
    if negative := tuple(each for each in present if each < 0):
        return negative
    if len(present) == 2:
        if asked:
            return ()
        raise Doubt(
            f"{variable} holds only {listed(present)}, and may be a mask: give --label-variable "
            f"{variable.name} if these are two classes, or --task mae"
        )
    marked = len(present) > 2 and present[-1] in _USUAL_MARKS and present[-2] < present[-1] // 2
    if holes and 0 in present and -1 in variable.packing.named:
        return ()
    if marked or (holes and 0 in present):
        raise Doubt(
            f"{variable} has the values {listed(present)}{' and missing ones' * holes}: say with "
            "--unlabelled which are no class, or give --unlabelled -1 if all are classes"
        )
    return (0,)
