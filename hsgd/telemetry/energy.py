"""Where a rank's joules come from: a GPU's counter, the processors', or a stated wattage."""

from __future__ import annotations

import contextlib
import os
import threading
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

POWERCAP = Path("/sys/class/powercap")
ESTIMATE = "estimate"
#: A counter wraps every few minutes, so it is also read while training pauses.
_SECONDS_BETWEEN_READINGS = 10.0


class Meter(NamedTuple):
    #: "NVML", "RAPL" or ``ESTIMATE``.
    source: str
    #: Joules since some moment in the past.
    read: Callable[[], float]


def find_meter(
    device: torch.device,
    watts: float | None,
    neighbours: int = 1,
    paused: Callable[[], float] = float,
) -> Meter | None:
    """``neighbours`` counts the ranks known to be on this machine, for when no launcher says.

    An estimate leaves out the seconds that ``paused`` gives.
    """
    measured = _nvml(device) if device.type == "cuda" else None
    if device.type == "cpu":  # What the processors draw says nothing about an accelerator.
        measured = _rapl(neighbours)
    if measured is None and watts is not None:
        return Meter(ESTIMATE, lambda: watts * (time.perf_counter() - paused()))
    return measured


def density(flops: float, sent: float, joules: float, steps: float) -> float | None:
    """Useful FLOPs / (bytes sent × energy coefficient). Ours is one worker's joules in a step."""
    return flops / (sent * joules / steps) if flops and sent and joules and steps else None


def grams_of_co2(joules: float, grams_per_kwh: float) -> float:
    return joules / 3.6e6 * grams_per_kwh


def _nvml(device: torch.device) -> Meter | None:
    with contextlib.suppress(Exception):  # not installed, no driver, or an old GPU
        import pynvml

        pynvml.nvmlInit()
        uuid = torch.cuda.get_device_properties(device).uuid  # NVML numbers its devices differently
        handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
        counter = _Counter(lambda: pynvml.nvmlDeviceGetTotalEnergyConsumption(handle) / 1e3)
        return Meter("NVML", counter.joules)
    return None


def _rapl(neighbours: int) -> Meter | None:
    """The ranks of a machine share its packages' energy equally."""
    try:
        zones = sorted(POWERCAP.glob("intel-rapl:*"))
        packages = [_Zone(z) for z in zones if (z / "name").read_text().startswith("package")]
    except (OSError, ValueError):  # most systems let only root read the counters
        return None
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", neighbours))
    return Meter("RAPL", lambda: sum(e.joules() for e in packages) / ranks) if packages else None


class _Counter:
    """A failed reading must not end the run. A driver that restarts counts from zero again."""

    def __init__(self, read: Callable[[], float]) -> None:
        self._read, self._total = read, read()
        self._last = self._total

    def joules(self) -> float:
        with contextlib.suppress(Exception):
            now = self._read()
            self._total += now - self._last if now >= self._last else now
            self._last = now
        return self._total


class _Zone:
    def __init__(self, folder: Path) -> None:
        self._counter, self._total = folder / "energy_uj", 0
        self._range = int((folder / "max_energy_range_uj").read_text())
        self._last, self._lock = int(self._counter.read_text()), threading.Lock()
        watched = (weakref.WeakMethod(self.joules),)
        threading.Thread(
            target=_keep_reading, args=watched, name="hsgd energy", daemon=True
        ).start()

    def joules(self) -> float:
        with self._lock, contextlib.suppress(OSError, ValueError):
            now = int(self._counter.read_text())
            self._total += (now - self._last) % self._range
            self._last = now
        return self._total / 1e6


def _keep_reading(method: weakref.WeakMethod[Callable[[], float]]) -> None:
    while (read := method()) is not None:
        read()
        del read
        time.sleep(_SECONDS_BETWEEN_READINGS)
