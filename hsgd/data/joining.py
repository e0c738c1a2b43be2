"""Where each array goes in the cube: after others in time, or beside them as channels."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from hsgd.data import grids
from hsgd.data.errors import DataError
from hsgd.data.grids import ESCAPE, Indices, in_file
from hsgd.data.times import scale_of
from hsgd.data.variable import Coordinate, Coordinates, Variable, listed

_OF_THE_GRID = "h", "w", "latitude", "longitude", "crs"


@dataclass(frozen=True)
class Field:
    """Consecutive channels that were one variable.

    Attributes:
        named: whether the name is the variable's own, and not merely its file's.
        axes: the variable's axes, in the order in which they were stored.
    """

    name: str
    count: int
    named: bool = False
    attributes: dict[str, Any] = field(default_factory=dict)
    levels: Coordinate | None = None
    axes: str = ""
    bands: Sequence[str] = ()


@dataclass(frozen=True)
class Part:
    variable: Variable
    #: By axis: where in the cube each stored index goes.
    places: dict[str, Indices]


class Joined:
    """The first array gives the grid its direction."""

    def __init__(
        self, variables: Sequence[Variable], note: Callable[[str], None], by_position: bool
    ) -> None:
        self._note, first = note, variables[0]
        self.coordinates: Coordinates = {
            key: each for key, each in first.coordinates.items() if key in _OF_THE_GRID
        }
        #: What other arrays are matched against.
        self.grid = {} if by_position else self.coordinates
        series = self._series([self._timed(each, by_position) for each in variables])
        frames = self._frames(series)
        self.parts: list[Part] = []
        self.fields: list[Field] = []
        seen: Counter[str] = Counter()
        for members in series:
            start, leader = sum(each.count for each in self.fields), members[0]
            for each in members:
                rows, columns = grids.aligned(each, first, self.grid)
                if (np.diff(rows) != 1).any() or (np.diff(columns) != 1).any():
                    note(f"Turned {in_file(each)} to the grid of {in_file(first)}")
                places = start + _levels(each, leader), frames[each], rows, columns
                self.parts.append(Part(each, dict(zip("cthw", places, strict=True))))
            seen[leader.name] += 1
            name = leader.name + f" ({seen[leader.name]})" * (seen[leader.name] > 1)
            about = bool(leader.dimensions), leader.attributes, leader.coordinates.get("c")
            self.fields.append(Field(name, leader.size("c"), *about, leader.axes, leader.bands))
        channels, times = sum(e.count for e in self.fields), sum(e.size("t") for e in series[0])
        self.shape = channels, times, first.size("h"), first.size("w")

    def _timed(self, variable: Variable, by_position: bool) -> Variable:
        """Without times that cannot order its frames."""
        if (time := variable.coordinates.get("t")) is None:
            return variable
        if not by_position:
            if np.isfinite(time.values).all() and len(np.unique(time.values)) == time.values.size:
                return variable
            self._note(f"Times repeat or are missing in {in_file(variable)}: kept the stored order")
        others = {key: each for key, each in variable.coordinates.items() if key != "t"}
        return replace(variable, coordinates=others)

    def _series(self, variables: Sequence[Variable]) -> list[list[Variable]]:
        """Arrays of one name, at other times, continue each other."""
        series: list[list[Variable]] = []
        moments: list[set[float]] = []
        for variable in variables:
            time = variable.coordinates.get("t")
            own = set() if time is None else set(time.values.tolist())
            for members, taken in zip(series, moments, strict=True):
                if not _may_continue(members[0], variable):
                    continue
                if own and own.isdisjoint(taken):
                    members.append(variable)
                    taken |= own
                    break
                if not any(_same_times(each, variable) for each in members):
                    raise DataError(
                        f"{in_file(variable)} repeats {len(own & taken)} of the times of "
                        f"{listed([each.file for each in members])}: give each time once"
                    )
                if variable.size("t") > 1:
                    self._note(
                        f"Took {variable.name} of several files, at no other times, as channels"
                    )
            else:
                series.append([variable])
                moments.append(own)
        return series

    def _frames(self, series: list[list[Variable]]) -> dict[Variable, Indices]:
        counts = [sum(each.size("t") for each in members) for members in series]
        if len(set(counts)) > 1:
            has = [f"{each[0]} with {n} frames" for each, n in zip(series, counts, strict=True)]
            raise DataError(
                f"{listed(has)} differ in length: choose with --variable, or repeat a static "
                "field for each frame"
            )
        found, leader = {}, series[0][0]
        for members in series:
            if (time := members[0].coordinates.get("t")) is None:
                found[members[0]] = np.arange(counts[0])
                continue
            time = replace(time, values=np.sort(np.concatenate([_times(e) for e in members])))
            if (shared := self.coordinates.setdefault("t", time)) is time:
                leader = members[0]
            elif counts[0] > 1 and not (
                scale_of(time) == scale_of(shared) and grids.positions(time, shared) is not None
            ):
                raise DataError(
                    f"{in_file(leader)} and {in_file(members[0])} are not at the same times: "
                    f"choose with --variable or, {ESCAPE}"
                )
            for each in members:
                found[each] = np.searchsorted(time.values, _times(each))
                if (np.diff(found[each]) < 0).any():
                    self._note(f"Put the frames of {in_file(each)} in order of time")
            if len(members) > 1:
                self._note(f"Joined {members[0].name} of {len(members)} files in time")
        return found


def _times(variable: Variable) -> Any:
    return variable.coordinates["t"].values


def _same_times(one: Variable, other: Variable) -> bool:
    a, b = (np.sort(_times(each) if "t" in each.coordinates else []) for each in (one, other))
    return np.array_equal(a, b)


def _may_continue(leader: Variable, variable: Variable) -> bool:
    if leader.name != variable.name or leader.size("c") != variable.size("c"):
        return False
    ours, theirs = variable.coordinates.get("c"), leader.coordinates.get("c")
    if ours is not None and theirs is not None and grids.positions(ours, theirs) is None:
        return False
    if "t" not in leader.coordinates or "t" not in variable.coordinates:
        return "t" not in leader.coordinates and "t" not in variable.coordinates
    scales = [scale_of(each.coordinates["t"]) for each in (leader, variable)]
    units = [each.attributes.get("units") for each in (leader, variable)]
    if not _same_times(leader, variable):
        for one, other in (scales, units):
            if one and other and one != other:
                raise DataError(
                    f"{in_file(leader)} has {one} and {in_file(variable)} has {other}, so they "
                    f"cannot be joined in time: convert one or, {ESCAPE}"
                )
    return True


def _levels(variable: Variable, leader: Variable) -> Indices:
    ours, theirs = variable.coordinates.get("c"), leader.coordinates.get("c")
    found = None if ours is None or theirs is None else grids.positions(ours, theirs)
    return np.arange(variable.size("c")) if found is None else found
