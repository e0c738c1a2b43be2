"""The state of all levels' rules: their rounds in flight, and keeping their anchors true."""

from __future__ import annotations

import warnings
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hsgd.comm.handshake import Header
from hsgd.engine.context import Context
from hsgd.engine.group import GroupState
from hsgd.engine.landing import land, share
from hsgd.engine.round import Outcome, Round
from hsgd.replica.chunks import Rows, cut_evenly
from hsgd.replica.span import Span
from hsgd.rules.drift import Drift
from hsgd.rules.outer import OuterStep
from hsgd.schedule.hierarchy import Group, Hierarchy
from hsgd.schedule.level import Level


class InFlight(NamedTuple):
    lands_after: int
    wait: Callable[[], Outcome]


class RuleState:
    """The first anchor is the model at the first step, so weights may be loaded until then."""

    def __init__(self, context: Context, hierarchy: Hierarchy) -> None:
        self.context, self.hierarchy, workers = context, hierarchy, context.comm.local_workers
        corrected = [at for at, level in enumerate(hierarchy.levels) if level.correct_drift]
        self.drift = Drift(corrected, context.inner, len(workers)) if corrected else None
        self.groups = {
            group: self._state_for(group)
            for at, level in enumerate(hierarchy.levels)
            if level.has_rules
            for group in hierarchy.groups_with(workers, at)
        }
        self.in_flight: dict[Group, InFlight] = {}
        self.put_off: list[tuple[Group, InFlight]] = []
        #: How many parameters there were at construction and after each addition.
        self.counts: list[int] = []
        self.started = False
        #: The checksum of the weights that this state belongs to, while they may be replaced.
        self.expected: int | None = None
        #: Whether that checksum came with a state dict.
        self.restored = False
        #: By slot: the parameter, its shape, and whether it has more than float32's bytes.
        self._forms: list[tuple[Tensor, torch.Size, bool]] = []
        self._everyone = Rows(range(len(workers)))

    @classmethod
    def of(cls, context: Context, hierarchy: Hierarchy, step: int) -> RuleState | None:
        """``None`` if no level has options."""
        if not any(level.has_rules for level in hierarchy.levels):
            return None
        state = cls(context, hierarchy)
        state.grow(step)
        return state

    def retime(self, hierarchy: Hierarchy, step: int) -> None:
        """Follow levels that differ in nothing that shapes the state. A round in flight flies on,
        until the next is due at the latest.
        """
        retimed = {group: each.retimed(hierarchy) for group, each in self.groups.items()}
        for group, each in retimed.items():
            if _coding_of(each.level) != _coding_of(self.groups[group].level):
                if group in self.in_flight:  # it is still decoding
                    self.in_flight[group].wait()
                for fragment in each.fragments:
                    fragment.retune(each.level)
        flights = ((retimed[group].group, each) for group, each in self.in_flight.items())
        self.in_flight = {
            g: InFlight(min(at, step + g.interval), wait) for g, (at, wait) in flights
        }
        self.hierarchy, self.groups = hierarchy, {each.group: each for each in retimed.values()}

    def grow(self, step: int, count: int | None = None) -> None:
        """Make fragments of the parameters that have been given slots, up to ``count``."""
        context, first = self.context, len(self._forms)
        added = context.replicas.synced.enrolled[first:count]
        if not added:
            return
        stop, tensors = first + len(added), len(context.replicas.listed())
        with context.replicas.at_full_precision():
            context.look()
            # They have not moved yet. So they are the same on all, at whatever step each gets here.
            anchor_checksum = 1 + context.checksum(slice(first, stop)) if self.started else 0
            for each in self.groups.values():
                if not first and tensors < each.level.fragments:
                    raise ValueError(
                        f"fragments={each.level.fragments} needs as many tensors, but the "
                        f"optimizer has {tensors}"
                    )
                # By whole sizes, so that all shards of a tensor take their turn together.
                known, runs = (
                    len(each.fragments),
                    cut_evenly([e.numel() for e in added], each.level.fragments),
                )
                for turn, run in ((turn, run) for turn, run in enumerate(runs) if run):
                    slots = range(first + run.start, first + run.stop)
                    each.add_fragment(Span(context.parameters, slots), turn)
                if self.started:
                    each.start_from_model(anchor_checksum, step, known)
            if self.drift is not None:
                self.drift.grow(context.parameters[:stop])
        self.counts.append(stop)
        self._forms += [(each, each.shape, each.itemsize > 4) for each in added]

    def fits(self) -> bool:
        """Whether its parameters are still there, with their shapes, and no wider than its own."""
        enrolled = self.context.replicas.synced.enrolled
        return len(enrolled) >= len(self._forms) and all(
            now is then and now.shape == shape and (wide or now.itemsize <= 4)
            for now, (then, shape, wide) in zip(enrolled, self._forms, strict=False)
        )

    def checksum(self) -> int:
        return self.context.checksum(slice(len(self._forms)))

    def note_load(self) -> None:
        """Weights are about to be loaded into the model."""
        if self.started and self.expected is None:
            self.expected = self.checksum()

    def note_loaded(self) -> None:
        """Once the weights are the expected ones, what happens to them next is training."""
        if self.expected is not None and self.expected == self.checksum():
            self.expected, self.restored = None, False

    def take_stock(self, step: int) -> None:
        """Catch up with what the user has done since the last step."""
        replaced = self.expected is not None and self.expected != self.checksum()
        if replaced and self.restored:
            warnings.warn(
                "the model's weights are not those that the loaded optimizer state was saved with, "
                "so the levels' outer momentum, residuals and drift terms start afresh",
                stacklevel=2,
            )
        self.expected, self.restored = None, False
        self.grow(step)
        if replaced or not self.started:
            with self.context.replicas.at_full_precision():
                self._start_afresh(step)

    def hold(self, groups: Sequence[Group], header: Header, outermost: bool) -> list[Outcome]:
        """These groups' rounds. Returns the outcomes that need not be waited for."""
        outcomes, finished = [], header.finished_after is not None
        for group, each in ((group, self.groups[group]) for group in groups):
            setting = self.counts, each, outermost, self.catch_up if finished else None
            opened = (each.round_class or Round)(self.context, [group], header, *setting)
            if not opened.outcome.overlapped:
                outcomes.append(opened.run())
                land(each, outcomes[-1])
                continue
            if opened.moved:
                self.follow_model(group.level, group.workers)
            wait = opened.comm.start(opened.run)
            if finished:  # there is nothing to do meanwhile
                wait()
            self.in_flight[group] = InFlight(header.step + each.level.overlap_steps, wait)
        return outcomes

    def lands_by(self, step: int | None) -> list[Group]:
        """In the order of a worker that has taken every step, and innermost first."""
        due = [
            (e.lands_after, g)
            for g, e in self.in_flight.items()
            if step is None or e.lands_after <= step
        ]
        return [g for _, g in sorted(due, key=lambda e: (0 if step is None else e[0], e[1].level))]

    def land(
        self, step: int | None, finished_after: int | None = None
    ) -> Iterator[tuple[Group, Outcome]]:
        """The rounds that are due by ``step``, or all.

        One that is due after the last step of all must not land, or ``finish()`` would move the
        mean. A worker that is out of data learns of that step later, and so puts its landings off.
        """
        for group in self.lands_by(step):
            flight = self.in_flight.pop(group)
            share(self.groups[group], outcome := flight.wait())
            if finished_after is not None and flight.lands_after > finished_after and outcome.moves:
                self.put_off.append((group, flight))
            else:
                self.apply(group, outcome)
            yield group, outcome

    def catch_up(self, level: int, all_finished_after: int | None) -> None:
        """With what a meeting at ``level`` has said of its members' last steps."""
        put_off, self.put_off = self.put_off, []
        for group, flight in put_off:
            if all_finished_after is None or flight.lands_after <= all_finished_after:
                self.apply(group, flight.wait())
            elif group.level > level:
                self.put_off.append((group, flight))

    def apply(self, group: Group, outcome: Outcome) -> None:
        """Add its moves to the members, and to their inner levels' anchors."""
        each = self.groups[group]
        self.context.look()
        land(each, outcome)
        for inner in self._inside(group.level, group.workers):
            if inner.group in self.in_flight:  # it is still writing its anchor
                self.in_flight[inner.group].wait()
            for at, moves in zip(outcome.fragments, outcome.moves, strict=False):
                move = each.of_member(moves, inner.members.rows[0]).flatten(1)
                for fragment in inner.fragments:
                    fragment.move_anchor(move, each.fragments[at].span.offset)

    def follow_model(self, level: int, workers: Collection[int]) -> None:
        """A round at ``level`` has moved these workers, and so their inner levels' anchors."""
        if inner := self._inside(level, workers):
            self.context.look()
        for each in inner:
            each.take_model_as_anchor()

    def after_synchronize(self, step: int) -> None:
        self.context.look()
        for each in self.groups.values():
            each.start_from_model(0, step)
        if self.drift is not None:
            self.drift.restart_sums(self._everyone)

    def drop_in_flight(self) -> None:
        self.put_off.clear()
        while self.in_flight:
            self.in_flight.popitem()[1].wait()

    def describe(self) -> list[str]:
        """The outer optimizers, which must be the same on all workers."""
        return list(dict.fromkeys(each.describe() for each in self._outer_steps()))

    def outer_names(self) -> list[str]:
        return sorted({each.name for each in self._outer_steps()})

    def _state_for(self, group: Group) -> GroupState:
        if self.context.last_level is not None and group == self.hierarchy.everyone:
            return self.context.last_level(self.context, self.hierarchy, group)
        return GroupState(self.context, self.hierarchy, group, self.drift)

    def _outer_steps(self) -> list[OuterStep]:
        fragments = (each for group in self.groups.values() for each in group.fragments)
        return [each.outer for each in fragments if each.outer]

    def _start_afresh(self, step: int) -> None:
        """Old anchors, momentum and terms would pull new weights back."""
        self.drop_in_flight()
        anchor_checksum = 1 + zlib.crc32(str(step).encode(), self.checksum())
        for each in self.groups.values():
            each.forget()
            each.start_from_model(anchor_checksum, step)
        if self.drift is not None:
            self.drift.forget(range(len(self.drift.terms)), self._everyone)
            self.drift.restart_sums(self._everyone)
        self.started = True

    def _inside(self, level: int, workers: Collection[int]) -> list[GroupState]:
        inner = [each for group, each in self.groups.items() if group.level < level]
        members = set(workers) if inner else ()
        return [each for each in inner if each.group.workers[0] in members]


def _coding_of(level: Level) -> tuple[object, ...]:
    return level.compress, level.aggregate, level.adaptive_rate
