"""The local workers' models, as the engine and its observers see them.

Most tensors here have a leading axis with a row for each local worker. Its length is 1 on a rank,
and the number of workers in a simulation.
"""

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
from hsgd.replica.own_weights import OwnWeights
from hsgd.replica.payload import RULES, Payload
from hsgd.replica.synced import SyncedParameters
from hsgd.replica.tensors import as_real, is_dtensor, local_view, plain_parts


class Shard(NamedTuple):
    """A parameter's or gradient's local values, with a leading axis of local workers."""

    values: Tensor
    #: The rest of the tensor is sharded over these process groups.
    spread_over: tuple[dist.ProcessGroup, ...] = ()


class _Widened(NamedTuple):
    """One parameter at full precision.

    Attributes:
        values: what rounds work on. That is the master copy or, where no single one has the right
            dtype and device, a temporary tensor.
        copies: each learner's master copies of the parameter.
    """

    values: Tensor
    copies: list[list[Tensor]]
    parameter: Tensor


class Replicas(abc.ABC):
    """Gives rounds the tensors of the local workers' models. A rank and the simulator subclass it.

    Attributes:
        synced: which parameters take part in rounds.
        buffers: the model's buffers, each with the rule that rounds apply to it.
        masters: finds the copies of the weights that an optimizer keeps in its state.
        own_weights: finds the other weights that it steps from.
    """

    def __init__(self, model: nn.Module | None, buffers: BufferRules) -> None:
        self.model, self.buffers, self.masters = model, buffers, Masters()
        self.synced, self.own_weights = SyncedParameters(self.listed()), OwnWeights(self.masters)
        self._known: tuple[object, Payload] = None, Payload()
        #: Inside ``at_full_precision``, this has the widened parameters by slot.
        self._wide: dict[int, _Widened] | None = None

    @abc.abstractmethod
    def listed(self) -> list[Tensor]:
        """Return the optimizer's parameters that can be averaged, each once and in its order."""

    @abc.abstractmethod
    def learners(self) -> Sequence[Learner]:
        """Return the inner optimizers, each with the local workers that it steps."""

    @abc.abstractmethod
    def stacked(self, values: Tensor) -> Tensor:
        """Return a view of ``values`` that has the leading axis of local workers."""

    @abc.abstractmethod
    def holder_of(self, tensor: Tensor) -> Tensor:
        """Return the tensor that has all local workers' values of one of ``model``'s tensors."""

    @abc.abstractmethod
    def weights(self) -> list[Shard]:
        """Return the local values of the ``listed`` parameters."""

    @abc.abstractmethod
    def gradients(self) -> list[Shard]:
        """Return the ``listed`` parameters' local gradients, with zeros where there is none."""

    def shard_groups(self) -> list[dist.ProcessGroup]:
        """Return the process groups over which one worker's model is sharded."""
        return []

    def splits_of(self, tensors: Sequence[Tensor]) -> list[list[int | None]]:
        """Return for each tensor the dimension in which each of ``shard_groups`` splits it, or
        ``None`` for a group that does not.
        """
        return [[] for _ in tensors]

    @property
    def device(self) -> torch.device:
        """The device of the first parameter."""
        return self.listed()[0].device

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_known": (None, Payload())}

    def view(self, parameter: Tensor) -> Tensor:
        """Return a real view of a parameter's local values, with the leading axis of workers."""
        return self.stacked(as_real(local_view(parameter)))

    def payload(self) -> Payload:
        """Return views of all that a round combines: the synced parameters, and the buffers.

        It looks the tensors up anew at each call, since users rebind, add and unfreeze them.
        """
        synced, wide = self.synced, self._wide or {}
        synced.follow(listed := self.listed())
        synced.look_for_thaw()
        buffers = [
            (rule, name, self.holder_of(tensor))
            for name, tensor, rule in self.buffers
            if rule in RULES
        ]
        tensors = [*listed, *(tensor for *_, tensor in buffers), *(w.values for w in wide.values())]
        # Views of thousands of tensors take longer to make than to average, so they are kept.
        # They hold on to their memory: an address that matches cannot have been reused.
        places = [(t.data_ptr(), t.dtype, t.shape, t.stride()) for t in map(local_tensor, tensors)]
        key = places, synced.positions, synced.moving(), [entry[:2] for entry in buffers], [*wide]
        if key != self._known[0]:
            with torch.inference_mode(False):
                self._known = key, self._assembled(listed, buffers)
        return self._known[1]

    @contextlib.contextmanager
    def at_full_precision(self) -> Iterator[None]:
        """Make the payload use the optimizer's master copies inside ``with``.

        At the end, the parameters are rounded from those. Otherwise the optimizer's next step would
        overwrite what a round has done. It may be nested.
        """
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
        """Find the master copies, and choose the tensor that rounds use for each parameter.

        Call it again inside ``at_full_precision`` if the set of synced parameters has changed.
        """
        self._narrow()
        self._wide, synced, learners = {}, self.synced, self.learners()
        if not synced.precision and not any(learner.may_hold_weights for learner in learners):
            return
        synced.follow(self.listed())
        slots, enrolled, found = synced.moving(), synced.enrolled, []
        for learner in learners:
            listed = learner.listed()
            wanted = [listed[synced.positions[slot]] for slot in slots]
            held = self.masters.find(learner, wanted)
            found.append([[*map(learner.view, held.get(id(tensor), ()))] for tensor in wanted])
        if not synced.precision and not any(map(any, found)):
            return
        for slot, *copies in zip(slots, *found, strict=True):
            widest = max((held[0].itemsize for held in copies if held), default=0)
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
                for learner, masters in zip(learners, copies, strict=True):
                    stand_in[learner.rows] = masters[0] if masters else own[learner.rows]

    def written(self) -> list[Tensor]:
        """Return what a round may write to: the moving parameters and their master copies.

        Call it inside ``at_full_precision``.
        """
        enrolled, wide = self.synced.enrolled, (self._wide or {}).values()
        copies = [copy for widened in wide for own in widened.copies for copy in own]
        return [self.view(enrolled[slot]) for slot in self.synced.moving()] + copies

    def moments(self, row: int) -> dict[str, Tensor]:
        """Return the optimizer moments of the ``row``-th learner by name, without master copies."""
        held = (self._wide or {}).values()
        copies = {copy.data_ptr() for widened in held for copy in widened.copies[row]}
        found = self.learners()[row].moments(self.synced.positions)
        return {name: moment for name, moment in found.items() if moment.data_ptr() not in copies}

    def shows_zeros(self, slots: Sequence[int]) -> bool:
        """Whether these parameters or their gradients have zeros, as masks and unused rows give.

        With no gradient to look at, they may have.
        """
        enrolled = self.synced.enrolled
        trained = [enrolled[slot] for slot in slots if enrolled[slot].grad is not None]
        tensors = [
            local_view(each) for own in trained for each in (own, own.grad) if each is not None
        ]
        if not tensors or any(each.is_sparse for each in tensors):
            return True
        return not bool(torch.stack([each.all().to(self.device) for each in tensors]).all())

    def renew(self, rows: Rows | None = None) -> None:
        """Update what the model derives from weights that a round has changed, which is the
        singular vectors of its spectral norms.
        """

        def values(tensor: Tensor) -> Tensor | None:
            holder = self.holder_of(tensor)
            return None if is_dtensor(holder) else self.stacked(holder.data)

        if self.model is not None and self._known[1].one:
            self._narrow()
            renew_spectral_norms(self.model, values, slice(None) if rows is None else rows.index)

    def _narrow(self) -> None:
        """Copy the full-precision values to the parameters and to all their master copies."""
        for values, copies, parameter in (self._wide or {}).values():
            parameter.copy_(values)
            for learner, own in zip(self.learners(), copies, strict=True):
                for master in own:
                    master.copy_(values[learner.rows])  # free, if it is the same

    def _assembled(self, listed: list[Tensor], buffers: list[tuple[str, str, Tensor]]) -> Payload:
        wide, enrolled = self._wide or {}, enumerate(self.synced.enrolled)
        views = [wide[slot].values if slot in wide else self.view(p) for slot, p in enrolled]
        payload = Payload([views[slot] for slot in self.synced.moving()], parameters=views)
        for rule, name, tensor in buffers:
            # By way of .data: autograd may hold them for a backward pass, which does not read them.
            for at, part in enumerate(plain_parts(tensor)):
                getattr(payload, rule).append(values := self.stacked(as_real(part.data)))
                payload.buffers[f"{rule}/{name}" + f"/{at}" * bool(at)] = values
        forms = [(t.dtype, *t.shape) for t in (*listed, *payload.buffers.values())]
        payload.layout = zlib.crc32(repr([forms, [rule for rule, *_ in buffers]]).encode())
        return payload


def size_of(replicas: Replicas) -> tuple[int, int]:
    """Return how many values, and how many bytes, one local worker's moving parameters have."""
    enrolled = replicas.synced.enrolled
    tensors = [replicas.view(enrolled[slot])[0] for slot in replicas.synced.moving()]
    return sum(tensor.numel() for tensor in tensors), sum(tensor.nbytes for tensor in tensors)
