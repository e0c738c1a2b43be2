"""A run's current model, read from its store by a process that is no site."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hsgd.comm.store.bucket import Damaged
from hsgd.comm.store.documents import Record, RunSpec, Snapshot, TensorFacts
from hsgd.comm.store.history import History, read_run
from hsgd.comm.store.store import Store
from hsgd.errors import CheckpointError, NoCheckpoint, SyncError
from hsgd.replica.span import Span
from hsgd.rules.chain import Chain
from hsgd.rules.description import replaying_level
from hsgd.rules.storage import HOST
from hsgd.schedule.level import Level
from hsgd.sites import tensor_io
from hsgd.sites.settings import Address, Sites
from hsgd.sites.state import SharedState
from hsgd.sites.tensor_io import ShardBox

_TIMEOUT = 600.0


def open_run(where: Any, timeout: float = _TIMEOUT) -> tuple[Store, RunSpec]:
    """Open the run at a URL, an ``Address`` or that of a ``Sites``, without joining it."""
    where = where.address if isinstance(where, Sites) else where
    address = where if isinstance(where, Address) else Address(where)
    store = address.open(min(timeout, 20.0), create=False)  # A wrong address shows soon.
    if (run := read_run(store)) is None:
        raise NoCheckpoint("the store holds no run: it has no run.json")
    store.timeout = timeout
    return store, run


@torch.no_grad()
def current_model(where: Any) -> dict[str, Tensor]:
    """Return the state dict of a run's anchor and buffers, after its newest round."""
    try:
        store, run = open_run(where)
        reader = _Reader(store, run)
        History(store, run).follow(None, False, reader.load, reader.replay)
        return reader.state_dict()
    except (SyncError, Damaged) as error:
        raise CheckpointError(f"the run's model cannot be read: {error}") from None


class _Reader:
    """Catches up as a new site would, with chains that it builds from the run's description.

    A store holds no code. So it replays changes only if their rule is hsgd's or torch's own.
    """

    def __init__(self, store: Store, run: RunSpec) -> None:
        self._store, self._run = store, run
        self._facts = [each for each in run.tensors if not each.dtype.startswith("quantised")]
        self._can_replay = True
        # The first round that could not be replayed.
        self._stuck_at: int | None = None
        fragments: dict[int, list[TensorFacts]] = {}
        for tensor in self._facts:
            if tensor.place:
                fragments.setdefault(tensor.place[0], []).append(tensor)
        chains = [self._chain(at, tensors) for at, tensors in enumerate(fragments.values())]
        boxes = [
            [_box_of(tensor)._replace(dtype=chain.span.dtype) for tensor in tensors]
            for chain, tensors in zip(chains, fragments.values(), strict=True)
        ]
        rules = {e.name: e.role for e in self._facts if e.role not in ("base", "parameter")}
        buffers = {
            box: torch.empty(box.shape, dtype=box.dtype, device="cpu")
            for box in (_box_of(tensor) for tensor in self._facts if tensor.name in rules)
        }
        self._shared = SharedState(chains, boxes, buffers, rules)

    def load(self, snapshot: Snapshot) -> None:
        self._shared.load(self._store, snapshot.files)
        self._stuck_at = None

    def replay(self, records: Sequence[Record]) -> None:
        for record in records:
            if record.kind == "change" and not self._can_replay:
                self._stuck_at = record.round if self._stuck_at is None else self._stuck_at
                continue
            payload = self._shared.payload(self._store, self._shared.fragment_of(record))
            payload.fetch(record)
            self._shared.replay(record, payload)
            self._stuck_at = None

    def state_dict(self) -> dict[str, Tensor]:
        if self._stuck_at is not None:
            warnings.warn(
                f"this is the model before round {self._stuck_at}, as later rounds need the run's "
                "own code. It is the current one once the sites have called finish()",
                stacklevel=4,
            )
        if len(self._facts) < len(self._run.tensors):
            warnings.warn("quantised tensors are left out: load with strict=False", stacklevel=4)
        # Copies, so that saving one tensor does not save the whole anchor that it lies in.
        found = {n: chain.anchor_of(at).clone() for n, (chain, at, _) in self._shared.held.items()}
        found |= {box.name: values for box, values in self._shared.buffers.items()}
        base = {tensor.name: _box_of(tensor) for tensor in self._facts if tensor.role == "base"}
        for name, by_role in tensor_io.download_boxes(self._store, self._run.base, base):
            found[name] = base[name].assembled(by_role["base"])
        model = dict[str, Tensor]()
        for tensor in self._facts:
            values, dtype = found.pop(tensor.name), tensor_io.dtype_named(tensor.dtype)
            values = torch.view_as_complex(values) if dtype.is_complex else values
            model |= dict.fromkeys(tensor.keys, values.to(dtype))
        return model

    def _chain(self, fragment: int, tensors: Sequence[TensorFacts]) -> Chain:
        boxes, places = [_box_of(e) for e in tensors], [e.place for e in tensors if e.place]
        model = [torch.empty(1, *box.shape, dtype=box.dtype, device="meta") for box in boxes]
        span = Span(model, range(len(model)))
        try:
            level = replaying_level(self._run.rule, fragment, [group for _, group, _ in places])
            chain = Chain(level, span, HOST)
        except (TypeError, ValueError, LookupError):
            chain, self._can_replay = Chain(Level(1), span, HOST), False
        chain.matrices = [position for position, (*_, is_flat) in enumerate(places) if is_flat]
        slices = [slice(at, at + box.size) for at, box in zip(span.starts, boxes, strict=True)]
        chain.init(span.size, slices, held=range(len(boxes)))
        return chain


def _box_of(tensor: TensorFacts) -> ShardBox:
    """Describe a whole tensor as real numbers."""
    dtype = tensor_io.dtype_named(tensor.dtype)
    if dtype.is_complex:
        return ShardBox.all_of(tensor.name, (*tensor.shape, 2), dtype.to_real())
    return ShardBox.all_of(tensor.name, tensor.shape, dtype)
