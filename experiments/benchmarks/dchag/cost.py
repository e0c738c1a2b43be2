"""Memory, speed and quality of the plain baseline, the paper's D-CHAG and ours."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from tqdm import tqdm

from experiments.benchmarks.dchag.models import BASELINE, OURS, PAPER, Size, autoencoder
from experiments.benchmarks.dchag.quality import quality
from experiments.common import plots
from experiments.common.reporting import Target, parser_for, resident_megabytes, table, target_table
from hsgd import dchag
from hsgd.launch import LocalWorkers

CONTENDERS = BASELINE, PAPER, OURS
FRONT_END = Size(8, 200)
AWKWARD = [
    Size(8, 3),
    Size(8, 8),
    Size(8, 3, side=224, patch=16),
    Size(8, 64, side=64, patch=16),
    Size(8, 32, side=64, patch=16, dim=64),
    Size(1, 64, side=16),
]


def kept_for_backward(module: nn.Module, images: Tensor) -> float:
    """Megabytes in the storages that autograd saves, the input and the weights included."""
    storages = {}

    def note(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        module(images)
    return sum(storage.nbytes() for storage in storages.values()) / 1e6


def seconds(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def front_end(size: Size, repeats: int) -> dict[str, tuple[float, float]]:
    """Milliseconds forward and backward, and megabytes kept. The contenders take turns."""
    shape, images = (size.channels, size.patch, size.dim, size.heads), size.images()
    modules = {
        "stock": dchag.BaselineAggregator(*shape),
        "plain": dchag.ChannelAggregator(*shape, form="plain"),
        OURS: dchag.ChannelAggregator(*shape),
    }

    def both_passes(module: nn.Module) -> float:
        module.zero_grad()
        return seconds(lambda: module(images).square().mean().backward())

    turns = [[both_passes(module) for module in modules.values()] for _ in range(1 + repeats)][1:]
    return {
        name: (1e3 * statistics.median(times), kept_for_backward(module, images))
        for (name, module), times in zip(modules.items(), zip(*turns, strict=True), strict=True)
    }


def training_steps(contender: str, size: Size, budget: float) -> list[float]:
    model, images = autoencoder(contender, size)
    optimizer = torch.optim.AdamW(dchag.parameter_groups(model), 1e-4)

    def step() -> None:
        optimizer.zero_grad()
        model(images).loss.backward()
        optimizer.step()
        dist.barrier()

    first = torch.tensor(seconds(step))
    dist.broadcast(first, 0)
    return [seconds(step) for _ in range(min(max(int(budget / first), 1), 9))]


def whole_model(contender: str, size: Size, budget: float) -> tuple[float, float]:
    """In a fresh process: samples a second, and the rise in its peak resident megabytes."""
    training_steps(contender, replace(size, batch=1, channels=4, dim=32), 0)  # loads torch's code
    before = resident_megabytes("VmRSS")
    times = training_steps(contender, size, budget)
    return size.batch / statistics.median(times), resident_megabytes("VmHWM") - before


def front_ends(quick: bool) -> tuple[str, list[Target]]:
    sizes = [Size(1, 8, dim=32)] * 2 if quick else [FRONT_END, *AWKWARD]
    results = [front_end(size, 1 if quick else 15 if at else 3) for at, size in enumerate(sizes)]
    rows = [
        (size, *(f"{ms:,.1f} ms, {kept:,.1f} MB" for ms, kept in result.values()))
        for size, result in zip(sizes, results, strict=True)
    ]
    (stock_ms, stock_kept), _, (ms, kept) = results[0].values()
    least = min(min(each["stock"][0], each["plain"][0]) / each[OURS][0] for each in results)
    return table(["front end", "stock layers", "plain form", OURS], rows), [
        Target("front end: less memory kept for backward, %", 100 * (1 - kept / stock_kept), 95),
        Target("front end: speed-up", stock_ms / ms, 12),
        Target("least speed-up over the plain form, at any size above", least, 1),
    ]


def whole_models(quick: bool, out: Path) -> tuple[str, list[Target]]:
    channel_counts, rank_counts = ([8, 16], [2]) if quick else ([32, 128, 512, 1024], [1, 2, 4])
    cases = [(ranks, channels) for ranks in rank_counts for channels in channel_counts]
    results: dict[tuple[int, int], list[tuple[float, ...]]] = {}
    for ranks, channels in tqdm(cases, "whole model", disable=None):
        size = Size(1, channels, dim=32) if quick else Size(16, channels)
        for contender in CONTENDERS:
            with LocalWorkers(ranks, import_once=True) as pool:
                measured = pool.run(whole_model, contender, size, 0 if quick else 3, timeout=900)
            speeds, peaks = zip(*measured, strict=True)
            results.setdefault((ranks, channels), []).append((min(speeds), max(peaks)))

    figure, axes = plots.panels(len(rank_counts), rows=2)
    for row, (field, label) in enumerate([(1, "peak MB per rank"), (0, "samples per second")]):
        for column, ranks in enumerate(rank_counts):
            panel = axes[row * len(rank_counts) + column]
            for index, contender in enumerate(CONTENDERS):
                values = [results[ranks, channels][index][field] for channels in channel_counts]
                panel.loglog(
                    channel_counts, values, label=contender, **plots.style((4, 2, 0)[index])
                )
            panel.set_xticks(channel_counts, map(str, channel_counts))
            panel.set(xlabel="channels", ylabel=label, title=f"{ranks} rank" + "s" * (ranks > 1))
            panel.xaxis.minorticks_off()
            panel.sharey(axes[row * len(rank_counts)])
            panel.autoscale(axis="y")
    axes[0].legend(fontsize=8)
    plots.save(figure, out, "dchag_cost")

    rows = [
        (*case, *(f"{mb:,.0f} MB, {rate:.1f}/s" for rate, mb in each))
        for case, each in results.items()
    ]
    wide = [each for (_, channels), each in results.items() if channels >= channel_counts[-2]]
    saved = min(100 * (1 - ours[1] / baseline[1]) for baseline, _, ours in wide)
    faster = min(ours[0] / baseline[0] for baseline, _, ours in wide)
    worst = f"whole model from {channel_counts[-2]} channels, at worst"
    return table(["ranks", "channels", *CONTENDERS], rows), [
        Target(f"{worst}: less peak memory, %", saved, 85),
        Target(f"{worst}: speed-up", faster, 4),
    ]


def main(argv: Sequence[str] | None = None) -> None:
    flags, targets = parser_for(__doc__).parse_args(argv), []
    for part in (front_ends, lambda quick: whole_models(quick, flags.out), quality):
        report, goals = part(flags.quick)
        print(report, flush=True)
        targets += goals
    print(target_table(targets))
