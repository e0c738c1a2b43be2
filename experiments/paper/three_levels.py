"""A middle level between the group rounds and the global ones."""

from __future__ import annotations

from experiments.common import plots
from experiments.common.intervals import plus_minus
from experiments.common.reporting import table
from experiments.paper.study import Finding, Study, final, ordering, run_alone


def experiment(study: Study) -> Finding:
    schedules = {
        "local SGD, period 5": [(5, 1)],
        "three levels: 5, 20, 100": [(5, 4), (20, 2), (100, 1)],
        "two levels: 5, 100": [(5, 4), (100, 1)],
        "local SGD, period 100": [(100, 1)],
    }
    runs = {name: study.run(*levels, evaluate_every=100) for name, levels in schedules.items()}
    results = study.results("three levels", runs)
    figure, (axes,) = plots.panels(1)
    plots.accuracy_curves(axes, results, "4 random groups, inside 2 middle groups")
    plots.save(figure, study.out, "three_levels")
    rows = [(name, plus_minus(final(each))) for name, each in results.items()]
    return Finding(
        "Three levels",
        "The sandwich holds, and the middle level helps: accuracy falls down the table.",
        ordering({name: final(each) for name, each in results.items()}),
        table(["schedule", "test accuracy (%)"], rows),
        "three_levels",
    )


if __name__ == "__main__":
    run_alone(experiment, __doc__)
