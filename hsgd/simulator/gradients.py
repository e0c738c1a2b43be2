"""All workers' losses and gradients: vectorised where that is right and faster, else in a loop."""

from __future__ import annotations

import copy
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap

from hsgd._torch import tree_flatten, tree_map_only, tree_unflatten
from hsgd.simulator.rehearsal import CannotVectorise, LossFunction, rehearse
from hsgd.simulator.stack import Stack

#: On a CPU, workers are vectorised in chunks whose activations stay near the cache.
_CHUNK_ELEMENTS = 2**21
#: With more than this in one worker's convolutions, a grouped convolution loses to a loop.
_LARGE_CONVOLUTIONS = 2**22


def rows(batch: Any, worker: int) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor[worker], batch)


def backward_one(stack: Stack, loss_fn: LossFunction, batch: Any, worker: int) -> Tensor:
    model, (inputs, targets) = stack.models[worker], rows(batch, worker)
    model.zero_grad()
    loss = _scalar(loss_fn(model(inputs), targets))
    loss.backward()
    stack.adopt_buffers(worker)
    stack.gradients_by_worker = True
    return loss.detach()


class Vectorised:
    """Steps many workers through one module with ``torch.func``."""

    def __init__(self, stack: Stack, loss_fn: LossFunction, batch: Any) -> None:
        self._stack, self._loss_fn = stack, loss_fn
        self._module = copy.deepcopy(stack.template).requires_grad_(False)
        activations, convolutions = rehearse(copy.deepcopy(self._module), loss_fn, rows(batch, 0))
        listings = self._module.named_parameters, self._module.named_buffers
        tensors = [each for named in listings for _, each in named(remove_duplicate=False)]
        self._tied = len(set(tensors)) < len(tensors)
        self._chunk = stack.workers
        if all(each.is_cpu for each in stack.parameters.values()):
            if convolutions > _LARGE_CONVOLUTIONS:
                raise CannotVectorise(
                    "its convolutions are faster one worker at a time on a CPU",
                    channels_last=_takes_channels_last(self._module, loss_fn, batch),
                )
            self._chunk = max(_CHUNK_ELEMENTS // max(activations, 1), 2)

    def backward(self, batch: Any) -> Tensor:
        """Set the stack's gradients and return the losses."""
        stack = self._stack
        starts = range(0, stack.workers, self._chunk)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "There is a performance drop")
                chunks = [self._chunk_backward(batch, slice(s, s + self._chunk)) for s in starts]
        except Exception as error:  # if the mistake is the user's, the loop raises it again
            raise CannotVectorise.because_of(error) from error
        losses, *gradients = (_joined(parts) for parts in zip(*chunks, strict=True))
        trainable = (each for each in stack.parameters.values() if each.requires_grad)
        for parameter, gradient in zip(trainable, gradients, strict=True):
            parameter.grad = gradient
        assert losses is not None
        return losses

    def _chunk_backward(self, batch: Any, chunk: slice) -> list[Tensor | None]:
        parameters = {
            name: each.detach()[chunk].requires_grad_(each.requires_grad)
            for name, each in self._stack.parameters.items()
        }
        buffers = {name: each[chunk] for name, each in self._stack.rows.items()}
        leaves, nest = tree_flatten(batch)
        tensors = parameters | buffers
        inputs = [leaf[chunk] for leaf in leaves if isinstance(leaf, Tensor)]

        # Flat arguments: vmap's walk over nested ones costs as much as a small model's step.
        def loss_of(*values: Tensor) -> tuple[Tensor, ...]:
            own, given = dict(zip(tensors, values, strict=False)), iter(values[len(tensors) :])
            mine = (next(given) if isinstance(leaf, Tensor) else leaf for leaf in leaves)
            x, targets = tree_unflatten(mine, nest)
            outputs = functional_call(self._module, own, (x,), tie_weights=self._tied)
            # functional_call has recorded in `own` the buffers that the model rebound.
            return _scalar(self._loss_fn(outputs, targets)), *(own[name] for name in buffers)

        losses, *updated = vmap(loss_of, randomness="different")(*tensors.values(), *inputs)
        trainable = [each for each in parameters.values() if each.requires_grad]
        gradients = torch.autograd.grad(losses.sum(), trainable, allow_unused=True)
        for buffer, values in zip(buffers.values(), updated, strict=True):
            if values.data_ptr() != buffer.data_ptr():
                buffer.copy_(values.detach())
        return [losses.detach(), *gradients]


def with_channels_last(batch: Any) -> Any:
    images, targets = batch
    if not isinstance(images, Tensor) or images.dim() != 5:
        return batch
    laid_out = images.movedim(2, -1).clone(memory_format=torch.contiguous_format)
    return laid_out.movedim(-1, 2), targets


def _takes_channels_last(model: nn.Module, loss_fn: LossFunction, batch: Any) -> bool:
    inputs, targets = rows(with_channels_last(batch), 0)
    try:
        loss_fn(model.requires_grad_()(inputs), targets).backward()
    except RuntimeError:  # as when it flattens with view()
        return False
    return True


def _scalar(loss: Any) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        got = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise ValueError(f"loss_fn must return one number for one worker's batch, got {got}")
    return loss.reshape(())


def _joined(parts: tuple[Any, ...]) -> Tensor | None:
    if parts[0] is None:
        return None
    return parts[0].contiguous() if len(parts) == 1 else torch.cat(parts)
