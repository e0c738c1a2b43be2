"""The workers' optimizers: one over the whole stack where that changes nothing, else one each."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn, optim

from hsgd._torch import note_stepped
from hsgd.replica.learners import Learner, is_elementwise
from hsgd.replica.several import as_one, members_of, needs_closure, parameters_of
from hsgd.simulator.stack import Stack

OptimizerFactory = Callable[[list[nn.Parameter]], optim.Optimizer | Sequence[optim.Optimizer]]


def lead_optimizer(
    make_optimizer: OptimizerFactory, template: nn.Module
) -> tuple[optim.Optimizer, list[str]]:
    """An optimizer for one worker, so that groups chosen by shape are right, and what it trains."""
    lead = _made(make_optimizer, template)
    names: dict[Tensor, str] = {parameter: name for name, parameter in template.named_parameters()}
    if any(parameter not in names for parameter in parameters_of(lead)):
        raise ValueError("make_optimizer must use the parameters that it is given, and no others")
    return lead, [names[parameter] for parameter in parameters_of(lead)]


class Optimizers:
    """``lead`` holds the hyperparameters. It steps the stack, or each worker's own follows it."""

    def __init__(self, lead: optim.Optimizer, make: OptimizerFactory, stack: Stack) -> None:
        self.lead, self._make, self._stack = lead, make, stack
        self.by_worker: list[optim.Optimizer] = []
        self._passed_on = _settings(lead)
        self.needs_closure = needs_closure(lead)
        self.stacked = is_elementwise(lead) and "step" not in vars(lead)
        if self.stacked:
            self._take_over_stack()
        else:
            self.split()

    def split(self) -> None:
        """Give each worker an optimizer of its own, with its rows of the state so far."""
        if self.by_worker:
            return
        for worker, model in enumerate(self._stack.models):
            own = _made(self._make, model)
            self.by_worker.append(own)
            pairs = zip(parameters_of(self.lead), parameters_of(own), strict=True)
            for stacked, parameter in pairs:
                if self.stacked and stacked in self.lead.state:
                    state = self.lead.state[stacked].items()
                    own.state[parameter] = {key: _row(value, worker) for key, value in state}
        self.lead.state.clear()
        self.stacked = False

    def learners(self) -> list[Learner]:
        if self.stacked:
            return [Learner(self.lead, slice(0, self._stack.workers), stacked=True)]
        return [Learner(own, slice(at, at + 1)) for at, own in enumerate(self.by_worker)]

    def step(self, corrected: Callable[[Learner], AbstractContextManager[None]]) -> None:
        if self.stacked:
            with corrected(*self.learners()):
                self.lead.step()
            return
        self.follow_lead()
        for worker, learner in enumerate(self.learners()):
            own = learner.optimizer
            if not self._stack.gradients_by_worker:
                pairs = zip(self._stack.parameters.values(), parameters_of(own), strict=True)
                for stacked, mine in pairs:
                    mine.grad = None if stacked.grad is None else stacked.grad[worker].clone()
            with corrected(learner):
                own.step()

    def state_dict(self) -> dict[str, Any]:
        self.follow_lead()
        return {"lead": self.lead.state_dict(), "own": [o.state_dict() for o in self.by_worker]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = copy.deepcopy(state)  # torch would step the saved tensors in place
        if state["own"]:
            self.split()
        self.lead.load_state_dict(state["lead"])
        self._passed_on = _settings(self.lead)
        if self.by_worker and not state["own"]:  # saved before this simulator turned to a loop
            self.by_worker, self.stacked = [], True
            self.split()
            self._passed_on = [{} for _ in self._passed_on]
        for own, saved in zip(self.by_worker, state["own"], strict=False):
            own.load_state_dict(saved)

    def follow_lead(self) -> None:
        """Pass on only what a scheduler has changed: some optimizers keep state in their groups."""
        settings = _settings(self.lead)
        for index, (now, before) in enumerate(zip(settings, self._passed_on, strict=True)):
            for key in (key for key in now if key not in before or _differ(now[key], before[key])):
                for own in self.by_worker:
                    own.param_groups[index][key] = copy.deepcopy(now[key])
        self._passed_on = settings
        for each in {self.lead, *members_of(self.lead)}:
            note_stepped(each)

    def _take_over_stack(self) -> None:
        stacked = iter(self._stack.parameters.values())
        for group in self.lead.param_groups:
            group["foreach"] = False  # it may overwrite gradients, and gains nothing on few tensors
            for position, single in enumerate(group["params"]):
                group["params"][position] = whole = next(stacked)
                for key, value in self.lead.state.pop(single, {}).items():  # as Adagrad has
                    if key != "step" and isinstance(value, Tensor):
                        value = value.expand(whole.shape).clone()
                    self.lead.state[whole][key] = value


def _made(make: OptimizerFactory, model: nn.Module) -> optim.Optimizer:
    return as_one(make(list(model.parameters())), "make_optimizer must return")


def _settings(optimizer: optim.Optimizer) -> list[dict[str, Any]]:
    groups = optimizer.param_groups
    return [{k: copy.deepcopy(v) for k, v in group.items() if k != "params"} for group in groups]


def _differ(one: Any, other: Any) -> bool:
    return bool(torch.as_tensor(one != other).any())


def _row(value: Any, worker: int) -> Any:
    has_rows = isinstance(value, Tensor) and value.dim()
    return value[worker].clone() if has_rows else copy.deepcopy(value)
