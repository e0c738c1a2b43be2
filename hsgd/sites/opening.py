"""From a job's communicator to the ``Site`` that it is."""

from __future__ import annotations

import torch.distributed as dist

from hsgd.comm.base import Communicator
from hsgd.comm.connection import Connection
from hsgd.comm.control_group import ControlGroup
from hsgd.comm.handshake import on_all
from hsgd.engine.context import Context
from hsgd.errors import SyncError
from hsgd.sites.dispatch import LeaderDispatch
from hsgd.sites.settings import Sites, open_store
from hsgd.sites.site import Site

#: The first rank may wait for the store, and then for a quorum, before the others hear from it.
_TIMEOUTS = 3


def open_site(settings: Sites, context: Context, workers: dist.ProcessGroup | None) -> Site:
    """Collective over all the job's ranks."""
    comm: Communicator = context.comm
    shards, limit = context.replicas.shard_groups(), _TIMEOUTS * context.timeout
    groups = [workers, *shards] if workers is not None and workers.size() > 1 else shards
    place = [comm.local_workers[0], *(each.rank() for each in shards)]
    dispatch = LeaderDispatch(ControlGroup([Connection(each, limit) for each in groups], place))
    store, _ = on_all(
        lambda: open_store(settings.store, settings.store_options, context.timeout.total_seconds()),
        lambda report: dispatch.gather(report, 0),
        lambda rank, reason: SyncError(f"rank {rank}: {reason}", step=0),
        lambda _: None,
    )
    return Site(settings, store, dispatch, sum(comm.weights))
