"""Who averages with whom, and when. Plain values: nothing here communicates."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

from hsgd.errors import require_int


@dataclass(frozen=True)
class Level:
    """One tier of averaging. Levels are listed innermost first.

    In Wang et al., "Demystifying Why Local Aggregation Helps" (AAAI 2022), the inner level's
    period is I and the outer level's is G.

    Args:
        period: steps between rounds; or one number per group, in the groups' order.
        group_size: group consecutive workers; the last group takes what is left.
        groups: any partition of the workers, or ``"host"`` for one group per machine.
            With neither this nor ``group_size``, all workers form one group.

    >>> Level(5, group_size=2)
    Level(5, group_size=2)
    """

    period: int | Sequence[int]
    _: KW_ONLY
    group_size: int | None = None
    groups: Sequence[Sequence[int]] | Literal["host"] | None = None

    def __post_init__(self) -> None:
        # Stored as tuples, so that changing the caller's lists cannot change a frozen level.
        period: Any = self.period
        if _is_list(period):
            period = tuple(require_int("period", each, 1) for each in period)
        else:
            period = require_int("period", period, 1)
        object.__setattr__(self, "period", period)
        if self.group_size is not None:
            object.__setattr__(self, "group_size", require_int("group_size", self.group_size, 1))
            if self.groups is not None:
                raise ValueError(
                    f"give group_size or groups, not both: got {self.group_size} and {self.groups}"
                )
        if self.groups is not None:
            object.__setattr__(self, "groups", _frozen_groups(self.groups))

    def __repr__(self) -> str:
        if self.group_size is not None:
            return f"Level({self.period}, group_size={self.group_size})"
        if self.groups is not None:
            return f"Level({self.period}, groups={self.groups!r})"
        return f"Level({self.period})"


@dataclass(frozen=True)
class Group:
    """The ``index``-th group of a level: its workers, in rising order, and its period."""

    level: int
    index: int
    period: int
    workers: tuple[int, ...] = field(hash=False)


@dataclass(frozen=True, init=False)
class Hierarchy:
    """Levels checked and resolved for a number of workers. Needs no process group.

    Args:
        levels: innermost first. The last must hold all workers in one group.
        workers: how many workers there are.
        hosts: each worker's machine, for ``groups="host"``.

    >>> hierarchy = Hierarchy([Level(2, group_size=3), Level(4)], workers=5)
    >>> [group.workers for group in hierarchy.groups[0]]
    [(0, 1, 2), (3, 4)]
    >>> [group.level for group in hierarchy.due(2)], [group.level for group in hierarchy.due(4)]
    ([0, 0], [1])
    """

    levels: tuple[Level, ...]
    workers: int
    hosts: tuple[Hashable, ...] | None
    groups: tuple[tuple[Group, ...], ...] = field(repr=False, compare=False)
    _membership: tuple[tuple[Group, ...], ...] = field(repr=False, compare=False)

    def __init__(
        self, levels: Iterable[Level], workers: int, hosts: Iterable[Hashable] | None = None
    ) -> None:
        object.__setattr__(self, "levels", checked_levels(levels))
        object.__setattr__(self, "workers", require_int("workers", workers, 1))
        object.__setattr__(self, "hosts", _checked_hosts(hosts, self.workers))
        groups = tuple(self._resolve(level) for level in range(len(self.levels)))
        object.__setattr__(self, "groups", groups)
        object.__setattr__(self, "_membership", tuple(_by_worker(each) for each in groups))
        self._check_nesting()

    @property
    def everyone(self) -> Group:
        """The last level's only group."""
        return self.groups[-1][0]

    def group_of(self, worker: int, level: int) -> Group:
        return self._membership[level][worker]

    def parent(self, group: Group) -> Group | None:
        if group.level == len(self.levels) - 1:
            return None
        return self.group_of(group.workers[0], group.level + 1)

    def due(self, step: int, worker: int | None = None) -> tuple[Group, ...]:
        """The outermost groups that hold a round after ``step``: all, or the one of ``worker``."""
        if worker is not None:
            for membership in reversed(self._membership):
                if step % membership[worker].period == 0:
                    return (membership[worker],)
            return ()
        due = (group for level in self.groups for group in level if step % group.period == 0)
        return tuple(
            group for group in due if (above := self.parent(group)) is None or step % above.period
        )

    def meeting_level(self, worker: int, other: int) -> int:
        """The innermost level at which two workers share a group."""
        return next(
            level
            for level, groups in enumerate(self._membership)
            if groups[worker] is groups[other]
        )

    def _resolve(self, number: int) -> tuple[Group, ...]:
        level = self.levels[number]
        partition = self._partition(number)
        periods = [level.period] * len(partition) if isinstance(level.period, int) else level.period
        if len(periods) != len(partition):
            raise ValueError(
                f"level {number} has {len(periods)} periods {list(periods)} "
                f"for {len(partition)} groups"
            )
        return tuple(
            Group(number, index, period, tuple(sorted(members)))
            for index, (period, members) in enumerate(zip(periods, partition, strict=True))
        )

    def _partition(self, number: int) -> Sequence[Sequence[int]]:
        level, everyone = self.levels[number], range(self.workers)
        if level.groups is None:
            size = level.group_size or self.workers
            return [everyone[start : start + size] for start in range(0, self.workers, size)]
        if isinstance(level.groups, str):
            if self.hosts is None:
                raise ValueError(f'level {number} has groups="host", but no hosts were given')
            by_host: dict[Hashable, list[int]] = {}
            for worker, host in enumerate(self.hosts):
                by_host.setdefault(host, []).append(worker)
            return list(by_host.values())
        counts = Counter(worker for group in level.groups for worker in group)
        faults = {
            "listed more than once": sorted(worker for worker in counts if counts[worker] > 1),
            "missing": [worker for worker in everyone if worker not in counts],
            "out of range": sorted(worker for worker in counts if worker >= self.workers),
        }
        if any(faults.values()):
            found = "; ".join(f"{fault}: {workers}" for fault, workers in faults.items() if workers)
            raise ValueError(
                f"level {number}'s groups {[list(group) for group in level.groups]} must hold each "
                f"of the {self.workers} workers once ({found})"
            )
        return level.groups

    def _check_nesting(self) -> None:
        if len(self.groups[-1]) > 1:
            raise ValueError(
                f"the last level must be one group of all {self.workers} workers, but "
                f"{self.levels[-1]} makes {len(self.groups[-1])} groups: add Level(period) after it"
            )
        for group in (group for level in self.groups[:-1] for group in level):
            above = self.group_of(group.workers[0], group.level + 1)
            if any(self.group_of(worker, above.level) is not above for worker in group.workers):
                raise ValueError(
                    f"groups must nest, innermost first, but level {group.level}'s group "
                    f"{list(group.workers)} is not inside level {above.level}'s "
                    f"{list(above.workers)}"
                )
            if above.period % group.period:
                raise ValueError(
                    f"period {group.period} (level {group.level}, group {group.index}) must divide "
                    f"its parent's period {above.period}; levels are listed innermost first"
                )


def checked_levels(levels: Iterable[Level]) -> tuple[Level, ...]:
    listed = tuple(levels) if _is_list(levels) else None
    if listed is None or not all(isinstance(level, Level) for level in listed):
        raise TypeError(f"levels must be a list of Level, innermost first, got {levels!r}")
    if not listed:
        raise ValueError("levels must hold at least one Level, got []")
    return listed


def _is_list(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)


def _frozen_groups(groups: Any) -> str | tuple[tuple[int, ...], ...]:
    expected = f'groups must be "host" or a list of lists of workers, got {groups!r}'
    if isinstance(groups, str):
        if groups != "host":
            raise ValueError(expected)
        return groups
    listed = list(groups) if _is_list(groups) else None
    if listed is None or not all(_is_list(group) for group in listed):
        raise TypeError(expected)
    frozen = tuple(tuple(require_int("a worker", each, 0) for each in group) for group in listed)
    if not frozen or not all(frozen):
        raise ValueError(f"groups must not be empty, got {groups!r}")
    return frozen


def _checked_hosts(hosts: Iterable[Hashable] | None, workers: int) -> tuple[Hashable, ...] | None:
    if hosts is None:
        return None
    if not _is_list(hosts):
        raise TypeError(f"hosts must be a list with one name per worker, got {hosts!r}")
    listed = tuple(hosts)
    if len(listed) != workers:
        raise ValueError(f"got {len(listed)} hosts {list(listed)} for {workers} workers")
    return listed


def _by_worker(groups: Sequence[Group]) -> tuple[Group, ...]:
    found = {worker: group for group in groups for worker in group.workers}
    return tuple(found[worker] for worker in range(len(found)))
