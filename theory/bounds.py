"""Bounds on the time average of E|∇f(w̄)|². docs/theory.md has the assumptions and the proof."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from scipy.optimize import minimize_scalar

from theory.components import Component, upward_share

_C = 40 / 3


class StepSizeError(ValueError):
    """The step size is outside the range in which a bound holds."""


@dataclass(frozen=True, kw_only=True)
class Setting:
    """A problem and a run, apart from who averages when."""

    #: L: the Lipschitz constant of every worker's gradient.
    smoothness: float
    #: σ²: the variance of one worker's stochastic gradient.
    noise: float
    #: f(w⁰) − f*.
    gap: float
    step_size: float
    steps: int

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            may_be_zero = name in ("noise", "gap")
            if not (0 < value < math.inf or (may_be_zero and value == 0)):
                least = "at least 0" if may_be_zero else "positive"
                raise ValueError(f"{name} must be finite and {least}, got {value}")

    def synchronous(self, workers: int) -> float:
        """The bound with averaging at every step, to which all the others add."""
        descent = 2 * self.gap / (self.step_size * self.steps)
        return descent + self.step_size * self.smoothness * self.noise / workers


def step_size_limit(smoothness: float, period: int) -> float:
    """For every bound but ``tree``. The step size must be below it; ``period`` is the longest."""
    return 1 / (2 * math.sqrt(6) * period * smoothness)


def tree_step_size_limit(smoothness: float, period: int) -> float:
    return 1 / (math.sqrt(2) * period * smoothness)


def multi_level(setting: Setting, parts: Sequence[Component]) -> float:
    """The bound of Wang et al.'s form, for any number of levels."""
    _require_step_size(setting, step_size_limit(setting.smoothness, _longest(parts)))
    workers, scale = _workers(parts), (setting.step_size * setting.smoothness) ** 2
    noise = setting.noise * sum(part.period * part.rank for part in parts) / workers
    divergence = sum(part.period**2 * part.divergence for part in parts)
    return setting.synchronous(workers) + _C * scale * (2 * noise + 3 * divergence)


def fixed_groups(
    setting: Setting,
    sizes: Sequence[int],
    local_periods: Sequence[int],
    global_period: int,
    upward: float,
    downward: Sequence[float],
) -> float:
    """Two levels. ``sizes``, ``local_periods`` and ``downward`` have an entry for each group."""
    if not len(sizes) == len(local_periods) == len(downward):
        raise ValueError(f"need a period and a divergence for each of the groups {list(sizes)}")
    _require_nested(local_periods, global_period)
    inner = [
        Component(period, size - 1, figure * size / sum(sizes))
        for size, period, figure in zip(sizes, local_periods, downward, strict=True)
    ]
    return multi_level(setting, [*inner, Component(global_period, len(sizes) - 1, upward)])


def random_groups(
    setting: Setting,
    workers: int,
    groups: int,
    local_period: int,
    global_period: int,
    divergence: float,
) -> float:
    """Two levels with uniformly random groups. ``divergence`` is the total over all workers."""
    _require_nested([local_period], global_period)
    share = upward_share(workers, groups)
    between = Component(global_period, groups - 1, share * divergence)
    inside = Component(local_period, workers - groups, (1 - share) * divergence)
    return multi_level(setting, [inside, between])


def local_sgd(setting: Setting, workers: int, period: int, divergence: float) -> float:
    return multi_level(setting, [Component(period, workers - 1, divergence)])


def sandwich(setting: Setting, parts: Sequence[Component]) -> tuple[float, float, float]:
    """The bounds of local SGD at the shortest period, of H-SGD, and of local SGD at the longest."""
    periods, total = [part.period for part in parts], sum(part.divergence for part in parts)
    low, high = (local_sgd(setting, _workers(parts), end(periods), total) for end in (min, max))
    return low, multi_level(setting, parts), high


def tree(setting: Setting, parts: Sequence[Component]) -> float:
    """Our tighter bound, for any tree.

    >>> setting = Setting(smoothness=1, noise=1, gap=1, step_size=0.004, steps=100_000)
    >>> parts = [Component(5, 18, 0.9), Component(50, 1, 0.1)]
    >>> round(tree(setting, parts), 4), round(multi_level(setting, parts), 4)
    (0.0114, 0.1826)
    """
    _require_step_size(setting, tree_step_size_limit(setting.smoothness, _longest(parts)))
    workers, scale = _workers(parts), (setting.step_size * setting.smoothness) ** 2
    drift = sum(
        (c.period - 1) * (c.rank * setting.noise / workers + 4 / 3 * c.period * c.divergence)
        for c in parts
    )
    return setting.synchronous(workers) + scale * drift / (1 - 2 * scale * _longest(parts) ** 2)


def best_step_size(setting: Setting, parts: Sequence[Component]) -> float:
    """The step size that minimises ``tree``, whatever the one in ``setting``."""
    limit = tree_step_size_limit(setting.smoothness, _longest(parts))

    def bound(log_share: float) -> float:
        return tree(replace(setting, step_size=limit * math.exp(log_share)), parts)

    return limit * math.exp(minimize_scalar(bound, bounds=(-30, -1e-9), method="bounded").x)


def longest_global_period(
    workers: int, groups: int, local_period: int, global_period: int, shorter_local_period: int
) -> float:
    """How far G may grow, once I is shortened, before the bound for random groups gets worse.

    >>> longest_global_period(20, 2, local_period=25, global_period=50, shorter_local_period=5)
    115
    """
    _require_nested([local_period], global_period)
    if not 1 <= shorter_local_period <= local_period:
        raise ValueError(f"{shorter_local_period} must be from 1 to the period {local_period}")
    if upward_share(workers, groups) == 0:
        return math.inf
    gained = (workers - groups) * (local_period**2 - shorter_local_period**2) // (groups - 1)
    return math.isqrt(global_period**2 + gained)


def _workers(parts: Sequence[Component]) -> int:
    return 1 + sum(part.rank for part in parts)


def _longest(parts: Sequence[Component]) -> int:
    return max(part.period for part in parts)


def _require_step_size(setting: Setting, limit: float) -> None:
    if setting.step_size >= limit:
        raise StepSizeError(
            f"this bound needs a step size below {limit:.4g}, got {setting.step_size:g}"
        )


def _require_nested(local_periods: Sequence[int], global_period: int) -> None:
    if any(period < 1 or global_period % period for period in local_periods):
        raise ValueError(f"local periods {list(local_periods)} must divide {global_period}")
