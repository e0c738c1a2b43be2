"""Finding out, on a spare copy of a model, whether ``vmap`` would get it right."""

from __future__ import annotations

import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hsgd._torch import Convolution, version_of

LossFunction = Callable[[Any, Any], Tensor]


class CannotVectorise(Exception):
    """The model must run worker by worker. The message says why.

    Attributes:
        channels_last: whether to lay out its images so, which a CPU's convolutions and pooling
            prefer.
    """

    def __init__(self, reason: str, *, channels_last: bool = False) -> None:
        super().__init__(reason)
        self.channels_last = channels_last

    @classmethod
    def because_of(cls, error: Exception) -> CannotVectorise:
        return cls(str(error).partition("\n")[0])


class _RefuseWrongBatchingRules(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # vmap joins the workers' tables into one, in which only the first has its padding row.
        if func is nn.functional.embedding and (kwargs or {}).get("padding_idx") is not None:
            raise CannotVectorise("it has an embedding with a padding_idx")
        return func(*args, **kwargs or {})


def rehearse(model: nn.Module, loss_fn: LossFunction, batch: Any) -> tuple[int, int]:
    """One worker's activations and convolution multiply-adds, from a run on a spare copy.

    It also finds what ``vmap`` would silently share between workers.
    """
    sizes = [0, 0]

    def count(module: nn.Module, _inputs: object, output: object) -> None:
        if isinstance(output, Tensor):
            sizes[0] += output.numel()
            if isinstance(module, Convolution):
                sizes[1] += output.numel() * module.weight[0].numel()

    def attributes() -> list[object]:
        named = (item for module in model.modules() for item in vars(module).items())
        values = [value for name, value in named if name != "_flat_weight_refs"]
        return [(id(v), len(v)) if isinstance(v, list | dict) else _identity(v) for v in values]

    for module in model.modules():
        module.register_forward_hook(count)
    before, generators = attributes(), _foreign_random_state()
    try:
        with torch.no_grad(), _RefuseWrongBatchingRules():
            loss_fn(model(batch[0]), batch[1])
    except RuntimeError as error:  # if the mistake is the user's, the loop raises it again
        raise CannotVectorise.because_of(error) from error
    if attributes() != before:
        raise CannotVectorise("its forward pass changes attributes that are not buffers")
    if _foreign_random_state() != generators:
        raise CannotVectorise("its forward pass draws random numbers outside torch")
    return sizes[0], sizes[1]


def _identity(value: object) -> object:
    if isinstance(value, Tensor):
        return id(value), version_of(value)
    if isinstance(value, np.random.Generator):
        return repr(value.bit_generator.state)
    if isinstance(value, random.Random):
        return value.getstate()
    return value if isinstance(value, int | float | str) else id(value)


def _foreign_random_state() -> object:
    state: Any = np.random.get_state()
    return random.getstate(), state[1].tobytes(), state[2:]
