"""The automatic mode across sites. The founder chooses the rule, and each site its own periods."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from hsgd.comm.handshake import Operation
from hsgd.comm.store.history import read_run
from hsgd.engine.engine import Engine
from hsgd.engine.observers import Observer
from hsgd.errors import MismatchError
from hsgd.planning import planner, slow_link
from hsgd.planning.auto import Auto, Decision, first_workload
from hsgd.planning.network import Network, Tier
from hsgd.planning.pace import Pace
from hsgd.planning.probe import find_tiers
from hsgd.schedule.level import Level
from hsgd.schedule.recipes import from_stored_form
from hsgd.sites.site import Site

_log = logging.getLogger("hsgd")
_PROBE_BYTES = 2**22
#: A round's requests that follow one another; the planner counts two latencies for a round.
_REQUESTS_IN_SERIES = 9
_STEPS_TO_TIME, _STEPS_BETWEEN, _WORTH_NEW_PERIODS = 8, 512, 1.05


def through_store(inside: Network, sites: int, bandwidth: float, round_trip: float) -> Network:
    """``sites`` sites like ``inside``, each with this link to the store."""
    size = inside.workers
    tiers = [
        replace(t, groups=[[w + at * size for w in g] for at in range(sites) for g in t.groups])
        for t in inside.tiers
    ]
    # A part goes up and then down. With more than two, the closer fetches all and sends their mean.
    transfers = 2 if sites <= 2 else sites + 2
    each_way = 2 * (1 - 1 / sites)
    last = Tier(
        [range(sites * size)],
        bandwidth * each_way / transfers,
        _REQUESTS_IN_SERIES * round_trip / 2,
    )
    return Network([*tiers, last], inside.coding)


class SiteAutopilot(Observer):
    """It assumes the quorum's number of sites, with links like this one's."""

    def __init__(self, auto: Auto, plain: Engine, site: Site) -> None:
        """Collective. ``plain`` is an engine of this site's alone, for measuring."""
        self.decisions: list[Decision] = []
        self._auto, self._inside = auto, auto.network or find_tiers(plain, 0.004)
        if self._inside.workers != plain.hierarchy.workers:
            raise ValueError("with sites, Auto's network is that of this site's own workers")
        with site.leaving_on_error(0):
            link, rule = site.dispatch.run(0, lambda _: _survey(site), Any)
        self.network = through_store(self._inside, max(site.settings.quorum, 2), *link)
        self._workload = first_workload(auto, plain, self.network)
        options = [each for each in auto.options if each != "correct_drift"]
        *inner, last = planner.best_plan(self.network, self._workload, options, auto.longest).levels
        last = last if rule is None else _following(rule)
        # Whether it overlaps cannot be changed later, and only for how long.
        overlaps = "overlap_steps" in options
        eager = overlaps and last.compress == "sign" and slow_link.is_slow_link_plan(last)
        timing = {"overlap_steps": int(overlaps), "eager": eager, "period": 2 * last.fragments}
        last = replace(last, **timing, residual_in_model=last.compress == "sign")  # type: ignore[arg-type]
        self.first = plain.resolved(self._own(self._timed(inner, last)))

    def take_over(self, engine: Engine) -> None:
        self._run, self._pace, self._due = engine, Pace(engine), _STEPS_TO_TIME
        engine.given_hierarchy = None
        engine.observers.append(self)
        self._record("measuring")

    def on_step(self) -> None:
        self._pace.on_step()
        self._due -= 1

    def on_global_round(self, *, finished: bool) -> None:
        run = self._run
        if run.context.phase(run.steps) % run.hierarchy.everyone.period:
            return
        table = run.poll(Operation.PLANNING, [finished, self._due <= 0, self._pace.seconds()])
        anyone_finished, due, seconds = (max(row[at] for row in table) for at in range(3))
        if anyone_finished or not due or not seconds:
            return
        self._due = _STEPS_BETWEEN
        self._workload = replace(self._workload, step_seconds=self._auto.step_seconds or seconds)
        *inner, last = run.hierarchy.levels
        best = self._timed(inner, last)
        if self._cost([*inner, last]) > _WORTH_NEW_PERIODS * self._cost(best):
            run.switch(self._own(best))
            self._record(f"a step takes {1e3 * seconds:.3g} ms")
        self._pace.restart(ignoring=1)

    def _timed(self, inner: Sequence[Level], last: Level) -> list[Level]:
        """With the best periods and overlap for this rule."""
        found, step = [], self._workload.step_seconds
        flight = max(slow_link.flights(self.network, self._workload, last)) / step
        for interval in slow_link.intervals(last.fragments, self._auto.longest):
            late = min(math.ceil(flight), interval - 1) * bool(last.overlap_steps)
            timed = replace(last, period=interval * last.fragments, overlap_steps=late)
            cost, periods, _ = planner.with_last(self.network, self._workload, inner, timed)
            own = (
                replace(each, period=period) for each, period in zip(inner, periods, strict=False)
            )
            found.append((cost, [*own, timed]))
        return min(found, key=lambda each: each[0])[1]

    def _cost(self, levels: Sequence[Level]) -> float:
        return planner.predict(self.network, self._workload, levels).cost

    def _own(self, levels: Sequence[Level]) -> list[Level]:
        """With the groups of this site's workers."""
        *inner, last = levels
        periods: list[Any] = [each.period for each in inner]
        return [*self._inside.levels(periods, [each.options for each in inner]), last]

    def _record(self, reason: str) -> None:
        reason += f", on a link to the store that is as good as {self.network.tiers[-1].speed}"
        self.decisions.append(Decision(self._run.steps, list(self._run.hierarchy.levels), reason))
        if self._run.local_workers[0] == 0:
            _log.info("step %d: %s, as %s", *self.decisions[-1])


def _survey(site: Site) -> tuple[tuple[float, float], dict[str, Any] | None]:
    """The link's bandwidth and round trip, and the rule of the run, if there is one."""
    store, key = site.store, f"start/{site.token}/trial"

    def seconds(size: int) -> float:
        began = time.perf_counter()
        store.put(key, bytes(size))
        store.get(key, size)
        return (time.perf_counter() - began) / 2

    round_trip = min(seconds(1), seconds(1))
    wire = seconds(_PROBE_BYTES // 16)
    if wire < 8 * round_trip:  # too short to judge by
        wire = seconds(_PROBE_BYTES) / 16 + round_trip * 15 / 16
    store.delete([key])
    run = read_run(store)
    bandwidth = _PROBE_BYTES / 16 / max(wire - round_trip, wire / 16)
    return (bandwidth, round_trip), None if run is None else run.rule


def _following(rule: dict[str, Any]) -> Level:
    try:
        options = {name: rule[name] for name in ("aggregate", "adaptive_rate", "fragments")}
        codec, outer = (from_stored_form(rule[name]) for name in ("compress", "flat_spectrum"))
        return Level(rule["fragments"], compress=codec, outer_optimizer=outer, **options)
    except (KeyError, TypeError, ValueError) as error:
        message = f'"auto" cannot follow the rule of this run, so give its levels: {error}'
        raise MismatchError(message, step=0) from None
