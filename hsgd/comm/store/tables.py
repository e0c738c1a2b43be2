"""The tables that say which boxes a stream holds. Each is stored under its own hash."""

from __future__ import annotations

import contextlib
import hashlib
import secrets
from collections.abc import Sequence

import msgspec

from hsgd.comm.store.bucket import Damaged
from hsgd.comm.store.documents import Entry, Stream
from hsgd.comm.store.naming import TABLES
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
        """Make sure that the store has this stream's table.

        Sites that start together all find it missing. Each then writes a copy under a key of its
        own, since stores let writes to one key through at about one a second.
        """
        if (name := stream.table) in self._unwritten:
            if self._stored(name) is None:
                key = f"{TABLES}/{name}/{secrets.token_hex(8)}.json"
                self.store.write(key, {"entries": self._known[name]})
            self._unwritten.discard(name)

    def read(self, stream: Stream) -> Sequence[Entry]:
        """Return this stream's entries, without its sample. Raises ``Damaged``."""
        if (name := stream.table) not in self._known:
            if (entries := self._stored(name)) is None:
                raise Damaged(f"{TABLES}/{name} is missing, or fails its checksum")
            self._known[name] = entries
        return self._known[name]

    def _stored(self, name: str) -> Sequence[Entry] | None:
        """Read the first sound copy of a table."""
        for key in self.store.keys(f"{TABLES}/{name}"):
            with contextlib.suppress(Damaged):
                found = self.store.read(key, dict[str, list[Entry]]) or {}
                if _hash(entries := found.get("entries", [])) == name:
                    return entries
        return None


def _hash(entries: Sequence[Entry]) -> str:
    return hashlib.sha256(msgspec.json.encode(entries)).hexdigest()[:24]
