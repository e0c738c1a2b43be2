"""Counting steps, and holding the rounds that fall due."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from hsgd.comm.handshake import Header, Operation
from hsgd.engine import holding, membership
from hsgd.engine.context import Context
from hsgd.engine.group import PARAMETERS_ARE_FIXED
from hsgd.engine.intent import Intent
from hsgd.engine.observers import Observer
from hsgd.engine.state import RuleState
from hsgd.engine.summary import ParameterSummary
from hsgd.replica.learners import Learner
from hsgd.replica.mean_view import MeanView
from hsgd.rules.inner_scaling import ScaledSettings
from hsgd.schedule.hierarchy import Group, Hierarchy

_log = logging.getLogger("hsgd")


class RoundScheduler:
    """Takes the local workers through the schedule: after each step, it lands and holds what's due.

    A front end calls ``before_step`` before an inner step and ``after_step`` after it.

    Attributes:
        clock: the count by which rounds fall due. Inside one job, it is the steps taken.
        offset: what a run across sites has counted beyond that.
        turn: across sites, the stretch of the clock that ends with the next global round.
        has_begun: whether the first step, or ``finish()``, has been called.
        loaded_entries: the observers' entries in the last loaded state, for those that come later.
        state: that of the levels' rules, if any keeps state.
        with_state: the numbers of those levels.
        everyone: the last level's one group, as a tuple.
        at_common_point: whether no step has been taken since all workers last held the same model.
        untouched: whether nothing has been stepped or loaded yet.
        is_outdated: whether loaded weights are older than the run's, which must replace them.
        has_just_caught_up: whether it has done so since its last round, and so may be out of step.
        rounds_moved: rises whenever a round has ended or landed.
        held: how many rounds each level has held as the outermost one due.
    """

    interrupted = False

    def __init__(self, context: Context, warmup_steps: int) -> None:
        self.context, self.comm, self.stopwatch = context, context.comm, context.comm.stopwatch
        self.mean, self.warmup_steps = MeanView(context.replicas), warmup_steps
        self.clock = self.offset = self.rounds_moved = 0
        self.turn, self.loaded_entries = membership.Turn(), dict[str, Any]()
        self.at_common_point = self.untouched = True
        self.has_begun = self.is_outdated = self.has_just_caught_up = False
        self.held: list[int] = []
        self.observers: list[Observer] = []
        self._routes: dict[int, str] = {}
        self.adopt(self.hierarchy, RuleState.of(context, self.hierarchy, 0), None)

    @property
    def steps(self) -> int:
        """The run's count of steps."""
        return self.clock + self.offset

    @property
    def has_ended(self) -> bool:
        """Whether other sites have finished the run, so that this job may take no step."""
        return self.context.elastic is not None and self.context.elastic.has_ended

    @property
    def hierarchy(self) -> Hierarchy:
        """The levels in force."""
        return self.comm.hierarchy

    @property
    def corrects_drift(self) -> bool:
        """Whether an inner step must be wrapped in ``corrected``."""
        return self.state is not None and self.state.drift is not None

    def adopt(self, hierarchy: Hierarchy, state: RuleState | None, changed_at: int | None) -> None:
        """Follow these levels from now on. Local."""
        self.comm.follow(hierarchy)
        self.state, self.context.changed_at = state, changed_at
        if state is None and self.context.intent is not None:  # It will not see the next steps.
            self.context.intent.load((), ())
        self.everyone = (hierarchy.everyone,)
        self.with_state = self.context.levels_with_state(hierarchy)
        depth = len(hierarchy.levels)  # The outermost level goes on counting.
        self.held, self._unlogged = ([0] * depth + self.held)[-depth:], set(range(depth))
        membership.plan_turn(self)
        for observer in self.observers:
            observer.on_new_levels()

    def corrected(
        self, learner: Learner, part: Optimizer | None = None
    ) -> contextlib.AbstractContextManager[None]:
        """Wrap an inner optimizer's step, so that it sees gradients with their drift terms."""
        if self.state is None or self.state.drift is None:
            return contextlib.nullcontext()
        return self.state.drift.corrected(learner, self.context.replicas.synced.positions, part)

    def scaled(self, optimizer: Optimizer) -> ScaledSettings:
        """Wrap an inner optimizer's step, so that it has the settings of ``scale_inner``."""
        is_on = self.hierarchy.levels[-1].scale_inner and self.clock >= self.warmup_steps
        return ScaledSettings(optimizer, self.context.split() if is_on else None)

    def wanting_gradients(self) -> list[Observer]:
        """List the observers that must be shown this step's gradients."""
        return [observer for observer in self.observers if observer.wants_gradients]

    def show_gradients(self, *, finished: bool = False, grad_scale: Tensor | None = None) -> None:
        """Let those observers see the gradients, before the inner optimizer uses them."""
        for observer in self.wanting_gradients():
            observer.on_gradients(finished=finished, grad_scale=grad_scale)

    def prepare(self, call: str, counting: bool = True) -> None:
        """Take in what the user has done to the model, before any call that changes its weights.

        ``call`` names that call in errors. It is ``counting`` unless it goes on with the same step.
        """
        self.replace_outdated()
        self.mean.require_own_weights(call)
        replicas = self.context.replicas
        if self.untouched:  # Parameters may have been frozen since construction.
            replicas.synced.restart(replicas.listed())
        elif self.state is not None:
            replicas.synced.follow(replicas.listed())
        replicas.synced.look_for_thaw(counting)
        self.untouched = False
        if self.state is not None and (state := self.renew_state()) is not None:
            state.follow_user(self.clock)

    def before_step(self) -> None:
        """Get ready for an inner step."""
        self.prepare("step()")
        if (intent := self._intent) is not None:
            intent.edits.before_step()
            if self._may_overshoot():
                intent.bounds.before_step()

    def begin(self) -> None:
        """Tell the observers, once, that the user has done setting up. Collective."""
        if not self.has_begun:
            self.replace_outdated()
            self.has_begun = True
            for observer in list(self.observers):
                observer.on_begin()

    def replace_outdated(self) -> None:
        """If the weights that were loaded are older than the run's, take the run's. Collective."""
        if self.is_outdated and self.state is not None:
            self.is_outdated, self.state.expected = False, None
            membership.catch_up(self, keep_learning=False)

    def renew_state(self, anyway: bool = False) -> RuleState | None:
        """Start the rules' state anew, if it no longer fits the parameters."""
        if self.state is not None and (anyway or not self.state.fits()):
            if self.context.has_joined:
                raise ValueError(PARAMETERS_ARE_FIXED)
            if self.state.started:
                _log.warning("the parameters have changed, so the level options start afresh")
            self.state.in_flight.drop()
            self.state = None  # This comes first, to make room.
            self.state = RuleState.of(self.context, self.hierarchy, self.clock)
        return self.state

    @contextlib.contextmanager
    def precisely(self, lasting: bool = True) -> Iterator[None]:
        """Wrap all that moves the weights, so that it moves the optimizer's copies of them too.

        A move that is not ``lasting`` will be taken back before the next step.
        """
        if self.hierarchy.workers == 1 and self.state is None:
            yield
            return
        replicas, levels = self.context.replicas, self.hierarchy.levels
        follows = lasting and any(level.average_state_every != 1 for level in levels)
        own_weights = replicas.own_weights.following(replicas.learners() if follows else ())
        with self._writing(), own_weights, replicas.at_full_precision():
            yield

    def will_move(self) -> bool:
        """Whether a round is due, or lands, after the next step."""
        step = self.clock + 1
        return self._lands_by(step) or step <= self.warmup_steps or bool(self._due_after(step))

    def _may_overshoot(self) -> bool:
        """Whether that round has rules. A plain mean stays among the workers' values."""
        step = self.clock + 1
        top = max((group.level for group in self._due_after(step)), default=-1)
        return self._lands_by(step) or any(level <= top for level in self.with_state)

    def _lands_by(self, step: int | None) -> bool:
        flights = self.state.in_flight if self.state else None
        return bool(flights and flights.lands_by(step))

    def after_step(self) -> None:
        """Count an inner step, and land and hold the rounds that are due after it."""
        self.clock += 1
        if (intent := self._intent) is not None:
            intent.edits.after_step()
            intent.bounds.after_step()
        for observer in self.observers:
            observer.on_update()
        self._run_due(None)
        if intent is not None:
            intent.bounds.after_round(intent.edits.ignoring)
            intent.edits.after_rounds()
        for observer in self.observers:
            observer.on_step()

    def sit_out(self) -> None:
        """Across sites: see a global round through now, though the turn is not over. Collective."""
        self.begin()
        self.prepare("drawing batches", counting=False)
        if self.state is not None and self.hierarchy.everyone not in self.state.in_flight:
            self.turn.due = self.clock
            self._run_due(None)
        self.land_rounds()

    def land_rounds(self) -> None:
        """Land all rounds in flight now, and across sites take in their records. Collective."""
        self.land(None)
        self._follow_membership()

    def synchronize(self) -> None:
        """Give all of the job's workers their exact mean. The schedule does not move."""
        self.prepare("synchronize()")
        with self.precisely():
            self._synchronize(Operation.SYNCHRONIZE, None)
        self.note_mean()

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        """Hold that mean inside ``with``, and then give each worker its own model back."""

        def take_mean() -> bool:
            with self.stopwatch.timing(Operation.AVERAGED), self.precisely(lasting=False):
                header = Header(Operation.AVERAGED, self.clock)
                return holding.try_plainly(self, self.everyone, header).summary is None

        self.replace_outdated()
        replicas = self.context.replicas
        evaluating = replicas.own_weights.evaluating(replicas.learners())
        with self._writing(), evaluating, self.mean.shown(take_mean):
            self.note_mean()
            try:
                yield
            finally:
                replicas.own_weights.evaluate_again()

    def note_mean(self) -> None:
        """Tell the observers that the user has been given the mean, or all workers' models."""
        for observer in self.observers:
            observer.on_mean()

    def finish(self) -> None:
        """Follow the schedule without stepping until a global round finds everyone finished."""
        self.begin()
        self.prepare("finish()")
        for observer in self.observers:
            observer.on_out_of_data()
        is_alone = self.hierarchy.workers == 1 and self.context.elastic is None
        replicas = self.context.replicas
        with replicas.own_weights.ending(() if is_alone else replicas.learners()):
            while not self.has_ended and not self._try_to_finish():
                pass
        for observer in self.observers:
            observer.on_finish()
            observer.on_jump()

    def land(self, step: int | None, finished_after: int | None = None) -> None:
        """Land the rounds in flight that are due by ``step``, or all."""
        if self.state is not None and self._lands_by(step):
            with self.stopwatch.timing("landing"), self.precisely():
                landed = []
                for group, outcome in self.state.land(step, finished_after):
                    holding.conclude(self, [group], Operation.ROUND, outcome, replaced=False)
                    landed.append(outcome)
                    for observer in self.observers:
                        observer.on_landing(group.level, self.state.groups[group].seconds)
                for summary in (outcome.summary for outcome in landed if outcome.summary):
                    holding.adopt_summary(self, ParameterSummary(*summary))

    def route(self, level: int) -> str | None:
        """Say in words how a level's rounds travel, once that is decided."""
        if self.context.elastic and self.context.is_elastic(self.hierarchy, level):
            return self.context.elastic.route
        return self.comm.route(level)

    @property
    def _intent(self) -> Intent | None:
        """Plain means do no harm to an edit or a bound."""
        return None if self.state is None else self.context.intent

    def _writing(self) -> contextlib.AbstractContextManager[None]:
        if self.context.intent is None:
            return contextlib.nullcontext()
        return self.context.intent.writing(self.state.groups if self.state else ())

    def _try_to_finish(self) -> bool:
        """Return False if another site turns out to be training still, or has ended the run."""
        taken, level = self.clock, 0
        while True:
            self.show_gradients(finished=True)
            interval = self.groups_at(level)[0].interval
            warming_up = self.clock < self.warmup_steps
            self.clock += 1 if warming_up else interval - self.context.phase(self.clock) % interval
            self.clock = min(self.clock, self.turn.due or self.clock)
            groups = self._due_after(self.clock)
            most = self._run_due(taken)
            if self.has_ended:
                return False
            if most is not None and groups == self.everyone:
                break
            if most is not None:  # Nothing more can change inside this group.
                level = max(level, groups[0].level + 1)
        with self.precisely():
            if self.state is not None:
                self.state.in_flight.drop()
            if groups[0].level in self.with_state and not warming_up:
                self.held[-1] -= 1  # That round was called off for this one.
                self._synchronize(Operation.SYNCHRONIZE, None)
            self.clock = most
            if self.state is not None:
                self.state.after_synchronize(most)
            return self.context.elastic is None or membership.finish(self)

    def _due_after(self, step: int) -> tuple[Group, ...]:
        """List the local groups whose rounds are due. Across sites, the turn has a say."""
        if step <= self.warmup_steps or step == self.turn.due:
            return self.everyone
        groups = self.comm.due(self.context.phase(step))
        if self.turn.due is not None and groups == self.everyone:
            return self.groups_at(groups[0].level - 1) if groups[0].level else ()
        return groups

    def _run_due(self, finished_after: int | None) -> int | None:
        """Land and hold this step's rounds. If all members have finished, return their most steps.

        A worker that is out of data gives the steps that it ``finished_after``.
        """
        is_training, ends_turn = finished_after is None, self.clock == self.turn.due
        if ends_turn:
            membership.skip_to_round(self, may_chase=is_training)
        self.at_common_point = False
        self.land(self.clock, finished_after)
        flights = self.state.in_flight if self.state else None
        if flights and any(flights.is_full(e, self.hierarchy) for e in self._due_after(self.clock)):
            self.land(None, finished_after)
        self._follow_membership()
        if self.has_ended or not (groups := self._due_after(self.clock)):
            return None
        # A site of one worker has such an empty round after every step.
        is_empty = self.hierarchy.workers == 1 and groups != self.everyone
        is_empty = is_empty and all(level > groups[0].level for level in self.with_state)
        with contextlib.nullcontext() if is_empty else self.precisely():
            if self.clock <= self.warmup_steps:
                most = self._synchronize(Operation.ROUND, finished_after)
            else:
                if ends_turn:
                    membership.end_turn(self)
                most = self._hold(groups, Header(Operation.ROUND, self.clock, 0, finished_after))
                self._follow_membership()
                if ends_turn:
                    membership.plan_turn(self)
        for observer in list(self.observers) if groups == self.everyone else ():
            observer.on_global_round(finished=not is_training)
        return most

    def _follow_membership(self) -> None:
        if self.context.elastic is not None:
            membership.after_round(self)

    def _hold(self, groups: Sequence[Group], header: Header) -> int | None:
        levels, watch = sorted({group.level for group in groups}), self.stopwatch
        before = watch.communicating, watch.waiting
        with watch.timing(f"round, level {levels[-1]}"):
            for level in levels:
                own = [group for group in groups if group.level == level]
                most = holding.climb(self, own, header)
                self.held[level] += 1
                self._log_route(level)
        for observer in self.observers:
            observer.on_round(
                levels[-1], watch.communicating - before[0], watch.waiting - before[1]
            )
        if groups == self.everyone:
            last = self.hierarchy.levels[-1]
            self.at_common_point = not (
                last.overlap_steps or last.residual_in_model or last.fragments > 1
            )
        return most

    def _synchronize(self, operation: Operation, finished_after: int | None) -> int | None:
        self.land(None)
        self._follow_membership()
        for state in self.state.groups.values() if self.state else ():
            state.release_room()
        with self.stopwatch.timing(Operation.SYNCHRONIZE):
            header = Header(operation, self.clock, 0, finished_after)
            most = holding.hold_plainly(self, self.everyone, header)
            if self.state is not None:
                self.state.after_synchronize(self.clock)
        self.held[-1] += 1
        self.at_common_point = True
        return most

    def groups_at(self, level: int) -> tuple[Group, ...]:
        """List a level's groups that have a local worker."""
        return self.hierarchy.groups_with(self.comm.local_workers, level)

    def _log_route(self, level: int) -> None:
        if level in self._unlogged and (route := self.route(level)):
            self._unlogged.remove(level)
            leads = self.groups_at(level)[0].workers[0] in self.comm.local_workers
            if leads and route != self._routes.get(level):
                _log.info("level %d takes its means by %s", level, route)
            self._routes[level] = route
