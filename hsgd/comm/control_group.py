"""Control messages among all the ranks of a job: every worker, and every shard of each."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from hsgd.comm.connection import Connection
from hsgd.errors import SyncError


class ControlGroup:
    """Gathers and broadcasts among all ranks of a job, for checkpoints and for a site's leader.

    The ranks form a grid, with one connection along the workers and one along each dimension in
    which a worker is sharded. ``place`` is this rank's position in that grid: its worker's number,
    and then its rank in each dimension of shards.
    """

    def __init__(self, connections: Sequence[Connection], place: Sequence[int]) -> None:
        self._connections, self.place = connections, list(place)

    def gather(self, value: Any, what: str, step: int) -> list[Any]:
        """All-gather a JSON value from every rank, in the order of their places.

        It gathers along the workers, and then along each dimension of shards. ``what`` and ``step``
        name the operation if it fails.
        """
        known: list[Any] = [[self.place, value]]
        try:
            for connection in self._connections:
                with connection.guard(f"{what} at step {step}", step, None):
                    known = [entry for heard in connection.gather(known) for entry in heard]
        except SyncError:
            self.close(f"{what} failed")  # others may wait for us along another dimension
            raise
        by_rank = {tuple(place): theirs for place, theirs in known}
        return [by_rank[rank] for rank in sorted(by_rank)]

    def pass_down(self, tensors: Iterable[Tensor], what: str, step: int) -> None:
        """Overwrite contiguous CPU tensors with those of worker 0's rank for the same shard."""
        try:
            with self._connections[0].guard(f"{what} at step {step}", step, None):
                for tensor in tensors:
                    self._connections[0].pass_down(tensor.view(-1).view(torch.uint8))
        except SyncError:
            self.close(f"{what} failed")
            raise

    def close(self, reason: str = "close() was called") -> None:
        """Close all connections, which also releases any rank that waits for this one."""
        for connection in self._connections:
            connection.close(reason)
