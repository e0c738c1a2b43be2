"""Whether sites that differ, come and go make one run: its samples, rates, loss and speed."""

from __future__ import annotations

import functools
import statistics
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from experiments.benchmarks.one_run import slow_site
from experiments.common.audit import audit
from experiments.common.fleet import fleet_in
from experiments.common.intervals import spread
from experiments.common.pretraining import Run
from experiments.common.reporting import Target, kept, parser_for, table, target_table
from experiments.common.scenarios import Scenario

#: For each column: its heading, and how its figures are written.
_COLUMNS = {
    "steps": ("steps", ","),
    "loss": ("final loss", ".4f"),
    "missing": ("samples missing", ","),
    "repeated": ("committed twice", ","),
    "redone": ("lost and redone", ","),
    "rate_gap": ("rate gap", ".2f"),
    "rate_error": ("rate error", ".2f"),
}


def trained(run: Run, is_disturbed: bool) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder, fleet_in(Path(folder, "logs")) as fleet:
        scenario = Scenario(fleet, Path(folder, "store"), run)
        (scenario.disturbed if is_disturbed else scenario.undisturbed)()
        ends = fleet.events("finished")
        return audit(fleet.events("update"), scenario.records, run)._asdict() | {
            "steps": ends[0]["steps"],
            "loss": ends[0]["loss"],
            "endings": len({(end["steps"], end["loss"]) for end in ends}),
        }


def training(quick: bool, out: Path) -> list[str]:
    sizes = Run(2_400, period=4) if quick else Run(24_000)
    seeds, found = range(1 if quick else 3), {}
    for seed in seeds:
        for is_disturbed in (False, True):
            case = replace(sizes, seed=seed), is_disturbed
            found[seed, is_disturbed] = kept(out, case, functools.partial(trained, *case))
    rows = [
        (
            f"{'disturbed' if is_disturbed else 'undisturbed'}, seed {seed}",
            *(format(figures[key], form) for key, (_, form) in _COLUMNS.items()),
        )
        for (seed, is_disturbed), figures in found.items()
    ]
    rises = [100 * (found[seed, True]["loss"] / found[seed, False]["loss"] - 1) for seed in seeds]
    over_seeds = f" ({spread(rises)})" if len(rises) > 1 else ""

    def worst(key: str) -> float:
        return max(figures[key] for figures in found.values())

    targets = [
        Target("samples missing", worst("missing"), at_most=0),
        Target("samples committed twice", worst("repeated"), at_most=0),
        Target("parts that no updates bear out", worst("unfounded"), at_most=0),
        Target("final losses and counts in one run", worst("endings"), at_most=1),
        Target("rates apart, in periods' changes", worst("rate_gap"), at_most=1),
        Target("rates off the schedule, in periods' changes", worst("rate_error"), at_most=1),
        Target(f"final loss, % apart{over_seeds}", abs(statistics.fmean(rises)), at_most=1),
    ]
    header = ["run", *(heading for heading, _ in _COLUMNS.values())]
    return [table(header, rows), target_table(targets)]


def slow(quick: bool, out: Path) -> list[str]:
    course = slow_site.Course(40, 4, 0.02) if quick else slow_site.Course(480, 20, 0.05)

    def measured(slowness: float | None) -> dict[str, float]:
        return kept(out, (course, slowness), lambda: slow_site.measure(course, slowness))

    alone, rows, targets = measured(None), [], []
    for slowness in (2, 20):
        found, name = measured(slowness), f"{slowness} times slower"
        whole, late = (100 * (1 - found[key] / alone[key]) for key in ("speed", "late speed"))
        rows.append((name, found["taken"], found["in the model"], f"{late:.1f}", f"{whole:.1f}"))
        share = 100 * found["in the model"] / found["taken"]
        targets += [
            Target(f"{name}: its steps in the model, %", share, at_least=90),
            Target(f"{name}: cost once its pace is known, %", late, at_most=5),
        ]
    header = ["third site", "its steps", "in the model", "cost in the second half, %", "in all, %"]
    return [table(header, rows), target_table(targets)]


def main(argv: Sequence[str] | None = None) -> None:
    parser, parts = parser_for(__doc__), {part.__name__: part for part in (training, slow)}
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    flags = parser.parse_args(argv)
    for name in flags.parts:
        print(*parts[name](flags.quick, flags.out / "one_run"), sep="\n", flush=True)
