"""The inner optimizers, as the averaging rules see them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, optim

from hsgd._torch import hooks_of
from hsgd.replica.several import members_of
from hsgd.replica.tensors import as_real, has_mean, local_view

#: These treat every element alone. A subclass may not, so classes are matched exactly.
_ELEMENTWISE = (
    *(optim.SGD, optim.ASGD, optim.Rprop, optim.RMSprop, optim.Adadelta, optim.Adagrad),
    *(optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
)


class Learner(NamedTuple):
    """An optimizer and the local workers that it steps.

    Attributes:
        stacked: whether its tensors have the leading axis of workers already.
    """

    optimizer: optim.Optimizer
    rows: slice = slice(0, 1)
    stacked: bool = False

    @property
    def may_hold_weights(self) -> bool:
        """Whether it may keep master copies, which only an optimizer from outside torch does."""
        return any(member.state and not is_stock(member) for member in members_of(self.optimizer))

    def listed(self) -> list[Tensor]:
        """Return its parameters that can be averaged, each once."""
        distinct = {id(p): p for group in self.optimizer.param_groups for p in group["params"]}
        return [parameter for parameter in distinct.values() if has_mean(parameter)]

    def view(self, tensor: Tensor) -> Tensor:
        """Return a real view of a tensor's local values, with the leading axis of workers."""
        values = as_real(local_view(tensor))
        return values if self.stacked else values.unsqueeze(0)

    def moments(self, positions: Sequence[int]) -> dict[str, Tensor]:
        """Return views of the floating-point state that is shaped like its parameter.

        ``positions`` gives each slot's place in ``listed``, and names are "state/<slot>/<key>".
        """
        listed, state = self.listed(), self.optimizer.state
        return {
            f"state/{index}/{key}": self.view(value)
            for index, parameter in enumerate(listed[at] for at in positions)
            for key, value in state.get(parameter, {}).items()
            if isinstance(value, Tensor)
            and key != "step"  # shaped like a parameter that is a scalar
            and value.shape == parameter.shape
            and has_mean(value)
            and not value.is_sparse
        }


def is_stock(optimizer: optim.Optimizer) -> bool:
    """Return whether torch's own code takes the step. That code keeps no weights of its own."""
    return type(optimizer).step.__module__.startswith("torch.")


def is_elementwise(optimizer: optim.Optimizer) -> bool:
    """Return whether the step is known to treat each element alone, so that it can be sharded."""
    hooked = hooks_of(optimizer, "step", "pre") or hooks_of(optimizer, "step", "post")
    return type(optimizer) in _ELEMENTWISE and not hooked
