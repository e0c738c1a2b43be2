"""Optimizers that step from weights of their own, such as MADGRAD's start or Lookahead's slow ones.

Left alone, those would pull the model back after each round. So they move as far as the model does.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Sequence
from itertools import filterfalse
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from hsgd.replica.learners import Learner, is_stock
from hsgd.replica.masters import Masters, could_hold, holds
from hsgd.replica.several import members_of
from hsgd.replica.tensors import local_view

_KNOWN = re.compile("^x0$|slow|cached_params")
#: No step starts from state with these names, such as SAM's old weights or a penalty's centre.
_NO_START = re.compile("old|pre|^p0$|init|ref|anchor|global|prior")
#: State under another name is taken for weights if it is this near them, beside their length.
_NEAR = 0.25
Pairs = list[tuple[Tensor, Tensor]]


class OwnWeights:
    """Finds such weights in the optimizers' state. Master copies are left to ``masters``."""

    def __init__(self, masters: Masters) -> None:
        self._masters = masters
        self._others: set[object] = set()
        self._is_following, self._evaluated = False, list[Any]()

    @contextlib.contextmanager
    def following(self, learners: Sequence[Learner]) -> Iterator[None]:
        """Hold them as distances from the parameters inside ``with``. It may be nested."""
        if self._is_following or not (pairs := self._pairs(learners)):
            yield
            return
        for parameter, own in pairs:
            local_view(own).sub_(local_view(parameter))
        self._is_following = True
        try:
            yield
        finally:
            self._is_following = False
            for parameter, own in pairs:
                local_view(own).add_(local_view(parameter))

    @contextlib.contextmanager
    def evaluating(self, learners: Sequence[Learner]) -> Iterator[None]:
        """Inside ``with``, a schedule-free optimizer's model holds the weights to evaluate."""
        outer, training = self._evaluated, [e for e in _schedule_free(learners) if _is_training(e)]
        self._evaluated = [*outer, *training]
        self.evaluate_again()
        try:
            yield
        finally:
            self._evaluated = outer
            for optimizer in training:
                optimizer.train()

    def evaluate_again(self) -> None:
        """Undo the user's ``train()`` inside ``evaluating``."""
        for optimizer in self._evaluated:
            optimizer.eval()

    @contextlib.contextmanager
    def ending(self, learners: Sequence[Learner]) -> Iterator[None]:
        """Wrap the run's last mean, so that a schedule-free optimizer's ``eval()`` gives it too."""
        with self.evaluating(learners):
            yield
            for optimizer in _schedule_free(learners):
                for parameter, own in _by_key(optimizer).get("z", ()):
                    local_view(own).copy_(local_view(parameter))

    def _pairs(self, learners: Sequence[Learner]) -> Pairs:
        found = ((own, *entry) for own in _custom(learners) for entry in _by_key(own).items())
        return [pair for own, key, pairs in found if self._holds(own, key, pairs) for pair in pairs]

    def _holds(self, optimizer: Any, key: object, pairs: Pairs) -> bool:
        """Say whether this key of the state has such weights. A sure answer is kept."""
        known, masters = self._masters.excluded, self._masters.keys
        if key in known or key in self._others:
            return key in known
        is_named = (
            "train_mode" in optimizer.param_groups[0] or "MADGRAD" in type(optimizer).__name__
        )
        if _KNOWN.search(str(key)) or (key == "z" and is_named):
            known.add(key)
        elif _NO_START.search(str(key)) or (
            key in masters and pairs[0][1].dtype != pairs[0][0].dtype
        ):
            self._others.add(key)
        elif not all(holds(*pair) for pair in pairs):
            (known if _distance(pairs) < _NEAR else self._others).add(key)
        return key in known


def _custom(learners: Sequence[Learner]) -> list[Optimizer]:
    members = (member for own in learners for member in members_of(own.optimizer))
    return [*filterfalse(is_stock, members)]


def _schedule_free(learners: Sequence[Learner]) -> list[Any]:
    return [own for own in _custom(learners) if "train_mode" in own.param_groups[0]]


def _is_training(optimizer: Optimizer) -> bool:
    return bool(optimizer.param_groups[0]["train_mode"])


def _by_key(optimizer: Optimizer) -> dict[object, Pairs]:
    found: dict[object, Pairs] = {}
    for parameter in Learner(optimizer).listed():
        for key, value in optimizer.state.get(parameter, {}).items():
            if could_hold(key, value, parameter):
                found.setdefault(key, []).append((parameter, value))
    return found


def _distance(pairs: Pairs) -> float:
    """Measure how far the state is from the parameters, over the parameters' length."""
    local = [(local_view(parameter), local_view(own)) for parameter, own in pairs]
    lengths = torch.tensor(
        [[float((own - p).norm()), float(p.norm())] for p, own in local], device="cpu"
    )
    apart, whole = lengths.norm(dim=0)
    return float(apart / whole)
