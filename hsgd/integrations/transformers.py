"""H-SGD in the Hugging Face Trainer. Needs the ``huggingface`` extra."""

from __future__ import annotations

import shutil
import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch.utils.data import IterableDataset, RandomSampler
from transformers import Trainer
from transformers.trainer_utils import has_length

from hsgd import HSGD, load, save
from hsgd.integrations import common, sharding
from hsgd.integrations.accelerate import stop_synchronising
from hsgd.integrations.run_loader import RunLoader, is_plain_order
from hsgd.integrations.transformers_callbacks import Ending
from hsgd.integrations.transformers_sites import FollowingTheRun
from hsgd.replica.several import as_one
from hsgd.replica.tensors import is_dtensor


class HSGDTrainer(Trainer):
    """``HSGDTrainer(model, args, ..., levels=[Level(5, groups="host"), Level(50)])``.

    Evaluation and saved models are of the mean of the workers, and all hold it when ``train`` ends.
    Checkpoints keep each worker's own state too. The logged training loss is the first worker's.

    Across sites, its counts, schedule and end are the run's, and sites with the same data share it.

    Args:
        levels: as for ``HSGD``.
        options: other keyword arguments of ``HSGD``.
        attach: called with the ``HSGD`` once that exists, as to give it a ``Monitor``.
        shards: make each run of so many ranks one worker, which shards the model with FSDP2.
    """

    optimizer: Any
    lr_scheduler: Any
    current_flos: float
    _globalstep_last_logged: int

    def __init__(
        self,
        *args: Any,
        levels: common.Levels,
        options: Mapping[str, Any] | None = None,
        attach: common.Attach | None = None,
        shards: int = 1,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        stop_synchronising(self.accelerator)
        self.args.average_tokens_across_devices = False  # a collective at every step
        self._levels, self._options = common.kept(levels), dict(options or {})
        self._attach, self._shards, self._wants_best = attach, shards, False
        if isinstance(self.lr_scheduler, list | tuple):
            raise TypeError("give one scheduler, or none: the Trainer's own covers all optimizers")
        if self.optimizer is not None:
            self.optimizer = as_one(self.optimizer, "the first of optimizers= must be")
        self._shard()
        if self._is_sharded and self.args.load_best_model_at_end and self.args.save_only_model:
            raise ValueError("with shards, load_best_model_at_end needs save_only_model=False")
        self.callback_handler.callbacks.insert(0, Ending(self))
        self._following = FollowingTheRun(self) if common.spans_sites(self._options) else None
        if self._following is not None:
            self.callback_handler.callbacks.insert(0, self._following)
            if self.args.load_best_model_at_end:
                raise ValueError(
                    "across sites, load_best_model_at_end would leave each site another model. "
                    "Turn it off, and all end with the run's. For the best, keep "
                    "metric_for_best_model, and export one site's "
                    "trainer.state.best_model_checkpoint"
                )

    @property
    def hsgd(self) -> HSGD:
        """The wrapper, once ``train`` has begun."""
        if (found := common.inner_hsgd(self.optimizer)) is None:
            raise RuntimeError("there is no HSGD before train() has begun: use attach=")
        return found

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        self._shard()  # model_init makes a new model for each run
        super().create_optimizer(*args, **kwargs)
        if common.inner_hsgd(self.optimizer) is None:
            timeout = timedelta(seconds=self.args.ddp_timeout)
            setting = self._levels, self._options, timeout, self._attach
            self.optimizer = common.wrap(self.optimizer, self.model, *setting)
        return self.optimizer

    def get_train_dataloader(self) -> Any:
        loader, args = super().get_train_dataloader(), self.args
        if (
            self._following is None
            or super().get_train_dataloader.__func__ is not Trainer.get_train_dataloader
            or isinstance(loader.dataset, IterableDataset)
            or args.train_sampling_strategy not in ("random", "sequential")
            or not is_plain_order(sampler := self._get_train_sampler(loader.dataset))
        ):
            return loader
        shares = args.world_size if self.accelerator.split_batches else 1
        return RunLoader(
            loader.base_dataloader,
            batch_size=self._train_batch_size // shares,
            ranks=args.world_size,
            accumulate=args.gradient_accumulation_steps,
            shuffle=isinstance(sampler, RandomSampler),
            # Sites may differ in `seed`, and must not differ in the data's order.
            seed=args.data_seed or 0,
        )

    def set_initial_training_values(self, args: Any, dataloader: Any, *more: Any) -> Any:
        epochs, per_epoch, *rest = super().set_initial_training_values(args, dataloader, *more)
        if self._following is None:
            return epochs, per_epoch, *rest
        known = per_epoch if has_length(dataloader) else None
        self._following.note_plan(dataloader, epochs=epochs, steps_per_epoch=known)
        return sys.maxsize, per_epoch, *rest  # The run says when the last epoch is over.

    def _run_epoch(self, **loop: Any) -> None:
        if self._following is not None and self.control.should_training_stop:
            return  # The run was over before this job's first step.
        if isinstance(loop["train_dataloader"], RunLoader):  # It needs no skipping after a resume.
            loop["steps_trained_in_current_epoch"] = 0
        super()._run_epoch(**loop)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        loss = super().training_step(*args, **kwargs)
        common.note_loss(common.inner_hsgd(self.optimizer), loss)
        return loss

    def end_training(self) -> None:
        """Follows ``finish()``."""
        if self._following is not None:
            self._following.end(self.state)
        if self.args.load_best_model_at_end and self._is_sharded and self._wants_best:
            load(Path(self.state.best_model_checkpoint, common.WORKERS_FOLDER), *self._saved())
            self.hsgd.finish()
        elif self.args.load_best_model_at_end:
            if self._wants_best and self.args.process_index == 0:  # only its disk need have it
                super()._load_best_model()
            self.hsgd.broadcast()
        self._wants_best = False
        self._prune_other_hosts()

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        with self._holding_the_mean():
            return super().evaluate(*args, **kwargs)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        with self._holding_the_mean():
            return super().predict(*args, **kwargs)

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        with self._holding_the_mean():
            if not self._is_sharded:
                super().save_model(output_dir, *args, **kwargs)
                return
            whole = sharding.gathered(self.model.state_dict(keep_vars=True))
        if self.args.should_save:
            self._save(output_dir, state_dict=whole)

    def store_flos(self) -> None:
        self.state.total_flos += self.current_flos * self.args.world_size
        self.current_flos = 0

    def _holding_the_mean(self) -> AbstractContextManager[None]:
        optimizer = common.inner_hsgd(self.optimizer)
        if optimizer is not None and hasattr(optimizer, "eval"):
            optimizer.eval()  # a schedule-free optimizer moves the weights, which must come first
        return common.holding_the_mean(optimizer)

    def _maybe_log_save_evaluate(
        self, loss: Any, grad_norm: Any, *args: Any, **kwargs: Any
    ) -> None:
        """The Trainer would gather the loss from all workers, also between rounds."""
        steps = self.state.global_step - self._globalstep_last_logged
        if self.control.should_log and steps > 0:
            total = float(loss)
            loss -= total
            self._total_loss_scalar += total
            self._globalstep_last_logged = self.state.global_step
            self.store_flos()
            rate = kwargs.get("learning_rate")
            logs = {
                "loss": total / steps,
                "learning_rate": self._get_learning_rate() if rate is None else rate,
            }
            grad_norm = grad_norm.full_tensor() if is_dtensor(grad_norm) else grad_norm
            self.log(logs if grad_norm is None else logs | {"grad_norm": float(grad_norm)})
        super()._maybe_log_save_evaluate(loss, grad_norm, *args, **kwargs)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        assert self.lr_scheduler is not None
        extra = {
            "scheduler": self.lr_scheduler.state_dict(),
            "scaler": common.scaler_state(self.accelerator.scaler),
        }
        own, frozen = Path(output_dir, common.WORKERS_FOLDER), Path(output_dir).parent
        save(own, *self._saved(), extra, keep=1, frozen_in=frozen / common.FROZEN_FOLDER)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        super()._save_checkpoint(*args, **kwargs)
        self._prune_other_hosts()

    def _prune_other_hosts(self) -> None:
        """The Trainer prunes the first rank's disk. The others follow what is left there."""
        if not self.args.save_total_limit or self.args.world_size == 1:
            return
        own = list(Path(self.args.output_dir).glob("checkpoint-*"))
        kept = [{each.name for each in own}]
        dist.broadcast_object_list(kept)
        for each in own:
            if each.name not in kept[0] and (each / common.WORKERS_FOLDER).is_dir():
                shutil.rmtree(each, ignore_errors=True)

    def _load_best_model(self) -> None:
        """Later, since ``finish()`` would blend it with the weights of workers that lack it."""
        self._wants_best = True

    def _load_from_checkpoint(self, checkpoint: str, *args: Any, **kwargs: Any) -> None:
        if not self._is_sharded:  # else the weights come with the optimizer's state
            super()._load_from_checkpoint(checkpoint, *args, **kwargs)
        elif not Path(checkpoint, common.WORKERS_FOLDER).exists():
            raise ValueError(
                f"a sharded model resumes only from HSGDTrainer's own, not {checkpoint}"
            )

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None or not Path(checkpoint, common.WORKERS_FOLDER).exists():
            super()._load_optimizer_and_scheduler(checkpoint)
            return
        assert self.lr_scheduler is not None
        extra = load(Path(checkpoint, common.WORKERS_FOLDER), *self._saved())
        self.lr_scheduler.load_state_dict(extra["scheduler"])
        common.restore_scaler(self.accelerator.scaler, extra["scaler"])

    def _save_scaler(self, output_dir: str) -> None:
        """Each worker's is saved with its optimizer."""

    def _saved(self) -> tuple[Any, Any]:
        return self.model, self.hsgd

    def _shard(self) -> None:
        if self._shards != 1 and not self._is_sharded:
            mesh = sharding.site_mesh(self._shards, self.args.device)
            sharding.shard(self.model, mesh, [self.optimizer] if self.optimizer else [])

    @property
    def _is_sharded(self) -> bool:
        return sharding.is_sharded(self.model)
