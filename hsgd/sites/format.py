"""What a round's parts hold, and the arithmetic that makes one result of a stretch of them."""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from hsgd.comm.store.bucket import Damaged
from hsgd.comm.store.documents import Contribution, Record, RunSpec
from hsgd.comm.store.totals import scales_of, shares_of
from hsgd.replica.span import Span
from hsgd.rules.aggregate import aggregate_of, aggregated
from hsgd.rules.coding import Coding, codings_for
from hsgd.rules.mean import MEAN, MEAN_WITH_INFINITIES
from hsgd.schedule.level import Level
from hsgd.schedule.numbers import BLOCK, PIECE
from hsgd.sites.tensor_io import ShardBox

CPU = torch.device("cpu")
#: The values of one tensor that are coded, decoded or summed at a time.
_STRETCH = 16 * PIECE


class Stretch(NamedTuple):
    """The values ``start:stop`` of a flattened box. It begins at a multiple of its ``unit``."""

    box: ShardBox
    start: int
    stop: int

    @property
    def size(self) -> int:
        """How many values it has."""
        return self.stop - self.start

    @property
    def part(self) -> slice:
        """Where it lies in the flattened box."""
        return slice(self.start, self.stop)


class Weighing(NamedTuple):
    """The parts that a round's result is made of, with their shares and FedNova's scales."""

    parts: Sequence[Contribution]
    shares: Sequence[float]
    scales: Sequence[float]
    aggregates: bool


class RoundFormat:
    """Describes the rounds of one fragment, or the run's end. It holds no values.

    Args:
        level: gives the codec, and the rule that combines.
        kind: "change" or "model", as in the round's record.
        is_coded: whether the parameters travel as coded changes, and not as they are.
        tensors: a box of each parameter and buffer that travels, of which only the whole counts.
        rules: each of those buffers' rule.
        matrices: the tensors whose spectrum a slice's holder may flatten for all sites.
        gradients: a box of each mean gradient that travels, for drift correction.

    Attributes:
        keeps_norm: as in ``FlatSpectrum``.
        layouts: a cache for those who read parts of this format.
        recodes_gradients: whether slices' holders code the gradients' mean again. Its error must be
            fed back, which a holder cannot do if it is drawn for only some rounds.
        inexact_at: the last round in which this process has spoilt that mean's balance.
    """

    def __init__(
        self,
        level: Level,
        kind: str,
        is_coded: bool,
        tensors: Iterable[ShardBox],
        rules: Mapping[str, str],
        matrices: Collection[str] = (),
        gradients: Collection[ShardBox] = (),
    ) -> None:
        self.level, self.kind, self.is_coded, self.rules = level, kind, is_coded, rules
        self.gradients, tensors = {box.name for box in gradients}, [*tensors, *gradients]
        self.recodes_gradients = bool(gradients and level.compress) and level.participation == 1
        self.inexact_at, self._uncoded, self.keeps_norm = -1, set[str](), False
        self.tensors = {e.name: ShardBox.all_of(e.name, e.whole, e.dtype) for e in tensors}
        self.matrices = self.tensors.keys() & set(matrices)
        self.aggregate = aggregate_of(level)
        self.layouts: dict[object, object] = {}
        self.coding = functools.lru_cache(4096)(functools.partial(_coding, level))

    @functools.cached_property
    def of_mean(self) -> RoundFormat:
        """The format of the slices, which may hold the gradients' mean as it is."""
        form = copy.copy(self)
        form._uncoded = set() if self.recodes_gradients else self.gradients
        return form

    @property
    def has_feedback(self) -> bool:
        """Whether a slice's holder keeps what the codec misses of anything that it codes again."""
        return self.level.has_mean_residual or self.recodes_gradients

    def role(self, box: ShardBox) -> str:
        """Name the role in which this tensor travels."""
        if box.name in self._uncoded:
            return "gradient"
        return "buffer" if box.name in self.rules else "change" if self.is_coded else "model"

    def is_copied(self, box: ShardBox) -> bool:
        """Whether it is a buffer that has no mean, and is taken from one site."""
        return self.rules.get(box.name) in ("first", "one")

    def unit(self) -> int:
        """Say at which multiples of values a box may be cut without changing any result."""
        return PIECE if self.level.by_pieces else BLOCK

    def bytes_before(self, box: ShardBox, count: int) -> int:
        """Count the bytes that a box's first ``count`` values travel in."""
        if self.role(box) != "change":
            return count * box.dtype.itemsize
        pieces, rest = divmod(count, PIECE)
        whole = pieces and pieces * self.coding(PIECE, box.dtype, CPU).wire_bytes
        return whole + (rest and self.coding(rest, box.dtype, CPU).wire_bytes)

    def decoded(self, box: ShardBox, data: bytearray, count: int, device: torch.device) -> Tensor:
        """Turn the bytes of ``count`` values into a flat tensor on this device."""
        wire = torch.frombuffer(data, dtype=torch.uint8)
        if self.role(box) != "change":
            return wire.view(box.dtype).to(device)
        coding = self.coding(count, box.dtype, device)
        room = torch.empty(1, coding.size, dtype=coding.dtype, device=device)
        try:
            return coding.decode(wire.to(device).view(1, -1), room)[0, :count]
        except (IndexError, RuntimeError) as error:  # A top value's place may lie past the end.
            raise Damaged(f"{box.name} cannot be decoded: {error}") from None

    def weigh(self, parts: Sequence[Contribution]) -> Weighing:
        """A part with no share, such as that of a site with no samples left, is not even read.

        An aggregate does see it, or a bad site that had the last samples would decide alone.
        """
        # A record must give the same result as it did under an earlier release.
        aggregates = self.aggregate is not None and all(part.aggregates for part in parts)
        shares = shares_of(parts)
        scales = scales_of(parts, shares) if self.kind == "change" else [1.0] * len(parts)
        rows = [row for row in zip(parts, shares, scales, strict=True) if row[1] or aggregates]
        counted, own_shares, own_scales = zip(*rows, strict=True)
        return Weighing(counted, own_shares, own_scales, aggregates)

    def combined(
        self,
        stretch: Stretch,
        values: Iterable[Tensor],
        weighing: Weighing,
        anchor: Tensor | None = None,
    ) -> Tensor:
        """Make one flat tensor of the parts' values, in plain products and sums that round alike.

        An aggregate of the user's own needs the ``anchor`` of whole models.
        """
        box, shares, rows = stretch.box, weighing.shares, (own.view(1, -1) for own in values)
        if box.name in self.gradients:
            return _mean_gradient(stretch, rows, weighing.parts)
        if self.role(box) == "change":
            pairs = zip(rows, weighing.scales, strict=True)
            scaled = (row if scale == 1 else row * scale for row, scale in pairs)
            return self.coding(stretch.size, box.dtype, CPU).combine_decoded(scaled, shares)[0]
        if weighing.aggregates and self.aggregate is not None:
            return aggregated(self.aggregate, list(rows), shares, anchor)[0]
        has_infinities = self.rules.get(box.name) == "mean_with_infinities"
        return (MEAN_WITH_INFINITIES if has_infinities else MEAN).of(rows, shares)[0].to(box.dtype)


class RoundFormats:
    """The formats of all of a run's rounds.

    Args:
        level: the run's.
        fragments: a box of each parameter, by fragment.
        buffers: a box of each buffer, with its rule.

    Attributes:
        is_compact: as in the run's description, once that is known.
        has_aggregate: likewise. A reader's ``level`` lacks a user's, as that is code.
    """

    def __init__(
        self, level: Level, fragments: Sequence[Sequence[ShardBox]], buffers: Mapping[ShardBox, str]
    ) -> None:
        self._level, self._fragments, self._buffers = level, fragments, buffers
        self.is_compact, self._matrices, self._keeps_norm = False, set[str](), False
        self.has_aggregate = level.aggregate is not None
        self._made: dict[int | None, RoundFormat] = {}

    def follow(self, run: RunSpec) -> None:
        """Take up what the run's founder has chosen."""
        self.is_compact, self._made = run.compact, {}
        self.has_aggregate = run.rule.get("aggregate") is not None
        recipe = run.rule.get("flat_spectrum")
        self._keeps_norm = isinstance(recipe, dict) and recipe.get("keep_norm") is True
        # Under a codec with a residual, one job flattens only after the mean is coded again.
        if run.compact or not self._level.has_residual:
            self._matrices = {each.name for each in run.tensors if each.place and each.place[2]}

    def fragment_of(self, record: Record) -> int | None:
        """Say which fragment a record is about, or ``None`` if it is about the run's end."""
        return (record.turns - 1) % len(self._fragments) if record.kind == "change" else None

    def has_buffers(self, fragment: int | None) -> bool:
        """Whether the buffers travel in such a round."""
        return fragment in (None, len(self._fragments) - 1)

    def of(self, fragment: int | None) -> RoundFormat:
        """Return the format of this fragment's rounds, or of the end."""
        if fragment not in self._made:
            self._made[fragment] = self._new(fragment)
        return self._made[fragment]

    def _new(self, fragment: int | None) -> RoundFormat:
        buffers = self._buffers if self.has_buffers(fragment) else {}
        rules = {box.name: rule for box, rule in buffers.items()}
        if fragment is not None:
            tensors = [*self._fragments[fragment], *buffers]
            level, matrices = self._level, self._matrices
            gradients = [*map(gradient_of, self._fragments[fragment])] * level.correct_drift
            form = RoundFormat(level, "change", True, tensors, rules, matrices, gradients)
            form.keeps_norm = self._keeps_norm
            return form
        # The end's codec is finer than the rounds', since no later round makes up for its error.
        is_coarse = self._level.compress in ("sign", "int2")
        codec: Literal["int4", "int8"] = "int4" if is_coarse else "int8"
        # No rule but the aggregate may move the sites' last mean.
        level = Level(
            1, compress=codec if self.is_compact else None, aggregate=self._level.aggregate
        )
        tensors = [*itertools.chain(*self._fragments), *buffers]
        return RoundFormat(level, "model", self.is_compact, tensors, rules)


def gradient_of(box: ShardBox) -> ShardBox:
    """Describe the same box of a parameter's mean gradient."""
    return box._replace(name=f"{box.name}.grad")


def stretches_of(box: ShardBox, start: int = 0, stop: int | None = None) -> Iterator[Stretch]:
    """Cut a box, or its values ``start:stop``, into stretches that take little memory."""
    stop = box.size if stop is None else stop
    return (Stretch(box, at, min(at + _STRETCH, stop)) for at in range(start, stop, _STRETCH))


def bytes_of(values: Tensor) -> memoryview:
    """View a tensor's bytes on the host."""
    return values.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data


def padded(values: Tensor, size: int) -> Tensor:
    """Flatten values into a new row of this size, with zeros after them."""
    return torch.nn.functional.pad(values.reshape(1, -1), (0, size - values.numel()))


def frozen_in(parts: Sequence[Contribution]) -> set[str]:
    """Name the parameters that all of these sites have frozen."""
    return set.intersection(*(set(part.frozen) for part in parts))


def has_zeros_in(parts: Sequence[Contribution]) -> bool:
    """Whether a zero in the mean of these parts may say that no site has changed that value."""
    return any(part.has_zeros for part in parts)


def edited_in(parts: Sequence[Contribution]) -> set[str]:
    """Name the parameters that any of these sites has edited, and so sends as they are."""
    return {entry.tensor for part in parts for file in part.edits for entry in file.entries}


def _mean_gradient(
    stretch: Stretch, rows: Iterable[Tensor], parts: Sequence[Contribution]
) -> Tensor:
    """It goes by weights, not samples: gains under changing shares would not add up to zero."""
    if not (weights := [part.weight for part in parts if part.gradient]):
        return torch.zeros(stretch.size, dtype=stretch.box.dtype, device=CPU)
    sent = (row for row, part in zip(rows, parts, strict=True) if part.gradient)
    return MEAN.of(sent, [weight / sum(weights) for weight in weights])[0]


def _coding(level: Level, size: int, dtype: torch.dtype, device: torch.device) -> Coding:
    """Make the level's coding for so many values of one tensor by themselves."""
    span = Span([torch.empty(1, size, dtype=dtype, device="meta")], range(1))
    return codings_for(level, span, [(0, span.size)], device)[0]
