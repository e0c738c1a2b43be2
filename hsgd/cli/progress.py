"""Where a run of `hsgd train` stands, and keeping that in checkpoints."""

from __future__ import annotations

import contextlib
import functools
import math
import sys
import warnings
import zlib
from argparse import Namespace
from collections import deque
from collections.abc import Generator, Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

import hsgd
from hsgd.cli.tasks import Task
from hsgd.data.feeding import Batch, prefetched

CHECKPOINTS = "checkpoints"
_SAVES_IN_A_RUN, _SAMPLED_VALUES = 10, 256
#: These change what is learnt, and not the model's shape.
_TASK_FLAGS = "season", "lead", "window", "skew", "batch_size", "seed"


class Progress:
    def __init__(
        self,
        flags: Namespace,
        task: Task,
        optimizer: hsgd.HSGD,
        scheduler: torch.optim.lr_scheduler.LRScheduler,
        device: torch.device,
    ) -> None:
        self._flags, self._task, self._device = flags, task, device
        self._optimizer, self._scheduler = optimizer, scheduler
        self._accelerator = None if device.type == "cpu" else torch.get_device_module(device)
        #: Those that have not been reported yet.
        self.losses: list[Tensor] = []
        self._data_state: Any = task.random.bit_generator.state
        self._season_by_dates = True

    def begin(self) -> None:
        """Take up the checkpoint, if asked to. A job that has none for this step draws anew."""
        is_exact = self._flags.resume and self._restore()
        if not is_exact and self._optimizer.steps:
            # The generators' first draws, or those after the checkpoint, are in the run already.
            flags, optimizer = self._flags, self._optimizer
            self._task.random = np.random.default_rng(
                [flags.seed, optimizer.worker, optimizer.steps, *self._task.site]
            )
            torch.manual_seed(int(self._task.random.integers(2**62)))
            self._data_state = self._task.random.bit_generator.state

    def batches(self) -> Generator[Batch, None, None]:
        """Batches until the run has taken its steps, to which other sites may add."""
        # They are drawn ahead of the steps, so the generator's state travels along with each.
        states: deque[Any] = deque()

        def drawn() -> Iterator[Batch]:
            for batch in self._task.training_batches():
                states.append(self._task.random.bit_generator.state)
                yield batch

        with contextlib.closing(prefetched(drawn(), self._device, self._flags.timeout)) as ready:
            while self._optimizer.steps < self._flags.steps:
                batch = next(ready)
                self._data_state = states.popleft()
                yield batch

    def save_is_due(self, since: int) -> bool:
        """Whether the count has reached or jumped over a multiple, ``since`` it was this."""
        flags, step = self._flags, self._optimizer.steps
        every = flags.checkpoint_every
        if every is None:
            every = flags.global_period * math.ceil(
                flags.steps / _SAVES_IN_A_RUN / flags.global_period
            )
        return every > 0 and step // every > since // every and step < flags.steps

    def save(self) -> hsgd.Saving:
        extra = {
            "place": self._place(),
            "step": self._optimizer.steps,
            "data": self._data_state,
            "random": torch.get_rng_state(),
            "device_random": self._accelerator and self._accelerator.get_rng_state(),
            "scheduler": self._scheduler.state_dict(),
            "losses": self.losses,
            "cube": self._cube,
            "season_by_dates": self._season_by_dates,
            "flags": {name: getattr(self._flags, name) for name in _TASK_FLAGS},
        }
        where = self._flags.out / CHECKPOINTS, self._task.model, self._optimizer
        return hsgd.save(*where, extra, keep=self._flags.keep, background=True)

    def save_result(self) -> hsgd.CheckpointError | None:
        """A failure is returned, as it must not cost the run its evaluation."""
        try:
            if self._flags.checkpoint_every != 0:
                self.save().wait()
        except (hsgd.CheckpointError, OSError) as error:
            return hsgd.CheckpointError(f"the trained model was not saved: {error}")
        return None

    def _restore(self) -> bool:
        """Return whether the draws go on from the checkpoint's."""
        flags, optimizer = self._flags, self._optimizer
        with warnings.catch_warnings(record=True) as changes:
            try:
                extra = hsgd.load(flags.out / CHECKPOINTS, self._task.model, optimizer)
            except hsgd.NoCheckpoint:
                return False
        said = [each.message for each in changes] + [
            f"--{name.replace('_', '-')} was {before}, and is now {getattr(flags, name)}"
            for name, before in extra.get("flags", {}).items()
            if name in _TASK_FLAGS and before != getattr(flags, name)
        ]
        for each in said if dist.get_rank() == 0 else ():
            print(each, file=sys.stderr, flush=True)
        self._require_same_data(extra.get("cube"))
        if not extra.get("season_by_dates"):  # releases before had a season only if asked
            self._season_by_dates = False
            self._task.use_season(flags.season or 1)
        self._scheduler.load_state_dict(extra["scheduler"])
        if getattr(flags, "lr_given", False) and flags.lr != (
            before := self._scheduler.base_lrs[0]
        ):
            self._scale_rate(flags.lr / before)
            if dist.get_rank() == 0:
                print(f"The peak learning rate was {before:g}, and is now {flags.lr:g}", flush=True)
        flags.lr = self._scheduler.base_lrs[0]
        # With other workers the data is dealt anew. A run across sites may have gone on since.
        if (extra["place"], extra.get("step", optimizer.steps)) != (self._place(), optimizer.steps):
            return False
        self._task.random.bit_generator.state = self._data_state = extra["data"]
        torch.set_rng_state(extra["random"])
        if extra["device_random"] is not None and self._accelerator:
            self._accelerator.set_rng_state(extra["device_random"])
        self.losses += [loss.to(self._device) for loss in extra["losses"]]
        return True

    def _scale_rate(self, factor: float) -> None:
        self._scheduler.base_lrs = [self._flags.lr] * len(self._scheduler.base_lrs)
        for group in self._optimizer.param_groups:
            group["lr"], group["initial_lr"] = factor * group["lr"], self._flags.lr

    @functools.cached_property
    def _cube(self) -> dict[str, Any]:
        cube = self._task.own_cube
        # Means do not show that a grid is turned or shifted.
        places = np.arange(_SAMPLED_VALUES) * (math.sqrt(5) - 1) / 2 % 1 * cube.values.size
        return {
            "shape": list(cube.values.shape),
            "means": cube.means,
            "deviations": cube.deviations,
            "sample": np.array(cube.values.reshape(-1)[places.astype(int)]),
            "labels": 0 if cube.labels is None else zlib.crc32(cube.labels.tobytes()),
        }

    def _require_same_data(self, saved: dict[str, Any] | None) -> None:
        """By its contents, so that files may move. Earlier releases did not save these."""
        own = self._cube
        if saved is not None and not (
            (saved["shape"], saved["labels"]) == (own["shape"], own["labels"])
            and np.allclose(saved["sample"], own["sample"], atol=1e-4, equal_nan=True)
            and np.allclose(saved["deviations"], own["deviations"], rtol=1e-6, atol=0)
            and np.allclose(saved["means"], own["means"], rtol=0, atol=1e-6 * own["deviations"])
        ):
            shapes = f"its shape was {saved['shape']}, and is {own['shape']}"
            how = "its values or labels differ" if saved["shape"] == own["shape"] else shapes
            raise hsgd.CheckpointError(
                f"{self._flags.out} was trained on other data: {how}. Give --resume the same "
                "--data and --labels, or choose another --out"
            )

    def _place(self) -> list[int]:
        return [self._optimizer.worker, self._flags.workers]
