"""A trial's validation losses, computed in one process. They do not depend on timing."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook

from experiments.common import trials
from experiments.common.tasks import TASKS, Batch, Workload, by_worker
from experiments.common.trials import OURS, OURS_WITH_MUON, SYNCHRONOUS, Trial
from hsgd import Auto, Hierarchy, Level, Network, Simulator
from hsgd.cli.train import warm_up_then_cosine

#: Shares of a run after which the loss is taken. A target near the final loss is met late.
_EVALUATED = 0.1, 0.25, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0
#: The planner is told of a step of this length, and of links that are as slow beside it.
_STEP_SECONDS = 0.5
#: ρ inside a site.
_NEAR = 0.1


def evaluated_at(steps: int) -> list[int]:
    return sorted({max(round(share * steps), 1) for share in _EVALUATED})


def losses_of(trial: Trial, levels: list[Level] | None = None) -> dict[str, Any]:
    """Of the first worker's own weights, with the mean of all workers' BatchNorm statistics."""
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # which slow attention down
    task = TASKS[trial.task]
    work, steps = task.build(trial.seed), trial.steps or task.steps
    sizes = [list(each.shape) for each in work.model.parameters() if each.requires_grad]
    result: dict[str, Any] = {
        "steps": [steps] if levels else evaluated_at(steps),
        "losses": [],
        "shapes": sizes,
    }
    synchronous = trial.contender in SYNCHRONOUS
    trainer = _synchronous(trial, work) if synchronous else _simulated(trial, work, levels, result)
    with trainer as (take_step, first_worker):
        for step in range(1, steps + 1):
            take_step(next(work.batches), trial.lr * warm_up_then_cosine(step - 1, steps))
            if step in result["steps"]:
                result["losses"].append(work.validation_loss(first_worker()))
    return result


def with_hook(trial: Trial, model: nn.Module) -> nn.parallel.DistributedDataParallel:
    wrapped = nn.parallel.DistributedDataParallel(
        model, gradient_as_bucket_view=True, forward_sync_buffers=False
    )
    if trial.rank:
        state = powerSGD_hook.PowerSGDState(None, trial.rank, 2, min_compression_rate=1)
        wrapped.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return wrapped


_Trainer = Iterator[tuple[Callable[[Batch, float], None], Callable[[], nn.Module]]]


class _InParts(nn.Module):
    """BatchNorm sees one site's batch at a time."""

    def __init__(self, model: nn.Module, parts: int) -> None:
        super().__init__()
        normalises = any(isinstance(each, nn.BatchNorm2d) for each in model.modules())
        self.model, self.parts = model, parts if normalises else 1

    def forward(self, batch: Batch) -> torch.Tensor:
        parts = zip(*by_worker(batch, self.parts), strict=True)
        return torch.stack([self.model(each) for each in parts]).mean()


@contextlib.contextmanager
def _synchronous(trial: Trial, work: Workload) -> _Trainer:
    """PowerSGD is linear in the workers' gradients, so one rank gives what any number do."""
    optimizers = trials.inner_optimizers(trial, work.model)(work.model.parameters())
    model: nn.Module = _InParts(work.model, trial.workers)

    def take_step(batch: Batch, lr: float) -> None:
        model.zero_grad()
        model(batch).backward()
        for each in optimizers:
            each.param_groups[0]["lr"] = lr
            each.step()

    with contextlib.ExitStack() as stack:
        if trial.rank:
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
            stack.callback(dist.destroy_process_group)
            model = with_hook(trial, model)
        yield take_step, lambda: work.model


@contextlib.contextmanager
def _simulated(
    trial: Trial, work: Workload, given: list[Level] | None, result: dict[str, Any]
) -> _Trainer:
    ours = trial.contender in (OURS, OURS_WITH_MUON) and not given
    size = sum(each.nbytes for each in work.model.parameters() if each.requires_grad)
    make = trials.inner_optimizers(trial, work.model)
    levels = _automatic(trial, size) if ours else given or trial.levels()
    sim = Simulator(work.model, lambda loss, _: loss, make, levels, trial.workers, seed=trial.seed)

    def take_step(batch: Batch, lr: float) -> None:
        for group in sim.optimizer.param_groups:
            group["lr"] = lr
        sim.step(by_worker(batch, trial.workers))

    def first_worker() -> nn.Module:
        model, mean = sim.worker_model(0), sim.mean_model()
        for own, shared in zip(model.buffers(), mean.buffers(), strict=True):
            own.copy_(shared)
        return model

    yield take_step, first_worker
    if ours:
        stored = functools.partial(Hierarchy, workers=trial.workers)
        result["plans"] = [(e.step, stored(e.levels).as_json()) for e in sim.autopilot.decisions]


def _automatic(trial: Trial, size: int) -> Auto:
    tiers = [(trial.per_site, _NEAR, 0.0)] * (trial.per_site > 1)
    tiers.append((trial.sites, trial.rho, trials.round_trip_steps(trial.rho) / 2))
    children, rhos, latencies = zip(*tiers, strict=True)
    bandwidths = [size / (rho * _STEP_SECONDS) for rho in rhos]
    network = Network.regular(children, bandwidths, [each * _STEP_SECONDS for each in latencies])
    return Auto(network=network, step_seconds=_STEP_SECONDS)
