"""Saying so if a script ends without ``finish()``, and so with one worker's model."""

from __future__ import annotations

import atexit
import sys
import warnings
import weakref

from hsgd.engine.engine import Engine
from hsgd.engine.observers import Observer

_MESSAGE = (
    "finish() was not called after the last step, so this model is one worker's own, and not the "
    "run's. Call optimizer.finish() on every worker before you save or evaluate the model"
)
#: The reminders of optimizers that have stepped since their last mean, and were not closed.
_due: set[Reminder] = set()


class Reminder(Observer):
    """Warns at ``close()``, or else at exit: a dropped optimizer goes at no time in particular."""

    def __init__(self, engine: Engine) -> None:
        self._engine = weakref.ref(engine)

    def on_step(self) -> None:
        engine = self._engine()
        if engine is None or engine.at_common_point:
            _due.discard(self)
        else:
            _due.add(self)

    def on_mean(self) -> None:
        _due.discard(self)

    def on_finish(self) -> None:
        _due.discard(self)

    def on_load(self, steps: int) -> None:
        _due.discard(self)

    def close(self) -> None:
        """Warn now, unless the script is failing or the run has ended."""
        engine = self._engine()
        if self in _due and sys.exc_info()[0] is None and not (engine and engine.has_ended):
            warnings.warn(_MESSAGE, RuntimeWarning, stacklevel=3)
        _due.discard(self)


@atexit.register
def _at_exit() -> None:
    if _due and not hasattr(sys, "last_value"):  # Python sets that for an uncaught exception.
        warnings.warn(_MESSAGE, RuntimeWarning, stacklevel=1)
