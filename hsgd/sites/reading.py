"""A run's model, read from its store by a process that is no site."""

from __future__ import annotations

import contextlib
import itertools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from hsgd.comm.store import gaps, slicing
from hsgd.comm.store.bucket import Damaged
from hsgd.comm.store.documents import Record, RunSpec, Snapshot, TensorFacts, next_round
from hsgd.comm.store.history import BrokenHistory, History, read_run
from hsgd.comm.store.presence import PeerTable
from hsgd.comm.store.store import Store
from hsgd.comm.store.tables import Tables
from hsgd.errors import CheckpointError, NoCheckpoint, SyncError
from hsgd.replica.span import Span
from hsgd.rules.chain import Chain
from hsgd.rules.description import replaying_level
from hsgd.rules.storage import HOST
from hsgd.schedule.level import Level
from hsgd.sites import tensor_io
from hsgd.sites.following import in_batches, opened
from hsgd.sites.payload import RankPayload
from hsgd.sites.run_tensors import box_of, buffers_of, fragments_of, parameter_boxes
from hsgd.sites.settings import Address, Sites
from hsgd.sites.state import SharedState

_TIMEOUT = 600.0
#: A reader does not know the run's grace, so it judges a holder by that one's heartbeats.
_GRACE = 1.0


def open_run(where: Any, timeout: float = _TIMEOUT) -> tuple[Store, RunSpec]:
    """Open the run at a URL, an ``Address`` or that of a ``Sites``, without joining it."""
    where = where.address if isinstance(where, Sites) else where
    address = where if isinstance(where, Address) else Address(where)
    store = address.open(min(timeout, 20.0), create=False)  # A wrong address shows soon.
    if (run := read_run(store)) is None:
        raise NoCheckpoint("the store holds no run: it has no run.json")
    store.timeout = timeout
    return store, run


def current_model(where: Any) -> dict[str, Tensor]:
    """Return the state dict of a run's anchor and buffers, after its newest round."""
    with reading_the_model():
        reader = ModelReader(History(*open_run(where)))
        reader.catch_up()
        return reader.state_dict()


@contextlib.contextmanager
def reading_the_model() -> Iterator[None]:
    """Turn what goes wrong with the store inside ``with`` into a ``CheckpointError``."""
    try:
        yield
    except (SyncError, Damaged) as error:
        raise CheckpointError(f"the run's model cannot be read: {error}") from None


class ModelReader:
    """Catches up as a new site would, with chains that it builds from the run's description.

    A store holds no code. So it replays changes only if their rule is hsgd's or torch's own.
    Otherwise its model stays that of the last snapshot, or of the run's end.

    Attributes:
        last: the newest record that it has seen.
        round: the round whose model it holds, once it has any.
    """

    def __init__(self, history: History) -> None:
        self._history, self._store, run = history, history.store, history.run
        self.last: Record | None = None
        self.round: int | None = None
        self._base: dict[str, Tensor] | None = None
        self._can_replay, self._is_stuck, self._has_guessed = True, False, False
        self._tables, self._peers = Tables(self._store), PeerTable(self._store, run.id)
        self._facts = [each for each in run.tensors if not each.dtype.startswith("quantised")]
        fragments, rules = fragments_of(run), buffers_of(run)
        chains = [self._chain(at, tensors) for at, tensors in enumerate(fragments)]
        boxes = [parameter_boxes(tensors) for tensors in fragments]
        buffers = {box: torch.empty(box.shape, dtype=box.dtype, device="cpu") for box in rules}
        self._shared = SharedState(chains, boxes, buffers, {e.name: rules[e] for e in rules})
        self._shared.formats.follow(run)

    @torch.no_grad()
    def catch_up(self) -> None:
        """Fetch what has been committed since the last call."""
        history = self._history
        has_state, self._has_guessed = self.round is not None and not self._has_guessed, False
        try:
            self.last = history.follow(self.last, has_state, self._load, self._replay)
        except BrokenHistory:
            if (gap := gaps.find(history)) is None:
                raise
            self.restore(gap.sound)
            self.last = gap.sound.last
            warnings.warn(f"{gap}: this is round {next_round(self.last)}'s model", stacklevel=4)
        if self._is_stuck and history.snapshot_index().snapshots[0] > (self.round or 0):
            self.last = history.follow(None, False, self._load, self._replay)
        if not self._is_stuck:
            self.round = next_round(self.last)

    @torch.no_grad()
    def restore(self, snapshot: Snapshot) -> None:
        """Fetch the model of a snapshot or a pin."""
        self._history.restore(snapshot, self._load, self._replay)

    def state_dict(self, may_be_older: bool = False) -> dict[str, Tensor]:
        """Copy the model. It ``may_be_older`` than asked for if the caller looks at ``round``."""
        if self._is_stuck and not may_be_older:
            raise CheckpointError(
                "the run's model takes its own codec, aggregate or outer optimizer to work out, "
                f"and a store holds no code. hsgd.Run(store).model({self.round}) gives the last "
                "snapshot, and the final model can be read once the sites have called finish()"
            )
        if len(self._facts) < len(self._history.run.tensors):
            warnings.warn("quantised tensors are left out: load with strict=False", stacklevel=3)
        # Copies, so that saving one tensor does not save the whole anchor that it lies in.
        found = {n: chain.anchor_of(at).clone() for n, (chain, at, _) in self._shared.held.items()}
        found |= {box.name: values.clone() for box, values in self._shared.buffers.items()}
        found |= self._fetched_base()
        model = dict[str, Tensor]()
        for tensor in self._facts:
            values, dtype = found.pop(tensor.name), tensor_io.dtype_named(tensor.dtype)
            values = torch.view_as_complex(values) if dtype.is_complex else values
            model |= dict.fromkeys(tensor.keys, values.to(dtype))
        return model

    def _load(self, snapshot: Snapshot) -> None:
        self._shared.load(self._store, snapshot.files)
        self.round = snapshot.replay[0] if snapshot.replay else next_round(snapshot.last)
        self._is_stuck = False

    def _replay(self, records: Sequence[Record]) -> None:
        if not self._can_replay:  # Only the whole models of an end need no rule.
            ends = [e for e in records if e.kind == "model" and not self._history.run.compact]
            self._is_stuck, records = not ends or ends[-1] is not records[-1], ends[-1:]
        if not records:
            return
        batches = (
            opened(self._shared, self._store, self._tables, e) for e in in_batches([*records])
        )
        for record, payload in itertools.chain.from_iterable(batches):
            if payload.slices is not None:
                mean = _ReadSlices(payload)
                slicing.complete(mean, record, self._history, self._peers, "", _GRACE)
                payload.close_slices()
                self._has_guessed |= mean.has_guessed
            self._shared.replay(record, payload)
            self.round = next_round(record)

    def _fetched_base(self) -> dict[str, Tensor]:
        """The frozen tensors never change, so all the state dicts of one reader share them."""
        if self._base is None:
            boxes = [box_of(each) for each in self._facts if each.role == "base"]
            base = {box: torch.empty(box.shape, dtype=box.dtype, device="cpu") for box in boxes}
            tensor_io.fill(self._store, self._history.run.base, "base", base)
            self._base = {box.name: values for box, values in base.items()}
        return self._base

    def _chain(self, fragment: int, tensors: Sequence[TensorFacts]) -> Chain:
        boxes, places = [box_of(e) for e in tensors], [e.place for e in tensors if e.place]
        model = [torch.empty(1, *box.shape, dtype=box.dtype, device="meta") for box in boxes]
        span = Span(model, range(len(model)))
        try:
            groups = [group for _, group, _ in places]
            level = replaying_level(self._history.run.rule, fragment, groups)
            chain = Chain(level, span, HOST)
        except (TypeError, ValueError, LookupError):
            chain, self._can_replay = Chain(Level(1), span, HOST), False
        chain.matrices = [position for position, (*_, is_flat) in enumerate(places) if is_flat]
        slices = [slice(at, at + box.size) for at, box in zip(span.starts, boxes, strict=True)]
        chain.init(span.size, slices, held=range(len(boxes)))
        return chain


class _ReadSlices:
    """The ``SlicedMean`` of a reader. If all holders are gone, it works a slice out for itself.

    A site that does so later may get other bits, by its error feedback. So the reader has guessed.
    """

    def __init__(self, payload: RankPayload) -> None:
        self._payload, self.has_guessed = payload, False

    def holders(self) -> Mapping[int, str]:
        return self._payload.holders()

    def make(self, number: int) -> None:
        self._payload.make_slice(number, publishes=False)
        self.has_guessed = True

    def missing(self) -> list[int]:
        return self._payload.missing()
