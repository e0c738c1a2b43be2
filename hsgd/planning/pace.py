"""How long this worker's steps take by themselves."""

from __future__ import annotations

from hsgd.engine.observers import ObservedRun


class Pace:
    """Its owner calls ``on_step``.

    An accelerator runs behind the host, which catches up with it only when a round begins. So there
    we time whole stretches between rounds; on a CPU, each step is a stretch.

    Attributes:
        steps: how many steps have been timed.
    """

    def __init__(self, run: ObservedRun) -> None:
        self._stopwatch, self._queues = run.stopwatch, run.device.type != "cpu"
        self._stopwatch.device = run.device
        self.restart()

    def restart(self, ignoring: int = 2) -> None:
        """A step that is under way counts among those ignored. The first two do one-off work."""
        self.steps, self._seconds = 0, 0.0
        #: Seconds a step, seconds and steps.
        self._slowest = 0.0, 0.0, 0
        self._ignoring, self._taken = ignoring, 0
        self._mark, self._drains = self._stopwatch.outside(), self._stopwatch.drains
        self._drains -= ignoring == 1  # it is called from a round, which has drained the queue

    def on_step(self) -> None:
        self._taken += 1
        if self._queues and self._drains == self._stopwatch.drains:
            return
        now = self._stopwatch.outside()
        if self._ignoring <= 0:
            seconds = now - self._mark
            self.steps, self._seconds = self.steps + self._taken, self._seconds + seconds
            self._slowest = max(self._slowest, (seconds / self._taken, seconds, self._taken))
        self._ignoring -= self._taken
        self._mark, self._drains, self._taken = now, self._stopwatch.drains, 0

    def seconds(self) -> float:
        """The mean, without communication; 0 if no step was timed.

        The slowest stretch is left out: it may hold an evaluation or a save.
        """
        mean, seconds, steps = self._slowest
        return (self._seconds - seconds) / (self.steps - steps) if self.steps > steps else mean
