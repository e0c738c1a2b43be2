"""From the arrays in a user's files to one cube, which is read block by block."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from hsgd.data import choosing, folding, gridded, labels
from hsgd.data.errors import DataError, require_within_limit
from hsgd.data.formats import open_variables
from hsgd.data.grids import Indices
from hsgd.data.joining import Joined
from hsgd.data.request import Opening, Request
from hsgd.data.variable import Variable, listed

__all__ = ["Request", "Source", "open_source"]

_BLOCK_ELEMENTS = 2**21


class Source:
    """Arrays on one grid.

    Attributes:
        doubt: why there are no labels, where the user must decide.
    """

    def __init__(self, variables: Sequence[Variable], opening: Opening | None = None) -> None:
        values = sum(math.prod(each.shape) for each in variables)
        require_within_limit(listed(variables), values)
        if empty := [each for each in variables if not all(each.shape)]:
            raise DataError(f"{listed(empty)} is empty")
        self.notes = opening.notes if opening else []
        by_position = opening is not None and opening.request.ignore_coordinates
        self.joined = Joined(variables, opening.note if opening else self.notes.append, by_position)
        self.shape = self.joined.shape
        self.labels: labels.Labels | None = None
        self.doubt: str | None = None

    @property
    def channel_names(self) -> list[str]:
        names, seen = [], Counter[str]()
        leaders = {int(part.places["c"].min()): part.variable for part in self.joined.parts}
        for each in leaders.values():
            for at in range(count := each.size("c")):
                seen[name := f"{each.name} {at}" if count > 1 else each.name] += 1
                names.append(f"{name} ({seen[name]})" if seen[name] > 1 else name)
        return names

    def blocks(self) -> Iterator[tuple[list[Indices], NDArray[np.float64]]]:
        """The channels, frames, rows and columns of bounded parts of the cube, and their values."""
        for part in self.joined.parts:
            variable, axes = part.variable, part.variable.axes
            absent = "".join(axis for axis in "ct" if axis not in axes)
            for index in variable.blocks(_BLOCK_ELEMENTS):
                taken = dict(zip(axes, index, strict=True))
                places = [part.places[axis][taken.get(axis, slice(None))] for axis in "cthw"]
                values = variable.read(index)[(None,) * len(absent)]
                yield places, np.einsum(f"{absent}{axes}->cthw", values)


def open_source(opening: Opening) -> Source:
    request = opening.request
    files = [open_variables(path, opening) for path in request.paths]
    everything = [each for found in files for each in found]
    if absent := [n for n in request.variables if not any(e.is_called(n) for e in everything)]:
        raise DataError(f"--variable {listed(absent)} is not among {listed(everything)}")
    reserved = request.label_variable if request.labels is None else None
    chosen = []
    for path, found in zip(request.paths, files, strict=True):
        free = [each for each in found if not (reserved and each.is_called(reserved))]
        taken = choosing.data_in(path, free, opening)
        if request.layout is None:
            for each in taken:
                folding.require_image(each, found)
        chosen += [each for each in found if each in taken]
    unused = [each for each in everything if each not in chosen and choosing.is_image(each)]
    images = _label_images(unused, chosen, opening)
    gridded.require_selected(opening)
    shapes = {labels.shape_of(each) for each in images}
    shapes = shapes or {each.shape for each in chosen if len(each.shape) == 2}
    most_axes = max(len(each.shape) for each in chosen)
    data = [choosing.with_axes(each, shapes, most_axes, opening) for each in chosen]
    meanings = dict.fromkeys(map(choosing.meaning_of, data))
    opening.note(f"Took {'; '.join(list(meanings)[:12])}{'; and more' * (len(meanings) > 12)}")
    fill = request.fill_value
    source = Source([replace(e, packing=e.packing.with_fill_value(fill)) for e in data], opening)
    try:
        if picked := labels.read(images, source.shape[2:], source.joined.grid, opening):
            unused = [each for each in unused if each.name != picked[0].name]
            source.labels = picked[1]
    except labels.Doubt as doubt:
        source.doubt = str(doubt)
    if unused:
        opening.note(f"Left out {listed(list(dict.fromkeys(map(str, unused))))}")
    return source


def _label_images(unused: list[Variable], data: list[Variable], opening: Opening) -> list[Variable]:
    request = opening.request
    if request.labels is not None:
        return labels.candidates(open_variables(request.labels, opening), request)
    if request.label_variable is not None:
        return labels.candidates(unused, request)
    # As in the many .npz and .mat files that hold a cube and its ground truth.
    grids = {pair for each in data if not each.has_grid for pair in pairwise(each.shape)}
    grids |= {(each.size("h"), each.size("w")) for each in data if each.has_grid}
    beside = [e for e in unused if not e.has_grid and e.file == str(request.paths[0])]
    return [each for each in beside if each.shape in grids]
