"""H-SGD (G, I) between local SGD at I and at G: measured, exact on quadratics, and bounded."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from experiments.common import plots
from experiments.common.intervals import Results, interval, plus_minus
from experiments.common.reporting import table
from experiments.paper.study import Finding, Study, final, ordering, run_alone
from hsgd import Hierarchy, Level
from theory import bounds
from theory.components import random_components
from theory.quadratic import Expectations, Quadratic, expectations


def experiment(study: Study) -> Finding:
    near, far = study.local, study.far
    low, ours, high = (
        f"local SGD, period {near}",
        f"H-SGD, I={near}, G={far}",
        f"local SGD, period {far}",
    )
    outlier = "H-SGD, 4 groups of consecutive classes"
    consecutive: dict[str, Any] = {"grouping": "group-non-iid", "diagnose": True}
    runs = {
        low: study.run((near, 1)),
        ours: study.run((near, 2), (far, 1)),
        # Equal periods are local SGD. The groups serve only to measure the drift between them.
        high: study.run((far, 4), (far, 1), **consecutive),
        outlier: study.run((near, 4), (far, 1), **consecutive),
    }
    results = study.results("sandwich", runs)
    figure, (measured, drift, exact, bounded) = plots.panels(2, rows=2)
    plots.accuracy_curves(measured, results, f"(a) {study.data_name}")
    for index, name in ((2, high), (3, outlier)):
        plots.band(drift, results[name]["step"][0], results[name]["upward drift"], name, index)
    drift.set(title="(b) Drift between the 4 groups", xlabel="step", ylim=(0, None))
    drift.set(ylabel="squared distance, before a global round")
    drift.legend(fontsize=8)
    names = [low, ours, high]
    errors, limits = _quadratics(study, names, exact, bounded)
    plots.save(figure, study.out, "sandwich")

    rows = [
        (name, plus_minus(final(each)), plus_minus(final(each, "loss"), 3), *theory)
        for (name, each), theory in zip(
            results.items(),
            [
                *zip(
                    map("{:.2e}".format, errors.mean(1)), map("{:.3g}".format, limits), strict=True
                ),
                ("", ""),
            ],
            strict=True,
        )
    ]
    header = ["schedule", "test accuracy (%)", "test loss", "quadratics: excess loss", "bound"]
    return Finding(
        "The sandwich",
        "With 2 random groups, H-SGD lies between local SGD at period I and at period G.",
        f"Test accuracy: {ordering({name: final(results[name]) for name in names})} "
        f"Exact error on quadratics: {ordering(dict(zip(names, -np.log10(errors), strict=True)))} "
        f"Bounds: {'Holds' if limits == sorted(limits) else 'Does not hold'}.",
        f"{table(header, rows)}\n{_outlier(results[outlier], results[high], far)}",
        "sandwich",
    )


def _quadratics(
    study: Study, names: list[str], exact: Any, bounded: Any
) -> tuple[Any, list[float]]:
    """The final exact errors, by schedule and seed, and the bounds for the longest run."""
    near, far, workers = study.local, study.far, study.workers
    trees = [[Level(near)], [Level(near, group_size=workers // 2), Level(far)], [Level(far)]]
    hierarchies = [Hierarchy(levels, workers) for levels in trees]
    problems = [Quadratic.random(workers, 3, 0.1, 3.0, seed) for seed in range(4 * study.seeds)]
    steps, final_errors = 200 if study.quick else 1000, []
    for index, (name, hierarchy) in enumerate(zip(names, hierarchies, strict=True)):
        errors = np.array([expectations(p, hierarchy, 0.02, steps).excess_loss for p in problems])
        points = np.arange(0, steps + 1, far)
        # Errors span decades, so the band is that of their logarithm.
        plots.band(exact, points, np.log10(errors[:, points]), name, index)
        final_errors.append(errors[:, -1])
    exact.set(title=f"(c) Exact error on {len(problems)} noisy quadratics", xlabel="step")
    exact.set(ylabel=r"$\log_{10}\,(E\,f(\bar w) - f^*)$")
    exact.legend(fontsize=8)

    start: Expectations = expectations(problems[0], hierarchies[0], 0.02, steps)
    parts = random_components(hierarchies[1], start.divergence[0][0])
    step_size = 0.9 * bounds.step_size_limit(start.setting.smoothness, far)
    lengths = np.geomspace(1e2, 1e6, 15).astype(int)
    curves = [
        bounds.sandwich(replace(start.setting, step_size=step_size, steps=t), parts)
        for t in lengths
    ]
    for index, (name, curve) in enumerate(zip(names, zip(*curves, strict=True), strict=True)):
        bounded.loglog(lengths, curve, label=name, markevery=2, **plots.style(index))
    bounded.set(title=f"(d) Bounds, at step size {step_size:.4f}", xlabel="steps T")
    bounded.set(ylabel=r"bound on mean $E\,\|\nabla f(\bar w)\|^2$")
    bounded.legend(fontsize=8)
    return np.array(final_errors), list(curves[-1])


def _outlier(grouped: Results, ungrouped: Results, far: int) -> str:
    gap = final(grouped) - final(ungrouped)
    mean, half_width = interval(gap)
    place = "outside the sandwich" if mean + half_width < 0 else "not clearly outside the sandwich"
    ratio = grouped["upward drift"].mean() / ungrouped["upward drift"].mean()
    return (
        f"**The sandwich orders bounds, not losses.** With 4 groups of consecutive classes, H-SGD "
        f"ends {plus_minus(gap)} points from local SGD at period {far}: {place}. Its test loss is "
        f"{plus_minus(final(grouped, 'loss') - final(ungrouped, 'loss'), 2)} from that run's. "
        "The bounds charge "
        "every step of a period with the largest divergence. A lone worker with one class does "
        "far better: it fits its class in a few steps, its gradient vanishes, and it stops "
        "moving. A group of a few classes has a real task, and keeps moving towards its own "
        "optimum. Panel (b) measures this: before a global round the groups' means lie "
        f"{ratio:.1f} times as far apart (squared) with group rounds as without."
    )


if __name__ == "__main__":
    run_alone(experiment, __doc__)
