"""Making tensors equal on all workers outside the rounds. Only those that differ are sent.

All workers must call each of these functions together.
"""

from __future__ import annotations

import zlib
from collections.abc import Mapping

from torch import Tensor

from hsgd.comm.handshake import Header, Operation
from hsgd.comm.ranks import RankCommunicator
from hsgd.engine import aggregation
from hsgd.replica.learners import Learner
from hsgd.replica.payload import Payload
from hsgd.replica.rank import RankReplica
from hsgd.replica.tensors import as_real, checksum_of, has_mean, local_view, plain_parts
from hsgd.rules.spread import Spread, means_of_variances
from hsgd.schedule.recipes import Aggregate


def differing(comm: RankCommunicator, header: Header, tensors: Mapping[str, Tensor]) -> list[str]:
    """Return the names of the tensors that are not the same on all workers, by their checksums."""
    everyone = comm.hierarchy.everyone
    comm.handshake([everyone], header)
    sums = [checksum_of(tensor) for tensor in tensors.values()]
    if len(set(comm.gather(everyone, zlib.crc32(repr(sums).encode())))) == 1:
        return []
    heard = comm.gather(everyone, sums)
    return [
        name
        for at, name in enumerate(tensors)
        if any(theirs[at : at + 1] != [sums[at]] for theirs in heard)
    ]


def share(
    comm: RankCommunicator,
    operation: Operation,
    step: int,
    tensors: Mapping[str, Tensor],
    averaged: frozenset[str] = frozenset(),
    aggregates: Mapping[int, Aggregate] | None = None,
) -> None:
    """Give the tensors in ``averaged`` the weighted mean, and the others worker 0's values.

    The levels that have one of the ``aggregates`` treat both kinds as their rounds treat buffers.
    """
    forms = [(part.dtype, *part.shape) for t in tensors.values() for part in plain_parts(t)]
    payload, header = Payload(), Header(operation, step, zlib.crc32(repr(forms).encode()))
    names = differing(comm, header, tensors)
    # Variances that are equal so far still gain the spread of their means.
    pooled = {
        v: m for v, m in means_of_variances(averaged).items() if m in names and not aggregates
    }
    spread = Spread({n: local_view(tensors[n])[None] for n in sorted({*pooled, *pooled.values()})})
    payload.mean_with_infinities += spread.payload.mean
    for name in names:
        if name in averaged and has_mean(tensors[name]):
            payload.mean_with_infinities.append(as_real(local_view(tensors[name])).unsqueeze(0))
        else:
            payload.first += [as_real(part).unsqueeze(0) for part in plain_parts(tensors[name])]
    everyone, values = comm.hierarchy.everyone, aggregation.Values(payload, comm.local_workers)
    aggregation.combine(comm, everyone, aggregates or {}, values)
    spread.add_to_variances()


def copy_from_first_worker(
    comm: RankCommunicator, operation: Operation, step: int, replica: RankReplica
) -> None:
    """Give every worker the whole model of worker 0.

    Master copies are sent too if all workers have the same ones, so that they agree to the last
    digit. Otherwise each worker sets its own from the parameters.
    """
    learner, tensors = Learner(replica.optimizer), replica.everything()
    listed = learner.listed()
    found = replica.masters.find(learner, listed)
    copies = {
        f"master {at}/{n}": (p, copy)
        for at, p in enumerate(listed)
        for n, copy in enumerate(found.get(id(p), ()))
    }
    comm.handshake([everyone := comm.hierarchy.everyone], Header(operation, step))
    alike = len(set(comm.gather(everyone, zlib.crc32(repr([*copies]).encode())))) == 1
    share(comm, operation, step, tensors | {n: copy for n, (_, copy) in copies.items() if alike})
    for parameter, copy in () if alike else copies.values():
        local_view(copy).copy_(local_view(parameter))
