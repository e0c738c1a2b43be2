"""Filling in flags that depend on others or on the data, and refusing those that cannot work."""

from __future__ import annotations

import json
import secrets
import time
from argparse import Namespace
from datetime import timedelta
from pathlib import Path

import torch

from hsgd.claims import Claim, Claimed, claim
from hsgd.cli.flags import UsageError
from hsgd.cli.inputs import open_cube
from hsgd.cli.levels import levels_from
from hsgd.cli.store_access import address_from
from hsgd.cli.tasks import TASKS
from hsgd.data import scenes
from hsgd.power.pauses import site_in
from hsgd.power.timetable import Timetable
from hsgd.prediction.model_file import Contents
from hsgd.rules.storage import Storage
from hsgd.schedule.hierarchy import Hierarchy
from hsgd.sites.settings import Sites, require_extra
from hsgd.telemetry.log import log_name

LOG_NAME = log_name(0)
_MOST_PROCESSES = 1024


def resolve_sites(flags: Namespace) -> None:
    given = [each is not None for each in (flags.store, flags.site, flags.quorum)]
    if any(given) and not all(given):
        raise UsageError("to join a run across sites, give all of --store, --site and --quorum")
    try:
        if sites_from(flags) is not None:
            require_extra()
    except (ValueError, ImportError) as error:
        raise UsageError(str(error)) from None


def resolve_run(flags: Namespace) -> Contents | None:
    """Across sites, the run's description of the data. A site that does not fit is refused."""
    if flags.store is None:
        return None
    from hsgd.cli.run_data.agreeing import agree_on_data  # It needs the sites extra.

    return agree_on_data(flags, open_cube(flags))


def is_requeued(flags: Namespace) -> bool:
    """Whether ``--out`` holds this very site's log, of a run that the store still has."""
    if flags.store is None or flags.out is None:
        return False
    from hsgd.comm.store.naming import RUN

    try:
        with (flags.out / LOG_NAME).open("rb") as log:
            before = json.loads(log.readline())["flags"]
        if (before["store"], before["site"]) != (flags.store, flags.site):
            return False
        return address_from(flags, flags.store).open(flags.timeout).size(RUN) > 0
    except (OSError, ValueError, KeyError, TypeError):
        return False


def sites_from(flags: Namespace) -> Sites | None:
    if flags.store is None:
        return None
    address, grace = address_from(flags, flags.store), timedelta(seconds=flags.grace)
    return Sites(
        address.store,
        flags.site,
        quorum=flags.quorum,
        grace=grace,
        store_options=address.options,
        key=address.key,
    )


def resolve_hierarchy(flags: Namespace, world_size: int | None) -> None:
    ranks_each = flags.model_parallel
    flags.workers = flags.workers or (max(world_size // ranks_each, 1) if world_size else 4)
    if world_size not in (None, flags.workers * ranks_each):
        raise UsageError(
            f"--workers {flags.workers} with --model-parallel {ranks_each} needs "
            f"{flags.workers * ranks_each} processes, but torchrun started {world_size}"
        )
    if not world_size and flags.workers * ranks_each > _MOST_PROCESSES:
        raise UsageError(f"one machine starts at most {_MOST_PROCESSES:,} processes: use torchrun")
    by_hand = flags.groups or flags.local_period
    flags.local_period = flags.local_period or (1 if flags.auto else 5)
    if flags.auto and (by_hand or any(each.options for each in levels_from(flags, groups=1))):
        raise UsageError("--auto chooses the groups, -I and the levels' options: give none")
    flags.groups = flags.groups or min(2, flags.workers)
    if flags.groups != "host" and flags.groups > flags.workers:
        raise UsageError(f"--groups {flags.groups} is more than the {flags.workers} workers")
    if flags.global_period % flags.local_period:
        raise UsageError(f"-I {flags.local_period} must divide -G {flags.global_period}")
    try:
        Hierarchy(levels_from(flags), flags.workers, hosts=range(flags.workers))
        Storage(flags.outer_storage, torch.device("cpu"))
    except ValueError as error:
        raise UsageError(str(error)) from None


def resolve_hours(flags: Namespace) -> None:
    try:
        if flags.hours is not None:
            site_in(Timetable.load(flags.hours), flags.site)
    except (ValueError, OSError) as error:
        raise UsageError(f"--hours: {error}") from None


def resolve_model(flags: Namespace) -> None:
    ranks_each = flags.model_parallel
    flags.partitions = flags.partitions or ranks_each
    if flags.dim % flags.heads:
        raise UsageError(f"--heads {flags.heads} must divide --dim {flags.dim}")
    if flags.heads % ranks_each:
        raise UsageError(f"--model-parallel {ranks_each} must divide --heads {flags.heads}")
    if flags.partitions < ranks_each:
        raise UsageError(f"--partitions must be at least --model-parallel {ranks_each}")


def resolve_task(flags: Namespace, announce: bool) -> None:
    """Builds the cache, so that bad data is reported before any worker starts."""
    if flags.data is None:
        flags.data = ["indian-pines" if scenes.has_indian_pines() else "synthetic"]
        if flags.data == ["synthetic"] and announce:
            print("The data extra (tensorly) is not installed: using synthetic data.", flush=True)
    flags.season = flags.season or (12 if flags.data == ["winds"] else None)
    cube = open_cube(flags)
    channels, frames, height, width = cube.values.shape
    task_for_one_frame = "mae" if cube.labels is None else "classify"
    flags.task = flags.task or ("forecast" if frames > 1 else task_for_one_frame)
    for name, default in TASKS[flags.task].defaults.items():
        setattr(flags, name, getattr(flags, name) or default)
    if flags.partitions > channels:
        raise UsageError(f"--partitions and --model-parallel cannot exceed the {channels} channels")
    TASKS[flags.task].check(cube, flags)
    if announce:
        series = f" in {frames} frames" if frames > 1 else ""
        missing = f", {cube.missing_share:.1%} missing" if cube.missing_share else ""
        name = ", ".join(Path(each).name for each in flags.data)
        size = f"{name}: {channels} channels of {height} x {width} pixels{series}{missing}"
        notes = [*cube.notes, *TASKS[flags.task].notes(cube, flags)]
        print(size, *notes, sep="\n  ", flush=True)


def output_folder(requested: Path | None, resume: bool = False) -> tuple[Path, Claim]:
    """It is this run's for as long as the claim is kept."""
    folder = requested or Path("runs", time.strftime("%Y%m%d-%H%M%S-") + secrets.token_hex(4))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        held = claim(folder)
    except Claimed:
        raise UsageError(f"another run is writing to {folder}: choose another --out") from None
    except OSError as error:
        raise UsageError(
            f"cannot create {folder} ({error.strerror}): choose another --out"
        ) from None
    if (folder / LOG_NAME).exists() and not resume:
        raise UsageError(f"{folder} holds a run already: choose another --out, or add --resume")
    return folder, held
