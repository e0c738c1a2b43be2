"""How long a training step waits for data that is already in RAM."""

from __future__ import annotations

import time
from itertools import islice

import numpy as np
import torch

from experiments.reporting import Target, parser_for, target_table
from hsgd.cli import settings
from hsgd.cli.flags import build_parser
from hsgd.cli.tasks import TASKS
from hsgd.data.feeding import prefetched


def waits(task_name: str, steps: int) -> list[float]:
    flags = build_parser().parse_args(["train", "--workers=1", f"--task={task_name}"])
    settings.settle_model(flags)
    settings.settle_task(flags, announce=False)
    task = TASKS[task_name](settings.open_cube(flags), flags, 0, None)
    milliseconds, asked = [], time.perf_counter()
    for batch in prefetched(islice(task.training_batches(), steps), torch.device("cpu")):
        milliseconds.append(1e3 * (time.perf_counter() - asked))
        task.loss(batch).backward()
        asked = time.perf_counter()
    return milliseconds[steps // 5 :]  # by then the scene is in RAM


if __name__ == "__main__":
    count = 10 if parser_for(__doc__).parse_args().quick else 300
    torch.set_num_threads(1)
    means = {name: float(np.mean(waits(name, count))) for name in ("classify", "mae")}
    print(
        target_table(Target(f"{name}: mean wait, ms", ms, at_most=1) for name, ms in means.items())
    )
