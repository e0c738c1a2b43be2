"""What the workers time. Each function builds what it needs, and leaves nothing on the device."""

from __future__ import annotations

import functools
import gc
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.algorithms.model_averaging.hierarchical_model_averager import (
    HierarchicalModelAverager,
)

from experiments.benchmarks.gpu.model import Size, adamw, build, training_step
from experiments.common.rounds import NoUpdate
from hsgd import HSGD, Level
from hsgd.cli import devices
from hsgd.cli.ranks import from_all
from hsgd.rules.codecs import CODECS, Coder
from hsgd.rules.signs import Signs
from hsgd.rules.two_bits import TwoBits
from hsgd.schedule.numbers import PIECE

#: Rounds code a model in chunks of this many values on an accelerator.
_CHUNK = 2**23
#: A measurement is not repeated once it has taken this long, which bounds the run on a slow card.
_ENOUGH_SECONDS = 12


class Setting(NamedTuple):
    #: The type of device.
    kind: str
    size: Size
    repeats: int
    #: The steps from one round to the next.
    period: int


def describe_device(kind: str) -> tuple[str, float | None]:
    """Its name, and its free gigabytes if it tells them."""
    device = devices.take(kind)
    module = torch.get_device_module(device)
    if not hasattr(module, "mem_get_info"):
        return kind, None
    return module.get_device_name(device), module.mem_get_info(device)[0] / 1e9


def measured(
    timer: Callable[..., float], setting: Setting, *args: Any
) -> tuple[float, float | None]:
    """The milliseconds that ``timer`` finds, and the most gigabytes that it took on a GPU."""
    device = devices.take(setting.kind)
    milliseconds, peak = timer(setting, device, *args), None
    gc.collect()
    if device.type == "cuda":
        peak = torch.cuda.max_memory_reserved() / 1e9
        torch.cuda.empty_cache()  # The other worker may need the room next.
        torch.cuda.reset_peak_memory_stats()
    return milliseconds, peak


def count_parameters(size: Size) -> int:
    return sum(each.numel() for each in build(size, torch.device("meta")).parameters())


def time_training(setting: Setting, device: torch.device) -> float:
    model = build(setting.size, device)
    step = training_step(model, adamw(model, device), setting.size, device)
    return _median_milliseconds(step, device, 3 * setting.repeats)


def time_codec(setting: Setting, device: torch.device, name: str, decodes: bool) -> float:
    """Encoding a whole model's change, with any error feedback, or decoding and adding two."""
    count = count_parameters(setting.size)
    values = torch.randn(1, count, device=device).split(_CHUNK, dim=1)
    anchors, residuals = ([torch.zeros_like(chunk) for chunk in values] for _ in range(2))
    coders = [_coder(name, chunk.shape[1]) for chunk in values]
    wires = [
        chunk.new_empty(1, coder.bytes_for(chunk.shape[1]), dtype=torch.uint8)
        for coder, chunk in zip(coders, values, strict=True)
    ]

    def encode() -> None:
        for coder, residual, wire, chunk, anchor in zip(
            coders, residuals, wires, values, anchors, strict=True
        ):
            if isinstance(coder, TwoBits):
                coder.encode_change(chunk, anchor, wire)
            else:
                coder.encode(residual, wire, chunk, anchor)

    def decode() -> None:
        for coder, wire, anchor in zip(coders, wires, anchors, strict=True):
            coder.total([wire, wire], [0.5, 0.5], anchor)

    encode()
    return _median_milliseconds(decode if decodes else encode, device, setting.repeats)


def _coder(name: str, size: int) -> Coder:
    pieces = [slice(at, min(at + PIECE, size)) for at in range(0, size, PIECE)]
    if name == "int2":
        return TwoBits(pieces, size, draws=[(0,)])
    return Signs() if name == "sign" else CODECS[name]


def time_outer_step(setting: Setting, device: torch.device, outer_optimizer: Any) -> float:
    """A lone worker's round, which reads the model, takes the outer step and writes the result."""
    model = build(setting.size, device)
    level = Level(1, outer_optimizer=outer_optimizer)
    optimizer = HSGD(NoUpdate(list(model.parameters())), [level], model=model)

    @torch.no_grad()
    def move() -> None:
        # A solver is done at once with a change of zero.
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=1e-3)

    optimizer.step()  # The first step takes the anchor.
    milliseconds = _median_milliseconds(optimizer.step, device, setting.repeats, before=move)
    optimizer.close()
    return milliseconds


def time_period(setting: Setting, device: torch.device, rounds: Level | str | None) -> float:
    """A period of worker 0's training, with one round by hsgd, by ``"pytorch"``, or with none.

    Worker 1 only attends the rounds. On a shared GPU, its training would take half of the time,
    and more memory than there is.
    """
    model, trains = build(setting.size, device), dist.get_rank() == 0
    parameters = list(model.parameters())
    optimizer = adamw(model, device) if trains else NoUpdate(parameters)
    if isinstance(rounds, Level):
        optimizer = HSGD(optimizer, [rounds], model=model)
    elif rounds == "pytorch":
        averager = HierarchicalModelAverager({setting.period: 2}, warmup_steps=1)
        optimizer.register_step_post_hook(lambda *_: averager.average_parameters(parameters))
        for parameter in parameters:  # The averager skips those without a gradient.
            parameter.grad = parameter.new_zeros(()).expand_as(parameter)
    step = training_step(model, optimizer, setting.size, device) if trains else optimizer.step

    def take(steps: int) -> None:
        for _ in range(steps):
            step()

    # From here on, each period opens an overlapped round and lands it too.
    take(setting.period - 1)
    period = functools.partial(take, setting.period)
    milliseconds = _median_milliseconds(period, device, setting.repeats)
    if isinstance(optimizer, HSGD):
        optimizer.close()
    return milliseconds


def _median_milliseconds(
    action: Callable[[], object],
    device: torch.device,
    repeats: int,
    before: Callable[[], object] = lambda: None,
) -> float:
    """Of the slowest worker, after one run that loads kernels and fills the allocator's cache."""
    seconds: list[float] = []
    while len(seconds) <= repeats and sum(seconds[1:]) < _ENOUGH_SECONDS:
        before()
        _finish_kernels(device)
        from_all(None)  # The workers start together. A barrier of NCCL's would use the device.
        started = time.perf_counter()
        action()
        _finish_kernels(device)
        seconds.append(max(from_all(time.perf_counter() - started)))
    return 1e3 * statistics.median(seconds[1:])


def _finish_kernels(device: torch.device) -> None:
    """Those of all streams: the host only queues them."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
