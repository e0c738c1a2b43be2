"""Averaging modules that no round reaches, such as an EMA copy: in the job, and across sites."""

from __future__ import annotations

import zlib

import torch
from torch import nn

from hsgd.comm.handshake import Header, Operation
from hsgd.comm.ranks import RankCommunicator
from hsgd.engine.engine import Engine
from hsgd.optimizer import finding, sharing
from hsgd.replica.buffers import BufferRules, renew_spectral_norms
from hsgd.replica.tensors import has_mean, is_dtensor

_LONE_AVERAGE = (
    "not all workers keep the same moving averages of the model, so each is still that of one "
    "worker's weights. Keep and update them on every worker"
)
_ALIKE = (
    "several moving averages of the model cannot be told apart, so each is still that of one "
    "worker's weights. Call optimizer.average(module) on each"
)


@torch.no_grad()
def average(engine: Engine, module: nn.Module) -> None:
    """Give the module its weighted mean over all workers. Collective."""
    rules = [each for each in BufferRules(module, None) if each.rule != "passing"]
    parameters, comm, exchange = (
        dict(module.named_parameters()),
        engine.comm,
        engine.context.elastic,
    )
    averaged = frozenset([*parameters, *(each.name for each in rules if each.rule == "mean")])
    tensors = parameters | {each.name: each.tensor for each in rules}
    with engine.stopwatch.timing(operation := Operation.AVERAGED):
        if isinstance(comm, RankCommunicator):
            aggregates = engine.context.aggregates(engine.hierarchy)
            sharing.share(comm, operation, engine.steps, tensors, averaged, aggregates)
        if exchange is not None:
            engine.land_rounds()  # A round in flight is using the site's connections.
            plain = {k: v for k, v in tensors.items() if has_mean(v) or not v.is_floating_point()}
            exchange.average(engine.clock, plain, averaged)
            if isinstance(comm, RankCommunicator):
                sharing.share(comm, operation, engine.steps, tensors)
    renew_spectral_norms(module, lambda each: None if is_dtensor(each) else each.data[None])


def average_moving_averages(engine: Engine) -> str | None:
    """Do so with each moving average of the model. Return a warning if that cannot be done."""
    found = finding.moving_averages(engine.inner)
    # Live objects come in no fixed order.
    found.sort(key=finding.description_of)
    names = [*map(finding.description_of, found)]
    if isinstance(comm := engine.comm, RankCommunicator):
        comm.handshake(
            [everyone := comm.hierarchy.everyone], Header(Operation.COMPARING, engine.steps)
        )
        if len(set(comm.gather(everyone, zlib.crc32(repr(names).encode())))) > 1:
            return _LONE_AVERAGE
    if len(set(names)) < len(names):
        return _ALIKE
    for module in found:
        average(engine, module)
    return None
