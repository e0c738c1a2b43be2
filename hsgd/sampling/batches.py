"""The batch sampler for a data set that all workers, at all sites, can read."""

from __future__ import annotations

import hashlib
import logging
import math
from collections.abc import Iterator, Sized

import numpy as np
from torch.optim import Optimizer
from torch.utils.data import Sampler

from hsgd._torch import fsdp_groups
from hsgd.engine.engine import Engine
from hsgd.engine.front import find_front_end
from hsgd.errors import require_int
from hsgd.optimizer import HSGD
from hsgd.sampling.dealer import Dealer
from hsgd.sampling.order import samples_at
from hsgd.sampling.supply import JobSupply, Supply

_log = logging.getLogger("hsgd")
_MOST_SAMPLES = 2**53


class SharedBatches(Sampler[list[int]]):
    """Deals one data set to all workers of all sites, so that an epoch trains on each sample once.

    Give it to a ``DataLoader`` as ``batch_sampler``. One pass covers all ``epochs``, and ends on
    all sites when the run has trained on all of the data. A restarted job goes on where the run
    stands, and what a dead site had taken goes to the others. Constructing it and drawing from it
    are collective, so a job's workers need loaders that draw equally far ahead.

    Args:
        optimizer: the ``HSGD``, each of whose steps trains on the next ``accumulate`` batches.
        data: anything with a length.
        batch_size: this worker's; under FSDP2, each of its ranks'. Sites may have different ones.
        epochs: how often the run goes through the data.
        shuffle: whether each epoch has a random order, which ``seed`` fixes.
        name: sites share the data only if they give the same name. So for data that is a site's
            own, give that site's name.

    >>> import torch, hsgd
    >>> model = torch.nn.Linear(4, 1)
    >>> optimizer = hsgd.HSGD(torch.optim.AdamW(model.parameters()), [hsgd.Level(5)], model=model)
    >>> data = torch.randn(100, 4)
    >>> batches = SharedBatches(optimizer, data, batch_size=32, epochs=2)
    >>> for inputs in torch.utils.data.DataLoader(data, batch_sampler=batches):
    ...     model(inputs).sum().backward()
    ...     optimizer.step()
    >>> optimizer.steps, batches.progress
    (7, 1.0)
    """

    def __init__(
        self,
        optimizer: Optimizer,
        data: Sized,
        batch_size: int,
        *,
        epochs: int = 1,
        shuffle: bool = True,
        seed: int = 0,
        accumulate: int = 1,
        name: str = "",
    ) -> None:
        if not isinstance(front := find_front_end(optimizer), HSGD):
            raise TypeError(f"optimizer must be an HSGD, got {type(optimizer).__name__}")
        if not isinstance(name, str):
            raise TypeError(f"name must be a str, got {name!r}")
        self._size = require_int("the data's length", len(data), 1, _MOST_SAMPLES)
        self._total = self._size * require_int("epochs", epochs, 1, _MOST_SAMPLES // self._size)
        self.batch_size = require_int("batch_size", batch_size, 1)
        self._accumulate = require_int("accumulate", accumulate, 1)
        self._seed = require_int("seed", seed, 0) if shuffle else None
        engine = front.run
        assert isinstance(engine, Engine)
        self._optimizer = front
        table = hashlib.sha256(name.encode()).hexdigest()[:12] if name else "shared"
        key = f"{table}/{self._size}/{'unshuffled' if self._seed is None else self._seed}"
        # Ranks that FSDP2 shards over each take a batch. Those of tensor parallelism share theirs.
        groups = fsdp_groups(front.replica.model)
        self._ways = engine.hierarchy.workers * math.prod(group.size() for group in groups)
        self._way = front.worker
        for group in groups:
            self._way = self._way * group.size() + group.rank()
        least = self._ways * self._accumulate
        self._unit = least * self.batch_size
        engine.require_alike("SharedBatches", [key, self._total, self.batch_size, self._accumulate])
        supply: Supply
        if engine.site_name is None:
            supply = JobSupply(key, self._total)
        else:
            from hsgd.sampling.site_supply import SiteSupply

            supply = SiteSupply(engine, table, key, self._total, self._unit, front.on_close)
        supply.load_state(engine.loaded_entries)
        self._dealer = Dealer(supply, self._unit, least)
        engine.observers.append(self._dealer)

    @property
    def progress(self) -> float:
        """The share of all epochs that the run has trained on, from 0 to 1. Local.

        Between two rounds, it takes the other sites to keep their pace.
        """
        if self._dealer.is_through and not self._dealer.waiting:
            return 1.0
        return min(self._dealer.supply.trained / self._total, 1.0)

    @property
    def is_sole(self) -> bool:
        """Whether no site is known to have trained on another data set's ``SharedBatches``."""
        return self._dealer.supply.is_sole

    def close(self) -> None:
        """Stop counting steps as training on this data, before another takes its place. Local."""
        if self._dealer in (observers := self._optimizer.run.observers):
            observers.remove(self._dealer)

    def __len__(self) -> int:
        """Count the batches that this worker has yet to train on."""
        if self._optimizer.run.site_name is not None:
            raise TypeError(
                "across sites, a worker's number of batches depends on the other sites: use "
                "batches.progress"
            )
        return (
            math.ceil((self._total - self._dealer.supply.trained) / self._unit) * self._accumulate
        )

    def __iter__(self) -> Iterator[list[int]]:
        if self._dealer.is_through and not self._dealer.waiting:
            _log.warning(
                "this SharedBatches has been through all of its epochs, which one pass covers: "
                "give it epochs=, in place of a loop over them"
            )
        least = self._ways * self._accumulate
        for step in self._dealer.steps():
            places = np.concatenate([np.arange(start, stop) for start, stop in step])
            # The very last step may have fewer samples than batches, and then repeats some.
            batches = np.array_split(np.resize(places, max(len(places), least)), least)
            for batch in batches[self._way :: self._ways]:
                yield samples_at(batch, self._size, self._seed)
