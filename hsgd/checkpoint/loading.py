"""``hsgd.load``: nothing changes until every rank has read and checked what it needs."""

from __future__ import annotations

import functools
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from hsgd.checkpoint import folder
from hsgd.checkpoint.mean import mean_of
from hsgd.checkpoint.state import LiveState
from hsgd.checkpoint.team import team_of
from hsgd.checkpoint.tree import Parts
from hsgd.engine import stored
from hsgd.sites.settings import Sites, is_store

if TYPE_CHECKING:
    from hsgd.optimizer import HSGD


def load(directory: str | os.PathLike[str], model: nn.Module, optimizer: HSGD) -> Any:
    """Restore the newest checkpoint in ``directory`` and return this rank's extra. Collective.

    With the same workers, shards and levels, training goes on bit for bit. Otherwise all start from
    the mean that ``load_mean`` takes and get worker 0's extra, and a warning says what was reset.

    Raises:
        NoCheckpoint: there is none. It is a ``FileNotFoundError``.
        CheckpointError: a file is damaged, missing or of another model. Nothing has changed.
    """
    root, live = Path(directory).expanduser(), LiveState(model, optimizer)
    team = team_of(live.optimizer)
    live.run.require_own_weights("hsgd.load")

    def together(job: Callable[[], Any]) -> list[Any]:
        return team.together(job, "loading", live.optimizer.steps)

    def look() -> tuple[str, Any] | None:
        if (found := folder.newest(root)) is None:
            return None
        return str(found.relative_to(root)), folder.read_manifest(found)

    # A manifest on any host proves that all ranks' files were written.
    seen = together(look)
    if not any(seen):
        raise folder.no_checkpoint(root)
    newest, manifest = max(filter(None, seen), key=lambda each: (len(each[0]), each[0]))
    path, name = root / newest, folder.file_name(team.worker, team.shard)
    saved_layout = manifest["files"].get(name, {}).get("layout")
    changed = "given_levels" in manifest
    fits = together(lambda: saved_layout == live.layout(changed))
    changes = _changes(manifest, live, all(fits) and len(fits) == len(manifest["files"]))
    if not changes:
        live.run.expect(manifest["levels"])
    prepared, fresh = [], None
    if changes:
        start = functools.partial(_fresh_start, path, manifest)
        fresh = team.from_first_worker(start, "loading", live.optimizer.steps)

    def read() -> None:
        saved = fresh or folder.read_state(path, name, manifest)
        shared = None if changes else manifest["files"][name].get("frozen")
        if shared and not live.holds(saved["model"], shared["key"]):
            saved["model"].update(folder.read_frozen(path, name, manifest))
        prepared.extend([live.prepare(saved), saved["extra"]])

    together(read)
    apply, extra = prepared
    apply()
    team.run_id = manifest.get("run", "")
    live.run.replace_outdated()
    if changes:
        is_robust = any("aggregate" in level["options"] for level in manifest["levels"])
        mean = "children's median" if is_robust else "weighted mean"
        warnings.warn(
            f"{path} was saved with {changes}. All workers start from the {mean} of its "
            f"weights and optimizer state, at step {manifest['steps']}, with worker 0's extra. "
            "Reset: rounds in flight, outer optimizers, residuals, drift terms and the "
            "choice of all-reduce.",
            stacklevel=2,
        )
    return extra


def load_mean(directory: str | os.PathLike[str] | Sites) -> dict[str, Any]:
    """The newest checkpoint's weighted mean, as a plain state dict. Needs no process group.

    A level that had an ``aggregate`` gives its children's median. A checkpoint holds no code, so
    that stands in for a function of your own too, with a warning.

    ``directory`` may also be a checkpoint of Lightning, the Trainer or accelerate. Given the store
    of a run across sites, or its ``Sites``, it returns that run's current model.
    """
    if not isinstance(directory, str | os.PathLike) or is_store(directory):
        from hsgd.sites.reading import current_model

        return current_model(directory)
    root = Path(directory).expanduser()
    places = root, root / folder.WORKERS_FOLDER, Path(f"{root}.{folder.WORKERS_FOLDER}")
    path = next(filter(None, map(folder.newest, places)), None)
    if path is None:
        raise folder.no_checkpoint(root)
    model = mean_of(path, folder.read_manifest(path), "model", "buffers")["model"]
    if quantised := [name for name, each in model.items() if isinstance(each, Parts)]:
        warnings.warn(
            f"quantised tensors such as {quantised[0]} are left out: load the rest, with "
            "strict=False, into a model that has them, or use hsgd.load",
            stacklevel=2,
        )
    return type(model)((name, each) for name, each in model.items() if name not in quantised)


def _changes(manifest: folder.Manifest, live: LiveState, same_layout: bool) -> str | None:
    saved, workers = len(manifest["weights"]), live.optimizer.hierarchy.workers
    if saved != workers:
        return f"{saved} workers, not {workers}"
    given = manifest.get("given_levels", manifest["levels"])
    if given != live.given_levels() and manifest["levels"] != live.levels()["levels"]:
        return "other levels"
    return None if same_layout else "other shards or another outer optimizer"


def _fresh_start(path: Path, manifest: folder.Manifest) -> dict[str, Any]:
    saved = mean_of(path, manifest)
    first, *others = saved["optimizer"]["param_groups"]
    groups = [stored.at_common_point(first, manifest["steps"]), *others]
    for state in saved["optimizer"]["state"].values():
        if hasattr(state.get("step"), "round_"):  # a count, though torch keeps it as a float
            state["step"].round_()
    return saved | {"optimizer": saved["optimizer"] | {"param_groups": groups}}
