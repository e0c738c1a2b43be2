"""This job's place in a level whose children come and go: joining, catching up, ending together.

Such a job is one child of the last level, and all that it learns of the others comes through that
level's ``ElasticExchange``. Every function here that takes a scheduler is collective over the job.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any

import torch

from hsgd.comm.exchange import ElasticExchange
from hsgd.comm.handshake import Operation
from hsgd.engine import handover, run_anchor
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


@dataclass
class Turn:
    """The steps from one round across sites to the next, by the job's clock.

    A slow site takes fewer steps than its levels say, so that it comes in time. Its clock then
    skips the rest of the interval. ``due`` is ``None`` for a job that is not a site.
    """

    began: int = 0
    due: int | None = None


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


def plan_turn(scheduler: RoundScheduler) -> None:
    """Set the step of the next round across sites, if the job has joined any. Local."""
    if scheduler.context.elastic is not None:
        interval = scheduler.hierarchy.everyone.interval
        start = scheduler.clock - scheduler.context.phase(scheduler.clock) % interval
        length = scheduler.context.elastic.turn_length(interval)
        scheduler.turn.due = max(start + length, scheduler.clock + 1)


def skip_to_round(scheduler: RoundScheduler, may_chase: bool) -> None:
    """At a turn's end, move the clock to the end of an interval, where all levels have a round.

    An overlapped round shows only as it lands that its contribution came late. A job that caught up
    then would be late for the next round too, and for ever. So it ``may_chase`` before it sends.
    """
    exchange, state = _parts_of(scheduler)
    if scheduler.has_just_caught_up and may_chase and state.last.level.overlap_steps:
        for _ in range(_MOST_CHASES):
            if exchange.has_ended or not exchange.is_overtaken(scheduler.clock):
                break
            catch_up(scheduler, keep_learning=True)
        scheduler.has_just_caught_up = False
    scheduler.turn.due = scheduler.clock
    _move_clock(scheduler, -state.context.phase(scheduler.clock) % state.last.group.interval)


def end_turn(scheduler: RoundScheduler) -> None:
    """Hand the turn's work to the round that is about to open."""
    exchange, state = _parts_of(scheduler)
    length, scheduler.turn.began = scheduler.clock - scheduler.turn.began, scheduler.clock
    if not exchange.end_turn(state.last.group.interval, scheduler.clock, length):
        _drop_work(scheduler)


def catch_up(scheduler: RoundScheduler, keep_learning: bool) -> bool:
    """Bring the job to the run's newest round, and return whether it has kept its learning.

    If it may ``keep_learning``, each worker moves as the anchor does, and so its own training goes
    into the next round. Otherwise all take the anchor.
    """
    exchange, state = _parts_of(scheduler)
    last = state.last
    with scheduler.stopwatch.timing(Operation.CATCHING_UP), scheduler.precisely(), torch.no_grad():
        scheduler.land(None)
        state.land_deferred(last.group.level, None)
        before = [fragment.chain.anchor.clone() for fragment in last.fragments if keep_learning]
        if (outcome := exchange.catch_up(last.group, scheduler.clock, keep_learning)) == "keep":
            run_anchor.follow_anchor(state, before)
        else:
            _drop_work(scheduler)
            scheduler.turn.began = scheduler.clock  # The steps that were dropped no longer count.
        if outcome == "restart":
            run_anchor.forget_own(state, scheduler.clock)
    scheduler.has_just_caught_up = True
    _follow_count(scheduler)
    # Errors name the clock, so it should be the run's count wherever the periods allow.
    _move_clock(scheduler, max(scheduler.offset, 0) // last.group.period * last.group.period)
    return outcome == "keep"


def after_round(scheduler: RoundScheduler, may_pause: bool = True) -> None:
    """Tell the observers of the rounds that have landed, catch up if need be, and obey orders."""
    exchange, state = _parts_of(scheduler)
    if in_flight := len(state.in_flight.get(state.last.group, ())):
        if exchange.hear(in_flight):
            if scheduler.hierarchy.is_pipelined:
                _report(scheduler)
            return
        scheduler.land(None)
    exchange.hear(0)
    if exchange.position.behind:
        catch_up(scheduler, keep_learning=True)
    _report(scheduler)
    if exchange.must_leave:
        catch_up(scheduler, keep_learning=False)
    if may_pause:
        _wait_while_paused(scheduler)


def before_step(scheduler: RoundScheduler) -> bool:
    """Wait if the job has come into a paused run, or see whether an ended one has been reopened.

    Return whether the step's gradients are still those of the model.
    """
    is_kept = not scheduler.has_ended or catch_up(scheduler, keep_learning=True)
    # A stop that ends the wait only voids the step, so that a trainer can look before the next.
    return scheduler.has_ended or (_wait_while_paused(scheduler) and is_kept)


def finish(scheduler: RoundScheduler) -> bool:
    """Take the exact mean of all jobs' models. False if this job has missed that."""
    exchange, state = _parts_of(scheduler)
    context, scheduler.turn.began = state.context, scheduler.clock
    with scheduler.stopwatch.timing(Operation.SYNCHRONIZE), torch.no_grad():
        context.refresh()
        edited = context.intent.at_the_end(state.last.group) if context.intent else []
        model, buffers = context.parameters, context.payload.buffers
        if took_part := exchange.finish(scheduler.clock, model, buffers, edited):
            run_anchor.take_anchor(state)
        else:
            catch_up(scheduler, keep_learning=True)
    after_round(scheduler, may_pause=not took_part)
    plan_turn(scheduler)
    return took_part


@contextlib.contextmanager
def away(scheduler: RoundScheduler) -> Iterator[None]:
    """Let the other jobs go on without this one inside ``with``, and then catch up."""
    exchange, _ = _parts_of(scheduler)
    scheduler.land(None)
    after_round(scheduler)
    exchange.pause(scheduler.clock)
    yield
    catch_up(scheduler, keep_learning=True)


def saved_position(scheduler: RoundScheduler) -> dict[str, Any]:
    """Say where the job stands, for a state dict. Local."""
    exchange, state = _parts_of(scheduler)
    for group in state.in_flight:  # A round's end moves the position.
        state.in_flight.wait(group)
    own = {"offset": scheduler.offset, "work": exchange.saved_work(), **asdict(scheduler.turn)}
    return {_POSITION_KEY: exchange.position._asdict() | own}


def saved_offset(saved: dict[str, Any]) -> int:
    """Read from ``saved_position`` how far the run's count was ahead of the job's clock."""
    return int(saved.get(_POSITION_KEY, {}).get("offset", 0))


def stands_at(scheduler: RoundScheduler, saved: dict[str, Any]) -> bool:
    """Say whether the job is now where ``saved_position`` found it, and was not behind. Local."""
    then, now = saved.get(_POSITION_KEY, {}), saved_position(scheduler)[_POSITION_KEY]
    if then.get("run") != now["run"]:
        raise ValueError(
            "this state was not saved in the run that the store holds. To start a run from a "
            "checkpoint, load hsgd.load_mean(folder) into the model before its first step"
        )
    is_there = then["round"] == now["round"] and not (then["behind"] or now["behind"])
    return is_there and not scheduler.has_ended


def resume_turn(scheduler: RoundScheduler, saved: dict[str, Any]) -> None:
    """Take up the turn of a state that the job ``stands_at``. Local."""
    (exchange, state), then = _parts_of(scheduler), saved[_POSITION_KEY]
    in_turn = state.context.phase(scheduler.clock) % state.last.group.interval
    turn = Turn(then.get("began", scheduler.clock - in_turn), then.get("due", scheduler.turn.due))
    scheduler.turn = turn
    exchange.load_work(then.get("work"), scheduler.clock - turn.began)
    if state.last.group in state.in_flight:  # Its record has been heard, so no report will come.
        scheduler.offset = exchange.steps - turn.began


def restart_turn(scheduler: RoundScheduler, saved: dict[str, Any]) -> None:
    """Go back to the turn's first step, since the run has left ``saved`` behind. Local."""
    _parts_of(scheduler)[0].note_outdated(saved[_POSITION_KEY]["round"])
    scheduler.clock = max(scheduler.turn.began, scheduler.context.changed_at or 0)
    scheduler.turn.began = scheduler.clock
    scheduler.offset = _parts_of(scheduler)[0].steps - scheduler.clock


def _report(scheduler: RoundScheduler) -> None:
    reports = [*_parts_of(scheduler)[0].reports()]
    if reports:
        _follow_count(scheduler)
    for report in reports:
        for observer in scheduler.observers:
            observer.on_contributors(report)


def _wait_while_paused(scheduler: RoundScheduler) -> bool:
    """Return whether the job has kept its learning, which it has not if the run was rewound."""
    exchange, is_kept = _parts_of(scheduler)[0], True
    if not exchange.is_paused:
        return True
    for observer in scheduler.observers:
        observer.on_pause("the run is paused")
    while exchange.is_paused:
        with scheduler.stopwatch.stopped():
            has_news = exchange.wait_while_paused(scheduler.clock, lambda: scheduler.interrupted)
        if has_news:
            is_kept &= catch_up(scheduler, keep_learning=True)
            _report(scheduler)
    for observer in scheduler.observers:
        observer.on_pause(None)
    return is_kept


def _follow_count(scheduler: RoundScheduler) -> None:
    """The count is the last record's, plus the steps that this job has taken since that round."""
    offset = _parts_of(scheduler)[0].steps - scheduler.turn.began
    if offset != scheduler.offset:
        scheduler.offset = offset
        for observer in list(scheduler.observers):
            observer.on_jump()


def _move_clock(scheduler: RoundScheduler, by: int) -> None:
    """Move the clock and the turn alike, so that the run's count stays as it is."""
    scheduler.clock, scheduler.offset = scheduler.clock + by, scheduler.offset - by
    scheduler.turn = Turn(scheduler.turn.began + by, (scheduler.turn.due or 0) + by)


def _drop_work(scheduler: RoundScheduler) -> None:
    _, state = _parts_of(scheduler)
    scheduler.land(None)
    with torch.no_grad():
        run_anchor.take_anchor(state)
    for fragment in state.last.fragments:
        if fragment.chain.feedback.residual is not None:
            fragment.chain.feedback.residual.stored.zero_()
    scheduler.at_common_point = True


def _parts_of(scheduler: RoundScheduler) -> tuple[ElasticExchange, RuleState]:
    assert scheduler.context.elastic is not None and scheduler.state is not None
    return scheduler.context.elastic, scheduler.state
