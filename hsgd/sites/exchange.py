"""The exchange of the level that spans sites, through an object store."""

from __future__ import annotations

import bisect
import functools
import logging
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor

from hsgd.comm.base import ChunkTask, Communicator, at_once
from hsgd.comm.exchange import (
    Change,
    ChunkContext,
    Outgoing,
    Position,
    Progress,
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
    Snapshot,
    next_round,
    turns_after,
)
from hsgd.comm.store.history import read_record
from hsgd.comm.store.member import Member
from hsgd.comm.traffic import LevelTraffic
from hsgd.replica.rank import RankReplica
from hsgd.rules.chain import Chain
from hsgd.rules.description import describe_rule
from hsgd.schedule.hierarchy import Group
from hsgd.sites import joining
from hsgd.sites.payload import RankPayload, frozen_in
from hsgd.sites.site import Site
from hsgd.sites.state import write_change
from hsgd.sites.tensor_index import TensorIndex
from hsgd.sites.tensor_io import Item, ShardBox, on_cpu
from hsgd.sites.transfer import Transfer

_log = logging.getLogger("hsgd")


class StoreExchange:
    """The ``ElasticExchange`` over a store. This job is one site, as heavy as all its workers.

    ``reduce`` codes the whole fragment, uploads it, and waits for the round's record. The engine's
    chunk tasks then move the anchor by the result, and ``commit`` notes that they have. All calls
    are collective over the site's ranks, unless the interface says that they are local.

    Attributes:
        last: the record that the shared state stands after.
        shared: that state, once the site has joined.
    """

    route = "an object store"

    def __init__(self, site: Site, comm: Communicator) -> None:
        self.site, self.name = site, site.settings.name
        self._weight, self._workers = sum(comm.weights), range(comm.hierarchy.workers)
        self._is_first_worker = comm.local_workers[0] == 0
        self.last: Record | None = None
        self._run_id, self._has_state = "", False
        self._behind: Literal["late", "lost"] | None = None
        # The record between reduce and commit.
        self._pending: Record | None = None
        self._unreported: deque[Record] = deque(maxlen=256)
        # The turns before the training that this site's model holds and no round has taken up.
        self._unheard_since = 0
        # Whether the site's steps include the period of a round that it has missed.
        self._has_spent_turn = False
        # The step at which this site found that the others had finished without it.
        self._ended_at: int | None = None

    @property
    def position(self) -> Position:
        return Position(self._run_id, next_round(self.last), self._behind)

    def join(
        self, replica: RankReplica, chains: Sequence[Chain], buffers: dict[str, Tensor]
    ) -> list[Tensor]:
        """Found the run with the engine's state, or check that it fits the one in the store.

        From now on, rounds overwrite the ``chains`` and the ``buffers``, and ``catch_up`` must come
        next. Return the frozen tensors that the first worker had to fetch, for the others to copy.
        """
        self._index = TensorIndex(replica)
        self._buffer_keys = {self._index.buffer_named(key): key for key in buffers}
        own = {name: buffers[key] for name, key in self._buffer_keys.items()}
        self.shared = joining.shared_state(
            self._index, chains, own if self._is_first_worker else {}
        )
        self._rule = describe_rule(chains[0].level, chains)
        self._layout = self.site.dispatch.gather(self._index.layout(), 0)[0]
        self._run_id, fetched = joining.join(
            self.site,
            self._index,
            self.shared,
            self._weight,
            len(self._workers),
            self._is_first_worker,
        )
        self._has_state = self._run_id == self.site.token
        return fetched

    def turns(self, group: Group, phase: int) -> int:
        return turns_after(self.last)

    def begin(self, comm: Communicator, groups: Sequence[Group], header: Header) -> Participants:
        participants = IN_JOB.begin(comm, groups, header)
        if (most := participants.all_finished_after) is None:
            return participants
        most = self._await_the_rest(header.step, most, groups[0].interval)
        return participants._replace(all_finished_after=most)

    def reduce(self, outgoing: Outgoing) -> Reduction:
        (sender,), shared = outgoing.senders, self.shared
        chain, boxes = shared.chains[sender.index], shared.boxes[sender.index]
        if describe_rule(chain.level, shared.chains) != self._rule:
            raise ValueError("across sites, the outer optimizer's settings may not change in a run")
        abstains, slots = not outgoing.shares, chain.span.tensors
        buffers = {
            box: outgoing.buffers[self._buffer_keys[box.name]]
            for box in shared.buffers_with(sender.index)
        }
        part = [] if abstains else [*self._changes(sender), *_buffer_items(buffers)]
        bytes_each = sum(sender.reducer(c).wire_bytes for c in sender.chunks) / max(
            chain.span.size, 1
        )
        sample = shared.sample(
            sender.index, turns_after(self.last) // len(shared.chains), bytes_each
        )
        frozen = [boxes[slot - slots.start].name for slot in outgoing.frozen if slot in slots]
        payload = shared.payload(self.site.store, sender.index)
        transfer = Transfer(self.site, self.last, payload, part, sample, chain.level.by_pieces)
        own = self._contribution("change", frozen=frozen, abstains=abstains)
        if (record := self._received(transfer.run(outgoing.step, own), own, payload)) is None:
            self._has_spent_turn = True
            payload.hold(self.site.token, part)
            unsent = _nothing if abstains else functools.partial(payload.values, self.site.token)
            return Reduction(self._by_chunk(unsent), outgoing.frozen, (), missed=True)
        if record.mean is not None and record.leader == self.name and transfer.mean_feedback:
            chain.mean_feedback = transfer.mean_feedback
        for box, values in buffers.items():
            values[0] = shared.buffers[box]
        frozen_everywhere = frozen_in(record.parts)
        still = [
            slot for slot, box in zip(slots, boxes, strict=True) if box.name in frozen_everywhere
        ]
        return Reduction(self._by_chunk(payload.mean), still, left_out=self._workers[1:])

    def commit(self) -> None:
        record, self._pending = self._pending, None
        if record is not None:
            self._advance(record)
            if record.snapshot_by == self.name:
                kept = (self.site.settings.stale_after + 1) * len(self.shared.chains)
                self.site.write_snapshot(record, list(self.shared.items()), kept)

    def finish(self, step: int, model: Sequence[Tensor], buffers: Mapping[str, Tensor]) -> bool:
        if self._ended_at is None or step > self._ended_at:
            part = [
                Item("model", box, on_cpu(chain.span.of(model)[position][0]).to(box.dtype))
                for chain, position, box in self.shared.held.values()
            ]
            part += _buffer_items(
                {b: buffers[self._buffer_keys[b.name]] for b in self.shared.buffers}
            )
            payload, own = self.shared.payload(self.site.store, None), self._contribution("model")
            record = Transfer(self.site, self.last, payload, part).run(step, own)
            if self._received(record, own, payload) is None:
                return False
            self.commit()
        self._ended_at, self._unheard_since = None, turns_after(self.last)
        return True

    def is_overtaken(self, step: int) -> bool:
        round_ = next_round(self.last)
        return self.site.run(step, lambda _: read_record(self.site.store, round_) is not None, bool)

    def catch_up(self, group: Group, step: int, keep_learning: bool) -> Progress:
        before, ended = turns_after(self.last) + self._has_spent_turn, self._follow_history(step)
        turns, stale_after = turns_after(self.last), self.site.settings.stale_after
        is_stale = turns - self._unheard_since > stale_after * len(self.shared.chains)
        keeps_learning = keep_learning and not ended and not is_stale
        if not keeps_learning:
            self._unheard_since = turns
        step += max(turns - before, 0) * group.interval
        finished = ended and self.last is not None and self.last.kind == "model"
        self._ended_at = step if finished else self._ended_at
        self._behind, self._has_state, self._has_spent_turn = None, True, False
        return Progress(step, keeps_learning, finished)

    def pause(self, step: int) -> None:
        self.site.run(step, lambda member: member.presence.announce(state="paused"), None)

    def reports(self) -> Iterator[Report]:
        while self._unreported:
            record = self._unreported.popleft()
            if any(part.token == self.site.token for part in record.parts):
                self._unheard_since = record.turns
            yield Report(record.round, record.lateness, record.refused)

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
        if self._ended_at is not None and most <= self._ended_at:
            return max(most, self._ended_at - interval)
        due = turns_after(self.last) + 1
        done = self._contribution("done", progress=max(due - (step - most) / interval, 0))
        furthest = self.site.run(step, lambda m: m.await_the_rest(self.last, done), float | None)
        if furthest is None:
            return None
        return step - min(max(round((due - furthest) * interval), 1), interval)

    def _contribution(self, kind: Kind, **more: Any) -> Contribution:
        return Contribution(
            site=self.name,
            token=self.site.token,
            kind=kind,
            weight=self._weight,
            layout=self._layout,
            **more,
        )

    def _changes(self, sender: Sender) -> list[Item]:
        """Code the chunks that this rank holds, and join them into whole tensors."""
        wires = defaultdict(list)
        for chunk in sender.chunks:
            if (wire := sender.encode(chunk)) is not None:
                wires[self._box_of(sender, chunk)[0]].append(wire)
        return [Item("change", box, torch.cat(own, dim=1)[0].cpu()) for box, own in wires.items()]

    def _by_chunk(
        self, whole: Callable[[ShardBox], Tensor]
    ) -> Callable[[Sender, ChunkContext], ChunkTask[Change]]:
        """Serve the engine's chunks from whole tensors, which are made as they are first needed."""
        latest = functools.lru_cache(1)(lambda box, device: whole(box).reshape(1, -1).to(device))

        def change(sender: Sender, chunk: ChunkContext) -> ChunkTask[Change]:
            def write(out: Tensor, onto: bool) -> Tensor:
                box, start = self._box_of(sender, chunk)
                values = latest(box, out.device)[:, start : start + chunk.form.size]
                return write_change(values, out, onto)

            return at_once(write)

        return change

    def _box_of(self, sender: Sender, chunk: ChunkContext) -> tuple[ShardBox, int]:
        """Find the one tensor that a chunk lies in, and where in it the chunk begins."""
        starts = self.shared.chains[sender.index].span.starts
        position = bisect.bisect_right(starts, chunk.assignment.start) - 1
        return self.shared.boxes[sender.index][position], chunk.assignment.start - starts[position]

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

    def _follow_history(self, step: int) -> bool:
        """Bring the shared state to the newest round. Return whether one on the way was an end."""
        store, shared, dispatch = self.site.store, self.shared, self.site.dispatch
        ends, fetched = list[bool](), list[tuple[Record, RankPayload]]()

        def load(snapshot: Snapshot) -> None:
            shared.load(store, snapshot.files)
            self.last = snapshot.last
            ends.append(self.last is not None and self.last.kind == "model")

        def fetch(records: list[Record]) -> None:
            fetched[:] = [(r, shared.payload(store, shared.fragment_of(r))) for r in records]
            store.clock.together([functools.partial(own.fetch, record) for record, own in fetched])

        def replay() -> None:
            while fetched:
                record, payload = fetched.pop(0)
                shared.replay(record, payload)
                self._advance(record)
                ends.append(record.kind == "model")

        def replay_on_all(records: list[Record]) -> None:
            # All ranks fetch before any replays, since shards take a flat spectrum's step together.
            dispatch.on_all(fetch, records)
            dispatch.on_all(replay)

        def lead(member: Member) -> None:
            load_on_all = functools.partial(dispatch.on_all, load)
            member.catch_up(self.last, self._has_state, load_on_all, replay_on_all)

        self.site.run(step, lead, None, shared=[load, fetch, replay])
        return any(ends)

    def _advance(self, record: Record) -> None:
        before = {part.site for part in self.last.parts} if self.last else set()
        self.last = record
        self._unreported.append(record)
        if self.site.member is not None:
            for site, fault in record.refused.items():
                _log.warning("round %d left out site %s: %s", record.round, site, fault)
            if (now := {part.site for part in record.parts}) != before:
                _log.info("round %d has sites %s", record.round, ", ".join(sorted(now)))


def _buffer_items(buffers: Mapping[ShardBox, Tensor]) -> list[Item]:
    return [Item("buffer", box, on_cpu(rows[0])) for box, rows in buffers.items()]


def _nothing(box: ShardBox) -> Tensor:
    return torch.zeros(box.shape, dtype=box.dtype, device="cpu")
