"""Finding a model's hidden matrices, which are the parameters that a flat spectrum applies to."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import takewhile
from typing import NamedTuple

from torch import Tensor, nn

from hsgd._torch import Convolution

_HEAD = re.compile(r"(^|_)heads?($|_)")


def hidden_matrices(
    model: nn.Module | None, listed: Sequence[Tensor], patterns: Sequence[str] | None = None
) -> list[Tensor]:
    """Return the weights that map one hidden layer to another, or those that ``patterns`` name.

    Tables of embeddings, input layers and output heads are left out. Their rows or columns belong
    to single inputs or outputs, and a flat spectrum would mix them. With no ``model``, it goes by
    the shapes of the ``listed`` parameters.
    """
    inner = inner_matrices(model, listed, patterns)
    if patterns is not None:
        return inner
    layers = [weight for weight, _ in _layers(model, listed)]
    branches = [_Branch("", None, [weight]) for weight in layers]
    ends = set(map(id, _ends_of(branches if model is None else _branches_of(model), True)))
    return [weight for weight in inner if id(weight) not in ends]


def inner_matrices(
    model: nn.Module | None, listed: Sequence[Tensor], patterns: Sequence[str] | None = None
) -> list[Tensor]:
    """Do the same, as if the model had only one input layer and one head."""
    if patterns is not None:
        return _matching(model, patterns)
    layers = _layers(model, listed)
    ends = {id(weight) for weight, _ in layers[:1] + layers[-1:]}
    inner = [weight for weight, fit in layers if fit and id(weight) not in ends]
    return [weight for weight in inner if not weight.is_complex()]


def _layers(model: nn.Module | None, listed: Sequence[Tensor] = ()) -> list[tuple[Tensor, bool]]:
    """List each layer's weight, and whether its kind can be flattened."""
    if model is None:
        return [(weight, weight.dim() in (2, 4)) for weight in listed if weight.dim() > 1]
    tables = nn.Embedding, nn.EmbeddingBag
    looked_up = {id(table.weight) for table in model.modules() if isinstance(table, tables)}
    return [
        (weight, id(weight) not in looked_up and getattr(module, "groups", 1) == 1)
        for module in model.modules()
        for name, weight in module.named_parameters(recurse=False)
        if "weight" in name and "Norm" not in type(module).__name__
        if weight.dim() == 2 or (weight.dim() > 2 and isinstance(module, Convolution))
    ]


class _Branch(NamedTuple):
    """One of a module's children, with the weights of its layers."""

    name: str
    module: nn.Module | None
    weights: list[Tensor]


def _branches_of(module: nn.Module) -> list[_Branch]:
    children = module.named_children()
    found = (_Branch(name, child, _first_weights(child)) for name, child in children)
    return [branch for branch in found if branch.weights]


def _first_weights(module: nn.Module) -> list[Tensor]:
    """A layer's further matrices, such as low-rank factors, do not tell its widths."""
    weights = {id(weight) for weight, _ in _layers(module)}
    own = ([w for w in e.parameters(recurse=False) if id(w) in weights] for e in module.modules())
    return [found[0] for found in own if found]


def _ends_of(branches: Sequence[_Branch], has_input: bool) -> Iterator[Tensor]:
    """Yield the outer layers of the branches that lie side by side at a module's end.

    An earlier branch is a head beside the last if it reads the same width, and either gives another
    one or is called a head. If all are, and the module ``has_input``, each has an input layer too.
    """

    def is_beside_last(branch: _Branch) -> bool:
        width = branches[-1].weights[0].shape[1]
        cannot_feed = len(branch.weights[-1]) != width or _HEAD.search(branch.name)
        return branch.weights[0].shape[1] == width and bool(cannot_feed)

    heads = [*branches[-1:], *takewhile(is_beside_last, reversed(branches[:-1]))]
    has_input = has_input and len(heads) == len(branches)
    for head in heads:
        yield from [head.weights[-1], *head.weights[:has_input]]
        if head.module is not None:
            yield from _ends_of(_branches_of(head.module), has_input)


def _matching(model: nn.Module | None, patterns: Sequence[str]) -> list[Tensor]:
    if model is None:
        raise ValueError("FlatSpectrum(matrices=...) goes by names, and so needs model=")
    named = {
        name.replace("_orig_mod.", ""): parameter
        for name, parameter in model.named_parameters()
        if parameter.dim() > 1 and not parameter.is_complex()
    }
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in named):
            raise ValueError(f"matrices: {pattern!r} matches none of model's, {list(named)[:8]}")
    return [named[name] for name in named if any(fnmatchcase(name, p) for p in patterns)]
