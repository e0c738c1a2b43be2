"""The number of groups, and trading a larger G for a smaller I."""

from __future__ import annotations

from experiments.common import plots
from experiments.common.intervals import plus_minus
from experiments.common.reporting import table
from experiments.paper.study import Finding, Study, final, ordering, run_alone
from theory.bounds import longest_global_period


def experiment(study: Study) -> Finding:
    counts = [2, 5] if study.quick else [2, 5, 10]
    runs = {"1 group": study.run((study.local, 1))}
    runs |= {f"{n} groups": study.run((study.local, n), (study.far, 1)) for n in counts}
    by_count = study.results("number of groups", runs)

    runs = {
        f"I={near}, G={far}": study.run((near, 2), (far, 1), evaluate_every=100)
        for near, far in ((5, 100), (25, 50), (25, 100))
    }
    traded = study.results("larger G, smaller I", runs)
    longest = longest_global_period(study.workers, 2, 25, 50, 5)

    figure, (left, right) = plots.panels(2)
    plots.accuracy_curves(left, by_count, f"(a) Random groups, I={study.local}, G={study.far}")
    plots.accuracy_curves(right, traded, "(b) 2 random groups")
    plots.save(figure, study.out, "group_count")
    rows = [(name, plus_minus(final(each))) for name, each in (by_count | traded).items()]
    return Finding(
        "The number of groups, and a larger G with a smaller I",
        "(a) Fewer, larger groups do better. (b) Shortening I from 25 to 5 pays for doubling G "
        f"from 50; by the bound, G could grow to {longest}.",
        f"(a) {ordering({name: final(each) for name, each in by_count.items()})} "
        f"(b) {ordering({name: final(traded[name]) for name in list(traded)[:2]})}",
        table(["schedule", "test accuracy (%)"], rows),
        "group_count",
    )


if __name__ == "__main__":
    run_alone(experiment, __doc__)
