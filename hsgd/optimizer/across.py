"""Construction with ``sites=``. What needs the sites extra is imported only when asked for."""

from __future__ import annotations

import weakref
from collections.abc import Callable

import torch.distributed as dist

from hsgd.engine import membership
from hsgd.engine.context import Context
from hsgd.engine.engine import Engine
from hsgd.optimizer.agreement import confirm
from hsgd.optimizer.schedulers import Schedulers
from hsgd.planning.across import StoreLink
from hsgd.planning.auto import Auto, Autopilot
from hsgd.replica.rank import RankReplica
from hsgd.rules.chain import Chain
from hsgd.rules.description import describe_rule, first_difference
from hsgd.sites.settings import Sites, require_extra
from hsgd.telemetry.publisher import Publisher


def check(sites: object, warmup_steps: int) -> None:
    """Refuse arguments that cannot work across sites, before anything is opened."""
    if not isinstance(sites, Sites):
        raise TypeError(f"sites must be an hsgd.Sites, got {type(sites).__name__}")
    if warmup_steps:
        raise ValueError(
            "warmup_steps does not work across sites: give a short period, then set_levels"
        )
    require_extra()


def join(
    sites: Sites,
    context: Context,
    group: dist.ProcessGroup | None,
    auto: Auto | None,
    on_close: Callable[[Callable[[], None]], None],
) -> tuple[Engine, Autopilot | None]:
    """Build an engine whose last level goes through the store, and join the run. Collective."""
    from hsgd.optimizer.reporting import StepReporter
    from hsgd.optimizer.start import Start
    from hsgd.sites import joining
    from hsgd.sites.exchange import StoreExchange
    from hsgd.sites.site import Site

    comm, replica = context.comm, context.replicas
    assert isinstance(replica, RankReplica)
    comm.follow(membership.as_one_child(comm.hierarchy))
    site = Site(sites, group, replica.shard_groups(), context.timeout)
    context.elastic = exchange = StoreExchange(site, comm)
    try:
        engine, autopilot = confirm(comm, lambda: Engine(context)), None
        weakref.finalize(engine, site.leave)
        if auto is not None:
            autopilot = Autopilot(auto, engine, link := StoreLink(*joining.survey(site)))
            if link.rule is None:
                own = describe_rule(engine.hierarchy.levels[-1], _chains(engine))
                if first_difference(agreed := joining.agree_on_plan(site, own), own):
                    autopilot.follow_rule(agreed)
        engine.prepare("construction", counting=False)
        start = Start(engine, exchange, replica)
        publisher = Publisher(engine, exchange)
    except BaseException:
        exchange.leave()
        exchange.close()
        raise
    engine.observers += [start, StepReporter(engine, exchange, replica.model), Schedulers(engine)]
    engine.observers.append(publisher)
    on_close(weakref.finalize(engine, publisher.close))
    return engine, autopilot


def _chains(engine: Engine) -> list[Chain]:
    assert engine.state is not None
    return [fragment.chain for fragment in engine.state.last.fragments]
