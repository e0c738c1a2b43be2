"""A slow site beside two equal ones: how much of its work counts, and what it costs them."""

from __future__ import annotations

import functools
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

import hsgd
from experiments.common.fleet import Event, fleet_in

_QUICK_SITES, _SLOW_SITE = ("oslo", "lima"), "pune"


@dataclass(frozen=True)
class Course:
    """The run's steps, and the period and the seconds a step of the two equal sites."""

    steps: int
    period: int
    step_seconds: float


def measure(course: Course, slowness: float | None) -> dict[str, float]:
    """Run the two equal sites, and one that is ``slowness`` times slower unless that is ``None``.

    Speeds are the equal sites' steps a second: over the whole run, and over its second half.
    """
    sites = dict.fromkeys(_QUICK_SITES, 1.0) | ({_SLOW_SITE: slowness} if slowness else {})
    with tempfile.TemporaryDirectory() as folder, fleet_in(Path(folder, "logs")) as fleet:
        for name, factor in sites.items():
            fleet.start(name, functools.partial(_site, Path(folder), course, factor))
        # No site steps before all have joined, so that the slow one is there from the start.
        fleet.wait(lambda: len(fleet.events("joined")) == len(sites))
        Path(folder, "go").touch()
        fleet.wait(lambda: len(fleet.events("finished")) == len(sites), 600)
        steps = [fleet.events("step", name) for name in _QUICK_SITES]
        halves = [[step for step in own if step["steps"] > course.steps // 2] for own in steps]
        return {
            "speed": statistics.fmean(map(_speed, steps)),
            "late speed": statistics.fmean(map(_speed, halves)),
            "taken": len(fleet.events("step", _SLOW_SITE)),
            "in the model": fleet.events("finished", _QUICK_SITES[0])[0]["moved"],
        }


def _speed(steps: Sequence[Event]) -> float:
    return (len(steps) - 1) / (steps[-1]["time"] - steps[0]["time"])


def _site(
    folder: Path, course: Course, slowness: float, name: str, log: Callable[..., None]
) -> None:
    """Each step of the slow site moves a weight of its own, so the last model shows which count."""
    torch.set_num_threads(1)
    model = torch.nn.ParameterList([torch.zeros(course.steps)])
    optimizer = hsgd.HSGD(
        torch.optim.SGD(model.parameters(), lr=1.0),
        [hsgd.Level(course.period)],
        model=model,
        sites=hsgd.Sites(folder / "store", name, quorum=1),
    )
    log("joined")
    while not (folder / "go").exists():
        time.sleep(0.01)
    taken = 0
    while optimizer.steps < course.steps:
        optimizer.zero_grad()
        (model[0][taken] * (name == _SLOW_SITE)).backward()
        time.sleep(slowness * course.step_seconds)
        log("step", steps=optimizer.steps + 1)
        optimizer.step()
        taken += 1
    optimizer.finish()
    optimizer.close()
    log("finished", moved=int(model[0].count_nonzero()))
