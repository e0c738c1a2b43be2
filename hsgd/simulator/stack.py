"""Every worker's model, as tensors with a leading axis of workers."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from hsgd.replica.base import Replicas, Shard
from hsgd.replica.buffers import BufferRule, BufferRules
from hsgd.replica.learners import Learner
from hsgd.replica.tensors import as_real, has_mean


class Stack(Replicas):
    """``Replicas`` for a simulation. ``trained`` names the optimizer's parameters.

    Attributes:
        optimizers: whatever gives the learners, once they exist.
        gradients_by_worker: whether the last gradients are on the workers' own models rather than
            on the stack.
    """

    def __init__(
        self,
        template: nn.Module,
        trained: Iterable[str],
        workers: int,
        buffers: Mapping[str, BufferRule] | None = None,
    ) -> None:
        self.template, self.workers = template, workers
        originals = dict(template.named_parameters())
        self.parameters = {
            name: nn.Parameter(_repeated(originals[name], workers), originals[name].requires_grad)
            for name in trained
        }
        self.rows = {name: _repeated(each, workers) for name, each in template.named_buffers()}
        own = originals | dict(template.named_buffers())
        self._holders = {own[name]: each for name, each in (self.parameters | self.rows).items()}
        self.optimizers: Any = None
        super().__init__(template, BufferRules(template, buffers))
        self.buffers.remember_masks()
        self.gradients_by_worker = False

    @cached_property
    def models(self) -> list[nn.Module]:
        """A module for each worker, whose tensors are its rows of the stack."""
        return [self._model_over_rows(worker) for worker in range(self.workers)]

    def copy_of(self, worker: int) -> nn.Module:
        model = self.models[worker] if "models" in vars(self) else self._model_over_rows(worker)
        # Copying a view would copy the whole stack, so the tensors are cloned beforehand.
        clones: dict[int, Tensor] = {id(b): b.clone() for b in model.buffers()}
        for each in model.parameters():
            clones[id(each)] = nn.Parameter(each.detach().clone(), each.requires_grad)
        for module in model.modules():  # such as an activation that the model has kept
            kept = (v for v in vars(module).values() if isinstance(v, Tensor) and not v.is_leaf)
            clones.update({id(each): each.detach().clone() for each in kept})
        return copy.deepcopy(model, clones)

    def adopt_buffers(self, worker: int) -> None:
        """Bring back into the stack the buffers that a forward pass has rebound."""
        for name, buffer in self.models[worker].named_buffers():
            row = self.rows[name][worker]
            if buffer.data_ptr() != row.data_ptr():
                buffer.data = row.copy_(buffer.detach())

    def tensors(self) -> dict[str, Tensor]:
        return {name: each.detach() for name, each in (self.parameters | self.rows).items()}

    def listed(self) -> list[Tensor]:
        return [each for each in self.parameters.values() if has_mean(each)]

    def learners(self) -> list[Learner]:
        return self.optimizers.learners()

    def stacked(self, values: Tensor) -> Tensor:
        return values

    def holder_of(self, tensor: Tensor) -> Tensor:
        found = self._holders.get(tensor)
        return tensor.expand(self.workers, *tensor.shape) if found is None else found

    def weights(self) -> list[Shard]:
        return [Shard(as_real(each.detach())) for each in self.parameters.values()]

    def gradients(self) -> list[Shard]:
        if not self.gradients_by_worker:
            return [Shard(as_real(_gradient(each))) for each in self.parameters.values()]
        rows = ([_gradient(m.get_parameter(name)) for m in self.models] for name in self.parameters)
        return [Shard(as_real(torch.stack(each))) for each in rows]

    def shows_zeros(self, slots: Sequence[int]) -> bool:
        if not self.gradients_by_worker:
            return super().shows_zeros(slots)
        places = [self.synced.positions[slot] for slot in slots]
        both = self.weights(), self.gradients()
        return not all(shards[at].values.all() for shards in both for at in places)

    def _model_over_rows(self, worker: int) -> nn.Module:
        # Frozen parameters never change, so all workers share the template's.
        tensors: dict[int, Tensor] = {}
        for name, each in self.template.named_parameters():
            own = name in self.parameters
            row = self.parameters[name].data[worker] if own else each.data
            tensors[id(each)] = nn.Parameter(row, own and each.requires_grad)
        for name, buffer in self.template.named_buffers():
            tensors[id(buffer)] = self.rows[name][worker].data
        return copy.deepcopy(self.template, tensors)


def _repeated(tensor: Tensor, workers: int) -> Tensor:
    expanded = tensor.detach().expand(workers, *tensor.shape)
    return expanded.clone(memory_format=torch.contiguous_format)


def _gradient(parameter: Tensor) -> Tensor:
    if parameter.grad is None:
        return parameter.new_zeros(()).expand(parameter.shape)
    return parameter.grad.to_dense().resolve_conj()
