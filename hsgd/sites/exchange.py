"""The exchange of the level that spans sites, through an object store."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import msgspec
import torch
from torch import Tensor

from hsgd.comm.base import Communicator
from hsgd.comm.exchange import (
    CaughtUp,
    Gradient,
    Outgoing,
    Position,
    Reduction,
    Report,
)
from hsgd.comm.handshake import Header, Participants
from hsgd.comm.job_exchange import IN_JOB
from hsgd.comm.store import drift
from hsgd.comm.store.documents import (
    Contribution,
    Record,
    next_round,
    turns_after,
)
from hsgd.comm.store.history import read_record
from hsgd.comm.store.member import Member
from hsgd.comm.traffic import LevelTraffic
from hsgd.rules.description import describe_rule
from hsgd.schedule.hierarchy import Group
from hsgd.sites import drawing, gradients
from hsgd.sites.catching_up import Follower
from hsgd.sites.chunks import by_chunk, coded_by
from hsgd.sites.copies import Copies
from hsgd.sites.flights import Flight, Flights
from hsgd.sites.format import Stretch, frozen_in, has_zeros_in
from hsgd.sites.lengths import measure
from hsgd.sites.parts import Coded, PartWriter, upload_edits
from hsgd.sites.payload import RankPayload
from hsgd.sites.site import Site
from hsgd.sites.snapshots import write_share
from hsgd.sites.standing import Standing, report_of
from hsgd.sites.state import SharedState
from hsgd.sites.tally import Work
from hsgd.sites.tensor_index import TensorIndex
from hsgd.sites.transfer import Transfer

#: The change of a shorter turn would be scaled up so far that its noise showed.
_LEAST_OF_A_TURN = 0.25


class StoreExchange:
    """The ``ElasticExchange`` over a store. This job is one site, as heavy as all its workers.

    ``reduce`` codes the fragment, uploads it, and waits for the round's record. The engine's
    chunk tasks then move the anchor by the result, and ``commit`` notes that they have. All calls
    are collective over the site's ranks, unless the interface says that they are local.

    Attributes:
        shared: the state that all sites share, once this one has joined.
        follower: that state's place in the run's records.
        standing: the run's steps and samples, and this site's work since.
    """

    route = "an object store"

    def __init__(self, site: Site, comm: Communicator) -> None:
        self.site, self.name = site, site.settings.name
        self._workers = range(comm.hierarchy.workers)
        self.standing = Standing(site, comm.weights)
        self.follower = Follower(site, self.standing)
        self._flights = Flights(self.standing)
        # The round between reduce and commit, and its record.
        self._pending: tuple[Flight, Record] | None = None
        self._reports: deque[Report] = deque(maxlen=256)
        # The steps by which this site's busiest worker is ahead of this rank in the present turn.
        self._more_steps = 0
        self._has_left_the_pause, self._times = False, dict[str, float]()
        self._has_resumed, self._share_of_a_turn = False, 1.0
        self._copies = Copies(site, sum(comm.weights), works=comm.local_workers[0] == 0)

    @property
    def last(self) -> Record | None:
        """The record that the shared state stands after."""
        return self.follower.last

    @property
    def has_ended(self) -> bool:
        return self.follower.has_ended

    @property
    def position(self) -> Position:
        return Position(self.site.run_id, next_round(self.last), self.follower.behind)

    @property
    def steps(self) -> int:
        return self.standing.steps + self._flights.steps

    @property
    def team(self) -> Sequence[tuple[float, int]]:
        return self.standing.team

    @property
    def is_paused(self) -> bool:
        return self.standing.control.paused and not (self._has_left_the_pause or self.has_ended)

    @property
    def must_leave(self) -> bool:
        control = self.standing.control
        return (control.stopped or self.name in control.evicted) and not self.has_ended

    def attach(
        self, shared: SharedState, index: TensorIndex, buffers: Iterable[str], has_state: bool
    ) -> None:
        """Let rounds overwrite this state from now on. ``catch_up`` must come next.

        ``buffers`` are the engine's keys for those. Unless it ``has_state``, the run's is fetched.
        """
        self.shared, self.follower.has_state = shared, has_state
        self._parts = PartWriter(self.site, shared, {index.buffer_named(e): e for e in buffers})
        self._rule = describe_rule(shared.chains[0].level, shared.chains)
        self._layout = self.site.dispatch.gather(index.layout(), 0)[0]
        self.standing.has_residual = shared.chains[0].level.has_residual
        self.standing.tally.by_fragment = [Work() for _ in shared.chains]

    def turn_length(self, interval: int) -> int:
        return math.ceil(self.standing.pacer.turn_length(interval) * self._share_of_a_turn)

    def shorten_first_turn(self) -> bool:
        """Let a new job's first turn end with the others', and say whether that is sooner.

        Their overlap could not hide a wait for it. Without overlap, turns stay as they were given.
        """
        last, overlaps = self.last, self.shared.chains[0].level.overlap_steps
        if last is not None and overlaps and not (self._has_resumed or self.has_ended):
            left = self.site.run(0, lambda member: member.turn_left(last), float)
            self._share_of_a_turn = max(left, _LEAST_OF_A_TURN)
        return self._share_of_a_turn < 1

    def end_turn(self, interval: int, step: int, length: int) -> bool:
        self._share_of_a_turn = 1.0
        # While rounds are in flight, it is for the leader to refuse samples that are repeated.
        if repeated := None if self._flights else self.standing.repeated_samples():
            self.forget_work(repeated)
        self._flights.open(self.last, interval, step, length)
        return not repeated

    def hear(self, in_flight: int) -> bool:
        may_go_on = True
        for flight in self._flights.landed(but=in_flight):
            if flight.record is not None:
                self._hear(flight.record)
                if flight.has_passed:
                    self.standing.pass_over(flight.record, flight.fragment)
            may_go_on &= not (flight.is_missed or self.is_paused or self.must_leave)
        return may_go_on

    def forget_work(self, reason: str | None) -> None:
        self._flights.missed_steps = 0
        self.standing.forget(reason)

    def saved_work(self) -> dict[str, Any]:
        return self._flights.saved_work()

    def load_work(self, saved: dict[str, Any] | None, steps: int) -> None:
        self.hear(0)
        self._flights.missed_steps, self._has_resumed = 0, True
        self.standing.load(saved, steps)

    def note_outdated(self, round_: int) -> None:
        self.follower.loaded_round = round_

    def expect_steps(self, steps: int) -> None:
        if self.site.member is not None:
            self.site.member.presence.note(planned_steps=steps)

    def turns(self, group: Group, phase: int) -> int:
        return self._flights.newest.turns

    def begin(self, comm: Communicator, groups: Sequence[Group], header: Header) -> Participants:
        participants = IN_JOB.begin(comm, groups, header)
        self._more_steps = 0
        if participants.finished_after:  # The first worker may be among those that are out of data.
            own = self._flights.opened_after(header.step).offer.turn_steps
            self._more_steps = max(comm.gather(groups[0], own)) - own
        if (most := participants.all_finished_after) is None:
            return participants
        most = self._await_the_rest(header.step, most, groups[0].interval)
        return participants._replace(all_finished_after=most)

    def is_drawn(self, step: int) -> bool:
        return drawing.is_drawn(self.site, self._flights.opened_after(step), self.last)

    def is_drawn_ahead(self, step: int) -> bool:
        flight = self._flights.opened_after(step)
        return drawing.is_drawn_ahead(self.site, flight, self.standing.heard)

    def counts_term(self, fragment: int, term_round: int) -> bool:
        own = term_round, self.standing.weight
        return drift.counts_term(self.last, fragment, self.name, own)

    def send_ahead(
        self,
        step: int,
        coded: Coded,
        buffers: Mapping[str, Tensor],
        gradient: Gradient | None,
        frozen: Collection[int],
        has_zeros: bool,
    ) -> None:
        flight = self._flights.opened_after(step)
        flight.transfer = self._written(flight, coded, buffers, gradient)
        if not self.follower.behind:
            with self.site.leaving_on_error(step):
                form, steps = flight.transfer.payload.form, flight.offer.steps
                own = msgspec.structs.replace(
                    flight.offer,
                    layout=self._layout,
                    has_zeros=has_zeros,
                    frozen=self.shared.names_in(flight.fragment, frozen),
                    gradient=gradients.described(gradient, flight.fragment, form, steps),
                )
                flight.transfer.send_ahead(self.last, own)

    def reduce(self, outgoing: Outgoing) -> Reduction:
        (sender,), shared = outgoing.senders, self.shared
        flight = self._flights.opened_after(outgoing.step)
        chain, boxes = shared.chains[sender.index], shared.boxes[sender.index]
        if describe_rule(chain.level, shared.chains) != self._rule:
            raise ValueError("across sites, the outer optimizer's settings may not change in a run")
        abstains, slots, fragment = not outgoing.shares, chain.span.tensors, sender.index
        began, coded = time.monotonic(), None if abstains else coded_by(sender)
        gradient = outgoing.gradient
        transfer = flight.transfer or self._written(flight, coded, outgoing.buffers, gradient)
        part, payload = transfer.part, transfer.payload
        was_sent_ahead, flight.transfer = flight.transfer is not None, None
        more: dict[str, Any] = {"abstains": abstains, **self._times}
        more["frozen"] = shared.names_in(fragment, outgoing.frozen)
        more["passes"], steps = not flight.is_drawn, flight.offer.steps + self._more_steps
        more["gradient"] = gradients.described(gradient, fragment, payload.form, steps)
        if not abstains:
            more |= measure(self.site, shared, part.source, fragment, outgoing.step)
            # Each shard has looked at its own values.
            more["has_zeros"] = any(self.site.dispatch.gather(outgoing.has_zeros, outgoing.step))
            edits = outgoing.step, outgoing.edited, lambda slot: sender.values_of(slot)[0]
            more["edits"] = upload_edits(self.site, shared, flight.round, *edits)
        own, record = self._completed(flight.offer, **more), None
        if self.follower.behind or flight.round != next_round(self.last):
            # It has counted on the round before, which was missed or has come after an order.
            self.follower.behind = self.follower.behind or "late"
        else:
            record = self._received(transfer.run(outgoing.step, self.last, own), own, payload)
        if record is None:
            flight.is_missed = True
            if was_sent_ahead:
                self._parts.discard(transfer)
            unsent = _nothing if abstains else lambda each: part.source.values(each, payload.device)
            return Reduction(by_chunk(shared, unsent), outgoing.frozen, (), missed=True)
        self._pending = flight, record
        if not flight.is_drawn and self.name not in (record.candidates or ()):
            # The run has taken it for gone, and may be far ahead by now.
            self.follower.behind = "late"
        waited = max(record.lateness.values(), default=0) - record.lateness.get(self.name, 0)
        # A site that has just come has kept the others waiting for longer than the record shows.
        known = {*self.last.lateness, *(self.last.candidates or ())} if self.last else set()
        if flight.is_drawn:
            took, queued = max(time.monotonic() - began - waited, 0), began - flight.opened_at
            times = {"round_seconds": round(took, 3), "queued_seconds": round(queued, 3)}
            self._times = times if record.lateness.keys() <= known else {}
        self._parts.take_buffers(fragment, outgoing.buffers)
        frozen_everywhere = frozen_in(record.parts)
        still = [
            slot for slot, box in zip(slots, boxes, strict=True) if box.name in frozen_everywhere
        ]
        change = by_chunk(shared, payload.mean)
        gains = gradients.gains_from(record, self.site.token, shared, fragment, transfer)
        edited = zip(slots, map(payload.edits.get, boxes), strict=True)
        means = {slot: values.view(1, -1) for slot, values in edited if values is not None}
        return Reduction(
            change,
            still,
            self._workers[1:],
            is_flat=payload.is_flat,
            gains=gains,
            edits=means,
            has_zeros=has_zeros_in(record.parts),
        )

    def commit(self) -> None:
        if self._pending is not None:
            (flight, record), self._pending = self._pending, None
            self.shared.after_outer_step(flight.fragment)
            self._commit(record)
            flight.record = record

    def finish(
        self,
        step: int,
        model: Sequence[Tensor],
        buffers: Mapping[str, Tensor],
        edited: Collection[int],
    ) -> bool:
        site, shared, round_ = self.site, self.shared, next_round(self.last)
        transfer = self._parts.model(round_, model, buffers)
        more = measure(site, shared, transfer.part.source, None, step)
        if shared.formats.is_compact:
            more["edits"] = upload_edits(site, shared, round_, step, edited, model.__getitem__)
        own = self._completed(self.standing.contribution("model", None), **more)
        record = self._received(transfer.run(step, self.last, own), own, transfer.payload)
        if record is not None:
            self._commit(record)
            self._hear(record)
        return record is not None

    def average(self, step: int, tensors: Mapping[str, Tensor], averaged: Collection[str]) -> None:
        self._copies.average(step, self.last, tensors, averaged)

    def is_overtaken(self, step: int) -> bool:
        def look(_: Member) -> bool:
            record = read_record(self.site.store, next_round(self.last), self.site.run_id)
            # A site that is still a candidate was not drawn, and so is not late.
            return record is not None and self.name not in (record.candidates or ())

        return self.site.run(step, look, bool)

    def catch_up(self, group: Group, step: int, keep_learning: bool) -> CaughtUp:
        self.hear(0)
        self.standing.interval, self._has_left_the_pause = group.interval, False
        outcome, reason = self.follower.catch_up(self.shared, step, keep_learning, self._hear)
        if outcome != "keep":
            self.forget_work(reason)
        return outcome

    def wait_while_paused(self, step: int, is_interrupted: Callable[[], bool]) -> bool:
        began = time.monotonic()

        def is_held(member: Member) -> bool:
            return member.is_still_held(self.last, time.monotonic() - began)

        while self.site.run(step, is_held, bool):
            if any(self.site.dispatch.gather(is_interrupted(), step)):
                self._has_left_the_pause = True
                return False
        return True

    def pause(self, step: int) -> None:
        self.site.run(step, lambda member: member.presence.announce(state="paused"), None)

    def reports(self) -> Iterator[Report]:
        while self._reports:
            yield self._reports.popleft()

    def traffic(self, inside: LevelTraffic) -> LevelTraffic:
        sent = inside.bytes_sent + self.site.store.tally["sent"]
        return replace(inside, bytes_sent=sent, algorithm="store")

    def leave(self) -> None:
        self.site.leave()

    def close(self) -> None:
        self.site.dispatch.control.close()

    def _await_the_rest(self, step: int, most: int, interval: int) -> int | None:
        """This site's workers are out of data after ``most`` steps. If all sites are, say when.

        Sites may have other periods, so they compare their progress in turns.
        """
        due = turns_after(self.last) + 1
        progress = max(due - (step - most) / interval, 0)
        done = self._completed(self.standing.contribution("done", None), progress=progress)
        furthest = self.site.run(step, lambda m: m.await_the_rest(self.last, done), float | None)
        if furthest is None:
            return None
        return step - min(max(round((due - furthest) * interval), 1), interval)

    def _written(
        self,
        flight: Flight,
        coded: Coded | None,
        buffers: Mapping[str, Tensor],
        gradient: Gradient | None,
    ) -> Transfer:
        """All take the sample of the first site that has sent one, so the others need send none."""
        parts = self.last.parts if self.last else []
        has_sample = not parts or parts[0].site >= self.name or self.site.participation.share < 1
        return self._parts.change(flight, coded, buffers, has_sample, gradient)

    def _completed(self, own: Contribution, **more: Any) -> Contribution:
        counts = {
            e: getattr(own, e) + self._more_steps for e in ("steps", "turn_steps", "new_steps")
        }
        if self.last is not None and self.last.totals is not None:
            counts["run_steps"] = self.last.totals.steps
        return msgspec.structs.replace(own, layout=self._layout, **counts | more)

    def _received(
        self, record: Record | None, own: Contribution, payload: RankPayload
    ) -> Record | None:
        """Take what a record brings but its changes; or note that the site has missed it."""
        if record is None or not record.applies_to(own):
            left_out = record is not None and record.part_of(self.name) is None
            self.follower.behind = "late" if left_out else "lost"
            return None
        self.shared.receive(record, payload)
        return record

    def _commit(self, record: Record) -> None:
        self.follower.advance(record)
        if self.name in record.writers:
            write_share(self.site, self.shared, record)

    def _hear(self, record: Record) -> None:
        """On the training thread, take in a record that the anchor has taken."""
        if record.parts:
            self._flights.missed_steps = 0
        self.standing.hear(record, self.shared.fragment_of(record))
        self._reports.append(report_of(record))


def _nothing(stretch: Stretch) -> Tensor:
    return torch.zeros(stretch.size, dtype=stretch.box.dtype, device="cpu")
