"""The mean across sites of a module that no round reaches, such as an EMA copy.

Sites that call for it after the same round meet in that round's folder. Each announces itself, and
then names its files. The first that has waited long enough lists whose count, so all get one mean.
"""

from __future__ import annotations

import logging
import zlib
from collections import Counter
from collections.abc import Collection, Mapping

import msgspec
from torch import Tensor

from hsgd._torch import corner_of
from hsgd.comm.store import naming
from hsgd.comm.store.documents import Copy, File, Record, next_round
from hsgd.comm.store.presence import PeerTable
from hsgd.errors import SyncError
from hsgd.replica.tensors import as_real, is_dtensor, local_view
from hsgd.rules.spread import Spread
from hsgd.sites import uncoded
from hsgd.sites.site import Site, all_files
from hsgd.sites.tensor_io import ShardBox

_log = logging.getLogger("hsgd")


class Copies:
    """Takes such means for a site of this ``weight``. Only the first worker's ranks ``work``."""

    def __init__(self, site: Site, weight: float, works: bool) -> None:
        self._site, self._weight, self._works = site, weight, works
        self._calls: Counter[str] = Counter()

    def average(
        self,
        step: int,
        last: Record | None,
        tensors: Mapping[str, Tensor],
        averaged: Collection[str],
    ) -> None:
        """Do as ``ElasticExchange.average``, with the sites of the ``last`` round. Collective."""
        site, forms = self._site, [(*each.shape, each.dtype) for each in tensors.values()]
        folder = naming.folder("data", next_round(last))
        self._calls[name := f"{folder}/copy-{zlib.crc32(repr(forms).encode()):x}"] += 1
        name = f"{name}-{self._calls[name]}"
        boxes = {
            _box(str(at), each): as_real(local_view(each))
            for at, each in enumerate(tensors.values())
        }
        kept = {box for box, key in zip(boxes, tensors, strict=True) if key not in averaged}
        spread = Spread({key: local_view(tensors[key])[None] for key in tensors if key in averaged})
        for at, moments in enumerate(spread.payload.mean):
            boxes[_box(f"spread {at}", moments)] = moments

        def upload() -> list[File]:
            items = uncoded.items_of(boxes if self._works else {})
            return site.upload(folder, name.rpartition("/")[2], items)

        def fetch(copies: list[Copy]) -> None:
            sent, own = [(e.weight, e.files or []) for e in copies], boxes if self._works else {}
            means = uncoded.mean_of(site.store, sent, own.keys() - kept)
            for box, values in (
                means | uncoded.mean_of(site.store, sent[:1], own.keys() & kept)
            ).items():
                boxes[box].copy_(values)
            spread.add_to_variances()

        def lead(_: object) -> None:
            key = f"{name}.{site.settings.name}.json"
            site.store.write(key, Copy(self._weight))
            site.store.write(key, Copy(self._weight, all_files(site.dispatch.on_all(upload))))
            site.dispatch.on_all(fetch, self._agreed(name, last))

        site.run(step, lead, None, [upload, fetch])

    def _agreed(self, name: str, last: Record | None) -> list[Copy]:
        """Wait for a live site that has announced itself, and a grace for any other."""
        site, store, grace = self._site, self._site.store, self._site.settings.grace.total_seconds()
        peers, began, me = PeerTable(store, site.run_id), store.clock.now(), site.settings.name
        expected = (
            {me, *(part.site for part in last.parts), *(last.candidates or ())} if last else {me}
        )
        while (agreed := store.read(f"{name}.json", list[Copy])) is None:
            peers.look()
            waited = store.clock.now() - began
            if waited > 2 * store.timeout:
                raise SyncError(f"the store neither takes {name}.json nor shows one")
            found = {e: store.read(f"{name}.{e}.json", Copy) for e in sorted(expected)}
            ready = {e: copy for e, copy in found.items() if copy and copy.files is not None}
            lacking = sorted(found.keys() - ready.keys())
            limits = {e: store.timeout if found[e] else grace for e in lacking}
            if all(waited > limits[e] or peers.is_gone(e, grace) for e in lacking):
                if lacking:
                    _log.warning("the mean of a module lacks the sites %s", ", ".join(lacking))
                store.create(f"{name}.json", msgspec.json.encode([*ready.values()]))
            site.dispatch.keep_awake()
            store.pause(waited, 1.0)
        return agreed


def _box(name: str, tensor: Tensor) -> ShardBox:
    local, pair = as_real(local_view(tensor)), (2,) * tensor.is_complex()
    corner = corner_of(tensor) if is_dtensor(tensor) else (0,) * tensor.dim()
    return ShardBox(
        name, (*tensor.shape, *pair), corner + (0,) * len(pair), (*local.shape,), local.dtype
    )
