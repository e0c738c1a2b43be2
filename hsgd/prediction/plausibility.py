"""Whether data is on the scale of a model's training data. On another, its answers are noise."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from hsgd.data.cube import Description
from hsgd.data.errors import DataError
from hsgd.prediction.view import View

#: In deviations from the training mean. Clouds and storms reach tens, but only in some pixels or
#: some bands. So a fifth of a channel may not pass the first, nor all of a variable the second.
_FAR, _APART = 100, 10
#: One value that far out, in a hundredth of the pixels, marks missing data.
_MARK = 30
#: Reflectances lie only a few deviations below counts, but are this many times smaller.
_SHRUNK = 50
_SAMPLED_VALUES = 2**20
_RESCALE = "convert it to the training data's units and scale"


def require_in_range(trained: Description, view: View, frames: Iterable[int]) -> None:
    """Judge each frame by an even sample of its pixels."""
    side = max(math.isqrt(_SAMPLED_VALUES // len(trained.names)), 32)
    for frame in frames:
        samples = [each[np.isfinite(each)] for each in view.sample(frame, side)]
        known = {channel: each for channel, each in enumerate(samples) if each.size}
        if (fault := _fault(trained, known)) is None:
            continue
        channel, remedy = fault
        mean, deviation = trained.means[channel], trained.deviations[channel]
        low, high = np.quantile(known[channel], [0.005, 0.995]) * deviation + mean
        when = f" in frame {frame}" * (view.cube.values.shape[1] > 1)
        raise DataError(
            f"the data is far outside the training data's range: {trained.names[channel]} runs "
            f"from {low:.4g} to {high:.4g}{when}, and the model learnt it at {mean:.4g} +/- "
            f"{deviation:.4g}. To go on, {remedy} or, if the data is right, give --extrapolate"
        )


def _fault(trained: Description, known: dict[int, NDArray[np.float64]]) -> tuple[int, str] | None:
    """A channel that shows it, and the remedy. ``known`` has each channel's normalised values."""
    for channel, values in known.items():
        outliers = values[abs(values) > _MARK]
        if 0.01 * len(values) < len(outliers) and np.ptp(outliers) == 0:
            mark = outliers[0] * trained.deviations[channel] + trained.means[channel]
            if f"{mark:.6g}" != "1":  # A rare flag is far from its mean too.
                return channel, f"mark {mark:.6g} as missing, as with --fill-value={mark:.6g},"
        if np.mean(abs(values) > _FAR) > 0.2:
            return channel, _RESCALE
    ends = itertools.accumulate((each.count for each in trained.fields), initial=0)
    for start, stop in itertools.pairwise(ends):
        channels = [each for each in range(start, stop) if each in known]
        if channels and all(np.mean(abs(known[each]) > _APART) > 0.99 for each in channels):
            return channels[0], _RESCALE
    sizes = {channel: _relative_size(trained, channel, each) for channel, each in known.items()}
    if all(size < 1 / _SHRUNK for size in sizes.values()):
        for channel, size in sizes.items():
            # Rain or wind may well be near zero everywhere, and an empty scene is at zero.
            if size > 1e-6 and abs(trained.means[channel]) > trained.deviations[channel]:
                return channel, _RESCALE
    return None


def _relative_size(trained: Description, channel: int, values: NDArray[np.float64]) -> float:
    """The root mean square in physical units, as a share of the training data's."""
    mean, deviation = trained.means[channel], trained.deviations[channel]
    return math.sqrt(np.mean((values * deviation + mean) ** 2)) / math.hypot(mean, deviation)
