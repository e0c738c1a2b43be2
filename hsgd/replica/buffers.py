"""What a round does with each of a model's buffers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor, nn

from hsgd._torch import buffers_of, spectral_norms, vectors_without_a_mean
from hsgd.replica.tensors import has_mean, is_quantised, local_view

BufferRule = Literal["mean", "first", "local", "frozen"]
_ITERATIONS, _STALE = 15, 1.02


class Buffer(NamedTuple):
    """One of a model's buffers, and what rounds do with it.

    Attributes:
        rule: one of ``payload.RULES`` if rounds combine it. Otherwise it is "local", "frozen", or
            "passing" for a buffer that is not part of the state dict.
    """

    name: str
    tensor: Tensor
    rule: str


class BufferRules:
    """Iterates over a model's buffers, and gives each its rule.

    ``chosen`` is the user's ``buffers`` argument. Its keys are shell patterns for a buffer's name
    or for the end of it, and the last one that matches counts.

    Attributes:
        masks: the names of buffers, such as attention masks, that start out non-finite and are so
            on purpose.
    """

    def __init__(self, model: nn.Module | None, chosen: Mapping[str, BufferRule] | None) -> None:
        if not isinstance(chosen, Mapping | None):
            raise TypeError(f"buffers must be a dict from names to rules, got {chosen!r}")
        self._model, self._chosen = model, dict(chosen or {})
        self._rules: dict[tuple[str, torch.dtype], str] = {}
        self.masks: set[str] = set()
        names = [] if model is None else [name for name, *_ in buffers_of(model)]
        for pattern, rule in self._chosen.items():
            if rule not in get_args(BufferRule):
                raise ValueError(f"a buffer's rule is one of {get_args(BufferRule)}, got {rule!r}")
            if not any(_matches(name, pattern) for name in names):
                raise ValueError(f"buffers: {pattern!r} matches none of model's, {names[:8]}")
        for _ in self:
            pass

    def __iter__(self) -> Iterator[Buffer]:
        """Look the buffers up anew each time, since users rebind them."""
        seen: set[int] = set()
        for name, module, own, persistent in () if self._model is None else buffers_of(self._model):
            tensor = getattr(module, own)
            if tensor.is_inference():  # nothing could write to it outside that mode
                with torch.inference_mode(False):
                    setattr(module, own, tensor := tensor.clone())
            if (name, tensor.dtype) not in self._rules:
                self._rules[name, tensor.dtype] = self._rule(name, module, own, persistent)
            rule = self._rules[name, tensor.dtype]
            if rule == "passing" or id(tensor) not in seen:
                masked = rule == "mean" and name in self.masks
                yield Buffer(name, tensor, "mean_with_infinities" if masked else rule)
                seen.update([id(tensor)] * (rule != "passing"))

    def remember_masks(self) -> None:
        """Note which buffers are non-finite at the start, so that they never count as broken."""
        floats = (buffer for buffer in self if buffer.rule != "passing" and has_mean(buffer.tensor))
        self.masks = {name for name, tensor, _ in floats if not local_view(tensor).isfinite().all()}

    def _rule(self, name: str, module: nn.Module, own: str, persistent: bool) -> str:
        tensor = getattr(module, own)
        chosen = [rule for pattern, rule in self._chosen.items() if _matches(name, pattern)]
        if chosen and chosen[-1] in ("local", "frozen"):
            return chosen[-1]
        if chosen and chosen[-1] == "mean" and not has_mean(tensor):
            raise ValueError(f"buffers: {name} is of {tensor.dtype} or quantised, and has no mean")
        if not chosen and (not persistent or is_quantised(tensor)):
            return "frozen" if persistent else "passing"
        if not has_mean(tensor):
            return "first"
        meaningless = chosen[-1] == "first" if chosen else own in vectors_without_a_mean(module)
        return "one" if meaningless else "mean"


def renew_spectral_norms(
    model: nn.Module, stacked: Callable[[Tensor], Tensor | None], rows: slice | Tensor = slice(None)
) -> None:
    """Recompute the singular vectors of the model's spectral norms after its weights were averaged.

    One worker's vectors may not suit the mean of the weights, and evaluation would then divide by
    too small a norm. ``stacked`` gives a tensor's values with a leading axis of workers, or
    ``None`` to leave that layer alone.
    """
    for *tensors, dim in spectral_norms(model).values():
        weight, u, v = map(stacked, tensors)
        if weight is not None and u is not None and v is not None:
            u[rows], v[rows] = singular_vectors(weight[rows], u[rows], v[rows], dim)


def singular_vectors(weight: Tensor, u: Tensor, v: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Return each worker's leading singular vectors, by the power method from ``u`` and ``v``.

    Vectors that are about right already stay as they are.
    """
    with torch.autocast(weight.device.type, enabled=False):
        wide = torch.promote_types(weight.dtype, torch.float32)
        matrix = weight.movedim(dim + 1, 1).flatten(2).to(wide)
        left, right = u.unsqueeze(2).to(wide), v.unsqueeze(2).to(wide)
        before = (left.mH @ matrix @ right).real
        for _ in range(_ITERATIONS):
            left = nn.functional.normalize(matrix @ right, dim=1)
            right = nn.functional.normalize(matrix.mH @ left, dim=1)
        stale = ((left.mH @ matrix @ right).real > _STALE * before)[:, 0]
    return torch.where(stale, left[..., 0].to(u), u), torch.where(stale, right[..., 0].to(v), v)


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"*.{pattern}")
