"""Construction on real ranks: check that the workers agree, then start them from one model."""

from __future__ import annotations

import functools
import hashlib
import json
import re
import secrets
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from itertools import zip_longest
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from hsgd.comm.base import Communicator
from hsgd.comm.connection import CONSTRUCTION, Connection
from hsgd.comm.handshake import Operation, on_all
from hsgd.comm.options import TransportOptions
from hsgd.comm.ranks import RankCommunicator
from hsgd.engine.engine import Engine
from hsgd.errors import MismatchError
from hsgd.optimizer.sharing import copy_from_first_worker
from hsgd.replica.rank import RankReplica
from hsgd.replica.several import parameters_of
from hsgd.replica.tensors import is_dtensor, is_quantised, local_view
from hsgd.schedule.hierarchy import Hierarchy
from hsgd.schedule.level import Level


@dataclass(frozen=True)
class Proposal:
    """One worker's checked arguments."""

    replica: RankReplica
    levels: tuple[Level, ...]
    weight: float
    options: TransportOptions
    #: The other arguments that must be equal on all workers, by name.
    settings: dict[str, object]

    @property
    def host(self) -> str:
        """The name of this worker's machine."""
        return self.options.host or socket.gethostname()


def agree(
    group: dist.ProcessGroup, timeout: timedelta, propose: Callable[[], Proposal]
) -> tuple[Proposal, RankCommunicator]:
    """Connect, and compare what ``propose`` returns on each worker."""
    connection = Connection(group, timeout)
    try:
        proposal, summaries = _compare(connection, propose)
        hierarchy = Hierarchy(proposal.levels, connection.workers, [s["host"] for s in summaries])
        weights, device = [summary["weight"] for summary in summaries], proposal.replica.device
        connection.job = summaries[0]["job"]
        connection.choose_paths(device, proposal.options)
        comm = RankCommunicator(connection, hierarchy, weights, proposal.options, device)
    except BaseException:
        connection.close()
        raise
    return proposal, comm


def start_from_first_worker(comm: RankCommunicator, replica: RankReplica) -> None:
    """Give all workers the first one's model, and open the connections for overlapped rounds."""
    copy_from_first_worker(comm, Operation.CONSTRUCTION, 0, replica)
    comm.open_background(len(comm.hierarchy.overlapping))


def confirm(comm: Communicator, build: Callable[[], Engine]) -> Engine:
    """Build the engine on every worker, or fail on every worker."""
    engine = _confirmed(comm, build) if isinstance(comm, RankCommunicator) else build()
    if engine.state and any(chain.join_shards for chain in engine.state.chains()):
        engine.expect(engine.hierarchy.as_json())
    return engine


def _confirmed(comm: RankCommunicator, build: Callable[[], Engine]) -> Engine:
    gather = functools.partial(_gather, comm.connection)
    engine, outer = on_all(
        build, gather, _refusal, lambda each: each.state and each.state.describe()
    )
    for worker, own in enumerate(outer):
        if own != outer[0]:
            raise MismatchError(
                f"workers disagree: worker 0 has outer_optimizer {outer[0]}, but worker {worker} "
                f"has {own}",
                step=0,
                worker=worker,
            )
    comm.stream([])  # This leaves the links ready for the first round.
    return engine


def _gather(connection: Connection, value: object) -> list[Any]:
    with connection.guard(CONSTRUCTION, 0, None):
        return connection.gather(value)


def _refusal(worker: int, reason: str) -> MismatchError:
    message = f"worker {worker} could not construct its optimizer: {reason}"
    return MismatchError(message, step=0, worker=worker)


def _compare(
    connection: Connection, propose: Callable[[], Proposal]
) -> tuple[Proposal, list[dict[str, Any]]]:
    def summary(proposal: Proposal) -> dict[str, Any]:
        # Values only: a wrapper such as torch.compile's changes the names, and nothing else.
        values = json.dumps([value for _, value in _facts(proposal)]).encode()
        digest = hashlib.sha256(values).hexdigest()[:32]
        own = {"host": proposal.host, "weight": proposal.weight, "job": secrets.token_hex(4)}
        return {"digest": digest, **own}

    gather = functools.partial(_gather, connection)
    proposal, summaries = on_all(propose, gather, _refusal, summary)
    odd = next((w for w, s in enumerate(summaries) if s["digest"] != summaries[0]["digest"]), None)
    if odd is None:
        return proposal, summaries
    listed = gather(_facts(proposal) if connection.worker in (0, odd) else None)
    pairs = zip_longest(listed[0], listed[odd], fillvalue=("no further tensor", ""))
    first, other = (" ".join(fact).strip() for fact in next(p for p in pairs if p[0][1] != p[1][1]))
    hint = ". With sharded tensors, process_group must be the replica dimension's group"
    raise MismatchError(
        f"workers disagree: worker 0 has {first}, but worker {odd} has {other}"
        + (hint if "shard" in first + other else ""),
        step=0,
        worker=odd,
    )


def _facts(proposal: Proposal) -> list[tuple[str, str]]:
    """All that must be equal on every worker, as (name, value) in words for the error message."""
    replica, options = proposal.replica, proposal.options
    settings = proposal.settings | {
        # A function's address differs between processes. What it builds is compared later.
        "levels": re.sub(" at 0x[0-9a-f]+", "", str([_less_outer(e) for e in proposal.levels])),
        "algorithm": options.algorithm,
        "bucket_bytes": options.bucket_bytes,
        "shared_memory": options.shared_memory,
        "collectives": options.collectives,
    }
    facts = [(name, f"= {value}") for name, value in settings.items()]
    facts += [(name, _describe(name, tensor)) for name, tensor in replica.everything().items()]
    trained = parameters_of(replica.optimizer)
    if any(each.requires_grad and is_quantised(each) for each in trained):
        raise ValueError(
            "a quantised or float8 parameter requires a gradient, but such values have no mean. "
            "Freeze it, or train a wider copy"
        )
    return [*facts, ("parameters in the optimizer", f"= {len(set(trained))}")]


def _less_outer(level: Level) -> Level:
    return replace(level, outer_optimizer=level.outer_optimizer and torch.optim.Optimizer)  # type: ignore[arg-type]


def _describe(name: str, tensor: Tensor) -> str:
    if nn.parameter.is_lazy(tensor) or tensor.is_meta:
        raise ValueError(f"{name} has no values yet: initialise the model before wrapping")
    if tensor.layout != torch.strided:
        raise ValueError(f"{name} has layout {tensor.layout}; only dense tensors can be averaged")
    text = f"of shape {tuple(tensor.shape)}, {tensor.dtype} on {tensor.device.type}"
    if is_dtensor(tensor):
        placements: Sequence[Any] = tensor.placements  # type: ignore[attr-defined]
        position = tensor.device_mesh.get_coordinate()  # type: ignore[attr-defined]
        shard = [at for at, p in zip(position, placements, strict=True) if not p.is_replicate()]
        text += f" (shard {shard} of shape {tuple(local_view(tensor).shape)})"
    return text
