"""Pausing a job outside its hours, and while an operator asks for that."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hsgd.comm.handshake import Operation
from hsgd.engine.front import front_end_of
from hsgd.engine.observers import Observer
from hsgd.power.timetable import Timetable

_log = logging.getLogger("hsgd")
_REASONS = None, "outside its hours", "demand response"
_LOOK_SECONDS = 0.5


class Pauses(Observer):
    """Pauses all of a job's workers after a global round, if any of them should. Collective.

    It also pauses here, if it should now. A pause may outlast ``timeout``, and ends early for a
    ``StopSignal``. A site holds nobody up meanwhile, and catches up on its return.

    Args:
        optimizer: an ``HSGD``.
        hours: a ``Timetable``, or the file of ``hsgd schedule``.
        signal: a file that exists, or a function that is true, while the job must pause.
        site: whose hours. By default this site's, or the timetable's only one.
        clock: seconds since 1970.

    >>> import torch, hsgd
    >>> optimizer = hsgd.HSGD(torch.optim.SGD([torch.zeros(1)]), [hsgd.Level(50)])
    >>> pauses = Pauses(optimizer, signal="pause-training")
    """

    def __init__(
        self,
        optimizer: Any,
        hours: Timetable | str | os.PathLike[str] | None = None,
        *,
        signal: Callable[[], object] | str | os.PathLike[str] | None = None,
        site: str | None = None,
        clock: Callable[[], float] = time.time,
    ) -> None:
        optimizer = front_end_of(optimizer)
        if hours is None and signal is None:
            raise ValueError("Pauses needs hours, a signal, or both")
        self._run, self._clock = optimizer.run, clock
        if hours is not None and not isinstance(hours, Timetable):
            hours = Timetable.load(hours)
        self._hours = hours
        self._site = "" if hours is None else site_in(hours, site or self._run.site_name)
        is_file = isinstance(signal, str | os.PathLike)
        self._signal: Any = Path(signal).expanduser().absolute().exists if is_file else signal  # type: ignore[arg-type]
        self._has_run_out = False
        self._interval = min(_LOOK_SECONDS, optimizer.timeout.total_seconds() / 4)
        self.on_global_round(finished=False)
        self._run.observers.append(self)

    def close(self) -> None:
        """Detach, on every worker at the same step."""
        self._run.observers[:] = [each for each in self._run.observers if each is not self]

    def on_global_round(self, *, finished: bool) -> None:
        run = self._run
        if (reason := self._reason(finished)) is None:
            return
        if run.local_workers[0] == 0:
            _log.warning("pausing at step %d: %s", run.steps, reason)
        with run.away():
            for observer in run.observers:
                observer.on_pause(reason)
            with run.stopwatch.stopped():
                while self._reason(finished) is not None:
                    time.sleep(self._interval)
            for observer in run.observers:
                observer.on_pause(None)

    def _reason(self, finished: bool) -> str | None:
        """Polled throughout a pause, so that no connection waits long, and a death is noticed."""
        outside = self._is_outside_its_hours()
        own = 2 if self._signal is not None and self._signal() else int(outside)
        has_steps_left = not (finished or self._run.has_ended)
        table = self._run.poll(Operation.PAUSING, [own, has_steps_left, self._run.interrupted])
        reason, training, interrupted = map(max, zip(*table, strict=True))
        return _REASONS[int(reason)] if training and not interrupted else None

    def _is_outside_its_hours(self) -> bool:
        if self._hours is None:
            return False
        now = self._clock()
        if now >= self._hours.end and not self._has_run_out and self._run.local_workers[0] == 0:
            self._has_run_out = True
            _log.warning("the timetable has run out at step %d: training on", self._run.steps)
        return not self._hours.allows(self._site, now)


def site_in(timetable: Timetable, name: str | None) -> str:
    names = list(timetable.hours)
    if name in names or (name is None and len(names) == 1):
        return names[0] if name is None else name
    whose = "say whose with site=" if name is None else f"none for {name!r}"
    raise ValueError(f"the timetable has hours for {', '.join(names[:20])}: {whose}")
