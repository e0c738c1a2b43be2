"""What the trainers' integrations share."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any, Literal

from torch import Tensor, nn

from hsgd.checkpoint.folder import WORKERS_FOLDER as WORKERS_FOLDER
from hsgd.engine.front import find_front_end
from hsgd.integrations import sharding
from hsgd.optimizer import HSGD
from hsgd.planning.auto import Auto, as_auto
from hsgd.schedule.level import Level, checked_levels
from hsgd.telemetry.publisher import publisher_of

#: Where a trainer's checkpoints keep the frozen tensors that they share.
FROZEN_FOLDER = f"{WORKERS_FOLDER}-frozen"

Levels = Sequence[Level] | Auto | Literal["auto"]
Attach = Callable[[HSGD], object]


def kept(levels: Levels) -> Levels:
    """A copy, for an optimizer that is built later."""
    return as_auto(levels) or checked_levels(levels)


def wrap(
    optimizer: Any,
    model: nn.Module,
    levels: Levels,
    options: Mapping[str, Any],
    timeout: timedelta | None,
    attach: Attach | None,
) -> HSGD:
    """``options`` come before the trainer's own ``timeout``."""
    options = {"model": model, **({"timeout": timeout} if timeout else {}), **options}
    if "process_group" not in options and sharding.is_sharded(model):
        options["process_group"] = sharding.workers_of(model)
    wrapped = HSGD(optimizer, levels, **options)
    if attach is not None:
        attach(wrapped)
    return wrapped


def spans_sites(options: Mapping[str, Any]) -> bool:
    """Whether these arguments of ``HSGD`` make the job one of several sites."""
    return options.get("sites") is not None


def inner_hsgd(optimizer: Any) -> HSGD | None:
    """The ``HSGD`` inside a trainer's wrappers."""
    return find_front_end(optimizer)


def note_loss(optimizer: HSGD | None, loss: Tensor, batches: int = 1) -> None:
    """Across sites, publish the training loss. The coming step adds up so many ``batches``."""
    if optimizer is not None and (publisher := publisher_of(optimizer.run)) is not None:
        publisher.logged.note_loss(loss.detach() / batches)


def holding_the_mean(optimizer: HSGD | None) -> AbstractContextManager[None]:
    """``averaged()``, unless the workers hold the mean already: then one may call it alone."""
    if optimizer is None or optimizer.run.at_common_point or optimizer.run.showing_mean:
        return contextlib.nullcontext()
    return optimizer.averaged()


def scaler_state(scaler: Any) -> dict[str, Any] | None:
    """Each worker has its own scale, where trainers save only the first's."""
    return None if scaler is None else scaler.state_dict()


def restore_scaler(scaler: Any, state: dict[str, Any] | None) -> None:
    if scaler is not None and state:
        scaler.load_state_dict(state)
