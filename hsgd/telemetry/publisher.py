"""The observer that makes a row of figures for each round that a site takes part in."""

from __future__ import annotations

import math
import socket
import statistics
import time
import weakref
from collections import defaultdict, deque
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from hsgd.comm.control_group import ControlGroup
from hsgd.comm.exchange import Report
from hsgd.divergence.sampler import Sample
from hsgd.engine.observers import CheckpointedRun, ObservedRun, Observer
from hsgd.replica.base import size_of
from hsgd.replica.traits import traits_of
from hsgd.telemetry.logged import Logged
from hsgd.telemetry.rounds import Means, Measured, Row, mean_of, sums

if TYPE_CHECKING:
    from hsgd.comm.store.documents import Record
    from hsgd.sites.exchange import StoreExchange

_SECONDS_TO_FINISH, _SECONDS_TO_CLOSE = 60.0, 5.0
_TIMED_ROUNDS, _MOST_FRESH = 32, 4096


@dataclass
class _Work:
    """The site's turns that one record takes up: one turn, or more if the site was late."""

    values: Means = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)


class Publisher(Observer):
    """Every rank of a site has one. The ranks pool their figures after each round across sites,
    where they have just met anyway, and the first hands them to an ``Uploader``.

    Constructing it is collective.

    Attributes:
        logged: takes this rank's figures.
        fresh: on the first rank, the rows that are new or have changed, for a monitor's log.
    """

    def __init__(self, run: CheckpointedRun, exchange: StoreExchange) -> None:
        from hsgd.telemetry.uploader import Uploader  # This needs the sites extra.

        self._run: ObservedRun = weakref.proxy(run)
        self.site, self.standing = exchange.site, exchange.standing
        self.logged, self.fresh = Logged(), deque[Row](maxlen=_MOST_FRESH)
        self._divergence: Measured | None = None
        self._ranks = ControlGroup(run.connect("pooling metrics"), self.site.dispatch.control.place)
        self._weight = run.weights[run.local_workers[0]]
        self._uploader = None
        if self.site.member is not None:
            self._uploader = Uploader(self.site.store, self.site.run_id, exchange.name)
        # The records that have taken or refused this site's work and have no row yet, each with the
        # sites that it has stopped waiting for.
        self._heard: list[tuple[Record, list[str]]] = []
        self._absent = self.standing.heard.absent if self.standing.heard else {}
        self._is_pooled = False
        self.standing.on_record, self.standing.on_forget = self._hear, self._forget
        self._offered: _Work | None = None
        # As in the tally, the turns whose rounds wait behind one that is in flight.
        self._queued: list[_Work] = []
        self._last: tuple[Row, _Work] | None = None
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._round_times: defaultdict[int, deque[float]] = defaultdict(deque)
        self._marks, self._sent, self._is_described = self._clocks(), 0, False

    def note_data(self, seconds: float) -> None:
        """Count part of the last step as waiting for data, which only a monitor can tell."""
        self._seconds["data"] += seconds

    def note_divergence(self, sample: Sample) -> None:
        """Put a monitor's measurement into the next row."""
        levels = [None if math.isnan(each) else each for each in sample.divergence.levels]
        self._divergence = Measured(sample.divergence.step, levels, sample.noise)

    def on_begin(self) -> None:
        self._marks, self._sent = self._clocks(), self.site.store.tally["sent"]

    def on_update(self) -> None:
        self.logged.end_step()

    def on_void_update(self) -> None:
        self.logged.end_step(is_void=True)

    def on_round(self, level: int, seconds: float, waiting: float) -> None:
        levels = self._run.hierarchy.levels
        if level < len(levels) - 1:
            self._seconds["inside"] += seconds - waiting
        if not levels[level].overlap_steps:
            self.on_landing(level, seconds - waiting)

    def on_landing(self, level: int, seconds: float) -> None:
        if level == len(self._run.hierarchy.levels) - 1:
            self._seconds["round"] += seconds
        else:
            self._round_times[level].append(seconds)
            if len(self._round_times[level]) > _TIMED_ROUNDS:
                self._round_times[level].popleft()

    def on_new_levels(self) -> None:
        self._is_described = False

    def on_contributors(self, report: Report) -> None:
        # Any other record comes before its turn's figures are pooled.
        if self._overlaps and all(record.kind == "change" for record, _ in self._heard):
            self._make_rows()

    def on_pause(self, reason: str | None) -> None:
        # A pause of the whole run begins inside a round, whose row must not wait for its end.
        if self._heard:
            self._pool()
            self._make_rows()
            self._is_pooled = True

    def on_global_round(self, *, finished: bool) -> None:
        if not self._is_pooled:
            self._pool()
        self._is_pooled = False
        self._make_rows()

    def on_finish(self) -> None:
        # If the run has ended without this site, some of its ranks may never call finish().
        if self._heard:
            self.on_global_round(finished=True)
        self.take_late()
        if self._uploader is not None:
            self._uploader.flush(min(self.site.store.timeout, _SECONDS_TO_FINISH))

    def take_late(self) -> None:
        """On the first rank, add its late figures now. The others' follow at the next round."""
        if self._uploader is not None:
            self._add_late(self.logged.take_late(self._weight))

    def close(self) -> None:
        """Write what is pending, and release the thread and the connections. Local."""
        self._ranks.close()
        self.take_late()
        if self._uploader is not None:
            self._uploader.close(_SECONDS_TO_CLOSE)

    @property
    def _overlaps(self) -> bool:
        return bool(self._run.hierarchy.levels[-1].overlap_steps)

    def _hear(self, record: Record) -> None:
        name, is_in = self.site.settings.name, any(p.token == self.site.token for p in record.parts)
        if is_in or name in record.refused:
            self._heard.append((record, sorted(record.absent.keys() - {name, *self._absent})))
        self._absent = record.absent

    def _forget(self) -> None:
        """The loss of a spike that was rewound or refused must not enter a later round's mean."""
        if not self._heard and self._offered is not None:
            for work in (self._offered, *self._queued):
                work.values = {}
            self.logged.take_late(self._weight)
        if not self._heard or self._overlaps:  # Otherwise the turn is that of the record.
            self.logged.drop_turn()

    def _pool(self) -> None:
        """End the turn, and add all ranks' figures to the work on offer. Collective."""
        logged, weight = self.logged, self._weight
        own = logged.take_late(weight), logged.take_turn(weight), self._take_seconds()
        with self._run.stopwatch.timing("pooling metrics"):
            heard = self._ranks.gather(own, "pooling metrics", self._run.steps)
        if self._uploader is not None:
            late, values, seconds = zip(*heard, strict=True)
            self._add_late(mean_of(late))
            mean = {name: total / len(heard) for name, total in sums(seconds).items()}
            self._queued.append(_Work(mean_of(values), mean))
            while len(self._queued) > len(self.standing.tally.queued):
                self._offer()

    def _offer(self) -> None:
        work, turn = self._offered or _Work(), self._queued.pop(0)
        work.values = mean_of([work.values, turn.values])
        self._offered, work.seconds = work, sums([work.seconds, turn.seconds])

    def _clocks(self) -> tuple[float, ...]:
        watch = self._run.stopwatch
        return watch.outside(), watch.communicating, watch.waiting, watch.paused

    def _take_seconds(self) -> dict[str, float]:
        before, self._marks = self._marks, self._clocks()
        busy, rounds, peers, paused = (a - b for a, b in zip(self._marks, before, strict=True))
        seconds, self._seconds = self._seconds, defaultdict(float)
        compute, across = busy - seconds["data"], rounds - peers - seconds["inside"]
        seconds.update(compute=compute, peers=peers, across=across, paused=paused)
        return {name: value for name, value in seconds.items() if value > 0}

    def _add_late(self, values: Means) -> None:
        if values and (newest := self._queued[-1] if self._queued else self._offered):
            newest.values = mean_of([newest.values, values])
        elif values and self._last is not None:
            row, work = self._last
            work.values = mean_of([work.values, values])
            self._publish(row, work, is_new=False)

    def _make_rows(self) -> None:
        records, self._heard = self._heard, []
        for record, gone in records if self._uploader is not None else ():
            work, self._offered = self._offered or _Work(), None
            self._publish(self._row_of(record, gone, work), work, is_new=True)
            if self._queued:
                self._offer()

    def _row_of(self, record: Record, gone: list[str], work: _Work) -> Row:
        from hsgd.comm.store.totals import shares_of, totals_after

        name, parts, totals = self.site.settings.name, record.parts, totals_after(record)
        busy = {part.site: part.turn_steps * part.step_seconds for part in parts}
        waits = {"ahead": max(busy.values()) - busy[name]} if name in busy else {}
        if gone:
            grace = self.site.settings.grace.total_seconds()
            waits["absent"] = min(grace, work.seconds.get("round", 0.0))
        row = Row(
            round=record.round + 1,
            first_round=record.round + 1,
            start_steps=totals.steps - max((part.turn_steps for part in parts), default=0),
            run_steps=totals.steps,
            run_samples=totals.samples,
            time=round(record.time or time.time(), 3),
            sent=self.site.store.tally["sent"] - self._sent,
            left_out=record.refused.get(name),
            sites=len(parts),
            slowest=gone[0] if gone else max(busy, key=busy.__getitem__, default=None),
            seconds=sums([work.seconds, waits]),
            divergence=self._divergence,
        )
        self._sent, self._divergence = self._sent + row.sent, None
        if (own := record.part_of(name)) is None:
            return row
        return replace(
            row,
            steps=own.new_steps,
            samples=sum(stop - start for each in own.trained.values() for start, stop in each),
            share=shares_of(parts)[parts.index(own)],
        )

    def _publish(self, row: Row, work: _Work, is_new: bool) -> None:
        assert self._uploader is not None
        # From here on a mean weighs as the site does in the round, however often it was logged.
        weight = row.share or 1.0
        values = {
            name: (mean, weight * (mean is not None)) for name, (mean, _) in work.values.items()
        }
        self._last = replace(row, values=values), work
        if is_new:  # A correction may come at exit, when the run is gone.
            self._uploader.about = self._about(self._uploader.about)
        self._uploader.add(self._last[0], is_new)
        self.fresh.append(self._last[0])

    def _about(self, known: dict[str, Any]) -> dict[str, Any]:
        """Describe the site for the planner, in the terms of a monitor's log."""
        times = {str(level): statistics.median(each) for level, each in self._round_times.items()}
        if self._is_described:
            return known | {"round_seconds": times}
        run, self._is_described = self._run, True
        values, size = size_of(run.replicas)
        return {
            "workers": run.hierarchy.workers,
            "host": socket.gethostname(),
            "device": run.device.type,
            "values": values,
            "model_bytes": size,
            **traits_of(run.replicas),
            "levels": run.hierarchy.as_json(),
            "weights": list(run.weights),
            "outer": run.outer_names(),
            "round_seconds": times,
        }


def publisher_of(run: ObservedRun) -> Publisher | None:
    """Find a site's publisher. A job that is no site has none."""
    return next((each for each in run.observers if isinstance(each, Publisher)), None)
