"""The headline benchmark's tables and plots."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from pathlib import Path

from experiments.benchmarks.time_to_accuracy.contest import IN_PAIRS, RHOS, Contest, Entry
from experiments.common import plots
from experiments.common.intervals import spread
from experiments.common.reporting import Target, table
from experiments.common.trials import OURS


def table_of(contest: Contest) -> str:
    def cells(entry: Entry) -> str:
        time = entry.time_to(contest.target) / len(entry.course.time)
        when = "never" if time == math.inf else f"{time:,.0f}" if time > 100 else f"{time:.3g}"
        return f"{spread(entry.over(contest.ddp))}; {when}"

    rows = [(name, *(cells(contest.entries[name, rho]) for rho in RHOS)) for name in contest.names]
    loss = (
        f"{statistics.fmean(contest.ddp.finals):.3f} ± {statistics.stdev(contest.ddp.finals):.3f}"
    )
    return table([f"{contest.task}: DDP ends at {loss}", *(f"ρ = {rho}" for rho in RHOS)], rows)


def choices_of(contest: Contest) -> str:
    def choice(entry: Entry) -> str:
        if entry.levels is None:
            return str(entry.trial)
        periods = ", ".join(str(each["periods"][0]) for each in entry.levels)
        options = entry.levels[-1]["options"]
        named = [k if v is True or isinstance(v, dict) else f"{k} {v}" for k, v in options.items()]
        return f"periods {periods}; {', '.join(named)}"

    rows = [(name, *(choice(contest.entries[name, rho]) for rho in RHOS)) for name in contest.names]
    return table([f"{contest.task}: chosen", *(f"ρ = {rho}" for rho in RHOS)], rows)


def targets_of(contest: Contest) -> list[Target]:
    found = []
    for name in (OURS, IN_PAIRS):
        far, where = contest.entries[name, RHOS[-1]], f"{contest.task}, {name}, ρ ="
        found.append(Target(f"{where} {RHOS[-1]}: computing, %", 100 * far.utilisation, 90))
        for rho, most in zip(RHOS[1:], (0, 1), strict=True):
            excess = statistics.fmean(contest.entries[name, rho].over(contest.ddp))
            found.append(Target(f"{where} {rho}: loss over DDP's, %", excess, at_most=most))
        for rho in RHOS:
            lead, peer = contest.lead(name, rho)
            found.append(Target(f"{where} {rho}: lead over {peer}", lead, 1 if rho < 60 else 3))
    return found


def plot(contests: Sequence[Contest], out: Path) -> None:
    columns = min(len(contests), 2)
    by_time, time_panels = plots.panels(columns, -(-len(contests) // columns))
    by_bits, bit_panels = plots.panels(columns, -(-len(contests) // columns))
    for contest, axes, other in zip(contests, time_panels, bit_panels, strict=False):
        for index, name in enumerate([OURS, *contest.tried]):
            entry, style = contest.entries[name, RHOS[-1]], plots.style(index)
            curve, time = entry.mean_curve, entry.course.time
            seconds = [time[step - 1] * entry.step_seconds for step in curve["steps"]]
            axes.plot(
                seconds,
                curve["losses"],
                label=name,
                **style | {"linewidth": 1.2 + 1.6 * (not index)},
            )
            on_links = [contest.entries[name, rho] for rho in RHOS]
            other.errorbar(
                [each.course.bits for each in on_links],
                [statistics.fmean(each.over(contest.ddp)) for each in on_links],
                [statistics.stdev(each.over(contest.ddp)) for each in on_links],
                label=name,
                **style,
            )
        axes.axhline(contest.target, color="grey", linestyle=":", label="DDP's final loss + 2%")
        axes.set(
            xscale="log", xlabel=f"seconds at ρ = {RHOS[-1]} (computed)", ylabel="validation loss"
        )
        axes.set(title=contest.task, ylim=(None, contest.ddp.mean_curve["losses"][1]))
        other.set(xscale="log", xlabel="bits sent, a parameter and step", title=contest.task)
        other.set(ylabel="final loss over DDP's (%)")
    for figure, panels, name in ((by_time, time_panels, "time"), (by_bits, bit_panels, "bits")):
        figure.legend(
            *panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, fontsize=9
        )
        plots.save(figure, out, f"{name}_to_accuracy")
