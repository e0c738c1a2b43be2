"""The state that all sites share: anchors, the outer optimizer's, and the buffers' last mean."""

from __future__ import annotations

import bisect
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hsgd.comm.base import ChunkTask, Form, interleave
from hsgd.comm.store.bucket import Damaged
from hsgd.comm.store.documents import Entry, File, Record
from hsgd.comm.store.store import Store
from hsgd.engine import tasks
from hsgd.engine.fragment import Fragment
from hsgd.engine.tasks import ChunkContext
from hsgd.sites import tensor_io
from hsgd.sites.payload import RoundPayload, frozen_in
from hsgd.sites.tensor_index import TensorIndex
from hsgd.sites.tensor_io import Item, ShardBox, on_cpu

#: A sample has at least so many values, and one for so many bytes of a part.
_LEAST_SAMPLE, _BYTES_FOR_A_SAMPLED_VALUE = 256, 256
_MOST_COPIES = 12


class Held(NamedTuple):
    """A parameter that this rank looks after for its site."""

    fragment: Fragment
    position: int
    place: ShardBox

    @property
    def anchor(self) -> Tensor:
        return self.fragment.anchor_of(self.position)

    @property
    def outer_state(self) -> dict[str, Any]:
        return self.fragment.outer.state_of(self.position) if self.fragment.outer else {}


class Shared:
    def __init__(self, index: TensorIndex, fragments: Sequence[Fragment], leads: bool) -> None:
        """The worker that ``leads`` looks after the buffers."""
        self.fragments, self._atlas = fragments, index
        self.held = [
            [
                Held(each, at, index.place(index.parameters[slot], each.span.dtype))
                for at, slot in enumerate(each.span.tensors)
                if each.plan.held_ranges[at]
            ]
            for each in fragments
        ]
        self._by_name = {each.place.name: each for own in self.held for each in own}
        self.buffer_places = [(index.place(n), rule) for n, rule in index.buffers.items() if leads]
        self.buffers: dict[str, Tensor] = {}

    def turn_of(self, record: Record) -> int | None:
        """The fragment that a record is about; ``None`` for all."""
        return (record.turns - 1) % len(self.fragments) if record.kind == "change" else None

    def places(self, turn: int | None) -> tuple[list[ShardBox], list[tuple[ShardBox, str]]]:
        held = self._by_name.values() if turn is None else self.held[turn]
        return [each.place for each in held], self.buffer_places * self.has_buffers(turn)

    def has_buffers(self, turn: int | None) -> bool:
        return turn in (None, len(self.fragments) - 1)

    def items(self) -> Iterator[Item]:
        """A copy of this rank's share, for a snapshot."""
        for each in self._by_name.values():
            yield Item("anchor", each.place, on_cpu(each.anchor))
            for key, value in each.outer_state.items():
                if _is_like(value, each.place):
                    yield Item(f"outer/{key}", each.place, on_cpu(value))
                    continue
                role = "other" if isinstance(value, Tensor) else "number"
                values = on_cpu(torch.as_tensor(value, dtype=_exact(value)))
                yield Item(
                    f"{role}/{key}",
                    ShardBox.all_of(each.place.name, values.shape, values.dtype),
                    values,
                )
        for place, _ in self.buffer_places:
            yield Item("buffer", place, self.buffers[place.name])

    def load(self, store: Store, files: Sequence[File]) -> None:
        places = {place.name: place for place in (*self.places(None)[0], *dict(self.buffer_places))}

        def size_of(entry: Entry) -> int | None:
            if (place := places.get(entry.tensor)) is None:
                return None
            if entry.role.startswith(("other/", "number/")):
                return tensor_io.raw_bytes(entry, tensor_io.dtype_named(entry.dtype))
            return None if place.overlap(entry) is None else tensor_io.raw_bytes(entry, place.dtype)

        most = _MOST_COPIES * sum(
            math.prod(e.whole) * e.dtype.itemsize + 64 for e in places.values()
        )
        found: dict[str, dict[str, tensor_io.Pieces]] = defaultdict(lambda: defaultdict(list))
        for pieces in tensor_io.download(store, files, size_of, most):
            for entry, values in pieces:
                found[entry.tensor][entry.role].append((entry, values.view(entry.shape)))
        for place, _ in self.buffer_places:
            self.buffers[place.name] = place.assembled(found.pop(place.name, {}).get("buffer", []))
        for fragment, held in zip(self.fragments, self.held, strict=True):
            states = {e.position: _restored(e, found.pop(e.place.name, {})) for e in held}
            if fragment.outer is not None:
                fragment.outer.load_states(states)

    def sample(self, turn: int, count: int) -> list[Item]:
        """Every site takes the outer step itself, and machines may round it differently. So with
        each round, all take a stretch of one site's state, and the stretch moves on.
        """
        fragment, held = self.fragments[turn], [e for e in self.held[turn] if e.place.size]
        if fragment.outer is None or fragment.coding is None or not held:
            return []
        total = sum(each.place.size for each in held)
        size = max(
            int(total * fragment.coding.bytes_each / _BYTES_FOR_A_SAMPLED_VALUE), _LEAST_SAMPLE
        )
        start, items = count % -(-total // size) * size, []
        for each in held:
            place, rows = each.place, (each.place.shape or (1,))[0]
            width = place.size // rows
            low, high = max(start // width, 0), min(-(-(start + size) // width), rows)
            start -= place.size
            if low >= high:
                continue
            region: Any = slice(low, high) if place.shape else ...
            if place.shape:
                corner = place.corner[0] + low, *place.corner[1:]
                place = place._replace(corner=corner, shape=(high - low, *place.shape[1:]))
            items += [Item(role, place, on_cpu(v[region])) for role, v in _vectors(each).items()]
        return items

    def receive(self, record: Record, payload: RoundPayload) -> None:
        """All of a round but its changes."""
        for entry, values in payload.samples():
            held = self._by_name.get(entry.tensor)
            own = held and _vectors(held).get(entry.role)
            if held and own is not None and (regions := held.place.overlap(entry)):
                own[regions[1]] = values[regions[0]].to(own.device)
        turn = self.turn_of(record)
        for place, _ in self.places(turn)[1]:
            self.buffers[place.name] = payload.mean(place)
        for each in self._by_name.values() if turn is None else ():
            each.anchor.copy_(payload.mean(each.place))

    def rule(self, record: Record, payload: RoundPayload, settle: Callable[[], None]) -> tasks.Rule:
        """Takes a round's changes through the engine's rules."""
        turn = self.turn_of(record)
        assert turn is not None
        fragment, frozen = self.fragments[turn], frozen_in(record.parts)
        slots = {at for at in fragment.span.tensors if self._atlas.parameters[at] in frozen}
        still, change_at = (
            fragment.span.parts_of(slots, fragment.plan.assignments),
            self.chunks_of(turn, payload.mean),
        )

        def rule(ctx: ChunkContext) -> ChunkTask[Any]:
            def combine(out: Tensor, onto: bool) -> Tensor:
                return out.add_(change_at(ctx)) if onto else out.copy_(change_at(ctx))

            return tasks.applied(fragment, combine, still.get(ctx.at, ()), settle, ctx)

        return rule

    def replay(self, record: Record, payload: RoundPayload) -> None:
        """A round that this site had no part in."""
        self.receive(record, payload)
        if (turn := self.turn_of(record)) is None:
            return
        fragment = self.fragments[turn]
        waiting = [fragment.outer] if fragment.outer and fragment.outer.waits else []

        def settle() -> None:
            if waiting:
                waiting.pop().settle(fragment.preparer(False, record.round))

        interleave(
            map(self.rule(record, payload, settle), legs_of(fragment, fragment.held)), lambda: None
        )
        settle()

    def chunks_of(
        self, turn: int, whole: Callable[[ShardBox], Tensor]
    ) -> Callable[[ChunkContext], Tensor]:
        """Each chunk lies in one tensor, and they are asked for in order."""
        fragment, latest = self.fragments[turn], dict[int, Tensor]()
        places = {each.position: each.place for each in self.held[turn]}

        def chunk(ctx: ChunkContext) -> Tensor:
            if (at := position_of(fragment, ctx.at)) not in latest:
                latest.clear()
                latest[at] = whole(places[at]).reshape(1, -1).to(fragment.form.device)
            start = ctx.assignment.start - fragment.span.starts[at]
            values = latest[at][:, start : start + ctx.form.size]
            return torch.nn.functional.pad(values, (0, ctx.form.size - values.shape[1]))

        return chunk


def position_of(fragment: Fragment, chunk: int) -> int:
    return bisect.bisect_right(fragment.span.starts, fragment.plan.assignments[chunk].start) - 1


def legs_of(fragment: Fragment, chunks: Collection[int]) -> Iterator[ChunkContext]:
    """For work on held chunks that sends nothing."""

    def empty(rows: int, form: Form) -> Tensor:
        return torch.empty(rows, form.size, dtype=form.dtype, device=form.device)

    for at in chunks:
        assignment = fragment.plan.assignments[at]
        yield ChunkContext(
            at,
            assignment,
            None,
            fragment.form._replace(size=assignment.stop - assignment.start),
            empty,
        )  # type: ignore[arg-type]


def outer_state_in(place: ShardBox, pieces: Mapping[str, tensor_io.Pieces]) -> dict[str, Any]:
    state: dict[str, Any] = {}
    for role, own in pieces.items():
        kind, _, key = role.partition("/")
        if kind == "outer":
            state[key] = place.assembled(own)
        elif kind in ("other", "number"):
            state[key] = own[0][1] if kind == "other" else own[0][1].tolist()
    return state


def _restored(held: Held, pieces: Mapping[str, tensor_io.Pieces]) -> dict[str, Any]:
    """Sets its anchor, and returns its outer state."""
    anchor = held.place.assembled(pieces.get("anchor", []))
    if not anchor.isfinite().all():
        raise Damaged(f"the snapshot's {held.place.name} is not finite")
    held.anchor.copy_(anchor)
    return outer_state_in(held.place, pieces)


def _vectors(held: Held) -> dict[str, Tensor]:
    like = {f"outer/{k}": v for k, v in held.outer_state.items() if _is_like(v, held.place)}
    return {"anchor": held.anchor} | like


def _is_like(value: object, place: ShardBox) -> bool:
    return isinstance(value, Tensor) and (value.shape, value.dtype) == (place.shape, place.dtype)


def _exact(value: object) -> torch.dtype | None:
    return torch.float64 if isinstance(value, float) else None
