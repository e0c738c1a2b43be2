"""The engine of a site: joining, catching up, and ending together."""

from __future__ import annotations

import contextlib
import functools
import time
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from hsgd.comm.base import at_once
from hsgd.comm.handshake import Header, Operation
from hsgd.comm.store.documents import next_round
from hsgd.comm.traffic import LevelTraffic
from hsgd.engine import handover, stored, tasks
from hsgd.engine.context import Context
from hsgd.engine.engine import Engine
from hsgd.engine.fragment import Fragment
from hsgd.engine.observers import Observer
from hsgd.engine.round import Outcome
from hsgd.engine.state import RuleState
from hsgd.replica.chunks import Writer
from hsgd.schedule.hierarchy import Group, Hierarchy
from hsgd.schedule.level import Level
from hsgd.sites import joining, rule
from hsgd.sites.rounds import CHANGED, SiteGroup
from hsgd.sites.site import Site
from hsgd.sites.tensor_index import TensorIndex
from hsgd.sites.tensor_io import Item, on_cpu

#: The others may close a round while a site catches up. Seldom twice, as they then wait for it.
_MOST_CHASES = 3


class SiteEngine(Engine):
    state: RuleState

    def __init__(self, context: Context, site: Site) -> None:
        self.site, context.last_level = site, functools.partial(SiteGroup, site)
        self.site_name = site.settings.name
        #: Whether loaded weights are older than the run's, which are to replace them.
        self._outdated = False
        #: The turns before the training that this site's model holds and no round has taken up.
        self._unheard_since = 0
        #: Whether it has caught up since its last round, and so may be out of step with the others.
        self._is_new = False
        self._mark = 0, time.perf_counter()
        super().__init__(context)
        weakref.finalize(self, site.leave)

    @property
    def across(self) -> SiteGroup:
        return self.state.groups[self.hierarchy.everyone]  # type: ignore[return-value]

    def join(self) -> None:
        """Collective."""
        self.prepare("construction", counting=False)
        across = self.across
        across.index = TensorIndex(self.replicas)  # type: ignore[arg-type]
        across.rule = rule.rule_of(across.level, across.fragments)
        with self.precisely():
            self.context.look()
            founded = joining.join(self.site, across.index, across)
        self._catch_up(has_state=founded)
        self.observers.append(_Place(self.site, self.state))
        self._tell_pace()

    def prepare(self, call: str, counting: bool = True) -> None:
        self.settle_load()
        super().prepare(call, counting)

    def averaged(self) -> contextlib.AbstractContextManager[None]:
        self.settle_load()
        return super().averaged()

    @contextlib.contextmanager
    def away(self) -> Iterator[None]:
        self.settle_load()
        self.land(None)
        self.site.pause(self.steps)
        yield
        self._catch_up(uses_learning=True)

    def settle_load(self) -> None:
        if self._outdated:
            self._outdated, self.state.expected = False, None
            self._catch_up(uses_learning=False)

    def renew_state(self, anyway: bool = False) -> RuleState | None:
        if self.site.has_joined and (anyway or not self.state.fits()):
            raise ValueError(CHANGED)
        return super().renew_state(anyway)

    def land(self, step: int | None, finished_after: int | None = None) -> None:
        super().land(step, finished_after)
        self._after_round()

    def resolved(self, levels: Sequence[Level]) -> Hierarchy:
        return rule.across_sites(super().resolved(levels))

    def switch(self, levels: Sequence[Level], lazily: bool = False) -> None:
        new = self.resolved(levels)
        same = rule.coding_of(new.levels[-1]) == rule.coding_of(self.across.level)
        if not (same and handover.is_retiming(self.hierarchy, new)):
            raise ValueError("across sites, only periods and the overlap's length may change")
        self.land(None)
        super().switch(levels)

    def check_state(self, state_dict: dict[str, Any]) -> None:
        _, schedule, options = stored.split(state_dict)
        if schedule is not None and self._is_current(schedule, options):
            super().check_state(state_dict)

    @contextlib.contextmanager
    def loading(self, schedule: stored.Schedule, options: dict[str, Any] | None) -> Iterator[None]:
        if self._is_current(schedule, options):
            with super().loading(schedule, options):
                yield
            self._outdated = False
            return
        yield
        self.state.drop_in_flight()
        self.steps -= self.context.phase(self.steps) % self.across.group.interval
        self._outdated = True
        for observer in self.observers:
            observer.load_state(schedule.listeners)
            observer.on_jump()

    def traffic(self) -> tuple[LevelTraffic, ...]:
        *inner, last = super().traffic()
        sent = last.bytes_sent + self.site.store.tally["sent"]
        return *inner, LevelTraffic(last.rounds, sent, last.measuring_bytes_sent, "store")

    def route(self, level: int) -> str | None:
        is_last = level == len(self.hierarchy.levels) - 1
        return "an object store" if is_last else super().route(level)

    def close(self) -> None:
        self.site.leave()
        super().close()
        self.site.dispatch.control.close()

    def _is_current(self, schedule: stored.Schedule, options: dict[str, Any] | None) -> bool:
        """Whether a state was saved where this site now stands, and so can be taken up whole."""
        saved, own = schedule.listeners.get("sites", {}), _Place(self.site, self.state).state()
        if saved.get("run") != self.site.run_id:
            raise ValueError(
                "this state was not saved in the run that the store holds. To start a run from a "
                "checkpoint, load hsgd.load_mean(folder) into the model before constructing HSGD"
            )
        fits = options is not None and schedule.levels == self.hierarchy.as_json()
        return fits and saved == own["sites"] and not saved["behind"]

    def _attend(self, finished_after: int | None) -> int | None:
        """An overlapped round shows only as it lands that its offer came late. A site that caught
        up then would be late for the next round too, and for ever. So a new one looks first.
        """
        across = self.across
        is_due = self.context.phase(self.steps) % across.group.interval == 0
        if self._is_new and is_due and finished_after is None and across.level.overlap_steps:
            for _ in range(_MOST_CHASES):
                if not self.site.is_overtaken(self.steps):
                    break
                self._catch_up(uses_learning=True)
                if across.ended_at == self.steps:
                    return None
            self._is_new = False
        return super()._attend(finished_after)

    def _hold(self, groups: Sequence[Group], header: Header) -> int | None:
        most = super()._hold(groups, header)
        if groups == self._everyone:
            if header.finished_after is None:  # empty steps have no pace
                self._tell_pace()
            self._after_round()
        return most

    def _after_round(self) -> None:
        if self.hierarchy.everyone in self.state.in_flight:
            return
        if self.site.behind:
            self._catch_up(uses_learning=self.site.behind == "late")
        while self.site.news:
            record = self.site.news.popleft()
            if any(each.token == self.site.token for each in record.parts):
                self._unheard_since = record.turns
            for observer in self.observers:
                observer.on_sites(record.round, record.lateness, record.refused)

    def _conclude(self, most: int) -> bool:
        site, across = self.site, self.across
        if across.ended_at is None or most > across.ended_at:
            self.context.look()
            own, buffers = self.context.parameters, joining.buffers_of(across.index, self.context)
            items = [
                Item(
                    "model",
                    e.place,
                    on_cpu(e.fragment.span.of(own)[e.position][0]).to(e.place.dtype),
                )
                for held in site.shared.held
                for e in held
            ]
            items += [
                Item("buffer", p, on_cpu(buffers[p.name][0])) for p, _ in site.shared.buffer_places
            ]
            with self.stopwatch.timing(Operation.SYNCHRONIZE), torch.no_grad():
                record, _ = site.exchange(most, None, items)
                if record is None:
                    self._catch_up(uses_learning=True, counted=0)
                    if across.ended_at is None or most > across.ended_at:
                        return False
                else:
                    site.applied(record)
                    self._take_anchor()
        across.ended_at = None
        self._after_round()
        return True

    def _catch_up(
        self, has_state: bool = True, uses_learning: bool = False, counted: int | None = None
    ) -> None:
        """To the newest round. ``counted`` says how many turns on the way ``steps`` has already."""
        site, across, turns = self.site, self.across, self.site.turns
        counted = int(site.behind is not None) if counted is None else counted
        with self.stopwatch.timing(Operation.CATCHING_UP), self.precisely(), torch.no_grad():
            super().land(None)
            self.state.catch_up(across.group.level, None)
            before = [each.held_anchor().clone() for each in across.fragments if uses_learning]
            ended = site.catch_up(self.steps, has_state)
            stale = site.turns - self._unheard_since > site.settings.stale_after * len(
                across.fragments
            )
            if ended or stale or not uses_learning:
                self._take_anchor()
                for residual in filter(None, (each.residual for each in across.fragments)):
                    residual.stored.zero_()
            else:
                self._follow_anchor(before)
        self._is_new = True
        skipped = max(site.turns - turns - counted, 0) * across.group.interval
        self.steps += skipped
        if ended and site.last is not None and site.last.kind == "model":
            across.ended_at = self.steps
        for observer in self.observers if skipped else ():
            observer.on_jump()

    def _take_anchor(self) -> None:
        across, context = self.across, self.context
        context.look()
        for fragment in across.fragments:
            whole, writer = self._on_all(fragment, fragment.held_anchor()), Writer(across.members)
            for chunk, assignment in zip(fragment.chunks(), fragment.plan.assignments, strict=True):
                writer.write(chunk, whole[:, assignment.start : assignment.stop])
        buffers = joining.buffers_of(across.index, context)
        for place, _ in self.site.shared.buffer_places:
            buffers[place.name][0] = self.site.shared.buffers[place.name]
        joining.from_first_worker(context, [*buffers.values()], next_round(self.site.last))
        self.state.follow_model(across.group.level, across.group.workers)
        self.replicas.renew()
        self.at_common_point, self._unheard_since = True, self.site.turns

    def _follow_anchor(self, before: Sequence[Tensor]) -> None:
        """Every worker moves as the anchor has, and so keeps what it has learnt."""
        for at, fragment in enumerate(self.across.fragments):
            move = self._on_all(fragment, fragment.held_anchor() - before[at])
            self.state.apply(self.across.group, Outcome(self.steps, True, [at], [move]))
        self.replicas.renew()

    def _on_all(self, fragment: Fragment, held: Tensor) -> Tensor:
        """From the keepers' stretches, the whole on every worker."""
        whole, group = held.new_empty(1, fragment.span.size), self.across.group

        def kept(ctx: tasks.ChunkContext) -> Any:
            return at_once(held[:, fragment.held[ctx.at]] if ctx.assignment.holds else None)

        self.comm.handshake([group], Header(Operation.CATCHING_UP, next_round(self.site.last)))
        self.comm.stream(tasks.filling(self.comm, group, fragment, kept, whole))
        return whole

    def _tell_pace(self) -> None:
        (steps, since), now = self._mark, self.stopwatch.outside()
        self._mark = self.steps, now
        if self.site.member is not None:
            self.site.member.presence.note(period=self.across.group.period)
            if self.steps - steps == self.across.group.interval and self.held[-1]:
                seconds = max(now - since, 0) / (self.steps - steps)
                self.site.member.presence.note(step_seconds=seconds)


class _Place(Observer):
    """Where the site stands in the run, as part of the optimizer's state."""

    def __init__(self, site: Site, state: RuleState) -> None:
        self._site, self._state = site, state

    def state(self) -> dict[str, Any]:
        for flight in self._state.in_flight.values():
            flight.wait()
        site = self._site
        return {
            "sites": {"run": site.run_id, "round": next_round(site.last), "behind": site.behind}
        }
