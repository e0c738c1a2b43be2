"""A run's validation losses in hsgd's simulator, under a warm-up and a cosine schedule."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence

import torch

from experiments.common.tasks import Workload, by_worker
from hsgd import Level, Simulator
from hsgd.cli.train import warm_up_then_cosine
from hsgd.simulator.optimizers import OptimizerFactory


@contextlib.contextmanager
def without_denormals() -> Iterator[None]:
    """They slow attention down. The mode is the whole thread's, so it must not outlast a run."""
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


@without_denormals()
def simulated_losses(
    work: Workload,
    make_optimizer: OptimizerFactory,
    levels: Sequence[Level],
    workers: int,
    evaluated: Sequence[int],
    seed: int,
) -> list[float]:
    """After each of the ``evaluated`` steps, the last of which ends the run.

    The last loss is of the mean, which ``finish()`` leaves. The others are of the first worker's
    own weights, with the mean of all workers' BatchNorm statistics.
    """
    torch.set_num_threads(1)
    sim = Simulator(work.model, lambda loss, _: loss, make_optimizer, levels, workers, seed=seed)
    share, losses = functools.partial(warm_up_then_cosine, steps=evaluated[-1]), []
    sim.attach_scheduler(lambda optimizer: torch.optim.lr_scheduler.LambdaLR(optimizer, share))
    for step in range(1, evaluated[-1] + 1):
        sim.step(by_worker(next(work.batches), workers))
        if step in evaluated[:-1]:
            model = sim.worker_model(0)
            for own, shared in zip(model.buffers(), sim.mean_model().buffers(), strict=True):
                own.copy_(shared)
            losses.append(work.validation_loss(model))
    sim.synchronize()
    return [*losses, work.validation_loss(sim.mean_model())]
