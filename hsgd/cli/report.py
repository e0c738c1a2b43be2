"""`hsgd report`: one page for some runs, from their logs or their stores."""

from __future__ import annotations

from argparse import Namespace
from pathlib import Path

from hsgd.cli.flags import UsageError
from hsgd.cli.runs import read_runs
from hsgd.planning.advice import advice_for
from hsgd.sites.settings import is_store
from hsgd.telemetry.board import has_tensorboard, write_board
from hsgd.telemetry.sites_run import SitesRun


def write_report(flags: Namespace) -> None:
    from hsgd.telemetry.report import render  # matplotlib is slow to load

    out = flags.out or _usual_folder(flags.runs) / "report.html"
    if out.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"--out must name an .html file, got {out}")
    if flags.tensorboard and not has_tensorboard():
        raise UsageError('--tensorboard needs the telemetry extra: pip install "hsgd[telemetry]"')
    try:
        runs = read_runs(flags, flags.runs)
        page = render(runs, advice_for)
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_text(page, encoding="utf-8", errors="replace")
        print(f"Wrote {out}")
        spans_sites = any(isinstance(run, SitesRun) and run.sites for run in runs)
        if flags.tensorboard or (spans_sites and has_tensorboard()):
            write_board(runs, board := flags.tensorboard or out.with_suffix(".tensorboard"))
            print(f"Wrote TensorBoard's files: tensorboard --logdir {board}")
    except (ValueError, OSError) as error:
        raise UsageError(str(error)) from None


def _usual_folder(places: list[str]) -> Path:
    """Never a store, which others can read and which may be encrypted."""
    if is_store(places[0]):
        return Path()
    first = Path(places[0]).expanduser()
    beside = first if first.is_dir() else first.parent
    return beside if len(places) == 1 else beside.parent
