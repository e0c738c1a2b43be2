"""Noticing that weights are loaded into a model."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import nn

if TYPE_CHECKING:
    from hsgd.averaging.rounds import Rounds


class _Watcher:
    """Does not keep the optimizer alive. In a copied or pickled model it does nothing."""

    def __init__(self, method: Callable[[], None] | None = None) -> None:
        self._method = None if method is None else weakref.WeakMethod(method)

    def __call__(self, *_: object) -> None:
        method = None if self._method is None else self._method()
        if method is not None:
            method()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Watcher, ()


def watch_loads(model: nn.Module, rounds: Rounds) -> None:
    parts = (module for module in model.modules() if module._parameters)  # any can be loaded alone
    handles = [part.register_load_state_dict_pre_hook(_Watcher(rounds.note_load)) for part in parts]
    for handle in [
        *handles,
        model.register_load_state_dict_post_hook(_Watcher(rounds.note_loaded)),
    ]:
        weakref.finalize(rounds, handle.remove)
