"""`hsgd predict`."""

from __future__ import annotations

from argparse import Namespace

from hsgd.cli import devices, inputs
from hsgd.cli.flags import UsageError
from hsgd.cli.store_access import address_from
from hsgd.prediction.model import TrainedModel
from hsgd.run.trained import load_model
from hsgd.sites.settings import is_store

_RESULTS = {"classify": "classes", "mae": "reconstructions", "forecast": "forecasts"}


def predict(flags: Namespace) -> None:
    devices.require(flags.device, 1)
    model, scene = _model_from(flags), inputs.named_scene(flags)
    data = inputs.paths_of(flags) if scene is None else scene
    options = inputs.reading_flags(flags) | {"cache_folder": flags.cache}
    options["extrapolate"] = flags.extrapolate
    model.predict(data, flags.out, frame=flags.frame, date=flags.date, **options)
    print(*model.notes, f"Wrote {_RESULTS[model.task]} to {flags.out}", sep="\n")


def _model_from(flags: Namespace) -> TrainedModel:
    if not is_store(flags.model):  # A file needs no key, so a slip in one does not matter.
        return load_model(flags.model, flags.device, round=flags.round)
    address = address_from(flags, flags.model)
    try:
        return load_model(
            address.store,
            flags.device,
            round=flags.round,
            store_options=address.options,
            key=address.key,
        )
    except (ImportError, ValueError) as error:
        raise UsageError(str(error)) from None
