"""Nested values as JSON and a table of tensors. Only the types named here can ever be built."""

from __future__ import annotations

import base64
import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hsgd._torch import corner_of, inner_tensors, local_tensor
from hsgd.replica.tensors import as_real, is_dtensor, local_view, plain_parts


class Piece(NamedTuple):
    """One rank's part of a DTensor.

    Attributes:
        sharded: for each dimension of the mesh, the dimension that it shards, if any.
    """

    values: Tensor
    shape: list[int]
    offsets: list[int]
    sharded: list[int | None]


class Parts(NamedTuple):
    """A quantised tensor's plain parts. They mean something only inside one that is like it."""

    values: list[Tensor]
    shape: list[int]


_MAPPINGS: dict[str, Any] = {"counter": Counter, "ordered": OrderedDict, "dict": dict}
_COLLECTIONS: dict[str, Any] = {"size": torch.Size, "tuple": tuple, "set": set}


class Packer:
    """Copies the tensors to host memory, so that training may go on while they are written."""

    def __init__(self, copies: bool = True) -> None:
        self._copies = copies
        self.tensors: dict[str, Tensor] = {}
        # Each entry holds its tensor, so that no other can come to lie at the same address.
        self._seen: dict[object, tuple[str, Tensor]] = {}

    def pack(self, value: Any, path: str) -> Any:
        if isinstance(value, Tensor):
            return self._pack_tensor(value, path)
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
            native = np.array(value, value.dtype.newbyteorder("="), order="C")
            kind = "array" if isinstance(value, np.ndarray) else "scalar"
            return {kind: self._pack_tensor(torch.from_numpy(native), path)}
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": str(value)}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, bytes):
            return {"bytes": base64.b64encode(value).decode()}
        if isinstance(value, Path):
            return {"path": str(value)}
        if isinstance(value, Parts):
            return {"parts": self.pack(list(value), path)}
        if isinstance(value, Mapping):
            kind = next((name for name, t in _MAPPINGS.items() if isinstance(value, t)), "dict")
            pairs = value.items()
            return {kind: [[self.pack(k, path), self.pack(v, f"{path}/{k}")] for k, v in pairs]}
        if isinstance(value, list | tuple | set):
            items = [self.pack(each, f"{path}/{at}") for at, each in enumerate(value)]
            tagged = ({name: items} for name, t in _COLLECTIONS.items() if isinstance(value, t))
            return next(tagged, items)
        raise TypeError(
            f"{path} is a {type(value).__name__}, but a checkpoint holds only tensors, arrays, "
            "numbers, strings, bytes, paths and containers of them, such as a state_dict()"
        )

    def _pack_tensor(self, tensor: Tensor, path: str) -> Any:
        if is_dtensor(tensor) and path.startswith("extra"):
            raise TypeError(f"{path} is a DTensor, whose mesh cannot be saved: give its to_local()")
        if inner_tensors(local_tensor(tensor)):
            return {"parts": self.pack([plain_parts(tensor), list(tensor.shape)], path)}
        if is_dtensor(tensor):
            return {"piece": self.pack(list(piece_of(tensor)), path)}
        if tensor.is_sparse:
            return {"sparse": [self._pack_tensor(tensor.to_dense(), path), tensor.sparse_dim()]}
        values = as_real(local_view(tensor).resolve_conj())
        place = values.device, values.data_ptr(), values.dtype, values.shape, values.stride()
        if place not in self._seen:  # tied weights are stored once
            name = f"{path}#{len(self.tensors)}" if path in self.tensors else path
            self.tensors[name] = values.to(
                "cpu", memory_format=torch.contiguous_format, copy=self._copies
            )
            self._seen[place] = name, values
        return {"complex" if tensor.is_complex() else "tensor": self._seen[place][0]}


def unpack(node: Any, read: Callable[[str], Tensor]) -> Any:
    if isinstance(node, list):
        return [unpack(each, read) for each in node]
    if not isinstance(node, dict):
        return node
    ((kind, content),) = node.items()
    content = unpack(content, read)
    if kind in _MAPPINGS:
        return _MAPPINGS[kind](dict(content))
    builders: dict[str, Callable[[Any], Any]] = _COLLECTIONS | {
        "tensor": read,
        "complex": lambda name: torch.view_as_complex(read(name)),
        "sparse": lambda parts: parts[0].to_sparse(parts[1]),
        "piece": Piece._make,
        "parts": Parts._make,
        "array": Tensor.numpy,
        "scalar": lambda tensor: tensor.numpy()[()],
        "float": float,
        "bytes": base64.b64decode,
        "path": Path,
    }
    return builders[kind](content)


def piece_of(tensor: Any) -> Piece:
    sharded = [getattr(placement, "dim", None) for placement in tensor.placements]
    return Piece(local_view(tensor), list(tensor.shape), list(corner_of(tensor)), sharded)
