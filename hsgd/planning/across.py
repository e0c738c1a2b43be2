"""What the automatic mode knows of a run across sites: its network, and its first levels."""

from __future__ import annotations

import statistics
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from hsgd.comm.exchange import Report
from hsgd.errors import MismatchError
from hsgd.planning import planner, slow_link
from hsgd.planning.network import UNTIMED, Network, Tier
from hsgd.planning.workload import Workload
from hsgd.rules.description import Rule, level_of
from hsgd.schedule.level import Level

#: A round's requests that follow one another, with a swap of two parts and with slices.
_REQUESTS_IN_SERIES = 8, 12
#: What a round's documents, listings and headers take on the leader's link, and for each site.
_BYTES_OF_A_ROUND, _BYTES_OF_A_SITE = 14_000, 3_000
#: The overlap follows the second longest of so many rounds, with this much to spare. A round that
#: the next must wait for gets more, since a late one would hold up all that follow.
_TIMED_ROUNDS, _SLACK, _SLACK_WITHOUT_PIPELINING = 12, 1.1, 1.15
#: Beside a smaller part, documents and snapshots take much of the link, and rounds vary more.
_SMALL_PART_BYTES, _SLACK_OF_SMALL_PARTS = 8 * _BYTES_OF_A_ROUND, 1.3
#: A short round varies by more than such a share, and a step of overlap costs less than a wait.
_SPARE_STEPS = 1.5
#: With rounds in flight together, a turn lasts this many times as long as its upload.
_HEADROOM = 1.35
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
#: Past so many of the shortest intervals that hide a round, only every fourth is tried.
_CLOSELY_TRIED = 6


class StoreLink(NamedTuple):
    """What a site has learnt of its store: who is there, the link, and any rule that is fixed."""

    sites: int
    bandwidth: float
    round_trip: float
    rule: Rule | None
    has_combiner: bool = False


def through_store(
    inside: Network, sites: int, bandwidth: float, round_trip: float, has_combiner: bool = False
) -> Network:
    """Describe so many ``sites`` that are like ``inside``, each with this link to the store."""
    size = inside.workers
    tiers = [
        replace(t, groups=[[w + at * size for w in g] for at in range(sites) for g in t.groups])
        for t in inside.tiers
    ]
    last = _store_tier([range(sites * size)], sites, bandwidth, round_trip, has_combiner)
    return Network([*tiers, last], inside.coding)


def as_store(network: Network, has_combiner: bool) -> Network:
    """Take the last tier's figures for those of each site's link to a store."""
    *inner, own = network.tiers
    sites = max(network.children[-1], 2)
    last = _store_tier(own.groups, sites, own.bandwidth, 2 * own.latency, has_combiner)
    return Network([*inner, last], network.coding)


def _store_tier(
    groups: Sequence[Sequence[int]],
    sites: int,
    bandwidth: float,
    round_trip: float,
    has_combiner: bool,
) -> Tier:
    # A part goes up, and one comes down. With slices, a site fetches its share of all parts, and
    # then the others' slices. Large parts come down while they go up, as timed rounds then show.
    transfers = 2 if has_combiner else 3 - 2 / sites
    fixed = _REQUESTS_IN_SERIES[sites > 2] * round_trip
    fixed += (_BYTES_OF_A_ROUND + sites * _BYTES_OF_A_SITE) / bandwidth
    # The planner counts two latencies for a round, or three among more than two.
    each_way, latency = 2 * (1 - 1 / sites), fixed / (2 + (sites > 2))
    # A site that holds a slice begins it only once the last is done. So a round that is sent ahead
    # would land later by about as much as it shortens the period, and the loss gain nothing.
    occupancy = _HEADROOM / transfers if sites <= 2 or has_combiner else 1
    return Tier(groups, bandwidth * each_way / transfers, latency, occupancy)


def first_levels(
    network: Network, workload: Workload, options: Collection[str], longest: int, rule: Rule | None
) -> list[Level]:
    """Plan a site's levels. The founder chooses the rule, and later sites follow the run's."""
    *inner, last = planner.best_plan(network, workload, options, longest).levels
    try:
        last = last if rule is None else level_of(rule)
    except (TypeError, ValueError) as error:
        message = f'"auto" cannot follow the rule of this run, so give its levels: {error}'
        raise MismatchError(message, step=0) from None
    # Whether it overlaps cannot be changed later, and only for how long.
    overlaps, one_bit = "overlap_steps" in options, last.compress == "sign"
    last = replace(
        last,
        period=2 * last.fragments,
        overlap_steps=int(overlaps),
        eager=overlaps and one_bit and slow_link.is_slow_link_plan(last),
        residual_in_model=one_bit,
    )
    return best_timing(network, workload, [*inner, last], longest)


def best_timing(
    network: Network, workload: Workload, levels: Sequence[Level], longest: int
) -> list[Level]:
    """Find the best periods and overlap for these levels, whose rules must stay.

    An overlap hides the whole round, if any period is long enough for that.
    """
    last = levels[-1]
    intervals = slow_link.intervals(last.fragments, longest)
    least = _least_interval(network, workload, last)
    hiding = [interval for interval in intervals if interval >= least] or intervals[-1:]
    hiding = hiding[:_CLOSELY_TRIED] + hiding[_CLOSELY_TRIED:][::-4]
    timings = (_with_interval(network, workload, levels, interval) for interval in hiding)
    return min(timings, key=lambda timing: timing[0])[1]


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
        busy = max(_HEADROOM * statistics.median(self._busy), self._least_turn)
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
        self, network: Network, workload: Workload, current: Sequence[Level], longest: int
    ) -> list[Level] | None:
        """Return the levels to go on with, unless the ``current`` ones will do."""
        last, self.is_due = current[-1], False
        assert isinstance(last.period, int)
        own, best = last.period // last.fragments, best_timing(network, workload, current, longest)
        # The sites' own periods may differ for a while, as when one has just joined.
        common = min(
            max(self._interval or own, 2), max(slow_link.intervals(last.fragments, longest))
        )
        cost, kept = _with_interval(network, workload, current, common)
        hides = common >= _least_interval(network, workload, last) / _TOLERATED**0.5
        is_good = cost <= _WORTH_NEW_TIMING * planner.predict(network, workload, best).cost
        chosen = kept if hides and is_good else best
        late, wanted = last.overlap_steps, chosen[-1].overlap_steps
        fits = chosen[-1].period == last.period and wanted / _TOLERATED <= late <= 1.25 * wanted + 1
        if fits and chosen[:-1] != current[:-1]:
            now, then = (
                planner.predict(network, workload, [*e[:-1], last]) for e in (current, chosen)
            )
            fits = now.cost <= _WORTH_NEW_TIMING * then.cost
        self._has_just_changed = chosen[-1].period != last.period and late > 0
        return None if fits else chosen


def _least_interval(network: Network, workload: Workload, last: Level) -> int:
    return slow_link.least_interval(network, workload, last) * bool(last.overlap_steps)


def _with_interval(
    network: Network, workload: Workload, levels: Sequence[Level], interval: int
) -> tuple[float, list[Level]]:
    """Return the cost of these levels at this interval, and them with the best inner periods."""
    *inner, last = levels
    late = slow_link.overlap_at(network, workload, last, interval) * bool(last.overlap_steps)
    timed = replace(last, period=interval * last.fragments, overlap_steps=late)
    cost, periods, _ = planner.with_last(network, workload, inner, timed)
    own = (replace(level, period=period) for level, period in zip(inner, periods, strict=False))
    return cost, [*own, timed]


def own_levels(inside: Network, levels: Sequence[Level]) -> list[Level]:
    """Give levels that were planned for all sites the groups of this site's workers."""
    *inner, last = levels
    periods: list[Any] = [level.period for level in inner]
    return [*inside.levels(periods, [level.options for level in inner]), last]
