"""The entry point: check the flags, start or join the workers, and report failures briefly."""

from __future__ import annotations

import os
import signal
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from hsgd.cli.flags import UsageError, build_parser
from hsgd.cli.train import LOG_NAME, train
from hsgd.data.scenes import DataError, has_indian_pines
from hsgd.errors import SyncError
from hsgd.launch import LocalWorkers, WorkerFailed


def main(argv: Sequence[str] | None = None) -> int:
    try:
        _train(build_parser().parse_args(argv))
    except (UsageError, DataError) as error:
        return _report(error, 2)
    except WorkerFailed as error:
        return _report(error.summary, 1)
    except SyncError as error:
        return _report(error, 1)
    except KeyboardInterrupt:
        return _report("interrupted", 130)
    return 0


def _report(error: object, code: int) -> int:
    print("hsgd: error:", " ".join(str(error).split()), file=sys.stderr)
    return code


def _train(flags: Namespace) -> None:
    launched = "RANK" in os.environ and "WORLD_SIZE" in os.environ
    leader = not launched or os.environ["RANK"] == "0"
    _settle_hierarchy(flags, int(os.environ["WORLD_SIZE"]) if launched else None)
    _settle_data(flags, leader)
    needed = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if launched else flags.workers
    if flags.device == "cuda" and torch.cuda.device_count() < needed:
        raise UsageError(f"--device cuda needs {needed} GPUs, but sees {torch.cuda.device_count()}")
    if leader:
        flags.out = _output_folder(flags.out)
    backend = "cpu:gloo,cuda:nccl" if flags.device == "cuda" else "gloo"
    if launched:
        dist.init_process_group(backend, timeout=timedelta(seconds=flags.timeout))
        train(flags)
        dist.destroy_process_group()
        return
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with LocalWorkers(flags.workers, backend=backend) as workers:
            workers.run(train, flags)
    finally:
        signal.signal(signal.SIGTERM, previous)


def _settle_hierarchy(flags: Namespace, world_size: int | None) -> None:
    flags.workers = flags.workers or world_size or 4
    if world_size not in (None, flags.workers):
        raise UsageError(f"--workers is {flags.workers}, but torchrun started {world_size}")
    flags.groups = flags.groups or min(2, flags.workers)
    if flags.groups != "host" and flags.groups > flags.workers:
        raise UsageError(f"--groups {flags.groups} is more than the {flags.workers} workers")
    if flags.global_period % flags.local_period:
        raise UsageError(f"-I {flags.local_period} must divide -G {flags.global_period}")


def _settle_data(flags: Namespace, leader: bool) -> None:
    if flags.data is None:
        flags.data = "indian-pines" if has_indian_pines() else "synthetic"
        if flags.data == "synthetic" and leader:
            print("The data extra (tensorly) is not installed: using synthetic data.", flush=True)
    if flags.data not in ("indian-pines", "synthetic"):
        raise UsageError(f"--data must be indian-pines or synthetic, got {flags.data!r}")
    if flags.data == "indian-pines" and not has_indian_pines():
        raise UsageError("--data indian-pines needs the data extra: pip install tensorly")


def _output_folder(requested: Path | None) -> Path:
    folder = requested or Path("runs")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if requested is None:
            name = tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=folder)
            return folder / Path(name).name
    except OSError as error:
        raise UsageError(
            f"cannot create {folder} ({error.strerror}): choose another --out"
        ) from None
    if (folder / LOG_NAME).exists():
        raise UsageError(f"{folder} holds a run already: choose another --out")
    return folder
