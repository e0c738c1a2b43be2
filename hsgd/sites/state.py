"""The state that all sites share: anchors, outer state, and the buffers' last mean."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from hsgd.comm.store.bucket import Damaged
from hsgd.comm.store.documents import File, Record
from hsgd.comm.store.store import Store
from hsgd.rules.aggregate import aggregate_of
from hsgd.rules.chain import Chain
from hsgd.sites import tensor_io
from hsgd.sites.payload import RankPayload, frozen_in, padded
from hsgd.sites.tensor_io import ByRole, Item, ShardBox, on_cpu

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
    """

    def __init__(
        self,
        chains: Sequence[Chain],
        boxes: Sequence[Sequence[ShardBox]],
        buffers: Mapping[ShardBox, Tensor],
        rules: Mapping[str, str],
    ) -> None:
        self.chains, self.boxes, self.buffers, self._rules = chains, boxes, buffers, rules
        self.held = {
            own[position].name: (chain, position, own[position])
            for chain, own in zip(chains, boxes, strict=True)
            for position in chain.held
        }

    def fragment_of(self, record: Record) -> int | None:
        """Say which fragment a record is about, or ``None`` if it is about whole models."""
        return (record.turns - 1) % len(self.chains) if record.kind == "change" else None

    def buffers_with(self, fragment: int | None) -> Mapping[ShardBox, Tensor]:
        """Return the buffers that travel with this fragment: they do so once a period."""
        return self.buffers if fragment in (None, len(self.chains) - 1) else {}

    def payload(self, store: Store, fragment: int | None) -> RankPayload:
        """Make an empty payload for a round of this fragment, or of whole models."""
        chain = None if fragment is None else self.chains[fragment]
        boxes = [box for own, _, box in self.held.values() if chain in (None, own)]
        buffers = {box: self._rules[box.name] for box in self.buffers_with(fragment)}
        anchors = {name: own.anchor_of(at) for name, (own, at, _) in self.held.items() if not chain}
        aggregate = aggregate_of(self.chains[0].level)
        return RankPayload(store, chain, boxes, buffers, aggregate, anchors)

    def items(self) -> Iterator[Item]:
        """Copy this rank's share, for a snapshot."""
        for chain, position, box in self.held.values():
            yield Item("anchor", box, on_cpu(chain.anchor_of(position)))
            for key, value in chain.state_of(position).items():
                if _is_like(value, box):
                    yield Item(f"outer/{key}", box, on_cpu(value))
                    continue
                role = "other" if isinstance(value, Tensor) else "number"
                dtype = torch.float64 if isinstance(value, float) else None
                values = on_cpu(torch.as_tensor(value, dtype=dtype))
                yield Item(
                    f"{role}/{key}", ShardBox.all_of(box.name, values.shape, values.dtype), values
                )
        for box, values in self.buffers.items():
            yield Item("buffer", box, values.clone())

    def load(self, store: Store, files: Sequence[File]) -> None:
        """Take up a snapshot. Raises ``Damaged``, and must then be given another."""
        boxes = {box.name: box for box in (*(box for *_, box in self.held.values()), *self.buffers)}
        states: dict[Chain, dict[int, dict[str, Any]]] = {chain: {} for chain in self.chains}
        for name, by_role in tensor_io.download_boxes(store, files, boxes):
            if name not in self.held:
                self.buffers[boxes[name]].copy_(boxes[name].assembled(by_role["buffer"]))
                continue
            chain, position, box = self.held[name]
            if not (anchor := box.assembled(by_role["anchor"])).isfinite().all():
                raise Damaged(f"the snapshot's {name} is not finite")
            chain.anchor_of(position).copy_(anchor)
            states[chain][position] = _outer_state(box, by_role)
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
            rows = (box.shape or (1,))[0]
            width = box.size // rows
            low, high = max(start // width, 0), min(math.ceil((start + size) / width), rows)
            start -= box.size
            if low >= high:
                continue
            vectors = _vectors(chain, position, box)
            if box.shape:
                corner = box.corner[0] + low, *box.corner[1:]
                box = box._replace(corner=corner, shape=(high - low, *box.shape[1:]))
                vectors = {role: vector[low:high] for role, vector in vectors.items()}
            items += [Item(role, box, on_cpu(vector)) for role, vector in vectors.items()]
        return items

    def receive(self, record: Record, payload: RankPayload) -> None:
        """Take all of a round but its changes: the sample, the buffers, or the whole models."""
        for entry, values in payload.samples():
            if held := self.held.get(entry.tensor):
                own, regions = _vectors(*held).get(entry.role), held[2].overlap(entry)
                if own is not None and regions:
                    own[regions[1]] = values[regions[0]].to(own.device)
        fragment = self.fragment_of(record)
        for box, values in self.buffers_with(fragment).items():
            values.copy_(payload.mean(box))
        for chain, position, box in self.held.values() if fragment is None else ():
            chain.anchor_of(position).copy_(payload.mean(box))

    def replay(self, record: Record, payload: RankPayload) -> None:
        """Take a round that this site had no part in. Collective over a worker's shards."""
        self.receive(record, payload)
        if (fragment := self.fragment_of(record)) is None:
            return
        chain, frozen = self.chains[fragment], frozen_in(record.parts)
        for position in chain.held:
            if (box := self.boxes[fragment][position]).size:
                mean = payload.mean(box).reshape(1, -1).to(chain.anchor.device)
                chain.add_change(
                    chain.places[position],
                    functools.partial(write_change, mean),
                    frozen=[slice(0, box.size)] * (box.name in frozen),
                    room=functools.partial(torch.empty_like, mean),
                )
        chain.flush(record.round)


def write_change(change: Tensor, out: Tensor, onto: bool) -> Tensor:
    """With its first argument bound, this is the ``Change`` of values that are combined already."""
    change = change if change.shape == out.shape else padded(change, out.shape[1])
    return out.add_(change) if onto else out.copy_(change)


def _outer_state(box: ShardBox, by_role: ByRole) -> dict[str, Any]:
    state: dict[str, Any] = {}
    for role, boxes in by_role.items():
        kind, _, key = role.partition("/")
        if kind == "outer":
            state[key] = box.assembled(boxes)
        elif kind in ("other", "number"):
            values = boxes[0][1].view(boxes[0][0].shape)
            state[key] = values if kind == "other" else values.tolist()
    return state


def _vectors(chain: Chain, position: int, box: ShardBox) -> dict[str, Tensor]:
    """Find a parameter's anchor, and the outer state that is shaped like it, by role."""
    state = chain.state_of(position).items()
    like = {f"outer/{key}": value for key, value in state if _is_like(value, box)}
    return {"anchor": chain.anchor_of(position)} | like


def _is_like(value: object, box: ShardBox) -> bool:
    return isinstance(value, Tensor) and (value.shape, value.dtype) == (box.shape, box.dtype)
