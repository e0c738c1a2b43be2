"""Steps to a fixed accuracy as the number of workers grows."""

from __future__ import annotations

import numpy as np

from experiments.common import plots
from experiments.common.intervals import plus_minus
from experiments.common.reporting import table
from experiments.paper.study import Finding, Study, final, first_reaching, run_alone


def experiment(study: Study) -> Finding:
    counts, total = ([2, 4], 400) if study.quick else ([2, 4, 8, 16, 32], 6400)
    # Every run sees the same number of samples, and is evaluated after the same numbers of them.
    runs = {
        f"{n} workers": study.run(
            (5, 2),
            (20, 1),
            workers=n,
            grouping="iid",
            batch=2,
            lr=0.002 * n,
            steps=total // n,
            evaluate_every=total // n // (10 if study.quick else 40),
        )
        for n in counts
    }
    results = study.results("speed-up", runs)
    target = float(np.floor(min(each["accuracy"].max(1).min() for each in results.values()))) - 1
    steps = np.array([first_reaching(each, target) for each in results.values()])
    gains = steps[0] / steps
    ideal = np.array(counts) / counts[0]

    figure, (curves, scaling) = plots.panels(2)
    plots.accuracy_curves(curves, results, "(a) IID data, 2 groups, I=5, G=20")
    curves.set_xscale("log")
    scaling.plot(counts, ideal, "--", color="grey", label="linear")
    plots.band(scaling, counts, gains.T, "measured", 0)
    scaling.set(title=f"(b) Steps to {target:.0f}%", xlabel="workers", xticks=counts)
    scaling.set(ylabel=f"speed-up over {counts[0]} workers")
    scaling.legend(fontsize=8)
    plots.save(figure, study.out, "speed_up")

    efficiency = gains.mean(1) / ideal
    linear_to = counts[int(np.argmin([*(efficiency >= 0.75), False])) - 1]
    extent = "Holds" if linear_to == counts[-1] else "Holds only"
    rows = [
        (name, plus_minus(final(each)), plus_minus(taken, 0), plus_minus(gain))
        for (name, each), taken, gain in zip(results.items(), steps, gains, strict=True)
    ]
    return Finding(
        "Speed-up in the number of workers",
        "Where gradient noise dominates, the steps needed fall in proportion to the workers.",
        f"{extent} up to {linear_to} workers, taking 75% of linear as the mark; "
        f"{counts[-1]} workers reach {100 * efficiency[-1]:.0f}%.",
        table(["", "final accuracy (%)", f"steps to {target:.0f}%", "speed-up"], rows)
        + "\nBatch 2 and a learning rate of 0.002 per worker. The target is a point below the "
        "highest whole accuracy that every run reaches.",
        "speed_up",
    )


if __name__ == "__main__":
    run_alone(experiment, __doc__)
