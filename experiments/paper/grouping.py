"""The same workers in group-IID, random and group-non-IID groups, with their divergence."""

from __future__ import annotations

from experiments.common import plots
from experiments.common.intervals import plus_minus
from experiments.common.reporting import table
from experiments.paper.study import Finding, Study, final, ordering, run_alone
from theory.components import upward_share


def experiment(study: Study) -> Finding:
    schedule = (study.local, 2), (study.far, 1)
    names = ["group-IID", "random", "group-non-IID"]
    runs = {name: study.run(*schedule, grouping=name.lower(), diagnose=True) for name in names}
    results = study.results("grouping", runs)

    figure, (accuracy, upward, downward) = plots.panels(3)
    plots.accuracy_curves(accuracy, results, f"(a) 2 groups, I={study.local}, G={study.far}")
    for axes, field, letter in ((upward, "upward", "b"), (downward, "downward", "c")):
        for index, (name, each) in enumerate(results.items()):
            plots.band(axes, each["step"][0], each[field], name, index)
        axes.set(title=f"({letter}) {field.title()} divergence", xlabel="step")
        axes.set(ylabel="squared distance between gradients")
    plots.save(figure, study.out, "grouping")

    shares = {
        name: 100 * each["upward"].sum(1) / (each["upward"] + each["downward"]).sum(1)
        for name, each in results.items()
    }
    rows = [(name, plus_minus(final(results[name])), plus_minus(shares[name])) for name in names]
    return Finding(
        "Who is grouped with whom",
        "The less of the divergence lies between groups, the better H-SGD does.",
        f"Accuracy falls from group-IID to random to group-non-IID: "
        f"{ordering({name: final(results[name]) for name in names})} "
        f"The upward share rises: {ordering({name: shares[name] for name in reversed(names)})}",
        table(["grouping", "test accuracy (%)", "upward share of the divergence (%)"], rows)
        + f"\nRandom groups expect an upward share of {100 * upward_share(study.workers, 2):.1f}%. "
        "Divergence is measured at the mean model, from two minibatches to remove noise. "
        "The bounds depend on the grouping only through these figures. Real losses also depend on "
        "which classes meet, so less upward divergence need not mean a better accuracy.",
        "grouping",
    )


if __name__ == "__main__":
    run_alone(experiment, __doc__)
