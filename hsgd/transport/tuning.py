"""Choosing between the tiered and the flat all-reduce from the speed of a group's first rounds."""

from __future__ import annotations

from dataclasses import dataclass, field

from hsgd.transport.routes import MAX_FAN_IN, Node

#: Below this many bytes a second the link is the limit, and the flat algorithm only sends more.
_FAST_LINK = 150e6


@dataclass
class AlgorithmChoice:
    """Two tiered rounds measure the link. If it is fast, the third tries flat; the faster stays.

    Only the group's first worker measures. The others read its choice from each round's header.
    """

    flat: bool = False
    settled: bool = False
    _speeds: list[float] = field(default_factory=list)

    @classmethod
    def start(cls, tree: Node, requested: str) -> AlgorithmChoice:
        if requested != "auto":
            return cls(flat=requested == "flat", settled=True)
        if tree.height <= 1:  # the two are the same
            return cls(flat=True, settled=True)
        return cls(settled=len(tree.workers) > 2 * MAX_FAN_IN)

    @property
    def name(self) -> str:
        return "flat" if self.flat else "tiered"

    def record(self, bytes_per_second: float) -> None:
        if self.settled:
            return
        if self.flat:
            self.flat, self.settled = bytes_per_second > max(self._speeds), True
            return
        self._speeds.append(bytes_per_second)
        if len(self._speeds) == 2:
            self.flat = max(self._speeds) > _FAST_LINK
            self.settled = not self.flat
