"""Joining the process group under torchrun, also after a restart."""

from __future__ import annotations

import secrets
import time
from datetime import timedelta

import torch.distributed as dist

from hsgd.comm.background import Overdue, within
from hsgd.errors import SyncError


def init_process_group(
    backend: str | None = None, timeout: timedelta = timedelta(minutes=10)
) -> None:
    """Call ``torch.distributed.init_process_group`` in a way that survives torchrun's restarts.

    torchrun keeps its store across restarts, and gloo would find the dead workers' addresses in it.
    So each attempt agrees on a part of the store that no other has used.
    """
    store, rank, ranks = next(dist.rendezvous("env://", timeout=timeout))
    store.set_timeout(timeout)
    seconds = timeout.total_seconds()
    try:  # a little longer, so that a store that works can name the missing ranks first
        name = within(1.1 * seconds, lambda: _fresh_name(store, rank, ranks, timeout))
    except Overdue:
        raise SyncError(f"the rendezvous store did not answer within {seconds:g} s") from None
    fresh = dist.PrefixStore(name, store)
    dist.init_process_group(backend, store=fresh, rank=rank, world_size=ranks, timeout=timeout)


def _fresh_name(store: dist.Store, rank: int, ranks: int, timeout: timedelta) -> str:
    """Agree on an unused prefix in the store.

    Any fixed key may be left from an earlier attempt. So each rank asks under a random name, and
    rank 0 writes its answer to that name.
    """
    own = f"hsgd/attempt/{secrets.token_hex(8)}"
    if rank:
        store.set(f"hsgd/asking/{rank}", own)
        name = store.get(own).decode()
        store.set(f"{name}/heard/{rank}", "")
        return name
    waiting, deadline = list(range(1, ranks)), time.monotonic() + timeout.total_seconds()
    while waiting := [peer for peer in waiting if not store.check([f"{own}/heard/{peer}"])]:
        if time.monotonic() > deadline:
            raise SyncError(
                f"ranks {waiting[:8]} did not start within {timeout.total_seconds():g} s"
            )
        for key in (f"hsgd/asking/{peer}" for peer in waiting):
            if store.check([key]):
                store.set(store.get(key).decode(), own)
        time.sleep(0.02)
    return own
