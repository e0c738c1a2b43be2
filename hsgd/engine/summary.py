"""Agreeing on which parameters travel, when workers have frozen or thawed different ones."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from typing import NamedTuple

from hsgd.replica.synced import SyncedParameters


class ParameterSummary(NamedTuple):
    """A worker's ``SyncedParameters`` in plain values, and the ``counts`` of its rules' state."""

    positions: list[int]
    counts: list[int]
    precision: int
    #: Slots.
    moving: list[int]
    frozen: list[int]
    #: Whether no worker's slots or state must make way for another's.
    nested: bool = True

    @classmethod
    def of(cls, synced: SyncedParameters, counts: Sequence[int]) -> ParameterSummary:
        return cls(synced.positions, [*counts], synced.precision, synced.moving(), synced.frozen())

    def checksum(self) -> int:
        return zlib.crc32(repr(self).encode())

    @classmethod
    def merged(
        cls, heard: Sequence[ParameterSummary], out_of_data: Sequence[bool]
    ) -> tuple[ParameterSummary, bool]:
        """What all should go by, and whether they do already.

        A parameter moves if it does on any worker, and is frozen if it is on all that train on.
        """
        longest = max(heard, key=lambda each: (len(each.positions), len(each.counts)))
        nested = all(
            own == whole[: len(own)]
            for each in heard
            for own, whole in zip(each[:2], longest[:2], strict=True)
        )
        positions = longest.positions if nested else sorted({p for e in heard for p in e.positions})
        moving = {each.positions[slot] for each in heard for slot in each.moving}
        training = [e for e, finished in zip(heard, out_of_data, strict=True) if not finished]
        merged = cls(
            positions,
            longest.counts,
            max(each.precision for each in heard),
            [slot for slot, at in enumerate(positions) if at in moving],
            sorted(set.intersection(*(set(each.frozen) for each in training or heard))),
            nested,
        )
        return merged, all(each[:4] == merged[:4] for each in heard)
