"""Hooks that do no harm if they are left on a user's model or optimizer."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle


class WeakHook:
    """Calls a bound method without keeping the method's object alive.

    In a copied, pickled or compiled model it does nothing.
    """

    def __init__(self, method: Callable[..., None] | None = None) -> None:
        self._method = None if method is None else weakref.WeakMethod(method)

    def __call__(self, *args: object) -> None:
        if not torch.compiler.is_compiling() and self._method and (method := self._method()):
            method(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return WeakHook, ()

    @property
    def is_dead(self) -> bool:
        """Whether it will never call anything again."""
        return self._method is None or self._method() is None


def attach_weakly(register: Callable[[WeakHook], RemovableHandle], method: Any) -> RemovableHandle:
    """Register the bound ``method`` as a ``WeakHook``.

    The hook is removed when the method's object is collected, if it is the only one there.
    Otherwise it is removed when the next one is attached beside it.
    """
    handle = register(WeakHook(method))
    hooks = handle.hooks_dict_ref() or {}
    for key, entry in list(hooks.items()):
        hook = getattr(entry, "hook", entry)  # torch wraps those for loading
        if isinstance(hook, WeakHook) and hook.is_dead:
            hooks.pop(key, None)
    weakref.finalize(method.__self__, _remove_if_alone, handle)
    return handle


def _remove_if_alone(handle: RemovableHandle) -> None:
    """Remove a hook unless there are others.

    The garbage collector may call this while torch loops over the hooks, and a removal would break
    that loop if more hooks are to come.
    """
    if len(handle.hooks_dict_ref() or ()) == 1:
        handle.remove()
