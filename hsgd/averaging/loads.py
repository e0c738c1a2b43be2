"""Noticing that weights are loaded into a model."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any

from torch import nn

if TYPE_CHECKING:
    from hsgd.averaging.rounds import Rounds


class _Watcher:
    """Does not keep the optimizer alive. In a copied or pickled model it does nothing."""

    def __init__(self, rounds: Rounds | None = None) -> None:
        self._rounds = None if rounds is None else weakref.ref(rounds)

    def __call__(self, *_: object) -> None:
        rounds = None if self._rounds is None else self._rounds()
        if rounds is not None:
            rounds.note_load()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Watcher, ()


def watch_loads(model: nn.Module, rounds: Rounds) -> None:
    watcher = _Watcher(rounds)
    for module in model.modules():  # any part can be loaded alone
        if module._parameters:
            weakref.finalize(rounds, module.register_load_state_dict_pre_hook(watcher).remove)
