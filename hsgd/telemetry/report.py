"""One self-contained HTML page for one or more runs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from hsgd.schedule.numbers import duration
from hsgd.telemetry import charts, energy, sites_report, verdict
from hsgd.telemetry.attendance import attendance_of
from hsgd.telemetry.findings import Totals, binned, pauses, stragglers, totals_of, training_bytes
from hsgd.telemetry.log import Record
from hsgd.telemetry.markup import (
    HEAD,
    NONE,
    Html,
    escaped,
    image,
    legend,
    note,
    panel,
    swatch,
    table,
    tag,
)
from hsgd.telemetry.run import RunLog, reading
from hsgd.telemetry.sites_run import SitesRun
from hsgd.telemetry.verdict import Advice, amount

_PHASES = "computing", "waiting for data", "waiting for peers", "communicating"
_MOST_CURVES, _MOST_WORKERS, _MOST_CHANGES = 12, 32, 40


def render(
    runs: Sequence[RunLog | SitesRun],
    advise: Callable[[RunLog | SitesRun], Advice] = lambda _: Advice(),
) -> str:
    across = [run for run in runs if isinstance(run, SitesRun)]
    logs = [run for run in runs if isinstance(run, RunLog)]
    with reading(" or ".join(run.name for run in runs)):
        title = f"hsgd report: {', '.join(run.name for run in runs)}"
        parts = [HEAD, tag("title", title), tag("h1", title)]
        numbered: list[tuple[int, RunLog | SitesRun]] = [*enumerate(across), *enumerate(logs)]
        for number, run in numbered:
            heading = tag("h3", _named(number, run)) if len(runs) > 1 else ""
            parts.append(f'<div class="verdict">{heading}{_verdict(run, advise(run))}</div>')
        parts += _across_sites(across) if across else ()
        parts += [*_overview(logs), *_curves(logs)] if logs else ()
        for number, log in enumerate(logs):
            parts += [tag("h2", _named(number, log)), *_workers(log), *_sites(log), *_pauses(log)]
            parts += _changes(log)
    return "\n".join(parts) + "\n</html>\n"


def _verdict(run: RunLog | SitesRun, advice: Advice) -> str:
    whole, saving = verdict.seen_across_sites(run), ""
    if isinstance(run, RunLog):
        totals = totals_of(run)
        (limit, evidence), saving = verdict.limit(run, totals), verdict.saving(run, totals, advice)
    if whole is not None:
        limit, evidence = verdict.limit_across(whole)
    lines = [Html(f"{tag('b', limit)} {escaped(evidence)}"), saving, advice.text]
    code = tag("pre", advice.code) if advice.code else ""
    return "".join(tag("p", each) for each in lines if each) + code


def _across_sites(runs: Sequence[SitesRun]) -> Iterator[str]:
    yield tag("h2", "Training across sites")
    if len(runs) > 1:
        yield legend(_named(number, run) for number, run in enumerate(runs))
    yield from sites_report.curves(runs)
    yield _side_by_side(runs, [sites_report.facts(run) for run in runs])
    for run in runs:
        yield tag("h2", "Sites" + f" of {run.name}" * (len(runs) > 1))
        yield from (*sites_report.sites(run), *sites_report.history(run))
        for site, log in run.logs.items():
            own = [*_overview([log]), *_workers(log), *_pauses(log), *_changes(log)]
            summary = tag("summary", f"The workers of site {site}")
            yield f"<details>{summary}{''.join(own)}</details>"


def _side_by_side(runs: Sequence[RunLog | SitesRun], columns: list[dict[str, str]]) -> str:
    names = dict.fromkeys(name for each in sorted(columns, key=len)[::-1] for name in each)
    rows = ([name, *(facts.get(name, NONE) for facts in columns)] for name in names)
    return table(["", *(_named(number, run) for number, run in enumerate(runs))], rows)


def _overview(runs: Sequence[RunLog]) -> Iterator[str]:
    columns = [_facts(run, totals_of(run)) for run in runs]
    names = {name for facts in columns for name in facts}
    yield _side_by_side(runs, columns)
    meanings = {
        "traffic, level 0": "Level 0 is the innermost.",
        "useful FLOPs": "Useful FLOPs are those of matrix products, convolutions and attention, in "
        "steps that were not lost to a restart.",
        "training density": "Training density is useful FLOPs / (bytes sent "
        "\N{MULTIPLICATION SIGN} the joules that one worker spends on one step).",
    }
    explained = (each for name, each in meanings.items() if name in names)
    yield note(" ".join(["Totals are over all workers whose logs were found.", *explained]))


def _facts(run: RunLog, totals: Totals) -> dict[str, str]:
    guessed = " (estimate)" if energy.ESTIMATE in totals.energy_sources else ""
    source = "estimate from a stated wattage" if guessed else " and ".join(totals.energy_sources)
    flags = run.about.get("flags", {})
    facts = {"workers": str(run.about.get("workers") or flags.get("workers", NONE))}
    for each in run.events("levels")[-1:]:
        facts["last levels"] = _levels(each)
    facts |= {"steps": f"{totals.steps:,}", "seconds": f"{totals.seconds:,.1f}"}
    for name in _curve_names([run]):
        if len(curve := run.curve(name)):
            recent = curve[curve[:, 0] >= 0.98 * curve[:, 0].max(), 2]
            facts[f"last {_title(name, run)}"] = f"{recent.mean():.4g}"
    facts |= {f"baseline: {name}": f"{value:.4g}" for name, value in _baselines(run).items()}
    for name, seconds in zip(_PHASES, totals.phases, strict=False):
        if seconds > 5e-4 * sum(totals.phases):
            facts[name] = f"{seconds / sum(totals.phases):.1%}"
    for level, sent in enumerate(totals.sent):
        rounds = f" in {totals.rounds[level]:,} rounds" if level < len(totals.rounds) else ""
        if sent:
            facts[f"traffic, level {level}"] = amount(sent, "B") + rounds
    for name, value, unit, remark in (
        ("traffic for evaluating and measuring", totals.evaluation, "B", ""),
        ("paused", totals.paused, "s", ""),
        ("useful FLOPs", totals.flops, "FLOP", ""),
        ("energy", totals.joules, "J", f" ({source})"),
        ("CO\N{SUBSCRIPT TWO}", totals.co2_grams, "g", guessed),
    ):
        if value:
            facts[name] = (duration(value) if unit == "s" else amount(value, unit)) + remark
    if totals.density:
        facts["training density"] = f"{totals.density:,.4g} FLOP / (B J){guessed}"
    return facts


def _curve_names(runs: Sequence[RunLog]) -> list[str]:
    names = dict.fromkeys(name for run in runs for rank in run.ranks for name in rank.curves)
    return sorted(names, key=lambda each: each != "loss")[:_MOST_CURVES]


def _baselines(run: RunLog) -> dict[str, float]:
    scores = [each.get("scores", {}) for each in run.events("scores")] or [{}]
    found = [(str(k), float(v)) for k, v in scores[-1].items() if k != "model" and v is not None]
    return dict(found[: len(charts.LEVEL_COLOURS)])


def _curves(runs: Sequence[RunLog]) -> Iterator[str]:
    names, panels = _curve_names(runs), list[str]()
    lines: list[Any]
    for name in names:
        levels = _baselines(runs[0]) if name == "held out" else {}
        key = [swatch(*each) for each in zip(charts.LEVEL_COLOURS, levels, strict=False)]
        curves = (run.curve(name) for run in runs)
        tables = [binned(each, each[:, 0].max(initial=0), 400) for each in curves]
        for axis, label in enumerate(["step", "seconds"] if name == "loss" else ["step"]):
            lines = [(at, each[:, axis], each[:, 2]) for at, each in enumerate(tables)]
            chart = charts.lines(lines, label, logarithmic=True, levels=list(levels.values()))
            panels.append(panel(_title(name, *runs), chart, key))
    for side, where in (("upward", "between groups"), ("downward", "inside groups")):
        rows = [[(e["step"], e[side]) for e in run.events("divergence")] for run in runs]
        lines = [(at, *np.array(each, float).T) for at, each in enumerate(rows) if each]
        if any(np.nan_to_num(values).any() for _, _, values in lines):
            title = f"{side} divergence ({where})"
            panels.append(panel(title, charts.lines(lines, "step", logarithmic=True)))
    rows = [sorted((e["step"], training_bytes(e)[-1]) for e in run.usage()) for run in runs]
    sent: list[Any] = [(at, *np.array(each, float).T) for at, each in enumerate(rows) if each]
    if any(size.any() for _, _, size in sent):
        lines = [(at, steps, size.cumsum() / 1e6) for at, steps, size in sent]
        panels.append(panel("MB sent at the outermost level", charts.lines(lines, "step")))
    yield tag("h2", "Training")
    if len(runs) > 1:
        yield legend(_named(number, run) for number, run in enumerate(runs))
    yield f'<div class="charts">{"".join(panels)}</div>'
    if any(each["upward"] or each["downward"] for run in runs for each in run.events("divergence")):
        yield note("Both divergences include minibatch noise.")
    if "loss" not in names:
        yield note("No loss was logged: call monitor.log(loss=loss) in each step.")


def _workers(run: RunLog) -> Iterator[str]:
    workers, slow = run.workers, stragglers(run)
    if not workers:
        yield note("This log has no timed steps.")
        return
    for each in slow[:_MOST_WORKERS]:
        when = " from step {:,} to {:,}".format(*each.stretch) if each.stretch else ""
        host = workers[each.worker].about.get("host", "an unknown host")
        yield tag(
            "p",
            f"Straggler: worker {each.worker}, on {host}, takes {each.times_slower:.1f} times as "
            f"long as the others{when}, mostly in {each.cause}.",
        )
    if not slow:
        yield tag("p", "No stragglers." if len(workers) > 1 else "One worker's log was found.")
    named = [each.worker for each in slow]
    shown = sorted(list(dict.fromkeys([*named, *workers]))[:_MOST_WORKERS])
    last = int(max(each.steps[:, 0].max() for each in workers.values()))
    bins = min(max(last, 1), 200)
    phases = np.stack([binned(workers[w].steps, last, bins)[:, 2:] for w in shown])
    yield tag("h3", "Utilisation: each worker's share of time")
    yield legend(swatch(*each) for each in zip(charts.PHASE_COLOURS, _PHASES, strict=True))
    yield image("utilisation timeline", charts.timeline(shown, phases, max(last, 1), set(named)))
    rows = (
        [w, workers[w].about.get("host", NONE), f"{len(workers[w].steps):,}"]
        + [f"{1e3 * seconds:,.2f}" for seconds in workers[w].steps[:, 2:].mean(0)]
        for w in shown
    )
    yield table(["worker", "host", "steps", *(f"{name}, ms a step" for name in _PHASES)], rows)
    if len(shown) < len(workers):
        yield note(f"{len(shown)} of {len(workers):,} workers are shown, stragglers first.")


def _sites(run: RunLog) -> Iterator[str]:
    if (seen := attendance_of(run)) is None:
        return
    yield tag("h3", "Sites, in the rounds that this one has seen")
    states = "on time", "late, and waited for", "away"
    yield legend(swatch(*each) for each in zip(charts.SITE_COLOURS, states, strict=True))
    yield image("sites by round", charts.attendance(seen.rounds, seen.states))
    yield table(["", "site", "rounds", "late in", "at worst, s", "what happened"], seen.rows)


def _pauses(run: RunLog) -> Iterator[str]:
    if found := pauses(run):
        yield tag("h3", "Pauses" + f": the last {_MOST_CHANGES}" * (len(found) > _MOST_CHANGES))
        rows = [
            (e.step, e.reason, duration(e.seconds) if e.seconds else "not ended") for e in found
        ]
        yield table(["step", "why", "for"], rows[-_MOST_CHANGES:])


def _changes(run: RunLog) -> Iterator[str]:
    changes = run.events("levels")
    if len(changes) > 1:
        latest = f": the last {_MOST_CHANGES}" if len(changes) > _MOST_CHANGES else ""
        yield tag("h3", f"Changes of levels{latest}")
        rows = ([e["step"], _levels(e), e["reason"] or NONE] for e in changes[-_MOST_CHANGES:])
        yield table(["step", "levels", "why"], rows)


def _levels(record: Record) -> str:
    def describe(level: Record) -> str:
        periods, groups = "/".join(map(str, dict.fromkeys(level["periods"]))), len(level["groups"])
        options = (name if on is True else f"{name}={on}" for name, on in level["options"].items())
        return ", ".join([f"every {periods}" + f" in {groups} groups" * (groups > 1), *options])

    return "; ".join(map(describe, record["levels"]))


def _title(curve: str, *runs: RunLog) -> str:
    metrics = {str(run.about["metric"]) for run in runs if "metric" in run.about}
    return f"held-out {' or '.join(sorted(metrics))}" if curve == "held out" and metrics else curve


def _named(number: int, run: RunLog | SitesRun) -> Html:
    return swatch(charts.RUN_COLOURS[number % len(charts.RUN_COLOURS)], run.name)
