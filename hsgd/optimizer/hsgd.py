"""HSGD: counts steps and holds the rounds that the hierarchy says are due."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import nn

from hsgd.comm.base import Communicator
from hsgd.comm.connection import resolve_group
from hsgd.comm.handshake import Operation
from hsgd.comm.memory import MemoryCommunicator
from hsgd.comm.options import TransportOptions
from hsgd.comm.ranks import RankCommunicator
from hsgd.comm.traffic import LevelTraffic
from hsgd.engine import stored
from hsgd.engine.context import Context
from hsgd.engine.engine import Engine
from hsgd.engine.front import FrontEnd
from hsgd.errors import require_int, require_positive
from hsgd.optimizer import across, copies, finding, other_parallelism, sharing, siblings
from hsgd.optimizer.agreement import Proposal, agree, confirm, start_from_first_worker
from hsgd.optimizer.leftovers import leftovers
from hsgd.optimizer.stepping import Part, PartSteps, Stepper
from hsgd.optimizer.unfinished import Reminder
from hsgd.optimizer.watching import Watch
from hsgd.planning.auto import Auto, Autopilot, as_auto
from hsgd.replica.buffers import BufferRule
from hsgd.replica.rank import RankReplica
from hsgd.replica.several import as_one, members_of
from hsgd.replica.weak_hook import attach_weakly
from hsgd.rules.storage import Place, Storage
from hsgd.schedule.hierarchy import Hierarchy
from hsgd.schedule.level import Level, checked_levels
from hsgd.sites.settings import Sites


class HSGD(FrontEnd, Stepper):
    """Hierarchical local SGD around any torch optimizer (Wang et al., AAAI 2022).

    Workers step on their own, and each group averages its members' models at its period.
    Construction is collective over ``process_group``, and copies worker 0's model to all.

    Args:
        optimizer: takes the local steps. Or a list of them, which ``step`` steps in turn.
        levels: who averages with whom and how often, innermost first. Or ``"auto"``.
        model: the module that is trained. Without it, hsgd looks for that by the parameters, and
            averages only its buffers too, such as BatchNorm's statistics.
        weight: this worker's weight in every mean, such as its number of samples.
        process_group: its ranks are the workers; by default, all ranks. With FSDP2 or tensor
            parallelism, the replica dimension's group.
        warmup_steps: each of this many first steps ends with a global mean.
        timeout: how long to wait for another worker before raising ``SyncError``.
        on_nonfinite: ``"raise"`` stops with ``SyncError`` before NaN or infinity can spread.
            ``"heal"`` warns, gives that worker the others' result and resets its optimizer state.
        seed: for random choices that all workers must make alike.
        transport: how tensors travel, and this worker's host name.
        outer_storage: where the levels keep anchors, outer momentum and residuals:
            ``"device"``, ``"host"``, or a folder for memory-mapped files.
        buffers: by name or shell pattern, what rounds do with ``model``'s buffers: take the
            ``"mean"``, take the ``"first"`` worker's, or leave them ``"local"`` or ``"frozen"``.
        sites: this job is one of several, which the last level spans.

    >>> model = nn.Linear(4, 1)
    >>> inner = torch.optim.AdamW(model.parameters())
    >>> optimizer = HSGD(inner, [Level(5, groups="host"), Level(50)], model=model)
    >>> model(torch.ones(4)).backward()
    >>> optimizer.step()
    >>> optimizer.finish()
    >>> optimizer.steps
    1
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer],
        levels: Sequence[Level] | Auto | Literal["auto"],
        *,
        model: nn.Module | None = None,
        weight: float = 1.0,
        process_group: dist.ProcessGroup | None = None,
        warmup_steps: int = 0,
        timeout: timedelta = timedelta(minutes=10),
        on_nonfinite: Literal["raise", "heal"] = "raise",
        seed: int = 0,
        transport: TransportOptions | None = None,
        outer_storage: Place = "device",
        buffers: Mapping[str, BufferRule] | None = None,
        sites: Sites | None = None,
    ) -> None:
        auto, twins = as_auto(levels), list[dist.ProcessGroup]()

        def propose() -> Proposal:
            inner = as_one(optimizer, "optimizer must be")
            _check_objects(inner, model, transport)
            if group is not None and group.size() > 1:
                other_parallelism.check(inner, group)
            if on_nonfinite not in ("raise", "heal"):
                raise ValueError(f'on_nonfinite must be "raise" or "heal", got {on_nonfinite!r}')
            Storage(outer_storage, torch.device("cpu"))
            if sites is not None:
                across.check(sites, warmup_steps)
            found, rules = None, buffers
            if model is None and (sites is not None or (group is not None and group.size() > 1)):
                found, rules = finding.owner_of_buffers(inner, buffers)
            twins[:] = other_parallelism.twins(inner, group) if auto else ()
            if twins and sites is not None:
                raise ValueError(
                    'with "auto" and sites, process_group must hold all ranks of a '
                    "DistributedDataParallel group, or they could choose different levels"
                )
            return Proposal(
                RankReplica(inner, model, rules, found),
                checked_levels([Level(1)] if auto else levels),
                require_positive("weight", weight),
                transport or TransportOptions(),
                {
                    "warmup_steps": require_int("warmup_steps", warmup_steps, 0),
                    "seed": require_int("seed", seed, 0),
                    "on_nonfinite": on_nonfinite,
                    "automatic mode": auto,
                    "buffers": dict(buffers or {}),
                    "sites": sites,
                },
            )

        if not isinstance(timeout, timedelta):
            raise TypeError(f"timeout must be a datetime.timedelta, got {timeout!r}")
        require_positive("timeout, in seconds,", timeout.total_seconds())
        group = resolve_group(process_group)
        self._ranks: RankCommunicator | None = None
        comm: Communicator
        if group is None or group.size() == 1:
            proposal = propose()
            alone = Hierarchy(proposal.levels, 1, [proposal.host])
            comm = MemoryCommunicator(alone, [weight], proposal.replica.device, sites is not None)
        else:
            proposal, comm = agree(group, timeout, propose)
            self._ranks = comm

        super().__init__(proposal.replica.optimizer)
        self._closers: list[Callable[[], None]] = []
        self.seed, self.timeout, self.replica = seed, timeout, proposal.replica
        storage = Storage(outer_storage, self.replica.device)
        context = Context(comm, self.replica, storage, seed, on_nonfinite == "heal", timeout)
        context.twins = twins
        try:
            if self._ranks is not None:
                start_from_first_worker(self._ranks, self.replica)
            self.replica.buffers.remember_masks()
            if sites is None:
                self._engine = confirm(comm, lambda: Engine(context, warmup_steps))
                self.autopilot = None if auto is None else Autopilot(auto, self._engine)
            else:
                self._engine, self.autopilot = across.join(
                    sites, context, group, auto, self.on_close
                )
        except BaseException:
            comm.close()
            raise
        self._family, self._reminder = None, None
        if self._ranks is not None or sites is not None:
            self._engine.observers.append(reminder := Reminder(self._engine))
            self._reminder = reminder
        if auto and self._ranks is not None and group is not None and not twins:
            self._engine.observers.append(other_parallelism.LateTwins(self.optimizer, group))
        if group is not None and self._ranks is not None:
            self._family = siblings.family_of(group, self._engine, self._finish_and_compare)
        self._watch, self._watches_loads = Watch(self._engine), False
        members, self._parts = members_of(self.optimizer), list[Part]()
        if len(members) > 1:
            self._engine.observers.append(
                turns := PartSteps(self._engine, self._watch, len(members))
            )
            self._parts = [Part(each, turns, at, self) for at, each in enumerate(members)]
        self._note_levels()

    @property
    def worker(self) -> int:
        """This worker's number: its rank in ``process_group``."""
        return self._engine.local_workers[0]

    @property
    def parts(self) -> tuple[torch.optim.Optimizer, ...]:
        """A stand-in for each inner optimizer, for a loop that steps them one by one.

        A step counts once each has stepped, or when one is about to step a second time.
        """
        return tuple(self._parts) or (self,)

    def finish(self) -> None:
        """Say that this worker is out of data, and attend its rounds until all workers are.

        Collective. All end with the global mean and the largest ``steps``; training may go on.
        Moving averages such as torch's ``AveragedModel`` take their mean too. It warns of any
        tensor of ``model`` on which the workers still differ.
        """
        if self._family is None:
            warning = self._finish_and_compare()
        else:
            warning = self._family.finish(self._engine, self._finish_and_compare)
        if warning:
            warnings.warn(warning, RuntimeWarning, stacklevel=2)

    def average(self, module: nn.Module) -> None:
        """Give another module, such as a teacher, the workers' weighted mean. Collective.

        Across sites, it waits a grace for the other sites of the last round to call it too.
        """
        if not isinstance(module, nn.Module):
            raise TypeError(f"module must be a torch.nn.Module, got {type(module).__name__}")
        copies.average(self._engine, module)

    def broadcast(self) -> None:
        """Give every worker the model of worker 0, as after it alone has loaded one. Collective."""
        self._engine.require_own_weights("broadcast()")
        if self._ranks is not None:
            sharing.copy_from_first_worker(
                self._ranks, Operation.SYNCHRONIZE, self.steps, self.replica
            )
        self._engine.start_afresh()
        self._engine.note_mean()

    def set_levels(self, levels: Sequence[Level]) -> None:
        super().set_levels(levels)
        self._note_levels()

    def traffic(self) -> tuple[LevelTraffic, ...]:
        """This worker's rounds and bytes, by level. Local."""
        return self._engine.traffic()

    def routes(self) -> tuple[str | None, ...]:
        """By level, the path that its rounds take, in words; ``None`` until decided. Local."""
        return tuple(map(self._engine.route, range(len(self.hierarchy.levels))))

    def close(self) -> None:
        """Release connections and buffers now, not at garbage collection. Local.

        It waits for a save in the background and, in one job, for a round in flight. A site leaves
        its round at once. It warns if ``finish()`` has not followed the last step.
        """
        while self._closers:
            self._closers.pop()()
        self._watch.close()
        self._engine.close()
        if self._reminder is not None:
            self._reminder.close()

    def on_close(self, action: Callable[[], None]) -> None:
        self._closers.append(action)

    def __repr__(self) -> str:
        return f"HSGD({list(self.hierarchy.levels)}, steps={self.steps}) around {self.optimizer!r}"

    def __getstate__(self) -> dict[str, Any]:
        if self._ranks is not None or self._engine.context.elastic is not None:
            raise TypeError("an HSGD holds open connections: copy or save its state_dict() instead")
        return super().__getstate__() | {"_closers": []}

    def _begin(self) -> bool:
        if self._family is not None and self._family.has_begun(self._engine):
            raise RuntimeError(
                "call this HSGD's finish() too: other workers needed it during another's finish()"
            )
        return super()._begin()

    def _finish_and_compare(self) -> str | None:
        engine = self._engine
        engine.finish()
        if self._ranks is None and engine.context.elastic is None:
            return None
        lone = copies.average_moving_averages(engine)
        left = None if self._ranks is None else leftovers(engine, self._ranks)
        return ". Also, ".join(filter(None, [left, lone]))

    def _store_schedule(self) -> None:
        algorithms = self._ranks.settled_algorithms() if self._ranks else {}
        schedule = stored.Schedule.of(self._engine, algorithms)
        stored.mark(self.param_groups[0], schedule, self._may_have_options)

    @property
    def _may_have_options(self) -> bool:
        return self._engine.state is not None or self.autopilot is not None

    def _note_levels(self) -> None:
        if self.replica.model is not None and self._may_have_options and not self._watches_loads:
            _watch_loads(self.replica.model, self._engine)
            self._watches_loads = True
        self._store_schedule()

    def _state_dict(self) -> dict[str, Any]:
        self._store_schedule()
        return stored.with_options(super()._state_dict(), self._engine.saved_rules())

    def _load(self, state_dict: dict[str, Any]) -> None:
        inner, schedule, options = stored.split(state_dict)
        if schedule is None:  # a plain optimizer's state leaves the schedule where it is
            super()._load(inner)
        else:
            with self._engine.loading(schedule, options):
                super()._load(inner)
            if self._ranks is not None:
                self._ranks.restore_algorithms(schedule.algorithms)
        self._note_levels()


def _watch_loads(model: nn.Module, engine: Engine) -> None:
    for part in model.modules():
        if list(part.parameters(False)):  # each may be loaded alone
            attach_weakly(part.register_load_state_dict_pre_hook, engine.note_load)
    attach_weakly(model.register_load_state_dict_post_hook, engine.note_loaded)


def _check_objects(optimizer: torch.optim.Optimizer, model: object, transport: object) -> None:
    if any(isinstance(each, Stepper) for each in members_of(optimizer)):
        raise TypeError("the optimizer is an HSGD already: give one HSGD all the levels")
    if model is not None and not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if transport is not None and not isinstance(transport, TransportOptions):
        raise TypeError(f"transport must be a TransportOptions, got {transport!r}")
