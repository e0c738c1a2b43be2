"""The objects that a level's options can be: codecs, outer optimizers, and their stored form."""

from __future__ import annotations

import abc
import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from torch import Tensor, nn, optim

from hsgd.errors import require_not_negative, require_positive

#: It turns the contributors' changes, a row each, and their shares, which add up to 1, into one.
Aggregate = Callable[[Tensor, Tensor], Tensor]


class Codec(abc.ABC):
    """Your own compression, for ``Level(compress=...)``. hsgd adds the error feedback.

    It is given one *piece* at a time: up to 65,536 consecutive values of one tensor, flat.

    Attributes:
        error_feedback: set it to false if the codec's error is meant to stay, as noise for privacy
            is. Otherwise later rounds make up for that error, and so cancel it.

    >>> class Half(Codec):
    ...     def encode(self, values):
    ...         return [values.half()]
    ...     def decode(self, parts, size):
    ...         return parts[0]
    """

    error_feedback = True

    @abc.abstractmethod
    def encode(self, values: Tensor) -> Sequence[Tensor]:
        """Return the tensors to send, whose shapes and dtypes depend only on ``len(values)``."""

    @abc.abstractmethod
    def decode(self, parts: Sequence[Tensor], size: int) -> Tensor:
        """Return the ``size`` values that ``parts`` stand for, the same on every worker."""

    def __repr__(self) -> str:
        plain = bool | int | float | str
        settings = (f"{k}={v!r}" for k, v in vars(self).items() if isinstance(v, plain))
        return f"{type(self).__name__}({', '.join(settings)})"


@dataclass(frozen=True)
class TopK(Codec):
    """Sends the largest ``fraction`` of each piece's values, each with two bytes for its index.

    >>> import torch
    >>> codec = TopK(0.5)
    >>> codec.decode(codec.encode(torch.tensor([1.0, -4.0, 3.0, 2.0])), 4)
    tensor([ 0., -4.,  3.,  0.])
    """

    fraction: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "fraction", require_positive("fraction", self.fraction))
        if self.fraction > 1:
            raise ValueError(f"fraction is a share of the values, at most 1: got {self.fraction}")

    def encode(self, values: Tensor) -> Sequence[Tensor]:
        count = max(math.ceil(round(self.fraction * len(values), 9)), 1)
        places = values.abs().topk(count, sorted=False).indices
        return values[places], (places - 2**15).short()

    def decode(self, parts: Sequence[Tensor], size: int) -> Tensor:
        values, places = parts
        return values.new_zeros(size).index_put_((places.long() + 2**15,), values)


@dataclass(frozen=True, kw_only=True)
class FlatSpectrum:
    """An outer optimizer, for ``Level(outer_optimizer=...)``: Nesterov momentum, after each hidden
    matrix's pseudo-gradient UΣVᵀ is replaced by mean(Σ)·UVᵀ (IsoLoCo, arXiv 2607.03011).

    Args:
        lr: the outer rate.
        momentum: Nesterov's.
        matrices: shell patterns for the names of the parameters to flatten. By default, the weights
            of all linear and convolutional layers but input layers, output heads and embeddings.
        keep_norm: scale UVᵀ to the pseudo-gradient's norm. The mean shortens one of low rank.

    >>> FlatSpectrum(momentum=0.5)
    FlatSpectrum(lr=0.8, momentum=0.5, matrices=None, keep_norm=False)
    """

    lr: float = 0.8
    momentum: float = 0.6
    matrices: Sequence[str] | None = None
    keep_norm: bool = False

    def __post_init__(self) -> None:
        require_positive("lr", self.lr)
        if require_not_negative("momentum", self.momentum) >= 1:
            raise ValueError(f"momentum must be less than 1, got {self.momentum}")
        if not isinstance(self.keep_norm, bool):
            raise TypeError(f"keep_norm must be True or False, got {self.keep_norm!r}")
        if self.matrices is not None:
            if isinstance(self.matrices, str) or not all(isinstance(e, str) for e in self.matrices):
                raise TypeError(f"matrices must be a list of patterns, got {self.matrices!r}")
            object.__setattr__(self, "matrices", tuple(self.matrices))

    def __call__(self, parameters: list[nn.Parameter]) -> optim.Optimizer:
        """Build the optimizer that steps the anchor.

        It is plain SGD with a ``flat_spectrum`` attribute, by which rounds know to flatten the
        gradients first.
        """
        optimizer = optim.SGD(parameters, self.lr, self.momentum, nesterov=self.momentum > 0)
        vars(optimizer)["flat_spectrum"] = self
        return optimizer


_STORABLE = {kind.__name__: kind for kind in (TopK, FlatSpectrum)}


def stored_form(option: Any) -> Any:
    """Return a level's option as a JSON value. Code is never stored: ``True`` stands for it."""
    if type(option) in _STORABLE.values():
        settings = {k: list(v) if isinstance(v, tuple) else v for k, v in asdict(option).items()}
        # What is off is left out, so that it equals what a release without that setting has stored.
        return {"kind": type(option).__name__} | {
            k: v for k, v in settings.items() if v is not False
        }
    return True if callable(option) or isinstance(option, Codec) else option


def from_stored_form(stored: Any) -> Any:
    """Rebuild an option from ``stored_form``'s result. The ``True`` for code stays as it is."""
    if not isinstance(stored, dict):
        return stored
    if stored.get("kind") not in _STORABLE:
        raise ValueError(f"this hsgd does not know the stored option {stored!r}: upgrade hsgd")
    return _STORABLE[stored["kind"]](**{k: v for k, v in stored.items() if k != "kind"})
