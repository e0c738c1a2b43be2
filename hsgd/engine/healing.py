"""What follows a round that has found non-finite values."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

from hsgd.comm.handshake import Header, Operation, describe_handshake
from hsgd.engine import run_anchor
from hsgd.engine.aggregation import anchors_in
from hsgd.engine.context import Context
from hsgd.engine.round import Round
from hsgd.engine.state import RuleState
from hsgd.errors import SyncError
from hsgd.replica.chunks import Rows
from hsgd.replica.several import forget_state
from hsgd.schedule.hierarchy import Group


def raise_or_heal(
    context: Context,
    state: RuleState | None,
    group: Group,
    header: Header,
    broken: Sequence[int],
    replaced: bool,
) -> None:
    """Raise, or give the ``broken`` workers sound weights and a fresh optimizer state.

    The round may have ``replaced`` all their tensors already. Only a rank heals, so there is one
    local worker.
    """
    if not _can_heal(context, group, header, broken) or header.operation is Operation.AVERAGED:
        return
    mine = tuple(worker for worker in context.comm.local_workers if worker in broken)
    if state is not None and len(broken) == len(group.workers):
        # Nobody in this job is sound, so it takes the result of the run's other jobs.
        run_anchor.take_anchor(state)
        if context.elastic is not None:
            context.elastic.forget_work("its model was not finite")
    elif state is not None and not replaced:
        # They take the mean of the others, who keep what they have.
        announced = context.announce(header)
        announced = announced._replace(nonfinite=mine or announced.nonfinite)
        anchors = anchors_in(state, group.level)
        rescue = Round(context, [group], announced, anchors=anchors).run(writes=bool(mine))
        if len(rescue.nonfinite) == context.comm.hierarchy.workers:
            _fail(context, group, header, rescue.nonfinite)
        state.follow_model(group.level, broken)
    warnings.warn(
        f"{_finding(group, header, broken)}: left out of the mean, given the result, and "
        "optimizer state reset",
        RuntimeWarning,
        stacklevel=2,
    )
    if mine:
        forget_state(context.inner)
        if state is not None and state.drift is not None:
            state.drift.restart_sums(Rows([0]))


def _can_heal(context: Context, group: Group, header: Header, broken: Sequence[int]) -> bool:
    """False if the whole group is broken, and must wait for its parent's round. May raise."""
    hierarchy = context.comm.hierarchy
    others_exist = context.has_joined and header.operation is not Operation.AVERAGED
    if not context.heals or (len(broken) == hierarchy.workers and not others_exist):
        _fail(context, group, header, broken)
    return len(broken) < len(group.workers) or group == hierarchy.everyone


def _fail(context: Context, group: Group, header: Header, broken: Sequence[int]) -> None:
    message = f"{_finding(group, header, broken)}; nothing was averaged"
    context.comm.fail(SyncError(message, step=header.step, level=group.level, worker=broken[0]))


def _finding(group: Group, header: Header, broken: Sequence[int]) -> str:
    culprits = ", ".join(f"worker {worker}" for worker in broken[:8])
    return (
        f"{describe_handshake(header, group.level)} found non-finite parameters or buffers "
        f"(NaN or infinity) on {culprits}"
    )
