"""Agreeing on a step at which to stop, when any rank gets a signal."""

from __future__ import annotations

import contextlib
import math
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from hsgd.comm.background import within
from hsgd.comm.handshake import Operation
from hsgd.engine.front import front_end_of
from hsgd.engine.observers import Observer
from hsgd.errors import SyncError

if TYPE_CHECKING:
    from hsgd.optimizer import HSGD

if sys.platform != "win32":
    from hsgd.checkpoint import loader_workers

    loader_workers.prepare_all_loaders()

_POLL_SECONDS = 0.25
#: A rank that cannot go on waits so long for the others to halt at its step by themselves.
_HALTING_SECONDS = 2.0


class StopSignal(Observer):
    """A context in which SIGTERM makes ``agreed()`` true on all ranks, at one step.

    Steps stay free of collective calls: a thread on each rank watches the rendezvous store. When
    one has been signalled, each names the next step that it has not passed, and the largest wins.
    A rank that waits in a round can still answer, so no rank need wait for the next global round.
    They go by the job's own clock, since a run across sites may move ``steps`` either way.

    A ``DataLoader``'s workers outlive these signals, so the loader can go on until that step.

    If a worker runs out of data before that step, and calls ``finish()`` inside the context, the
    others' ``agreed()`` calls it too. Its own is true afterwards.

    Args:
        optimizer: whose steps are counted.
        process_group: the ranks that stop together; by default, all.
        signals: which to catch.
        patience: how long to wait for the others' answers, before ``SyncError``.

    Attributes:
        signal: once they have agreed, the signal that came first. It is 0 after ``request()``.
        cut_short: whether the last ``finish()`` was joined by workers that had data left.
    """

    def __init__(
        self,
        optimizer: HSGD,
        *,
        process_group: dist.ProcessGroup | None = None,
        signals: Sequence[int] = (signal.SIGTERM,),
        patience: timedelta = timedelta(seconds=10),
    ) -> None:
        self._optimizer, self._signals = front_end_of(optimizer), signals
        self._group = process_group or (dist.group.WORLD if dist.is_initialized() else None)
        self._patience = patience.total_seconds()
        self.signal = 0
        self.cut_short = False
        self._requested_at: float | None = None
        self._lock, self._leaving = threading.Lock(), threading.Event()
        self._offer: int | None = None
        #: The step at which this rank stands and waits.
        self._standing: int | None = None
        self._out_of_data = self._halted = self._joining = self._stopped = False
        #: The step to stop at, and then whether workers must finish to get to one step.
        self._step: Future[int] = Future()
        self._must_finish: Future[bool] = Future()

    def __enter__(self) -> StopSignal:
        if sys.platform != "win32":
            loader_workers.outlive(self._signals)
        self._passed = self._optimizer.run.clock
        if self._group is not None:
            shared, self._rank = self._group.get_group_store(), self._group.rank()
            key, limit = f"hsgd/stop/entered/{self._rank}", self._optimizer.timeout.total_seconds()
            try:
                number = within(limit, lambda: shared.add(key, 1))
            except RuntimeError as error:
                raise SyncError(f"the rendezvous store failed: {error}") from error
            self._store = dist.PrefixStore(f"hsgd/stop/{number}", shared)
            self._thread = threading.Thread(target=self._watch, name="hsgd stop", daemon=True)
            self._thread.start()
            if self._group.size() >= self._optimizer.hierarchy.workers:
                self._optimizer.run.observers.append(self)
        self._previous = {each: signal.signal(each, self._note) for each in self._signals}
        return self

    def __exit__(self, *_: object) -> None:
        self._leaving.set()
        self._optimizer.run.interrupted = False
        if self._group is not None:
            self._thread.join(self._patience)
        with contextlib.suppress(ValueError):
            self._optimizer.run.observers.remove(self)
        for each, handler in self._previous.items():
            signal.signal(each, handler)

    def request(self) -> None:
        """As if a signal had come."""
        self._note(0)

    def agreed(self) -> bool:
        """Whether to stop now. Ask after every step."""
        if self._group is None or self._stopped:
            return self._stopped or self._requested_at is not None
        steps, clock = self._optimizer.steps, self._optimizer.run.clock
        with self._lock:
            waited = time.monotonic() - (self._requested_at or math.inf)
            if self._offer is None and waited > self._patience + 1:
                raise SyncError(
                    f"stopping at step {steps} failed: the store did not answer", step=steps
                )
            if self._offer is None or clock < self._offer:
                self._passed = clock
                return False
        return clock >= self._result(self._step, self._patience) and self._stand()

    def halt(self) -> None:
        """For a rank that can take no further step: bring all ranks to one, as ``agreed`` does."""
        self.request()
        if self._group is not None and not self._stopped:
            self._halted = True
            self._stand()

    def on_out_of_data(self) -> None:
        self._out_of_data = True

    def on_finish(self) -> None:
        with self._lock:
            self._out_of_data, self._passed = False, self._optimizer.run.clock
            heard = self._offer is not None or self._requested_at is not None
        table = self._optimizer.run.poll(Operation.STOPPING, [heard, self.signal, self._joining])
        heard_by_any, number, joined = map(max, zip(*table, strict=True))
        self._stopped, self.signal, self.cut_short = bool(heard_by_any), int(number), bool(joined)

    def _stand(self) -> bool:
        self._standing = self._optimizer.run.clock
        if self._result(self._must_finish, self._optimizer.timeout.total_seconds()):
            self._joining = True
            self._optimizer.finish()
        self._stopped, self._joining = True, False
        return True

    def _result(self, future: Future[Any], seconds: float) -> Any:
        try:
            return future.result(seconds + 1)
        except Exception as error:
            steps, cause = self._optimizer.steps, str(error) or "the other ranks did not answer"
            raise SyncError(f"stopping at step {steps} failed: {cause}", step=steps) from error

    def _note(self, number: int, _: Any = None) -> None:
        self._optimizer.run.interrupted = True
        if self._requested_at is None and self._offer is None:
            self.signal, self._requested_at = int(number), time.monotonic()

    def _watch(self) -> None:
        failure: Exception = TimeoutError("the store has gone")
        try:
            self._make_offer()
            self._step.set_result(max(self._from_all("offer")))
            self._must_finish.set_result(self._verdict())
        except (RuntimeError, TimeoutError) as error:  # rounds will say so too
            failure = error
        for future in (self._step, self._must_finish):
            if not future.done():
                future.set_exception(failure)

    def _make_offer(self) -> None:
        while not self._leaving.wait(_POLL_SECONDS):
            if self._requested_at:
                self._store.compare_set("requested", "", str(self.signal))
            if self._store.check(["requested"]):
                self.signal = int(self._store.get("requested"))
                break
        with self._lock:
            # A rank that has left takes no more steps, so there is none to agree on.
            self._offer = sys.maxsize if self._leaving.is_set() else self._passed + 1
        self._store.set(f"offer/{self._rank}", str(self._offer))

    def _from_all(self, name: str) -> list[int]:
        keys = self._keys(name)
        if not self._wait_until(lambda: self._store.check(keys), self._patience):
            silent = [rank for rank, key in enumerate(keys) if not self._store.check([key])]
            raise TimeoutError(f"ranks {silent} did not answer")
        return [int(self._store.get(key)) for key in keys]

    def _verdict(self) -> bool:
        """One that cannot reach the step would hold the others' rounds up, so then all finish."""
        store, keys = self._store, self._keys("standing")
        if not self._wait_until(lambda: self._out_of_data or self._standing is not None, math.inf):
            raise TimeoutError("this rank has left")
        if not self._out_of_data:
            store.set(f"standing/{self._rank}", str(self._standing))
            limit = _HALTING_SECONDS if self._halted else self._optimizer.timeout.total_seconds()
            self._wait_until(lambda: store.check(["finish"]) or store.check(keys), limit)
        level = store.check(keys) and len({store.get(key) for key in keys}) == 1
        return store.compare_set("finish", "", str(not level)) == b"True"

    def _keys(self, name: str) -> list[str]:
        assert self._group is not None
        return [f"{name}/{rank}" for rank in range(self._group.size())]

    def _wait_until(self, condition: Callable[[], bool], seconds: float) -> bool:
        # Polled, since a store's wait() would keep the main thread from using it meanwhile.
        deadline = time.monotonic() + seconds
        while not condition():
            if self._leaving.wait(0.02) or time.monotonic() > deadline:
                return False
        return True
