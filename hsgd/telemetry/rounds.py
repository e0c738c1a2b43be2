"""A site's figures for its rounds, and how old rounds are merged so that they stay few."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby

#: By name, a mean and the weight behind it. The mean is ``None`` if no value was finite.
Means = dict[str, tuple[float | None, float]]
Values = dict[str, float | None]

MOST_NAMES, LONGEST_NAME = 32, 100
#: A stretch of merged rounds is this many times as far from either end of the run as it is long.
_RESOLUTION = 32


@dataclass(frozen=True)
class Measured:
    """One measurement of divergence, taken after ``step``.

    Attributes:
        levels: as in ``Divergence``. The last is between sites, and ``None`` if no other site sent
            a sketch. The others are inside this site.
    """

    step: int
    levels: list[float | None]
    noise: float

    def __post_init__(self) -> None:
        if not self.levels:
            raise ValueError("a divergence has no levels")


@dataclass(frozen=True, kw_only=True)
class Row:
    """What one site did in ``rounds`` of the rounds from ``first_round`` to ``round``.

    Rounds are numbered as users see them: the model after record r is round r + 1.

    Attributes:
        start_steps: the run's steps before these rounds. ``run_steps`` and ``run_samples`` are its
            totals after them, and ``time`` is when the last one closed, in seconds since 1970.
        steps: this site's own, with their ``samples`` and the bytes that it has ``sent``.
        share: the sum of its shares in these rounds' means.
        left_out: why the rounds refused its part, if they did.
        sites: how many sites the last round had.
        slowest: the site that it waited for longest, as far as its record shows.
        seconds: where its time went. docs/monitoring.md lists the names.
        values: what it has logged.
    """

    round: int
    first_round: int
    rounds: int = 1
    start_steps: int
    run_steps: int
    run_samples: int = 0
    time: float
    steps: int = 0
    samples: int = 0
    sent: int = 0
    share: float = 0.0
    left_out: str | None = None
    sites: int = 1
    slowest: str | None = None
    seconds: dict[str, float] = field(default_factory=dict)
    values: Means = field(default_factory=dict)
    divergence: Measured | None = None

    def __post_init__(self) -> None:
        if not 0 < self.rounds <= self.round - self.first_round + 1 <= self.round <= 2**53:
            raise ValueError(f"{self.rounds} rounds from {self.first_round} to {self.round}")


def stretch_of(round_: int, newest: int) -> tuple[int, int]:
    """Find the rounds ``start:stop`` that are merged with this one, once the run is at ``newest``.

    Stretches are aligned powers of two, so those of all sites nest, and they only ever grow. Both
    ends of a run keep single rounds, and each doubling of its length adds 64 stretches.

    >>> stretch_of(10, 10_000), stretch_of(5_000, 10_000), stretch_of(9_990, 10_000)
    ((10, 11), (4992, 5120), (9990, 9991))
    """
    width = 1
    while True:
        start = round_ - round_ % (2 * width)
        if 2 * width * _RESOLUTION > min(start, newest - start - 2 * width):
            return round_ - round_ % width, round_ - round_ % width + width
        width *= 2


def thinned(rows: Sequence[Row]) -> list[Row]:
    """Merge the rows in each stretch, but none across a rewind, nor refused with accepted ones."""
    newest, kept = max((row.round for row in rows), default=0), list[Row]()
    for _, stretch in groupby(rows, lambda row: stretch_of(row.round, newest)):
        by_outcome: dict[bool, Row] = {}
        steps = 0
        for row in stretch:
            if row.start_steps < steps:
                kept, by_outcome = [*kept, *by_outcome.values()], {}
            earlier, steps = by_outcome.get(row.left_out is None), row.run_steps
            by_outcome[row.left_out is None] = row if earlier is None else merged(earlier, row)
        kept += by_outcome.values()
    return sorted(kept, key=lambda row: row.round)


def merged(earlier: Row, later: Row) -> Row:
    """Make one row of two of the same site."""
    return replace(
        later,
        first_round=min(earlier.first_round, later.first_round),
        rounds=earlier.rounds + later.rounds,
        start_steps=earlier.start_steps,
        steps=earlier.steps + later.steps,
        samples=earlier.samples + later.samples,
        sent=earlier.sent + later.sent,
        share=earlier.share + later.share,
        seconds=sums([earlier.seconds, later.seconds]),
        values=mean_of([earlier.values, later.values]),
        divergence=later.divergence or earlier.divergence,
    )


def mean_of(parts: Iterable[Means], most_names: float = MOST_NAMES) -> Means:
    """Combine weighted means, name by name. Beyond ``most_names``, only the loss gets in."""
    found: Means = {}
    for part in parts:
        for name, (value, weight) in part.items():
            if name in found or name == "loss" or len(found) - ("loss" in found) < most_names - 1:
                add(found, name, value, weight)
    return found


def add(means: Means, name: str, value: float | None, weight: float) -> None:
    """Let a value into the mean under its name. One that is not finite leaves that as it is."""
    mean, before = means.setdefault(name, (None, 0.0))
    if value is not None and math.isfinite(value) and 0 < weight < math.inf:
        # Unlike a sum, this cannot overflow.
        share = weight / (before + weight)
        mixed = value if mean in (None, value) else (mean or 0.0) * (1 - share) + value * share
        means[name] = mixed, before + weight


def sums(parts: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """Add up seconds, name by name, to the microsecond."""
    found: dict[str, float] = {}
    for part in parts:
        for name, seconds in part.items():
            found[name] = round(found.get(name, 0.0) + seconds, 6)
    return found


def storable(name: str) -> str:
    """Escape lone surrogates, which UTF-8 cannot hold."""
    return name.encode(errors="backslashreplace").decode()
