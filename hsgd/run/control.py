"""Acting on a run through its store, with no model, process group or name."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from hsgd.comm.store.key import Key
from hsgd.errors import SyncError, require_int
from hsgd.sites.settings import Address

_SECONDS = 60.0


class Run:
    """A run across sites, seen from outside.

    Args:
        store: the URL or folder that the sites were given.
        store_options: as for ``Sites``.
        key: as for ``Sites``.
    """

    def __init__(
        self,
        store: Any,
        *,
        store_options: Mapping[str, Any] | None = None,
        key: str | Key | None = None,
    ) -> None:
        self._store = Address(store, store_options or {}, key).open(_SECONDS, create=False)
        from hsgd.comm.store.history import History, read_run

        if (run := read_run(self._store)) is None:
            raise SyncError("the store holds no run")
        self._history = History(self._store, run)

    def reopen(self) -> None:
        """Let new jobs train on with a finished run. A run that is not finished stays as it is."""
        from hsgd.comm.store.documents import next_round, reopened_key

        last = self._history.follow(None, False, lambda _: None, lambda _: None)
        self._store.put(reopened_key(next_round(last)), b"{}")

    def set_quorum(self, quorum: int) -> None:
        """Replace the founder's quorum, for the jobs that start from now on."""
        from hsgd.comm.store.documents import QUORUM

        self._store.write(QUORUM, require_int("quorum", quorum, 1))
