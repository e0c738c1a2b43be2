"""Means over seeds, and how far they can be trusted."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import stats

#: For each measurement, an array of (seeds, evaluations).
Results = dict[str, NDArray[np.float64]]


def interval(samples: NDArray[np.float64]) -> tuple[Any, Any]:
    """The mean over the first axis, and the half-width of its 95% Student's t interval."""
    count = len(samples)
    return samples.mean(0), stats.t.ppf(0.975, count - 1) * samples.std(0, ddof=1) / np.sqrt(count)


def plus_minus(samples: NDArray[np.float64], digits: int = 1) -> str:
    mean, half_width = interval(samples)
    return f"{mean:.{digits}f} ± {half_width:.{digits}f}"


def spread(percents: Sequence[float]) -> str:
    return f"{statistics.fmean(percents):+.1f} ± {statistics.stdev(percents):.1f}"
