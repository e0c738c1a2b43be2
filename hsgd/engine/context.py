"""What the rounds of all levels share in one process."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from hsgd.comm.base import Communicator
from hsgd.comm.connection import Connection
from hsgd.comm.handshake import Header
from hsgd.replica.base import Replicas
from hsgd.replica.chunks import Rows
from hsgd.replica.payload import Payload
from hsgd.replica.tensors import checksum_of
from hsgd.rules.storage import Storage
from hsgd.schedule.hierarchy import Group


@dataclass
class Context:
    comm: Communicator
    replicas: Replicas
    storage: Storage
    seed: int = 0
    #: Whether a worker with non-finite values takes the others' result, rather than ending the run.
    heals: bool = False
    timeout: timedelta = timedelta(minutes=10)
    #: The step at which the levels were last changed. Periods count from it.
    changed_at: int | None = None
    #: Views with a leading axis of local workers, as of the last ``look``.
    payload: Payload = field(default_factory=Payload)
    #: Among a worker's shards: one for the training thread, then one for each overlapping level.
    joints: list[list[Connection]] = field(default_factory=list)
    #: Makes the last level's ``GroupState``, where that reaches beyond the communicator.
    last_level: Callable[..., Any] | None = None
    #: The workers of simulated sites that are away.
    away: frozenset[int] = frozenset()

    def joint(self, lane: int) -> list[Connection]:
        if lane >= len(self.joints):
            raise ValueError(
                "a flat spectrum joins shards, which needs connections that only a collective call "
                "can open: use hsgd.load, or call set_levels with these levels first"
            )
        return self.joints[lane]

    def phase(self, step: int) -> int:
        return step - (self.changed_at or 0)

    def rows_of(self, groups: Sequence[Group]) -> Rows:
        """Their local members, in rising order."""
        here = self.comm.local_workers
        return Rows(sorted(w - here.start for group in groups for w in group.workers if w in here))

    @property
    def inner(self) -> torch.optim.Optimizer:
        return self.replicas.learners()[0].optimizer

    @property
    def parameters(self) -> list[Tensor]:
        return self.payload.parameters

    def look(self) -> None:
        """Find the tensors again: users rebind them."""
        self.payload = self.replicas.payload()

    def announce(self, header: Header) -> Header:
        """The header, completed by a look at the local workers' tensors."""
        self.look()
        broken = tuple(self.comm.local_workers[row] for row in self.payload.nonfinite_rows())
        return replace(header, layout=self.payload.layout, nonfinite=broken)

    def checksum(self, slots: slice) -> int:
        """Of these parameters' values."""
        self.look()
        total = 0
        for tensor in self.replicas.synced.enrolled[slots]:
            total = checksum_of(tensor, total)
        return total
