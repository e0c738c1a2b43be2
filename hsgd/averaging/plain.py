"""The plain weighted mean, and keeping non-finite values out of any mean."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import replace

from hsgd.averaging.blocks import Rows
from hsgd.averaging.local import LocalState
from hsgd.errors import SyncError
from hsgd.hierarchy import Group
from hsgd.transport.header import Header, Operation, Roll, describe_meeting
from hsgd.transport.payload import Payload


class PlainRounds:
    def __init__(self, local: LocalState) -> None:
        self._local, self._transport = local, local.transport

    def announce(self, header: Header, payload: Payload | None = None) -> Header:
        """The header, completed by a look at the local workers' tensors."""
        payload = payload or self._local.replicas.payload()
        broken = tuple(self._transport.local_workers[row] for row in payload.nonfinite_rows())
        return replace(header, layout=payload.checksum, nonfinite=broken)

    def hold(self, groups: Sequence[Group], header: Header) -> Roll:
        if all(len(group.workers) == 1 for group in groups):
            return self._transport.meet(groups, header)
        payload = self._local.replicas.payload()
        roll = self._transport.meet(groups, self.announce(header, payload))
        if not roll.nonfinite:
            self._transport.combine(groups, payload)
            return roll
        group = next(each for each in groups if roll.nonfinite[0] in each.workers)
        if self.can_heal(group, header, roll.nonfinite):
            self._transport.combine(groups, payload, roll.nonfinite)
            if header.operation is not Operation.AVERAGED:
                self.heal(group, header, roll.nonfinite)
        return roll

    def can_heal(self, group: Group, header: Header, broken: Sequence[int]) -> bool:
        """False if the whole group is broken, and must wait for its parent's round. May raise."""
        hopeless = len(broken) == self._transport.hierarchy.workers
        if hopeless or not self._local.heals:
            message = f"{_finding(group, header, broken)}; nothing was averaged"
            error = SyncError(message, step=header.step, level=group.level, worker=broken[0])
            self._transport.fail(error)
        return len(broken) < len(group.workers)

    def rescue(self, group: Group, header: Header, broken: Sequence[int]) -> None:
        """Give the broken workers the mean of the others, who keep what they have."""
        own = self._local.replicas.payload()
        lists = own.mean, own.mean_with_infinities, own.first
        copies = Payload(*([tensor.clone() for tensor in each] for each in lists))
        roll = self._transport.meet([group], self.announce(header, own))
        left_out = sorted({*broken, *roll.nonfinite})
        if self.can_heal(group, header, left_out):
            self._transport.combine([group], copies, left_out)
            if self._transport.local_workers[0] in broken:
                for tensor, mean in zip(own.tensors, copies.tensors, strict=True):
                    tensor.copy_(mean)

    def heal(self, group: Group, header: Header, broken: Sequence[int]) -> None:
        """They have taken the result. Only a rank heals, so there is one local worker."""
        warnings.warn(
            f"{_finding(group, header, broken)}: left out of the mean, given the result, and "
            "optimizer state reset",
            RuntimeWarning,
            stacklevel=2,
        )
        if self._transport.local_workers[0] in broken:
            self._local.learners()[0].optimizer.state.clear()
            if self._local.drift is not None:
                self._local.drift.restart_sums(Rows([0]))


def _finding(group: Group, header: Header, broken: Sequence[int]) -> str:
    culprits = ", ".join(f"worker {each}" for each in broken[:8])
    return (
        f"{describe_meeting(header, group.level)} found non-finite parameters or buffers "
        f"(NaN or infinity) on {culprits}"
    )
