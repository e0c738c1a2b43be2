"""TensorBoard's files for runs that are reported on."""

from __future__ import annotations

import importlib.util
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hsgd.telemetry.curve import divergence_in, values_of
from hsgd.telemetry.findings import binned
from hsgd.telemetry.run import RunLog
from hsgd.telemetry.sites_run import SitesRun

#: By this, a report knows the files of an earlier one from any others in the folder.
_SUFFIX = ".hsgd-report"
_MOST_POINTS = 1000


class _Scalar(NamedTuple):
    folder: str
    name: str
    value: float | None
    step: int
    time: float | None


def has_tensorboard() -> bool:
    """Whether it is installed."""
    return importlib.util.find_spec("tensorboard") is not None


def write_board(runs: Sequence[RunLog | SitesRun], folder: Path) -> None:
    """Replace what an earlier report has written. Each run, and each of its sites, has a folder."""
    from torch.utils.tensorboard import SummaryWriter

    by_folder = defaultdict(list)
    for run in runs:
        for scalar in _of_sites(run) if isinstance(run, SitesRun) else _of_log(run):
            by_folder[folder / _plain(run.name) / scalar.folder].append(scalar)
    for earlier in folder.rglob(f"events.out.tfevents.*{_SUFFIX}"):
        earlier.unlink()
    for place, scalars in by_folder.items():
        with SummaryWriter(str(place), max_queue=1000, filename_suffix=_SUFFIX) as writer:
            for _, name, value, step, time in scalars:
                with np.errstate(over="ignore"):
                    writer.add_scalar(name, np.nan if value is None else value, step, time)


def _of_sites(run: SitesRun) -> Iterator[_Scalar]:
    for point in run.curve():
        when = point.steps, point.time
        for name, value in point.mean.items():
            yield _Scalar("", name, value, *when)
        for name, value in point.evaluated.items():
            yield _Scalar("", f"evaluated/{name}", value, *when)
        measured = divergence_in(point) or {}
        for side in (side for side in ("upward", "downward") if measured.get(side) is not None):
            yield _Scalar("", f"divergence/{side}", measured[side], measured["step"], point.time)
        yield _Scalar("", "run/round", point.round, *when)
        for site, row in point.sites.items():
            for name, value in values_of(row).items():
                yield _Scalar(f"sites/{_plain(site)}", name, value, *when)


def _of_log(run: RunLog) -> Iterator[_Scalar]:
    for name in dict.fromkeys(name for rank in run.ranks for name in rank.curves):
        curve = run.curve(name)
        for step, _, value in binned(curve, curve[:, 0].max(initial=0), _MOST_POINTS):
            if np.isfinite(step):
                yield _Scalar("", name, value, round(step), None)


def _plain(name: str) -> str:
    """A name from a log must not lead out of the folder."""
    return re.sub(r"[^\w.-]|\A\.|\A\Z", "_", name[-100:])
