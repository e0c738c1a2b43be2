"""The state of all levels' rules, and keeping their anchors true as rounds move the models."""

from __future__ import annotations

import warnings
import zlib
from collections.abc import Collection, Iterator, Sequence

import torch
from torch import Tensor

from hsgd.comm.handshake import Header
from hsgd.engine.context import Context
from hsgd.engine.group import GroupState
from hsgd.engine.in_flight import InFlight, RoundsInFlight
from hsgd.engine.landing import land, share
from hsgd.engine.round import Outcome, Round
from hsgd.replica.chunks import Rows, cut_evenly
from hsgd.replica.span import Span
from hsgd.rules.chain import Chain
from hsgd.rules.drift import Drift
from hsgd.schedule.hierarchy import Group, Hierarchy
from hsgd.schedule.level import OPTIONS


class RuleState:
    """Holds a ``GroupState`` for each local group of every level that keeps state.

    It also keeps those consistent: when an outer round moves the models, the inner levels' anchors
    move too. The first anchor is the model at the first step, so weights may be loaded until then.

    Attributes:
        in_flight: the overlapped rounds that have begun and not landed.
        counts: how many parameters there were at construction, and after each addition.
        started: whether the anchors have been set.
        expected: the checksum of the weights that the state belongs to, while a load may be
            replacing them.
        restored: whether that checksum came with a state dict.
    """

    def __init__(self, context: Context, hierarchy: Hierarchy) -> None:
        self.context, self.hierarchy, workers = context, hierarchy, context.comm.local_workers
        corrected = [at for at, level in enumerate(hierarchy.levels) if level.correct_drift]
        self.drift = Drift(corrected, context.inner, len(workers)) if corrected else None
        self.groups = {
            group: GroupState(context, hierarchy, group, self.drift)
            for level in context.levels_with_state(hierarchy)
            for group in hierarchy.groups_with(workers, level)
        }
        self.in_flight = RoundsInFlight()
        self.counts: list[int] = []
        self.started = self.restored = False
        self.expected: int | None = None
        # By slot: the parameter, its shape, and whether it is wider than float32.
        self._forms: list[tuple[Tensor, torch.Size, bool]] = []
        self._everyone = Rows(range(len(workers)))

    @classmethod
    def of(cls, context: Context, hierarchy: Hierarchy, step: int) -> RuleState | None:
        """Build the state for today's parameters, or return ``None`` if no level keeps any."""
        if not context.levels_with_state(hierarchy):
            return None
        state = cls(context, hierarchy)
        state.grow(step)
        return state

    @property
    def last(self) -> GroupState:
        """The last level's state, which it must have."""
        return self.groups[self.hierarchy.everyone]

    def chains(self) -> list[Chain]:
        """List the chains of all local groups and fragments."""
        return [fragment.chain for state in self.groups.values() for fragment in state.fragments]

    def describe(self) -> list[str]:
        """Describe the outer optimizers, which must be the same on all workers."""
        return list(dict.fromkeys(chain.outer.describe() for chain in self.chains() if chain.outer))

    def outer_names(self) -> list[str]:
        """Name the kinds of outer optimizer in use."""
        return sorted({chain.outer.name for chain in self.chains() if chain.outer})

    def retime(self, hierarchy: Hierarchy, step: int) -> None:
        """Follow levels that differ in nothing that shapes the state. Rounds in flight go on."""
        retimed = {group: state.retimed(hierarchy) for group, state in self.groups.items()}
        computed = [name for name, option in OPTIONS.items() if option.run_wide]
        for group, state in retimed.items():
            before = self.groups[group].level
            if any(getattr(state.level, name) != getattr(before, name) for name in computed):
                self.in_flight.wait(group)  # They are still decoding.
                for fragment in state.fragments:
                    fragment.recode(state.level)
        # Only across sites do the fragments keep their order when the levels change.
        overtakes = self.context.elastic is not None and hierarchy.is_pipelined
        overlap = hierarchy.levels[-1].overlap_steps if overtakes else None
        self.in_flight.retime({old: new.group for old, new in retimed.items()}, step, overlap)
        self.hierarchy, self.groups = hierarchy, {state.group: state for state in retimed.values()}

    def grow(self, step: int, count: int | None = None) -> None:
        """Make fragments of the parameters that have been given slots, up to ``count``."""
        context, first = self.context, len(self._forms)
        added = context.replicas.synced.enrolled[first:count]
        if not added:
            return
        stop, tensors = first + len(added), len(context.replicas.listed())
        # By whole sizes, so that all shards of a tensor take their turn together.
        sizes = [tensor.numel() for tensor in added]
        with context.replicas.at_full_precision():
            context.refresh()
            # They have not moved yet. So they are the same on all, at whatever step each gets here.
            checksum = 1 + context.checksum(slice(first, stop)) if self.started else 0
            for state in self.groups.values():
                if not first and tensors < state.level.fragments:
                    raise ValueError(
                        f"fragments={state.level.fragments} needs as many tensors, but the "
                        f"optimizer has {tensors}"
                    )
                known = len(state.fragments)
                for turn, run in enumerate(cut_evenly(sizes, state.level.fragments)):
                    if slots := range(first + run.start, first + run.stop):
                        state.add_fragment(Span(context.parameters, slots), turn)
                if self.started:
                    state.start_from_model(checksum, step, known)
            if self.drift is not None:
                self.drift.grow(context.parameters[:stop])
        self.counts.append(stop)
        self._forms += [(tensor, tensor.shape, tensor.itemsize > 4) for tensor in added]

    def fits(self) -> bool:
        """Whether its parameters are still there, with their shapes, and no wider than its own."""
        enrolled = self.context.replicas.synced.enrolled
        return len(enrolled) >= len(self._forms) and all(
            now is then and now.shape == shape and (wide or now.itemsize <= 4)
            for now, (then, shape, wide) in zip(enrolled, self._forms, strict=False)
        )

    def checksum(self) -> int:
        """Take a checksum of the parameters that this state covers."""
        return self.context.checksum(slice(len(self._forms)))

    def note_load(self) -> None:
        """Remember the weights, since others are about to be loaded into the model."""
        if self.started and self.expected is None:
            self.expected = self.checksum()

    def note_loaded(self) -> None:
        """Once the weights are the expected ones, what happens to them next is training."""
        if self.expected is not None and self.expected == self.checksum():
            self.expected, self.restored = None, False

    def follow_user(self, step: int) -> None:
        """Take in what the user has done since the last step: loaded weights, or added some."""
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
        """Hold these groups' rounds, or start those that overlap. Return the others' outcomes."""
        outcomes, finished = [], header.finished_after is not None
        for group in groups:
            state = self.groups[group]
            opened = Round(
                self.context,
                [group],
                header,
                self.counts,
                state=state,
                outermost=outermost,
                land_deferred=self.land_deferred if finished else None,
            )
            if not opened.outcome.overlapped:
                outcomes.append(opened.run())
                land(state, outcomes[-1])
                continue
            if opened.moved:
                self.follow_model(group.level, group.workers)
            earlier = self.in_flight.get(group, [])
            wait = opened.start(after=earlier[-1].wait if earlier else None)
            lands_after = header.step + state.level.overlap_steps
            if finished:  # There is nothing to do meanwhile.
                wait()
            self.in_flight[group] = [*earlier, InFlight(lands_after, wait)]
        return outcomes

    def land(
        self, step: int | None, finished_after: int | None = None
    ) -> Iterator[tuple[Group, Outcome]]:
        """Land the rounds that are due by ``step``, or all.

        One that is due after the last step of all must not land, or ``finish()`` would move the
        mean. A worker that is out of data learns of that step later, and so defers its landings.
        """
        due = self.in_flight.lands_by(step)
        while due:
            flight = self.in_flight[group := due.pop(0)].pop(0)
            if not (later := self.in_flight[group]):
                del self.in_flight[group]
            share(self.groups[group], outcome := flight.wait())
            if outcome.nonfinite or outcome.summary:
                # The later rounds began with the same fault, and must not land after its cure.
                self.in_flight.wait(group)
                due += [group] * (len(later) - due.count(group))
            if finished_after is not None and flight.lands_after > finished_after and outcome.moves:
                self.in_flight.deferred.append((group, flight))
            else:
                self.apply(group, outcome)
            yield group, outcome

    def land_deferred(self, level: int, all_finished_after: int | None) -> None:
        """Land or drop the deferred rounds, by what a handshake at ``level`` has just told."""
        deferred, self.in_flight.deferred = self.in_flight.deferred, []
        for group, flight in deferred:
            if all_finished_after is None or flight.lands_after <= all_finished_after:
                self.apply(group, flight.wait())
            elif group.level > level:
                self.in_flight.deferred.append((group, flight))

    def apply(self, group: Group, outcome: Outcome) -> None:
        """Add an outcome's moves to the members, and to their inner levels' anchors."""
        state = self.groups[group]
        self.context.refresh()
        land(state, outcome)
        for inner in self.inside(group.level, group.workers):
            self.in_flight.wait(inner.group)  # It may still be writing its anchor.
            for at, moves in zip(outcome.fragments, outcome.moves, strict=False):
                move = state.of_member(moves, inner.members.rows[0]).flatten(1)
                for fragment in inner.fragments:
                    fragment.move_anchor(move, state.fragments[at].span.offset)

    def follow_model(self, level: int, workers: Collection[int]) -> None:
        """A round at ``level`` has moved these workers, so their inner levels' anchors follow."""
        if inner := self.inside(level, workers):
            self.context.refresh()
        for state in inner:
            state.take_model_as_anchor()

    def after_synchronize(self, step: int) -> None:
        """All workers hold their exact mean, so every level begins a period there."""
        self.context.refresh()
        for state in self.groups.values():
            state.start_from_model(0, step)
        if self.drift is not None:
            self.drift.restart_sums(self._everyone)

    def _start_afresh(self, step: int) -> None:
        """Old anchors, momentum and terms would pull new weights back."""
        self.in_flight.drop()
        checksum = 1 + zlib.crc32(str(step).encode(), self.checksum())
        for state in self.groups.values():
            state.forget()
            state.start_from_model(checksum, step)
        if not any(state.shares_drift for state in self.groups.values()):
            self.forget_drift()
        self.started = True

    def forget_drift(self) -> None:
        """Set all drift terms to zero."""
        if self.drift is not None:
            self.drift.forget(range(len(self.drift.terms)), self._everyone)
            self.drift.restart_sums(self._everyone)

    def inside(self, level: int, workers: Collection[int]) -> list[GroupState]:
        """List the states of these workers' groups inside that level."""
        inner = [state for group, state in self.groups.items() if group.level < level]
        members = set(workers) if inner else ()
        return [state for state in inner if state.group.workers[0] in members]
