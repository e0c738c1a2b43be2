"""The model of a run of `hsgd train`, from its file or from the run's store."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from hsgd.comm.store.key import Key
from hsgd.data.errors import DataError
from hsgd.errors import CheckpointError
from hsgd.prediction import model_file
from hsgd.prediction.model import TrainedModel
from hsgd.run.run import Run
from hsgd.sites.settings import Address, is_store

_SECONDS = 60.0


def load_model(
    path: str | os.PathLike[str],
    device: torch.device | str = "cpu",
    *,
    round: int | None = None,
    store_options: Mapping[str, Any] | None = None,
    key: str | Key | None = None,
) -> TrainedModel:
    """Load the model of a run of ``hsgd train``. This needs no process group, and runs no code.

    Args:
        path: the run's folder, its ``model.safetensors``, or the URL or folder of its store. A
            store gives the newest model, also while the sites are training.
        round: one that the store has kept, in place of the newest.
        store_options: as for ``Sites``, and ``key`` likewise.
    """
    file = Path(path).expanduser()
    file = file / model_file.NAME if file.is_dir() else file
    # A folder may be both a run's --out and its store.
    if not is_store(path) or (round is None and file.is_file()):
        if round is not None:
            raise DataError(f"{path} is no run's store, and only a store has rounds")
        return TrainedModel(file, device)
    run = Run(path, store_options=store_options, key=key)
    if (contents := described_model(Address(path, store_options or {}, key))) is None:
        raise DataError(
            "the store does not describe a model of `hsgd train`. For its weights alone, use "
            "`hsgd export` or hsgd.Run(store).model()"
        )
    return TrainedModel(replace(contents, weights=run.model(round)), device)


def described_model(address: Address) -> model_file.Contents | None:
    """Fetch a model file's contents but for the weights, if `hsgd train` has stored them."""
    store = address.open(_SECONDS, create=False)
    # These need the sites extra, which opening has asked for.
    from hsgd.comm.store.bucket import Damaged
    from hsgd.run import stored_data

    try:
        document = stored_data.read(store)
        return None if document is None else stored_data.in_memory(store, document)
    except Damaged as error:
        raise CheckpointError(f"the run's normalisation cannot be read: {error}") from None
