"""The contents of an object on its way to the store, which need not exist all at once."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

Bytes = bytes | memoryview


@dataclass(frozen=True)
class Pieces:
    """``size`` bytes that are made as they are sent. Each call of ``make`` yields them all."""

    size: int
    make: Callable[[], Iterator[Bytes]]

    def __len__(self) -> int:
        return self.size

    def __bytes__(self) -> bytes:
        return b"".join(self.make())


Contents = Bytes | Pieces


def pieces_of(data: Contents, most: int) -> Iterator[Bytes]:
    """Yield the contents in order. What is in memory already is cut into ``most`` bytes each."""
    if isinstance(data, Pieces):
        return data.make()
    return (memoryview(data)[at : at + most] for at in range(0, len(data), most))
