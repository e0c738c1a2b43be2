"""What the automatic mode knows of a run across sites: its network, and its first levels."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from hsgd.errors import MismatchError
from hsgd.planning import planner, slow_link
from hsgd.planning.network import Network, Tier
from hsgd.planning.workload import Workload
from hsgd.rules.description import Rule, level_of
from hsgd.schedule.level import Level

#: A round's requests that follow one another, with a swap of two parts and with slices.
_REQUESTS_IN_SERIES = 8, 12
#: What a round's documents, listings and headers take on the leader's link, and for each site.
BYTES_OF_A_ROUND, _BYTES_OF_A_SITE = 14_000, 3_000
#: What a round takes of the training thread, beside its passes over the model.
_SECONDS_TO_OPEN_AND_LAND = 0.006
#: With rounds in flight together, a turn lasts this many times as long as its upload.
HEADROOM = 1.35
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


def with_inside(network: Network, inside: Network) -> Network:
    """Give all sites the links that one has been seen to have ``inside``."""
    for at, tier in enumerate(inside.tiers):
        network = network.with_tier(at, bandwidth=tier.bandwidth, latency=tier.latency)
    return network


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
    fixed += (BYTES_OF_A_ROUND + sites * _BYTES_OF_A_SITE) / bandwidth
    # The planner counts two latencies for a round, or three among more than two.
    each_way, latency = 2 * (1 - 1 / sites), fixed / (2 + (sites > 2))
    # A site that holds a slice begins it only once the last is done. So a round that is sent ahead
    # would land later by about as much as it shortens the period, and the loss gain nothing.
    occupancy = HEADROOM / transfers if sites <= 2 or has_combiner else 1
    speed = bandwidth * each_way / transfers
    return Tier(groups, speed, latency, occupancy, _SECONDS_TO_OPEN_AND_LAND, is_store=True)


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
    least = least_interval(network, workload, last)
    hiding = [interval for interval in intervals if interval >= least] or intervals[-1:]
    hiding = hiding[:_CLOSELY_TRIED] + hiding[_CLOSELY_TRIED:][::-4]
    timings = (with_interval(network, workload, levels, interval) for interval in hiding)
    return min(timings, key=lambda timing: timing[0])[1]


def least_interval(network: Network, workload: Workload, last: Level) -> int:
    """Return the fewest steps between rounds that hide them, or 0 if nothing overlaps."""
    return slow_link.least_interval(network, workload, last) * bool(last.overlap_steps)


def with_interval(
    network: Network, workload: Workload, levels: Sequence[Level], interval: int
) -> tuple[float, list[Level]]:
    """Return the cost of these levels at this interval, and them with the best inner periods."""
    *inner, last = levels
    late = slow_link.overlap_at(network, workload, last, interval) * bool(last.overlap_steps)
    timed = replace(last, period=interval * last.fragments, overlap_steps=late)
    return with_inner_periods(network, workload, [*inner, timed])


def with_inner_periods(
    network: Network, workload: Workload, levels: Sequence[Level]
) -> tuple[float, list[Level]]:
    """Return the cost with the best periods inside the last level, and the levels with those."""
    *inner, last = levels
    cost, periods, _ = planner.with_last(network, workload, inner, last)
    own = (replace(level, period=period) for level, period in zip(inner, periods, strict=False))
    return cost, [*own, last]


def own_levels(inside: Network, levels: Sequence[Level]) -> list[Level]:
    """Give levels that were planned for all sites the groups of this site's workers."""
    *inner, last = levels
    periods: list[Any] = [level.period for level in inner]
    return [*inside.levels(periods, [level.options for level in inner]), last]
