"""One round, from one site's side: whom to wait for, and who writes the record."""

from __future__ import annotations

import dataclasses
import logging
import time
from collections.abc import Callable, Iterator, Sequence

import msgspec

from hsgd.comm.store import (
    drafts,
    drift,
    naming,
    orders,
    participation,
    slicing,
    soundness,
)
from hsgd.comm.store.arrivals import Arrivals, RoundPayload
from hsgd.comm.store.bucket import Damaged
from hsgd.comm.store.documents import (
    COMBINER,
    Author,
    Contribution,
    File,
    Heartbeat,
    Record,
    Slice,
    Totals,
    control_after,
    next_round,
    turns_after,
)
from hsgd.comm.store.history import History, read_record
from hsgd.comm.store.presence import TAKE_OVER, PeerTable, beat_for
from hsgd.comm.store.totals import add_up
from hsgd.errors import SyncError

_log = logging.getLogger("hsgd")
_MOST_NAMED = 16
#: However small they are, a snapshot follows so many rounds.
_MOST_REPLAYED = 256
#: A site that has been silent for so many graces is not waited for at all.
_LONG_GONE = 1.5
#: The end gives up on a site that takes no step for this share of the timeout.
_STUCK_AFTER = 0.9


@dataclasses.dataclass(frozen=True)
class Terms:
    """When a site closes a round: see ``Sites`` for the quorum and the grace, in seconds.

    A snapshot is due when a new site would have to replay ``snapshot_bytes``. Unless the rule
    ``uses_weights``, no site can be too heavy. One that goes ``by_pieces`` of tensors gives each
    sharding another result. Up to ``writers`` sites share a snapshot. Each round draws a
    ``share`` of the sites. If the rule ``recodes_gradients``, their mean has error feedback.
    """

    quorum: int
    grace: float
    snapshot_bytes: float
    uses_weights: bool = True
    by_pieces: bool = False
    writers: int = 1
    share: float = 1.0
    recodes_gradients: bool = False


class Closing:
    """Follows one round in the store until it has a record, and writes that if this site leads.

    The *leader* is the first by name of those that have come. The others wait for its record, and
    take over if it falls silent. Two that both try are told apart by the conditional put.

    If only some sites are ``drawn``, it waits for no others, and one that passes is last to lead.

    Attributes:
        arrivals: the contributions that have been seen so far.
        record: the round's, once it has been seen.
    """

    def __init__(
        self,
        history: History,
        peers: PeerTable,
        terms: Terms,
        me: Author,
        last: Record | None,
        drawn: Sequence[str] | None = None,
    ) -> None:
        self._history, self._store, self._run = history, history.store, history.run.id
        self._peers, self._me, self._last, self.drawn = peers, me, last, drawn
        # The sites that are likely to bring parts, in order.
        self._expected = drawn or [part.site for part in (last.parts if last else ())]
        self._terms = dataclasses.replace(terms, quorum=control_after(last).quorum or terms.quorum)
        self.round, self._clock = next_round(last), self._store.clock
        self._began = self._clock.now()
        # The orders that this round is to take, and what the run's control will then be.
        self._orders: orders.Orders = []
        self._control = control_after(last)
        self._left_out: dict[str, str] = {}
        self.arrivals = Arrivals(self._store, self._run, self.round, peers)
        self._absent = dict(last.absent) if last else {}
        self._quorate_since: dict[str, float] = {}
        self._leads = True
        self.record: Record | None = None

    def looks(
        self, kind: str, keep_awake: Callable[[], object], usual: float = 0.0
    ) -> Iterator[None]:
        """Yield after each fresh look at the round. Raises ``SyncError`` once the time is up.

        Requests cost money, and on a slow link time. So it polls by the ``usual`` seconds of such a
        wait, and a site that expects another to lead asks mostly for the record alone.
        """
        store, terms, began = self._store, self._terms, self._clock.now()
        warn_after, excused = min(terms.grace, store.timeout / 4), 0.0
        before = self._expected
        follows = kind == "change" and self._me.site in before[1:]
        often = min(beat_for(terms.grace) / 2, terms.grace / 16)
        widely_at = min(max(2 * usual, 0.05), often) if follows else 0.0
        while True:
            waited = self._clock.now() - began
            if is_wide := waited >= widely_at:
                widely_at = waited + min(max(waited, usual), often)
            if is_near := is_wide or not follows:
                wide = [self._peers.look, *[self._look_for_orders] * self._leads] * is_wide
                self._clock.together([self._look, *wide])
            else:
                self._look_for_record()
            if self._peers.authors.get(self._me.site, self._me).job > self._me.job:
                raise SyncError(f"another job has taken the name {self._me.site!r} meanwhile")
            if is_near or self.record:
                yield
                follows = kind == "change" and not self._leads
            is_long = waited - excused > min(terms.grace, store.timeout / 4)
            if is_long and (self._awaits_the_paused(kind) or self._awaits_the_busy(kind)):
                keep_awake()
                excused = waited
            if waited - excused > store.timeout:
                raise SyncError(f"{self._situation(kind)}, after {store.timeout:g} s")
            if waited > warn_after and len(self._sound(kind)) < terms.quorum:
                _log.warning("%s; site %s waits", self._situation(kind), self._me.site)
                warn_after += 60
            # A missing site is given up on a grace after the quorum, so it looks often then.
            over = abs(self._clock.now() - self._quorate_since.get(kind, began) - terms.grace)
            longest = min(terms.grace / 10, 1.0, max(over / 4, 0.05))
            store.pause(max(waited, 2 * usual), longest, len(before) * follows)

    def progress(self) -> float | None:
        """Once all that are waited for are out of data, return how far the furthest has got."""
        if not self._is_ready("done"):
            return None
        found = self.arrivals.contributions("done", None, 0).values()
        return max((each.progress for each in found if isinstance(each, Contribution)), default=0.0)

    def try_to_close(self, kind: str, payload: RoundPayload) -> Record | None:
        """If this site leads and the round is ready, write its record. Return the one that won."""
        me, come, peers = self._me.site, self.arrivals.has_come(kind), self._peers
        passing, patience = self.arrivals.passing(kind), TAKE_OVER * self._terms.grace
        ahead = [site for site in (passing if me in passing else come) if site < me]
        ahead += come if me in passing else []
        led, self._leads = self._leads, all(peers.is_gone(site, patience) for site in ahead)
        before = self._expected if self._last or self.drawn else come
        # The site that is likely to close the round checks the parts as they come.
        among = max(len({*come, *before}), 0 if self.drawn else self._terms.quorum)
        if self._leads and min(before, default=me) >= me:
            self.arrivals.contributions(kind, payload, among)
        # If the others stay away, these two will swap their parts, and can use the wait for that.
        if len(come) == 2 < among and self._clock.now() - self._began > self._terms.grace / 2:
            both = self.arrivals.contributions(kind, payload, 2).values()
            sound = [each for each in both if isinstance(each, Contribution) and not each.abstains]
            self.arrivals.check(payload, kind, sound, 2)
        if not self._leads:
            return None
        if not led:  # It has not looked for orders yet.
            self._look_for_orders()
        if orders.needs_own_record(self._orders) or self._is_stalled(kind):
            return self._take_orders()
        if not self._is_ready(kind):
            return None
        found = self.arrivals.contributions(kind, payload, len(come))
        if not self._is_ready(kind):  # Some were refused.
            return None
        parts = [e for e in found.values() if isinstance(e, Contribution) and not e.abstains]
        # Those that are left out from here on still count for the quorum.
        parts, verdict, totals = self._chosen(parts)
        if not parts:
            return self._without_parts(kind, come)
        if self.arrivals.check(payload, kind, parts, len(parts)):
            return None
        self._give_up_on(ahead)
        refused = {site: fault for site, fault in found.items() if isinstance(fault, str)}
        record = msgspec.structs.replace(
            self._record(kind, parts, payload.combine(parts), refused | self._left_out, ahead),
            totals=totals,
            sound=verdict.sound,
            suspects=verdict.suspects,
        )
        record = self._with_members(record)
        return self._store.write_once(naming.record_key(self.round), record)

    def _with_members(self, record: Record) -> Record:
        """Add whom the next round draws from, and whose drift terms count."""
        there = self._at_work() if self._terms.share < 1 else set()
        if self._terms.share < 1:
            there |= {*self.arrivals.passing(record.kind), *(part.site for part in record.parts)}
            there -= {*self._control.evicted}
            candidates = participation.candidates_after(self._last, there, record.parts)
            record = msgspec.structs.replace(record, candidates=candidates)
        if not any(part.gradient for part in record.parts):
            return record
        combiner = self._peers.heartbeats([COMBINER]).get(COMBINER)
        passing = there - {*self.arrivals.has_come(record.kind)}
        accounts = drift.accounts_after(record, passing, combiner, self._terms.recodes_gradients)
        return msgspec.structs.replace(record, drift=accounts)

    def _chosen(
        self, parts: list[Contribution]
    ) -> tuple[list[Contribution], soundness.Verdict, Totals]:
        """Choose the parts that count, and note why each of the others is left out."""
        self._left_out = {}

        def without(faults: dict[str, str]) -> list[Contribution]:
            self._left_out |= {
                part.site: faults[part.site] for part in parts if part.site in faults
            }
            return [part for part in parts if part.site not in faults]

        parts = without(dict.fromkeys(self._control.evicted, "it has been evicted"))
        parts = without(soundness.too_heavy(parts) if self._terms.uses_weights else {})
        has_company = len(parts) > 1 or any(
            beat.state in ("training", "uploading")
            and not self._peers.is_gone(site, self._terms.grace)
            for site, beat in self._yet_to_come([part.site for part in parts]).items()
        )
        verdict = soundness.judge(self._last, parts, self._control.trusted, has_company)
        parts = without(verdict.faults)
        totals, repeating = add_up(self._last, parts) if parts else (Totals(), [])
        parts = without(dict.fromkeys(repeating, "another site has trained on its samples"))
        return parts, verdict, totals

    def _without_parts(self, kind: str, come: Sequence[str]) -> Record | None:
        """A site that is merely slow may yet bring a sound part. If none is left, the run fails."""
        if self._orders:
            return self._take_orders()
        if kind == "change" and self.drawn is not None:
            # The others keep their work, and all contribute to the next round.
            record = orders.control_record(self._history, self._last, [], self._me.site)
            record = msgspec.structs.replace(record, candidates={}, absent=self._absent_but(come))
            return self._store.write_once(naming.record_key(self.round), record)
        if not all(self._peers.is_gone(s, self._terms.grace) for s in self._yet_to_come(come)):
            return None
        if not self._left_out:
            raise SyncError(f"in round {self.round}, no site has a finite model to heal from")
        raise SyncError(
            f"round {self.round} has no sound part{_listed(self._left_out)}. Mend that site, or if "
            "it is right, call hsgd.Run(store).trust(name); then restart it"
        )

    def _is_stalled(self, kind: str) -> bool:
        """Whether orders wait for a round that has no quorum, and is not about to get one."""
        is_short = bool(self._orders) and len(self._sound(kind)) < self._terms.quorum
        is_late = self._clock.now() - self._began > self._terms.grace
        return is_short and is_late and not self._awaits_the_busy(kind)

    def _take_orders(self) -> Record | None:
        return orders.commit(self._history, self._last, self._orders, self._me.site)

    def _yet_to_come(self, come: Sequence[str]) -> dict[str, Heartbeat]:
        return self._peers.heartbeats({*self._peers.authors} - {*come, *self._control.evicted})

    def _due(self, kind: str) -> dict[str, Heartbeat]:
        """Give the heartbeats of the sites that should bring something, and have yet to."""
        others = self._yet_to_come([*self.arrivals.has_come(kind), *self.arrivals.passing(kind)])
        if kind != "change" or self.drawn is None:
            return others
        return {site: beat for site, beat in others.items() if site in self.drawn}

    def _at_work(self) -> set[str]:
        evicted = self._control.evicted
        return participation.at_work(self._peers, self._terms.grace, self._absent, evicted)

    def _look_for_orders(self) -> None:
        if new := orders.read_orders(self._store, self._control.orders):
            self._orders = [*self._orders, *new]
            self._control = orders.obeyed(self._last, self._orders)

    def _look(self) -> None:
        keys = self._store.keys(naming.folder("rounds", self.round))
        self.arrivals.note(keys)
        if naming.record_key(self.round) in keys:
            self._look_for_record()

    def _look_for_record(self) -> None:
        try:
            self.record = read_record(self._store, self.round, self._run)
        except Damaged as error:
            raise SyncError(
                f"round {self.round} has no outcome that can be read: {error}"
            ) from None

    def _sound(self, kind: str) -> set[str]:
        """Name the sites that count for the quorum. One that was not drawn need only be alive."""
        sites = {*self.arrivals.has_come(kind), *self.arrivals.passing(kind)}
        if kind == "change" and self.drawn is not None:
            sites.update(filter(self._peers.has_beaten, self._at_work() - {*self.drawn}))
        return sites - set(self.arrivals.faults(kind))

    def _awaits_the_paused(self, kind: str) -> bool:
        """A quorum that only paused sites are missing from is waited for while they live."""
        sound, peers, terms = self._sound(kind), self._peers, self._terms
        if len(sound) >= terms.quorum:
            return False
        others = peers.heartbeats(site for site in peers.authors if site not in sound)
        alive = [
            beat.state for site, beat in others.items() if not peers.is_gone(site, terms.grace)
        ]
        return "paused" in alive and len(sound) + len(alive) >= terms.quorum

    def _awaits_the_busy(self, kind: str) -> bool:
        """A site that is seen to take steps will come, however long its turn is."""
        peers = self._peers
        others = self._due(kind)
        return any(peers.is_stepping(site, self._terms.grace, surely=True) for site in others)

    def _is_ready(self, kind: str) -> bool:
        """Say whether the round has its quorum, and has waited long enough for the other sites."""
        peers, grace = self._peers, self._terms.grace
        if len(self._sound(kind)) < self._terms.quorum:
            self._quorate_since.pop(kind, None)
            return False
        since = max(self._quorate_since.setdefault(kind, self._clock.now()), self._store.failed_at)
        others = self._due(kind)
        awaited = [
            site
            for site, beat in others.items()
            if beat.state not in ("joining", "paused", "left")
            and self._absent.get(site) != beat.mark
        ]
        waited = peers.looked_at - since
        if waited < grace and not all(peers.is_gone(s, _LONG_GONE * grace) for s in awaited):
            return False
        living = (site for site in others if not peers.is_gone(site, grace))
        if any(self._is_coming(kind, s, others[s], s in awaited, waited) for s in living):
            return False
        self._give_up_on(awaited)
        return True

    def _is_coming(
        self, kind: str, site: str, beat: Heartbeat, is_awaited: bool, waited: float
    ) -> bool:
        """Say whether a site whose heartbeat goes on is worth more than a grace."""
        peers, grace, timeout = self._peers, self._terms.grace, self._store.timeout
        if kind != "change":
            # The end waits for all work. Only a site that is stuck must not hold it up for ever.
            is_due = is_awaited or (beat.has_work and beat.state != "paused")
            is_slow = is_awaited or beat.state == "joining"
            return is_due and peers.is_stepping(site, _STUCK_AFTER * timeout if is_slow else grace)
        # Nobody has waited for a site while it was not drawn, so it may be some rounds behind.
        is_on_its_way = beat.round == self.round or (bool(self.drawn) and beat.round < self.round)
        if not (is_awaited and is_on_its_way):
            return False
        if beat.state == "uploading":
            return waited < timeout / 2
        # A site's first turn has the length that it was given, which may take very long. It keeps
        # that work if it comes late, and from then on it fits its turns to the others' pace.
        knows_the_pace = beat.missed > 0 or beat.contributed is not None
        return knows_the_pace and peers.is_stepping(site, grace)

    def _give_up_on(self, sites: Sequence[str]) -> None:
        self._absent |= {site: beat.mark for site, beat in self._peers.heartbeats(sites).items()}

    def _absent_but(self, come: Sequence[str]) -> dict[str, str]:
        known = self._peers.authors.keys() - set(come)
        return {site: mark for site, mark in self._absent.items() if site in known}

    def _record(
        self,
        kind: str,
        parts: list[Contribution],
        mean: list[File] | None,
        refused: dict[str, str],
        passed_over: Sequence[str],
    ) -> Record:
        seen = {part.site: self.arrivals.seen_at(kind, part.site) for part in parts}
        size, count = self._last.unsaved if self._last else (0, 0)
        slices = self._slices(parts) if mean is None else []
        sizes = [file.size for file in mean] if mean else [part.size for part in parts]
        size += max(sizes) if slices else sum(sizes)
        due = size >= self._terms.snapshot_bytes or count + 1 >= _MOST_REPLAYED
        able = [site for site in seen if site not in passed_over] or [self._me.site]
        # By the round's hash, since its number alone could fall to the same site each time.
        first = (self.round * 2654435761 >> 16) % len(able)
        writers = sorted([*able[first:], *able[:first]][: self._terms.writers])
        due = due and not any(part.saving for part in parts)
        return Record(
            round=self.round,
            turns=turns_after(self._last) + (kind == "change"),
            kind="change" if kind == "change" else "model",
            leader=self._me.site,
            parts=parts,
            mean=mean,
            slices=slices,
            is_drafted=drafts.holds(self._last, parts, slices),
            lateness={site: round(at - min(seen.values()), 3) for site, at in seen.items()},
            refused=refused,
            absent=self._absent_but([*able, *{*self.arrivals.passing(kind)} - {*passed_over}]),
            unsaved=(0, 0) if due else (size, count + 1),
            writers=writers if due else [],
            run=self._run,
            time=time.time(),
            control=msgspec.structs.replace(self._control, finished=kind != "change"),
            drift=self._last.drift if self._last else {},
        )

    def _slices(self, parts: Sequence[Contribution]) -> list[Slice]:
        """Two sites swap their parts, unless the rule would see other pieces on each."""
        pieces_differ = self._terms.by_pieces and len({part.layout for part in parts}) > 1
        if len(parts) <= 2 and not pieces_differ:
            return []
        if self._peers.is_gone(COMBINER, TAKE_OVER * self._terms.grace):
            return slicing.assign(parts, self._last)
        return [Slice(COMBINER, 1, self._peers.heartbeats([COMBINER])[COMBINER].flattens)]

    def _situation(self, kind: str) -> str:
        sound, quorum = sorted(self._sound(kind)), self._terms.quorum
        faults = _listed(self.arrivals.faults(kind) | self._left_out)
        state = "has no quorum" if len(sound) < quorum else "has not been closed"
        come = ", ".join(sound) if len(sound) <= _MOST_NAMED else len(sound)
        return f"round {self.round} {state}: of {quorum} needed, {come} came{faults}"


def _listed(faults: dict[str, str]) -> str:
    return "".join(f"; {site} was left out: {fault}" for site, fault in faults.items())
