"""What one rank's monitor writes: its log, and TensorBoard's files."""

from __future__ import annotations

import contextlib
import json
import math
import socket
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch.distributed as dist

from hsgd.claims import claim
from hsgd.divergence.sampler import Sample
from hsgd.engine.observers import ObservedRun
from hsgd.replica.base import size_of
from hsgd.replica.traits import traits_of
from hsgd.schedule.hierarchy import Hierarchy
from hsgd.schedule.level import Level
from hsgd.telemetry.log import RunLog, log_name
from hsgd.telemetry.rounds import Row
from hsgd.telemetry.steps import PHASES

#: Formatting these is several times as fast as ``json.dumps``.
_STEP = '{"event":"step","step":%d,"seconds":%.4f' + "".join(f',"{p}":%.6f' for p in PHASES) + "}\n"

_VALUES = '{"event":"values","step":%d,"seconds":%.3f,"values":{%s}}\n'


class Journal:
    """The log is opened with its first record, so that a checkpoint may be loaded until then.

    Attributes:
        about: the fields of the first record.
    """

    def __init__(
        self, run: ObservedRun, directory: Path | None, tensorboard: bool, about: dict[str, Any]
    ) -> None:
        self._run, self._directory = run, directory
        rank = dist.get_rank() if dist.is_available() and dist.is_initialized() else 0
        self._name, self._leads = log_name(rank), run.local_workers[0] == 0
        values, size = size_of(run.replicas)
        self.about = about | {
            "worker": run.local_workers[0],
            "workers": run.hierarchy.workers,
            # Each shard of the workers has a job's name of its own.
            "job": None if any(e.rank() for e in run.replicas.shard_groups()) else run.job,
            "site": run.site_name,
            "host": socket.gethostname(),
            "device": run.device.type,
            "values": values,
            "model_bytes": size,
            **traits_of(run.replicas),
        }
        self._log: RunLog | None = None
        self._board: Any = None
        self._last_step = 0
        if directory is not None:
            directory.mkdir(parents=True, exist_ok=True)
            RunLog.check(directory / self._name)
            with contextlib.suppress(FileNotFoundError):
                claim(directory / self._name)  # which raises if another job is writing it
            self._board = _board(directory / f"rank-{rank}") if tensorboard else None

    @property
    def has_board(self) -> bool:
        return self._board is not None

    def write(self, event: str, **fields: Any) -> None:
        """Add a record to this rank's log, if there is one."""
        self._with_log(self._run.steps, lambda log: log.write(event, **fields))

    def write_steps(self, laps: list[Any], values: list[tuple[float, int, dict[str, Any]]]) -> None:
        def write(log: RunLog) -> None:
            lines = [_STEP % (step, now - log.started, *phases) for step, now, *phases in laps]
            for now, step, figures in numbers:
                lines.append(_VALUES % (step, now - log.started, _json(figures)))
            log.write_lines(lines)

        if self._directory is None or not (laps or values):
            return
        numbers = [(now, at, {k: float(v) for k, v in each.items()}) for now, at, each in values]
        self._with_log(laps[0][0] - 1 if laps else self._run.steps, write)
        self._last_step = laps[-1][0] if laps else self._last_step
        for _, step, each in numbers if self._board else ():
            self.board(step, each)

    def write_divergence(self, sample: Sample) -> None:
        found = sample.divergence
        if self._leads:
            split = {"upward": found.upward, "downward": found.downward}
            self.write("divergence", **split, **asdict(found), noise=sample.noise)

    def write_rounds(self, rows: Iterable[Row]) -> None:
        for row in {row.round: row for row in rows}.values() if self._directory else ():
            self.write("round", row=asdict(row))

    def write_levels(self, step: int, levels: Sequence[Level], reason: str | None) -> None:
        if self._leads:
            current = self._run.hierarchy
            stored = Hierarchy(levels, current.workers, current.hosts).as_json()
            about = {"weights": list(self._run.weights), "outer": self._run.outer_names()}
            self.write("levels", step=step, levels=stored, reason=reason, **about)

    def note_jump(self) -> None:
        if self._run.steps < self._last_step:  # an earlier state was loaded
            self._last_step = self._run.steps
            self.write("resume", step=self._last_step, **self.about)

    def board(self, step: int, figures: dict[str, float]) -> None:
        for name, value in figures.items():
            self._board.add_scalar(name, value, step)

    def close(self) -> None:
        for each in filter(None, (self._log, self._board)):
            each.close()
        self._directory = self._log = self._board = None

    def _with_log(self, step: int, action: Any) -> None:
        """A full disk must not end the run that is being watched."""
        if self._directory is None:
            return
        try:
            if self._log is None:
                self._log = RunLog(self._directory / self._name, resume_at=step, **self.about)
            action(self._log)
        except OSError as error:
            message = f"the log in {self._directory} ends here: {error}"
            self.close()
            warnings.warn(message, RuntimeWarning, stacklevel=2)


def _json(figures: dict[str, float]) -> str:
    return ",".join(
        f"{json.dumps(name)}:{value if math.isfinite(value) else 'null'}"
        for name, value in figures.items()
    )


def _board(folder: Path) -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError as error:
        raise ImportError("tensorboard=True needs the telemetry extra") from error
    return SummaryWriter(str(folder))
