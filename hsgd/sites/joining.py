"""A site's arrival: it founds the run, or checks that it fits and fetches what it lacks."""

from __future__ import annotations

import functools
import time
from collections.abc import Mapping, Sequence
from itertools import zip_longest

import torch
from torch import Tensor

from hsgd.comm.store import history
from hsgd.comm.store.closing import Terms
from hsgd.comm.store.documents import File, Heartbeat, RunSpec, Snapshot, TensorFacts
from hsgd.comm.store.member import Member
from hsgd.comm.store.presence import beat_for
from hsgd.errors import MismatchError
from hsgd.rules.chain import Chain
from hsgd.rules.description import Rule, describe_rule, first_difference
from hsgd.rules.transforms import Needs
from hsgd.sites import tensor_io
from hsgd.sites.site import Site, all_files
from hsgd.sites.state import SharedState
from hsgd.sites.tensor_index import TensorIndex
from hsgd.sites.tensor_io import Item, on_cpu

_PROBE_BYTES = 2**22


def survey(site: Site) -> tuple[float, float, Rule | None]:
    """Measure the link to the store: bytes a second, and a round trip's seconds. Collective.

    Also return the rule of the run that is there already, if any.
    """
    store, key = site.store, f"start/{site.token}/trial"

    def seconds(size: int) -> float:
        began = time.perf_counter()
        store.put(key, bytes(size))
        store.get(key, size)
        return (time.perf_counter() - began) / 2

    def measure() -> tuple[float, float, Rule | None]:
        round_trip = min(seconds(1), seconds(1))
        wire = seconds(_PROBE_BYTES // 16)
        if wire < 8 * round_trip:  # That was too short to judge by.
            wire = seconds(_PROBE_BYTES) / 16 + round_trip * 15 / 16
        store.delete([key])
        run = history.read_run(store)
        bandwidth = _PROBE_BYTES / 16 / max(wire - round_trip, wire / 16)
        return bandwidth, round_trip, None if run is None else run.rule

    with site.leaving_on_error(0):
        return site.dispatch.run(0, measure, tuple[float, float, Rule | None])


def shared_state(
    index: TensorIndex, chains: Sequence[Chain], buffers: Mapping[str, Tensor]
) -> SharedState:
    """Name an engine's chains and buffers as the store does, or say why sites cannot share them."""
    level, outer = chains[0].level, chains[0].outer
    if len(chains) != level.fragments:
        raise ValueError(f"fragments={level.fragments} needs as many trained tensors")
    if index.is_sharded and chains[0].needs & {Needs.TENSOR, Needs.FRAGMENT}:
        raise ValueError(
            f"{outer.name if outer else 'this rule'} may couple a tensor's values, so it would "
            'step each sharding in its own way. Across sites, a sharded model needs "flat" or an '
            "elementwise outer optimizer"
        )
    boxes = [
        [index.box(index.parameters[slot], chain.span.dtype) for slot in chain.span.tensors]
        for chain in chains
    ]
    by_box = {index.box(name): values for name, values in buffers.items()}
    return SharedState(chains, boxes, by_box, index.buffers)


def join(
    site: Site, index: TensorIndex, shared: SharedState, weight: float, workers: int, has_base: bool
) -> tuple[str, list[Tensor]]:
    """Become a member of the run, which this site founds if there is none. Collective.

    Return the run's id, and the parts of the frozen tensors that differed from the run's. Only the
    ranks of the worker that ``has_base`` upload or fetch those.
    """
    store, settings, dispatch, folder = (
        site.store,
        site.settings,
        site.dispatch,
        f"start/{site.token}",
    )
    rule, tensors = describe_rule(shared.chains[0].level, shared.chains), _facts(index, shared)

    def upload_base() -> list[File]:
        items = (Item("base", box, on_cpu(part)) for _, box, part in index.base() if has_base)
        return site.upload(folder, "base", items)

    def upload_start() -> list[File]:
        return site.upload(folder, "state", shared.items())

    def lead() -> RunSpec:
        trial = functools.partial(history.require_conditional_puts, store, site.token)
        if (run := store.clock.together([trial, lambda: history.read_run(store)])[1]) is None:
            base, start = (all_files(dispatch.on_all(e)) for e in (upload_base, upload_start))
            own = RunSpec(
                id=site.token, rule=rule, tensors=tensors, base=base, start=Snapshot(start)
            )
            run = history.found(store, own)
        _require_fit(run, rule, tensors)
        grace = settings.grace.total_seconds()
        beat = Heartbeat(
            token=site.token, beat_seconds=beat_for(grace), weight=weight, workers=workers
        )
        # An outer optimizer is taken to keep one momentum.
        copies = 2 if shared.chains[0].outer else 1
        snapshot_bytes = copies * sum(file.size for file in run.start.files)
        terms = Terms(settings.quorum, grace, settings.snapshot_after * snapshot_bytes)
        site.member = Member(store, run, settings.name, beat, terms)
        site.member.keep_awake = dispatch.keep_awake
        return run

    @torch.no_grad()
    def fetch_base() -> None:
        boxes = {box.name: box for box in lacking if has_base}
        for name, by_role in tensor_io.download_boxes(store, run.base, boxes):
            lacking[boxes[name]].copy_(boxes[name].assembled(by_role["base"]))

    with site.leaving_on_error(0):
        run = dispatch.run(0, lead, RunSpec, shared=[upload_base, upload_start])
        pairs = zip(run.tensors, tensors, strict=True)
        differing = {mine.name for theirs, mine in pairs if theirs.crc != mine.crc}
        lacking = {box: part for name, box, part in index.base() if name in differing}
        if lacking:
            dispatch.run(0, lambda: dispatch.on_all(fetch_base), list[None], shared=[fetch_base])
    return run.id, [*lacking.values()]


def _facts(index: TensorIndex, shared: SharedState) -> list[TensorFacts]:
    places = {
        box.name: (fragment, chain.outer.groups[at] if chain.outer else 0, at in chain.matrices)
        for fragment, (chain, boxes) in enumerate(zip(shared.chains, shared.boxes, strict=True))
        for at, box in enumerate(boxes)
    }
    return index.facts(places)


def _require_fit(run: RunSpec, rule: Rule, tensors: Sequence[TensorFacts]) -> None:
    def refuse(theirs: object, own: object) -> None:
        raise MismatchError(
            f"this site does not fit the run in the store, which has {str(theirs)[:300]} where "
            f"this site has {str(own)[:300]}",
            step=0,
        )

    for theirs, mine in zip_longest(run.tensors, tensors):
        if _described(theirs) != _described(mine):
            refuse(_described(theirs), _described(mine))
    if difference := first_difference(run.rule, rule):
        refuse(*(f"{difference[0]}={value!r}" for value in difference[1:]))
    for pair in zip(run.tensors, tensors, strict=True):
        if pair[0].place != pair[1].place:
            refuse(*(f"{e.name} in (fragment, outer group, flat) {e.place}" for e in pair))


def _described(tensor: TensorFacts | None) -> str:
    if tensor is None:
        return "no further tensor"
    role = {"parameter": "trained", "base": "frozen"}.get(tensor.role, f"a buffer, {tensor.role}")
    return f"{tensor.name} of shape {tensor.shape}, {tensor.dtype} ({role})"
