"""Construction with ``sites=``. What needs the sites extra is imported only when asked for."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING

import torch.distributed as dist

from hsgd.engine import membership
from hsgd.engine.context import Context
from hsgd.engine.engine import Engine
from hsgd.engine.observers import Observer
from hsgd.optimizer.agreement import confirm
from hsgd.planning.across import StoreLink
from hsgd.planning.auto import Auto, Autopilot
from hsgd.replica.rank import RankReplica
from hsgd.sites.settings import Sites, require_extra

if TYPE_CHECKING:
    from hsgd.comm.store.presence import Presence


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
    sites: Sites, context: Context, group: dist.ProcessGroup | None, auto: Auto | None
) -> tuple[Engine, Autopilot | None]:
    """Build an engine whose last level goes through the store, and join the run. Collective."""
    from hsgd.sites import joining
    from hsgd.sites.exchange import StoreExchange
    from hsgd.sites.site import Site
    from hsgd.sites.tensor_io import on_cpu

    comm, replica = context.comm, context.replicas
    assert isinstance(replica, RankReplica)
    comm.follow(membership.as_one_child(comm.hierarchy))
    site = Site(sites, group, replica.shard_groups(), context.timeout)
    context.elastic = exchange = StoreExchange(site, comm)
    try:
        engine, autopilot = confirm(comm, lambda: Engine(context)), None
        weakref.finalize(engine, site.leave)
        if auto is not None:
            autopilot = Autopilot(auto, engine, StoreLink(sites.quorum, *joining.survey(site)))
        engine.prepare("construction", counting=False)
        state = engine.state
        assert state is not None
        with engine.precisely():
            context.refresh()
            state.last.buffers = {key: on_cpu(e[0]) for key, e in context.payload.buffers.items()}
            chains = [fragment.chain for fragment in state.last.fragments]
            if base := exchange.join(replica, chains, state.last.buffers):
                state.copy_from_first_worker([part.unsqueeze(0) for part in base])
        membership.catch_up(engine, keep_learning=False)
    except BaseException:
        exchange.leave()
        exchange.close()
        raise
    if site.member is not None:
        engine.observers.append(_PaceReporter(engine, site.member.presence))
    return engine, autopilot


class _PaceReporter(Observer):
    """Puts this site's period and speed into its heartbeat, for ``hsgd status``."""

    def __init__(self, engine: Engine, presence: Presence) -> None:
        self._run, self._presence = weakref.proxy(engine), presence
        self._is_training = True
        self.on_jump()
        self.on_new_levels()

    def on_new_levels(self) -> None:
        self._presence.note(period=self._run.hierarchy.everyone.period)

    def on_jump(self) -> None:
        self._mark = self._run.steps, self._run.stopwatch.outside()

    def on_round(self, level: int, seconds: float, waiting: float) -> None:
        if level == len(self._run.hierarchy.levels) - 1:
            (steps, since), now = self._mark, self._run.stopwatch.outside()
            if self._is_training and self._run.steps > steps:
                self._presence.note(step_seconds=max(now - since, 0) / (self._run.steps - steps))
            self._mark = self._run.steps, now

    def on_out_of_data(self) -> None:
        self._is_training = False  # Empty steps have no pace.

    def on_finish(self) -> None:
        self._is_training = True
