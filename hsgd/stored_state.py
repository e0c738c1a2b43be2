"""Where hsgd's own state sits in an optimizer's state dict.

torch's ``get_state_dict`` keeps only ``state`` and ``param_groups``, and flattens the dicts and
lists that are nested in them. A string and a tuple in the first group survive that.
"""

from __future__ import annotations

import json
from typing import Any, NamedTuple

from hsgd.averaging.rounds import Rounds
from hsgd.errors import require_int

SCHEDULE_KEY, OPTIONS_KEY = "hsgd", "hsgd_options"
_SCHEDULE_VERSION = 1


class Schedule(NamedTuple):
    steps: int
    at_common_point: bool
    algorithms: dict[str, str]

    def __str__(self) -> str:
        return json.dumps({"version": _SCHEDULE_VERSION} | self._asdict())


def mark(live_group: dict[str, Any], rounds: Rounds, algorithms: dict[str, str]) -> None:
    """torch looks in the live group to learn which keys a state dict has."""
    live_group[SCHEDULE_KEY] = str(Schedule(rounds.steps, rounds.at_common_point, algorithms))
    if rounds.options is not None:
        live_group[OPTIONS_KEY] = ()


def at_common_point(first_group: dict[str, Any], steps: int) -> dict[str, Any]:
    """A saved group, for workers that all start afresh from one model."""
    return first_group | {SCHEDULE_KEY: str(Schedule(steps, True, {})), OPTIONS_KEY: ()}


def with_options(state_dict: dict[str, Any], options: dict[str, Any] | None) -> dict[str, Any]:
    if options is None:
        return state_dict
    first, *others = state_dict["param_groups"]
    return state_dict | {"param_groups": [first | {OPTIONS_KEY: (options,)}, *others]}


def split(
    state_dict: dict[str, Any],
) -> tuple[dict[str, Any], Schedule | None, dict[str, Any] | None]:
    """The inner optimizer's state, the schedule and the options' state."""
    first, *others = state_dict["param_groups"]
    own = {key: value for key, value in first.items() if key != OPTIONS_KEY}
    schedule = _parse_schedule(first[SCHEDULE_KEY]) if SCHEDULE_KEY in first else None
    options = next(iter(first.get(OPTIONS_KEY, ())), None)
    return state_dict | {"param_groups": [own, *others]}, schedule, options


def _parse_schedule(stored: str) -> Schedule:
    try:
        schedule = json.loads(stored)
        if schedule["version"] == _SCHEDULE_VERSION:
            steps = require_int("steps", schedule["steps"], 0)
            return Schedule(steps, bool(schedule["at_common_point"]), dict(schedule["algorithms"]))
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"the state dict's hsgd schedule is damaged: {stored!r}") from error
    raise ValueError(
        f"the state dict's schedule has version {schedule['version']!r}, but this hsgd reads "
        f"version {_SCHEDULE_VERSION}: upgrade hsgd"
    )
