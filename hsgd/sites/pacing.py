"""Fitting each site's turn to the others' speed, so that all are heard and few wait."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

#: A site that holds the others up by less than this share of their turn counts as equally fast.
_TOLERATED = 1.04
#: Turns stay as they were given until waits have added up to this, which chance seldom does.
_SECONDS_OF_WAITING = 1.5
#: A turn is made long enough for the slowest site's one step, if that is at most so many steps.
_LONGEST_STRETCH = 32


class Speed(NamedTuple):
    """The steps that a site's levels give a turn, and the seconds that it takes for a step."""

    interval: int
    step_seconds: float


def pace_of(speeds: Sequence[Speed]) -> Speed:
    """Find the longest interval among the sites with the quickest step, and that step."""
    quickest = min((speed.step_seconds for speed in speeds if speed.step_seconds), default=0.0)
    quick = (speed for speed in speeds if 0 < speed.step_seconds <= _TOLERATED * quickest)
    return Speed(max((speed.interval for speed in quick), default=0), quickest)


class Pacer:
    """Chooses the steps in this site's next turn from the speeds in a round's record.

    The site with the quickest step sets the pace. One that is slower takes as many steps as fit
    into that site's turn. All ranks see the same records, and so choose alike.
    """

    def __init__(self) -> None:
        self._waited = self._own_seconds = self._turn_seconds = 0.0
        self._stretch = 1.0

    def observe(self, own: Speed, others: Sequence[Speed], too_long: float = math.inf) -> None:
        """Take in a round. One wait of ``too_long`` seconds is enough to act on."""
        speeds = [speed for speed in (own, *others) if speed.step_seconds]
        quickest = min((speed.step_seconds for speed in speeds), default=0.0)
        turns = [(speed.interval * speed.step_seconds, speed.step_seconds) for speed in speeds]
        pace = max((turn for turn, step in turns if step <= _TOLERATED * quickest), default=0.0)
        longest = max((turn for turn, _ in turns), default=0.0)
        if longest <= _TOLERATED * pace or not own.step_seconds:
            self._waited = 0.0
            return
        self._waited += math.inf if longest - pace >= too_long else longest - pace
        slowest = min(max(step for _, step in turns), _LONGEST_STRETCH * quickest)
        self._own_seconds, self._turn_seconds = own.step_seconds, max(pace, slowest)
        self._stretch = self._turn_seconds / pace

    def turn_length(self, interval: int) -> int:
        """Return the steps to take, where the levels say ``interval``."""
        if self._waited < _SECONDS_OF_WAITING:
            return interval
        fitting = self._turn_seconds / self._own_seconds
        # One that would wait for most of a step takes that step, if the others hardly notice.
        return max(min(math.ceil(interval * self._stretch), int(1.02 * fitting)), 1)
