"""Splitting each step's time into computing, data, peers and communication; and its FLOPs."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import nn

from hsgd.comm.stopwatch import Stopwatch, labelled
from hsgd.replica.weak_hook import attach_weakly

T = TypeVar("T")

PHASES = "compute", "data", "peers", "communication"
#: The first step does one-off work. Of the next two the lesser counts, in case one also evaluates.
_COUNTED_STEPS = 2, 3


class StepClock:
    """Unless told by ``batches``, it takes the time before the first forward pass for data.

    Attributes:
        flops: those of one step, or ``None`` until they are known.
    """

    def __init__(self, stopwatch: Stopwatch, model: nn.Module | None, flops: float | bool) -> None:
        self.flops = None if isinstance(flops, bool) else flops
        self._stopwatch, self._steps, self._data = stopwatch, 0, 0.0
        self._told = self._computing = self._hears_forward = False
        self._count = None
        if flops is True:
            from hsgd.telemetry.flops import FlopCount  # torch's counter is slow to load

            self._count = FlopCount()
        # Trainers call a model's parts and not the model, so we listen to all until one is called.
        self._hooks: dict[nn.Module, Any] = {}
        for module in model.modules() if model is not None else ():
            with contextlib.suppress(RuntimeError):  # TorchScript takes no hooks
                self._hooks[module] = attach_weakly(module.register_forward_pre_hook, self._forward)
        self._began = time.perf_counter()
        self._inside, self._waited = stopwatch.communicating, stopwatch.waiting
        self._paused = stopwatch.paused

    @property
    def counting(self) -> bool:
        """In this step. Under a closure, the count has yet to start."""
        return self._count is not None and self._steps + 1 in _COUNTED_STEPS

    def batches(self, batches: Iterable[T]) -> Iterator[T]:
        self._told, started = True, time.perf_counter()
        iterator = iter(batches)
        while True:
            try:
                with labelled("waiting for data"):
                    batch = next(iterator)
            except StopIteration:
                return
            self._data += time.perf_counter() - started
            yield batch
            started = time.perf_counter()

    def lap(self) -> tuple[float, float, float, float, float]:
        """The time now, and the seconds of each phase in the step that has just ended."""
        now, stopwatch, data = time.perf_counter(), self._stopwatch, self._data
        inside, peers = stopwatch.communicating - self._inside, stopwatch.waiting - self._waited
        paused, self._paused = stopwatch.paused - self._paused, stopwatch.paused
        compute = max(now - self._began - inside - data - paused, 0.0)
        self._began, self._inside, self._waited = now, stopwatch.communicating, stopwatch.waiting
        self._data, self._computing, self._steps = 0.0, False, self._steps + 1
        if self._steps <= _COUNTED_STEPS[-1] and not self._hears_forward:
            self._told = True  # the hooks stay: removing them would recompile a compiled model
            self._start_counting()
        return now, compute, data, peers, inside - peers

    def stop_counting(self, keep: bool = True) -> None:
        counted = None if self._count is None else self._count.stop()
        if counted and keep:
            self.flops = min(counted, self.flops or counted)
        self._leave_stopped_count()

    def abandon(self) -> None:
        """What ``close`` may do from the garbage collector."""
        if self._count is not None:
            self._count.stop()

    def close(self) -> None:
        self.stop_counting(keep=False)
        self._keep_hook(None)

    def _forward(self, module: nn.Module, _: object) -> None:
        if self._computing:
            return
        self._computing = True
        self._leave_stopped_count()
        if not self._told:
            watch = self._stopwatch
            inside = watch.communicating - self._inside + watch.paused - self._paused
            self._data = max(time.perf_counter() - self._began - inside, 0.0)
        if self._steps < _COUNTED_STEPS[-1]:
            self._hears_forward = True
            self._keep_hook(module)
            if torch.is_grad_enabled():
                self._start_counting()

    def _start_counting(self) -> None:
        if self._count is not None and self.counting:
            self._count.start()

    def _leave_stopped_count(self) -> None:
        if self._count is not None:
            self._count.leave_stopped()

    def _keep_hook(self, kept: nn.Module | None) -> None:
        for module in [each for each in self._hooks if each is not kept]:
            self._hooks.pop(module).remove()
