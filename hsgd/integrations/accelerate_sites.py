"""Keeping an accelerate script's loader and schedulers with those of a run across sites."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch.utils.data import SequentialSampler

from hsgd.integrations.course import Course
from hsgd.integrations.run_loader import RunLoader, is_plain


class SiteLoader:
    """A prepared loader. A pass that trains follows the run, and any other is accelerate's own."""

    _is_accelerate_prepared = True

    def __init__(self, following: FollowingTheRun, given: Any, prepared: Any) -> None:
        self._following, self.given, self.prepared = following, given, prepared
        self.whole = prepared
        sampler = getattr(given.batch_sampler, "sampler", given.sampler)
        self.is_in_order = type(sampler) is SequentialSampler

    def __getattr__(self, name: str) -> Any:
        if name == "prepared":
            raise AttributeError(name)
        return getattr(self.prepared, name)

    def in_place_of(self, prepared: Any) -> SiteLoader:
        """Return the same loader with other batches, such as those that are left after skipping."""
        other = SiteLoader(self._following, self.given, prepared)
        other.whole = self.whole
        return other

    def __len__(self) -> int:
        return len(self.prepared)

    def __iter__(self) -> Iterator[Any]:
        return self._following.epoch(self) if self._following.trains(self) else iter(self.prepared)


class FollowingTheRun:
    """Finds the script's training loader, and makes each pass over it an epoch of the run.

    A script counts its passes itself. So after a rewind, a pass also makes up for the earlier ones.
    """

    def __init__(self, accelerator: Any, *, max_steps: int | None, epochs: int | None) -> None:
        self._accelerator, self._max_steps, self._epochs = accelerator, max_steps, epochs
        self._loaders: list[SiteLoader] = []
        self._course: Course | None = None
        self._numbered: RunLoader | None = None
        self._passes, self._uses_modes = 0, False

    @property
    def passes(self) -> int:
        """Those that the script has behind it, which is the number of its present epoch."""
        return max(self._passes, self._course.current_epoch if self._course else 0)

    @passes.setter
    def passes(self, passes: int) -> None:
        self._passes = passes

    def wrap(self, given: Any, prepared: Any) -> SiteLoader:
        self._loaders.append(SiteLoader(self, given, prepared))
        return self._loaders[-1]

    def forget(self) -> None:
        """Drop the loaders, as accelerate does with all that it has prepared."""
        self.restart()
        self._loaders, self.passes = [], 0

    def restart(self) -> None:
        """Look at the run anew at the next pass, as after a state was loaded."""
        for each in (self._course, self._numbered):
            if each is not None:
                each.close()
        self._course = self._numbered = None

    def is_shared(self, loader: Any) -> bool:
        """Whether the run, and not the script, says where this loader stands."""
        if not isinstance(loader, SiteLoader) or not self._is_for_training(loader):
            return False
        return is_plain(loader.given) and not self._accelerator.dispatch_batches

    def trains(self, loader: SiteLoader) -> bool:
        """Whether the pass that is beginning is for training, and not for an evaluation."""
        optimizer = self._accelerator._wrapper
        if optimizer is None or not self._is_for_training(loader):
            return False
        is_training = any(model.training for model in self._accelerator._models)
        self._uses_modes |= is_training
        # Pretrained models come in evaluation mode, and some scripts train them so.
        may_train = is_training or not (self._uses_modes or loader.is_in_order)
        return may_train and torch.is_grad_enabled() and not optimizer.run.showing_mean

    def epoch(self, loader: SiteLoader) -> Iterator[Any]:
        """Yield the rest of the run's present epoch; nothing, once the run is over."""
        if self.is_shared(loader) and self._max_steps is None and self._epochs is None:
            yield from self._numbered_epoch(loader)
            return
        course = self._course = self._course or self._new_course(loader)
        if course.is_over():
            return
        epoch = self.passes
        if (shared := course.loader) is None:
            yield from self._own_epoch(loader, course, epoch)
            return
        for batch in self._on_device(shared, loader):
            yield batch
            if shared.is_between_steps and (course.is_over() or course.current_epoch > epoch):
                return

    def _own_epoch(self, loader: SiteLoader, course: Course, epoch: int) -> Iterator[Any]:
        """Go through the user's sampler once, and again for as long as a rewind has undone that."""
        optimizer, batches = self._accelerator.hsgd, loader.prepared
        is_behind = course.current_epoch < epoch
        while True:
            steps, has_moved = optimizer.steps, False
            for batch in batches:
                yield batch
                is_behind |= optimizer.steps < steps
                steps, has_moved = optimizer.steps, has_moved or optimizer.steps != steps
                if course.is_over() or (is_behind and course.current_epoch > epoch):
                    return
            is_stuck = batches is loader.whole and not has_moved
            if is_stuck or not is_behind or course.planned_steps == math.inf:
                return
            batches = loader.whole

    def _is_for_training(self, loader: SiteLoader) -> bool:
        """That is the first loader that is not read in order or, failing that, the first."""
        first = min(self._loaders, key=lambda each: each.is_in_order, default=None)
        return first is not None and loader.given is first.given

    def _numbered_epoch(self, loader: SiteLoader) -> Iterator[Any]:
        """With no end known, the script's n-th pass is what is left of the run's n-th epoch."""
        optimizer = self._accelerator.hsgd
        if any("initial_lr" in group for group in optimizer.param_groups):
            raise ValueError(
                "sites that share a data set get through its epochs in fewer steps, so hsgd must "
                "know what the scheduler was planned for: give HSGDAccelerator "
                "epochs= or max_steps="
            )
        is_first = self._numbered is None
        # It stays open after its pass, so that finish() can tell the other sites of its end.
        shared = self._numbered = (
            self._run_loader(loader) if self._numbered is None else self._numbered
        )
        # A checkpoint may be from before a rewind. Epochs that the run is through yield nothing.
        epoch = 0 if is_first else self.passes
        while epoch <= self.passes:
            shared.open(optimizer, 1, only_epoch=epoch)
            steps, epoch = optimizer.steps, epoch + 1
            for batch in self._on_device(shared, loader):
                yield batch
                if optimizer.steps < steps and epoch > 1:
                    epoch = 0
                    break
                steps = optimizer.steps
        self.passes += 1

    def _run_loader(self, loader: SiteLoader) -> RunLoader:
        accelerator, size = self._accelerator, loader.given.batch_sampler.batch_size
        return RunLoader(
            loader.given,
            batch_size=size // accelerator.num_processes if accelerator.split_batches else size,
            ranks=accelerator.num_processes,
            accumulate=accelerator.gradient_accumulation_steps,
            shuffle=not loader.is_in_order,
            seed=accelerator.dataloader_config.data_seed or 0,
        )

    def _on_device(self, shared: RunLoader, loader: SiteLoader) -> Iterator[Any]:
        device, non_blocking = loader.prepared.device, self._accelerator.non_blocking
        for batch in shared:
            yield batch if device is None else send_to_device(batch, device, non_blocking)

    def _new_course(self, loader: SiteLoader) -> Course:
        accelerator = self._accelerator
        try:
            per_epoch = math.ceil(len(loader.whole) / accelerator.gradient_accumulation_steps)
        except TypeError:
            per_epoch = None
        course = Course(
            accelerator.hsgd,
            self._run_loader(loader) if self.is_shared(loader) else None,
            max_steps=self._max_steps,
            epochs=self._epochs,
            steps_per_epoch=per_epoch,
        )
        for each in accelerator._schedulers if per_epoch or accelerator.num_processes > 1 else ():
            repeats = each.step_with_optimizer and not each.split_batches
            stride = accelerator.num_processes if repeats else 1
            course.pin(each.scheduler, functools.partial(_position, course, stride))
        return course


def _position(course: Course, stride: int, cadence: int | None) -> int:
    """Each call moves a scheduler by ``stride``, and scripts call it every step or every epoch."""
    return stride * (course.current_epoch if cadence == 0 else course.scheduled_step)
