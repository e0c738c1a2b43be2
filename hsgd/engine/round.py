"""One round of one level, on any back end: open, begin, reduce, commit."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from hsgd.comm.exchange import Gradient, Outgoing
from hsgd.comm.handshake import Header, Operation, Participants
from hsgd.comm.job_exchange import IN_JOB
from hsgd.engine import aggregation, eager, tasks
from hsgd.engine.context import Context
from hsgd.engine.fragment_sync import FragmentSync
from hsgd.engine.group import GroupState
from hsgd.engine.summary import ParameterSummary
from hsgd.replica import extras
from hsgd.replica.chunks import Rows
from hsgd.replica.payload import Payload
from hsgd.rules.spread import Spread
from hsgd.schedule.hierarchy import Group


@dataclass
class Outcome:
    """What a round has found, and has yet to write. Plain values, as it may be saved in flight.

    Attributes:
        step: the step after which it began.
        overlapped: whether it ran beside the training, and so lands later.
        fragments: those that took part, as positions in ``GroupState.fragments``.
        moves: if it overlapped, each local child's way to the result, for each fragment. Empty if
            the round was called off.
        gains: likewise, each local child's gain in drift terms, if any.
        gained_at: at an elastic level, the number of the run's round that has brought those.
        before: if it overlapped, the buffers and moments as it found them, by name.
        after: their means.
        nonfinite: the members that hold NaN or infinity.
        all_finished_after: once all members are out of data, the most steps that any took.
        started_afresh: whether the members' anchors differed, so that all state was dropped.
        shared: if not, each chunk of ``moves`` and ``gains`` is right only on its holder so far.
        frozen: the slots that all members have frozen, and of which they have taken the mean.
        edited: the slots that it has sent as they are, since they were edited.
        summary: if it was called off because the members sync different parameters, the
            ``ParameterSummary`` that they must all adopt.
    """

    step: int
    overlapped: bool
    fragments: list[int]
    moves: list[Tensor] = field(default_factory=list)
    gains: list[Tensor | None] = field(default_factory=list)
    before: dict[str, Tensor] = field(default_factory=dict)
    after: dict[str, Tensor] = field(default_factory=dict)
    nonfinite: list[int] = field(default_factory=list)
    all_finished_after: int | None = None
    started_afresh: bool = False
    shared: bool = True
    frozen: list[int] = field(default_factory=list)
    summary: list[Any] | None = None
    gained_at: int | None = None
    edited: list[int] = field(default_factory=list)


class Round:
    """Constructing it *opens* it, on the training thread: it reads what it will send.

    ``run`` does the rest, in a thread of its own if the round overlaps.

    Args:
        context: the process's.
        groups: those that hold the round. With a ``state``, just its group.
        header: from ``Context.announce``.
        counts: those of ``RuleState``, if any level has state.
        state: the group's. With none, the round is the plain mean in each of ``groups``.
        outermost: if not, a level further out is due too, so this round blocks and takes all
            fragments.
        land_deferred: given by a worker that is out of data. It opens the round only after the
            handshake has told it which of its deferred landings are due.
        anchors: given to a round with no ``state`` that must take the aggregates of its one group
            and of those inside, since their own rounds have not come before it.
    """

    def __init__(
        self,
        context: Context,
        groups: Sequence[Group],
        header: Header,
        counts: Sequence[int] = (),
        *,
        state: GroupState | None = None,
        outermost: bool = True,
        land_deferred: Callable[[int, int | None], None] | None = None,
        anchors: aggregation.Anchors | None = None,
    ) -> None:
        self._context, self._groups, self._state = context, groups, state
        self._outermost, self._land_deferred, self._anchors = outermost, land_deferred, anchors
        self._exchange = state.exchange if state else IN_JOB
        overlapped = state is not None and outermost and state.level.overlap_steps > 0
        self.comm = state.background if state and overlapped else context.comm
        self._turn = state.turn_at(header.step) if state else 0
        fragments = state.fragments if state else []
        due = [at for at, each in enumerate(fragments) if each.turn == self._turn or not outermost]
        self._fragments = [fragments[at] for at in due]
        self.outcome = Outcome(header.step, overlapped, due)
        self.outcome.shared = not overlapped or self.comm.shares_in_background
        self._summary = ParameterSummary.of(context.replicas.synced, counts)
        if state and context.intent:
            slots = {slot for fragment in self._fragments for slot in fragment.span.tensors}
            self._summary = self._summary._replace(edited=context.intent.send(state.group, slots))
        has_zeros = any(
            own.look_for_zeros(header.finished_after is None) for own in self._fragments
        )
        self._summary = self._summary._replace(has_zeros=has_zeros)
        for fragment in self._fragments:
            fragment.has_zeros = has_zeros
        self._header = header._replace(
            anchor_checksum=sum(fragment.anchor_checksum for fragment in self._fragments),
            layout=header.layout + (sum(each.chunk_count for each in self._fragments) << 32),
            synced=self._summary.checksum(),
        )
        #: Whether the model has moved already, as it does when an eager round opens.
        self.moved = False
        if state and overlapped and state.level.eager and eager.is_due(state, header):
            self._open_eagerly()
        elif land_deferred is None:
            self._open()

    def start(self, after: Callable[[], object] | None) -> Callable[[], Outcome]:
        """Hold an overlapped round in a thread, ``after`` the group's last one has been held.

        Across sites, its part is coded and sent meanwhile. Return the call that waits for it.
        """
        sends_ahead = after is not None and self._can_send_ahead()
        # The earlier round is using the background's connections, so this thread's must serve.
        gradient = self._syncs[0].gradient(self._context.comm, {}) if sends_ahead else None

        def run() -> Outcome:
            if sends_ahead:
                self._send_ahead(gradient)
            if after is not None:
                after()
            return self.run()

        return self.comm.start(run)

    def run(self, writes: bool = True) -> Outcome:
        """Hold the round. In a plain one, a member that ``writes`` nothing only contributes."""
        outcome, groups = self.outcome, self._groups
        participants = self._exchange.begin(self.comm, groups, self._header)
        outcome.all_finished_after = participants.all_finished_after
        if self._land_deferred is not None:
            self._land_deferred(groups[0].level, outcome.all_finished_after)
        if not self._goes_ahead(participants):
            return outcome
        if self._land_deferred is not None:
            self._open()
        # The commit point. All members have come, for the same thing, and can go through with it.
        # So far no anchor, residual or momentum has changed, and no weight but by an eager guess.
        with torch.inference_mode(False), torch.no_grad():
            if self._state is None:
                self._take_mean({*outcome.nonfinite, *self._away()}, writes)
            else:
                self._reduce(self._state, participants)
            self._exchange.commit()
        outcome.frozen = [
            slot
            for slot in self._summary.frozen
            if not self._state or any(slot in each.span.tensors for each in self._fragments)
        ]
        return outcome

    def _can_send_ahead(self) -> bool:
        """Coding moves the residuals, so the job must know that the round will go ahead."""
        exchange = self._context.elastic
        if self._state is None or not self._state.is_elastic or exchange is None:
            return False
        header = self._header._replace(operation=Operation.SENDING_AHEAD)
        found = self._context.comm.handshake(self._groups, header)
        is_usual = not (found.finished_after or found.nonfinite or self._away())
        is_usual = is_usual and found.same_parameters and found.same_anchor
        return is_usual and exchange.is_drawn_ahead(self.outcome.step)

    def _send_ahead(self, gradient: Gradient | None) -> None:
        state, exchange, (sync,) = self._state, self._context.elastic, self._syncs
        assert state is not None and exchange is not None
        with torch.inference_mode(False), torch.no_grad():
            coded, buffers = sync.coded_ahead(self._summary), self._agreed_extras(state)
            exchange.send_ahead(
                self.outcome.step,
                coded,
                buffers,
                gradient,
                self._summary.frozen,
                self._summary.has_zeros,
            )

    def _goes_ahead(self, participants: Participants) -> bool:
        """Decide, alike on all members, whether to go on. If not, the outcome says why."""
        outcome, state, group = self.outcome, self._state, self._groups[0]
        if not participants.same_parameters:
            heard = [ParameterSummary(*own) for own in self.comm.gather(group, [*self._summary])]
            out_of_data = [worker in participants.finished_after for worker in group.workers]
            self._summary, alike = ParameterSummary.merged(heard, out_of_data)
            if not alike:
                outcome.summary = list(self._summary)
                return False
        outcome.nonfinite = broken = list(participants.nonfinite)
        # At an elastic level the healthy children are other jobs, whose result this one receives.
        is_elastic = state is not None and state.is_elastic
        if broken and not (self._context.heals and (is_elastic or self._healthy(broken))):
            return False
        if state and self._outermost and outcome.all_finished_after is not None:
            outcome.nonfinite = []  # A round further out, or the last of all, will take their mean.
            return False
        return True

    def _take_mean(self, left_out: Collection[int], writes: bool) -> None:
        """Give the members their exact mean, with no outer step."""
        context, comm, payload = self._context, self.comm, self._context.payload
        if self._anchors is None:
            rows, spread = context.rows_of(self._groups), Spread(payload.buffers)
            both = (
                tasks.plain(comm, self._groups, e, rows, left_out, writes)
                for e in (payload, spread.payload)
            )
            comm.stream([task for own in both for task in own])
            spread.add_to_variances()
            return
        # Each level reads what the one before has written, so all members must write meanwhile.
        kept = [] if writes else [(tensor, tensor.clone()) for tensor in payload.tensors]
        values = aggregation.Values(payload, comm.local_workers, left_out, self._anchors)
        aggregation.combine(comm, self._groups[0], context.aggregates(comm.hierarchy), values)
        for tensor, own in kept:
            tensor.copy_(own)

    def _reduce(self, state: GroupState, participants: Participants) -> None:
        """Take the fragments that are due, and then the buffers and moments, to their results."""
        outcome, started = self.outcome, time.perf_counter()
        # Members that do not agree on the anchor take the exact mean, as a new start.
        outcome.started_afresh = not participants.same_anchor
        for fragment in self._fragments if outcome.started_afresh else ():
            fragment.forget()
        # Once all are out of data, no rule may move their mean.
        restart = outcome.started_afresh or outcome.all_finished_after is not None
        healthy = self._healthy([*participants.nonfinite, *self._away()])
        drawn = set(healthy if restart else state.draw(outcome.step))
        # If no child that was drawn is healthy, all healthy ones contribute. Other jobs may be.
        chosen = [at for at in healthy if at in drawn]
        contributors = state.contributors(chosen if chosen or state.is_elastic else healthy)
        buffers = self._agreed_extras(state)
        before = {name: values.clone() for name, values in buffers.items() if outcome.overlapped}
        for sync in self._syncs:
            sync.prepare(contributors, self._summary, restart, participants.same_anchor)
            sync.passes = bool(healthy) and not contributors.shares
        finished_after, gradient = participants.finished_after, None
        if state.is_elastic and contributors.shares:
            gradient = self._syncs[0].gradient(self.comm, finished_after)
        reduction = self._exchange.reduce(
            Outgoing(
                step=outcome.step,
                senders=[sync for sync in self._syncs if sync.sends_changes],
                shares=contributors.shares,
                left_out=contributors.left_out,
                frozen=self._summary.frozen,
                buffers=buffers,
                gradient=gradient,
                edited=self._summary.edited,
                has_zeros=self._summary.has_zeros,
            )
        )
        if not (restart or state.is_elastic):
            reduction = reduction._replace(edits=self._mean_of_edits(state, contributors.left_out))
        if contributors.shares and not reduction.missed:
            outcome.edited = [*self._summary.edited]
        outcome.gained_at = reduction.gains.round if reduction.gains else None
        all_tasks = [task for sync in self._syncs for task in sync.tasks(reduction, finished_after)]
        if not reduction.missed:
            outcome.before, outcome.after = before, buffers
        payload, rows = extras.as_payload(outcome.after), Rows(range(len(state.members)))
        # The inner rounds have made a child's buffers equal, but maybe not its moments.
        aggregates = state.aggregates(inner_too=self._has_moments) if outcome.after else {}
        spread = Spread({} if aggregates or state.is_elastic else outcome.after)
        for own in () if aggregates else (payload, spread.payload):
            all_tasks += tasks.plain(self.comm, self._groups, own, rows, reduction.left_out)
        self.comm.stream(all_tasks)
        spread.add_to_variances()
        if aggregates:
            workers = [self.comm.local_workers[row] for row in state.members.rows]
            values = aggregation.Values(payload, workers, reduction.left_out)
            first = 0 if self._has_moments else state.group.level
            aggregation.combine(self.comm, state.group, aggregates, values, first)
        for move, gain in filter(None, [sync.close() for sync in self._syncs]):
            outcome.moves.append(move)
            outcome.gains.append(gain)
        state.seconds = time.perf_counter() - started

    def _mean_of_edits(self, state: GroupState, left_out: Collection[int]) -> dict[int, Tensor]:
        """Take the members' exact mean of each edited parameter, by slot."""
        syncs = (sync for sync in self._syncs if sync.fragment.has_anchor)
        if edits := {slot: sync.values_of(slot) for sync in syncs for slot in sync.edited}:
            rows, payload = Rows(range(len(state.members))), Payload([*edits.values()])
            self.comm.stream(tasks.plain(self.comm, self._groups, payload, rows, left_out))
        return {slot: values[:1] for slot, values in edits.items()}

    def _open(self) -> None:
        if (state := self._state) is not None:
            outcome, keeps = self.outcome, not self._context.comm.hierarchy.is_pipelined
            self._syncs = [
                FragmentSync(state, index, outcome.step, outcome.overlapped, keeps and not at)
                for at, index in enumerate(outcome.fragments)
            ]
            self._extras, self._has_moments = self._read_extras(state)

    def _open_eagerly(self) -> None:
        # A member of this child has taken this step, so not all are out of data.
        if self._land_deferred is not None:
            self._land_deferred(self._groups[0].level, None)
        self._land_deferred, self.moved = None, True
        with torch.inference_mode(False), torch.no_grad():
            self._open()
            for sync in self._syncs:
                sync.move_eagerly()

    def _away(self) -> Collection[int]:
        is_global = self._groups[0] == self.comm.hierarchy.everyone
        return self._context.away if is_global else ()

    def _healthy(self, broken: Collection[int]) -> list[int]:
        """List the children with no broken member. With no state, each worker stands alone."""
        alone = [(worker,) for worker in self._groups[0].workers]
        children = self._state.children if self._state else alone
        return [at for at, child in enumerate(children) if set(broken).isdisjoint(child)]

    def _read_extras(self, state: GroupState) -> tuple[dict[str, Tensor], bool]:
        """Read the buffers, once a period, and the moments if those are due. Say if they are."""
        context, every, group = self._context, state.level.average_state_every, state.group
        ends_period = self._turn == group.fragments - 1
        found = dict[str, extras.Stacked](context.payload.buffers if ends_period else {})
        periods = math.ceil(context.phase(self.outcome.step) / group.period)
        has_moments = every is not None and not periods % every
        if has_moments:
            due = {slot for fragment in self._fragments for slot in fragment.span.tensors}
            moments = extras.moments(context.replicas, state.members).items()
            found |= {name: each for name, each in moments if extras.parameter_of(name) in due}
        values = {name: extras.read(stacked, state.members) for name, stacked in found.items()}
        if self.outcome.overlapped:
            values = {name: tensor.clone() for name, tensor in values.items()}
        return values, has_moments

    def _agreed_extras(self, state: GroupState) -> dict[str, Tensor]:
        """Return the buffers, and those moments that all members hold."""
        buffers = {k: v for k, v in self._extras.items() if extras.parameter_of(k) is None}
        if not self._has_moments:
            return buffers
        # Adam's second moment can overflow while the parameters stay finite.
        usable = [k for k, v in self._extras.items() if k not in buffers and v.isfinite().all()]
        common = set(usable).intersection(*self.comm.gather(state.group, usable))
        return buffers | {name: self._extras[name] for name in sorted(common)}
