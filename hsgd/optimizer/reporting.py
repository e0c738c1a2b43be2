"""What a site tells the others about its steps: their count, pace, rate and first inputs."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from hsgd._torch import tree_leaves
from hsgd.engine.engine import Engine
from hsgd.engine.observers import Observer
from hsgd.planning.pace import Pace
from hsgd.replica.tensors import checksum_of
from hsgd.sites.exchange import StoreExchange

#: The pace is measured afresh after so many steps, so that it follows a machine that slows down.
_STEPS_TO_TIME = 16


class StepReporter(Observer):
    """Keeps the site's ``Standing`` up to date, from which its parts and heartbeats are made."""

    def __init__(self, engine: Engine, exchange: StoreExchange, model: nn.Module | None) -> None:
        self._run, self._standing = weakref.proxy(engine), exchange.standing
        self._member, self._pace = exchange.site.member, Pace(engine)
        self._pace.restart(ignoring=1)
        self._first_rate = self._rate("initial_lr") or self._rate("lr")
        self._standing.optimizer = type(engine.inner).__name__
        self._hook, self._is_timed = None, False
        if model is not None:
            self._hook = model.register_forward_pre_hook(_FirstInputs(self), with_kwargs=True)
        self.on_new_levels()

    def note_inputs(self, inputs: list[Tensor]) -> None:
        """Take a checksum of the first batch that the model trains on."""
        for each in inputs if not self._standing.first_batches else ():
            self._standing.first_batches = checksum_of(each, self._standing.first_batches)

    def on_update(self) -> None:
        standing, rate = self._standing, self._rate("lr")
        if self._hook is not None:
            self._hook.remove()
            self._hook = None
        self._pace.on_step()
        if self._pace.steps >= _STEPS_TO_TIME:
            standing.step_seconds, self._is_timed = self._pace.seconds(), True
            self._pace.restart(ignoring=0)
        elif not self._is_timed:
            standing.step_seconds = self._pace.seconds() or standing.step_seconds
        standing.rates = self._first_rate, standing.rates[1] if standing.rates else rate, rate
        standing.note_step()

    def on_finish(self) -> None:
        self._pace.restart(ignoring=1)

    def on_new_levels(self) -> None:
        if self._member is not None:
            self._member.presence.note(period=self._run.hierarchy.everyone.period)

    def _rate(self, key: str) -> float:
        rate = float(self._run.inner.param_groups[0].get(key) or 0)
        return rate if 0 < rate < 1e300 else 0.0


class _FirstInputs:
    """A forward hook. A copy of the model, such as an EMA, gets one that does nothing."""

    def __init__(self, reporter: StepReporter | None = None) -> None:
        self._reporter = reporter and weakref.ref(reporter)

    def __reduce__(self) -> tuple[Any, ...]:
        return _FirstInputs, ()

    def __call__(self, model: nn.Module, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return
        if self._reporter and (reporter := self._reporter()):
            leaves = tree_leaves((args, kwargs))
            dense = [e for e in leaves if type(e) is Tensor and e.layout is torch.strided]
            reporter.note_inputs([each for each in dense if not each.is_nested])
