"""Finding a fragment's hidden matrices, and joining their shards for a transform."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from torch import Tensor

from hsgd.comm.joint import on_wholes
from hsgd.engine.context import Context
from hsgd.replica.matrices import hidden_matrices, inner_matrices
from hsgd.replica.span import Span


class Matrices:
    """The hidden matrices of one fragment, or those that match ``patterns``.

    ``background_links`` numbers the set of ``Context.shard_links`` for this level's overlapped
    rounds, whose thread must not share a connection with the training thread.

    Attributes:
        positions: where they are among the fragment's tensors.
        kept_whole: the same with the output heads. Stored states are cut between these.
    """

    def __init__(
        self, context: Context, span: Span, patterns: Sequence[str] | None, background_links: int
    ) -> None:
        self._context, self._background_links = context, background_links
        replicas = context.replicas
        tensors = span.of(replicas.synced.enrolled)

        def positions(find: Callable[..., list[Tensor]]) -> list[int]:
            found = find(replicas.model, replicas.listed(), patterns)
            chosen = {id(replicas.holder_of(matrix)) for matrix in found}
            return [position for position, tensor in enumerate(tensors) if id(tensor) in chosen]

        self.positions, self.kept_whole = positions(hidden_matrices), positions(inner_matrices)
        self._splits = dict(enumerate(replicas.splits_of(tensors)))

    def join_shards(
        self,
        change: Callable[[Tensor], None],
        shards: Mapping[int, Tensor],
        step: int,
        background: bool,
    ) -> None:
        """Run ``change`` on the whole of each matrix. Collective over a worker's shards."""
        number, links = self._background_links if background else 0, self._context.shard_links
        sharded = any(dim is not None for position in shards for dim in self._splits[position])
        if sharded and number >= len(links):
            raise ValueError(
                "a flat spectrum joins shards, which needs connections that only a collective call "
                "can open: use hsgd.load, or call set_levels with these levels first"
            )
        on_wholes(change, shards, self._splits, links[number] if sharded else (), step)
