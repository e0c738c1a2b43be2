"""Tracing a failure to the worker that caused it.

Worker 3 stops. Worker 2 gives up on it and hangs up, so all that worker 0 sees is worker 2
hanging up. Each worker that fails therefore leaves a note in the store, and 0 follows them to 3.
"""

from __future__ import annotations

import contextlib
import json
import time
from dataclasses import asdict, dataclass

import torch.distributed as dist

from hsgd.comm.background import within


class PeerLost(Exception):
    """A message to or from ``peer`` failed or came too late.

    ``peer`` is ``None`` after a collective, which cannot tell who was missing.
    """

    def __init__(self, peer: int | None, timed_out: bool) -> None:
        super().__init__(peer, timed_out)
        self.peer = peer
        self.timed_out = timed_out


@dataclass(frozen=True)
class Note:
    """One worker's account of why it failed.

    Attributes:
        worker: the worker at fault, as far as the writer knows.
        silent: whether ``worker`` merely went silent, and so may have left a better explanation.
        timed_out: whether the writer gave up waiting for it, rather than saw it hang up.
    """

    reason: str
    worker: int | None
    silent: bool = False
    timed_out: bool = False


class FailureBoard:
    """Keeps the workers' notes in the process group's store.

    The store may live in the worker that failed, so no call takes more than ``grace`` seconds.
    """

    def __init__(self, store: dist.Store, worker: int, grace: float) -> None:
        self._store = store
        self._worker = worker
        self._grace = grace

    def report(self, note: Note) -> Note:
        """Leave this worker's note and return the one that best explains it."""
        trail = [note]
        deadline = time.monotonic() + 0.9 * self._grace
        with contextlib.suppress(RuntimeError):  # the store died: keep what we know
            within(self._grace, lambda: self._follow(trail, deadline))
        notes = list(trail)
        if notes[-1].silent and notes[-1].worker in [self._worker, *(n.worker for n in notes[:-1])]:
            # A loop: one worker gave up on a late one, which then found it gone.
            return next((entry for entry in notes if entry.timed_out), notes[0])
        return notes[-1]

    def _follow(self, trail: list[Note], deadline: float) -> None:
        self._store.compare_set(f"failed/{self._worker}", "", json.dumps(asdict(trail[0])))
        seen: set[int | None] = {self._worker}
        while trail[-1].silent and trail[-1].worker not in seen and time.monotonic() < deadline:
            key = f"failed/{trail[-1].worker}"
            if self._store.check([key]):
                seen.add(trail[-1].worker)
                trail.append(Note(**json.loads(self._store.get(key))))
            else:
                time.sleep(0.01)
