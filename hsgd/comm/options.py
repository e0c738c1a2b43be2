"""Settings for how tensors travel between ranks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from hsgd.errors import require_int


@dataclass(frozen=True, kw_only=True)
class TransportOptions:
    """How ``HSGD`` moves tensors. The defaults suit most runs.

    Args:
        algorithm: ``"tiered"`` averages inside groups first, so that one model crosses each slow
            link; ``"flat"`` takes fewer hops, for fast links. ``"auto"`` chooses for each group
            from the speed of its first rounds. Pin one for runs that must repeat bit for bit.
        bucket_bytes: the size of one message. By default it follows the model's size.
        shared_memory: let workers on one Linux machine pass data through memory.
        host: this worker's machine, for ``groups="host"``. By default, its host name.
        collectives: take exact means inside a host or an inner group with torch's stock
            collectives. By default that is so on an accelerator, if the process group has a back
            end made for it.

    >>> TransportOptions(algorithm="tiered").algorithm
    'tiered'
    """

    algorithm: Literal["auto", "tiered", "flat"] = "auto"
    bucket_bytes: int | None = None
    shared_memory: bool = True
    host: str | None = None
    collectives: bool | None = None

    def __post_init__(self) -> None:
        if self.algorithm not in ("auto", "tiered", "flat"):
            raise ValueError(
                f'algorithm must be "auto", "tiered" or "flat", got {self.algorithm!r}'
            )
        if self.bucket_bytes is not None:
            require_int("bucket_bytes", self.bucket_bytes, 1)
        if self.host is not None and not isinstance(self.host, str):
            raise TypeError(f"host must be a string, got {self.host!r}")
        if self.collectives not in (None, True, False):
            raise TypeError(f"collectives must be True, False or None, got {self.collectives!r}")
