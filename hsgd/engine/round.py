"""One round: open, meet, commit, and stream the chunks through the rules."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from hsgd.comm.base import ChunkTask
from hsgd.comm.handshake import Header, Participants
from hsgd.engine import eager, tasks
from hsgd.engine.context import Context
from hsgd.engine.fragment_sync import FragmentSync
from hsgd.engine.group import GroupState
from hsgd.engine.summary import ParameterSummary
from hsgd.replica import extras
from hsgd.replica.chunks import Rows
from hsgd.schedule.hierarchy import Group


@dataclass
class Outcome:
    """What a round found, and has yet to do. Plain values, as it may be saved in flight."""

    step: int
    overlapped: bool
    #: Positions in ``GroupState.fragments``.
    fragments: list[int]
    #: If overlapped, for each fragment: each local child's way to the result, and its gain in
    #: drift terms, if any. Empty if the round was called off.
    moves: list[Tensor] = field(default_factory=list)
    gains: list[Tensor | None] = field(default_factory=list)
    #: Buffers and moments, by name.
    before: dict[str, Tensor] = field(default_factory=dict)
    after: dict[str, Tensor] = field(default_factory=dict)
    nonfinite: list[int] = field(default_factory=list)
    #: Once all members are out of data, the most steps that any took.
    all_finished_after: int | None = None
    started_afresh: bool = False
    #: If not, each chunk of ``moves`` and ``gains`` is right only on its keeper.
    shared: bool = True
    #: The slots that all members have frozen, and of which they have taken the mean.
    frozen: list[int] = field(default_factory=list)
    #: If it was called off because the members' rosters differ, the ``ParameterSummary`` that they share.
    census: list[Any] | None = None


class Round:
    """With no ``state`` no rule is switched on, and it is the plain mean in each of ``groups``.
    ``header`` comes from ``Context.announce``, and ``counts`` from the rules' state.

    Constructing it opens it. But a worker that is out of data does so only once it has met the
    others, and been able to ``catch_up`` with what that tells it.
    """

    _turn_class = FragmentSync

    def __init__(
        self,
        context: Context,
        groups: Sequence[Group],
        header: Header,
        counts: Sequence[int] = (),
        state: GroupState | None = None,
        outermost: bool = True,
        catch_up: Callable[[int, int | None], None] | None = None,
    ) -> None:
        self._context, self._groups, self._state = context, groups, state
        self._outermost, self._catch_up = outermost, catch_up
        overlapped = state is not None and outermost and state.level.overlap_steps > 0
        self.comm = state.background if state and overlapped else context.comm
        due = state.due(header.step, outermost) if state else []
        self.outcome = Outcome(header.step, overlapped, due)
        self.outcome.shared = not overlapped or self.comm.shares_in_background
        self._fragments = [state.fragments[at] for at in due] if state else []
        self._census = ParameterSummary.of(context.replicas.synced, counts)
        self._header = replace(
            header,
            anchor_checksum=sum(each.anchor_checksum for each in self._fragments),
            layout=header.layout + (sum(each.chunk_count for each in self._fragments) << 32),
            synced=self._census.checksum(),
        )
        #: Whether the model has moved already, as it does when an eager round opens.
        self.moved = False
        if state and overlapped and state.level.eager and eager.is_due(state, header):
            self._open_eagerly()
        elif catch_up is None:
            self._open()

    def run(self, writes: bool = True) -> Outcome:
        """An overlapped round does this in the background."""
        outcome, groups = self.outcome, self._groups
        participants, census = self.comm.handshake(groups, self._header), self._census
        if len(participants.finished_after) == sum(len(group.workers) for group in groups):
            outcome.all_finished_after = self._all_finished_after(
                max(participants.finished_after.values())
            )
        if self._catch_up is not None:
            self._catch_up(groups[0].level, outcome.all_finished_after)
        if not participants.same_parameters:
            heard = [ParameterSummary(*each) for each in self.comm.gather(groups[0], list(census))]
            out_of_data = [worker in participants.finished_after for worker in groups[0].workers]
            census, alike = ParameterSummary.merged(heard, out_of_data)
            if not alike:
                outcome.census = list(census)
                return outcome
        outcome.nonfinite = broken = list(participants.nonfinite)
        if broken and not (self._context.heals and self._healthy(broken)):
            return outcome
        if self._state and self._outermost and outcome.all_finished_after is not None:
            outcome.nonfinite = []  # a round further out, or the last of all, will take their mean
            return outcome
        if self._catch_up is not None:
            self._open()
        # The commit point. All members have come, for the same thing, and can go through with it.
        # So far no anchor, residual or momentum has changed, and no weight but by an eager guess.
        started = time.perf_counter()
        with torch.inference_mode(False), torch.no_grad():
            if self._state is None:
                left_out = {*broken, *self._away()}
                payload = self._context.payload, self._context.rows_of(groups), left_out, writes
                self.comm.stream(tasks.plain(self.comm, groups, *payload))
            else:
                self.comm.stream(self._journeys(self._state, participants, census))
            for results in filter(None, [turn.close() for turn in self._turns]):
                outcome.moves.append(results[0])
                outcome.gains.append(results[1])
        if self._state is not None:
            self._state.seconds = time.perf_counter() - started
        outcome.frozen = [
            slot
            for slot in census.frozen
            if not self._state or any(slot in each.span.tensors for each in self._fragments)
        ]
        return outcome

    def _all_finished_after(self, most: int) -> int | None:
        return most

    def _has_buffers(self, state: GroupState) -> bool:
        return not self._context.phase(self.outcome.step) % state.group.period

    def _open(self) -> None:
        self._turns: list[FragmentSync] = []
        if (state := self._state) is not None:
            for at, fragment in enumerate(self._fragments):
                setting = self.outcome.overlapped, not at, self.outcome.step
                self._turns.append(self._turn_class(state, fragment, *setting))
            self._extras, self._has_moments = self._read_extras(state)

    def _open_eagerly(self) -> None:
        """A member of this child has taken this step, so not all are out of data."""
        if self._catch_up is not None:
            self._catch_up(self._groups[0].level, None)
        self._catch_up, self.moved = None, True
        with torch.inference_mode(False), torch.no_grad():
            self._open()
            for turn in self._turns:
                turn.move_eagerly()

    def _away(self) -> Collection[int]:
        is_global = self._groups[0] == self.comm.hierarchy.everyone
        return self._context.away if is_global else ()

    def _healthy(self, broken: Collection[int]) -> list[int]:
        """The children with no broken member. With no rule on, each worker stands alone."""
        alone = [(worker,) for worker in self._groups[0].workers]
        children = self._state.children if self._state else alone
        return [at for at, child in enumerate(children) if set(broken).isdisjoint(child)]

    def _journeys(
        self, state: GroupState, participants: Participants, census: ParameterSummary
    ) -> list[ChunkTask[None]]:
        outcome, healthy = self.outcome, self._healthy([*participants.nonfinite, *self._away()])
        # Members that do not agree on the anchor take the exact mean, as a new start.
        outcome.started_afresh = afresh = not participants.same_anchor
        for fragment in self._fragments if afresh else ():
            fragment.forget()
        # Once all are out of data, no rule may move their mean.
        plainly = afresh or outcome.all_finished_after is not None
        drawn = set(healthy if plainly else state.draw(outcome.step))
        contributors = state.contributors([at for at in healthy if at in drawn] or healthy)
        outcome.after = self._agreed_extras(state)
        if outcome.overlapped:
            outcome.before = {name: values.clone() for name, values in outcome.after.items()}
        setting = contributors, participants.finished_after, plainly, census
        payload = (
            extras.as_payload(outcome.after),
            Rows(range(len(state.members))),
            contributors.left_out,
        )
        ruled = [each for turn in self._turns for each in turn.tasks(*setting)]
        return ruled + tasks.plain(self.comm, self._groups, *payload)

    def _read_extras(self, state: GroupState) -> tuple[dict[str, Tensor], bool]:
        """Buffers once a period, and this round's moments. And whether those are due."""
        context, every, period = self._context, state.level.average_state_every, state.group.period
        phase = context.phase(self.outcome.step)
        found = dict[str, extras.Stacked](
            context.payload.buffers if self._has_buffers(state) else {}
        )
        has_moments = every is not None and not math.ceil(phase / period) % every
        if has_moments:
            due = {at for turn in self._turns for at in turn.fragment.span.tensors}
            moments = extras.moments(context.replicas, state.members).items()
            found |= {name: each for name, each in moments if extras.parameter_of(name) in due}
        values = {name: extras.read(each, state.members) for name, each in found.items()}
        copied = self.outcome.overlapped
        return {
            name: each.clone() if copied else each for name, each in values.items()
        }, has_moments

    def _agreed_extras(self, state: GroupState) -> dict[str, Tensor]:
        """The moments only if all members hold them."""
        buffers = {k: v for k, v in self._extras.items() if extras.parameter_of(k) is None}
        if not self._has_moments:
            return buffers
        # Adam's second moment can overflow while the parameters stay finite.
        usable = [k for k, v in self._extras.items() if k not in buffers and v.isfinite().all()]
        common = set(usable).intersection(*self.comm.gather(state.group, usable))
        return buffers | {name: self._extras[name] for name in sorted(common)}
