"""Upward divergence of balanced groups beside random ones, for 1,000 workers with skewed labels."""

from __future__ import annotations

import time
from collections.abc import Sequence

import numpy as np

from experiments.common.reporting import Target, parser_for, target_table
from hsgd import balanced_groups
from theory.components import upward_share


def main(argv: Sequence[str] | None = None) -> None:
    workers, groups = (40, 4) if parser_for(__doc__).parse_args(argv).quick else (1000, 20)
    gains, seconds = [], []
    for seed in range(5):
        shares, started = (
            np.random.default_rng(seed).dirichlet([0.1] * 10, workers),
            time.monotonic(),
        )
        found = balanced_groups(shares, [workers // groups] * groups)
        seconds.append(time.monotonic() - started)
        at_random = upward_share(workers, groups) * shares.var(0).sum()
        gains.append(at_random / shares[np.array(found)].mean(1).var(0).sum())
    least = Target("times less than random groups expect, worst of 5 draws", min(gains), 1000)
    print(target_table([least, Target("seconds, worst of 5", max(seconds), at_most=10)]))
