"""A trial's time on a link, in plain steps: computed from its messages and its measured costs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from experiments.common.trials import SYNCHRONOUS, Trial, round_trip_steps
from hsgd import Hierarchy
from hsgd.replica.chunks import cut_evenly
from hsgd.rules.codecs import CODECS
from hsgd.schedule.numbers import BLOCK

#: The round trips in which hsgd's workers agree on levels of another kind.
_CHANGE_OF_LEVELS = 8


class Course(NamedTuple):
    #: After each step, from the start.
    time: list[float]
    #: That a site sends, for each parameter and step.
    bits: float


def course_of(trial: Trial, result: dict[str, Any], rho: int, compute: float = 1.0) -> Course:
    """``compute`` is its step on a fast link, with its coding, over a plain step."""
    steps, trip = result["steps"][-1], round_trip_steps(rho)
    shapes, each_way = result["shapes"], 2 * (1 - 1 / trial.sites)
    if trial.contender in SYNCHRONOUS:
        share, trips = (_power_share(shapes, trial.rank), 3) if trial.rank else (1.0, 1)
        shares = [1.0, 1.0, *[share] * (steps - 2)]  # PowerSGD begins after two steps
        waits = [each_way * each * rho + trips * trip for each in shares]
    else:
        plans = result.get("plans") or [(0, Hierarchy(trial.levels(), trial.sites).as_json())]
        shares, waits = [0.0] * steps, [0.0] * steps
        for (start, levels), (stop, _) in zip(plans, [*plans[1:], (steps, None)], strict=True):
            options, period = levels[-1]["options"], levels[-1]["periods"][0]
            parts = _fragment_shares(shapes, options)
            for turn, step in enumerate(range(start, stop, period // len(parts))):
                if (due := step + period // len(parts)) <= stop:
                    shares[due - 1] = parts[turn % len(parts)]
                    wire = each_way * (shares[due - 1] * rho + trip)
                    waits[due - 1] = max(wire - compute * options.get("overlap_steps", 0), 0)
            if start:
                waits[start - 1] += _CHANGE_OF_LEVELS * trip
    time = list(accumulate(compute + each for each in waits))
    return Course(time, 32 * each_way * sum(shares) / steps)


def time_to(target: float, result: dict[str, Any], time: Sequence[float]) -> float:
    """When the loss first meets the target, interpolated between evaluations."""
    steps, losses = result["steps"], result["losses"]
    after = next((at for at, loss in enumerate(losses) if loss <= target), None)
    if not after:
        return math.inf if after is None else time[steps[0] - 1]
    share = (losses[after - 1] - target) / (losses[after - 1] - losses[after])
    return time[math.ceil(steps[after - 1] + share * (steps[after] - steps[after - 1])) - 1]


def _power_share(shapes: Sequence[Sequence[int]], rank: int) -> float:
    """A matrix is sent as two factors, where those are smaller."""
    sides = [(shape[0], math.prod(shape[1:])) for shape in shapes]
    return sum(min((n + m) * rank, n * m) for n, m in sides) / sum(n * m for n, m in sides)


def _fragment_shares(shapes: Sequence[Sequence[int]], options: dict[str, Any]) -> list[float]:
    """Of the float32 model's bytes."""
    sizes, codec = [math.prod(shape) for shape in shapes], options.get("compress")
    width = (CODECS[codec].width if codec else 4 * BLOCK) * (1 + options.get("correct_drift", 0))
    runs = cut_evenly(sizes, options.get("fragments", 1))
    return [sum(-(-sizes[at] // BLOCK) for at in run) * width / (4 * sum(sizes)) for run in runs]
