"""What one rank saves, and putting it back into a model and an optimizer."""

from __future__ import annotations

import copy
import functools
import hashlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor, nn

from hsgd._torch import (
    copy_each,
    inner_tensors,
    is_compiled_wrapper,
    local_tensor,
    spectral_norms,
    tree_map,
)
from hsgd.checkpoint.frozen import key_of
from hsgd.checkpoint.tree import Parts, Piece, piece_of
from hsgd.engine.front import find_front_end
from hsgd.errors import CheckpointError
from hsgd.replica.buffers import BufferRules
from hsgd.replica.several import kind_of
from hsgd.replica.synced import is_frozen
from hsgd.replica.tensors import is_dtensor, local_view, plain_parts
from hsgd.rules.spread import means_of_variances

if TYPE_CHECKING:
    from hsgd.optimizer import HSGD


class LiveState:
    def __init__(self, model: nn.Module, optimizer: HSGD) -> None:
        if not isinstance(found := find_front_end(optimizer), torch.optim.Optimizer):
            raise TypeError(f"optimizer must be an HSGD, got {type(optimizer).__name__}")
        optimizer = cast("HSGD", found)
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
        # Without their prefixes, the names are those of the plain model.
        while isinstance(model, nn.parallel.DistributedDataParallel) or is_compiled_wrapper(model):
            (model,) = model.children()
        self.model, self.optimizer, self.run = model, optimizer, optimizer.run
        optimizer.replica.reshard()
        self._parameters = [p for group in optimizer.param_groups for p in group["params"]]
        inside = set(model.parameters())
        #: Parameters that the optimizer trains beside the model's, by position.
        self._outside = {at: p for at, p in enumerate(self._parameters) if p not in inside}

    def contents(self) -> dict[str, Any]:
        weights = {"model": self.model.state_dict(), "outside": self._outside}
        named, rules = self.model.state_dict(keep_vars=True), self._buffer_rules()
        spectral = spectral_norms(self.model).items()
        buffers = {
            "first": [name for name, each in named.items() if rules.get(id(each)) == "one"],
            "variances": means_of_variances(named),
            "spectral": [[*names, e[-1]] for names, e in spectral if named.keys() >= {*names}],
        }
        return weights | {"optimizer": self.optimizer.state_dict(), "buffers": buffers}

    def frozen(self) -> dict[str, Tensor]:
        """By their names in the model's state dict."""
        replica, rules = self.optimizer.replica, self._buffer_rules()
        replica.payload()
        enrolled = replica.synced.enrolled
        moving = {id(enrolled[slot]) for slot in replica.synced.moving()}
        return {
            name: each
            for name, each in self.model.state_dict(keep_vars=True).items()
            if isinstance(each, Tensor) and id(each) not in moving
            if is_frozen(each) or rules.get(id(each)) == "frozen"
        }

    def holds(self, saved: dict[str, Any], key: str) -> bool:
        """Whether the model has the very tensors that ``saved`` leaves to a file of their own."""
        own = self.model.state_dict(keep_vars=True)
        names = [n for n, each in saved.items() if each is None and isinstance(own.get(n), Tensor)]
        return key_of({name: own[name] for name in names}) == key

    def levels(self) -> dict[str, Any]:
        """For the manifest: those in force and, if they were changed, what the program gave."""
        levels = {"levels": self.optimizer.hierarchy.as_json()}
        changed = self.run.changed_at is not None
        return levels | {"given_levels": self.given_levels()} if changed else levels

    def given_levels(self) -> Any:
        return "auto" if self.run.given_hierarchy is None else self.run.given_hierarchy.as_json()

    def layout(self, changed: bool) -> str:
        """A digest of what else must be the same for this rank to take up its own file."""
        pieces = (piece_of(each) for each in self.model.state_dict().values() if is_dtensor(each))
        outer = [] if changed else self.run.outer_names()
        facts = outer, [(list(each.values.shape), each.offsets) for each in pieces]
        return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]

    def prepare(self, saved: dict[str, Any]) -> Callable[[], None]:
        """Check ``saved``, changing nothing, and return the function that loads it."""
        own, live = self.model.state_dict(), self.model.state_dict(keep_vars=True)
        given = _fitted(own, saved["model"], "the model", self._resizes_itself(saved["model"]))
        same_dtypes = all(
            getattr(given[key], "dtype", each.dtype) == each.dtype
            for key, each in own.items()
            if isinstance(each, Tensor)
        )
        quantised = {key: each for key, each in given.items() if isinstance(each, Parts)}
        for key, each in given.items():  # in place, which keeps its modules' versions
            if key in quantised or (each is None and isinstance(own[key], Tensor)):
                del own[key]
            else:
                own[key] = each
        outside = _fitted(self._outside, saved["outside"], "the optimizer, beside the model,")
        optimizer = self._fitted_optimizer(saved["optimizer"])

        @torch.no_grad()
        def apply() -> None:
            self.optimizer.load_state_dict(optimizer)
            if same_dtypes:
                self._restore_precision(optimizer["state"])
            self.model.load_state_dict(own, strict=len(own) == len(live))
            for key, each in quantised.items():
                copy_each(plain_parts(live[key]), each.values)
            for at, values in outside.items():
                self._outside[at].copy_(values)
            self.run.note_loaded()

        return apply

    def _buffer_rules(self) -> dict[int, str]:
        both = BufferRules(self.model, None), self.optimizer.replica.buffers
        return {id(each.tensor): each.rule for rules in both for each in rules}

    def _resizes_itself(self, saved: dict[str, Any]) -> Callable[[str], bool]:
        """Whether a copy of a buffer's module takes it in another shape, as an observer does."""

        def takes(key: str) -> bool:
            prefix = key[: key.rfind(".") + 1]
            own = {k.removeprefix(prefix): v for k, v in saved.items() if k.startswith(prefix)}
            try:
                self.model.get_buffer(key)
                copy.deepcopy(self.model.get_submodule(prefix[:-1])).load_state_dict(own)
            except (AttributeError, RuntimeError):
                return False
            return True

        return takes

    def _restore_precision(self, saved: dict[Any, Any]) -> None:
        """torch's loader rounds state to its parameter's dtype, which would spoil a master copy."""
        for at, parameter in enumerate(self._parameters):
            state = self.optimizer.state.get(parameter) or {}
            for key, value in saved.get(at, {}).items() if state else ():
                loaded = state.get(key)
                if isinstance(loaded, Tensor) and loaded.itemsize < getattr(value, "itemsize", 0):
                    state[key] = value.to(loaded.device)

    def _fitted_optimizer(self, saved: dict[str, Any]) -> dict[str, Any]:
        theirs = [len(group["params"]) for group in saved["param_groups"]]
        ours = [len(group["params"]) for group in self.optimizer.param_groups]
        if theirs != ours:
            raise CheckpointError(
                f"the checkpoint's optimizer has groups of {theirs} parameters, but this one {ours}"
            )
        if missing := self.optimizer.defaults.keys() - saved["param_groups"][0].keys():
            name = kind_of(self.optimizer.optimizer)
            if saved["kind"] != name:  # otherwise a newer torch has added settings
                raise CheckpointError(
                    f"the checkpoint is of {saved['kind']}, which lacks {name}'s {sorted(missing)}"
                )
        self.run.check_state(saved)

        def placed(at: int | str, state: Any) -> Any:
            like = self._parameters[at] if isinstance(at, int) else None
            place = functools.partial(_placed, like=like)
            return tree_map(place, state, is_leaf=lambda value: isinstance(value, Piece))

        state = {at: placed(at, each) for at, each in saved["state"].items()}
        return {key: value for key, value in saved.items() if key != "kind"} | {"state": state}


def _fitted(
    own: dict[Any, Any],
    saved: dict[Any, Any],
    owner: str,
    resizes: Callable[[str], bool] | None = None,
) -> dict[Any, Any]:
    for lacking, keys in (("the checkpoint", own.keys() - saved), (owner, saved.keys() - own)):
        if keys:
            raise CheckpointError(f"the tensors differ: {lacking} has no {sorted(keys)[:5]}")
    for key, tensor in own.items():
        if not isinstance(tensor, Tensor) or saved[key] is None:
            continue
        if _parts_of(saved[key]) != _parts_of(tensor):
            raise CheckpointError(
                f"{key} is quantised in one way here, and another in the checkpoint"
            )
        shape = tuple(getattr(saved[key], "shape", ()))
        if tuple(tensor.shape) != shape and not (resizes and resizes(key)):
            raise CheckpointError(
                f"{key} has shape {shape} in the checkpoint, but {tuple(tensor.shape)} here"
            )
    return {key: _placed(saved[key], tensor) for key, tensor in own.items()}


def _parts_of(value: Any) -> list[object]:
    if isinstance(value, Tensor) and inner_tensors(local_tensor(value)):
        value = Parts(plain_parts(value), [])
    return [(e.dtype, e.shape) for e in value.values] if isinstance(value, Parts) else []


def _placed(value: Any, like: Any) -> Any:
    """A DTensor, from this rank's piece or from the whole, where ``like`` is one."""
    if isinstance(value, Piece) and tuple(value.shape) != like.shape:
        return _with_own_placements(value, like)
    if isinstance(value, Piece):
        values = value.values
    elif is_dtensor(like) and isinstance(value, Tensor) and value.shape == like.shape:
        values = value[region(piece_of(like))]
    else:
        return value
    result = torch.empty_like(like, dtype=values.dtype, requires_grad=False)
    local_view(result).copy_(values)
    return result


def region(piece: Piece) -> tuple[slice, ...]:
    pairs = zip(piece.offsets, piece.values.shape, strict=True)
    return tuple(slice(start, start + size) for start, size in pairs)


def _with_own_placements(piece: Piece, like: Any) -> Tensor:
    """State such as Adafactor's, which has a shape of its own."""
    from torch.distributed.tensor import DTensor, Replicate, Shard

    placements = [Replicate() if dim is None else Shard(dim) for dim in piece.sharded]
    whole = torch.empty(piece.shape, device="meta")
    values = piece.values.to(like.device)
    return DTensor.from_local(
        values, like.device_mesh, placements, shape=whole.shape, stride=whole.stride()
    )
