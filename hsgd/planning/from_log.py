"""The planner's figures, from a run's logs."""

from __future__ import annotations

import statistics
from dataclasses import replace
from typing import Any

import numpy as np

from hsgd.planning.estimates import GradientEstimate
from hsgd.planning.network import UNTIMED, Model, Network, Tier, default_coding
from hsgd.schedule.hierarchy import Hierarchy, levels_from_json
from hsgd.schedule.level import Level
from hsgd.telemetry.run import RunLog, reading

TRAITS = "inner", "tensors", "matrices", "batch_norm"
_RECENT_STEPS = 1000


def workload_figures(run: RunLog) -> dict[str, Any]:
    """Those of ``Workload``'s arguments that the logs hold."""
    figures: dict[str, Any] = {}
    with reading(run.name):
        if run.workers:
            recent = (each.steps[-_RECENT_STEPS:, 2:4].sum(1) for each in run.workers.values())
            figures["step_seconds"] = max(float(np.median(each)) for each in recent)
        if "values" in run.about:
            model = _model(run)
            figures |= {"parameters": model.values, "bytes_each": model.bytes / model.values}
        figures |= {name: run.about[name] for name in TRAITS if name in run.about}
        estimate = GradientEstimate()
        for each in (each for each in run.events("divergence") if "noise" in each):
            if run.about.get("site"):  # Its last level has no meaning without the other sites.
                break
            if None in (each["noise"], *each["levels"]):
                raise ValueError(f"{run.name}'s divergence at step {each['step']} is not finite")
            estimate.add(each["levels"], each["noise"])
        if estimate.count and run.events("levels"):
            weights = run.events("levels")[-1]["weights"]
            figures["noise"], figures["divergence"] = estimate.figures(hierarchy_of(run), weights)
    return figures


def network_of(run: RunLog, bandwidths: list[float] | None) -> Network:
    """The run's groups, with these bandwidths or those that its rounds show."""
    with reading(run.name):
        hierarchy = hierarchy_of(run)
        partitions = [[group.workers for group in groups] for groups in hierarchy.groups]
        if bandwidths is not None and len(bandwidths) != len(partitions):
            raise ValueError(f"give a bandwidth for each level of {run.name}, so {len(partitions)}")
        speeds = bandwidths or [UNTIMED] * len(partitions)
        tiers = [Tier(*each) for each in zip(partitions, speeds, strict=True)]
        network = Network(tiers, default_coding(run.about.get("device", "cpu")))
        for at in range(len(partitions)) if bandwidths is None else ():
            seconds = round_seconds(run, hierarchy, at)
            if seconds is not None:
                network = network.matching(_model(run), hierarchy.levels[: at + 1], seconds)
    return network


def levels_of(run: RunLog) -> list[Level]:
    """Its last, as far as the log names them: a user's outer optimizer counts as none."""
    record, found = run.events("levels")[-1], list(hierarchy_of(run).levels)
    if "FlatSpectrum" in record.get("outer", ()):
        eager = bool(record["levels"][-1]["options"].get("eager"))
        found[-1] = replace(found[-1], outer_optimizer="flat", eager=eager)
    return found


def _model(run: RunLog) -> Model:
    return max(Model(each.about["values"], each.about["model_bytes"]) for each in run.ranks)


def hierarchy_of(run: RunLog) -> Hierarchy:
    if run.about.get("worker"):
        raise ValueError(f"{run.name} lacks log.jsonl, in which rank 0 records the levels")
    if not run.events("levels"):
        raise ValueError(f"{run.name} was not logged by a Monitor: state the figures instead")
    return hierarchy_from(run.events("levels")[-1]["levels"], run.name)


def hierarchy_from(stored: list[dict[str, Any]], name: str) -> Hierarchy:
    # These take next to no time, and a user's code is not in the log.
    without = {"outer_optimizer": None, "eager": False, "aggregate": None}
    if any(each["options"].get("compress") is True for each in stored):
        raise ValueError(f"{name} has a user's codec, of unknown size: give --tree")
    plain = [each | {"options": each["options"] | without} for each in stored]
    return Hierarchy(levels_from_json(plain), sum(map(len, stored[-1]["groups"])))


def round_seconds(run: RunLog, hierarchy: Hierarchy, at: int) -> float | None:
    """``None`` for an inner level that is never the outermost due, and so is taken to be free."""
    level, changes = hierarchy.levels[at], run.events("levels")
    kinds = [[(e["groups"], e["options"]) for e in each["levels"]] for each in changes]
    switches = (changes[n]["step"] for n in range(1, len(kinds)) if kinds[n] != kinds[n - 1])
    since = max(switches, default=0)
    medians = []
    for rank in run.ranks:
        usage = (each for each in rank.events["usage"] if each["step"] > since)
        if times := [t for each in usage if (t := each["round_seconds"][at])]:
            medians.append(statistics.median(times))
    # Logs from before jobs had names timed only the start of an overlapped round.
    untimed = level.overlap_steps and "job" not in run.about
    if untimed or (not medians and at == len(hierarchy.levels) - 1):
        why = "overlap" if untimed else "have not been timed yet"
        raise ValueError(f"level {at}'s rounds in {run.name} {why}: state the bandwidths")
    return max(medians) * level.fragments if medians else None
