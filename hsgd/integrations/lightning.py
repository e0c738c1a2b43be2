"""H-SGD as a Lightning strategy. Needs the ``lightning`` extra."""

from __future__ import annotations

import contextlib
import copy
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.device_mesh import DeviceMesh

from hsgd import HSGD, SharedBatches, load, save
from hsgd._torch import UNSCALES_ITSELF
from hsgd.integrations import common, sharding
from hsgd.integrations.lightning_callbacks import AheadOfOtherCallbacks, averages_of
from hsgd.integrations.lightning_sites import FollowingTheRun
from hsgd.replica.several import own_state_dict


class HSGDStrategy(DDPStrategy):
    """``Trainer(strategy=HSGDStrategy([Level(5, groups="host"), Level(50)]))``.

    Validation and checkpoints see the mean of the workers, and all hold it when ``fit`` ends. Each
    worker's own state is saved beside the checkpoint, in a folder named like it, plus ``.hsgd``.

    Across sites, its counts, schedule and end are the run's, and sites with the same data share it.

    Args:
        levels: as for ``HSGD``.
        options: other keyword arguments of ``HSGD``.
        attach: called with the ``HSGD`` once that exists, as to give it a ``Monitor``.
        shards: make each run of so many ranks one worker, which shards the model with FSDP2.
        launch: those of ``DDPStrategy`` that say how processes start and connect.
    """

    strategy_name = "hsgd"
    optimizers: list[Any]

    def __init__(
        self,
        levels: common.Levels,
        options: Mapping[str, Any] | None = None,
        *,
        attach: common.Attach | None = None,
        shards: int = 1,
        **launch: Any,
    ) -> None:
        super().__init__(**launch)
        if self._ddp_kwargs:
            raise TypeError(
                f"{sorted(self._ddp_kwargs)} would go to DistributedDataParallel, which is not "
                "used; give HSGD's arguments as options={...}"
            )
        self._levels, self._options = common.kept(levels), dict(options or {})
        self._evaluating = contextlib.ExitStack()
        self._resumed_from: Path | None = None
        self._attach, self._shards = attach, shards
        #: The wrapper; ``None`` until ``fit`` has begun.
        self.optimizer: HSGD | None = None
        #: With ``shards``, this worker's ranks, for a module that shards itself.
        self.mesh: DeviceMesh | None = None

    @property
    def hsgd(self) -> HSGD:
        """The wrapper, once ``fit`` has begun."""
        if self.optimizer is None:
            raise RuntimeError("there is no HSGD before fit() has begun: use attach=")
        return self.optimizer

    def setup_environment(self) -> None:
        super().setup_environment()
        if self._shards != 1 and self.mesh is None:
            self.mesh = sharding.site_mesh(self._shards, self.root_device)

    def model_to_device(self) -> None:
        module = self.lightning_module
        if self.mesh is not None and module is not None and not sharding.is_sharded(module):
            sharding.shard(module, self.mesh, is_called=False)
        super().model_to_device()

    def configure_ddp(self) -> None:
        """The model stays as it is."""

    def setup(self, trainer: Trainer) -> None:
        _leave_shared_batches(trainer._data_connector)
        if trainer.state.fn == "fit" and common.spans_sites(self._options):
            others = [each for each in trainer.callbacks if not isinstance(each, FollowingTheRun)]
            trainer.callbacks = [following := FollowingTheRun(), *others]
            following.install(trainer)
        if trainer.state.fn == "fit" or not self._is_sharded:
            super().setup(trainer)
        else:  # it would broadcast the first rank's shards
            self.setup_precision_plugin()

    def setup_optimizers(self, trainer: Trainer) -> None:
        if self.optimizer is not None:
            self.optimizer.close()
        super().setup_optimizers(trainer)
        assert self.lightning_module is not None
        setting = self._levels, self._options, self._timeout, self._attach
        self.optimizer = common.wrap(self.optimizers, self.lightning_module, *setting)
        self.optimizers = list(self.optimizer.parts)
        for each in self.optimizers:  # Lightning would refuse to clip, so only the scaler sees it
            setattr(each, UNSCALES_ITSELF, False)
        if self._scaler is not None:
            _always_step(self._scaler)
        # Lightning passes rank 0's SIGTERM on by a broadcast before every batch.
        vars(trainer.fit_loop.epoch_loop)["_broadcast_sigterm_tensor"] = lambda: None
        if not any(isinstance(each, AheadOfOtherCallbacks) for each in trainer.callbacks):
            trainer.callbacks.insert(
                int(common.spans_sites(self._options)), AheadOfOtherCallbacks()
            )

    def average_callbacks(self) -> None:
        """Averages over time and over workers commute, so each worker may go on from the mean."""
        assert self.lightning_module is not None
        for each in averages_of(self.lightning_module.trainer) if self.optimizer else ():
            self.hsgd.average(each)

    def pre_backward(self, closure_loss: Any) -> None:
        common.note_loss(self.optimizer, closure_loss)

    def on_train_start(self) -> None:
        if hasattr(self.optimizer, "train"):  # it may have been saved during validation
            self.hsgd.train()

    def hold_the_mean(self) -> None:
        optimizer: Any = self.optimizer
        # A schedule-free optimizer moves the weights as it changes mode. That must happen to the
        # worker's own, whenever the module's hooks ask for it.
        switches = hasattr(optimizer, "eval") and self.lightning_module.trainer.state.fn == "fit"
        if switches:
            optimizer.eval()
            self._evaluating.callback(optimizer.train)
        if self.lightning_module.trainer.state.fn == "fit":
            self.average_callbacks()
        self._evaluating.enter_context(common.holding_the_mean(optimizer))
        if switches:
            self._evaluating.callback(optimizer.eval)

    def on_validation_end(self) -> None:
        self._evaluating.close()

    def on_exception(self, exception: BaseException) -> None:
        self._evaluating.close()

    def lightning_module_state_dict(self) -> dict[str, Any]:
        module = self.lightning_module
        if module is not None and module.trainer.state.status != "finished":
            self.average_callbacks()  # which save theirs after this
        with common.holding_the_mean(self.optimizer):
            if module is not None and self._is_sharded:
                return sharding.gathered(module.state_dict(keep_vars=True))
            return copy.deepcopy(super().lightning_module_state_dict())

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        if self.lightning_module is not None and self._is_sharded:
            options = StateDictOptions(full_state_dict=True, strict=strict)
            whole = dict(checkpoint["state_dict"])
            set_model_state_dict(self.lightning_module, whole, options=options)
        else:
            super().load_model_state_dict(checkpoint, strict)

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        """The first worker's plain state, with which other strategies can resume too."""
        state = own_state_dict(optimizer.optimizer)
        state = sharding.gathered(state) if self._is_sharded else state
        groups = [
            {k: v for k, v in g.items() if not k.startswith("hsgd")} for g in state["param_groups"]
        ]
        return state | {"param_groups": groups}

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        if self.optimizer is not None and "optimizer_states" in checkpoint:
            assert self.lightning_module is not None
            extra = {"scaler": common.scaler_state(self._scaler)}
            # A worker that ran out of data would name the file after a step of its own.
            filepath = Path(filepath).with_name(self.broadcast(_beside(filepath).stem))
            frozen = filepath.with_name(common.FROZEN_FOLDER)
            # Two are kept: until it is replaced, a file of this name points to the older.
            where = _beside(filepath), self.lightning_module, self.optimizer
            saved = save(*where, extra, keep=2, frozen_in=frozen)
            checkpoint[common.WORKERS_FOLDER] = "/".join(saved.wait().parts[-2:])
        super().save_checkpoint(checkpoint, filepath, storage_options)

    def remove_checkpoint(self, filepath: Any) -> None:
        super().remove_checkpoint(filepath)
        shutil.rmtree(_beside(filepath), ignore_errors=True)

    def load_checkpoint(self, checkpoint_path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        self._resumed_from = Path(checkpoint_path)
        return super().load_checkpoint(checkpoint_path, *args, **kwargs)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        if common.WORKERS_FOLDER not in checkpoint:
            super().load_optimizer_state_dict(checkpoint)
            return
        assert self._resumed_from and self.lightning_module is not None and self.optimizer
        workers = self._resumed_from.parent / checkpoint[common.WORKERS_FOLDER]
        if (renamed := _beside(self._resumed_from) / workers.name).exists():
            workers = renamed
        extra = load(workers, self.lightning_module, self.optimizer)
        common.restore_scaler(self._scaler, extra["scaler"])

    @property
    def _is_sharded(self) -> bool:
        return self.lightning_module is not None and sharding.is_sharded(self.lightning_module)

    @property
    def _scaler(self) -> Any:
        return getattr(self.precision_plugin, "scaler", None)


def _leave_shared_batches(connector: Any) -> None:
    """They give each rank its own batches already, so Lightning must add no sampler."""

    def requires_sampler(loader: Any) -> bool:
        is_dealt = isinstance(loader.batch_sampler, SharedBatches)
        return not is_dealt and type(connector)._requires_distributed_sampler(connector, loader)

    vars(connector)["_requires_distributed_sampler"] = requires_sampler


def _always_step(scaler: Any) -> None:
    """After an overflow too, so that the worker does not miss its round."""

    def step(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        setattr(optimizer, UNSCALES_ITSELF, True)
        try:
            return type(scaler).step(scaler, optimizer, *args, **kwargs)
        finally:
            setattr(optimizer, UNSCALES_ITSELF, False)

    scaler.step = step


def _beside(checkpoint: Any) -> Path:
    if "://" in str(checkpoint):
        raise ValueError(f"HSGDStrategy saves to a file system's path only, got {checkpoint}")
    return Path(f"{checkpoint}.{common.WORKERS_FOLDER}")
