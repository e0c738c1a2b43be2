"""The engine as its front ends and observers use it."""

from __future__ import annotations

import contextlib
import itertools
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch

from hsgd.comm.connection import Connection
from hsgd.comm.handshake import Header, Operation, on_all
from hsgd.comm.ranks import RankCommunicator
from hsgd.comm.traffic import LevelTraffic
from hsgd.engine import handover, holding, membership, stored, stored_rules
from hsgd.engine.context import Context
from hsgd.engine.intent import Intent
from hsgd.engine.measurement import Measurement
from hsgd.engine.scheduler import RoundScheduler
from hsgd.engine.state import RuleState
from hsgd.errors import MismatchError, SyncError
from hsgd.schedule.hierarchy import Hierarchy
from hsgd.schedule.level import Level

T = TypeVar("T")


class Engine(RoundScheduler):
    """Does all that hsgd does between a job's inner steps, whichever back end carries the rounds.

    ``HSGD`` and ``Simulator`` each hold one. To the scheduler of rounds it adds what users do more
    rarely: changing the levels, and saving and loading. It holds the step count and the rules'
    state, and its ``Context`` holds the models and the connections. Observers and checkpoints see
    it only as a ``CheckpointedRun``, where the methods that they use are described.
    """

    def __init__(self, context: Context, warmup_steps: int = 0) -> None:
        super().__init__(context, warmup_steps)
        self.replicas, self.seed, self.heals = context.replicas, context.seed, context.heals
        self.weights, self.local_workers = self.comm.weights, self.comm.local_workers
        self.site_name = None if context.elastic is None else context.elastic.name
        self.given_hierarchy: Hierarchy | None = self.hierarchy

    @property
    def changed_at(self) -> int | None:
        at = self.context.changed_at
        return None if at is None else max(at + self.offset, 0)

    @property
    def phase(self) -> int:
        return self.context.phase(self.clock)

    @property
    def job(self) -> str | None:
        return self.comm.connection.job if isinstance(self.comm, RankCommunicator) else None

    @property
    def device(self) -> torch.device:
        return self.replicas.device

    @property
    def inner(self) -> torch.optim.Optimizer:
        return self.context.inner

    @property
    def showing_mean(self) -> bool:
        return self.mean.showing

    def traffic(self) -> tuple[LevelTraffic, ...]:
        *inner, last = self.comm.traffic(self.held)
        return *inner, last if self.context.elastic is None else self.context.elastic.traffic(last)

    @contextlib.contextmanager
    def measuring(self, header: Header) -> Iterator[Measurement]:
        with self.stopwatch.timing(header.operation):
            yield Measurement(self.context, header)

    def poll(self, operation: Operation, figures: Sequence[float]) -> list[list[float]]:
        with self.measuring(Header(operation, self.clock, len(figures))) as measurement:
            # Ranks whose gradients DDP keeps equal must choose the same levels, or they would part.
            plans = operation in (Operation.PROBE, Operation.PLANNING)
            return measurement.poll(figures, self.context.twins if plans else ())

    def away(self) -> contextlib.AbstractContextManager[None]:
        self.begin()
        self.replace_outdated()
        return contextlib.nullcontext() if self.context.elastic is None else membership.away(self)

    def expect_steps(self, steps: int) -> None:
        for observer in self.observers:
            observer.on_expected_steps(steps)
        if self.context.elastic is not None:
            self.context.elastic.expect_steps(steps)

    def await_run(self) -> bool:
        """Wait while the run is paused. False if that has left the gradients stale. Collective."""
        return self.context.elastic is None or membership.before_step(self)

    def resolved(self, levels: Sequence[Level]) -> Hierarchy:
        """Check levels against this job's workers, and return them as it would follow them."""
        hierarchy = Hierarchy(levels, self.hierarchy.workers, self.hierarchy.hosts)
        return hierarchy if self.context.elastic is None else membership.as_one_child(hierarchy)

    def start_automatic(self, levels: Sequence[Level]) -> None:
        """Before the first step, hand the levels over to a planner that begins with these."""
        hierarchy, self.given_hierarchy, self.state = self.resolved(levels), None, None
        self.context.intent = Intent(self.replicas)
        self.expect(hierarchy.as_json())
        self.adopt(hierarchy, RuleState.of(self.context, hierarchy, 0), 0)

    def set_levels(self, levels: Sequence[Level]) -> None:
        """Go on under a user's levels. If any worker's are refused, all raise and keep the old."""
        if self.given_hierarchy is None:
            raise ValueError("the automatic mode sets the levels itself")
        self.prepare("set_levels()")
        self.switch(self._agreed(lambda: self.resolved(levels), Hierarchy.as_json).levels)

    def switch(self, levels: Sequence[Level], lazily: bool = False) -> None:
        current, hierarchy = self.hierarchy, self.resolved(levels)
        if self.context.has_joined and self.state is not None:
            hierarchy = membership.under_the_same_rule(self.state, hierarchy)
            # A round that has just opened can stay in flight, as the next is a whole turn away.
            if self.clock != self.turn.began:
                self.land(None)
                membership.after_round(self)

        def build() -> RuleState | None:
            state = RuleState.of(self.context, hierarchy, self.clock)
            handover.check(self.state, state)
            return state

        with self.stopwatch.timing(Operation.CHANGE_OF_LEVELS), self.precisely():
            if handover.is_retiming(current, hierarchy):  # No model travels.
                if self.state is not None:
                    self.state.retime(hierarchy, self.clock)
                self.adopt(hierarchy, self.state, self.clock)
                return
            holding.agree_on_parameters(self)
            self.expect(hierarchy.as_json())
            new = self._agreed(build, lambda state: state.describe() if state else [])
            self.land(None)
            inheritance = handover.Inheritance(self.state, new, self.clock, lazily)
            differ = not self.at_common_point or any(level.compress for level in current.levels)
            if differ and not inheritance.anchor:
                self.synchronize()
            self.adopt(hierarchy, new, self.clock)
            if new is not None:
                new.follow_user(self.clock)
            inheritance.pass_on()
            self.at_common_point &= not inheritance.anchor

    def start_afresh(self) -> None:
        """Note that all workers were given the same weights, foreign to the rules' state."""
        self.at_common_point = True
        if self.state is not None:
            self.state.in_flight.drop()
            self.state.started, self.state.expected = False, None

    def own_weights(self) -> contextlib.AbstractContextManager[None]:
        return self.mean.own_weights()

    def require_own_weights(self, call: str) -> None:
        self.mean.require_own_weights(call)

    def outer_names(self) -> list[str]:
        return self.state.outer_names() if self.state else []

    def check_state(self, state_dict: dict[str, Any]) -> None:
        _, schedule, options = stored.split(state_dict)
        if schedule is not None and self._can_resume(schedule, options):
            stored.prepared(self, self.given_hierarchy, schedule, options)

    @contextlib.contextmanager
    def loading(self, schedule: stored.Schedule, options: dict[str, Any] | None) -> Iterator[None]:
        """Check a stored state first, and take it up if the body of ``with`` succeeds."""
        if not self._can_resume(schedule, options):
            yield
            stored.restore_outdated(self, schedule)
            return
        hierarchy, state, synced = stored.prepared(self, self.given_hierarchy, schedule, options)
        yield
        if self.given_hierarchy is None:  # Whatever it says, a planner's levels are never fixed.
            schedule = replace(schedule, changed_at=schedule.changed_at or 0)
        stored.restore(self, hierarchy, state, synced, schedule, options)

    def saved_rules(self) -> dict[str, Any] | None:
        """Return the rules' part of a state dict, if any level keeps state."""
        self.renew_state()
        return stored_rules.saved_form(self.state, self.clock)

    def expect(self, levels: Sequence[dict[str, Any]]) -> None:
        overlapping = sum("overlap_steps" in level["options"] for level in levels)
        self.comm.open_background(overlapping)
        links, may_join = self.context.shard_links, any(level["options"] for level in levels)
        while may_join and len(links) <= overlapping:
            links.append(self._among_shards("joining shards"))

    def note_load(self, *_: object) -> None:
        """Weights are about to be loaded. Inside ``averaged()`` they would not last."""
        if self.state is not None and not self.mean.showing:
            self.state.note_load()

    def note_loaded(self, *_: object) -> None:
        if self.state is not None and not self.mean.showing:
            self.state.note_loaded()

    def connect(self, purpose: str) -> list[Connection]:
        found = self._among_shards(purpose)
        if isinstance(self.comm, RankCommunicator):
            with self.comm.connection.guard(purpose, self.clock, None):
                found.insert(0, self.comm.connection.another(purpose))
        return found

    def require_alike(self, what: str, settings: object) -> None:
        """Raise on all workers unless they have given ``what`` the same settings. Collective."""
        digests = self.poll(Operation.COMPARING, [zlib.crc32(repr(settings).encode())])
        for worker in (at for at, digest in enumerate(digests) if digest != digests[0]):
            message = f"worker {worker} has given {what} other arguments than worker 0"
            raise MismatchError(message, step=self.steps, worker=worker)

    def close(self) -> None:
        """Release all connections. A round in flight is waited for, so that peers can finish."""
        elastic = self.context.elastic
        if elastic is not None:  # Other jobs go on without this one, so its round is cut short.
            elastic.leave()
        for flight in itertools.chain(*self.state.in_flight.values()) if self.state else ():
            with contextlib.suppress(SyncError):
                flight.wait()
        self.comm.close()
        for connection in (each for links in self.context.shard_links for each in links):
            connection.close()
        if elastic is not None:
            elastic.close()

    def _can_resume(self, schedule: stored.Schedule, options: dict[str, Any] | None) -> bool:
        """Say whether a stored state can be taken up whole: not if the run has gone on since."""
        if self.context.elastic is None:
            return True
        same_levels = options is not None and schedule.levels == self.hierarchy.as_json()
        return membership.stands_at(self, schedule.listeners) and same_levels

    def _among_shards(self, purpose: str) -> list[Connection]:
        groups = self.replicas.shard_groups()
        return [Connection(group, self.context.timeout, purpose=purpose) for group in groups]

    def _agreed(self, make: Callable[[], T], describe: Callable[[T], object]) -> T:
        """Return ``make()``, if it succeeds on every rank, and all describe it alike."""

        def gather(report: dict[str, Any]) -> list[dict[str, Any]]:
            figures = ["error" in report, zlib.crc32(repr(report.get("result")).encode())]
            table = self.poll(Operation.CHANGE_OF_LEVELS, figures)
            return [
                {"error": "were refused"} if bad else {"result": digest} for bad, digest in table
            ]

        def failure(worker: int, fault: str) -> MismatchError:
            message = f"the levels stay as they are: worker {worker}'s new ones {fault}"
            return MismatchError(message, step=self.steps, worker=worker)

        made, digests = on_all(make, gather, failure, describe)
        for worker, digest in enumerate(digests):
            if digest != digests[0]:
                raise failure(worker, "are not worker 0's")
        return made
