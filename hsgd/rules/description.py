"""A level's rule as JSON values, and back. A store holds it, so that all sites compute alike."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import nn, optim

from hsgd.rules.chain import Chain
from hsgd.schedule.level import OPTIONS, Level
from hsgd.schedule.recipes import Codec, from_stored_form, stored_form

Rule = dict[str, Any]
#: An outer optimizer is described by what its factory builds, and the others by their values.
_BY_VALUE = [name for name in OPTIONS if OPTIONS[name].run_wide and name != "outer_optimizer"]


def describe_rule(level: Level, chains: Sequence[Chain]) -> Rule:
    """Describe what a level's rounds compute. A user's own code goes by its name."""
    outers = [chain.outer for chain in chains if chain.outer]
    kind = type(outers[0].optimizer) if outers else None
    own = "" if kind is None or kind.__module__.startswith("torch.optim") else "own "
    rule = {name: _described(getattr(level, name)) for name in _BY_VALUE} | {
        "flat_spectrum": stored_form(outers[0].recipe) if outers else None,
        "outer_optimizer": kind and own + kind.__name__,
        "outer_settings": [outer.settings() for outer in outers],
    }
    return json.loads(json.dumps(rule))


def first_difference(stored: Rule, own: Rule) -> tuple[str, object, object] | None:
    """Name a setting in which a job's own rule is not the stored one, with both values."""
    stored = describe_rule(Level(1), []) | stored  # An option that it does not know of is off.
    for name, value in (
        dict.fromkeys(_unknown_options(stored), "not known: upgrade hsgd") | own
    ).items():
        if not (_holds(value, stored[name]) if name == "outer_settings" else value == stored[name]):
            return name, stored[name], value
    return None


def level_of(rule: Rule) -> Level:
    """Rebuild a level from its rule, with no outer optimizer but a flat spectrum.

    Raises ``ValueError`` or ``TypeError`` if that would take a user's code.
    """
    if unknown := _unknown_options(rule):
        raise ValueError(f"this hsgd does not know the option {unknown[0][:40]!r}: upgrade hsgd")
    options = {name: from_stored_form(rule[name]) for name in _BY_VALUE if name in rule}
    outer = from_stored_form(rule.get("flat_spectrum"))
    return Level(options.get("fragments", 1), outer_optimizer=outer, **options)


def replaying_level(rule: Rule, fragment: int, groups: Sequence[int]) -> Level:
    """Rebuild the level for one fragment, with the very outer optimizer that the rule describes.

    ``groups`` gives each tensor's parameter group. Only torch's own optimizers are ever built.
    """
    level, name = level_of(rule | {"flat_spectrum": None}), rule["outer_optimizer"]
    if name is None:
        return level
    kind: Any = vars(optim).get(name)
    settings = rule["outer_settings"][fragment]
    is_torchs = isinstance(kind, type) and issubclass(kind, optim.Optimizer)
    if not (is_torchs and all("lr" in group for group in settings)):
        raise ValueError(f"the outer optimizer {str(name)[:40]!r} cannot be rebuilt")

    recipe = from_stored_form(rule["flat_spectrum"])

    def factory(parameters: list[nn.Parameter]) -> optim.Optimizer:
        param_groups = [group | {"params": []} for group in settings]
        for parameter, group in zip(parameters, groups, strict=True):
            param_groups[group]["params"].append(parameter)
        optimizer = kind(param_groups)
        vars(optimizer)["flat_spectrum"] = recipe
        return optimizer

    return replace(level, outer_optimizer=factory)


def _unknown_options(rule: Rule) -> list[str]:
    """Name the options that are on in a later release's rule, and that this one would ignore."""
    known = describe_rule(Level(1), [])
    return [
        name for name, v in rule.items() if name not in known and v is not None and v is not False
    ]


def _described(option: Any) -> Any:
    if isinstance(option, Codec):
        return repr(option) if stored_form(option) is True else stored_form(option)
    if callable(option):
        return getattr(option, "__name__", type(option).__name__) + "()"
    return stored_form(option)


def _holds(own: Any, stored: Any) -> bool:
    """Compare settings. Those that the stored rule lacks, as an earlier release's may, are free."""
    if isinstance(own, dict) and isinstance(stored, dict):
        return all(own.get(key) == value for key, value in stored.items())
    if isinstance(own, list) and isinstance(stored, list):
        return len(own) == len(stored) and all(map(_holds, own, stored))
    return False
