"""What a planner must know of a model and its optimizer, besides their size."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import optim

from hsgd.replica.base import Replicas
from hsgd.replica.matrices import hidden_matrices
from hsgd.replica.several import members_of


def traits_of(replicas: Replicas) -> dict[str, Any]:
    """Those arguments of ``Workload``. They are of whole tensors, and so the same on all shards."""
    found = hidden_matrices(replicas.model, replicas.listed())
    hidden, enrolled = {id(replicas.holder_of(each)) for each in found}, replicas.synced.enrolled
    sizes = [each.numel() // len(replicas.view(each)) for each in enrolled]
    inside = sum(size for size, each in zip(sizes, enrolled, strict=True) if id(each) in hidden)
    inner = _kind_of(members_of(replicas.learners()[0].optimizer))
    modules = () if replicas.model is None else replicas.model.modules()
    return {
        "inner": inner,
        "tensors": sizes,
        "matrices": inside / max(sum(sizes), 1),
        "batch_norm": any("BatchNorm" in type(each).__name__ for each in modules),
    }


def _kind_of(optimizers: Sequence[optim.Optimizer]) -> str:
    """Adam's relatives, such as 8-bit ones, go by their names."""
    names = [" ".join(kind.__name__ for kind in type(each).__mro__) for each in optimizers]
    if any("Muon" in each for each in names):
        return "muon"
    return "adam" if all("Adam" in e and "ScheduleFree" not in e for e in names) else "other"
