"""Running a command's job on every rank: those of torchrun, or new ones on this machine."""

from __future__ import annotations

import os
import signal
from argparse import Namespace
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from hsgd.cli import devices
from hsgd.comm.rendezvous import init_process_group
from hsgd.launch import LocalWorkers


def launched() -> int | None:
    """How many ranks torchrun has started, if it has."""
    return int(os.environ["WORLD_SIZE"]) if {"RANK", "WORLD_SIZE"} <= os.environ.keys() else None


def on_this_machine(processes: int) -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if launched() else processes


def run(job: Callable[[Namespace], bool], flags: Namespace, processes: int) -> bool:
    backend = devices.backend_for(flags.device, on_this_machine(processes))
    if launched():
        init_process_group(backend, timedelta(seconds=flags.timeout))
        finished = job(flags)
        dist.destroy_process_group()
        return finished
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with LocalWorkers(processes, backend=backend, import_once=True) as workers:
            signal.signal(
                signal.SIGTERM, lambda *_: [each.terminate() for each in workers.processes]
            )
            return all(workers.run(job, flags))
    finally:
        signal.signal(signal.SIGTERM, previous)


def from_all(value: Any) -> list[Any]:
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values
