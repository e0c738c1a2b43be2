"""Holding the rounds that the scheduler has found due, and what follows each. All is collective."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from hsgd.comm.handshake import Header, Operation
from hsgd.engine import aggregation, healing
from hsgd.engine.round import Outcome, Round
from hsgd.engine.summary import ParameterSummary
from hsgd.schedule.hierarchy import Group

if TYPE_CHECKING:
    from hsgd.engine.scheduler import RoundScheduler


def climb(scheduler: RoundScheduler, outermost: list[Group], header: Header) -> int | None:
    """Hold the rounds inside these groups of one level, innermost first, and then theirs."""
    if scheduler.state is None:
        return hold_plainly(scheduler, outermost, header)
    top, workers = outermost[0].level, {w for group in outermost for w in group.workers}
    for level in range(top + 1):
        groups = [group for group in scheduler.groups_at(level) if group.workers[0] in workers]
        if level in scheduler.with_state:
            most = _hold_with_rules(scheduler, groups, header, level == top)
        elif level == top or level + 1 in scheduler.with_state:  # Else the next mean covers it.
            most = hold_plainly(scheduler, groups, header)
            scheduler.state.follow_model(level, workers)
    return most


def hold_plainly(scheduler: RoundScheduler, groups: Sequence[Group], header: Header) -> int | None:
    """Try again until the members sync the same parameters."""
    while (outcome := try_plainly(scheduler, groups, header)).summary is not None:
        pass
    return outcome.all_finished_after


def try_plainly(scheduler: RoundScheduler, groups: Sequence[Group], header: Header) -> Outcome:
    """Take the plain mean, unless the outcome's summary shows that the parameters differ."""
    # A lone worker has nobody to average with. But before other jobs get its model, it too
    # must look for non-finite values.
    must_check = scheduler.context.elastic is not None and header.operation is Operation.SYNCHRONIZE
    follows_inner = header.operation is Operation.ROUND and scheduler.clock > scheduler.warmup_steps
    anchors = None if follows_inner else aggregation.anchors_in(scheduler.state, groups[0].level)
    if all(len(group.workers) == 1 for group in groups) and not (must_check or anchors):
        return Outcome(header.step, False, [], all_finished_after=header.finished_after)
    header, state, counts = _announced(scheduler, header), scheduler.state, _counts(scheduler)
    land = state.land_deferred if state and header.finished_after is not None else None
    outcome = Round(
        scheduler.context, groups, header, counts, land_deferred=land, anchors=anchors
    ).run()
    conclude(scheduler, groups, header.operation, outcome, replaced=True)
    if outcome.summary is not None:
        adopt_summary(scheduler, ParameterSummary(*outcome.summary))
    return outcome


def agree_on_parameters(scheduler: RoundScheduler) -> None:
    """Make all workers sync the same parameters, before the levels change."""
    comm, (everyone,) = scheduler.comm, scheduler.everyone
    comm.handshake([everyone], Header(Operation.CHANGE_OF_LEVELS, scheduler.clock))
    own = ParameterSummary.of(scheduler.context.replicas.synced, _counts(scheduler))
    heard = [ParameterSummary(*each) for each in comm.gather(everyone, [*own])]
    merged, alike = ParameterSummary.merged(heard, [False] * len(heard))
    if not alike:
        adopt_summary(scheduler, merged)


def adopt_summary(scheduler: RoundScheduler, summary: ParameterSummary) -> None:
    """Sync these parameters from now on."""
    replicas = scheduler.context.replicas
    replicas.synced.adopt(summary.positions, summary.moving, summary.precision)
    replicas.widen()
    if (state := scheduler.renew_state(anyway=not summary.nested)) is not None:
        for count in summary.counts if summary.nested else ():
            state.grow(scheduler.clock, count)
        state.follow_user(scheduler.clock)


def conclude(
    scheduler: RoundScheduler,
    groups: Sequence[Group],
    operation: Operation,
    outcome: Outcome,
    replaced: bool,
) -> None:
    """Do what follows any round. It may have ``replaced`` all of its members' tensors."""
    if broken := outcome.nonfinite:
        group = next(group for group in groups if broken[0] in group.workers)
        header = Header(operation, outcome.step)
        healing.raise_or_heal(scheduler.context, scheduler.state, group, header, broken, replaced)
    scheduler.rounds_moved += operation is not Operation.AVERAGED
    scheduler.context.replicas.renew(scheduler.context.rows_of(groups))
    if tuple(groups) == scheduler.everyone and operation is not Operation.AVERAGED:
        scheduler.context.replicas.synced.put_to_rest(outcome.frozen)


def _hold_with_rules(
    scheduler: RoundScheduler, groups: list[Group], header: Header, top: bool
) -> int | None:
    assert scheduler.state is not None
    outcomes = scheduler.state.hold(groups, _announced(scheduler, header), top)
    if outcomes and outcomes[0].summary is not None:
        adopt_summary(scheduler, ParameterSummary(*outcomes[0].summary))
        return _hold_with_rules(scheduler, groups, header, top)
    for group, outcome in zip(groups, outcomes, strict=False):
        conclude(scheduler, [group], header.operation, outcome, not top or group.fragments == 1)
    if outcomes:
        scheduler.state.follow_model(groups[0].level, {w for g in groups for w in g.workers})
    elif header.finished_after is not None:
        outcomes = [scheduler.state.in_flight[groups[0]][-1].wait()]
    return outcomes[0].all_finished_after if outcomes else None


def _announced(scheduler: RoundScheduler, header: Header) -> Header:
    header = scheduler.context.announce(header)
    if scheduler.state is not None:
        scheduler.state.grow(scheduler.clock)
        scheduler.context.refresh()
    return header


def _counts(scheduler: RoundScheduler) -> Sequence[int]:
    return () if scheduler.state is None else scheduler.state.counts
