"""What of a run must be the same on all its sites, and what a last level may not ask of them."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import fields
from itertools import zip_longest
from typing import Any

from hsgd.comm.store.documents import RunSpec, TensorFacts
from hsgd.engine.fragment import Fragment
from hsgd.errors import MismatchError
from hsgd.schedule.hierarchy import Hierarchy
from hsgd.schedule.level import Level, SiteLevel
from hsgd.schedule.recipes import stored_form

_REFUSED = {
    "participation": "the quorum decides who contributes",
    "correct_drift": "its terms must add up to zero, which they would not once a site had left",
    "average_state_every": "each site keeps its own optimizer's moments",
}
_IMPLEMENTATION = "params", "foreach", "fused", "differentiable", "capturable"


def across_sites(given: Hierarchy) -> Hierarchy:
    """With its last level marked, and before that a level of the whole site, if there is none."""
    *inner, last = given.levels
    for name in _REFUSED.keys() & last.options.keys():
        raise ValueError(f"{name} does not work on the level that spans sites: {_REFUSED[name]}")
    if len(given.children(given.everyone)) > 1:
        inner.append(Level(given.everyone.interval))
    marked = SiteLevel(**{each.name: getattr(last, each.name) for each in fields(last)})
    return Hierarchy([*inner, marked], given.workers, given.hosts)


def coding_of(level: Level) -> dict[str, Any]:
    """A user's own code goes by its name."""
    codec, aggregate = stored_form(level.compress), level.aggregate
    own = getattr(aggregate, "__name__", type(aggregate).__name__) + "()"
    return {
        "compress": repr(level.compress) if codec is True else codec,
        "aggregate": own if callable(aggregate) else aggregate,
        "adaptive_rate": level.adaptive_rate,
        "fragments": level.fragments,
    }


def rule_of(level: Level, fragments: Sequence[Fragment]) -> dict[str, Any]:
    outers = [each.outer for each in fragments if each.outer]
    kind = type(outers[0].optimizer) if outers else None
    plain = bool | int | float | str | tuple
    settings = [
        [
            {k: v for k, v in group.items() if isinstance(v, plain) and k not in _IMPLEMENTATION}
            for group in each.optimizer.param_groups
        ]
        for each in outers
    ]
    name = kind and ("" if kind.__module__.startswith("torch.optim") else "own ") + kind.__name__
    outer = {"outer_optimizer": name, "outer_settings": settings}
    flat = {"flat_spectrum": stored_form(outers[0].recipe) if outers else None}
    return json.loads(json.dumps(coding_of(level) | flat | outer))


def require_fit(run: RunSpec, rule: dict[str, Any], tensors: Sequence[TensorFacts]) -> None:
    def refuse(theirs: object, own: object) -> None:
        raise MismatchError(
            f"this site does not fit the run in the store, which has {str(theirs)[:300]} where "
            f"this site has {str(own)[:300]}",
            step=0,
        )

    for pair in zip_longest(run.tensors, tensors):
        if _described(pair[0]) != _described(pair[1]):
            refuse(*map(_described, pair))
    for name, own in rule.items():
        if run.rule.get(name) != own:
            refuse(f"{name}={run.rule.get(name)!r}", f"{name}={own!r}")
    for theirs, mine in zip(run.tensors, tensors, strict=True):
        if theirs.place != mine.place:
            refuse(
                *(f"{e.name} in (fragment, outer group, flat) {e.place}" for e in (theirs, mine))
            )


def _described(tensor: TensorFacts | None) -> str:
    if tensor is None:
        return "no further tensor"
    role = {"parameter": "trained", "base": "frozen"}.get(tensor.role, f"a buffer, {tensor.role}")
    return f"{tensor.name} of shape {tensor.shape}, {tensor.dtype} ({role})"
