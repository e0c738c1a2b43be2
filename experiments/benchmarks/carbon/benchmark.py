"""The CO2 that a timetable saves on real traces, and what following one does to the loss."""

from __future__ import annotations

import functools
import statistics
import tempfile
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

import hsgd
from experiments.common import plots, tasks
from experiments.common.intervals import spread
from experiments.common.reporting import kept, parser_for, table
from hsgd.cli.train import warm_up_then_cosine
from hsgd.power import reading
from hsgd.power.units import CARBON

HOUR = timedelta(hours=1)
#: With every site running, the job takes a day.
_HOURS, _SHORTEST, _ERROR = 24, 2 * HOUR, 0.1
Traces = Mapping[str, Any]


def hourly(path: Path, zone: str, unit: str) -> Any:
    site = hsgd.SiteForecast(path, speed=1, kilowatts=1, zone=zone, unit=unit)
    trace = reading.forecast_of(site)
    if trace.unit != CARBON:
        raise ValueError(f"{path} holds prices, and this measures carbon")
    edges = np.arange(trace.start, trace.end + 1, 3600.0)
    return pd.Series(trace.means(edges, 0), pd.to_datetime(edges[:-1], unit="s", utc=True))


def mistaken(trace: Any, random: np.random.Generator) -> Any:
    """Wrong by 10% on average. An error lasts about six hours, and so does not cancel out."""
    noise = pd.Series(random.normal(size=len(trace)), trace.index).ewm(alpha=1 / 6).mean()
    return trace * (1 + _ERROR * noise / noise.abs().mean())


def planned(traces: Traces, slack: float, quorum: int, day: int) -> hsgd.PlannedHours:
    sites = {
        name: hsgd.SiteForecast(trace, speed=1, kilowatts=1, unit="g/kWh")
        for name, trace in traces.items()
    }
    start = max(each.index[0] for each in traces.values()) + 24 * day * HOUR
    job = 3600 * _HOURS * len(sites), _HOURS * (1 + slack) * HOUR
    return hsgd.plan_hours(sites, *job, quorum=quorum, shortest=_SHORTEST, start=start)


def savings(traces: Traces, slack: float, quorum: int, days: Sequence[int]) -> list[float]:
    """In percent, by the true trace: of planning with that, and with a wrong forecast."""
    totals = np.zeros(3)
    for day in days:
        random = np.random.default_rng(day)
        true = planned(traces, slack, quorum, day)
        wrong = planned({k: mistaken(v, random) for k, v in traces.items()}, slack, quorum, day)
        totals += true.cost_at_once, true.cost, true.rates[wrong.runs].sum()
    return list(100 * (1 - totals[1:] / totals[0]))


class FastClock:
    """An hour is so many rounds. It skips hours in which no site runs, and so times nothing."""

    def __init__(self, hours: hsgd.PlannedHours, steps_an_hour: int) -> None:
        self._steps_an_hour, self._end = steps_an_hour, hours.edges[-1]
        self._starts = hours.edges[:-1][hours.runs.any(0)]
        #: The steps that all sites together have taken before each of those hours, and in all.
        self.samples = np.cumsum([0, *hours.runs.sum(0)[hours.runs.any(0)]]) * steps_an_hour
        self.steps = len(self._starts) * steps_an_hour
        self._furthest = 0
        self._gates = [threading.Barrier(n, timeout=300) for n in hours.runs.sum(0).tolist() if n]

    def await_returns(self, step: int) -> None:
        """Catching up takes a moment of a real hour, but would take rounds of this one."""
        if step % self._steps_an_hour == 0:
            self._gates[step // self._steps_an_hour].wait()

    def at(self, step: int) -> float:
        self._furthest = max(self._furthest, step)
        hour = self._furthest // self._steps_an_hour
        return self._starts[hour] if hour < len(self._starts) else self._end

    def progress(self, step: int) -> float:
        edges = np.arange(len(self.samples)) * self._steps_an_hour
        return float(np.interp(step, edges, self.samples) / self.samples[-1])


def trained(hours: hsgd.PlannedHours, seed: int, period: int, rounds_an_hour: int) -> list[float]:
    """Threads as sites, on a folder. The final loss, and the batches that were used."""
    clock, drawing = FastClock(hours, period * rounds_an_hour), threading.Lock()
    work, drawn = tasks.language(seed, dim=48, batch=6), []
    level = hsgd.Level(period, compress="int4", outer_optimizer="flat")

    def join(name: str) -> tuple[str, Any, hsgd.HSGD]:
        model = tasks.language(seed, dim=48).model
        inner = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.98))
        return (
            name,
            model,
            hsgd.HSGD(inner, [level], model=model, sites=hsgd.Sites(store, name, quorum=1)),
        )

    def train(name: str, model: Any, optimizer: hsgd.HSGD) -> None:
        exchange = optimizer.run.context.elastic  # type: ignore[attr-defined]

        def first_step() -> int:
            """A site that is slower takes shorter turns, so the hours must go by rounds."""
            return period * exchange.position.round

        hsgd.Pauses(optimizer, hours, clock=lambda: clock.at(first_step()))
        while (first := first_step()) < clock.steps:
            clock.await_returns(step := first)
            while first_step() == first:
                with drawing:
                    drawn.append(batch := next(work.batches))
                done, step = int(clock.progress(step) * 1000), step + 1
                optimizer.param_groups[0]["lr"] = 12e-3 * warm_up_then_cosine(done, 1000)
                optimizer.zero_grad()
                model(batch).backward()
                optimizer.step()
        optimizer.finish()
        optimizer.close()

    with tempfile.TemporaryDirectory() as store, ThreadPoolExecutor(len(hours.hours)) as threads:
        sites = list(map(join, hours.hours))
        list(threads.map(train, *zip(*sites, strict=True)))
        work.model.load_state_dict(hsgd.load_mean(store))
    return [work.validation_loss(work.model), len(drawn)]


def losses(traces: Traces, quick: bool, out: Path) -> str:
    sizes, rows = (2, 1) if quick else (20, 2), []
    runs = {
        "unbroken": (0, 1),
        "a day's slack, all together": (1, len(traces)),
        "a day's slack, any alone": (1, 1),
    }
    base: list[float] = []
    for name, (slack, quorum) in runs.items():
        hours = planned(traces, slack, quorum, 0)
        jobs = [(seed, *sizes) for seed in range(2 if quick else 3)]
        found = [kept(out, (hours.hours, e), functools.partial(trained, hours, *e)) for e in jobs]
        finals, batches = zip(*found, strict=True)
        base = base or list(finals)
        rises = spread([100 * (a / b - 1) for a, b in zip(finals, base, strict=True)])
        means = f"{statistics.fmean(batches):,.0f}", f"{statistics.fmean(finals):.3f}"
        rows.append((name, f"{100 * hours.saving:.1f}", *means, rises))
    return table(
        ["run", "CO2 saved, %", "batches", "final loss", "over the unbroken run's, %"], rows
    )


def main(argv: Sequence[str] | None = None) -> None:
    parser = parser_for(__doc__)
    parser.add_argument("traces", nargs="+", type=Path, help="a CSV file for each site")
    parser.add_argument("--zone", default="UTC", help="of the traces (default: %(default)s)")
    parser.add_argument("--unit", default="g/kWh", help="of the traces (default: %(default)s)")
    flags = parser.parse_args(argv)
    torch.set_num_threads(1)
    traces = {path.stem: hourly(path, flags.zone, flags.unit) for path in flags.traces}
    slacks = (0, 1) if flags.quick else (0, 0.25, 0.5, 1, 2, 3)
    days = range(0, 1 if flags.quick else min(map(len, traces.values())) // 24 - 4, 2)
    cases = {name: ({name: each}, 1) for name, each in traces.items()}
    cases |= {f"{len(traces)} sites, quorum {q}": (traces, q) for q in range(len(traces), 0, -1)}
    figure, (axes,) = plots.panels(1)
    rows = []
    for name, (own, quorum) in cases.items():
        found = np.array([savings(own, slack, quorum, days) for slack in slacks])
        (line,) = axes.plot(_HOURS * np.array(slacks), found[:, 0], marker="o", label=name)
        axes.plot(line.get_xdata(), found[:, 1], "--", color=line.get_color())
        rows.append((name, *(f"{true:.1f} ({wrong:.1f})" for true, wrong in found[1:])))
    axes.set(xlabel="slack on a job of 24 hours, in hours", ylabel="CO2 saved, %")
    axes.set_title("Dashed: planned on a forecast that is 10% wrong")
    axes.legend(fontsize=8, loc="upper left", bbox_to_anchor=(1, 1))
    plots.save(figure, flags.out, "carbon")
    print(table(["slack", *(f"{_HOURS * each:g} h" for each in slacks[1:])], rows), flush=True)
    print(losses(traces, flags.quick, flags.out / "carbon"))
