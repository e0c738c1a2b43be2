"""The sandwich when only some of the workers contribute to each round."""

from __future__ import annotations

from experiments.common import plots
from experiments.common.intervals import plus_minus
from experiments.common.reporting import table
from experiments.paper.study import Finding, Study, final, ordering, run_alone


def experiment(study: Study) -> Finding:
    local, far, half = study.local, study.far, (("participation", 0.5),)
    sandwich = {
        f"local SGD, period {local}": study.run((local, 1), options=(half,)),
        f"H-SGD, I={local}, G={far}": study.run((local, 2), (far, 1), options=(half, ())),
        f"local SGD, period {far}": study.run((far, 1), options=(half,)),
    }
    everyone = {"H-SGD with all workers": study.run((local, 2), (far, 1))}
    results = study.results("participation", sandwich | everyone)
    figure, (axes,) = plots.panels(1)
    plots.accuracy_curves(axes, results, "half of the workers, drawn for each round")
    plots.save(figure, study.out, "participation")
    # One round's draw moves the accuracy by points, so the last quarter is averaged.
    late = {
        name: each["accuracy"][:, -max(each["step"].shape[1] // 4, 1) :].mean(1)
        for name, each in results.items()
    }
    rows = [(name, plus_minus(late[name]), plus_minus(final(e))) for name, e in results.items()]
    return Finding(
        "Partial participation",
        "With half of the workers contributing to each round, H-SGD still lies between local SGD "
        "at its two periods.",
        ordering({name: late[name] for name in sandwich}),
        table(["schedule", "test accuracy over the last quarter (%)", "at the end"], rows),
        "participation",
    )


if __name__ == "__main__":
    run_alone(experiment, __doc__)
