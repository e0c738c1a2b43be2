"""A hook that may be left on a user's model."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle


class WeakHook:
    """Does not keep its owner alive. In a copied, pickled or compiled model it does nothing."""

    def __init__(self, method: Callable[..., None] | None = None) -> None:
        self._method = None if method is None else weakref.WeakMethod(method)

    def __call__(self, *args: object) -> None:
        if not torch.compiler.is_compiling() and self._method and (method := self._method()):
            method(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return WeakHook, ()

    @property
    def is_dead(self) -> bool:
        return self._method is None or self._method() is None


def attach_weakly(register: Callable[[WeakHook], RemovableHandle], method: Any) -> RemovableHandle:
    """The hook goes with the method's owner, or else when the next one is attached beside it."""
    handle = register(WeakHook(method))
    hooks = handle.hooks_dict_ref() or {}
    for key, each in list(hooks.items()):
        hook = getattr(each, "hook", each)  # torch wraps those for loading
        if isinstance(hook, WeakHook) and hook.is_dead:
            hooks.pop(key, None)
    weakref.finalize(method.__self__, _remove_if_alone, handle)
    return handle


def _remove_if_alone(handle: RemovableHandle) -> None:
    """The garbage collector may strike while torch loops over the hooks, with more to come."""
    if len(handle.hooks_dict_ref() or ()) == 1:
        handle.remove()
