"""This job's place in a level whose children come and go: joining, catching up, ending together.

Such a job is one child of the last level, and all that it learns of the others comes through that
level's ``ElasticExchange``. Every function here that takes a scheduler is collective over the job.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from hsgd.comm.exchange import ElasticExchange
from hsgd.comm.handshake import Operation
from hsgd.engine import handover
from hsgd.engine.state import RuleState
from hsgd.rules.chain import Chain
from hsgd.rules.description import describe_rule
from hsgd.schedule.hierarchy import Hierarchy
from hsgd.schedule.level import OPTIONS, Level

if TYPE_CHECKING:
    from hsgd.engine.scheduler import RoundScheduler

#: The others may close a round while a job catches up. Seldom twice, as they then wait for it.
_MOST_CHASES = 3
#: Where a state dict keeps the job's position, among the observers' entries.
_POSITION_KEY = "sites"


def as_one_child(given: Hierarchy) -> Hierarchy:
    """Check a job's levels, and put a level of the whole job before the last if there is none."""
    *inner, last = given.levels
    for name in last.options:
        if reason := OPTIONS[name].not_across_sites:
            raise ValueError(f"{name} does not work on the level that spans sites: {reason}")
    if len(given.children(given.everyone)) > 1:
        inner.append(Level(given.everyone.interval))
    return Hierarchy([*inner, last], given.workers, given.hosts)


def under_the_same_rule(state: RuleState, new: Hierarchy) -> Hierarchy:
    """Refuse new levels unless they change nothing that the other jobs rely on.

    An outer optimizer counts by what its factory builds, since ``partial`` and ``lambda`` give a
    new object each time. The one that is running stays.
    """
    *inner, last = new.levels
    current, chains = state.last.level, [fragment.chain for fragment in state.last.fragments]
    built = chains
    if last.outer_optimizer != current.outer_optimizer:
        built = [Chain(last, chain.span, state.context.storage) for chain in chains]
    if describe_rule(last, built) == describe_rule(current, chains):
        last = replace(last, outer_optimizer=current.outer_optimizer)
        kept = Hierarchy([*inner, last], new.workers, new.hosts)
        if handover.is_retiming(state.hierarchy, kept):
            return kept
    raise ValueError("across sites, only periods and the overlap's length may change")


def catch_up(scheduler: RoundScheduler, keep_learning: bool) -> bool:
    """Bring the job to the run's newest round. Return whether the others have finished there.

    If it may ``keep_learning``, each worker moves as the anchor does, and so its own training goes
    into the next round. Otherwise all take the anchor.
    """
    exchange, state = _parts_of(scheduler)
    last, steps = state.last, scheduler.steps
    with scheduler.stopwatch.timing(Operation.CATCHING_UP), scheduler.precisely(), torch.no_grad():
        scheduler.land(None)
        state.land_deferred(last.group.level, None)
        before = [fragment.chain.anchor.clone() for fragment in last.fragments if keep_learning]
        progress = exchange.catch_up(last.group, steps, keep_learning)
        if progress.keeps_learning:
            state.follow_anchor(before)
        else:
            state.take_anchor()
            for fragment in last.fragments:
                if fragment.chain.feedback.residual is not None:
                    fragment.chain.feedback.residual.stored.zero_()
            scheduler.at_common_point = True
    scheduler.steps, scheduler.has_just_caught_up = progress.step, True
    for observer in scheduler.observers if progress.step != steps else ():
        observer.on_jump()
    return progress.finished


def before_round(scheduler: RoundScheduler) -> bool:
    """Make sure that a job which has just caught up is not late already. False if the run is over.

    An overlapped round shows only as it lands that its contribution came late. A job that caught up
    then would be late for the next round too, and for ever. So it looks before it sends.
    """
    exchange, state = _parts_of(scheduler)
    group = state.last.group
    if state.last.level.overlap_steps and not state.context.phase(scheduler.steps) % group.interval:
        for _ in range(_MOST_CHASES):
            if not exchange.is_overtaken(scheduler.steps):
                break
            if catch_up(scheduler, keep_learning=True):
                return False
        scheduler.has_just_caught_up = False
    return True


def after_round(scheduler: RoundScheduler) -> None:
    """Once no round is in flight: catch up if the last was missed, and tell the observers."""
    exchange, state = _parts_of(scheduler)
    if state.last.group in state.in_flight:
        return
    if behind := exchange.position.behind:
        catch_up(scheduler, keep_learning=behind == "late")
    for report in exchange.reports():
        for observer in scheduler.observers:
            observer.on_contributors(report)


def finish(scheduler: RoundScheduler) -> bool:
    """Take the exact mean of all jobs' models. False if another turns out to be training still."""
    exchange, state = _parts_of(scheduler)
    context = state.context
    with scheduler.stopwatch.timing(Operation.SYNCHRONIZE), torch.no_grad():
        context.refresh()
        while not exchange.finish(scheduler.steps, context.parameters, context.payload.buffers):
            if not catch_up(scheduler, keep_learning=True):
                return False
        state.take_anchor()
    after_round(scheduler)
    return True


@contextlib.contextmanager
def away(scheduler: RoundScheduler) -> Iterator[None]:
    """Let the other jobs go on without this one inside ``with``, and then catch up."""
    exchange, _ = _parts_of(scheduler)
    scheduler.land(None)
    after_round(scheduler)
    exchange.pause(scheduler.steps)
    yield
    catch_up(scheduler, keep_learning=True)


def saved_position(scheduler: RoundScheduler) -> dict[str, Any]:
    """Say where the job stands, for a state dict. Local."""
    exchange, state = _parts_of(scheduler)
    for flight in state.in_flight.values():  # Its end moves the position.
        flight.wait()
    return {_POSITION_KEY: exchange.position._asdict()}


def stands_at(scheduler: RoundScheduler, saved: dict[str, Any]) -> bool:
    """Say whether the job is now where ``saved_position`` found it, and was not behind. Local."""
    then, now = saved.get(_POSITION_KEY, {}), saved_position(scheduler)[_POSITION_KEY]
    if then.get("run") != now["run"]:
        raise ValueError(
            "this state was not saved in the run that the store holds. To start a run from a "
            "checkpoint, load hsgd.load_mean(folder) into the model before constructing HSGD"
        )
    return then == now and not then["behind"]


def _parts_of(scheduler: RoundScheduler) -> tuple[ElasticExchange, RuleState]:
    assert scheduler.context.elastic is not None and scheduler.state is not None
    return scheduler.context.elastic, scheduler.state
