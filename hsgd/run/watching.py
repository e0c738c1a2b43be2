"""Working out a run's status from its newest records and its sites' heartbeats."""

from __future__ import annotations

import itertools
import statistics
import time
from collections.abc import Callable

from hsgd.comm.store import gaps, orders
from hsgd.comm.store.documents import Control, Heartbeat, Record, Totals, control_after, next_round
from hsgd.comm.store.history import BrokenHistory, History
from hsgd.comm.store.presence import SILENT_AFTER_BEATS, PeerTable, works_after
from hsgd.comm.store.totals import totals_after
from hsgd.errors import brief
from hsgd.run.facts import SiteStatus, State, Status
from hsgd.schedule import ranges

_AT_WORK, _ROUNDS_FOR_THE_PACE = ("training", "uploading"), 8
#: How far a run has come by its totals, from 0 to 1.
_Progress = Callable[[Totals], float]


class Watcher:
    """Remembers what it has seen of a run, so that the next look takes few requests and no wait."""

    def __init__(self, history: History) -> None:
        self._history, self._peers = history, PeerTable(history.store, history.run.id)
        self._last: Record | None = None

    def newest(self) -> Record | None:
        """Read the newest record; or, if a power cut has left one empty, the last sound one."""
        try:
            self._last = self._history.newest(self._last)
        except BrokenHistory:
            if (gap := gaps.find(self._history)) is None:
                raise
            return gap.sound.last
        return self._last

    def newest_round(self) -> int:
        """Count the rounds behind the newest model."""
        return next_round(self.newest())

    def sees_a_site_training(self) -> bool:
        """Whether a site is alive that will hold a round."""
        beats, silent = self._heartbeats(None)
        return any(beat.state in _AT_WORK for site, beat in beats.items() if site not in silent)

    def require_site(self, name: str) -> str:
        """Return a site's name, unless the run has never heard of it."""
        self._peers.look()
        last = self.newest()
        known = {*self._peers.authors, *totals_after(last).sites, *control_after(last).evicted}
        if name not in known:
            raise ValueError(f"the run has no site {brief(name)}, but {brief(sorted(known))}")
        return name

    def status(self, watch: float | None) -> Status:
        """Take a fresh look. See ``Run.status`` for ``watch``."""
        beats, silent = self._heartbeats(watch)
        last, store = self.newest(), self._history.store
        pending, totals = orders.pending_after(store, last), totals_after(last)
        living = {s: beat for s, beat in beats.items() if s not in silent and beat.state != "left"}
        # With no site alive, the next one to start will take the pending orders before all else.
        control = control_after(last) if living else orders.obeyed(last, pending)
        sites = {
            site: _site_status(site, beat, site in silent, last, control)
            for site, beat in sorted(beats.items())
        }
        state, stalled = self._state(last, control, beats, sites)
        progress = _progress_by(beats)
        return Status(
            round=next_round(last),
            steps=self._steps(last, beats),
            samples=totals.samples,
            sites=sites,
            state=state,
            stalled=stalled,
            progress=progress and progress(totals),
            seconds_left=self._seconds_left(last, progress) if state == "training" else None,
            pending=[order.verb for order in pending if order is not None],
        )

    def _steps(self, last: Record | None, beats: dict[str, Heartbeat]) -> int:
        """Format 1 has no totals, so its count is reckoned from the sites' periods."""
        if last is None or last.totals is not None:
            return totals_after(last).steps
        period = max((beat.period for beat in beats.values()), default=0)
        return last.turns * period // (self._history.run.rule.get("fragments") or 1)

    def _state(
        self,
        last: Record | None,
        control: Control,
        beats: dict[str, Heartbeat],
        sites: dict[str, SiteStatus],
    ) -> tuple[State, str | None]:
        if control.stopped:
            return "stopped", None
        has_gone_on = works_after(last, beats.values()) or self._history.has_gone_on(last)
        if control.finished and not has_gone_on:
            return "finished", None
        states = [site.state for site in sites.values()]
        at_work = sum(state in _AT_WORK for state in states)
        if control.paused:
            return "training" if at_work else "paused", None
        quorum = control.quorum or self._history.run.quorum
        # A stuck site may only be waiting for a slower one.
        if at_work and at_work + states.count("stuck") >= quorum:
            return "training", None
        if (coming := at_work + states.count("joining") + states.count("paused")) >= quorum:
            return "waiting", None
        if "stuck" in states:
            return "waiting", "the sites are alive, but have taken no step within their timeout"
        if coming:
            return "waiting", f"a round needs {quorum} sites, and the run has {coming}"
        return "waiting", "no site is alive"

    def _heartbeats(self, watch: float | None) -> tuple[dict[str, Heartbeat], set[str]]:
        """Read all heartbeats, and name the sites that have fallen silent without leaving."""
        peers, clock = self._peers, self._history.store.clock
        began = clock.now()
        peers.look()
        beats = first = peers.heartbeats(peers.authors)
        doubtful = {
            site
            for site, beat in first.items()
            if beat.state != "left" and (not _looks_fresh(beat) if watch is None else watch)
        }
        while doubtful and not all(peers.is_gone(site, 0) for site in doubtful):
            if watch is not None and clock.now() - began > watch:
                break
            clock.sleep(min(0.5, min(first[site].beat_seconds for site in doubtful) / 4))
            peers.look()
            beats = peers.heartbeats(peers.authors)
            doubtful = {site for site in doubtful if beats.get(site) == first[site]}
        return beats, doubtful

    def _seconds_left(self, last: Record | None, progress: _Progress | None) -> float | None:
        """Only one writer's times are compared, and the median passes over a pause."""
        if last is None or progress is None:
            return None
        earlier = range(last.round - 1, max(last.round - _ROUNDS_FOR_THE_PACE, 0) - 1, -1)
        paces = [
            (after.time - before.time) / gain
            for after, before in itertools.pairwise([last, *self._history.records(earlier)])
            if after.leader == before.leader and after.time > before.time > 0
            if (gain := progress(totals_after(after)) - progress(totals_after(before))) > 0
        ]
        return statistics.median(paces) * (1 - progress(totals_after(last))) if paces else None


def _looks_fresh(beat: Heartbeat) -> bool:
    return abs(time.time() - beat.time) < SILENT_AFTER_BEATS * beat.beat_seconds


def _progress_by(beats: dict[str, Heartbeat]) -> _Progress | None:
    """A run ends with its data or at its trainers' count, whichever comes first."""
    data = dict(drawn for beat in beats.values() for drawn in beat.draws.values())
    samples, steps = sum(data.values()), max((e.planned_steps for e in beats.values()), default=0)

    def progress(totals: Totals) -> float:
        trained = sum(ranges.size(totals.trained.get(key, ())) for key in data)
        return min(max(samples and trained / samples, steps and totals.steps / steps), 1.0)

    return progress if samples or steps else None


def _site_status(
    site: str, beat: Heartbeat, is_silent: bool, last: Record | None, control: Control
) -> SiteStatus:
    state: str = "paused" if beat.state == "held" else beat.state
    if site in control.evicted:
        state = "evicted"
    elif is_silent or beat.is_stuck:
        state = "silent" if is_silent else "stuck"
    lateness, known = last.lateness.get(site) if last else None, totals_after(last).sites.get(site)
    return SiteStatus(
        state=state,
        contributed=last.round if last and lateness is not None else beat.contributed,
        missed=beat.missed,
        weight=beat.weight,
        workers=beat.workers,
        period=beat.period,
        step_seconds=beat.step_seconds,
        lateness=lateness,
        steps=known.steps if known else None,
        fault=last.refused.get(site) if last else None,
    )
