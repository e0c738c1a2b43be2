"""One round's tensors on one rank: its own part, the others' that it needs, and their mean."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from hsgd.comm.store.bucket import Damaged
from hsgd.comm.store.documents import Contribution, Entry, File, Record
from hsgd.comm.store.store import Store
from hsgd.replica.span import Span
from hsgd.rules.coding import Coding
from hsgd.schedule.level import Level
from hsgd.sites import tensor_io
from hsgd.sites.tensor_io import Item, Pieces, ShardBox

#: A part's own values, and a sample of the anchor and of each of an outer optimizer's vectors.
_MOST_COPIES = 12


class Codings:
    """For a box of any size."""

    def __init__(self, level: Level) -> None:
        self.level, self._known = level, dict[object, tuple[Coding, int]]()

    def of(self, size: int, dtype: torch.dtype) -> tuple[Coding, int]:
        """With the size that is padded to whole blocks."""
        if (size, dtype) not in self._known:
            span = Span([torch.empty(1, size, dtype=dtype, device="meta")], range(1))
            coding = Coding(self.level, span, [(0, span.size)], torch.device("cpu"))
            self._known[size, dtype] = coding, span.size
        return self._known[size, dtype]


class RoundPayload:
    """All of it is on the CPU, in plain products and sums, which round alike on any machine."""

    def __init__(
        self,
        store: Store,
        codings: Codings,
        kind: str,
        parameters: Sequence[ShardBox],
        buffers: Sequence[tuple[ShardBox, str]],
    ) -> None:
        """The ``parameters`` that this rank holds, and the ``buffers`` with their rules."""
        self._store, self._codings, self.kind = store, codings, kind
        self._rules = {place.name: rule for place, rule in buffers}
        self._places = {each.name: each for each in (*parameters, *(p for p, _ in buffers))}
        #: By source, which is a part's token or a closer's name; and then by role and tensor.
        self._held: dict[str, dict[tuple[str, str], Pieces]] = {}
        self._shares: dict[str, float] = {}

    def hold(self, source: str, items: Sequence[Item]) -> None:
        self._held[source] = {(e.role, e.place.name): [(e.entry(), e.values)] for e in items}

    def fetch(self, source: str, files: Sequence[File]) -> None:
        if source not in self._held:
            whole = sum(math.prod(e.whole) * e.dtype.itemsize + 512 for e in self._places.values())
            held = defaultdict(list)
            for pieces in tensor_io.download(self._store, files, self._bytes, _MOST_COPIES * whole):
                for entry, values in pieces:
                    held[entry.role, entry.tensor].append((entry, values))
            self._held[source] = dict(held)

    def check(self, contributions: Sequence[Contribution], own: str) -> list[str | None]:
        """What is wrong with each. A site's ``own`` part is read back only if it is small."""

        def fault(contribution: Contribution) -> str | None:
            try:
                if (
                    contribution.token == own
                    and sum(e.size for e in contribution.files) <= tensor_io.WHOLE_BYTES
                ):
                    self._held.pop(own)
                for file in contribution.files if contribution.token in self._held else ():
                    tensor_io.require_size(file, self._store.size(file.key))
                self.fetch(contribution.token, contribution.files)
                self._verify(contribution.token)
            except (Damaged, FileNotFoundError) as error:
                return str(error)
            return None

        return self._store.clock.together(
            [functools.partial(fault, each) for each in contributions]
        )

    def combined(self, parts: Sequence[Contribution], owed: dict[str, Tensor]) -> list[Item]:
        """What a closer publishes. ``owed`` has its residuals, which are replaced."""
        self._weigh(parts)
        items, frozen = [], frozen_in(parts)
        for place in (each for each in self._places.values() if each.size):
            values = self.mean(place)
            if self._role(place) == "change":
                coding, size = self._codings.of(place.size, place.dtype)
                residual = _padded(values, size)
                if place.name in owed and place.name not in frozen:
                    residual += owed[place.name]
                values = torch.empty(1, coding.coders[0].bytes_for(size), dtype=torch.uint8)
                coding.coders[0].encode(residual, values)
                owed |= {place.name: residual} if self._codings.level.compress else {}
            items.append(Item(self._role(place), place, values))
        return items

    def take(self, record: Record) -> None:
        """Fetch what ``mean`` needs for this round. Raises ``Damaged``."""
        sources = {each.token: each.files for each in record.parts}
        self._weigh(record.parts)
        if record.mean is not None:
            leader = f"mean of {record.leader}"
            sources, self._shares = {leader: record.mean}, {leader: 1.0}
        fetched = [each for each in sources if each not in self._held]
        self._store.clock.together([functools.partial(self.fetch, e, sources[e]) for e in fetched])
        self._held = {each: self._held[each] for each in sources}
        for each in fetched:
            self._verify(each)

    def mean(self, place: ShardBox) -> Tensor:
        """The sites' pseudo-gradient, model or buffer."""
        sources, shares = zip(*self._shares.items(), strict=True)
        first = self.values(sources[0], place)
        if len(sources) == 1 or not place.size or self._rules.get(place.name) in ("first", "one"):
            return first
        rest = (self.values(each, place) for each in sources[1:])
        if self._role(place) == "change":
            coding, _ = self._codings.of(place.size, place.dtype)
            if coding.has_rule:
                changes = torch.stack([first, *rest]).reshape(len(sources), -1)
                return coding.by_rule(0, changes, shares).view(place.shape)
        wide = first if first.itemsize >= 4 else first.float()
        total = torch.zeros_like(wide)
        for values, share in zip(rest, shares[1:], strict=True):
            # Equal values stay as they are, also infinite ones in a mask.
            total += torch.where(values == first, 0, values * share - wide * share)
        return total.add_(wide).to(place.dtype)

    def values(self, source: str, place: ShardBox) -> Tensor:
        pieces = self._held[source].get((self._role(place), place.name), []) if place.size else []
        return place.assembled([(each[0], self._decoded(place, *each)) for each in pieces])

    def samples(self) -> Iterator[tuple[Entry, Tensor]]:
        """The stretches of its anchor and outer state that the first source has sent along."""
        for (role, _), pieces in self._held[next(iter(self._shares))].items():
            if is_sample(role):
                yield from ((entry, values.view(entry.shape)) for entry, values in pieces)

    def _weigh(self, parts: Sequence[Contribution]) -> None:
        total = sum(each.weight for each in parts)
        self._shares = {each.token: each.weight / total for each in parts}

    def _role(self, place: ShardBox) -> str:
        return "buffer" if place.name in self._rules else self.kind

    def _bytes(self, entry: Entry) -> int | None:
        place = self._places.get(entry.tensor)
        if place is None or not (entry.role == self._role(place) or is_sample(entry.role)):
            return None
        if place.overlap(entry) is None:
            return None
        if entry.role != "change":
            return tensor_io.raw_bytes(entry, place.dtype)
        tensor_io.raw_bytes(entry, torch.uint8)
        coding, size = self._codings.of(math.prod(entry.shape), place.dtype)
        return coding.coders[0].bytes_for(size)

    def _decoded(self, place: ShardBox, entry: Entry, values: Tensor) -> Tensor:
        if entry.role != "change":
            return values.view(entry.shape)
        coding, size = self._codings.of(count := math.prod(entry.shape), place.dtype)
        room = torch.empty(1, size, dtype=place.dtype, device="cpu")
        try:
            coding.coders[0].total([values.view(1, -1)], [1.0], room)
        except (IndexError, RuntimeError) as error:  # such as a top value's place past the end
            raise Damaged(f"{place.name} cannot be decoded: {error}") from None
        return room[0, :count].view(entry.shape)

    def _verify(self, source: str) -> None:
        for place in self._places.values():
            values = self.values(source, place)
            if self._rules.get(place.name, "mean") == "mean" and not values.isfinite().all():
                raise Damaged(f"{place.name} is not finite")
        for (role, name), pieces in self._held[source].items():
            if is_sample(role) and not all(values.isfinite().all() for _, values in pieces):
                raise Damaged(f"its {role} of {name} is not finite")


def frozen_in(parts: Sequence[Contribution]) -> set[str]:
    return set.intersection(*(set(each.frozen) for each in parts))


def is_sample(role: str) -> bool:
    return role == "anchor" or role.startswith("outer/")


def _padded(values: Tensor, size: int) -> Tensor:
    return torch.nn.functional.pad(values.reshape(1, -1), (0, size - values.numel()))
