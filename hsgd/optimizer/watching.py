"""Noticing, early in a run, the set-ups in which rounds would silently come to nothing."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from hsgd._torch import hooks_of, version_of
from hsgd.engine.engine import Engine
from hsgd.optimizer import siblings, wrapping
from hsgd.replica.learners import is_stock
from hsgd.replica.several import members_of, parameters_of
from hsgd.replica.tensors import has_mean, local_view
from hsgd.replica.weak_hook import attach_weakly

_SAMPLED_TENSORS, _SAMPLED_VALUES = 8, 256
#: We warn if, this many rounds in a row, the next step takes back about all of the round's move.
_ROUNDS, _TAKEN_BACK = 3, (0.75, 1.5)
REMEDY = (
    "Give hsgd all optimizers as a list, HSGD([first, second], ...). For what no optimizer trains, "
    "such as a teacher, call optimizer.average(module)"
)


class Watch:
    """Warns of three mistakes that would otherwise go unnoticed.

    They are an inner optimizer that is stepped directly, parameters that an unwrapped optimizer
    trains, and an inner optimizer whose steps undo the rounds.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine, self._steps, self._warned = engine, 0, False
        members = members_of(engine.inner) if engine.hierarchy.workers > 1 else ()
        custom = [member for member in members if not is_stock(member)]
        self._undo_checks = [_UndoCheck(member, engine) for member in custom]
        self._versions: dict[str, int] = {}
        for member in members:
            nested = [value for value in vars(member).values() if isinstance(value, Optimizer)]
            for optimizer in (member, *nested):
                hooks_of(optimizer, "step", "post")  # A wrapper such as Opacus's has no table yet.
                attach_weakly(optimizer.register_step_post_hook, self._on_inner_step)

    def close(self) -> None:
        """Stop warning of direct steps, since the inner optimizer may now be used by itself."""
        self._warned = True

    def before_step(self) -> None:
        """Sample the weights before the inner step, where a check needs them."""
        for check in self._undo_checks:
            check.before_step()

    def after_step(self) -> None:
        """Run the checks. Call it after the inner step, and before that step's round."""
        self._steps += 1
        if self._undo_checks:
            self._undo_checks = [check for check in self._undo_checks if not check.is_judged()]
        if self._steps in (2, 3, 4) and self._engine.hierarchy.workers > 1:
            self._look_for_another_optimizer()

    def _look_for_another_optimizer(self) -> None:
        """Warn of trainable parameters that no wrapper has, and that change in steps 3 and 4."""
        model, wrapped = self._engine.replicas.model, siblings.wrapped_parameters(self._engine)
        named = () if model is None else model.named_parameters()
        others = {n: version_of(p) for n, p in named if p.requires_grad and id(p) not in wrapped}
        if self._steps > 2:
            others = {n: v for n, v in others.items() if self._versions.get(n, v) != v}
        self._versions = others
        if self._steps == 4 and others:
            _warn(
                f"{list(others)[:5]} change at every step, but are not in the wrapped optimizer, "
                f"and so are never averaged. {REMEDY}"
            )

    def _on_inner_step(self, optimizer: Optimizer, *_: Any) -> None:
        if not (self._warned or wrapping.is_stepping()):
            self._warned = True
            _warn(
                f"the inner {type(optimizer).__name__} was stepped directly, which hsgd does not "
                "count, so no round will be due. Call step(), or first_step() and second_step(), "
                "on the HSGD; or step each of its parts"
            )


class _UndoCheck:
    """Checks whether an optimizer that is not torch's own steps from weights outside its state.

    If it does, the step after each round overwrites that round's result.
    """

    def __init__(self, optimizer: Optimizer, engine: Engine) -> None:
        self._optimizer, self._engine = optimizer, engine
        #: These sample the weights before this step and after the last, and the last step's change.
        self._before = self._after = self._change = torch.zeros(0)
        self._rounds = self._undone = self._seen = 0
        self._looking = False

    def before_step(self) -> None:
        """Sample the weights, but only on either side of a round."""
        self._looking = self._engine.rounds_moved != self._seen or self._engine.will_move()
        if self._looking:
            self._before = self._sample()

    def is_judged(self) -> bool:
        """Look at the step just taken, warn if need be, and return whether the check is over."""
        if not self._looking:
            return False
        now, moved = self._sample(), self._engine.rounds_moved != self._seen
        self._seen = self._engine.rounds_moved
        if now.shape != self._before.shape:
            return False
        if moved and self._after.shape == self._change.shape == now.shape:
            if self._judge(self._before - self._after, now - self._before - self._change):
                return True
            self._rounds += 1
        self._after, self._change = now, now - self._before
        return self._rounds > 2 * _ROUNDS

    def _judge(self, move: Tensor, response: Tensor) -> bool:
        """Warn and return true if rounds are being undone.

        ``move`` is what a round did to the sampled weights, and ``response`` is how the step after
        that round differs from the step before it.
        """
        if not move.any():
            return False
        name = type(self._optimizer).__name__
        share = -float(response.dot(move) / move.dot(move))
        self._undone = self._undone + 1 if _TAKEN_BACK[0] < share < _TAKEN_BACK[1] else 0
        if self._undone == _ROUNDS:
            _warn(
                f"{name}'s steps take back what rounds have moved, so rounds are being undone. "
                "If it holds weights of its own, keep them in its state, where hsgd finds them; or "
                "wrap the optimizer that steps them"
            )
        return self._undone == _ROUNDS

    def _sampled(self) -> list[Tensor]:
        trained = (p for p in parameters_of(self._optimizer) if p.requires_grad and has_mean(p))
        return [parameter for parameter in trained if not parameter.is_complex()][:_SAMPLED_TENSORS]

    def _sample(self) -> Tensor:
        return _start_of(self._sampled())


def _start_of(tensors: list[Tensor]) -> Tensor:
    """Return the first few values of each tensor, joined in one float32 vector."""
    rows = (local_view(tensor) for tensor in tensors)
    starts = [(t[:_SAMPLED_VALUES] if t.dim() else t).flatten()[:_SAMPLED_VALUES] for t in rows]
    return torch.cat([start.float().to(starts[0].device) for start in starts] or [torch.zeros(0)])


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)
