"""Which of a file's arrays are the data, and which axis is which."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from hsgd.data.errors import DataError
from hsgd.data.request import Opening
from hsgd.data.variable import Variable, listed

_NAMED_LAYOUTS = {"bands-first": "chw", "bands-last": "hwc"}
_MEANINGS = {"t": "time", "c": "channels", "h": "rows", "w": "columns"}


def is_image(variable: Variable) -> bool:
    """MATLAB stores a vector with two axes."""
    return variable.has_grid or sum(size != 1 for size in variable.shape) >= 2


def data_in(path: Path, found: Sequence[Variable], opening: Opening) -> list[Variable]:
    if opening.request.variables:
        return [each for name in opening.request.variables for each in called(name, found)]
    images = [each for each in found if is_image(each)]
    deep = [each for each in images if len(each.shape) >= 3]
    # The richest arrays are the data; flat ones beside them are masks, labels or coordinates.
    pools = [e for e in deep if _is_described(e)], deep, [e for e in images if e.has_grid], images
    if not (richest := next(filter(None, pools), None)):
        raise DataError(f"{path} holds no image: it has {listed(found) or 'no numeric array'}")
    richest = [each for each in richest if "/" not in each.name] or richest
    names = {each.name for each in richest}  # A TIFF's pages share one.
    groups = {name.rpartition("/")[0] for name in names}
    if len(groups) > 1 or (len(names) > 1 and not all(map(_is_described, richest))):
        raise DataError(f"{path} holds {listed(richest)}: choose with --variable")
    return richest


def called(name: str, found: Sequence[Variable]) -> list[Variable]:
    matches = [e for e in found if e.name == name] or [e for e in found if e.is_called(name)]
    if len({each.name for each in matches}) > 1:
        raise DataError(f"{name} may mean {listed(matches)}: give the whole name")
    return matches


def _is_described(variable: Variable) -> bool:
    declared = len(variable.shape) > 2 and set(variable.axes) != {"?"}
    has_image = variable.has_grid or (declared and variable.axes.count("?") >= 2)
    return bool(variable.dimensions) and has_image


def with_axes(
    variable: Variable, label_shapes: Collection[tuple[int, ...]], most_axes: int, opening: Opening
) -> Variable:
    """With a letter for each axis, and only the coordinates that still belong to theirs.

    Args:
        most_axes: of any array in the data. ``--layout`` describes such an array.
    """
    layout = opening.request.layout
    if layout is not None and len(variable.shape) < most_axes:
        layout = _for_fewer_axes(variable, _letters(layout, most_axes))
    axes = _guessed(variable, label_shapes) if layout is None else _laid_out(variable, layout)
    if len(set(axes)) < len(axes):
        twice = [n for n, a in zip(variable.dimensions, axes, strict=True) if axes.count(a) > 1]
        raise DataError(
            f"{variable} has more axes than time, channels, rows and columns: take one entry of "
            f"{' or '.join(twice)}, as with --select {twice[0]}=0, or choose another --variable"
        )
    return replace(variable, axes=axes, coordinates=_moved(variable, axes))


def _moved(variable: Variable, axes: str) -> dict:
    found = dict(variable.coordinates)
    names = variable.dimensions or variable.axes
    own = [
        found.pop(n if old == "?" else old, None)
        for n, old in zip(names, variable.axes, strict=True)
    ]
    found |= {new: each for new, each in zip(axes, own, strict=True) if each is not None}
    if "t" in axes and "t" in found and len(found["t"].values) != variable.shape[axes.index("t")]:
        del found["t"]
    return found


def meaning_of(variable: Variable) -> str:
    return f"{variable} as {', '.join(_MEANINGS[axis] for axis in variable.axes)}"


def _letters(layout: str, axes: int) -> str:
    return "t" * (axes == 4) + _NAMED_LAYOUTS[layout] if layout in _NAMED_LAYOUTS else layout


def _for_fewer_axes(variable: Variable, letters: str) -> str | None:
    """An array with fewer axes than the cube beside it is one more band."""
    if variable.has_grid and "?" not in variable.axes:
        return None
    band = letters.replace("c", "")
    return band.replace("t", "") if len(variable.shape) == 2 else band


def _laid_out(variable: Variable, layout: str) -> str:
    axes = _letters(layout, len(variable.shape))
    sound = {"h", "w"} <= set(axes) <= set("tchw") and len(set(axes)) == len(axes)
    if sound and variable.has_grid:
        # The file knows its rows and columns, in whatever order its library hands them over.
        others = [axis for axis in axes if axis not in "hw"]
        if len(others) == len(variable.shape) - 2:
            if layout in _NAMED_LAYOUTS and sorted(variable.axes) == sorted(axes):
                return variable.axes
            return "".join(axis if axis in "hw" else others.pop(0) for axis in variable.axes)
        if variable.size("c") == 1 and not others and variable.axes == "chw":
            return variable.axes
    if not sound or len(axes) != len(variable.shape):
        raise DataError(
            f"--layout {layout} does not fit {variable}: give bands-first, bands-last, or a "
            "letter for each axis from t (time), c (bands), h and w"
        )
    return axes


def _guessed(variable: Variable, label_shapes: Collection[tuple[int, ...]]) -> str:
    shape, declared = variable.shape, variable.axes
    if variable.has_grid:
        return declared.replace("?", "c")
    if len(shape) == 2:
        return "hw"
    if declared.count("?") == 2 and not set("hw") & set(declared):
        return declared.replace("?", "h", 1).replace("?", "w")
    if len(shape) not in (3, 4):
        remedy = "take one entry with --select AXIS=0, or " * bool(variable.dimensions)
        raise DataError(f"{variable} needs 2 to 4 axes: {remedy}choose another with --variable")
    time = "t" * (len(shape) == 4)
    fitting = [
        time + axes
        for axes, grid in {"chw": shape[-2:], "hwc": shape[-3:-1]}.items()
        if (grid in label_shapes if label_shapes else grid[0] == grid[1])
        and all(said in ("?", guess) for said, guess in zip(declared, time + axes, strict=True))
    ]
    if len(fitting) != 1:
        beside = f" beside an image of shape {listed(list(label_shapes))}" if label_shapes else ""
        raise DataError(
            f"the layout of {variable} is ambiguous{beside}: give --layout bands-first "
            "or bands-last, or a letter for each axis, such as thw or tchw"
        )
    return fitting[0]
