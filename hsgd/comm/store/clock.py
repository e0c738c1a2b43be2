"""Time and threads are kept in one place, so that tests can run the protocol on virtual ones.

Only lengths of time are ever used, and only those measured here. So sites' clocks may differ.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from hsgd.comm.background import started

_MOST_THREADS = 16


class Clock:
    """Real time and real threads."""

    def now(self) -> float:
        """Return the seconds since an arbitrary moment. They never run backwards."""
        return time.monotonic()

    def sleep(self, seconds: float) -> None:
        """Block the calling thread for this long."""
        time.sleep(seconds)

    def spawn(self, job: Callable[[], object]) -> None:
        """Run ``job`` in a daemon thread, and do not wait for it."""
        threading.Thread(target=job, name="hsgd sites", daemon=True).start()

    def together(self, jobs: Sequence[Callable[[], Any]]) -> list[Any]:
        """Run requests side by side, to overlap their round trips. Results keep their order."""
        results: list[Any] = []
        for at in range(0, len(jobs), _MOST_THREADS):
            first, *others = jobs[at : at + _MOST_THREADS]
            futures = [started(job, "hsgd request", daemon=True)[1] for job in others]
            results += [first(), *(future.result() for future in futures)]
        return results
