"""Putting this rank's share of its site's part together, from what the engine hands over."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import msgspec
from torch import Tensor

from hsgd.comm.base import ChunkAssignment
from hsgd.comm.exchange import Gradient
from hsgd.comm.store import naming
from hsgd.comm.store.documents import File
from hsgd.sites import uncoded
from hsgd.sites.chunks import write_coded, write_model
from hsgd.sites.flights import Flight
from hsgd.sites.own_part import OwnPart
from hsgd.sites.site import Site, all_files
from hsgd.sites.state import SharedState
from hsgd.sites.transfer import Precedent, Transfer

Coded = Iterable[tuple[ChunkAssignment, Tensor]]


class PartWriter:
    """Makes each round's ``Transfer``, with this rank's values written into it. Local.

    Args:
        buffer_keys: by a buffer's name, its key in what the engine hands over.
    """

    def __init__(self, site: Site, shared: SharedState, buffer_keys: Mapping[str, str]) -> None:
        self._site, self._shared, self._buffer_keys = site, shared, buffer_keys
        self._precedents = [Precedent() for _ in shared.chains]
        self._discarded = 0

    def change(
        self,
        flight: Flight,
        coded: Coded | None,
        buffers: Mapping[str, Tensor],
        has_sample: bool,
        gradient: Gradient | None,
    ) -> Transfer:
        """Write a fragment's ``coded`` chunks. A site that abstains has none."""
        shared, fragment, sample = self._shared, flight.fragment, []
        if has_sample:
            held = sum(box.size for box in shared.boxes_in(fragment))
            bytes_each = shared.bytes_in(fragment) / max(held, 1)
            sample = shared.sample(fragment, flight.turns // len(shared.chains), bytes_each)
        name = f"change-{self._discarded}" if self._discarded else "change"
        precedent = self._precedents[fragment]
        transfer = Transfer(
            self._site,
            shared,
            flight.round,
            name,
            fragment,
            precedent,
            sample,
            gradient is not None,
        )
        if coded is not None:
            write_coded(shared, fragment, coded, transfer.part)
            self._write_buffers(transfer.part, fragment, buffers)
        if gradient is not None:
            write_coded(shared, fragment, gradient.coded, transfer.part, is_gradient=True)
        return transfer

    def model(
        self, round_: int, model: Sequence[Tensor], buffers: Mapping[str, Tensor]
    ) -> Transfer:
        """Write the whole model, for the run's end."""
        transfer = Transfer(self._site, self._shared, round_, "model", None, Precedent())
        write_model(self._shared, model, transfer.part)
        self._write_buffers(transfer.part, None, buffers)
        return transfer

    def discard(self, transfer: Transfer) -> None:
        """Give up a part that was sent ahead. Others may have fetched it, so its keys are spent."""
        transfer.payload.fetcher.stop_expecting()
        self._discarded += 1

    def take_buffers(self, fragment: int, buffers: Mapping[str, Tensor]) -> None:
        """Overwrite the engine's buffers with the run's, if they travel with this fragment."""
        for box, values in self._shared.buffers_with(fragment).items():
            buffers[self._buffer_keys[box.name]][0] = values

    def _write_buffers(
        self, part: OwnPart, fragment: int | None, buffers: Mapping[str, Tensor]
    ) -> None:
        shared, keys = self._shared, self._buffer_keys
        means = shared.means_of_variances(fragment)
        for box in (box for box in shared.buffers_with(fragment) if box.size):
            values = buffers[keys[box.name]][0]
            if (mean := means.get(box)) is not None:
                moved = buffers[keys[mean.name]][0].cpu() - shared.buffers[mean]
                values = values.cpu() + moved.square().to(values.dtype)
            part.write(box, values)


def upload_edits(
    site: Site,
    shared: SharedState,
    round_: int,
    step: int,
    edited: Collection[int],
    values_of: Callable[[int], Tensor],
) -> list[File]:
    """Upload the parameters whose slots any of the site's ranks has ``edited``. Collective."""
    if not (slots := sorted(set().union(*site.dispatch.gather([*edited], step)))):
        return []
    boxes = [box for own in shared.boxes for box in own]
    own = (slot for slot in slots if boxes[slot].name in shared.held)
    held = {boxes[slot]: values_of(slot).to(boxes[slot].dtype) for slot in own}
    with site.leaving_on_error(step), site.uplink.busy():
        files = site.upload(naming.folder("data", round_), f"edits-{step}", uncoded.items_of(held))
    return all_files(msgspec.convert(site.dispatch.gather(files, step), list[list[File]]))
