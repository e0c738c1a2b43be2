"""How far a site's part would move the model. The leader leaves out one that is far out of line."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.linalg import vector_norm

from hsgd.comm.store.soundness import BUFFERS
from hsgd.schedule.numbers import sum_dtype
from hsgd.sites.format import stretches_of
from hsgd.sites.site import Site
from hsgd.sites.source import Source
from hsgd.sites.state import SharedState

_ANCHOR, _LONGEST = "anchor", 1e300


def measure(
    site: Site, shared: SharedState, part: Source, fragment: int | None, step: int
) -> dict[str, Any]:
    """Return the fields of a contribution that describe this site's ``part``. Collective.

    They are of the decoded values, as the other sites will see them.
    """
    lengths, is_coded = dict[str, Tensor](), shared.formats.of(fragment).is_coded

    def add(key: str, values: Tensor) -> None:
        # A list of small tensors would keep the C heap from reusing each stretch's memory.
        length = vector_norm(values)
        lengths[key] = torch.hypot(lengths[key], length) if key in lengths else length

    for chain, position, box in shared.held.values():
        at, anchor = shared.chains.index(chain), chain.anchor_of(position).view(-1)
        for stretch in stretches_of(box) if fragment in (None, at) and box.sends else ():
            values = part.values(stretch, anchor.device)
            add(str(at), values if is_coded else values - anchor[stretch.part])
            add(_ANCHOR, anchor[stretch.part])
    for box, before in shared.buffers_with(fragment).items():
        for stretch in stretches_of(box) if box.sends and box.dtype.is_floating_point else ():
            change = part.values(stretch).to(sum_dtype(box.dtype)) - before.view(-1)[stretch.part]
            add(BUFFERS, change.nan_to_num_(0.0, 0.0, 0.0))  # A mask may hold infinities.
    total = defaultdict[str, float](float)
    for of_rank in site.dispatch.gather({k: _square(own) for k, own in lengths.items()}, step):
        for key, square in of_rank.items():
            total[key] += square
    found = {key: math.sqrt(square) for key, square in sorted(total.items())}
    return {"anchor_length": found.pop(_ANCHOR, 0.0), "lengths": found}


def _square(length: Tensor) -> float:
    """The host waits for a device once here, and not for each stretch."""
    value = float(length)
    total = value * value  # A power would raise where this gives infinity.
    return min(total, _LONGEST) if math.isfinite(total) else _LONGEST
