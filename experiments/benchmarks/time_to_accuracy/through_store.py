"""hsgd as users run it: a process for each worker, on "auto", through an S3 server.

Steps are padded to a fixed length, as if an accelerator took them, since the sites share this
machine's cores. The models are so small that a round's documents and headers would outweigh them,
which they do not at the sizes that ρ stands for. So each model carries *ballast*: hidden matrices
that no loss depends on, and that are coded, sent and flattened like the others.
"""

from __future__ import annotations

import functools
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import hsgd
from experiments.benchmarks.time_to_accuracy.clock import round_trip_steps
from experiments.common import testbed
from experiments.common.fleet import fleet_in
from experiments.common.hub import STORE, Hub, combine, hub_for
from experiments.common.long_tasks import workload
from experiments.common.tasks import by_worker
from experiments.search.trials import Trial
from experiments.search.workers import inner_optimizers
from hsgd.cli.train import warm_up_then_cosine
from hsgd.replica.matrices import hidden_matrices

#: A link's rate over what it delivers: headers and acknowledgements take the rest.
GROSS = 1.07
#: The ballast's matrices are narrow, so that flattening them costs little.
_BALLAST_MATRICES, _BALLAST_COLUMNS = 64, 4


@dataclass(frozen=True)
class Conditions:
    """The link carries the model, with its ballast and in float32, in ``rho`` steps."""

    rho: int = 600
    step_seconds: float = 0.1
    combiner: bool = False
    #: The model's values with its ballast. It gets none if it has as many itself.
    values: int = 2**22


def real_run(trial: Trial, conditions: Conditions) -> dict[str, Any]:
    """Return its final loss, its time in steps, its first site's levels and how long each held."""
    setting, step_seconds = trial.setting, conditions.step_seconds
    model = _with_ballast(workload(setting.task, 0, setting.batch).model, conditions.values)
    size = sum(parameter.nbytes for parameter in model.parameters() if parameter.requires_grad)
    megabits = GROSS * 8e-6 * size / (conditions.rho * step_seconds)
    round_trip = round_trip_steps(conditions.rho) * step_seconds
    with (
        hub_for(setting.sites, megabits, round_trip) as (hub, _),
        fleet_in(hub.folder / "logs") as fleet,
    ):
        if conditions.combiner:
            fleet.start("combiner", functools.partial(combine, hub))
        for worker in range(setting.workers):
            fleet.start(str(worker), functools.partial(_train, hub, trial, conditions))
        patience = 600 + 5 * (setting.steps + 3 * conditions.rho) * step_seconds
        fleet.wait(lambda: len(fleet.events("done")) == setting.workers, patience)
        first, ends = fleet.events("done", "0")[0], fleet.events("done")
    training = max(end["trained_at"] for end in ends) - min(end["began_at"] for end in ends)
    finishing = max(end["finished_at"] for end in ends) - max(end["trained_at"] for end in ends)
    return {
        "time": training / step_seconds,
        "steps": setting.steps,
        "finishing": finishing / step_seconds,
        "computing": sum(end["steps"] for end in ends) / len(ends) * step_seconds / training,
        **{name: first[name] for name in ("loss", "plans", "decisions")},
    }


def _with_ballast(model: nn.Module, values: int) -> nn.Module:
    """Each hidden layer gets its share, so that the fragments cut the model as they would alone."""
    hidden = [matrix for matrix in hidden_matrices(model, []) if matrix.requires_grad]
    lacking = values - sum(each.numel() for each in model.parameters() if each.requires_grad)
    rows = lacking // _BALLAST_MATRICES // _BALLAST_COLUMNS
    for layer in model.modules() if rows > 0 else ():
        own = sum(m.numel() for m in hidden if any(m is p for p in layer.parameters(recurse=False)))
        for at in range(round(_BALLAST_MATRICES * own / sum(m.numel() for m in hidden))):
            ballast = nn.Parameter(torch.zeros(rows, _BALLAST_COLUMNS))
            layer.register_parameter(f"ballast_weight_{at}", ballast)
    return model


def _train(
    hub: Hub, trial: Trial, conditions: Conditions, name: str, log: Callable[..., None]
) -> None:
    setting, worker = trial.setting, int(name)
    site, rank = divmod(worker, setting.per_site)
    testbed.move_in(hub.namespaces, site)
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    if setting.per_site > 1:
        place = f"file://{hub.folder}/site{site}"
        dist.init_process_group("gloo", place, rank=rank, world_size=setting.per_site)
    work = workload(setting.task, trial.seed, setting.batch)
    model = _with_ballast(work.model, conditions.values)
    work.validation_loss(model)  # torch's first pass is slow.
    inner = inner_optimizers(trial, model)(model.parameters())
    sites = hsgd.Sites(STORE, f"s{site:02}", quorum=setting.sites, store_options=hub.store_options)
    optimizer = hsgd.HSGD(inner, "auto", model=model, sites=sites)
    share = functools.partial(warm_up_then_cosine, steps=setting.steps)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, share)
    # Sites take their first model at different times, which is no part of the training's.
    (hub.folder / f"ready{worker}").touch()
    while len([*hub.folder.glob("ready*")]) < setting.workers:
        time.sleep(0.05)
    stepping: list[float] = []
    stepped: list[float] = []
    inner[0].register_step_pre_hook(lambda *_: stepping.append(time.monotonic()))
    inner[-1].register_step_post_hook(lambda *_: stepped.append(time.monotonic()))
    held, began_at = Counter[str](), time.monotonic()
    plans, due = dict[str, Any](), began_at
    while optimizer.steps < setting.steps:
        optimizer.zero_grad()
        model(tuple(t[worker] for t in by_worker(next(work.batches), setting.workers))).backward()
        time.sleep(max((due := due + conditions.step_seconds) - time.monotonic(), 0))
        called_at = time.monotonic()
        optimizer.step()
        # The step's length covers the inner update. All that hsgd does around that comes on top.
        due += time.monotonic() - called_at - (stepped[-1] - stepping[-1] if stepped else 0)
        scheduler.step()
        held[key := repr(optimizer.hierarchy.levels)] += 1
        plans[key] = plans.get(key) or optimizer.hierarchy.as_json()
    trained_at = time.monotonic()
    optimizer.finish()
    finished_at = time.monotonic()
    assert optimizer.autopilot is not None
    optimizer.close()
    log(
        "done",
        began_at=began_at,
        trained_at=trained_at,
        finished_at=finished_at,
        steps=len(stepped),
        loss=None if worker else work.validation_loss(model),
        plans=[(steps, plans[key]) for key, steps in held.most_common()],
        decisions=[f"{each.step}: {each.levels}" for each in optimizer.autopilot.decisions],
    )
