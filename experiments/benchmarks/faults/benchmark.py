"""Seeded faults on real processes: hangs, corrupt tensors, lost checkpoints and recovery time."""

from __future__ import annotations

import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from experiments.benchmarks.faults import soak, worker
from experiments.benchmarks.faults.worker import LEVELS, SAVE_EVERY, STEPS, Fault, Report
from experiments.common.reporting import kept, parser_for, table
from experiments.common.testbed import TestBedUnavailable, two_sites
from hsgd.launch import LocalWorkers, WorkerFailed

#: Each kind's action, and the part of the run at which it aims.
KINDS = {
    "kill": ("kill", "any"),
    "kill in a round": ("kill", "round"),
    "kill in a save": ("kill", "save"),
    "stop": ("stop", "any"),
    "stop in a round": ("stop", "round"),
    "stop in a save": ("stop", "save"),
    "cut link": ("cut", "any"),
    "NaN": ("nan", "step"),
    "NaN, healed": ("heal", "step"),
    "full disk": ("disk", "save"),
}
FAILURES = "hangs", "corrupt tensors", "unloadable checkpoints", "wrong after recovery"
#: The timeout limits waiting. A call also computes, and shares 2 cores with 3 other workers.
_SLACK = 1.5

References = dict[str, list[Report]]


def references() -> References:
    with LocalWorkers(4, import_once=True) as pool, tempfile.TemporaryDirectory() as folder:
        run = worker.resume
        return {name: pool.run(run, name, Path(folder, name), timeout=120) for name in LEVELS}


def draw(kind: str, seed: int, expected: References) -> Fault:
    (action, aim), random = KINDS[kind], np.random.default_rng([seed, list(KINDS).index(kind)])
    levels, victim = list(LEVELS)[seed % len(LEVELS)], int(random.integers(4))
    stride = {"round": 2, "save": SAVE_EVERY}.get(aim, 1)
    step, phase = (
        stride * int(random.integers(1, STEPS // stride)),
        "save" if aim == "save" else "step",
    )
    usual = expected[levels][victim].seconds
    longest = {"step": 0, "any": sum(usual.values()) / 4}.get(aim, usual[phase, step])
    return Fault(action, levels, victim, step, phase, longest * random.random())


@contextlib.contextmanager
def small_disk(folder: Path) -> Iterator[Path]:
    """A tmpfs in a mount namespace that ends with its one process, and so leaves nothing."""
    script = 'mount -t tmpfs -o size=160m hsgd "$0" && echo ready && exec cat'
    pipes: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(["unshare", "--mount", "sh", "-c", script, folder], **pipes) as holder:
        assert holder.stdout is not None
        if holder.stdout.readline() != b"ready\n":
            raise TestBedUnavailable("a disk that can fill up needs root")
        yield Path(f"/proc/{holder.pid}/root{folder}")


def inject(fault: Fault, expected: list[Report]) -> dict[str, Any]:
    """Run into the fault, then recover in new processes as an elastic launcher would."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        note, disk = folder / "struck.json", folder
        if fault.action == "disk":
            disk = stack.enter_context(small_disk(folder))
        directory = disk / "checkpoints"
        if fault.action == "cut":
            pool = stack.enter_context(two_sites(2000)).workers([0, 0, 1, 1])
        else:
            pool = LocalWorkers(4, import_once=True)
        alive = [r for r in range(4) if r != fault.victim or fault.action not in ("kill", "stop")]
        try:
            with pool:
                arguments = fault, directory, note
                reports = pool.run(worker.suffer, *arguments, timeout=60, wait_for=alive)
        except WorkerFailed as error:
            if "no result" not in error.summary:
                raise
            return dict.fromkeys(FAILURES, 0) | {"hangs": 1, "phase": None, "seconds": None}
        survivors, struck = dict(zip(alive, reports, strict=True)), json.loads(note.read_text())
        hangs = sum(s > _SLACK * fault.timeout for r in reports for s in r.seconds.values())
        outcome = dict.fromkeys(FAILURES, 0) | {"hangs": hangs, "phase": struck["phase"]}
        if fault.action == "heal":
            return outcome | _healed(fault, reports, struck["clock"])
        outcome["corrupt tensors"] = sum(
            _corrupt(report, expected[rank])
            for rank, report in survivors.items()
            if (fault.action, rank) != ("nan", fault.victim)
        )
        (disk / "filler").unlink(missing_ok=True)
        with LocalWorkers(4, import_once=True) as pool:
            resumed = pool.run(worker.resume, fault.levels, directory, timeout=120)
    return outcome | _recovered(
        resumed, expected, max(r.last_saved for r in reports), struck["clock"]
    )


def _corrupt(report: Report, expected: Report) -> int:
    """Tensors that are not what the run without a fault has, before or after that step's rounds."""
    step = max(report.updated)
    valid = [expected.updated[step], expected.averaged[step]]
    valid += [expected.landed, expected.final] if step == STEPS else []
    return sum(own not in others for own, *others in zip(report.final, *valid, strict=True))


def _healed(fault: Fault, reports: list[Report], struck_at: float) -> dict[str, Any]:
    apart = any(each.error or each.final != reports[0].final for each in reports)
    return {
        "corrupt tensors": sum(not each.finite for each in reports),
        "wrong after recovery": int(apart),
        "seconds": reports[fault.victim].clock[fault.step + fault.step % 2] - struck_at,
    }


def _recovered(
    resumed: list[Report], expected: list[Report], last_saved: int, struck_at: float
) -> dict[str, Any]:
    pairs, step = list(zip(resumed, expected, strict=True)), resumed[0].started_at
    if step < last_saved or any(
        got.averaged.get(step) != want.averaged[step] for got, want in pairs
    ):
        return {"unloadable checkpoints": 1, "seconds": None}
    first_steps = [each.clock[step + 1] for each in resumed if step + 1 in each.clock]
    return {
        "wrong after recovery": int(any(got.final != want.final for got, want in pairs)),
        "seconds": max(first_steps) - struck_at if first_steps else None,
    }


def row(kind: str, outcomes: list[dict[str, Any]]) -> list[object]:
    inside = [sum(each["phase"] == phase for each in outcomes) for phase in ("round", "save")]
    times = [each["seconds"] for each in outcomes if each["seconds"] is not None]
    recovery = f"{statistics.median(times):.2f} / {max(times):.2f}" if times else "–"
    failures = (sum(each[name] for each in outcomes) for name in FAILURES)
    return [kind, len(outcomes), "{} / {}".format(*inside), *failures, recovery]


def soak_table(steps: int, optimizers: int) -> str:
    rows = []
    with LocalWorkers(4, import_once=True) as pool, tempfile.TemporaryDirectory() as folder:
        for name, job, count in (
            ("steps", soak.long_run, steps),
            ("optimizers", soak.many_optimizers, optimizers),
        ):
            readings = np.array(pool.run(job, count, Path(folder, name), timeout=3600)).max(0)
            cells = (
                " / ".join(f"{each:.0f}" for each in column[[1, 4, 9]]) for column in readings.T
            )
            rows.append((f"{count:,} {name}", *cells))
    return table(["after 20% / 50% / all of", "resident MB", "threads", "descriptors"], rows)


def main(argv: Sequence[str] | None = None) -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--each", type=int, default=20, help="faults of each kind")
    flags, expected, rows = parser.parse_args(argv), references(), []
    for kind in KINDS:

        def outcome(seed: int, kind: str = kind) -> dict[str, Any]:
            fault = draw(kind, seed, expected)
            return kept(
                flags.out / "faults", (kind, seed), lambda: inject(fault, expected[fault.levels])
            )

        try:
            seeds = tqdm(range(1 if flags.quick else flags.each), kind, disable=None)
            rows.append(row(kind, [outcome(seed) for seed in seeds]))
        except TestBedUnavailable as error:
            print(f"Skipping '{kind}': {error}", file=sys.stderr)
    header = ["fault", "count", "in a round / a save", *FAILURES, "recovery, s: median / worst"]
    print(table(header, rows), soak_table(*((200, 10) if flags.quick else (20_000, 100))), sep="\n")
