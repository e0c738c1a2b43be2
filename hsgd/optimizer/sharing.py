"""Making tensors equal on all workers outside the rounds. Only those that differ travel."""

from __future__ import annotations

import zlib
from collections.abc import Mapping

from torch import Tensor

from hsgd.comm.handshake import Header, Operation
from hsgd.comm.ranks import RankCommunicator
from hsgd.engine import tasks
from hsgd.replica.chunks import Rows
from hsgd.replica.learners import Learner
from hsgd.replica.payload import Payload
from hsgd.replica.rank import RankReplica
from hsgd.replica.tensors import as_real, checksum_of, has_mean, local_view, plain_parts


def differing(comm: RankCommunicator, header: Header, tensors: Mapping[str, Tensor]) -> list[str]:
    """The names of those that are not the same on all. Collective."""
    everyone = comm.hierarchy.everyone
    comm.handshake([everyone], header)
    sums = [checksum_of(each) for each in tensors.values()]
    if len(set(comm.gather(everyone, zlib.crc32(repr(sums).encode())))) == 1:
        return []
    heard = comm.gather(everyone, sums)
    return [
        name
        for at, name in enumerate(tensors)
        if any(each[at : at + 1] != [sums[at]] for each in heard)
    ]


def share(
    comm: RankCommunicator,
    operation: Operation,
    step: int,
    tensors: Mapping[str, Tensor],
    averaged: frozenset[str] = frozenset(),
) -> None:
    """The ``averaged`` take the weighted mean, and the others worker 0's values. Collective."""
    forms = [(each.dtype, *each.shape) for t in tensors.values() for each in plain_parts(t)]
    payload, header = Payload(), Header(operation, step, zlib.crc32(repr(forms).encode()))
    for name in differing(comm, header, tensors):
        if name in averaged and has_mean(tensors[name]):
            payload.mean_with_infinities.append(as_real(local_view(tensors[name])).unsqueeze(0))
        else:
            payload.first += [as_real(each).unsqueeze(0) for each in plain_parts(tensors[name])]
    comm.stream(tasks.plain(comm, [comm.hierarchy.everyone], payload, Rows([0])))


def copy_from_first_worker(
    comm: RankCommunicator, operation: Operation, step: int, replica: RankReplica
) -> None:
    """The whole model. Master copies follow it, to their last digit if all workers have them."""
    learner, tensors = Learner(replica.optimizer), replica.everything()
    listed = learner.listed()
    found = replica.masters.find(learner, listed)
    copies = {
        f"master {at}/{n}": (each, copy)
        for at, each in enumerate(listed)
        for n, copy in enumerate(found.get(id(each), ()))
    }
    comm.handshake([everyone := comm.hierarchy.everyone], Header(operation, step))
    alike = len(set(comm.gather(everyone, zlib.crc32(repr([*copies]).encode())))) == 1
    share(comm, operation, step, tensors | {n: copy for n, (_, copy) in copies.items() if alike})
    for parameter, copy in () if alike else copies.values():
        local_view(copy).copy_(local_view(parameter))
