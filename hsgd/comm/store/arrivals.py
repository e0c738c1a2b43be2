"""The contributions that have come to one round, and what is wrong with any of them."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from hsgd.comm.store import naming
from hsgd.comm.store.bucket import Damaged
from hsgd.comm.store.documents import Author, Contribution, File, Record
from hsgd.comm.store.presence import PeerTable
from hsgd.comm.store.store import Store


class RoundPayload(Protocol):
    """What the protocol asks of a round's tensors, which lie on all of a site's ranks."""

    def upload(self) -> dict[str, Any]:
        """Upload this site's part, and return the fields of the contribution that describe it."""

    def check(self, contributions: Sequence[Contribution], among: int) -> list[str | None]:
        """Say what is wrong with each of these parts, which are expected to be ``among`` so many.

        Two sites swap their parts, so those are fetched. Among more, that could cost too much.
        """

    def combine(self, parts: Sequence[Contribution]) -> list[File] | None:
        """Upload their mean, if only this site can work it out."""

    def fetch(self, record: Record) -> None:
        """Fetch what is still needed to apply a record. Raises ``Damaged``."""


class Arrivals:
    """Follows a round's listings. Each contribution is read once, when it is first asked for."""

    def __init__(self, store: Store, run: str, round_: int, peers: PeerTable) -> None:
        self._store, self._clock, self._peers = store, store.clock, peers
        self._run, self._round = run, round_
        # By kind and site: its contribution's author, and when that was first seen.
        self._come: dict[str, dict[str, tuple[Author, float]]] = {}
        self._checked: dict[tuple[str, Author], Contribution | str] = {}
        self._as_swapped: set[tuple[str, Author]] = set()

    def note(self, keys: Iterable[str]) -> None:
        """Take in a listing of the round's folder."""
        for author, kind in sorted(filter(None, map(naming.author_of, keys))):
            known = self._come.setdefault(kind, {}).get(author.site)
            if known is None or known[0] < author:
                self._come[kind][author.site] = author, self._clock.now()

    def seen_at(self, kind: str, site: str) -> float:
        """Say when a site's contribution was first listed, by the store's clock."""
        return self._come[kind][site][1]

    def has_come(self, kind: str) -> list[str]:
        """List the sites that have made a contribution of this kind to the round.

        A job whose name a newer job has taken does not count.
        """
        newest, come = self._peers.authors, self._come.get(kind, {}).items()
        return sorted(site for site, (by, _) in come if newest.get(site, by).job <= by.job)

    def passing(self, kind: str) -> list[str]:
        """List the sites that have come only to say that they were not drawn."""
        come = self.has_come(kind)
        return [site for site in self.has_come("pass") if kind == "change" and site not in come]

    def contributions(
        self, kind: str, payload: RoundPayload | None, among: int
    ) -> dict[str, Contribution | str]:
        """Read and check those that have come. Return each, or what is wrong with it, by site."""
        keys = {site: self._key(kind, site) for site in self.has_come(kind)}
        new = [key for key in keys.values() if key not in self._checked]
        read = self._clock.together([functools.partial(self._read, *key) for key in new])
        self._checked |= zip(new, read, strict=True)
        parts = [each for each in read if isinstance(each, Contribution) and not each.abstains]
        if payload is not None:
            self.check(payload, kind, parts, among, are_new=True)
        return {site: self._checked[key] for site, key in keys.items()}

    def check(
        self,
        payload: RoundPayload,
        kind: str,
        parts: Sequence[Contribution],
        among: int,
        are_new: bool = False,
    ) -> bool:
        """Note what is wrong with these parts, and return whether anything is.

        They are checked again if fewer sites have come than expected, so that they will be swapped.
        """
        keyed = {self._key(kind, part.site): part for part in parts}
        if among <= 2:
            keyed = {key: part for key, part in keyed.items() if key not in self._as_swapped}
            self._as_swapped.update(keyed)
        if not keyed or not (are_new or among <= 2):
            return False
        found = zip(keyed, payload.check([*keyed.values()], among), strict=True)
        self._checked |= (faults := {key: fault[:300] for key, fault in found if fault})
        return bool(faults)

    def faults(self, kind: str) -> dict[str, str]:
        """Say by site what is wrong with those that have been checked."""
        found = {site: self._checked.get(self._key(kind, site)) for site in self.has_come(kind)}
        return {site: fault for site, fault in found.items() if isinstance(fault, str)}

    def _key(self, kind: str, site: str) -> tuple[str, Author]:
        return kind, self._come[kind][site][0]

    def _read(self, kind: str, author: Author) -> Contribution | str:
        key = naming.contribution_key(self._round, author, kind)
        try:
            found = self._store.read(key, Contribution)
        except Damaged as error:
            return str(error)[:300]
        if found is None or (found.site, found.kind) != (author.site, kind):
            return "its contribution is missing, or is not its own"
        return found if found.run in ("", self._run) else "its contribution is of another run"
