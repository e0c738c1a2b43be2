"""The time, bytes and memory of one round, beside PyTorch's HierarchicalModelAverager."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from experiments.common import rounds
from experiments.common.reporting import Target, parser_for, save_json, table, target_table
from experiments.common.rounds import NoUpdate, Shape, make_parameters
from experiments.common.testbed import TestBedUnavailable, two_sites
from hsgd import HSGD, Level, TransportOptions
from hsgd.launch import LocalWorkers

MEGABITS, ROUND_TRIP = 200, 0.1
PAIRS = [[0, 1], [2, 3]]
Results = tuple[dict[str, Any], list[Target]]


def compare(
    pool: LocalWorkers,
    shape: Shape,
    groups: list[list[int]],
    global_round: bool,
    repeats: int,
    **how: Any,
) -> dict[str, Any]:
    """``how`` goes to ``rounds.race``."""
    workers, far_period = sum(map(len, groups)), 1 if global_round else 10**9
    levels = [Level(1, groups=groups), Level(far_period)]
    for name, transport in (("hsgd", None), ("tcp", TransportOptions(shared_memory=False))):
        pool.run(rounds.enter_hsgd, name, shape, levels, transport, timeout=300)
    sizes = {1: workers} if global_round else {1: len(groups[0]), far_period: workers}
    pool.run(rounds.enter_pytorch, shape, sizes, timeout=300)
    found, model_bytes = (
        rounds.race(pool, ["pytorch", "hsgd", "tcp"], repeats, **how),
        4 * shape[0] * shape[1],
    )
    return {
        "model_bytes": model_bytes,
        "algorithm": pool.run(rounds.algorithm_of, "hsgd", int(global_round), timeout=60)[0],
        "ms": {name: each.milliseconds for name, each in found.items()},
        "models": {name: max(each.counted) / model_bytes for name, each in found.items()},
    }


def messages_for_tiny_tensors(count: int) -> int:
    levels, visible = [Level(1, group_size=2), Level(1)], TransportOptions(shared_memory=False)
    optimizer = HSGD(NoUpdate(make_parameters(count, 8)), levels, transport=visible)
    with torch.autograd.profiler.profile() as profile:
        optimizer.step()
    return sum(event.name == "gloo:send" for event in profile.function_events)


def idle_step_microseconds(steps: int) -> float:
    inner, bare = (NoUpdate(make_parameters(100, 8)) for _ in range(2))
    optimizer = HSGD(inner, [Level(10**8, group_size=2), Level(10**9)])

    def cost(step: Callable[[], object]) -> float:
        started = time.thread_time()
        for _ in range(steps):
            step()
        return 1e6 * (time.thread_time() - started) / steps

    return statistics.median(cost(optimizer.step) - cost(bare.step) for _ in range(5))


def shaped_link(quick: bool) -> Results:
    shape = (16, 2**12 if quick else 2**18)
    cases = [((2, 2), 1.5)] if quick else [((2, 2), 1.5), ((4, 4), 1.8), ((3, 2), None)]
    results, targets = {}, []
    for (near, far), speed_up in cases:
        groups = [list(range(near)), list(range(near, near + far))]
        with two_sites(MEGABITS) as sites, sites.workers([0] * near + [1] * far) as pool:
            result = compare(
                pool, shape, groups, True, 1 if quick else 9, counters=sites.bytes_sent
            )
        name = f"{MEGABITS} Mbit/s, {near} + {far} workers"
        results[f"{name}, global"] = result
        ms, wire_ms = result["ms"], 8e-3 * result["model_bytes"] / MEGABITS
        if speed_up is not None:
            targets.append(Target(f"{name}: speed-up", ms["pytorch"] / ms["hsgd"], speed_up))
        targets.append(Target(f"{name}: time / payload's time", ms["hsgd"] / wire_ms, at_most=1.1))
        targets.append(Target(f"{name}: models each way", result["models"]["hsgd"], at_most=1.02))
    return results, targets


def long_link(quick: bool) -> Results:
    name, repeats = (
        f"{MEGABITS} Mbit/s and {1e3 * ROUND_TRIP:.0f} ms, 2 + 2 workers",
        1 if quick else 9,
    )
    pause = 0.05 if quick else 0.5
    with two_sites(MEGABITS, ROUND_TRIP) as sites, sites.workers([0, 0, 1, 1]) as pool:
        shape = 16, 2**12 if quick else 2**18
        result = compare(pool, shape, PAIRS, True, repeats, counters=sites.bytes_sent, pause=pause)
        tiny = []
        for tensors, values in [(4, 1000)] if quick else [(4, 1000), (64, 64), (64, 1000)]:
            for codec in None, "int4":
                tiny.append(f"{tensors} tensors of {values} values, {codec or 'exact'}")
                levels = [Level(1, groups=PAIRS), Level(1, compress=codec)]
                pool.run(rounds.enter_hsgd, tiny[-1], (tensors, values), levels, timeout=60)
        trips = rounds.race(pool, tiny, repeats, pause=pause)
    targets = [Target(f"{name}: speed-up", result["ms"]["pytorch"] / result["ms"]["hsgd"], 1.5)]
    for kind, each in trips.items():
        what = f"there, round trips for {kind}"
        targets.append(Target(what, each.milliseconds / (1e3 * ROUND_TRIP), at_most=1.3))
    return {f"{name}, global": result}, targets


def loopback(quick: bool) -> Results:
    shrink, repeats = (100, 1) if quick else (1, 15)
    results, targets = {}, []
    with LocalWorkers(4, import_once=quick) as pool:
        # First, while the peak is still fresh. Tensors of 64 MB are the worst case.
        setting = (16, 16_000_000 // shrink), [Level(1, group_size=2), Level(1)]
        extra = max(pool.run(rounds.extra_megabytes, *setting, timeout=600))
        targets.append(Target(f"extra MB for a {1024 // shrink} MB model", extra, at_most=128))
        for kind in ("group", "global"):
            result = compare(pool, (25, 10**6 // shrink), PAIRS, kind == "global", repeats)
            results[f"loopback, {kind}"] = result
            speed_up = result["ms"]["pytorch"] / result["ms"]["hsgd"]
            targets.append(Target(f"loopback, {kind} round: speed-up", speed_up, 1.3))
        small = compare(pool, (4, 12_500), PAIRS, False, 5 if quick else 600)
        results["loopback, small, group"] = small
        speed_up = small["ms"]["pytorch"] / small["ms"]["hsgd"]
        targets.append(Target("loopback, a model of 0.2 MB: speed-up", speed_up, 1.0))
        results["loopback, 5,000 tensors, global"] = compare(pool, (5000, 8), PAIRS, True, repeats)
        messages = max(pool.run(messages_for_tiny_tensors, 5000, timeout=120))
        targets.append(Target("messages a worker sends for 5,000 tensors", messages, at_most=10))
        idle = max(pool.run(idle_step_microseconds, 20_000 // shrink, timeout=120))
        targets.append(Target("microseconds added to a step with no round", idle, at_most=50))
    return results, targets


def main(argv: Sequence[str] | None = None) -> None:
    arguments = parser_for(__doc__).parse_args(argv)
    results, targets = {}, []
    for part in (shaped_link, long_link, loopback):
        try:
            found, goals = part(arguments.quick)
        except TestBedUnavailable as error:
            print(f"Left out: {error}")
        else:
            results.update(found)
            targets += goals
    save_json(arguments.out / "round_speed.json", results)
    rows = [
        (
            name,
            f"{result['model_bytes'] / 1e6:.1f}",
            *(f"{ms:.1f}" for ms in result["ms"].values()),
            " / ".join(f"{models:.3f}" for models in [*result["models"].values()][:2] if models),
            result["algorithm"],
        )
        for name, result in results.items()
    ]
    header = [
        "round",
        "MB",
        "PyTorch ms",
        "hsgd ms",
        "hsgd, TCP only",
        "models each way",
        "hsgd chose",
    ]
    print(table(header, rows), target_table(targets), sep="\n")
