"""How far each bound lies above the exact value, on random quadratics."""

from __future__ import annotations

import numpy as np

from experiments.common import plots
from experiments.common.reporting import table
from experiments.paper.study import Finding, Study, run_alone
from hsgd import Hierarchy, Level
from theory import bounds
from theory.components import components, random_components
from theory.quadratic import Quadratic, expectations

WORKERS, NEAR, FAR = 8, 5, 20


def ratios(seed: int, share_of_limit: float, steps: int) -> dict[str, tuple[float, float]]:
    """For each bound: itself over the exact value, and its drift term over the exact one."""
    hierarchy = Hierarchy([Level(NEAR, group_size=4), Level(FAR)], WORKERS)
    problem = Quadratic.random(WORKERS, 2, noise=1.0, spread=1.0, seed=seed)
    exact = expectations(problem, hierarchy, share_of_limit * bounds.step_size_limit(1, FAR), steps)
    setting, parts = exact.setting, components(hierarchy, exact.divergence)
    total = sum(part.divergence for part in parts)
    values = {
        "tree": bounds.tree(setting, parts),
        "fixed groups": bounds.multi_level(setting, parts),
        "random groups": bounds.multi_level(setting, random_components(hierarchy, total)),
        "local SGD at G": bounds.local_sgd(setting, WORKERS, FAR, total),
    }
    drift, base = setting.smoothness**2 * exact.drift[:-1].mean(), setting.synchronous(WORKERS)
    return {name: (each / exact.bounded, (each - base) / drift) for name, each in values.items()}


def experiment(study: Study) -> Finding:
    shares, steps = ([0.1, 1.0], 200) if study.quick else ([0.03, 0.1, 0.3, 0.6, 1.0], 4000)
    runs = [[ratios(seed, share, steps) for share in shares] for seed in range(study.seeds)]
    results = {
        name: np.array([[each[name] for each in row] for row in runs]) for name in runs[0][0]
    }

    figure, axes = plots.panels(2)
    for column, title in enumerate(["(a) The whole bound", "(b) Its term for the workers' drift"]):
        for index, (name, each) in enumerate(results.items()):
            plots.band(axes[column], shares, np.log10(each[..., column]), name, index)
        axes[column].set(title=title, xscale="log", ylabel=r"$\log_{10}$ (bound / exact)")
        axes[column].set(xlabel=r"step size, as a share of $1/(2\sqrt{6}\,GL)$")
        axes[column].set_ylim(bottom=0)
    axes[0].legend(fontsize=8)
    plots.save(figure, study.out, "tightness")

    least = min(each[..., 0].min() for each in results.values())
    rows = [
        (name, *(f"{each[..., at].min():,.1f} to {each[..., at].max():,.1f}" for at in range(2)))
        for name, each in results.items()
    ]
    return Finding(
        "How tight the bounds are",
        "No bound is below the exact value.",
        f"{'Holds' if least >= 1 else 'Does not hold'}: the smallest ratio is {least:.2f}.",
        table(["bound", "over the exact value", "drift term over the exact one"], rows)
        + f"\n{WORKERS} workers in 2 groups, I={NEAR}, G={FAR}, {steps:,} steps.",
        "tightness",
    )


if __name__ == "__main__":
    run_alone(experiment, __doc__)
