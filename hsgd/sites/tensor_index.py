"""A rank's tensors, by the names and boxes under which all sites know them."""

from __future__ import annotations

import zlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from hsgd._torch import corner_of
from hsgd.comm.store.documents import TensorFacts
from hsgd.replica.payload import RULES
from hsgd.replica.rank import RankReplica
from hsgd.replica.tensors import (
    as_real,
    checksum_of,
    is_dtensor,
    is_quantised,
    local_view,
    plain_parts,
)
from hsgd.sites.tensor_io import ShardBox, name_of


class TensorIndex:
    """Names this rank's tensors as every site does, whatever wraps or shards the model.

    Attributes:
        parameters: the names of the synced parameters, by slot.
        buffers: by name, the rule of each buffer that rounds combine.
    """

    def __init__(self, replica: RankReplica) -> None:
        self._replica, self._ranks = replica, [each.rank() for each in replica.shard_groups()]
        self._tensors = {_bare(n): each for n, each in replica.everything(passing=False).items()}
        names = {id(each): name for name, each in self._tensors.items()}
        self.parameters = [names[id(each)] for each in replica.synced.enrolled]
        self.buffers = {
            _bare(each.name): each.rule for each in replica.buffers if each.rule in RULES
        }
        splits = replica.splits_of([*self._tensors.values()])
        self._splits = dict(zip(self._tensors, splits, strict=True))
        for name, each in self._tensors.items():
            if is_quantised(each) and (is_dtensor(each) or name in self.buffers):
                raise ValueError(
                    f"{name} is quantised, and so across sites must be whole and frozen"
                )

    @property
    def is_sharded(self) -> bool:
        """Whether this rank's worker is spread over several ranks."""
        return bool(self._ranks)

    def box(self, name: str, dtype: torch.dtype | None = None) -> ShardBox:
        """Describe this rank's part of a tensor, as real numbers of its own or this dtype."""
        tensor = self._tensors[name]
        local, pair = as_real(local_view(tensor)), (2,) * tensor.is_complex()
        corner = corner_of(tensor) if is_dtensor(tensor) else (0,) * tensor.dim()
        copies = (r for r, dim in zip(self._ranks, self._splits[name], strict=True) if dim is None)
        whole, corner = (*tensor.shape, *pair), corner + (0,) * len(pair)
        return ShardBox(name, whole, corner, (*local.shape,), dtype or local.dtype, not any(copies))

    def layout(self) -> int:
        """Take a checksum of how the parameters are sharded."""
        boxes = [self.box(name).shape for name in self.parameters]
        return zlib.crc32(repr([boxes, [e.size() for e in self._replica.shard_groups()]]).encode())

    def buffer_named(self, key: str) -> str:
        """Find a buffer's name from its key in a ``Payload``."""
        return _bare(key.partition("/")[2])

    def base(self) -> Iterator[tuple[str, ShardBox, Tensor]]:
        """Yield the plain parts that hold this rank's values of each tensor that never travels."""
        travelling = {*self.parameters, *self.buffers}
        for name, tensor in (each for each in self._tensors.items() if each[0] not in travelling):
            if not is_quantised(tensor):
                yield name, self.box(name), as_real(local_view(tensor))
            for at, part in enumerate(plain_parts(tensor) if is_quantised(tensor) else ()):
                yield name, ShardBox.all_of(f"{name}/{at}", part.shape, part.dtype), part

    def facts(self, places: dict[str, tuple[int, int, bool]]) -> list[TensorFacts]:
        """Describe all tensors, given each parameter's ``TensorFacts.place``.

        Collective over a worker's shards, which join each frozen tensor for its checksum.
        """
        keys, model = defaultdict(list), self._replica.model
        for key, each in model.state_dict(keep_vars=True).items() if model is not None else ():
            keys[id(each)].append(key)
        roles = dict.fromkeys(self.parameters, "parameter") | self.buffers
        found = []
        for name in [*self.parameters, *sorted(self._tensors.keys() - set(self.parameters))]:
            tensor: Any = self._tensors[name]
            role, crc = roles.get(name, "base"), 0
            if role == "base":
                crc = checksum_of(tensor.detach().full_tensor() if is_dtensor(tensor) else tensor)
            dtype = "quantised " * is_quantised(tensor) + name_of(tensor.dtype)
            own = keys[id(tensor)] or [name] * (model is None)
            found.append(
                TensorFacts(name, role, (*tensor.shape,), dtype, places.get(name), own, crc)
            )
        return found


def _bare(name: str) -> str:
    """One site may compile its model, or put it in DDP, and another not."""
    return name.replace("_orig_mod.", "").removeprefix("module.")
