"""One round's tensors on one rank: its own part, the others' that it needs, and their mean."""

from __future__ import annotations

import copy
import functools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from hsgd.comm.store.bucket import Damaged
from hsgd.comm.store.documents import Contribution, Entry, File, Record
from hsgd.comm.store.store import Store
from hsgd.comm.store.totals import scales_of, shares_of
from hsgd.rules.aggregate import MAJORITY_FROM, aggregated, first_in_line, magnitudes
from hsgd.rules.chain import Chain
from hsgd.rules.feedback import ErrorFeedback
from hsgd.rules.mean import MEAN, MEAN_WITH_INFINITIES
from hsgd.rules.storage import HOST
from hsgd.schedule.recipes import Aggregate
from hsgd.sites import tensor_io
from hsgd.sites.tensor_io import Boxes, ByRole, Item, ShardBox

_COPIED = "first", "one"


class RankPayload:
    """Holds what this rank needs of a round's parts, and applies the level's rules to them.

    A *source* is a site's part, by its token, or the mean that a leader has published. All of it is
    on the CPU, in plain products and sums, which round alike on any machine.

    Args:
        store: the run's.
        chain: that of the fragment whose changes the round carries. With none, it carries whole
            models.
        parameters: the boxes of those that this rank holds.
        buffers: the boxes of the buffers that it looks after, with their rules.
        aggregate: the level's, if it has one.
        anchors: by name, those of the parameters, if the round carries whole models.
    """

    def __init__(
        self,
        store: Store,
        chain: Chain | None,
        parameters: Sequence[ShardBox],
        buffers: Mapping[ShardBox, str],
        aggregate: Aggregate | None,
        anchors: Mapping[str, Tensor],
    ) -> None:
        self._store, self._chain, self.aggregate, self._anchors = store, chain, aggregate, anchors
        self.kind = "model" if chain is None else "change"
        self._rules = {box.name: rule for box, rule in buffers.items()}
        self._boxes = {box.name: box for box in (*parameters, *buffers)}
        self._sources: dict[str, dict[str, ByRole]] = {}
        self._shares: dict[str, float] = {}
        self._scales: list[float] = []
        self._is_combined = self._aggregates = False

    def hold(self, source: str, items: Sequence[Item]) -> None:
        """Keep what this rank has made itself, so that it need not be fetched."""
        self._sources[source] = {}
        for item in items:
            by_role = self._sources[source].setdefault(item.box.name, defaultdict(list))
            by_role[item.role].append((item.entry(), item.values))

    def check(self, parts: Sequence[Contribution], own: str) -> list[str | None]:
        """Fetch these parts, and say what is wrong with each.

        The one with this site's ``own`` token is read back only if it is small.
        """

        def fault(part: Contribution) -> str | None:
            try:
                is_small = sum(file.size for file in part.files) <= tensor_io.WHOLE_BYTES
                if part.token == own and is_small:
                    self._sources.pop(own)
                for file in part.files if part.token in self._sources else ():
                    tensor_io.require_size(file, self._store.size(file.key))
                self._download(part.token, part.files)
                self._verify(part.token)
            except (Damaged, FileNotFoundError) as error:
                return str(error)
            return None

        return self._store.clock.together([functools.partial(fault, part) for part in parts])

    def combined(self, parts: Sequence[Contribution]) -> tuple[list[Item], ErrorFeedback | None]:
        """Make the mean that a leader publishes, with its changes compressed again.

        Also return the chain's ``mean_feedback`` as it will be if this leader's record wins. That
        is a copy, since another site may close the round first.
        """
        self._weigh(parts, aggregates=True)
        giver = self._giver()
        items = {
            name: Item(self._role(b), b, self.mean(b, giver)) for name, b in self._boxes.items()
        }
        if (chain := self._chain) is None:
            return [*items.values()], None
        feedback, frozen = copy.deepcopy(chain.mean_feedback), frozen_in(parts)
        if feedback.residual is None and chain.level.compress:
            feedback.init(chain.anchor.shape[1], chain.span.dtype, HOST)
        # The parameters come first among the items, in the order in which the chain holds them.
        for position, (role, box, mean) in zip(chain.held, [*items.values()], strict=False):
            if box.size:
                coding, start = chain.coding_for(box.size), chain.places[position].start
                wire, _ = feedback.update(
                    coding,
                    padded(mean, coding.size),
                    slice(start, start + coding.size),
                    frozen=[slice(None)] * (box.name in frozen),
                )
                items[box.name] = Item(role, box, wire)
        return [*items.values()], feedback

    def fetch(self, record: Record) -> None:
        """Fetch what ``mean`` needs for this round. Raises ``Damaged``."""
        # All must compute a record alike, also one that a site of an earlier release has a part in.
        self._weigh(record.parts, all(part.aggregates for part in record.parts))
        sources = {part.token: part.files for part in record.parts if part.token in self._shares}
        if record.mean is not None:
            sources = {mean_of(record.leader): record.mean}
            self._shares, self._is_combined = dict.fromkeys(sources, 1.0), True
        new = [source for source in sources if source not in self._sources]
        self._store.clock.together([functools.partial(self._download, s, sources[s]) for s in new])
        self._sources = {source: self._sources[source] for source in sources}
        for source in new:
            self._verify(source)

    def mean(self, box: ShardBox, giver: int = 0) -> Tensor:
        """Combine the sources' changes, models or buffers in one box.

        A buffer that has no mean is copied from the source at the position ``giver``.
        """
        values = (self.values(source, box) for source in self._shares)
        shares, rule = [*self._shares.values()], self._rules.get(box.name)
        if self._is_combined or not box.size or rule in _COPIED:
            return self.values([*self._shares][giver], box)
        if self._chain is None or rule is not None:
            if self._aggregates and self.aggregate is not None:
                anchor = self._anchors.get(box.name)
                anchor = None if anchor is None else anchor.reshape(1, -1).cpu()
                children = [own.reshape(1, -1) for own in values]
                return aggregated(self.aggregate, children, shares, anchor).view(box.shape)
            mean = MEAN_WITH_INFINITIES if rule == "mean_with_infinities" else MEAN
            return mean.of(values, shares).to(box.dtype)
        pairs = zip(values, self._scales, strict=True)
        rows = (
            (change if scale == 1 else change * scale).reshape(1, -1) for change, scale in pairs
        )
        return self._chain.coding_for(box.size).combine_decoded(rows, shares).view(box.shape)

    def values(self, source: str, box: ShardBox) -> Tensor:
        """Decode what one source has for this box."""
        boxes: Boxes = []
        if box.size and box.name in self._sources[source]:
            boxes = self._sources[source][box.name][self._role(box)]
        return box.assembled([(entry, self._decoded(entry, data)) for entry, data in boxes])

    def samples(self, source: str | None = None) -> Iterator[tuple[Entry, Tensor]]:
        """Yield the stretches of its anchor and outer state that a source, or the first, sent."""
        for by_role in self._sources[source or next(iter(self._shares))].values():
            for role in filter(_is_sample, by_role):
                yield from ((entry, values.view(entry.shape)) for entry, values in by_role[role])

    def _download(self, source: str, files: Sequence[File]) -> None:
        if source not in self._sources:
            most = tensor_io.most_bytes(self._boxes.values())
            self._sources[source] = dict(tensor_io.download(self._store, files, self._bytes, most))

    def _weigh(self, parts: Sequence[Contribution], aggregates: bool) -> None:
        """A part with no share, such as that of a site with no samples left, is not even read.

        An aggregate does see it, or a bad site that had the last samples would decide alone.
        """
        self._aggregates = counts_all = aggregates and self.aggregate is not None
        shares = shares_of(parts)
        weighed = zip(parts, shares, scales_of(parts, shares), strict=True)
        counted = [(p.token, share, scale) for p, share, scale in weighed if share or counts_all]
        self._shares = {token: share for token, share, _ in counted}
        self._scales = [scale for *_, scale in counted]

    def _giver(self) -> int:
        """Choose the source of the copied buffers. Only a leader meets enough parts to judge."""
        copied = [self._boxes[name] for name, rule in self._rules.items() if rule in _COPIED]
        if not (self._aggregates and copied) or len(self._shares) < MAJORITY_FROM:
            return 0
        by_source = ([self.values(source, box) for box in copied] for source in self._shares)
        return first_in_line([magnitudes(buffers) for buffers in by_source])

    def _role(self, box: ShardBox) -> str:
        return "buffer" if box.name in self._rules else self.kind

    def _bytes(self, entry: Entry) -> int | None:
        """Say how large an entry must be, or ``None`` if this rank has no use for it."""
        box = self._boxes.get(entry.tensor)
        if box is None or not (entry.role == self._role(box) or _is_sample(entry.role)):
            return None
        if box.overlap(entry) is None:
            return None
        if self._chain is None or entry.role != "change":
            return tensor_io.raw_bytes(entry, box.dtype)
        tensor_io.raw_bytes(entry, torch.uint8)
        return self._chain.coding_for(math.prod(entry.shape)).wire_bytes

    def _decoded(self, entry: Entry, data: Tensor) -> Tensor:
        if self._chain is None or entry.role != "change":
            return data
        coding = self._chain.coding_for(count := math.prod(entry.shape))
        room = torch.empty(1, coding.size, dtype=coding.dtype, device="cpu")
        try:
            return coding.decode(data.view(1, -1), room)[0, :count]
        except (IndexError, RuntimeError) as error:  # A top value's place may lie past the end.
            raise Damaged(f"{entry.tensor} cannot be decoded: {error}") from None

    def _verify(self, source: str) -> None:
        for box in self._boxes.values():
            values = self.values(source, box)
            if self._rules.get(box.name, "mean") == "mean" and not values.isfinite().all():
                raise Damaged(f"{box.name} is not finite")
        for entry, values in self.samples(source):
            if not values.isfinite().all():
                raise Damaged(f"its {entry.role} of {entry.tensor} is not finite")


def mean_of(leader: str) -> str:
    """Name the source that is this leader's published mean."""
    return f"mean of {leader}"


def frozen_in(parts: Sequence[Contribution]) -> set[str]:
    """Name the parameters that all of these sites have frozen."""
    return set.intersection(*(set(part.frozen) for part in parts))


def padded(values: Tensor, size: int) -> Tensor:
    """Flatten values into a new row of this size, with zeros after them."""
    return torch.nn.functional.pad(values.reshape(1, -1), (0, size - values.numel()))


def _is_sample(role: str) -> bool:
    return role == "anchor" or role.startswith("outer/")
