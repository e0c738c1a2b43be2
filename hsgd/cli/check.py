"""`hsgd check`: real rounds on the user's cluster, beside the simulator's on a CPU.

The real model repeats one tile many times. So it fills the links' buckets, while the reference,
which holds every worker, stays small.
"""

from __future__ import annotations

import contextlib
import functools
import secrets
import shutil
import tempfile
import time
import zlib
from argparse import Namespace
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import hsgd
from hsgd import HSGD, Level, Network, Simulator
from hsgd.cli import devices
from hsgd.cli.ranks import from_all, on_this_machine
from hsgd.schedule.numbers import BLOCK

#: A prime number of blocks, so that a chunk in the wrong place shows.
_TILE, _TENSORS = 67 * BLOCK, 4
_STEPS, _SAVED_AFTER = 16, 9
#: The model crosses the slowest link in this time, unless that takes more bytes than these.
_CROSSING_SECONDS, _MOST_BYTES_ON_CPU, _MOST_BYTES = 0.2, 2**23, 2**27
#: Rounding moves a value by less. In a codec it may flip a few to their next digit.
_ROUNDING, _FLIPPED_SHARE, _DIGIT = 1e-4, 0.02, 1.0
_INNER = functools.partial(torch.optim.SGD, lr=0.1, momentum=0.5)
_OUTER = functools.partial(torch.optim.SGD, lr=0.7, momentum=0.5, nesterov=True)
_OVERLAPPED = Level(4, compress="int8", outer_optimizer=_OUTER, overlap_steps=2)
_CASES = {
    "exact rounds": Level(4),
    "options": Level(
        4, compress="int4", outer_optimizer=_OUTER, correct_drift=True, average_state_every=2
    ),
    "overlap": Level(4, overlap_steps=1, fragments=2),
    "a checkpoint in mid-round": _OVERLAPPED,
}


class _Slope(nn.Module):
    """Its gradient is its input."""

    def __init__(self, tiles: int) -> None:
        super().__init__()
        self.parts = nn.ParameterList(torch.zeros(tiles, _TILE) for _ in range(_TENSORS))

    def forward(self, slopes: Tensor) -> Any:
        return sum((part * slope).sum() for part, slope in zip(self.parts, slopes, strict=True))

    def values(self) -> Tensor:
        return torch.stack([*self.parts]).detach().cpu()


def check(flags: Namespace) -> bool:
    """One process's part. Returns whether all workers passed."""
    started, device = time.monotonic(), devices.take(flags.device)
    timeout = timedelta(seconds=flags.timeout)
    _say(f"{dist.get_world_size()} workers on {device.type}, torch {torch.__version__}")
    if devices.are_shared(device.type, on_this_machine(dist.get_world_size())):
        _say("they share GPUs, so all goes through host memory, and collectives are not checked")
    network = hsgd.probe_network(device=device, timeout=timeout)
    for at, (tier, children) in enumerate(zip(network.tiers, network.children, strict=True)):
        _say(
            f"link {at}: {tier.speed}, {1e3 * tier.latency:.2g} ms, between up to {children} "
            f"{'groups' if at else 'workers'} in each of {len(tier.groups)}"
        )
    trial, passed = _Trial(network, device, timeout), True
    _say(f"model: {trial.tiles * _TENSORS * _TILE * 4e-6:.1f} MB")
    with _folder(flags.out) as folder:
        for name, last in _CASES.items():
            faults, routes = trial.run(last, folder if last is _OVERLAPPED else None)
            _say(f"{name}: {'FAILED: ' + '; '.join(faults[:4]) if faults else 'ok'}")
            _say(*(f"  level {at}: {route}" for at, route in enumerate(routes) if route))
            passed &= not faults
    _say(f"{'All passed' if passed else 'Some FAILED'} in {time.monotonic() - started:.0f} s")
    return passed


class _Trial:
    def __init__(self, network: Network, device: torch.device, timeout: timedelta) -> None:
        self._device, self._timeout, self._workers = device, timeout, network.workers
        most = _MOST_BYTES_ON_CPU if device.type == "cpu" else _MOST_BYTES
        size = min(_CROSSING_SECONDS * min(tier.bandwidth for tier in network.tiers), most)
        self.tiles = max(int(size) // (4 * _TENSORS * _TILE), 1)
        self._inner = [Level(2, groups=tier.groups) for tier in network.tiers[:-1]]
        if not self._inner and self._workers > 2:
            self._inner = [Level(2, group_size=-(-self._workers // 2))]
        self._weights = [1.0 + worker % 3 for worker in range(self._workers)]

    def run(self, last: Level, folder: Path | None) -> tuple[list[str], tuple[str | None, ...]]:
        """Every worker's faults, and the levels' paths."""
        levels, worker = [*self._inner, last], dist.get_rank()
        reference = Simulator(
            _Slope(1), lambda loss, _: loss, _INNER, levels, self._workers, self._weights
        )
        model, optimizer = self._wrapped(levels)
        fault = None
        for step in range(1, _STEPS + 1):
            shape, seeded = (self._workers, _TENSORS, _TILE), torch.Generator().manual_seed(step)
            slopes = torch.randn(shape, generator=seeded)
            reference.step(slopes)
            optimizer.zero_grad()
            model(slopes[worker].to(self._device)).backward()
            optimizer.step()
            if folder is not None and step == _SAVED_AFTER:
                hsgd.save(folder, model, optimizer)
                optimizer.close()
                model, optimizer = self._wrapped(levels)
                hsgd.load(folder, model, optimizer)
            expected: Any = reference.worker_model(worker)
            fault = fault or _fault(model.values(), expected.values(), bool(last.compress), step)
        routes = optimizer.routes()
        optimizer.finish()
        optimizer.close()
        heard = from_all((fault, zlib.crc32(model.values().numpy().tobytes())))
        faults = [f"worker {at} {own}" for at, (own, _) in enumerate(heard) if own]
        differ = len({digest for _, digest in heard}) > 1
        return faults + ["the workers end with different models"] * differ, routes

    def _wrapped(self, levels: list[Level]) -> tuple[_Slope, HSGD]:
        model, weight = _Slope(self.tiles).to(self._device), self._weights[dist.get_rank()]
        inner = _INNER(model.parameters())
        return model, HSGD(inner, levels, model=model, weight=weight, timeout=self._timeout)


def _fault(values: Tensor, expected: Tensor, coded: bool, step: int) -> str | None:
    errors = (values - expected).abs()
    off = float((~(errors <= _ROUNDING)).float().mean())
    if not off or (coded and off < _FLIPPED_SHARE and errors.max() < _DIGIT):
        return None
    return f"is off by up to {errors.max():.2g} in {off:.1%} of its values after step {step}"


@contextlib.contextmanager
def _folder(parent: Path | None) -> Iterator[Path]:
    """One name for all, whether or not they share a disk."""
    folder = Path(parent or tempfile.gettempdir(), from_all(f"hsgd-{secrets.token_hex(8)}")[0])
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _say(*lines: str) -> None:
    for line in lines if dist.get_rank() == 0 else ():
        print(line, flush=True)
