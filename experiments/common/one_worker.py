"""A task of `hsgd train`, outside any process group."""

from __future__ import annotations

import torch

from hsgd.cli import inputs, settings
from hsgd.cli.flags import build_parser
from hsgd.cli.tasks import TASKS, Task


def task_from_flags(*words: object) -> Task:
    flags = build_parser().parse_args(["train", "--workers=1", *map(str, words)])
    settings.resolve_model(flags)
    settings.resolve_task(flags, announce=False)
    torch.manual_seed(flags.seed)
    return TASKS[flags.task](inputs.open_cube(flags), flags, 0, None)
