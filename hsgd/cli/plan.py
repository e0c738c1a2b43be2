"""`hsgd plan`: levels to paste, from a run's logs or from stated figures."""

from __future__ import annotations

import sys
from argparse import Namespace
from itertools import pairwise
from typing import Any

from hsgd.cli.flags import UsageError
from hsgd.cli.level_text import read_levels
from hsgd.planning import from_log
from hsgd.planning.network import Network
from hsgd.planning.planner import Workload, plan
from hsgd.telemetry.run import RunLog, read_run

_BYTES_IN_A_MEGABIT = 125_000
_MANY_LAYERS_FROM = 10**7
_INSIDE_A_SITE = 25_000 * _BYTES_IN_A_MEGABIT


def print_plan(flags: Namespace) -> None:
    try:
        run = None if flags.run is None else read_run(flags.run)
        network, figures = _network(flags, run), _figures(flags, run)
        given = None if flags.levels is None else read_levels(flags.levels)
        workload = Workload(**figures)
        advice = plan(network, workload, options=flags.options, longest=flags.longest, levels=given)
    except (ValueError, TypeError, OSError) as error:
        raise UsageError(str(error)) from None
    source = "stated figures" if run is None else f"the run {run.name}"
    workers = f"{network.workers:,} workers" if network.workers > 1 else "one worker"
    print(f"# A prediction for {workers}, from {source}\n{advice}")
    speeds = flags.megabits or []
    if flags.tree and len(speeds) < len(flags.tree):
        print("Inner tiers with no figure are taken to have 25 Gbit/s, or the next tier's speed.")
    if any(inner < outer for inner, outer in pairwise(speeds)):
        print(
            "hsgd: an inner tier is slower than an outer one. Are they given slowest first? "
            "Tiers go from the workers outwards, as in --megabits "
            + " ".join(f"{each:g}" for each in sorted(speeds, reverse=True)),
            file=sys.stderr,
        )
    if not figures.get("divergence"):
        why = "No divergence is known"
        if run is not None and flags.tree and run.events("divergence"):
            why = "The run's divergence belongs to its own groups"
        print(f"{why}, so the workers' data is taken to be alike: see --divergence.")


def _network(flags: Namespace, run: RunLog | None) -> Network:
    speeds = flags.megabits and [each * _BYTES_IN_A_MEGABIT for each in flags.megabits]
    if flags.tree:
        if not 0 < len(speeds or ()) <= len(flags.tree):
            raise UsageError("--megabits needs a figure for each tier of --tree, or for the outer")
        inner = [max(_INSIDE_A_SITE, speeds[0])] * (len(flags.tree) - len(speeds))
        network = Network.regular(flags.tree, inner + speeds)
    elif run is not None:
        network = from_log.network_of(run, speeds)
    else:
        raise UsageError("give a run's folder, or the cluster as --tree and --megabits")
    latencies, tiers = flags.latency_ms or (), len(network.tiers)
    if len(latencies) > tiers:
        raise UsageError(f"--latency-ms needs a figure for each tier, so {tiers}")
    for at, milliseconds in enumerate(latencies, tiers - len(latencies)):
        network = network.with_tier(at, latency=milliseconds / 1e3)
    return network if flags.coding_ns is None else Network(network.tiers, flags.coding_ns / 1e9)


def _figures(flags: Namespace, run: RunLog | None) -> dict[str, Any]:
    figures = {} if run is None else from_log.workload_figures(run)
    if flags.tree:  # a divergence belongs to the groups in which it was measured
        figures.pop("divergence", None)
    if flags.divergence is not None and flags.noise is None and "noise" not in figures:
        raise UsageError("--divergence counts only against --noise: give both")
    stated = {
        "step_seconds": flags.step_ms and flags.step_ms / 1e3,
        "parameters": flags.parameters and round(flags.parameters),
        "bytes_each": flags.bytes_each,
        "noise": flags.noise,
        "divergence": flags.divergence,
        "inner": flags.inner,
        "steps": flags.steps,
    }
    figures |= {name: value for name, value in stated.items() if value is not None}
    for name, flag in (("step_seconds", "--step-ms"), ("parameters", "--parameters")):
        if name not in figures:
            raise UsageError(f"{flag} is needed" + (": the run does not show it" if run else ""))
    if flags.parameters or "tensors" not in figures:  # a model of many layers
        figures["tensors"] = [1] * 12 * (figures["parameters"] >= _MANY_LAYERS_FROM)
    return figures
