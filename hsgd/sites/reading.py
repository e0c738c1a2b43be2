"""A run's current model, read from its store by a process that is no site."""

from __future__ import annotations

import math
import warnings
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hsgd.comm.store.bucket import Damaged
from hsgd.comm.store.documents import File, Record, RunSpec, Snapshot, TensorFacts
from hsgd.comm.store.history import History, read_run
from hsgd.comm.store.store import Store
from hsgd.errors import CheckpointError, NoCheckpoint, SyncError
from hsgd.rules.spectrum import flatten_
from hsgd.schedule.level import Level
from hsgd.schedule.numbers import sum_dtype
from hsgd.schedule.recipes import from_stored_form
from hsgd.sites import tensor_io
from hsgd.sites.payload import Codings, RoundPayload, frozen_in
from hsgd.sites.settings import Sites, open_store
from hsgd.sites.shared import outer_state_in
from hsgd.sites.tensor_io import Pieces, ShardBox

_TIMEOUT = 600.0


def open_run(where: Any, timeout: float = _TIMEOUT) -> tuple[Store, RunSpec]:
    address = (where.store, where.store_options) if isinstance(where, Sites) else (where, {})
    store = open_store(*address, min(timeout, 20.0), create=False)  # a wrong address shows soon
    if (run := read_run(store)) is None:
        raise NoCheckpoint("the store holds no run: it has no run.json")
    store.timeout = timeout
    return store, run


@torch.no_grad()
def current_model(where: Any) -> dict[str, Tensor]:
    try:
        store, run = open_run(where)
        reader = _Reader(store, run)
        History(store, run).follow(
            None, False, reader.load, lambda records: [*map(reader.replay, records)]
        )
        return reader.state_dict()
    except (SyncError, Damaged) as error:
        raise CheckpointError(f"the run's model cannot be read: {error}") from None


class _Reader:
    """A store holds no code. So it replays rounds only if their rule is hsgd's or torch's own."""

    def __init__(self, store: Store, run: RunSpec) -> None:
        self._store, self._run = store, run
        self._facts = [each for each in run.tensors if not each.dtype.startswith("quantised")]
        trained = [(each.place[0], _form(each)[1]) for each in self._facts if each.place]
        wide = {turn for turn, dtype in trained if dtype == torch.float64}
        self._places = {}
        for each in self._facts:
            shape, dtype = _form(each)
            if each.place:
                dtype = torch.float64 if each.place[0] in wide else sum_dtype(dtype)
            self._places[each.name] = ShardBox.all_of(each.name, shape, dtype)
        self._values: dict[str, Tensor] = {}
        self._states: dict[str, dict[str, Any]] = {}
        #: The first round that could not be replayed.
        self._stuck_at: int | None = None

    def load(self, snapshot: Snapshot) -> None:
        found, self._stuck_at = self._fetched(snapshot.files), None
        for each in (each for each in self._facts if each.role != "base"):
            place, pieces = self._places[each.name], found[each.name]
            self._values[each.name] = place.assembled(pieces["anchor" if each.place else "buffer"])
            self._states[each.name] = outer_state_in(place, pieces)

    def replay(self, record: Record) -> None:
        rule, level, whole = self._run.rule, self._level(record), record.kind == "model"
        if level is None or (self._stuck_at is not None and not whole):
            self._stuck_at = record.round if self._stuck_at is None else self._stuck_at
            return
        self._stuck_at, turn = None, (record.turns - 1) % level.fragments
        due = [e for e in self._facts if e.place and (whole or e.place[0] == turn)]
        buffers = [
            (self._places[e.name], e.role)
            for e in self._facts
            if e.role not in ("base", "parameter")
        ]
        buffers *= whole or turn == level.fragments - 1
        places = [self._places[each.name] for each in due]
        payload = RoundPayload(self._store, Codings(level), record.kind, places, buffers)
        payload.take(record)
        self._values |= {place.name: payload.mean(place) for place, _ in buffers}
        for each, change in zip(due, map(payload.mean, places), strict=True):
            anchor, moved = self._values[each.name], self._values[each.name] + change
            if whole or rule["outer_optimizer"] is None:
                self._values[each.name] = change if whole else moved
                continue
            frozen = each.name in frozen_in(record.parts)
            self._step(each, anchor, change.neg() * (not frozen))
            anchor.copy_(moved if frozen else anchor)

    def state_dict(self) -> dict[str, Tensor]:
        if self._stuck_at is not None:
            warnings.warn(
                f"this is the model before round {self._stuck_at}, as later rounds need the run's "
                "own code. It is the current one once the sites have called finish()",
                stacklevel=4,
            )
        if len(self._facts) < len(self._run.tensors):
            warnings.warn("quantised tensors are left out: load with strict=False", stacklevel=4)
        base, model = self._fetched(self._run.base), dict[str, Tensor]()
        for each in self._facts:
            place, dtype = self._places[each.name], tensor_io.dtype_named(each.dtype)
            values = self._values.get(each.name)
            values = (
                place.assembled(base.pop(each.name, {}).get("base", []))
                if values is None
                else values
            )
            values = torch.view_as_complex(values) if dtype.is_complex else values
            model |= dict.fromkeys(each.keys, values.to(dtype))
        return model

    def _level(self, record: Record) -> Level | None:
        rule = self._run.rule
        if record.kind == "model":
            return Level(1)
        if str(rule["outer_optimizer"]).startswith("own "):
            return None
        try:
            options = {name: rule[name] for name in ("aggregate", "adaptive_rate", "fragments")}
            return Level(rule["fragments"], compress=from_stored_form(rule["compress"]), **options)
        except ValueError:
            return None

    def _step(self, tensor: TensorFacts, anchor: Tensor, gradient: Tensor) -> None:
        assert tensor.place is not None
        (turn, group, flat), rule = tensor.place, self._run.rule
        kind = vars(torch.optim).get(rule["outer_optimizer"])
        if not (isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer)):
            raise Damaged(f"torch has no optimizer {str(rule['outer_optimizer'])[:40]!r}")
        optimizer = kind([{"params": [anchor], **rule["outer_settings"][turn][group]}])  # type: ignore[call-arg]
        optimizer.state[anchor] = self._states[tensor.name] or optimizer.state[anchor]
        if flat:
            flatten_(gradient)
        anchor.grad = gradient
        optimizer.step()
        anchor.grad, self._states[tensor.name] = None, optimizer.state[anchor]

    def _fetched(self, files: Sequence[File]) -> dict[str, dict[str, Pieces]]:
        found: dict[str, dict[str, Pieces]] = defaultdict(lambda: defaultdict(list))

        def size_of(entry: Any) -> int | None:
            dtype = tensor_io.dtype_named(entry.dtype)
            return math.prod(entry.shape) * dtype.itemsize if entry.tensor in self._places else None

        for pieces in tensor_io.download(self._store, files, size_of, sum(e.size for e in files)):
            for entry, values in pieces:
                found[entry.tensor][entry.role].append((entry, values.view(entry.shape)))
        return found


def _form(tensor: TensorFacts) -> tuple[tuple[int, ...], torch.dtype]:
    """As real numbers."""
    dtype = tensor_io.dtype_named(tensor.dtype)
    return ((*tensor.shape, 2), dtype.to_real()) if dtype.is_complex else (tensor.shape, dtype)
