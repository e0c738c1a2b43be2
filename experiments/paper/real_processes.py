"""The sandwich's H-SGD run on real processes, beside the simulator."""

from __future__ import annotations

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.utils import parameters_to_vector

from experiments.common import plots
from experiments.common.reporting import table
from experiments.paper.study import Finding, Study, run_alone
from experiments.paper.workload import Setting, Workload
from hsgd import HSGD
from hsgd.launch import LocalWorkers

#: Float64, so that a rounding difference cannot flip a ReLU and grow from there.
DTYPE = torch.float64
ROUNDING = 1e-9


def on_a_rank(run: Setting) -> list[tuple[float, torch.Tensor]]:
    workload, rank = Workload(run, DTYPE), dist.get_rank()
    model, history = workload.model, []
    optimizer = HSGD(torch.optim.SGD(model.parameters(), run.lr), run.levels(), model=model)
    batches = workload.batches(run.batch, worker=rank)
    for step, (inputs, labels) in zip(range(1, run.steps + 1), batches, strict=False):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model.train()(inputs), labels).backward()
        optimizer.step()
        if step % run.evaluate_every == 0 and rank == 0:  # just after a global round
            history.append(_snapshot(workload, model))
    return history


def compare(run: Setting) -> dict[str, list[float]]:
    print(f"real processes: starting {run.workers} workers", flush=True)
    with LocalWorkers(run.workers, import_once=True) as pool:
        real = pool.run(on_a_rank, run, timeout=600 + 10 * run.steps)[0]
    workload = Workload(run, DTYPE)
    sim, simulated = workload.simulator(), []
    for step, batch in zip(range(1, run.steps + 1), workload.batches(run.batch), strict=False):
        sim.step(*batch)
        if step % run.evaluate_every == 0:
            simulated.append(_snapshot(workload, sim.mean_model()))
    return {
        "simulator": [accuracy for accuracy, _ in simulated],
        "real processes": [accuracy for accuracy, _ in real],
        "gap": [float((a[1] - b[1]).abs().max()) for a, b in zip(real, simulated, strict=True)],
    }


def experiment(study: Study) -> Finding:
    run = study.run((study.local, 2), (study.far, 1), workers=4 if study.quick else study.workers)
    curves = study.kept(("real processes", run.key), lambda: compare(run))
    steps = run.evaluate_every * np.arange(1, len(curves["gap"]) + 1)

    figure, (accuracy, gap) = plots.panels(2)
    accuracy.plot(steps, curves["simulator"], label="simulator", **plots.style(0) | {"marker": ""})
    accuracy.plot(
        steps, curves["real processes"], label="real processes", **plots.style(4) | {"linewidth": 0}
    )
    accuracy.set(
        title=f"(a) {run.workers} workers, one seed", xlabel="step", ylabel="test accuracy (%)"
    )
    accuracy.legend(fontsize=8, loc="lower right")
    gap.plot(steps, curves["gap"], **plots.style(0))
    gap.set(
        title="(b) Largest difference in any weight", xlabel="step", ylabel="absolute difference"
    )
    gap.set_ylim(bottom=0)
    plots.save(figure, study.out, "real_processes")

    largest = max(curves["gap"])
    rows = [(name, f"{curves[name][-1]:.2f}") for name in ("simulator", "real processes")]
    return Finding(
        "The simulator against real processes",
        "The sandwich's H-SGD run gives the same model in the simulator and on gloo ranks.",
        f"{'Holds' if largest < ROUNDING else 'Does not hold'}: in float64, no weight differs by "
        f"more than {largest:.1e}.",
        table(["", "final test accuracy (%)"], rows),
        "real_processes",
    )


def _snapshot(workload: Workload, model: torch.nn.Module) -> tuple[float, torch.Tensor]:
    return workload.evaluate(model)[0], parameters_to_vector(model.parameters()).detach().cpu()


if __name__ == "__main__":
    run_alone(experiment, __doc__)
