"""How long a training step waits for data that is already in RAM."""

from __future__ import annotations

import time
from collections.abc import Sequence
from itertools import islice

import numpy as np
import torch

from experiments.common.one_worker import task_from_flags
from experiments.common.reporting import Target, parser_for, target_table
from hsgd.data.feeding import prefetched


def waits(task_name: str, steps: int) -> list[float]:
    task = task_from_flags("--task", task_name)
    milliseconds, asked = [], time.perf_counter()
    for batch in prefetched(islice(task.training_batches(), steps), torch.device("cpu")):
        milliseconds.append(1e3 * (time.perf_counter() - asked))
        task.loss(batch).backward()
        asked = time.perf_counter()
    return milliseconds[steps // 5 :]  # by then the scene is in RAM


def main(argv: Sequence[str] | None = None) -> None:
    count = 10 if parser_for(__doc__).parse_args(argv).quick else 300
    torch.set_num_threads(1)
    means = {name: float(np.mean(waits(name, count))) for name in ("classify", "mae")}
    print(
        target_table(Target(f"{name}: mean wait, ms", ms, at_most=1) for name, ms in means.items())
    )
