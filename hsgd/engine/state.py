"""The state of all levels' rules: their rounds in flight, and keeping their anchors true."""

from __future__ import annotations

import warnings
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hsgd.comm.base import ChunkTask, at_once
from hsgd.comm.exchange import ChunkContext
from hsgd.comm.handshake import Header, Operation
from hsgd.engine import tasks
from hsgd.engine.context import Context
from hsgd.engine.fragment import Fragment
from hsgd.engine.group import GroupState
from hsgd.engine.landing import land, share
from hsgd.engine.round import Outcome, Round
from hsgd.replica.chunks import Rows, Writer, cut_evenly
from hsgd.replica.payload import Payload
from hsgd.replica.several import forget_state
from hsgd.replica.span import Span
from hsgd.rules.chain import Chain
from hsgd.rules.drift import Drift
from hsgd.schedule.hierarchy import Group, Hierarchy
from hsgd.schedule.level import OPTIONS


class InFlight(NamedTuple):
    """An overlapped round: the step after which it lands, and the call that waits for it."""

    lands_after: int
    wait: Callable[[], Outcome]


class RuleState:
    """Holds a ``GroupState`` for each local group of every level that keeps state.

    It also keeps those consistent: when an outer round moves the models, the inner levels' anchors
    move too. The first anchor is the model at the first step, so weights may be loaded until then.

    Attributes:
        in_flight: by group, the overlapped rounds that have begun and not landed, oldest first.
        deferred: those that a worker which is out of data has yet to land; see ``land``.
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
        self.in_flight: dict[Group, list[InFlight]] = {}
        self.deferred: list[tuple[Group, InFlight]] = []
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
                self.await_rounds(group)  # They are still decoding.
                for fragment in state.fragments:
                    fragment.recode(state.level)
        renamed = ((retimed[group].group, flights) for group, flights in self.in_flight.items())
        self.in_flight = {group: self._kept(group, own, hierarchy, step) for group, own in renamed}
        self.hierarchy, self.groups = hierarchy, {state.group: state for state in retimed.values()}

    def _kept(
        self, group: Group, flights: list[InFlight], hierarchy: Hierarchy, step: int
    ) -> list[InFlight]:
        """Bring landings forward only as far as the new levels need, since an early one waits."""
        latest = [step + group.interval] * len(flights)
        # Across sites the fragments keep their order, so a round may stay until its next turn.
        if self.context.is_elastic(hierarchy, group.level) and hierarchy.is_pipelined:
            next_lands = step + group.interval + hierarchy.levels[-1].overlap_steps
            turns = range(group.fragments - len(flights) + 1, group.fragments + 1)
            latest = [min(step + count * group.interval, next_lands) for count in turns]
        return [
            InFlight(min(e.lands_after, at), e.wait) for e, at in zip(flights, latest, strict=True)
        ]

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

    def await_rounds(self, group: Group) -> None:
        """Wait until none of this group's rounds is at work, though they have yet to land."""
        for flight in self.in_flight.get(group, ()):
            flight.wait()

    def is_full(self, group: Group) -> bool:
        """Whether a round must land before this group can begin another, as after a load."""
        is_pipelined = group == self.hierarchy.everyone and self.hierarchy.is_pipelined
        return len(self.in_flight.get(group, ())) >= (group.fragments if is_pipelined else 1)

    def lands_by(self, step: int | None) -> list[Group]:
        """List the group of each round that lands by ``step``, or of all that are in flight.

        They come in the order of a worker that has taken every step, and innermost first.
        """
        due = (
            (0 if step is None else flight.lands_after, group.level, group)
            for group, flights in self.in_flight.items()
            for flight in flights
            if step is None or flight.lands_after <= step
        )
        return [group for *_, group in sorted(due, key=lambda each: each[:2])]

    def land(
        self, step: int | None, finished_after: int | None = None
    ) -> Iterator[tuple[Group, Outcome]]:
        """Land the rounds that are due by ``step``, or all.

        One that is due after the last step of all must not land, or ``finish()`` would move the
        mean. A worker that is out of data learns of that step later, and so defers its landings.
        """
        due = self.lands_by(step)
        while due:
            flight = self.in_flight[group := due.pop(0)].pop(0)
            if not (later := self.in_flight[group]):
                del self.in_flight[group]
            share(self.groups[group], outcome := flight.wait())
            if outcome.nonfinite or outcome.summary:
                # The later rounds began with the same fault, and must not land after its cure.
                self.await_rounds(group)
                due += [group] * (len(later) - due.count(group))
            if finished_after is not None and flight.lands_after > finished_after and outcome.moves:
                self.deferred.append((group, flight))
            else:
                self.apply(group, outcome)
            yield group, outcome

    def land_deferred(self, level: int, all_finished_after: int | None) -> None:
        """Land or drop the deferred rounds, by what a handshake at ``level`` has just told."""
        deferred, self.deferred = self.deferred, []
        for group, flight in deferred:
            if all_finished_after is None or flight.lands_after <= all_finished_after:
                self.apply(group, flight.wait())
            elif group.level > level:
                self.deferred.append((group, flight))

    def drop_in_flight(self) -> None:
        """Wait for the overlapped rounds, so that peers can finish theirs, and land none."""
        self.deferred.clear()
        while self.in_flight:
            for flight in self.in_flight.popitem()[1]:
                flight.wait()

    def apply(self, group: Group, outcome: Outcome) -> None:
        """Add an outcome's moves to the members, and to their inner levels' anchors."""
        state = self.groups[group]
        self.context.refresh()
        land(state, outcome)
        for inner in self._inside(group.level, group.workers):
            self.await_rounds(inner.group)  # It may still be writing its anchor.
            for at, moves in zip(outcome.fragments, outcome.moves, strict=False):
                move = state.of_member(moves, inner.members.rows[0]).flatten(1)
                for fragment in inner.fragments:
                    fragment.move_anchor(move, state.fragments[at].span.offset)

    def follow_model(self, level: int, workers: Collection[int]) -> None:
        """A round at ``level`` has moved these workers, so their inner levels' anchors follow."""
        if inner := self._inside(level, workers):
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

    def take_anchor(self) -> None:
        """Give every worker an elastic last level's anchor, and the run's buffers. Collective."""
        context, last = self.context, self.last
        context.refresh()
        for fragment in last.fragments:
            self._write_anchor(fragment)
        for name, values in last.buffers.items():
            context.payload.buffers[name][0] = values
        self.copy_from_first_worker([*context.payload.buffers.values()])
        self.follow_model(last.group.level, last.group.workers)
        context.replicas.renew()

    def forget_own(self, step: int) -> None:
        """Drop all state that the job does not share with others: a spike in training spoils it."""
        forget_state(self.context.inner)
        for state in self._inside(self.last.group.level, self.last.group.workers):
            state.forget()
            state.start_from_model(0, step)
        for fragment in self.last.fragments:
            if fragment.chain.mean_feedback.residual is not None:
                fragment.chain.mean_feedback.residual.stored.zero_()
            if fragment.site_term is not None:
                fragment.site_term.forget()
        self._forget_drift()

    def follow_anchor(self, before: Sequence[Tensor]) -> None:
        """Move every worker as that anchor has moved, so that it keeps what it has learnt."""
        for at, fragment in enumerate(self.last.fragments):
            move = self._from_holders(fragment, fragment.chain.anchor - before[at])
            self.apply(
                self.last.group, Outcome(step=0, overlapped=True, fragments=[at], moves=[move])
            )
        self.context.replicas.renew()

    def copy_from_first_worker(self, tensors: list[Tensor]) -> None:
        """Give all of the job's workers the first one's values. Each has a leading axis of one."""
        comm, everyone = self.context.comm, [self.hierarchy.everyone]
        self._handshake_to_catch_up()
        comm.stream(tasks.plain(comm, everyone, Payload(first=tensors), Rows([0])))

    def _write_anchor(self, fragment: Fragment) -> None:
        """A chunk at a time, so that a site which joins needs no room for another model."""
        comm, writer, views = self.context.comm, Writer(self.last.members), fragment.views()

        def write(chunk: ChunkContext, values: Tensor) -> None:
            writer.write(views[chunk.at], values)

        self._handshake_to_catch_up()
        comm.stream(fragment.spreading(comm, _held(fragment, fragment.chain.anchor), write))

    def _from_holders(self, fragment: Fragment, held: Tensor) -> Tensor:
        """Put the holders' stretches, laid out like the anchor, together on every worker."""
        self._handshake_to_catch_up()
        return fragment.whole(_held(fragment, held))

    def _handshake_to_catch_up(self) -> None:
        """It names the run's round, since a worker that is out of data may be at another step."""
        assert self.context.elastic is not None
        header = Header(Operation.CATCHING_UP, self.context.elastic.position.round)
        self.context.comm.handshake([self.hierarchy.everyone], header)

    def _start_afresh(self, step: int) -> None:
        """Old anchors, momentum and terms would pull new weights back."""
        self.drop_in_flight()
        checksum = 1 + zlib.crc32(str(step).encode(), self.checksum())
        for state in self.groups.values():
            state.forget()
            state.start_from_model(checksum, step)
        if not any(state.shares_drift for state in self.groups.values()):
            self._forget_drift()
        self.started = True

    def _forget_drift(self) -> None:
        if self.drift is not None:
            self.drift.forget(range(len(self.drift.terms)), self._everyone)
            self.drift.restart_sums(self._everyone)

    def _inside(self, level: int, workers: Collection[int]) -> list[GroupState]:
        inner = [state for group, state in self.groups.items() if group.level < level]
        members = set(workers) if inner else ()
        return [state for state in inner if state.group.workers[0] in members]


def _held(fragment: Fragment, values: Tensor) -> tasks.Reduce:
    """Give each holder its chunk of values that are laid out like the anchor."""

    def own(chunk: ChunkContext) -> ChunkTask[Any]:
        return at_once(values[:, fragment.held[chunk.at]] if chunk.assignment.holds else None)

    return own
