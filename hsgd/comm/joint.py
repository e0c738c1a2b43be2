"""Applying a function to whole tensors that are sharded over a worker's ranks, as by FSDP2."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from hsgd.comm.connection import Connection
from hsgd.errors import SyncError
from hsgd.schedule.numbers import Form

#: For each connection, the dimension in which its ranks split a tensor, or None if they do not.
Splits = Sequence[int | None]


def on_wholes(
    change: Callable[[Tensor], None],
    shards: Mapping[int, Tensor],
    splits: Mapping[int, Splits],
    connections: Sequence[Connection],
    step: int,
    depth: int = 0,
) -> None:
    """Gather each tensor on one rank, ``change`` it there, and scatter it back to ``shards``.

    The flat spectrum uses this, since it needs whole matrices. All ranks of the worker must call it
    together, and they take turns to be a tensor's root. ``change`` must not care in which order the
    shards are joined. The function recurses over ``connections``, and ``depth`` is the one at hand.
    """
    if depth == len(connections):
        for whole in shards.values():
            change(whole)
        return
    connection, link = connections[depth], connections[depth].link
    me, ranks = connection.worker, range(connection.workers)
    dims = {key: dim for key in shards if (dim := splits[key][depth]) is not None}
    roots = {key: turn % len(ranks) for turn, key in enumerate(dims)}
    with connection.guard(f"joining shards at step {step}", step, None):
        heard = connection.gather([step, [*dims], [list(shards[key].shape) for key in dims]])
        if any(report[:2] != heard[0][:2] for report in heard):
            raise SyncError(f"the shards of a worker are at different rounds, at step {step}")

        def pass_on(values: Tensor, source: int, target: int, shape: Sequence[int]) -> Tensor:
            form = Form(torch.Size(shape).numel(), values.dtype, values.device)
            if source == target or me not in (source, target):
                return values
            if me == source and form.size:
                link.wait(link.post(values, [target]))
            elif me == target:
                got = link.wait(link.post(expected=[(source, form)])) if form.size else []
                return got[0].view(shape) if got else values.new_empty(shape)
            return values

        shapes = {key: [report[2][at] for report in heard] for at, key in enumerate(dims)}
        joined = {key: shard for key, shard in shards.items() if key not in dims}
        for key, root in roots.items():
            parts = [pass_on(shards[key], rank, root, shapes[key][rank]) for rank in ranks]
            if root == me:
                joined[key] = torch.cat(parts, dims[key])
        on_wholes(change, dict(sorted(joined.items())), splits, connections, step, depth + 1)
        for key, root in roots.items():
            sizes = [shape[dims[key]] for shape in shapes[key]]
            own = joined.pop(key).split(sizes, dims[key]) if root == me else None
            for rank in ranks:
                part = pass_on(own[rank] if own else shards[key], root, rank, shapes[key][rank])
                if rank == me:
                    shards[key].copy_(part)
        link.end_operation()
