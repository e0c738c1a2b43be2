"""A site's place in the run's records, and what becomes of its own work when it has to catch up."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Literal

from hsgd.comm.exchange import CaughtUp
from hsgd.comm.store.documents import Record, next_round
from hsgd.comm.store.member import Member
from hsgd.sites.following import follow_history
from hsgd.sites.site import Site
from hsgd.sites.standing import Standing
from hsgd.sites.state import SharedState

_log = logging.getLogger("hsgd")


class Follower:
    """Follows the records that the site's shared state takes.

    Attributes:
        last: the record that the state stands after.
        has_state: whether that state is the run's. If not, ``catch_up`` fetches a snapshot.
        has_ended: whether the newest catch-up has found the run ended or stopped.
        behind: why the site must catch up, if it must. It is ``"late"`` if a round has gone on
            without it, and ``"lost"`` if it cannot tell what became of its part.
        loaded_round: if a checkpoint has been loaded since the last catch-up, its round.
    """

    def __init__(self, site: Site, standing: Standing) -> None:
        self._site, self._standing = site, standing
        self.last: Record | None = None
        self.has_state = self.has_ended = False
        self.behind: Literal["late", "lost"] | None = None
        self.loaded_round: int | None = None

    def advance(self, record: Record) -> None:
        """Note that the state has taken this record. The first rank logs who has come or gone."""
        before = _sites_in(self.last) if self.last else set()
        was_absent, self.last = self.last.absent if self.last else {}, record
        if self._site.member is not None:
            if record.restores is not None:
                _log.warning("the run has been rewound to round %d", record.restores)
            for site, fault in record.refused.items():
                _log.warning("round %d left out site %s: %s", record.round, site, fault)
            for site in record.absent.keys() - was_absent.keys():
                _log.warning("round %d has gone on without site %s", record.round, site)
            if record.parts and (now := _sites_in(record)) != before:
                _log.info("round %d has sites %s", record.round, ", ".join(sorted(now)))

    def catch_up(
        self, shared: SharedState, step: int, keep_learning: bool, hear: Callable[[Record], None]
    ) -> tuple[CaughtUp, str | None]:
        """Bring the state up to the newest round, and ``hear`` each record on the way. Collective.

        Return what becomes of the site's own work and, if that is lost unasked, the reason.
        """
        standing, was_lost = self._standing, self.behind == "lost"
        since, self.loaded_round = self.loaded_round, None
        # A job that has just been started has no optimizer state yet that a round could spoil.
        if since is None and standing.catch_ups:
            since = next_round(self.last)
        standing.catch_ups += 1
        counted = standing.steps_counted
        passed = follow_history(self._site, shared, self.last, self.has_state, step)
        for record in passed:
            self.advance(record)
            hear(record)
        if self.behind and any(record.parts for record in passed):
            standing.tally.turn_steps = 0  # The run's own rounds have moved the clock past it.
        self.behind, self.has_state = None, True
        met_an_end = any(record.kind == "model" for record in passed)

        def look(member: Member) -> tuple[bool, float, bool]:
            has_ended = (met_an_end or self.has_ended) and member.has_ended(self.last)
            if has_ended := has_ended or standing.control.stopped:
                member.presence.announce(state="paused")  # Should others go on, they need not wait.
            return has_ended, *standing.own_view()

        self.has_ended, step_seconds, was_frozen = self._site.run(
            step, look, tuple[bool, float, bool]
        )
        if spoilt := since is not None and standing.spoilt_since(since):
            return "restart", spoilt
        if standing.control.stopped:
            return "drop", "the run was stopped"
        if not keep_learning:
            return "drop", None
        if met_an_end:
            return "drop", "the others have finished without it"
        if was_lost and not standing.is_left_out(counted):
            # The record of its round is out of reach, but the anchor may hold its part already.
            return "drop", "its last part may have counted, and must not count twice"
        reason = standing.after_missing(step_seconds, was_frozen)
        return "drop" if reason else "keep", reason


def _sites_in(record: Record) -> set[str]:
    return {*(record.candidates or ()), *(part.site for part in record.parts)}
