"""Tracking which parameters take part in rounds, as users freeze, unfreeze and add them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from hsgd._torch import version_of


def is_frozen(tensor: Tensor) -> bool:
    """Return whether this is a parameter that neither requires a gradient nor has one.

    A bare tensor never counts as frozen: whoever gives one to an optimizer sets its gradient by
    hand.
    """
    return not tensor.requires_grad and tensor.grad is None and isinstance(tensor, nn.Parameter)


@dataclass
class _Entry:
    """What is known of one of the optimizer's parameters.

    Attributes:
        moving: whether workers may differ in it, so that it must be synced.
        trained: whether one of several optimizers has trained it since the last step was counted.
        version: while it rests, its count of writes in place when it was last looked at.
        rises: before how many steps in a row that count has risen.
    """

    tensor: Tensor
    moving: bool = False
    trained: bool = False
    version: int = 0
    rises: int = 0


class SyncedParameters:
    """Decides which of the optimizer's parameters are sent in rounds.

    A parameter is *moving* if workers may differ in it. Otherwise it is *resting*, and is not sent.
    Its *position* is its index among the optimizer's parameters. It gets a *slot* when it first
    moves, and keeps that. The levels' state is indexed by slot, so a base model that is always
    frozen has no state, and adding a parameter shifts no other's.

    Attributes:
        positions: the position of the parameter in each slot.
        precision: the bytes per value of the widest master copy, to which rounds widen narrower
            parameters. It is 0 if no master copy is wider than its parameter.
    """

    def __init__(self, listed: Sequence[Tensor]) -> None:
        self.precision = 0
        self.restart(listed)

    def restart(self, listed: Sequence[Tensor]) -> None:
        """Start over, with slots for the parameters that are not frozen, or for all if all are.

        Call it only while all workers hold the same model.
        """
        self._entries = [_Entry(tensor, version=version_of(tensor)) for tensor in listed]
        self.positions: list[int] = []
        self._resting = list(range(len(listed)))
        trained = [at for at, tensor in enumerate(listed) if not is_frozen(tensor)]
        self.wake(trained or self._resting)

    @property
    def enrolled(self) -> list[Tensor]:
        """The parameters that have a slot, in the order of their slots."""
        return [self._entries[at].tensor for at in self.positions]

    def moving(self) -> list[int]:
        """Return the slots of the parameters that rounds must send."""
        return [slot for slot, at in enumerate(self.positions) if self._entries[at].moving]

    def resting(self) -> dict[int, Tensor]:
        """Return the parameters that rounds do not send, by position."""
        return {at: self._entries[at].tensor for at in self._resting}

    def frozen(self) -> list[int]:
        """Return the slots that this worker has frozen, and has not trained in this step."""
        entries = enumerate(self._entries[at] for at in self.positions)
        return [slot for slot, entry in entries if not entry.trained and is_frozen(entry.tensor)]

    def follow(self, listed: Sequence[Tensor]) -> None:
        """Catch up with parameters that were added to the optimizer, replaced or reordered."""
        entries = self._entries
        pairs = zip(listed, entries, strict=True)
        if len(listed) == len(entries) and all(tensor is entry.tensor for tensor, entry in pairs):
            return
        known = {id(entry.tensor): entry for entry in entries}
        position = {id(tensor): at for at, tensor in enumerate(listed)}
        self.positions = [position[id(p)] for p in self.enrolled if id(p) in position]
        self._entries = [known.get(id(p)) or _Entry(p, version=version_of(p)) for p in listed]
        self._resting = [at for at, entry in enumerate(self._entries) if not entry.moving]

    def look_for_thaw(self, counting: bool = False) -> None:
        """Start syncing the resting parameters that are no longer frozen.

        A frozen one that is written to before three steps in a row, as an EMA teacher is, is synced
        too. To count those writes, pass ``counting`` once a step.
        """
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
        """Note that those of ``tensors`` that are not frozen now were trained in this step.

        Lightning freezes one optimizer's parameters while another steps, and those must not count
        as frozen in the round. ``None`` clears the notes at the end of a step.
        """
        trained = {id(tensor) for tensor in tensors or () if not is_frozen(tensor)}
        for entry in self._entries:
            entry.trained = tensors is not None and (entry.trained or id(entry.tensor) in trained)

    def wake(self, positions: Sequence[int]) -> None:
        """Start syncing the parameters at these positions, and give a slot to any that has none."""
        if positions:
            slotted = set(self.positions)
            self.positions = self.positions + [at for at in positions if at not in slotted]
            for at in positions:
                self._entries[at].moving = True
            self._resting = [at for at in self._resting if not self._entries[at].moving]

    def adopt(self, positions: Sequence[int], moving: Iterable[int], precision: int) -> None:
        """Take over the slots that the members of a group have agreed on, and which of them move.

        Parameters that this worker has added since then stay, in the slots after those.
        """
        agreed, self.precision = set(positions), max(self.precision, precision)
        self.positions = [*positions, *(at for at in self.positions if at not in agreed)]
        self.wake([positions[slot] for slot in moving])

    def put_to_rest(self, slots: Iterable[int]) -> None:
        """Stop syncing these slots, which all workers have frozen and now hold the same values in.

        One that this worker has unfrozen meanwhile, or keeps writing to, goes on being synced.
        """
        for at in (self.positions[slot] for slot in slots if slot < len(self.positions)):
            entry = self._entries[at]
            if entry.moving and entry.rises <= 2 and is_frozen(entry.tensor):
                entry.moving, entry.version, entry.rises = False, version_of(entry.tensor), 0
                self._resting.append(at)

    def state(self) -> dict[str, Any] | None:
        """Return what a state dict must keep of this.

        It is ``None`` in the usual case, where all parameters move, in the optimizer's order.
        """
        if not self._resting and self.positions == list(range(len(self._entries))):
            return None
        return {"positions": self.positions, "moving": self.moving()}

    def loaded(self, state: dict[str, Any] | None) -> SyncedParameters:
        """Return a copy that is in the saved ``state``, and leave this one as it is."""
        other, count = SyncedParameters([]), len(self._entries)
        positions = list(range(count)) if state is None else list(state["positions"])
        if not all(isinstance(at, int) and 0 <= at < count for at in positions):
            raise ValueError(f"the state dict is of an optimizer with over {count} parameters")
        other._entries = [replace(entry, moving=False, rises=0) for entry in self._entries]
        other.precision, other.positions = self.precision, positions
        other._resting = list(range(count))
        other.wake(positions if state is None else [positions[slot] for slot in state["moving"]])
        return other
