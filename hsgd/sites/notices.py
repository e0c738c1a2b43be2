"""Naming what a script does wrong across sites, where only a round's parts can show it."""

from __future__ import annotations

import logging
from collections import Counter

from hsgd.comm.store.documents import Contribution, Record, Totals

_log = logging.getLogger("hsgd")
#: Rates are out of step if they differ by this factor, in so many rounds in a row.
_RATIO, _ROUNDS = 1.2, 2


class Notices:
    """Compares this site's part with the others', and logs each kind of finding once."""

    def __init__(self) -> None:
        self._told, self._apart = set[str](), Counter[str]()
        self._is_first = True

    def hear(self, own: Contribution, record: Record, before: Totals) -> None:
        """Look at a round that this site had a part in. ``before`` is the run's without it."""
        others = [part for part in record.parts if part is not own]
        self._apart = Counter(
            {e.site: self._apart[e.site] + 1 for e in others if _are_apart(own, e)}
        )
        for part in (part for part in others if self._apart[part.site] >= _ROUNDS):
            assert own.rates and part.rates
            self._tell(
                "rates",
                f"site {own.site} trains at a learning rate of {own.rates[2]:.3g} and site "
                f"{part.site} at {part.rates[2]:.3g}, so a schedule is out of step. Compute it "
                "from optimizer.steps, or use one of torch's schedulers",
            )
        if not own.first_batches or own.data:
            return
        firsts = {site: known.first_batches for site, known in before.sites.items()}
        if self._is_first and firsts.get(own.site) == own.first_batches:
            self._tell(
                "restart",
                f"site {own.site} has started its data over, though the run has "
                f"{before.sites[own.site].steps} of its steps. Draw the batches with "
                f"hsgd.SharedBatches(..., name={own.site!r}), which goes on where the run stands",
            )
        self._is_first, firsts = False, firsts | {part.site: part.first_batches for part in others}
        for site in (
            s for s, first in firsts.items() if first == own.first_batches and s != own.site
        ):
            self._tell(
                "batches",
                f"sites {own.site} and {site} have begun with identical batches, so one only "
                "repeats the other's work. Draw them with hsgd.SharedBatches",
            )

    def _tell(self, kind: str, message: str) -> None:
        if kind not in self._told:
            self._told.add(kind)
            _log.warning("%s", message)


def _are_apart(one: Contribution, other: Contribution) -> bool:
    """Whether no rate of one turn was near any of the other, each as a share of its first."""
    if not (one.rates and other.rates and one.rates[0] and other.rates[0]):
        return False
    low, high = sorted(sorted(rate / e[0] for rate in e[1:]) for e in (one.rates, other.rates))
    return high[0] > _RATIO * low[1] + 0.01
