"""What the levels' options keep on each rank."""

from __future__ import annotations

from collections.abc import Sequence

from hsgd.planning.network import Network
from hsgd.planning.slow_link import is_slow_link_plan
from hsgd.schedule.level import Level


def extra_models(network: Network, levels: Sequence[Level]) -> float:
    """In float32 models, at the peak. An outer optimizer is taken to keep one momentum."""
    corrected = sum(level.correct_drift for level in levels)
    total, child = float(corrected + bool(corrected)), 1
    for level, tier, children in zip(levels, network.tiers, network.children, strict=True):
        group = min(map(len, tier.groups))
        held, has_outer = 1 / (child if level.sends_changes else group), bool(level.outer_optimizer)
        buffered = level.has_residual and not level.residual_in_model
        total += held * ((level.sends_changes or has_outer) + has_outer + buffered)
        total += (level.has_mean_residual and children > 2) / group
        # A site keeps a second copy of its drift term.
        total += (level.correct_drift and tier.is_store) / child
        # A round's copy, its guess, and a gradient that waits to be flattened.
        passing = bool(level.overlap_steps) * (1 + level.correct_drift) + level.eager
        if isinstance(level.period, int):  # Several fragments may be in flight.
            passing *= level.overlap_steps * level.fragments // level.period + 1
        total += (passing + held * (level.eager or is_slow_link_plan(level))) / level.fragments
        child = group
    return total
