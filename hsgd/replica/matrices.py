"""Finding a model's hidden matrices, which are the parameters that a flat spectrum applies to."""

from __future__ import annotations

from collections.abc import Sequence
from fnmatch import fnmatchcase

from torch import Tensor, nn

from hsgd._torch import Convolution


def hidden_matrices(
    model: nn.Module | None, listed: Sequence[Tensor], patterns: Sequence[str] | None = None
) -> list[Tensor]:
    """Return the weights that map one hidden layer to another, or those that ``patterns`` name.

    Tables of embeddings and the first and last layers are left out. Their rows belong to single
    inputs or outputs, and a flat spectrum would mix them. With no ``model``, it goes by the shapes
    of the ``listed`` parameters.
    """
    if patterns is not None:
        return _matching(model, patterns)
    if model is None:
        layers = [(weight, weight.dim() in (2, 4)) for weight in listed if weight.dim() > 1]
    else:
        tables = nn.Embedding, nn.EmbeddingBag
        looked_up = {id(table.weight) for table in model.modules() if isinstance(table, tables)}
        layers = [
            (weight, id(weight) not in looked_up and getattr(module, "groups", 1) == 1)
            for module in model.modules()
            for name, weight in module.named_parameters(recurse=False)
            if "weight" in name and "Norm" not in type(module).__name__
            if weight.dim() == 2 or (weight.dim() > 2 and isinstance(module, Convolution))
        ]
    ends = {id(weight) for weight, _ in layers[:1] + layers[-1:]}
    inner = [weight for weight, fit in layers if fit and id(weight) not in ends]
    return [weight for weight in inner if not weight.is_complex()]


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
