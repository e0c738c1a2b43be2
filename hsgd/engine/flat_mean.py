"""Flattening the children's mean at its reduce roots, before they compress it again.

Flattening lifts a matrix's weak directions. After the codec, it would lift the codec's noise too.
"""

from __future__ import annotations

from collections.abc import Collection

import torch
from torch import Tensor

from hsgd.comm.base import ChunkTask
from hsgd.comm.exchange import ChunkContext
from hsgd.engine.fragment import Fragment


class FlatMean:
    """Lives for one round of one fragment. The ``frozen`` slots keep their plain mean."""

    def __init__(
        self, fragment: Fragment, frozen: Collection[int], step: int, background: bool
    ) -> None:
        self._fragment, self._step, self._background = fragment, step, background
        self._moving = [
            at for at in fragment.rooted_whole if fragment.span.tensors[at] not in frozen
        ]
        size, dtype, device = fragment.form
        self._means: Tensor | None = torch.empty(1, size, dtype=dtype, device=device)

    def of(self, chunk: ChunkContext, mean: Tensor | None) -> ChunkTask[Tensor | None]:
        """Return a root's ``mean`` of a chunk, once whole matrices have come and are flattened."""
        assert self._means is not None
        own = None if mean is None else self._means[:, chunk.part].copy_(mean)
        del mean
        yield len(self._fragment.plan.assignments)  # By then the last chunk has been handed in.
        self.flatten()
        return own

    def flatten(self) -> None:
        """Do so, unless it is done. Collective over a worker's shards, also empty ones."""
        means, self._means = self._means, None
        if means is not None:
            span = self._fragment.span
            shards = {
                at: means[0]
                .narrow(0, span.starts[at], span.shapes[at].numel())
                .view(span.shapes[at])
                for at in self._moving
            }
            chain, has_zeros = self._fragment.chain, self._fragment.has_zeros
            chain.flatten(shards, self._step, self._background, has_zeros)
