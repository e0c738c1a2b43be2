"""Across sites, fitting the periods and the overlap to the rounds that have been timed."""

from __future__ import annotations

import statistics
from collections import deque
from collections.abc import Sequence

from hsgd.comm.exchange import Report
from hsgd.planning import planner, slow_link
from hsgd.planning.across import (
    BYTES_OF_A_ROUND,
    HEADROOM,
    best_timing,
    least_interval,
    with_inner_periods,
    with_inside,
    with_interval,
)
from hsgd.planning.network import UNTIMED, Network
from hsgd.planning.workload import Workload
from hsgd.schedule.level import Level

#: The overlap follows the second longest of so many rounds, with this much to spare. A round that
#: the next must wait for gets more, since a late one would hold up all that follow.
_TIMED_ROUNDS, _SLACK, _SLACK_WITHOUT_PIPELINING = 12, 1.1, 1.15
#: Beside a smaller part, documents and snapshots take much of the link, and rounds vary more.
_SMALL_PART_BYTES, _SLACK_OF_SMALL_PARTS = 8 * BYTES_OF_A_ROUND, 1.3
#: A short round varies by more than such a share, and a step of overlap costs less than a wait.
_SPARE_STEPS = 1.5
#: Where rounds have piled up even so, it lasts this many times what each then took. That figure
#: fades by a factor each round, so that a shorter turn is tried again in the end.
_OVER_A_BACKLOG, _FADING = 1.08, 0.997
#: A run's first rounds are slow, since no site knows yet what to fetch ahead.
_FIRST_ROUNDS = 6
_SETTLED_AFTER, _PLANS_EVERY = 24, 4
#: The overlap stays until it is too short by this factor, so that it seldom changes.
_TOLERATED = 1.1
#: Until a round has been timed, the prediction is given this much to spare.
_UNTIMED_SLACK = 1.3
#: The gain that a shorter period must promise.
_WORTH_NEW_TIMING = 1.015


class Retiming:
    """Follows a run's records with a site's periods and overlap.

    It goes only by figures that all sites are told alike. So they choose the same turns at the same
    round, and none waits for another's longer period.
    """

    def __init__(self) -> None:
        self._seconds, self._steps = deque[float](maxlen=_TIMED_ROUNDS), deque[float](maxlen=3)
        # The seconds for which each round has kept the slowest link busy.
        self._busy = deque[float](maxlen=_TIMED_ROUNDS)
        self._backlogs, self._least_turn = deque[float](maxlen=3), 0.0
        self._interval, self._has_just_changed, self._has_combiner = 0, False, False
        #: Whether a round has been heard after which all sites plan.
        self.is_due = True

    def hear(self, report: Report) -> None:
        """Take in a round."""
        self._seconds += [report.round_seconds] * bool(report.round_seconds)
        self._busy.append(report.upload_seconds)
        self._has_combiner = report.has_combiner
        self._backlogs.append(report.backlog_seconds * (report.round >= _FIRST_ROUNDS))
        lasting = _OVER_A_BACKLOG * min(self._backlogs)
        self._least_turn = lasting or _FADING * self._least_turn
        self._steps += [report.step_seconds] * bool(report.step_seconds and report.round)
        # Planning takes as long as a small model's step, so a settled run plans less often.
        self.is_due |= report.round < _SETTLED_AFTER or not report.round % _PLANS_EVERY
        # The round that was in flight at a change still tells of the old interval.
        self._interval = 0 if self._has_just_changed else report.interval or self._interval
        self._has_just_changed = False

    @property
    def step_seconds(self) -> float:
        """The step of the site that sets the pace, or 0 until a round has told it."""
        return statistics.median_low(self._steps or [0.0])

    def as_timed(self, network: Network, workload: Workload, last: Level) -> Network:
        """Give the last tier the speed at which rounds take as long as they have been seen to."""
        free = network.with_tier(-1, latency=0.0, bandwidth=UNTIMED)
        coding = max(slow_link.flights(free, workload, last))
        # At one byte a second, the seconds on the wire count the bytes.
        wire = max(slow_link.flights(free.with_tier(-1, bandwidth=1.0), workload, last)) - coding
        is_small = wire < _SMALL_PART_BYTES
        if not self._seconds:
            own = network.tiers[-1]
            slower = {"bandwidth": own.bandwidth / _UNTIMED_SLACK}
            slower["occupancy"] = 1 if is_small else own.occupancy
            return network.with_tier(-1, latency=own.latency * _UNTIMED_SLACK, **slower)
        # One round alone may have waited for a start, and a long period is slow to be corrected.
        predicted = max(slow_link.flights(network, workload, last))
        seen = sorted([*self._seconds, *[2 * predicted] * (len(self._seconds) == 1)])[-2]
        slack = _SLACK_OF_SMALL_PARTS if is_small else _SLACK_WITHOUT_PIPELINING
        busy = max(HEADROOM * statistics.median(self._busy), self._least_turn)
        # Only a link whose speed is known can be trusted with the next round before this one ends.
        is_pipelined = last.fragments > 1 and self._may_overtake(network)
        is_pipelined = is_pipelined and not is_small and 0 < busy < slack * seen
        flight = seen * (_SLACK if is_pipelined else slack)
        flight = max(flight, seen + _SPARE_STEPS * workload.step_seconds)
        bandwidth = min(max(wire / max(flight - coding, seen / 10), 1e-3), UNTIMED)
        occupancy = min(max(busy / flight, 1e-3), 1) if is_pipelined else 1
        return free.with_tier(-1, bandwidth=bandwidth, occupancy=occupancy)

    def _may_overtake(self, network: Network) -> bool:
        return network.children[-1] <= 2 or self._has_combiner

    def levels(
        self,
        network: Network,
        workload: Workload,
        current: Sequence[Level],
        longest: int,
        inside: Network | None = None,
    ) -> list[Level] | None:
        """Return the levels to go on with, unless the ``current`` ones will do.

        ``inside`` has this site's own links as they have been timed. Other sites do not know those,
        so they set only the inner periods.
        """
        last, self.is_due = current[-1], False
        assert isinstance(last.period, int)
        own, best = last.period // last.fragments, best_timing(network, workload, current, longest)
        # The sites' own periods may differ for a while, as when one has just joined.
        common = min(
            max(self._interval or own, 2), max(slow_link.intervals(last.fragments, longest))
        )
        cost, kept = with_interval(network, workload, current, common)
        hides = common >= least_interval(network, workload, last) / _TOLERATED**0.5
        is_good = cost <= _WORTH_NEW_TIMING * planner.predict(network, workload, best).cost
        chosen = kept if hides and is_good else best
        if inside is not None:
            network = with_inside(network, inside)
            chosen = with_inner_periods(network, workload, chosen)[1]
        late, wanted = last.overlap_steps, chosen[-1].overlap_steps
        fits = chosen[-1].period == last.period and wanted / _TOLERATED <= late <= 1.25 * wanted + 1
        if fits and chosen[:-1] != current[:-1]:
            now, then = (
                planner.predict(network, workload, [*e[:-1], last]) for e in (current, chosen)
            )
            fits = now.cost <= _WORTH_NEW_TIMING * then.cost
        self._has_just_changed = chosen[-1].period != last.period and late > 0
        return None if fits else chosen
