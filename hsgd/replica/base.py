"""The local workers' models, as the engine and its observers see them."""

from __future__ import annotations

import abc
import contextlib
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from hsgd._torch import local_tensor
from hsgd.replica.buffers import BufferRules, renew_spectral_norms
from hsgd.replica.chunks import Rows
from hsgd.replica.learners import Learner
from hsgd.replica.masters import Masters
from hsgd.replica.payload import RULES, Payload
from hsgd.replica.synced import SyncedParameters
from hsgd.replica.tensors import as_real, is_dtensor, local_view, plain_parts


class Shard(NamedTuple):
    """A parameter's or gradient's local values, with a leading axis of local workers."""

    values: Tensor
    #: The process groups over which the rest of the tensor is spread.
    spread_over: tuple[dist.ProcessGroup, ...] = ()


class _Widened(NamedTuple):
    #: What rounds work on: the master copy or, where that will not do, a stand-in.
    values: Tensor
    #: By learner.
    copies: list[list[Tensor]]
    parameter: Tensor


class Replicas(abc.ABC):
    def __init__(self, model: nn.Module | None, buffers: BufferRules) -> None:
        self.model, self.buffers, self.masters = model, buffers, Masters()
        self.synced = SyncedParameters(self.listed())
        self._known: tuple[object, Payload] = None, Payload()
        #: At full precision, by slot.
        self._wide: dict[int, _Widened] | None = None

    @abc.abstractmethod
    def listed(self) -> list[Tensor]:
        """The optimizer's parameters that have a mean."""

    @abc.abstractmethod
    def learners(self) -> Sequence[Learner]: ...

    @abc.abstractmethod
    def stacked(self, values: Tensor) -> Tensor:
        """With a leading axis of local workers."""

    @abc.abstractmethod
    def holder_of(self, tensor: Tensor) -> Tensor:
        """What holds the workers' values of one of ``model``'s tensors."""

    @abc.abstractmethod
    def weights(self) -> list[Shard]:
        """The listed parameters."""

    @abc.abstractmethod
    def gradients(self) -> list[Shard]:
        """Their gradients; zero where there is none."""

    def shard_groups(self) -> list[dist.ProcessGroup]:
        """The groups over which one worker is spread."""
        return []

    def splits_of(self, tensors: Sequence[Tensor]) -> list[list[int | None]]:
        """For each of ``shard_groups``, the dimension in which it splits each tensor, if any."""
        return [[] for _ in tensors]

    @property
    def device(self) -> torch.device:
        return self.listed()[0].device

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_known": (None, Payload())}

    def view(self, parameter: Tensor) -> Tensor:
        return self.stacked(as_real(local_view(parameter)))

    def payload(self) -> Payload:
        """Views of all that a round combines."""
        synced, wide = self.synced, self._wide or {}
        synced.follow(listed := self.listed())
        synced.look_for_thaw()
        buffers = [
            (e.rule, e.name, self.holder_of(e.tensor)) for e in self.buffers if e.rule in RULES
        ]
        tensors = [*listed, *(tensor for *_, tensor in buffers), *(e.values for e in wide.values())]
        # Views of thousands of tensors take longer to make than to average, so they are kept.
        # They hold on to their memory: an address that matches cannot have been reused.
        places = [(t.data_ptr(), t.dtype, t.shape, t.stride()) for t in map(local_tensor, tensors)]
        key = places, synced.positions, synced.moving(), [each[:2] for each in buffers], [*wide]
        if key != self._known[0]:
            with torch.inference_mode(False):
                self._known = key, self._assembled(listed, buffers)
        return self._known[1]

    @contextlib.contextmanager
    def at_full_precision(self) -> Iterator[None]:
        """Inside ``with``, the payload holds the master copies. The parameters then follow them."""
        if self._wide is not None:
            yield
            return
        self.widen()
        try:
            yield
        finally:
            self._narrow()
            self._wide = None

    def widen(self) -> None:
        """Again, inside ``at_full_precision``, if the roster has changed."""
        self._narrow()
        self._wide, synced, learners = {}, self.synced, self.learners()
        if not synced.precision and not any(each.may_hold_weights for each in learners):
            return
        synced.follow(self.listed())
        slots, enrolled, found = synced.moving(), synced.enrolled, []
        for learner in learners:
            listed = learner.listed()
            wanted = [listed[synced.positions[slot]] for slot in slots]
            held = self.masters.find(learner, wanted)
            found.append([[*map(learner.view, held.get(id(each), ()))] for each in wanted])
        if not synced.precision and not any(map(any, found)):
            return
        for slot, *copies in zip(slots, *found, strict=True):
            widest = max((each[0].itemsize for each in copies if each), default=0)
            synced.precision = max(synced.precision, widest * (widest > enrolled[slot].itemsize))
        for slot, *copies in zip(slots, *found, strict=True):
            own = self.view(enrolled[slot])
            wider = {4: torch.float32, 8: torch.float64}.get(synced.precision, own.dtype)
            dtype = wider if wider.itemsize > own.itemsize else own.dtype
            first = copies[0][0] if len(copies) == 1 and copies[0] else None
            if first is not None and (first.dtype, first.device) == (dtype, own.device):
                self._wide[slot] = _Widened(first, copies, own)
            elif dtype != own.dtype or any(copies):
                self._wide[slot] = _Widened(stand_in := own.to(dtype, copy=True), copies, own)
                for learner, each in zip(learners, copies, strict=True):
                    stand_in[learner.rows] = each[0] if each else own[learner.rows]

    def written(self) -> list[Tensor]:
        """At full precision: the moving parameters, and their master copies."""
        enrolled, wide = self.synced.enrolled, (self._wide or {}).values()
        copies = [each for widened in wide for own in widened.copies for each in own]
        return [self.view(enrolled[slot]) for slot in self.synced.moving()] + copies

    def moments(self, row: int) -> dict[str, Tensor]:
        """One learner's, but for master copies."""
        held = (self._wide or {}).values()
        copies = {each.data_ptr() for widened in held for each in widened.copies[row]}
        found = self.learners()[row].moments(self.synced.positions)
        return {name: each for name, each in found.items() if each.data_ptr() not in copies}

    def renew(self, rows: Rows | None = None) -> None:
        """What the model derives from weights that a round has changed."""

        def values(tensor: Tensor) -> Tensor | None:
            holder = self.holder_of(tensor)
            return None if is_dtensor(holder) else self.stacked(holder.data)

        if self.model is not None and self._known[1].one:
            self._narrow()
            renew_spectral_norms(self.model, values, slice(None) if rows is None else rows.index)

    def _narrow(self) -> None:
        for values, copies, parameter in (self._wide or {}).values():
            parameter.copy_(values)
            for learner, own in zip(self.learners(), copies, strict=True):
                for each in own:
                    each.copy_(values[learner.rows])  # free, if it is the same

    def _assembled(self, listed: list[Tensor], buffers: list[tuple[str, str, Tensor]]) -> Payload:
        wide, enrolled = self._wide or {}, enumerate(self.synced.enrolled)
        views = [wide[slot].values if slot in wide else self.view(each) for slot, each in enrolled]
        payload = Payload([views[slot] for slot in self.synced.moving()], parameters=views)
        for rule, name, tensor in buffers:
            # By way of .data: autograd may hold them for a backward pass, which does not read them.
            for at, part in enumerate(plain_parts(tensor)):
                getattr(payload, rule).append(values := self.stacked(as_real(part.data)))
                payload.buffers[f"{rule}/{name}" + f"/{at}" * bool(at)] = values
        forms = [(each.dtype, *each.shape) for each in (*listed, *payload.buffers.values())]
        payload.layout = zlib.crc32(repr([forms, [rule for rule, *_ in buffers]]).encode())
        return payload


def size_of(replicas: Replicas) -> tuple[int, int]:
    """The values and bytes of the parameters that one local worker sends."""
    enrolled = replicas.synced.enrolled
    tensors = [replicas.view(enrolled[slot])[0] for slot in replicas.synced.moving()]
    return sum(each.numel() for each in tensors), sum(each.nbytes for each in tensors)
