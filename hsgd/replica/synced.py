"""Which of the optimizer's parameters take part in rounds, as users freeze, thaw and add them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from hsgd._torch import version_of


def is_frozen(tensor: Tensor) -> bool:
    """A bare tensor never is: whoever gives one to an optimizer sets its gradient by hand."""
    return not tensor.requires_grad and tensor.grad is None and isinstance(tensor, nn.Parameter)


@dataclass
class _Entry:
    tensor: Tensor
    #: Whether workers may differ in it. If not, it *rests*, and does not travel.
    moving: bool = False
    #: Whether one of several optimizers has trained it since the last step was counted.
    trained: bool = False
    #: While it rests: its version, and in how many looks in a row that has risen.
    version: int = 0
    rises: int = 0


class SyncedParameters:
    """A parameter gets a *slot* when it first moves, and keeps it. The rules' state goes by slots,
    so a base that is always frozen has none, and adding a parameter shifts no other's.
    """

    def __init__(self, listed: Sequence[Tensor]) -> None:
        #: The widest master copy's bytes a value, to which narrower parameters are widened.
        self.precision = 0
        self.restart(listed)

    def restart(self, listed: Sequence[Tensor]) -> None:
        """While all workers hold the same model."""
        self._entries = [_Entry(each, version=version_of(each)) for each in listed]
        #: By slot, the position among the optimizer's parameters.
        self.positions: list[int] = []
        self._resting = list(range(len(listed)))
        self.wake([at for at, each in enumerate(listed) if not is_frozen(each)] or self._resting)

    @property
    def enrolled(self) -> list[Tensor]:
        return [self._entries[at].tensor for at in self.positions]

    def moving(self) -> list[int]:
        """Slots."""
        return [slot for slot, at in enumerate(self.positions) if self._entries[at].moving]

    def resting(self) -> dict[int, Tensor]:
        """By position."""
        return {at: self._entries[at].tensor for at in self._resting}

    def frozen(self) -> list[int]:
        """Slots."""
        entries = enumerate(self._entries[at] for at in self.positions)
        return [slot for slot, each in entries if not each.trained and is_frozen(each.tensor)]

    def follow(self, listed: Sequence[Tensor]) -> None:
        """The optimizer's parameters, which may have been added to, replaced or reordered."""
        entries = self._entries
        if len(listed) == len(entries) and all(
            a is b.tensor for a, b in zip(listed, entries, strict=True)
        ):
            return
        known, place = (
            {id(e.tensor): e for e in entries},
            {id(e): at for at, e in enumerate(listed)},
        )
        self.positions = [place[id(each)] for each in self.enrolled if id(each) in place]
        self._entries = [known.get(id(e)) or _Entry(e, version=version_of(e)) for e in listed]
        self._resting = [at for at, each in enumerate(self._entries) if not each.moving]

    def look_for_thaw(self, counting: bool = False) -> None:
        """One that is written to before step after step, as an EMA teacher is, moves too."""
        thawed = []
        for at in self._resting:
            entry = self._entries[at]
            if counting:
                before, entry.version = entry.version, version_of(entry.tensor)
                entry.rises = entry.rises + 1 if entry.version != before else 0
            if entry.rises > 2 or not is_frozen(entry.tensor):
                thawed.append(at)
        self.wake(thawed)

    def note_training(self, tensors: Iterable[Tensor] | None) -> None:
        """Lightning freezes one optimizer's parameters while another steps. ``None`` forgets."""
        trained = {id(each) for each in tensors or () if not is_frozen(each)}
        for each in self._entries:
            each.trained = tensors is not None and (each.trained or id(each.tensor) in trained)

    def wake(self, positions: Sequence[int]) -> None:
        if positions:
            slotted = set(self.positions)
            self.positions = self.positions + [at for at in positions if at not in slotted]
            for at in positions:
                self._entries[at].moving = True
            self._resting = [at for at in self._resting if not self._entries[at].moving]

    def adopt(self, positions: Sequence[int], moving: Iterable[int], precision: int) -> None:
        """What the members of a group have agreed on. What this worker has added since stays."""
        agreed, self.precision = set(positions), max(self.precision, precision)
        self.positions = [*positions, *(at for at in self.positions if at not in agreed)]
        self.wake([positions[slot] for slot in moving])

    def put_to_rest(self, slots: Iterable[int]) -> None:
        """All workers have frozen these, and now hold the same values."""
        for at in (self.positions[slot] for slot in slots if slot < len(self.positions)):
            entry = self._entries[at]
            if entry.moving and entry.rises <= 2 and is_frozen(entry.tensor):
                entry.moving, entry.version, entry.rises = False, version_of(entry.tensor), 0
                self._resting.append(at)

    def state(self) -> dict[str, Any] | None:
        """``None`` in the usual case: all move, in the optimizer's order."""
        if not self._resting and self.positions == list(range(len(self._entries))):
            return None
        return {"positions": self.positions, "moving": self.moving()}

    def loaded(self, state: dict[str, Any] | None) -> SyncedParameters:
        """A copy in the given ``state``."""
        other, count = SyncedParameters([]), len(self._entries)
        positions = list(range(count)) if state is None else list(state["positions"])
        if not all(isinstance(at, int) and 0 <= at < count for at in positions):
            raise ValueError(f"the state dict is of an optimizer with over {count} parameters")
        other._entries = [replace(each, moving=False, rises=0) for each in self._entries]
        other.precision, other.positions = self.precision, positions
        other._resting = list(range(count))
        other.wake(positions if state is None else [positions[slot] for slot in state["moving"]])
        return other
