"""Under the automatic mode, keeping what the script has put into the model on purpose.

The user has not asked for a codec or an outer step, so neither may undo an edit or break a bound.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

from hsgd._torch import one_norms
from hsgd.replica.base import Replicas
from hsgd.replica.bounds import Bounds
from hsgd.replica.edits import Edits
from hsgd.rules import kernels
from hsgd.schedule.hierarchy import Group


class Intent:
    """Knows which parameters each group's next round must send as they are.

    Such a parameter takes the exact mean, and loses its momentum and its residuals. Until then no
    landing moves it.
    """

    def __init__(self, replicas: Replicas) -> None:
        # torch's 1-norm is slow on a CPU, but a small model does not repay building the kernel.
        is_large = sum(each.numel() for each in replicas.synced.enrolled) >= kernels.WORTH_BUILDING
        self._replicas, self._one_norms = replicas, kernels.one_norms if is_large else one_norms
        self.edits, self.bounds = Edits(replicas, self._one_norms), Bounds(replicas)
        # By group and slot: whether a round that has opened since the edit is carrying it.
        self._pending: defaultdict[tuple[int, int], dict[int, bool]] = defaultdict(dict)

    @contextlib.contextmanager
    def writing(self, groups: Iterable[Group]) -> Iterator[None]:
        """Wrap hsgd's own writes, after telling these groups of the edits so far."""
        with self.edits.ignoring():
            self._tell(groups, self.edits.take())
            yield

    def pending(self, group: Group) -> list[int]:
        """List the edited slots that no round of this group has landed yet."""
        count = len(self._replicas.synced.positions)
        return sorted(slot for slot in self._pending[group.level, group.index] if slot < count)

    def send(self, group: Group, slots: Collection[int]) -> list[int]:
        """Return which of these are pending, for a round that opens now."""
        sent = [slot for slot in self.pending(group) if slot in slots]
        self._pending[group.level, group.index].update(dict.fromkeys(sent, True))
        return sent

    def land(self, group: Group, slots: Collection[int]) -> None:
        """Note that a round brings their exact mean. One that was edited again stays pending."""
        pending = self._pending[group.level, group.index]
        for slot in [slot for slot in slots if pending.get(slot)]:
            del pending[slot]

    def at_the_end(self, group: Group) -> list[int]:
        """List the slots that the run's last mean must not code."""
        return sorted({*self.pending(group), *self.edits.constrained(), *self.bounds.slots()})

    def saved(self) -> list[int]:
        """List all pending slots, for a state dict."""
        return sorted({slot for pending in self._pending.values() for slot in pending})

    def load(self, groups: Iterable[Group], slots: Iterable[int]) -> None:
        """Start over with these, since the weights that were loaded are no edit."""
        self.edits = Edits(self._replicas, self._one_norms)
        self._pending.clear()
        self._tell(groups, [*slots])

    def _tell(self, groups: Iterable[Group], slots: Collection[int]) -> None:
        for group in groups:
            self._pending[group.level, group.index].update(dict.fromkeys(slots, False))
