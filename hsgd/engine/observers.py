"""What rides along with a run, and all that it may see of it and do."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from hsgd.comm.connection import Connection
from hsgd.comm.handshake import Header, Operation
from hsgd.comm.stopwatch import Stopwatch
from hsgd.comm.traffic import LevelTraffic
from hsgd.replica.base import Replicas
from hsgd.schedule.hierarchy import Hierarchy
from hsgd.schedule.level import Level


class Observer:
    """An entry of ``Run.observers``. One that communicates must be on every worker, and must
    decide to do so from what all workers know alike, such as the step.
    """

    @property
    def wants_gradients(self) -> bool:
        return False

    def on_gradients(self, *, finished: bool, grad_scale: Tensor | None) -> None:
        """Before the update, if it wants them. ``finished`` marks an empty step of ``finish()``."""

    def on_round(self, level: int, seconds: float, waiting: float) -> None:
        """A round in which ``level`` was the outermost due took so long, part of it waiting."""

    def on_landing(self, level: int, seconds: float) -> None:
        """An overlapped round has landed, which took so long in the background."""

    def on_global_round(self, *, finished: bool) -> None:
        """All workers have held a round, or begun one that overlaps."""

    def on_sites(self, round_: int, lateness: dict[str, float], refused: dict[str, str]) -> None:
        """A round across sites had these contributors, each so many seconds after the first."""

    def on_pause(self, reason: str | None) -> None:
        """All workers begin a pause or, with no reason, end it."""

    def on_step(self) -> None:
        """A real step and its rounds are over."""

    def on_new_levels(self) -> None:
        """They were changed, or came with a loaded state."""

    def on_out_of_data(self) -> None:
        """This worker has entered ``finish()``."""

    def on_finish(self) -> None:
        """All workers have, and they hold the mean."""

    def on_jump(self) -> None:
        """The step count was set, by ``finish()`` or by loading."""

    def state(self) -> dict[str, Any]:
        """What it keeps in the optimizer's state, as JSON values under names of its own."""
        return {}

    def load_state(self, state: dict[str, Any]) -> None:
        """From all observers' entries, which may lack its own."""


class ObservedRun(Protocol):
    """A run, as its observers see it."""

    steps: int
    warmup_steps: int
    seed: int
    #: Whether no step has been taken since all workers last held the same model.
    at_common_point: bool
    #: Whether this rank has been asked to stop, and so must not pause.
    interrupted: bool
    #: This job's, if it is one of several sites.
    site_name: str | None
    observers: list[Observer]
    replicas: Replicas
    stopwatch: Stopwatch
    #: Every worker's weight, and the workers in this process.
    weights: tuple[float, ...]
    local_workers: range

    @property
    def hierarchy(self) -> Hierarchy: ...

    @property
    def changed_at(self) -> int | None:
        """The step at which the levels were last changed. Periods count from it."""

    @property
    def device(self) -> torch.device: ...

    @property
    def job(self) -> str | None:
        """The same on the workers of one start, and on no others."""

    @property
    def inner(self) -> torch.optim.Optimizer:
        """The optimizer that takes the local steps; in a simulation, one of them."""

    @property
    def showing_mean(self) -> bool:
        """Whether this is inside ``averaged()``."""

    def outer_names(self) -> list[str]: ...

    def traffic(self) -> tuple[LevelTraffic, ...]: ...

    def poll(self, operation: Operation, figures: Sequence[float]) -> list[list[float]]:
        """Every worker's figures. Collective. Of a sharded worker, the largest among its shards."""

    def switch(self, levels: Sequence[Level], lazily: bool = False) -> None:
        """Go on under levels on which all workers agree. Collective.

        ``lazily``, it takes no exact mean where the last level's anchor can pass on instead.
        """

    def away(self) -> AbstractContextManager[None]:
        """Wraps a pause, during which other sites go on without this one. Collective."""

    def meeting(self, header: Header) -> AbstractContextManager[Measuring]:
        """Of all workers, to measure something. Collective."""


class Measuring(Protocol):
    #: Whether a worker has said that it is out of data.
    anyone_finished: bool

    def average(self, level: int, values: Tensor) -> None:
        """In place, inside each group of ``level``. ``values`` has a row for each local worker."""

    def gather(self, rows: Tensor) -> Tensor:
        """From one small CPU row for each local worker, one for each worker."""

    def over_shards(self, values: Tensor, groups: Sequence[dist.ProcessGroup]) -> Tensor:
        """The sum of a small CPU tensor over ranks that make up this worker."""


class CheckpointedRun(ObservedRun, Protocol):
    """What a checkpoint needs besides."""

    heals: bool
    #: The levels that the program gave; ``None`` in the automatic mode.
    given_hierarchy: Hierarchy | None

    def own_weights(self) -> AbstractContextManager[None]:
        """Inside ``averaged()``, this worker's own for a moment. Local."""

    def require_own_weights(self, call: str) -> None: ...

    def check_state(self, state_dict: dict[str, Any]) -> None:
        """Raise what loading an optimizer's state dict would, and change nothing."""

    def expect(self, levels: Sequence[dict[str, Any]]) -> None:
        """Open the connections that these levels need, as ``as_json`` gives them. Collective."""

    def note_loaded(self) -> None:
        """The weights that belong to a loaded state are in place."""

    def settle_load(self) -> None:
        """After a load, on all ranks: a site catches up with its run. Collective."""

    def connect(self, purpose: str) -> list[Connection]:
        """New ones: along the workers, and then along each dimension of shards. Collective."""
