"""The automatic mode: measure, plan, change the levels, and keep doing so."""

from __future__ import annotations

import logging
import statistics
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

from hsgd.comm.exchange import Report
from hsgd.comm.handshake import Operation
from hsgd.divergence.sampler import DivergenceSampler
from hsgd.engine.engine import Engine
from hsgd.engine.observers import ObservedRun, Observer
from hsgd.errors import require_int, require_positive
from hsgd.planning import across, planner, slow_link
from hsgd.planning.across import StoreLink
from hsgd.planning.estimates import GradientEstimate
from hsgd.planning.network import Model, Network
from hsgd.planning.pace import Pace
from hsgd.planning.probe import find_tiers
from hsgd.planning.retiming import Retiming
from hsgd.planning.workload import Workload
from hsgd.replica.base import size_of
from hsgd.replica.traits import traits_of
from hsgd.rules.description import Rule
from hsgd.rules.drift import refusal_of
from hsgd.schedule.hierarchy import Hierarchy
from hsgd.schedule.level import Level

_log = logging.getLogger("hsgd")

_FIRST_PERIOD = 8
#: Until a step is timed: it is taken to be this short, but the link at most so slow beside it.
_SHORTEST_STEP, _SLOWEST_LINK = 0.01, 600
#: On a link that the rounds fill, comparing costs steps. So it is this many times as rare.
_RARER = 4
#: Workers compare timings after this many global rounds or steps, and gradients after these steps.
_ROUNDS_BETWEEN, _STEPS_BETWEEN, _SAMPLE_EVERY = 8, 128, 256
#: Across sites, a level inside the job goes by its timed rounds once it has had so many.
_LEAST_INNER_ROUNDS = 8
#: The most seconds a hop that are put down to processors rather than to bandwidth.
_FIXED_COSTS = 0.01
#: The gain that a change must promise. Other options may cost an exact mean.
_WORTH_NEW_PERIODS, _WORTH_NEW_OPTIONS = 1.02, 1.1


@dataclass(frozen=True, kw_only=True)
class Auto:
    """Give it, or just ``"auto"``, in place of the levels.

    Args:
        options: which it may use of ``"compress"``, ``"correct_drift"``, ``"overlap_steps"``,
            ``"outer_optimizer"`` and ``"fragments"``.
        longest: the longest period.
        network: use this one, and neither probe nor time rounds.
        step_seconds: use this, and do not time steps. With both, runs repeat exactly.
        steps: the run's length. The trainers and ``hsgd train`` tell it by themselves.

    >>> import torch, hsgd
    >>> model = torch.nn.Linear(4, 1)
    >>> optimizer = hsgd.HSGD(torch.optim.AdamW(model.parameters()), "auto", model=model)
    """

    options: Collection[str] = planner.OPTIONS
    longest: int = planner.LONGEST
    network: Network | None = None
    step_seconds: float | None = None
    steps: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "options", planner.checked_options(self.options))
        require_int("longest", self.longest, 1, planner.MOST_PERIOD)
        if self.network is not None and not isinstance(self.network, Network):
            raise TypeError(f"network must be a Network, got {self.network!r}")
        if self.step_seconds is not None:
            require_positive("step_seconds", self.step_seconds)
        if self.steps is not None:
            require_int("steps", self.steps, 1, 10**16)


def as_auto(levels: object) -> Auto | None:
    """Return the automatic mode's settings, if that is what was given in place of levels."""
    if isinstance(levels, str) and levels == "auto":
        return Auto()
    return levels if isinstance(levels, Auto) else None


class Decision(NamedTuple):
    """The levels that the automatic mode chose at a step, and why."""

    step: int
    levels: list[Level]
    reason: str


class Autopilot(Observer):
    """The automatic mode: it times steps and rounds, and changes the levels when that pays.

    Every worker plans from the same table of figures, and so decides the same. Constructing it is
    collective, and gives the engine its first levels.

    Given a ``store``, it plans for the sites that are there, with links like this one's. The
    run's rule is fixed then, so only periods and the overlap's length follow the step's time.
    """

    def __init__(self, auto: Auto, engine: Engine, store: StoreLink | None = None) -> None:
        self.decisions: list[Decision] = []
        run: ObservedRun = engine
        self._auto, self._run, self._store, self._context = auto, run, store, engine.context
        # A run's rule is fixed before any divergence between its sites can have been measured.
        refused = store is not None or refusal_of(run.inner)
        self._options = [each for each in auto.options if each != "correct_drift" or not refused]
        self._gradients, self._peak_rate, self._step_seconds = GradientEstimate(), 0.0, 0.0
        # Pairs only, and briefly: the run's own rounds will correct the figures.
        self._model, self._inside = _model_of(run), auto.network or find_tiers(engine, 0.004)
        if self._inside.workers != run.hierarchy.workers:
            raise ValueError(
                f"the network has {self._inside.workers} workers, not {run.hierarchy.workers}"
                + ": with sites, Auto's network is that of this site's own" * (store is not None)
            )
        self.network, self._retiming = self._inside, Retiming()
        if store is not None:
            self._plan_for(store.sites)
        self._timed: set[int] = set()
        self._timed_inside: Network | None = None
        self._most_latency = [max(2 * each.latency, _FIXED_COSTS) for each in self.network.tiers]
        self._workload = _first_workload(auto, run, self.network, self._model)
        engine.start_automatic(self._first_levels())
        self._sampler, self._pace = DivergenceSampler(run, _SAMPLE_EVERY), Pace(run)
        # Gradients can be compared only inside a job.
        run.observers += [self._sampler, self] if store is None else [self]
        self._options_seen: object = None
        self._global_rounds = self._reviewed = self._expected_steps = 0
        self.on_new_levels()
        self._record(f"measuring, on {self._links()}")

    def on_step(self) -> None:
        self._pace.on_step()

    def on_round(self, level: int, seconds: float, waiting: float) -> None:
        if not self._run.hierarchy.levels[level].overlap_steps:
            self._round_times[level].append(seconds)

    def on_landing(self, level: int, seconds: float) -> None:
        self._round_times[level].append(seconds)

    def on_global_round(self, *, finished: bool) -> None:
        self._global_rounds += 1
        steps = self._run.clock
        overdue = self._global_rounds >= _ROUNDS_BETWEEN or steps - self._reviewed >= _STEPS_BETWEEN
        if slow_link.is_slow_link_plan(self._run.hierarchy.levels[-1]):
            overdue = steps - self._reviewed >= _RARER * _STEPS_BETWEEN
        # Across sites, that costs a message inside the job only, and all sites must act together.
        overdue = overdue or self._store is not None
        if (overdue or self._sampler.fresh) and steps >= self._run.warmup_steps:
            self._global_rounds, self._reviewed = 0, steps
            self._review(finished)

    def on_contributors(self, report: Report) -> None:
        self._retiming.hear(report)
        if report.lateness and self._store is not None:
            self._store = self._store._replace(has_combiner=report.has_combiner)
            self._plan_for(len(report.lateness))

    def on_expected_steps(self, steps: int) -> None:
        self._expected_steps = steps

    def follow_rule(self, rule: Rule) -> None:
        """Before the site joins, plan again for the rule that another has chosen. Collective."""
        assert self._store is not None and isinstance(self._run, Engine)
        self._store = self._store._replace(rule=rule)
        self._run.start_automatic(self._first_levels())
        self.decisions.clear()
        self._record(f"measuring, on {self._links()}")

    def on_new_levels(self) -> None:
        levels = self._run.hierarchy.levels
        self._sampler.every = _SAMPLE_EVERY * (
            _RARER if slow_link.is_slow_link_plan(levels[-1]) else 1
        )
        if (options := [level.options for level in levels]) != self._options_seen:
            self._options_seen = options
            self._round_times: list[deque[float]] = [deque(maxlen=32) for _ in levels]

    def on_jump(self) -> None:
        # A site that is too slow jumps at every round, and is the one that most needs a review.
        if self._store is None:
            self._global_rounds, self._reviewed = 0, self._run.clock
            self._pace.restart()

    def state(self) -> dict[str, Any]:
        known = {"gradients": asdict(self._gradients), "peak_rate": self._peak_rate}
        edited = self._context.intent.saved() if self._context.intent else []
        return {"auto": known | {"workers": self.network.workers, "edited": edited}}

    def load_state(self, state: dict[str, Any]) -> None:
        """Timings are not kept: the machines may be others."""
        if self._context.intent is not None:
            hierarchy = self._run.hierarchy
            groups = (group for level in hierarchy.groups for group in level)
            self._context.intent.load(groups, state.get("auto", {}).get("edited", ()))
        if "auto" in state:
            same_workers = state["auto"].get("workers") == self.network.workers
            self._gradients = GradientEstimate(**state["auto"]["gradients"] if same_workers else {})
            self._peak_rate = state["auto"]["peak_rate"]
            self._record("loaded")

    def _plan_for(self, sites: int) -> None:
        assert self._store is not None
        link = self._store.bandwidth, self._store.round_trip, self._store.has_combiner
        self.network = across.through_store(self._inside, max(sites, 2), *link)

    def _review(self, finished: bool) -> None:
        run, hierarchy = self._run, self._run.hierarchy
        for sample in self._sampler.fresh:
            self._gradients.add(sample.divergence.levels, sample.noise)
        self._sampler.fresh.clear()
        rate = float(run.inner.param_groups[0].get("lr") or 0)
        own = self._take_round_times()
        figures = [finished, rate, self._expected_steps, self._pace.seconds(), *own]
        table = run.poll(Operation.PLANNING, figures)
        anyone_finished, rate, steps = (max(row[at] for row in table) for at in range(3))
        if steps > 0 and self._auto.steps is None:
            self._workload = replace(self._workload, steps=int(steps))
        # The others wait for the slowest worker anyway, so only its waits are the rounds' doing.
        step_seconds, *round_times = max(row[3:] for row in table)
        if anyone_finished:  # it has stopped stepping, and counts on the schedule as it is
            return
        self._peak_rate = max(self._peak_rate, rate)
        self._step_seconds = self._auto.step_seconds or _smoothed(self._step_seconds, step_seconds)
        if self._store is not None:
            self._retime(round_times)
            return
        fits = self._is_ours(hierarchy)
        if fits and self._auto.network is None:
            self._follow_links(hierarchy.levels, round_times)
        noise, divergence = self._gradients.figures(hierarchy, run.weights)
        workload = replace(
            self._workload,
            step_seconds=self._step_seconds or 1e-6,
            noise=noise,
            divergence=divergence if fits else (),
            rate_share=rate / self._peak_rate if self._peak_rate else 1.0,
        )
        self._decide(workload, hierarchy.levels if fits else None)
        self._pace.restart(ignoring=1)

    def _take_round_times(self) -> list[float]:
        """Return the typical seconds of each level's rounds, or 0 where too few were timed."""
        # Across sites a review follows every turn, which may have had only one inner round.
        least = 1 if self._store is None else _LEAST_INNER_ROUNDS
        found = []
        for times, level in zip(self._round_times, self._run.hierarchy.levels, strict=True):
            found.append(_typical(times, level) if len(times) >= least else 0.0)
            if self._store is None:
                times.clear()
        return found

    def _retime(self, round_times: Sequence[float]) -> None:
        """Change the periods and the overlap, if the times of steps and rounds call for that."""
        step_seconds = self._auto.step_seconds or self._retiming.step_seconds or self._step_seconds
        if not step_seconds:
            return
        self._pace.restart(ignoring=1)
        if not self._retiming.is_due:
            return
        workload = replace(self._workload, step_seconds=step_seconds)
        current, network = self._run.hierarchy.levels, self.network
        if self._auto.step_seconds is None:  # Otherwise the run must repeat exactly.
            network = self._retiming.as_timed(network, workload, current[-1])
        if self._auto.network is None:
            self._follow_inner_links(current, round_times)
        longest, inside = self._auto.longest, self._timed_inside
        if levels := self._retiming.levels(network, workload, current, longest, inside):
            self._run.switch(across.own_levels(self._inside, levels))
            self.network = network
            self._record(f"a step takes {1e3 * step_seconds:.3g} ms, on {self._links()}")

    def _follow_inner_links(self, levels: Sequence[Level], measured: Sequence[float]) -> None:
        """The probe has timed bare messages, but a round also reads and writes the model."""
        for at, children in enumerate(self._inside.children):
            if children > 1 and measured[at]:
                timed = self._model, levels[: at + 1], measured[at], self._most_latency[at]
                self._timed_inside = (self._timed_inside or self._inside).explaining(*timed)

    def _is_ours(self, hierarchy: Hierarchy) -> bool:
        """A checkpoint may have brought the levels of another network, or of a person."""
        *inner, last = hierarchy.levels
        named = {name for each in inner for name in each.options} - {"compress", "correct_drift"}
        flat = slow_link.is_slow_link_plan(last) and "outer_optimizer" in self._options
        usual = set(last.options) <= {*self._options} - {"outer_optimizer", "fragments"}
        return self.network.has_groups_of(hierarchy) and not named and (flat or usual)

    def _first_levels(self) -> list[Level]:
        network, workload, longest = self.network, self._workload, self._auto.longest
        if self._store is not None:
            levels = across.first_levels(
                network, workload, self._options, longest, self._store.rule
            )
            return across.own_levels(self._inside, levels)
        # A slow link could not bear plainer levels for long.
        if slow_link.suits(network, workload, self._options, 1):
            return planner.best_plan(network, workload, self._options, longest).levels
        plain = [False] * len(self.network.tiers)
        kinds = planner.with_codecs(self.network, self._model, plain, self._options)
        period = min(_FIRST_PERIOD, 2 ** (self._auto.longest.bit_length() - 1))
        # Halved from level to level, so that a round of each gets timed.
        periods = [max(period >> depth, 1) for depth in reversed(range(len(kinds)))]
        return self.network.levels(periods, [each.options for each in kinds])

    def _follow_links(self, levels: Sequence[Level], measured: list[float]) -> None:
        for at, seconds in enumerate(measured):
            if not seconds:
                continue
            if levels[at].overlap_steps:
                self.network = self.network.after_flights(self._model, levels[at], seconds)
                continue
            timed = self._model, levels[: at + 1]
            if at in self._timed:
                seconds = _smoothed(self.network.round_seconds(*timed), seconds)
            self._timed.add(at)
            self.network = self.network.explaining(*timed, seconds, self._most_latency[at])

    def _decide(self, workload: Workload, current: Sequence[Level] | None) -> None:
        network, longest = self.network, self._auto.longest
        was_slow = current is not None and slow_link.is_slow_link_plan(current[-1])
        best = planner.best_plan(network, workload, self._options, longest, 1 + was_slow)
        if current is None:
            self._gradients = GradientEstimate()
        elif slow_link.is_slow_link_plan(best.levels[-1]) == was_slow:
            if not was_slow and [e.options for e in best.levels] != [e.options for e in current]:
                overlap = current[-1].overlap_steps > 0
                retimed = planner.best_periods(network, workload, current, longest, overlap)
                best = best if retimed.cost > _WORTH_NEW_OPTIONS * best.cost else retimed
            if planner.predict(network, workload, current).cost < _WORTH_NEW_PERIODS * best.cost:
                return
        self._run.switch(best.levels, lazily=True)
        ratios = [float(f"{each / workload.noise:.2g}") for each in workload.divergence]
        divergence = f"{ratios} times the noise" if ratios else "not known yet"
        self._record(
            f"a step takes {1e3 * workload.step_seconds:.3g} ms, on {self._links()}; divergence is "
            f"{divergence}, and the rate {workload.rate_share:.0%} of its peak; "
            f"predicted utilisation {best.utilisation:.0%}"
        )

    def _record(self, reason: str) -> None:
        run = self._run
        decision = Decision(run.steps, list(run.hierarchy.levels), reason)
        self.decisions.append(decision)
        if run.local_workers[0] == 0:
            _log.info("step %d: %s, as %s", *decision)

    def _links(self) -> str:
        if self._store is not None:
            return f"a link to the store that is as good as {self.network.tiers[-1].speed}"
        return f"links of {' and '.join(tier.speed for tier in self.network.tiers)}"


def _first_workload(auto: Auto, run: ObservedRun, network: Network, model: Model) -> Workload:
    """Guess the run's figures, before a step is timed."""
    values, size = model
    wire = network.wire_seconds(-1, model, Level(1))
    step_seconds = auto.step_seconds or max(wire / _SLOWEST_LINK, _SHORTEST_STEP)
    known = {"parameters": values, "bytes_each": size / values, **traits_of(run.replicas)}
    return Workload(step_seconds=step_seconds, steps=auto.steps, **known)


def _model_of(run: ObservedRun) -> Model:
    """The largest shard's."""
    own = size_of(run.replicas)
    return Model(*(max(int(each), 1) for each in run.poll(Operation.PROBE, own)[0]))


def _typical(times: Sequence[float], level: Level) -> float:
    """Seconds for a round of each fragment, or 0 if too few were timed."""
    runs = zip(*[iter(times)] * level.fragments, strict=False)
    return statistics.median_low([*map(sum, runs)] or [0.0])


def _smoothed(old: float, new: float) -> float:
    """Half-way, unless the change is too large to be chance."""
    return (old + new) / 2 if old / 2 < new < old * 2 else new or old
