"""A worker's side of the fault experiment: a short deterministic run, and what goes wrong in it."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import signal
import subprocess
import threading
import time
import warnings
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import hsgd
from hsgd import Level

STEPS, SAVE_EVERY = 12, 3
LEVELS = {
    "plain": [Level(2, group_size=2), Level(4)],
    # Each step writes the model once at most, so a tensor has two valid values after a failure.
    "options": [
        Level(2, group_size=2),
        Level(
            4,
            compress="int8",
            overlap_steps=1,
            correct_drift=True,
            outer_optimizer=functools.partial(torch.optim.SGD, lr=0.7, momentum=0.5),
        ),
    ],
}


@dataclass(frozen=True)
class Fault:
    #: "kill", "stop", "cut", "nan", "heal" or "disk".
    action: str
    levels: str
    victim: int
    #: It strikes ``delay`` seconds after this phase ("step" or "save") of this step begins.
    step: int
    phase: str
    delay: float
    timeout: float = 2.0


@dataclass
class Report:
    #: By step, each tensor's checksum after the local update, and after the rounds.
    updated: dict[int, list[int]] = field(default_factory=dict)
    averaged: dict[int, list[int]] = field(default_factory=dict)
    #: By phase and step, how long the call took.
    seconds: dict[tuple[str, int], float] = field(default_factory=dict)
    #: By step, when it ended.
    clock: dict[int, float] = field(default_factory=dict)
    started_at: int = 0
    last_saved: int = 0
    error: Exception | None = None
    #: After the last round has landed, which is half of the closing ``synchronize``.
    landed: list[int] = field(default_factory=list)
    final: list[int] = field(default_factory=list)
    finite: bool = True


class Worker:
    def __init__(self, levels: str, directory: Path, heal: bool, timeout: float) -> None:
        self.model = nn.ParameterList(torch.zeros(60_000) for _ in range(6))
        self.report, self._directory, self._phase = Report(), directory, "starting"
        inner = torch.optim.SGD(self.model.parameters(), lr=0.1, momentum=0.5)
        self.optimizer = hsgd.HSGD(
            inner,
            LEVELS[levels],
            model=self.model,
            timeout=timedelta(seconds=timeout),
            on_nonfinite="heal" if heal else "raise",
            transport=hsgd.TransportOptions(algorithm="tiered"),
        )
        inner.register_step_post_hook(self._note_update)

    def checksums(self) -> list[int]:
        return [zlib.crc32(each.detach().numpy().data) for each in self.model]

    def train(self, before: Callable[[str, int], object] = lambda *_: None) -> Report:
        report, optimizer = self.report, self.optimizer
        report.started_at = optimizer.steps
        report.averaged[optimizer.steps] = self.checksums()
        try:
            for step in range(optimizer.steps + 1, STEPS + 1):
                self._phase = "between calls"
                random = torch.Generator().manual_seed(100 * step + optimizer.worker)
                goal = torch.randn(len(self.model[0]), generator=random)
                for at, each in enumerate(self.model):
                    each.grad = each.detach() - (at + 1) * goal
                self._timed("step", step, optimizer.step, before)
                report.averaged[step], report.clock[step] = self.checksums(), time.monotonic()
                if step % SAVE_EVERY == 0:
                    save = functools.partial(hsgd.save, self._directory, self.model, optimizer)
                    self._timed("save", step, save, before)
                    report.last_saved = step
            self._timed("landing", STEPS, lambda: optimizer._engine.land(None), before)
            report.landed = self.checksums()
            self._timed("finish", STEPS, optimizer.synchronize, before)
        except (hsgd.SyncError, hsgd.CheckpointError, OSError) as error:
            report.error = error
        report.final = self.checksums()
        report.finite = all(each.isfinite().all() for each in self.model)
        optimizer.close()
        return report

    def strike(self, fault: Fault, note: Path) -> None:
        note.write_text(json.dumps({"clock": time.monotonic(), "phase": self._phase}))
        if fault.action == "cut":  # this worker's site's only interface, in its own namespace
            subprocess.run(["ip", "link", "set", "site", "down"], check=True, timeout=30)
        elif fault.action == "disk":
            _fill(self._directory.parent)
        elif fault.action in ("nan", "heal"):
            self.model[fault.step % len(self.model)].data[7] = torch.nan
        else:
            os.kill(os.getpid(), {"kill": signal.SIGKILL, "stop": signal.SIGSTOP}[fault.action])

    def _timed(
        self,
        phase: str,
        step: int,
        call: Callable[[], object],
        before: Callable[[str, int], object],
    ) -> None:
        self._phase = phase
        before(phase, step)
        started = time.monotonic()
        try:
            call()
        finally:
            self.report.seconds[phase, step] = time.monotonic() - started

    def _note_update(self, *_: Any) -> None:
        step = self.optimizer.steps + 1
        self.report.updated[step] = self.checksums()
        if step % 2 == 0 or (self.optimizer.hierarchy.overlapping and step % 4 == 1):
            self._phase = "round"


def suffer(fault: Fault, directory: Path, note: Path) -> Report:
    warnings.simplefilter("ignore", RuntimeWarning)
    dist.barrier()
    worker = Worker(fault.levels, directory, fault.action == "heal", fault.timeout)
    timer = threading.Timer(fault.delay, worker.strike, (fault, note))

    def before(phase: str, step: int) -> None:
        if (worker.optimizer.worker, phase, step) == (fault.victim, fault.phase, fault.step):
            timer.start() if fault.delay else worker.strike(fault, note)
        if phase == "finish" and timer.is_alive():  # the run must not outlast its fault
            timer.join()

    return worker.train(before)


def resume(levels: str, directory: Path) -> Report:
    """From the newest checkpoint, or else from the start, to the end."""
    worker = Worker(levels, directory, False, 60)
    try:
        hsgd.load(directory, worker.model, worker.optimizer)
    except hsgd.NoCheckpoint:
        pass
    except hsgd.CheckpointError as error:
        return Report(error=error)
    return worker.train()


def _fill(disk: Path) -> None:
    with open(disk / "filler", "wb", buffering=0) as file, contextlib.suppress(OSError):
        while True:  # the disk is a few megabytes of memory, made for this
            file.write(bytes(2**20))
