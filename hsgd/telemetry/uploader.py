"""The thread that keeps a site's metrics in the store up to date."""

from __future__ import annotations

import logging
import threading
import time
from typing import Any

import msgspec

from hsgd.comm.store.bucket import Damaged
from hsgd.comm.store.store import Store
from hsgd.errors import SyncError
from hsgd.telemetry import stored
from hsgd.telemetry.rounds import Row, thinned

#: Puts are so many seconds apart, or more if that keeps them to so many bytes a second.
_SECONDS_APART, _BYTES_A_SECOND = 2.0, 10_000
_log = logging.getLogger("hsgd")


class Uploader:
    """Rewrites the site's one document after new rounds. Only ``flush`` and ``close`` ever wait.

    It begins with the rows of the site's earlier jobs, and writes under the next number. So a job
    that was replaced, and wakes later, cannot overwrite what its successor has written.

    Attributes:
        about: goes into the document with the next rows.
    """

    def __init__(self, store: Store, run: str, site: str) -> None:
        self._store, self._folder, self._site = store, stored.site_folder(run, site), site
        self.about: dict[str, Any] = {}
        self._changed = threading.Condition()
        self._pending: dict[int, Row] = {}
        # Counts of the rows given, of those that a put is due for, and of those that one has tried.
        self._given = self._due = self._tried = 0
        self._is_urgent = self._is_closed = self._has_warned = False
        # Only the thread uses these.
        self._rows: list[Row] = []
        self._number: int | None = None
        self._superseded: list[str] = []
        self._thread = threading.Thread(target=self._serve, name="hsgd metrics", daemon=True)
        self._thread.start()

    def add(self, row: Row, is_new: bool) -> None:
        """Take a round's row. One that only corrects an earlier one waits for the next put."""
        with self._changed:
            self._pending[row.round] = row
            self._given += 1
            if is_new:
                self._due = self._given
                self._changed.notify_all()

    def flush(self, seconds: float) -> None:
        """Write what is pending now, and wait for up to so many seconds."""
        with self._changed:
            wanted = self._due = self._given
            if self._tried >= wanted or self._is_closed:
                return
            self._is_urgent = True
            self._changed.notify_all()
            # The garbage collector may close a site from any thread.
            seconds *= threading.current_thread() is not self._thread
            if not self._changed.wait_for(lambda: self._tried >= wanted, seconds):
                self._warn(f"the store has not taken them within {seconds:g} s")

    def close(self, seconds: float) -> None:
        """Flush, and end the thread."""
        self.flush(seconds)
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def _serve(self) -> None:
        next_put = 0.0
        self._try_to_write({})
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._due > self._tried or self._is_closed)
                self._changed.wait_for(
                    lambda: self._is_urgent or self._is_closed, next_put - time.monotonic()
                )
                if self._is_closed:
                    return
                pending, given = dict(self._pending), self._given
                self._pending, self._is_urgent = {}, False
            size = self._try_to_write(pending)
            next_put = time.monotonic() + max(_SECONDS_APART, size / _BYTES_A_SECOND)
            with self._changed:
                self._tried = given
                self._changed.notify_all()

    def _try_to_write(self, pending: dict[int, Row]) -> int:
        """Return the bytes written. After a failure, the rows go with the next put."""
        self._rows = thinned(
            [*(r for r in self._rows if r.round not in pending), *pending.values()]
        )
        try:
            if self._number is None:
                self._number = self._take_over()
            if not pending:
                return 0
            data = msgspec.json.encode(stored.SiteMetrics(stored.VERSION, self.about, self._rows))
            self._store.put(stored.key_in(self._folder, self._number), data)
            self._store.delete(self._superseded)
            self._superseded = []
        except (SyncError, OSError) as error:
            if not self._store.closed:
                self._warn(str(error))
            return 0
        return len(data)

    def _take_over(self) -> int:
        """Read the rows of the site's earlier jobs, and return the number to write under."""
        numbers = stored.numbers_in(self._store, self._folder)
        keys = [stored.key_in(self._folder, number) for number in numbers]
        try:
            earlier = stored.read(self._store, keys[-1], stored.SiteMetrics) if keys else None
        except Damaged as error:
            _log.warning("site %s begins its metrics anew: %s", self._site, error)
            earlier = None
        first = self._rows[0].first_round if self._rows else float("inf")
        self._rows[:0] = [row for row in earlier.rows if row.round < first] if earlier else []
        self._superseded = keys
        return max(numbers, default=-1) + 1

    def _warn(self, reason: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            _log.warning("site %s could not publish its metrics: %s", self._site, reason)
