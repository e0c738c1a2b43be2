"""A global period that follows the learning rate."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from hsgd.comm.handshake import Operation
from hsgd.engine.front import front_end_of
from hsgd.engine.observers import Observer
from hsgd.errors import require_int, require_positive


class QuadraticRule(Observer):
    """After each global round, the next period is max(base, ⌊(alpha / lr)²⌋).

    This is the Quadratic Synchronization Rule (Gu et al., ICLR 2024, arXiv 2310.14423). The base is
    the last level's period as you gave it. It also holds while the rate rises, as in a warm-up.
    Periods are rounded down to multiples of the inner ones. Attach it on every worker.

    Args:
        optimizer: an ``HSGD`` or a ``Simulator``. Its first parameter group's rate counts.
        alpha: the rate at which the rule gives a period of 1.
        longest: the limit, as the rate nears zero.

    >>> import torch, hsgd
    >>> inner = torch.optim.SGD(torch.nn.Linear(4, 1).parameters(), lr=0.1)
    >>> optimizer = hsgd.HSGD(inner, [hsgd.Level(2)])
    >>> rule = QuadraticRule(optimizer, alpha=0.3)
    >>> _ = optimizer.step(), optimizer.step()
    >>> optimizer.hierarchy.levels
    (Level(9),)
    """

    def __init__(self, optimizer: Any, alpha: float, *, longest: int = 1000) -> None:
        optimizer = front_end_of(optimizer)
        self._run = optimizer.run
        if optimizer.autopilot is not None:
            raise ValueError("the automatic mode sets the periods already, and follows the rate")
        self._alpha = require_positive("alpha", alpha)
        if any(isinstance(each, QuadraticRule) for each in self._run.observers):
            raise ValueError("this optimizer has a QuadraticRule already")
        self._base = self._period = self._run.hierarchy.everyone.period
        self._longest = require_int("longest", longest, self._base)
        self._rate()  # refuses an optimizer without one
        #: 0 until the first step: a scheduler that is made after the rule may still lower it.
        self._last_rate = 0.0
        self._run.observers.append(self)

    def on_step(self) -> None:
        self._last_rate = self._last_rate or self._rate()

    def on_global_round(self, *, finished: bool) -> None:
        run, hierarchy = self._run, self._run.hierarchy
        everyone = hierarchy.everyone
        if everyone.period != self._period:  # set by hand
            self._base = self._period = everyone.period
        if run.steps <= run.warmup_steps or run.phase % everyone.period:
            return
        table = run.poll(Operation.PLANNING, [finished, self._rate(), self._last_rate])
        anyone_finished, rate, before = map(max, zip(*table, strict=True))
        if anyone_finished:
            return
        self._last_rate = rate
        ratio = min(self._alpha / rate if rate else math.inf, math.sqrt(self._longest))
        wanted = max(self._base, 0 if rate > before else math.floor(round(ratio * ratio, 9)))
        inner = (group.period for groups in hierarchy.groups[:-1] for group in groups)
        unit = everyone.fragments * math.lcm(*inner)
        if (period := max(wanted // unit, 1) * unit) != everyone.period:
            levels = [*hierarchy.levels[:-1], replace(hierarchy.levels[-1], period=period)]
            run.switch(levels)
            self._period = period

    def state(self) -> dict[str, Any]:
        return {"quadratic_rule": [self._last_rate, self._base, self._period]}

    def load_state(self, state: dict[str, Any]) -> None:
        fresh = 0.0, self._base, self._period
        self._last_rate, self._base, self._period = state.get("quadratic_rule", fresh)

    def _rate(self) -> float:
        group = self._run.inner.param_groups[0]
        if group.get("lr") is None:
            raise ValueError('the rule follows "lr", which this optimizer does not have')
        return float(group["lr"])
