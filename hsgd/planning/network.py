"""A network as a tree of tiers, and how long a round takes on it."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, pairwise
from operator import mul
from typing import Any, NamedTuple

from hsgd.errors import require_int, require_within
from hsgd.rules.coding import bytes_each
from hsgd.schedule.hierarchy import Hierarchy
from hsgd.schedule.level import Level, is_list
from hsgd.schedule.numbers import MOST_WORKERS

#: A header, the way up and the way down.
HOPS = 3
#: The bandwidth of a link that has not been timed, and is taken to cost nothing.
UNTIMED = 1e12


def default_coding(device: str = "cpu") -> float:
    """Seconds a value, unless probed: about what one core takes, or a guess for a GPU."""
    return 10e-9 if device == "cpu" else 0.05e-9


class Model(NamedTuple):
    """What one rank sends in a round."""

    values: int
    bytes: int


@dataclass(frozen=True)
class Tier:
    """The links between the children of each of these ``groups``.

    Attributes:
        bandwidth: the bytes a second that one child can send to the others.
        latency: the seconds that the smallest message takes.
        occupancy: the share of a round's time during which it keeps the next one off the link.
            Between two sites and a store it is below 1: one goes up while another comes down.
        overhead: the seconds for which even a hidden round holds up training, whatever its size.
        is_store: whether the children are sites that meet in a store.
    """

    groups: Sequence[Sequence[int]]
    bandwidth: float
    latency: float = 0.0
    occupancy: float = 1.0
    overhead: float = 0.0
    is_store: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "groups", Level(1, groups=self.groups).groups)
        require_within("bandwidth, in bytes a second,", self.bandwidth, 1e-3, 1e18)
        require_within("latency", self.latency, 0, 1e9)
        require_within("occupancy", self.occupancy, 1e-3, 1)
        require_within("overhead", self.overhead, 0, 1e9)

    @property
    def speed(self) -> str:
        megabits = self.bandwidth / 125e3
        if self.bandwidth == UNTIMED:
            return "an unknown speed"
        return f"{megabits:,.0f} Mbit/s" if megabits >= 10 else f"{megabits:.2g} Mbit/s"


@dataclass(frozen=True)
class Network:
    """Tiers, innermost first: measured by ``probe_network``, or stated.

    Attributes:
        coding: the seconds that a compressed round spends on copying and coding each value of the
            model.

    >>> network = Network.regular([8, 4], bandwidths=[12.5e9, 125e6])
    >>> network.workers, round(network.round_seconds(Model(10**8, 4 * 10**8), [Level(1)] * 2), 1)
    (32, 4.8)
    """

    tiers: Sequence[Tier]
    coding: float = field(default_factory=default_coding)

    def __post_init__(self) -> None:
        object.__setattr__(self, "tiers", tuple(self.tiers))
        if not self.tiers or not all(isinstance(each, Tier) for each in self.tiers):
            raise TypeError(f"tiers must be a list of Tier, innermost first, got {self.tiers!r}")
        require_within("coding", self.coding, 0, 1e3)
        _ = self.children  # checks that the groups nest

    @classmethod
    def regular(
        cls,
        children: Sequence[int],
        bandwidths: Sequence[float],
        latencies: Sequence[float] | None = None,
    ) -> Network:
        """``children=[8, 4]`` is 4 groups of 8 consecutive workers."""
        latencies = [0.0] * len(children) if latencies is None else latencies
        if not all(is_list(e) and len(e) == len(children) for e in (bandwidths, latencies)):
            raise ValueError(
                f"each tier of {children} needs a bandwidth and a latency, "
                f"got {bandwidths} and {latencies}"
            )
        sizes = list(accumulate((require_int("children", each, 1) for each in children), mul))
        require_int("workers", max(sizes, default=1), 1, MOST_WORKERS)
        groups = ([range(at, at + size) for at in range(0, sizes[-1], size)] for size in sizes)
        return cls([Tier(*each) for each in zip(groups, bandwidths, latencies, strict=True)])

    @property
    def workers(self) -> int:
        return sum(map(len, self.tiers[-1].groups))

    @cached_property
    def children(self) -> tuple[int, ...]:
        """The most that any group of each tier has."""
        tree = Hierarchy(self.levels([1] * len(self.tiers)), self.workers)
        return tuple(max(len(tree.children(group)) for group in each) for each in tree.groups)

    @cached_property
    def ranks(self) -> tuple[int, ...]:
        """For each tier, its children less its groups: the directions in which they can differ."""
        counts = [self.workers, *(len(tier.groups) for tier in self.tiers)]
        return tuple(inner - outer for inner, outer in pairwise(counts))

    def levels(self, periods: Sequence[int], options: Sequence[Any] | None = None) -> list[Level]:
        """One for each tier."""
        rows = zip(periods, self._groupings, options or [{}] * len(periods), strict=True)
        return [Level(period, **grouping, **each) for period, grouping, each in rows]

    def has_groups_of(self, hierarchy: Hierarchy) -> bool:
        tiers = [sorted(tuple(sorted(group)) for group in each.groups) for each in self.tiers]
        return tiers == [sorted(group.workers for group in each) for each in hierarchy.groups]

    def round_seconds(self, model: Model, levels: Sequence[Level]) -> float:
        """A round of the last of ``levels``, which lie on the innermost tiers, with those in it."""
        return sum(self._stages(model, levels))

    def wire_seconds(self, tier: int, model: Model, level: Level) -> float:
        size: float = model.bytes * (1 + level.correct_drift)
        if level.compress:
            size = _values(model, level) * bytes_each(level.compress)
        return 2 * (1 - 1 / self.children[tier]) * size / self.tiers[tier].bandwidth

    def matching(self, model: Model, levels: Sequence[Level], seconds: float) -> Network:
        """With the bandwidth at which the last of ``levels`` would take ``seconds``."""
        at = len(levels) - 1
        wire = self.wire_seconds(at, model, levels[-1])
        if not wire:
            return self
        before, pipelined = self._stages(model, levels)
        rest = before - (0 if pipelined else wire)
        tier, left = self.tiers[at], max(seconds - rest, seconds / 10)
        return self.with_tier(at, bandwidth=tier.bandwidth * wire / left)

    def explaining(
        self, model: Model, levels: Sequence[Level], seconds: float, most_latency: float
    ) -> Network:
        """As ``matching``, but the latency takes up what it can of the difference.

        Otherwise a short round's fixed costs would pass for a slow link, and call for compression.
        """
        at = len(levels) - 1
        unexplained = seconds - self.with_tier(at, latency=0.0).round_seconds(model, levels)
        latency = min(max(unexplained / HOPS, 0.0), most_latency)
        return self.with_tier(at, latency=latency).matching(model, levels, seconds)

    def after_flights(self, model: Model, level: Level, seconds: float) -> Network:
        """With the bandwidth at which the last level's fragments take ``seconds`` in all."""
        tier, coding = self.tiers[-1], self.coding * _values(model, level) * bool(level.compress)
        left = max(seconds - coding - level.fragments * tier.latency, seconds / 10)
        bandwidth = tier.bandwidth * self.wire_seconds(-1, model, level) / left
        return self.with_tier(-1, bandwidth=bandwidth) if bandwidth else self

    def with_tier(self, at: int, **changes: float) -> Network:
        """With another ``bandwidth``, ``latency`` or ``occupancy`` for one tier."""
        other, tiers = copy.copy(self), list(self.tiers)  # the copy need not check its groups again
        tiers[at] = replace(tiers[at], **changes)  # type: ignore[arg-type]
        object.__setattr__(other, "tiers", tuple(tiers))
        return other

    def _stages(self, model: Model, levels: Sequence[Level]) -> tuple[float, float]:
        """Seconds up to the last run of plain levels, and those of that run."""
        total = pipelined = 0.0
        for at, level in enumerate(levels):
            total += HOPS * self.tiers[at].latency
            wire = self.wire_seconds(at, model, level)
            if level.compress or level.correct_drift:
                total += pipelined + wire + self.coding * _values(model, level)
                pipelined = 0.0
            else:  # plain levels are one pipeline, at the pace of its slowest stage
                pipelined = max(pipelined, wire)
        return total, pipelined

    @cached_property
    def _groupings(self) -> list[dict[str, Any]]:
        """The shortest way to write each tier's groups in a ``Level``."""
        groupings: list[dict[str, Any]] = []
        for groups in (tier.groups for tier in self.tiers):
            size, listed = len(groups[0]), [worker for group in groups for worker in group]
            even = all(len(group) == size for group in groups[:-1]) and len(groups[-1]) <= size
            if not even or listed != list(range(len(listed))):
                groupings.append({"groups": groups})
            else:
                groupings.append({"group_size": size} if len(groups) > 1 else {})
        return groupings


def _values(model: Model, level: Level) -> int:
    return model.values * (1 + level.correct_drift)
