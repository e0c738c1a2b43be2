"""H-SGD under Hugging Face accelerate. Needs the ``huggingface`` extra."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from accelerate import Accelerator, DistributedType
from accelerate.data_loader import prepare_data_loader
from torch import nn
from torch.optim import Optimizer

from hsgd import HSGD, SharedBatches, load, save
from hsgd.errors import require_int
from hsgd.integrations import common, sharding
from hsgd.integrations.accelerate_sites import FollowingTheRun, SiteLoader
from hsgd.replica.several import as_one, members_of


class HSGDAccelerator(Accelerator):
    """An ``Accelerator`` whose ``prepare`` wraps the optimizer in ``HSGD``, and uses no DDP.

    ``save_model`` writes the mean of the workers. ``save_state`` keeps each worker's own state too.

    Across sites, the training loader and the schedulers follow the run, and sites with the same
    data share it.

    Args:
        levels: as for ``HSGD``.
        options: other keyword arguments of ``HSGD``.
        attach: called with the ``HSGD`` once that exists, as to give it a ``Monitor``.
        shards: make each run of so many ranks one worker, which shards the model with FSDP2.
        max_steps: across sites, the run's count at which the training loader ends.
        epochs: or how often the run goes through the data. A scheduler needs one of the two.
        arguments: those of ``Accelerator``.
    """

    _optimizers: list[Any]
    _models: list[Any]

    def __init__(
        self,
        levels: common.Levels,
        options: Mapping[str, Any] | None = None,
        *,
        attach: common.Attach | None = None,
        shards: int = 1,
        max_steps: int | None = None,
        epochs: int | None = None,
        **arguments: Any,
    ) -> None:
        super().__init__(**arguments)
        stop_synchronising(self)
        self._levels, self._options = common.kept(levels), dict(options or {})
        self._model: nn.Module | None = None
        self._attach, self._shards = attach, shards
        self._wrapper: HSGD | None = None
        self._following = FollowingTheRun(
            self,
            max_steps=None if max_steps is None else require_int("max_steps", max_steps, 1),
            epochs=None if epochs is None else require_int("epochs", epochs, 1),
        )

    @property
    def optimizer(self) -> HSGD:
        """The prepared optimizer's ``HSGD``."""
        if self._wrapper is None:
            raise RuntimeError("prepare() a model and its optimizer first")
        return self._wrapper

    hsgd = optimizer

    def averaged(self) -> AbstractContextManager[None]:
        """Hold the mean of the workers inside ``with``, for evaluation. Collective."""
        return common.holding_the_mean(self._wrapper)

    def finish(self) -> None:
        """As ``HSGD.finish``."""
        self.optimizer.finish()

    def backward(self, loss: Any, **kwargs: Any) -> None:
        common.note_loss(self._wrapper, loss, self.gradient_accumulation_steps)
        super().backward(loss, **kwargs)

    def prepare(self, *args: Any, device_placement: Any = None) -> Any:
        """Several optimizers come back one for one; a list of them comes back as one."""
        objects: list[Any] = [
            as_one(each, "a list must be") if _is_list(each) else each for each in args
        ]
        given = [
            at
            for at, each in enumerate(objects)
            if isinstance(each, Optimizer) and common.inner_hsgd(each) is None
        ]
        optimizers = [member for at in given for member in members_of(objects[at])]
        for at, each in enumerate(args):  # first, whatever the order: HSGD must see their device
            if isinstance(each, nn.Module):
                if self._shards != 1 and not sharding.is_sharded(each):
                    sharding.shard(each, sharding.site_mesh(self._shards, self.device), optimizers)
                objects[at] = self.prepare_model(each, device_placement and device_placement[at])
                objects[at]._is_accelerate_prepared = True
        if len(given) > 1:
            for at, part in zip(given, self._wrap(optimizers).parts, strict=True):
                objects[at] = part
        return super().prepare(*objects, device_placement=device_placement)

    def prepare_optimizer(self, optimizer: Any, device_placement: Any = None) -> Any:
        if common.inner_hsgd(optimizer) is None:
            optimizer = self._wrap(optimizer)
        self._wrapper = common.inner_hsgd(optimizer)
        return super().prepare_optimizer(optimizer, device_placement)

    def prepare_data_loader(
        self, data_loader: Any, device_placement: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        if getattr(data_loader, "_is_accelerate_prepared", False):
            return super().prepare_data_loader(data_loader)
        if isinstance(data_loader.batch_sampler, SharedBatches):  # Each rank has its own already.
            places = self.device_placement if device_placement is None else device_placement
            prepared = prepare_data_loader(
                data_loader, self.device, num_processes=1, process_index=0, put_on_device=places
            )
        else:
            prepared = super().prepare_data_loader(data_loader, device_placement, *args, **kwargs)
        if not common.spans_sites(self._options):
            return prepared
        return self._following.wrap(data_loader, prepared)

    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        """A loader that the sites share stands where the run does, and so skips nothing."""
        if self._following.is_shared(dataloader):
            return dataloader
        if isinstance(dataloader, SiteLoader):
            return dataloader.in_place_of(
                super().skip_first_batches(dataloader.prepared, num_batches)
            )
        return super().skip_first_batches(dataloader, num_batches)

    def free_memory(self, *objects: Any) -> Any:
        self._following.forget()
        self._wrapper = self._model = None
        return super().free_memory(*objects)

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> Any:
        if sharding.is_sharded(model):
            return sharding.gathered(model.state_dict(keep_vars=True))
        return super().get_state_dict(model, unwrap)

    def save_model(self, *args: Any, **kwargs: Any) -> Any:
        with self.averaged():
            return super().save_model(*args, **kwargs)

    def save_state(self, *args: Any, **kwargs: Any) -> Any:
        optimizer, scaler = self.optimizer, common.scaler_state(self.scaler)
        extra = {"scaler": scaler, "passes": self._following.passes}
        with self.averaged(), self._without_optimizers():
            location = super().save_state(*args, **kwargs)
        folders = (
            Path(location, common.WORKERS_FOLDER),
            Path(location).parent / common.FROZEN_FOLDER,
        )
        save(folders[0], self._saved_model, optimizer, extra, keep=1, frozen_in=folders[1])
        return location

    def load_state(self, *args: Any, **kwargs: Any) -> None:
        optimizer, places = self.optimizer, []  # with automatic naming, only a hook learns it
        with (
            self._without_optimizers(),
            self._without_sharded_models(),
            self.register_load_state_pre_hook(
                lambda _, place: places.append(Path(place, common.WORKERS_FOLDER))
            ),
        ):
            super().load_state(*args, **kwargs)
        extra = load(places[0], self._saved_model, optimizer)
        common.restore_scaler(self.scaler, extra["scaler"])
        self._following.restart()
        self._following.passes = extra.get("passes", 0)

    def _wrap(self, optimizer: Any) -> HSGD:
        if self._wrapper is not None or not self._models:
            raise ValueError(
                "HSGDAccelerator takes all optimizers in one call of prepare(), with or after "
                "their models"
            )
        self._model = self._models[0] if len(self._models) == 1 else nn.ModuleList(self._models)
        timeout = getattr(self.init_handler, "timeout", None)
        setting = self._levels, self._options, timeout, self._attach
        self._wrapper = common.wrap(optimizer, self._model, *setting)
        return self._wrapper

    @contextlib.contextmanager
    def _without_sharded_models(self) -> Iterator[None]:
        """accelerate would load whole tensors into them."""
        models = self._models
        self._models = [] if any(map(sharding.is_sharded, models)) else models
        try:
            yield
        finally:
            self._models = models

    @property
    def _saved_model(self) -> nn.Module:
        return self._models[0] if self._model is None else self._model

    @contextlib.contextmanager
    def _without_optimizers(self) -> Iterator[None]:
        """accelerate would save the first worker's state and give it to all."""
        optimizers, self._optimizers = self._optimizers, []
        try:
            yield
        finally:
            self._optimizers = optimizers


def _is_list(given: object) -> bool:
    return isinstance(given, list | tuple) and bool(given) and isinstance(given[0], Optimizer)


def stop_synchronising(accelerator: Accelerator) -> None:
    """Take away what would communicate at every step."""
    kind = accelerator.distributed_type
    if kind != DistributedType.NO and not kind.value.startswith("MULTI_"):
        raise ValueError(
            f"H-SGD takes the place of DDP here, and cannot be combined with {kind.value}. "
            "For FSDP2 inside each site, turn that off and give shards="
        )
    prepare = type(accelerator).prepare_model

    @functools.wraps(prepare)
    def prepare_model(model: nn.Module, device_placement: Any = None, **_: Any) -> Any:
        # In this mode accelerate does all but wrap the model in DDP.
        return prepare(accelerator, model, device_placement, evaluation_mode=True)

    accelerator.prepare_model = prepare_model
    if accelerator.dataloader_config.dispatch_batches is None:  # for streams, rank 0 would deal
        accelerator.dataloader_config.dispatch_batches = False
