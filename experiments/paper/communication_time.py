"""Accuracy against time spent communicating, where a far round costs ten near ones."""

from __future__ import annotations

from itertools import product
from typing import Any

import numpy as np

from experiments.common import plots
from experiments.common.intervals import interval, plus_minus
from experiments.common.reporting import table
from experiments.paper.study import Finding, Study, final, first_reaching, run_alone
from experiments.paper.workload import Setting

FAR_COST = 10


def cost(run: Setting, steps: Any) -> Any:
    """In near rounds. A global round takes the place of the group round of its step."""
    near, far = steps // run.schedule[0][0], steps // run.schedule[-1][0]
    return near - far + FAR_COST * far


def experiment(study: Study) -> Finding:
    near, far = study.local, study.far
    ours = [f"H-SGD, I={near}, G={far}, {kind} groups" for kind in ("random", "IID")]
    runs = {
        ours[0]: study.run((near, 2), (far, 1)),
        ours[1]: study.run((near, 2), (far, 1), grouping="group-iid", diagnose=True),
    }
    runs |= {f"local SGD, period {p}": study.run((p, 1)) for p in (near, 25, far)}
    results = study.results("communication time", runs)
    target = float(np.floor(results[ours[0]]["accuracy"].max(1).min())) - 1

    figure, (axes,) = plots.panels(1)
    rows, spent = [], {}
    for index, (name, each) in enumerate(results.items()):
        times = cost(runs[name], each["step"][0])
        plots.band(axes, times, each["accuracy"], name, index)
        steps = first_reaching(each, target)
        # A run that never gets there is charged only what it spent, which flatters it.
        spent[name] = cost(runs[name], np.minimum(steps, runs[name].steps))
        missed = int(np.isinf(steps).sum())
        needed = (
            f"over {spent[name].mean():.0f} ({missed} did not get there)"
            if missed
            else plus_minus(spent[name], 0)
        )
        rows.append((name, plus_minus(final(each)), f"{times[-1]:.0f}", needed))
    axes.axhline(target, color="grey", linestyle="--", linewidth=0.8)
    axes.set(xscale="log", xlabel="communication time (near rounds)", ylabel="test accuracy (%)")
    axes.set(title=f"A far round costs {FAR_COST} near ones")
    axes.legend(fontsize=8, loc="lower right")
    plots.save(figure, study.out, "communication_time")

    verdicts = []
    for mine, other in product(ours, list(results)[2:]):
        saved, error = interval(spent[other] - spent[mine])
        verdict = "Holds" if saved > error else "Does not hold" if saved < -error else "A tie"
        bound = f"it saves from {saved - error:.0f} to {saved + error:.0f}"
        if np.isinf(first_reaching(results[other], target)).any():
            verdict = verdict if saved > error else "Only H-SGD always gets there"
            bound = f"it saves {saved - error:.0f} or more"
        verdicts.append(f"- {mine}, against {other}: {verdict}; {bound}.")
    return Finding(
        "Accuracy against communication time",
        "H-SGD reaches a good accuracy with less communication time than local SGD.",
        "By the time to the target:\n\n" + "\n".join(verdicts),
        table(["schedule", "final accuracy (%)", "time in all", f"time to {target:.0f}%"], rows)
        + "\nThe target is a point below the highest whole accuracy that every H-SGD run reaches.",
        "communication_time",
    )


if __name__ == "__main__":
    run_alone(experiment, __doc__)
