"""Preventing a deadlock in ``finish()`` when several ``HSGD`` wrappers share a process group.

Worker 0 runs out of data and waits in ``a.finish()``. Worker 1 waits for it in a round of ``b``,
and so never gets to ``a.finish()``. Therefore a worker that has waited long says so in the store,
and worker 0 then begins ``b.finish()`` in a thread. Its own later call of that only waits for the
thread to end.
"""

from __future__ import annotations

import contextlib
import threading
import time
import weakref
from collections.abc import Callable

import torch.distributed as dist

from hsgd.comm.background import in_background
from hsgd.comm.handshake import Operation
from hsgd.comm.ranks import RankCommunicator
from hsgd.engine.engine import Engine

_POLL_SECONDS = 0.25
#: This does the collective part of ``finish()``, and returns a warning if there is one.
Finish = Callable[[], str | None]
_families: weakref.WeakValueDictionary[int, Family] = weakref.WeakValueDictionary()


def family_of(group: dist.ProcessGroup, engine: Engine, finish: Finish) -> Family:
    """Add an engine to the ``Family`` of its process group, and return that.

    ``finish`` must be a bound method of the engine's wrapper, since it is held weakly.
    """
    family = _families.setdefault(id(group), Family())
    family.add(engine, finish)
    return family


def wrapped_parameters(engine: Engine) -> set[int]:
    """Return the ids of the parameters that this or any other live wrapper averages."""
    engines = [engine, *(other for family in _families.values() for other in family.live())]
    return {
        id(p) for other in engines for group in other.inner.param_groups for p in group["params"]
    }


class Family:
    """The wrappers on one process group. While there are several, a thread watches for deadlock."""

    def __init__(self) -> None:
        self._members: list[weakref.ref[Engine]] = []
        self._lock, self._watching = threading.Lock(), False
        #: These are the number of ``finish()`` calls that have ended, and the engine now in one.
        self._finishes, self._finishing = 0, 0
        #: Each counts from when it was added, as a family may outlive its members on one worker.
        self._added_at: dict[int, int] = {}
        self._begun: dict[int, Finish] = {}
        self._jobs: dict[int, weakref.WeakMethod[Finish]] = {}

    def add(self, engine: Engine, finish: Finish) -> None:
        """Add an engine, drop those that are gone, and start the watching thread if needed."""
        with self._lock:
            self._jobs = {id(member): self._jobs[id(member)] for member in self.live()}
            self._added_at = {key: self._added_at[key] for key in self._jobs}
            self._added_at[id(engine)] = self._finishes
            self._jobs[id(engine)] = weakref.WeakMethod(finish)
            self._members = [*map(weakref.ref, self.live()), weakref.ref(engine)]
            if len(self._members) > 1 and not self._watching:
                self._watching = True
                threading.Thread(target=self._watch, name="hsgd siblings", daemon=True).start()

    def live(self) -> list[Engine]:
        """Return the engines that still exist and whose connections are open."""
        engines = (engine for ref in self._members if (engine := ref()) is not None)
        return [engine for engine in engines if not _comm_of(engine).connection.closed]

    def finish(self, engine: Engine, job: Finish) -> str | None:
        """Run ``job``, the engine's ``finish()``, or wait for the thread that has begun it."""
        with self._lock:
            self._finishing, begun = id(engine), self._begun.get(id(engine))
        try:
            return (begun or job)()
        finally:
            with self._lock:
                self._finishing, self._finishes = 0, self._finishes + 1
                self._begun.pop(id(engine), None)

    def has_begun(self, engine: Engine) -> bool:
        """Return whether a thread has begun this engine's ``finish()`` ahead of the user."""
        return id(engine) in self._begun

    def _watch(self) -> None:
        while True:
            time.sleep(_POLL_SECONDS)
            with self._lock:
                if len(self.live()) < 2:
                    self._watching = False
                    return
            with contextlib.suppress(RuntimeError, KeyError):  # a store or a wrapper has gone
                self._look()

    def _look(self) -> None:
        """Announce this worker's long waits, and begin any ``finish()`` that others wait for."""
        for engine in self.live():
            comm, finishes = _comm_of(engine), self._finishes
            store, key = comm.connection.store, f"waiting/{finishes - self._added_at[id(engine)]}"
            for header, since in comm.waits():
                if header.operation is Operation.ROUND and time.monotonic() - since > _POLL_SECONDS:
                    store.set(key, str(header.step))
            if self._is_idle(engine) and store.check([key]) and int(store.get(key)) > engine.clock:
                with self._lock:
                    job = self._jobs[id(engine)]()
                    if job and self._is_idle(engine) and finishes == self._finishes:
                        self._begun[id(engine)] = in_background(job, "hsgd finish")

    def _is_idle(self, engine: Engine) -> bool:
        """Return whether this worker is in another's ``finish()``, and nothing runs this one's."""
        return self._finishing not in (0, id(engine)) and not self.has_begun(engine)


def _comm_of(engine: Engine) -> RankCommunicator:
    assert isinstance(engine.comm, RankCommunicator)
    return engine.comm
