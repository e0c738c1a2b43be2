"""The model file with which `hsgd train` ends."""

from __future__ import annotations

import tempfile
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from safetensors import SafetensorError
from torch import Tensor

from hsgd.cli.inputs import as_read
from hsgd.cli.tasks import Task
from hsgd.errors import CheckpointError
from hsgd.prediction import model_file


def export(flags: Namespace, task: Task, weights: dict[str, Tensor]) -> Path:
    path, reading = flags.out / model_file.NAME, as_read(flags, task.own_cube)
    try:
        with tempfile.TemporaryFile(dir=flags.out) as scratch:
            contents = replace(task.contents(scratch), weights=weights, reading=reading)
            model_file.write(path, contents)
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"{path} was not written ({error}): --resume tries again") from None
    return path
