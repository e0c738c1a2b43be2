"""The weighted mean of a checkpoint's workers, read one worker at a time."""

from __future__ import annotations

import copy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hsgd.checkpoint import folder
from hsgd.checkpoint.state import region
from hsgd.checkpoint.tree import Piece
from hsgd.errors import CheckpointError
from hsgd.replica.buffers import singular_vectors
from hsgd.replica.tensors import has_mean
from hsgd.rules.mean import MEAN

_BLOCK = 2**18


def mean_of(path: Path, manifest: folder.Manifest, *parts: str) -> dict[str, Any]:
    """Whole tensors. Other values, and the "extra", are the first worker's.

    Workers with non-finite weights are left out, and so is state that not all of the rest hold.
    """
    files = manifest["files"]
    broken = {entry["worker"] for entry in files.values() if not entry["finite"]}
    mean: dict[str, Any] | None = None
    total, first_keys = 0.0, list[str | None]()
    for worker, weight in enumerate(manifest["weights"]):
        if worker in broken:
            continue
        names = [name for name, entry in files.items() if entry["worker"] == worker]
        # Only what is kept is copied: the other workers' files are mapped, and read as needed.
        mapped, total = mean is not None, total + weight
        shards = [folder.read_state(path, each, manifest, *parts, mapped=mapped) for each in names]
        keys = [files[name].get("frozen", {}).get("key") for name in names]
        if mean is None or keys != first_keys:  # what equals the first's has the same mean
            for name, shard in zip(names, shards, strict=True):
                shard["model"].update(folder.read_frozen(path, name, manifest, mapped))
        own = _whole(shards)
        del shards
        if mean is None:
            mean, first_keys, rules = own, keys, own.get("buffers", {})
            dtypes = _dtypes_of(mean)
            names_to_keep = rules.get("first", ())
            unaveraged = {name: copy.deepcopy(mean["model"][name]) for name in names_to_keep}
        else:
            for part in mean.keys() & own.keys() - {"extra"}:
                mean[part] = _towards(mean[part], own[part], weight / total)
        del own
    if mean is None:
        raise CheckpointError(f"every worker in {path} has non-finite weights")
    model = _in_dtypes(mean, dtypes)["model"]
    model.update(unaveraged)
    for name, u, v, dim in rules.get("spectral", ()):
        vectors = singular_vectors(model[name][None], model[u][None], model[v][None], dim)
        model[u], model[v] = (each[0] for each in vectors)
    return mean


def _whole(shards: list[Any]) -> Any:
    first = shards[0]
    if isinstance(first, Piece):
        whole = first.values.new_zeros(first.shape)
        for piece in (each for each in shards if each.values.numel()):
            whole[region(piece)] = piece.values
        return whole
    if isinstance(first, dict) and first and all(isinstance(each, dict) for each in shards):
        merged = {key: _whole([s.pop(key) for s in shards if key in s]) for key in list(first)}
        return type(first)(merged)
    return first


def _towards(mean: Any, other: Any, share: float) -> Any:
    """In place, but for a tensor that must first be widened."""
    if isinstance(mean, dict) and isinstance(other, dict):
        for key in list(mean):
            if key in other:
                mean[key] = _towards(mean[key], other[key], share)
            else:
                del mean[key]
    elif _is_averaged(mean) and _is_averaged(other) and mean.shape == other.shape:
        mean = mean if mean.itemsize >= 4 else mean.float()
        blocks = mean.view(-1).split(_BLOCK), other.reshape(-1).split(_BLOCK)
        for ours, stored in zip(*blocks, strict=True):
            theirs = stored.to(ours.dtype)
            blended = MEAN.blend(ours, theirs, share, torch.empty_like(ours))
            # Equal values stay, also infinite ones in a mask.
            ours.copy_(torch.where(ours == theirs, ours, blended))
    return mean


def _dtypes_of(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _dtypes_of(value) for key, value in state.items()}
    return state.dtype if _is_averaged(state) else None


def _in_dtypes(mean: Any, dtypes: Any) -> Any:
    if isinstance(mean, dict):
        for key in mean:
            mean[key] = _in_dtypes(mean[key], dtypes[key])
        return mean
    return mean if dtypes is None else mean.to(dtypes)


def _is_averaged(value: Any) -> bool:
    dense = isinstance(value, Tensor) and not value.is_sparse
    return dense and has_mean(value)
