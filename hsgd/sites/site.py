"""One rank's side of a site's dealings with the store. Every call is collective over the site."""

from __future__ import annotations

import contextlib
import functools
import logging
import secrets
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import msgspec
from torch import Tensor

from hsgd.comm.background import within
from hsgd.comm.store import documents
from hsgd.comm.store.bucket import Damaged
from hsgd.comm.store.documents import Contribution, File, Record, Snapshot, next_round, turns_after
from hsgd.comm.store.history import read_record
from hsgd.comm.store.member import Member
from hsgd.comm.store.store import Store
from hsgd.errors import SyncError
from hsgd.sites import tensor_io
from hsgd.sites.dispatch import Call, LeaderDispatch
from hsgd.sites.payload import Codings, RoundPayload
from hsgd.sites.settings import Sites
from hsgd.sites.shared import Shared
from hsgd.sites.tensor_io import Item

_log = logging.getLogger("hsgd")
_SECONDS_TO_LEAVE = 5.0


class Site:
    """``joining.join`` fills it in."""

    shared: Shared
    codings: Codings
    run_id = ""
    layout: int

    def __init__(
        self, settings: Sites, store: Store, dispatch: LeaderDispatch, weight: float
    ) -> None:
        self.settings, self.store, self.dispatch, self.weight = settings, store, dispatch, weight
        ranks = dispatch.gather([dispatch.control.place, secrets.token_hex(8)], 0)
        self.token: str = ranks[0][1]
        self._rank, self._ranks = (
            [each for each, _ in ranks].index(dispatch.control.place),
            len(ranks),
        )
        #: On the first rank.
        self.member: Member | None = None
        #: The record that the shared state stands after.
        self.last: Record | None = None
        #: It has missed a round: "lost", if it cannot tell that its part was left out.
        self.behind: Literal["late", "lost"] | None = None
        #: The records that observers have yet to hear of.
        self.news: deque[Record] = deque(maxlen=256)
        #: The residuals of the means that it has published.
        self._owed: dict[str, Tensor] = {}

    @property
    def has_joined(self) -> bool:
        return bool(self.run_id)

    @property
    def turns(self) -> int:
        return turns_after(self.last)

    def prefix(self, folder: str, what: str) -> str:
        return f"{folder}/{self.settings.name}.{self.token}.{what}.{self._rank}"

    def all_finished(self, step: int, progress: float) -> float | None:
        contribution = self._offer("done", progress=progress)
        return self._run(step, lambda m, _: m.await_the_rest(self.last, contribution), float | None)

    def exchange(
        self, step: int, turn: int | None, items: list[Item], frozen: Sequence[str] = ()
    ) -> tuple[Record | None, RoundPayload]:
        """Of one fragment's changes, or of whole models. The record only if this site is in it."""
        payload, contribution = (
            self._cargo(turn),
            self._offer("model" if turn is None else "change", frozen=frozen),
        )
        folder, owed = documents.folder("data", next_round(self.last)), dict(self._owed)
        payload.hold(self.token, items)

        def combine(parts: list[Contribution]) -> list[File]:
            owed.update(self._owed)  # in case this is not the first try
            mean = payload.combined(parts, owed) + [
                e for e in items if e.role not in (payload.kind, "buffer")
            ]
            payload.hold(f"mean of {self.settings.name}", mean)
            return tensor_io.upload(self.store, self.prefix(folder, f"{payload.kind}-mean"), mean)

        def plan(member: Member, call: Call) -> Record | None:
            by_pieces = self.codings.level.by_pieces
            return member.exchange(self.last, contribution, _AllRanks(call, by_pieces))

        record = self._run(
            step,
            plan,
            Record | None,
            pack=(
                lambda _: tensor_io.upload(self.store, self.prefix(folder, payload.kind), items),
                None,
            ),
            check=(
                lambda contributions: payload.check(contributions, self.token),
                list[Contribution],
            ),
            combine=(combine, list[Contribution]),
            take=(payload.take, Record),
        )
        if record is None or not self._is_in(record, payload.kind):
            left_out = record is not None and record.part_of(self.settings.name) is None
            self.behind = "late" if left_out else "lost"
            return None, payload
        if record.mean is not None and record.leader == self.settings.name:
            self._owed = owed
        self.shared.receive(record, payload)
        return record, payload

    def applied(self, record: Record) -> None:
        """The shared state now stands after a round that this site was in. Local."""
        self._advance(record)
        if record.snapshot_by == self.settings.name:
            self._write_snapshot(record)

    def catch_up(self, step: int, has_state: bool) -> bool:
        """Bring the shared state to the newest round. Returns whether one of them ended the run."""
        ended, fetched = False, list[tuple[Record, RoundPayload]]()

        def load(snapshot: Snapshot) -> None:
            nonlocal ended
            self.shared.load(self.store, snapshot.files)
            self.last = snapshot.last
            ended |= self.last is not None and self.last.kind == "model"

        def fetch(records: list[Record]) -> None:
            fetched[:] = [(each, self._cargo(self.shared.turn_of(each))) for each in records]
            self.store.clock.together(
                [functools.partial(payload.take, e) for e, payload in fetched]
            )

        def replay(_: None) -> None:
            nonlocal ended
            while fetched:
                record, payload = fetched.pop(0)
                self.shared.replay(record, payload)
                self._advance(record)
                ended |= record.kind == "model"

        def plan(member: Member, call: Call) -> None:
            # All ranks fetch before any replays, since shards take a flat spectrum's step together.
            def replay_on_all(records: list[Record]) -> None:
                call("fetch", records)
                call("replay", None)

            member.catch_up(self.last, has_state, functools.partial(call, "load"), replay_on_all)

        jobs = {"load": (load, Snapshot), "fetch": (fetch, list[Record]), "replay": (replay, None)}
        self._run(step, plan, None, **jobs)
        self.behind = None
        return ended

    def is_overtaken(self, step: int) -> bool:
        """Whether its next round is closed already."""
        round_ = next_round(self.last)
        return self._run(step, lambda *_: read_record(self.store, round_) is not None, bool)

    def pause(self, step: int) -> None:
        """Nobody waits for this site until it catches up."""
        self._run(step, lambda member, _: member.presence.announce(state="paused"), None)

    def leave(self) -> None:
        """Local. A round in flight ends in an error."""
        was_open, self.store.closed = not self.store.closed, True
        if self.member is not None and was_open:
            with contextlib.suppress(RuntimeError):
                within(_SECONDS_TO_LEAVE, self.member.presence.leave)

    @contextlib.contextmanager
    def leaving_on_error(self, step: int) -> Iterator[None]:
        try:
            self.store.require_open()
            yield
        except BaseException as error:
            self.leave()
            if isinstance(error, Damaged):
                raise SyncError(str(error), step=step) from None
            if isinstance(error, SyncError) and error.step is None:
                error.step = step
            raise

    def _run(self, step: int, plan: Callable[[Any, Call], Any], result: Any, **jobs: Any) -> Any:
        def led(call: Call) -> Any:
            assert self.member is not None
            self.member.keep_awake = functools.partial(call, "idle", None)
            return plan(self.member, call)

        with self.leaving_on_error(step):
            return self.dispatch.run(step, led, result, idle=(lambda _: None, None), **jobs)

    def _offer(
        self, kind: documents.Kind, frozen: Sequence[str] = (), progress: float = 0
    ) -> Contribution:
        who = {"site": self.settings.name, "token": self.token, "layout": self.layout}
        return Contribution(
            **who, kind=kind, weight=self.weight, frozen=[*frozen], progress=progress
        )  # type: ignore[arg-type]

    def _cargo(self, turn: int | None) -> RoundPayload:
        kind = "model" if turn is None else "change"
        return RoundPayload(self.store, self.codings, kind, *self.shared.places(turn))

    def _is_in(self, record: Record, kind: str) -> bool:
        return record.kind == kind and any(each.token == self.token for each in record.parts)

    def _advance(self, record: Record) -> None:
        before, now = ({each.site for each in e.parts} if e else set() for e in (self.last, record))
        self.last = record
        self.news.append(record)
        if self.member is not None:
            for site, fault in record.refused.items():
                _log.warning("round %d left out site %s: %s", record.round, site, fault)
            if now != before:
                _log.info("round %d has sites %s", record.round, ", ".join(sorted(now)))

    def _write_snapshot(self, record: Record) -> None:
        """Each rank uploads a copy of its share beside the training, and leaves an index of it."""
        store, items = self.store, list(self.shared.items())
        folder = documents.folder("data", next_round(record))
        prefix = self.prefix(folder, "state")

        def files() -> list[File]:
            found, began = tensor_io.upload(store, prefix, items), time.monotonic()
            items.clear()
            for rank in range(1, self._ranks):
                key = f"{prefix.rpartition('.')[0]}.{rank}.json"
                while (theirs := store.read(key, list[File])) is None:
                    if (waited := time.monotonic() - began) > store.timeout:
                        raise SyncError(f"rank {rank} has not written its share")
                    store.pause(waited, 1.0)
                found += theirs
            return found

        def write_share() -> None:
            with contextlib.suppress(SyncError):  # the first rank will say so
                store.write(f"{prefix}.json", tensor_io.upload(store, prefix, items))

        if self.member is None:
            store.clock.spawn(write_share)
        else:
            kept = (self.settings.stale_after + 1) * len(self.shared.fragments)
            self.member.publish(record, files, kept)


class _AllRanks:
    """The protocol's ``RoundPayload``."""

    def __init__(self, call: Call, by_pieces: bool) -> None:
        self._call, self._by_pieces = call, by_pieces

    def pack(self) -> list[File]:
        return files_of(self._call("pack", None))

    def check(self, contributions: Sequence[Contribution]) -> list[str | None]:
        by_offer = zip(*self._call("check", contributions), strict=True)
        return [next(filter(None, each), None) for each in by_offer]

    def take(self, record: Record) -> None:
        self._call("take", record)

    def combine(self, parts: Sequence[Contribution]) -> list[File] | None:
        """Two sites swap their parts, unless a rule would see other pieces on each."""
        if len(parts) <= 2 and not (self._by_pieces and len({each.layout for each in parts}) > 1):
            return None
        return files_of(self._call("combine", parts))


def files_of(by_rank: list[Any]) -> list[File]:
    return msgspec.convert([each for own in by_rank for each in own], list[File])
