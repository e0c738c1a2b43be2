"""The commands' device: the CPU, or whichever accelerator this torch was built for."""

from __future__ import annotations

import os

import torch
import torch.distributed as dist

from hsgd.cli.flags import UsageError


def best_kind() -> str:
    found = torch.accelerator.current_accelerator(check_available=True)
    return "cpu" if found is None else found.type


def count_of(kind: str) -> int:
    return torch.accelerator.device_count() if kind == best_kind() else 0


def require(kind: str, processes: int) -> None:
    if kind != "cpu" and count_of(kind) < processes:
        raise UsageError(f"--device {kind} needs {processes} GPUs, but sees {count_of(kind)}")


def are_shared(kind: str, processes: int) -> bool:
    """Whether so many processes on this machine outnumber its GPUs, of which it has some."""
    return 0 < count_of(kind) < processes


def backend_for(kind: str, processes: int) -> str:
    """The back end for so many processes on this machine. NCCL refuses two on one GPU."""
    if kind == "cpu" or are_shared(kind, processes):
        return "gloo"
    return f"cpu:gloo,{kind}:{dist.get_default_backend_for_device(kind)}"


def take(kind: str) -> torch.device:
    """This process's device, which becomes the current one. Where GPUs are few, they share."""
    if kind == "cpu":
        return torch.device("cpu")
    index = int(os.environ["LOCAL_RANK"]) % count_of(kind)
    torch.accelerator.set_device_index(index)
    return torch.device(kind, index)
