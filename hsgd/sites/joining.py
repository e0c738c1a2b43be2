"""A site's arrival: it founds the run, or checks that it fits and fetches what it lacks."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from hsgd.comm.handshake import Header, Operation
from hsgd.comm.store import history
from hsgd.comm.store.closing import Terms
from hsgd.comm.store.documents import Entry, Heartbeat, RunSpec, Snapshot
from hsgd.comm.store.member import Member
from hsgd.comm.store.presence import beat_for
from hsgd.engine import tasks
from hsgd.engine.context import Context
from hsgd.engine.group import GroupState
from hsgd.replica.chunks import Rows
from hsgd.replica.payload import Payload
from hsgd.sites import rule, tensor_io
from hsgd.sites.dispatch import Call
from hsgd.sites.payload import Codings
from hsgd.sites.shared import Shared
from hsgd.sites.site import Site, files_of
from hsgd.sites.tensor_index import TensorIndex
from hsgd.sites.tensor_io import Item, on_cpu


def join(site: Site, index: TensorIndex, state: GroupState) -> bool:
    """Returns whether this site has founded the run. Collective."""
    context, store, settings = state.context, site.store, site.settings
    leads, folder = context.comm.local_workers[0] == 0, f"start/{site.token}"
    _require_support(index, state)
    site.shared, site.codings = Shared(index, state.fragments, leads), Codings(state.level)
    site.shared.buffers = {
        name: on_cpu(each[0]) for name, each in buffers_of(index, context).items()
    }
    site.layout = site.dispatch.gather(index.layout(), 0)[0]
    own, tensors = rule.rule_of(state.level, state.fragments), index.facts(_places(index, state))

    def upload_base(_: None) -> Any:
        items = (Item("base", place, on_cpu(part)) for _, place, part in index.base() if leads)
        return tensor_io.upload(store, site.prefix(folder, "base"), items)

    def upload_start(_: None) -> Any:
        return tensor_io.upload(store, site.prefix(folder, "state"), site.shared.items())

    def plan(call: Call) -> RunSpec:
        trial = functools.partial(history.require_conditional_puts, store, site.token)
        if (run := store.clock.together([trial, lambda: history.read_run(store)])[1]) is None:
            base, start = (files_of(call(each, None)) for each in ("base", "start"))
            run = RunSpec(
                id=site.token, rule=own, tensors=tensors, base=base, start=Snapshot(start)
            )
            run = history.found(store, run)
        rule.require_fit(run, own, tensors)
        grace, workers = settings.grace.total_seconds(), context.comm.hierarchy.workers
        heartbeat = Heartbeat(
            token=site.token, beat_seconds=beat_for(grace), weight=site.weight, workers=workers
        )
        terms = Terms(settings.quorum, grace, settings.snapshot_after * _snapshot_bytes(run, state))
        site.member = Member(store, run, settings.name, heartbeat, terms)
        return run

    with site.leaving_on_error(0):
        run = site.dispatch.run(
            0, plan, RunSpec, base=(upload_base, None), start=(upload_start, None)
        )
        pairs = zip(run.tensors, tensors, strict=True)
        if lacking := {mine.name for theirs, mine in pairs if theirs.crc != mine.crc}:
            _fetch_base(
                site, run, [each[1:] for each in index.base() if each[0] in lacking], context
            )
    site.run_id = run.id
    return run.id == site.token


def buffers_of(index: TensorIndex, context: Context) -> dict[str, Tensor]:
    return {index.buffer_named(key): each for key, each in context.payload.buffers.items()}


def from_first_worker(context: Context, tensors: list[Tensor], label: int) -> None:
    """Each has a leading axis of one."""
    comm, everyone = context.comm, [context.comm.hierarchy.everyone]
    comm.handshake(everyone, Header(Operation.CATCHING_UP, label))
    comm.stream(tasks.plain(comm, everyone, Payload(first=tensors), Rows([0])))


def _fetch_base(
    site: Site, run: RunSpec, parts: list[tuple[Any, Tensor]], context: Context
) -> None:
    own = {place.name: (place, part) for place, part in parts if not context.comm.local_workers[0]}

    def size_of(entry: Entry) -> int | None:
        wanted = entry.tensor in own and own[entry.tensor][0].overlap(entry) is not None
        return tensor_io.raw_bytes(entry, own[entry.tensor][0].dtype) if wanted else None

    def fetch(_: None) -> None:
        most = sum(math.prod(place.whole) * place.dtype.itemsize for place, _ in own.values())
        found = defaultdict(list)
        for pieces in tensor_io.download(site.store, run.base, size_of, most):
            for entry, values in pieces:
                found[entry.tensor].append((entry, values.view(entry.shape)))
                if entry.shape == own[entry.tensor][0].whole:  # it need not be kept
                    place, part = own.pop(entry.tensor)
                    part.copy_(place.assembled(found.pop(entry.tensor)))
        for name, (place, part) in own.items():
            part.copy_(place.assembled(found[name]))

    with torch.no_grad():
        site.dispatch.run(0, lambda call: call("fetch", None) and None, None, fetch=(fetch, None))
        from_first_worker(context, [part.unsqueeze(0) for _, part in parts], 0)


def _places(index: TensorIndex, state: GroupState) -> dict[str, tuple[int, int, bool]]:
    return {
        index.parameters[slot]: (turn, e.outer.groups[at] if e.outer else 0, at in e.matrices)
        for turn, e in enumerate(state.fragments)
        for at, slot in enumerate(e.span.tensors)
    }


def _snapshot_bytes(run: RunSpec, state: GroupState) -> int:
    """An outer optimizer is taken to keep one momentum."""
    return sum(each.size for each in run.start.files) * (2 if state.level.outer_optimizer else 1)


def _require_support(index: TensorIndex, state: GroupState) -> None:
    if len(state.fragments) != state.level.fragments:
        raise ValueError(f"fragments={state.level.fragments} needs as many trained tensors")
    outer = state.fragments[0].outer
    if index.is_sharded and outer is not None and not outer.is_elementwise:
        raise ValueError(
            f"{outer.name} may couple a tensor's values, so it would step each sharding in its own "
            'way. Across sites, a sharded model needs "flat" or an elementwise outer optimizer'
        )
