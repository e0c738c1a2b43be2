"""Counting steps and holding the rounds that fall due."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Protocol

from torch import Tensor

from hsgd.averaging.replica import Replicas
from hsgd.errors import SyncError
from hsgd.hierarchy import Group
from hsgd.transport.base import Header, Operation, Roll, Transport, describe_meeting
from hsgd.transport.payload import Payload


class GradientObserver(Protocol):
    """Called on every worker at the first step after all held the same model. May communicate."""

    def __call__(self, *, finished: bool, grad_scale: Tensor | None) -> None: ...


class Rounds:
    """The schedule of the local workers, and what happens at each point of it."""

    def __init__(self, transport: Transport, replicas: Replicas, warmup_steps: int) -> None:
        self.transport = transport
        self.replicas = replicas
        self.warmup_steps = warmup_steps
        self.steps = 0
        #: Whether no step has been taken since all workers last held the same model.
        self.at_common_point = True
        #: How many rounds each level has held as the outermost one due.
        self.held = [0] * len(transport.hierarchy.levels)
        self.observers: list[GradientObserver] = []
        self._everyone = (transport.hierarchy.everyone,)
        self._showing_mean = False

    def notify_observers(self, *, finished: bool = False, grad_scale: Tensor | None = None) -> None:
        if self.at_common_point:
            for observer in self.observers:
                observer(finished=finished, grad_scale=grad_scale)

    def after_step(self) -> None:
        self.steps += 1
        self.at_common_point = False
        groups = self._due()
        if groups:
            self._hold(groups, Operation.ROUND)

    def synchronize(self) -> None:
        self.require_own_weights("synchronize()")
        self._hold(self._everyone, Operation.SYNCHRONIZE)

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        payload = self.replicas.payload()
        own = [tensor.clone() for tensor in payload.tensors]
        outer, self._showing_mean = self._showing_mean, True
        try:
            self._meet(self._everyone, Operation.AVERAGED, payload)
            self.transport.combine(self._everyone, payload)
            yield
        finally:
            self._showing_mean = outer
            for tensor, values in zip(self.replicas.payload().tensors, own, strict=True):
                tensor.copy_(values)

    def finish(self) -> None:
        """Follow the schedule without stepping until a global round finds everyone finished."""
        self.require_own_weights("finish()")
        taken, level = self.steps, 0
        while True:
            self.notify_observers(finished=True)
            self.at_common_point = False
            period = self.transport.groups_at(level)[0].period
            warming_up = self.steps < self.warmup_steps
            self.steps += 1 if warming_up else period - self.steps % period
            (group,) = groups = self._due()
            roll = self._hold(groups, Operation.ROUND, finished_after=taken)
            if len(roll.finished_after) == len(group.workers):
                if groups == self._everyone:
                    self.steps = max(roll.finished_after.values())
                    return
                level = group.level + 1  # nothing more can change inside this group

    def require_own_weights(self, call: str) -> None:
        if self._showing_mean:
            raise RuntimeError(
                f"{call} was called inside averaged(), whose end would undo it: leave that first"
            )

    def _due(self) -> tuple[Group, ...]:
        return self._everyone if self.steps <= self.warmup_steps else self.transport.due(self.steps)

    def _hold(
        self, groups: Sequence[Group], operation: Operation, finished_after: int | None = None
    ) -> Roll:
        if all(len(group.workers) == 1 for group in groups):
            roll = self.transport.meet(groups, Header(operation, self.steps, 0, finished_after))
        else:
            payload = self.replicas.payload()
            roll = self._meet(groups, operation, payload, finished_after)
            self.transport.combine(groups, payload)
        for level in {group.level for group in groups}:
            self.held[level] += 1
        self.at_common_point = groups == self._everyone
        return roll

    def _meet(
        self,
        groups: Sequence[Group],
        operation: Operation,
        payload: Payload,
        finished_after: int | None = None,
    ) -> Roll:
        broken = tuple(self.transport.local_workers[row] for row in payload.nonfinite_rows())
        header = Header(operation, self.steps, payload.checksum, finished_after, broken)
        roll = self.transport.meet(groups, header)
        if roll.nonfinite:
            worker = roll.nonfinite[0]
            level = next(group.level for group in groups if worker in group.workers)
            culprits = ", ".join(f"worker {each}" for each in roll.nonfinite[:8])
            message = (
                f"{describe_meeting(header, level)} found non-finite parameters or buffers "
                f"(NaN or infinity) on {culprits}; nothing was averaged"
            )
            self.transport.fail(SyncError(message, step=self.steps, level=level, worker=worker))
        return roll
