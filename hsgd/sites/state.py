"""The state that all sites share: anchors, outer state, and the buffers' last mean."""

from __future__ import annotations

import functools
import math
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from hsgd.comm.store.bucket import Damaged
from hsgd.comm.store.documents import File, Record
from hsgd.comm.store.fetcher import Fetcher
from hsgd.comm.store.store import Store
from hsgd.comm.store.tables import Tables
from hsgd.rules.chain import Chain
from hsgd.rules.spread import means_of_variances
from hsgd.sites import tensor_io
from hsgd.sites.format import (
    RoundFormats,
    bytes_of,
    frozen_in,
    gradient_of,
    has_zeros_in,
    padded,
    stretches_of,
)
from hsgd.sites.payload import RankPayload
from hsgd.sites.regions import covering
from hsgd.sites.tensor_io import MOMENTUM, Item, ShardBox, in_pieces, on_cpu

#: A sample has at least so many values, and one for so many bytes of a part.
_LEAST_SAMPLE, _BYTES_FOR_A_SAMPLED_VALUE = 256, 256


class SharedState:
    """One rank's share of that state, as named boxes of tensors: to snapshot, load and replay.

    A site's chains are its engine's. ``load_mean`` makes chains of its own, and holds everything.

    Args:
        chains: one for each fragment.
        boxes: for each fragment, this rank's box of each of its parameters, held here or not.
        buffers: the values of those that this rank looks after, which rounds overwrite in place.
        rules: each buffer's rule, by name.

    Attributes:
        formats: those of its rounds.
    """

    def __init__(
        self,
        chains: Sequence[Chain],
        boxes: Sequence[Sequence[ShardBox]],
        buffers: Mapping[ShardBox, Tensor],
        rules: Mapping[str, str],
    ) -> None:
        self.chains, self.boxes, self.buffers = chains, boxes, buffers
        self.formats = RoundFormats(
            chains[0].level, boxes, {box: rules[box.name] for box in buffers}
        )
        self.held = {
            own[position].name: (chain, position, own[position])
            for chain, own in zip(chains, boxes, strict=True)
            for position in chain.held
        }

    def fragment_of(self, record: Record) -> int | None:
        """Say which fragment a record is about, or ``None`` if it is about whole models."""
        return self.formats.fragment_of(record)

    def buffers_with(self, fragment: int | None) -> Mapping[ShardBox, Tensor]:
        """Return the buffers that travel with this fragment: they do so once a period."""
        return self.buffers if self.formats.has_buffers(fragment) else {}

    def boxes_in(self, fragment: int | None) -> list[ShardBox]:
        """List what this rank holds of a round of this fragment, or of whole models."""
        chain = None if fragment is None else self.chains[fragment]
        boxes = [box for own, _, box in self.held.values() if chain in (None, own)]
        return [*boxes, *self.buffers_with(fragment)]

    def names_in(self, fragment: int, slots: Collection[int]) -> list[str]:
        """Name the parameters of this fragment that have these slots."""
        pairs = zip(self.chains[fragment].span.tensors, self.boxes[fragment], strict=True)
        return [box.name for slot, box in pairs if slot in slots]

    def bytes_in(self, fragment: int | None) -> int:
        """Count the bytes that those boxes travel in."""
        form = self.formats.of(fragment)
        return sum(form.bytes_before(box, box.size) for box in self.boxes_in(fragment))

    def payload(
        self, fetcher: Fetcher, tables: Tables, fragment: int | None, with_gradients: bool = False
    ) -> RankPayload:
        """Make an empty payload for such a round. Only a contributor needs the gradients."""
        form, device = self.formats.of(fragment), self.chains[0].anchor.device
        held = self.held.items() if not form.is_coded else ()
        anchors = {name: chain.anchor_of(position) for name, (chain, position, _) in held}
        boxes = self.boxes_in(fragment)
        boxes += [gradient_of(box) for box in boxes if with_gradients and box.name in self.held]
        return RankPayload(form, fetcher, tables, boxes, device, anchors)

    def items(self, writer: int = 0, writers: int = 1, most: int = 2**23) -> Iterator[Item]:
        """Copy this rank's part of a writer's share of a snapshot, about ``most`` bytes a box.

        The shares are equal runs of the parameters' rows, so sites of any sharding cut alike.
        """
        everything = [box for boxes in self.boxes for box in boxes]
        total, before = sum(math.prod(box.whole) for box in everything), 0
        bounds = total * writer // writers, total * (writer + 1) // writers
        for box in everything:
            count, size = (box.whole or (1,))[0], math.prod(box.whole)
            ends = (-((before - bound) * count // max(size, 1)) for bound in bounds)
            rows, before = range(*(min(max(end, 0), count) for end in ends)), before + size
            if box.name in self.held and rows:
                yield from _items_of(*self.held[box.name], most, rows, self.formats.is_compact)
        for box, values in self.buffers.items() if writer == 0 else ():
            yield from in_pieces("buffer", box, values, most)

    def is_as_in(self, files: Sequence[File]) -> bool:
        """Whether a snapshot has this rank's very values, by the checksums that it lists."""
        listed = {replace(entry, start=0, stop=0) for file in files for entry in file.entries}
        items = (item for item in self.items() if item.box.size)
        return all(item.entry(0, 0, zlib.crc32(bytes_of(item.values))) in listed for item in items)

    def load(self, store: Store, files: Sequence[File]) -> None:
        """Take up a snapshot. Raises ``Damaged``, and must then be given another."""
        boxes, filling = {box.name: box for box in self.boxes_in(None)}, tensor_io.Filling()
        states: dict[Chain, dict[int, dict[str, Any]]] = {chain: {} for chain in self.chains}
        for entry, values in tensor_io.download_boxes(store, files, boxes):
            box, (kind, _, key) = boxes[entry.tensor], entry.role.partition("/")
            if box in self.buffers:
                filling.copy(entry, values, box, self.buffers[box])
                continue
            chain, position, _ = self.held[box.name]
            state = states[chain].setdefault(position, {})
            if kind == "anchor":
                if not tensor_io.is_finite(values):
                    raise Damaged(f"the snapshot's {box.name} is not finite")
                filling.copy(entry, values, box, chain.anchor_of(position))
            elif kind == "outer":
                if key not in state:
                    state[key] = torch.empty(box.shape, dtype=box.dtype, device="cpu")
                filling.copy(entry, values, box, state[key])
            elif kind in ("other", "number"):
                state.setdefault(key, values if kind == "other" else values.tolist())
        filling.require_whole(
            ("buffer" if e in self.buffers else "anchor", e) for e in boxes.values()
        )
        for chain, own in states.items():
            chain.load_states(own)

    def sample(self, fragment: int, count: int, bytes_each: float) -> list[Item]:
        """Copy the ``count``-th stretch of a fragment's state, to send along with a part.

        Every site takes the outer step itself, and machines may round it differently. So with each
        round, all take a stretch of one site's state, and the stretch moves on.
        """
        chain, boxes = self.chains[fragment], self.boxes[fragment]
        held = [(position, boxes[position]) for position in chain.held if boxes[position].size]
        if not chain.has_outer_step or not held:
            return []
        total = sum(box.size for _, box in held)
        size = max(int(total * bytes_each / _BYTES_FOR_A_SAMPLED_VALUE), _LEAST_SAMPLE)
        stretches = math.ceil(total / size)
        start, items = count % stretches * size, []
        for position, box in held:
            for region in covering(box.shape, start, start + size, size // 4):
                vectors = _vectors(chain, position, box).items()
                items += [Item(role, box.part(region), on_cpu(e[region])) for role, e in vectors]
            start -= box.size
        return items

    def receive(self, record: Record, payload: RankPayload) -> None:
        """Take all of a round but its changes: the sample, the buffers, or the whole models."""
        for entry, values in payload.samples():
            if held := self.held.get(entry.tensor):
                own, regions = _vectors(*held).get(entry.role), held[2].overlap(entry)
                if own is not None and regions:
                    own[regions[1]] = values[regions[0]].to(own.device)
        fragment = self.fragment_of(record)
        whole = dict(self.buffers_with(fragment))
        if fragment is None:
            whole |= {box: chain.anchor_of(at) for chain, at, box in self.held.values()}
        # A site has added to each variance how far its mean was from the run's last one.
        means = self.means_of_variances(fragment) if record.run else {}
        before = {variance: self.buffers[mean].clone() for variance, mean in means.items()}
        for box, values in whole.items():
            for stretch in stretches_of(box):
                own, result = values.view(-1)[stretch.part], payload.mean(stretch)
                own.add_(result) if payload.form.role(box) == "change" else own.copy_(result)
        for variance, mean in means.items():
            self.buffers[variance].sub_((self.buffers[mean] - before[variance]).square()).clamp_(
                min=0
            )
        if fragment is None:
            self._take_edits(payload)

    def means_of_variances(self, fragment: int | None) -> dict[ShardBox, ShardBox]:
        """Find the variances that include the spread between the sites' means, with those means."""
        form = self.formats.of(fragment)
        boxes = {e.name: e for e in self.buffers_with(fragment) if form.rules[e.name] == "mean"}
        pairs = means_of_variances(() if self.formats.has_aggregate else boxes).items()
        return {boxes[v]: boxes[m] for v, m in pairs if boxes[v].shape == boxes[m].shape}

    def replay(self, record: Record, payload: RankPayload) -> None:
        """Take a round that this site had no part in. Collective over a worker's shards."""
        self.receive(record, payload)
        if (fragment := self.fragment_of(record)) is None:
            return
        chain, frozen = self.chains[fragment], frozen_in(record.parts)
        for position in chain.held:
            first = chain.places[position].start
            for stretch in stretches_of(self.boxes[fragment][position]):
                mean = payload.mean(stretch).view(1, -1)
                chain.add_change(
                    slice(first + stretch.start, first + stretch.stop),
                    functools.partial(write_change, mean),
                    frozen=[slice(0, stretch.size)] * (stretch.box.name in frozen),
                    room=functools.partial(torch.empty_like, mean),
                )
        chain.flush(record.round, is_flat=payload.is_flat, has_zeros=has_zeros_in(record.parts))
        self._take_edits(payload)
        self.after_outer_step(fragment)

    def after_outer_step(self, fragment: int) -> None:
        """In a compact run, round the momentum, so that a snapshot holds it exactly in 16 bits."""
        chain = self.chains[fragment]
        for position in chain.held if self.formats.is_compact else ():
            vectors = _vectors(chain, position, self.boxes[fragment][position])
            if (momentum := vectors.get(MOMENTUM)) is not None:
                momentum.copy_(momentum.bfloat16())

    def _take_edits(self, payload: RankPayload) -> None:
        for box, values in payload.edits.items():
            chain, position, _ = self.held[box.name]
            first = chain.places[position].start
            chain.overwrite(
                slice(first, first + box.size), values.flatten().to(chain.anchor.device)
            )


def write_change(change: Tensor, out: Tensor, onto: bool) -> Tensor:
    """With its first argument bound, this is the ``Change`` of values that are combined already."""
    change = change if change.shape == out.shape else padded(change, out.shape[1])
    return out.add_(change) if onto else out.copy_(change)


def _items_of(
    chain: Chain, position: int, box: ShardBox, most: int, rows: range, is_compact: bool
) -> Iterator[Item]:
    for role, vector in (vectors := _vectors(chain, position, box)).items():
        own = vector.bfloat16() if is_compact and role == MOMENTUM else vector
        yield from in_pieces(role, box._replace(dtype=own.dtype), own, most, rows)
    for key, value in chain.state_of(position).items() if 0 in rows else ():
        if f"outer/{key}" not in vectors:
            role = "other" if isinstance(value, Tensor) else "number"
            dtype = torch.float64 if isinstance(value, float) else None
            values = on_cpu(torch.as_tensor(value, dtype=dtype))
            yield Item(
                f"{role}/{key}", ShardBox.all_of(box.name, values.shape, values.dtype), values
            )


def _vectors(chain: Chain, position: int, box: ShardBox) -> dict[str, Tensor]:
    """Find a parameter's anchor, and the outer state that is shaped like it, by role."""
    state = chain.state_of(position).items()
    like = {f"outer/{key}": value for key, value in state if _is_like(value, box)}
    return {"anchor": chain.anchor_of(position)} | like


def _is_like(value: object, box: ShardBox) -> bool:
    return isinstance(value, Tensor) and (value.shape, value.dtype) == (box.shape, box.dtype)
