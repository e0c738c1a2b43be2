"""From the data flags to a cube."""

from __future__ import annotations

from argparse import Namespace
from pathlib import Path
from typing import Any

from hsgd.cli.flags import UsageError
from hsgd.data import cache, scenes
from hsgd.data.cube import Cube
from hsgd.data.request import Request

_LABEL_FLAGS = "labels", "label_variable", "unlabelled", "classes"
#: Formats that never say which axis is which.
_BARE = ".npy", ".npz", ".mat"


def open_cube(flags: Namespace) -> Cube:
    if (scene := named_scene(flags)) is not None:
        return scene
    labelling = {key: getattr(flags, key) for key in _LABEL_FLAGS}
    labelling["unlabelled"] = flags.unlabelled and tuple(flags.unlabelled)
    request = Request(tuple(paths_of(flags)), **reading_flags(flags), **labelling)
    labelled = flags.task in (None, "classify")
    return cache.load_files(request, flags.cache or cache.default_folder(), labelled)


def named_scene(flags: Namespace) -> Cube | None:
    if (name := " ".join(flags.data)) not in scenes.SCENES:
        return None
    for key in ("variable", "layout", "fill_value", "select", *_LABEL_FLAGS):
        if getattr(flags, key, None) is not None:
            raise UsageError(f"--{key.replace('_', '-')} does not apply to {name}")
    return cache.load_scene(scenes.SCENES[name], flags.cache or cache.default_folder())


def paths_of(flags: Namespace) -> list[Path]:
    if (name := " ".join(flags.data)) in scenes.WEATHER:
        return scenes.weather_files(name)
    paths = [Path(each).expanduser() for each in flags.data]
    if absent := [path for path in paths if not path.exists()]:
        known = ", ".join([*scenes.SCENES, *scenes.WEATHER])
        raise UsageError(f"the data {absent[0]} is neither a file nor one of {known}")
    return paths


def reading_flags(flags: Namespace) -> dict[str, Any]:
    return {
        "variables": tuple(flags.variable or ()),
        "layout": flags.layout,
        "fill_value": flags.fill_value,
        "select": tuple(flags.select or ()),
        "ignore_coordinates": flags.ignore_coordinates,
    }


def as_read(flags: Namespace, cube: Cube) -> dict[str, Any]:
    """How to read more files like these."""
    if " ".join(flags.data) in scenes.SCENES:
        return {}
    found = reading_flags(flags) | {"suffix": (suffix := paths_of(flags)[0].suffix.lower())}
    del found["ignore_coordinates"]
    # The labels may have decided it, and other files come without.
    layout = max((each.axes for each in cube.fields), key=len)
    return found | {"layout": layout} if suffix in _BARE else found
