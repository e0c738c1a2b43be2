"""Planning the last level on a slow link: a flat spectrum, few bits, and overlapped rounds.

Each choice is charged a rise of the final loss, in percent. docs/planning.md says how that is
fitted.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Iterator
from itertools import product

from hsgd.planning.network import Network
from hsgd.planning.workload import Workload
from hsgd.replica.chunks import cut_evenly
from hsgd.schedule.level import Level
from hsgd.schedule.recipes import FlatSpectrum

#: Exact rounds that take fewer steps than this can be frequent, and then need no help.
_SLOW_FROM = 2.0
_LEAST_MATRICES = 1 / 3
_SHORTEST, _MOST_FRAGMENTS = 20, 4
_INTERVALS = *range(4, 32), *range(32, 64, 2), *range(64, 128, 8), 128, 160, 192, 256, 384, 512
#: Where rounds may be in flight together, each lands within so many turns.
_MOST_TURNS_LATE = 2.5
#: Each of these is charged once for each doubling of the children.
_BY_STEP_OF_PERIOD, _BY_STEP_LATE, _BY_INNER_STEP, _BY_DOUBLING = 0.008, 0.025, 0.06, 0.5
#: A codec's charge is given for two children, and for more, whose mean is compressed again.
_BY_CODEC: dict[object, tuple[float, float]] = {
    None: (0, 0),
    "bf16": (0, 0),
    "int8": (0.01, 0.02),
    "int4": (0.05, 0.1),
    "int2": (0.3, 0.5),
    "sign": (1.5, 3),
}
#: Those for steps are for a run of this length, and fall with this power of a longer one's.
_USUAL_STEPS, _POWER_OF_LENGTH = 5000, 0.5
#: This share of extra steps makes up for a rise of one percent.
_STEPS_FOR_A_PERCENT = 0.12
#: A transfer's time varies, and a late one stops the workers.
_MARGIN = 1.15
_OUTER = FlatSpectrum(lr=0.8, momentum=0.7, keep_norm=True)


def is_slow_link_plan(level: Level) -> bool:
    """Return whether the level is of the kind planned here, which its flat spectrum shows."""
    return isinstance(level.outer_optimizer, FlatSpectrum)


def suits(network: Network, workload: Workload, options: Collection[str], leeway: float) -> bool:
    """Return whether to plan for a slow link, which we do only where it was seen to do no harm.

    A ``leeway`` above 1 lets a somewhat faster link count as slow.
    """
    exact = network.wire_seconds(-1, workload.model, Level(1)) + 2 * network.tiers[-1].latency
    return (
        "outer_optimizer" in options
        and workload.inner != "other"
        and workload.matrices >= _LEAST_MATRICES
        and network.children[-1] > 1
        and exact * leeway >= _SLOW_FROM * workload.step_seconds
    )


def candidates(
    network: Network, workload: Workload, options: Collection[str], longest: int
) -> Iterator[Level]:
    """Yield the last levels worth comparing, with periods up to ``longest``.

    There is one for each codec, number of fragments and period that ``options`` allow. Each has
    just enough overlap to hide its transfer, as far as its interval allows.
    """
    # The others round small changes to zero, which would hide the values that must stay still.
    codecs = (None, "int2") if "compress" in options else (None,)
    most = min(len(workload.tensors), _MOST_FRAGMENTS) if "fragments" in options else 1
    for codec, fragments, interval in product(codecs, range(max(most, 1), 0, -1), _INTERVALS):
        if _SHORTEST <= (period := fragments * interval) <= longest:
            level = Level(period, compress=codec, fragments=fragments)
            late = overlap_at(network, workload, level, interval) * ("overlap_steps" in options)
            yield Level(
                period,
                **level.options,
                outer_optimizer=_OUTER,
                overlap_steps=late,
                adaptive_rate=True,
                mean_residual=codec == "int2",
                scale_inner=True,
            )


def overlap_at(network: Network, workload: Workload, level: Level, interval: int) -> int:
    """Return the overlap that hides a round, as far as this interval between rounds allows."""
    flight = max(flights(network, workload, level)) / workload.step_seconds
    return min(math.ceil(flight), math.ceil(_most_turns_late(network, level) * interval) - 1)


def least_interval(network: Network, workload: Workload, level: Level) -> int:
    """Return the fewest steps between rounds at which the link keeps up, and they are hidden."""
    flight = max(flights(network, workload, level)) / workload.step_seconds
    by_overlap = math.floor(math.ceil(flight) / _most_turns_late(network, level)) + 1
    return max(by_overlap, math.ceil(network.tiers[-1].occupancy * flight))


def _most_turns_late(network: Network, level: Level) -> float:
    return min(_MOST_TURNS_LATE, level.fragments) if network.tiers[-1].occupancy < 1 else 1


def intervals(fragments: int, longest: int) -> list[int]:
    """Return the numbers of steps between two fragments' rounds that are worth trying."""
    return [steps for steps in _INTERVALS if steps * fragments <= longest] or [2]


def outlook(network: Network, workload: Workload, level: Level, period: int) -> tuple[float, float]:
    """Predict what the level costs at this period: the seconds that it adds to each step, and the
    factor by which it multiplies the steps needed to reach a given loss.
    """
    hidden, children = level.overlap_steps * workload.step_seconds, network.children[-1]
    turn, occupancy = period / level.fragments * workload.step_seconds, network.tiers[-1].occupancy
    # With several in flight, a landing that waits gives the later ones more time too.
    together = level.overlap_steps * level.fragments // period + 1
    waits = sum(
        max((flight - hidden) / together, occupancy * flight - turn, 0)
        for flight in flights(network, workload, level)
    )
    # The training thread copies, checks and lands each round. An eager guess costs as much again.
    passes = network.coding * workload.parameters * (bool(level.overlap_steps) + level.eager)
    overhead = passes + level.fragments * network.tiers[-1].overhead
    codec = level.compress if isinstance(level.compress, str | None) else "sign"
    doublings = math.log2(max(children, 2))
    rise = doublings * (_BY_STEP_OF_PERIOD * period + _BY_STEP_LATE * level.overlap_steps)
    rise *= _by_length(workload)
    rise += _BY_DOUBLING * (doublings - 1) + _BY_CODEC.get(codec, (0, 0))[children > 2]
    return (waits + overhead) / period, _slowdown(rise)


def inner_slowdown(workload: Workload, period: int, children: int) -> float:
    """Predict the same factor for a level inside such a last one."""
    return _slowdown(_BY_INNER_STEP * (period - 1) * math.log2(children) * _by_length(workload))


def _by_length(workload: Workload) -> float:
    return (_USUAL_STEPS / (workload.steps or _USUAL_STEPS)) ** _POWER_OF_LENGTH


def _slowdown(rise: float) -> float:
    return math.exp(_STEPS_FOR_A_PERCENT * min(rise, 100))


def flights(network: Network, workload: Workload, level: Level) -> list[float]:
    """Predict the seconds that each fragment's round takes, with a margin."""
    whole = _MARGIN * network.wire_seconds(-1, workload.model, level)
    whole += network.coding * workload.parameters * bool(level.compress)
    hops = network.tiers[-1].latency * (2 + (network.children[-1] > 2))
    return [share * whole + hops for share in _shares(workload.tensors, level.fragments)]


@functools.lru_cache(64)
def _shares(tensors: tuple[int, ...], fragments: int) -> list[float]:
    """Return each fragment's share of the model's values."""
    if not sum(tensors):
        return [1 / fragments] * fragments
    return [sum(tensors[at] for at in run) / sum(tensors) for run in cut_evenly(tensors, fragments)]
