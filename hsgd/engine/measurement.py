"""The collectives with which an observer measures something over all of a job's workers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hsgd.comm.handshake import Header
from hsgd.engine import tasks
from hsgd.engine.context import Context
from hsgd.errors import SyncError
from hsgd.replica.chunks import Rows
from hsgd.replica.payload import Payload


class Measurement:
    """One occasion on which all workers compare figures. Constructing it is their handshake.

    Attributes:
        anyone_finished: whether a worker has said that it is out of data.
    """

    def __init__(self, context: Context, header: Header) -> None:
        self._context, self._comm = context, context.comm
        self._everyone = self._comm.hierarchy.everyone
        self.anyone_finished = bool(self._comm.handshake([self._everyone], header).finished_after)

    def average(self, level: int, values: Tensor) -> None:
        """Average in place inside each group of ``level``. There is a row for each local worker."""
        comm = self._comm
        groups = comm.hierarchy.groups_with(comm.local_workers, level)
        if any(len(group.workers) > 1 for group in groups):
            comm.stream(tasks.plain(comm, groups, Payload([values]), Rows(range(len(values)))))

    def gather(self, rows: Tensor) -> Tensor:
        """Turn one small CPU row for each local worker into one for each worker."""
        heard = self._comm.gather(self._everyone, rows.tolist())
        return rows.new_tensor([row for process in heard for row in process])

    def over_shards(
        self, values: Tensor, groups: Sequence[dist.ProcessGroup], how: Any = dist.ReduceOp.SUM
    ) -> Tensor:
        """Reduce a small CPU tensor over the ranks that make up this worker."""
        for group in groups:
            values = values.to(self._context.replicas.device)
            try:
                group.allreduce([values], how).wait(self._context.timeout)
            except RuntimeError as error:
                message = f"the shards of a worker could not compare figures: {error}"
                raise SyncError(message) from error
        return values.cpu()

    def poll(
        self, figures: Sequence[float], twins: Sequence[dist.ProcessGroup] = ()
    ) -> list[list[float]]:
        """Gather every worker's figures. Each gives the largest among its shards and ``twins``."""
        row = torch.tensor(figures, dtype=torch.float64, device="cpu")
        row = self.over_shards(
            row, [*self._context.replicas.shard_groups(), *twins], dist.ReduceOp.MAX
        )
        table = self.gather(row.expand(len(self._comm.local_workers), -1)).tolist()
        self._comm.stream([])  # This leaves the links ready for the next round.
        return table
