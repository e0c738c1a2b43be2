"""Drift correction, with and without compression, where groups hold disjoint classes."""

from __future__ import annotations

from experiments.common import plots
from experiments.common.intervals import plus_minus
from experiments.common.reporting import table
from experiments.paper.study import Finding, Study, final, ordering, run_alone


def experiment(study: Study) -> Finding:
    levels, split = [(study.local, 2), (study.far, 1)], {"grouping": "group-non-iid"}
    drift, int4 = ("correct_drift", True), ("compress", "int4")
    options = {
        "drift correction": ((drift,), (drift,)),
        "drift correction and int4": ((drift, int4), (drift, int4)),
        "plain H-SGD": (),
    }
    runs = {"averaging at every step": study.run((1, 2), (1, 1), **split)}
    runs |= {name: study.run(*levels, options=each, **split) for name, each in options.items()}
    results = study.results("drift correction", runs)
    figure, (axes,) = plots.panels(1)
    plots.accuracy_curves(axes, results, "2 groups with disjoint classes")
    plots.save(figure, study.out, "drift_correction")
    finals = {name: final(each) for name, each in results.items()}
    gaps = {name: finals["averaging at every step"] - each for name, each in finals.items()}
    gap, pair = gaps["drift correction and int4"].mean(), list(options)[1:]
    return Finding(
        "Drift correction",
        "With control variates at both levels (Fang et al., 2024) and 4 bits on the wire, H-SGD "
        "beats its plain form, and comes within 2 points of averaging at every step.",
        f"{ordering({name: finals[name] for name in pair})} It is {gap:.1f} points behind "
        f"averaging at every step, which is {'within' if gap <= 2 else 'more than'} 2.",
        table(
            ["schedule", "test accuracy (%)", "points behind"],
            [(name, plus_minus(finals[name]), plus_minus(gaps[name])) for name in finals],
        ),
        "drift_correction",
    )


if __name__ == "__main__":
    run_alone(experiment, __doc__)
