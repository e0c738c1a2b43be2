"""Counting steps, and holding the rounds that fall due."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from hsgd.comm.handshake import Header, Operation
from hsgd.engine import aggregation, healing, membership
from hsgd.engine.context import Context
from hsgd.engine.group import PARAMETERS_ARE_FIXED
from hsgd.engine.intent import Intent
from hsgd.engine.observers import Observer
from hsgd.engine.round import Outcome, Round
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
        self._everyone = (hierarchy.everyone,)
        self._with_state = self.context.levels_with_state(hierarchy)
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
            self.state.drop_in_flight()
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

    def agree_on_parameters(self) -> None:
        """Make all workers sync the same parameters, before the levels change. Collective."""
        self.comm.handshake(self._everyone, Header(Operation.CHANGE_OF_LEVELS, self.clock))
        own = ParameterSummary.of(self.context.replicas.synced, self._counts)
        heard = [ParameterSummary(*each) for each in self.comm.gather(self._everyone[0], [*own])]
        merged, alike = ParameterSummary.merged(heard, [False] * len(heard))
        if not alike:
            self._adopt_summary(merged)

    def will_move(self) -> bool:
        """Whether a round is due, or lands, after the next step."""
        step = self.clock + 1
        lands = self.state is not None and bool(self.state.lands_by(step))
        return lands or step <= self.warmup_steps or bool(self._due_after(step))

    def _may_overshoot(self) -> bool:
        """Whether that round has rules. A plain mean stays among the workers' values."""
        step = self.clock + 1
        top = max((group.level for group in self._due_after(step)), default=-1)
        lands = self.state is not None and bool(self.state.lands_by(step))
        return lands or any(level <= top for level in self._with_state)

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
                return self._try_plainly(self._everyone, header).summary is None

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
        if self.state is not None and self.state.in_flight and self.state.lands_by(step):
            with self.stopwatch.timing("landing"), self.precisely():
                landed = []
                for group, outcome in self.state.land(step, finished_after):
                    self._conclude([group], Operation.ROUND, outcome, replaced=False)
                    landed.append(outcome)
                    for observer in self.observers:
                        observer.on_landing(group.level, self.state.groups[group].seconds)
                for summary in (outcome.summary for outcome in landed if outcome.summary):
                    self._adopt_summary(ParameterSummary(*summary))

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
            interval = self._groups_at(level)[0].interval
            warming_up = self.clock < self.warmup_steps
            self.clock += 1 if warming_up else interval - self.context.phase(self.clock) % interval
            self.clock = min(self.clock, self.turn.due or self.clock)
            groups = self._due_after(self.clock)
            most = self._run_due(taken)
            if self.has_ended:
                return False
            if most is not None and groups == self._everyone:
                break
            if most is not None:  # Nothing more can change inside this group.
                level = max(level, groups[0].level + 1)
        with self.precisely():
            if self.state is not None:
                self.state.drop_in_flight()
            if groups[0].level in self._with_state and not warming_up:
                self.held[-1] -= 1  # That round was called off for this one.
                self._synchronize(Operation.SYNCHRONIZE, None)
            self.clock = most
            if self.state is not None:
                self.state.after_synchronize(most)
            return self.context.elastic is None or membership.finish(self)

    def _due_after(self, step: int) -> tuple[Group, ...]:
        """List the local groups whose rounds are due. Across sites, the turn has a say."""
        if step <= self.warmup_steps or step == self.turn.due:
            return self._everyone
        groups = self.comm.due(self.context.phase(step))
        if self.turn.due is not None and groups == self._everyone:
            return self._groups_at(groups[0].level - 1) if groups[0].level else ()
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
        state = self.state
        if state and state.in_flight and any(map(state.is_full, self._due_after(self.clock))):
            self.land(None, finished_after)
        self._follow_membership()
        if self.has_ended or not (groups := self._due_after(self.clock)):
            return None
        # A site of one worker has such an empty round after every step.
        is_empty = self.hierarchy.workers == 1 and groups != self._everyone
        is_empty = is_empty and all(level > groups[0].level for level in self._with_state)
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
        for observer in list(self.observers) if groups == self._everyone else ():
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
                most = self._climb([group for group in groups if group.level == level], header)
                self.held[level] += 1
                self._log_route(level)
        for observer in self.observers:
            observer.on_round(
                levels[-1], watch.communicating - before[0], watch.waiting - before[1]
            )
        if groups == self._everyone:
            last = self.hierarchy.levels[-1]
            self.at_common_point = not (
                last.overlap_steps or last.residual_in_model or last.fragments > 1
            )
        return most

    def _climb(self, outermost: list[Group], header: Header) -> int | None:
        """Hold the rounds inside these groups of one level, innermost first, and then theirs."""
        if self.state is None:
            return self._hold_plainly(outermost, header)
        top, workers = outermost[0].level, {w for group in outermost for w in group.workers}
        for level in range(top + 1):
            groups = [group for group in self._groups_at(level) if group.workers[0] in workers]
            if level in self._with_state:
                most = self._hold_with_rules(groups, header, level == top)
            elif level == top or level + 1 in self._with_state:  # Else the next mean covers it.
                most = self._hold_plainly(groups, header)
                self.state.follow_model(level, workers)
        return most

    def _hold_plainly(self, groups: Sequence[Group], header: Header) -> int | None:
        """Try again until the members sync the same parameters."""
        while (outcome := self._try_plainly(groups, header)).summary is not None:
            pass
        return outcome.all_finished_after

    def _try_plainly(self, groups: Sequence[Group], header: Header) -> Outcome:
        # A lone worker has nobody to average with. But before other jobs get its model, it too
        # must look for non-finite values.
        must_check = self.context.elastic is not None and header.operation is Operation.SYNCHRONIZE
        follows_inner = header.operation is Operation.ROUND and self.clock > self.warmup_steps
        anchors = None if follows_inner else aggregation.anchors_in(self.state, groups[0].level)
        if all(len(group.workers) == 1 for group in groups) and not (must_check or anchors):
            return Outcome(header.step, False, [], all_finished_after=header.finished_after)
        header, state, counts = self._announced(header), self.state, self._counts
        land = state.land_deferred if state and header.finished_after is not None else None
        outcome = Round(
            self.context, groups, header, counts, land_deferred=land, anchors=anchors
        ).run()
        self._conclude(groups, header.operation, outcome, replaced=True)
        if outcome.summary is not None:
            self._adopt_summary(ParameterSummary(*outcome.summary))
        return outcome

    def _hold_with_rules(self, groups: list[Group], header: Header, top: bool) -> int | None:
        assert self.state is not None
        outcomes = self.state.hold(groups, self._announced(header), top)
        if outcomes and outcomes[0].summary is not None:
            self._adopt_summary(ParameterSummary(*outcomes[0].summary))
            return self._hold_with_rules(groups, header, top)
        for group, outcome in zip(groups, outcomes, strict=False):
            self._conclude([group], header.operation, outcome, not top or group.fragments == 1)
        if outcomes:
            self.state.follow_model(groups[0].level, {w for g in groups for w in g.workers})
        elif header.finished_after is not None:
            outcomes = [self.state.in_flight[groups[0]][-1].wait()]
        return outcomes[0].all_finished_after if outcomes else None

    def _announced(self, header: Header) -> Header:
        header = self.context.announce(header)
        if self.state is not None:
            self.state.grow(self.clock)
            self.context.refresh()
        return header

    @property
    def _counts(self) -> Sequence[int]:
        return () if self.state is None else self.state.counts

    def _adopt_summary(self, summary: ParameterSummary) -> None:
        replicas = self.context.replicas
        replicas.synced.adopt(summary.positions, summary.moving, summary.precision)
        replicas.widen()
        if (state := self.renew_state(anyway=not summary.nested)) is not None:
            for count in summary.counts if summary.nested else ():
                state.grow(self.clock, count)
            state.follow_user(self.clock)

    def _conclude(
        self, groups: Sequence[Group], operation: Operation, outcome: Outcome, replaced: bool
    ) -> None:
        """Do what follows any round. It may have ``replaced`` all of its members' tensors."""
        if broken := outcome.nonfinite:
            group = next(group for group in groups if broken[0] in group.workers)
            header = Header(operation, outcome.step)
            healing.raise_or_heal(self.context, self.state, group, header, broken, replaced)
        self.rounds_moved += operation is not Operation.AVERAGED
        self.context.replicas.renew(self.context.rows_of(groups))
        if tuple(groups) == self._everyone and operation is not Operation.AVERAGED:
            self.context.replicas.synced.put_to_rest(outcome.frozen)

    def _synchronize(self, operation: Operation, finished_after: int | None) -> int | None:
        self.land(None)
        self._follow_membership()
        for state in self.state.groups.values() if self.state else ():
            state.release_room()
        with self.stopwatch.timing(Operation.SYNCHRONIZE):
            header = Header(operation, self.clock, 0, finished_after)
            most = self._hold_plainly(self._everyone, header)
            if self.state is not None:
                self.state.after_synchronize(self.clock)
        self.held[-1] += 1
        self.at_common_point = True
        return most

    def _groups_at(self, level: int) -> tuple[Group, ...]:
        return self.hierarchy.groups_with(self.comm.local_workers, level)

    def _log_route(self, level: int) -> None:
        if level in self._unlogged and (route := self.route(level)):
            self._unlogged.remove(level)
            leads = self._groups_at(level)[0].workers[0] in self.comm.local_workers
            if leads and route != self._routes.get(level):
                _log.info("level %d takes its means by %s", level, route)
            self._routes[level] = route
