"""The rules' part of a state dict: plain containers, numbers and tensors.

Version 2 names the number of ``chunks`` that each fragment is cut into. ``migration`` reads 1.
A group's oldest round in flight is stored in its entry, and any others under "later".
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from hsgd._torch import tree_leaves, tree_map_only
from hsgd.engine.in_flight import InFlight
from hsgd.engine.migration import rules_from_version_1
from hsgd.engine.round import Outcome
from hsgd.engine.state import RuleState
from hsgd.schedule.level import OPTIONS

VERSION = 2


def saved_form(state: RuleState | None, step: int) -> dict[str, Any] | None:
    """Return the state to store. Rounds in flight are waited for, and stored without landing."""
    if state is None:
        return None
    state.grow(step)
    flights = {group: [*map(_stored_flight, own)] for group, own in state.in_flight.items()}
    none = {"lands_after": None, "in_flight": None}
    unknown = state.expected is None and state.started
    return {
        "version": VERSION,
        "belongs_to": _belongs_to(state),
        "counts": list(state.counts),
        "started": state.started,
        "weights": state.checksum() if unknown else state.expected,
        "drift": None if state.drift is None else state.drift.state_dict(),
        "groups": [
            {
                "fragments": [fragment.state_dict() for fragment in kept.fragments],
                **flights.get(group, [none])[0],
                "later": flights.get(group, [])[1:],
            }
            for group, kept in state.groups.items()
        ],
    }


def prepared(
    current: RuleState | None, saved: dict[str, Any] | None, step: int
) -> RuleState | None:
    """Return a state that can take up ``saved``: the current one, or a new one. Nothing changes."""
    if saved is None:
        return current if current is None or current.counts else _grown(current, [None], step)
    if saved.get("version") not in (1, VERSION):
        raise ValueError(
            f"the state dict's level options have version {saved.get('version')!r}, but this hsgd "
            f"reads versions up to {VERSION}: upgrade hsgd"
        )
    if current is not None and not current.counts:  # It is of the levels that came with it.
        current = _grown(current, saved["counts"], step)
    owner = "an optimizer with no level options" if current is None else _belongs_to(current)
    if current is None or saved["belongs_to"] != owner:
        raise ValueError(
            f"this state dict is for {saved['belongs_to']}, but is being loaded into {owner}. Each "
            "worker needs its own; hsgd.load can also change the workers or levels"
        )
    if saved["counts"] == current.counts and current.fits():
        return current
    return _grown(current, saved["counts"], step)  # Parameters were added at other times.


def _grown(like: RuleState, counts: Sequence[int | None], step: int) -> RuleState:
    state = RuleState(like.context, like.hierarchy)
    for count in counts:
        state.grow(step, count)
    return state


def restore(state: RuleState, saved: dict[str, Any]) -> None:
    """Fill the state that ``prepared`` has returned."""
    state.started, state.expected, state.restored = saved["started"], saved["weights"], True
    device = state.context.storage.device
    if state.drift is not None:
        pairs = zip(*map(tree_leaves, (state.drift.state_dict(), saved["drift"])), strict=True)
        for own, values in pairs:
            own.copy_(values)
    for (group, kept), entry in zip(state.groups.items(), saved["groups"], strict=True):
        entry = rules_from_version_1(kept, entry) if saved["version"] == 1 else entry
        for fragment, own in zip(kept.fragments, entry["fragments"], strict=True):
            fragment.load_state_dict(own)
        for own in (entry, *entry.get("later", ())) if entry["in_flight"] is not None else ():
            fields = tree_map_only(Tensor, lambda t: t.to(device, copy=True), own["in_flight"])
            fields["summary"] = fields.pop("census", None)
            flight = _arrived(own["lands_after"], Outcome(**fields))
            state.in_flight.setdefault(group, []).append(flight)
    state.note_loaded()


def _stored_flight(flight: InFlight) -> dict[str, Any]:
    fields = dict(vars(flight.wait()))
    fields["census"] = fields.pop("summary")  # That is its stored name.
    return {"lands_after": flight.lands_after, "in_flight": fields}


def _arrived(lands_after: int, outcome: Outcome) -> InFlight:
    return InFlight(lands_after, lambda: outcome)


def _belongs_to(state: RuleState) -> str:
    """Say all that decides which tensors the state has, and what they mean."""
    context, hierarchy = state.context, state.hierarchy
    context.refresh()
    levels, workers = [], context.comm.local_workers
    for at, (level, groups) in enumerate(zip(hierarchy.levels, hierarchy.groups, strict=True)):
        named = [name for name in level.options if OPTIONS[name].shapes_state]
        named += ["by_pieces"] * level.by_pieces
        if at in context.levels_with_state(hierarchy):
            named.append(f"fragments={level.fragments}")
        levels.append(" ".join([str([list(group.workers) for group in groups]), *named]))
    who = f"worker {workers[0]}" if len(workers) == 1 else f"{len(workers)} workers"
    size = sum(each.shape[1:].numel() for each in context.parameters)
    return f"{who} with {size} values and levels {'; '.join([*levels, *state.outer_names()])}"
