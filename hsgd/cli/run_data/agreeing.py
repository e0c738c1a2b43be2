"""The first site describes its data in the store, and all sites then train by that description."""

from __future__ import annotations

import math
import tempfile
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

from hsgd.cli.inputs import as_read
from hsgd.cli.run_data import fit
from hsgd.cli.store_access import address_from
from hsgd.cli.tasks import TASKS
from hsgd.comm.store.bucket import Damaged
from hsgd.comm.store.history import read_run
from hsgd.comm.store.store import Store
from hsgd.data.cache import default_folder
from hsgd.data.cube import Cube
from hsgd.data.errors import DataError
from hsgd.errors import SyncError
from hsgd.prediction.model_file import Contents
from hsgd.run import stored_data

#: Releases before the run's normalisation wrote only this.
_RELEASED_KEY = "train.json"


def agree_on_data(flags: Namespace, cube: Cube) -> Contents:
    """Return the run's model file but for its weights, or refuse this site. Local.

    It comes before the site joins, so a site that is refused has written nothing to a run.
    """
    store = address_from(flags, flags.store).open(flags.timeout)
    cache = flags.cache or default_folder()
    try:
        document = stored_data.read(store) or _offer(store, flags, cube, cache)
        run = stored_data.described(store, document)
        fit.require_fit(run, cube, flags)
        if run.forecasts is None:
            return run
        climatology = stored_data.climatology(store, document, cache)
        return replace(run, forecasts=replace(run.forecasts, climatology=climatology))
    except Damaged as error:
        raise SyncError(f"the run's normalisation cannot be read: {error}") from None
    except OSError as error:
        raise DataError(
            f"cannot keep the climatology in {cache} ({error}): choose another --cache"
        ) from None


def _offer(store: Store, flags: Namespace, cube: Cube, cache: Path) -> stored_data.Document:
    """A run of an earlier release has no description, and must not get one that misfits it."""
    if (released := store.read(_RELEASED_KEY, dict[str, Any])) is not None:
        fit.require_released_fit(released, cube)
    with tempfile.TemporaryFile(dir=cache) as scratch:
        own = TASKS[flags.task].described(cube, flags, scratch)
        own = replace(own, reading=as_read(flags, cube))
        if (run := read_run(store)) is not None:
            # Another site may have founded the run meanwhile.
            if (document := stored_data.read(store)) is not None:
                return document
            sizes = (math.prod(each.shape) for each in run.tensors if each.role == "parameter")
            fit.require_size(sum(sizes), own)
        return stored_data.claim(store, own)
