"""One group's state for one fragment of the parameters, and how its members share that state."""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Sequence
from itertools import accumulate, compress
from typing import Any

import torch
from torch import Tensor

from hsgd.comm.base import ChunkTask, Communicator, Constraints
from hsgd.comm.exchange import ChunkContext
from hsgd.engine import tasks
from hsgd.engine.context import Context
from hsgd.engine.matrices import Matrices
from hsgd.replica.chunks import Chunk, Rows
from hsgd.replica.span import Span
from hsgd.rules import kernels
from hsgd.rules.chain import Chain
from hsgd.rules.codecs import Draw
from hsgd.rules.coding import Coding, codings_for
from hsgd.rules.drift import SiteTerm
from hsgd.rules.feedback import ErrorFeedback
from hsgd.rules.residual import Residual
from hsgd.rules.storage import HOST
from hsgd.rules.transforms import Needs
from hsgd.schedule.hierarchy import Group, Hierarchy
from hsgd.schedule.level import Level
from hsgd.schedule.numbers import BLOCK, Form

#: Below this many values, a whole residual is smaller than a round's working space.
NARROW_RESIDUAL_FROM = 2**22


class Fragment:
    """Cuts a span of parameters into chunks, and maps this process's chunks onto its ``Chain``.

    Where children send changes, each child needs the anchor to measure its change from, so a chunk
    of it lies with its holder in every child. Otherwise it lies with the chunk's reduce root alone.

    Attributes:
        turn: in which of a period's turns it is synced.
        plan: its chunks, and who holds each.
        held: by chunk that this process holds, where it lies in the chain's anchor.
        rooted: by chunk of which this process is the reduce root, where it lies in the residuals
            that only roots keep.
        flattens_first: whether the roots flatten the mean before they compress it again. Each
            then has all of the tensors at the positions ``rooted_whole``.
        codings: by chunk, if the children send changes.
        anchor_checksum: see ``Header``.
        last_step: the step of its last round.
        has_zeros: whether a change of zero, in its present round, may mean that nobody has moved
            that value. Otherwise it is a codec's rounding, and gets no special care.
        site_term: at an elastic level that corrects drift, laid out like the anchor.
    """

    def __init__(
        self, context: Context, hierarchy: Hierarchy, group: Group, rows: int, span: Span, turn: int
    ) -> None:
        """``rows`` counts the local children."""
        self._context, self._hierarchy, self._group = context, hierarchy, group
        self.span, self.turn, self._rows = span, turn, rows
        self.form = Form(span.size, span.dtype, context.storage.device)
        self.anchor_checksum = self.last_step = 0
        self.has_zeros = False
        level = hierarchy.levels[group.level]
        self.chain = chain = Chain(level, span, context.storage)
        self._is_elastic = context.is_elastic(hierarchy, group.level)
        self.sends_changes = level.sends_changes or self._is_elastic
        self.has_anchor = self.sends_changes or chain.has_outer_step
        self._kept_whole: Sequence[int] = ()
        if Needs.MATRIX in chain.needs:
            links = 1 + bisect.bisect_left(hierarchy.overlapping, group.level)
            patterns = chain.recipe.matrices if chain.recipe else None
            matrices = Matrices(context, span, patterns, links)
            chain.matrices, chain.join_shards = matrices.positions, matrices.join_shards
            self._kept_whole = matrices.kept_whole
        self._allocate(None)

    def recode(self, level: Level) -> None:
        """Take up a level's codec. Residuals are kept as plain values, so they suit any."""
        self.chain.retune(level)
        cuts = [(chunk.start, chunk.stop) for chunk in self.plan.assignments]
        self.codings = codings_for(level, self.span, cuts * self.sends_changes, self.form.device)
        coded = sum(coding.wire_bytes for coding in self.codings) / max(self.span.size, 1)
        self.bytes_each = coded if self.sends_changes else self.span.dtype.itemsize
        on_cpu = self.form[1:] == (torch.float32, torch.device("cpu"))
        large = self._rows == 1 and self.span.size >= kernels.WORTH_BUILDING
        if level.compress == "int2":
            large = self._rows * self.span.size >= kernels.WORTH_BUILDING_FOR_MANY
        if level.compress and on_cpu and large:
            kernels.build()

    def coding(self, at: int, draws: Sequence[Draw]) -> Coding:
        """Return a chunk's coding for these messages of the present round."""
        return self.codings[at].drawn(*draws, has_zeros=self.has_zeros)

    def look_for_zeros(self, is_training: bool) -> bool:
        """Say whether the local workers may leave some of its values as they are."""
        *_, level = levels = self._hierarchy.levels[: self._group.level + 1]
        if self.chain.recipe is None and level.compress != "sign":
            return False
        if not any(each.rounds_to_zero for each in levels):
            return True  # Then every zero is a true one.
        return is_training and self._context.replicas.shows_zeros(self.span.tensors)

    def views(self) -> list[Chunk]:
        """Return views of the local workers' parameters, cut as the plan says."""
        span, context = self.span, self._context
        parameters = span.of(context.parameters)
        if [parameter.shape[1:] for parameter in parameters] != span.shapes:
            raise ValueError(
                "a parameter's shape has changed, but the level options' state has not"
            )
        return context.payload.chunks(span.tensors, parameters, self.plan.assignments, BLOCK)

    def anchor_at(self, at: int) -> Tensor:
        """Return the anchor of a chunk that this process holds, as (1, size)."""
        return self.chain.anchor[:, self.held[at]]

    def take_as_anchor(self, row: Rows) -> None:
        """Make one local worker's model the anchor."""
        for at, view in enumerate(self.views() if self.has_anchor else ()):
            if at in self.held:
                view.read_into(row, self.anchor_at(at))

    def move_anchor(self, change: Tensor, offset: int) -> None:
        """Add a change of (1, size) that begins at ``offset`` in the whole model."""
        for at in self.held:
            first, last = (self.span.offset + end for end in self.plan.assignments[at][:2])
            start, stop = max(first, offset), min(last, offset + change.shape[1])
            if start < stop:
                own = self.anchor_at(at)[:, start - first : stop - first]
                own += change[:, start - offset : stop - offset]

    def overwrite(self, at: int, slot: int, values: Tensor) -> None:
        """Put a parameter's flat ``values`` into the anchor, as far as they lie in a held chunk."""
        first, (low, high) = (
            self.span.starts[slot - self.span.tensors.start],
            self.plan.assignments[at][:2],
        )
        start, stop, shift = (
            max(first, low),
            min(first + values.shape[1], high),
            self.held[at].start - low,
        )
        if start < stop:
            own = values[:, start - first : stop - first].to(self.form.device)
            self.chain.overwrite(slice(start + shift, stop + shift), own)

    def filling(
        self, comm: Communicator, reduce: tasks.Reduce, whole: Tensor
    ) -> list[ChunkTask[None]]:
        """Make tasks that put what ``reduce`` gives each holder into ``whole``, all over its child.

        They follow a handshake, as all tasks do.
        """

        def write(chunk: ChunkContext, values: Tensor) -> None:
            whole[:, chunk.part] = values

        return self.spreading(comm, reduce, write)

    def spreading(
        self, comm: Communicator, reduce: tasks.Reduce, write: tasks.Write
    ) -> list[ChunkTask[None]]:
        """Make tasks by which a child's workers all ``write`` what ``reduce`` gives a holder."""
        paths = comm.paths([self._group], self.plan, self.span.dtype.itemsize)
        return tasks.for_chunks(tasks.contexts(comm, self.plan, paths, self.form), reduce, write)

    def whole(self, reduce: tasks.Reduce, rows: int = 1) -> Tensor:
        """Run the tasks of ``filling`` now, and return what they have filled."""
        comm, (size, dtype, device) = self._context.comm, self.form
        whole = torch.empty(rows, size, dtype=dtype, device=device)
        comm.stream(self.filling(comm, reduce, whole))
        return whole

    def forget(self) -> None:
        """Drop all state, for a new start from other weights."""
        for tensor in self._tensors().values():
            tensor.zero_()
        self.chain.reset()

    def state_dict(self) -> dict[str, Any]:
        """Return this process's share of the state, under the names that are stored."""
        outer = self.chain.outer
        return {
            "origin": self.anchor_checksum,
            "last_step": self.last_step,
            "chunks": self.chunk_count,
            "tensors": self._tensors(),
            "outer_optimizer": None if outer is None else outer.optimizer.state_dict(),
        } | ({} if self.site_term is None else {"term_round": self.site_term.round})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take up a saved share. If it was cut into other chunks, this fragment is cut likewise."""
        self.anchor_checksum, self.last_step = state["origin"], state["last_step"]
        if state["chunks"] not in (None, self.chunk_count):
            self._allocate(state["chunks"])
        chain, tensors = self.chain, state["tensors"]
        if self._is_elastic:  # Only a job that holds a slice of the mean has that residual.
            chain.mean_feedback = ErrorFeedback()
            if "mean_error" in tensors:
                chain.mean_feedback.init(tensors["mean_error"].numel(), self.span.dtype, HOST)
        if self.has_anchor:
            chain.anchor.copy_(tensors["last"].flatten(1))
        for name, residual in self._residuals().items():
            residual.load(tensors[name])
        for name, vector in chain.vectors.items():
            vector.copy_(tensors[name])
        if self.site_term is not None:
            self.site_term.values.copy_(tensors["site_term"])
            self.site_term.round = state["term_round"]
        if chain.outer is not None:
            chain.outer.load_state_dict(state["outer_optimizer"])

    def _allocate(self, count: int | None) -> None:
        """Cut the span into ``count`` chunks, or as the back end likes, and make room for state."""
        context, chain, level, span = self._context, self.chain, self.chain.level, self.span
        # Jobs of any size can swap a tensor that lies whole with one worker of each.
        all_whole = self._is_elastic or Needs.TENSOR in chain.needs
        whole = range(len(span.shapes)) if all_whole else self._kept_whole
        # Each range reaches to the next whole tensor, and the first takes in all before it.
        starts = [0, *(span.starts[position] for position in whole[1:])]
        # Costs go by whole sizes, so that all shards of a tensor choose the same holder.
        tensors = span.of(context.replicas.synced.enrolled)
        has_roots = len(self._hierarchy.children(self._group)) > 2
        # The older codecs flatten afterwards, and stored runs must go on as they began.
        self.flattens_first = has_roots and level.compress == "int2" and Needs.MATRIX in chain.needs
        constraints = Constraints(
            pooled=Needs.FRAGMENT not in chain.needs,
            cuts=span.piece_starts() if level.by_pieces else None,
            unsplittable=[(at, tensors[e].numel()) for at, e in zip(starts, whole, strict=False)],
            at_holders=self.sends_changes,
            one_root=self.flattens_first,
        )
        self.plan = plan = context.comm.plan_state(
            self._hierarchy, self._group, self.form, constraints, count
        )
        # Where a chunk may end at any block, the number of chunks gives the same plan again.
        is_even = not (constraints.cuts or constraints.unsplittable or count == 0)
        self.chunk_count = len(plan.assignments) if is_even else plan.chunk_count
        self.recode(level)
        self.held, size = self._packed(
            self.has_anchor and (chunk.holds if self.sends_changes else chunk.is_root)
            for chunk in plan.assignments
        )
        self.rooted, rooted_size = self._packed(chunk.is_root for chunk in plan.assignments)
        held_whole = [at for at, is_held in zip(whole, plan.held_ranges, strict=True) if is_held]
        self.rooted_whole = list(compress(whole, plan.rooted_ranges))
        chain.init(size, self._places(), held_whole, self._rows)
        self.drift_feedback = ErrorFeedback()
        self.site_term: SiteTerm | None = None
        if self._is_elastic and level.correct_drift:
            self.site_term = SiteTerm(context.storage.zeros((1, size), span.dtype))
        if level.has_residual and not level.residual_in_model:
            large = span.dtype == torch.float32 and span.size >= NARROW_RESIDUAL_FROM
            narrow = large and level.overlap_steps > 0
            chain.feedback.init(size, span.dtype, context.storage, narrow)
        if level.has_mean_residual and has_roots:
            chain.mean_feedback.init(rooted_size, span.dtype, context.storage)
        # Drift terms must add up to zero, so their mean has error feedback under any codec.
        if level.compress and level.correct_drift and has_roots:
            self.drift_feedback.init(rooted_size, span.dtype, context.storage)

    def _packed(self, chosen: Iterable[bool]) -> tuple[dict[int, slice], int]:
        """Lay the chosen chunks end to end. Return where each lies, and their total size."""
        chunks = enumerate(zip(self.plan.assignments, chosen, strict=True))
        sizes = {at: chunk.stop - chunk.start for at, (chunk, is_chosen) in chunks if is_chosen}
        stops = dict(zip(sizes, accumulate(sizes.values()), strict=True))
        places = {at: slice(stop - sizes[at], stop) for at, stop in stops.items()}
        return places, sum(sizes.values())

    def _places(self) -> list[slice]:
        """Find where each parameter's held values lie in the anchor."""
        held = [(self.plan.assignments[at].start, place) for at, place in self.held.items()]
        starts = [start for start, _ in held]

        def held_before(position: int) -> int:
            if not (count := bisect.bisect_right(starts, position)):
                return 0
            start, place = held[count - 1]
            return min(place.start + position - start, place.stop)

        pairs = zip(self.span.starts, self.span.shapes, strict=True)
        return [slice(held_before(at), held_before(at + shape.numel())) for at, shape in pairs]

    def _residuals(self) -> dict[str, Residual]:
        named = {
            "errors": self.chain.feedback.residual,
            "mean_error": self.chain.mean_feedback.residual,
            "drift_error": self.drift_feedback.residual,
        }
        return {name: residual for name, residual in named.items() if residual is not None}

    def _tensors(self) -> dict[str, Tensor]:
        anchor = {"last": self.chain.anchor.unflatten(1, (-1, BLOCK))} if self.has_anchor else {}
        residuals = {name: residual.stored for name, residual in self._residuals().items()}
        term = {} if self.site_term is None else {"site_term": self.site_term.values}
        return anchor | residuals | term | self.chain.vectors
