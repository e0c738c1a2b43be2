"""A trainer's loader across sites: the user's own, with ``SharedBatches`` choosing its samples."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, RandomSampler, SequentialSampler

from hsgd import HSGD, SharedBatches
from hsgd.engine.observers import Observer
from hsgd.integrations.fingerprint import fingerprint

#: The samples on offer to a run that ends by its count of steps.
_ENDLESS = 2**48


def is_plain_order(sampler: Any) -> bool:
    """Whether this sampler gives each sample once, in order or shuffled."""
    if type(sampler) is RandomSampler:
        return not sampler.replacement and 0 < len(sampler) == len(sampler.data_source)
    return type(sampler) is SequentialSampler and len(sampler) > 0


def is_plain(loader: Any) -> bool:
    """Whether this is a loader of a map-style data set, with no sampler of the user's own."""
    return (
        isinstance(loader, DataLoader)
        and type(loader).__iter__ is DataLoader.__iter__
        and type(loader.batch_sampler) is BatchSampler
        and is_plain_order(loader.batch_sampler.sampler)
        and len(loader.batch_sampler.sampler) == len(loader.dataset)  # type: ignore[arg-type]
    )


class RunLoader(Observer):
    """Yields the batches that the run deals to this worker. Each pass goes on from the last.

    Trainers ask for their loader before there is an optimizer, so it draws only after ``open``. Its
    length is that of an epoch if this site were alone, from which trainers plan their schedules.

    Args:
        loader: gives the data set and all settings but the samples.
        batch_size: that of each of the job's ``ranks``.
        accumulate: the batches in a step.
    """

    def __init__(
        self,
        loader: Any,
        *,
        batch_size: int,
        ranks: int,
        accumulate: int,
        shuffle: bool,
        seed: int = 0,
    ) -> None:
        self._loader: Any = copy.copy(loader)
        self.batch_size, self._accumulate = batch_size, accumulate
        self._shuffle, self._seed = shuffle, seed
        unit = batch_size * ranks * accumulate
        self.steps_per_epoch = math.ceil(len(self._loader.dataset) / unit)
        self._optimizer: HSGD | None = None
        self._iterator: Iterator[Any] | None = None
        # The batch that was drawn to see whether there is one, and those given out since a step.
        self._ahead: list[Any] = []
        self._untrained = 0

    def __getattr__(self, name: str) -> Any:
        """Scripts and trainers read a loader's settings, such as ``dataset``."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return self.steps_per_epoch * self._accumulate

    def __iter__(self) -> Iterator[Any]:
        if self._untrained:  # A pass was left with no step, so its samples must be dealt again.
            self._start_over()
        while self.has_more():
            if self._untrained >= self._accumulate:
                raise RuntimeError(
                    f"the sites share this data set, and expect a step after every "
                    f"{self._accumulate} of its batches. Accumulate through the trainer's own "
                    "setting, or give the loader batch_sampler=hsgd.SharedBatches(accumulate=...)"
                )
            self._untrained += 1
            yield self._ahead.pop()

    def open(self, optimizer: HSGD, epochs: float | None, only_epoch: int | None = None) -> None:
        """Begin to draw. Collective.

        Args:
            epochs: how often the run goes through the data; ``None`` if there is no limit.
            only_epoch: the number of this epoch, if each is opened by itself.
        """
        self.close()
        data = self._loader.dataset
        self._epochs = _ENDLESS // len(data) if epochs is None else max(math.ceil(epochs), 1)
        self.batches = SharedBatches(
            optimizer,
            data,
            self.batch_size,
            epochs=self._epochs,
            shuffle=self._shuffle,
            seed=self._seed + (only_epoch or 0),
            accumulate=self._accumulate,
            name=fingerprint(data) + ("" if only_epoch is None else f" epoch {only_epoch}"),
        )
        # DataLoader refuses these as attributes. A copy keeps what a subclass has set up.
        vars(self._loader).update(batch_sampler=self.batches, in_order=True, _iterator=None)
        self._optimizer = optimizer
        optimizer.run.observers.append(self)

    def close(self) -> None:
        """Stop the loader's workers, and take no more steps for training on its batches."""
        if self._optimizer is not None:
            self.batches.close()
            self._optimizer.run.observers.remove(self)
        self._optimizer = None
        self._start_over()

    @property
    def epochs_trained(self) -> float:
        """How often the run has been through this data."""
        return self.batches.progress * self._epochs

    def has_more(self) -> bool:
        """Whether a batch is left. At the data's end, it waits for the other sites. Collective."""
        if self._optimizer is None:
            raise RuntimeError("across sites, the training loader has batches only during training")
        if self._iterator is None:
            self._iterator = (batch for batch in self._loader)  # It stays at its end once there.
        if not self._ahead:
            for batch in self._iterator:
                self._ahead.append(batch)
                break
        return bool(self._ahead)

    @property
    def is_between_steps(self) -> bool:
        """Whether a step has followed the last batch."""
        return not self._untrained

    def before_update(self) -> None:
        self._untrained = 0

    def _start_over(self) -> None:
        self._iterator, self._ahead, self._untrained = None, [], 0
