"""Where hsgd's own state sits in an optimizer's state dict, and taking it up again.

torch's ``get_state_dict`` keeps only ``state`` and ``param_groups``, and flattens the dicts and
lists that are nested in them. A string and a tuple in the first group survive that.
"""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from typing import Any

from hsgd.engine import membership, stored_rules
from hsgd.engine.scheduler import RoundScheduler
from hsgd.engine.state import RuleState
from hsgd.errors import require_int
from hsgd.replica.synced import SyncedParameters
from hsgd.schedule.hierarchy import Hierarchy, levels_from_json

SCHEDULE_KEY, OPTIONS_KEY = "hsgd", "hsgd_options"
_SCHEDULE_VERSION = 1


@dataclass(frozen=True)
class Schedule:
    """The part of a state dict that says where the run stands. It is stored as a JSON string.

    Attributes:
        algorithms: by level, the all-reduce that has proved faster.
        levels: as ``Hierarchy.as_json`` gives them.
        changed_at: the step at which the levels were last changed, from which periods count.
        listeners: the observers' entries, and the job's position in a run across sites.
        roster: as ``SyncedParameters.state`` gives it.
    """

    steps: int
    at_common_point: bool
    algorithms: dict[str, str] = field(default_factory=dict)
    levels: list[dict[str, Any]] | None = None
    changed_at: int | None = None
    listeners: dict[str, Any] = field(default_factory=dict)
    roster: dict[str, Any] | None = None

    @classmethod
    def of(cls, scheduler: RoundScheduler, algorithms: dict[str, str] | None = None) -> Schedule:
        """Describe where a scheduler stands now."""
        context, replicas = scheduler.context, scheduler.context.replicas
        entries = {} if context.elastic is None else membership.saved_position(scheduler)
        for observer in scheduler.observers:
            entries |= observer.state()
        replicas.synced.follow(replicas.listed())
        return cls(
            steps=scheduler.steps,
            at_common_point=scheduler.at_common_point,
            algorithms=algorithms or {},
            levels=scheduler.hierarchy.as_json(),
            changed_at=context.changed_at,
            listeners=entries,
            roster=replicas.synced.state(),
        )

    @classmethod
    def parse(cls, stored: str) -> Schedule:
        """Read the stored string, or say that it is damaged or of a later release."""
        try:
            fields = json.loads(stored)
            if fields["version"] == _SCHEDULE_VERSION:
                changed_at = fields.get("changed_at")
                return cls(
                    require_int("steps", fields["steps"], 0),
                    bool(fields["at_common_point"]),
                    dict(fields["algorithms"]),
                    fields.get("levels"),
                    None if changed_at is None else require_int("changed_at", changed_at, 0),
                    dict(fields.get("listeners", {})),
                    fields.get("roster"),
                )
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"the state dict's hsgd schedule is damaged: {stored!r}") from error
        raise ValueError(
            f"the state dict's schedule has version {fields['version']!r}, but this hsgd reads "
            f"version {_SCHEDULE_VERSION}: upgrade hsgd"
        )

    @property
    def clock(self) -> int:
        """The job's own count, by which its rounds fall due."""
        return self.steps - membership.saved_offset(self.listeners)

    def __str__(self) -> str:
        return json.dumps({"version": _SCHEDULE_VERSION} | asdict(self))


def mark(live_group: dict[str, Any], schedule: Schedule, has_options: bool) -> None:
    """Put our keys in the live group, where torch looks to learn which keys a state dict has."""
    live_group[SCHEDULE_KEY] = str(schedule)
    if has_options:
        live_group[OPTIONS_KEY] = ()


def at_common_point(first_group: dict[str, Any], steps: int) -> dict[str, Any]:
    """Rewrite a saved group for workers that all start afresh from one model."""
    fresh = Schedule(steps, True, listeners=Schedule.parse(first_group[SCHEDULE_KEY]).listeners)
    return first_group | {SCHEDULE_KEY: str(fresh), OPTIONS_KEY: ()}


def with_options(state_dict: dict[str, Any], options: dict[str, Any] | None) -> dict[str, Any]:
    """Add the rules' state to an optimizer's state dict."""
    if options is None:
        return state_dict
    first, *others = state_dict["param_groups"]
    return state_dict | {"param_groups": [first | {OPTIONS_KEY: (options,)}, *others]}


def split(
    state_dict: dict[str, Any],
) -> tuple[dict[str, Any], Schedule | None, dict[str, Any] | None]:
    """Take a state dict apart: the inner optimizer's state, the schedule and the rules' state."""
    first, *others = state_dict["param_groups"]
    own = {key: value for key, value in first.items() if key != OPTIONS_KEY}
    schedule = Schedule.parse(first[SCHEDULE_KEY]) if SCHEDULE_KEY in first else None
    options = next(iter(first.get(OPTIONS_KEY, ())), None)
    return state_dict | {"param_groups": [own, *others]}, schedule, options


def prepared(
    scheduler: RoundScheduler,
    given: Hierarchy | None,
    schedule: Schedule,
    options: dict[str, Any] | None,
) -> tuple[Hierarchy, RuleState | None, SyncedParameters]:
    """Check a stored state, and return the levels, rules and parameters that can take it up.

    Nothing changes yet. Levels that were changed in a run belong to its state; those that never
    were belong to the program, which has ``given`` them.
    """
    hierarchy, state = scheduler.hierarchy, scheduler.state
    fixed = scheduler.context.changed_at is None and schedule.changed_at is None
    if schedule.levels is not None and not fixed and schedule.levels != hierarchy.as_json():
        levels = levels_from_json(schedule.levels, (hierarchy.levels, (given or hierarchy).levels))
        hierarchy = Hierarchy(levels, hierarchy.workers, hierarchy.hosts)
        state = RuleState(scheduler.context, hierarchy) if any(e.options for e in levels) else None
    replicas = scheduler.context.replicas
    (current := replicas.synced).follow(listed := replicas.listed())
    unknown = options is None and schedule.roster is None and schedule.at_common_point
    replicas.synced = SyncedParameters(listed) if unknown else current.loaded(schedule.roster)
    try:
        return hierarchy, stored_rules.prepared(state, options, schedule.clock), replicas.synced
    finally:
        replicas.synced = current


def restore(
    scheduler: RoundScheduler,
    hierarchy: Hierarchy,
    state: RuleState | None,
    synced: SyncedParameters,
    schedule: Schedule,
    options: dict[str, Any] | None,
) -> None:
    """Take up a stored state, with what ``prepared`` has returned for it."""
    if scheduler.state is not None:
        scheduler.state.in_flight.drop()
    scheduler.context.replicas.synced, scheduler.untouched = synced, False
    scheduler.clock, scheduler.offset = schedule.clock, schedule.steps - schedule.clock
    scheduler.at_common_point = schedule.at_common_point
    if state is not None and options is not None:
        stored_rules.restore(state, options)
    elif state is not None:
        state.started = False
    scheduler.adopt(hierarchy, state, schedule.changed_at)
    if scheduler.context.elastic is not None:
        membership.resume_turn(scheduler, schedule.listeners)
    scheduler.is_outdated = False
    _tell_observers(scheduler, schedule)


def restore_outdated(scheduler: RoundScheduler, schedule: Schedule) -> None:
    """Take up what is still of use in a state that the run has left behind.

    The job keeps the run's anchor, goes back to the start of its period, and replaces the loaded
    weights at its next collective call.
    """
    assert scheduler.state is not None
    scheduler.state.in_flight.drop()
    membership.restart_turn(scheduler, schedule.listeners)
    scheduler.is_outdated = True
    _tell_observers(scheduler, schedule)


def _tell_observers(scheduler: RoundScheduler, schedule: Schedule) -> None:
    scheduler.loaded_entries = schedule.listeners
    for observer in scheduler.observers:
        observer.on_load(schedule.steps)
        observer.load_state(schedule.listeners)
        observer.on_jump()
