"""Putting the global mean in the model for ``averaged()``, and restoring the weights after."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from hsgd.replica.base import Replicas


class _Snapshot:
    """A copy of all that a round may overwrite."""

    def __init__(self, replicas: Replicas) -> None:
        with replicas.at_full_precision():
            buffers, self._replicas = replicas.payload().buffers, replicas
            self._weights = [(weight, weight.clone()) for weight in replicas.written()]
        self._buffers = {name: buffer.clone() for name, buffer in buffers.items()}

    def restore(self) -> None:
        current = self._replicas.payload().buffers  # a forward pass may have rebound them
        for tensor, values in self._weights:
            tensor.copy_(values)
        for name, values in self._buffers.items():
            if name in current and current[name].shape == values.shape:
                current[name].copy_(values)


class MeanView:
    """Keeps the workers' own weights while the model holds the global mean."""

    def __init__(self, replicas: Replicas) -> None:
        self._replicas = replicas
        #: While the model holds the mean, these are the weights that it had before.
        self._own: _Snapshot | None = None

    @property
    def showing(self) -> bool:
        """Whether the model holds the mean just now."""
        return self._own is not None

    @contextlib.contextmanager
    def shown(self, take_mean: Callable[[], bool]) -> Iterator[None]:
        """Have ``take_mean`` put the mean in the model inside ``with``. It may be nested.

        ``take_mean`` returns false if it has only found that more parameters must be synced. Those
        are then saved too, and it is called again.
        """
        outer, own = self._own, _Snapshot(self._replicas)
        try:
            while not take_mean():
                own = _Snapshot(self._replicas)
            self._own = outer or own
            yield
        finally:
            self._own = outer
            own.restore()

    @contextlib.contextmanager
    def own_weights(self) -> Iterator[None]:
        """Put the local workers' own weights back inside ``with``, if the mean is being shown.

        This sends nothing.
        """
        if self._own is None:
            yield
            return
        mean = _Snapshot(self._replicas)
        try:
            self._own.restore()
            yield
        finally:
            mean.restore()

    def require_own_weights(self, call: str) -> None:
        """Raise an error that names ``call`` if the mean is being shown."""
        if self.showing:
            raise RuntimeError(
                f"{call} was called inside averaged(), whose end would undo it: leave that first"
            )
