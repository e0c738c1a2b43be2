"""Counting steps and holding the rounds that fall due."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from torch import Tensor

from hsgd.averaging import option_state
from hsgd.averaging.group_round import Outcome
from hsgd.averaging.learners import Learner
from hsgd.averaging.local import LocalState
from hsgd.averaging.options import Options
from hsgd.averaging.plain import PlainRounds
from hsgd.hierarchy import Group
from hsgd.transport.header import Header, Operation


class GradientObserver(Protocol):
    """Called on every worker at the first step after all held the same model. May communicate."""

    def __call__(self, *, finished: bool, grad_scale: Tensor | None) -> None: ...


class Rounds:
    """The schedule of the local workers, and what happens at each point of it."""

    def __init__(self, local: LocalState, warmup_steps: int) -> None:
        self.transport, self.replicas = local.transport, local.replicas
        self.warmup_steps = warmup_steps
        self.steps = 0
        #: Whether no step has been taken since all workers last held the same model.
        self.at_common_point = True
        hierarchy = self.transport.hierarchy
        #: How many rounds each level has held as the outermost one due.
        self.held = [0] * len(hierarchy.levels)
        self.observers: list[GradientObserver] = []
        self._has_options = [bool(level.options) for level in hierarchy.levels]
        self.options = Options(local) if any(self._has_options) else None
        if self.options is not None:
            self.options.grow(0)
        self._plain = PlainRounds(local)
        self._everyone = (hierarchy.everyone,)
        #: While the model holds the mean, the weights that it had.
        self._own: list[Tensor] | None = None
        self.heals = local.heals

    @property
    def corrects_drift(self) -> bool:
        return self.options is not None and self.options.local.drift is not None

    def corrected(self, learner: Learner) -> contextlib.AbstractContextManager[None]:
        """Wraps an inner optimizer's step."""
        drift = None if self.options is None else self.options.local.drift
        return contextlib.nullcontext() if drift is None else drift.corrected(learner)

    def notify_observers(self, *, finished: bool = False, grad_scale: Tensor | None = None) -> None:
        if self.at_common_point:
            for observer in self.observers:
                observer(finished=finished, grad_scale=grad_scale)

    @property
    def showing_mean(self) -> bool:
        return self._own is not None

    def require_own_weights(self, call: str) -> None:
        if self.showing_mean:
            raise RuntimeError(
                f"{call} was called inside averaged(), whose end would undo it: leave that first"
            )

    def prepare(self, call: str) -> None:
        """Comes before every call that changes the workers' own weights."""
        self.require_own_weights(call)
        if self.options is not None:
            self.options.take_stock(self.steps)

    def note_load(self) -> None:
        """Weights are about to be loaded. Inside ``averaged()`` they would not last."""
        if self.options is not None and not self.showing_mean:
            self.options.note_load()

    def note_loaded(self) -> None:
        if self.options is not None and not self.showing_mean:
            self.options.note_loaded()

    def after_step(self) -> None:
        self.steps += 1
        self._attend(None)

    def synchronize(self) -> None:
        self.prepare("synchronize()")
        self._synchronize(Operation.SYNCHRONIZE, None)

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        with self._restoring() as own:
            outer, self._own = self._own, self._own or own
            try:
                self._plain.hold(self._everyone, Header(Operation.AVERAGED, self.steps))
                yield
            finally:
                self._own = outer

    @contextlib.contextmanager
    def own_weights(self) -> Iterator[None]:
        """Inside ``averaged()``, the local workers' own weights for a moment. Local."""
        if self._own is None:
            yield
            return
        with self._restoring():
            self._write(self._own)
            yield

    def finish(self) -> None:
        """Follow the schedule without stepping until a global round finds everyone finished."""
        self.prepare("finish()")
        taken, level = self.steps, 0
        while True:
            self.notify_observers(finished=True)
            interval = self.transport.groups_at(level)[0].interval
            warming_up = self.steps < self.warmup_steps
            self.steps += 1 if warming_up else interval - self.steps % interval
            (group,) = self._everyone if warming_up else self.transport.due(self.steps)
            most = self._attend(taken)
            if most is None:
                continue
            if (group,) == self._everyone:
                break
            # Once nothing more can change inside this group, its rounds are skipped.
            if (
                not any(self._has_options[: group.level + 1])
                or most + 2 * group.period < self.steps
            ):
                level = max(level, group.level + 1)
        if self._has_options[-1] and not warming_up:
            self._synchronize(Operation.SYNCHRONIZE, None)
        self.steps = most
        if self.options is not None:
            self.options.after_synchronize(most)

    def option_state(self) -> dict[str, Any] | None:
        if self.options is None:
            return None
        self.options.grow(self.steps)
        return option_state.state_of(self.options)

    @contextlib.contextmanager
    def loading(self, state: dict[str, Any] | None) -> Iterator[None]:
        """Checks the options' ``state`` first, and takes it if the body succeeds."""
        options = None if state is None else option_state.prepared(self.options, state, self.steps)
        yield
        if self.options is not None:
            self.options.drop_in_flight()
        if options is not None and state is not None:
            option_state.restore(options, state)
            self.options, self._plain = options, PlainRounds(options.local)
        elif self.options is not None:
            self.options.started = False

    @contextlib.contextmanager
    def _restoring(self) -> Iterator[list[Tensor]]:
        copies = [tensor.clone() for tensor in self.replicas.payload().tensors]
        try:
            yield copies
        finally:
            self._write(copies)

    def _write(self, values: list[Tensor]) -> None:
        for tensor, each in zip(self.replicas.payload().tensors, values, strict=True):
            tensor.copy_(each)

    def _attend(self, finished_after: int | None) -> int | None:
        """Land and hold this step's rounds. If all members have finished, their most steps."""
        self.at_common_point = False
        if self.options is not None and self.options.in_flight:
            self._land(self.steps)
        if self.steps <= self.warmup_steps:
            return self._synchronize(Operation.ROUND, finished_after)
        groups = self.transport.due(self.steps)
        if not groups:
            return None
        header, levels = Header(Operation.ROUND, self.steps, 0, finished_after), _levels(groups)
        if self.options is None:
            most = self._hold_plainly(groups, header)
        else:
            for level in levels:
                most = self._climb([group for group in groups if group.level == level], header)
        for level in levels:
            self.held[level] += 1
        if groups == self._everyone:
            last = self.transport.hierarchy.levels[-1]
            self.at_common_point = not last.overlap_steps and last.fragments == 1
        return most

    def _climb(self, outermost: list[Group], header: Header) -> int | None:
        """Hold the rounds inside these groups of one level, innermost first, and then theirs."""
        assert self.options is not None
        top, workers = outermost[0].level, {w for group in outermost for w in group.workers}
        for level in range(top + 1):
            groups = [g for g in self.transport.groups_at(level) if g.workers[0] in workers]
            if self._has_options[level]:
                most = self._hold_with_options(groups, header, level == top)
            elif level == top or self._has_options[level + 1]:  # else the next mean covers this one
                most = self._hold_plainly(groups, header)
                self.options.follow_model(level, workers)
        return most

    def _hold_plainly(self, groups: Sequence[Group], header: Header) -> int | None:
        finished = self._plain.hold(groups, header).finished_after
        return max(finished.values()) if len(finished) == len(groups[0].workers) else None

    def _hold_with_options(self, groups: list[Group], header: Header, top: bool) -> int | None:
        options = self.options
        assert options is not None
        outcomes = options.begin(groups, self._plain.announce(header), top)
        for group, outcome in zip(groups, outcomes, strict=False):
            self._settle(group, outcome, whole=not top or group.fragments == 1)
        if outcomes:
            options.follow_model(groups[0].level, {w for group in groups for w in group.workers})
        elif header.finished_after is not None:  # there is nothing to do meanwhile
            outcomes = [options.in_flight[groups[0]].wait()]
        return outcomes[0].all_finished_after if outcomes else None

    def _land(self, step: int | None) -> None:
        assert self.options is not None
        for group, outcome in self.options.land(step):
            self._settle(group, outcome, whole=False)

    def _settle(self, group: Group, outcome: Outcome, whole: bool) -> None:
        """Deal with the workers that a round found non-finite. It may have replaced them whole."""
        assert self.options is not None
        if not outcome.nonfinite:
            return
        header = Header(Operation.ROUND, outcome.step)
        if self._plain.can_heal(group, header, outcome.nonfinite):
            if not whole:
                self._plain.rescue(group, header, outcome.nonfinite)
                self.options.follow_model(group.level, outcome.nonfinite)
            self._plain.heal(group, header, outcome.nonfinite)

    def _synchronize(self, operation: Operation, finished_after: int | None) -> int | None:
        if self.options is not None:
            self._land(None)
        most = self._hold_plainly(self._everyone, Header(operation, self.steps, 0, finished_after))
        if self.options is not None:
            self.options.after_synchronize(self.steps)
        self.held[-1] += 1
        self.at_common_point = True
        return most


def _levels(groups: Sequence[Group]) -> list[int]:
    return sorted({group.level for group in groups})
