"""Counting steps, which is what makes rounds come due.

A step is one call of the inner optimizer's ``step``, SAM's ``first_step`` and ``second_step``
together, or one step of each of several optimizers.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from hsgd._torch import consolidated, note_stepped
from hsgd.engine.engine import Engine
from hsgd.engine.observers import Observer
from hsgd.errors import RunEnded
from hsgd.optimizer.watching import Watch
from hsgd.optimizer.wrapping import OptimizerWrapper
from hsgd.replica.learners import Learner
from hsgd.replica.several import parameters_of


class Stepper(OptimizerWrapper):
    """An optimizer wrapper that tells the engine before and after each step.

    It also shows the gradients to observers and applies drift correction and ``scale_inner``.
    ``HSGD`` and its parts derive from it.
    """

    _engine: Engine
    _watch: Watch
    _has_climbed = True

    def __getattr__(self, name: str) -> Any:
        found = super().__getattr__(name)
        if name == "first_step":
            return functools.partial(self._first_step, found)
        return functools.partial(self._second_step, found) if name == "second_step" else found

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        super().zero_grad(*args, **kwargs)
        for observer in self._engine.observers:
            observer.on_zero_grad()

    def _before_hooks(self) -> None:
        for observer in self._engine.observers:
            observer.before_update()

    def _is_void(self) -> bool:
        """Say whether this step must do nothing, or raise if the run is over."""
        engine = self._engine
        engine.begin()
        engine.replace_outdated()
        if not engine.await_run() or any(each.voids_update() for each in engine.observers):
            for observer in engine.observers:
                observer.on_void_update()
            return True
        if engine.has_ended:
            raise RunEnded(
                f"the run in the store has ended after {engine.steps} steps, and the model is "
                "its final one. Give a new run a place of its own, or go on with this one after "
                "hsgd.Run(store).reopen()",
                step=engine.steps,
            )
        return False

    def _begin(self) -> bool:
        """Get ready for an inner step, and return whether it has the step's first gradients."""
        self._engine.before_step()
        self._watch.before_step()
        consolidated(self.optimizer).clear()  # a later save would take it for current
        return True

    def _end(self) -> None:
        """Count the step, and hold any round that is then due."""
        self._watch.after_step()
        self._engine.after_step()

    def _step(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._is_state_probe():
            return super()._update(args, kwargs)
        if self._is_void():
            closure = args[0] if args else kwargs.get("closure")
            with torch.enable_grad():  # Trainers expect their closure to run.
                return None if closure is None else closure()
        if self._begin() and self._engine.observers and self._engine.wanting_gradients():
            closure = args[0] if args else kwargs.get("closure")
            if closure is None:
                self._engine.show_gradients(grad_scale=self._grad_scale)
            else:
                args, kwargs = args[1:], kwargs | {"closure": self._observed(closure)}
        with self._engine.scaled(self.optimizer) as settings:
            if args and callable(args[0]):
                args = settings.outside(args[0]), *args[1:]
            elif callable(kwargs.get("closure")):
                kwargs = kwargs | {"closure": settings.outside(kwargs["closure"])}
            result = super()._step(args, kwargs)
        self._end()
        return result

    def _first_step(self, climb: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._before_hooks()
        self._has_climbed = not self._is_void()
        if not self._has_climbed:
            return None
        if self._begin():
            self._engine.show_gradients()
        return climb(*args, **kwargs)

    def _second_step(self, descend: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self._has_climbed:
            return self.zero_grad()
        with self._engine.scaled(self.optimizer), self._corrected():
            result = self._through_inner(descend, args, kwargs)
        self._end()
        return result

    def _observed(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        """Wrap a closure to show observers the gradients, which exist after its first call."""

        calls = itertools.count()

        def evaluate() -> Any:
            loss = closure()
            if next(calls) == 0:
                self._engine.show_gradients()
            return loss

        return evaluate

    def _update(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._engine.corrects_drift:
            return super()._update(args, kwargs)
        closure = args[0] if args else kwargs.get("closure")
        with torch.enable_grad():  # first, as it makes the gradients that are to be corrected
            loss = None if closure is None else closure()
        with self._corrected():
            super()._update(args[1:], {k: v for k, v in kwargs.items() if k != "closure"})
        return loss

    def _corrected(self) -> contextlib.AbstractContextManager[None]:
        return self._engine.corrected(Learner(self._engine.inner), self.optimizer)

    def _may_leave_unscaling_to_inner(self) -> bool:
        return not self._engine.corrects_drift and super()._may_leave_unscaling_to_inner()


class PartSteps(Observer):
    """Tracks which of ``count`` parts have stepped, and counts a step for them together.

    A step is over when every part has stepped, or when one is about to step a second time. It is an
    observer so that its state is saved with the run's.
    """

    def __init__(self, engine: Engine, watch: Watch, count: int) -> None:
        self.engine, self.watch, self.count = engine, watch, count
        self.taken: set[int] = set()

    def end_step(self) -> None:
        """Count the step, hold any round that is then due, and start the next step's tally."""
        self.taken = set()
        self.watch.after_step()
        self.engine.after_step()
        self.engine.replicas.synced.note_training(None)

    def on_finish(self) -> None:
        self.taken = set()

    def state(self) -> dict[str, Any]:
        return {"turns": sorted(self.taken)}

    def load_state(self, state: dict[str, Any]) -> None:
        self.taken = set(state.get("turns", ()))


class Part(Stepper):
    """Stands in for one of several inner optimizers, for a loop that steps each by itself."""

    def __init__(
        self, optimizer: torch.optim.Optimizer, turns: PartSteps, number: int, whole: Stepper
    ) -> None:
        super().__init__(optimizer)
        self._whole = weakref.ref(whole)  # so that dropping that still closes its connections
        self._engine, self._watch = turns.engine, turns.watch
        self._turns, self._number = turns, number

    @property
    def whole(self) -> Stepper | None:
        """The ``HSGD`` that this is a part of, or ``None`` if that has been dropped."""
        return self._whole()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_whole": self.whole}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_whole": weakref.ref(state["_whole"])})

    def __repr__(self) -> str:
        return f"part {self._number} of an HSGD, around {self.optimizer!r}"

    def _begin(self) -> bool:
        self._engine.require_own_weights("step()")
        if self._number in self._turns.taken:
            self._turns.end_step()
        if not self._turns.taken:
            return super()._begin()
        self._engine.prepare("step()", counting=False)
        return False

    def _end(self) -> None:
        if self.whole is not None:
            note_stepped(self.whole)
        self._engine.replicas.synced.note_training(parameters_of(self.optimizer))
        self._turns.taken.add(self._number)
        if len(self._turns.taken) == self._turns.count:
            self._turns.end_step()
