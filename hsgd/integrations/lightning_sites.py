"""Keeping Lightning's loops, schedulers and data with those of a run across sites."""

from __future__ import annotations

import math
from typing import Any

from lightning.fabric.utilities.data import _auto_add_worker_init_fn
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import RandomSampler

from hsgd.integrations.course import Course, passes_a_multiple
from hsgd.integrations.run_loader import RunLoader, is_plain


class FollowingTheRun(Callback):
    """It comes before the user's callbacks, so that they see the run's count.

    Lightning has no hooks for the choice of a loader or for the ends of its loops, so ``install``
    replaces some methods of one trainer's loops.
    """

    def __init__(self) -> None:
        self._course: Course | None = None
        self._is_over = self._has_gone_back = False

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    @property
    def course(self) -> Course:
        assert self._course is not None
        return self._course

    def install(self, trainer: Any) -> None:
        """Call it before the optimizers are configured, which may ask for the loader's length."""
        self._trainer, loop = trainer, trainer.fit_loop
        vars(loop._data_source)["dataloader"] = self._loader
        vars(loop).update(run=self._fit, on_advance_end=self._end_epoch)
        vars(loop.epoch_loop)["_should_check_val_fx"] = self._should_validate

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        course, loop = self.course, trainer.fit_loop.epoch_loop
        if loop._should_accumulate() or (course.loader and not course.loader.is_between_steps):
            return
        before = trainer.global_step
        self._follow()
        if course.loader is not None and trainer.limit_train_batches == 1.0:
            loop.batch_progress.is_last_batch |= course.current_epoch > trainer.current_epoch
            loop.batch_progress.is_last_batch |= self._is_over and trainer.should_stop
        self._save_if_skipped(before)

    def end(self) -> None:
        """Follows ``finish()``, in which the count may have gone on."""
        self._take_count()

    def _loader(self) -> Any:
        trainer, source = self._trainer, self._trainer.fit_loop._data_source
        loader = type(source).dataloader(source)
        # Without Lightning's sampler, each rank has data of its own.
        is_dealt = trainer._accelerator_connector.use_distributed_sampler
        changes = trainer.reload_dataloaders_every_n_epochs or trainer.overfit_batches
        if not is_plain(loader) or changes or (trainer.world_size > 1 and not is_dealt):
            return loader
        _auto_add_worker_init_fn(loader, trainer.global_rank)
        return RunLoader(
            loader,
            batch_size=loader.batch_sampler.batch_size,
            ranks=trainer.world_size,
            accumulate=trainer.accumulate_grad_batches,
            # Lightning's own sampler shuffles all training data.
            shuffle=is_dealt or isinstance(loader.batch_sampler.sampler, RandomSampler),
        )

    def _fit(self) -> None:
        trainer, loop = self._trainer, self._trainer.fit_loop
        loop.setup_data()
        self._course = course = self._new_course()
        try:
            if trainer.lightning_module.automatic_optimization:
                for config in trainer.lr_scheduler_configs:
                    self._pin(config)
            if course.loader is not None:  # The run knows the position, and a checkpoint does not.
                type(loop.epoch_loop).restarting.fset(loop, False)
                loop.epoch_loop.batch_progress.reset_on_run()
            self._follow()
            self._take_epoch()
            if self._is_over:  # Lightning calls no hook for a loop that has nothing to do.
                trainer.strategy.hsgd.finish()
                self._take_count()
            else:
                type(loop).run(loop)
        finally:
            course.close()

    def _new_course(self) -> Course:
        trainer = self._trainer
        loader, batches = trainer.train_dataloader, trainer.num_training_batches
        loader = loader if isinstance(loader, RunLoader) else None
        max_steps = None if trainer.max_steps == -1 else trainer.max_steps // self._counts_per_step
        epochs = None if trainer.max_epochs == -1 else trainer.max_epochs
        per_epoch = None
        if batches != math.inf:
            per_epoch = math.ceil(batches / trainer.accumulate_grad_batches)
        if loader is not None and batches < len(loader) and epochs and per_epoch:
            # limit_train_batches makes an epoch a number of steps, and no longer all of the data.
            max_steps, epochs = min(max_steps or epochs * per_epoch, epochs * per_epoch), None
        if loader is None and not trainer.lightning_module.automatic_optimization:
            per_epoch = None  # The module alone knows how many batches it takes for a step.
        self._has_epochs = per_epoch is not None
        return Course(
            trainer.strategy.hsgd,
            loader,
            max_steps=max_steps,
            epochs=epochs,
            steps_per_epoch=per_epoch,
            counted=trainer.global_step // self._counts_per_step,
        )

    def _pin(self, config: Any) -> None:
        course, frequency = self.course, config.frequency
        if config.interval == "step":
            course.pin(config.scheduler, lambda _: course.scheduled_step // frequency)
        elif self._has_epochs:
            course.pin(config.scheduler, lambda _: course.current_epoch // frequency)
        else:
            course.pin(config.scheduler, lambda _: self._trainer.current_epoch // frequency)

    @property
    def _counts_per_step(self) -> int:
        """In manual optimization, ``global_step`` counts the steps of each optimizer."""
        trainer = self._trainer
        return 1 if trainer.lightning_module.automatic_optimization else len(trainer.optimizers)

    def _follow(self) -> None:
        trainer, self._is_over = self._trainer, self.course.is_over()
        self._take_count()
        if self._is_over and not 0 <= trainer.max_steps <= trainer.global_step:
            trainer.fit_loop.min_epochs = trainer.fit_loop.epoch_loop.min_steps = None
            trainer.should_stop = True

    def _take_count(self) -> None:
        trainer, loop = self._trainer, self._trainer.fit_loop.epoch_loop
        if self._counts_per_step == 1:  # Lightning also counts a step that the run has made void.
            self.course.note_counted(trainer.global_step)
        count = loop.manual_optimization.optim_step_progress.total
        if trainer.lightning_module.automatic_optimization:
            count = loop.automatic_optimization.optim_progress.optimizer.step.total
        jump = self.course.take_jump()
        self._has_gone_back |= jump < 0
        count.ready = count.completed = count.completed + jump * self._counts_per_step
        loop._batches_that_stepped += jump  # The loggers go by this.

    def _end_epoch(self) -> None:
        loop = self._trainer.fit_loop
        type(loop).on_advance_end(loop)
        self._take_epoch()
        if self._trainer.current_epoch == 0:
            # Lightning begins a new pass in every epoch but the first, to which a rewind may lead.
            iter(loop._data_fetcher)

    def _take_epoch(self) -> None:
        loop = self._trainer.fit_loop
        if not self._has_epochs:
            return
        epoch = self.course.current_epoch + self._is_over
        is_repeated = epoch <= loop.epoch_progress.current.completed
        if self.course.loader is None and is_repeated and not self._has_gone_back:
            return  # A sampler of the user's own gets an epoch twice only if that was undone.
        for count in (loop.epoch_progress.current, loop.epoch_progress.total):
            count.ready = count.started = count.processed = count.completed = epoch

    def _should_validate(self, fetcher: Any) -> bool:
        """An epoch that the sites share ends before the batch at which Lightning expects that."""
        trainer, loop = self._trainer, self._trainer.fit_loop.epoch_loop
        by_epochs = trainer.check_val_every_n_epoch and trainer._val_check_time_interval is None
        progress = loop.batch_progress
        is_early = progress.is_last_batch and progress.current.ready < trainer.num_training_batches
        if self.course.loader is not None and by_epochs and is_early:
            return bool(loop._should_check_val_epoch())
        return bool(type(loop)._should_check_val_fx(loop, fetcher))

    def _save_if_skipped(self, counted: int) -> None:
        """``ModelCheckpoint`` waits for a multiple, over which the count may just have jumped."""
        trainer, step = self._trainer, self._trainer.global_step
        for saver in (each for each in trainer.callbacks if isinstance(each, ModelCheckpoint)):
            every = saver._every_n_train_steps
            is_skipped = passes_a_multiple(counted - 1, step, every) and step % every
            if not is_skipped or saver._should_skip_saving_checkpoint(trainer):
                continue
            candidates = saver._monitor_candidates(trainer)
            if saver.monitor is not None and saver.monitor not in candidates:
                saver._defer_save_until_validation = True
            else:
                saver._save_topk_checkpoint(trainer, candidates)
                saver._save_last_checkpoint(trainer, candidates)
