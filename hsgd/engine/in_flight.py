"""The overlapped rounds that have begun and not landed, and when each is due."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from hsgd.engine.round import Outcome
from hsgd.schedule.hierarchy import Group, Hierarchy


class InFlight(NamedTuple):
    """An overlapped round: the step after which it lands, and the call that waits for it."""

    lands_after: int
    wait: Callable[[], Outcome]


class RoundsInFlight(dict[Group, list[InFlight]]):
    """Holds them by group, oldest first. A group that has none has no entry.

    Attributes:
        deferred: those that a worker which is out of data has yet to land; see ``RuleState.land``.
    """

    def __init__(self) -> None:
        self.deferred: list[tuple[Group, InFlight]] = []

    def wait(self, group: Group) -> None:
        """Wait until none of this group's rounds is at work, though they have yet to land."""
        for flight in self.get(group, ()):
            flight.wait()

    def is_full(self, group: Group, hierarchy: Hierarchy) -> bool:
        """Whether a round must land before this group can begin another, as after a load."""
        is_pipelined = group == hierarchy.everyone and hierarchy.is_pipelined
        return len(self.get(group, ())) >= (group.fragments if is_pipelined else 1)

    def lands_by(self, step: int | None) -> list[Group]:
        """List the group of each round that lands by ``step``, or of all.

        They come in the order of a worker that has taken every step, and innermost first.
        """
        due = (
            (0 if step is None else flight.lands_after, group.level, group)
            for group, flights in self.items()
            for flight in flights
            if step is None or flight.lands_after <= step
        )
        return [group for *_, group in sorted(due, key=lambda each: each[:2])]

    def retime(self, renamed: dict[Group, Group], step: int, overlap: int | None) -> None:
        """Bring landings forward only as far as the new groups need, since an early one waits.

        ``overlap`` is the last level's, if its fragments keep their order and overtake each other.
        A round of that level may then stay until its fragment's next turn.
        """
        before = [(renamed[group], flights) for group, flights in self.items()]
        last = max(group.level for group in renamed)
        self.clear()
        for group, flights in before:
            latest = [step + group.interval] * len(flights)
            if overlap is not None and group.level == last:
                turns = range(group.fragments - len(flights) + 1, group.fragments + 1)
                latest = [min(step + n * group.interval, latest[0] + overlap) for n in turns]
            pairs = zip(flights, latest, strict=True)
            self[group] = [InFlight(min(e.lands_after, at), e.wait) for e, at in pairs]

    def drop(self) -> None:
        """Wait for all, so that peers can finish theirs, and land none."""
        self.deferred.clear()
        while self:
            for flight in self.popitem()[1]:
                flight.wait()
