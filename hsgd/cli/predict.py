"""`hsgd predict`."""

from __future__ import annotations

from argparse import Namespace

from hsgd.cli import devices, inputs
from hsgd.prediction.model import load_model

_RESULTS = {"classify": "classes", "mae": "reconstructions", "forecast": "forecasts"}


def predict(flags: Namespace) -> None:
    devices.require(flags.device, 1)
    model, scene = load_model(flags.model, flags.device), inputs.named_scene(flags)
    data = inputs.paths_of(flags) if scene is None else scene
    options = inputs.reading_flags(flags) | {"cache_folder": flags.cache}
    model.predict(data, flags.out, frame=flags.frame, date=flags.date, **options)
    print(*model.notes, f"Wrote {_RESULTS[model.task]} to {flags.out}", sep="\n")
