"""Measuring where the training thread's time goes while it is inside hsgd.

Steps with no round never come here, and so pay nothing for it.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator

import torch

from hsgd._torch import is_profiling


class Stopwatch:
    """Adds up the time that is not spent on training, for the monitor and the planner.

    Attributes:
        communicating: the seconds in rounds and measurements.
        waiting: the part of those seconds before all members had arrived.
        paused: the seconds in pauses, which count as neither communicating nor computing.
        device: if it is set, its queued kernels finish before a timing starts, so that they count
            as computing.
        drains: how often such kernels were waited for.
    """

    def __init__(self) -> None:
        self.communicating = self.waiting = 0.0
        self.paused = 0.0
        self.device: torch.device | None = None
        self.drains = 0
        self._running = False

    def outside(self) -> float:
        """Read a clock that stands still while workers communicate or pause."""
        return time.perf_counter() - self.communicating - self.paused

    @contextlib.contextmanager
    def stopped(self) -> Iterator[None]:
        """Count all time inside ``with`` as a pause, even if workers communicate meanwhile."""
        before, started = (self.communicating, self.waiting), time.perf_counter()
        try:
            yield
        finally:
            self.communicating, self.waiting = before
            self.paused += time.perf_counter() - started

    @contextlib.contextmanager
    def timing(self, what: object) -> Iterator[None]:
        """Count the time inside ``with`` as communicating. Nested uses are counted once."""
        nested, self._running = self._running, True
        if not nested and self.device is not None:
            drain(self.device)
            self.drains += 1
        started = time.perf_counter()
        try:
            with labelled(what):
                yield
        finally:
            self._running = nested
            if not nested:
                self.communicating += time.perf_counter() - started

    @contextlib.contextmanager
    def waiting_for_peers(self) -> Iterator[None]:
        """Count the time inside ``with`` as waiting too, if it is inside ``timing``."""
        started = time.perf_counter()
        with labelled("waiting for peers"):
            yield
        if self._running:
            self.waiting += time.perf_counter() - started


def labelled(what: object) -> contextlib.AbstractContextManager[object]:
    """Return a context that shows as a named range in torch.profiler, if that is running."""
    if is_profiling():
        return torch.profiler.record_function(f"hsgd: {what}")
    return contextlib.nullcontext()


def drain(device: torch.device) -> None:
    """Wait for the kernels that this thread has queued."""
    if device.type != "cpu":
        torch.accelerator.current_stream(device).synchronize()
