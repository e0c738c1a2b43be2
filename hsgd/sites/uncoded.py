"""Means of tensors that sites send as they are, beside their parts. Each site fetches them all."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from hsgd.comm.store.bucket import Damaged
from hsgd.comm.store.documents import Contribution, File
from hsgd.comm.store.store import Store
from hsgd.comm.store.totals import shares_of
from hsgd.rules.mean import MEAN_WITH_INFINITIES
from hsgd.sites import tensor_io
from hsgd.sites.tensor_io import ShardBox

ROLE = "values"


def items_of(tensors: Mapping[ShardBox, Tensor]) -> Iterable[tensor_io.Item]:
    """Copy these boxes' values to the host, a few rows at a time."""
    for box, values in tensors.items():
        yield from tensor_io.in_pieces(ROLE, box, values.reshape(box.shape))


def mean_of(
    store: Store, sent: Sequence[tuple[float, Sequence[File]]], boxes: Iterable[ShardBox]
) -> dict[ShardBox, Tensor]:
    """Take each box's mean over the (weight, files) that have its tensor. Raises ``Damaged``.

    A box of integers takes the first one's values.
    """
    means, totals, boxes = dict[ShardBox, Tensor](), dict[ShardBox, float](), [*boxes]
    for weight, files in sent:
        names = {entry.tensor for file in files for entry in file.entries}
        own = {
            e: torch.empty(e.shape, dtype=e.dtype, device="cpu") for e in boxes if e.name in names
        }
        tensor_io.fill(store, files, ROLE, own)
        for box, values in own.items():
            totals[box] = totals.get(box, 0.0) + weight
            if box not in means:
                means[box] = values
            elif values.is_floating_point() and weight:
                share = weight / totals[box]
                means[box] = MEAN_WITH_INFINITIES.of([means[box], values], [1 - share, share])
    return means


def edits_in(
    store: Store, parts: Sequence[Contribution], boxes: Iterable[ShardBox]
) -> dict[ShardBox, Tensor]:
    """Take the mean of what these parts' sites have edited. Raises ``Damaged``."""
    if not any(part.edits for part in parts):
        return {}
    sent = [(share, part.edits) for share, part in zip(shares_of(parts), parts, strict=True)]
    means = mean_of(store, sent, boxes)
    for box in (box for box, values in means.items() if not tensor_io.is_finite(values)):
        raise Damaged(f"the edited {box.name} is not finite")
    return means
