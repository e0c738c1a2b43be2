"""The exchange of the level that spans sites, through an object store."""

from __future__ import annotations

import functools
import logging
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import msgspec
import torch
from torch import Tensor

from hsgd.comm.base import Communicator
from hsgd.comm.exchange import (
    CaughtUp,
    Outgoing,
    Position,
    Reduction,
    Report,
    Sender,
)
from hsgd.comm.handshake import Header, Participants
from hsgd.comm.job_exchange import IN_JOB
from hsgd.comm.store.documents import (
    Contribution,
    Kind,
    Record,
    next_round,
    turns_after,
)
from hsgd.comm.store.history import read_record
from hsgd.comm.store.member import Member
from hsgd.comm.traffic import LevelTraffic
from hsgd.rules.description import describe_rule
from hsgd.schedule.hierarchy import Group
from hsgd.sites.chunks import by_chunk, write_changes, write_model
from hsgd.sites.following import follow_history
from hsgd.sites.format import Stretch, frozen_in
from hsgd.sites.lengths import measure
from hsgd.sites.own_part import OwnPart
from hsgd.sites.payload import RankPayload
from hsgd.sites.site import Site
from hsgd.sites.snapshots import write_share
from hsgd.sites.standing import Standing, report_of
from hsgd.sites.state import SharedState
from hsgd.sites.tally import Work
from hsgd.sites.tensor_index import TensorIndex
from hsgd.sites.tensor_io import Item, ShardBox
from hsgd.sites.transfer import Precedent, Transfer

_log = logging.getLogger("hsgd")


class StoreExchange:
    """The ``ElasticExchange`` over a store. This job is one site, as heavy as all its workers.

    ``reduce`` codes the fragment, uploads it, and waits for the round's record. The engine's
    chunk tasks then move the anchor by the result, and ``commit`` notes that they have. All calls
    are collective over the site's ranks, unless the interface says that they are local.

    Attributes:
        last: the record that the shared state stands after.
        shared: that state, once the site has joined.
        has_state: whether that state is the run's. If not, ``catch_up`` fetches a snapshot.
        standing: the run's steps and samples, and this site's work since.
    """

    route = "an object store"

    def __init__(self, site: Site, comm: Communicator) -> None:
        self.site, self.name, self.has_ended = site, site.settings.name, False
        self._workers = range(comm.hierarchy.workers)
        self.standing = Standing(site, comm.weights)
        self.last: Record | None = None
        self.has_state = False
        self._behind: Literal["late", "lost"] | None = None
        # The record between reduce and commit, and those that the training thread has yet to hear.
        self._pending: Record | None = None
        self._unheard: deque[Record] = deque()
        self._reports: deque[Report] = deque(maxlen=256)
        # The steps by which this site's busiest worker is ahead of this rank in the present turn.
        self._more_steps = 0
        # If a checkpoint has been loaded since the last catch-up, the round that it was saved at.
        self._loaded_round: int | None = None
        self._has_left_the_pause, self._round_seconds = False, 0.0

    @property
    def position(self) -> Position:
        return Position(self.site.run_id, next_round(self.last), self._behind)

    @property
    def steps(self) -> int:
        return self.standing.steps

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
        self.shared, self.has_state = shared, has_state
        self._buffer_keys = {index.buffer_named(key): key for key in buffers}
        self._rule = describe_rule(shared.chains[0].level, shared.chains)
        self._layout = self.site.dispatch.gather(index.layout(), 0)[0]
        self._precedents = [Precedent() for _ in shared.chains]
        self.standing.has_residual = bool(shared.chains[0].level.compress)
        self.standing.tally.by_fragment = [Work() for _ in shared.chains]

    def turn_length(self, interval: int) -> int:
        return self.standing.pacer.turn_length(interval)

    def end_turn(self, interval: int) -> bool:
        if repeated := self.standing.repeated_samples():
            self.standing.forget(repeated)
        self.standing.end_turn(interval)
        return not repeated

    def forget_work(self, reason: str | None) -> None:
        self.standing.forget(reason)

    def saved_work(self) -> dict[str, Any]:
        return self.standing.saved([(e, self.shared.fragment_of(e)) for e in self._unheard])

    def load_work(self, saved: dict[str, Any] | None, steps: int) -> None:
        self._hear()
        self.standing.load(saved, steps)

    def note_outdated(self, round_: int) -> None:
        self._loaded_round = round_

    def expect_steps(self, steps: int) -> None:
        if self.site.member is not None:
            self.site.member.presence.note(planned_steps=steps)

    def turns(self, group: Group, phase: int) -> int:
        return turns_after(self.last)

    def begin(self, comm: Communicator, groups: Sequence[Group], header: Header) -> Participants:
        participants = IN_JOB.begin(comm, groups, header)
        self._more_steps = 0
        if participants.finished_after:  # The first worker may be among those that are out of data.
            own = self.standing.tally.turn_steps
            self._more_steps = max(comm.gather(groups[0], own)) - own
        if (most := participants.all_finished_after) is None:
            return participants
        most = self._await_the_rest(header.step, most, groups[0].interval)
        return participants._replace(all_finished_after=most)

    def reduce(self, outgoing: Outgoing) -> Reduction:
        (sender,), shared = outgoing.senders, self.shared
        chain, boxes = shared.chains[sender.index], shared.boxes[sender.index]
        if describe_rule(chain.level, shared.chains) != self._rule:
            raise ValueError("across sites, the outer optimizer's settings may not change in a run")
        abstains, slots, fragment = not outgoing.shares, chain.span.tensors, sender.index
        began, sample = time.monotonic(), self._sample(sender)
        transfer = Transfer(
            self.site, shared, self.last, fragment, self._precedents[fragment], sample
        )
        part, payload = transfer.part, transfer.payload
        buffers = {
            box: outgoing.buffers[self._buffer_keys[box.name]]
            for box in shared.buffers_with(fragment)
        }
        more: dict[str, Any] = {"abstains": abstains}
        more["frozen"] = [boxes[at - slots.start].name for at in outgoing.frozen if at in slots]
        if not abstains:
            write_changes(shared, sender, part)
            _write_buffers(part, buffers)
            more |= measure(self.site, shared, part.source, fragment, outgoing.step)
        own = self._contribution("change", fragment, round_seconds=self._round_seconds, **more)
        if (record := self._received(transfer.run(outgoing.step, own), own, payload)) is None:
            unsent = _nothing if abstains else lambda each: part.source.values(each, payload.device)
            return Reduction(by_chunk(shared, unsent), outgoing.frozen, (), missed=True)
        waited = max(record.lateness.values(), default=0) - record.lateness.get(self.name, 0)
        # A site that has just come has kept the others waiting for longer than the record shows.
        is_usual = self.last is not None and record.lateness.keys() <= self.last.lateness.keys()
        self._round_seconds = round(max(time.monotonic() - began - waited, 0), 3) * is_usual
        for box, values in buffers.items():
            values[0] = shared.buffers[box]
        frozen_everywhere = frozen_in(record.parts)
        still = [
            slot for slot, box in zip(slots, boxes, strict=True) if box.name in frozen_everywhere
        ]
        change = by_chunk(shared, payload.mean)
        return Reduction(change, still, left_out=self._workers[1:], is_flat=payload.is_flat)

    def commit(self) -> None:
        record, self._pending = self._pending, None
        if record is not None:
            if (fragment := self.shared.fragment_of(record)) is not None:
                self.shared.after_outer_step(fragment)
            self._advance(record)
            if self.name in record.writers:
                write_share(self.site, self.shared, record)

    def finish(self, step: int, model: Sequence[Tensor], buffers: Mapping[str, Tensor]) -> bool:
        shared = self.shared
        transfer = Transfer(self.site, shared, self.last, None, Precedent())
        write_model(shared, model, transfer.part)
        _write_buffers(
            transfer.part, {b: buffers[self._buffer_keys[b.name]] for b in shared.buffers}
        )
        lengths = measure(self.site, shared, transfer.part.source, None, step)
        own = self._contribution("model", None, **lengths)
        if self._received(transfer.run(step, own), own, transfer.payload) is None:
            return False
        self.commit()
        self._hear()
        return True

    def is_overtaken(self, step: int) -> bool:
        read = functools.partial(
            read_record, self.site.store, next_round(self.last), self.site.run_id
        )
        return self.site.run(step, lambda _: read() is not None, bool)

    def catch_up(self, group: Group, step: int, keep_learning: bool) -> CaughtUp:
        standing, was_lost = self.standing, self._behind == "lost"
        self._hear()
        # A job that has just been started has no optimizer state yet that a round could spoil.
        since = next_round(self.last) if standing.catch_ups else None
        since, self._loaded_round = (
            since if self._loaded_round is None else self._loaded_round,
            None,
        )
        standing.interval, standing.catch_ups = group.interval, standing.catch_ups + 1
        counted = standing.steps_counted
        passed = follow_history(self.site, self.shared, self.last, self.has_state, step)
        for record in passed:
            self._advance(record)
        self._hear()
        if self._behind and any(record.parts for record in passed):
            standing.tally.turn_steps = 0  # The run's own rounds have moved the clock past it.
        self._behind, self.has_state, self._has_left_the_pause = None, True, False
        met_an_end = any(record.kind == "model" for record in passed)

        def look(member: Member) -> tuple[bool, float, bool]:
            has_ended = (met_an_end or self.has_ended) and member.has_ended(self.last)
            if has_ended := has_ended or standing.control.stopped:
                member.presence.announce(state="paused")  # Should others go on, they need not wait.
            return has_ended, *standing.own_view()

        self.has_ended, step_seconds, was_frozen = self.site.run(
            step, look, tuple[bool, float, bool]
        )
        if spoilt := since is not None and standing.spoilt_since(since):
            standing.forget(spoilt)
            return "restart"
        reason = None
        if standing.control.stopped:
            reason = "the run was stopped"
        elif keep_learning and met_an_end:
            reason = "the others have finished without it"
        elif keep_learning and was_lost and not standing.is_left_out(counted):
            # The record of its round is out of reach, but the anchor may hold its part already.
            reason = "its last part may have counted, and must not count twice"
        elif keep_learning:
            reason = standing.after_missing(step_seconds, was_frozen)
        if keep_learning and not reason:
            return "keep"
        standing.forget(reason)
        return "drop"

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
        self._hear()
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
        done = self._contribution("done", None, progress=max(due - (step - most) / interval, 0))
        furthest = self.site.run(step, lambda m: m.await_the_rest(self.last, done), float | None)
        if furthest is None:
            return None
        return step - min(max(round((due - furthest) * interval), 1), interval)

    def _sample(self, sender: Sender) -> list[Item]:
        """All take the sample of the first site that has sent one, so the others need send none."""
        if self.last is not None and self.last.parts and self.last.parts[0].site < self.name:
            return []
        chains, coded = self.shared.chains, self.shared.bytes_in(sender.index)
        held = sum(box.size for box in self.shared.boxes_in(sender.index))
        periods = turns_after(self.last) // len(chains)
        return self.shared.sample(sender.index, periods, coded / max(held, 1))

    def _contribution(self, kind: Kind, fragment: int | None, **more: Any) -> Contribution:
        own = self.standing.contribution(kind, fragment, layout=self._layout, **more)
        counts = ("steps", "turn_steps", "new_steps")
        return msgspec.structs.replace(
            own, **{e: getattr(own, e) + self._more_steps for e in counts}
        )

    def _received(
        self, record: Record | None, own: Contribution, payload: RankPayload
    ) -> Record | None:
        """Take what a record brings but its changes; or note that the site has missed it."""
        if record is None or not record.applies_to(own):
            left_out = record is not None and record.part_of(self.name) is None
            self._behind = "late" if left_out else "lost"
            return None
        self.shared.receive(record, payload)
        self._pending = record
        return record

    def _hear(self) -> None:
        """On the training thread, take in the records that rounds have brought."""
        while self._unheard:
            record = self._unheard.popleft()
            self.standing.hear(record, self.shared.fragment_of(record))
            self._reports.append(report_of(record))

    def _advance(self, record: Record) -> None:
        before = {part.site for part in self.last.parts} if self.last else set()
        was_absent, self.last = self.last.absent if self.last else {}, record
        self._unheard.append(record)
        if self.site.member is not None:
            if record.restores is not None:
                _log.warning("the run has been rewound to round %d", record.restores)
            for site, fault in record.refused.items():
                _log.warning("round %d left out site %s: %s", record.round, site, fault)
            for site in record.absent.keys() - was_absent.keys():
                _log.warning("round %d has gone on without site %s", record.round, site)
            if record.parts and (now := {part.site for part in record.parts}) != before:
                _log.info("round %d has sites %s", record.round, ", ".join(sorted(now)))


def _write_buffers(part: OwnPart, buffers: Mapping[ShardBox, Tensor]) -> None:
    for box, rows in buffers.items():
        if box.size:
            part.write(box, rows[0])


def _nothing(stretch: Stretch) -> Tensor:
    return torch.zeros(stretch.size, dtype=stretch.box.dtype, device="cpu")
