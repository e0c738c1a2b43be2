"""A site's arrival: it founds the run, or checks that it fits and fetches what it lacks."""

from __future__ import annotations

import functools
import time
from collections.abc import Mapping, Sequence
from itertools import zip_longest

import msgspec
import torch
from torch import Tensor

from hsgd.comm.store import documents, history, naming
from hsgd.comm.store.closing import Terms
from hsgd.comm.store.documents import Beginning, File, Heartbeat, RunSpec, Snapshot, TensorFacts
from hsgd.comm.store.member import Member
from hsgd.comm.store.participation import Participation
from hsgd.comm.store.presence import PeerTable, beat_for
from hsgd.errors import MismatchError
from hsgd.rules.chain import Chain
from hsgd.rules.description import Rule, describe_rule, first_difference, replaying_level
from hsgd.rules.transforms import Needs
from hsgd.sites import tensor_io
from hsgd.sites.site import Site, all_files
from hsgd.sites.state import SharedState
from hsgd.sites.tensor_index import TensorIndex

_PROBE_BYTES, _SECONDS_FOR_ARRIVALS = 2**22, 1.0
#: A snapshot is lost if one of its writers dies, so only a few share it.
_MOST_WRITERS, _LEAST_SHARE_BYTES = 8, 2**18


def survey(site: Site) -> tuple[int, float, float, Rule | None]:
    """Learn what a planner needs. Collective.

    That is how many sites are there, the link's bytes a second and its round trip, and the rule of
    the run if that has begun.
    """
    store, key = site.store, f"start/{site.token}/trial"

    def seconds(size: int) -> float:
        began = time.perf_counter()
        store.put(key, bytes(size))
        store.get(key, size)
        return (time.perf_counter() - began) / 2

    def count(run: RunSpec | None) -> int:
        """Sites that start together see each other's arrival, before any of them founds the run."""
        if run is not None:
            peers = PeerTable(store, run.id)
            peers.look()
            beats = peers.heartbeats(peers.authors).items()
            return max(
                len({site.settings.name, *(s for s, e in beats if e.state != "left")}), run.quorum
            )
        store.clock.sleep(min(site.settings.grace.total_seconds() / 4, _SECONDS_FOR_ARRIVALS))
        return len(store.keys(naming.ARRIVALS))

    def measure() -> tuple[int, float, float, Rule | None]:
        store.put(f"{naming.ARRIVALS}/{site.settings.name}.json", b"{}")
        round_trip = min(seconds(1), seconds(1))
        wire = seconds(_PROBE_BYTES // 16)
        if wire < 8 * round_trip:  # That was too short to judge by.
            wire = seconds(_PROBE_BYTES) / 16 + round_trip * 15 / 16
        store.delete([key])
        run = history.read_run(store)
        bandwidth = _PROBE_BYTES / 16 / max(wire - round_trip, wire / 16)
        sites = max(count(run), site.settings.quorum)
        return sites, bandwidth, round_trip, None if run is None else run.rule

    with site.leaving_on_error(0):
        return site.dispatch.run(0, measure, tuple[int, float, float, Rule | None])


def agree_on_plan(site: Site, own: Rule) -> Rule:
    """Return the rule of the first site that has planned one, so that all found the same run."""
    with site.leaving_on_error(0):
        return site.dispatch.run(0, lambda: site.store.claim(naming.PLAN, own), Rule)


def shared_state(
    index: TensorIndex, chains: Sequence[Chain], buffers: Mapping[str, Tensor], is_first: bool
) -> SharedState:
    """Name an engine's chains and buffers as the store does, or say why sites cannot share them.

    All of a site's workers have the same buffers, so only the one that ``is_first`` sends them.
    """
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
    by_box = {box._replace(sends=box.sends and is_first): own for box, own in by_box.items()}
    return SharedState(chains, boxes, by_box, index.buffers)


class Arrival:
    """Makes a site a member of the run, and settles which weights the run starts from.

    Only the ranks of the site's first worker, which ``has_base``, upload or fetch frozen tensors.

    Attributes:
        run: the run's description, once the site has joined.
    """

    def __init__(self, site: Site, index: TensorIndex, shared: SharedState, has_base: bool) -> None:
        self._site, self._index, self._shared, self._has_base = site, index, shared, has_base
        self._tensors = _facts(index, shared)
        self._folder = f"start/{site.token}"

    def join(
        self, weight: float, workers: int, is_auto: bool, draw_key: tuple[int, int, int]
    ) -> bool:
        """Join the run, and found it if there is none. Return whether this site has. Collective."""
        site, store, settings, chains = (
            self._site,
            self._site.store,
            self._site.settings,
            self._shared.chains,
        )
        rule = describe_rule(level := chains[0].level, chains)

        def lead() -> RunSpec:
            trial = functools.partial(history.require_conditional_puts, store, site.token)
            if (run := store.clock.together([trial, lambda: history.read_run(store)])[1]) is None:
                own = RunSpec(
                    id=site.token,
                    rule=rule,
                    tensors=[],
                    base=[],
                    start=Snapshot([]),
                    quorum=settings.quorum,
                    compact=_is_compact(settings.compact, chains, is_auto),
                    draw_key=draw_key,
                )
                run = history.found(store, self._uploaded(own))
            _require_fit(run, rule, self._tensors)
            if settings.compact not in (None, run.compact):
                raise MismatchError(f"the run in the store has compact={run.compact}, as all must")
            if run.version < documents.VERSION:  # Earlier releases would now misread the records.
                run = msgspec.structs.replace(
                    run, version=documents.VERSION, quorum=settings.quorum
                )
                store.write(naming.RUN, run)
            grace = settings.grace.total_seconds()
            beat = Heartbeat(
                run=run.id,
                token=site.token,
                beat_seconds=beat_for(grace),
                weight=weight,
                workers=workers,
            )
            # An outer optimizer is taken to keep one momentum.
            models = 1 if not chains[0].outer else 1.5 if run.compact else 2
            snapshot_bytes = int(models * sum(file.size for file in run.start.files))
            # The gradients are half of a part, and a new site does not fetch them.
            snapshot_after = settings.snapshot_after * (1 + level.correct_drift)
            terms = Terms(
                quorum=max(settings.quorum, run.quorum),
                grace=grace,
                snapshot_bytes=snapshot_after * snapshot_bytes,
                uses_weights=rule["aggregate"] != "median",
                by_pieces=level.by_pieces,
                writers=min(snapshot_bytes // _LEAST_SHARE_BYTES + 1, _MOST_WRITERS),
                share=level.participation,
                recodes_gradients=self._shared.formats.of(0).recodes_gradients,
            )
            site.member = Member(store, run, settings.name, beat, terms)
            site.member.keep_awake = site.dispatch.keep_awake
            return run

        with site.leaving_on_error(0):
            self.run = site.dispatch.run(0, lead, RunSpec, [self._upload_base, self._upload_start])
        site.run_id = self.run.id
        site.participation = Participation(level.participation, self.run.draw_key)
        self._shared.formats.follow(self.run)
        # The founder has chosen which matrices are flattened, perhaps under another release.
        flat = {e.name for e in self.run.tensors if e.place and e.place[2] and len(e.shape) > 1}
        for chain, boxes in zip(chains, self._shared.boxes, strict=True):
            chain.matrices = [at for at, box in enumerate(boxes) if box.name in flat]
        return self.run.id == site.token

    def has_first_state(self) -> bool:
        """Whether the site need fetch no snapshot, as it has the founder's weights. Collective.

        Sites often do, from the same seed or the same pretrained model.
        """
        site, files = self._site, self.run.start.files

        def is_first_the_newest(member: Member) -> bool:
            return member.history.snapshot_index().snapshots == [0]

        return site.run(0, is_first_the_newest, bool) and all(
            site.dispatch.gather(self._shared.is_as_in(files), 0)
        )

    def look_again(self) -> bool:
        """Say whether the first worker has other frozen tensors than the run. Collective."""
        own = _facts(self._index, self._shared)
        self._tensors = msgspec.convert(self._site.dispatch.gather(own, 0)[0], list[TensorFacts])
        return bool(self._lacking(self.run))

    def begin(self, has_loaded: bool) -> bool:
        """Fix the run's first weights, unless another site has. Collective.

        They are the shared state's if this site ``has_loaded`` weights, and else the founder's.
        Return whether the shared state is the run's first, or must be fetched again.
        """
        site, before, self._folder = self._site, self.run, f"start/{self._site.token}_loaded"

        def lead(member: Member) -> RunSpec:
            if (found := site.store.read(naming.BEGINNING, Beginning)) is None:
                own = Beginning(self._uploaded(before) if has_loaded else None)
                found = site.store.claim(naming.BEGINNING, own)
            member.history.run = found.run or before
            return member.history.run

        self.run = site.run(0, lead, RunSpec, [self._upload_base, self._upload_start])
        is_own = any(file.key.startswith(f"{self._folder}/") for file in self.run.start.files)
        return is_own if has_loaded else self.run.start == before.start

    def fetch_base(self) -> tuple[list[str], list[Tensor]]:
        """Overwrite the frozen tensors that differ from the run's, on the first worker. Collective.

        Return their names, and their parts for the other workers to copy.
        """
        site, lacking = self._site, self._lacking(self.run)
        parts = {box.name: (box, part) for name, box, part in self._index.base() if name in lacking}

        @torch.no_grad()
        def fetch() -> None:
            into = dict(parts.values()) if self._has_base else {}
            tensor_io.fill(site.store, self.run.base, "base", into)

        if lacking:
            site.run(0, lambda _: site.dispatch.on_all(fetch), list[None], [fetch])
        self._tensors = self.run.tensors
        return sorted(lacking), [part for _, part in parts.values()]

    def _lacking(self, run: RunSpec) -> set[str]:
        pairs = zip(run.tensors, self._tensors, strict=False)
        return {mine.name for theirs, mine in pairs if theirs.crc != mine.crc}

    def _uploaded(self, run: RunSpec) -> RunSpec:
        """On the first rank: upload the site's state, and describe a run that starts there."""
        on_all = self._site.dispatch.on_all
        base = (
            run.base
            if run.tensors and not self._lacking(run)
            else all_files(on_all(self._upload_base))
        )
        start = Snapshot(all_files(on_all(self._upload_start)))
        return msgspec.structs.replace(run, tensors=self._tensors, base=base, start=start)

    def _upload_base(self) -> list[File]:
        parts = self._index.base() if self._has_base else ()
        items = (item for _, box, part in parts for item in tensor_io.in_pieces("base", box, part))
        return self._site.upload(self._folder, "base", items)

    def _upload_start(self) -> list[File]:
        return self._site.upload(self._folder, "state", self._shared.items())


def _is_compact(given: bool | None, chains: Sequence[Chain], is_auto: bool) -> bool:
    """Unless the user has said, go by whether ``"auto"`` has found the link slow."""
    level = chains[0].level
    if not (is_auto and level.compress in ("int4", "int2", "sign") if given is None else given):
        return False
    try:
        replaying_level(describe_rule(level, chains), 0, [])
    except (TypeError, ValueError):
        raise ValueError(
            "compact=True does not work with a codec, aggregate or outer optimizer of your "
            "own: without that code, nobody could read the final model from the store"
        ) from None
    return True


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
        if (places := [each.place and each.place[:2] for each in pair])[0] != places[1]:
            refuse(*(f"{pair[0].name} in (fragment, outer group) {place}" for place in places))


def _described(tensor: TensorFacts | None) -> str:
    if tensor is None:
        return "no further tensor"
    role = {"parameter": "trained", "base": "frozen"}.get(tensor.role, f"a buffer, {tensor.role}")
    return f"{tensor.name} of shape {tensor.shape}, {tensor.dtype} ({role})"
