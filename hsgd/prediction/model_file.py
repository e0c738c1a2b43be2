"""The model file: safetensors, with what is no array as JSON in its metadata."""

from __future__ import annotations

import contextlib
import json
import os
import secrets
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from hsgd.data.cube import Description
from hsgd.data.errors import DataError
from hsgd.data.times import Cycle, Season
from hsgd.prediction.architecture import Architecture

NAME = "model.safetensors"
VERSION = 1
_KEY, _WEIGHTS, _DATA = "hsgd_model", "weights/", "data/"


@dataclass(frozen=True)
class Forecasts:
    lead: int
    season: Season
    #: (phases, channels, height, width), normalised. NaN where training saw no value.
    climatology: Tensor


@dataclass(frozen=True)
class Contents:
    """All that a model file holds.

    Attributes:
        shape: the training data's (channels, frames, height, width).
        reading: the suffix of the training files, and the data flags that they took.
    """

    architecture: Architecture
    weights: Mapping[str, Tensor]
    data: Description
    shape: tuple[int, ...]
    reading: dict[str, Any]
    forecasts: Forecasts | None = None


@contextlib.contextmanager
def whole_or_not_at_all(path: Path) -> Iterator[Path]:
    partial = path.with_name(f".{secrets.token_hex(4)}.{path.name}")
    try:
        partial.touch()
        mode = partial.stat().st_mode  # by the umask, which safetensors ignores
        yield partial
        partial.chmod(mode)
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def write(path: Path, contents: Contents) -> None:
    described, arrays = contents.data.stored()
    tensors = {_WEIGHTS + name: each.contiguous() for name, each in contents.weights.items()}
    tensors |= {_DATA + name: torch.tensor(each.copy()) for name, each in arrays.items()}
    about = {"version": VERSION, "architecture": asdict(contents.architecture), "data": described}
    about |= {"shape": contents.shape, "reading": contents.reading}
    if (forecasts := contents.forecasts) is not None:
        about["forecasts"] = {"lead": forecasts.lead, **asdict(forecasts.season)}
        tensors["climatology"] = forecasts.climatology
    with whole_or_not_at_all(path) as partial:
        save_file(tensors, partial, {_KEY: json.dumps(about)})


def read(path: Path) -> Contents:
    if not path.is_file():
        raise DataError(
            f"{path} does not exist. `hsgd train` writes it when a run ends, also with --resume"
        )
    try:
        with safe_open(path, "pt") as file:
            if _KEY not in (metadata := file.metadata() or {}):
                raise DataError(f"{path} is no model of `hsgd train`: give a run's {NAME}")
            if (about := json.loads(metadata[_KEY]))["version"] != VERSION:
                raise DataError(f"{path} has format version {about['version']}: upgrade hsgd")
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        return _contents(about, tensors)
    except DataError:
        raise
    except (SafetensorError, OSError, ValueError, KeyError, TypeError, ArithmeticError) as error:
        raise DataError(f"{path} is damaged, or no model of `hsgd train` ({error})") from error


def _contents(about: dict[str, Any], tensors: dict[str, Tensor]) -> Contents:
    def under(prefix: str) -> dict[str, Tensor]:
        return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}

    architecture, weights = Architecture(**about["architecture"]), under(_WEIGHTS)
    if architecture.least_weights > sum(each.numel() for each in weights.values()):
        raise ValueError("it has fewer weights than its architecture")
    data = Description.restored(about["data"], {k: v.numpy() for k, v in under(_DATA).items()})
    forecasts = None
    if architecture.task == "forecast":
        season = Season(tuple(Cycle(**each) for each in about["forecasts"]["cycles"]))
        forecasts = Forecasts(about["forecasts"]["lead"], season, tensors["climatology"])
    return Contents(architecture, weights, data, tuple(about["shape"]), about["reading"], forecasts)
