"""The parts of the headline benchmark. Each runs what it needs, and returns its tables."""

from __future__ import annotations

import functools
import math
import statistics
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from experiments.benchmarks.time_to_accuracy import clock, race, tuning
from experiments.benchmarks.time_to_accuracy.contest import RHOS, Contest, Entry, Layout
from experiments.common import plots
from experiments.common.intervals import spread
from experiments.common.long_tasks import NARROW, workload
from experiments.common.reporting import Target, kept, table, target_table
from experiments.common.tasks import LANGUAGE
from experiments.search.runs import curves_of, evaluated_at
from experiments.search.trials import Setting, changed

TWO, EIGHT = Layout(2), Layout(8, combiner=True)
#: With the most percent by which each may end above DDP.
LAYOUTS = {TWO: 0.5, Layout(2, 2): 0.5, EIGHT: 2, Layout(8): 3}
_MANY = Layout(32, combiner=True)
#: The sequences in a step of each site, where that is fixed. Eight then have the usual batch.
_OWN_BATCH = 2
#: In plain steps, about how long a peer's real run is.
_CHECKED_TIME = 500


def losses(contest: Contest, tasks: Sequence[str]) -> list[str]:
    """The final loss on each task and number of sites, at DDP's total batch."""
    rows, goals = [], []
    for task in tasks:
        settings = {layout: contest.setting(task, layout) for layout in LAYOUTS}
        gaps = {layout: _gap(contest, own, layout) for layout, own in settings.items()}
        ddp = statistics.fmean(contest.ddp(settings[TWO]).finals)
        rows.append((task, f"{ddp:.3f}", *map(spread, gaps.values())))
        for layout, most in LAYOUTS.items():
            goals.append(Target(f"{task}, {layout}, %", statistics.fmean(gaps[layout]), None, most))
    header = ["final loss over DDP's, %", "DDP's loss", *map(str, LAYOUTS)]
    return [table(header, rows), target_table(goals)]


def real(contest: Contest, tasks: Sequence[str]) -> list[str]:
    """One real run for each task and number of sites, beside its simulation."""
    rows, goals = [], []
    for task in tasks:
        for layout in LAYOUTS if task == LANGUAGE else (TWO, EIGHT):
            setting = contest.setting(task, layout)
            run, simulated = contest.real(setting, layout), contest.ours(setting, layout)
            last, name = run["plans"][0][1][-1], f"{task}, {layout}"
            timing = last["periods"][0], last["options"].get("overlap_steps", 0)
            shares = f"{100 * run['computing']:.1f}", f"{run['finishing']:.0f}"
            rows.append(
                (name, *timing, *shares, f"{run['loss']:.3f}", f"{simulated.finals[0]:.3f}")
            )
            goals.append(Target(f"{name}: computing, %", 100 * run["computing"], 95))
    header = ["real run", "period", "overlap", "computing, %", "finish(), in steps", "loss"]
    return [table([*header, "simulated loss"], rows), target_table(goals)]


def peers(contest: Contest, tasks: Sequence[str], layout: Layout = TWO) -> list[str]:
    """Each tuned peer's final loss, and its time to come near DDP's, on each link."""
    found, goals = [], []
    figure, panels = plots.panels(min(len(tasks), 3), -(-len(tasks) // 3))
    for task, axes in zip(tasks, panels, strict=False):
        setting = contest.setting(task, layout)
        ddp, theirs = contest.ddp(setting), contest.peers(setting)
        entries = {("hsgd", rho): contest.ours(setting, layout, rho) for rho in RHOS} | theirs
        target, names = tuning.TARGET * statistics.fmean(ddp.finals), [*dict(entries.keys())]
        links = [f"ρ = {rho}" for rho in RHOS]
        gaps = [(n, *(spread(entries[n, rho].over(ddp)) for rho in RHOS)) for n in names]
        times = [(n, *(_when(entries[n, rho], target) for rho in RHOS)) for n in names]
        chosen = [(n, *(_choice(theirs[n, rho]) for rho in RHOS)) for n in names[1:]]
        for title, rows in ("loss over DDP's, %", gaps), ("time", times), ("chosen", chosen):
            found.append(table([f"{task}, {layout}: {title}", *links], rows))
        for rho in RHOS:
            quickest, peer = min((theirs[n, rho].time_to(target), n) for n in names[1:])
            own = entries["hsgd", rho].time_to(target)
            what = f"{task}, {layout}, ρ = {rho}: lead over {peer}"
            goals.append(
                Target(what, 0 if own == math.inf else quickest / own, 1 if rho < 60 else 3)
            )
        for index, name in enumerate(names):
            entry = entries[name, RHOS[-1]]
            when = [entry.times[step - 1] / setting.steps for step in evaluated_at(setting.steps)]
            width = {"linewidth": 1.2 + 1.6 * (not index)}
            axes.plot(when, entry.mean_curve, label=name, **plots.style(index) | width)
        axes.axhline(target, color="grey", linestyle=":", label="DDP's final loss + 2%")
        axes.set(xscale="log", xlabel=f"time at ρ = {RHOS[-1]}, in runs with no link")
        axes.set(
            title=f"{task}, {layout}", ylabel="validation loss", ylim=(None, ddp.mean_curve[1])
        )
    handles = panels[0].get_legend_handles_labels()
    figure.legend(*handles, loc="outside lower center", ncols=3, fontsize=8)
    plots.save(figure, contest.folder.parent, f"time_to_accuracy{'' if layout == TWO else '_8'}")
    return [*found, target_table(goals)]


def peers_of_eight(contest: Contest, _: Sequence[str]) -> list[str]:
    return peers(contest, [LANGUAGE], EIGHT)


def checks(contest: Contest, _: Sequence[str]) -> list[str]:
    """Short real runs of the peers that can be installed, beside what is computed for them."""
    rho, rows = RHOS[1], []
    shapes = [tuple(each.shape) for each in workload(LANGUAGE, 0).model.parameters()]
    for (name, link), entry in contest.peers(contest.setting(LANGUAGE, TWO)).items():
        if link == rho and name != tuning.SPARSE:
            steps = max(
                sum(time < _CHECKED_TIME for time in entry.times), 2 * entry.trial.rule.period
            )
            trial = replace(entry.trial, setting=replace(entry.trial.setting, steps=steps))
            setting = name, trial, rho, contest.conditions.step_seconds
            run = kept(
                contest.folder / "checks", setting, functools.partial(race.on_the_link, *setting)
            )
            times = clock.times_of(trial, shapes, rho)[-1], run["time"]
            finals = curves_of([trial])[trial][-1], run["loss"]
            rows.append((name, steps, *(f"{e:.0f}" for e in times), *(f"{e:.3f}" for e in finals)))
    header = [f"at ρ = {rho}", "steps", "computed time", "real time", "computed loss", "real loss"]
    return [table(header, rows)]


def muon(contest: Contest, _: Sequence[str]) -> list[str]:
    gap = _gap(contest, contest.setting(LANGUAGE, TWO, muon=True), TWO)
    what = f"Muon inside, over DDP with Muon ({spread(gap)}), %"
    return [target_table([Target(what, statistics.fmean(gap), at_most=1.5)])]


def lengths(contest: Contest, _: Sequence[str]) -> list[str]:
    """The gap against the run's length, with DDP tuned for each."""
    counts, rows = [contest.steps * factor // 4 for factor in (1, 2, 4, 8)], []
    figure, (axes,) = plots.panels(1)
    for index, layout in enumerate((TWO, EIGHT)):
        gaps = [_gap(contest, contest.setting(LANGUAGE, layout, steps=n), layout) for n in counts]
        means, deviations = np.mean(gaps, 1), np.std(gaps, 1, ddof=1)
        axes.errorbar(counts, means, deviations, label=str(layout), **plots.style(index))
        rows.append((layout, *map(spread, gaps)))
    axes.axhline(0, color="grey", linestyle=":")
    axes.set(xscale="log", xlabel="steps in the run", ylabel="final loss over DDP's (%)")
    axes.set_xticks(counts, [f"{count:,}" for count in counts], minor=False)
    axes.minorticks_off()
    axes.legend()
    plots.save(figure, contest.folder.parent, "gap_by_length")
    return [table(["final loss over DDP's, %", *(f"{n:,} steps" for n in counts)], rows)]


def many(contest: Contest, _: Sequence[str]) -> list[str]:
    """32 sites, and sites whose batches stay as they are while more of them join."""
    cases = [(_MANY, 1), (_MANY, _OWN_BATCH)]
    gaps = [_gap(contest, contest.setting(NARROW, e, batch=e.sites * n), e) for e, n in cases]
    rows = [(layout, own, spread(gap)) for (layout, own), gap in zip(cases, gaps, strict=True)]
    alone = contest.ddp(contest.setting(LANGUAGE, TWO, batch=_OWN_BATCH, steps=4 * contest.steps))
    counts = [contest.steps * factor // 4 for factor in (1, 2, 4, 8)]
    settings = [contest.setting(LANGUAGE, EIGHT, steps=n) for n in counts]
    ddp = _time_to_end_at(alone, [(s.steps, contest.ddp(s)) for s in settings])
    ours = _time_to_end_at(
        alone, [(e.times[-1], e) for e in (contest.ours(s, EIGHT) for s in settings)]
    )
    speed_ups = [
        (n, f"{4 * contest.steps / t:.2f}") for n, t in (("DDP, no link", ddp), ("hsgd", ours))
    ]
    goals = [
        Target("32 sites with fixed batches, %", statistics.fmean(gaps[-1]), at_most=5),
        Target("8 sites with fixed batches: share of DDP's speed-up", ddp / ours, 0.8),
    ]
    return [
        table(["", "sequences a site", "final loss over DDP's, %"], rows),
        table(["8 sites", "speed-up to one site's final loss"], speed_ups),
        target_table(goals),
    ]


def _gap(contest: Contest, setting: Setting, layout: Layout) -> list[float]:
    return contest.ours(setting, layout).over(contest.ddp(setting))


def _time_to_end_at(goal: Entry, runs: Sequence[tuple[float, Entry]]) -> float:
    """Interpolate the length of the run whose schedule would end at that loss."""
    finals = [-statistics.fmean(entry.finals) for _, entry in runs]
    logs = np.log([time for time, _ in runs])
    return float(np.exp(np.interp(-statistics.fmean(goal.finals), finals, logs, right=math.inf)))


def _when(entry: Entry, target: float) -> str:
    time = entry.time_to(target) / len(entry.times)
    return "never" if time == math.inf else f"{time:,.0f}" if time > 100 else f"{time:.3g}"


def _choice(entry: Entry) -> str:
    named = {"lr": entry.trial.lr} | changed(entry.trial.rule)
    return ", ".join(f"{name} {value}" for name, value in named.items())
