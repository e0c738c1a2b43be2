"""Agreeing on which parameters are synced, when workers have frozen or thawed different ones."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from typing import NamedTuple

from hsgd.replica.synced import SyncedParameters


class ParameterSummary(NamedTuple):
    """A worker's ``SyncedParameters`` in plain values, which members compare at a handshake.

    Attributes:
        positions: by slot, each parameter's position in the optimizer.
        counts: how many slots the rules' state had at first, and after each addition.
        precision: the bytes a value of the widest master copy.
        moving: the slots in which workers may differ.
        frozen: the slots that the user has frozen.
        nested: in a merged summary, whether every worker can keep its slots and its state.
        edited: the slots that this round is to send as they are.
        has_zeros: see ``Fragment``.
    """

    positions: list[int]
    counts: list[int]
    precision: int
    moving: list[int]
    frozen: list[int]
    nested: bool = True
    edited: Sequence[int] = ()
    has_zeros: bool = False

    @classmethod
    def of(cls, synced: SyncedParameters, counts: Sequence[int]) -> ParameterSummary:
        """Summarise this worker's parameters."""
        return cls(synced.positions, [*counts], synced.precision, synced.moving(), synced.frozen())

    def checksum(self) -> int:
        """A header carries this, so the whole summary travels only if two of them differ."""
        return zlib.crc32(repr(self).encode())

    @classmethod
    def merged(
        cls, summaries: Sequence[ParameterSummary], out_of_data: Sequence[bool]
    ) -> tuple[ParameterSummary, bool]:
        """Return what all should go by, and whether they do already.

        A parameter moves if it does on any worker, and is frozen if it is on all that train on.
        """
        longest = max(summaries, key=lambda own: (len(own.positions), len(own.counts)))
        nested = all(
            own.positions == longest.positions[: len(own.positions)]
            and own.counts == longest.counts[: len(own.counts)]
            for own in summaries
        )
        every = {position for own in summaries for position in own.positions}
        positions = longest.positions if nested else sorted(every)
        moving = {own.positions[slot] for own in summaries for slot in own.moving}
        training = [own for own, done in zip(summaries, out_of_data, strict=True) if not done]
        merged = cls(
            positions,
            longest.counts,
            max(own.precision for own in summaries),
            [slot for slot, position in enumerate(positions) if position in moving],
            sorted(set.intersection(*(set(own.frozen) for own in training or summaries))),
            nested,
            sorted({slot for own in summaries for slot in own.edited}),
            any(own.has_zeros for own in summaries),
        )
        return merged, all(own[:4] == merged[:4] for own in summaries)
