"""The engine's round at the level that spans sites. Its one local child is the whole site."""

from __future__ import annotations

import warnings
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from hsgd.comm.base import ChunkTask, Constraints, at_once
from hsgd.comm.handshake import Participants
from hsgd.comm.store.documents import Record
from hsgd.engine import tasks
from hsgd.engine.context import Context
from hsgd.engine.fragment import Fragment
from hsgd.engine.fragment_sync import FragmentSync
from hsgd.engine.group import GroupState
from hsgd.engine.round import Outcome, Round
from hsgd.engine.summary import ParameterSummary
from hsgd.engine.tasks import ChunkContext
from hsgd.replica import extras
from hsgd.replica.chunks import Rows
from hsgd.replica.span import Span
from hsgd.schedule.hierarchy import Group, Hierarchy
from hsgd.sites import rule
from hsgd.sites.shared import legs_of, position_of
from hsgd.sites.site import Site
from hsgd.sites.tensor_index import TensorIndex
from hsgd.sites.tensor_io import Item, on_cpu

CHANGED = (
    "across sites, the trained parameters are fixed when the run is founded, but these have been "
    "added to, thawed or reshaped since. Make the change before constructing the optimizer"
)


class SiteFragment(Fragment):
    """Each tensor lies whole with one worker, so that sites of any size can swap it."""

    def _constraints(self) -> Constraints:
        whole = self.span.of(self._context.replicas.synced.enrolled)
        pairs = zip(self.span.starts, whole, strict=True)
        return (
            super()
            ._constraints()
            ._replace(unsplittable=[(start, each.numel()) for start, each in pairs])
        )

    def _held_matrices(self) -> list[int]:
        return [at for at in self.matrices if self.plan.held_ranges[at]]


class SiteTurn(FragmentSync):
    def part(self, census: ParameterSummary) -> dict[int, Tensor]:
        """By position, the coded change of each tensor that this rank holds."""
        fragment, wires = self.fragment, defaultdict(list)
        frozen, self._left = (
            fragment.span.parts_of(set(census.frozen), fragment.plan.assignments),
            {},
        )
        for ctx in legs_of(fragment, fragment.held):
            setting = self._read, Rows([0]), frozen.get(ctx.at, ()), ctx
            wire, self._left[ctx.at] = tasks.encoded(fragment, *setting)
            wires[position_of(fragment, ctx.at)].append(wire)
        return {at: torch.cat(each, dim=1)[0].cpu() for at, each in wires.items()}  # type: ignore[arg-type]

    def onwards(self, rule: tasks.Rule, steps_outer: bool) -> list[ChunkTask[None]]:
        """From the keepers' results to the models."""
        fragment, state = self.fragment, self._state
        self._skip(set())
        self._unsettled = steps_outer and fragment.outer is not None and fragment.outer.waits

        def with_residual(ctx: ChunkContext) -> ChunkTask[Any]:
            result, left = (yield from rule(ctx)), self._left.pop(ctx.at, None)
            return result if left is None else left.add_(result)

        paths = self._comm.paths([state.group], fragment.plan, fragment.span.dtype.itemsize)
        way = fragment.form, with_residual, self._write, self._shares
        return tasks.tasks(self._comm, fragment.plan, paths, *way)


class SiteRound(Round):
    _turn_class = SiteTurn
    _state: SiteGroup
    _record: Record | None = None

    def run(self, writes: bool = True) -> Outcome:
        outcome = super().run(writes)
        if self._record is not None:
            self._state.site.applied(self._record)
        return outcome

    def _all_finished_after(self, most: int) -> int | None:
        """Sites may have other periods, so they compare their progress in turns."""
        state, step = self._state, self.outcome.step
        if state.ended_at is not None and most <= state.ended_at:
            return max(most, state.ended_at - state.group.interval)
        due, interval = state.site.turns + 1, state.group.interval
        progress = state.site.all_finished(step, max(due - (step - most) / interval, 0))
        if progress is None:
            return None
        return step - min(max(round((due - progress) * interval), 1), interval)

    def _has_buffers(self, state: GroupState) -> bool:
        return self._state.site.shared.has_buffers(self.outcome.fragments[0])

    def _journeys(
        self, _: GroupState, participants: Participants, census: ParameterSummary
    ) -> list[ChunkTask[None]]:
        state, outcome, turn = self._state, self.outcome, self._turns[0]
        assert isinstance(turn, SiteTurn)
        site, number, index = state.site, outcome.fragments[0], state.index
        if rule.rule_of(state.level, state.fragments) != state.rule:
            raise ValueError("across sites, the outer optimizer's settings may not change in a run")
        shared, wires = site.shared, turn.part(census)
        items = [
            Item("change", e.place, wires[e.position]) for e in shared.held[number] if e.place.size
        ]
        items += shared.sample(number, site.turns // len(state.fragments))
        buffers = {index.buffer_named(key): each for key, each in self._extras.items()}
        own = shared.places(number)[1]
        items += [Item("buffer", place, on_cpu(buffers[place.name][0])) for place, _ in own]
        frozen = [index.parameters[at] for at in census.frozen if at in turn.fragment.span.tensors]
        self._record, payload = site.exchange(outcome.step, number, items, frozen)
        if self._record is None:  # the model keeps what it has sent, for its next round
            payload.hold(site.token, items)
            sent = shared.chunks_of(number, lambda place: payload.values(site.token, place))

            def unsent(ctx: ChunkContext) -> ChunkTask[Any]:
                return at_once(
                    turn.fragment.anchor_at(ctx.at) + sent(ctx) if ctx.assignment.holds else None
                )

            return turn.onwards(unsent, False)
        outcome.after = self._extras
        if outcome.overlapped:
            outcome.before = {key: each.clone() for key, each in outcome.after.items()}
        for place in dict(own):
            buffers[place.name][0] = shared.buffers[place.name]
        from_first = extras.as_payload(outcome.after), Rows([0]), state.group.workers[1:]
        ruled = turn.onwards(shared.rule(self._record, payload, turn.settle), True)
        return ruled + tasks.plain(self.comm, self._groups, *from_first)


class SiteGroup(GroupState):
    """Its anchor is the run's. Once joined, nothing that this site does alone may move it."""

    round_class = SiteRound
    index: TensorIndex

    def __init__(self, site: Site, context: Context, hierarchy: Hierarchy, group: Group) -> None:
        super().__init__(context, hierarchy, group, None)
        self.site, self.rule = site, dict[str, Any]()
        #: The step at which this site found that the others had finished without it.
        self.ended_at: int | None = None

    def add_fragment(self, span: Span, turn: int) -> None:
        if self.site.has_joined:
            raise ValueError(CHANGED)
        self.fragments.append(
            SiteFragment(self.context, self._hierarchy, self.group, 1, span, turn)
        )

    def due(self, step: int, outermost: bool) -> list[int]:
        return [self.site.turns % len(self.fragments)]

    def forget(self) -> None:
        if self.site.has_joined:
            warnings.warn(
                "weights were loaded after this site had joined the run, so their difference from "
                "the run's model counts as this site's training. To start a run from them, load "
                "them before constructing the optimizer",
                RuntimeWarning,
                stacklevel=2,
            )

    def start_from_model(self, anchor_checksum: int, step: int, first_fragment: int = 0) -> None:
        if not self.site.has_joined:
            super().start_from_model(0, step, first_fragment)
