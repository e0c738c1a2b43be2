"""Writing this site's share of a snapshot, beside the training and on idle link."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator

import torch

from hsgd.comm.store import naming
from hsgd.comm.store.documents import File, Record, next_round
from hsgd.comm.store.spool import Spool
from hsgd.errors import SyncError
from hsgd.sites import tensor_io
from hsgd.sites.format import bytes_of
from hsgd.sites.site import Site
from hsgd.sites.state import SharedState
from hsgd.sites.tensor_io import Item
from hsgd.sites.uplink import LEAST_SNAPSHOT_BYTES

#: On a slow link, a share is cut into about so many boxes, to fit the gaps between parts.
_BOXES_IN_A_SHARE = 256


def write_share(site: Site, shared: SharedState, record: Record) -> None:
    """Set this rank's part of the state after this record aside, and upload it later. Local.

    The ranks must not wait for each other in the background. So each leaves a list of its files in
    the store, from which the first makes the site's share.
    """
    store, folder = site.store, naming.folder("data", next_round(record))
    prefix, writers = site.prefix(folder, "state"), record.writers
    size = sum(chain.anchor.nbytes * (2 if chain.outer else 1) for chain in shared.chains)
    most, size = 2**23, size // len(writers)
    if site.uplink.speed:
        most = min(max(size // _BOXES_IN_A_SHARE, LEAST_SNAPSHOT_BYTES), most)
    items = _spooled(shared.items(writers.index(site.settings.name), len(writers), most), size)

    def upload() -> list[File]:
        return tensor_io.upload(store, f"{prefix}.{site.rank}", items, site.uplink.room)

    def of_all_ranks() -> list[File]:
        started = time.monotonic()
        files, began = upload(), time.monotonic()
        for rank in range(1, site.ranks):
            while (theirs := store.read(f"{prefix}.{rank}.json", list[File])) is None:
                # That rank may have more to upload than this one had.
                if (waited := time.monotonic() - began) > store.timeout + 2 * (began - started):
                    raise SyncError(f"rank {rank} has not written its share")
                store.pause(waited, 5.0)
            files += theirs
        return files

    def of_this_rank() -> None:
        with contextlib.suppress(SyncError):  # The first rank will report it.
            store.write(f"{prefix}.{site.rank}.json", upload())

    if site.member is None:
        store.clock.spawn(of_this_rank)
    else:
        kept_rounds = (site.settings.stale_after + 1) * len(shared.chains)
        site.member.publish(record, of_all_ranks, kept_rounds)


def _spooled(items: Iterator[Item], expected: int) -> Iterator[Item]:
    """Copy all items now, since the next round will change the state, and give them back later."""
    spool = Spool(expected)
    places = [
        (item.role, item.box, spool.append(bytes_of(item.values)), item.values.nbytes)
        for item in items
        if item.box.sends and item.box.size
    ]

    def read_back() -> Iterator[Item]:
        for role, box, start, size in places:
            spool.read_into(start, memoryview(data := bytearray(size)))
            yield Item(role, box, torch.frombuffer(data, dtype=box.dtype).view(box.shape))

    return read_back()
