"""One line that shows where a run's time, bytes and energy go."""

from __future__ import annotations

import math
import os
import statistics
import time
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor

from hsgd.comm.exchange import Report
from hsgd.divergence.sampler import DivergenceSampler, Sample
from hsgd.engine.front import front_end_of
from hsgd.engine.observers import Observer
from hsgd.errors import require_int, require_not_negative, require_positive
from hsgd.telemetry import energy
from hsgd.telemetry.journal import Journal
from hsgd.telemetry.logged import one_number
from hsgd.telemetry.publisher import publisher_of
from hsgd.telemetry.steps import PHASES, StepClock

T = TypeVar("T")

_FLUSH_SECONDS = 1.0


class Monitor(Observer):
    """Measures each step of this worker. Steps with no round still make no collective call.

    Args:
        optimizer: an ``HSGD``.
        directory: where each rank writes a JSON Lines log, for ``hsgd report``.
        divergence_every: about how many steps lie between measurements, which travel with global
            rounds. Attach a monitor on every worker, or give ``None``.
        flops: of one step on this rank, or whether to count them in the second and third steps.
        watts: what this rank draws, for an estimate where neither NVML nor RAPL can be read.
        carbon_intensity: grams of CO2 for a kilowatt-hour.
        tensorboard: write its event files to ``directory`` too.

    Attributes:
        journal: this takes further events for the log.
        sample: the newest measurement of divergence and noise.

    >>> import torch, hsgd
    >>> model = torch.nn.Linear(4, 1)
    >>> optimizer = hsgd.HSGD(torch.optim.SGD(model.parameters()), [hsgd.Level(2)], model=model)
    >>> monitor = Monitor(optimizer)
    >>> for _ in range(4):
    ...     model(torch.ones(3, 4)).sum().backward()
    ...     optimizer.step()
    >>> monitor.metrics()["rounds/level_0"], monitor.metrics()["flops"]
    (2, 192)
    """

    def __init__(
        self,
        optimizer: Any,
        directory: str | os.PathLike[str] | None = None,
        *,
        divergence_every: int | None = 250,
        flops: float | bool = True,
        watts: float | None = None,
        carbon_intensity: float | None = None,
        tensorboard: bool = False,
    ) -> None:
        optimizer = front_end_of(optimizer)
        self._run = run = optimizer.run
        self._publisher = publisher_of(run)
        if not isinstance(flops, bool):
            require_positive("flops", flops)
        if carbon_intensity is not None:
            require_not_negative("carbon_intensity", carbon_intensity)
        if tensorboard and directory is None:
            raise ValueError("tensorboard=True needs a directory")
        self._sampler: DivergenceSampler | None = None
        self._helpers: list[Observer] = []
        if divergence_every is not None:
            self._measure_divergence(require_int("divergence_every", divergence_every, 1))
        device, self._intensity = run.device, carbon_intensity
        watts = None if watts is None else require_positive("watts", watts)
        neighbours = _ranks_on_this_machine(run)
        self._meter = energy.find_meter(device, watts, neighbours, lambda: run.stopwatch.paused)
        about = {"energy": self._meter and self._meter.source, "carbon_intensity": carbon_intensity}
        if self._publisher is not None:
            about["run"] = self._publisher.site.run_id
            self._publisher.fresh.clear()
        folder = None if directory is None else Path(directory).expanduser()
        self.journal = Journal(run, folder, tensorboard, about)
        self._autopilot, self._decisions_seen = optimizer.autopilot, 0

        self.sample: Sample | None = None
        self._laps: list[tuple[Any, ...]] = []
        self._values: list[tuple[float, int, dict[str, Any]]] = []
        self._round_times: defaultdict[int, list[float]] = defaultdict(list)
        #: Steps, and then the seconds of each phase: so far, and when each reader last looked.
        self._totals = self._asked = self._asked_before = self._boarded = [0.0] * (1 + len(PHASES))
        self._start = self._written = self._counters()
        self._steps_written = self._flush_at = 0.0
        self._levels: object = None
        self._clock = StepClock(run.stopwatch, getattr(run.replicas, "model", None), flops)
        run.stopwatch.device = device
        run.observers += [*self._helpers, self]
        if hasattr(optimizer, "on_close"):
            optimizer.on_close(self.close)
        weakref.finalize(self, _close_at_exit, weakref.ref(self))

    def log(self, named: Mapping[str, Any] | None = None, /, **values: float | Tensor) -> None:
        """Record figures of this step, such as ``loss``. Those on a GPU are read later.

        Across sites, their means over each round and over the site's workers go to the store.
        """
        if named is not None:
            if not isinstance(named, Mapping):
                raise TypeError(f"figures need names, as in log(loss=loss), got {named!r}")
            values |= {str(name): value for name, value in named.items()}
        for name, value in values.items():
            values[name] = one_number(name, value)
        self._values.append((time.perf_counter(), self._run.steps, values))
        if self._publisher is not None:
            self._publisher.logged.log(values)

    def batches(self, batches: Iterable[T]) -> Iterator[T]:
        """The same batches, with the wait for each timed exactly."""
        return self._clock.batches(batches)

    def metrics(self) -> dict[str, float]:
        """For any logger. Times are means over the steps since the last call, the rest totals."""
        self._collect()
        if self._totals != self._asked:  # else the same again
            self._asked_before, self._asked = self._asked, self._totals
        return self._metrics(self._asked_before)

    def flush(self) -> None:
        """Write what is pending. That happens anyway each second, in ``finish()`` and at exit."""
        self._flush_at = time.perf_counter() + _FLUSH_SECONDS
        self._collect()
        now, steps = self._counters(), self._totals[0] - self._steps_written
        if steps or now["bytes"] != self._written["bytes"]:
            times = [self._round_times.pop(at, None) for at in range(len(now["rounds"]))]
            self.journal.write(
                "usage",
                step=self._run.steps,
                steps=int(steps),
                flops_per_step=self._clock.flops,
                round_seconds=[each and statistics.median(each) for each in times],
                **{name: _less(each, self._written[name]) for name, each in now.items()},
            )
            self._written, self._steps_written = now, self._totals[0]
            if self.journal.has_board:
                since, self._boarded = self._boarded, self._totals
                self.journal.board(self._run.steps, self._metrics(since))

    def close(self) -> None:
        """Detach, on every worker at the same step."""
        self._clock.close()
        self._close_log()

    def __del__(self) -> None:
        if hasattr(self, "_clock"):
            self._clock.abandon()
            self._close_log()

    @property
    def wants_gradients(self) -> bool:
        return self._clock.counting

    def on_gradients(self, *, finished: bool, grad_scale: Tensor | None) -> None:
        self._clock.stop_counting(keep=not finished)

    def on_step(self) -> None:
        lap = self._clock.lap()
        self._laps.append((self._run.steps, *lap))
        if self._publisher is not None:
            self._publisher.note_data(lap[2])
        if lap[0] >= self._flush_at:
            self.flush()

    def on_round(self, level: int, seconds: float, waiting: float) -> None:
        if not self._run.hierarchy.levels[level].overlap_steps:
            self._round_times[level].append(seconds - waiting)

    def on_landing(self, level: int, seconds: float) -> None:
        self._round_times[level].append(seconds)

    def on_pause(self, reason: str | None) -> None:
        self.flush()
        if self._run.local_workers[0] == 0:
            self.journal.write("pause", step=self._run.steps, reason=reason)

    def on_contributors(self, report: Report) -> None:
        if self._run.local_workers[0] == 0:
            self.journal.write(
                "sites",
                step=self._run.steps,
                round=report.round,
                lateness=report.lateness,
                refused=report.refused,
            )

    def on_new_levels(self) -> None:
        self._round_times.clear()

    def on_jump(self) -> None:
        if self._totals[0]:
            self.flush()
            self.journal.note_jump()
        elif self._autopilot is not None:  # its first levels were never used
            self._decisions_seen = len(self._autopilot.decisions) - 1

    def _measure_divergence(self, every: int) -> None:
        if self._publisher is None:
            self._sampler = DivergenceSampler(self._run, every)
        else:
            from hsgd.divergence.across import SiteComparison, SiteSampler  # They need the extra.

            self._helpers.append(
                sites := SiteComparison(self._run, every, self._publisher.standing)
            )
            self._sampler = SiteSampler(self._run, sites, self._publisher.note_divergence)
        self._helpers.append(self._sampler)

    def _close_log(self) -> None:
        if self in self._run.observers:
            self.flush()
            observers = self._run.observers
            observers[:] = [other for other in observers if other not in (self, *self._helpers)]
            self.journal.close()

    def _collect(self) -> None:
        laps, values, self._laps, self._values = self._laps, self._values, [], []
        if laps:
            sums = [len(laps), *map(sum, list(zip(*laps, strict=True))[2:])]
            self._totals = [a + b for a, b in zip(self._totals, sums, strict=True)]
        self.journal.write_steps(laps, values)
        while self._sampler is not None and self._sampler.fresh:
            self.sample = self._sampler.fresh.pop(0)
            self.journal.write_divergence(self.sample)
        if self._publisher is not None:
            self._publisher.take_late()
            self.journal.write_rounds(self._publisher.fresh)
            self._publisher.fresh.clear()
        if self._totals[0]:
            self._note_levels()

    def _note_levels(self) -> None:
        decisions = self._autopilot.decisions[self._decisions_seen :] if self._autopilot else []
        self._decisions_seen += len(decisions)
        for each in decisions:
            self.journal.write_levels(*each)
        levels = self._run.hierarchy.levels
        if levels != self._levels and not decisions:
            self.journal.write_levels(self._run.changed_at or 0, levels, None)
        self._levels = levels

    def _counters(self) -> dict[str, Any]:
        traffic = self._run.traffic()
        return {
            "rounds": [each.rounds for each in traffic],
            "bytes": [each.bytes_sent + each.measuring_bytes_sent for each in traffic],
            "measuring_bytes": [each.measuring_bytes_sent for each in traffic],
            "joules": self._meter and self._meter.read(),
        }

    def _metrics(self, since: list[float]) -> dict[str, float]:
        steps, *phases = (a - b for a, b in zip(self._totals, since, strict=True))
        used = {name: _less(each, self._start[name]) for name, each in self._counters().items()}
        found: dict[str, Any] = {"steps": self._run.steps}
        if steps:
            found |= {f"seconds/{n}": each / steps for n, each in zip(PHASES, phases, strict=True)}
            found["utilisation"] = phases[0] / sum(phases)
        for name in ("rounds", "bytes"):
            found |= {f"{name}/level_{at}": each for at, each in enumerate(used[name])}
        if self.sample is not None:
            divergence, found["divergence/noise"] = self.sample
            found["divergence/upward"] = (
                None if math.isnan(divergence.upward) else divergence.upward
            )
            found["divergence/downward"] = divergence.downward
        found["flops"] = self._clock.flops and self._clock.flops * int(self._totals[0])
        if self._meter is not None:
            joules, sent = used["joules"], sum(used["bytes"])
            label = "estimated_" if self._meter.source == energy.ESTIMATE else ""
            found[f"{label}joules"] = joules
            found[f"{label}density"] = energy.density(found["flops"], sent, joules, self._totals[0])
            if self._intensity is not None:
                found[f"{label}co2_grams"] = energy.grams_of_co2(joules, self._intensity)
        return {name: value for name, value in found.items() if value is not None}


def _less(now: Any, before: Any) -> Any:
    """Levels are matched from the outermost, since their number may have changed."""
    if isinstance(now, list):
        return [a - b for a, b in zip(now, ([0] * len(now) + before)[-len(now) :], strict=True)]
    return None if now is None else now - before


def _close_at_exit(monitor: weakref.ref[Monitor]) -> None:
    if (alive := monitor()) is not None:
        alive.close()


def _ranks_on_this_machine(run: Any) -> int:
    """A worker's shards are taken to be on its host."""
    hosts, shards = run.hierarchy.hosts, math.prod(e.size() for e in run.replicas.shard_groups())
    alone = hosts is None or len(run.local_workers) > 1
    return 1 if alone else shards * hosts.count(hosts[run.local_workers[0]])
