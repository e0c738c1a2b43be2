"""Presenting a list of optimizers as one, and helpers that work on either."""

from __future__ import annotations

import inspect
import itertools
import sys
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from hsgd._torch import hooks_of


def as_one(given: object, name: str) -> Optimizer:
    """Return the user's optimizer, or wrap a list of several in ``Several``.

    ``name`` begins the error's message if it is neither, as in "optimizer must be".
    """
    listed: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
    if not listed or not all(isinstance(item, Optimizer) for item in listed):
        raise TypeError(f"{name} a torch.optim.Optimizer instance or a list of them, got {given!r}")
    return listed[0] if len(listed) == 1 else Several(listed)


def members_of(optimizer: Optimizer) -> Sequence[Optimizer]:
    """Return the optimizers inside a ``Several``, or a list of this one alone."""
    return optimizer.members if isinstance(optimizer, Several) else [optimizer]


def needs_closure(optimizer: Optimizer) -> bool:
    """Return whether ``step`` requires a closure, as that of LBFGS does."""
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def is_zero(optimizer: Optimizer) -> bool:
    """Return whether it is a ``ZeroRedundancyOptimizer``, without importing that."""
    module = sys.modules.get("torch.distributed.optim")
    return module is not None and isinstance(optimizer, module.ZeroRedundancyOptimizer)


def own_state_dict(optimizer: Any) -> dict[str, Any]:
    """Return the optimizer's state dict, without communication.

    For a ``ZeroRedundancyOptimizer`` that is this rank's share, which its ``load_state_dict``
    takes.
    """
    if not is_zero(optimizer):
        return optimizer.state_dict()
    held, parameters = optimizer.optim.state, enumerate(parameters_of(optimizer))
    state = {at: held[parameter] for at, parameter in parameters if parameter in held}
    return Optimizer.state_dict(optimizer) | {"state": state}


def forget_state(optimizer: Optimizer) -> None:
    """Drop all that the optimizer has accumulated, such as Adam's moments."""
    for member in members_of(optimizer):
        member.state.clear()
        if is_zero(member):
            vars(member)["optim"].state.clear()


def kind_of(optimizer: Optimizer) -> str:
    """Return the optimizer's class name for messages, such as "Muon + AdamW" for several."""
    return " + ".join(type(member).__name__ for member in members_of(optimizer))


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    """Return the parameters of all the optimizer's groups, in order."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class Several(Optimizer):
    """An optimizer that steps several others in turn.

    Its groups and its state dict are those of a single optimizer with all the members' groups.
    """

    def __init__(self, members: Sequence[Optimizer]) -> None:
        self.members = list(members)
        for name, when in itertools.product(("step", "state_dict"), ("pre", "post")):
            hooks_of(self, name, when)
        self.require_disjoint()
        for member in filter(needs_closure, self.members):
            raise ValueError(
                f"{type(member).__name__} evaluates the loss itself, so it cannot be one of several"
            )

    def require_disjoint(self) -> None:
        """Raise ``ValueError`` if a parameter belongs to two members."""
        member_of: dict[int, int] = {}
        for at, member in enumerate(self.members):
            for parameter in parameters_of(member):
                if (other := member_of.setdefault(id(parameter), at)) != at:
                    raise ValueError(
                        f"a parameter of shape {tuple(parameter.shape)} is in optimizers {other} "
                        f"and {at}, and would be stepped twice: give each parameter to one"
                    )

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for member in self.members for group in member.param_groups]

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        for member, own in zip(self.members, self._by_member(groups), strict=True):
            member.param_groups = own

    @property
    def state(self) -> Any:
        return _JointState(self.members)

    @state.setter
    def state(self, value: Any) -> None:
        entries = dict(value)
        self.state.clear()
        self.state.update(entries)

    @property
    def defaults(self) -> dict[str, Any]:  # type: ignore[override]
        """The settings that all members have, so that a scheduler touches no others."""
        first, *others = (member.defaults for member in self.members)
        return {key: value for key, value in first.items() if all(key in other for other in others)}

    def __getattr__(self, name: str) -> Any:
        """Forward ``train`` and ``eval`` to members that have them, as schedule-free ones do."""
        able = [m for m in self.members if hasattr(m, name)] if name in ("train", "eval") else []
        if not able:
            raise AttributeError(f"a list of optimizers has no attribute {name!r}")
        return lambda: [getattr(member, name)() for member in able]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "step"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def __repr__(self) -> str:
        return repr(self.members)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for member in self.members:
            member.step()
        return loss

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        for member in self.members:
            member.zero_grad(*args, **kwargs)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add the group to the last member."""
        self.members[-1].add_param_group(param_group)
        try:
            self.require_disjoint()
        except ValueError:
            self.members[-1].param_groups.pop()
            raise

    def state_dict(self) -> dict[str, Any]:
        state, groups, offset = {}, [], 0
        for at, member in enumerate(self.members):
            own = dict(own_state_dict(member))
            for key, value in own.pop("state").items():  # some keep entries of no parameter's
                state[key + offset if isinstance(key, int) else f"{at}/{key}"] = value
            for group in own.pop("param_groups"):
                groups.append(group | {"params": [index + offset for index in group["params"]]})
            state.update({f"{at}//": own} if own else {})
            offset += len(parameters_of(member))
        return {"state": state, "param_groups": groups}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        saved, by_member = state_dict["state"], self._by_member(state_dict["param_groups"])
        theirs = [len(group["params"]) for group in state_dict["param_groups"]]
        ours = [len(group["params"]) for group in self.param_groups]
        if theirs != ours:
            raise ValueError(f"the state dict has groups of {theirs} parameters, not {ours}")
        for at, (member, groups) in enumerate(zip(self.members, by_member, strict=True)):
            index = {key: n for n, key in enumerate(k for group in groups for k in group["params"])}
            state = {index[key]: value for key, value in saved.items() if key in index}
            for key in (k for k in saved if str(k).startswith(f"{at}/") and k != f"{at}//"):
                state[key.partition("/")[2]] = saved[key]
            groups = [group | {"params": [index[k] for k in group["params"]]} for group in groups]
            other_entries = saved.get(f"{at}//", {})
            member.load_state_dict(other_entries | {"state": state, "param_groups": groups})

    def _by_member(self, groups: Sequence[dict[str, Any]]) -> list[list[dict[str, Any]]]:
        """Split a list with an entry for each parameter group into one list for each member."""
        stops = [*itertools.accumulate(len(member.param_groups) for member in self.members)]
        if len(groups) != stops[-1]:
            raise ValueError(f"got {len(groups)} parameter groups, for optimizers with {stops[-1]}")
        return [list(groups[start:stop]) for start, stop in itertools.pairwise([0, *stops])]


class _JointState(MutableMapping[Any, Any]):
    """The members' ``state`` mappings, seen as one."""

    def __init__(self, members: Sequence[Optimizer]) -> None:
        self._members = members

    def __getitem__(self, key: Any) -> Any:
        return self._state_with(key)[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._state_with(key)[key] = value

    def __delitem__(self, key: Any) -> None:
        del self._state_with(key)[key]

    def __contains__(self, key: object) -> bool:
        return any(key in member.state for member in self._members)

    def __iter__(self) -> Iterator[Any]:
        return itertools.chain.from_iterable(member.state for member in self._members)

    def __len__(self) -> int:
        return sum(len(member.state) for member in self._members)

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401 (a look must add no entry)

    def _state_with(self, key: Any) -> Any:
        having = (m for m in self._members if key in m.state)
        listing = (m for m in self._members if any(p is key for p in parameters_of(m)))
        for member in itertools.chain(having, listing):
            return member.state
        raise KeyError(key)
