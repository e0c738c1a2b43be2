"""Which channels belong to which partition, and which partitions to which rank."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from hsgd._torch import backends_of
from hsgd.errors import require_int

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


def even_sizes(total: int, parts: int) -> list[int]:
    return [total // parts + (part < total % parts) for part in range(parts)]


class ChannelLayout:
    """Partitions are runs of channels whose sizes differ by at most one.

    A rank takes ceil(partitions / ranks) of them, as torch shards any tensor, so the last ranks
    may get fewer or none. Weights that belong to partitions are DTensors sharded along that axis:
    their whole shape is the same on any number of ranks.
    """

    def __init__(
        self, channels: int, partitions: int, process_group: dist.ProcessGroup | DeviceMesh | None
    ) -> None:
        self.channels = require_int("channels", channels, 1)
        self.partitions = require_int("partitions", partitions, 1)
        if partitions > channels:
            raise ValueError(f"cannot make {partitions} partitions of {channels} channels")
        self.mesh = _as_mesh(process_group)
        rank, self.ranks = (self.mesh.get_local_rank(), self.mesh.size()) if self.mesh else (0, 1)
        if self.ranks > partitions:
            raise ValueError(
                f"{self.ranks} ranks need at least {self.ranks} partitions, got {partitions}"
            )
        self.per_rank = math.ceil(partitions / self.ranks)
        self.local_partitions = range(partitions)[rank * self.per_rank : (rank + 1) * self.per_rank]
        sizes = even_sizes(channels, partitions)
        self.widest = sizes[0]
        self.local_sizes = [sizes[partition] for partition in self.local_partitions]
        self._starts = [0, *accumulate(sizes)]
        own = self.local_partitions
        self.local_channels = slice(self._starts[own.start], self._starts[own.stop])

    @property
    def group(self) -> dist.ProcessGroup | None:
        return None if self.mesh is None else self.mesh.get_group()

    def by_partition(self, shape: Sequence[int], draw: Callable[[int], Tensor]) -> nn.Parameter:
        """A parameter of shape (partitions, *shape), of which only our part is ever made."""
        local = torch.empty(len(self.local_partitions), *shape)
        for row, partition in zip(local, self.local_partitions, strict=True):
            row.copy_(draw(partition))
        if self.mesh is None:
            return nn.Parameter(local)
        from torch.distributed.tensor import DTensor, Shard

        whole = torch.empty(self.partitions, *shape, device="meta")
        sharded = DTensor.from_local(
            local, self.mesh, [Shard(0)], shape=whole.shape, stride=whole.stride()
        )
        return nn.Parameter(sharded)

    def by_channel(self, shape: Sequence[int], draw: Callable[[int], Tensor]) -> nn.Parameter:
        """Shape (partitions, widest, *shape). A narrower partition leaves its last row unused."""

        def partition_rows(partition: int) -> Tensor:
            rows = [draw(channel) for channel in range(*self._starts[partition : partition + 2])]
            return torch.stack(rows + [torch.zeros_like(rows[0])] * (self.widest - len(rows)))

        return self.by_partition((self.widest, *shape), partition_rows)

    def own_channels(self, parameter: Tensor) -> Tensor:
        """This rank's rows of a ``by_channel`` parameter, as (local channels, *shape)."""
        rows = local(parameter)
        if all(size == self.widest for size in self.local_sizes):
            return rows.flatten(0, 1)
        return torch.cat([part[:size] for part, size in zip(rows, self.local_sizes, strict=True)])


class Draws:
    """Initial values by name, from one draw on the global generator.

    So every rank leaves that generator in the same state, yet makes only its own weights.
    """

    def __init__(self) -> None:
        self._seed = int(torch.randint(2**31, (), device="cpu"))

    def uniform(self, bound: float, shape: Sequence[int], *name: object) -> Tensor:
        seed = self._seed + zlib.crc32(repr(name).encode())
        generator = torch.Generator().manual_seed(seed)
        return torch.empty(tuple(shape), device="cpu").uniform_(-bound, bound, generator=generator)


def local(parameter: Tensor) -> Tensor:
    return parameter.to_local() if hasattr(parameter, "to_local") else parameter


def _as_mesh(process_group: Any) -> DeviceMesh | None:
    if process_group is None:
        return None
    from torch.distributed.device_mesh import DeviceMesh

    if isinstance(process_group, dist.ProcessGroup):
        own = (kind for kind, name in backends_of(process_group).items() if name != "gloo")
        device = next((kind for kind in own if kind != "cpu"), "cpu")
        process_group = DeviceMesh.from_group(process_group, device)
    if not isinstance(process_group, DeviceMesh) or process_group.ndim != 1:
        raise TypeError(
            f"process_group must be a ProcessGroup or a 1-D DeviceMesh, got {process_group!r}"
        )
    return process_group if process_group.size() > 1 else None
