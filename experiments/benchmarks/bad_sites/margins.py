"""How close the parts of a run came to being left out."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from msgspec.structs import replace

from hsgd.comm.store.documents import Contribution, Record
from hsgd.comm.store.soundness import judge


def closest_to_the_limit(records: Sequence[Record]) -> float:
    """Return the largest length of any part, as a share of that at which it would be left out."""
    return max(
        (
            1 / _room(last, record.parts, part)
            for last, record in itertools.pairwise([None, *records])
            if record is not None and len(record.parts) > 1
            for part in record.parts
        ),
        default=0.0,
    )


def _room(last: Record | None, parts: Sequence[Contribution], own: Contribution) -> float:
    """Find by bisection how many times as long the guard would have let this part be."""
    low, high = 1.0, 1e12
    while high > 1.01 * low:
        factor = math.sqrt(low * high)
        longer = replace(own, lengths={key: factor * e for key, e in own.lengths.items()})
        tried = [longer if part is own else part for part in parts]
        is_left_out = own.site in judge(last, tried, trusted=(), has_company=True).faults
        low, high = (low, factor) if is_left_out else (factor, high)
    return low
