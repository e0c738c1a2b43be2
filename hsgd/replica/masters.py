"""Master copies: weights that an optimizer keeps in its state, and writes over the model's.

Rounds work on those, and the parameters are rounded from them afterwards. They are recognised anew
each time, by their values: a schedule-free optimizer's state equals the weights at first only.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import filterfalse

import torch
from torch import Tensor

from hsgd.replica.learners import Learner, is_stock
from hsgd.replica.several import members_of
from hsgd.replica.tensors import local_view

_MOMENT = re.compile("exp_avg|momentum|grad|velocity|step")
_MASTER = re.compile("master|fp32|float32|main_param")


class Masters:
    """Recognises master copies in an optimizer's state.

    Attributes:
        keys: the keys of the state that have been seen to hold the weights.
        excluded: those of weights that only lie near the parameters; see ``OwnWeights``.
    """

    def __init__(self) -> None:
        self.keys: set[object] = set()
        self.excluded: set[object] = set()

    def find(self, learner: Learner, wanted: Sequence[Tensor]) -> dict[int, list[Tensor]]:
        """Return the master copies of the ``wanted`` parameters, the widest first.

        The result is keyed by a parameter's id, and leaves out those that have none.
        """
        found: dict[int, list[Tensor]] = {}
        for optimizer in filterfalse(is_stock, members_of(learner.optimizer)):
            by_key: dict[object, list[tuple[Tensor, Tensor]]] = {}
            for parameter in wanted:
                for key, value in optimizer.state.get(parameter, {}).items():
                    if key not in self.excluded and could_hold(key, value, parameter):
                        by_key.setdefault(key, []).append((parameter, value))
            for key, pairs in by_key.items():
                # Zeros equal zeros, and prove nothing.
                if key not in self.keys and all(holds(*pair) for pair in pairs):
                    telling = _MASTER.search(str(key)) or any(local_view(v).any() for _, v in pairs)
                    self.keys.update([key] if telling else [])
                for parameter, value in pairs if key in self.keys else ():
                    if holds(parameter, value):
                        found.setdefault(id(parameter), []).append(value)
        return {key: sorted(held, key=lambda copy: -copy.itemsize) for key, held in found.items()}


def holds(parameter: Tensor, copy: Tensor) -> bool:
    """Return whether ``copy`` has the parameter's values.

    A wider copy may differ by the parameter's last place, which stochastic rounding may miss.
    """
    narrow, wide = local_view(parameter), local_view(copy)
    info = torch.finfo(narrow.dtype)
    slack = info.eps * (wide.dtype != narrow.dtype)
    return torch.allclose(narrow.to(wide), wide, slack, slack * info.tiny, equal_nan=True)


def could_hold(key: object, value: object, parameter: Tensor) -> bool:
    """Return whether an entry of the state has the form of weights, and no moment's name."""
    return (
        isinstance(value, Tensor)
        and (value.shape, value.layout) == (parameter.shape, torch.strided)
        and value.is_floating_point()
        and parameter.is_floating_point()
        and (value.dtype == parameter.dtype or value.itemsize > parameter.itemsize)
        and not _MOMENT.search(str(key))
    )
