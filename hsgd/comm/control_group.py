"""All the ranks of a job, over connections of their own: every worker, and every shard of each."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from hsgd.comm.connection import Connection
from hsgd.errors import SyncError


class ControlGroup:
    def __init__(self, connections: Sequence[Connection], place: Sequence[int]) -> None:
        """``place`` is the worker's number, and then the rank's in each dimension of shards."""
        self._connections, self.place = connections, list(place)

    def gather(self, value: Any, what: str, step: int) -> list[Any]:
        """Every rank's JSON ``value``: along the workers, and then along each dimension."""
        known: list[Any] = [[self.place, value]]
        try:
            for connection in self._connections:
                with connection.guard(f"{what} at step {step}", step, None):
                    known = [each for heard in connection.gather(known) for each in heard]
        except SyncError:
            self.close(f"{what} failed")  # others may wait for us along another dimension
            raise
        by_rank = {tuple(place): each for place, each in known}
        return [by_rank[rank] for rank in sorted(by_rank)]

    def pass_down(self, tensors: Iterable[Tensor], what: str, step: int) -> None:
        """Fill contiguous CPU tensors with those of worker 0's rank for the same shard."""
        try:
            with self._connections[0].guard(f"{what} at step {step}", step, None):
                for each in tensors:
                    self._connections[0].pass_down(each.view(-1).view(torch.uint8))
        except SyncError:
            self.close(f"{what} failed")
            raise

    def close(self, reason: str = "close() was called") -> None:
        for connection in self._connections:
            connection.close(reason)
