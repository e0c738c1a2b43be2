"""What the automatic mode knows of a run across sites: its network, and its first levels."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from hsgd.errors import MismatchError
from hsgd.planning import planner, slow_link
from hsgd.planning.network import Network, Tier
from hsgd.planning.workload import Workload
from hsgd.rules.description import Rule, level_of
from hsgd.schedule.level import Level

#: A round's requests that follow one another; the planner counts two latencies for a round.
_REQUESTS_IN_SERIES = 9


class StoreLink(NamedTuple):
    """What a site has learnt of its store: who is there, the link, and any rule that is fixed."""

    sites: int
    bandwidth: float
    round_trip: float
    rule: Rule | None


def through_store(inside: Network, sites: int, bandwidth: float, round_trip: float) -> Network:
    """Describe so many ``sites`` that are like ``inside``, each with this link to the store."""
    size = inside.workers
    tiers = [
        replace(t, groups=[[w + at * size for w in g] for at in range(sites) for g in t.groups])
        for t in inside.tiers
    ]
    # A part goes up and then down. With more than two, the leader fetches all and sends their mean.
    transfers = 2 if sites <= 2 else sites + 2
    each_way = 2 * (1 - 1 / sites)
    last = Tier(
        [range(sites * size)],
        bandwidth * each_way / transfers,
        _REQUESTS_IN_SERIES * round_trip / 2,
    )
    return Network([*tiers, last], inside.coding)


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
    """Find the best periods and overlap for these levels, whose rules must stay."""
    (*inner, last), found = levels, []
    flight = max(slow_link.flights(network, workload, last)) / workload.step_seconds
    for interval in slow_link.intervals(last.fragments, longest):
        late = min(math.ceil(flight), interval - 1) * bool(last.overlap_steps)
        timed = replace(last, period=interval * last.fragments, overlap_steps=late)
        cost, periods, _ = planner.with_last(network, workload, inner, timed)
        own = (replace(e, period=period) for e, period in zip(inner, periods, strict=False))
        found.append((cost, [*own, timed]))
    return min(found, key=lambda candidate: candidate[0])[1]


def own_levels(inside: Network, levels: Sequence[Level]) -> list[Level]:
    """Give levels that were planned for all sites the groups of this site's workers."""
    *inner, last = levels
    periods: list[Any] = [level.period for level in inner]
    return [*inside.levels(periods, [level.options for level in inner]), last]
