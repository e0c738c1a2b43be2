"""Being a complete torch optimizer while another one does the stepping."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hsgd._torch import UNSCALES_ITSELF, consolidated, hooks_of
from hsgd.replica.several import own_state_dict
from hsgd.schedule.numbers import as_float64

_HOOKS = ("step", "state_dict", "load_state_dict")
_SCALER_ATTRIBUTES = ("grad_scale", "found_inf")
_stepping: list[None] = []


def is_stepping() -> bool:
    """Whether a wrapper is stepping its inner optimizer just now."""
    return bool(_stepping)


class OptimizerWrapper(torch.optim.Optimizer):
    """Shares the inner optimizer's state and groups, and runs its own hooks as torch does.

    ``Optimizer.__init__`` is not called: it would make a second set of groups, and wrap ``step``
    so that global hooks fire twice.
    """

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizer = optimizer
        for name, when in itertools.product(_HOOKS, ("pre", "post")):
            hooks_of(self, name, when)

    # Properties, because the inner load_state_dict replaces these objects.
    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self.optimizer.param_groups

    @param_groups.setter
    def param_groups(self, value: list[dict[str, Any]]) -> None:
        self.optimizer.param_groups = value

    @property
    def state(self) -> Any:
        return self.optimizer.state

    @state.setter
    def state(self, value: Any) -> None:
        self.optimizer.state = value

    @property
    def defaults(self) -> dict[str, Any]:
        return self.optimizer.defaults

    @defaults.setter
    def defaults(self, value: dict[str, Any]) -> None:
        self.optimizer.defaults = value

    def __getattr__(self, name: str) -> Any:
        """The inner optimizer's extras, such as a schedule-free one's ``train`` and ``eval``."""
        if name.startswith("_") or name in ("optimizer", *_SCALER_ATTRIBUTES):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self.optimizer, name)

    def __getstate__(self) -> dict[str, Any]:
        # A scheduler replaces `step` with a function bound to this very object.
        return {name: value for name, value in vars(self).items() if name != "step"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        self.optimizer.zero_grad(*args, **kwargs)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizer.add_param_group(param_group)

    def step(self, *args: Any, **kwargs: Any) -> Any:
        """Take the inner optimizer's step, with its arguments, and hold the round that is due."""
        self._before_hooks()
        hook_args = (self, *args)
        for pre_hook in hooks_of(self, "step", "pre").values():
            changed = pre_hook(self, hook_args, kwargs)
            if changed is not None:
                hook_args, kwargs = changed
        result = self._step(hook_args[1:], kwargs)
        for post_hook in hooks_of(self, "step", "post").values():
            post_hook(self, hook_args, kwargs)
        return result

    def state_dict(self) -> dict[str, Any]:
        """The inner optimizer's state with the schedule added. Local: starts no collective."""
        for pre_hook in hooks_of(self, "state_dict", "pre").values():
            pre_hook(self)
        return self._through(hooks_of(self, "state_dict", "post"), self._state_dict())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore what ``state_dict`` returned, or a plain optimizer's state. Local."""
        self._load(self._through(hooks_of(self, "load_state_dict", "pre"), dict(state_dict)))
        for post_hook in hooks_of(self, "load_state_dict", "post").values():
            post_hook(self)

    def _before_hooks(self) -> None:
        """Do what a step's own hooks should find done."""

    def _step(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The inner step, skipped or unscaled as a GradScaler has asked."""
        if "found_inf" not in vars(self):
            return self._update(args, kwargs)
        if self._may_leave_unscaling_to_inner():
            vars(self.optimizer).update(grad_scale=self._grad_scale, found_inf=self.found_inf)
            try:
                return self._through_inner(self.optimizer.step, args, kwargs)
            finally:
                for name in _SCALER_ATTRIBUTES:
                    delattr(self.optimizer, name)
        if self.found_inf:
            return None
        if self._grad_scale is not None:
            inverse = as_float64(self._grad_scale).reciprocal().float()  # GradScaler rounds so.
            with torch.no_grad():
                for parameter in (p for group in self.param_groups for p in group["params"]):
                    if parameter.grad is not None:
                        parameter.grad.mul_(inverse.to(parameter.grad.device))
        return self._update(args, kwargs)

    def _update(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._through_inner(self.optimizer.step, args, kwargs)

    @staticmethod
    def _through_inner(
        step: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        _stepping.append(None)
        try:
            return step(*args, **kwargs)
        finally:
            _stepping.pop()

    def _may_leave_unscaling_to_inner(self) -> bool:
        return getattr(self.optimizer, UNSCALES_ITSELF, False)

    def _state_dict(self) -> dict[str, Any]:
        return (
            self.optimizer.state_dict()
            if consolidated(self.optimizer)
            else own_state_dict(self.optimizer)
        )

    def _load(self, state_dict: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state_dict)

    @property
    def _grad_scale(self) -> Tensor | None:
        return vars(self).get("grad_scale")

    def _is_state_probe(self) -> bool:
        """Whether this step comes from torch's ``get_state_dict``, which steps to create state.

        Its values (lr 0, zero gradients) can occur in a real step too, so we ask who is calling.
        """
        if self.optimizer.state:
            return False
        frame = sys._getframe(2)
        for _ in range(6):  # past schedulers' and frameworks' wrappers
            if frame.f_globals.get("__name__") == "torch.distributed.checkpoint.state_dict":
                return True
            frame = frame.f_back or frame
        return False

    def _through(
        self, hooks: dict[int, Callable[..., Any]], state_dict: dict[str, Any]
    ) -> dict[str, Any]:
        for hook in hooks.values():
            changed = hook(self, state_dict)
            state_dict = state_dict if changed is None else changed
        return state_dict


# GradScaler now always calls step(). Otherwise a worker whose gradients overflow would skip the
# call, miss its round and stay one step behind for ever.
setattr(OptimizerWrapper, UNSCALES_ITSELF, True)
