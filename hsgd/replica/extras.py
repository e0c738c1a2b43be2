"""What a round carries besides parameters: buffers, and the inner optimizer's moments.

Of a level's options, only ``aggregate`` applies to these. Their names are stored with a round in
flight. A buffer's name begins with its rule, and a moment's is "state/<slot>/<key>".
"""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from hsgd.replica.base import Replicas
from hsgd.replica.chunks import Rows
from hsgd.replica.payload import RULES, Payload

#: This is a tensor with a leading axis of local workers, or a mapping from row number to row.
Stacked = Tensor | Mapping[int, Tensor]


def moments(replicas: Replicas, rows: Rows) -> dict[str, Stacked]:
    """Return by name the optimizer moments that all of these local workers have."""
    if len(replicas.learners()) == 1:
        return dict(replicas.moments(0))
    held = {row: replicas.moments(row) for row in rows.rows}
    names = set.intersection(*map(set, held.values()))
    return {name: {row: held[row][name] for row in rows.rows} for name in names}


def parameter_of(name: str) -> int | None:
    """Return the slot of the parameter that a moment belongs to, or ``None`` for a buffer."""
    return int(name.split("/")[1]) if name.startswith("state/") else None


def read(stacked: Stacked, rows: Rows) -> Tensor:
    """Return these rows as one tensor. It may be a copy, so ``write`` back what is changed."""
    if isinstance(stacked, Tensor):
        return rows.of(stacked)
    return torch.cat([stacked[row] for row in rows.rows])


def write(stacked: Stacked, rows: Rows, values: Tensor) -> None:
    """Write ``values`` to these rows."""
    if isinstance(stacked, Tensor):
        rows.put(stacked, values)
    else:
        for row, own in zip(rows.rows, values.split(1), strict=True):
            stacked[row].copy_(own)


def as_payload(tensors: Mapping[str, Tensor]) -> Payload:
    """Sort named buffers and moments into a ``Payload`` by their rules. Moments get the mean."""
    payload = Payload()
    for name, tensor in tensors.items():
        rule = name.partition("/")[0]
        getattr(payload, rule if rule in RULES else "mean").append(tensor)
    return payload
