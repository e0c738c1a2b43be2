"""Passing the rules' state from one hierarchy to another."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hsgd.comm.base import ChunkTask, at_once
from hsgd.comm.handshake import Header, Operation
from hsgd.engine import landing, tasks
from hsgd.engine.fragment import Fragment
from hsgd.engine.group import GroupState
from hsgd.engine.state import RuleState
from hsgd.engine.tasks import ChunkContext, Rule
from hsgd.replica.chunks import Rows
from hsgd.rules.residual import Residual
from hsgd.schedule.hierarchy import Hierarchy

_ONE_ROW = Rows([0])


class _OuterState(NamedTuple):
    """An outer optimizer's state as if one worker held it all, by parameter."""

    elementwise: dict[str, list[Tensor]]
    counters: dict[int, dict[str, float]]


def is_retiming(old: Hierarchy, new: Hierarchy) -> bool:
    """Whether all state keeps its shape, its meaning and its connection."""

    def shape(hierarchy: Hierarchy) -> list[object]:
        return [
            (
                [group.workers for group in groups],
                *map(bool, (each.has_rules, each.compress, each.overlap_steps)),
                *(each.correct_drift, each.outer_optimizer, each.fragments),
                *(each.eager, each.residual_in_model, each.by_pieces),
            )
            for each, groups in zip(hierarchy.levels, hierarchy.groups, strict=True)
        ]

    return shape(old) == shape(new)


def check(old: RuleState | None, new: RuleState | None) -> None:
    """Refuses alike on all workers, whose outer optimizers are the same."""
    for before, after in _successions(old, new):
        outer = before.fragments[0].outer
        assert outer is not None
        if not outer.is_elementwise and _holding(before) != _holding(after):
            raise ValueError(
                f"the outer {outer.name}'s state cannot move to other groups or fragments, nor to "
                "or from compression: keep those, or drop the outer optimizer first"
            )


class Inheritance:
    """Collective, under the old hierarchy. What compression still owes goes into the models.

    ``lazily``, the last level's anchor passes on too if it can, so that no exact mean is needed.
    """

    def __init__(
        self, old: RuleState | None, new: RuleState | None, step: int, lazily: bool = False
    ) -> None:
        self._old, self._new = old, new
        self.anchor: list[Tensor] = []
        self._heirs: list[tuple[GroupState, GroupState, _OuterState | None]] = []
        if old is None:
            return
        old.context.look()
        heirs = dict(_successions(old, new))
        for each in old.groups.values():
            old.context.comm.handshake([each.group], Header(Operation.CHANGE_OF_LEVELS, step))
            _repay(each)
            if each in heirs:
                self._heirs.append((each, heirs[each], _gathered(each)))
        if lazily and new and _keeps_anchor(old.hierarchy, new.hierarchy):
            last = old.groups[old.hierarchy.everyone]
            self._origin = max(each.anchor_checksum for each in last.fragments)
            for fragment in last.fragments:
                _gather_into(self.anchor, last, fragment, functools.partial(_anchor, fragment))

    def settle(self) -> None:
        """Once the new state has started from the common model."""
        for before, after, state in self._heirs:
            for at, fragment in enumerate(after.fragments):
                assert fragment.outer is not None
                if state is None:
                    fragment.outer.inherit(before.fragments[at].outer)  # type: ignore[arg-type]
                elif (first := fragment.span.tensors.start) in state.counters:
                    held = {k: _held_part(fragment, each) for k, each in state.elementwise.items()}
                    fragment.outer.take(held, state.counters[first])
        old, new = self._old, self._new
        for fragment in new.groups[new.hierarchy.everyone].fragments if new and self.anchor else ():
            fragment.anchor_checksum, values = self._origin, _held_part(fragment, self.anchor)
            for at, place in fragment.held.items():
                fragment.anchor_at(at).copy_(values[place])
        if old and new and old.drift and new.drift and _keeps_drift(old.hierarchy, new.hierarchy):
            new.drift.take_terms(old.drift)


def _keeps_anchor(old: Hierarchy, new: Hierarchy) -> bool:
    same = old.children(old.everyone) == new.children(new.everyone)
    return same and old.levels[-1].sends_changes and new.levels[-1].sends_changes


def _anchor(fragment: Fragment, ctx: ChunkContext) -> ChunkTask[Any]:
    return at_once(fragment.anchor_at(ctx.at) if ctx.assignment.holds else None)


def _keeps_drift(old: Hierarchy, new: Hierarchy) -> bool:
    """A worker's terms add up to the way from its own gradient to everyone's, if all levels
    correct. Otherwise they mean something only for the groups that made them.
    """

    def corrected(hierarchy: Hierarchy) -> set[object]:
        return {
            (group.workers, hierarchy.children(group))
            for level, groups in zip(hierarchy.levels, hierarchy.groups, strict=True)
            if level.correct_drift
            for group in groups
        }

    return all(level.correct_drift for level in new.levels) or corrected(old) <= corrected(new)


def _successions(
    old: RuleState | None, new: RuleState | None
) -> list[tuple[GroupState, GroupState]]:
    """Groups that keep their members and their kind of outer optimizer."""

    def with_outer(state: RuleState | None) -> dict[object, GroupState]:
        return {
            (group.workers, outer.name): each
            for group, each in (state.groups.items() if state else ())
            if (outer := each.fragments[0].outer) is not None
        }

    after = with_outer(new)
    return [(each, after[key]) for key, each in with_outer(old).items() if key in after]


def _holding(state: GroupState) -> object:
    """Who holds which tensors of a state that is not pooled."""
    holders = state.children if state.level.sends_changes else None
    return holders, [each.span.tensors for each in state.fragments]


def _repay(state: GroupState) -> None:
    """Add the residuals to the models, and to the drift terms."""

    def owed(
        fragment: Fragment, own: Residual | None, pooled: Residual | None, ctx: ChunkContext
    ) -> ChunkTask[Any]:
        common = pooled.read(fragment.owned[ctx.at]) if pooled and ctx.assignment.is_root else 0
        if pooled is not None:
            common = yield from ctx.path.broadcast(
                common if ctx.assignment.is_root else None, ctx.form
            )
        return (
            common
            if own is None or not ctx.assignment.holds
            else own.read(fragment.held[ctx.at]) + common
        )

    for fragment in (each for each in state.fragments if each.residual or each.mean_residual):
        span, assignments = fragment.span, fragment.plan.assignments
        rule = functools.partial(owed, fragment, fragment.residual, fragment.mean_residual)
        models = _whole(state, fragment, rule, len(state.representatives))
        landing.add(state, fragment.chunks(), assignments, models, state.context.payload.overlaps)
        if fragment.drift_residual is not None and state.drift is not None:
            terms = _whole(
                state, fragment, functools.partial(owed, fragment, None, fragment.drift_residual)
            )
            landing.add(
                state, span.chunks(state.drift.terms, assignments), assignments, terms, False
            )
            state.drift.note_gains(span.tensors, state.members)


def _gathered(state: GroupState) -> _OuterState | None:
    """``None`` for state that couples values, and so stays where it is."""

    def of_holder(fragment: Fragment, vector: Tensor | None, ctx: ChunkContext) -> ChunkTask[Any]:
        own = ctx.empty(1, ctx.form).zero_() if ctx.at in fragment.held else None
        if own is not None and vector is not None:
            own[0] = vector[fragment.held[ctx.at]]
        return at_once(own) if fragment.coding else ctx.path.broadcast(own, ctx.form)

    found, context = _OuterState({}, {}), state.context
    for fragment in state.fragments:
        assert fragment.outer is not None
        if not fragment.outer.is_elementwise:
            return None
        vectors, counters = fragment.outer.export()
        heard = context.comm.gather(state.group, [sorted(vectors), counters])
        keys, counters = max(heard, key=lambda each: len(each[0]))
        for key in keys:
            rule = functools.partial(of_holder, fragment, vectors.get(key))
            _gather_into(found.elementwise.setdefault(key, []), state, fragment, rule)
            found.counters.update(dict.fromkeys(fragment.span.tensors, counters))
    return found


def _gather_into(model: list[Tensor], state: GroupState, fragment: Fragment, rule: Rule) -> None:
    """Into tensors that are shaped like the parameters, which it makes if there are none."""
    whole, assignments = _whole(state, fragment, rule), fragment.plan.assignments
    if not model:
        model += [whole.new_zeros(1, *each.shape[1:]) for each in state.context.parameters]
    for chunk, assignment in zip(
        fragment.span.chunks(model, assignments), assignments, strict=True
    ):
        chunk.write(_ONE_ROW, whole[:, assignment.start : assignment.stop])


def _whole(state: GroupState, fragment: Fragment, rule: Rule, rows: int = 1) -> Tensor:
    comm, (size, dtype, device) = state.context.comm, fragment.form
    whole = torch.empty(rows, size, dtype=dtype, device=device)
    comm.stream(tasks.filling(comm, state.group, fragment, rule, whole))
    return whole


def _held_part(fragment: Fragment, model: list[Tensor]) -> Tensor:
    """Of tensors that are shaped like the model, laid out like the anchor."""
    chunks = fragment.span.chunks(model, fragment.plan.assignments)
    parts = [
        chunks[at].read_into(_ONE_ROW, torch.empty_like(fragment.anchor_at(at)))
        for at in fragment.held
    ]
    return torch.cat([model[0].new_empty(1, 0), *parts], dim=1)[0]
