"""A site's carbon intensity or price over time."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime, timezone

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Forecast:
    """Each value is for a kilowatt-hour, and holds from its start to its end.

    Attributes:
        starts: these rise, and are in seconds since 1970, as the ends are.
        note: this tells the user what was taken for what.
    """

    starts: NDArray[np.float64]
    ends: NDArray[np.float64]
    values: NDArray[np.float64]
    unit: str
    note: str

    @property
    def step(self) -> float:
        """The usual length of a period."""
        return float(np.quantile(self.ends - self.starts, 0.5, method="lower"))

    @property
    def start(self) -> float:
        return float(self.starts[0])

    @property
    def end(self) -> float:
        return float(self.ends[-1])

    def means(self, edges: NDArray[np.float64], longest_gap: float) -> NDArray[np.float64]:
        """Between each two edges. A gap that is short enough takes the mean of its two sides."""
        starts, ends, values = self.starts, self.ends, self.values
        missing, lengths = starts[1:] - ends[:-1], ends - starts
        # A time that is a little late, or an end written as 00:59, leaves no gap.
        is_gap = missing > 0.25 * np.minimum(lengths[1:], lengths[:-1])
        within = (starts[1:] > edges[0]) & (ends[:-1] < edges[-1])
        for at in np.flatnonzero(is_gap & within & (missing > longest_gap))[:1]:
            raise ValueError(
                f"it has no values from {shown(ends[at])} to {shown(starts[at + 1])}: "
                f"fill them in, or allow that with --fill-gaps {np.ceil(missing[at] / 60):.0f}min"
            )
        gaps = np.flatnonzero(is_gap)
        times = np.append(np.insert(starts, gaps + 1, ends[gaps]), self.end)
        values = np.insert(values, gaps + 1, (values[gaps] + values[gaps + 1]) / 2)
        totals = np.interp(edges, times, np.append(0, np.cumsum(values * np.diff(times))))
        return np.diff(totals) / np.diff(edges)


def shown(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, timezone.utc):%Y-%m-%d %H:%M} UTC"
