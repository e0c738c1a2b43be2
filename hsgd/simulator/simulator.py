"""The simulator: HSGD's rounds, over a communicator that needs no processes."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from hsgd._torch import tree_leaves
from hsgd.comm.memory import MemoryCommunicator
from hsgd.engine.context import Context
from hsgd.engine.engine import Engine
from hsgd.engine.front import FrontEnd
from hsgd.engine.stored import Schedule
from hsgd.errors import require_int, require_positive
from hsgd.planning.auto import Auto, Autopilot, as_auto
from hsgd.replica.buffers import BufferRule
from hsgd.replica.learners import Learner
from hsgd.rules.storage import Place, Storage
from hsgd.schedule.hierarchy import Hierarchy
from hsgd.schedule.level import Level, checked_levels
from hsgd.simulator.churn import Churn
from hsgd.simulator.gradients import Vectorised, backward_one, with_channels_last
from hsgd.simulator.optimizers import OptimizerFactory, Optimizers, lead_optimizer
from hsgd.simulator.rehearsal import CannotVectorise, LossFunction
from hsgd.simulator.stack import Stack

_STATE_VERSION = 1


class Simulator(FrontEnd):
    """Many workers in one process, under the same rules as ``HSGD`` on real ranks.

    Args:
        model: every worker starts from a copy, on its device and in its training mode.
        loss_fn: ``loss_fn(outputs, targets)`` for one worker's batch.
        make_optimizer: builds one worker's torch optimizer, or a list of them, from its parameters.
        levels: as for ``HSGD``.
        workers: how many.
        weights: each worker's weight in every mean.
        hosts: each worker's machine, for ``groups="host"``.
        warmup_steps: as for ``HSGD``.
        seed: for the model's own randomness, such as dropout, which differs between workers,
            and for ``participation``.
        outer_storage: as for ``HSGD``.
        buffers: as for ``HSGD``.

    Attributes:
        optimizer: this holds the hyperparameters of all workers' optimizers. Attach schedulers to
            it.
        loop_reason: why the model runs one worker at a time, if it does. It is known after the
            first step.

    >>> sim = Simulator(
    ...     nn.Linear(4, 1), nn.MSELoss(), lambda params: torch.optim.SGD(params, lr=0.1),
    ...     [Level(5, group_size=10), Level(50)], workers=20,
    ... )
    >>> sim.step(torch.randn(20, 8, 4), torch.randn(20, 8, 1)).shape
    torch.Size([20])
    """

    def __init__(
        self,
        model: nn.Module,
        loss_fn: LossFunction,
        make_optimizer: OptimizerFactory,
        levels: Sequence[Level] | Auto,
        workers: int = 20,
        weights: Sequence[float] | None = None,
        hosts: Sequence[Hashable] | None = None,
        warmup_steps: int = 0,
        seed: int = 0,
        outer_storage: Place = "device",
        buffers: Mapping[str, BufferRule] | None = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
        if not callable(make_optimizer):
            raise TypeError("make_optimizer must be a function from parameters to an optimizer")
        auto = as_auto(levels)
        if auto is not None and (auto.network is None or auto.step_seconds is None):
            raise ValueError("a simulation has no clock: give Auto(network=..., step_seconds=...)")
        hierarchy = Hierarchy(checked_levels([Level(1)] if auto else levels), workers, hosts)
        self.seed = require_int("seed", seed, 0)
        weights = _checked_weights(weights, workers)

        template = copy.deepcopy(model)
        lead, trained = lead_optimizer(make_optimizer, template)
        self.optimizer = lead
        self._stack = Stack(template, trained, workers, buffers)
        self._optimizers = self._stack.optimizers = Optimizers(lead, make_optimizer, self._stack)
        self._device = self._stack.device
        comm = MemoryCommunicator(hierarchy, weights, self._device)
        storage = Storage(outer_storage, self._device)
        context = Context(comm, self._stack, storage, self.seed)
        self._engine = Engine(context, require_int("warmup_steps", warmup_steps, 0))
        self.autopilot = None if auto is None else Autopilot(auto, self._engine)
        needs_closure = self._optimizers.needs_closure
        self.loop_reason = "its optimizer needs a closure" if needs_closure else None
        self._loss_fn, self._churn = loss_fn, Churn(context, self._stack, self._optimizers)
        self._vectorised: Vectorised | None = None
        self._channels_last = False
        self._schedulers: list[LRScheduler] = []
        self._seeds = torch.Generator().manual_seed(seed)

    def step(self, inputs: Any, targets: Any = None) -> Tensor:
        """Step every worker, hold the rounds that are due, and return the workers' losses.

        ``inputs`` and ``targets`` are tensors, or nests of them, whose first axis is the worker.
        """
        self._engine.before_step()
        batch = self._checked((inputs, targets))
        with self._own_randomness(), self._churn.at_rest():
            if self._optimizers.needs_closure:
                losses = self._step_with_closures(batch)
            else:
                losses = self._backward(batch)
                self._engine.show_gradients()
                self._optimizers.step(self._around_step)
        self._engine.after_step()
        for scheduler in self._schedulers:
            scheduler.step()
        return losses

    def backward(self, inputs: Any, targets: Any = None) -> Tensor:
        """Compute losses and gradients, for a ``DivergenceTracker``, and change nothing else."""
        batch, seeds = self._checked((inputs, targets)), self._seeds.get_state()
        with self._own_randomness(), self._buffers_restored(always=True):
            losses = self._backward(batch)
        self._seeds.set_state(seeds)
        return losses

    def attach_scheduler(self, make: Callable[[torch.optim.Optimizer], LRScheduler]) -> LRScheduler:
        """Build ``make(self.optimizer)`` and step it after every step."""
        self._schedulers.append(make(self.optimizer))
        return self._schedulers[-1]

    def drop(self, site: int) -> None:
        """Take a *site*, one of the last level's children, out of the run. Its rows of a batch are
        then ignored, and global means go on without it.
        """
        self._churn.drop(site)

    def add(self, site: int) -> None:
        """Bring it back, with the last global round's result and a fresh inner optimizer."""
        self._churn.add(site)

    def mean_model(self) -> nn.Module:
        """A copy of the weighted mean of all workers, or of what the levels' aggregates give."""
        with self.averaged():
            return self._stack.copy_of(0)

    def worker_model(self, worker: int) -> nn.Module:
        """A copy of one worker's model."""
        if require_int("worker", worker, 0) >= self.hierarchy.workers:
            raise IndexError(f"there is no worker {worker} among {self.hierarchy.workers}")
        return self._stack.copy_of(worker)

    def state_dict(self) -> dict[str, Any]:
        """Everything, for a simulator built with the same arguments and schedulers."""
        return {
            "version": _STATE_VERSION,
            "steps": self.steps,
            "at_common_point": self._engine.at_common_point,
            "schedule": str(Schedule.of(self._engine)),
            "tensors": self._stack.tensors(),
            "optimizers": self._optimizers.state_dict(),
            "schedulers": [each.state_dict() for each in self._schedulers],
            "options": self._engine.saved_rules(),
            "seeds": self._seeds.get_state(),
            "away": sorted(self._engine.context.away),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("version") != _STATE_VERSION:
            raise ValueError(f"cannot read a simulator's state of version {state.get('version')!r}")
        tensors = self._stack.tensors()
        own, saved = ({k: v.shape for k, v in e.items()} for e in (tensors, state["tensors"]))
        if own != saved or len(state["schedulers"]) != len(self._schedulers):
            raise ValueError(
                "this state is of a simulator with other workers, tensors or schedulers"
            )
        schedule = Schedule(state["steps"], state["at_common_point"])
        if "schedule" in state:
            schedule = Schedule.parse(state["schedule"])
        with self._engine.loading(schedule, state["options"]):
            self._optimizers.load_state_dict(state["optimizers"])
            for name, tensor in tensors.items():
                tensor.copy_(state["tensors"][name])
        for scheduler, each in zip(self._schedulers, state["schedulers"], strict=True):
            scheduler.load_state_dict(each)
        self._seeds.set_state(state["seeds"])
        self._engine.context.away = frozenset(state.get("away", ()))

    def _backward(self, batch: Any) -> Tensor:
        reason = self.loop_reason
        if reason is None:
            try:
                with self._buffers_restored():
                    if self._vectorised is None:
                        with torch.random.fork_rng([]):
                            self._vectorised = Vectorised(self._stack, self._loss_fn, batch)
                    self._stack.gradients_by_worker = False
                    return self._vectorised.backward(batch)
            except CannotVectorise as refusal:
                reason, self._channels_last = str(refusal), refusal.channels_last
        if self._channels_last:
            batch = with_channels_last(batch)
        with self._buffers_restored():
            workers = range(self.hierarchy.workers)
            losses = [backward_one(self._stack, self._loss_fn, batch, j) for j in workers]
        # Workers may now differ in which gradients exist, which one optimizer could not follow.
        self._optimizers.split()
        self.loop_reason = reason
        return torch.stack(losses)

    @contextlib.contextmanager
    def _around_step(self, learner: Learner) -> Iterator[None]:
        with self._engine.scaled(learner.optimizer), self._engine.corrected(learner):
            yield

    def _step_with_closures(self, batch: Any) -> Tensor:
        if self._engine.wanting_gradients():
            self.backward(*batch)
            self._engine.show_gradients()
        self._optimizers.follow_lead()
        return torch.stack([self._closure_step(batch, j) for j in range(self.hierarchy.workers)])

    def _closure_step(self, batch: Any, worker: int) -> Tensor:
        losses: list[Tensor] = []

        def closure() -> Any:
            losses.append(backward_one(self._stack, self._loss_fn, batch, worker))
            return losses[-1]

        with self._engine.scaled(own := self._optimizers.by_worker[worker]):
            own.step(closure)
        return losses[0]

    def _checked(self, batch: tuple[Any, Any]) -> tuple[Any, Any]:
        workers = self.hierarchy.workers
        inputs, targets = (
            [tuple(leaf.shape) for leaf in tree_leaves(part) if isinstance(leaf, Tensor)]
            for part in batch
        )
        if not inputs:
            raise TypeError(f"inputs must hold a tensor, got {type(batch[0]).__name__}")
        if any(shape[:1] != (workers,) for shape in inputs + targets):
            raise ValueError(
                f"the leading dimension must be the number of workers, {workers}, but inputs have "
                f"shape {', '.join(map(str, inputs))} and targets {', '.join(map(str, targets))}"
            )
        return batch

    @contextlib.contextmanager
    def _buffers_restored(self, always: bool = False) -> Iterator[None]:
        """A pass that fails halfway must not leave some workers' statistics updated."""
        saved = [(buffer, buffer.clone()) for buffer in self._stack.rows.values()]
        restore = True
        try:
            yield
            restore = always
        finally:
            for buffer, values in saved if restore else ():
                buffer.copy_(values)

    @contextlib.contextmanager
    def _own_randomness(self) -> Iterator[None]:
        """Results follow ``seed``, and the caller's generators are left as they were."""
        device = self._device
        seed = int(torch.randint(2**62, (), generator=self._seeds, device="cpu"))
        others = [] if device.type == "cpu" else [device]
        with torch.random.fork_rng(others, device_type=device.type), torch.enable_grad():
            torch.default_generator.manual_seed(seed)
            for each in others:
                fresh = torch.Generator(each).manual_seed(seed).get_state()
                torch.get_device_module(each).set_rng_state(fresh, each)
            yield


def _checked_weights(weights: Sequence[float] | None, workers: int) -> list[float]:
    if weights is None:
        return [1.0] * workers
    listed = weights.tolist() if hasattr(weights, "tolist") else list(weights)
    if len(listed) != workers:
        raise ValueError(f"got {len(listed)} weights for {workers} workers")
    return [require_positive(f"worker {j}'s weight", weight) for j, weight in enumerate(listed)]
