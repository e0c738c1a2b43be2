"""How far a site's part would move the model. The leader leaves out one that is far out of line."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from hsgd.comm.store.soundness import BUFFERS
from hsgd.schedule.numbers import sum_dtype
from hsgd.sites.payload import RankPayload
from hsgd.sites.site import Site
from hsgd.sites.state import SharedState

_ANCHOR, _LONGEST = "anchor", 1e300


def measure(
    site: Site, shared: SharedState, payload: RankPayload, fragment: int | None, step: int
) -> dict[str, Any]:
    """Return the fields of a contribution that describe the part in ``payload``. Collective.

    They are of the decoded values, as the other sites will see them.
    """
    squares = defaultdict[str, float](float)
    for chain, position, box in shared.held.values():
        at = shared.chains.index(chain)
        if not (fragment in (None, at) and box.sends and box.size):
            continue
        values, anchor = payload.values(site.token, box), chain.anchor_of(position)
        squares[str(at)] += _square(values - anchor.cpu() if fragment is None else values)
        squares[_ANCHOR] += _square(anchor)
    for box, before in shared.buffers_with(fragment).items():
        if box.sends and box.size and box.dtype.is_floating_point:
            change = payload.values(site.token, box).to(sum_dtype(box.dtype)) - before.to(
                sum_dtype(box.dtype)
            )
            squares[BUFFERS] += _square(
                change.nan_to_num_(0.0, 0.0, 0.0)
            )  # A mask may be infinite.
    total = defaultdict[str, float](float)
    for of_rank in site.dispatch.gather(squares, step):
        for key, square in of_rank.items():
            total[key] += square
    lengths = {key: math.sqrt(square) for key, square in sorted(total.items())}
    return {"anchor_length": lengths.pop(_ANCHOR, 0.0), "lengths": lengths}


def _square(values: Tensor) -> float:
    length = torch.linalg.vector_norm(values).item()
    return min(length * length, _LONGEST) if math.isfinite(length) else _LONGEST
