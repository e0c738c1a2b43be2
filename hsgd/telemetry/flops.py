"""Counting the FLOPs of a user's forward and backward passes, from outside the loop."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.flop_counter import flop_registry

from hsgd._torch import (
    TorchDispatchMode,
    cpu_attention_twins,
    current_dispatch_mode,
    in_backward,
    packet_of,
)

#: torch's counter has formulas for the GPU's kernels only.
_COUNTED_AS = cpu_attention_twins()


class FlopCount(TorchDispatchMode):
    """torch's formulas. ``FlopCounterMode`` itself decomposes operators, which changes results.

    It is entered and left outside any ``with``. So a stopped count stays, passing operators on,
    until ``leave_stopped`` is called at a moment when torch can bear it.
    """

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.flops, self.running = 0, False
        if isinstance(earlier := current_dispatch_mode(), FlopCount):  # of an interrupted run
            earlier.stop()
            self.leave_stopped()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """A compiled model stays compiled, and its calls to matrix kernels are counted."""
        return True

    def start(self) -> None:
        """Not inside another mode, whose end would remove this one in its place."""
        if current_dispatch_mode() is None and _modes_may_change():
            _leave_stopped_at_every_step()
            self.flops, self.running = 0, True
            self.__enter__()

    def stop(self) -> int | None:
        """Safe anywhere, also in the garbage collector."""
        was_running, self.running = self.running, False
        return self.flops if was_running else None

    @staticmethod
    def leave_stopped(*_: object) -> None:
        """Never from the garbage collector, which may strike in the middle of an operator."""
        if torch.compiler.is_compiling():
            return
        mode = current_dispatch_mode()
        if isinstance(mode, FlopCount) and not mode.running and _modes_may_change():
            mode.__exit__(None, None, None)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(each.__name__ == "DTensor" for each in types):
            return NotImplemented  # it comes back here with this rank's shards
        result = func(*args, **(kwargs or {}))
        operator = packet_of(func)
        if formula := flop_registry.get(_COUNTED_AS.get(operator, operator)):
            self.flops += formula(*args, **(kwargs or {}), out_val=result)
        return result


def _modes_may_change() -> bool:
    """Both of these put the dispatcher's state back as they end, and so would undo half of it."""
    return not (torch.is_inference_mode_enabled() or in_backward())


@functools.cache
def _leave_stopped_at_every_step() -> None:
    """For a count whose monitor is gone."""
    register_optimizer_step_pre_hook(FlopCount.leave_stopped)
