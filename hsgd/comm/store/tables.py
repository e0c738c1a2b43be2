"""The tables that say which boxes a stream holds. Each is stored once, under its own hash."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence

import msgspec

from hsgd.comm.store.bucket import Damaged
from hsgd.comm.store.documents import TABLES, Entry, Stream
from hsgd.comm.store.store import Store


class Tables:
    """Reads and writes each table at most once. Sites of the same layout fetch none."""

    def __init__(self, store: Store) -> None:
        self.store, self._known = store, dict[str, Sequence[Entry]]()
        self._unwritten: set[str] = set()

    def name(self, entries: Sequence[Entry]) -> str:
        """Return the name of a table of this process, which ``write`` must put in the store."""
        if (name := _hash(entries)) not in self._known:
            self._known[name] = entries
            self._unwritten.add(name)
        return name

    def write(self, stream: Stream) -> None:
        """Make sure that the store has this stream's table."""
        if stream.table in self._unwritten:
            self.store.write(_key(stream.table), {"entries": self._known[stream.table]})
            self._unwritten.remove(stream.table)

    def read(self, stream: Stream) -> Sequence[Entry]:
        """Return this stream's entries, without its sample. Raises ``Damaged``."""
        if stream.table not in self._known:
            found = self.store.read(key := _key(stream.table), dict[str, list[Entry]]) or {}
            if _hash(entries := found.get("entries", [])) != stream.table:
                raise Damaged(f"{key} is missing, or fails its checksum")
            self._known[stream.table] = entries
        return self._known[stream.table]


def _key(name: str) -> str:
    return f"{TABLES}/{name}.json"


def _hash(entries: Sequence[Entry]) -> str:
    return hashlib.sha256(msgspec.json.encode(entries)).hexdigest()[:24]
