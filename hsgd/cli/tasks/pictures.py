"""Pictures of reconstructions, in the data's own units."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from hsgd.data.cube import Cube
from hsgd.data.feeding import Pixels

_EXAMPLES = 4


def draw_reconstructions(
    cube: Cube, truth: Pixels, shown: Pixels, filled: Pixels, *, picture: Path
) -> Path:
    count, channels = min(len(truth), _EXAMPLES), truth.shape[1]
    bands = [int(share * channels) for share in (0.25, 0.14, 0.08)]
    figure = Figure(figsize=(12, 2.3 * count + 0.4), layout="constrained")
    grid = figure.subplots(count, 4, width_ratios=[1, 1, 1, 2.6], squeeze=False)
    titles = [f"held out\n(bands {', '.join(map(str, bands))})", "shown to the model", "filled in"]
    for example, (*views, spectrum) in enumerate(grid):
        for axes, title, version in zip(views, titles, (truth, shown, filled), strict=True):
            colours = (version[example, bands].transpose(1, 2, 0) / 4 + 0.5).clip(0, 1)
            unknown = np.isnan(colours) | np.isnan(truth[example, bands].transpose(1, 2, 0))
            axes.imshow(np.where(unknown, 1, colours))
            axes.set(xticks=[], yticks=[], title="" if example else title)
        hidden = np.isnan(shown[example]).all(0) & np.isfinite(truth[example]).any(0)
        for y, x in np.argwhere(hidden)[hidden.sum() // 2 :][:1]:
            views[0].plot(x, y, "r+")
            for label, version in (("true", truth), ("predicted", filled)):
                spectrum.plot(
                    version[example, :, y, x] * cube.deviations + cube.means, lw=1, label=label
                )
            spectrum.legend(loc="upper right")
    grid[0, 3].set_title("spectrum of a hidden pixel (+)")
    grid[-1, 3].set_xlabel("band")
    figure.savefig(picture, dpi=110)
    return picture
