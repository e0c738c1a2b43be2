"""The last link of a chain: a torch optimizer that steps the anchor."""

from __future__ import annotations

import bisect
import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn, optim

from hsgd._torch import note_stepped, tree_map_only
from hsgd.replica.learners import is_elementwise
from hsgd.replica.several import needs_closure
from hsgd.rules.storage import Storage
from hsgd.rules.transforms import Needs
from hsgd.schedule.recipes import FlatSpectrum

#: What torch's elementwise optimizers keep as one number, the same for all parameters.
_COUNTERS = "step", "eta", "mu", "mu_product"
Factory = Callable[[list[nn.Parameter]], optim.Optimizer]
#: These choose how torch computes a step, and not its result, so they may differ between sites.
_IMPLEMENTATION = "params", "foreach", "fused", "differentiable", "capturable"


class OuterStep:
    """Steps the part of the anchor that this process holds, with a user's outer optimizer.

    The factory sees parameters of the true shapes, so it can choose groups by shape. An elementwise
    optimizer takes a chunk at a time, and its state lies in vectors that are laid out like the
    anchor. Any other ``needs`` the gradient of the whole fragment, in one process.

    Unlike a ``Transform`` it keeps its state itself, as torch's optimizers do.
    """

    def __init__(
        self, factory: Factory, shapes: Sequence[torch.Size], dtype: torch.dtype, storage: Storage
    ) -> None:
        self._shapes, self._storage = shapes, storage
        zero = torch.zeros((), dtype=dtype, device=storage.device)
        self._parameters = [nn.Parameter(zero.expand(shape)) for shape in shapes]
        self.optimizer = _checked(factory(list(self._parameters)), self._parameters)
        self.is_elementwise = is_elementwise(self.optimizer)
        self.needs = Needs.BLOCK if self.is_elementwise else Needs.FRAGMENT
        self.recipe: FlatSpectrum | None = vars(self.optimizer).get("flat_spectrum")
        self.name = "FlatSpectrum" if self.recipe else type(self.optimizer).__name__
        groups = enumerate(self.optimizer.param_groups)
        group_of = {parameter: at for at, group in groups for parameter in group["params"]}
        self.groups = [group_of[each] for each in self._parameters]
        # An elementwise optimizer's first state is constant, as Adagrad's sums are.
        first = (lambda each: each.flatten()[:1].clone()) if self.is_elementwise else Tensor.clone
        self._initial = [
            {k: first(v) if _is_vector(k, v) else copy.deepcopy(v) for k, v in state.items()}
            for state in (self.optimizer.state.get(each, {}) for each in self._parameters)
        ]
        self._stand_in = copy.copy(self.optimizer)

    def settings(self) -> list[dict[str, Any]]:
        """Each parameter group's hyperparameters, as JSON values. A tensor counts by its value."""
        groups = (
            {key: _plain(value) for key, value in group.items() if key not in _IMPLEMENTATION}
            for group in self.optimizer.param_groups
        )
        return [{k: v for k, v in group.items() if v is not None} for group in groups]

    def describe(self) -> str:
        """Its kind and settings, which must be the same on all workers."""
        return f"{self.recipe or self.name}{self.settings()}"

    def init(self, anchor: Tensor, places: Sequence[slice]) -> None:
        """Start afresh on a flat ``anchor``, where each parameter's held values have a place."""
        self._anchor, self._places = anchor, places
        self._stops = [place.stop for place in places]
        for at, parameter in enumerate(self._parameters):
            parameter.data = self._shaped(anchor, at)
        self.reset()

    def update(self, start: int, gradient: Tensor) -> None:
        """Step the anchor's values from ``start`` on. Chunks must come in order."""
        self._step_pieces(start, gradient) if self.is_elementwise else self._step_whole(gradient)

    def rehearse(self, gradient: Tensor) -> None:
        """Turn a whole ``gradient`` into the anchor that it would give. No state changes."""
        held = [at for at, _ in self._parts(0, len(gradient))]
        for together in [[at] for at in held] if self.is_elementwise else [held] * bool(held):
            twin, parameters = self._twin(together)
            for at, parameter in zip(together, parameters, strict=True):
                parameter.grad = self._shaped(gradient, at)
            twin.step()
            for at, parameter in zip(together, parameters, strict=True):
                self._shaped(gradient, at).copy_(parameter)

    def reset(self) -> None:
        """Go back to the state that the factory gave."""
        self._vectors: dict[str, Tensor] = {}
        self._set_state(self._initial)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take up what ``optimizer.state_dict()`` gave, on a holder of the same values."""
        self.optimizer.load_state_dict(
            state | {"param_groups": copy.deepcopy(state["param_groups"])}
        )
        self._set_state([self.optimizer.state.get(each, {}) for each in self._parameters])

    def export(self) -> tuple[dict[str, Tensor], dict[str, float]]:
        """Return an elementwise optimizer's state: vectors like the anchor, and counters."""
        entries = (pair for state in self.optimizer.state.values() for pair in state.items())
        return self._vectors, {key: float(value) for key, value in entries if key in _COUNTERS}

    def take(self, vectors: dict[str, Tensor], counters: dict[str, float]) -> None:
        """Take up a state in the form that ``export`` gives."""
        numbers = {key: torch.tensor(value, device="cpu") for key, value in counters.items()}
        states = [
            {k: each[place] for k, each in vectors.items()} | numbers for place in self._places
        ]
        self._set_state(states)
        self.load_state_dict(self.optimizer.state_dict())  # moves each counter to its device

    def state_of(self, position: int) -> dict[str, Any]:
        """The optimizer's state of one parameter of the fragment."""
        return self.optimizer.state.get(self._parameters[position], {})

    def load_states(self, states: dict[int, dict[str, Any]]) -> None:
        """Replace all state with copies of these, which are by position and on the CPU."""
        moved = {
            at: {k: v.to(self._anchor.device) if _is_vector(k, v) else v for k, v in own.items()}
            for at, own in states.items()
        }
        self._set_state([moved.get(at, {}) for at in range(len(self._parameters))])

    def inherit(self, other: OuterStep) -> None:
        """Copy the state of one that holds the same values. The hyperparameters stay."""
        self._set_state([other.optimizer.state.get(each, {}) for each in other._parameters])

    def _twin(self, positions: Sequence[int]) -> tuple[optim.Optimizer, list[nn.Parameter]]:
        """Make an optimizer over copies of these parameters and of their state."""
        if not self.is_elementwise:  # a scheduler's `step` is bound to the real one
            own = {name: each for name, each in vars(self.optimizer).items() if name != "step"}
            twin = object.__new__(type(self.optimizer))
            own, parameters = copy.deepcopy((own, [self._parameters[at] for at in positions]))
            vars(twin).update(own)
            return twin, parameters
        twin, (at,) = self._stand_in, positions
        state = self.optimizer.state.get(self._parameters[at], {})
        parameter = nn.Parameter(self._parameters[at].detach().clone())
        twin.state = defaultdict(dict, {parameter: tree_map_only(Tensor, Tensor.clone, state)})
        twin.param_groups = [self.optimizer.param_groups[self.groups[at]] | {"params": [parameter]}]
        return twin, [parameter]

    def _step_pieces(self, start: int, gradient: Tensor) -> None:
        """A stand-in steps the parts of the parameters that lie in this chunk."""
        stand_in, pieces = self._stand_in, []
        stand_in.state = defaultdict(dict)
        parts = list(self._parts(start, start + len(gradient)))
        # In one pass over the values, where torch's default takes four. It needs all state or none.
        begun = {self._parameters[at] in self.optimizer.state for at, _ in parts}
        fast = type(stand_in) is optim.SGD and gradient.is_cpu and len(begun) == 1
        fused = {"fused": True, "foreach": False} if fast else {}
        groups = self.optimizer.param_groups
        stand_in.param_groups = [each | fused | {"params": []} for each in groups]
        for at, part in parts:
            piece = self._anchor[part]
            piece.grad = gradient[part.start - start : part.stop - start]
            before = self.optimizer.state.get(self._parameters[at], {})
            stand_in.state[piece] = {
                key: self._vectors[key][part] if _is_vector(key, value) else copy.deepcopy(value)
                for key, value in before.items()
            }
            stand_in.param_groups[self.groups[at]]["params"].append(piece)
            pieces.append((at, part, piece))
        stand_in.step()
        for at, part, piece in pieces:
            state = self._stowed(stand_in.state[piece], part, at)
            if part.stop == self._places[at].stop and state:  # its other parts needed the old count
                self.optimizer.state[self._parameters[at]] = state
        stand_in.state, stand_in.param_groups = defaultdict(dict), []
        note_stepped(self.optimizer)

    def _step_whole(self, gradient: Tensor) -> None:
        held = [(self._parameters[at], at) for at, _ in self._parts(0, len(gradient))]
        for parameter, at in held:
            parameter.data, parameter.grad = (self._shaped(e, at) for e in (self._anchor, gradient))
        self.optimizer.step()
        for parameter, at in held:  # some optimizers rebind .data
            parameter.data, parameter.grad = self._shaped(self._anchor, at).copy_(parameter), None
        self._adopt()

    def _set_state(self, states: Sequence[dict[str, Any]]) -> None:
        """Replace all state with copies of these, one for each parameter."""
        self.optimizer.state = defaultdict(dict)
        for at, place in self._parts(0, len(self._anchor)):
            if states[at] and self.is_elementwise:
                self.optimizer.state[self._parameters[at]] = self._stowed(states[at], place, at)
            elif states[at]:
                own = tree_map_only(Tensor, Tensor.clone, states[at])
                self.optimizer.state[self._parameters[at]] = own
        self._adopt()

    def _stowed(self, state: dict[str, Any], part: slice, at: int) -> dict[str, Any]:
        """Put the state of one ``part`` into the vectors. Returns that of its whole parameter."""
        whole = {}
        for key, value in state.items():
            if _is_vector(key, value):
                if key not in self._vectors:
                    self._vectors[key] = self._storage.zeros(self._anchor.shape, self._anchor.dtype)
                self._vectors[key][part].copy_(value.flatten())  # free, if it lies there already
                whole[key] = self._shaped(self._vectors[key], at)
            else:
                whole[key] = copy.deepcopy(value)
        return whole

    def _adopt(self) -> None:
        values = (value for each in self.optimizer.state.values() for value in each.values())
        self._storage.adopt([each for each in values if isinstance(each, Tensor) and each.dim()])

    def _parts(self, start: int, stop: int) -> Iterator[tuple[int, slice]]:
        """The parameters with values in this stretch of the anchor, and where those lie."""
        for at in range(bisect.bisect_right(self._stops, start), len(self._places)):
            place = self._places[at]
            if place.start >= stop:
                return
            if place.start < place.stop:
                yield at, slice(max(place.start, start), min(place.stop, stop))

    def _shaped(self, vector: Tensor, at: int) -> Tensor:
        values, shape = vector[self._places[at]], self._shapes[at]
        return values.view(shape) if len(values) == shape.numel() else values


def _plain(value: Any) -> Any:
    """Return a setting as a JSON value, or ``None`` if it has no such form."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    return value if isinstance(value, bool | int | float | str) else None


def _is_vector(key: str, value: object) -> bool:
    return key not in _COUNTERS and isinstance(value, Tensor)


def _checked(optimizer: object, parameters: list[nn.Parameter]) -> optim.Optimizer:
    if not isinstance(optimizer, optim.Optimizer):
        raise TypeError(f"outer_optimizer must return a torch optimizer, got {optimizer!r}")
    name = type(optimizer).__name__
    if needs_closure(optimizer):
        raise ValueError(f"{name} cannot be an outer optimizer: a round has no loss to evaluate")
    if isinstance(optimizer, optim.SparseAdam):
        raise ValueError(f"{name} cannot be an outer optimizer: a round's gradient is dense")
    if {p for group in optimizer.param_groups for p in group["params"]} != set(parameters):
        raise ValueError("outer_optimizer must use all the parameters it is given, and no others")
    return optimizer
