"""Counting steps, and holding the rounds that fall due."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Sequence

from torch import Tensor
from torch.optim import Optimizer

from hsgd.comm.handshake import Header, Operation
from hsgd.engine import healing
from hsgd.engine.context import Context
from hsgd.engine.observers import Observer
from hsgd.engine.round import Outcome, Round
from hsgd.engine.state import RuleState
from hsgd.engine.summary import ParameterSummary
from hsgd.replica.learners import Learner
from hsgd.replica.mean_view import MeanView
from hsgd.schedule.hierarchy import Group, Hierarchy

_log = logging.getLogger("hsgd")


class RoundScheduler:
    """Walks the local workers through the schedule."""

    def __init__(self, context: Context, warmup_steps: int) -> None:
        self.context, self.comm, self.stopwatch = context, context.comm, context.comm.stopwatch
        self.mean, self.warmup_steps = MeanView(context.replicas), warmup_steps
        self.steps, self.at_common_point = 0, True
        #: Whether nothing has been stepped or loaded yet.
        self.untouched = True
        #: Rises whenever a round has ended or landed.
        self.rounds_moved = 0
        #: How many rounds each level has held as the outermost one due.
        self.held: list[int] = []
        self.observers: list[Observer] = []
        self._routes: dict[int, str] = {}
        self.adopt(self.hierarchy, RuleState.of(context, self.hierarchy, 0), None)

    @property
    def hierarchy(self) -> Hierarchy:
        return self.comm.hierarchy

    def adopt(self, hierarchy: Hierarchy, state: RuleState | None, changed_at: int | None) -> None:
        """Follow these levels from now on. Local."""
        self.comm.follow(hierarchy)
        self.state, self.context.changed_at = state, changed_at
        self._everyone = (hierarchy.everyone,)
        self._has_options = [level.has_rules for level in hierarchy.levels]
        depth = len(hierarchy.levels)  # the outermost level goes on counting
        self.held, self._unlogged = ([0] * depth + self.held)[-depth:], set(range(depth))
        for observer in self.observers:
            observer.on_new_levels()

    @property
    def corrects_drift(self) -> bool:
        return self.state is not None and self.state.drift is not None

    def corrected(
        self, learner: Learner, part: Optimizer | None = None
    ) -> contextlib.AbstractContextManager[None]:
        """Wraps an inner optimizer's step."""
        if self.state is None or self.state.drift is None:
            return contextlib.nullcontext()
        return self.state.drift.corrected(learner, self.context.replicas.synced.positions, part)

    def wanting_gradients(self) -> list[Observer]:
        return [each for each in self.observers if each.wants_gradients]

    def show_gradients(self, *, finished: bool = False, grad_scale: Tensor | None = None) -> None:
        for observer in self.wanting_gradients():
            observer.on_gradients(finished=finished, grad_scale=grad_scale)

    def prepare(self, call: str, counting: bool = True) -> None:
        """Comes before every call that changes the workers' own weights."""
        self.mean.require_own_weights(call)
        replicas = self.context.replicas
        if self.untouched:  # parameters may have been frozen since construction
            replicas.synced.restart(replicas.listed())
        elif self.state is not None:
            replicas.synced.follow(replicas.listed())
        replicas.synced.look_for_thaw(counting)
        self.untouched = False
        if self.state is not None:
            self.renew_state().take_stock(self.steps)  # type: ignore[union-attr]

    def renew_state(self, anyway: bool = False) -> RuleState | None:
        """Start the rules' state anew, if it no longer fits the parameters."""
        if self.state is not None and (anyway or not self.state.fits()):
            if self.state.started:
                _log.warning("the parameters have changed, so the level options start afresh")
            self.state.drop_in_flight()
            self.state = None  # first, to make room
            self.state = RuleState.of(self.context, self.hierarchy, self.steps)
        return self.state

    def precisely(self) -> contextlib.AbstractContextManager[None]:
        """Wraps all that moves the weights."""
        alone = self.hierarchy.workers == 1 and self.state is None
        return contextlib.nullcontext() if alone else self.context.replicas.at_full_precision()

    def agree_on_roster(self) -> None:
        """Collective."""
        header = Header(Operation.CHANGE_OF_LEVELS, self.steps)
        self.comm.handshake(self._everyone, header)
        own = ParameterSummary.of(self.context.replicas.synced, self._counts)
        heard = [ParameterSummary(*each) for each in self.comm.gather(self._everyone[0], list(own))]
        merged, alike = ParameterSummary.merged(heard, [False] * len(heard))
        if not alike:
            self._adopt_census(merged)

    def will_move(self) -> bool:
        """Whether a round is due, or lands, after the next step."""
        step = self.steps + 1
        lands = self.state is not None and bool(self.state.lands_by(step))
        return lands or step <= self.warmup_steps or bool(self.comm.due(self.context.phase(step)))

    def after_step(self) -> None:
        self.steps += 1
        self._attend(None)
        for observer in self.observers:
            observer.on_step()

    def synchronize(self) -> None:
        self.prepare("synchronize()")
        with self.precisely():
            self._synchronize(Operation.SYNCHRONIZE, None)

    def averaged(self) -> contextlib.AbstractContextManager[None]:
        def take_mean() -> bool:
            with self.stopwatch.timing(Operation.AVERAGED), self.precisely():
                header = Header(Operation.AVERAGED, self.steps)
                return self._try_plainly(self._everyone, header).census is None

        return self.mean.shown(take_mean)

    def finish(self) -> None:
        """Follow the schedule without stepping until a global round finds everyone finished."""
        self.prepare("finish()")
        taken, level, phase = self.steps, 0, self.context.phase
        for observer in self.observers:
            observer.on_out_of_data()
        while True:
            self.show_gradients(finished=True)
            interval = self._groups_at(level)[0].interval
            warming_up = self.steps < self.warmup_steps
            self.steps += 1 if warming_up else interval - phase(self.steps) % interval
            (group,) = self._everyone if warming_up else self.comm.due(phase(self.steps))
            if (most := self._attend(taken)) is not None:
                if (group,) == self._everyone:
                    break
                level = max(level, group.level + 1)  # nothing more can change inside this group
        with self.precisely():
            if self.state is not None:
                self.state.drop_in_flight()
            if self._has_options[-1] and not warming_up:
                self.held[-1] -= 1  # that round was called off for this one
                self._synchronize(Operation.SYNCHRONIZE, None)
            self.steps = most
            if self.state is not None:
                self.state.after_synchronize(most)
            concluded = self._conclude(most)
        if not concluded:
            return self.finish()
        for observer in self.observers:
            observer.on_finish()
            observer.on_jump()

    def land(self, step: int | None, finished_after: int | None = None) -> None:
        """The rounds in flight that are due by ``step``, or all."""
        if self.state is not None and self.state.in_flight and self.state.lands_by(step):
            with self.stopwatch.timing("landing"), self.precisely():
                landed = []
                for group, outcome in self.state.land(step, finished_after):
                    self._settle([group], Operation.ROUND, outcome, replaced=False)
                    landed.append(outcome)
                    for observer in self.observers:
                        observer.on_landing(group.level, self.state.groups[group].seconds)
                for census in (each.census for each in landed if each.census):
                    self._adopt_census(ParameterSummary(*census))

    def route(self, level: int) -> str | None:
        return self.comm.route(level)

    def _conclude(self, most: int) -> bool:
        """The workers hold their last mean. False if others, elsewhere, turn out to be training."""
        return True

    def _attend(self, finished_after: int | None) -> int | None:
        """Land and hold this step's rounds. If all members have finished, their most steps."""
        self.at_common_point = False
        self.land(self.steps, finished_after)
        warming_up = self.steps <= self.warmup_steps
        groups = self._everyone if warming_up else self.comm.due(self.context.phase(self.steps))
        if not groups:
            return None
        with self.precisely():
            if warming_up:
                most = self._synchronize(Operation.ROUND, finished_after)
            else:
                most = self._hold(groups, Header(Operation.ROUND, self.steps, 0, finished_after))
        for observer in list(self.observers) if groups == self._everyone else ():
            observer.on_global_round(finished=finished_after is not None)
        return most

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
            groups = [each for each in self._groups_at(level) if each.workers[0] in workers]
            if self._has_options[level]:
                most = self._hold_with_rules(groups, header, level == top)
            elif level == top or self._has_options[level + 1]:  # else the next mean covers this one
                most = self._hold_plainly(groups, header)
                self.state.follow_model(level, workers)
        return most

    def _hold_plainly(self, groups: Sequence[Group], header: Header) -> int | None:
        while (outcome := self._try_plainly(groups, header)).census is not None:
            pass
        return outcome.all_finished_after

    def _try_plainly(self, groups: Sequence[Group], header: Header) -> Outcome:
        if all(len(group.workers) == 1 for group in groups):
            return Outcome(header.step, False, [], all_finished_after=header.finished_after)
        header, state = self._announced(header), self.state
        catch_up = state.catch_up if state and header.finished_after is not None else None
        outcome = Round(self.context, groups, header, self._counts, catch_up=catch_up).run()
        self._settle(groups, header.operation, outcome, replaced=True)
        if outcome.census is not None:
            self._adopt_census(ParameterSummary(*outcome.census))
        return outcome

    def _hold_with_rules(self, groups: list[Group], header: Header, top: bool) -> int | None:
        assert self.state is not None
        outcomes = self.state.hold(groups, self._announced(header), top)
        if outcomes and outcomes[0].census is not None:
            self._adopt_census(ParameterSummary(*outcomes[0].census))
            return self._hold_with_rules(groups, header, top)
        for group, outcome in zip(groups, outcomes, strict=False):
            self._settle([group], header.operation, outcome, not top or group.fragments == 1)
        if outcomes:
            self.state.follow_model(groups[0].level, {w for g in groups for w in g.workers})
        elif header.finished_after is not None:
            outcomes = [self.state.in_flight[groups[0]].wait()]
        return outcomes[0].all_finished_after if outcomes else None

    def _announced(self, header: Header) -> Header:
        header = self.context.announce(header)
        if self.state is not None:
            self.state.grow(self.steps)
            self.context.look()
        return header

    @property
    def _counts(self) -> Sequence[int]:
        return () if self.state is None else self.state.counts

    def _adopt_census(self, census: ParameterSummary) -> None:
        replicas = self.context.replicas
        replicas.synced.adopt(census.positions, census.moving, census.precision)
        replicas.widen()
        if (state := self.renew_state(anyway=not census.nested)) is not None:
            for count in census.counts if census.nested else ():
                state.grow(self.steps, count)
            state.take_stock(self.steps)

    def _settle(
        self, groups: Sequence[Group], operation: Operation, outcome: Outcome, replaced: bool
    ) -> None:
        if broken := outcome.nonfinite:
            group = next(each for each in groups if broken[0] in each.workers)
            header = Header(operation, outcome.step)
            healing.settle(self.context, self.state, group, header, broken, replaced)
        self.rounds_moved += operation is not Operation.AVERAGED
        self.context.replicas.renew(self.context.rows_of(groups))
        if tuple(groups) == self._everyone and operation is not Operation.AVERAGED:
            self.context.replicas.synced.put_to_rest(outcome.frozen)

    def _synchronize(self, operation: Operation, finished_after: int | None) -> int | None:
        self.land(None)
        for each in self.state.groups.values() if self.state else ():
            each.release_room()
        with self.stopwatch.timing(Operation.SYNCHRONIZE):
            header = Header(operation, self.steps, 0, finished_after)
            most = self._hold_plainly(self._everyone, header)
            if self.state is not None:
                self.state.after_synchronize(self.steps)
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
