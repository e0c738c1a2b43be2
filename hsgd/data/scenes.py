"""The data that ``hsgd train`` knows by name."""

from __future__ import annotations

import importlib.util
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from hsgd.data.errors import DataError
from hsgd.data.labels import Labels
from hsgd.data.source import Source
from hsgd.data.variable import Variable

_NCARG_FOLDER = Path("/usr/share/ncarg/data/cdf")
_STORM_FIELDS = ("P", "T", "U", "V", "U500", "V500")
#: By name: the Debian package, and its files.
WEATHER = {
    "storm": ("libncarg-data", [_NCARG_FOLDER / f"{field}storm.cdf" for field in _STORM_FIELDS]),
    "winds": ("ferret-datasets", [Path("/usr/share/ferret-vis/data/monthly_navy_winds.cdf")]),
}


def has_indian_pines() -> bool:
    return importlib.util.find_spec("tensorly") is not None


def indian_pines() -> Source:
    """145 x 145 pixels, 200 bands, 16 classes (Baumgardner, Biehl, Landgrebe 2015; CC BY 3.0)."""
    if not has_indian_pines():
        raise DataError("--data indian-pines needs the data extra: pip install tensorly")
    from tensorly.datasets import load_indian_pines

    data = load_indian_pines()
    return _labelled(Variable("band", data.tensor, "hwc"), data.ticks[0].astype(np.int64))


def synthetic(channels: int = 200, size: int = 96, classes: int = 8) -> Source:
    """Fields of random shape, each class with a smooth spectrum of its own, under noise."""
    random = np.random.default_rng(0)
    centres = random.uniform(0, size, (6 * classes, 2, 1, 1))
    labels = ((np.indices((size, size)) - centres) ** 2).sum(1).argmin(0) % classes
    spectra = random.normal(size=(channels, classes)).cumsum(0) / np.sqrt(channels)
    values = spectra[:, labels] + 2 * random.normal(size=(channels, size, size))
    return _labelled(Variable("band", values, "chw"), labels + 1)


def _labelled(bands: Variable, image: NDArray[np.int64]) -> Source:
    source = Source([bands])
    source.labels = Labels(image, list(range(1, int(image.max()) + 1)))
    return source


def weather_files(name: str) -> list[Path]:
    package, paths = WEATHER[name]
    if not all(path.exists() for path in paths):
        raise DataError(
            f"--data {name} needs Debian's {package} package, or the paths of its files"
        )
    return paths


SCENES = {"indian-pines": indian_pines, "synthetic": synthetic}
