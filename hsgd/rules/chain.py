"""A level's rules for one fragment of the model, with the anchor and the state that they keep."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from hsgd.replica.span import Span
from hsgd.rules.codecs import cleared
from hsgd.rules.feedback import ErrorFeedback
from hsgd.rules.outer import OuterStep
from hsgd.rules.storage import Storage
from hsgd.rules.transforms import FlattenSpectrum, Inputs, Needs, Transform, outer_transforms
from hsgd.schedule.level import Level


class JoinShards(Protocol):
    """Runs an in-place ``change`` on whole matrices, of which this rank has these ``shards``."""

    def __call__(
        self,
        change: Callable[[Tensor], None],
        shards: Mapping[int, Tensor],
        step: int,
        background: bool,
    ) -> None: ...


class Chain:
    """Turns a round's combined change into the next *anchor*, the result of the level's last round.

    It runs the outer transforms and then the outer optimizer, on the part of the anchor that this
    process holds. A live round, an eager guess, a site that catches up and ``load_mean`` all go
    through it. Changes are handed in a stretch at a time, in order. If a link ``waits`` for whole
    tensors, they are collected, and ``flush`` takes the step.

    Attributes:
        anchor: the held values, as (1, size).
        feedback: the sender's half, for the local children's changes.
        mean_feedback: the same for the children's mean, where this process compresses that again.
        matrices: the positions in the fragment of its hidden matrices.
        held: the positions of the tensors that this process holds whole, if a rule asks for that.
        join_shards: set where a worker's ranks may each have only a shard of a matrix.
    """

    def __init__(self, level: Level, span: Span, storage: Storage) -> None:
        self.level, self.span, self._storage = level, span, storage
        self.outer: OuterStep | None = None
        if callable(level.outer_optimizer):
            self.outer = OuterStep(level.outer_optimizer, span.shapes, span.dtype, storage)
        self.recipe = None if self.outer is None else self.outer.recipe
        self._transforms = outer_transforms(level, flat_spectrum=self.recipe)
        self.needs = {transform.needs for transform in self._transforms}
        if self.outer is not None:
            self.needs.add(self.outer.needs)
        self.has_outer_step = bool(self.needs)
        self.waits = any(need > Needs.BLOCK for need in self.needs)
        self.matrices: Sequence[int] = ()
        self.join_shards: JoinShards | None = None

    def init(self, size: int, places: Sequence[slice], held: Sequence[int], rows: int = 1) -> None:
        """Make room for ``size`` values of the anchor, where each tensor has one of ``places``."""
        self.places, self.held = places, held
        self.anchor = self._storage.zeros((1, size), self.span.dtype)
        self.feedback, self.mean_feedback = ErrorFeedback(rows), ErrorFeedback()
        self.vectors = {
            _name(transform, key): self._storage.zeros((size,), self.span.dtype)
            for transform in self._transforms
            for key in transform.init()
        }
        if self.outer is not None:
            self.outer.init(self.anchor[0], places)
        self.reset()

    def retune(self, level: Level) -> None:
        """Take up new values of the options that are on. The state stays."""
        self.level = level
        self._transforms = outer_transforms(level, flat_spectrum=self.recipe)

    def reset(self) -> None:
        """Forget the state of the outer transforms and of the outer optimizer."""
        self._gradient: Tensor | None = None
        self._frozen_means: list[tuple[slice, Tensor]] = []
        for transform in self._transforms:
            for key, value in transform.init().items():
                self.vectors[_name(transform, key)].fill_(value)
        if self.outer is not None:
            self.outer.reset()

    def add_change(
        self,
        place: slice,
        change: Callable[[Tensor, bool], Tensor],
        frozen: Sequence[slice],
        room: Callable[[], Tensor],
    ) -> None:
        """Move the anchor at ``place`` by the children's combined change.

        ``change(out, onto)`` writes that into ``out``, or adds it onto it. The ``frozen`` parts of
        the stretch take the plain mean, so that momentum cannot move them.
        ``room`` gives working space of the stretch's size.
        """
        anchor = self.anchor[:, place]
        if not self.has_outer_step:
            change(anchor, True)
            return
        values = change(room(), False)
        means = [anchor[:, part] + values[:, part] for part in frozen]
        self._hand_in(place.start, values.neg_(), frozen, means)

    def step_towards(
        self, place: slice, mean: Tensor, frozen: Sequence[slice], room: Tensor
    ) -> None:
        """Do as ``add_change``, where the children have sent their models and this is the mean."""
        gradient = torch.sub(self.anchor[:, place], mean, out=room)
        self._hand_in(place.start, gradient, frozen, [mean[:, part].clone() for part in frozen])

    def flush(
        self, step: int, background: bool = False, is_flat: bool = False, has_zeros: bool = False
    ) -> None:
        """Take the step that has waited for the last stretch. Collective over a worker's shards.

        The change ``is_flat`` if whoever combined it has flattened its spectrum already. If the
        round ``has_zeros``, the values that it has not changed stay as they are.
        """
        if self.waits:
            gradient, self._gradient = self._gradient, None
            gradient = torch.zeros_like(self.anchor[0]) if gradient is None else gradient
            still = self._still(gradient) if has_zeros else None
            self._transform(0, gradient, self.vectors, step, background, is_flat)
            if still is not None:
                for vector in gradient, *self._outer_vectors():
                    vector.masked_fill_(still, 0)
            self._apply(0, gradient)

    def flatten(
        self, changes: Mapping[int, Tensor], step: int, background: bool, has_zeros: bool
    ) -> None:
        """Flatten the hidden matrices among these, by position, ahead of a ``flush`` that is told
        so. Collective over a worker's shards.
        """
        zeros = [(change, change == 0) for change in changes.values() if has_zeros]
        for transform in (e for e in self._transforms if isinstance(e, FlattenSpectrum)):
            self._transform_matrices(transform, changes, step, background)
        for change, still in zeros:
            change.masked_fill_(still, 0)

    def rehearse(self, gradient: Tensor, step: int, has_zeros: bool = False) -> None:
        """Turn a whole pseudo-gradient into the anchor that it would give. No state changes."""
        assert self.outer is not None
        vectors = {name: vector.clone() for name, vector in self.vectors.items()}
        still = self._still(gradient) if has_zeros else None
        self._transform(0, gradient, vectors, step, background=False)
        self.outer.rehearse(gradient)
        if still is not None:
            torch.where(still, self.anchor[0], gradient, out=gradient)

    def overwrite(self, place: slice, values: Tensor) -> None:
        """Set a stretch of the anchor after the outer step, and forget its momentum."""
        self.anchor[:, place] = values
        for vector in self._outer_vectors():
            vector[place] = 0

    def anchor_of(self, position: int) -> Tensor:
        """The anchor of a tensor that is held whole, in its shape."""
        return self._shaped(self.anchor[0], position)

    def state_of(self, position: int) -> dict[str, Any]:
        """All outer state of a tensor that is held whole, by name."""
        own = {name: self._shaped(vector, position) for name, vector in self.vectors.items()}
        return own if self.outer is None else own | self.outer.state_of(position)

    def load_states(self, states: dict[int, dict[str, Any]]) -> None:
        """Take up, by position, what ``state_of`` gave. The dicts are spent by this."""
        for position, state in states.items():
            for name in self.vectors.keys() & state.keys():
                self._shaped(self.vectors[name], position).copy_(state.pop(name))
        if self.outer is not None:
            self.outer.load_states(states)

    def _still(self, gradient: Tensor) -> Tensor | None:
        """Find the values that no child has changed, which a flat spectrum must leave alone."""
        if self.recipe is None:
            return None
        still = gradient == 0
        for momentum in self._outer_vectors() if self.level.rounds_to_zero else ():
            still &= momentum == 0  # It may only have been rounded away, if it has ever moved.
        return still

    def _outer_vectors(self) -> list[Tensor]:
        return [] if self.outer is None else [*self.outer.export()[0].values()]

    def _hand_in(
        self, start: int, gradient: Tensor, frozen: Sequence[slice], means: Sequence[Tensor]
    ) -> None:
        values = cleared(gradient, frozen)[0]
        for part, mean in zip(frozen, means, strict=True):
            self._frozen_means.append((slice(start + part.start, start + part.stop), mean))
        if not self.waits:
            self._transform(start, values, self.vectors, step=0, background=False)
            self._apply(start, values)
            return
        if self._gradient is None:
            self._gradient = torch.zeros_like(self.anchor[0])
        self._gradient[start : start + len(values)] = values

    def _transform(
        self,
        start: int,
        gradient: Tensor,
        vectors: dict[str, Tensor],
        step: int,
        background: bool,
        is_flat: bool = False,
    ) -> None:
        """Run the outer transforms in place, each on as much at once as it needs."""
        for transform in self._transforms:
            if is_flat and isinstance(transform, FlattenSpectrum):
                continue
            if transform.needs is Needs.MATRIX:
                held = {position: self._shaped(gradient, position) for position in self.held}
                self._transform_matrices(transform, held, step, background)
                continue
            whole = [self.places[position] for position in self.held]
            stretch = slice(start, start + len(gradient))
            for part in [stretch] if transform.needs is Needs.BLOCK else whole:
                values = gradient[part.start - start : part.stop - start]
                state = {key: vectors[_name(transform, key)][part] for key in transform.init()}
                values.copy_(transform.update(values, state, Inputs(anchor=self.anchor[0, part])))

    def _transform_matrices(
        self, transform: Transform, tensors: Mapping[int, Tensor], step: int, background: bool
    ) -> None:
        def change(matrix: Tensor) -> None:
            matrix.copy_(transform.update(matrix, {}, Inputs()))

        shards = {position: tensors[position] for position in self.matrices if position in tensors}
        if self.join_shards is not None:
            self.join_shards(change, shards, step, background)
            return
        for matrix in shards.values():
            change(matrix)

    def _apply(self, start: int, gradient: Tensor) -> None:
        if self.outer is None:
            self.anchor[0, start : start + len(gradient)] -= gradient
        elif len(gradient):
            self.outer.update(start, gradient)
        while self._frozen_means:
            place, mean = self._frozen_means.pop()
            self.anchor[:, place] = mean

    def _shaped(self, vector: Tensor, position: int) -> Tensor:
        return vector[self.places[position]].view(self.span.shapes[position])


def _name(transform: Transform, key: str) -> str:
    """Checkpoints and snapshots store a transform's vector under this name."""
    return f"{type(transform).__name__}.{key}"
