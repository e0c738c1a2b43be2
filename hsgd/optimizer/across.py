"""Construction with ``sites=``. What needs the sites extra is imported only when asked for."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist

from hsgd.engine.context import Context
from hsgd.engine.engine import Engine
from hsgd.optimizer.agreement import confirm
from hsgd.planning.auto import Auto
from hsgd.sites.settings import Sites, require_extra


def check(sites: object, warmup_steps: int) -> None:
    if not isinstance(sites, Sites):
        raise TypeError(f"sites must be an hsgd.Sites, got {type(sites).__name__}")
    if warmup_steps:
        raise ValueError(
            "warmup_steps does not work across sites: give a short period, then set_levels"
        )
    require_extra()


def join(
    sites: Sites, context: Context, group: dist.ProcessGroup | None, auto: Auto | None
) -> tuple[Engine, Any]:
    """The engine, and the autopilot if there is one. Collective."""
    from hsgd.planning.across import SiteAutopilot
    from hsgd.sites.engine import SiteEngine
    from hsgd.sites.opening import open_site
    from hsgd.sites.rule import across_sites

    comm = context.comm
    hierarchy, site = across_sites(comm.hierarchy), open_site(sites, context, group)
    try:
        pilot = None if auto is None else SiteAutopilot(auto, Engine(context), site)
        comm.follow(hierarchy if pilot is None else across_sites(pilot.first))
        comm.open_background(len(comm.hierarchy.overlapping))
        engine = confirm(comm, lambda: SiteEngine(context, site))
        engine.join()
        if pilot is not None:
            pilot.take_over(engine)
    except BaseException:
        site.leave()
        site.dispatch.control.close()
        raise
    return engine, pilot
