"""Observers, which are told of a run's steps and rounds, and all that they may see and do."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
from torch import Tensor

from hsgd.comm.connection import Connection
from hsgd.comm.exchange import Report
from hsgd.comm.handshake import Header, Operation
from hsgd.comm.stopwatch import Stopwatch
from hsgd.comm.traffic import LevelTraffic
from hsgd.engine.measurement import Measurement
from hsgd.replica.base import Replicas
from hsgd.schedule.hierarchy import Hierarchy
from hsgd.schedule.level import Level


class Observer:
    """The base of what watches or steers a run, such as the monitor and the automatic mode.

    Append one to ``ObservedRun.observers``, and override the events that it needs. One that
    communicates must be on every worker, and must decide to do so from what all workers know alike,
    such as the step.
    """

    @property
    def wants_gradients(self) -> bool:
        """Whether ``on_gradients`` should be called at this step."""
        return False

    def on_begin(self) -> None:
        """The job is at its first step, or in ``finish()`` without one. It may communicate."""

    def on_zero_grad(self) -> None:
        """The user clears the gradients, perhaps on this worker only."""

    def before_update(self) -> None:
        """The user has called ``step()``, and its hooks have yet to run."""

    def voids_update(self) -> bool:
        """Whether ``step()`` must do nothing, since its batch is not for this job to train on."""
        return False

    def on_void_update(self) -> None:
        """``step()`` has done nothing, and the script goes on as if it had stepped."""

    def on_update(self) -> None:
        """The inner optimizer has stepped, and the rounds that are due come next."""

    def on_gradients(self, *, finished: bool, grad_scale: Tensor | None) -> None:
        """The update is about to use the gradients. ``finished`` marks a step of ``finish()``."""

    def on_round(self, level: int, seconds: float, waiting: float) -> None:
        """A round in which ``level`` was the outermost due took so long, part of it waiting."""

    def on_landing(self, level: int, seconds: float) -> None:
        """An overlapped round has landed, which took so long in the background."""

    def on_global_round(self, *, finished: bool) -> None:
        """All workers have held a round, or begun one that overlaps."""

    def on_contributors(self, report: Report) -> None:
        """The anchor has taken a round across sites, which had these contributors."""

    def on_expected_steps(self, steps: int) -> None:
        """A trainer has said at which count the job will end."""

    def on_pause(self, reason: str | None) -> None:
        """All workers begin a pause or, with no reason, end it."""

    def on_step(self) -> None:
        """A real step and its rounds are over."""

    def on_new_levels(self) -> None:
        """The levels were changed, or came with a loaded state."""

    def on_out_of_data(self) -> None:
        """This worker has entered ``finish()``."""

    def on_finish(self) -> None:
        """All workers have finished, and they hold the mean."""

    def on_mean(self) -> None:
        """The user has been given the workers' mean, or a checkpoint of all their models."""

    def on_jump(self) -> None:
        """The step count was set: by ``finish()``, by loading or by a round across sites."""

    def on_load(self, steps: int) -> None:
        """A state is being loaded that was saved after so many steps."""

    def state(self) -> dict[str, Any]:
        """Return what it keeps in the optimizer's state, as JSON values under names of its own."""
        return {}

    def load_state(self, state: dict[str, Any]) -> None:
        """Take up its own among all observers' entries, which may lack them."""


class ObservedRun(Protocol):
    """A run, as its observers see it."""

    #: The count by which rounds fall due. Unlike ``steps``, no other site has a say in it.
    clock: int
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
    def steps(self) -> int:
        """The run's count of steps."""

    @property
    def has_ended(self) -> bool:
        """Whether other sites have finished the run, so that this job may take no step."""

    @property
    def phase(self) -> int:
        """The clock since the levels were last changed, in which all periods begin at 0."""

    @property
    def hierarchy(self) -> Hierarchy:
        """The levels in force."""

    @property
    def changed_at(self) -> int | None:
        """The step at which the levels were last changed. Periods count from it."""

    @property
    def device(self) -> torch.device:
        """Where the model is."""

    @property
    def job(self) -> str | None:
        """An id that the workers of one start share, and no others."""

    @property
    def inner(self) -> torch.optim.Optimizer:
        """The optimizer that takes the local steps; in a simulation, one of them."""

    @property
    def showing_mean(self) -> bool:
        """Whether this is inside ``averaged()``."""

    def outer_names(self) -> list[str]:
        """Name the kinds of outer optimizer in use."""

    def traffic(self) -> tuple[LevelTraffic, ...]:
        """Count this worker's rounds and bytes, by level. Local."""

    def poll(self, operation: Operation, figures: Sequence[float]) -> list[list[float]]:
        """Gather every worker's figures; of a sharded one, the largest. Collective."""

    def switch(self, levels: Sequence[Level], lazily: bool = False) -> None:
        """Go on under levels on which all workers agree. Collective.

        If it may act ``lazily``, it takes no exact mean where the last level's anchor can pass on.
        """

    def expect_steps(self, steps: int) -> None:
        """Say at which count the job will end, for the planner and for those who watch. Local."""

    def away(self) -> AbstractContextManager[None]:
        """Wrap a pause, during which other sites go on without this one. Collective."""

    def measuring(self, header: Header) -> AbstractContextManager[Measurement]:
        """Bring all workers together to measure something. Collective."""


class CheckpointedRun(ObservedRun, Protocol):
    """A run as a checkpoint sees it, which needs more than an observer does."""

    heals: bool
    #: The levels that the program gave; ``None`` in the automatic mode.
    given_hierarchy: Hierarchy | None

    def own_weights(self) -> AbstractContextManager[None]:
        """Inside ``averaged()``, give this worker its own weights for a moment. Local."""

    def require_own_weights(self, call: str) -> None:
        """Refuse this call inside ``averaged()``, whose end would undo it."""

    def check_state(self, state_dict: dict[str, Any]) -> None:
        """Raise what loading an optimizer's state dict would, and change nothing."""

    def expect(self, levels: Sequence[dict[str, Any]]) -> None:
        """Open the connections that these levels need, as ``as_json`` gives them. Collective."""

    def note_mean(self) -> None:
        """Note that all workers' models have been saved."""

    def note_loaded(self) -> None:
        """Note that the weights which belong to a loaded state are in place."""

    def replace_outdated(self) -> None:
        """If the weights that were loaded are older than the run's, take the run's. Collective."""

    def connect(self, purpose: str) -> list[Connection]:
        """Open connections along the workers, and along each dimension of shards. Collective."""
