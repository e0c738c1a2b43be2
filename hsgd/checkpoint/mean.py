"""The mean of a checkpoint's workers, or their median where the levels had an aggregate."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hsgd.checkpoint import folder
from hsgd.checkpoint.state import region
from hsgd.checkpoint.tree import Piece
from hsgd.errors import CheckpointError
from hsgd.replica.buffers import singular_vectors
from hsgd.replica.tensors import as_real, has_mean
from hsgd.rules.aggregate import aggregated, first_in_line, magnitudes, median
from hsgd.rules.mean import MEAN

_BLOCK = 2**18
State = dict[str, Any]


def mean_of(path: Path, manifest: folder.Manifest, *parts: str) -> State:
    """Whole tensors. Other values, and the "extra", are the first worker's.

    Workers with non-finite weights are left out, and so is state that not all of the rest hold.
    A level that had an aggregate gives the median of its children.
    """
    broken = {entry["worker"] for entry in manifest["files"].values() if not entry["finite"]}
    workers = [worker for worker in range(len(manifest["weights"])) if worker not in broken]
    if not workers:
        raise CheckpointError(f"every worker in {path} has non-finite weights")
    reader = _Reader(path, manifest, parts)
    mean = reader.combined(manifest["levels"], workers, mapped=False)
    if reader.lacks_code:
        warnings.warn(
            f"{path} was saved under an aggregate of your own, whose code a checkpoint does not "
            "hold. Its children differ, so their median stands in for it, which one of two "
            "children can spoil. For your function's result, save after synchronize()",
            stacklevel=3,
        )
    model = mean["model"]
    for name, u, v, dim in mean.get("buffers", {}).get("spectral", ()):
        vectors = singular_vectors(model[name][None], model[u][None], model[v][None], dim)
        model[u], model[v] = (each[0] for each in vectors)
    return mean


class _Reader:
    """Combines these ``parts`` of the workers' states, as the saved levels would.

    Attributes:
        lacks_code: whether the median has stood in for a user's aggregate, on models that differ.
    """

    def __init__(self, path: Path, manifest: folder.Manifest, parts: Sequence[str]) -> None:
        self._path, self._manifest, self._parts = path, manifest, parts
        self.lacks_code = False

    def combined(self, levels: Sequence[State], workers: list[int], mapped: bool) -> State:
        """Combine the members of one group of the last of ``levels``.

        If the result is only to be read, a lone worker's may be ``mapped`` from its files.
        """
        weights, aggregates = self._manifest["weights"], [_aggregate_of(own) for own in levels]
        if len(workers) == 1 or not any(aggregates):
            states = self._states(workers, mapped and len(workers) == 1)
            return _weighted_mean(states, [weights[worker] for worker in workers])
        *inner, _ = levels
        groups = inner[-1]["groups"] if inner else [[worker] for worker in workers]
        children = sorted(filter(None, (sorted({*group} & {*workers}) for group in groups)))
        if len(children) == 1:
            return self.combined(inner, workers, mapped)
        states = (self.combined(inner, child, bool(aggregates[-1])) for child in children)
        if not aggregates[-1]:
            return _weighted_mean(states, [sum(weights[w] for w in child) for child in children])
        return self._median_of(list(states), stands_in=aggregates[-1] != "median")

    def _states(self, workers: list[int], maps_first: bool) -> Iterator[State]:
        """Read each worker's state. A frozen tensor that equals the first's is ``None``."""
        path, manifest, files = self._path, self._manifest, self._manifest["files"]
        first_keys: list[str | None] | None = None
        for worker in workers:
            names = [name for name, entry in files.items() if entry["worker"] == worker]
            # Only what is kept is copied: the other workers' files are mapped, and read as needed.
            mapped = maps_first or first_keys is not None
            shards = [
                folder.read_state(path, name, manifest, *self._parts, mapped=mapped)
                for name in names
            ]
            keys = [files[name].get("frozen", {}).get("key") for name in names]
            if keys != first_keys:
                for name, shard in zip(names, shards, strict=True):
                    shard["model"].update(folder.read_frozen(path, name, manifest, mapped))
            first_keys = keys if first_keys is None else first_keys
            yield _whole(shards)

    def _median_of(self, children: list[State], stands_in: bool) -> State:
        def median_of(values: list[Any], is_model: bool) -> Any:
            first = values[0]
            if all(isinstance(value, dict) for value in values):
                held = [key for key in first if all(key in value for value in values)]
                pairs = ((key, median_of([own[key] for own in values], is_model)) for key in held)
                return type(first)(pairs)
            alike = all(_is_averaged(value) and value.shape == first.shape for value in values)
            if not alike or all(torch.equal(first, value) for value in values[1:]):
                return copy.deepcopy(first)
            self.lacks_code |= stands_in and is_model
            rows = [as_real(value).reshape(1, -1) for value in values]
            result = torch.empty(first.shape, dtype=first.dtype, device="cpu")
            shares = [1 / len(rows)] * len(rows)
            as_real(result).view(1, -1).copy_(aggregated(median, rows, shares))
            return result

        models, names = [child["model"] for child in children], _copied(children[0])
        sizes = [magnitudes([as_real(model[name]) for name in names]) for model in models if names]
        giver = models[first_in_line(sizes)]
        for model in models:
            model.update({name: giver[name] for name in names})
        result = {}
        for part in children[0]:
            voters = children[:1] if part == "extra" else children
            result[part] = median_of([child[part] for child in voters], part == "model")
        return result


def _weighted_mean(states: Iterator[State], weights: Sequence[float]) -> State:
    """Hold only the mean so far, which begins as the first state, and one other state."""
    mean, total = next(states), weights[0]
    if len(weights) == 1:
        return mean
    dtypes = _dtypes_of(mean)
    names_to_keep = mean.get("buffers", {}).get("first", ())
    unaveraged = {name: copy.deepcopy(mean["model"][name]) for name in names_to_keep}
    variances = mean.get("buffers", {}).get("variances", {})
    for weight in weights[1:]:
        own, total = next(states), total + weight
        spreads = _spreads(mean["model"], own["model"], variances, weight / total)
        for part in mean.keys() & own.keys() - {"extra"}:
            mean[part] = _towards(mean[part], own[part], weight / total)
        for name, spread in spreads.items():
            mean["model"][name] += spread
        del own
    _in_dtypes(mean, dtypes)["model"].update(unaveraged)
    return mean


def _spreads(left: State, right: State, means: dict[str, str], share: float) -> State:
    """Find what each variance gains, as two sets of data with these means are pooled."""
    return {
        name: share * (1 - share) * (left[mean] - right[mean]).square()
        for name, mean in means.items()
        if all(_is_averaged(own.get(key)) for own in (left, right) for key in (name, mean))
        if left[name].shape == left[mean].shape == right[mean].shape
    }


def _aggregate_of(stored_level: State) -> str | bool | None:
    """A user's function is stored as ``True``."""
    return stored_level["options"].get("aggregate")


def _copied(state: State) -> list[str]:
    """Name the model's tensors that are taken from one worker."""
    chosen = state.get("buffers", {}).get("first", ())
    dense = {k: v for k, v in state["model"].items() if isinstance(v, Tensor) and not v.is_sparse}
    return [name for name, values in dense.items() if name in chosen or not has_mean(values)]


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
