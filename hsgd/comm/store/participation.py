"""Which sites contribute to a round under ``participation``, and which the next round draws from.

Each record lists the *candidates*, the sites that are there. The draw depends only on those and on
the run's description, so every site works it out for itself. One that is not drawn *passes*: it
says so in place of uploading a part, and takes the round's result.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from hsgd.comm.draw import draw
from hsgd.comm.store import documents, naming
from hsgd.comm.store.documents import Candidates, Contribution, Record
from hsgd.comm.store.presence import PeerTable
from hsgd.comm.store.store import Store


class Participation(NamedTuple):
    """The share of the sites that a round draws, and the run's ``draw_key``."""

    share: float = 1.0
    key: tuple[int, int, int] = (0, 0, 1)

    def drawn(self, candidates: Collection[str], turns: int) -> list[str] | None:
        """Draw for the round after so many ``turns``. With no candidates, all contribute.

        One job draws the same children, if its groups are these sites in the order of their names.
        """
        if self.share == 1 or not candidates:
            return None
        (seed, level, interval), names = self.key, sorted(candidates)
        chosen = draw(self.share, len(names), [seed, level, 0, (turns + 1) * interval])
        return sorted(names[at] for at in chosen)


def at_work(
    peers: PeerTable, grace: float, absent: Mapping[str, str], evicted: Collection[str]
) -> set[str]:
    """Name the sites whose heartbeats say that they would come if they were drawn."""
    return {
        site
        for site, beat in peers.heartbeats({*peers.authors} - {*evicted}).items()
        if beat.state not in ("joining", "paused", "left") and absent.get(site) != beat.mark
        if not peers.is_gone(site, grace)
    }


def first_candidates(
    store: Store, peers: PeerTable, me: str, quorum: int, grace: float
) -> list[str]:
    """Agree on the sites that the first round draws from, since no record lists them yet.

    If a quorum has not come within a ``grace``, there are none, and so all contribute.
    """
    began = store.clock.now()
    while True:
        peers.look()
        sites, waited = sorted({me, *at_work(peers, grace, {}, ())}), store.clock.now() - began
        if len(sites) >= quorum or waited > min(grace, store.timeout / 4):
            own = documents.FirstCandidates(sites if len(sites) >= quorum else [])
            return store.claim(naming.FIRST_CANDIDATES, own).sites
        store.pause(waited, min(grace / 10, 1.0))


def candidates_after(
    last: Record | None, sites: Collection[str], parts: Sequence[Contribution]
) -> Candidates:
    """List these sites for a record, each with the pace of its latest part."""
    paces = dict(last.candidates or {}) if last else {}
    # A site that is out of data has no say in the pace.
    paces |= {e.site: (e.interval, e.step_seconds if e.turn_steps else 0.0) for e in parts}
    return {site: paces.get(site, (0, 0.0)) for site in sorted(sites)}
