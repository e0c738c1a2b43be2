"""The flat spectrum's part in a fragment's outer step."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch import Tensor

from hsgd.comm.joint import on_wholes
from hsgd.engine.context import Context
from hsgd.replica.matrices import hidden_matrices
from hsgd.replica.span import Span
from hsgd.rules.spectrum import flatten_
from hsgd.schedule.recipes import FlatSpectrum


class Flattening:
    def __init__(self, context: Context, span: Span, recipe: FlatSpectrum) -> None:
        self._context, self._span, replicas = context, span, context.replicas
        found = hidden_matrices(replicas.model, replicas.listed(), recipe.matrices)
        hidden = {id(replicas.holder_of(each)) for each in found}
        own = enumerate(span.of(replicas.synced.enrolled))
        matrices = {at: each for at, each in own if id(each) in hidden}
        #: By position in the span. It goes by whole sizes, so that all shards choose one holder.
        self.costs = {at: each.numel() for at, each in matrices.items()}
        self._splits = dict(zip(matrices, replicas.splits_of([*matrices.values()]), strict=True))
        self._held: Sequence[int] = ()

    def hold(self, positions: Sequence[int]) -> None:
        """This worker holds these matrices, of which this rank may have no value."""
        self._held = positions

    def apply(self, shaped: Callable[[int], Tensor], lane: int, step: int) -> None:
        """To the gradients that are ``shaped``. Collective over a worker's shards."""
        sharded = any(dim is not None for at in self._held for dim in self._splits[at])
        joint = self._context.joint(lane) if sharded else ()
        on_wholes(flatten_, {at: shaped(at) for at in self._held}, self._splits, joint, step)
