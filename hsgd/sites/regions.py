"""Choosing regions of a tensor by their size.

Whole rows make the fewest regions. But one row may be most of a tensor, as in position embeddings
of shape (1, tokens, width) or in stacked experts, so a row that is too long is cut in turn.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

#: A slice for each of a tensor's first axes. The other axes are whole.
Region = tuple[slice, ...]


def cut(shape: Sequence[int], rows: range, most: int) -> Iterator[Region]:
    """Divide these ``rows`` into regions of at most ``most`` values, in row-major order."""
    width = math.prod(shape[1:])
    if width <= most:
        for row in rows[:: most // width]:
            yield (slice(row, min(row + most // width, rows.stop)),)
        return
    for row in rows:
        for inner in cut(shape[1:], range(shape[1]), most):
            yield slice(row, row + 1), *inner


def covering(shape: Sequence[int], start: int, stop: int, spare: int) -> Iterator[Region]:
    """Cover the values ``start:stop`` in row-major order, with under ``spare`` more at each end.

    The range may reach past either end of the tensor.
    """
    start, stop, width = max(start, 0), min(stop, math.prod(shape)), math.prod(shape[1:])
    if start >= stop:
        return
    rows = range(start // width, math.ceil(stop / width))
    if not shape:
        yield ()
    elif width <= spare or not (start % width or stop % width):
        yield (slice(rows.start, rows.stop),)
    else:
        for row in rows:
            for inner in covering(shape[1:], start - row * width, stop - row * width, spare):
                yield slice(row, row + 1), *inner
