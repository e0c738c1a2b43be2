"""Held-out error of each aggregation, on masked autoencoding of Indian Pines."""

from __future__ import annotations

import functools
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from typing import Any

import numpy as np
import torch

from experiments.common.intervals import plus_minus
from experiments.common.one_worker import task_from_flags
from experiments.common.reporting import Target, parser_for, table, target_table
from hsgd.cli.train import warm_up_then_cosine
from hsgd.dchag import BaselineAggregator
from hsgd.launch import available_cores, forking_context

#: Flags of `hsgd train`. The baseline's aggregator is replaced by one of stock layers.
VARIANTS = {
    "baseline": "",
    "exact": "--aggregation exact --partitions 4",
    "-C, 4 partitions": "--partitions 4",
    "-L, 4 partitions": "--aggregation linear --partitions 4",
}


def as_stock_weights(ours: Any) -> dict[str, torch.Tensor]:
    """The weights with which a ``BaselineAggregator`` computes this one-partition function."""
    tier, rows, dim, patch = ours.tiers[0], ours.tokenizer[0], ours.dim, ours.patch_size
    projections = [torch.eye(dim).to(rows), tier.key.view(dim, dim), tier.value.view(dim, dim)]
    return {
        "tokenizer.weight": rows[:, :-1].transpose(1, 2).reshape(-1, 1, patch, patch),
        "tokenizer.bias": rows.new_zeros(ours.channels * dim),
        "channel_vectors": rows[:, -1],
        "query": tier.query.flatten(),
        "attention.in_proj_weight": torch.cat(projections),
        "attention.in_proj_bias": rows.new_zeros(3 * dim),
        "attention.out_proj.weight": tier.output[0, 0],
        "attention.out_proj.bias": tier.bias[0, 0],
    }


def held_out_error(variant: str, seed: int, steps: int) -> float:
    torch.set_num_threads(1)
    task = task_from_flags(
        "--data=indian-pines", "--task=mae", f"--seed={seed}", *VARIANTS[variant].split()
    )
    flags = task.flags
    if variant == "baseline":
        task.model.aggregator = BaselineAggregator(
            task.aggregator.channels, flags.patch, flags.dim, flags.heads
        )
        # torch's initial weights shrink the tokens, and would hold the baseline back.
        task.model.aggregator.load_state_dict(as_stock_weights(task.aggregator))
    torch.manual_seed(seed)  # the same masks for all
    optimizer = torch.optim.AdamW(task.model.parameters(), flags.lr)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, functools.partial(warm_up_then_cosine, steps=steps)
    )
    for batch in islice(task.training_batches(), steps):
        optimizer.zero_grad()
        task.loss(batch).backward()
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        total, count = np.sum([task.scores(batch)["model"] for batch in task.test_batches()], 0)
    return float(total / count)


def quality(quick: bool) -> tuple[str, list[Target]]:
    seeds, steps = (2, 2) if quick else (3, 600)
    with ProcessPoolExecutor(available_cores(), forking_context()) as pool:
        jobs = {
            v: [pool.submit(held_out_error, v, seed, steps) for seed in range(seeds)]
            for v in VARIANTS
        }
        errors = {
            variant: np.array([job.result() for job in each]) for variant, each in jobs.items()
        }
    excess = {name: 100 * (each / errors["baseline"] - 1) for name, each in errors.items()}
    rows = [(name, f"{errors[name].mean():.4f}", plus_minus(excess[name])) for name in VARIANTS]
    targets = [
        Target(f"{name}: held-out error above the baseline's, %", excess[name].mean(), at_most=1)
        for name in list(VARIANTS)[1:]
    ]
    return table(["aggregation", "held-out error", "above the baseline's, %"], rows), targets


if __name__ == "__main__":
    report, goals = quality(parser_for(__doc__).parse_args().quick)
    print(report, target_table(goals), sep="\n")
