"""The model file with which `hsgd train` ends."""

from __future__ import annotations

import tempfile
from argparse import Namespace
from pathlib import Path

from safetensors import SafetensorError
from torch import Tensor

from hsgd.cli.inputs import as_read
from hsgd.cli.tasks import Task
from hsgd.errors import CheckpointError
from hsgd.prediction import model_file
from hsgd.prediction.model_file import Contents


def export(flags: Namespace, task: Task, weights: dict[str, Tensor]) -> Path:
    path, cube = flags.out / model_file.NAME, task.cube
    shape, reading = cube.values.shape, as_read(flags, cube)
    try:
        with tempfile.TemporaryFile(dir=flags.out) as scratch:
            forecasts = task.forecasts(scratch)
            contents = Contents(task.architecture, weights, cube, shape, reading, forecasts)
            model_file.write(path, contents)
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"{path} was not written ({error}): --resume tries again") from None
    return path
