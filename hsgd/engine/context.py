"""What the rounds of all levels share in one process."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from hsgd.comm.base import Communicator
from hsgd.comm.connection import Connection
from hsgd.comm.exchange import ElasticExchange
from hsgd.comm.handshake import Header
from hsgd.engine.intent import Intent
from hsgd.replica.base import Replicas
from hsgd.replica.chunks import Rows
from hsgd.replica.payload import Payload
from hsgd.replica.tensors import checksum_of
from hsgd.rules.aggregate import aggregate_of
from hsgd.rules.inner_scaling import Split
from hsgd.rules.storage import Storage
from hsgd.schedule.hierarchy import Group, Hierarchy
from hsgd.schedule.recipes import Aggregate


@dataclass
class Context:
    """What a front end gives its engine: the local models, and the means to reach the others.

    Attributes:
        comm: reaches this job's workers.
        replicas: the local workers' models and optimizers.
        storage: where the levels keep their state.
        seed: for random choices that all workers must make alike.
        heals: whether a worker with non-finite values takes the others' result. If not, all stop.
        timeout: the longest wait for another rank.
        elastic: the last level's exchange, if that level spans jobs which come and go.
        changed_at: the step at which the levels were last changed. Periods count from it.
        payload: views of the models' tensors as of the last ``refresh``, a row for each worker.
        shard_links: connections among a worker's shards. The first set is the training thread's,
            and each level that overlaps has one more.
        away: the workers of simulated sites that are away.
        intent: set in the automatic mode.
        twins: the process groups of any DDP whose other ranks have an engine of their own.
    """

    comm: Communicator
    replicas: Replicas
    storage: Storage
    seed: int = 0
    heals: bool = False
    timeout: timedelta = timedelta(minutes=10)
    elastic: ElasticExchange | None = None
    changed_at: int | None = None
    payload: Payload = field(default_factory=Payload)
    shard_links: list[list[Connection]] = field(default_factory=list)
    away: frozenset[int] = frozenset()
    intent: Intent | None = None
    twins: Sequence[dist.ProcessGroup] = ()
    _split: tuple[Hierarchy, frozenset[int], Split] | None = None

    @property
    def inner(self) -> torch.optim.Optimizer:
        """The optimizer that takes the local steps; in a simulation, one of them."""
        return self.replicas.learners()[0].optimizer

    @property
    def parameters(self) -> list[Tensor]:
        """Views of the synced parameters, by slot."""
        return self.payload.parameters

    @property
    def has_joined(self) -> bool:
        """Whether the last level's anchor is that of a run which this job shares with others."""
        return self.elastic is not None and bool(self.elastic.position.run)

    def is_elastic(self, hierarchy: Hierarchy, level: int) -> bool:
        """Whether this level has children outside the job."""
        return self.elastic is not None and level == len(hierarchy.levels) - 1

    def levels_with_state(self, hierarchy: Hierarchy) -> list[int]:
        """List the levels whose rounds are more than a plain mean of this job's workers."""
        levels = enumerate(hierarchy.levels)
        return [at for at, level in levels if level.options or self.is_elastic(hierarchy, at)]

    def aggregates(self, hierarchy: Hierarchy) -> dict[int, Aggregate]:
        """Find, by level, the aggregates whose children are all in this job."""
        in_job = hierarchy.levels if self.elastic is None else hierarchy.levels[:-1]
        return {at: own for at, own in enumerate(map(aggregate_of, in_job)) if own is not None}

    def split(self) -> Split:
        """Say how the samples of a step are divided among the last level's children."""
        if self.elastic is not None:
            return Split.of(*zip(*self.elastic.team, strict=True))
        hierarchy = self.comm.hierarchy
        if self._split is None or self._split[:2] != (hierarchy, self.away):
            children = hierarchy.children(hierarchy.everyone)
            present = [child for child in children if child[0] not in self.away]
            weights = [sum(self.comm.weights[worker] for worker in child) for child in present]
            whole = Split.of(weights, [*map(len, present)])
            drawn = math.ceil(hierarchy.levels[-1].participation * len(present)) / len(present)
            self._split = hierarchy, self.away, Split(*(max(count * drawn, 1) for count in whole))
        return self._split[2]

    def phase(self, step: int) -> int:
        """Count the steps since the present levels came into force."""
        return step - (self.changed_at or 0)

    def rows_of(self, groups: Sequence[Group]) -> Rows:
        """Find the rows of these groups' local members, in rising order."""
        here = self.comm.local_workers
        return Rows(sorted(w - here.start for group in groups for w in group.workers if w in here))

    def refresh(self) -> None:
        """Find the models' tensors again, since users rebind them."""
        self.payload = self.replicas.payload()

    def announce(self, header: Header) -> Header:
        """Complete a header with the tensors' layout, and the workers that are not finite."""
        self.refresh()
        broken = tuple(self.comm.local_workers[row] for row in self.payload.nonfinite_rows())
        return header._replace(layout=self.payload.layout, nonfinite=broken)

    def checksum(self, slots: slice) -> int:
        """Take a checksum of these parameters' values."""
        self.refresh()
        total = 0
        for tensor in self.replicas.synced.enrolled[slots]:
            total = checksum_of(tensor, total)
        return total
