"""Sites of `hsgd train` must mean the same by each channel and class, which shapes do not show."""

from __future__ import annotations

from argparse import Namespace

from hsgd.data.cube import Cube
from hsgd.errors import MismatchError
from hsgd.sites.settings import open_store


def require_same_meaning(flags: Namespace, cube: Cube) -> None:
    """The first site's goes into the store. Files' names and grids are each site's own."""
    own = {
        "variables": [each.name if each.named else each.count for each in cube.fields],
        "levels": [
            [float(f"{level:.4g}") for level in each.levels.values[[0, -1]]]
            for each in cube.fields
            if each.levels is not None
        ],
        "bands": [name for each in cube.fields for name in each.bands],
        "classes": cube.classes,
    }
    theirs = open_store(flags.store, {}, flags.timeout).claim("train.json", own)
    for kind, mine in own.items():
        if mine and theirs.get(kind) and mine != theirs[kind]:
            raise MismatchError(
                f"the run in the store has the {kind} {str(theirs[kind])[:200]}, and this site's "
                f"data has {str(mine)[:200]}. Save yours likewise, and in that order",
                step=0,
            )
