"""What the user says about their files."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Request:
    """The data flags of ``hsgd train`` and ``hsgd predict``.

    Attributes:
        select: named axes, each with the one index to take.
    """

    paths: tuple[Path, ...]
    labels: Path | None = None
    variables: tuple[str, ...] = ()
    layout: str | None = None
    fill_value: float | None = None
    select: tuple[tuple[str, int], ...] = ()
    ignore_coordinates: bool = False
    label_variable: str | None = None
    unlabelled: tuple[int, ...] | None = None
    classes: int | None = None


@dataclass
class Opening:
    """One reading of a request. Its arrays can be read until ``resources`` closes.

    Attributes:
        notes: these tell the user what was taken for what.
        selected: the axes of ``request.select`` that a file had.
    """

    request: Request
    scratch: Path
    resources: ExitStack
    notes: list[str] = field(default_factory=list)
    selected: set[str] = field(default_factory=set)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)
